"""What TensorRT 11.5 supports of the operators that exported graphs use, after onnx-tensorrt's docs/operators.md."""

import onnx
from onnx import TensorProto

FLOATS = {TensorProto.FLOAT, TensorProto.FLOAT16}
NUMBERS = FLOATS | {TensorProto.INT32, TensorProto.INT64}
BOOLEANS = {TensorProto.BOOL}
OPERATOR_GROUPS = {
    "Atan AveragePool BatchNormalization Clip Conv Cos Exp Floor Gemm GlobalAveragePool GlobalMaxPool": FLOATS,
    "HardSigmoid HardSwish IsInf Log MatMul MaxPool QuantizeLinear Reciprocal Resize RoiAlign": FLOATS,
    "Sigmoid Sin Softmax Sqrt Tanh": FLOATS,
    "Abs Add Div Equal Greater GreaterOrEqual IsNaN Less LessOrEqual Max Min Mod Mul Neg Pad Pow ReduceMax ReduceMean "
    "ReduceMin ReduceSum Relu ScatterElements Sub TopK": NUMBERS,
    "Concat Expand Flatten Gather GatherElements GatherND Identity Reshape Slice Split Squeeze Transpose Unsqueeze "
    "Where": NUMBERS | BOOLEANS,
    "And Not Or Xor": BOOLEANS,
    "Cast": NUMBERS | BOOLEANS | {TensorProto.UINT8},
    "DequantizeLinear": {TensorProto.INT8},
}
INPUT_TYPES = {name: types for names, types in OPERATOR_GROUPS.items() for name in names.split()}
ALLOWED_ATTRIBUTES = {
    "Resize": {
        "mode": [b"nearest", b"linear"],
        "coordinate_transformation_mode": [b"half_pixel", b"asymmetric"],
        "keep_aspect_ratio_policy": [b"stretch"],
        "antialias": [0],
    },
    "TopK": {"sorted": [1]},
    "MaxPool": {"dilations": [[1, 1]]},
    "ScatterElements": {"reduction": [b"none"]},
}


def list_tensorrt_violations(model):
    """Return a description of each use of an undocumented operator, type or attribute, or of a dynamic shape."""
    graph = onnx.shape_inference.infer_shapes(model, strict_mode=True, data_prop=True).graph
    constants = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    values = {value.name: value.type.tensor_type for value in (*graph.input, *graph.value_info, *graph.output)}
    types = {name: value.elem_type for name, value in values.items()}
    types |= {tensor.name: tensor.data_type for tensor in graph.initializer}
    violations = [f"opset {opset}" for opset in model.opset_import if opset.domain or not 9 <= opset.version <= 25]
    for node in graph.node:
        name, output = node.op_type, values[node.output[0]]
        attributes = {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}
        checks = {
            f"input type {types[node.input[0]]}": types[node.input[0]] in INPUT_TYPES.get(name, ()),
            "output type": output.elem_type in NUMBERS | BOOLEANS or name == "QuantizeLinear",
            "shape": output.HasField("shape") and all(axis.dim_value for axis in output.shape.dim),
            **{
                key: attributes[key] in allowed
                for key, allowed in ALLOWED_ATTRIBUTES.get(name, {}).items()
                if key in attributes
            },
        }
        if name.startswith("Reduce") or name in ("Squeeze", "Unsqueeze"):
            checks["axes"] = all(each in constants for each in node.input[1:])
        elif name == "TopK":
            checks["K"] = constants[node.input[1]] < 3840
        elif name in ("QuantizeLinear", "DequantizeLinear"):
            checks["zero point"] = not any(constants[each].any() for each in node.input[2:])
        violations += [f"{name}: {key}" for key, is_supported in checks.items() if not is_supported]
    return sorted(set(violations))
