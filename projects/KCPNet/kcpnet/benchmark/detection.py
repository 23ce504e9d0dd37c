"""The speed of `Detector`, compared with a YOLO baseline if Ultralytics is installed."""

import multiprocessing
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from itertools import cycle
from pathlib import Path
from statistics import mean, median
from typing import Any

import cv2
import numpy as np

from ..data import load_dataset
from ..data.synthesis.demo_scenes import generate_scene
from ..imagery.images import convert_format
from ..inference import Detector
from ..inference.runtimes.base import TILE_SIZE, Runtime, Task, get_gpu_batch_size, pad_batch
from ..inference.runtimes.fixed_shape_runtime import FixedShapeRuntime
from ..structures import Detections
from .yolo_baseline import ARCHITECTURE, YoloBaseline

_MAX_DATASET_IMAGES = 144
_MAX_GENERATED_IMAGES = 24
_ROUND_COUNT = 3
# The delay between two detectors, in which the worker threads of the first stop spin-waiting.
_COOLDOWN_SECONDS = 0.2

_STUB_NAME = "Detector, host only (network stubbed out)"
_BASELINE_NAME = f"{ARCHITECTURE}, predict"
_STUB_SHIP_SPACING = 256  # In pixels: 4 ships in a 500 px image, and 16 in a tile.

_DetectFunction = Callable[[Any], object]


@dataclass(frozen=True)
class DetectionTiming:
    """The timing of one detector on one case. The field names are the keys of a row in detect.json.

    Attributes:
        case: a description of the input.
        contestant: the name of the detector.
        milliseconds: the time per call.
        megapixels_a_second: the throughput.
        vs_baseline: the baseline's time in this case divided by `milliseconds`, or None without a baseline.
    """

    case: str
    contestant: str
    milliseconds: float
    megapixels_a_second: float
    vs_baseline: float | None


class _StubRuntime:
    """A `Runtime` that assembles batches as on a GPU, and returns a grid of ships without running a network."""

    name = "stub"
    prefers_fixed_shapes = True
    worker_count = FixedShapeRuntime.worker_count
    tile_size = TILE_SIZE

    def __init__(self, runtime: Runtime) -> None:
        self.size_divisibility, self.pad_value = runtime.size_divisibility, runtime.pad_value
        centers = np.mgrid[100:TILE_SIZE:_STUB_SHIP_SPACING, 100:TILE_SIZE:_STUB_SHIP_SPACING].reshape(2, -1).T * 1.0
        count = len(centers)
        rotated_boxes = np.hstack([centers, np.tile([20, 4, 45], (count, 1))])
        boxes = np.hstack([centers - 8, centers + 8])
        self._ships = Detections(boxes, np.ones(count, np.float32), np.zeros(count, np.int64), rotated_boxes)

    def get_batch_size(self, height: int, width: int) -> int:
        return get_gpu_batch_size(0, height, width)

    def warm_up(self) -> None:
        pass

    def create_task(self, images: Sequence[np.ndarray], score_threshold: float, is_single_batch: bool) -> Task:
        def run_batch() -> list[Detections]:
            _, image_sizes = pad_batch(images, self.size_divisibility, self.pad_value)
            return [self._ships[(self._ships.boxes[:, 2:] < size[::-1]).all(axis=1)] for size in image_sizes]

        return run_batch


def load_images(directory: Path | None, bands: Any = (), max_count: int = _MAX_DATASET_IMAGES) -> list[np.ndarray]:
    """Read a dataset's validation images, followed by its training images.

    Args:
        directory: the dataset directory. If it is None, up to 24 images are generated.
        bands: the bands to read from multi-band images.
        max_count: the maximum number of images.

    Returns:
        uint8 arrays of shape (H, W) or (H, W, C).
    """
    if directory is None:
        rng = np.random.default_rng(0)
        return [generate_scene(rng, 500)[0] for _ in range(min(max_count, _MAX_GENERATED_IMAGES))]
    dataset = load_dataset(directory, bands)
    splits = [split for split in ("val", "train") if split in dataset.splits]
    return [sample.read() for sample in dataset.get_samples(*splits)[:max_count]]


def make_mosaic(images: list[np.ndarray], side: int) -> np.ndarray:
    """Tile a uint8 grayscale array of shape (side, side) with `images`, repeating them as needed."""
    height, width = np.min([image.shape[:2] for image in images], axis=0)
    mosaic = np.empty((side, side), np.uint8)
    image_cycle = cycle(images)
    for y in range(0, side, height):
        for x in range(0, side, width):
            tile = mosaic[y : y + height, x : x + width]
            tile[:] = convert_format(next(image_cycle), "L")[: tile.shape[0], : tile.shape[1], 0]
    return mosaic


def _time_call(function: _DetectFunction, argument: object) -> float:
    start = time.perf_counter()
    function(argument)
    return time.perf_counter() - start


def _make_timings(case_name: str, seconds_by_name: dict[str, float], pixel_count: float) -> Iterator[DetectionTiming]:
    baseline_seconds = seconds_by_name.get(_BASELINE_NAME)
    for name, seconds in seconds_by_name.items():
        ratio = baseline_seconds / seconds if baseline_seconds and name != _STUB_NAME else None
        yield DetectionTiming(case_name, name, 1000 * seconds, pixel_count / seconds / 1e6, ratio)


