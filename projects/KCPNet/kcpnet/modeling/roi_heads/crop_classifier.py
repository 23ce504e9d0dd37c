"""A second-stage classifier that rescores each detection from an image crop."""

from typing import Any

import timm
import torch
from detectron2.config import CfgNode
from torch import Tensor, nn
from torch.nn import functional as F

from ...structures.iou import box_iou
from ..box_ops import scale_boxes
from .crop_ops import crop_regions, replace_scores
from .postprocessing import BatchedDetections, map_in_chunks

# (height, width). Ships are elongated, and both values are multiples of the usual ViT patch sizes, 14 and 16.
_CROP_SIZE = (112, 224)
_CONTEXT_SCALE = 1.16  # The size of a crop relative to its box.
_CROPS_PER_BATCH = 16
_L2_PENALTY = 0.03
_MIN_SCORE = 0.25  # Lower-scoring detections are not cropped, to save time.
_SHARED_CROP_IOU = 0.85  # Detections of one object as several classes share a crop.


class CropClassifier(nn.Module):
    """A linear probe on the frozen timm vision transformer MODEL.CROPS.NAME. Call `fit` after detector training."""

    def __init__(self, cfg: CfgNode) -> None:
        super().__init__()
        self.probability_exponent = cfg.MODEL.CROPS.POWER
        network: Any = timm.create_model(
            cfg.MODEL.CROPS.NAME, pretrained=cfg.MODEL.TIMM.PRETRAINED, num_classes=0, img_size=_CROP_SIZE
        )
        self.network = network
        self.linear = nn.Linear(network.num_features, cfg.MODEL.ROI_HEADS.NUM_CLASSES)
        self.requires_grad_(False)

    def extract_features(self, images: Tensor, rois: Tensor) -> Tensor:
        """Crop each RoI and embed it.

        Args:
            images: the detector's normalized (B, 3, H, W) input.
            rois: (N, 5) rows of (image index, x0, y0, x1, y1).

        Returns:
            float32 (N, D) embeddings.
        """

        def embed_crops(rows: slice) -> list[Tensor]:
            crops = crop_regions(images, rois[rows, 0], scale_boxes(rois[rows, 1:], _CONTEXT_SCALE), _CROP_SIZE)
            return [self.network(crops).float()]

        return map_in_chunks(embed_crops, len(rois), lambda: _CROPS_PER_BATCH)[0]

    def forward(
        self, images: Tensor, detections: BatchedDetections, score_threshold: float | Tensor
    ) -> BatchedDetections:
        """Multiply each score by the probability of its class, raised to MODEL.CROPS.POWER.

        Args:
            images: the detector's normalized (B, 3, H, W) input.
            detections: the detections to rescore. Those that are not cropped get the uniform probability.
            score_threshold: applies to the new scores.

        Returns:
            The detections above the threshold, by decreasing score.
        """
        probabilities = torch.full_like(detections.scores, 1 / self.linear.out_features)
        is_confident = detections.scores > _MIN_SCORE
        confident = detections.select(is_confident)
        if len(confident.boxes):
            is_same_image = confident.image_indices[:, None] == confident.image_indices
            iou = box_iou(confident.boxes[:, None], confident.boxes) * is_same_image
            first_overlapping = (iou > _SHARED_CROP_IOU).byte().argmax(dim=1)
            cropped_indices, crop_ids = first_overlapping.unique(return_inverse=True)
            rois = torch.cat([confident.image_indices[:, None], confident.boxes], dim=1)[cropped_indices]
            class_probabilities = self.linear(self.extract_features(images, rois)).float().softmax(dim=1)
            probabilities[is_confident] = class_probabilities[crop_ids, confident.classes]
        return replace_scores(detections, detections.scores * probabilities**self.probability_exponent, score_threshold)

    def fit(self, features: Tensor, gt_classes: Tensor) -> None:
        """Fit the linear layer by L2-regularized logistic regression.

        Args:
            features: (N, D) results of `extract_features`.
            gt_classes: int64 (N,) class indices.
        """
        std, mean = torch.std_mean(features, dim=0, correction=0)
        std = std.clamp(min=1e-6)
        standardized = (features - mean) / std
        weight = torch.zeros_like(self.linear.weight, requires_grad=True)
        optimizer = torch.optim.LBFGS([weight], max_iter=100, line_search_fn="strong_wolfe")

        def compute_loss() -> Tensor:
            optimizer.zero_grad()
            loss = F.cross_entropy(standardized @ weight.T, gt_classes) + _L2_PENALTY * weight.square().sum()
            loss.backward()
            return loss

        optimizer.step(compute_loss)
        # Fold the standardization into the layer.
        self.linear.weight.copy_(weight.detach() / std)
        self.linear.bias.copy_(-self.linear.weight @ mean)
