"""The fixed-shape form of `postprocess_detections`, which needs no host-device synchronization."""

from typing import NamedTuple

import torch
from torch import Tensor

from ...structures.iou import box_iou
from ..box_ops import clip_boxes, gather_rows
from ..padded_ops import get_ordered_pairs, padded_nms, select_top, suppress_padded
from .postprocessing import (
    IoUThresholds,
    ScoredProposals,
    are_rotated_duplicates,
    compute_vote_means,
    get_candidate_mask,
    get_voter_mask,
)
from .rotated_box_head import decode_rotated_boxes

_PAIRS_PER_DETECTION = 4  # The capacity for pairs of overlapping boxes, relative to that for detections.


class PaddedDetections(NamedTuple):
    """D rows per image. The valid rows of an image are ordered by decreasing score, and need not be consecutive.

    Attributes:
        boxes: (B, D, 4) boxes (x0, y0, x1, y1).
        scores: (B, D) scores.
        classes: int64 (B, D) class indices.
        rotated_boxes: (B, D, 5) rotated boxes (center x, center y, length, beam, angle), or NaN if not predicted.
        is_valid: bool (B, D) mask of the rows that are detections.
        has_overflow: bool (B,), True if an image exceeded a capacity or the range of its floating-point type. Its rows
            may then be incomplete, so it must be run again by `DetectionNetwork`.
    """

    boxes: Tensor
    scores: Tensor
    classes: Tensor
    rotated_boxes: Tensor
    is_valid: Tensor
    has_overflow: Tensor

    def pack(self) -> Tensor:
        """Return float32 (B, D, 13) rows of box, rotated box, score, class, `is_valid` and `has_overflow`."""
        columns = [self.scores, self.classes, self.is_valid, self.has_overflow[:, None].expand_as(self.scores)]
        return torch.cat([self.boxes, self.rotated_boxes, *(column[..., None].float() for column in columns)], dim=2)

    def select_above(self, score_threshold: float | Tensor) -> "PaddedDetections":
        """Sort the rows by decreasing score, and invalidate those that do not exceed `score_threshold`."""
        is_above = self.is_valid & (self.scores > score_threshold)
        indices, is_valid, _ = select_top(self.scores, is_above, self.scores.shape[1])
        boxes, rotated_boxes = gather_rows(self.boxes, indices), gather_rows(self.rotated_boxes, indices)
        scores, classes = self.scores.gather(1, indices), self.classes.gather(1, indices)
        return PaddedDetections(boxes, scores, classes, rotated_boxes, is_valid, self.has_overflow)

    def keep_rows(self, mask: Tensor, has_overflow: Tensor) -> "PaddedDetections":
        """Invalidate the rows outside the bool (B, D) `mask`, and add the (B,) flags `has_overflow`."""
        return self._replace(is_valid=self.is_valid & mask, has_overflow=self.has_overflow | has_overflow)


def _decode_padded(encoded: Tensor) -> Tensor:
    return decode_rotated_boxes(encoded.flatten(0, 1)).unflatten(0, encoded.shape[:2])


