"""The arguments of each command. A function's docstring is its command's help text."""

import math
import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Sequence
from pathlib import Path

from . import options
from .options import parse_positive_int


def _add_detect_arguments(parser: ArgumentParser) -> None:
    """Detect ships in images, satellite products and videos, and write JSON, GeoJSON, CSV and an HTML report."""
    parser.add_argument(
        "inputs",
        nargs="*",
        metavar="INPUT",
        help="an image, product or video, a directory of them, or a STAC item's URL",
    )
    options.add_catalog_options(parser)
    options.add_output_directory(parser, "results")
    options.add_detector_options(parser)
    parser.add_argument(
        "--water-mask",
        metavar="MASK",
        help="process only water: a raster that is zero on land, a vector file of water polygons, or `coast`",
    )
    parser.add_argument(
        "--no-land-filter",
        dest="land_filter",
        action="store_false",
        help="keep the candidates that are inland and have no adjacent water",
    )
    parser.add_argument(
        "--aoi",
        metavar="AREA",
        help="process only WEST,SOUTH,EAST,NORTH in degrees, or a vector file's polygons, whose names become zones",
    )
    parser.add_argument(
        "--time",
        type=options.parse_timestamp,
        metavar="TIME",
        help="the acquisition time in ISO 8601, such as 2023-08-21T12:15+02:00, in UTC unless it has an offset "
        "(default: each scene's own)",
    )
    parser.add_argument(
        "--scheduler", metavar="ADDRESS", help="search the scenes on a Dask cluster, such as tcp://10.0.0.5:8786"
    )
    options.add_report_options(parser)


def _add_report_arguments(parser: ArgumentParser) -> None:
    """Write the tables and the HTML report of stored results again, without searching any scene."""
    parser.add_argument("directory", type=Path, metavar="DIR", help="the --out directory of `kcpnet detect`")
    parser.add_argument("--run", metavar="RUN", help="only this run (default: the latest result of every scene)")
    options.add_report_options(parser)
    for name in ("ais", "infrastructure"):
        help_text = f"do not use the run's earlier --{name} files, which are the default"
        parser.add_argument(f"--no-{name}", dest=name, action="store_const", const=[], help=help_text)


def _add_train_arguments(parser: ArgumentParser) -> None:
    """Train a detector, then evaluate it."""
    options.add_datasets(parser)
    options.add_config_options(parser)
    existing_run = parser.add_mutually_exclusive_group()
    existing_run.add_argument(
        "--resume", action="store_true", help="continue from OUTPUT_DIR's last checkpoint, if any"
    )
    existing_run.add_argument("--overwrite", action="store_true", help="replace an earlier run in OUTPUT_DIR")
    parser.add_argument(
        "--init",
        metavar="MODEL",
        help="fine-tune this model file, or infrared, sentinel2, true_color, sentinel1 or ship_types",
    )
    parser.add_argument(
        "--scenery", metavar="DIR", help="background classes: a subdirectory of negative images for each, such as fog/"
    )
    parser.add_argument(
        "--ship-free", action="append", metavar="DIR", help="negative images, which contain no ships; may be repeated"
    )
    parser.add_argument("--eval-only", action="store_true", help="evaluate without training, as `kcpnet eval` does")
    options.add_launcher_options(parser)


def _add_eval_arguments(parser: ArgumentParser) -> None:
    """Evaluate a model on a dataset, with a precision-recall plot and a gallery of its errors."""
    options.add_datasets(parser)
    parser.add_argument(
        "--weights",
        metavar="MODEL",
        help="a model file or a shipped model's name (default: the run in OUTPUT_DIR, or the sensor's model)",
    )
    parser.add_argument("--split", action="append", help="may be repeated (default: val and test)")
    parser.add_argument("--out", metavar="DIR", help="the same as OUTPUT_DIR (default: output)")
    parser.add_argument("--features", action="store_true", help="also evaluate the knowledge head's predictions")
    parser.add_argument("--skip-overlaps", action="store_true", help="exclude images that overlap a training image")
    parser.add_argument(
        "--condition",
        action="append",
        choices=("clear", "shrunk", "fog"),
        help="evaluate under this condition, at its best-F1 threshold on val; may be repeated",
    )
    options.add_config_options(parser)
    options.add_launcher_options(parser)


def _add_data_arguments(parser: ArgumentParser) -> None:
    """Validate a dataset, draw sample annotations, plot its statistics, and list data leakage between its splits."""
    parser.add_argument("dataset", type=Path, help="a directory, a YOLO dataset's YAML file, a COCO file or RUN.gpkg")
    parser.add_argument("--format", default="auto", metavar="FORMAT", help=options.FORMAT_HELP)
    options.add_output_directory(parser, "out/data")
    options.add_read_options(parser)


