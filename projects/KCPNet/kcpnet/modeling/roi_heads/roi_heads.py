"""RoI heads that combine deep features with predicted handcrafted features."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from detectron2.modeling import ROI_HEADS_REGISTRY, ROIHeads, build_box_head
from detectron2.structures import Boxes, ImageList, Instances, RotatedBoxes, pairwise_ioa
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from ...errors import ConfigError
from ...ops import FEATURE_NAMES
from ..box_ops import PaddedTargets, gather_rows, image_sizes_to_tensor, is_foreground, scale_boxes
from ..poolers import BatchPooler
from ..proposal_generator import BatchedProposals, uses_static_sampling
from .crop_classifier import CropClassifier
from .crop_verifier import CropVerifier
from .kernel_targets import KernelTargetGenerator, cat_gt_rotated_boxes
from .knowledge_head import KnowledgeHead
from .output_layers import OutputLayers, QualityOutputLayers
from .pooled_backbone_feature import LAST_STAGE_FEATURE, PooledBackboneFeature
from .postprocessing import BatchedDetections, IoUThresholds, ScoredProposals, map_in_chunks, postprocess_detections
from .rotated_box_head import RotatedBoxHead
from .sampling import sample_rois
from .static_output_layers import StaticOutputLayers

# cuDNN builds an execution plan for each new batch size, so on a GPU the RoI count is padded to a multiple of this.
ROI_BATCH_MULTIPLE = 512
MAX_ROIS_PER_BATCH = 2048
_MIN_BACKGROUND_REGION_IOA = 0.5  # The fraction of a proposal's area that must be inside the region.


class ROIPredictions(NamedTuple):
    """The raw outputs of the RoI heads for N proposals.

    Attributes:
        box_outputs: the result of the output layers' `forward`.
        encoded_rotated_boxes: the (N, 6) output of `RotatedBoxHead`, if the model has one.
        losses: the knowledge head's loss, in training.
    """

    box_outputs: Sequence[Tensor]
    encoded_rotated_boxes: Tensor | None
    losses: dict[str, Tensor]


@ROI_HEADS_REGISTRY.register()
class KnowledgeROIHeads(ROIHeads):
    """RoI heads whose output layers also receive the knowledge head's output. They work in any `GeneralizedRCNN`."""

    @configurable
    def __init__(
        self,
        *,
        in_features: Sequence[str],
        pooler: BatchPooler,
        box_head: nn.Module,
        knowledge_head: KnowledgeHead | None,
        box_predictor: OutputLayers,
        pixel_mean: Sequence[float],
        pixel_std: Sequence[float],
        input_format: str,
        rotated_box_head: RotatedBoxHead | None = None,
        pooled_backbone_feature: PooledBackboneFeature | None = None,
        crop_classifier: CropClassifier | None = None,
        verifier: CropVerifier | None = None,
        **kwargs: Any,
    ) -> None:
        """Assemble the heads.

        Args:
            in_features: the names of the feature maps to pool from.
            pooler: extracts the RoI features.
            box_head: transforms the RoI features.
            knowledge_head: predicts the visual features of each RoI.
            box_predictor: the output layers. Their input is the concatenated output of `box_head`, `knowledge_head`
                and `pooled_backbone_feature`.
            pixel_mean: the model's pixel mean, for recovering the uint8 images that the native operators need.
            pixel_std: the model's pixel standard deviation, likewise.
            input_format: the color format of the images: "L", "RGB" or "BGR".
            rotated_box_head: predicts a rotated box from the same input as `box_predictor`.
            pooled_backbone_feature: pools the backbone's last stage.
            crop_classifier: rescores the detections at inference.
            verifier: rescores the uncertain detections at inference, before `crop_classifier`.
            **kwargs: the arguments of `ROIHeads`.
        """
        super().__init__(**kwargs)
        self.in_features = in_features
        self.pooler = pooler
        self.box_head = box_head
        self.knowledge_head = knowledge_head
        self.box_predictor = box_predictor
        self.rotated_box_head = rotated_box_head
        self.pooled_backbone_feature = pooled_backbone_feature
        self.crop_classifier = crop_classifier
        self.verifier = verifier
        self.kernel_targets = KernelTargetGenerator(pixel_mean, pixel_std, input_format)

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: dict[str, ShapeSpec]) -> dict[str, Any]:
        """Build the submodules and return the constructor arguments for `cfg`."""
        box_head_cfg = cfg.MODEL.ROI_BOX_HEAD
        levels = [input_shape[name] for name in cfg.MODEL.ROI_HEADS.IN_FEATURES]
        resolution = box_head_cfg.POOLER_RESOLUTION
        pooler = BatchPooler(levels, resolution, box_head_cfg.POOLER_SAMPLING_RATIO, box_head_cfg.POOLER_TYPE)
        pooled_shape = ShapeSpec(channels=levels[0].channels, height=resolution, width=resolution)

        box_head = build_box_head(cfg, pooled_shape)
        box_shape = box_head.output_shape
        feature_dim = box_shape.channels * (box_shape.height or 1) * (box_shape.width or 1)
        knowledge_head = KnowledgeHead(cfg, pooled_shape) if cfg.MODEL.KNOWLEDGE.ENABLED else None
        if knowledge_head is not None and knowledge_head.concat_to_classifier:
            feature_dim += len(knowledge_head.columns)
        pooled_backbone_feature = None
        if LAST_STAGE_FEATURE in input_shape:
            pooled_backbone_feature = PooledBackboneFeature(input_shape[LAST_STAGE_FEATURE])
            feature_dim += pooled_backbone_feature.out_channels

        standard_class = StaticOutputLayers if uses_static_sampling(cfg) else OutputLayers
        predictor_class = QualityOutputLayers if cfg.MODEL.QUALITY.ENABLED else standard_class
        box_predictor = predictor_class(cfg, ShapeSpec(channels=feature_dim))
        rotated_box_head = None
        if cfg.MODEL.HULL.ENABLED:
            head_cfg = cfg.MODEL.HULL
            rotated_box_head = RotatedBoxHead(feature_dim, head_cfg.FC_DIM, head_cfg.LOSS_WEIGHT, head_cfg.NMS_THRESH)
        return super().from_config(cfg) | {
            "in_features": cfg.MODEL.ROI_HEADS.IN_FEATURES,
            "pooler": pooler,
            "box_head": box_head,
            "knowledge_head": knowledge_head,
            "box_predictor": box_predictor,
            "rotated_box_head": rotated_box_head,
            "pooled_backbone_feature": pooled_backbone_feature,
            "crop_classifier": CropClassifier(cfg) if cfg.MODEL.CROPS.NAME else None,
            "verifier": CropVerifier(cfg) if cfg.MODEL.VERIFIER.ENABLED else None,
            "pixel_mean": cfg.MODEL.PIXEL_MEAN,
            "pixel_std": cfg.MODEL.PIXEL_STD,
            "input_format": cfg.INPUT.FORMAT,
        }

    def forward(
        self,
        images: ImageList,
        features: dict[str, Tensor],
        proposals: list[Instances],
        targets: list[Instances] | None = None,
        background_regions: list[Instances] | None = None,
    ) -> tuple[list[Instances], dict[str, Tensor]]:
        """Run the heads, as `ROIHeads.forward` does.

        Args:
            images: the normalized batch.
            features: (B, C, H, W) feature maps by name.
            proposals: the `proposal_boxes` and `objectness_logits` of each image.
            targets: in training, the `gt_boxes`, `gt_classes` and optional `gt_rotated_boxes` of each image.
            background_regions: in training with background classes, the result of `get_background_regions` for each
                image.

        Returns:
            In training, the sampled proposals and a dict of losses. At inference, the detections of each image and an
            empty dict. With a rotated box head, the detections have `RotatedBoxes` in `pred_hulls`.
        """
        if not self.training:
            return self._forward_inference(images, features, proposals), {}
        assert targets is not None
        if background_regions is None and self.box_predictor.cls_score.out_features > self.num_classes + 1:
            raise ConfigError("training with MODEL.BACKGROUND_CLASSES needs MODEL.META_ARCHITECTURE KCPNet")
        image_sizes = image_sizes_to_tensor(images.image_sizes, images.device)
        if self.rotated_box_head is not None:
            targets = self.kernel_targets.fill_rotated_boxes(images.tensor, image_sizes, targets)
        proposals = self.label_and_sample_proposals(proposals, targets)
        for proposals_per_image, regions in zip(proposals, background_regions or [], strict=False):
            self._assign_background_classes(proposals_per_image, regions)

        box_outputs, encoded_rotated_boxes, losses = self.predict(
            images.tensor, image_sizes, features, BatchedProposals.from_instances(proposals)
        )
        if self.rotated_box_head is not None and encoded_rotated_boxes is not None:
            fg_mask = is_foreground(torch.cat([instances.gt_classes for instances in proposals]), self.num_classes)
            losses["loss_hull"] = self.rotated_box_head.compute_loss(
                encoded_rotated_boxes, cat_gt_rotated_boxes(proposals), fg_mask, min_normalizer=2 * len(proposals)
            )
        return proposals, losses | self.box_predictor.losses(box_outputs, proposals)

    @torch.no_grad()
    def label_and_sample_proposals(self, proposals: list[Instances], targets: list[Instances]) -> list[Instances]:
        """Match proposals to the ground truth and sample those to train on, as the base class does.

        With `QualityOutputLayers` or `StaticOutputLayers`, every image gets the same number of proposals, and the class
        `IGNORE_LABEL` marks padding, both in `targets` and in the result.
        """
        if not isinstance(self.box_predictor, QualityOutputLayers | StaticOutputLayers):
            return super().label_and_sample_proposals(proposals, targets)
        padded_targets = PaddedTargets.from_instances(targets)
        boxes = pad_sequence([instances.proposal_boxes.tensor for instances in proposals], batch_first=True)
        logits = pad_sequence([instances.objectness_logits for instances in proposals], batch_first=True)
        if self.proposal_append_gt:
            boxes = torch.cat([boxes, padded_targets.boxes], dim=1)
            logits = F.pad(logits, (0, padded_targets.boxes.shape[1]))
        sampled_indices, gt_classes, matched_indices = sample_rois(
            boxes,
            padded_targets,
            self.proposal_matcher,
            self.batch_size_per_image,
            self.positive_fraction,
            background_label=self.num_classes,
        )
        boxes, logits = gather_rows(boxes, sampled_indices), logits.gather(1, sampled_indices)
        gt_boxes = gather_rows(padded_targets.boxes, matched_indices)

        results = []
        for index, (proposals_per_image, target) in enumerate(zip(proposals, targets, strict=True)):
            sampled = Instances(
                proposals_per_image.image_size,
                proposal_boxes=Boxes(boxes[index]),
                objectness_logits=logits[index],
                gt_classes=gt_classes[index],
                gt_boxes=Boxes(gt_boxes[index]),
            )
            if target.has("gt_rotated_boxes") and len(target):
                sampled.gt_rotated_boxes = RotatedBoxes(target.gt_rotated_boxes.tensor[matched_indices[index]])
            results.append(sampled)
        return results

    def detect(
        self,
        images: Tensor,
        image_sizes: Tensor,
        features: dict[str, Tensor],
        proposals: BatchedProposals,
        score_threshold: float | Tensor,
    ) -> BatchedDetections:
        """Run inference and postprocessing, with no limit on the number of detections.

        Args:
            images: the normalized (B, C, H, W) batch.
            image_sizes: int64 (B, 2) height and width of each image before padding.
            features: (B, C, H, W) feature maps by name.
            proposals: the proposals of all images.
            score_threshold: a scalar. Only detections with a higher score are returned.
        """

        def score_chunk(rows: slice) -> list[Tensor]:
            chunk = proposals.select(rows)
            count = chunk.boxes.shape[0]
            chunk = _pad_proposals(chunk, images.is_cuda)
            return [output[:count] for output in self.score_proposals(images, image_sizes, features, chunk)]

        chunk_size = MAX_ROIS_PER_BATCH if images.is_cuda else ROI_BATCH_MULTIPLE
        outputs = map_in_chunks(score_chunk, proposals.boxes.shape[0], lambda: chunk_size)
        scored_proposals = ScoredProposals(proposals.image_indices, *outputs)
        min_score = score_threshold if self.verifier is None else self.verifier.get_candidate_threshold(score_threshold)
        detections = postprocess_detections(scored_proposals, image_sizes, min_score, self.iou_thresholds)
        if self.verifier is not None:
            detections = self.verifier(images, detections, score_threshold)
        if self.crop_classifier is not None:
            detections = self.crop_classifier(images, detections, score_threshold)
        return detections

    @property
    def iou_thresholds(self) -> IoUThresholds:
        """The thresholds of NMS and box voting."""
        thresholds = IoUThresholds(self.box_predictor.test_nms_thresh, self.box_predictor.vote_iou)
        head = self.rotated_box_head
        return thresholds if head is None else thresholds._replace(rotated_nms=head.nms_thresh)

    def score_proposals(
        self, images: Tensor, image_sizes: Tensor, features: dict[str, Tensor], proposals: BatchedProposals
    ) -> list[Tensor]:
        """Return the fields of `ScoredProposals` that follow `image_indices`. The arguments are those of `detect`."""
        box_outputs, encoded_rotated_boxes, _ = self.predict(images, image_sizes, features, proposals)
        boxes, scores = self.box_predictor.decode(box_outputs, proposals)
        return [output for output in (boxes, scores, encoded_rotated_boxes) if output is not None]

    def predict(
        self, images: Tensor, image_sizes: Tensor, features: dict[str, Tensor], proposals: BatchedProposals
    ) -> ROIPredictions:
        """Return the raw outputs of all heads. The arguments are those of `detect`."""
        roi_features = self._pool_features(features, proposals.image_indices, proposals.boxes)
        x = self.box_head(roi_features).flatten(1)
        losses: dict[str, Tensor] = {}
        if self.knowledge_head is not None and (self.knowledge_head.concat_to_classifier or self.training):
            encoded_features, losses = self._forward_knowledge(images, image_sizes, features, proposals, roi_features)
            if self.knowledge_head.concat_to_classifier:
                x = torch.cat([x, encoded_features.to(x.dtype)], dim=1)
        if self.pooled_backbone_feature is not None:
            backbone_features = self.pooled_backbone_feature(features, proposals.image_indices, proposals.boxes)
            x = torch.cat([x, backbone_features.to(x.dtype)], dim=1)
        encoded_rotated_boxes = None if self.rotated_box_head is None else self.rotated_box_head(x, proposals.boxes)
        return ROIPredictions(self.box_predictor(x), encoded_rotated_boxes, losses)

    def compute_features(self, images: Tensor, image_sizes: Tensor, proposals: BatchedProposals) -> Tensor:
        """Compute the (N, 84) visual features with the native operator. The arguments are those of `detect`."""
        assert self.knowledge_head is not None
        return self.kernel_targets.compute_features(images, image_sizes, proposals, self.knowledge_head.beta)

    def predict_features(
        self, images: Tensor, image_sizes: Tensor, features: dict[str, Tensor], proposals: BatchedProposals
    ) -> Tensor:
        """Return the knowledge head's (N, 84) estimate of `compute_features`, with NaN in unpredicted columns."""
        assert self.knowledge_head is not None
        roi_features = self._pool_features(features, proposals.image_indices, proposals.boxes)
        encoded_features, _ = self._forward_knowledge(images, image_sizes, features, proposals, roi_features)
        predicted = encoded_features.new_full((len(encoded_features), len(FEATURE_NAMES)), torch.nan)
        predicted[:, self.knowledge_head.columns] = self.knowledge_head.decode(encoded_features)
        return predicted

    def _forward_inference(
        self, images: ImageList, features: dict[str, Tensor], proposals: list[Instances]
    ) -> list[Instances]:
        """Run `detect` with the score threshold and the per-image limit of the output layers."""
        detections = self.detect(
            images.tensor,
            image_sizes_to_tensor(images.image_sizes, images.device),
            features,
            BatchedProposals.from_instances(proposals),
            self.box_predictor.test_score_thresh,
        )
        results = detections.to_instances(images.image_sizes, with_rotated_boxes=self.rotated_box_head is not None)
        topk = self.box_predictor.test_topk_per_image
        return [instances[:topk] for instances in results] if topk >= 0 else results

    def _forward_knowledge(
        self,
        images: Tensor,
        image_sizes: Tensor,
        features: dict[str, Tensor],
        proposals: BatchedProposals,
        roi_features: Tensor,
    ) -> tuple[Tensor, dict[str, Tensor]]:
        head = self.knowledge_head
        assert head is not None
        region_features = {"target": roi_features}
        if "context" in head.branches:
            context_boxes = scale_boxes(proposals.boxes, head.beta)
            region_features["context"] = self._pool_features(features, proposals.image_indices, context_boxes)
        if head.regress and not self.training:
            return head(region_features)
        targets = self.kernel_targets.compute_features(images, image_sizes, proposals, head.beta, head.target_type)
        return head(region_features, targets)

    def _pool_features(self, features: dict[str, Tensor], image_indices: Tensor, boxes: Tensor) -> Tensor:
        return self.pooler([features[name] for name in self.in_features], image_indices, boxes)

    def _assign_background_classes(self, proposals: Instances, regions: Instances) -> None:
        """Relabel each background proposal that is mostly inside a region with that region's class."""
        if len(regions):
            ioa, region_indices = pairwise_ioa(regions.gt_boxes, proposals.proposal_boxes).max(dim=0)
            in_region = (ioa > _MIN_BACKGROUND_REGION_IOA) & (proposals.gt_classes == self.num_classes)
            proposals.gt_classes = proposals.gt_classes + in_region * (1 + regions.gt_classes[region_indices])


def _pad_proposals(proposals: BatchedProposals, is_cuda: bool) -> BatchedProposals:
    """Append rows of zeros. The result is never empty, because convolutions reject an empty batch."""
    padding = 1
    if is_cuda:
        count = proposals.boxes.shape[0]
        padding = -count % ROI_BATCH_MULTIPLE if count else ROI_BATCH_MULTIPLE
    return BatchedProposals(*(torch.cat([field, field.new_zeros((padding, *field.shape[1:]))]) for field in proposals))
