"""Image resampling, with area averaging for downsampling and bilinear interpolation for upsampling."""

import math
from fractions import Fraction
from itertools import product
from typing import Protocol

import cv2
import numpy as np

from ..structures import Window
from .radiometry.nodata import is_all_valid

GSD_TOLERANCE = 0.02  # Relative. Map projections alone change the GSD by almost this much.
_MAX_CHUNK_SIZE = 4096  # The approximate limit, in source pixels per side, of one read.
_MAX_OPENCV_CHANNELS = 4


class PixelSource(Protocol):
    """An image that can be read by window, like a `Scene`."""

    width: int
    height: int

    def read(self, window: Window) -> tuple[np.ndarray, np.ndarray]:
        """Return the uint8 (H, W) or (H, W, C) pixels in `window` and their (H, W) validity mask."""


class ArrayPixelSource:
    """A `PixelSource` for an image in memory.

    Args:
        pixels: a uint8 (H, W) or (H, W, C) array.
        valid: its (H, W) validity mask. By default, all pixels are valid.
    """

    def __init__(self, pixels: np.ndarray, valid: np.ndarray | None = None) -> None:
        self.pixels = pixels
        self.valid = np.broadcast_to(True, pixels.shape[:2]) if valid is None else valid
        self.height, self.width = pixels.shape[:2]

    def read(self, window: Window) -> tuple[np.ndarray, np.ndarray]:
        """Return views of the pixels and the validity mask in `window`."""
        return self.pixels[window.slices], self.valid[window.slices]


class ResampledScene:
    """A lazily resampled `PixelSource`. A pixel's value does not depend on the window that is read.

    Args:
        source: the pixels to resample.
        scale_factor: the (x, y) factors, which are rounded by `exact_zoom`.

    Attributes:
        scale_factor: the rounded (2,) factors, which multiply coordinates in `source` to give those in this view.
    """

    def __init__(self, source: PixelSource, scale_factor: tuple[float, float]) -> None:
        self.source = source
        self._x_scale, self._y_scale = map(exact_zoom, scale_factor)
        self.width = scale_length(source.width, self._x_scale)
        self.height = scale_length(source.height, self._y_scale)
        self.scale_factor = np.array([float(self._x_scale), float(self._y_scale)])

    def read(self, window: Window) -> tuple[np.ndarray, np.ndarray]:
        """See `PixelSource.read`."""
        if self._x_scale == self._y_scale == 1:
            return self.source.read(window)
        chunk_size = max(math.floor(_MAX_CHUNK_SIZE * min(self._x_scale, self._y_scale)), 1)
        if max(window.width, window.height) <= chunk_size:
            return self._read_chunk(window)
        image, valid = None, np.empty((window.height, window.width), dtype=bool)
        for y, x in product(range(0, window.height, chunk_size), range(0, window.width, chunk_size)):
            target = Window(x, y, min(chunk_size, window.width - x), min(chunk_size, window.height - y))
            chunk, valid[target.slices] = self._read_chunk(target._replace(x=window.x + x, y=window.y + y))
            if image is None:
                image = np.empty((*valid.shape, *chunk.shape[2:]), dtype=np.uint8)
            image[target.slices] = chunk
        assert image is not None
        return image, valid

    def _read_chunk(self, window: Window) -> tuple[np.ndarray, np.ndarray]:
        x_scale, y_scale = self._x_scale, self._y_scale
        left, width = _get_source_span(window.x, window.width, x_scale, self.source.width)
        top, height = _get_source_span(window.y, window.height, y_scale, self.source.height)
        image, valid = self.source.read(Window(left, top, width, height))
        crop = window._replace(x=window.x - int(left * x_scale), y=window.y - int(top * y_scale)).slices
        if is_all_valid(valid):
            valid = np.broadcast_to(True, (window.height, window.width))
        else:
            valid = _pad_and_resample(valid.view(np.uint8), x_scale, y_scale)[crop] > 0
        return _pad_and_resample(image, x_scale, y_scale)[crop], valid


def exact_zoom(scale_factor: float) -> Fraction:
    """Round a scale factor to a fraction with a small denominator.

    A window that starts at a multiple of the denominator resamples to the same pixels as the whole image.
    """
    return Fraction(scale_factor).limit_denominator(max(128, math.ceil(8 / scale_factor)))


def scale_length(length: int, scale_factor: Fraction) -> int:
    """Return `length * scale_factor` rounded half up, and at least 1."""
    return max(math.floor(length * scale_factor + Fraction(1, 2)), 1)


def compute_gsd_scale(gsd: tuple[float, float], target_gsd: float) -> tuple[float, float]:
    """Return the (x, y) scale factors from `gsd` to `target_gsd`. A factor within `GSD_TOLERANCE` of 1 becomes 1."""
    x_scale, y_scale = (1 if abs(size / target_gsd - 1) < GSD_TOLERANCE else size / target_gsd for size in gsd)
    return x_scale, y_scale


def resample(image: np.ndarray, width: int, height: int) -> np.ndarray:
    """Resample an (H, W) or (H, W, C) image to `width` × `height`. An image of that size is returned as is."""
    source_height, source_width, *channels = image.shape
    if (source_height, source_width) == (height, width):
        return image
    if channels and channels[0] > _MAX_OPENCV_CHANNELS:
        return np.dstack([resample(part, width, height) for part in np.split(image, [_MAX_OPENCV_CHANNELS], axis=2)])
    if (width - source_width) * (height - source_height) < 0:  # The two axes need different interpolation methods.
        return resample(resample(image, width, source_height), width, height)
    interpolation = cv2.INTER_AREA if width < source_width or height < source_height else cv2.INTER_LINEAR
    return cv2.resize(image, (width, height), interpolation=interpolation).reshape(height, width, *channels)


def resize(image: np.ndarray, factor: float) -> np.ndarray:
    """Resize an (H, W) or (H, W, C) image by `exact_zoom(factor)`, to the same pixels as `ResampledScene`."""
    scale_factor = exact_zoom(factor)
    height, width = (scale_length(length, scale_factor) for length in image.shape[:2])
    return _pad_and_resample(image, scale_factor, scale_factor)[:height, :width]


def _pad_and_resample(image: np.ndarray, x_scale: Fraction, y_scale: Fraction) -> np.ndarray:
    """Edge-pad to multiples of the denominators, which makes the factors exact. The result includes the padding."""
    padding = [(0, -image.shape[0] % y_scale.denominator), (0, -image.shape[1] % x_scale.denominator)]
    if padding != [(0, 0), (0, 0)]:
        image = np.pad(image, padding + [(0, 0)] * (image.ndim - 2), mode="edge")
    return resample(image, int(image.shape[1] * x_scale), int(image.shape[0] * y_scale))


def _get_source_span(start: int, length: int, scale_factor: Fraction, source_length: int) -> tuple[int, int]:
    """Return the (start, length) of the source pixels for an output span. It starts at a denominator multiple."""
    margin = int(scale_factor > 1)  # Bilinear interpolation also reads the neighboring pixel.
    source_start = max(math.floor(start / scale_factor) - margin, 0)
    source_start -= source_start % scale_factor.denominator
    source_end = min(math.ceil((start + length) / scale_factor) + margin, source_length)
    return source_start, source_end - source_start
