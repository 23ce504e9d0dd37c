"""ONNX translations of the operators that `torch.onnx.export` cannot trace."""

# onnxscript infers the type of each tensor when it compiles a script, which mypy cannot do.
# mypy: disable-error-code="type-var"

from collections.abc import Callable
from typing import Any

import torch
from onnxscript import BOOL, INT64, script
from onnxscript import opset18 as op

from ...modeling.roi_heads import postprocessing  # noqa: F401 - registers the operator


@script(default_opset=op)
def _suppress_duplicates(ranks: INT64, higher_indices: INT64, lower_indices: INT64, is_duplicate: BOOL) -> BOOL:
    """Compute `postprocessing.suppress_duplicates` with a Loop node."""
    zeros = op.Sub(ranks, ranks)
    keep = op.Equal(zeros, zeros)
    has_changed = op.Cast(1, to=BOOL.dtype)
    while has_changed:
        is_suppressing = op.Cast(op.And(op.Gather(keep, higher_indices), is_duplicate), to=INT64.dtype)
        next_keep = op.Equal(op.ScatterElements(zeros, lower_indices, is_suppressing, reduction="add"), zeros)
        change_count = op.ReduceSum(op.Cast(op.Xor(keep, next_keep), to=INT64.dtype), keepdims=0)
        has_changed = op.Cast(change_count, to=BOOL.dtype)
        keep = op.Identity(next_keep)
    return keep


ONNX_TRANSLATIONS: dict[Callable[..., Any], Any] = {torch.ops.kcpnet.suppress_duplicates.default: _suppress_duplicates}


def _divide_indices(self: INT64, other: INT64) -> INT64:
    """Floor-divide nonnegative integers. The default translation applies Equal to booleans, which TensorRT lacks."""
    return op.Div(self, other)  # The exporter matches the parameter names with those of the PyTorch operator.


FIXED_SHAPE_TRANSLATIONS: dict[Callable[..., Any], Any] = {torch.ops.aten.floor_divide.default: _divide_indices}
