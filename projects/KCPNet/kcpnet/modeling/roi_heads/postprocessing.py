"""Converts scored proposals to detections by score thresholding, NMS and box voting."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from detectron2.structures import Boxes, Instances, RotatedBoxes
from torch import Tensor

from ...structures.iou import box_iou, contains_points, rotated_box_iou
from ..box_ops import clip_boxes, get_box_sizes
from ..proposal_generator.proposal_utils import grouped_nms
from .rotated_box_head import decode_rotated_boxes

_MAX_PAIRS_PER_CHUNK = 1 << 22
# The minimum threshold of the axis-aligned NMS that precedes rotated NMS. The boxes of two diagonal ships moored side
# by side have a lower IoU, up to a length-to-beam ratio of 11.
_MIN_PRE_ROTATED_NMS_IOU = 0.8


class BatchedDetections(NamedTuple):
    """The detections of all images in a batch. Within each image, they are ordered by decreasing score.

    Attributes:
        image_indices: int64 (N,) index of each detection's image in the batch.
        boxes: (N, 4) boxes (x0, y0, x1, y1).
        scores: (N,) scores.
        classes: int64 (N,) class indices.
        rotated_boxes: (N, 5) rotated boxes (center x, center y, length, beam, angle), or NaN if not predicted.
    """

    image_indices: Tensor
    boxes: Tensor
    scores: Tensor
    classes: Tensor
    rotated_boxes: Tensor

    @classmethod
    def from_axis_aligned(
        cls, image_indices: Tensor, boxes: Tensor, scores: Tensor, classes: Tensor
    ) -> "BatchedDetections":
        """Create detections whose rotated boxes are NaN."""
        return cls(image_indices, boxes, scores, classes, boxes.new_full((boxes.shape[0], 5), torch.nan))

    def select(self, index: Tensor | slice) -> "BatchedDetections":
        """Index all fields with a mask, indices or a slice."""
        return BatchedDetections(*(field[index] for field in self))

    def to_instances(self, image_sizes: Sequence[tuple[int, int]], with_rotated_boxes: bool) -> list[Instances]:
        """Split into one `Instances` per image.

        Args:
            image_sizes: the (height, width) of each image.
            with_rotated_boxes: whether to set `pred_hulls` besides `pred_boxes`, `scores` and `pred_classes`.
        """
        results = []
        for index, image_size in enumerate(image_sizes):
            _, boxes, scores, classes, rotated_boxes = self.select(self.image_indices == index)
            instances = Instances(image_size, pred_boxes=Boxes(boxes), scores=scores, pred_classes=classes)
            if with_rotated_boxes:
                instances.pred_hulls = RotatedBoxes(rotated_boxes)
            results.append(instances)
        return results


class ScoredProposals(NamedTuple):
    """The decoded predictions for all proposals in a batch.

    Attributes:
        image_indices: int64 (N,) index of each proposal's image in the batch.
        boxes: (N, K, 4) boxes for K classes, or (N, 1, 4) with class-agnostic regression.
        scores: (N, K) scores.
        encoded_rotated_boxes: the (N, 6) output of `RotatedBoxHead`, if the model has one.
    """

    image_indices: Tensor
    boxes: Tensor
    scores: Tensor
    encoded_rotated_boxes: Tensor | None = None


class IoUThresholds(NamedTuple):
    """The IoU thresholds of postprocessing.

    Attributes:
        nms: for NMS of axis-aligned boxes.
        voting: the minimum IoU of a proposal that votes on a detection. None disables box voting.
        rotated_nms: for NMS of rotated boxes.
    """

    nms: float
    voting: float | None = None
    rotated_nms: float = 1.0

    def get_axis_aligned_nms(self, has_rotated_boxes: bool) -> float:
        """Return the threshold of the axis-aligned NMS, which only removes near-identical boxes before rotated NMS."""
        return max(self.nms, _MIN_PRE_ROTATED_NMS_IOU) if has_rotated_boxes else self.nms


def map_in_chunks(
    function: Callable[[slice], Sequence[Tensor]], row_count: int, get_chunk_size: Callable[[], int]
) -> Sequence[Tensor]:
    """Apply a function to consecutive row slices to bound its memory use, and concatenate each of its outputs.

    An exported graph processes all rows at once.

    Args:
        function: computes one or more tensors for a slice of rows.
        row_count: the total number of rows.
        get_chunk_size: returns the number of rows per slice. It is not called during export, where sizes are symbolic.
    """
    if torch.compiler.is_exporting():
        return function(slice(None))
    chunk_size = max(get_chunk_size(), 1)
    if row_count <= chunk_size:
        return function(slice(None))
    chunks = [function(slice(start, start + chunk_size)) for start in range(0, row_count, chunk_size)]
    return [torch.cat(outputs) for outputs in zip(*chunks, strict=True)]


def get_candidate_mask(boxes: Tensor, scores: Tensor, score_threshold: float | Tensor) -> Tensor:
    """Return the (..., K) mask of the candidates for NMS, given (..., K or 1, 4) clipped boxes and (..., K) scores."""
    # Clipping leaves a box in the padding less than one pixel wide.
    return (scores > score_threshold) & (get_box_sizes(boxes).amin(dim=scores.ndim) >= 1)


def get_voter_mask(
    boxes: Tensor, rotated_boxes: Tensor, proposal_boxes: Tensor, proposal_centers: Tensor | None, min_iou: float
) -> Tensor:
    """Return whether proposals vote on the detections that they broadcast with. See `vote_boxes`."""
    is_voter = box_iou(boxes, proposal_boxes) >= min_iou
    return is_voter if proposal_centers is None else is_voter & contains_points(rotated_boxes, proposal_centers)


def compute_vote_means(is_voter: Tensor, scores: Tensor, values: Tensor) -> Tensor:
    """Average (..., N, C) `values` over the voters of each detection, given (..., D, N) `is_voter` and `scores`."""
    weights = is_voter * scores.square()
    with torch.autocast(values.device.type, enabled=False):
        return weights @ values / weights.sum(dim=weights.ndim - 1, keepdim=True).clamp(min=1e-12)


def are_rotated_duplicates(higher: Tensor, lower: Tensor, box_ious: Tensor, thresholds: IoUThresholds) -> Tensor:
    """Test pairs of (P, 5) rotated boxes, whose axis-aligned boxes have (P,) `box_ious`. See `rotated_nms`."""
    is_crossing = (box_ious > thresholds.nms) & contains_points(higher, lower[:, :2])
    return is_crossing | (rotated_box_iou(higher, lower) > thresholds.rotated_nms)


def vote_boxes(detections: BatchedDetections, proposals: ScoredProposals, min_iou: float) -> BatchedDetections:
    """Replace each detection's boxes with the mean of the overlapping proposals, weighted by their squared scores.

    Args:
        detections: the detections after NMS.
        proposals: all proposals, with class-agnostic boxes. If they have rotated boxes, a proposal votes only if its
            center is inside the detection's rotated box.
        min_iou: the minimum axis-aligned IoU between a detection and a proposal that votes on it.
    """
    boxes, encoded = proposals.boxes[:, 0], proposals.encoded_rotated_boxes
    values = boxes if encoded is None else torch.cat([boxes, encoded], dim=1)

    def compute_weighted_means(rows: slice) -> list[Tensor]:
        chunk = detections.select(rows)
        centers = None if encoded is None else encoded[:, :2]
        is_voter = get_voter_mask(chunk.boxes[:, None], chunk.rotated_boxes[:, None], boxes, centers, min_iou)
        is_voter = is_voter & (chunk.image_indices[:, None] == proposals.image_indices)
        return [compute_vote_means(is_voter, proposals.scores.T[chunk.classes], values)]

    (means,) = map_in_chunks(
        compute_weighted_means, detections.boxes.shape[0], lambda: _MAX_PAIRS_PER_CHUNK // max(len(boxes), 1)
    )
    detections = detections._replace(boxes=means[:, :4])
    return detections if encoded is None else detections._replace(rotated_boxes=decode_rotated_boxes(means[:, 4:]))


@torch.library.custom_op("kcpnet::suppress_duplicates", mutates_args=())
def suppress_duplicates(ranks: Tensor, higher_indices: Tensor, lower_indices: Tensor, is_duplicate: Tensor) -> Tensor:
    """Return the bool (N,) mask of greedy NMS, which keeps a detection unless it duplicates a kept one.

    Each iteration resolves at least one more link of every chain of duplicates, and the only fixed point is the greedy
    result. This is an operator because `torch.onnx.export` cannot trace a data-dependent loop. Its ONNX translation is
    in `inference.runtimes.onnx_translations`.

    Args:
        ranks: int64 (N,) indices of the detections, from 0 to N - 1.
        higher_indices: int64 (P,) index of the higher-scoring detection of each pair.
        lower_indices: int64 (P,) index of the other detection, which is the greater index.
        is_duplicate: bool (P,) whether the pair is a duplicate.
    """
    zeros, keep = torch.zeros_like(ranks), torch.ones_like(ranks, dtype=torch.bool)
    while True:
        previous_keep = keep
        keep = zeros.scatter_add(0, lower_indices, (keep[higher_indices] & is_duplicate).long()) == 0
        if torch.equal(keep, previous_keep):
            return keep


suppress_duplicates.register_fake(lambda ranks, *_: torch.empty_like(ranks, dtype=torch.bool))


def rotated_nms(detections: BatchedDetections, thresholds: IoUThresholds) -> BatchedDetections:
    """Apply NMS to rotated boxes per image and class, using only exportable tensor operations.

    Args:
        detections: ordered by decreasing score.
        thresholds: a detection is a duplicate of a higher-scoring one if their rotated IoU exceeds `rotated_nms`. It
            is also a duplicate if they cross: their axis-aligned IoU exceeds `nms` and its center is inside the other.
    """
    ranks = torch.arange(detections.boxes.shape[0], device=detections.boxes.device)

    def find_duplicate_pairs(rows: slice) -> list[Tensor]:
        chunk = detections.select(rows)
        is_same_image = chunk.image_indices[:, None] == detections.image_indices
        is_same_group = is_same_image & (chunk.classes[:, None] == detections.classes)
        is_ordered_pair = is_same_group & (ranks[rows, None] < ranks)
        is_candidate = is_ordered_pair & (box_iou(chunk.boxes[:, None], detections.boxes) > 0)
        higher_indices, lower_indices = is_candidate.nonzero().unbind(dim=1)
        higher, lower = chunk.select(higher_indices), detections.select(lower_indices)
        box_ious = box_iou(higher.boxes, lower.boxes)
        is_duplicate = are_rotated_duplicates(higher.rotated_boxes, lower.rotated_boxes, box_ious, thresholds)
        return [ranks[rows][higher_indices], lower_indices, is_duplicate]

    higher_indices, lower_indices, is_duplicate = map_in_chunks(
        find_duplicate_pairs, ranks.shape[0], lambda: _MAX_PAIRS_PER_CHUNK // max(len(ranks), 1)
    )
    keep = suppress_duplicates(ranks, higher_indices, lower_indices, is_duplicate)
    return detections.select(keep.nonzero()[:, 0])


def postprocess_detections(
    proposals: ScoredProposals, image_sizes: Tensor, score_threshold: float | Tensor, iou_thresholds: IoUThresholds
) -> BatchedDetections:
    """Threshold the scores, apply NMS per image and class, and refine the remaining boxes by voting.

    Args:
        proposals: the predictions for all proposals in the batch.
        image_sizes: int64 (B, 2) height and width of each image before padding.
        score_threshold: a scalar. Only detections with a higher score are returned.
        iou_thresholds: the thresholds of NMS and box voting.
    """
    image_indices, boxes, scores, encoded = proposals
    boxes = clip_boxes(boxes, image_sizes[image_indices][:, None])
    rows, classes = get_candidate_mask(boxes, scores, score_threshold).nonzero().unbind(dim=1)
    class_boxes = boxes[rows, classes.clamp(max=boxes.shape[1] - 1)]
    detections = BatchedDetections.from_axis_aligned(image_indices[rows], class_boxes, scores[rows, classes], classes)

    nms_threshold = iou_thresholds.get_axis_aligned_nms(has_rotated_boxes=encoded is not None)
    group_ids = (detections.image_indices, detections.classes)
    keep = grouped_nms(detections.boxes, detections.scores, group_ids, image_sizes, nms_threshold)
    detections = detections.select(keep)
    if encoded is not None:
        detections = detections._replace(rotated_boxes=decode_rotated_boxes(encoded[rows[keep]]))
        detections = rotated_nms(detections, iou_thresholds)
    if iou_thresholds.voting is None:
        return detections

    detections = vote_boxes(detections, proposals._replace(boxes=boxes), iou_thresholds.voting)
    # Voting can move two narrow rotated boxes that were barely disjoint onto the same object.
    return detections if encoded is None else rotated_nms(detections, iou_thresholds)
