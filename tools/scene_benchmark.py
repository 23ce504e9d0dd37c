"""Benchmark tiled inference and high-bit-depth input on ISDD, against separate images and, if it is installed, SAHI."""

import argparse
import importlib.util
import math
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import rasterio

from kcpnet import Detector
from kcpnet.data import Sample, load_dataset
from kcpnet.evaluation.metrics import EvaluationResult
from kcpnet.structures import Annotations, Detections
from kcpnet.utils.memory import disable_malloc_trimming

IMAGE_SIZE = 500  # Pixels per side of an ISDD image.
ISDD_GSD = 15  # Meters per pixel.
LANDSAT_GSD = 30


def write_geotiff(path: Path, strips: Iterable[np.ndarray], size: int, dtype: str, gsd: float) -> None:
    """Write a square single-band GeoTIFF of `size` pixels per side from horizontal strips, top to bottom."""
    transform = rasterio.transform.from_origin(400_000, 4_000_000, gsd, gsd)
    options = {"dtype": dtype, "tiled": True, "crs": "EPSG:32633", "transform": transform}
    with rasterio.open(path, "w", "GTiff", size, size, 1, **options) as raster:
        top = 0
        for strip in strips:
            raster.write(strip, 1, window=((top, top + len(strip)), (0, size)))
            top += len(strip)


def write_mosaic(path: Path, samples: list[Sample], grid_size: int) -> Sample:
    """Write a mosaic of `grid_size` × `grid_size` images, repeating `samples` if necessary, and return its sample."""
    grid = [[samples[(y * grid_size + x) % len(samples)] for x in range(grid_size)] for y in range(grid_size)]
    size = grid_size * IMAGE_SIZE
    write_geotiff(path, (np.hstack([sample.read() for sample in row]) for row in grid), size, "uint8", ISDD_GSD)
    cells = np.ndindex(grid_size, grid_size)
    boxes = np.concatenate([grid[y][x].boxes + np.array([x, y, x, y]) * IMAGE_SIZE for y, x in cells])
    annotations = Annotations(boxes, np.zeros(len(boxes), dtype=np.int64))
    return Sample(path, size, size, annotations, np.empty)  # type: ignore[arg-type]


def run_detector(detector: Detector, source: Path | np.ndarray) -> Detections:
    """Call `detector` and convert its output to `Detections`."""
    instances = detector(source)
    boxes = instances.pred_boxes.tensor.double().numpy()
    return Detections(boxes, instances.scores.numpy(), instances.pred_classes.numpy())


def run_sahi(detector: Detector, path: Path, slice_size: int | None) -> Detections:
    """Run `detector` under SAHI's slicing and merging. A `slice_size` of None selects SAHI's default."""
    # SAHI is an optional dependency.
    from sahi.models.base import DetectionModel  # noqa: PLC0415
    from sahi.predict import get_sliced_prediction  # noqa: PLC0415
    from sahi.prediction import ObjectPrediction  # noqa: PLC0415

    class DetectorAdapter(DetectionModel):
        def load_model(self) -> None:
            self.model = detector

        def perform_inference(self, image: np.ndarray) -> None:
            self._original_predictions = run_detector(detector, np.ascontiguousarray(image))

        def _create_object_prediction_list_from_original_predictions(
            self, shift_amount_list: Any, full_shape_list: Any
        ) -> None:
            shift, shape = (np.reshape(value, -1).tolist() for value in (shift_amount_list, full_shape_list))
            rows = np.column_stack([self._original_predictions.boxes, self._original_predictions.scores]).tolist()
            predictions = [ObjectPrediction(row[:4], 0, "ship", None, row[4], shift, shape) for row in rows]
            self._object_prediction_list_per_image = [predictions]

    model = DetectorAdapter(confidence_threshold=detector.score_threshold)
    result = get_sliced_prediction(
        str(path), model, slice_height=slice_size, slice_width=slice_size, perform_standard_pred=False, verbose=0
    )
    rows = [[*prediction.bbox.to_xyxy(), prediction.score.value] for prediction in result.object_prediction_list]
    table = np.reshape(rows, (-1, 5))
    return Detections(table[:, :4], table[:, 4], np.zeros(len(table), np.int64))


def run_benchmark(name: str, samples: list[Sample], predict: Callable[[Sample], Detections]) -> None:
    """Print the throughput and the accuracy of `predict` on `samples`."""
    start_time = time.perf_counter()
    detections = [predict(sample) for sample in samples]
    elapsed_seconds = time.perf_counter() - start_time
    megapixels = sum(sample.width * sample.height for sample in samples) / 1e6
    summary = EvaluationResult(samples, detections, ["ship"]).summarize(Detector().score_threshold)
    metrics = ", ".join(f"{key} {summary[key] or 0:.1f}" for key in ("AP50", "recall", "precision"))
    print(f"{name}: {megapixels / elapsed_seconds:.2f} Mpx/s, {metrics}", flush=True)


