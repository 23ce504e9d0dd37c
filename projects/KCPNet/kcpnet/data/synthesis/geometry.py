"""Rectangles, masks and image warps for the optical and radar scene generators. Lengths are in 10 m pixels."""

import math
from typing import NamedTuple

import cv2
import numpy as np

from ...structures.rotated_boxes import normalize_rotated_boxes, transform_rotated_boxes

_MAX_WARP_CHANNELS = 4  # The limit of OpenCV's cubic interpolation.


class Rectangle(NamedTuple):
    """The footprint of a ship or a structure. Unlike a rotated box, it distinguishes the bow from the stern.

    Attributes:
        x: the center's x coordinate.
        y: the center's y coordinate.
        length: the size along the heading.
        width: the size across the heading.
        heading: radians from the x axis toward the y axis.
    """

    x: float
    y: float
    length: float
    width: float
    heading: float

    def expand(self, length: float, width: float) -> "Rectangle":
        """Return a concentric rectangle that is larger by `length` and `width`. Negative values shrink it."""
        return self._replace(length=self.length + length, width=self.width + width)

    def to_corners(self) -> np.ndarray:
        """Return the (4, 2) corners as (x, y), the two at the bow first."""
        direction = make_unit_vector(self.heading)
        half_axes = np.array([direction * self.length, direction[::-1] * [-1, 1] * self.width]) / 2
        return np.array([[1, 1], [1, -1], [-1, -1], [-1, 1]]) @ half_axes + [self.x, self.y]

    def to_mask(self, size: int) -> np.ndarray:
        """Rasterize to a boolean (size, size) mask."""
        return fill_polygon(np.zeros((size, size), np.uint8), self.to_corners()) > 0

    def compute_local_coordinates(self, size: int) -> tuple[np.ndarray, np.ndarray]:
        """Return each pixel's offset from the center along and across the heading, as float32 (size, size) arrays."""
        pixel_centers = np.arange(size, dtype=np.float32) + 0.5
        x, y = pixel_centers[None] - float(self.x), pixel_centers[:, None] - float(self.y)
        cos, sin = float(np.cos(self.heading)), float(np.sin(self.heading))
        return x * cos + y * sin, y * cos - x * sin


def make_unit_vector(angle: float) -> np.ndarray:
    """Return the (2,) unit vector at `angle` radians from the x axis."""
    return np.array([np.cos(angle), np.sin(angle)])


def make_rotation_matrix(angle: float) -> np.ndarray:
    """Return the (2, 2) matrix that rotates by `angle` radians."""
    return np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])


def to_rotated_boxes(rectangles: list[Rectangle]) -> np.ndarray:
    """Convert rectangles to (N, 5) rotated boxes, as `kcpnet.structures.rotated_boxes` defines them."""
    return normalize_rotated_boxes(np.reshape(rectangles, (-1, 5)) * (1, 1, 1, 1, -180 / np.pi))


def to_rectangles(rotated_boxes: np.ndarray) -> list[Rectangle]:
    """Convert (N, 5) rotated boxes to rectangles."""
    return [Rectangle(*row) for row in (rotated_boxes * (1, 1, 1, 1, -np.pi / 180)).tolist()]


def fill_polygon(canvas: np.ndarray, vertices: np.ndarray, value: int = 1) -> np.ndarray:
    """Fill a polygon of (K, 2) `vertices` with `value`, in place and with subpixel precision, and return `canvas`."""
    return cv2.fillPoly(canvas, [((vertices - 0.5) * 16).round().astype(np.int32)], (value,), shift=4)


def remove_small_components(mask: np.ndarray, min_area: int) -> np.ndarray:
    """Return a boolean `mask` without its 4-connected components of fewer than `min_area` pixels."""
    _, components, stats, _ = cv2.connectedComponentsWithStats(mask.view(np.uint8), connectivity=4)
    return mask & (stats[:, cv2.CC_STAT_AREA].take(components.astype(int)) >= min_area)


def blur_image(image: np.ndarray, sigma: float, sigma_y: float = 0) -> np.ndarray:
    """Apply a Gaussian blur of `sigma` pixels. A nonzero `sigma_y` replaces `sigma` along the y axis."""
    return cv2.GaussianBlur(image, (0, 0), sigma, sigmaY=sigma_y)


def warp_image(
    image: np.ndarray,
    transform: np.ndarray,
    size: int,
    border_mode: int = cv2.BORDER_REFLECT,
    interpolation: int = cv2.INTER_CUBIC,
) -> np.ndarray:
    """Apply an affine transform to an image.

    Args:
        image: (H, W) or (H, W, C).
        transform: (2, 3) matrix. Pixel corners have integer coordinates, whereas in OpenCV pixel centers do.
        size: the output's width and height.
        border_mode: an OpenCV border mode.
        interpolation: an OpenCV interpolation flag.
    """
    if image.ndim == 3 and image.shape[2] > _MAX_WARP_CHANNELS:
        parts = np.array_split(image, 2, axis=2)
        return np.dstack([warp_image(part, transform, size, border_mode, interpolation) for part in parts])
    opencv_transform = np.column_stack([transform[:, :2], transform @ [0.5, 0.5, 1] - 0.5])
    return cv2.warpAffine(image, opencv_transform, (size, size), flags=interpolation, borderMode=border_mode)


def crop_axis_aligned(image: np.ndarray, center: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Crop a square without resampling, which would blur it.

    Args:
        image: (H, W) or (H, W, C). It is padded by reflection if it is smaller than the crop.
        center: (2,) as (x, y). It is shifted to keep the crop inside the image.
        size: the crop's width and height.

    Returns:
        The crop, and the (2, 3) transform from image to crop coordinates.
    """
    top_left = np.minimum(center - size / 2, np.array(image.shape[1::-1]) - size).clip(0).round()
    transform = np.column_stack([np.eye(2), -top_left])
    left, top = top_left.astype(int)
    window = image[top : top + size, left : left + size]
    return warp_image(window, np.eye(2, 3), size, interpolation=cv2.INTER_NEAREST), transform


def reflect_rotated_boxes(rotated_boxes: np.ndarray, image: np.ndarray, padding: float) -> np.ndarray:
    """Return rotated boxes together with their copies in the reflection padding of `warp_image`.

    Args:
        rotated_boxes: (N, 5) boxes in `image`.
        image: (H, W) or (H, W, C).
        padding: the minimum distance beyond the image's edges to cover, in pixels.
    """

    def list_reflections(length: int) -> list[tuple[int, int]]:
        """Return the (sign, offset) of each copy of the image along one axis."""
        count = math.ceil(padding / length)
        return [(-1, (index + 1) * length) if index % 2 else (1, index * length) for index in range(-count, count + 1)]

    transforms = [
        [[x_sign, 0, x_offset], [0, y_sign, y_offset]]
        for x_sign, x_offset in list_reflections(image.shape[1])
        for y_sign, y_offset in list_reflections(image.shape[0])
    ]
    return np.concatenate([transform_rotated_boxes(rotated_boxes, transform) for transform in transforms])
