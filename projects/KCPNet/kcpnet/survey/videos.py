"""The names of a run's video outputs, and their rows in RUN.scenes.csv."""

from pathlib import Path

from ..results.output_paths import StemOwnership
from ..results.schema import Row, SceneStatus
from ..results.writers import VIDEO_SUFFIXES
from .manifest import ManifestEntry

VIDEO_OWNERSHIP = StemOwnership(VIDEO_SUFFIXES, ".video")


def to_video_row(directory: Path, entry: ManifestEntry) -> Row:
    """Return the values of `SCENE_COLUMNS` for a video. It has no `ship_count`, because frames repeat their ships."""
    row = {"image": entry.image, "name": entry.name}
    if entry.error:
        return row | {"status": SceneStatus.FAILED.value, "message": entry.error}
    if entry.video_fields and VIDEO_OWNERSHIP.has_outputs(directory / entry.name):
        return row | {"status": SceneStatus.OK.value} | entry.video_fields
    return row | {"status": SceneStatus.PENDING.value}
