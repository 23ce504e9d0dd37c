"""`kcpnet detect`."""

import signal
import sys
import threading
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from tqdm import tqdm

from ...ais import create_ais_stages, serialize_ais_arguments
from ...errors import KCPNetError
from ...imagery.sensors import get_sensors
from ...inference.detector import Detector
from ...results.output_paths import capture_error
from ...results.run import Run
from ...results.schema import SceneStatus
from ...survey.catalog import CatalogResult, resolve_inputs
from ...survey.manifest import ManifestEntry
from ...survey.planning import SurveyPlan, plan_survey
from ...survey.runner import execute_survey
from ...survey.search import SearchOptions
from ...utils.export_formats import parse_export_formats
from ..batch import iter_successful_results
from ..dry_run import print_catalog_scenes, print_input_scenes
from ..options import get_detector_arguments
from ..run_summary import print_run_summary

_DEFAULT_VIDEO_MODEL = "ship_types"


@contextmanager
def _exit_on_sigterm() -> Iterator[None]:
    """Turn a job scheduler's SIGTERM into SystemExit, so that the finished scenes are reported as after Ctrl-C."""
    with ExitStack() as handlers:
        if threading.current_thread() is threading.main_thread():
            previous_handler = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
            handlers.callback(signal.signal, signal.SIGTERM, previous_handler)
        yield


def _print_error(message: str) -> None:
    tqdm.write(f"kcpnet detect: error: {message}", sys.stderr)


def _count_failures(run: Run) -> int:
    return sum(not scene.has_result and scene.status != SceneStatus.EXCLUDED for scene in run.scenes)


def _print_scene_summary(run: Run) -> None:
    results = [scene.fields for scene in run.scenes if scene.has_result]
    for sensor, model, threshold in dict.fromkeys(
        (each["sensor"], each["model"], each["score_threshold"]) for each in results
    ):
        sensor_name = get_sensors()[sensor].display_name if sensor else "Plain"
        print(f"{sensor_name} imagery: the model is {model}, with the score threshold {threshold:.2f}")
    if inland_count := sum(each.get("inland_count") or 0 for each in results):
        print(f"{inland_count} inland candidates with no adjacent water were dropped; --no-land-filter keeps them")
    print_run_summary(run)
    if failure_count := _count_failures(run):
        print(f"kcpnet detect: {failure_count} failed", file=sys.stderr)


def _detect_videos(args: Namespace, plan: SurveyPlan) -> None:
    """Process the videos of `plan`, and record each outcome in its manifest."""
    if not plan.video_stems:
        return
    from ...results.detect_video import VideoSummary, detect_video  # noqa: PLC0415 - Only video needs PyAV.

    arguments = get_detector_arguments(args)
    arguments["weights"] = args.weights or _DEFAULT_VIDEO_MODEL
    detector = Detector(**arguments)
    if args.time:
        print("kcpnet detect: --time does not apply to videos, whose times are relative to the start", file=sys.stderr)
    print(f"Video: the model is {detector.model.name}, with the score threshold {detector.score_threshold:.2f}")

    def process_video(entry: ManifestEntry, path: Path, stem: Path) -> VideoSummary | KCPNetError:
        result = capture_error(path, partial(detect_video, detector, path, stem, *areas))
        if isinstance(result, KCPNetError):
            entry.error = str(result)
        else:
            entry.video_fields = {
                "detection_count": result.detection_count,
                "model": detector.model.name,
                "score_threshold": detector.score_threshold,
                "message": f"a video of {result.frame_count} frames",
            }
        return result

    with ExitStack() as resources:
        areas = plan.options.open_areas(resources)
        results = map(process_video, plan.manifest.videos, plan.video_stems, plan.video_stems.values())
        summaries = list(iter_successful_results("detect", results, len(plan.video_stems), "Videos"))
    detection_count = sum(summary.detection_count for summary in summaries)
    frame_count = sum(summary.frame_count for summary in summaries)
    print(f"{detection_count} detections in {frame_count} frames of {len(summaries)} videos, written to {args.out}")


def run_command(args: Namespace) -> int:
    """Detect ships in every input. The exit status is 1 if any of them failed."""
    detector_arguments = get_detector_arguments(args) | {"land_filter": args.land_filter}
    options = SearchOptions(detector_arguments, args.aoi, args.water_mask, args.time)
    ais_arguments = args.ais or (), args.ais_columns, args.infrastructure or ()
    stages, export_formats = create_ais_stages(*ais_arguments), parse_export_formats(args.export)
    query = {"datetime": args.datetime, "collection": args.collection, "max_cloud": args.max_cloud}
    inputs = resolve_inputs(args.inputs, args.catalog, args.aoi, args.sensor, **query)
    if isinstance(inputs, CatalogResult):
        if args.dry_run:
            return print_catalog_scenes(inputs)
        print(inputs.format_summary())
    elif args.dry_run:
        return print_input_scenes(inputs, args.out)
    with _exit_on_sigterm(), plan_survey(inputs, args.out, options) as plan:
        plan.manifest.ais_arguments = serialize_ais_arguments(*ais_arguments)
        if reused_count := sum(bool(entry.name) for entry in plan.manifest.entries) - len(plan.tasks):
            print(f"{reused_count} scenes are unchanged since their results were written, and {len(plan.tasks)} remain")
        run = execute_survey(
            plan, stages, _print_error, args.scheduler, partial(_detect_videos, args, plan), export_formats
        )
    if run.scenes:
        _print_scene_summary(run)
    return int(any(entry.error for entry in plan.manifest.videos) or _count_failures(run) > 0)
