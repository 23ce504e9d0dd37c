"""Building ONNX graphs from Python expressions.

`onnxscript` offers the same, but importing it takes longer than exporting a shipped model.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any

import numpy as np
import onnx


@dataclass(frozen=True)
class Value:
    """A tensor in a graph. The arithmetic operators add ONNX nodes, so `/` truncates for integer tensors."""

    builder: "GraphBuilder"
    name: str

    def __add__(self, other: Any) -> "Value":
        return self.builder.Add(self, other)

    def __sub__(self, other: Any) -> "Value":
        return self.builder.Sub(self, other)

    def __mul__(self, other: Any) -> "Value":
        return self.builder.Mul(self, other)

    def __truediv__(self, other: Any) -> "Value":
        return self.builder.Div(self, other)


class GraphBuilder:
    """Collects the nodes of a graph. Each ONNX operator is a method, as in `builder.Cast(value, to=FLOAT)`.

    An operator input that is not a `Value` becomes a constant: float64 for Python floats, int64 for Python integers,
    and its own dtype for a NumPy value. ONNX does not promote types, so both operands must have the same one.

    Args:
        parent: the builder of the enclosing graph, if this one builds a subgraph such as the body of a loop.
    """

    def __init__(self, parent: "GraphBuilder | None" = None) -> None:
        self._value_ids: Iterator[int] = parent._value_ids if parent else count()
        self._nodes: list[onnx.NodeProto] = []
        self._initializers: list[onnx.TensorProto] = []
        self._inputs: list[onnx.ValueInfoProto] = []
        self._outputs: list[onnx.ValueInfoProto] = []

    def __getattr__(self, op_type: str) -> Callable[..., Value]:
        if not onnx.defs.has(op_type):
            raise AttributeError(f"{op_type} is not an ONNX operator")
        return partial(self._add_node, op_type)

    def _add_node(self, op_type: str, *inputs: Any, **attributes: Any) -> Value:
        input_names = [(value if isinstance(value, Value) else self.add_constant(value)).name for value in inputs]
        output = Value(self, f"{op_type}_{next(self._value_ids)}")
        self._nodes.append(onnx.helper.make_node(op_type, input_names, [output.name], **attributes))
        return output

    def add_loop(self, trip_count: Value, initial_values: Sequence[Any], body: onnx.GraphProto) -> list[Value]:
        """Add a Loop node, and return the final values of its loop-carried variables."""
        input_names = [trip_count.name, *(self.add_constant(value).name for value in (True, *initial_values))]
        outputs = [Value(self, f"Loop_{next(self._value_ids)}") for _ in initial_values]
        self._nodes.append(onnx.helper.make_node("Loop", input_names, [value.name for value in outputs], body=body))
        return outputs

    def add_constant(self, value: Any) -> Value:
        """Add a constant from a scalar, a nested list or an array."""
        array = np.asarray(value)
        if array.dtype.kind == "i":
            array = array.astype(np.int64)  # The default integer type depends on the platform.
        return self.Constant(value=onnx.numpy_helper.from_array(array))

    def add_input(self, name: str, element_type: int, shape: Sequence[int | str]) -> Value:
        """Declare a graph input with a `TensorProto` element type. Strings in `shape` name dynamic axes."""
        self._inputs.append(onnx.helper.make_tensor_value_info(name, element_type, shape))
        return Value(self, name)

    def add_output(self, name: str, value: Value, element_type: int, shape: Sequence[int | str]) -> None:
        """Declare `value` as a graph output. The other arguments are those of `add_input`."""
        self._nodes.append(onnx.helper.make_node("Identity", [value.name], [name]))
        self._outputs.append(onnx.helper.make_tensor_value_info(name, element_type, shape))

    def inline_graph(self, graph: onnx.GraphProto, prefix: str, **inputs: Value) -> list[Value]:
        """Copy another graph into this one.

        Args:
            graph: the graph to copy.
            prefix: prepended to all names in `graph` to make them unique.
            **inputs: the value of each input of `graph`, by name.

        Returns:
            The outputs of `graph`.
        """
        graph = onnx.compose.add_prefix_graph(graph, prefix)
        for name, value in inputs.items():
            self._nodes.append(onnx.helper.make_node("Identity", [value.name], [prefix + name]))
        self._nodes += graph.node
        self._initializers += graph.initializer
        return [Value(self, output.name) for output in graph.output]

    def build_model(self, template: onnx.ModelProto) -> onnx.ModelProto:
        """Return the graph as a model with the opset and the IR version of `template`."""
        opsets = [opset for opset in template.opset_import if not opset.domain]
        return onnx.helper.make_model(self.build_graph("kcpnet"), opset_imports=opsets, ir_version=template.ir_version)

    def build_graph(self, name: str) -> onnx.GraphProto:
        """Return the graph with everything that has been added."""
        return onnx.helper.make_graph(self._nodes, name, self._inputs, self._outputs, self._initializers)
