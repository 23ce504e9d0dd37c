"""Proposal selection at inference for any Detectron2 RPN. No top-k limit drops a confident proposal."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from detectron2.modeling.proposal_generator import RPN
from detectron2.structures import Boxes, Instances
from torch import Tensor
from torchvision.ops import nms

from ..box_ops import clip_boxes, get_box_sizes

_REFERENCE_IMAGE_PIXELS = 512 * 512  # The image area to which the config's top-k values apply.
_CONFIDENT_LOGIT = 2.0  # An objectness of 0.88.
_MAX_PROPOSALS = 1 << 31


class BatchedProposals(NamedTuple):
    """The proposals of all images in a batch.

    Attributes:
        image_indices: int64 (N,) index of each proposal's image in the batch.
        boxes: (N, 4) boxes (x0, y0, x1, y1).
        logits: (N,) objectness logits.
    """

    image_indices: Tensor
    boxes: Tensor
    logits: Tensor

    @classmethod
    def from_instances(cls, proposals: Sequence[Instances]) -> "BatchedProposals":
        """Concatenate the `proposal_boxes` and `objectness_logits` of each image."""
        boxes = [instances.proposal_boxes.tensor for instances in proposals]
        logits = [instances.objectness_logits for instances in proposals]
        image_indices = [torch.full((len(rows),), index, device=rows.device) for index, rows in enumerate(boxes)]
        return cls(torch.cat(image_indices), torch.cat(boxes), torch.cat(logits))

    @property
    def rois(self) -> Tensor:
        """(N, 5) rows of (image index, x0, y0, x1, y1), the input format of RoI operators."""
        return torch.cat([self.image_indices[:, None].float(), self.boxes], dim=1)

    def select(self, index: Tensor | slice) -> "BatchedProposals":
        """Index all fields with a mask, indices or a slice."""
        return BatchedProposals(*(field[index] for field in self))

    def to_instances(self, image_sizes: Sequence[tuple[int, int]]) -> list[Instances]:
        """Split into one `Instances` per image, given each image's (height, width)."""
        results = []
        for index, image_size in enumerate(image_sizes):
            _, boxes, logits = self.select(self.image_indices == index)
            results.append(Instances(image_size, proposal_boxes=Boxes(boxes), objectness_logits=logits))
        return results


@dataclass(frozen=True)
class ProposalLimits:
    """Selects the union of the anchors above a threshold and the top-k anchors of each image.

    Attributes:
        min_logit: an anchor with at least this objectness logit is always a candidate.
        pre_nms_topk: the number of top anchors per image and feature level that are candidates at any score.
        post_nms_topk: the number of top proposals per image that are kept at any score. 0 disables this selection.
    """

    min_logit: float
    pre_nms_topk: int = 0
    post_nms_topk: int = 0

    @classmethod
    def from_rpn(cls, rpn: RPN, image_pixels: int) -> "ProposalLimits":
        """Return the limits of `rpn` for an input with an area of `image_pixels`.

        `DenseRPN` needs only its threshold. The scores of an RPN that trains on sampled anchors are not calibrated,
        so its top-k values apply too, scaled up with the area.
        """
        min_logit = getattr(rpn, "min_logit", None)
        if min_logit is not None:
            return cls(min_logit)
        area = torch.sym_max(image_pixels, _REFERENCE_IMAGE_PIXELS)
        return cls(
            _CONFIDENT_LOGIT,
            pre_nms_topk=rpn.pre_nms_topk[False] * area // _REFERENCE_IMAGE_PIXELS,
            post_nms_topk=rpn.post_nms_topk[False] * area // _REFERENCE_IMAGE_PIXELS,
        )


def generate_anchors(rpn: RPN, features: dict[str, Tensor]) -> list[Tensor]:
    """Return the (A, 4) anchors of each feature level."""
    return [anchors.tensor for anchors in rpn.anchor_generator([features[name] for name in rpn.in_features])]


