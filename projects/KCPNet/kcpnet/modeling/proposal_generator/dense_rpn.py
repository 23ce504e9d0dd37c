"""An RPN for objects that span only one or two feature cells. All tensor shapes are static in training."""

import math
from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from detectron2.modeling import PROPOSAL_GENERATOR_REGISTRY
from detectron2.modeling.proposal_generator import RPN
from detectron2.structures import Boxes, ImageList, Instances
from torch import Tensor, nn
from torch.nn import functional as F

from ...structures.iou import box_iou
from ..box_ops import (
    IGNORE_LABEL,
    PaddedTargets,
    clip_boxes,
    compute_iou_and_giou_loss,
    gather_rows,
    get_area,
    get_box_centers,
    get_box_sizes,
    image_sizes_to_tensor,
)
from .proposal_utils import ProposalLimits, find_top_proposals, generate_anchors, run_rpn_head

_PRIOR_PROBABILITY = 0.005  # The initial objectness of every anchor.
# Without this floor, the objectness of open water stops decreasing at 0.01, and much of it is proposed.
_MIN_FOCAL_WEIGHT = 0.01
_SUPPRESSION_PENALTY = 1e3  # Subtracted from a logit, it ranks a box below all unsuppressed boxes.


def assign_anchors(anchors: Tensor, strides: Tensor, targets: PaddedTargets) -> tuple[Tensor, Tensor]:
    """Match anchors to ground-truth boxes by center distance and shape.

    An anchor matches a box if both conditions hold:

    - On each axis, their centers are at most a quarter of the box size or one stride apart, whichever is larger.
    - With their centers aligned, their IoU is at least 0.5, or is the highest of all anchors for that box.

    Args:
        anchors: (A, 4) anchor boxes.
        strides: (A, 1) stride of each anchor's feature level.
        targets: the ground truth of the batch.

    Returns:
        A bool (B, A) mask of the positive anchors, and the (B, A, 4) nearest matching box of each positive anchor.
    """
    gt_boxes = targets.boxes[:, :, None]
    anchor_sizes, gt_sizes = get_box_sizes(anchors), get_box_sizes(gt_boxes)
    offsets = (get_box_centers(gt_boxes) - get_box_centers(anchors)).abs() / torch.maximum(gt_sizes / 4, strides)
    dx, dy = offsets.unbind(dim=3)
    intersection = get_area(torch.minimum(gt_sizes, anchor_sizes))
    shape_iou = intersection / (get_area(gt_sizes) + get_area(anchor_sizes) - intersection)
    has_similar_shape = shape_iou >= (0.999 * shape_iou.amax(dim=2, keepdim=True)).clamp(max=0.5)
    is_match = has_similar_shape & (torch.maximum(dx, dy) <= 1) & (targets.classes != IGNORE_LABEL)[..., None]
    min_distance, matched_indices = (dx * dx + dy * dy).where(is_match, math.inf).min(dim=1)
    return min_distance < math.inf, gather_rows(targets.boxes, matched_indices)


