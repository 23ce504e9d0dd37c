"""The forms of an exported graph, each of which maps 8-bit images to their detections.

The network's graph is wrapped in ONNX equivalents of `PreprocessedScene`, `pad_batch` and the uniform-box filter of
`TiledInference`. Parity tests compare the results with `Detector`.
"""

import numpy as np
import onnx

from ..imagery.preparation import PreprocessedScene, PreprocessingConfig
from ..imagery.resampling import ArrayPixelSource, exact_zoom
from ..inference.loaded_model import LoadedModel
from .graph_builder import GraphBuilder, Value
from .sessions import fold_constants, fold_static_shapes

BOOL = onnx.TensorProto.BOOL
DOUBLE = onnx.TensorProto.DOUBLE
FLOAT = onnx.TensorProto.FLOAT
INT64 = onnx.TensorProto.INT64
UINT8 = onnx.TensorProto.UINT8

# Multiplying XYXY boxes by this matrix doubles their size around their centers.
_DOUBLE_BOX_SIZE = np.array([[3, 0, -1, 0], [0, 3, 0, -1], [-1, 0, 3, 0], [0, -1, 0, 3]], np.float32) / 2


def build_image_graph(model: LoadedModel, config: PreprocessingConfig) -> onnx.ModelProto:
    """Return the graph for one image of any size.

    The input is `image`, uint8 (H, W) or (H, W, C). The outputs are `boxes` (N, 4), `scores` (N,), `classes` (N,) and,
    if the model predicts rotated boxes, `hulls` (N, 5).

    Args:
        model: the model, whose score threshold is built into the graph.
        config: the preprocessing that the graph applies.
    """
    network, manifest = model.get_onnx_graph()
    op = GraphBuilder()
    image = op.add_input("image", UINT8, _get_input_shape(["H", "W"], config))
    image_size = op.Shape(image, end=2)
    resized, resized_size, scale_factor = _resize_image(op, _convert_format(op, image, config), image_size, config)
    padded = _pad_image(op, resized, resized_size, manifest.size_divisibility, manifest.pad_value)
    _, *fields = op.inline_graph(
        network.graph,
        "network_",
        pixels=op.Unsqueeze(op.Cast(padded, to=UINT8), [0]),
        sizes=op.Unsqueeze(resized_size, [0]),
        threshold=op.add_constant(np.float32(model.score_threshold)),
    )
    keep = _find_nonuniform_boxes(op, resized, fields[0])
    boxes, scores, classes, rotated_boxes = (op.Compress(field, keep, axis=0) for field in fields)
    boxes, rotated_boxes = _rescale_boxes(op, boxes, rotated_boxes, scale_factor, image_size)
    _add_detection_outputs(op, ["N"], boxes, scores, classes, rotated_boxes if model.has_rotated_boxes else None)
    return op.build_model(network)


def add_batch_dimension(image_graph: onnx.ModelProto, batch_size: int | str) -> onnx.ModelProto:
    """Return a graph that loops `image_graph` over `images`, concatenates its outputs, and adds `image_indices` (N,).

    Args:
        image_graph: a result of `build_image_graph`.
        batch_size: the size of the first axis of `images`, or its name if it is dynamic.
    """
    op = GraphBuilder()
    images = op.add_input("images", UINT8, [batch_size, *get_shape(image_graph.graph.input[0])])
    body = GraphBuilder(parent=op)
    image_index = body.add_input("image_index", INT64, [])
    body.add_output("next_batch_condition", body.add_input("batch_condition", BOOL, []), BOOL, [])
    fields = body.inline_graph(image_graph.graph, "image_", image=body.Gather(images, image_index))
    fields.append(body.Expand(image_index, body.Shape(fields[0], end=1)))

    outputs = [(each.name, each.type.tensor_type.elem_type, get_shape(each)[1:]) for each in image_graph.graph.output]
    outputs.append(("image_indices", INT64, []))
    empty_arrays = []
    for field, (name, element_type, row_shape) in zip(fields, outputs, strict=True):
        previous = body.add_input(f"previous_{name}", element_type, ["previous_count", *row_shape])
        body.add_output(f"next_{name}", body.Concat(previous, field, axis=0), element_type, ["next_count", *row_shape])
        empty_arrays.append(np.empty(np.array([0, *row_shape]), onnx.helper.tensor_dtype_to_np_dtype(element_type)))
    results = op.add_loop(op.Squeeze(op.Shape(images, end=1)), empty_arrays, body.build_graph("detect_in_image"))
    for result, (name, element_type, row_shape) in zip(results, outputs, strict=True):
        op.add_output(name, result, element_type, ["N", *row_shape])
    return op.build_model(image_graph)