def _load_detector(weights: str | None, device: str) -> Detector:
    detector = Detector(weights, device=device, runtime="auto")
    detector.model.predictor  # noqa: B018 (builds the predictor outside the timed calls)
    return detector


def _time_first_scene(name: str, weights: str | None, device: str, scene: np.ndarray) -> tuple[float, float]:
    """Return the seconds to load and warm up a detector, and those for its first scene. Call it in a new process."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        start = time.perf_counter()
        is_baseline = name == _BASELINE_NAME
        detect: _DetectFunction = (
            YoloBaseline(device, Path(temporary_directory)).predict_tiled
            if is_baseline
            else _load_detector(weights, device)
        )
        return time.perf_counter() - start, _time_call(detect, scene)


def _compare_first_scenes(
    names: list[str], weights: str | None, device: str, scene: np.ndarray
) -> Iterator[DetectionTiming]:
    """Give each detector its own process, so that neither profits from the libraries that the other initialized."""
    seconds = {}
    for name in names:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            seconds[name] = pool.submit(_time_first_scene, name, weights, device, scene).result()
    yield from _make_timings("loading and the first scene", {name: sum(seconds[name]) for name in names}, scene.size)
    yield from _make_timings(f"the first {len(scene)} px scene", {name: seconds[name][1] for name in names}, scene.size)


def _detect_each(detector: Detector, sources: list[Any]) -> object:
    return list(detector.each(sources))


def _detect_directory(detector: Detector, directory: Path) -> object:
    return _detect_each(detector, sorted(directory.iterdir()))


def _write_images(images: list[np.ndarray], directory: Path) -> None:
    directory.mkdir()
    for index, image in enumerate(images):
        cv2.imwrite(
            str(directory / f"{index:06}.png"), convert_format(image, "BGR" if image.shape[2:] == (3,) else "BANDS")
        )


def _compare_detectors(
    case_name: str, detectors: dict[str, _DetectFunction], inputs: list[Any], pixels_per_input: float
) -> Iterator[DetectionTiming]:
    """Time the detectors in interleaved rounds, and yield the median over the rounds of each mean time per input."""
    round_seconds: dict[str, list[float]] = {name: [] for name in detectors}
    for detect in detectors.values():
        detect(inputs[0])  # Warm-up.
    for _ in range(_ROUND_COUNT):
        for name, detect in detectors.items():
            time.sleep(_COOLDOWN_SECONDS)
            round_seconds[name].append(mean(_time_call(detect, argument) for argument in inputs))
    yield from _make_timings(case_name, {name: median(round_seconds[name]) for name in detectors}, pixels_per_input)


def time_detection(weights: str | None, device: str, images: list[np.ndarray], side: int) -> Iterator[DetectionTiming]:
    """Time detection on single images, a sequence of images, a directory and a large scene.

    The directory holds PNG files, and the other inputs are in host memory. Each timing ends when the detections
    are on the host.

    Args:
        weights: a model file or the name of a shipped model. None selects the default model.
        device: the device on which the detectors run.
        images: uint8 arrays of shape (H, W) or (H, W, C).
        side: the side in pixels of the square scene, which is a mosaic of `images`.

    Yields:
        One timing per case and detector.
    """
    scene = make_mosaic(images, side)
    pixel_count = sum(image.shape[0] * image.shape[1] for image in images)
    has_baseline = find_spec("ultralytics") is not None
    yield from _compare_first_scenes(["Detector", *[_BASELINE_NAME] * has_baseline], weights, device, scene)

    detectors = {"Detector": _load_detector(weights, device), _STUB_NAME: _load_detector(weights, device)}
    predictor = detectors[_STUB_NAME].model.predictor
    predictor.runtime, predictor.tile_size = _StubRuntime(predictor.runtime), _StubRuntime.tile_size
    image_detectors: dict[str, _DetectFunction] = dict(detectors)
    scene_detectors: dict[str, _DetectFunction] = dict(detectors)
    batch_detectors: dict[str, _DetectFunction] = {name: partial(_detect_each, detectors[name]) for name in detectors}
    directory_detectors: dict[str, _DetectFunction] = {
        name: partial(_detect_directory, detectors[name]) for name in detectors
    }
    with tempfile.TemporaryDirectory() as temporary_directory:
        image_directory = Path(temporary_directory, "images")
        _write_images(images, image_directory)
        if has_baseline:
            baseline = YoloBaseline(device, Path(temporary_directory))
            image_detectors[_BASELINE_NAME] = lambda image: baseline.predict([image])
            batch_detectors[_BASELINE_NAME] = baseline.predict_batches
            directory_detectors[_BASELINE_NAME] = baseline.predict_directory
            scene_detectors[_BASELINE_NAME] = baseline.predict_tiled
            if device == "cpu":
                image_detectors[f"{ARCHITECTURE}, its network in ONNX Runtime"] = baseline.create_onnx_runner()
        yield from _compare_detectors("an image", image_detectors, images, pixel_count / len(images))
        yield from _compare_detectors(f"{len(images)} images", batch_detectors, [images], pixel_count)
        yield from _compare_detectors(
            f"a directory of {len(images)}", directory_detectors, [image_directory], pixel_count
        )
        yield from _compare_detectors(f"a {side} px scene", scene_detectors, [scene], scene.size)
