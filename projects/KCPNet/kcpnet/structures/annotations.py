"""The ground truth of one image."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from .rotated_boxes import get_axis_vectors, make_unknown_rotated_boxes, transform_rotated_boxes


@dataclass(frozen=True, eq=False)
class Annotations:
    """N labeled objects. Datasets, augmentation, training and evaluation all use this type.

    Attributes:
        boxes: (N, 4) axis-aligned boxes as (x0, y0, x1, y1), in pixels from the image's top-left corner.
        classes: (N,) int64 class indices.
        rotated_boxes: (N, 5) rotated boxes, as `kcpnet.structures.rotated_boxes` defines them. A row is NaN where the
            label has no orientation, which is the default.
        areas: (N,) object areas in square pixels, as a COCO file declares them. NaN, the default, stands for the area
            of the box.
    """

    boxes: np.ndarray
    classes: np.ndarray
    rotated_boxes: np.ndarray = field(default_factory=lambda: make_unknown_rotated_boxes(0))
    areas: np.ndarray = field(default_factory=lambda: np.empty(0))

    def __post_init__(self) -> None:
        count = len(self.boxes)
        if count and not len(self.rotated_boxes):
            object.__setattr__(self, "rotated_boxes", make_unknown_rotated_boxes(count))
        if count and not len(self.areas):
            object.__setattr__(self, "areas", np.full(count, np.nan))

    @classmethod
    def empty(cls) -> "Annotations":
        """Return annotations with no objects."""
        return cls(np.empty((0, 4), np.float32), np.empty(0, np.int64))

    @classmethod
    def cat(cls, parts: Sequence["Annotations"]) -> "Annotations":
        """Concatenate one or more `Annotations`."""
        columns = zip(*((part.boxes, part.classes, part.rotated_boxes, part.areas) for part in parts), strict=True)
        return cls(*map(np.concatenate, columns))

    def __len__(self) -> int:
        return len(self.boxes)

    def __getitem__(self, index: np.ndarray | slice) -> "Annotations":
        """Select objects by a boolean mask, an index array or a slice."""
        return Annotations(self.boxes[index], self.classes[index], self.rotated_boxes[index], self.areas[index])

    @property
    def sizes(self) -> np.ndarray:
        """The (N, 2) sizes of `boxes`, as (width, height)."""
        return self.boxes[:, 2:] - self.boxes[:, :2]

    def scale_and_translate(self, scale: float = 1.0, x: float = 0.0, y: float = 0.0) -> "Annotations":
        """Multiply all coordinates by `scale`, then add (`x`, `y`) pixels."""
        if not len(self):
            return self
        rotated_boxes = self.rotated_boxes * (scale, scale, scale, scale, 1) + (x, y, 0, 0, 0)
        return Annotations(self.boxes * scale + (x, y, x, y), self.classes, rotated_boxes, self.areas * scale**2)

    def transform(self, matrix: np.ndarray) -> "Annotations":
        """Apply an affine transform that keeps boxes axis-aligned.

        Args:
            matrix: (2, 3) affine matrix composed of scaling, flips, transposition and translation.
        """
        linear, offset = matrix[:, :2], matrix[:, 2]
        corners = self.boxes.reshape(-1, 2, 2) @ linear.T + offset
        is_flipped = linear.sum(axis=1) < 0
        return Annotations(
            np.where(is_flipped, corners[:, ::-1], corners).reshape(-1, 4),
            self.classes,
            transform_rotated_boxes(self.rotated_boxes, matrix),
            self.areas * abs(np.linalg.det(linear)),
        )

    def rotate(self, rotation: np.ndarray, tightness: float) -> "Annotations":
        """Rotate about the origin, and refit each axis-aligned box to its rotated box, which must be known.

        Each box keeps the margin of its label. For a ship a few pixels wide, that margin is most of the box.

        Args:
            rotation: (2, 2) rotation matrix.
            tightness: the dataset's `estimate_box_tightness`.
        """
        rotated_boxes = transform_rotated_boxes(self.rotated_boxes, np.column_stack([rotation, np.zeros(2)]))
        old_sizes, new_sizes = (
            tight + (1 - tightness) * (loose - tight)
            for tight, loose in map(_compute_enclosing_sizes, (self.rotated_boxes, rotated_boxes))
        )
        margins = (self.sizes - old_sizes).mean(axis=1, keepdims=True)
        centers, half_sizes = rotated_boxes[:, :2], (new_sizes + margins.clip(min=0)) / 2
        return replace(self, boxes=np.hstack([centers - half_sizes, centers + half_sizes]), rotated_boxes=rotated_boxes)


def _compute_enclosing_sizes(rotated_boxes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the (N, 2) sizes of the axis-aligned boxes around the inscribed ellipses and around the corners."""
    axes = get_axis_vectors(rotated_boxes)
    return np.linalg.norm(axes, axis=1), np.abs(axes).sum(axis=1)


def estimate_box_tightness(annotations: Annotations) -> float:
    """Estimate by least squares how tightly a dataset's axis-aligned boxes fit its rotated boxes.

    Returns:
        0 if they enclose the corners of the rotated boxes, up to 1 if they enclose only the inscribed ellipses. It is 1
        if no rotated box is known.
    """
    tight, loose = _compute_enclosing_sizes(annotations.rotated_boxes)
    max_excess, excess = loose - tight, annotations.sizes - tight
    return 1 - float(np.clip(np.nansum(max_excess * excess) / max(np.nansum(max_excess**2), 1e-9), 0, 1))
