"""A trained R-CNN as a function from uint8 pixels to detections, for the PyTorch runtime and the ONNX export."""

import copy
from typing import Any

import torch
from detectron2.structures import ImageList
from torch import Tensor, nn

from ..box_ops import get_box_sizes
from ..proposal_generator.proposal_utils import BatchedProposals, ProposalLimits, find_top_proposals
from ..roi_heads import BatchedDetections, KnowledgeROIHeads


class DetectionNetwork(nn.Module):
    """Runs inference on plain tensors, with no limit on the number of detections.

    Attributes:
        model: a `GeneralizedRCNN` in evaluation mode. It is never modified.
        size_divisibility: inputs are padded to a multiple of this. Detections are equivariant to translations by
            such a multiple.
        pad_value: the uint8 value of the padding in each channel, which is the rounded pixel mean.
    """

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        strides = [shape.stride for shape in model.backbone.output_shape().values()]
        self.size_divisibility: int = model.backbone.size_divisibility or max(strides)
        self.pad_value: list[int] = model.pixel_mean.flatten().round().clamp(0, 255).int().tolist()

    def normalize(self, pixels: Tensor) -> Tensor:
        """Convert uint8 (B, H, W, C) pixels to normalized float32 (B, C, H, W) images."""
        return (pixels.permute(0, 3, 1, 2).float() - self.model.pixel_mean) / self.model.pixel_std

    def extract_features(self, images: Tensor) -> dict[str, Tensor]:
        """Run the backbone and the attention module, if any, on normalized images."""
        features = self.model.backbone(images)
        attention = getattr(self.model, "attention", None)
        return features if attention is None else attention(features)[0]

    def generate_proposals(self, images: Tensor, image_sizes: Tensor, features: dict[str, Tensor]) -> BatchedProposals:
        """Run the RPN. The arguments are those of `detect`."""
        rpn = self.model.proposal_generator
        limits = ProposalLimits.from_rpn(rpn, images.shape[2] * images.shape[3])
        return find_top_proposals(rpn, features, image_sizes, limits)

    def forward(self, pixels: Tensor, image_sizes: Tensor, score_threshold: float | Tensor) -> BatchedDetections:
        """Detect objects in a padded batch.

        Args:
            pixels: uint8 (B, H, W, C) in the model's color format, padded with `pad_value` to multiples of
                `size_divisibility`.
            image_sizes: int64 (B, 2) height and width of each image before padding.
            score_threshold: a scalar. Only detections with a higher score are returned.
        """
        images = self.normalize(pixels)
        return self.detect(images, image_sizes, self.extract_features(images), score_threshold)

    def detect(
        self, images: Tensor, image_sizes: Tensor, features: dict[str, Tensor], score_threshold: float | Tensor
    ) -> BatchedDetections:
        """Run the RPN and the RoI heads.

        Args:
            images: the result of `normalize`.
            image_sizes: int64 (B, 2) height and width of each image before padding.
            features: the result of `extract_features`.
            score_threshold: a scalar. Only detections with a higher score are returned.
        """
        proposals = self.generate_proposals(images, image_sizes, features)
        if isinstance(self.model.roi_heads, KnowledgeROIHeads):
            return self.model.roi_heads.detect(images, image_sizes, features, proposals, score_threshold)
        image_list = ImageList(images, image_sizes.tolist())
        return self._run_detectron2_roi_heads(image_list, features, proposals, float(score_threshold))

    def _run_detectron2_roi_heads(
        self, images: ImageList, features: dict[str, Tensor], proposals: BatchedProposals, score_threshold: float
    ) -> BatchedDetections:
        # Detectron2's heads store their limits as attributes, so override them on a copy that shares the weights.
        roi_heads = self.model.roi_heads
        shared_tensors = {id(tensor): tensor for tensor in (*roi_heads.parameters(), *roi_heads.buffers())}
        roi_heads = copy.deepcopy(roi_heads, memo=shared_tensors)
        for module in roi_heads.modules():
            if hasattr(module, "test_topk_per_image"):
                module.test_topk_per_image = -1
                module.test_score_thresh = score_threshold
        results, _ = roi_heads(images, features, proposals.to_instances(images.image_sizes))
        detections = BatchedDetections.from_axis_aligned(
            torch.cat([torch.full_like(result.pred_classes, index) for index, result in enumerate(results)]),
            torch.cat([result.pred_boxes.tensor for result in results]),
            torch.cat([result.scores for result in results]),
            torch.cat([result.pred_classes for result in results]),
        )
        return detections.select(get_box_sizes(detections.boxes).amin(dim=1) >= 1)
