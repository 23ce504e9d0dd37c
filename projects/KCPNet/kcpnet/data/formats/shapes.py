"""Convert polygons, rotated boxes and run-length encoded (RLE) masks to `ObjectLabel`s."""

import math
import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import cv2
import numpy as np
from numpy.typing import ArrayLike

from ...structures.rotated_boxes import rotated_boxes_to_corners
from .labels import ObjectLabel

IGNORED_KEYPOINTS_NOTE = "points and lines that mark parts of ships are ignored"
# The fraction of its bounding box that an axis-aligned polygon covers. Below 1 to allow for rounded corners.
_MIN_AXIS_ALIGNED_COVERAGE = 0.95
_ANGLE_FIELD_PATTERN = re.compile(r"(\w*_)?(angle|ang|rotation|rot|theta)", re.I)
_SHAPE_FIELD_PATTERN = re.compile(r"\w*(box|obb|poly|quad|corners|points|segm|heading|direction|orientation)\w*", re.I)


def _is_nonzero(value: Any) -> bool:
    try:
        return float(value) != 0
    except (TypeError, ValueError):
        return bool(value)


@lru_cache(maxsize=256)  # The annotations in a file repeat the same few field names.
def _filter_field_names(pattern: re.Pattern[str], names: tuple[str, ...]) -> list[str]:
    return list(filter(pattern.fullmatch, names))


def find_angle_field(fields: Mapping[str, Any]) -> str:
    """Return the name of the first field that holds a nonzero angle, or an empty string."""
    names = _filter_field_names(_ANGLE_FIELD_PATTERN, tuple(fields))
    return next((name for name in names if _is_nonzero(fields[name])), "")


def find_orientation_field(fields: Mapping[str, Any]) -> str:
    """Return the name of a field that appears to hold an angle or an additional shape, or an empty string."""
    names = _filter_field_names(_SHAPE_FIELD_PATTERN, tuple(fields))
    return find_angle_field(fields) or next((name for name in names if _is_nonzero(fields[name])), "")


def is_axis_aligned(points: np.ndarray) -> bool:
    """Return whether (K, 2) `points` trace their own bounding box, and therefore carry no orientation."""
    lower, upper = points.min(axis=0), points.max(axis=0)
    if not (upper > lower).all():
        return True
    normalized_points = ((points - lower) / (upper - lower)).astype(np.float32)
    return cv2.contourArea(cv2.convexHull(normalized_points)) >= _MIN_AXIS_ALIGNED_COVERAGE


def make_polygon_label(class_name: str, points: ArrayLike, box: Sequence[float] | None = None) -> ObjectLabel:
    """Create a label from a polygon.

    Args:
        class_name: the class of the object.
        points: (K, 2) points, or a flat sequence x0, y0, x1, y1, ...
        box: the axis-aligned box (x0, y0, x1, y1), if the label file has one too.

    Raises:
        ValueError: if `points` is empty, has an odd number of values or is not finite.
    """
    polygon = np.asarray(points, dtype=np.float64)
    if polygon.size % 2 or not polygon.size or not np.isfinite(polygon).all():
        raise ValueError(f"a polygon must consist of pairs of finite numbers, got {polygon.ravel().tolist()!s:.80}")
    polygon = polygon.reshape(-1, 2)
    return ObjectLabel(class_name, box, polygon, not is_axis_aligned(polygon))


def make_rotated_label(
    class_name: str,
    center_x: float,
    center_y: float,
    width: float,
    height: float,
    angle: float,
    box: Sequence[float] | None = None,
) -> ObjectLabel:
    """Create a label from a rotated box.

    Args:
        class_name: the class of the object.
        center_x: the x coordinate of the center, in pixels.
        center_y: the y coordinate of the center, in pixels.
        width: the extent along x before the rotation.
        height: the extent along y before the rotation.
        angle: the rotation about the center, in degrees clockwise. Detectron2's angles have the opposite sign.
        box: the axis-aligned box (x0, y0, x1, y1), if the label file has one too.

    Raises:
        ValueError: if a side is negative or a value is not finite.
    """
    if not math.isfinite(center_x + center_y + width + height + angle) or min(width, height) < 0:
        values = [center_x, center_y, width, height, angle]
        raise ValueError(f"the rotated box {values} has a negative side or is not finite")
    corners = rotated_boxes_to_corners(np.array([[center_x, center_y, width, height, -angle]]))[0]
    return ObjectLabel(class_name, box, corners, angle % 360 != 0)


def make_rotated_label_from_xyxy(class_name: str, box: Sequence[float], angle: float) -> ObjectLabel:
    """Create a label from CVAT's representation of a rotated box.

    Args:
        class_name: the class of the object.
        box: (x0, y0, x1, y1) before the rotation.
        angle: the rotation about the center, in degrees clockwise.
    """
    x0, y0, x1, y1 = box
    return make_rotated_label(class_name, (x0 + x1) / 2, (y0 + y1) / 2, x1 - x0, y1 - y0, angle)


def make_mask_label(class_name: str, points: np.ndarray, box: Sequence[float] | None = None) -> ObjectLabel:
    """Create a label from the convex hull of a mask.

    Args:
        class_name: the class of the object.
        points: (K, 2) pixel corners that span the mask. K is 0 for an empty mask.
        box: the axis-aligned box (x0, y0, x1, y1), if the label file has one too.
    """
    if not len(points):
        return ObjectLabel(class_name, box or (0, 0, 0, 0))
    return make_polygon_label(class_name, cv2.convexHull(points.astype(np.float32)), box)


def compute_pixel_corners(pixels: np.ndarray) -> np.ndarray:
    """Return the (4 * K, 2) corners of (K, 2) pixels, both as (x, y)."""
    return (pixels[:, None] + [[0, 0], [1, 0], [0, 1], [1, 1]]).reshape(-1, 2)


def convert_runs_to_points(starts: np.ndarray, lengths: np.ndarray, height: int) -> np.ndarray:
    """Compute points that have the same convex hull as an RLE mask, without decoding the mask.

    Args:
        starts: (R,) 0-based, column-major index of the first pixel of each foreground run.
        lengths: (R,) run lengths.
        height: the mask height in pixels.

    Returns:
        (K, 2) pixel corners as (x, y).
    """
    starts, ends = starts[lengths > 0], (starts + lengths - 1)[lengths > 0]
    # A run that spans several columns also reaches the bottom of its first column and the top of its last.
    spans_columns = starts // height != ends // height
    first_bottoms = (starts[spans_columns] // height + 1) * height - 1
    last_tops = ends[spans_columns] // height * height
    x, y = np.divmod(np.concatenate([starts, ends, first_bottoms, first_bottoms + 1, last_tops - 1, last_tops]), height)
    return compute_pixel_corners(np.column_stack([x, y]))


def convert_rle_counts_to_points(counts: ArrayLike, height: int) -> np.ndarray:
    """Apply `convert_runs_to_points` to alternating background and foreground run lengths, as COCO stores them."""
    counts = np.asarray(counts, dtype=np.int64)
    if (counts < 0).any():
        raise ValueError("a mask has a negative run length")
    return convert_runs_to_points((counts.cumsum() - counts)[1::2], counts[1::2], height)
