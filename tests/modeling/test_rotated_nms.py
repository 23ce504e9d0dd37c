"""Tests that rotated NMS equals Detectron2's on chains of overlaps, in PyTorch and in ONNX Runtime."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from detectron2.layers import nms_rotated

from kcpnet.checkpoint.header import SHIPPED_MODELS
from kcpnet.modeling.roi_heads import postprocessing
from kcpnet.modeling.roi_heads.postprocessing import BatchedDetections, IoUThresholds, rotated_nms
from kcpnet.structures.rotated_boxes import rotated_boxes_to_xyxy

IOU_THRESHOLD = 0.25


def make_chain(count):
    """Return diagonal boxes, of which each overlaps only its two neighbors by more than `IOU_THRESHOLD`."""
    return np.array([[50 + 3 * index, 50 + 3 * index, 40, 10, 45] for index in range(count)], float).reshape(-1, 5)


def make_cluster(seed):
    return np.random.default_rng(seed).uniform([40, 40, 20, 6, 20], [140, 140, 50, 14, 60], (300, 5))


@pytest.fixture(scope="module")
def suppress_with_shipped_graph():
    """Return a replacement for `suppress_duplicates` that runs a Loop node of a shipped graph."""
    model = onnx.load(SHIPPED_MODELS["infrared"].with_suffix(".onnx"))
    loop = next(node for node in model.graph.node if node.op_type == "Loop")
    body = loop.attribute[0].g
    body_inputs = {node.op_type: node.input for node in body.node}
    zeros_name, lower_name, _ = body_inputs["ScatterElements"]
    input_types = {
        zeros_name: onnx.TensorProto.INT64,
        body_inputs["Gather"][1]: onnx.TensorProto.INT64,
        lower_name: onnx.TensorProto.INT64,
        body_inputs["And"][1]: onnx.TensorProto.BOOL,
        loop.input[2]: onnx.TensorProto.BOOL,
    }
    inputs = [onnx.helper.make_tensor_value_info(name, dtype, [None]) for name, dtype in input_types.items()]
    outputs = [onnx.helper.make_tensor_value_info(loop.output[0], onnx.TensorProto.BOOL, [None])]
    initializers = [tensor for tensor in model.graph.initializer if tensor.name in loop.input]
    model.graph.CopyFrom(onnx.helper.make_graph([loop], "loop", inputs, outputs, initializers))
    session = onnxruntime.InferenceSession(model.SerializeToString())

    def suppress_duplicates(ranks, *pairs):
        arrays = [tensor.numpy() for tensor in (torch.zeros_like(ranks), *pairs, ranks >= 0)]
        return torch.from_numpy(session.run(None, dict(zip(input_types, arrays, strict=True)))[0])

    return suppress_duplicates


@pytest.mark.parametrize("name", list(SHIPPED_MODELS))
def test_shipped_graph_has_no_stack_traces(name):
    assert b"stack_trace" not in SHIPPED_MODELS[name].with_suffix(".onnx").read_bytes()


@pytest.mark.parametrize("runtime", ["torch", "onnx"])
@pytest.mark.parametrize("boxes", [*map(make_chain, (0, 1, 2, 7, 8, 9, 200)), *map(make_cluster, range(3))])
def test_rotated_nms_equals_detectron2(request, monkeypatch, runtime, boxes):
    if runtime == "onnx":
        suppress_duplicates = request.getfixturevalue("suppress_with_shipped_graph")
        monkeypatch.setattr(postprocessing, "suppress_duplicates", suppress_duplicates)
    rotated_boxes, scores = torch.tensor(boxes).float(), torch.linspace(1, 0.5, len(boxes))
    zeros = torch.zeros(len(boxes), dtype=torch.int64)
    xyxy = torch.tensor(rotated_boxes_to_xyxy(boxes)).float()
    detections = BatchedDetections(zeros, xyxy, scores, zeros, rotated_boxes)
    kept = rotated_nms(detections, IoUThresholds(nms=1.0, rotated_nms=IOU_THRESHOLD))
    assert kept.scores.tolist() == scores[nms_rotated(rotated_boxes, scores, IOU_THRESHOLD)].tolist()