def _add_defog_arguments(parser: ArgumentParser) -> None:
    """Dehaze images and videos, and write each as NAME.defogged.png, .tif (if georeferenced) or .mp4."""
    parser.add_argument("inputs", type=Path, nargs="+", metavar="INPUT", help="an image, a video or a directory")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="the output directory")
    options.add_read_options(parser)


def _add_explain_arguments(parser: ArgumentParser) -> None:
    """Plot the attention masks, and each detection's predicted against computed features."""
    parser.add_argument("image")
    options.add_output_directory(parser, "out/explain")
    options.add_detector_options(parser)


def _parse_value_range(text: str) -> tuple[float, float]:
    low, high = map(float, text.split(","))
    if not 0 < high - low < math.inf:
        raise ArgumentTypeError("must be two finite numbers, the lower first")
    return low, high


def _add_features_arguments(parser: ArgumentParser) -> None:
    """Compute the 84 handcrafted features of the boxes in a dataset, in detection results or in a box file, as CSV."""
    parser.add_argument(
        "source", nargs="?", metavar="SOURCE", help="a dataset, a file or directory of detection results, or an image"
    )
    parser.add_argument(
        "boxes", nargs="?", type=Path, metavar="BOXES", help="the image's boxes: a CSV, VOC XML, JSON or GeoJSON file"
    )
    parser.add_argument("--data", type=Path, metavar="DIR", help="a dataset, even if it also contains results")
    parser.add_argument(
        "--images", type=Path, metavar="DIR", help="the directory of the results' images, if they moved"
    )
    parser.add_argument("--out", type=Path, metavar="FILE", help="default: standard output")
    parser.add_argument("--names", action="store_true", help="with BOXES: add each row's image, class and box")
    parser.add_argument("--hulls", action="store_true", help="add the oriented bounding box estimated in each box")
    parser.add_argument("--beta", type=float, default=2.0, help="the context's size as a multiple of the box's size")
    parser.add_argument(
        "--value-range",
        type=_parse_value_range,
        metavar="LOW,HIGH",
        help="the stored values that map to 0 and 255 (default: the sensor's curve, or a stretch of each image)",
    )
    parser.add_argument("--format", default="auto", metavar="FORMAT", help=options.FORMAT_HELP)
    options.add_read_options(parser)


def _add_export_arguments(parser: ArgumentParser) -> None:
    """Export a model to ONNX, to run without PyTorch, Detectron2 or the extension."""
    parser.add_argument("--out", type=Path, default=Path("kcpnet.onnx"), metavar="FILE", help="default: %(default)s")
    options.add_model_options(parser)
    parser.add_argument(
        "--size",
        type=_parse_image_size,
        metavar="WIDTHxHEIGHT",
        help="fix all shapes, as TensorRT needs, for this input",
    )
    parser.add_argument(
        "--batch-size",
        type=_parse_batch_size,
        metavar="N|dynamic",
        help="add a batch dimension (default: none, or 1 with --size)",
    )
    parser.add_argument(
        "--capacity-factor",
        type=float,
        default=1.0,
        metavar="FACTOR",
        help="scale the capacities of --size, for crowds",
    )
    parser.add_argument("--precision", type=str.lower, choices=("float32", "float16", "int8"), default="float32")
    parser.add_argument(
        "--images",
        type=Path,
        nargs="+",
        default=[],
        metavar="PATH",
        help="images, products or directories on which to calibrate int8, and to compare the file with `detect`",
    )
    parser.add_argument("--allow-differences", action="store_true", help="write the file even if that comparison fails")
    options.add_read_options(parser)
    options.add_calibration_options(parser)


def _parse_image_size(text: str) -> tuple[int, int]:
    """Convert WIDTHxHEIGHT, or the side of a square, to (height, width)."""
    if not (match := re.fullmatch(r"\s*([1-9]\d*)\s*(?:[x×,]\s*([1-9]\d*)\s*)?", text, re.I)):
        raise ArgumentTypeError(f"must be WIDTHxHEIGHT in pixels, such as 640x512, not {text!r}")
    return int(match[2] or match[1]), int(match[1])


def _parse_batch_size(text: str) -> int | str:
    """Convert "dynamic" or a positive integer."""
    if text.lower() == "dynamic":
        return "dynamic"
    if not text.isdecimal():
        raise ArgumentTypeError(f"must be a positive integer or dynamic, not {text!r}")
    return parse_positive_int(text)


