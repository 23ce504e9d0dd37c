"""Export of a model as one ONNX file that maps 8-bit images to their detections."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Literal

import numpy as np
import onnx

from ..errors import ConfigError, ImageryError, ModelError
from ..inference.loaded_model import LoadedModel
from ..utils.files import write_output
from .comparison import Comparison, Sample, batch_samples, compare_with_detector, read_samples
from .graph_forms import add_batch_dimension, build_fixed_shape_graph, build_image_graph
from .metadata import build_metadata
from .precision import convert_to_float16, quantize_to_int8


@dataclass(frozen=True)
class ExportOptions:
    """The form of an exported file. The defaults give a float32 graph for one image of any size.

    Attributes:
        size: the (height, width) of the input, which fixes all shapes.
        batch_size: the size of a batch dimension. None means no such dimension, or 1 with `size`.
        capacity_factor: multiplies the default `Capacities`, with `size`.
        precision: the type of the network's dense part.
        images: the scenes on which int8 is calibrated, and on which the graph is compared with `Detector`.
        allow_differences: whether to write the file even if that comparison fails.
    """

    size: tuple[int, int] | None = None
    batch_size: int | Literal["dynamic"] | None = None
    capacity_factor: float = 1.0
    precision: Literal["float32", "float16", "int8"] = "float32"
    images: Sequence[Path] = ()
    allow_differences: bool = False

    def __post_init__(self) -> None:
        if self.size and self.batch_size == "dynamic":
            raise ConfigError("--size fixes all shapes, so --batch-size must be a number, not dynamic")
        if not self.size and self.capacity_factor != 1:
            raise ConfigError("--capacity-factor needs --size; without it, the number of detections has no limit")
        if self.precision == "int8" and not self.images:
            raise ConfigError("--precision int8 needs --images, on which it is calibrated and compared with Detector")


def export_onnx(model: LoadedModel, path: Path, options: ExportOptions | None = None) -> tuple[Path, Comparison | None]:
    """Write `model` as a self-contained ONNX file. `graph_forms` describes its inputs and outputs.

    Dehazing is not part of the graph and follows resizing, so a model that dehazes takes a resized and dehazed image,
    as its `preparation` metadata describes.

    Args:
        model: a model on the CPU, whose score threshold is built into the graph.
        path: the output path.
        options: the form of the file.

    Returns:
        The path that was written (see `write_output`), and the comparison on `options.images`, if there are any.

    Raises:
        ImageryError: if one of `options.images` cannot be read.
        ModelError: if the network cannot be exported, or the comparison fails and differences are not allowed.
    """
    options, config = options or ExportOptions(), model.preprocessing
    if config.dehaze:
        config = replace(config, scale=1, min_size=0, dehaze=False)
    fixed_batch_size = int(options.batch_size or 1) if options.size else None

    def read_batches() -> Iterator[tuple[list[Sample], np.ndarray]]:
        batches = batch_samples(read_samples(model, options.images, options.size), fixed_batch_size)
        if (first_batch := next(batches, None)) is None:
            raise ImageryError(f"--images has only nodata pixels: {', '.join(map(str, options.images[:3]))}")
        return chain([first_batch], batches)

    if options.size:
        graph = build_fixed_shape_graph(model, config, fixed_batch_size or 1, options.size, options.capacity_factor)
    else:
        graph = build_image_graph(model, config)
    if options.precision == "float16":
        graph = convert_to_float16(graph)
    elif options.precision == "int8":
        graph = quantize_to_int8(graph, (pixels for _, pixels in read_batches()), is_symmetric=bool(options.size))

    comparison = compare_with_detector(graph, model, config, read_batches()) if options.images else None
    if comparison and not comparison.has_passed and not options.allow_differences:
        raise ModelError(f"{path} was not written; --allow-differences writes it anyway. {comparison.format_report()}")
    if options.batch_size and not options.size:
        graph = add_batch_dimension(graph, "B" if options.batch_size == "dynamic" else options.batch_size)
    metadata = build_metadata(model) | {"precision": options.precision}
    onnx.helper.set_model_props(graph, {key: json.dumps(value) for key, value in metadata.items()})
    return write_output(path, graph.SerializeToString()), comparison
