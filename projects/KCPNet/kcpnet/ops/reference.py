"""The reference implementation of the feature operator. The native backends are tested against it.

It uses scikit-image, SciPy and OpenCV. All crops are uint8 arrays of shape (H, W).
"""

import math
from fractions import Fraction

import cv2
import numpy as np
import torch
from scipy import ndimage
from skimage.feature import graycomatrix, graycoprops, hog
from torch import Tensor

from .columns import FEATURE_NAMES, GLCM_PROPERTIES, RIL_TOP_K
from .regions import Roi, iter_valid_rois
from .validation import validate_arguments

PIXEL_CORNER_OFFSETS = np.array([[0, 0], [0, 1], [1, 0], [1, 1]], dtype=np.int32)
_GLCM_ANGLES = [0, np.pi / 4, np.pi / 2, 3 * np.pi / 4]
_EIGHT_CONNECTIVITY = np.ones((3, 3), dtype=bool)
_HOG_BIN_COUNT = 9
# On larger crops, the rounding error of scikit-image's HOG sums exceeds the test tolerance.
_MAX_SKIMAGE_HOG_PIXELS = 128 * 128


def _compute_otsu_threshold(crop: np.ndarray) -> int | None:
    """Return the lowest optimal threshold, or None for a constant crop. The libraries break ties differently."""
    histogram = np.bincount(crop.ravel())
    levels = np.flatnonzero(histogram)
    if len(levels) < 2:
        return None
    exact_dtype = np.int64 if crop.size < 1 << 27 else object
    counts = histogram[levels].cumsum().astype(exact_dtype)
    sums = (histogram[levels] * levels).cumsum().astype(exact_dtype)
    differences = (sums[-1] * counts[:-1] - counts[-1] * sums[:-1]).astype(np.float64)
    scores = differences * differences / (counts[:-1] * (counts[-1] - counts[:-1])).astype(np.float64)
    return int(levels[np.argmax(scores)])