def benchmark_tiling(samples: list[Sample], directory: Path) -> None:
    """Compare inference on separate images with tiled inference on their mosaic."""
    grid_size = min(math.isqrt(len(samples)), 12)
    detector, mosaic = Detector(), write_mosaic(directory / "mosaic.tif", samples, grid_size)
    images = {sample: sample.read() for sample in samples[: grid_size**2]}
    detector(images[samples[0]])  # Warm-up.
    run_benchmark("separate images", list(images), lambda sample: run_detector(detector, images[sample]))
    run_benchmark(f"{mosaic.width} px mosaic", [mosaic], lambda sample: run_detector(detector, sample.path))
    if importlib.util.find_spec("sahi"):
        run_benchmark("SAHI, defaults", [mosaic], lambda sample: run_sahi(detector, sample.path, None))
        run_benchmark("SAHI, 512 px slices", [mosaic], lambda sample: run_sahi(detector, sample.path, 512))


def benchmark_scene_size(samples: list[Sample], directory: Path) -> None:
    """Print the run time and the peak memory of `kcpnet detect` on mosaics of two sizes."""
    script = "import sys; from kcpnet.cli import main; main(sys.argv[1:]); print(open('/proc/self/status').read())"
    for grid_size in (10, 40):
        mosaic = write_mosaic(directory / "large.tif", samples, grid_size)
        start_time = time.perf_counter()
        output = subprocess.check_output(
            [sys.executable, "-c", script, "detect", mosaic.path, "--out", directory], text=True
        )
        elapsed_seconds = time.perf_counter() - start_time
        peak_gigabytes = int(re.findall(r"VmHWM:\s+(\d+)", output)[0]) / 1e6
        print(f"kcpnet detect, {mosaic.width} px: {elapsed_seconds:.0f} s, {peak_gigabytes:.2f} GB", flush=True)


def benchmark_bit_depth(samples: list[Sample], directory: Path) -> None:
    """Compare the accuracy on the 8-bit images with that on simulated 16-bit versions of them."""
    detector, rng = Detector(score_threshold=0.01), np.random.default_rng(0)

    def read_as_16_bit(sample: Sample) -> np.ndarray:
        return (sample.read() * rng.uniform(1, 200) + rng.uniform(0, 12_000)).round().astype(np.uint16)

    def predict_with_artifacts(sample: Sample) -> Detections:
        image = read_as_16_bit(sample)
        image[rng.random(image.shape) < 2e-4] = 65535
        return run_detector(detector, np.pad(image, ((0, 100), (0, 100))))

    def predict_as_landsat(sample: Sample) -> Detections:
        reflectance = sample.read() * rng.uniform(0.5, 1.5) / 1000
        digital_numbers = ((reflectance * np.sin(np.radians(55)) + 0.1) / 2e-5).round().astype(np.uint16)
        size = IMAGE_SIZE // 2
        image = cv2.resize(digital_numbers, (size, size), interpolation=cv2.INTER_AREA)
        metadata_lines = ["GROUP = PRODUCT", 'SPACECRAFT_ID = "LANDSAT_8"', "SUN_ELEVATION = 55"]
        for band in (7, 5, 4):
            write_geotiff(directory / f"LC08_B{band}.TIF", [image], size, "uint16", LANDSAT_GSD)
            metadata_lines += [f"REFLECTANCE_MULT_BAND_{band} = 2e-5", f"REFLECTANCE_ADD_BAND_{band} = -0.1"]
        (directory / "LC08_MTL.txt").write_text("\n".join(metadata_lines))
        return run_detector(detector, directory).scale(2, 2)

    run_benchmark("8-bit", samples, lambda sample: run_detector(detector, sample.read()))
    run_benchmark(
        "16-bit, random gain and offset", samples, lambda sample: run_detector(detector, read_as_16_bit(sample))
    )
    run_benchmark("16-bit, hot pixels and zero fill", samples, predict_with_artifacts)
    run_benchmark("downsampled to a 30 m Landsat product", samples, predict_as_landsat)


def main() -> None:
    """Run the benchmark that the command line selects."""
    benchmarks = {"tiling": benchmark_tiling, "size": benchmark_scene_size, "depth": benchmark_bit_depth}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", choices=benchmarks)
    parser.add_argument("--data", type=Path, required=True, help="the directory of ISDD")
    parser.add_argument("--split", default="test")
    args = parser.parse_args()
    disable_malloc_trimming()
    with tempfile.TemporaryDirectory() as directory:
        benchmarks[args.benchmark](load_dataset(args.data).get_samples(args.split), Path(directory))


if __name__ == "__main__":
    main()