def padded_rotated_nms(detections: PaddedDetections, thresholds: IoUThresholds) -> PaddedDetections:
    """Apply `rotated_nms`. Rotated IoU is computed only for the pairs whose axis-aligned boxes overlap."""
    boxes, is_valid = detections.boxes, detections.is_valid
    row_count = boxes.shape[1]
    ious = box_iou(boxes[:, :, None], boxes[:, None])
    is_candidate = (ious > 0) & get_ordered_pairs(detections.classes) & is_valid[:, :, None] & is_valid[:, None]
    ious = ious.flatten(1)
    pair_indices, is_pair, has_excess_pairs = select_top(
        ious, is_candidate.flatten(1), _PAIRS_PER_DETECTION * row_count
    )
    higher, lower = (
        gather_rows(detections.rotated_boxes, indices).flatten(0, 1)
        for indices in (pair_indices // row_count, pair_indices % row_count)
    )
    is_duplicate = are_rotated_duplicates(higher, lower, ious.gather(1, pair_indices).flatten(), thresholds)
    duplicates = torch.zeros_like(ious).scatter(1, pair_indices, (is_duplicate.view_as(is_pair) & is_pair).float())
    keep, has_long_chain = suppress_padded(duplicates.view_as(is_candidate) > 0, is_valid)
    return detections.keep_rows(keep, has_excess_pairs | has_long_chain)


def _vote_padded(
    detections: PaddedDetections, boxes: Tensor, scores: Tensor, encoded: Tensor | None, min_iou: float
) -> PaddedDetections:
    """Apply `vote_boxes`, given the proposals' (B, R, 4) boxes, (B, R, K) scores and (B, R, 6) encodings."""
    centers = None if encoded is None else encoded[:, None, :, :2]
    is_voter = get_voter_mask(
        detections.boxes[:, :, None], detections.rotated_boxes[:, :, None], boxes[:, None], centers, min_iou
    )
    values = boxes if encoded is None else torch.cat([boxes, encoded], dim=2)
    means = compute_vote_means(is_voter, gather_rows(scores.transpose(1, 2), detections.classes), values)
    detections = detections._replace(boxes=means[..., :4])
    return detections if encoded is None else detections._replace(rotated_boxes=_decode_padded(means[..., 4:]))


def postprocess_padded(
    proposals: ScoredProposals,
    image_sizes: Tensor,
    score_threshold: float | Tensor,
    iou_thresholds: IoUThresholds,
    capacity: int,
) -> PaddedDetections:
    """Apply `postprocess_detections`. Call it outside autocast.

    Args:
        proposals: R consecutive rows per image. The padding has finite values and scores of 0.
        image_sizes: int64 (B, 2) height and width of each image before padding.
        score_threshold: a scalar of at least 0. Only detections with a higher score are valid.
        iou_thresholds: the thresholds of NMS and box voting.
        capacity: the maximum number of detections per image after axis-aligned NMS.
    """
    image_count = image_sizes.shape[0]
    boxes, scores = (field.unflatten(0, (image_count, -1)) for field in (proposals.boxes, proposals.scores))
    encoded = proposals.encoded_rotated_boxes
    encoded = None if encoded is None else encoded.unflatten(0, (image_count, -1))
    boxes = clip_boxes(boxes, image_sizes[:, None, None])
    _, proposal_count, class_count = scores.shape
    # Both are indexed by proposal index * class_count + class index.
    flat_boxes, flat_scores = boxes.expand(-1, -1, class_count, -1).flatten(1, 2), scores.flatten(1)

    is_candidate = get_candidate_mask(boxes, scores, score_threshold).flatten(1)
    indices, is_valid, has_excess_candidates = select_top(flat_scores, is_candidate, proposal_count)
    nms_threshold = iou_thresholds.get_axis_aligned_nms(has_rotated_boxes=encoded is not None)
    keep, has_long_chain = padded_nms(gather_rows(flat_boxes, indices), indices % class_count, is_valid, nms_threshold)
    kept_indices, is_valid, has_excess_detections = select_top(flat_scores.gather(1, indices), keep, capacity)
    indices = indices.gather(1, kept_indices)
    detections = PaddedDetections(
        gather_rows(flat_boxes, indices),
        flat_scores.gather(1, indices),
        indices % class_count,
        boxes.new_full((*indices.shape, 5), torch.nan),
        is_valid,
        has_excess_candidates | has_long_chain | has_excess_detections,
    )
    if encoded is not None:
        detections = detections._replace(rotated_boxes=_decode_padded(gather_rows(encoded, indices // class_count)))
        detections = padded_rotated_nms(detections, iou_thresholds)
    if iou_thresholds.voting is None:
        return detections
    detections = _vote_padded(detections, boxes[:, :, 0], scores, encoded, iou_thresholds.voting)
    return detections if encoded is None else padded_rotated_nms(detections, iou_thresholds)
