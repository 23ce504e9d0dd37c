"""Loading a `Run` from the stored results in an output directory."""

import logging
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import shapely

from ..errors import OutputError
from ..imagery.acquisition_time import find_acquisition_time
from ..imagery.geo.wgs84 import keep_polygons
from ..imagery.io.storage import LocalFile, list_files
from ..imagery.sensors import get_sensors
from ..results.run import Run, RunScene
from ..results.schema import SceneStatus
from .manifest import Manifest, ManifestEntry, read_manifests
from .store import load_scene, read_state
from .videos import to_video_row

logger = logging.getLogger(__name__)

COMBINED_RUN_NAME = "all-scenes"

_RESULT_HEAD_PATTERN = re.compile(rb'"detector":\s*"kcpnet"')


def load_run(directory: Path, manifest: Manifest) -> Run:
    """Return the run that `manifest` lists."""
    run = Run(manifest.name, directory, [_load_entry(directory, entry) for entry in manifest.entries])
    run.video_rows = [to_video_row(directory, entry) for entry in manifest.videos]
    polygons_by_name: dict[str | None, list[shapely.Polygon]] = defaultdict(list)
    for name, wkb in manifest.polygons:
        polygons_by_name[name] += keep_polygons(shapely.from_wkb(wkb)).geoms
    if polygons_by_name:
        run.aoi = shapely.MultiPolygon([polygon for polygons in polygons_by_name.values() for polygon in polygons])
    run.zones = {
        name: keep_polygons(shapely.union_all(shapely.make_valid(polygons)))
        for name, polygons in polygons_by_name.items()
        if name and polygons
    }
    return run


def _load_entry(directory: Path, entry: ManifestEntry) -> RunScene:
    state, error = read_state(directory / entry.name) if entry.name else None, entry.error
    if state is None:  # It is a result of an earlier release, or the user has deleted the state file.
        is_current = bool(entry.name) and not entry.min_run_start_ns and not error
    else:
        is_current = state.is_committed and state.run_start_ns >= entry.min_run_start_ns
    if is_current and Path(f"{directory / entry.name}.json").exists():
        try:
            return load_scene(directory, entry.name, state)
        except OutputError as load_error:
            error = str(load_error)
            logger.warning(error)
    # With the time and the sensor in its name, the zone table shows the pass as not seen.
    filename = entry.image.rpartition("/")[2]
    time = find_acquisition_time([filename, entry.name], {}, is_georeferenced=False)
    fields = {
        "image": entry.image,
        "status": (SceneStatus.FAILED if error else SceneStatus.PENDING).value,
        "time": time and time.isoformat(),
        "sensor": next((name for name, sensor in get_sensors().items() if sensor.matches_name(filename)), None),
        "error": error,
    }
    return RunScene(entry.name or entry.image, fields | entry.fields)


def select_manifest(directory: Path, run_name: str | None) -> Manifest:
    """Return the manifest of the run `run_name`, or by default one that has the latest result of every scene.

    The default is named `COMBINED_RUN_NAME`, unless a single run has all of those scenes.

    Raises:
        OutputError: if there is no such run, or no result.
    """
    if not directory.is_dir():
        raise OutputError(f"{directory} is not a directory; pass the --out directory of `kcpnet detect`")
    manifests = read_manifests(directory)
    if run_name is not None:
        if manifest := next((manifest for manifest in manifests if manifest.name == run_name), None):
            return manifest
        names = ", ".join(manifest.name for manifest in manifests) or "none"
        raise OutputError(f"{directory} has no run named {run_name}; its runs are: {names}")
    entries = _list_latest_entries(directory, manifests)
    videos = list({entry.source: entry for manifest in manifests for entry in manifest.videos}.values())
    if not entries and not videos:
        raise OutputError(f"{directory} contains no results of `kcpnet detect`")
    if manifests and (len(entries), len(videos)) == (len(manifests[-1].entries), len(manifests[-1].videos)):
        return manifests[-1]
    polygons, ais_arguments = _merge_polygons(manifests), _merge_ais_arguments(manifests)
    return Manifest(COMBINED_RUN_NAME, entries=entries, polygons=polygons, videos=videos, ais_arguments=ais_arguments)


def _list_latest_entries(directory: Path, manifests: list[Manifest]) -> list[ManifestEntry]:
    """Return one entry for each source. Those of the last manifest take precedence over all others."""
    entries: dict[str, ManifestEntry] = {}
    entries_by_name = {entry.name or entry.source: entry for manifest in manifests for entry in manifest.entries}
    listed_entries = [entry for manifest in manifests for entry in manifest.entries]
    listed_images = {entry.image for entry in listed_entries}
    for entry in _iter_unlisted_entries(directory, set(entries_by_name)):
        if entry.source != entry.image or entry.image not in listed_images:
            entries[entry.source] = entry
    entries |= {entry.source: entry for entry in listed_entries if entries_by_name[entry.name or entry.source] is entry}
    return list(entries.values())


def _iter_unlisted_entries(directory: Path, listed_names: set[str]) -> Iterator[ManifestEntry]:
    """Yield an entry for each result that no manifest lists, with NAME before NAME-2, which supersedes it."""
    for stem in sorted(path.with_suffix("") for path in list_files(directory) if path.suffix == ".json"):
        name = stem.relative_to(directory).as_posix()
        path = Path(f"{stem}.json")
        if name in listed_names or not path.is_file() or not _RESULT_HEAD_PATTERN.search(LocalFile(path).read_head()):
            continue
        state = read_state(stem)
        try:
            image = load_scene(directory, name, state).fields["image"]
        except OutputError:  # `_load_entry` reports it.
            image = str(path)
        yield ManifestEntry(image, state.source if state else image, name)


def _merge_polygons(manifests: list[Manifest]) -> list[tuple[str | None, str]]:
    """Return the distinct AOI polygons of all runs. The latest run that has a zone defines it."""
    polygons: list[tuple[str | None, str]] = []
    for manifest in manifests:
        names = {name for name, _ in manifest.polygons if name}
        polygons = [(name, wkb) for name, wkb in polygons if name not in names] + manifest.polygons
    return list(dict.fromkeys((name, wkb) for name, wkb in polygons))


def _merge_ais_arguments(manifests: list[Manifest]) -> dict[str, Any]:
    """Return the AIS files, column names and infrastructure files of all runs."""
    arguments = [manifest.ais_arguments for manifest in manifests]
    return {
        "ais": [path for each in arguments for path in each.get("ais", ())],
        "ais_columns": dict(item for each in arguments for item in each.get("ais_columns", {}).items()),
        "infrastructure": [path for each in arguments for path in each.get("infrastructure", ())],
    }
