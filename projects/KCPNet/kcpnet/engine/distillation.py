"""Knowledge distillation.

A larger teacher keeps a small model from overfitting to annotation noise. In fine-tuning, the initial model is the
teacher, which limits forgetting.
"""

from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.structures import Instances
from torch import Tensor, nn
from torch.nn import functional as F

from ..errors import ModelError
from ..model_file import ModelFile
from ..modeling import KCPNet, QualityOutputLayers
from ..modeling.box_ops import IGNORE_LABEL, image_sizes_to_tensor
from ..modeling.input_adapter import Record
from ..modeling.proposal_generator import BatchedProposals
from ..structures.iou import box_iou

_ROI_HEAD_LOSSES = ("loss_cls", "loss_box_reg", "loss_iou")  # Weighted by SOLVER.TEACHER.LABEL_WEIGHT.
_RETAINED_FEATURE_WEIGHT = 20.0
# Of a foreground RoI that the initial model misclassifies. A higher weight raises the scores of clutter too.
_MISSED_ROI_WEIGHT = 0.5
_MIN_CORRECT_PROBABILITY = 0.65  # Of its class, for a foreground RoI.


def supports_distillation(model: Any) -> bool:
    """Return whether `model` can be a teacher or a student."""
    return isinstance(model, KCPNet) and isinstance(model.roi_heads.box_predictor, QualityOutputLayers)


def _get_shared_settings(cfg: CfgNode, model: Any) -> list[object]:
    """Return the settings that must be equal for the teacher and the student."""
    return [
        {name: shape.stride for name, shape in model.backbone.output_shape().items()},
        cfg.MODEL.ROI_HEADS.NUM_CLASSES,
        cfg.MODEL.BACKGROUND_CLASSES,
        cfg.MODEL.ROI_BOX_HEAD.BBOX_REG_WEIGHTS,
        cfg.INPUT.FORMAT,
        cfg.INPUT.SCALE,
    ]


class _TeacherBase:
    """Runs a frozen model on the student's batch and proposals, with static shapes."""

    def __init__(self, model: Any, student: Any) -> None:
        self.model = model.eval().requires_grad_(False)
        self.projections: dict[str, Tensor] = {}
        self._student_outputs: dict[str, Any] = {}
        student.roi_heads.register_forward_hook(self._record_features_and_proposals)
        student.roi_heads.box_predictor.register_forward_hook(self._record_predictions)

    @torch.no_grad()
    def _predict(
        self, batched_inputs: list[Record], student_proposals: list[Instances]
    ) -> tuple[dict[str, Tensor], Any, Tensor]:
        """Return the teacher's feature maps, its box outputs, and the (N,) mask of RoIs that overlap ground truth."""
        images = self.model.preprocess_image(batched_inputs)
        features, _ = self.model.extract_features(images)
        image_sizes = image_sizes_to_tensor(images.image_sizes, images.device)
        proposals = BatchedProposals.from_instances(student_proposals)
        box_outputs = self.model.roi_heads.predict(images.tensor, image_sizes, features, proposals).box_outputs
        gt_boxes = torch.cat([instances.gt_boxes.tensor for instances in student_proposals])
        return features, box_outputs, box_iou(proposals.boxes, gt_boxes) > 0

    def _record_features_and_proposals(self, roi_heads: nn.Module, inputs: Any, outputs: Any) -> None:
        if roi_heads.training:
            self._student_outputs.update(features=inputs[1], proposals=outputs[0])

    def _record_predictions(self, box_predictor: nn.Module, inputs: Any, outputs: Any) -> None:
        if box_predictor.training:
            self._student_outputs.update(predictions=outputs)


def _compute_box_loss(student_outputs: Any, teacher_outputs: Any, fg_weights: Tensor, batch_size: int) -> Tensor:
    """Return the weighted mean distance between two models' box deltas and IoU predictions."""
    (_, student_deltas, student_iou_logits), (_, deltas, iou_logits) = student_outputs, teacher_outputs
    fg_weights = fg_weights / fg_weights.sum().clamp(min=2 * batch_size)
    iou_loss = F.binary_cross_entropy_with_logits(student_iou_logits, iou_logits.sigmoid(), reduction="none")
    return (((student_deltas - deltas).abs().sum(dim=1) / 2 + iou_loss) * fg_weights).sum()


def _reweight_label_losses(losses: dict[str, Tensor], weight: float) -> dict[str, Tensor]:
    return {name: loss * (weight if name in _ROI_HEAD_LOSSES else 1) for name, loss in losses.items()}


