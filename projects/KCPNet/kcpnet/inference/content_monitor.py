"""Detecting that the pixels on which a model ran could not have shown a ship."""

import numpy as np

from ..imagery.resampling import PixelSource
from ..structures import Window

_PROBE_STRIDE = 16  # In pixels. Nearly every real window already varies on this grid.


class ContentMonitor:
    """A `PixelSource` that forwards reads to `source`, and inspects them until two valid pixels differ.

    Attributes:
        has_read: whether any window has been read.
    """

    def __init__(self, source: PixelSource) -> None:
        self.source = source
        self.width, self.height = source.width, source.height
        self.has_read = self._has_variation = False
        self._first_pixel: np.ndarray | None = None

    def read(self, window: Window) -> tuple[np.ndarray, np.ndarray]:
        """Return the pixels and the validity mask of `window` in `source`."""
        pixels, valid_mask = self.source.read(window)
        self.has_read = True
        for stride in (_PROBE_STRIDE, 1):
            if not self._has_variation:
                self._inspect_pixels(pixels[::stride, ::stride][valid_mask[::stride, ::stride]])
        return pixels, valid_mask

    def describe_missing_content(self) -> str | None:
        """Return why the windows that were read cannot show a ship, or None if they can or if none was read."""
        if self._has_variation or not self.has_read:
            return None
        if self._first_pixel is None:
            return "every pixel that was read is nodata"
        return f"every valid pixel that was read has the constant 8-bit value {self._first_pixel.tolist()}"

    def _inspect_pixels(self, pixels: np.ndarray) -> None:
        if len(pixels):
            if self._first_pixel is None:
                self._first_pixel = pixels[0].copy()
            self._has_variation = bool((pixels != self._first_pixel).any())
