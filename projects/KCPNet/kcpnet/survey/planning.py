"""Which scenes of a run still have to be searched, and under which names their results are stored."""

import csv
import errno
import io
import json
import logging
import os
import re
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import count
from pathlib import Path

from filelock import FileLock

from ..imagery.io.http import is_url, redact_url
from ..imagery.products.stac_source import ItemSource
from ..imagery.regions import read_aoi
from ..results.output_paths import InputListing, Source, StemAllocator, list_inputs
from ..results.report import get_overview_size
from ..results.source_keys import compute_digest, get_source_key
from ..results.writers import SCENE_SUFFIXES, VIDEO_SUFFIXES
from ..utils.files import STATE_DIRECTORY_NAME, can_overwrite, convert_storage_errors, is_unmodified_output
from .catalog import CatalogResult
from .fingerprint import SourceVersion
from .manifest import Manifest, ManifestEntry, get_manifest_path, read_manifest
from .search import SceneTask, SearchOptions
from .store import STATE_SUFFIX, SceneState, get_state_path, is_result_intact, read_state, transfer_result, write_state
from .videos import VIDEO_OWNERSHIP

logger = logging.getLogger(__name__)

_REMOTE_CHECK_THREAD_COUNT = 8  # The size of the HTTP connection pool.


@dataclass(frozen=True)
class SurveyPlan:
    """The work of one `detect` command.

    Attributes:
        directory: the output directory.
        options: the options of each search.
        manifest: lists every scene and failed input. It has not been written.
        tasks: the scenes that have no valid result.
        video_stems: each video's output path without its suffixes, in the order of `manifest.videos`.
    """

    directory: Path
    options: SearchOptions
    manifest: Manifest
    tasks: list[SceneTask]
    video_stems: dict[Path, Path]


@contextmanager
def plan_survey(
    inputs: Sequence[Source] | CatalogResult, directory: Path, options: SearchOptions
) -> Iterator[SurveyPlan]:
    """List the scenes, find their valid results, and claim a name for each other scene until the block ends.

    Args:
        inputs: files, products, directories or URLs, or the scenes of a catalog.
        directory: the output directory, which is created if necessary.
        options: the options of each search.

    Raises:
        OutputError: if `directory` is full or read-only.
        ImageryError: if a catalog's scenes are all excluded, or its server denies access to them.
    """
    catalog, declared_fields = None, {}
    if isinstance(inputs, CatalogResult):
        catalog, declared_fields, inputs = inputs, inputs.describe_scenes(), inputs.get_sources()
    polygons = [] if options.aoi is None else read_aoi(options.aoi).to_wgs84()
    with convert_storage_errors(directory):
        (directory / STATE_DIRECTORY_NAME).mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=directory, buffering=0) as probe:
            probe.write(b"\0")
    listing = list_inputs(inputs, directory, SCENE_SUFFIXES + VIDEO_SUFFIXES)
    manifest = Manifest(listing.run_name, compute_digest(list(map(get_source_key, inputs))), time.time_ns())
    manifest.polygons = [(name, geometry.wkb_hex) for name, geometry in polygons]
    manifest.entries = [
        ManifestEntry(redact_url(source), get_source_key(source), error=str(error))
        for source, error in listing.failures.items()
    ]
    if catalog:
        manifest.name, manifest.inputs_digest = catalog.run_name, catalog.digest
        for source in (scene.source for scene in catalog.excluded_scenes):
            manifest.entries.append(ManifestEntry(str(source), get_source_key(source), fields=declared_fields[source]))
    planner, tasks = _ScenePlanner(listing, options), []
    video_stems: dict[Path, Path] = {}
    try:
        with convert_storage_errors(directory), lock_names(directory):
            scenes = planner.assign_stems()
            video_stems = VIDEO_OWNERSHIP.assign_stems(listing.video_stems, planner.allocator)
        overview_size = get_overview_size(len(scenes))
        for scene in scenes:
            entry = ManifestEntry(redact_url(scene.source), scene.key, scene.stem.relative_to(directory).as_posix())
            entry.fields = declared_fields.get(scene.source, {})
            manifest.entries.append(entry)
            if not scene.valid_state:
                entry.min_run_start_ns = manifest.start_ns
                tasks.append(SceneTask(scene.source, directory, entry.name, manifest.start_ns, overview_size))
        if catalog:
            catalog.check_access([task.source for task in tasks])
        manifest.videos = [
            ManifestEntry(str(path), get_source_key(path), stem.relative_to(directory).as_posix())
            for path, stem in video_stems.items()
        ]
        planner.allocator.log_user_files()
        yield SurveyPlan(directory, options, manifest, tasks, video_stems)
    finally:
        planner.release_unused_claims()
        VIDEO_OWNERSHIP.release_unused_claims(video_stems.values())


