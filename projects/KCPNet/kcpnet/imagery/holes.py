"""Interpolating small nodata holes, so that they neither split a ship nor cause its detection to be dropped."""

from collections.abc import Iterator
from itertools import product

import cv2
import numpy as np

from ..structures import Window
from .radiometry.nodata import is_all_valid
from .resampling import PixelSource

_MAX_HOLE_WIDTH = 8  # In pixels, and even. It covers the saturated hull of the widest ship at a GSD of 10 m.
_MIN_VALID_FRACTION = 0.4  # Within `_MAX_HOLE_WIDTH` of a hole. Sparser pixels would grow into ship-sized blobs.
_ITERATION_COUNT = _MAX_HOLE_WIDTH // 2  # Each iteration interpolates the outermost pixels of every hole.
_CONTEXT_PIXELS = _MAX_HOLE_WIDTH + _ITERATION_COUNT  # The distance within which pixels affect an interpolated value.
_CELL_SIZE = 512  # A window is searched in cells of this size, so that only the context of holes is read again.
_NEIGHBOR_OFFSETS = np.array([[-1, 0], [1, 0], [0, -1], [0, 1], [-1, -1], [-1, 1], [1, -1], [1, 1]])
_NEIGHBOR_WEIGHTS = np.array([4, 4, 4, 4, 1, 1, 1, 1])


class HoleFilledSource:
    """A `PixelSource` in which narrow nodata regions are interpolated and valid. Values do not depend on the window.

    A hole has any length, as a dead row does, and a width of at most `_MAX_HOLE_WIDTH`. Wider regions and strips along
    the edges of `source` remain nodata.
    """

    def __init__(self, source: PixelSource) -> None:
        self.source, self.width, self.height = source, source.width, source.height

    def read(self, window: Window) -> tuple[np.ndarray, np.ndarray]:
        """See `PixelSource.read`."""
        image, valid = self.source.read(window)
        if is_all_valid(valid):
            return image, valid
        filled_image, filled_valid = image, valid
        for region in _iter_candidate_regions(valid, window):
            context = region.expand(_CONTEXT_PIXELS, Window(0, 0, self.width, self.height))
            if Window.union([window, context]) == window:
                slices = context.relative_to(window).slices
                context_image, context_valid = _fill_holes(image[slices], valid[slices])
            else:
                context_image, context_valid = _fill_holes(*self.source.read(context))
            if filled_image is image:  # The source may have returned views of its data.
                filled_image, filled_valid = image.copy(), valid.copy()
            target, crop = region.relative_to(window).slices, region.relative_to(context).slices
            filled_image[target], filled_valid[target] = context_image[crop], context_valid[crop]
        return filled_image, filled_valid


def _iter_candidate_regions(valid: np.ndarray, window: Window) -> Iterator[Window]:
    """Yield disjoint regions that contain all holes of `window`, whose mask is `valid`, whatever lies outside it."""
    candidates = _find_narrow_nodata(valid, is_outside_valid=True).view(np.uint8)
    for top, left in product(range(0, window.height, _CELL_SIZE), range(0, window.width, _CELL_SIZE)):
        cell = candidates[top : top + _CELL_SIZE, left : left + _CELL_SIZE]
        if cv2.countNonZero(cell):
            x, y, width, height = cv2.boundingRect(cell)
            yield Window(window.x + left + x, window.y + top + y, width, height)


def _find_narrow_nodata(valid: np.ndarray, is_outside_valid: bool) -> np.ndarray:
    """Return an (H, W) mask of the invalid pixels that are in no invalid square wider than `_MAX_HOLE_WIDTH`."""
    radius = _MAX_HOLE_WIDTH // 2
    padded = np.pad(valid, radius, constant_values=is_outside_valid).view(np.uint8)
    closed = cv2.morphologyEx(padded, cv2.MORPH_CLOSE, np.ones((2 * radius + 1, 2 * radius + 1), np.uint8))
    return closed[radius:-radius, radius:-radius].view(bool) > valid


def _fill_holes(image: np.ndarray, valid: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return copies of a uint8 (H, W) or (H, W, C) image and its mask, with each hole interpolated from its edge."""
    size = 2 * _MAX_HOLE_WIDTH + 1
    valid_counts = cv2.boxFilter(valid.astype(np.uint8), cv2.CV_16U, (size, size), normalize=False)
    is_hole = _find_narrow_nodata(valid, is_outside_valid=False) & (valid_counts >= _MIN_VALID_FRACTION * size**2)
    pixels, is_known = np.pad(np.atleast_3d(image), [(1, 1), (1, 1), (0, 0)]), np.pad(valid, 1)
    y, x = np.add(np.nonzero(is_hole), 1)
    for _ in range(_ITERATION_COUNT):
        neighbors = y[:, None] + _NEIGHBOR_OFFSETS[:, 0], x[:, None] + _NEIGHBOR_OFFSETS[:, 1]
        weights = is_known[neighbors] * _NEIGHBOR_WEIGHTS
        total_weights = weights.sum(axis=1, keepdims=True)
        means = (np.einsum("nk,nkc->nc", weights, pixels[neighbors]) + total_weights // 2) // total_weights.clip(min=1)
        is_filled = total_weights[:, 0] > 0
        pixels[y[is_filled], x[is_filled]], is_known[y, x] = means[is_filled], is_filled
        y, x = y[~is_filled], x[~is_filled]
    filled_image, filled_valid = pixels[1:-1, 1:-1], is_known[1:-1, 1:-1]
    _restore_saturation(filled_image, valid, filled_valid & ~valid, valid_counts)
    return filled_image.reshape(image.shape), filled_valid


def _restore_saturation(image: np.ndarray, valid: np.ndarray, is_filled: np.ndarray, valid_counts: np.ndarray) -> None:
    """Raise, in place, each filled pixel that is nearer to the local maximum than to the local mean to that maximum.

    A hole in a bright object is usually saturation that is declared as nodata. Interpolating it from its edge would
    dim the hull and move its box.

    Args:
        image: uint8 (H, W, C) pixels.
        valid: the (H, W) mask of the pixels that were valid before filling.
        is_filled: the (H, W) mask of the interpolated pixels.
        valid_counts: the (H, W) numbers of valid pixels within `_MAX_HOLE_WIDTH`.
    """
    window = np.ones((2 * _MAX_HOLE_WIDTH + 1,) * 2, np.uint8)
    valid_pixels = image * valid[..., None]
    maxima = np.atleast_3d(cv2.dilate(valid_pixels, window))[is_filled]
    sums = np.atleast_3d(cv2.boxFilter(valid_pixels, cv2.CV_32S, window.shape, normalize=False))[is_filled]
    values, means = image[is_filled], sums / valid_counts[is_filled, None]
    image[is_filled] = np.where(values > (means + maxima) / 2, maxima, values)
