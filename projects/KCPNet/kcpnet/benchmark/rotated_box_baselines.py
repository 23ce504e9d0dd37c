"""Baselines for `measure_hulls`, which estimate rotated boxes by Otsu thresholding with OpenCV or scikit-image."""

from collections.abc import Callable
from functools import partial

import cv2
import numpy as np
from skimage.filters import threshold_otsu
from skimage.measure import regionprops
from torch import Tensor

from ..ops.hull_reference import compute_rotated_box
from ..ops.reference import PIXEL_CORNER_OFFSETS
from ..ops.regions import Roi, iter_valid_rois
from ..structures.rotated_boxes import normalize_rotated_boxes

_PIXEL_VARIANCE = 1 / 12  # The variance of a uniform distribution over one pixel.


def _binarize(target: np.ndarray) -> np.ndarray:
    return cv2.threshold(target, 0, 1, cv2.THRESH_OTSU)[1]


def _fit_ellipse(roi: Roi, xx: float, xy: float, yy: float) -> list[float]:
    """Return the rotated box of the ellipse inscribed in the RoI, with the slant of the covariance (xx, xy, yy)."""
    top_left, bottom_right = np.array(roi.box[:2]), np.array(roi.box[2:])
    slant = xy / np.sqrt((xx + _PIXEL_VARIANCE) * (yy + _PIXEL_VARIANCE))
    return compute_rotated_box((top_left + bottom_right) / 2, bottom_right - top_left, slant)


def _estimate_with_min_area_rect(target: np.ndarray, roi: Roi) -> list[float]:
    contours, _ = cv2.findContours(_binarize(target), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    if not contours:
        return _fit_ellipse(roi, 0, 0, 0)
    corners = (max(contours, key=cv2.contourArea) + PIXEL_CORNER_OFFSETS).reshape(-1, 2)
    (x, y), size, clockwise_angle = cv2.minAreaRect(corners)
    return [roi.target.x0 + x, roi.target.y0 + y, *size, -clockwise_angle]


def _estimate_with_moments(target: np.ndarray, roi: Roi) -> list[float]:
    moments = cv2.moments(_binarize(target), binaryImage=True)
    area = max(moments["m00"], 1)
    return _fit_ellipse(roi, moments["mu20"] / area, moments["mu11"] / area, moments["mu02"] / area)


def _estimate_with_regionprops(target: np.ndarray, roi: Roi) -> list[float]:
    regions = regionprops((target > threshold_otsu(target)).view(np.uint8))
    (xx, negated_xy), (_, yy) = regions[0].inertia_tensor if regions else np.zeros((2, 2))
    return _fit_ellipse(roi, xx, -negated_xy, yy)


def _estimate_rotated_boxes(
    estimate: Callable[[np.ndarray, Roi], list[float]], images: Tensor, rois: Tensor, image_sizes: Tensor | None = None
) -> Tensor:
    """Apply `estimate` to the target of each valid RoI."""
    pixels = images.numpy()
    rotated_boxes = np.full((len(rois), 5), np.nan)
    for roi in iter_valid_rois(images, rois, image_sizes, beta=1):
        rotated_boxes[roi.roi_index] = estimate(pixels[roi.image_index][roi.target.slices], roi)
    return rois.new_tensor(normalize_rotated_boxes(rotated_boxes))


# Each baseline has the signature of `measure_hulls`, for uint8 images on the CPU.
BASELINES: dict[str, Callable[..., Tensor]] = {
    "minAreaRect": partial(_estimate_rotated_boxes, _estimate_with_min_area_rect),
    "moments": partial(_estimate_rotated_boxes, _estimate_with_moments),
    "regionprops": partial(_estimate_rotated_boxes, _estimate_with_regionprops),
}
