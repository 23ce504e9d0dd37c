"""Rectangular windows of pixels."""

from collections.abc import Sequence
from typing import NamedTuple


class Window(NamedTuple):
    """An axis-aligned rectangle of whole pixels, whose top-left pixel is in column `x` and row `y`."""

    x: int
    y: int
    width: int
    height: int

    @property
    def area(self) -> int:
        """The number of pixels."""
        return self.width * self.height

    @property
    def slices(self) -> tuple[slice, slice]:
        """The row and column slices that select this window from an (H, W, ...) array."""
        return slice(self.y, self.y + self.height), slice(self.x, self.x + self.width)

    @classmethod
    def union(cls, windows: Sequence["Window"]) -> "Window":
        """Return the smallest window that contains all `windows`."""
        x, y = min(window.x for window in windows), min(window.y for window in windows)
        right = max(window.x + window.width for window in windows)
        bottom = max(window.y + window.height for window in windows)
        return cls(x, y, right - x, bottom - y)

    def relative_to(self, outer: "Window") -> "Window":
        """Return this window with its offset measured from the top-left corner of `outer`."""
        return self._replace(x=self.x - outer.x, y=self.y - outer.y)

    def expand(self, margin: int, bounds: "Window") -> "Window":
        """Add `margin` pixels to each side, and clip the result to `bounds`."""
        x, y = max(self.x - margin, bounds.x), max(self.y - margin, bounds.y)
        right = min(self.x + self.width + margin, bounds.x + bounds.width)
        bottom = min(self.y + self.height + margin, bounds.y + bounds.height)
        return Window(x, y, right - x, bottom - y)
