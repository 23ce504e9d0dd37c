"""Intersection over union (IoU) of axis-aligned and rotated boxes, for NumPy arrays and PyTorch tensors alike.

On tensors, every function has static shapes, needs no host synchronization and exports to ONNX.
"""

import math
import sys
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

if TYPE_CHECKING:
    from torch import Tensor

Array = TypeVar("Array", np.ndarray, "Tensor")

_EPSILON = 1e-6


def _get_array_module(array: object) -> Any:
    """Return `numpy` or `torch`. A tensor implies that PyTorch is loaded, so this module need not import it."""
    return np if isinstance(array, np.ndarray) else sys.modules["torch"]


def compute_intersection_and_union(boxes1: Array, boxes2: Array) -> tuple[Array, Array]:
    """Return the intersection and union areas of (..., 4) boxes (x0, y0, x1, y1) that broadcast together."""
    xp = _get_array_module(boxes1)
    width, height = (
        xp.minimum(boxes1[..., axis + 2], boxes2[..., axis + 2]) - xp.maximum(boxes1[..., axis], boxes2[..., axis])
        for axis in (0, 1)
    )
    intersection = width.clip(min=0) * height.clip(min=0)
    sizes1, sizes2 = boxes1[..., 2:] - boxes1[..., :2], boxes2[..., 2:] - boxes2[..., :2]
    union = sizes1[..., 0] * sizes1[..., 1] + sizes2[..., 0] * sizes2[..., 1] - intersection
    return intersection, union.clip(min=_EPSILON)


def box_iou(boxes1: Array, boxes2: Array) -> Array:
    """Compute the element-wise IoU of axis-aligned boxes.

    Args:
        boxes1: (..., 4) boxes as (x0, y0, x1, y1). For the pairwise (N, M) matrix, pass `boxes1[:, None]`.
        boxes2: (..., 4) boxes that broadcast with `boxes1`.

    Returns:
        (...) IoU from 0 to 1.
    """
    intersection, union = compute_intersection_and_union(boxes1, boxes2)
    return intersection / union


def project_onto_box_axes(rotated_boxes: Array, x: Array, y: Array) -> tuple[Array, Array]:
    """Return the components of the (...) vectors (`x`, `y`) along the length and the beam of (..., 5) rotated boxes."""
    xp, radians = _get_array_module(rotated_boxes), rotated_boxes[..., 4] * (math.pi / 180)
    cos, sin = xp.cos(radians), xp.sin(radians)
    return x * cos - y * sin, x * sin + y * cos


def contains_points(rotated_boxes: Array, points: Array) -> Array:
    """Return whether (..., 5) rotated boxes contain the (..., 2) points that they broadcast with."""
    along, across = project_onto_box_axes(
        rotated_boxes, points[..., 0] - rotated_boxes[..., 0], points[..., 1] - rotated_boxes[..., 1]
    )
    return (2 * abs(along) <= rotated_boxes[..., 2]) & (2 * abs(across) <= rotated_boxes[..., 3])


def _clamp_symmetric(values: Array, limit: Array) -> Array:
    xp = _get_array_module(values)
    return xp.minimum(xp.maximum(values, -limit), limit)


def _average_clamped(start: Array, end: Array, limit: Array) -> Array:
    """Return the mean of clamp(t, -`limit`, `limit`) for t between `start` and `end`."""
    xp = _get_array_module(start)
    low, high = xp.minimum(start, end), xp.maximum(start, end)
    below, above = (xp.minimum(high, -limit) - low).clip(min=0), (high - xp.maximum(low, limit)).clip(min=0)
    low, high = _clamp_symmetric(low, limit), _clamp_symmetric(high, limit)
    between = high - low + _EPSILON
    return (limit * (above - below) + between * (low + high) / 2) / (below + between + above)


def rotated_box_iou(boxes1: Array, boxes2: Array) -> Array:
    """Compute the exact element-wise IoU of rotated boxes.

    In the coordinate frame of `boxes1`, the boundary of `boxes2` is clamped to `boxes1`. It then encloses the
    intersection, whose area is the line integral of x dy (Green's theorem). No polygon clipping is needed.

    Args:
        boxes1: (N, 5) rotated boxes as (center x, center y, length, beam, angle in degrees).
        boxes2: (N, 5) rotated boxes of the same type.

    Returns:
        (N,) IoU from 0 to 1.
    """
    xp = _get_array_module(boxes1)
    x, y = project_onto_box_axes(boxes1, boxes2[:, 0] - boxes1[:, 0], boxes2[:, 1] - boxes1[:, 1])
    radians = (boxes2[:, 4:] - boxes1[:, 4:]) * (math.pi / 180)
    length, beam = boxes2[:, 2] / 2, boxes2[:, 3] / 2
    along, across = (
        xp.stack([-length, length, length, -length, -length], 1),
        xp.stack([-beam, -beam, beam, beam, -beam], 1),
    )
    x = x[:, None] + along * xp.cos(radians) + across * xp.sin(radians)
    y = y[:, None] - along * xp.sin(radians) + across * xp.cos(radians)
    dy, clamped_y = y[:, 1:] - y[:, :-1], _clamp_symmetric(y, boxes1[:, 3:4] / 2)
    slope = (x[:, 1:] - x[:, :-1]) / xp.where(abs(dy) > _EPSILON, dy, 1.0)
    start, end = (x[:, :-1] + slope * (edge_y - y[:, :-1]) for edge_y in (clamped_y[:, :-1], clamped_y[:, 1:]))
    intersection = (_average_clamped(start, end, boxes1[:, 2:3] / 2) * (clamped_y[:, 1:] - clamped_y[:, :-1])).sum(1)
    return intersection / (boxes1[:, 2] * boxes1[:, 3] + boxes2[:, 2] * boxes2[:, 3] - intersection).clip(min=_EPSILON)