class InitialModelTeacher(_TeacherBase):
    """Keeps the student's outputs near the initial model's, except for the RoIs in which the labels contradict it.

    Args:
        cfg: provides SOLVER.TEACHER.LABEL_WEIGHT.
        initial_model: a copy of `student` before training.
        student: the model to train, on which forward hooks are registered.
    """

    def __init__(self, cfg: CfgNode, initial_model: Any, student: Any) -> None:
        super().__init__(initial_model.to(memory_format=torch.channels_last), student)
        self.label_weight = cfg.SOLVER.TEACHER.LABEL_WEIGHT

    def compute_losses(self, batched_inputs: list[Record], student_losses: dict[str, Tensor]) -> dict[str, Tensor]:
        """See `Teacher.compute_losses`."""
        student_outputs, self._student_outputs = self._student_outputs, {}
        features, box_outputs, overlaps_gt = self._predict(batched_inputs, student_outputs["proposals"])
        class_count, probabilities = self.model.roi_heads.num_classes, box_outputs[0].float().softmax(dim=1)
        gt_classes = torch.cat([instances.gt_classes for instances in student_outputs["proposals"]])
        hard_targets = (gt_classes[:, None] == torch.arange(probabilities.shape[1], device=gt_classes.device)).float()
        fg_probabilities = probabilities[:, :class_count].sum(dim=1)
        is_foreground = (gt_classes < class_count) & (gt_classes != IGNORE_LABEL)
        is_missed = is_foreground & ((probabilities * hard_targets).sum(dim=1) < _MIN_CORRECT_PROBABILITY)
        is_overruled = is_missed | ((gt_classes >= class_count) & ~overlaps_gt)

        targets = torch.where(is_overruled[:, None], hard_targets, probabilities)
        cls_losses = F.cross_entropy(student_outputs["predictions"][0].float(), targets, reduction="none")
        fg_weights = fg_probabilities * ~is_overruled
        box_loss = _compute_box_loss(student_outputs["predictions"], box_outputs, fg_weights, len(batched_inputs))
        feature_loss = sum(
            F.mse_loss(student_outputs["features"][name].float(), feature.float()) / (feature.float().var() + 1e-6)
            for name, feature in features.items()
        )
        return _reweight_label_losses(student_losses, self.label_weight) | {
            "loss_distill_cls": 2 * (cls_losses * torch.where(is_missed, _MISSED_ROI_WEIGHT, 1)).mean(),
            "loss_distill_box": 2 * box_loss,
            "loss_distill_features": _RETAINED_FEATURE_WEIGHT * torch.as_tensor(feature_loss),
        }


class Teacher(_TeacherBase):
    """Distills SOLVER.TEACHER.WEIGHTS, whose network may differ from the student's.

    Attributes:
        model: the frozen model.
        projections: for each feature map, a (student channels, teacher channels) linear map that is fitted online.
    """

    def __init__(self, cfg: CfgNode, student: Any) -> None:
        """Load SOLVER.TEACHER.WEIGHTS and register forward hooks on `student`.

        Raises:
            ModelError: if the teacher and the student are incompatible.
        """
        self.teacher_cfg = cfg.SOLVER.TEACHER
        model_file = ModelFile.load(self.teacher_cfg.WEIGHTS)
        model_file.cfg.MODEL.DEVICE = cfg.MODEL.DEVICE
        super().__init__(model_file.build(), student)
        is_supported = supports_distillation(student) and supports_distillation(self.model)
        if not is_supported or _get_shared_settings(cfg, student) != _get_shared_settings(model_file.cfg, self.model):
            raise ModelError(
                f"the teacher {self.teacher_cfg.WEIGHTS} and the student must both be KCPNet models with "
                "MODEL.QUALITY.ENABLED, and have the same feature maps, classes, color format and scale"
            )
        teacher_shapes = self.model.backbone.output_shape()
        self.projections = {
            name: torch.zeros((shape.channels, teacher_shapes[name].channels), device=self.model.device)
            for name, shape in student.backbone.output_shape().items()
        }

    def compute_losses(self, batched_inputs: list[Record], student_losses: dict[str, Tensor]) -> dict[str, Tensor]:
        """Add the distillation losses for the student's latest forward pass.

        Args:
            batched_inputs: the input of that forward pass.
            student_losses: its result.

        Returns:
            The reweighted `student_losses`, and `loss_distill_cls`, `loss_distill_box` and `loss_distill_features`.
        """
        student_outputs, self._student_outputs = self._student_outputs, {}
        features, box_outputs, overlaps_gt = self._predict(batched_inputs, student_outputs["proposals"])
        class_count, soft_targets = self.model.roi_heads.num_classes, box_outputs[0].softmax(dim=1)
        if self.teacher_cfg.OVERRULED:  # A proposal that overlaps no ground-truth box is background.
            background = torch.arange(soft_targets.shape[1], device=soft_targets.device) == class_count
            soft_targets = soft_targets.where(overlaps_gt[:, None], background.to(soft_targets.dtype))
        fg_weights = soft_targets[:, :class_count].sum(dim=1)
        box_loss = _compute_box_loss(student_outputs["predictions"], box_outputs, fg_weights, len(batched_inputs))
        with torch.autocast(soft_targets.device.type, enabled=False):
            feature_loss = sum(
                self._compute_feature_loss(name, student_outputs["features"][name], features[name]) for name in features
            )
        return _reweight_label_losses(student_losses, self.teacher_cfg.LABEL_WEIGHT) | {
            "loss_distill_cls": 2 * F.cross_entropy(student_outputs["predictions"][0], soft_targets),
            "loss_distill_box": box_loss,
            "loss_distill_features": self.teacher_cfg.MAP_WEIGHT * feature_loss,
        }

    def _compute_feature_loss(self, name: str, student_feature: Tensor, teacher_feature: Tensor) -> Tensor:
        """Return the fraction of the teacher's variance that a linear map of the student's features cannot explain."""
        student = student_feature.permute(0, 2, 3, 1).flatten(0, 2).float()
        teacher = teacher_feature.permute(0, 2, 3, 1).flatten(0, 2).float()
        student = (student - student.mean(dim=0)) / (student.std(dim=0) + 1e-3)
        teacher = teacher - teacher.mean(dim=0)
        projection = self.projections[name]
        residual = student @ projection.clone() - teacher / teacher.std()
        with torch.no_grad():  # One least-squares gradient step, small enough to be stable for any channel correlation.
            projection -= student.T @ residual / student.numel()
        return residual.square().mean()
