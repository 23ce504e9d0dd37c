"""A downsampled image of a scene, accumulated during inference so that no pixel is read twice."""

import math

import cv2
import numpy as np

from ..imagery.resampling import PixelSource, resample
from ..structures import Window

_MAX_OVERVIEW_SIZE = 2048  # Pixels per side.


def to_display_image(image: np.ndarray) -> np.ndarray:
    """Return the first three channels of an (H, W) or (H, W, C) image, or the first as (H, W) if it has fewer."""
    image = np.atleast_3d(image)
    return image[..., :3] if image.shape[2] >= 3 else image[..., 0]


class OverviewRecorder:
    """A `PixelSource` that forwards reads to `source` and copies each window into an overview image.

    Attributes:
        image: the uint8 (H, W, 3) RGB overview. It is black where nothing has been read.
        valid_mask: a bool (H, W) mask of the pixels of `image` that have been read and are not nodata.
    """

    def __init__(self, source: PixelSource) -> None:
        self.source = source
        self.width, self.height = source.width, source.height
        self._scale_factor = min(_MAX_OVERVIEW_SIZE / max(self.width, self.height), 1)
        extent = self._scale_window(Window(0, 0, self.width, self.height))
        self.image = np.zeros((extent.height, extent.width, 3), dtype=np.uint8)
        self.valid_mask = np.zeros((extent.height, extent.width), dtype=bool)

    def _scale_window(self, window: Window) -> Window:
        left = math.floor(window.x * self._scale_factor)
        top = math.floor(window.y * self._scale_factor)
        right = math.ceil((window.x + window.width) * self._scale_factor - 1e-6)
        bottom = math.ceil((window.y + window.height) * self._scale_factor - 1e-6)
        return Window(left, top, right - left, bottom - top)

    def read(self, window: Window) -> tuple[np.ndarray, np.ndarray]:
        """Return the pixels and the validity mask of `window` in `source`, and update the overview."""
        pixels, valid_mask = self.source.read(window)
        target = self._scale_window(window)
        # Subsample first, because averaging every pixel of a large scene takes longer than reading it.
        stride = max(int(0.5 / self._scale_factor), 1)
        patch = resample(np.atleast_3d(to_display_image(pixels))[::stride, ::stride], target.width, target.height)
        # OpenCV replicates a channel faster than NumPy broadcasts it.
        self.image[target.slices] = cv2.cvtColor(patch, cv2.COLOR_GRAY2RGB) if patch.shape[2] == 1 else patch
        self.valid_mask[target.slices] = cv2.resize(
            valid_mask[::stride, ::stride].astype(np.uint8), target[2:], interpolation=cv2.INTER_NEAREST_EXACT
        )
        return pixels, valid_mask
