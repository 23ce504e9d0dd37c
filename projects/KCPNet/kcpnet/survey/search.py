"""The search of single scenes, each of which ends with a committed result on disk or with an error."""

from collections import deque
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, nullcontext
from dataclasses import asdict, dataclass, field
from datetime import datetime
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

from ..checkpoint.header import SHIPPED_MODELS, resolve_model_path
from ..errors import KCPNetError
from ..imagery.acquisition import describe_acquisition
from ..imagery.geo.georeference import open_gdal_environment
from ..imagery.io.http import redact_url
from ..imagery.land import open_water_mask
from ..imagery.regions import Area, make_region_factory, read_aoi
from ..inference.detector import Detector
from ..inference.measurements import Measurements
from ..inference.scene_job import SceneResult
from ..results.output_paths import Source, capture_error
from ..results.report import build_scene_preview
from ..results.writers import SceneFiles, encode_scene_files, write_scene_files
from ..utils.files import convert_storage_errors
from .coverage import describe_coverage
from .fingerprint import (
    SourceVersion,
    compute_digest,
    describe_option_file,
    get_package_version,
    get_source_key,
    list_remote_keys,
)
from .store import SceneState, assign_ids, write_state

_WRITER_THREAD_COUNT = 3
_MAX_PENDING_WRITES = 2 * _WRITER_THREAD_COUNT


@dataclass(frozen=True)
class SearchOptions:
    """Everything but the scene on which a scene's result depends. It can be pickled.

    Attributes:
        detector_arguments: the keyword arguments of `Detector`.
        aoi: see `read_aoi`.
        water_mask: see `open_water_mask`.
        time: replaces the acquisition time of each scene. It is in UTC.
    """

    detector_arguments: dict[str, Any] = field(default_factory=dict)
    aoi: str | None = None
    water_mask: str | None = None
    time: datetime | None = None

    @cached_property
    def digest(self) -> str:
        """A hash of the options, of the files that they name, and of KCPNet's version."""
        values = asdict(self)
        arguments = {"runtime": "auto", "land_filter": True} | values.pop("detector_arguments")
        weights = arguments.pop("weights", None)
        model_paths = SHIPPED_MODELS.values() if weights is None else [resolve_model_path(weights)]
        values |= arguments | {"models": list(map(describe_option_file, model_paths))}
        values |= {key: describe_option_file(values[key]) for key in ("aoi", "water_mask") if values[key]}
        values["version"] = get_package_version()
        return compute_digest({key: value for key, value in values.items() if value is not None})

    def open_areas(self, resources: ExitStack) -> tuple[Area | None, Area | None]:
        """Return the AOI and the water mask, which stays open until `resources` is closed."""
        aoi = None if self.aoi is None else read_aoi(self.aoi)
        return aoi, None if self.water_mask is None else resources.enter_context(open_water_mask(self.water_mask))


@dataclass(frozen=True)
class SceneTask:
    """A scene to search. It can be pickled.

    Attributes:
        source: the scene.
        directory: the output directory.
        name: see `RunScene.name`.
        run_start_ns: see `SceneState`.
        max_overview_size: the maximum side of the scene's image in the HTML report, in pixels.
    """

    source: Source
    directory: Path
    name: str
    run_start_ns: int
    max_overview_size: int


SearchOutcome = tuple[SceneTask, KCPNetError | None]


class EncodedResult(NamedTuple):
    """Everything that is stored for a scene. It can be pickled."""

    files: SceneFiles
    state: SceneState
    preview: dict[str, Any]


def commit_result(task: SceneTask, result: EncodedResult) -> None:
    """Write the files of a result, and last the state file that marks them as valid."""
    stem = task.directory / task.name
    with convert_storage_errors(task.directory):
        # An earlier state must not commit a mix of old and new files.
        write_state(stem, SceneState(result.state.source))
        write_scene_files(stem, result.files)
        write_state(stem, result.state, result.preview)


