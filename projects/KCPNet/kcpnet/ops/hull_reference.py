"""The reference implementation of the rotated box operator in NumPy. The native backends are tested against it."""

import numpy as np
import torch
from torch import Tensor

from .columns import HULL_NAMES
from .native import ROTATED_BOX_BETA
from .regions import Rect, Roi, iter_valid_rois
from .validation import validate_arguments

# csrc/features/rotated_box.h documents these constants.
_GRID_SIZE = 12
_MAX_SQUARED_RADIUS = 1.5
_MAX_SLANT = 0.97
_SLANT_STEPS = 65536


def _compute_cell_overlaps(pixel_count: int) -> np.ndarray:
    """Return the (cell_count, pixel_count) overlaps along one axis, scaled to integers so that their sums are exact."""
    cell_count = min(pixel_count, _GRID_SIZE)
    cell, pixel = np.ogrid[:cell_count, :pixel_count]
    begin = np.maximum(cell * pixel_count, pixel * cell_count)
    end = np.minimum((cell + 1) * pixel_count, (pixel + 1) * cell_count)
    return (end - begin).clip(min=0).astype(np.float64)


def _estimate_slant(cells: np.ndarray, context: Rect, center: np.ndarray, size: np.ndarray) -> float:
    """Return the negated correlation of the Scharr gradient's components, weighted toward the box center."""
    dx, dy = cells[:, 2:] - cells[:, :-2], cells[2:] - cells[:-2]
    gx = 3 * dx[:-2] + 10 * dx[1:-1] + 3 * dx[2:]
    gy = 3 * dy[:, :-2] + 10 * dy[:, 1:-1] + 3 * dy[:, 2:]
    x0, y0, x1, y1 = context
    x = x0 + np.arange(1.5, cells.shape[1] - 1) * (x1 - x0) / cells.shape[1]
    y = y0 + np.arange(1.5, cells.shape[0] - 1)[:, None] * (y1 - y0) / cells.shape[0]
    squared_dx, squared_dy = (2 * (x - center[0]) / size[0]) ** 2, (2 * (y - center[1]) / size[1]) ** 2
    weights = (_MAX_SQUARED_RADIUS - squared_dy - squared_dx).clip(min=0)
    norm = np.sqrt((weights * gx * gx).sum() * (weights * gy * gy).sum())
    correlation = np.clip(-(weights * gx * gy).sum() / norm, -_MAX_SLANT, _MAX_SLANT) if norm else 0.0
    return round(correlation * _SLANT_STEPS) / _SLANT_STEPS


def compute_rotated_box(center: np.ndarray, size: np.ndarray, slant: float) -> list[float]:
    """Compute the rotated box of an ellipse that is inscribed in an axis-aligned box.

    Args:
        center: (2,) x and y of the axis-aligned box's center, in pixels.
        size: (2,) width and height of the axis-aligned box, in pixels.
        slant: the correlation of x and y over the ellipse, in (-1, 1).

    Returns:
        Center x, center y, length and beam in pixels, and the angle in degrees in [-90, 90).
    """
    width, height = size
    half_difference, covariance = (width**2 - height**2) / 2, slant * width * height
    length = np.sqrt((width**2 + height**2) / 2 + np.hypot(half_difference, covariance))
    beam = min(width * height * np.sqrt(1 - slant**2) / length, length)
    angle = np.float32(np.degrees(np.arctan2(0 - covariance, half_difference)) / 2)
    return [*center, length, beam, float(angle) if angle < 90 else -90]


def _estimate_rotated_box(image: np.ndarray, roi: Roi) -> list[float]:
    top_left, bottom_right = np.maximum(roi.box[:2], roi.target[:2]), np.minimum(roi.box[2:], roi.target[2:])
    center, size = (top_left + bottom_right) / 2, bottom_right - top_left
    context = image[roi.context.slices]
    cells = _compute_cell_overlaps(context.shape[0]) @ context @ _compute_cell_overlaps(context.shape[1]).T
    return compute_rotated_box(center, size, _estimate_slant(cells, roi.context, center, size))


def reference_hulls(images: Tensor, rois: Tensor, image_sizes: Tensor | None = None) -> Tensor:
    """Estimate rotated boxes on the CPU, one RoI at a time.

    The arguments and the (N, 5) result are those of `measure_hulls`, except that `images` must be uint8.
    """
    validate_arguments(images, rois, image_sizes, ROTATED_BOX_BETA)
    rotated_boxes = np.full((len(rois), len(HULL_NAMES)), np.nan, dtype=np.float32)
    pixels = images.cpu().numpy()
    for roi in iter_valid_rois(images, rois, image_sizes, ROTATED_BOX_BETA):
        rotated_boxes[roi.roi_index] = _estimate_rotated_box(pixels[roi.image_index], roi)
    return torch.from_numpy(rotated_boxes).to(images.device)
