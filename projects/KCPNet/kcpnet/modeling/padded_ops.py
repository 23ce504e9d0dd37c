"""Selection and NMS on rows that are padded to a fixed capacity. No shape depends on the data.

Each function also returns a bool (B,) overflow flag, which is True for an image whose result may be wrong.
"""

import torch
from torch import Tensor

from ..structures.iou import box_iou

# Resolves chains of duplicates of up to this length. A longer chain sets the overflow flag.
_NMS_ITERATION_COUNT = 10


def select_top(scores: Tensor, mask: Tensor, capacity: int) -> tuple[Tensor, Tensor, Tensor]:
    """Select the rows in `mask` by decreasing score: the fixed-shape form of `nonzero` followed by a sort.

    Args:
        scores: (B, N) scores.
        mask: bool (B, N) mask of the rows to select.
        capacity: the maximum number of rows per image.

    Returns:
        int64 (B, min(N, capacity)) indices, a mask of those that are not padding, and the overflow flag.
    """
    top_scores, indices = scores.where(mask, -torch.inf).topk(min(capacity, scores.shape[1]))
    return indices, top_scores > -torch.inf, mask.sum(dim=1) > capacity


def get_ordered_pairs(group_ids: Tensor) -> Tensor:
    """Return the bool (B, N, N) mask of the pairs (i, j) with i < j and equal (B, N) `group_ids`."""
    ranks = torch.arange(group_ids.shape[1], device=group_ids.device)
    return (group_ids[:, :, None] == group_ids[:, None]) & (ranks[:, None] < ranks)


def suppress_padded(is_duplicate: Tensor, is_valid: Tensor) -> tuple[Tensor, Tensor]:
    """Run greedy NMS as a fixed number of iterations, whose only fixed point is the greedy result.

    Args:
        is_duplicate: bool (B, N, N), True at (i, j) if row j duplicates the higher-scoring row i.
        is_valid: bool (B, N) mask of the rows that are not padding.

    Returns:
        The bool (B, N) mask of the kept rows, and the overflow flag, which is set if it has not converged.
    """
    duplicates, valid = is_duplicate.float(), is_valid[:, None].float()
    keep = previous_keep = valid
    for _ in range(_NMS_ITERATION_COUNT):
        previous_keep, keep = keep, (valid - keep @ duplicates).relu()
    return keep[:, 0] > 0, (keep != previous_keep)[:, 0].any(dim=1)


def padded_nms(boxes: Tensor, group_ids: Tensor, is_valid: Tensor, iou_threshold: float) -> tuple[Tensor, Tensor]:
    """Apply NMS per group to (B, N, 4) `boxes` that are ordered by decreasing score. See `suppress_padded`."""
    is_overlapping = box_iou(boxes[:, :, None], boxes[:, None]) > iou_threshold
    return suppress_padded(is_overlapping & get_ordered_pairs(group_ids), is_valid)