def lock_names(directory: Path) -> FileLock:
    """Return the lock under which the commands that share `directory` choose the names of their outputs."""
    return FileLock(directory / STATE_DIRECTORY_NAME / "names.lock")


@dataclass
class _PlannedScene:
    source: Source
    key: str
    stem: Path  # The preferred one, until `_ScenePlanner.assign_stems` replaces it.
    valid_state: SceneState | None = None


class _ScenePlanner:
    """Gives each scene the stem of its earlier result, or else one that holds no other scene's result."""

    def __init__(self, listing: InputListing, options: SearchOptions) -> None:
        self.allocator = StemAllocator(listing)
        self._options = options
        scenes = (_PlannedScene(source, get_source_key(source), stem) for source, stem in listing.scene_stems.items())
        self._scenes = list({scene.key: scene for scene in scenes}.values())
        self._stored_names: dict[Path, dict[str, list[str]]] = {}
        self._stored_states: dict[Path, dict[str, tuple[Path, SceneState]]] = {}
        self._claimed_stems: list[Path] = []
        self._displaced_stems: list[Path] = []

    def assign_stems(self) -> list[_PlannedScene]:
        """Return the scenes in order, each once, with their final stems."""
        # Earlier results come first, so that the order of the inputs does not change any name.
        new_scenes = [scene for scene in self._scenes if not self._reserve_earlier_stem(scene)]
        for scene in new_scenes:
            scene.stem = self.allocator.allocate_stem(scene.stem, SCENE_SUFFIXES, partial(self._claim_stem, scene))
        if stems := self._displaced_stems:
            others = f" and {len(stems) - 1} more" if len(stems) > 1 else ""
            logger.warning(f"Keeping {stems[0]}.json{others}, from another input; the new outputs are numbered")
        remote_scenes = [scene for scene in self._scenes if scene.valid_state and scene.valid_state.remote_versions]
        with ThreadPoolExecutor(_REMOTE_CHECK_THREAD_COUNT) as pool:
            for scene, is_unchanged in zip(remote_scenes, pool.map(_is_source_unchanged, remote_scenes), strict=True):
                if not is_unchanged:
                    self._reject_result(scene)
        return self._scenes

    def release_unused_claims(self) -> None:
        """Free the names of the scenes that failed or were not reached."""
        for stem in self._claimed_stems:
            if (state := read_state(stem)) and not state.is_committed:
                with suppress(OSError):
                    get_state_path(stem).unlink()

    def _reject_result(self, scene: _PlannedScene) -> None:
        """Plan to replace a scene's stale result, or to write beside it if the user has edited it."""
        scene.valid_state = None
        if not all(can_overwrite(Path(f"{scene.stem}{suffix}")) for suffix in SCENE_SUFFIXES):
            scene.stem = self.allocator.allocate_stem(scene.stem, SCENE_SUFFIXES, partial(self._claim_stem, scene))

    def _reserve_earlier_stem(self, scene: _PlannedScene) -> bool:
        """Reserve the stem of the scene's latest result, if that result is valid or may be replaced."""
        states = self._read_stored_states(scene.stem)
        earlier = states.get(scene.key) or _adopt_moved_result(scene, states)
        if not earlier:
            return False
        stem, scene.valid_state = earlier
        state = scene.valid_state
        is_valid = state.options_digest == self._options.digest and is_result_intact(stem, state)
        if not (is_valid and (state.remote_versions or _is_source_unchanged(scene))):
            scene.valid_state = None
        is_usable = scene.valid_state or all(can_overwrite(Path(f"{stem}{suffix}")) for suffix in SCENE_SUFFIXES)
        if is_usable and self.allocator.reserve_stem(stem, SCENE_SUFFIXES):
            scene.stem = stem
            return True
        scene.valid_state = None
        return False

    def _read_stored_states(self, preferred_stem: Path) -> dict[str, tuple[Path, SceneState]]:
        """Return the latest result of each source among STEM, STEM-2, STEM-3, ..., by the source's key."""
        if preferred_stem not in self._stored_states:
            directory = preferred_stem.parent
            if directory not in self._stored_names:
                self._stored_names[directory] = _index_stored_names(directory)
            stems = [directory / name for name in self._stored_names[directory].get(preferred_stem.name, ())]
            results = [(stem, state) for stem in stems if (state := read_state(stem))]
            results.sort(key=lambda result: result[1].run_start_ns)
            self._stored_states[preferred_stem] = {state.source: (stem, state) for stem, state in results}
        return self._stored_states[preferred_stem]

    def _claim_stem(self, scene: _PlannedScene, stem: Path) -> bool:
        """Record that `scene` owns `stem`, unless another scene does."""
        state, has_result = read_state(stem), os.path.lexists(f"{stem}.json")
        if state and (has_result or not state.is_committed):
            is_available = state.source == scene.key
        else:
            is_available = not has_result or _is_result_of(stem, scene)
        if not is_available:
            self._displaced_stems += [stem] * has_result
            return False
        try:
            write_state(stem, SceneState(scene.key))
        except OSError as error:
            if error.errno not in (errno.ENAMETOOLONG, errno.EEXIST, errno.ENOTDIR):  # These fail only this scene.
                raise
        self._claimed_stems.append(stem)
        return True