@PROPOSAL_GENERATOR_REGISTRY.register()
class DenseRPN(RPN):
    """An RPN that assigns anchors by distance and trains on all of them with the quality focal loss.

    IoU-based assignment is unreliable for tiny boxes, and a random sample of anchors is nearly all open water. The
    objectness predicts the proposal's IoU and is calibrated, so inference uses a score threshold instead of a top-k.
    """

    @configurable
    def __init__(self, *, min_logit: float = -4.0, **kwargs: Any) -> None:
        """Build the RPN.

        Args:
            min_logit: the minimum objectness logit of a proposal at inference.
            **kwargs: the arguments of Detectron2's `RPN`.
        """
        super().__init__(**kwargs)
        self.min_logit = min_logit
        self._anchor_cache: tuple[object, Tensor, Tensor] | None = None
        prior_logit = math.log(_PRIOR_PROBABILITY / (1 - _PRIOR_PROBABILITY))
        nn.init.constant_(self.rpn_head.objectness_logits.bias, prior_logit)

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: dict[str, ShapeSpec]) -> dict[str, Any]:
        """Return the constructor arguments for MODEL.RPN."""
        min_logit = torch.tensor(cfg.MODEL.RPN.LEAST_OBJECTNESS).logit(eps=1e-6).item()
        return super().from_config(cfg, input_shape) | {"min_logit": min_logit}

    def forward(
        self, images: ImageList, features: dict[str, Tensor], gt_instances: list[Instances] | None = None
    ) -> tuple[list[Instances], dict[str, Tensor]]:
        """Generate proposals and, in training, compute the losses.

        Args:
            images: the input batch.
            features: (B, C, H, W) feature maps by name.
            gt_instances: the ground truth of each image, in training. Boxes of class `IGNORE_LABEL` are padding.

        Returns:
            The `proposal_boxes` and `objectness_logits` of each image, and a dict of losses. In training, every image
            has the same number of proposals, at most MODEL.RPN.POST_NMS_TOPK_TRAIN.
        """
        image_sizes = image_sizes_to_tensor(images.image_sizes, images.device)
        if not self.training:
            batched_proposals = find_top_proposals(self, features, image_sizes, ProposalLimits(self.min_logit))
            return batched_proposals.to_instances(images.image_sizes), {}
        assert gt_instances is not None
        anchors, strides = self._get_anchors(features)
        logits, deltas = (torch.cat(levels, dim=1) for levels in run_rpn_head(self, features))
        boxes = self.box2box_transform.apply_deltas(deltas.flatten(0, 1), anchors.repeat(len(image_sizes), 1))
        boxes = boxes.view(deltas.shape)

        in_image = (get_box_centers(anchors) - strides / 2 < image_sizes.flip(1)[:, None]).all(dim=2)
        is_positive, gt_boxes = assign_anchors(anchors, strides, PaddedTargets.from_instances(gt_instances))
        losses = self._compute_losses(logits, boxes, gt_boxes, is_positive & in_image, in_image)

        clipped_boxes = clip_boxes(boxes.detach().nan_to_num(), image_sizes[:, None])
        top_boxes, top_logits = self._select_training_proposals(logits.detach(), clipped_boxes)
        proposals = [
            Instances(image_size, proposal_boxes=Boxes(top_boxes[index]), objectness_logits=top_logits[index])
            for index, image_size in enumerate(images.image_sizes)
        ]
        return proposals, losses

    def _get_anchors(self, features: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        """Return the (A, 4) anchors and their (A, 1) strides."""
        # They are cached because Detectron2's main branch creates them on the host.
        key = [(features[name].shape[2:], features[name].device) for name in self.in_features]
        if self._anchor_cache is None or self._anchor_cache[0] != key:
            level_anchors = generate_anchors(self, features)
            level_strides = [
                anchors.new_full((len(anchors), 1), stride)
                for anchors, stride in zip(level_anchors, self.anchor_generator.strides, strict=True)
            ]
            self._anchor_cache = (key, torch.cat(level_anchors), torch.cat(level_strides))
        return self._anchor_cache[1:]

    def _select_training_proposals(self, logits: Tensor, boxes: Tensor) -> tuple[Tensor, Tensor]:
        """Return the top boxes and logits after Fast NMS: a box ranks last if any higher-scoring box overlaps it."""
        logits = logits - _SUPPRESSION_PENALTY * (get_box_sizes(boxes).amin(dim=2) <= self.min_box_size)
        logits, indices = logits.topk(min(self.pre_nms_topk[True], logits.shape[1]))
        boxes = gather_rows(boxes, indices)
        is_suppressed = box_iou(boxes[:, :, None], boxes[:, None]).triu_(1).amax(dim=1) > self.nms_thresh
        penalized_logits = logits - _SUPPRESSION_PENALTY * is_suppressed
        _, indices = penalized_logits.topk(min(self.post_nms_topk[True], logits.shape[1]))
        return gather_rows(boxes, indices), logits.gather(1, indices)

    def _compute_losses(
        self, logits: Tensor, boxes: Tensor, gt_boxes: Tensor, is_positive: Tensor, in_image: Tensor
    ) -> dict[str, Tensor]:
        iou, box_loss = compute_iou_and_giou_loss(boxes, gt_boxes)
        gt_objectness = iou * is_positive
        focal_weights = ((logits.sigmoid() - gt_objectness).square() + _MIN_FOCAL_WEIGHT) * in_image
        objectness_loss = F.binary_cross_entropy_with_logits(logits, gt_objectness, reduction="none") * focal_weights
        # The lower bound keeps a batch with few objects from outweighing other batches.
        normalizer = is_positive.sum().clamp(min=4 * len(logits))
        losses = {
            "loss_rpn_cls": objectness_loss.sum() / normalizer,
            "loss_rpn_loc": (box_loss * is_positive).sum() / normalizer,
        }
        return {name: loss * self.loss_weight.get(name, 1.0) for name, loss in losses.items()}
