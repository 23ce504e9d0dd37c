"""Sample and cut training crops."""

import cv2
import numpy as np

from ...structures import Annotations
from ..samplers import sample_index

MIN_VISIBLE_FRACTION = 0.5  # A truncated object keeps its annotation if this fraction of its box is in the crop.
_MIN_ROTATED_VISIBLE_FRACTION = 0.9  # Below this, its rotated box is set to NaN, to be estimated from the visible part.
# An object whose visible fraction is in this range is neither a clear positive nor clear background.
_AMBIGUOUS_VISIBLE_FRACTIONS = (0.15, 0.8)
_CANDIDATE_COUNT = 6  # The number of positions that are drawn for each crop.
_CONTEXT_MARGIN_PIXELS = 12
_CLUTTER_BLOCK_PIXELS = 8


def compute_clutter_map(image: np.ndarray) -> np.ndarray:
    """Weight each 8 × 8 block by its ship-sized texture, which is high on coasts and broken cloud and 0 on calm water.

    Args:
        image: uint8 (H, W, C) image.

    Returns:
        (H // 8, W // 8) float64 cumulative sums of the weights, in row-major order.
    """
    gray = image.mean(axis=2, dtype=np.float32)
    band_pass = np.abs(cv2.blur(gray, (3, 3)) - cv2.blur(gray, (15, 15)))
    height, width = (max(side // _CLUTTER_BLOCK_PIXELS, 1) for side in gray.shape)
    blocks = cv2.resize(band_pass, (width, height), interpolation=cv2.INTER_AREA)
    return (np.log1p(np.maximum(blocks - 0.7, 0)) + 1e-4).cumsum(dtype=np.float64).reshape(blocks.shape)


def sample_clutter_point(clutter_map: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Draw a point by the weights of a `compute_clutter_map`, and return its (x, y) as fractions of the image size."""
    row, column = divmod(sample_index(clutter_map.ravel(), rng), clutter_map.shape[1])
    return (np.array([column, row]) + rng.random(2)) / clutter_map.shape[::-1]


def clip_boxes_to_crop(boxes: np.ndarray, origin: np.ndarray, crop_size: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Translate boxes to a crop's coordinates, and clip them to it.

    Args:
        boxes: (N, 4) boxes as (x0, y0, x1, y1).
        origin: (2,) top-left corner of the crop as (x, y).
        crop_size: (2,) size of the crop as (width, height).

    Returns:
        The (N, 4) clipped boxes, and the (N,) fraction of each box's area that is inside the crop.
    """
    corners = boxes.reshape(-1, 2, 2)
    clipped = np.minimum(np.maximum(corners - origin, 0), crop_size)
    sizes, clipped_sizes = corners[:, 1] - corners[:, 0], clipped[:, 1] - clipped[:, 0]
    visible_fractions = clipped_sizes[:, 0] * clipped_sizes[:, 1] / np.maximum(sizes[:, 0] * sizes[:, 1], 1e-9)
    return clipped.reshape(-1, 4), visible_fractions


def _sample_origins(target_box: np.ndarray, crop_size: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Draw the (K, 2) top-left corners of candidate crops that contain `target_box` and a margin of context."""
    margin = np.minimum(np.maximum((crop_size - (target_box[2:] - target_box[:2])) / 2, 0), _CONTEXT_MARGIN_PIXELS)
    low, high = target_box[2:] + margin - crop_size, target_box[:2] - margin
    return low + rng.random((_CANDIDATE_COUNT, 2)) * (high - low)


def _select_crop(
    annotations: Annotations, origins: np.ndarray, crop_size: np.ndarray
) -> tuple[np.ndarray, Annotations]:
    """Return the first origin that truncates no object ambiguously, or else the last, and that crop's annotations."""
    if not len(annotations):
        return origins[0], annotations
    low, high = _AMBIGUOUS_VISIBLE_FRACTIONS
    for origin in origins:
        boxes, visible_fractions = clip_boxes_to_crop(annotations.boxes, origin, crop_size)
        if not ((visible_fractions > low) & (visible_fractions < high)).any():
            break
    is_complete = visible_fractions[:, None] >= _MIN_ROTATED_VISIBLE_FRACTION
    rotated_boxes = np.where(is_complete, annotations.rotated_boxes - (*origin, 0, 0, 0), np.nan)
    return origin, Annotations(boxes, annotations.classes, rotated_boxes)[visible_fractions >= MIN_VISIBLE_FRACTION]


def _warp_image(
    image: np.ndarray, linear: np.ndarray, origin: np.ndarray, size: tuple[int, int], *, needs_padding: bool
) -> np.ndarray:
    """Apply the (2, 2) matrix `linear` and crop at `origin`. Padding has the image's median color."""
    # Integer coordinates are pixel centers in OpenCV, but pixel corners in boxes.
    matrix = np.column_stack([linear, (linear.sum(axis=1) - 1) / 2 - origin])
    if needs_padding:
        stride = max(min(image.shape[:2]) // 24, 1)
        medians = np.median(image[::stride, ::stride], axis=(0, 1))
        # OpenCV takes at most four border values.
        fill = medians.tolist() if len(medians) <= 4 else [float(medians.mean())] * 4
        crop = cv2.warpAffine(image, matrix, size, borderValue=fill)
    else:
        crop = cv2.warpAffine(image, matrix, size, borderMode=cv2.BORDER_REPLICATE)
    return crop.reshape(size[1], size[0], -1)


def cut_crop(
    image: np.ndarray,
    annotations: Annotations,
    target_box: np.ndarray,
    size: tuple[int, int],
    scale_factor: float,
    rng: np.random.Generator,
) -> tuple[np.ndarray, Annotations]:
    """Resize an image, and cut a random crop that contains a box.

    Args:
        image: uint8 (H, W, C) image.
        annotations: the objects in `image`.
        target_box: (4,) box in `image` that the crop must contain, as (x0, y0, x1, y1).
        size: the crop's (width, height). An image that is smaller is padded.
        scale_factor: the factor by which `image` is resized.
        rng: the random generator.

    Returns:
        The uint8 (height, width, C) crop, and the objects that are mostly inside it, in its coordinates.
    """
    crop_size = np.array(size, dtype=np.float64)
    max_origin = np.array(image.shape[1::-1]) * scale_factor - crop_size  # Negative where the image is too small.
    origins = _sample_origins(target_box * scale_factor, crop_size, rng)
    origins = origins.clip(np.minimum(max_origin, 0), np.maximum(max_origin, 0)).round()
    origin, annotations = _select_crop(annotations.scale_and_translate(scale_factor), origins, crop_size)
    crop = _warp_image(image, scale_factor * np.eye(2), origin, size, needs_padding=bool((max_origin < -1).any()))
    return crop, annotations


def cut_rotated_crop(
    image: np.ndarray,
    annotations: Annotations,
    target_box: np.ndarray,
    size: tuple[int, int],
    scale_factor: float,
    tightness: float,
    rng: np.random.Generator,
) -> tuple[np.ndarray, Annotations]:
    """Like `cut_crop`, but also rotate the image by a uniformly random angle.

    Args:
        image: uint8 (H, W, C) image.
        annotations: the objects in `image`. All of their rotated boxes must be known.
        target_box: (4,) box in `image` that the crop must contain, as (x0, y0, x1, y1).
        size: the crop's (width, height).
        scale_factor: the factor by which `image` is resized.
        tightness: the dataset's `estimate_box_tightness`.
        rng: the random generator.

    Returns:
        The uint8 (height, width, C) crop, and the objects that are mostly inside it, in its coordinates.
    """
    crop_size, angle = np.array(size, dtype=np.float64), rng.uniform(0, 2 * np.pi)
    rotation = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    center = scale_factor * rotation @ (target_box[:2] + target_box[2:]) / 2
    radius = scale_factor * np.hypot(*(target_box[2:] - target_box[:2])) / 2
    origins = _sample_origins(np.concatenate([center - radius, center + radius]), crop_size, rng)

    # Prefer the candidates that extend least beyond the image.
    corners = (origins[:, None] + crop_size * ((0, 0), (0, 1), (1, 0), (1, 1))) @ rotation / scale_factor
    overhangs = np.abs(corners - corners.clip(0, image.shape[1::-1])).max(axis=(1, 2))
    origins = origins[overhangs.argsort(kind="stable")]

    annotations = annotations.scale_and_translate(scale_factor).rotate(rotation, tightness)
    origin, annotations = _select_crop(annotations, origins, crop_size)
    crop = _warp_image(image, scale_factor * rotation, origin, size, needs_padding=bool(overhangs.any()))
    return crop, annotations