def _find_min_area_rectangle(mask: np.ndarray) -> tuple[float, float]:
    """Return the area and aspect ratio of a component's minimum-area rectangle.

    `cv2.minAreaRect` is unsuitable because it compares areas in float32, which breaks ties arbitrarily.
    """
    (contour,), _ = cv2.findContours(mask.view(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    convex_hull = cv2.convexHull((contour + PIXEL_CORNER_OFFSETS).reshape(-1, 2))[:, 0].astype(np.int64)
    edges = np.diff(convex_hull, axis=0, append=convex_hull[:1])
    normals = edges[:, ::-1] * [1, -1]
    parallel_extents, normal_extents = np.ptp(convex_hull @ edges.T, axis=0), np.ptp(convex_hull @ normals.T, axis=0)
    squared_lengths = (edges * edges).sum(axis=1)
    areas = parallel_extents * normal_extents / squared_lengths
    # The near-minimal candidates are compared exactly.
    is_candidate = areas <= areas.min() * (1 + 1e-9)
    candidates = np.column_stack([parallel_extents, normal_extents, squared_lengths])[is_candidate].tolist()
    area, aspect_ratio = min((Fraction(a * b, divisor), min(a, b) / max(a, b)) for a, b, divisor in candidates)
    return float(area), aspect_ratio


def _compute_geometry(target: np.ndarray) -> list[float]:
    threshold = _compute_otsu_threshold(target)
    if threshold is None:
        return [0, 0, 0]
    labels, component_count = ndimage.label(target > threshold, _EIGHT_CONNECTIVITY)
    component_areas = np.bincount(labels.ravel())[1:]
    rectangle_area, aspect_ratio = _find_min_area_rectangle(labels == component_areas.argmax() + 1)
    return [component_areas.max() / rectangle_area, aspect_ratio, 0.2 * component_count]


def compute_hog_float64(crop: np.ndarray, cells_per_side: int) -> np.ndarray:
    """Compute `skimage.feature.hog` of one block that covers the crop, with float64 sums."""
    pixels = crop.astype(np.float64)
    gx, gy = np.zeros_like(pixels), np.zeros_like(pixels)
    gx[:, 1:-1] = pixels[:, 2:] - pixels[:, :-2]
    gy[1:-1] = pixels[2:] - pixels[:-2]
    magnitudes = np.hypot(gx, gy)
    bins = (np.degrees(np.arctan2(gy, gx)) % 180 / 20).astype(np.intp)
    height, width = crop.shape[0] // cells_per_side, crop.shape[1] // cells_per_side
    histograms = []
    for row, column in np.ndindex(cells_per_side, cells_per_side):
        cell = np.s_[row * height : (row + 1) * height, column * width : (column + 1) * width]
        histograms.append(np.bincount(bins[cell].ravel(), magnitudes[cell].ravel(), _HOG_BIN_COUNT))
    block = np.concatenate(histograms) / (height * width)
    block = np.minimum(block / np.sqrt(block @ block + 1e-10), 0.2)
    return block / np.sqrt(block @ block + 1e-10)


def compute_hog(crop: np.ndarray, cells_per_side: int, min_side: int) -> np.ndarray:
    """Compute the histogram of oriented gradients of one block that covers the crop.

    Args:
        crop: uint8 array of shape (H, W).
        cells_per_side: the number of cells along each side of the block.
        min_side: the result is zero if H or W is less than this.

    Returns:
        A float64 array of shape (9 * cells_per_side**2,), with L2-Hys normalization.
    """
    if min(crop.shape) < min_side:
        return np.zeros(_HOG_BIN_COUNT * cells_per_side**2)
    if crop.size > _MAX_SKIMAGE_HOG_PIXELS:
        return compute_hog_float64(crop, cells_per_side)
    cell_shape = (crop.shape[0] // cells_per_side, crop.shape[1] // cells_per_side)
    return hog(crop.astype(np.float64), _HOG_BIN_COUNT, cell_shape, (cells_per_side, cells_per_side))


def _compute_glcm_properties(target: np.ndarray) -> np.ndarray:
    glcm = graycomatrix(target >> 4, [1], _GLCM_ANGLES, levels=16)
    properties = {name: graycoprops(glcm, name)[0] for name in GLCM_PROPERTIES}
    # scikit-image tests for zero variance in floating point. The exact condition is a marginal with a single level.
    level_counts = [glcm.any(axis=axis).sum(axis=0)[0] for axis in (0, 1)]
    properties["correlation"][np.minimum(*level_counts) < 2] = 1
    return np.concatenate(list(properties.values()))


def _compute_intensity_levels(pixels: np.ndarray, context_area: int) -> np.ndarray:
    """Return the regional intensity level (RIL) of a flat array of pixels, for each of `RIL_TOP_K`."""
    counts = np.minimum([math.ceil(k * context_area / 1600) for k in RIL_TOP_K], pixels.size)
    brightest = np.sort(pixels, kind="stable")[::-1][: counts[-1]]  # "stable" selects radix sort for uint8.
    return brightest.cumsum()[counts - 1] / counts - pixels.mean()


def _compute_contrast(target: np.ndarray, ring_pixels: np.ndarray) -> np.ndarray:
    if not ring_pixels.size:
        return np.zeros(len(RIL_TOP_K))
    context_area = target.size + ring_pixels.size
    target_levels = _compute_intensity_levels(target.ravel(), context_area)
    ring_levels = _compute_intensity_levels(ring_pixels, context_area)
    return 0.002 * np.minimum(target_levels**2 / (ring_levels + 1e-6), 65025)


def _compute_roi_features(image: np.ndarray, roi: Roi) -> np.ndarray:
    target, context = image[roi.target.slices], image[roi.context.slices]
    left, top = roi.target.x0 - roi.context.x0, roi.target.y0 - roi.context.y0
    ring_mask = np.ones(context.shape, dtype=bool)
    ring_mask[top : top + target.shape[0], left : left + target.shape[1]] = False
    return np.concatenate(
        [
            _compute_geometry(target),
            compute_hog(target, cells_per_side=1, min_side=3),
            compute_hog(context, cells_per_side=1, min_side=4),
            compute_hog(context, cells_per_side=2, min_side=4),
            _compute_glcm_properties(target),
            _compute_contrast(target, context[ring_mask]),
        ]
    )


def reference_features(images: Tensor, rois: Tensor, image_sizes: Tensor | None = None, *, beta: float = 2.0) -> Tensor:
    """Compute the features on the CPU, one RoI at a time.

    The arguments and the (N, 84) result are those of `visual_features`, except that `images` must be uint8.
    """
    validate_arguments(images, rois, image_sizes, beta)
    features = np.zeros((len(rois), len(FEATURE_NAMES)), dtype=np.float32)
    pixels = images.cpu().numpy()
    for roi in iter_valid_rois(images, rois, image_sizes, beta):
        features[roi.roi_index] = _compute_roi_features(pixels[roi.image_index], roi)
    return torch.from_numpy(features).to(images.device)