def _add_ablate_arguments(parser: ArgumentParser) -> None:
    """Train the paper's ablation designs with several seeds and compare them. Run it again to resume."""
    options.add_datasets(parser)
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="the output directory")
    paper_designs = ",".join(f"net{number}" for number in range(1, 9))
    parser.add_argument("--designs", default=paper_designs, help="comma-separated names (default: net1 to net8)")
    parser.add_argument("--seeds", type=parse_positive_int, default=3, help="runs per design (default: %(default)s)")
    parser.add_argument("--jobs", type=parse_positive_int, default=1, help="concurrent runs, which divide the cores")
    options.add_config_options(parser, default="kcpnet_lite")


def _add_bench_arguments(parser: ArgumentParser) -> None:
    """Benchmark the native operators, a training step or detection, each against its baseline."""
    options.add_data(parser, required=False)
    options.add_output_directory(parser, "out/bench")
    parser.add_argument(
        "--mode",
        choices=("kernel", "step", "trace", "detect"),
        default="kernel",
        help="kernel: the operator sweeps; step: a training step and the kernel's fraction of it; trace: a profiler "
        "trace of training steps; detect: images and a scene, against Ultralytics' nano model if it is installed",
    )
    parser.add_argument(
        "--sweep",
        action="append",
        help="workload, threads, roi_count, roi_size, image_size, content, hulls or depth (default: all)",
    )
    parser.add_argument(
        "--compare",
        nargs=2,
        type=Path,
        metavar=("A", "B"),
        help="time nothing, and set two saved runs side by side: their output directories or JSON files",
    )
    parser.add_argument("--seconds", type=float, default=0.3, help="the duration of each timing (default: %(default)s)")
    parser.add_argument(
        "--steps", type=parse_positive_int, help="training steps (default: 30, 300 on a GPU, 3 to trace)"
    )
    parser.add_argument("--weights", metavar="MODEL", help="for detect (default: the shipped infrared model)")
    parser.add_argument("--device", help="for detect (default: the GPU if there is one)")
    parser.add_argument(
        "--side",
        type=parse_positive_int,
        default=6000,
        help="for detect: the scene's side in pixels (default: %(default)s)",
    )
    options.add_config_options(parser, default="kcpnet_nano")


def _add_demo_arguments(parser: ArgumentParser) -> None:
    """Train a small KCPNet for a minute or two, and draw its detections beside the shipped model's."""
    options.add_data(parser, required=False)
    options.add_output_directory(parser, "out/demo")
    parser.add_argument("--steps", type=parse_positive_int, default=200, help="training steps (default: %(default)s)")
    parser.add_argument("opts", nargs="*", metavar="KEY VALUE", help="config overrides")


def _add_env_arguments(parser: ArgumentParser) -> None:
    """Print the versions, backends and GPU architectures that a bug report needs."""


_COMMANDS = {
    "detect": _add_detect_arguments,
    "report": _add_report_arguments,
    "train": _add_train_arguments,
    "eval": _add_eval_arguments,
    "data": _add_data_arguments,
    "defog": _add_defog_arguments,
    "explain": _add_explain_arguments,
    "features": _add_features_arguments,
    "export": _add_export_arguments,
    "ablate": _add_ablate_arguments,
    "bench": _add_bench_arguments,
    "demo": _add_demo_arguments,
    "env": _add_env_arguments,
}


def parse_arguments(argv: Sequence[str]) -> tuple[str, Namespace]:
    """Return the command's name and its arguments. Options and positional arguments may come in any order."""
    root_parser = ArgumentParser(prog="kcpnet", description="Ship detection in overhead imagery.")
    subparsers = root_parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, add_arguments in _COMMANDS.items():
        add_arguments(subparsers.add_parser(name, help=add_arguments.__doc__, description=add_arguments.__doc__))
    # `parse_intermixed_args` does not support subparsers, so the root parser only reports a missing or unknown command.
    command = argv[0] if argv and argv[0] in _COMMANDS else root_parser.parse_args(argv[:1]).command
    parser = subparsers.choices[command]
    # Before Python 3.14, argparse takes a value such as -5.6,35.9,-5.2,36.2 for an option.
    parser._negative_number_matcher = re.compile(r"-\.?\d")
    args = parser.parse_intermixed_args(argv[1:])
    if command == "detect" and not args.inputs and args.catalog is None:
        hint = "; put INPUT before --ais and --infrastructure, which take several files"
        has_file_list = args.ais or args.infrastructure
        parser.error(f"the following arguments are required: INPUT or --catalog{hint if has_file_list else ''}")
    return command, args
