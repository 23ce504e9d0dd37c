"""A whole run: planning, searching the scenes that have no valid result, and reporting."""

import logging
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from datetime import datetime, timezone
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tqdm import tqdm

from ..ais import Paths, create_ais_stages, serialize_ais_arguments
from ..errors import AisError, ClusterError, KCPNetError, OutputError
from ..imagery.io.http import is_url
from ..results.run import Run, Stage
from ..results.schema import SceneStatus
from ..utils.export_formats import parse_export_formats
from ..utils.files import convert_storage_errors
from .catalog import resolve_inputs
from .planning import SurveyPlan, plan_survey, register_run
from .reporting import report_run
from .search import SceneSearcher, SearchOptions

if TYPE_CHECKING:
    from distributed import Client

    from .cluster import ClusterSearcher

logger = logging.getLogger(__name__)


def run_survey(
    inputs: str | os.PathLike | Sequence[str | os.PathLike] = (),
    output_directory: str | os.PathLike = "results",
    *,
    catalog: str | None = None,
    datetime: str | None = None,
    collection: str | None = None,
    max_cloud: float | None = None,
    aoi: str | os.PathLike | None = None,
    water_mask: str | os.PathLike | None = None,
    time: datetime | None = None,
    ais: Paths = (),
    ais_columns: Mapping[str, str] | None = None,
    infrastructure: Paths = (),
    export: str | Sequence[str] = (),
    stages: Sequence[Stage] = (),
    scheduler: "str | Client | None" = None,
    **detector_arguments: Any,
) -> Run:
    """Search the scenes that have no valid result yet, and write the run's files, as `kcpnet detect` does.

    A scene that fails is logged, and has the status "failed". After a KeyboardInterrupt, the run's files are written
    from the finished scenes before it propagates.

    Args:
        inputs: one or more images, products, directories or URLs. Videos are skipped.
        output_directory: receives all files.
        catalog: a STAC API to search instead of `inputs`; see `search_catalog`, as for the next three.
        datetime: the date range.
        collection: the collection, if it is not the default for `sensor`.
        max_cloud: the maximum cloud cover in percent.
        aoi: "WEST,SOUTH,EAST,NORTH", a WKT polygon, or a vector file, whose named polygons are the zones.
        water_mask: a raster or a vector file, or "coast".
        time: replaces the acquisition time of each scene. It is in UTC unless it has a time zone.
        ais: one or more AIS files or directories, with which the detections are matched.
        ais_columns: their column names by field, such as {"time": "received_at"}, if they are not recognized.
        infrastructure: one or more files with the points or polygons of fixed structures.
        export: the formats to write too: "kmz", "geojson", "coco", "yolo", "yolo-obb" or "dota".
        stages: functions that annotate the run after the built-in stages, and before ships are counted.
        scheduler: the address of a Dask scheduler, or a `distributed.Client`, whose workers search the scenes.
        **detector_arguments: the arguments of `Detector`, such as `weights` and `score_threshold`.

    Returns:
        The run, with the `paths` that were written.

    Raises:
        KCPNetError: if an argument is invalid, the output directory is full or read-only, or the cluster fails.
    """
    export_formats = parse_export_formats(export)
    stages = [*create_ais_stages(ais, ais_columns, infrastructure), *stages]
    sources = [inputs] if isinstance(inputs, str | os.PathLike) else inputs
    options = SearchOptions(
        detector_arguments,
        None if aoi is None else os.fspath(aoi),
        None if water_mask is None else os.fspath(water_mask),
        time and time.replace(tzinfo=time.tzinfo or timezone.utc).astimezone(timezone.utc),
    )
    paths = [str(source) if is_url(source) else Path(source) for source in sources]
    query = {"datetime": datetime, "collection": collection, "max_cloud": max_cloud}
    scenes = resolve_inputs(paths, catalog, options.aoi, detector_arguments.get("sensor"), **query)
    with plan_survey(scenes, Path(output_directory), options) as plan:
        plan.manifest.ais_arguments = serialize_ais_arguments(ais, ais_columns, infrastructure)
        for path in plan.video_stems:
            logger.warning(f"Skipping the video {path}, which only `kcpnet detect` processes")
        return execute_survey(plan, stages, scheduler=scheduler, export_formats=export_formats)


def execute_survey(
    plan: SurveyPlan,
    stages: Sequence[Stage],
    report_error: Callable[[str], None] = logger.error,
    scheduler: "str | Client | None" = None,
    process_videos: Callable[[], None] = lambda: None,
    export_formats: Sequence[str] = (),
) -> Run:
    """Search the scenes of `plan`, and report the run, also if an interrupt, an exit or a `KCPNetError` stops it.

    Args:
        plan: the work.
        stages: see `run_survey`.
        report_error: is called with the message of each input that fails.
        scheduler: see `run_survey`.
        process_videos: is called after the scenes, and records each outcome in `plan.manifest.videos`.
        export_formats: the result of `parse_export_formats`. A run that is stopped writes no new export.
    """
    with ExitStack() as resources:
        # An invalid option must fail before the manifest calls the earlier results stale.
        searcher = resources.enter_context(closing(_create_searcher(plan.options, scheduler))) if plan.tasks else None
        register_run(plan.manifest, plan.directory)
        for entry in plan.manifest.entries:
            if entry.error:
                report_error(entry.error)
        try:
            try:
                if searcher:
                    _search_scenes(plan, searcher, report_error)
                process_videos()
            finally:
                with convert_storage_errors(plan.directory):
                    plan.manifest.write(plan.directory)
        except OutputError:
            raise
        except (KeyboardInterrupt, SystemExit, KCPNetError):
            run = report_run(plan.directory, plan.manifest, stages)
            statuses = [scene.status for scene in run.scenes] + [row["status"] for row in run.video_rows]
            finished_count = sum(status not in (SceneStatus.FAILED, SceneStatus.PENDING) for status in statuses)
            path = run.paths.get(".html") or run.paths[".scenes.csv"]
            logger.warning(
                f"Stopped after {finished_count} of {len(statuses)} scenes, which {path} shows. "
                "Run the same command again to continue"
            )
            raise
    try:
        return report_run(plan.directory, plan.manifest, stages, export_formats)
    except AisError as error:  # Only the headers were checked before the search.
        raise AisError(f"{error}. The finished scenes will not be searched again") from error


def _create_searcher(options: SearchOptions, scheduler: "str | Client | None") -> "SceneSearcher | ClusterSearcher":
    if scheduler is None:
        return SceneSearcher(options)
    if not find_spec("distributed"):
        raise ClusterError('--scheduler needs Dask: pip install "dask[distributed]"')
    from .cluster import ClusterSearcher  # noqa: PLC0415 - Dask is optional.

    return ClusterSearcher(options, scheduler)


def _search_scenes(
    plan: SurveyPlan, searcher: "SceneSearcher | ClusterSearcher", report_error: Callable[[str], None]
) -> None:
    """Run the tasks, and record their errors in the manifest."""
    entries = {entry.name: entry for entry in plan.manifest.entries}
    with closing(searcher.search(plan.tasks)) as outcomes:
        for task, error in tqdm(outcomes, "Images", len(plan.tasks), disable=None if len(plan.tasks) > 1 else True):
            if error:
                entries[task.name].error = str(error)
                report_error(str(error))
