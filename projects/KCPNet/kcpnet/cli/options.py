"""The command-line options that several commands share, and the conversion of their values."""

import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from datetime import datetime
from pathlib import Path
from typing import Any

from ..errors import KCPNetError
from ..imagery.acquisition_time import parse_time
from ..imagery.reading import RADAR_UNITS, SENSOR_NAMES, Reading, parse_bands
from ..utils.export_formats import EXPORT_FORMATS

FORMAT_HELP = "the annotation format of a dataset that has several, such as voc, coco or yolo"
# `parse_time` ignores any text around a timestamp, such as "PM" or "CEST", which would change its meaning.
_TIMESTAMP_OPTION_REGEX = r"\d{4}-?\d\d-?\d\d[T ]\d\d:?\d\d(:?\d\d([.,]\d+)?)?( ?(Z|UTC|[+-]\d\d(:?\d\d)?))?"


def parse_positive_int(text: str) -> int:
    """Convert an option's value to an integer of at least 1."""
    if int(text) < 1:
        raise ArgumentTypeError("must be at least 1")
    return int(text)


def parse_timestamp(text: str) -> datetime:
    """Convert an option's ISO 8601 date and time of day to UTC."""
    time = parse_time(text) if re.fullmatch(_TIMESTAMP_OPTION_REGEX, text.strip(), re.I) else None
    if time is None:
        raise ArgumentTypeError(f"must be an ISO 8601 date and time, such as 2023-08-21T12:15:59+02:00, not {text!r}")
    return time


def _parse_bands(text: str) -> list[int | str]:
    try:
        return list(parse_bands(",".join(text.replace(",", " ").split())))
    except KCPNetError as error:
        raise ArgumentTypeError(error) from error


def _parse_column_mapping(text: str) -> dict[str, str]:
    items = [item.partition("=") for item in text.split(",") if item.strip()]
    if not all(field.strip() and column.strip() for field, _, column in items):
        raise ArgumentTypeError(f"expected FIELD=COLUMN pairs that are separated by commas, not {text!r}")
    return {field.strip().lower(): column.strip() for field, _, column in items}


def add_output_directory(parser: ArgumentParser, default: str) -> None:
    """Add --out."""
    parser.add_argument(
        "--out", type=Path, default=Path(default), metavar="DIR", help="the output directory (default: %(default)s)"
    )


def add_read_options(parser: ArgumentParser) -> None:
    """Add --bands and --sensor."""
    parser.add_argument(
        "--bands",
        type=_parse_bands,
        metavar="BAND,...",
        help="the bands to read: names such as B08, or 1-based indices",
    )
    parser.add_argument(
        "--sensor", type=str.lower, choices=SENSOR_NAMES, help="the sensor of imagery whose metadata names none"
    )


def add_catalog_options(parser: ArgumentParser) -> None:
    """Add the options that find scenes in a STAC API, and --dry-run."""
    group = parser.add_argument_group("catalog search, which also requires --aoi, and --sensor or --collection")
    group.add_argument(
        "--catalog", metavar="NAME_OR_URL", help="earth-search, planetary-computer, copernicus, or a STAC API's URL"
    )
    group.add_argument("--datetime", metavar="RANGE", help="a date or an inclusive range, such as 2026-06/2026-08")
    group.add_argument("--collection", metavar="ID", help="the STAC collection (default: the one for --sensor)")
    group.add_argument("--max-cloud", type=float, metavar="PERCENT", help="exclude scenes with more cloud cover")
    group.add_argument("--dry-run", action="store_true", help="list the scenes, and write nothing")


def add_calibration_options(parser: ArgumentParser) -> None:
    """Add --scale, --offset and --unit."""
    parser.add_argument(
        "--scale",
        type=float,
        help="override the calibration: reflectance or backscatter = stored value * SCALE + OFFSET",
    )
    parser.add_argument("--offset", type=float, help="see --scale (default: 0 with --scale, or else the scene's own)")
    parser.add_argument("--unit", type=str.lower, choices=RADAR_UNITS, help="the unit of radar values after --scale")


def add_data(parser: ArgumentParser, *, required: bool) -> None:
    """Add --data for one dataset, and the read options."""
    description = "a dataset" if required else "a dataset (default: generated scenes)"
    parser.add_argument("--data", type=Path, required=required, metavar="DIR", help=description)
    add_read_options(parser)


