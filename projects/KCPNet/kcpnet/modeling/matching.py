"""Faster R-CNN's label assignment, sampling and box loss for a whole batch, with static shapes."""

import torch
from detectron2.modeling.matcher import Matcher
from torch import Tensor
from torch.nn import functional as F

from ..structures.iou import box_iou
from .box_ops import IGNORE_LABEL, PaddedTargets, get_box_centers, get_box_sizes

_MIN_BOX_SIZE = 1e-3  # In pixels. It keeps the deltas of padding finite.


def match_boxes(boxes: Tensor, targets: PaddedTargets, matcher: Matcher) -> tuple[Tensor, Tensor]:
    """Match boxes to the ground truth, as `matcher` does for one image.

    Args:
        boxes: (B, N, 4) boxes, or (1, N, 4) for the same boxes in every image.
        targets: the ground truth of the batch.
        matcher: provides the IoU thresholds, their labels and whether low-quality matches are allowed.

    Returns:
        Two int64 (B, N) tensors: the index of each box's highest-IoU ground-truth box, and its label, which is 1 for
        foreground, 0 for background or `IGNORE_LABEL`.
    """
    iou = box_iou(targets.boxes[:, :, None], boxes[:, None]) * (targets.classes != IGNORE_LABEL)[..., None]
    max_iou, matched_indices = iou.max(dim=1)
    labels = torch.ones_like(matched_indices)
    for label, low, high in zip(matcher.labels, matcher.thresholds, matcher.thresholds[1:], strict=False):
        if label != 1:
            labels = labels.masked_fill((low <= max_iou) & (max_iou < high), label)
    if matcher.allow_low_quality_matches:
        is_best_match = (iou == iou.amax(dim=2, keepdim=True)) & (iou > 0)
        labels = labels.masked_fill(is_best_match.any(dim=1), 1)
    return matched_indices, labels


def sample_labels(labels: Tensor, num_samples: int, positive_fraction: float) -> tuple[Tensor, Tensor]:
    """Sample boxes at random, like Detectron2's `subsample_labels`.

    Args:
        labels: the (B, N) labels of `match_boxes`.
        num_samples: the number of boxes to sample per image. S is the smaller of this and N.
        positive_fraction: the maximum fraction of foreground samples. Background boxes fill the remainder.

    Returns:
        The int64 (B, S) indices of the samples, and their labels. If too few boxes qualify, the remaining labels are
        `IGNORE_LABEL`.
    """
    # Adding a mask to a priority in [0, 1) ranks the masked boxes first, so `topk` samples them at random.
    random_priority = torch.rand_like(labels, dtype=torch.float32)
    is_positive = labels == 1
    max_positives = min(int(num_samples * positive_fraction), labels.shape[1])
    top_indices = (random_priority + is_positive).topk(max_positives).indices
    is_sampled_positive = is_positive & torch.zeros_like(is_positive).scatter_(1, top_indices, True)
    labels = labels.masked_fill(is_positive & ~is_sampled_positive, IGNORE_LABEL)
    priority = random_priority + (labels != IGNORE_LABEL) + is_sampled_positive
    _, sampled_indices = priority.topk(min(num_samples, labels.shape[1]))
    return sampled_indices, labels.gather(1, sampled_indices)


def compute_delta_loss(
    deltas: Tensor, boxes: Tensor, gt_boxes: Tensor, weights: tuple[float, ...], beta: float
) -> Tensor:
    """Return the (...) smooth L1 loss of box deltas. Unlike `Box2BoxTransform.get_deltas`, it does not synchronize.

    Args:
        deltas: (..., 4) predicted deltas.
        boxes: the (..., 4) boxes to which they apply.
        gt_boxes: the (..., 4) regression targets.
        weights: the weights of `Box2BoxTransform`.
        beta: the error at which the loss changes from quadratic to linear.
    """
    sizes, gt_sizes = (get_box_sizes(value).clamp(min=_MIN_BOX_SIZE) for value in (boxes, gt_boxes))
    offsets = (get_box_centers(gt_boxes) - get_box_centers(boxes)) / sizes
    columns = torch.cat([offsets, (gt_sizes / sizes).log()], dim=-1).unbind(dim=-1)
    gt_deltas = torch.stack([weight * column for weight, column in zip(weights, columns, strict=True)], dim=-1)
    return F.smooth_l1_loss(deltas.float(), gt_deltas, reduction="none", beta=beta).sum(dim=-1)
