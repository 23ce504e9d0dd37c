"""Proposal sampling for training the RoI heads, with static shapes."""

from detectron2.modeling.matcher import Matcher
from torch import Tensor

from ..box_ops import IGNORE_LABEL, PaddedTargets, get_box_sizes
from ..matching import match_boxes, sample_labels


def sample_rois(
    boxes: Tensor,
    targets: PaddedTargets,
    matcher: Matcher,
    num_samples: int,
    positive_fraction: float,
    background_label: int,
) -> tuple[Tensor, Tensor, Tensor]:
    """Match proposals to the ground truth and sample them, like Detectron2's `subsample_labels` for a whole batch.

    Args:
        boxes: (B, N, 4) proposal boxes. Empty boxes are padding.
        targets: the ground truth of the batch.
        matcher: provides the IoU thresholds and their labels.
        num_samples: the number of proposals to sample per image. S is the smaller of this and N.
        positive_fraction: the maximum fraction of foreground samples. Random background proposals fill the remainder.
        background_label: the class index of background.

    Returns:
        Three int64 (B, S) tensors: the indices of the sampled proposals, their classes, and the indices of their
        highest-IoU ground-truth boxes. If too few proposals qualify, the remaining classes are `IGNORE_LABEL`.
    """
    matched_indices, labels = match_boxes(boxes, targets, matcher)
    labels = labels.masked_fill(get_box_sizes(boxes).amin(dim=2) <= 0, IGNORE_LABEL)
    sampled_indices, labels = sample_labels(labels, num_samples, positive_fraction)
    matched_indices = matched_indices.gather(1, sampled_indices)
    classes = targets.classes.gather(1, matched_indices).where(labels == 1, labels)
    return sampled_indices, classes.masked_fill(labels == 0, background_label), matched_indices