def add_datasets(parser: ArgumentParser) -> None:
    """Add a repeatable --data and --format, and the read options."""
    parser.add_argument(
        "--data",
        type=Path,
        action="append",
        metavar="DIR",
        help="a dataset; may be repeated (default: DATASETS.TRAIN and DATASETS.TEST in Detectron2's DatasetCatalog)",
    )
    parser.add_argument("--format", action="append", dest="annotation_formats", metavar="FORMAT", help=FORMAT_HELP)
    add_read_options(parser)


def add_config_options(parser: ArgumentParser, default: str | None = None) -> None:
    """Add --config-file and the KEY VALUE overrides."""
    parser.add_argument(
        "--config-file", default=default, metavar="FILE", help="a YAML file, or a packaged config's name"
    )
    parser.add_argument("opts", nargs="*", metavar="KEY VALUE", help="config overrides, such as OUTPUT_DIR out")


def add_model_options(parser: ArgumentParser) -> None:
    """Add --weights and --score-threshold."""
    parser.add_argument(
        "--weights",
        metavar="MODEL",
        help="a model file, or infrared, sentinel2, true_color, sentinel1 or ship_types "
        "(default: selected by the input's sensor)",
    )
    parser.add_argument(
        "--score-threshold", type=float, metavar="SCORE", help="default: the threshold stored in the model file"
    )


def add_detector_options(parser: ArgumentParser) -> None:
    """Add an option for each argument of `Detector`."""
    add_model_options(parser)
    add_read_options(parser)
    add_calibration_options(parser)
    parser.add_argument(
        "--gsd",
        type=float,
        metavar="METERS",
        help="resample scenes to this ground sample distance (default: the model's)",
    )
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: the GPU if there is one)")
    parser.add_argument(
        "--runtime",
        choices=("auto", "onnxruntime", "pytorch"),
        default="auto",
        help="the inference runtime (default: ONNX Runtime on a CPU and PyTorch on a GPU)",
    )


def add_report_options(parser: ArgumentParser) -> None:
    """Add the options that change a run's tables and HTML report, but no scene's search."""
    files: dict[str, Any] = {"type": Path, "nargs": "+", "action": "extend", "metavar": "FILE"}
    parser.add_argument("--ais", **files, help="AIS reports to match: CSV, Parquet or NMEA files, or a directory")
    parser.add_argument(
        "--ais-columns",
        type=_parse_column_mapping,
        metavar="FIELD=COLUMN,…",
        help="the AIS files' column names, such as mmsi=vessel_id,time=received_at",
    )
    parser.add_argument("--infrastructure", **files, help="points or polygons of fixed structures to flag")
    parser.add_argument(
        "--export", action="append", default=[], metavar="FORMAT,…", help=f"also write {', '.join(EXPORT_FORMATS)}"
    )


def add_launcher_options(parser: ArgumentParser) -> None:
    """Add the options of Detectron2's launcher."""
    parser.add_argument("--num-gpus", type=int, default=1, help="GPUs per machine, or CPU processes if there is no GPU")
    parser.add_argument("--num-machines", type=parse_positive_int, default=1, help="the number of machines")
    parser.add_argument("--machine-rank", type=int, default=0, help="this machine's rank, from 0")
    parser.add_argument("--dist-url", default="auto", help="the process group's URL, such as tcp://HOST:PORT")


def get_read_options(args: Namespace) -> Reading:
    """Return the read options that --bands and --sensor give."""
    return Reading(args.bands or (), sensor=args.sensor)


def get_config_overrides(args: Namespace, option_values: dict[str, object] | None = None) -> list[str]:
    """Return the KEY VALUE overrides, followed by those that options stand for.

    Args:
        args: the parsed arguments. --bands and --format are always converted.
        option_values: further options' values by config key. Those that were not given are skipped.
    """
    values = {"INPUT.BANDS": args.bands, "DATASETS.FORMATS": getattr(args, "annotation_formats", None)}
    overrides = list(args.opts)
    for key, value in (values | (option_values or {})).items():
        if value:
            overrides += [key, repr(value)]
    return overrides


def get_detector_arguments(args: Namespace) -> dict[str, Any]:
    """Return the keyword arguments of `Detector` that `add_detector_options` parsed."""
    names = ("weights", "score_threshold", "device", "bands", "gsd", "sensor", "runtime", "scale", "offset", "unit")
    return {name: getattr(args, name) for name in names}


def get_cluster_arguments(args: Namespace) -> tuple[int, int, int, str]:
    """Return the arguments of `Cluster` that `add_launcher_options` parsed."""
    # --num-gpus 0 is a common way to request the CPU.
    return args.num_gpus or 1, args.num_machines, args.machine_rank, args.dist_url
