"""The detections of one image."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from typing import TYPE_CHECKING

import numpy as np

from .rotated_boxes import is_known, make_unknown_rotated_boxes, transform_rotated_boxes

if TYPE_CHECKING:
    from detectron2.structures import Instances


@dataclass(frozen=True, eq=False)
class Detections:
    """N detected objects. Every method returns a new instance.

    Attributes:
        boxes: (N, 4) float64 axis-aligned boxes as (x0, y0, x1, y1), in pixels from the image's top-left corner.
        scores: (N,) float32 confidence scores from 0 to 1.
        classes: (N,) int64 indices into the model's class names.
        rotated_boxes: (N, 5) float64 rotated boxes, as `kcpnet.structures.rotated_boxes` defines them. A row is NaN
            where the model predicts none, which is the default.
    """

    boxes: np.ndarray
    scores: np.ndarray
    classes: np.ndarray
    rotated_boxes: np.ndarray = field(default_factory=lambda: make_unknown_rotated_boxes(0))

    def __post_init__(self) -> None:
        if not len(self.rotated_boxes):
            object.__setattr__(self, "rotated_boxes", make_unknown_rotated_boxes(len(self)))

    @classmethod
    def empty(cls) -> "Detections":
        """Return an instance with no detections."""
        return cls(np.empty((0, 4)), np.empty(0, np.float32), np.empty(0, np.int64))

    @classmethod
    def cat(cls, parts: Sequence["Detections"]) -> "Detections":
        """Concatenate zero or more `Detections`."""
        parts = [cls.empty(), *parts]
        return cls(*(np.concatenate([getattr(part, column.name) for part in parts]) for column in fields(cls)))

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, index: np.ndarray | slice) -> "Detections":
        """Select detections by a boolean mask, an index array or a slice."""
        return Detections(self.boxes[index], self.scores[index], self.classes[index], self.rotated_boxes[index])

    @property
    def centers(self) -> np.ndarray:
        """The (N, 2) centers of `boxes`, as (x, y)."""
        return (self.boxes[:, :2] + self.boxes[:, 2:]) / 2

    @property
    def sizes(self) -> np.ndarray:
        """The (N, 2) sizes of `boxes`, as (width, height)."""
        return self.boxes[:, 2:] - self.boxes[:, :2]

    def sort_by_score(self) -> "Detections":
        """Sort by descending score. Ties keep their order."""
        return self[np.argsort(-self.scores, kind="stable")]

    def translate(self, x: float, y: float) -> "Detections":
        """Add (`x`, `y`) pixels to all coordinates."""
        return replace(
            self,
            boxes=self.boxes + np.array([x, y, x, y]),
            rotated_boxes=self.rotated_boxes + np.array([x, y, 0, 0, 0]),
        )

    def scale(self, x: float, y: float) -> "Detections":
        """Multiply all coordinates by the scale factors (`x`, `y`)."""
        rotated_boxes = transform_rotated_boxes(self.rotated_boxes, [[x, 0, 0], [0, y, 0]])
        return replace(self, boxes=self.boxes * np.array([x, y, x, y]), rotated_boxes=rotated_boxes)

    def clip(self, width: float, height: float) -> "Detections":
        """Clip `boxes` to `width` × `height`. Rotated boxes are unchanged, since a clipped one is not a rectangle."""
        return replace(self, boxes=self.boxes.clip(0, np.array([width, height, width, height])))

    def to_instances(self, height: int, width: int, with_rotated_boxes: bool = False) -> "Instances":
        """Convert to Detectron2's output format.

        Args:
            height: the image height in pixels.
            width: the image width in pixels.
            with_rotated_boxes: add `pred_hulls` even if no rotated box is known, as in an empty result.

        Returns:
            `Instances` with `pred_boxes`, `scores` and `pred_classes`. If any rotated box is known, `pred_hulls` holds
            the rotated boxes as `RotatedBoxes`.
        """
        # Imported here because CPU detection starts without PyTorch.
        import torch  # noqa: PLC0415
        from detectron2.structures import Boxes, Instances, RotatedBoxes  # noqa: PLC0415

        instances = Instances(
            (height, width),
            pred_boxes=Boxes(torch.tensor(self.boxes, dtype=torch.float32)),
            scores=torch.tensor(self.scores),
            pred_classes=torch.tensor(self.classes),
        )
        if with_rotated_boxes or is_known(self.rotated_boxes).any():
            instances.pred_hulls = RotatedBoxes(torch.tensor(self.rotated_boxes, dtype=torch.float32))
        return instances
