"""Operations on (x0, y0, x1, y1) boxes with any leading dimensions. None causes a host-device synchronization."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from detectron2.structures import Instances
from torch import Tensor
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from ..structures.iou import compute_intersection_and_union

IGNORE_LABEL = -1  # The label of padding, and of any other element that the losses ignore.
_EPSILON = 1e-6


class PaddedTargets(NamedTuple):
    """The ground truth of a batch, padded to the same number of boxes M >= 1 per image.

    Attributes:
        boxes: (B, M, 4) boxes.
        classes: int64 (B, M) class indices, `IGNORE_LABEL` in the padding.
    """

    boxes: Tensor
    classes: Tensor

    @classmethod
    def from_instances(cls, targets: Sequence[Instances]) -> "PaddedTargets":
        """Pad and stack the `gt_boxes` and `gt_classes` of each image."""
        boxes = pad_sequence([target.gt_boxes.tensor for target in targets], batch_first=True)
        classes = pad_sequence([target.gt_classes for target in targets], batch_first=True, padding_value=IGNORE_LABEL)
        if boxes.shape[1]:
            return cls(boxes, classes)
        return cls(F.pad(boxes, (0, 0, 0, 1)), F.pad(classes, (0, 1), value=IGNORE_LABEL))


def image_sizes_to_tensor(image_sizes: Sequence[Sequence[int]], device: torch.device) -> Tensor:
    """Convert (height, width) pairs to an int64 (B, 2) tensor on `device`."""
    if len(set(map(tuple, image_sizes))) > 1:
        return torch.tensor(image_sizes).to(device, non_blocking=True)
    # Equal sizes are created on the device, because a CUDA graph cannot capture a host-to-device copy.
    return torch.stack([torch.full((len(image_sizes),), size, device=device) for size in image_sizes[0]], dim=1)


def is_foreground(classes: Tensor, num_classes: int) -> Tensor:
    """Return a mask of the class indices that are neither ignored nor background (`num_classes` and above)."""
    return (classes != IGNORE_LABEL) & (classes < num_classes)


def get_box_centers(boxes: Tensor) -> Tensor:
    """Return the (..., 2) centers (x, y) of (..., 4) boxes."""
    return (boxes[..., :2] + boxes[..., 2:]) / 2


def get_box_sizes(boxes: Tensor) -> Tensor:
    """Return the (..., 2) sizes (width, height) of (..., 4) boxes."""
    return boxes[..., 2:] - boxes[..., :2]


def get_area(box_sizes: Tensor) -> Tensor:
    """Return the (...) areas for (..., 2) sizes."""
    # The backward pass of `prod` checks for zeros on the host, which synchronizes.
    return box_sizes[..., 0] * box_sizes[..., 1]


def scale_boxes(boxes: Tensor, scale_factor: float) -> Tensor:
    """Scale (..., 4) boxes about their centers."""
    margin = get_box_sizes(boxes) * ((scale_factor - 1) / 2)
    return torch.cat([boxes[..., :2] - margin, boxes[..., 2:] + margin], dim=-1)


def clip_boxes(boxes: Tensor, image_sizes: Tensor) -> Tensor:
    """Clip (..., 4) boxes to the (..., 2) image sizes (height, width) that they broadcast with."""
    height, width = image_sizes.to(boxes.dtype).unbind(dim=-1)
    return torch.minimum(boxes.clamp(min=0), torch.stack([width, height, width, height], dim=-1))


def compute_iou_and_giou_loss(pred_boxes: Tensor, gt_boxes: Tensor) -> tuple[Tensor, Tensor]:
    """Compare boxes element-wise.

    Args:
        pred_boxes: (..., 4) predicted boxes.
        gt_boxes: (..., 4) ground-truth boxes.

    Returns:
        The (...) IoU, detached, and the (...) generalized IoU loss.
    """
    intersection, union = compute_intersection_and_union(pred_boxes, gt_boxes)
    enclosing_max = torch.maximum(pred_boxes[..., 2:], gt_boxes[..., 2:])
    enclosing_sizes = enclosing_max - torch.minimum(pred_boxes[..., :2], gt_boxes[..., :2])
    iou = intersection / union
    return iou.detach(), 2 - iou - union / get_area(enclosing_sizes).clamp(min=_EPSILON)


def gather_rows(values: Tensor, indices: Tensor) -> Tensor:
    """Select (B, K, D) rows from (B, N, D) `values` by per-image (B, K) `indices`."""
    return values.gather(1, indices[..., None].expand(-1, -1, values.shape[2]))
