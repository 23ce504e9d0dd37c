"""The pixel regions of a RoI. This is the Python equivalent of `locate_roi` in csrc/features/common.h."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch import Tensor


class Rect(NamedTuple):
    """An axis-aligned rectangle of whole pixels. `x1` and `y1` are exclusive."""

    x0: int
    y0: int
    x1: int
    y1: int

    @property
    def area(self) -> int:
        """The number of pixels."""
        return (self.x1 - self.x0) * (self.y1 - self.y0)

    @property
    def slices(self) -> tuple[slice, slice]:
        """The row and column slices that crop an (H, W) array."""
        return slice(self.y0, self.y1), slice(self.x0, self.x1)


class Regions(NamedTuple):
    """The pixel regions of a box.

    Attributes:
        target: the box, rounded outward and clipped to the image.
        context: the target, scaled by `beta` and clipped to the image. An operator reads no pixel outside it.
    """

    target: Rect
    context: Rect


class Roi(NamedTuple):
    """A valid RoI and its regions.

    Attributes:
        roi_index: the row in the `rois` tensor.
        image_index: the index of the image in the batch.
        box: x0, y0, x1, y1 in pixels, neither rounded nor clipped.
        target: see `Regions`.
        context: see `Regions`.
    """

    roi_index: int
    image_index: int
    box: list[float]
    target: Rect
    context: Rect


def compute_regions(box: Sequence[float], height: int, width: int, beta: float) -> Regions | None:
    """Compute the target and the context of a box.

    Args:
        box: x0, y0, x1, y1 in pixels.
        height: the image height in pixels.
        width: the image width in pixels.
        beta: the ratio of the context's sides to the target's.

    Returns:
        The regions, or None if the box is empty, reversed, not finite or outside the image.
    """
    if not (all(map(math.isfinite, box)) and box[0] < box[2] and box[1] < box[3]):
        return None
    x0, y0 = max(math.floor(box[0]), 0), max(math.floor(box[1]), 0)
    x1, y1 = min(math.ceil(box[2]), width), min(math.ceil(box[3]), height)
    if x1 <= x0 or y1 <= y0:
        return None
    margin_x = math.ceil(min((beta - 1) * (x1 - x0) / 2, width))
    margin_y = math.ceil(min((beta - 1) * (y1 - y0) / 2, height))
    context = Rect(max(x0 - margin_x, 0), max(y0 - margin_y, 0), min(x1 + margin_x, width), min(y1 + margin_y, height))
    return Regions(Rect(x0, y0, x1, y1), context)


def iter_valid_rois(images: Tensor, rois: Tensor, image_sizes: Tensor | None, beta: float) -> Iterator[Roi]:
    """Yield the RoIs that have a valid image index and a nonempty target.

    The arguments are those of `visual_features`.
    """
    image_count, padded_height, padded_width = images.shape
    sizes = [[padded_height, padded_width]] * image_count if image_sizes is None else image_sizes.tolist()
    for roi_index, (image_index, *box) in enumerate(rois.tolist()):
        if not 0 <= image_index < image_count:
            continue
        height, width = sizes[int(image_index)]
        regions = compute_regions(box, min(height, padded_height), min(width, padded_width), beta)
        if regions is not None:
            yield Roi(roi_index, int(image_index), box, *regions)