def run_rpn_head(rpn: RPN, features: dict[str, Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    """Return the float32 (B, A) objectness logits and (B, A, 4) anchor deltas of each feature level."""
    logits, deltas = rpn.rpn_head([features[name] for name in rpn.in_features])
    return (
        [level.permute(0, 2, 3, 1).flatten(1).float() for level in logits],
        [level.permute(0, 2, 3, 1).reshape(len(level), -1, 4).float() for level in deltas],
    )


def decode_anchors(rpn: RPN, deltas: Tensor, anchors: Tensor, image_sizes: Tensor) -> Tensor:
    """Apply (N, 4) `deltas` to (N, 4) `anchors`, and clip the boxes to the (N, 2) sizes of their images."""
    return clip_boxes(rpn.box2box_transform.apply_deltas(deltas, anchors), image_sizes)


def grouped_nms(
    boxes: Tensor, scores: Tensor, group_ids: tuple[Tensor, Tensor], image_sizes: Tensor, iou_threshold: float
) -> Tensor:
    """Apply NMS independently to each group, like torchvision's `batched_nms` with two group indices.

    Args:
        boxes: (N, 4) boxes, clipped to their images.
        scores: (N,) scores.
        group_ids: two int64 (N,) tensors. A box suppresses another only if both of their ids are equal.
        image_sizes: (B, 2) heights and widths, which bound the coordinates.
        iou_threshold: a box is suppressed if its IoU with a kept box is higher.

    Returns:
        The int64 indices of the kept boxes, by decreasing score.
    """
    offset_x, offset_y = (ids * (image_sizes.max() + 1) for ids in group_ids)
    return nms(boxes + torch.stack([offset_x, offset_y, offset_x, offset_y], dim=1), scores, iou_threshold)


def _compute_ranks(logits: Tensor) -> Tensor:
    return logits.argsort(dim=1, descending=True).argsort(dim=1)


def find_top_proposals(
    rpn: RPN, features: dict[str, Tensor], image_sizes: Tensor, limits: ProposalLimits
) -> BatchedProposals:
    """Run the RPN head, decode the candidate anchors, and apply NMS per image and feature level.

    Args:
        rpn: provides the head, the anchors, the NMS threshold and the minimum box size.
        features: (B, C, H, W) feature maps by name.
        image_sizes: int64 (B, 2) height and width of each image before padding.
        limits: selects the candidates.

    Returns:
        The proposals, by decreasing objectness.
    """
    level_anchors = generate_anchors(rpn, features)
    level_logits, level_deltas = run_rpn_head(rpn, features)
    anchors, logits, deltas = torch.cat(level_anchors), torch.cat(level_logits, dim=1), torch.cat(level_deltas, dim=1)
    level_ids = torch.cat(
        [torch.full_like(level[0], index, dtype=torch.int64) for index, level in enumerate(level_logits)]
    )

    # 1. Select and decode the candidates.
    is_candidate = logits >= limits.min_logit
    if limits.pre_nms_topk:
        is_candidate |= torch.cat([_compute_ranks(level) for level in level_logits], dim=1) < limits.pre_nms_topk
    image_indices, anchor_indices = is_candidate.nonzero().unbind(dim=1)
    deltas, anchors = deltas[image_indices, anchor_indices], anchors[anchor_indices]
    boxes = decode_anchors(rpn, deltas, anchors, image_sizes[image_indices])

    # 2. Remove empty boxes and apply NMS.
    (nonempty,) = (get_box_sizes(boxes).amin(dim=1) > rpn.min_box_size).nonzero().unbind(dim=1)
    proposals = BatchedProposals(image_indices, boxes, logits[image_indices, anchor_indices]).select(nonempty)
    group_ids = (proposals.image_indices, level_ids[anchor_indices][nonempty])
    proposals = proposals.select(grouped_nms(proposals.boxes, proposals.logits, group_ids, image_sizes, rpn.nms_thresh))
    if not limits.post_nms_topk:
        return proposals

    # 3. Keep the top-k of each image, and all proposals above the threshold.
    image_one_hot = proposals.image_indices[:, None] == torch.arange(len(image_sizes), device=image_sizes.device)
    image_one_hot = image_one_hot.long()
    rank_in_image = (image_one_hot.cumsum(dim=0) * image_one_hot).sum(dim=1)
    keep = ((rank_in_image <= limits.post_nms_topk) | (proposals.logits >= limits.min_logit)).nonzero()[:, 0]
    # The exporter multiplies the upper bound of this size by the number of classes. Its default overflows int64.
    torch._check(keep.shape[0] < _MAX_PROPOSALS)
    return proposals.select(keep)
