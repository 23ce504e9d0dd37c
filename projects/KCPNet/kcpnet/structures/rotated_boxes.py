"""Geometry of rotated boxes (oriented bounding boxes), which the manual calls hulls.

A rotated box is a row of (center x, center y, length, beam, angle), where length >= beam. The angle follows
Detectron2's `RotatedBoxes`: degrees counter-clockwise on screen from the x axis, here normalized to [-90, 90). A row of
NaN is an unknown rotated box.
"""

import cv2
import numpy as np
from numpy.typing import ArrayLike

_CORNER_SIGNS = np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]])


def make_unknown_rotated_boxes(count: int) -> np.ndarray:
    """Return a (`count`, 5) array of NaN."""
    return np.full((count, 5), np.nan)


def is_known(rotated_boxes: np.ndarray) -> np.ndarray:
    """Return the (N,) mask of the (N, 5) rotated boxes that are not NaN."""
    return ~np.isnan(rotated_boxes[:, 0])


def normalize_rotated_boxes(rotated_boxes: np.ndarray) -> np.ndarray:
    """Return equivalent (N, 5) rotated boxes with length >= beam and angles in [-90, 90)."""
    x, y, side1, side2, angle = rotated_boxes.T
    angle = (angle + 90 * (side1 < side2) + 90) % 180 - 90
    angle = np.where(angle >= 90, -90, angle)
    return np.column_stack([x, y, np.maximum(side1, side2), np.minimum(side1, side2), angle])


def compute_angle_difference(angles1: ArrayLike, angles2: ArrayLike) -> np.ndarray:
    """Return the absolute difference of angles modulo 180, from 0 to 90 degrees. A rotated box has no bow or stern."""
    return np.abs((np.subtract(angles1, angles2) + 90) % 180 - 90)


def get_axis_vectors(rotated_boxes: np.ndarray) -> np.ndarray:
    """Compute the vectors that span the sides of (N, 5) rotated boxes.

    Returns:
        (N, 2, 2) vectors as (x, y). Index 0 of the second axis spans the length, and index 1 the beam.
    """
    radians = np.radians(rotated_boxes[:, 4])
    cos, sin = np.cos(radians), np.sin(radians)
    return np.column_stack([cos, -sin, sin, cos]).reshape(-1, 2, 2) * rotated_boxes[:, 2:4, None]


def rotated_boxes_to_corners(rotated_boxes: np.ndarray) -> np.ndarray:
    """Convert (N, 5) rotated boxes to their corners.

    Returns:
        (N, 4, 2) corners as (x, y), clockwise on screen. The first edge is parallel to the length.
    """
    return rotated_boxes[:, None, :2] + _CORNER_SIGNS @ get_axis_vectors(rotated_boxes) / 2


def rotated_boxes_to_xyxy(rotated_boxes: np.ndarray) -> np.ndarray:
    """Return the (N, 4) axis-aligned boxes (x0, y0, x1, y1) that enclose (N, 5) rotated boxes."""
    corners = rotated_boxes_to_corners(rotated_boxes)
    return np.hstack([corners.min(axis=1), corners.max(axis=1)])


def fit_rotated_box(points: ArrayLike) -> np.ndarray:
    """Return the (5,) minimum-area rotated box that encloses (K, 2) points."""
    points = np.asarray(points, np.float64).reshape(-1, 2)
    origin = points.mean(axis=0)  # Centering preserves precision in OpenCV's float32.
    center, sides, clockwise_angle = cv2.minAreaRect((points - origin).astype(np.float32))
    return normalize_rotated_boxes(np.array([[*(origin + center), *sides, -clockwise_angle]]))[0]


def transform_rotated_boxes(rotated_boxes: np.ndarray, matrix: ArrayLike) -> np.ndarray:
    """Apply an affine transform to rotated boxes.

    Args:
        rotated_boxes: (N, 5) rotated boxes.
        matrix: (2, 3) affine matrix.

    Returns:
        (N, 5) normalized rotated boxes. A box that is sheared into a parallelogram becomes the rectangle with the same
        long axis and area.
    """
    linear, offset = np.asarray(matrix)[:, :2], np.asarray(matrix)[:, 2]
    radians = np.radians(rotated_boxes[:, 4])
    axis_x, axis_y = linear @ np.array([np.cos(radians), -np.sin(radians)])
    length_scale = np.hypot(axis_x, axis_y)
    centers = rotated_boxes[:, :2] @ linear.T + offset
    lengths = rotated_boxes[:, 2] * length_scale
    beams = rotated_boxes[:, 3] * abs(np.linalg.det(linear)) / length_scale
    angles = np.degrees(np.arctan2(-axis_y, axis_x))
    return normalize_rotated_boxes(np.column_stack([centers, lengths, beams, angles]))


def fill_unknown_rotated_boxes(boxes: np.ndarray, rotated_boxes: np.ndarray) -> np.ndarray:
    """Replace each unknown rotated box with its axis-aligned box.

    Args:
        boxes: (N, 4) axis-aligned boxes as (x0, y0, x1, y1).
        rotated_boxes: (N, 5) rotated boxes of the same objects.

    Returns:
        (N, 5) rotated boxes. A replacement is (center x, center y, width, height, 0), and is not normalized.
    """
    centers, sizes = (boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]
    axis_aligned = np.column_stack([centers, sizes, np.zeros(len(boxes))])
    return np.where(is_known(rotated_boxes)[:, None], rotated_boxes, axis_aligned)