def _index_stored_names(directory: Path) -> dict[str, list[str]]:
    """Map each NAME to those of NAME, NAME-2, NAME-3, ... that have a state file in `directory`."""
    names = defaultdict(list)
    with suppress(OSError):
        for filename in os.listdir(directory / STATE_DIRECTORY_NAME):  # noqa: PTH208 - There are four for each scene.
            if (name := filename.removesuffix(STATE_SUFFIX)) != filename:
                for key in {name, re.sub(r"-\d+$", "", name)}:
                    names[key].append(name)
    return names


def _is_source_unchanged(scene: _PlannedScene) -> bool:
    """Compare the source with `scene.valid_state`. A remote file that has no validator counts as changed."""
    state, version = scene.valid_state, SourceVersion(scene.source)
    assert state
    if version.digest is None or version.digest != state.source_digest:
        return False
    current_versions = version.fetch_remote_versions(key for key, value in state.remote_versions.items() if value)
    if isinstance(scene.source, ItemSource):  # The unchanged item is the validator of files that have none.
        return all(value in (None, state.remote_versions[key]) for key, value in current_versions.items())
    return current_versions == state.remote_versions


def _adopt_moved_result(
    scene: _PlannedScene, states: dict[str, tuple[Path, SceneState]]
) -> tuple[Path, SceneState] | None:
    """Transfer to `scene` the result of the same local files, if their directory has been moved or renamed since."""
    digest = SourceVersion(scene.source).digest if states and not is_url(scene.source) else None
    for key, (stem, state) in states.items():
        if digest and state.source_digest == digest and not os.path.lexists(key):
            del states[key]
            return stem, transfer_result(stem, state, str(scene.source), scene.key)
    return None


def _is_result_of(stem: Path, scene: _PlannedScene) -> bool:
    """Return whether a result that has no state file, such as one of an earlier release, names `scene`."""
    with suppress(KeyError, OSError, TypeError, ValueError):
        image = json.loads(Path(f"{stem}.json").read_bytes())["image"]
        return image == redact_url(scene.source) or get_source_key(image) == scene.key
    return True  # It is empty.


def register_run(manifest: Manifest, directory: Path) -> None:
    """Number the run's name if another run's tables have it, and write the manifest."""
    preferred_name = manifest.name
    with convert_storage_errors(directory), lock_names(directory):
        for number in count(2):
            if _can_replace_run(manifest, directory):
                return manifest.write(directory)
            manifest.name = f"{preferred_name}-{number}"


def _can_replace_run(manifest: Manifest, directory: Path) -> bool:
    """Return whether the earlier run of the same name, if any, had the same inputs or only scenes of this run."""
    if earlier := read_manifest(get_manifest_path(directory, manifest.name)):
        earlier_names = {entry.name for entry in earlier.entries if entry.name and not entry.error}
        earlier_videos = {entry.source for entry in earlier.videos if not entry.error}
        return earlier.inputs_digest == manifest.inputs_digest or (
            earlier_names <= {entry.name for entry in manifest.entries}
            and earlier_videos <= {entry.source for entry in manifest.videos}
        )
    csv_path = directory / f"{manifest.name}.csv"  # Earlier releases wrote no manifest.
    if not is_unmodified_output(csv_path):
        return True
    rows = csv.DictReader(io.StringIO(csv_path.read_text("utf-8")))
    return {row.get("image") for row in rows} <= {entry.image for entry in manifest.entries}
