"""`kcpnet export`."""

from argparse import Namespace
from pathlib import Path

from ...errors import ConfigError, ImageryError
from ...export.onnx_export import ExportOptions, export_onnx
from ...imagery.discovery import list_scenes
from ...inference.detector import Detector
from ...utils.files import check_can_overwrite


def run_command(args: Namespace) -> None:
    """Write the model to --out as one ONNX file."""
    if args.out.suffix.lower() != ".onnx":
        raise ConfigError(f"--out must name a .onnx file, not {args.out}")
    check_can_overwrite(args.out)
    images = [scene for path in args.images for scene in _list_images(path)]
    options = ExportOptions(
        args.size, args.batch_size, args.capacity_factor, args.precision, images, args.allow_differences
    )
    read_arguments = {name: getattr(args, name) for name in ("bands", "sensor", "scale", "offset", "unit")}
    model = Detector(args.weights, args.score_threshold, "cpu", **read_arguments).model
    path, comparison = export_onnx(model, args.out, options)
    if comparison:
        print(comparison.format_report())
    elif args.precision != "float32":
        print(f"The {args.precision} graph was not compared with Detector; pass --images for that")
    print(f"Wrote {path}")


def _list_images(path: Path) -> list[Path]:
    if not path.exists():
        raise ImageryError(f"--images: {path} does not exist")
    if not (scenes := list_scenes(path)):
        raise ImageryError(f"--images: {path} contains no images")
    return scenes