def build_fixed_shape_graph(
    model: LoadedModel, config: PreprocessingConfig, batch_size: int, size: tuple[int, int], capacity_factor: float
) -> onnx.ModelProto:
    """Return a graph in which no shape depends on the data.

    The input is `images`, uint8 (B, H, W) or (B, H, W, C). The outputs are those of `build_image_graph` with the
    leading axes (B, D), followed by `is_valid` (B, D) and `has_overflow` (B,); see `PaddedDetections`. Invalid rows are
    zero, and `classes` is -1 in them.

    Args:
        model: the model, whose score threshold is built into the graph.
        config: the preprocessing that the graph applies.
        batch_size: B.
        size: (H, W).
        capacity_factor: multiplies the default `Capacities`.
    """
    from ..inference.runtimes.onnx_graph import export_fixed_shape_network  # noqa: PLC0415 - imports PyTorch

    scene = PreprocessedScene(config, ArrayPixelSource(np.broadcast_to(np.uint8(0), size)))
    graph, network = export_fixed_shape_network(model.network, batch_size, scene.height, scene.width, capacity_factor)
    op = GraphBuilder()
    images = _convert_format(op, op.add_input("images", UINT8, _get_input_shape([batch_size, *size], config)), config)

    # The batch is resized and padded as one image with B · C channels.
    def split_channels(image: Value) -> Value:
        return op.Transpose(op.Reshape(image, [0, 0, batch_size, config.channel_count]), perm=[2, 0, 1, 3])

    image, image_size = op.Reshape(op.Transpose(images, perm=[1, 2, 0, 3]), [0, 0, -1]), op.add_constant(size)
    resized, resized_size, scale_factor = _resize_image(op, image, image_size, config)
    padded = _pad_image(op, resized, resized_size, network.size_divisibility, network.pad_value * batch_size)
    boxes, scores, classes, rotated_boxes, is_valid, has_overflow = op.inline_graph(
        graph.graph,
        "network_",
        pixels=split_channels(padded),
        sizes=op.Expand(resized_size, [batch_size, 2]),
        threshold=op.add_constant(np.float32(model.score_threshold)),
    )
    is_nonuniform = _find_nonuniform_padded_boxes(op, split_channels(resized), (scene.height, scene.width), boxes)
    is_valid, zero = op.And(is_valid, is_nonuniform), np.float32(0)
    boxes, rotated_boxes = (
        op.Where(op.Unsqueeze(is_valid, [2]), field, zero)
        for field in _rescale_boxes(op, boxes, rotated_boxes, scale_factor, image_size)
    )
    scores, classes = op.Where(is_valid, scores, zero), op.Where(is_valid, classes, -1)
    row_shape = get_shape(graph.graph.output[1])
    _add_detection_outputs(op, row_shape, boxes, scores, classes, rotated_boxes if model.has_rotated_boxes else None)
    op.add_output("is_valid", is_valid, BOOL, row_shape)
    op.add_output("has_overflow", has_overflow, BOOL, [batch_size])
    return fold_constants(fold_static_shapes(op.build_model(graph)))


def get_shape(value: onnx.ValueInfoProto) -> list[int | str]:
    """Return the declared shape of a graph's input or output, with the names of its dynamic axes."""
    return [axis.dim_param or axis.dim_value for axis in value.type.tensor_type.shape.dim]


def _add_detection_outputs(
    op: GraphBuilder, shape: list[int | str], boxes: Value, scores: Value, classes: Value, rotated_boxes: Value | None
) -> None:
    op.add_output("boxes", boxes, FLOAT, [*shape, 4])
    op.add_output("scores", scores, FLOAT, shape)
    op.add_output("classes", classes, INT64, shape)
    if rotated_boxes is not None:
        op.add_output("hulls", rotated_boxes, FLOAT, [*shape, 5])


def resample_rows(op: GraphBuilder, image: Value, scale_factor: Value, row_count: Value) -> Value:
    """Resample an image vertically, as `imagery.resampling` does.

    One rule covers area averaging and linear interpolation: an output row is the mean of the input over an interval
    that is at least one row high.

    Args:
        op: the graph to add nodes to.
        image: float32 (H, W, C).
        scale_factor: float64 scalar.
        row_count: int64 scalar, the output height.

    Returns:
        float32 (row_count, W, C).
    """
    rows, weights = _gather_row_taps(op, image, scale_factor, row_count)
    return op.ReduceSum(rows * weights, [1], keepdims=0)


