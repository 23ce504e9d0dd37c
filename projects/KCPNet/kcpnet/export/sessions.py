"""Running and simplifying a graph during an export."""

from pathlib import Path
from tempfile import TemporaryDirectory

import onnx
import onnxruntime

_LOG_SEVERITY_ERROR = 3
_MAX_FOLDED_ELEMENTS = 10**7  # More than any constant of a graph has.


def create_session(
    graph: onnx.ModelProto, options: onnxruntime.SessionOptions | None = None
) -> onnxruntime.InferenceSession:
    """Return a session on the CPU that logs only errors."""
    options = options or onnxruntime.SessionOptions()
    options.log_severity_level = _LOG_SEVERITY_ERROR
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # It alternates with other sessions.
    return onnxruntime.InferenceSession(graph.SerializeToString(), options, providers=["CPUExecutionProvider"])


def fold_constants(graph: onnx.ModelProto) -> onnx.ModelProto:
    """Fold constants and BatchNorm with ONNX Runtime's basic optimizations, which give only standard operators."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    with TemporaryDirectory() as directory:
        options.optimized_model_filepath = str(Path(directory, "folded.onnx"))
        create_session(graph, options)
        folded = onnx.load(options.optimized_model_filepath)
    del folded.opset_import[:], folded.graph.value_info[:]
    folded.opset_import.extend(graph.opset_import)  # ONNX Runtime lists every domain that it knows.
    return folded


def fold_static_shapes(graph: onnx.ModelProto) -> onnx.ModelProto:
    """Fold the shape arithmetic and sequence operators, which `fold_constants` leaves in a fixed-shape graph."""
    from onnxscript import ir, optimizer  # noqa: PLC0415 - slow to import

    model = ir.from_proto(graph)
    optimizer.fold_constants(
        model, onnx_shape_inference=True, input_size_limit=_MAX_FOLDED_ELEMENTS, output_size_limit=_MAX_FOLDED_ELEMENTS
    )
    optimizer.remove_unused_nodes(model)
    return ir.to_proto(model)


def sort_nodes(graph: onnx.ModelProto) -> onnx.ModelProto:
    """Sort the nodes topologically. ONNX Runtime's quantizer ignores the values that subgraphs capture."""
    from onnxscript import ir  # noqa: PLC0415 - slow to import

    model = ir.from_proto(graph)
    model.graph.sort()
    return ir.to_proto(model)
