"""The classification and box regression layers of the RoI heads."""

from collections.abc import Sequence
from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from detectron2.modeling.roi_heads import FastRCNNOutputLayers
from detectron2.structures import Instances
from torch import Tensor, nn
from torch.nn import functional as F

from ...errors import ConfigError
from ..box_ops import IGNORE_LABEL, compute_iou_and_giou_loss, get_box_sizes, is_foreground
from ..layers import make_output_linear
from ..proposal_generator import BatchedProposals


class OutputLayers(FastRCNNOutputLayers):
    """`FastRCNNOutputLayers` with additional background classes, which are trained but never reported.

    The logits are ordered as foreground classes, generic background, background classes.
    """

    cls_score: nn.Linear
    vote_iou: float | None = None  # None disables box voting.

    @configurable
    def __init__(self, input_shape: ShapeSpec, *, num_background_classes: int = 0, **kwargs: Any) -> None:
        """Build the layers.

        Args:
            input_shape: the shape of the per-RoI input.
            num_background_classes: the number of background classes besides the generic one.
            **kwargs: the arguments of `FastRCNNOutputLayers`.
        """
        super().__init__(input_shape, **kwargs)
        if num_background_classes:
            num_logits = self.num_classes + 1 + num_background_classes
            self.cls_score = make_output_linear(self.cls_score.in_features, num_logits)

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: ShapeSpec) -> dict[str, Any]:
        """Return the constructor arguments for `cfg`."""
        return super().from_config(cfg, input_shape) | {"num_background_classes": len(cfg.MODEL.BACKGROUND_CLASSES)}

    def decode(self, predictions: Sequence[Tensor], proposals: BatchedProposals) -> tuple[Tensor, Tensor]:
        """Convert raw predictions to boxes and scores.

        Args:
            predictions: the result of `forward`.
            proposals: the N proposals that it was computed for.

        Returns:
            (N, K, 4) boxes, or (N, 1, 4) with class-agnostic regression, and (N, K) scores of the K foreground classes.
        """
        logits, deltas = predictions[:2]
        boxes = self.box2box_transform.apply_deltas(deltas, proposals.boxes)
        scores = logits.float().softmax(dim=1)[:, : self.num_classes]
        return boxes.unflatten(1, (self.bbox_pred.out_features // 4, 4)), scores


class QualityOutputLayers(OutputLayers):
    """Output layers that also predict the IoU of each box, and train with static shapes.

    The score is a weighted geometric mean of the class probability, the objectness and the predicted IoU.
    """

    @configurable
    def __init__(
        self,
        input_shape: ShapeSpec,
        *,
        score_powers: Sequence[float],
        vote_iou: float,
        l1_weight: float = 0.0,
        **kwargs: Any,
    ) -> None:
        """Build the layers.

        Args:
            input_shape: the shape of the per-RoI input.
            score_powers: the exponents of the class probability, the objectness and the predicted IoU.
            vote_iou: the minimum IoU for box voting after NMS; see `vote_boxes`.
            l1_weight: the weight, relative to the GIoU loss, of an L1 loss on the corners in ground-truth box sizes.
            **kwargs: the arguments of `OutputLayers`. Box regression must be class-agnostic.
        """
        super().__init__(input_shape, **kwargs)
        if self.bbox_pred.out_features != 4:
            raise ConfigError("MODEL.QUALITY.ENABLED needs MODEL.ROI_BOX_HEAD.CLS_AGNOSTIC_BBOX_REG True")
        self.score_powers = score_powers
        self.vote_iou = vote_iou
        self.l1_weight = l1_weight
        self.iou_pred = make_output_linear(self.cls_score.in_features, 1)

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: ShapeSpec) -> dict[str, Any]:
        """Return the constructor arguments for MODEL.QUALITY."""
        return super().from_config(cfg, input_shape) | {
            "score_powers": cfg.MODEL.QUALITY.SCORE_POWERS,
            "vote_iou": cfg.MODEL.QUALITY.VOTE_IOU,
            "l1_weight": cfg.MODEL.QUALITY.L1_WEIGHT,
        }

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return float32 class logits, (N, 4) box deltas and (N,) IoU logits for (N, D) features."""
        return self.cls_score(x).float(), self.bbox_pred(x).float(), self.iou_pred(x)[:, 0].float()

    def losses(self, predictions: Sequence[Tensor], proposals: list[Instances]) -> dict[str, Tensor]:
        """Compute `loss_cls`, `loss_box_reg` and `loss_iou`.

        Args:
            predictions: the result of `forward`.
            proposals: the sampled proposals of each image, with `proposal_boxes`, `gt_boxes` and `gt_classes`. Those
                of class `IGNORE_LABEL` contribute to no loss.
        """
        logits, deltas, iou_logits = predictions
        gt_classes = torch.cat([instances.gt_classes for instances in proposals])
        gt_boxes = torch.cat([instances.gt_boxes.tensor for instances in proposals])
        proposal_boxes = torch.cat([instances.proposal_boxes.tensor for instances in proposals])
        boxes = self.box2box_transform.apply_deltas(deltas, proposal_boxes)
        fg_mask = is_foreground(gt_classes, self.num_classes)

        iou, giou_loss = compute_iou_and_giou_loss(boxes, gt_boxes)
        l1_loss = ((boxes - gt_boxes).abs() / get_box_sizes(gt_boxes).clamp(min=1).repeat(1, 2)).sum(dim=1)
        iou_loss = F.binary_cross_entropy_with_logits(iou_logits, iou, reduction="none")
        class_loss = F.cross_entropy(logits, gt_classes, ignore_index=IGNORE_LABEL, reduction="sum")
        fg_normalizer = fg_mask.sum().clamp(min=2 * len(proposals))
        losses = {
            "loss_cls": class_loss / (gt_classes != IGNORE_LABEL).sum().clamp(min=1),
            "loss_box_reg": ((giou_loss + self.l1_weight * l1_loss) * fg_mask).sum() / fg_normalizer,
            "loss_iou": (iou_loss * fg_mask).sum() / fg_normalizer,
        }
        return {name: loss * self.loss_weight.get(name, 1.0) for name, loss in losses.items()}

    def decode(self, predictions: Sequence[Tensor], proposals: BatchedProposals) -> tuple[Tensor, Tensor]:
        """Convert raw predictions to boxes and quality-weighted scores. See `OutputLayers.decode`."""
        boxes, probabilities = super().decode(predictions, proposals)
        _, _, iou_logits = predictions
        class_power, objectness_power, iou_power = self.score_powers
        quality = proposals.logits.sigmoid() ** objectness_power * iou_logits.sigmoid() ** iou_power
        return boxes, probabilities**class_power * quality[:, None]
