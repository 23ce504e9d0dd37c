"""Faster R-CNN's RPN, trained on a whole batch at once, with static shapes and no synchronization."""

from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from detectron2.modeling import PROPOSAL_GENERATOR_REGISTRY
from detectron2.modeling.proposal_generator import RPN
from detectron2.structures import Boxes, ImageList, Instances
from torch import Tensor
from torch.nn import functional as F

from ...structures.iou import box_iou
from ..box_ops import IGNORE_LABEL, PaddedTargets, clip_boxes, gather_rows, get_box_sizes, image_sizes_to_tensor
from ..matching import compute_delta_loss, match_boxes, sample_labels
from .proposal_utils import generate_anchors, run_rpn_head

# The result equals greedy NMS unless a chain of boxes, each of which suppresses the next, is longer than this.
_NMS_ITERATIONS = 16


def uses_static_sampling(cfg: CfgNode) -> bool:
    """Return whether `cfg` selects `StaticRPN`, with the options that it and `StaticOutputLayers` implement."""
    return (
        cfg.MODEL.PROPOSAL_GENERATOR.NAME == "StaticRPN"
        and cfg.MODEL.ROI_HEADS.NAME == "KnowledgeROIHeads"
        and cfg.MODEL.RPN.BBOX_REG_LOSS_TYPE == cfg.MODEL.ROI_BOX_HEAD.BBOX_REG_LOSS_TYPE == "smooth_l1"
        and cfg.MODEL.RPN.BOUNDARY_THRESH < 0
        and len(cfg.MODEL.RPN.IN_FEATURES) == 1
    )


def compute_nms_mask(boxes: Tensor, iou_threshold: float) -> Tensor:
    """Apply NMS by fixed-point iteration (Cluster-NMS). Time and memory are quadratic in N.

    Args:
        boxes: (B, N, 4) boxes, by decreasing score.
        iou_threshold: a box is suppressed if its IoU with a kept box of a higher score is higher.

    Returns:
        The bool (B, N) mask of the kept boxes.
    """
    overlaps = (box_iou(boxes[:, :, None], boxes[:, None]) > iou_threshold).tril_(-1)
    keep = torch.ones_like(overlaps[:, 0])
    for _ in range(_NMS_ITERATIONS):
        keep = ~(overlaps & keep[:, None]).any(dim=2)
    return keep


@PROPOSAL_GENERATOR_REGISTRY.register()
class StaticRPN(RPN):
    """Detectron2's `RPN` with the same parameters, losses and inference, whose training step fits in a CUDA graph."""

    @configurable
    def __init__(self, *, has_static_shapes: bool = True, **kwargs: Any) -> None:
        """Build the RPN.

        Args:
            has_static_shapes: if False, training falls back to the base class. See `uses_static_sampling`.
            **kwargs: the arguments of Detectron2's `RPN`.
        """
        super().__init__(**kwargs)
        self.has_static_shapes = has_static_shapes
        self._anchor_cache: tuple[object, Tensor] | None = None

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: dict[str, Any]) -> dict[str, Any]:
        """Return the constructor arguments for MODEL.RPN."""
        return super().from_config(cfg, input_shape) | {"has_static_shapes": uses_static_sampling(cfg)}

    def forward(
        self, images: ImageList, features: dict[str, Tensor], gt_instances: list[Instances] | None = None
    ) -> tuple[list[Instances], dict[str, Tensor]]:
        """Generate proposals and, in training, compute the losses, as `RPN.forward` does.

        In training, ground-truth boxes of class `IGNORE_LABEL` are padding. Every image gets the same number of
        proposals, and those that NMS suppresses are empty boxes at the end.
        """
        if not (self.training and self.has_static_shapes):
            return super().forward(images, features, gt_instances)
        assert gt_instances is not None
        anchors = self._get_anchors(features)
        (logits,), (deltas,) = run_rpn_head(self, features)
        losses = self._compute_losses(anchors, logits, deltas, PaddedTargets.from_instances(gt_instances))
        image_sizes = image_sizes_to_tensor(images.image_sizes, images.device)
        boxes, logits = self._select_proposals(anchors, logits, deltas, image_sizes)
        proposals = [
            Instances(image_size, proposal_boxes=Boxes(boxes[index]), objectness_logits=logits[index])
            for index, image_size in enumerate(images.image_sizes)
        ]
        return proposals, losses

    def _get_anchors(self, features: dict[str, Tensor]) -> Tensor:
        """Return the (A, 4) anchors. They are cached because Detectron2's main branch creates them on the host."""
        feature = features[self.in_features[0]]
        key = (feature.shape[2:], feature.device)
        if self._anchor_cache is None or self._anchor_cache[0] != key:
            self._anchor_cache = (key, generate_anchors(self, features)[0])
        _, anchors = self._anchor_cache
        if feature.is_cuda and torch.cuda.is_current_stream_capturing():
            self._captured_anchors = anchors  # The graph reads this memory after another shape has replaced the cache.
        return anchors

    def _compute_losses(
        self, anchors: Tensor, logits: Tensor, deltas: Tensor, targets: PaddedTargets
    ) -> dict[str, Tensor]:
        matched_indices, labels = match_boxes(anchors[None], targets, self.anchor_matcher)
        indices, labels = sample_labels(labels, self.batch_size_per_image, self.positive_fraction)
        gt_boxes = gather_rows(targets.boxes, matched_indices.gather(1, indices))
        box_loss = compute_delta_loss(
            gather_rows(deltas, indices),
            anchors[indices],
            gt_boxes,
            self.box2box_transform.weights,
            self.smooth_l1_beta,
        )
        is_positive = (labels == 1).float()
        objectness_loss = F.binary_cross_entropy_with_logits(logits.gather(1, indices), is_positive, reduction="none")
        normalizer = self.batch_size_per_image * len(logits)
        losses = {
            "loss_rpn_cls": (objectness_loss * (labels != IGNORE_LABEL)).sum() / normalizer,
            "loss_rpn_loc": (box_loss * is_positive).sum() / normalizer,
        }
        return {name: loss * self.loss_weight.get(name, 1.0) for name, loss in losses.items()}

    @torch.no_grad()
    def _select_proposals(
        self, anchors: Tensor, logits: Tensor, deltas: Tensor, image_sizes: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the (B, K, 4) top boxes after NMS, and their (B, K) logits."""
        logits, indices = logits.topk(min(self.pre_nms_topk[True], logits.shape[1]))
        top_deltas, top_anchors = gather_rows(deltas, indices).flatten(0, 1), anchors[indices.flatten()]
        boxes = self.box2box_transform.apply_deltas(top_deltas, top_anchors).view(*indices.shape, 4)
        boxes = clip_boxes(boxes.nan_to_num(), image_sizes[:, None])
        is_nonempty = get_box_sizes(boxes).amin(dim=2) > self.min_box_size
        keep = is_nonempty & compute_nms_mask(boxes * is_nonempty[..., None], self.nms_thresh)
        _, indices = logits.where(keep, -torch.inf).topk(min(self.post_nms_topk[True], logits.shape[1]))
        return gather_rows(boxes * keep[..., None], indices), logits.gather(1, indices)
