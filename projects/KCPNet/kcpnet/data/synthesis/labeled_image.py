"""An in-memory image with its ships, which the source readers and the scene generators return."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import pairwise, product

import numpy as np

from ...structures.rotated_boxes import make_unknown_rotated_boxes

# The fraction of a box's area that must be inside a crop to keep the box, and to keep its rotated box.
_MIN_BOX_VISIBILITY = 0.5
_MIN_ROTATED_BOX_VISIBILITY = 0.9


@dataclass(frozen=True)
class LabeledImage:
    """An image and its N ships. By default it has none.

    Attributes:
        image: uint8 (H, W) or (H, W, C), normalized as the detector reads it.
        boxes: (N, 4) axis-aligned boxes as (x0, y0, x1, y1), in pixels.
        rotated_boxes: (N, 5) rotated boxes, as `kcpnet.structures.rotated_boxes` defines them. Unknown rows are NaN.
    """

    image: np.ndarray
    boxes: np.ndarray = field(default_factory=lambda: np.empty((0, 4)))
    rotated_boxes: np.ndarray = field(default_factory=lambda: make_unknown_rotated_boxes(0))

    def crop(self, left: int, top: int, right: int, bottom: int) -> "LabeledImage":
        """Crop to a pixel window. Boxes are clipped to it, and dropped if they are mostly outside it."""
        boxes = self.boxes - (left, top, left, top)
        clipped = boxes.clip(0, (right - left, bottom - top) * 2)
        visibility = (clipped[:, 2:] - clipped[:, :2]).prod(axis=1) / (boxes[:, 2:] - boxes[:, :2]).prod(axis=1)
        rotated_boxes = self.rotated_boxes - (left, top, 0, 0, 0)
        rotated_boxes = np.where(visibility[:, None] >= _MIN_ROTATED_BOX_VISIBILITY, rotated_boxes, np.nan)
        keep = visibility >= _MIN_BOX_VISIBILITY
        return LabeledImage(self.image[top:bottom, left:right], clipped[keep], rotated_boxes[keep])

    def iter_tiles(self, size: int, overlap: int) -> Iterator["LabeledImage"]:
        """Yield a regular grid of crops in row-major order.

        Args:
            size: the approximate stride, in pixels. It is adjusted so that the grid divides the image evenly.
            overlap: the number of pixels by which a tile extends into its right and bottom neighbors.
        """
        height, width = self.image.shape[:2]
        y_edges = np.linspace(0, height, max(round(height / size), 1) + 1, dtype=int)
        x_edges = np.linspace(0, width, max(round(width / size), 1) + 1, dtype=int)
        for (top, bottom), (left, right) in product(pairwise(y_edges), pairwise(x_edges)):
            yield self.crop(left, top, min(right + overlap, width), min(bottom + overlap, height))

    def drop_rotated_boxes(self) -> "LabeledImage":
        """Return a copy that has only axis-aligned boxes."""
        return replace(self, rotated_boxes=make_unknown_rotated_boxes(len(self.boxes)))