def upsample_image(op: GraphBuilder, image: Value, scale_factor: Value, size: Value) -> Value:
    """Upsample a float32 (H, W, C) image of 8-bit levels to `size`, with the fixed-point rounding of `cv2.resize`."""

    def weigh_taps(image: Value, axis: int) -> Value:
        transposed = op.Transpose(image, perm=[1, 0, 2])
        rows, weights = _gather_row_taps(op, transposed, scale_factor, op.Gather(size, axis))
        return rows * op.Round(weights * np.float32(2**11))

    def shift_right(values: Value, bit_count: int) -> Value:
        return op.Floor(values / np.float32(2**bit_count))

    columns = shift_right(op.ReduceSum(weigh_taps(image, 1), [1], keepdims=0), 4)
    rows = op.ReduceSum(shift_right(weigh_taps(columns, 0), 16), [1], keepdims=0)
    return shift_right(rows + np.float32(2), 2)


def _gather_row_taps(op: GraphBuilder, image: Value, scale_factor: Value, row_count: Value) -> tuple[Value, Value]:
    """Return the (row_count, K, W, C) input rows of each row of `resample_rows`, and their broadcastable weights."""
    step = op.Div(1.0, scale_factor)
    interval = op.Max(step, 1.0)
    centers = op.Unsqueeze(op.Range(0.5, op.Cast(row_count, to=DOUBLE), 1.0), [1]) * step
    top, bottom = centers - interval * 0.5, centers + interval * 0.5
    source_rows = op.Floor(top) + op.Range(0.0, interval + 1.0, 1.0)
    overlaps = op.Max(op.Min(source_rows + 1.0, bottom) - op.Max(source_rows, top), 0.0)
    weights = op.Unsqueeze(op.Cast(overlaps / interval, to=FLOAT), [2, 3])
    last_row = op.Cast(op.Shape(image, end=1), to=DOUBLE) - 1.0
    indices = op.Cast(op.Min(op.Max(source_rows, 0.0), last_row), to=INT64)
    return op.Gather(image, indices), weights


def _convert_format(op: GraphBuilder, pixels: Value, config: PreprocessingConfig) -> Value:
    """Convert the uint8 input to float32, with a last axis that has the model's channel order."""
    pixels = op.Cast(pixels, to=FLOAT)
    if config.image_format == "L":
        return op.Unsqueeze(pixels, [-1])
    return op.Gather(pixels, [2, 1, 0], axis=-1) if config.image_format == "BGR" else pixels


def _get_input_shape(leading_axes: list[int | str], config: PreprocessingConfig) -> list[int | str]:
    return leading_axes if config.image_format == "L" else [*leading_axes, config.channel_count]


def _rescale_boxes(
    op: GraphBuilder, boxes: Value, rotated_boxes: Value, scale_factor: Value, image_size: Value
) -> tuple[Value, Value]:
    """Convert (..., 4) boxes and (..., 5) rotated boxes to the coordinates of the input."""
    scale_factor = op.Cast(scale_factor, to=FLOAT)
    box_limits = op.Cast(op.Gather(image_size, [1, 0, 1, 0]), to=FLOAT)
    is_angle = [False, False, False, False, True]
    return op.Min(boxes / scale_factor, box_limits), op.Where(is_angle, rotated_boxes, rotated_boxes / scale_factor)


def _resize_image(
    op: GraphBuilder, image: Value, image_size: Value, config: PreprocessingConfig
) -> tuple[Value, Value, Value]:
    """Return a float32 (H, W, C) image at the model's scale, its new size, and the float64 scale factor."""
    numerator, denominator = _compute_scale_ratio(op, image_size, config)
    scale_factor = op.Cast(numerator, to=DOUBLE) / op.Cast(denominator, to=DOUBLE)
    resized_size = op.Max((image_size * numerator + denominator / 2) / denominator, 1)
    if not config.min_size and exact_zoom(config.scale) > 1:
        image = upsample_image(op, image, scale_factor, resized_size)
    elif config.min_size or exact_zoom(config.scale) != 1:
        for axis in (0, 1):
            image = resample_rows(op, image, scale_factor, op.Gather(resized_size, axis))
            image = op.Transpose(image, perm=[1, 0, 2])
        image = op.Floor(image + np.float32(0.5))
    return image, resized_size, scale_factor


