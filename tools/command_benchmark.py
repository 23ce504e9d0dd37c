"""Time every command from start to exit, and every public function, on synthetic inputs of two sizes."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
import uuid
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import rasterio
import torch
from PIL import Image
from tabulate import tabulate

from kcpnet import Detector, load_config, model_zoo, register_dataset
from kcpnet.data import defog, load_dataset, read_image
from kcpnet.data.synthesis.demo_scenes import generate_scene, write_demo_dataset
from kcpnet.ops import measure_hulls, visual_features

# The small input. The large input multiplies the image area and each count by `_LARGE_SCALE`.
_IMAGE_SIZE = 500
_IMAGES_PER_SPLIT = 12
_BOX_COUNT = 1000
_STEP_COUNT = 2
_LARGE_SCALE = 10
_COMMANDS_WITHOUT_INPUT = ("--help", "env", "export")


def write_inputs(directory: Path, scale: int) -> None:
    """Write the images, dataset and box file of an input that is `scale` times the small one."""
    rng = np.random.default_rng(0)
    size = round(_IMAGE_SIZE * scale**0.5)
    image = np.block([[generate_scene(rng, _IMAGE_SIZE)[0] for _ in range(4)] for _ in range(4)])[:size, :size]
    image_count = _IMAGES_PER_SPLIT * scale
    write_demo_dataset(directory / "data", {"train": image_count, "val": image_count}, size=_IMAGE_SIZE)
    Image.fromarray(image).save(directory / "scene.png")
    georeference = {"crs": "EPSG:32633", "transform": rasterio.Affine(15, 0, 5e5, 0, -15, 4e6)}
    with rasterio.open(directory / "map.tif", "w", "GTiff", size, size, 1, dtype="uint16", **georeference) as file:
        file.write(image.astype(np.uint16) * 40 + 5000, 1)
    Image.fromarray(image // 2 + 110).convert("RGB").save(directory / "foggy.jpg")
    top_left = rng.uniform(0, size - 30, (_BOX_COUNT * scale, 2))
    np.savetxt(directory / "boxes.csv", np.hstack([top_left, top_left + 24]), "%.1f", ",")


def build_commands(scale: int) -> dict[str, str]:
    """Return the `kcpnet` arguments of each command benchmark by name. Paths are relative to the input directory."""
    step_count = _STEP_COUNT * scale
    overrides = f"SOLVER.MAX_ITER {step_count} INPUT.MINING.AT []"
    return {
        "--help": "--help",
        "env": "env",
        "detect, one image": "detect scene.png --out out",
        "detect, a GeoTIFF": "detect map.tif --out out",
        "detect, a directory": "detect data/JPEGImages --out out",
        "defog": "defog foggy.jpg --out out",
        "features": "features scene.png boxes.csv --out features.csv",
        "features, a dataset": "features data --out labeled.csv",
        "explain": "explain scene.png",
        "export": "export",
        "data": "data data",
        "eval": "eval --data data --split val",
        "train": f"train --data data --init infrared {overrides} OUTPUT_DIR run",
        "bench --mode step": f"bench --mode step --steps {step_count}",
        "bench --mode detect": f"bench --mode detect --side {round(1024 * scale**0.5)}",
        "demo": f"demo --steps {step_count} MODEL.TIMM.PRETRAINED False",
        "ablate": f"ablate --data data --out designs --designs net8 --seeds 1 {overrides} MODEL.TIMM.PRETRAINED False",
    }


def build_function_calls(directory: Path) -> dict[str, Callable[[], object]]:
    """Return the callable of each function benchmark by name, bound to the inputs in `directory`."""
    image, foggy_image = read_image(directory / "scene.png"), read_image(directory / "foggy.jpg")
    boxes = np.loadtxt(directory / "boxes.csv", delimiter=",")
    rois = torch.tensor(np.pad(boxes, ((0, 0), (1, 0))), dtype=torch.float32)
    image_paths = sorted((directory / "data/JPEGImages").iterdir())
    detector = Detector()
    return {
        "load_config": partial(load_config, "kcpnet_nano"),
        "model_zoo.get_config": partial(model_zoo.get_config, "infrared"),
        "Detector()": Detector,
        "detector(array)": partial(detector, image),
        "detector.each": lambda: list(detector.each(image_paths)),
        "read_image": partial(read_image, directory / "scene.png"),
        "load_dataset": partial(load_dataset, directory / "data"),
        "register_dataset": lambda: register_dataset(uuid.uuid4().hex, directory / "data"),
        "defog(array)": partial(defog, foggy_image),
        "visual_features": partial(visual_features, torch.tensor(image)[None], rois),
        "measure_hulls": partial(measure_hulls, torch.tensor(image)[None], rois),
    }


def _get_total_cpu_time() -> float:
    """Return the CPU seconds of this process and of its terminated child processes."""
    return sum(os.times()[:4])


def main() -> None:
    """Print a Markdown table of the durations on the small and the large input."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="run only the benchmarks whose names start with one of these")
    parser.add_argument("--processor-time", action="store_true", help="measure CPU time, which varies less under load")
    args = parser.parse_args()
    prefixes = tuple(args.names) or ("",)
    command_timer = _get_total_cpu_time if args.processor_time else time.perf_counter
    function_timer = time.process_time if args.processor_time else time.perf_counter
    Detector(runtime="onnxruntime", device="cpu")  # Fill the ONNX cache, so that no measurement includes compilation.
    durations: dict[str, list[float]] = {}
    for scale in (1, _LARGE_SCALE):
        with tempfile.TemporaryDirectory() as directory:
            write_inputs(Path(directory), scale)
            for name, arguments in build_commands(scale).items():
                if name.startswith(prefixes) and (scale == 1 or name not in _COMMANDS_WITHOUT_INPUT):
                    command = [sys.executable, "-m", "kcpnet", *arguments.split()]
                    run_command = partial(subprocess.run, command, cwd=directory, check=True, capture_output=True)
                    durations.setdefault(name, []).append(timeit.timeit(run_command, timer=command_timer, number=1))
            for name, function in build_function_calls(Path(directory)).items():
                if name.startswith(prefixes):
                    measurements = timeit.repeat(function, timer=function_timer, number=1, repeat=3)
                    durations.setdefault(name, []).append(statistics.median(measurements))
    rows = [[name, *seconds] for name, seconds in durations.items()]
    print(tabulate(rows, ["seconds", "small", "large"], tablefmt="pipe", floatfmt=".3g"))


if __name__ == "__main__":
    main()
