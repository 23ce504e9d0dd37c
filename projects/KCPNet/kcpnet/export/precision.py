"""Conversion of a graph's dense part to float16 or int8.

The dense part is the backbone, the attention module and the RPN head, which have nearly all the arithmetic. Resizing,
box coordinates, the RoI heads and the crop verifier stay in float32.
"""

import logging
from collections.abc import Iterable, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace

import numpy as np
import onnx

from .sessions import fold_constants, sort_nodes

# All inputs of the first kind have the type of the output. Of the second kind, only the first input has.
_SINGLE_TYPE_OPERATORS = frozenset({"Add", "Clip", "Concat", "Conv", "Mul"})
_UNARY_OPERATORS = frozenset({"AveragePool", "HardSigmoid", "HardSwish", "MaxPool", "Relu", "Resize", "Sigmoid"})
# ONNX Runtime needs the operators between convolutions in int8 too. TensorRT decides that itself.
_QUANTIZED_OPERATORS = ("Conv", "Add", "Clip", "Concat", "Relu")


def _find_dense_nodes(graph: onnx.GraphProto) -> tuple[list[onnx.NodeProto], list[onnx.NodeProto]]:
    """Return the nodes that precede a convolution of the dense part, and the last convolutions, which precede none."""
    roi_tensors: set[str] = set()
    for node in graph.node:
        if node.op_type == "RoiAlign" or roi_tensors.intersection(node.input):
            roi_tensors.update(node.output)
    required_tensors: set[str] = set()
    inner_nodes, last_convs = [], []
    for node in reversed(graph.node):
        if required_tensors.intersection(node.output):
            inner_nodes.append(node)
        elif node.op_type == "Conv" and node.output[0] not in roi_tensors:
            last_convs.append(node)
        else:
            continue
        required_tensors.update(node.input)
    return inner_nodes[::-1], last_convs


def convert_to_float16(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return `model` with its dense part in float16. Its inputs and outputs keep their types."""
    model = fold_constants(model)
    graph = model.graph
    dense_tensors = {node.output[0] for nodes in _find_dense_nodes(graph) for node in nodes}
    weights = {tensor.name: tensor for tensor in graph.initializer}
    half_names: dict[str, str] = {}  # The float16 counterpart of each float32 tensor that has one.
    nodes = []

    def get_half_name(name: str) -> str:
        if name and name not in half_names:
            half_names[name] = f"{name}_float16"
            if name in weights:
                array = onnx.numpy_helper.to_array(weights[name]).astype(np.float16)
                graph.initializer.append(onnx.numpy_helper.from_array(array, half_names[name]))
            else:
                nodes.append(onnx.helper.make_node("Cast", [name], [half_names[name]], to=onnx.TensorProto.FLOAT16))
        return half_names.get(name, "")

    for node in graph.node:
        data_count = len(node.input) if node.op_type in _SINGLE_TYPE_OPERATORS else node.op_type in _UNARY_OPERATORS
        data_names, name = node.input[:data_count], node.output[0]
        nodes_after = []
        if name in dense_tensors and (node.op_type == "Conv" or half_names.keys() & data_names):
            node.input[:data_count] = [get_half_name(each) for each in data_names]
            node.output[0] = half_names[name] = f"{name}_float16"
            nodes_after.append(onnx.helper.make_node("Cast", node.output, [name], to=onnx.TensorProto.FLOAT))
        nodes += [node, *nodes_after]

    # Remove the casts and the float32 weights that no node reads.
    used_names = {name for node in nodes for name in _list_inputs(node)} | {value.name for value in graph.output}
    nodes = [node for node in nodes if used_names.intersection(node.output)]
    initializers = [tensor for tensor in graph.initializer if tensor.name in used_names]
    graph.CopyFrom(onnx.helper.make_graph(nodes, graph.name, graph.input, graph.output, initializers))
    return model


def _list_inputs(node: onnx.NodeProto) -> list[str]:
    """Return the inputs of `node` and of the nodes in its subgraphs."""
    inner_nodes = (inner_node for attribute in node.attribute for inner_node in attribute.g.node)
    return [*node.input, *(name for inner_node in inner_nodes for name in _list_inputs(inner_node))]


def quantize_to_int8(model: onnx.ModelProto, inputs: Iterable[np.ndarray], is_symmetric: bool) -> onnx.ModelProto:
    """Return `model` with static QuantizeLinear and DequantizeLinear nodes in its dense part.

    The first convolution and the RPN's output layers stay in float32. They are small, and sensitive to rounding.

    Args:
        model: a graph with one input.
        inputs: values of that input, which determine the range of each activation.
        is_symmetric: whether to quantize only the inputs of convolutions, with zero points of 0, as TensorRT requires.
            Otherwise, activations are uint8, which has twice the resolution after a ReLU.
    """
    from onnxruntime import quantization  # noqa: PLC0415 - slow to import

    model = fold_constants(model)
    for index, node in enumerate(model.graph.node):
        node.name = f"{node.op_type}_node_{index}"  # The quantizer selects nodes by name.
    operators = ("Conv",) if is_symmetric else _QUANTIZED_OPERATORS
    nodes = _select_after_first_conv(_find_dense_nodes(model.graph)[0])
    feeds = ({model.graph.input[0].name: value} for value in inputs)
    symmetric_options = {
        "ActivationSymmetric": True,
        "QuantizeBias": False,
        "OpTypesToExcludeOutputQuantization": ["Conv"],
    }
    previous_level = logging.root.manager.disable
    logging.disable(logging.WARNING)  # The quantizer advises preprocessing, which `fold_constants` has done.
    try:
        with TemporaryDirectory() as directory:
            path = Path(directory, "quantized.onnx")
            quantization.quantize_static(
                model,
                path,
                SimpleNamespace(get_next=lambda: next(feeds, None)),
                op_types_to_quantize=list(operators),
                nodes_to_quantize=[node.name for node in nodes if node.op_type in operators],
                per_channel=True,
                activation_type=quantization.QuantType.QInt8 if is_symmetric else quantization.QuantType.QUInt8,
                extra_options=symmetric_options if is_symmetric else {},
            )
            quantized = onnx.load(path)
    finally:
        logging.disable(previous_level)
    del quantized.graph.value_info[:]
    return sort_nodes(quantized)


def _select_after_first_conv(nodes: Sequence[onnx.NodeProto]) -> list[onnx.NodeProto]:
    """Return the nodes that read feature maps, which excludes the preprocessing and the arithmetic on shapes."""
    feature_names: set[str] = set()
    selected = []
    for node in nodes:
        if feature_names.intersection(node.input) and node.op_type != "Shape":
            selected.append(node)
        elif node.op_type != "Conv":
            continue
        feature_names.update(node.output)
    return selected