def _compute_scale_ratio(op: GraphBuilder, image_size: Value, config: PreprocessingConfig) -> tuple[Value, Value]:
    """Return the int64 numerator and denominator of `exact_zoom(config.get_resize_factor(*image_size))`."""
    if not config.min_size:
        ratio = exact_zoom(config.scale)
        return op.add_constant(ratio.numerator), op.add_constant(ratio.denominator)
    sides = op.Cast(image_size, to=DOUBLE)
    sorted_sides = op.Concat(op.ReduceMin(sides), op.ReduceMax(sides), axis=0)
    target_sides = [float(config.min_size), float(config.max_size)]
    factor = op.ReduceMin(op.Div(target_sides, sorted_sides), keepdims=0) * float(config.scale)
    # Find the nearest fraction by trying every allowed denominator.
    denominators = op.Range(1.0, op.Max(op.Div(8.0, factor), 128.0) + 1.0, 1.0)
    numerators = op.Round(denominators * factor)
    nearest = op.ArgMin(op.Abs(numerators / denominators - factor), keepdims=0)
    return op.Cast(op.Gather(numerators, nearest), to=INT64), op.Cast(op.Gather(denominators, nearest), to=INT64)


def _pad_image(op: GraphBuilder, image: Value, size: Value, size_divisibility: int, pad_value: list[int]) -> Value:
    """Pad a float32 (H, W, C) image at the bottom and right."""
    pads = op.Concat([0, 0, 0], op.Mod(op.Neg(size), size_divisibility), [0], axis=0)
    offset = np.array(pad_value, np.float32)  # The Pad operator has no per-channel value.
    return op.Pad(image - offset, pads) + offset


def _get_context_boxes(op: GraphBuilder, boxes: Value) -> Value:
    """Return the int64 pixel ranges of (..., 4) boxes that are enlarged to twice their size."""
    context_boxes = op.MatMul(boxes, _DOUBLE_BOX_SIZE) + np.array([0, 0, 1, 1], np.float32)
    return op.Cast(op.Max(context_boxes, np.float32(0)), to=INT64)


def _find_nonuniform_boxes(op: GraphBuilder, image: Value, boxes: Value) -> Value:
    """Return a bool (N,) mask of the boxes that contain more than one color when enlarged to twice their size."""
    context_boxes = _get_context_boxes(op, boxes)

    body = GraphBuilder(parent=op)
    box = body.Gather(context_boxes, body.add_input("box_index", INT64, []))
    body.add_output("next_condition", body.add_input("condition", BOOL, []), BOOL, [])
    xy_axes = [1, 0]
    crop = body.Slice(image, body.Gather(box, [0, 1]), body.Gather(box, [2, 3]), xy_axes)
    channel_ranges = body.ReduceMax(crop, xy_axes) - body.ReduceMin(crop, xy_axes)
    body.add_output("contrast", body.ReduceMax(channel_ranges, keepdims=0), FLOAT, [])

    box_count = op.Squeeze(op.Shape(context_boxes, end=1))
    contrasts = op.Loop(box_count, True, body=body.build_graph("measure_contrast"))
    return op.Greater(contrasts, np.float32(0))


def _find_nonuniform_padded_boxes(op: GraphBuilder, images: Value, size: tuple[int, int], boxes: Value) -> Value:
    """Apply `_find_nonuniform_boxes` to (B, H, W, C) images and (B, D, 4) boxes, with fixed shapes.

    A box is nonuniform if two adjacent pixels in it differ. Their differences are summed by a product with its masks.
    """
    context_boxes = _get_context_boxes(op, boxes)

    def make_mask(axis: int, trim_count: int) -> Value:
        """Return the (B, D, size[axis] - trim_count) mask of a box's rows or columns, without the last `trim_count`."""
        positions = np.arange(size[axis] - trim_count)
        start, stop = (op.Gather(context_boxes, [index - axis], axis=2) for index in (1, 3))
        return op.Cast(op.And(op.LessOrEqual(start, positions), op.Greater(stop - trim_count, positions)), to=FLOAT)

    is_nonuniform = []
    for axis in (0, 1):
        differences = op.Slice(images, [1], [size[axis]], [axis + 1]) - op.Slice(images, [0], [-1], [axis + 1])
        row_mask, column_mask = make_mask(0, 1 - axis), make_mask(1, axis)
        column_sums = op.MatMul(row_mask, op.ReduceMax(op.Abs(differences), [3], keepdims=0))
        is_nonuniform.append(op.Greater(op.ReduceSum(column_sums * column_mask, [2], keepdims=0), np.float32(0)))
    return op.Or(*is_nonuniform)