class SceneSearcher:
    """Holds the models, the AOI and the water mask of `options` for any number of searches. Close it after use."""

    def __init__(self, options: SearchOptions) -> None:
        self._options, self._options_digest = options, options.digest  # Before the files are read.
        self._detector = Detector(**options.detector_arguments)
        self._resources = ExitStack()
        self._aoi, self._water_mask = options.open_areas(self._resources)

    def close(self) -> None:
        """Close the water mask."""
        self._resources.close()

    def search(self, tasks: Sequence[SceneTask]) -> Generator[SearchOutcome, None, None]:
        """Search each scene, and write its files in a thread pool while the next one runs.

        Yields:
            Each task in order, with its error, or with None after its result has been committed.

        Raises:
            OutputError: if the output directory is full or read-only.
        """
        versions: deque[SourceVersion] = deque()

        def iter_sources() -> Iterator[Source]:
            for task in tasks:
                versions.append(SourceVersion(task.source))  # First, so that a change during the search is noticed.
                yield task.source

        create_region = make_region_factory(self._aoi, self._water_mask)
        results = self._detector.scan_each(iter_sources(), create_region, with_previews=True, show_progress=True)
        pending: deque[Future[SearchOutcome]] = deque()
        with ThreadPoolExecutor(_WRITER_THREAD_COUNT) as pool:
            for task, result in zip(tasks, results, strict=True):
                pending.append(pool.submit(self._finish_task, task, result, versions.popleft()))
                while pending and (pending[0].done() or len(pending) > _MAX_PENDING_WRITES):
                    yield pending.popleft().result()
            yield from (future.result() for future in pending)

    def search_in_memory(self, task: SceneTask, field_overrides: dict[str, Any]) -> EncodedResult | KCPNetError:
        """Search one scene without writing any file. `field_overrides` replace top-level keys of its result."""
        version, create_region = SourceVersion(task.source), make_region_factory(self._aoi, self._water_mask)
        (result,) = self._detector.scan_each([task.source], create_region, with_previews=True)
        if isinstance(result, KCPNetError):
            return result
        return capture_error(task.source, partial(self._encode_result, task, result, version, field_overrides))

    def _finish_task(self, task: SceneTask, result: SceneResult | KCPNetError, version: SourceVersion) -> SearchOutcome:
        if isinstance(result, KCPNetError):
            return task, result
        return task, capture_error(
            task.source, lambda: commit_result(task, self._encode_result(task, result, version, {}))
        )

    def _encode_result(
        self, task: SceneTask, result: SceneResult, version: SourceVersion, field_overrides: dict[str, Any]
    ) -> EncodedResult:
        scene = result.scene
        assert result.overview is not None and result.thumbnails is not None and scene.product
        scene.time = self._options.time or scene.time
        with open_gdal_environment() if scene.georeference else nullcontext():  # One for all transforms.
            fields = self._describe_scene(task, result) | field_overrides
            measurements = Measurements(result.detections, scene)
            records = measurements.to_records(result.model.class_names)
            assign_ids(task.name, fields["time"], records)
            preview = build_scene_preview(measurements, result.thumbnails, result.overview, task.max_overview_size)
            files = encode_scene_files(result, measurements, records, fields)
        state = SceneState(
            get_source_key(task.source),
            self._options_digest,
            version.digest,
            version.fetch_remote_versions(list_remote_keys(scene.product)),
            task.run_start_ns,
            has_geojson=bool(scene.georeference),
        )
        return EncodedResult(files, state, preview)

    def _describe_scene(self, task: SceneTask, result: SceneResult) -> dict[str, Any]:
        """Return the top-level keys of the scene's JSON and GeoJSON files."""
        scene = result.scene
        return {
            "image": redact_url(task.source),
            "sensor": scene.sensor,
            "time": scene.time and scene.time.isoformat(),
            "model": result.model.name,
            "score_threshold": result.model.score_threshold,
            "width": scene.width,
            "height": scene.height,
            "gsd_m": scene.gsd and round(max(scene.gsd), 3),
            "inland_count": result.inland_count,
            **asdict(result.provenance),
            **describe_coverage(result, [area for area in (self._aoi, self._water_mask) if area]),
            "acquisition": describe_acquisition(scene),
        }
