"""Faster R-CNN's classification and box losses, with static shapes."""

from collections.abc import Sequence

import torch
from detectron2.structures import Instances
from torch import Tensor
from torch.nn import functional as F

from ..box_ops import IGNORE_LABEL, gather_rows, is_foreground
from ..matching import compute_delta_loss
from .output_layers import OutputLayers


class StaticOutputLayers(OutputLayers):
    """`OutputLayers` with the same parameters and losses, which mask the proposals instead of selecting them."""

    def losses(self, predictions: Sequence[Tensor], proposals: list[Instances]) -> dict[str, Tensor]:
        """Compute `loss_cls` and `loss_box_reg`. The arguments are those of `QualityOutputLayers.losses`."""
        logits, deltas = predictions
        gt_classes = torch.cat([instances.gt_classes for instances in proposals])
        gt_boxes = torch.cat([instances.gt_boxes.tensor for instances in proposals])
        boxes = torch.cat([instances.proposal_boxes.tensor for instances in proposals])
        class_deltas = deltas.unflatten(1, (-1, 4))
        deltas = gather_rows(class_deltas, gt_classes.clamp(0, class_deltas.shape[1] - 1)[:, None])[:, 0]
        box_loss = compute_delta_loss(deltas, boxes, gt_boxes, self.box2box_transform.weights, self.smooth_l1_beta)
        class_loss = F.cross_entropy(logits.float(), gt_classes, ignore_index=IGNORE_LABEL, reduction="sum")
        normalizer = (gt_classes != IGNORE_LABEL).sum().clamp(min=1)
        losses = {
            "loss_cls": class_loss / normalizer,
            "loss_box_reg": (box_loss * is_foreground(gt_classes, self.num_classes)).sum() / normalizer,
        }
        return {name: loss * self.loss_weight.get(name, 1.0) for name, loss in losses.items()}
