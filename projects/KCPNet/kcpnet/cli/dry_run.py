"""The output of `kcpnet detect --dry-run`. Each function returns the exit status."""

import sys
from collections.abc import Sequence
from pathlib import Path

from ..imagery.io.http import redact_url
from ..results.output_paths import Source, list_inputs
from ..results.writers import SCENE_SUFFIXES, VIDEO_SUFFIXES
from ..survey.catalog import CatalogResult


def print_catalog_scenes(result: CatalogResult) -> int:
    """Print the time, the cloud cover and the ID of each scene, followed by the excluded ones and the totals."""
    for scenes, remark in ((result.scenes, ""), (result.excluded_scenes, "  excluded")):
        for scene in scenes:
            time = f"{scene.time:%Y-%m-%dT%H:%M:%SZ}" if scene.time else "unknown"
            cloud = "unknown" if scene.cloud_percent is None else f"{scene.cloud_percent:.1f}%"
            print(f"{time:20}  cloud {cloud:>7}  {scene.source.key}{remark}")
    print(result.format_summary())
    if result.access_note:
        print(result.access_note)
    return int(not result.scenes)


def print_input_scenes(inputs: Sequence[Source], output_directory: Path) -> int:
    """Print each scene and video in `inputs`, and the error of each input that cannot be listed."""
    listing = list_inputs(inputs, output_directory, SCENE_SUFFIXES + VIDEO_SUFFIXES)
    for source in (*listing.scene_stems, *listing.video_stems):
        print(redact_url(source))
    for error in listing.failures.values():
        print(f"kcpnet detect: error: {error}", file=sys.stderr)
    return int(bool(listing.failures))
