"""`DetectionNetwork` with fixed shapes and without host-device synchronization, for capture in a CUDA graph."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..box_ops import gather_rows, get_box_sizes
from ..padded_ops import padded_nms, select_top
from ..proposal_generator.dense_rpn import DenseRPN
from ..proposal_generator.proposal_utils import BatchedProposals, decode_anchors, generate_anchors, run_rpn_head
from ..roi_heads import KnowledgeROIHeads
from ..roi_heads.padded_postprocessing import PaddedDetections, postprocess_padded
from ..roi_heads.postprocessing import ScoredProposals
from .detection_network import DetectionNetwork

_MAX_SMALL_IMAGE_PIXELS = 512 * 512
_MAX_TILE_PIXELS = 1024 * 1024


class Capacities(NamedTuple):
    """The number of rows per image at each stage. The defaults suit a tile of 1024 × 1024 pixels.

    Attributes:
        anchors: for the anchors above MODEL.RPN.LEAST_OBJECTNESS.
        proposals: for the proposals after NMS, which is the number of RoIs that the heads process.
        detections: for the detections after axis-aligned NMS.
        crops: for the detections that the crop verifier rescores.
    """

    anchors: int = 1024
    proposals: int = 640
    detections: int = 192
    crops: int = 48

    @classmethod
    def for_image_size(cls, height: int, width: int) -> "Capacities":
        """Return the default capacities, halved for a small image and doubled for one that is larger than a tile."""
        area = height * width
        return cls().scale(0.5 if area <= _MAX_SMALL_IMAGE_PIXELS else 1 if area <= _MAX_TILE_PIXELS else 2)

    def scale(self, factor: float) -> "Capacities":
        """Multiply each capacity by `factor`."""
        return Capacities(*(round(capacity * factor) for capacity in self))


def get_fixed_shape_unsupported_reason(model: Any) -> str | None:
    """Return the reason why `FixedShapeNetwork` cannot run an R-CNN, or None if it can."""
    heads = model.roi_heads
    if not isinstance(model.proposal_generator, DenseRPN) or not isinstance(heads, KnowledgeROIHeads):
        return "it needs DenseRPN and KnowledgeROIHeads"
    if len(heads.in_features) > 1:
        return "MODEL.ROI_HEADS.IN_FEATURES has several levels, whose RoI counts depend on the data"
    if heads.knowledge_head is not None and not heads.knowledge_head.regress:
        return "MODEL.KNOWLEDGE.REGRESS is False, so the model needs the native feature operator"
    if heads.crop_classifier is not None:
        return "the crop classifier (MODEL.CROPS.NAME) has no fixed-shape form"
    return None


def _has_non_finite_values(tensors: list[Tensor], image_count: int) -> Tensor:
    """Return a bool (B,) flag per image, for tensors whose first axis has the same number of rows for each image."""
    grouped = [tensor.unflatten(0, (image_count, -1)) for tensor in tensors]
    sums = [tensor.sum(dim=tuple(range(1, tensor.ndim)), dtype=torch.float32) for tensor in grouped]
    return ~torch.stack(sums).sum(dim=0).isfinite()


def _get_image_indices(rows: Tensor) -> Tensor:
    """Return the int64 (B, N) image index of each of (B, N) `rows`."""
    return torch.arange(rows.shape[0], device=rows.device)[:, None].expand_as(rows)


class FixedShapeNetwork(nn.Module):
    """Gives the detections of `DetectionNetwork` for every image whose `has_overflow` flag is False.

    Args:
        network: its model must pass `get_fixed_shape_unsupported_reason`. If it is a float16 result of
            `copy_for_inference`, the RoI heads run under float16 autocast.
        height: the padded height of the input.
        width: the padded width of the input.
        capacities: defaults to `Capacities.for_image_size`.
    """

    anchors: Tensor
    level_ids: Tensor

    def __init__(
        self, network: DetectionNetwork, height: int, width: int, capacities: Capacities | None = None
    ) -> None:
        super().__init__()
        self.network = network
        self.capacities = capacities or Capacities.for_image_size(height, width)
        model = network.model
        self.dtype = next(model.proposal_generator.rpn_head.parameters()).dtype
        # The anchors are created here, because Detectron2's main branch copies them from the host.
        empty_features = {
            name: model.pixel_mean.new_empty((0, 0, height // shape.stride, width // shape.stride))
            for name, shape in model.backbone.output_shape().items()
        }
        levels = generate_anchors(model.proposal_generator, empty_features)
        level_ids = [torch.full_like(level[:, 0], index, dtype=torch.int64) for index, level in enumerate(levels)]
        self.register_buffer("anchors", torch.cat(levels), persistent=False)
        self.register_buffer("level_ids", torch.cat(level_ids), persistent=False)

    def forward(self, pixels: Tensor, image_sizes: Tensor, score_threshold: float | Tensor) -> PaddedDetections:
        """Detect objects in a padded batch. The arguments are those of `DetectionNetwork.forward`."""
        heads, image_count = self.network.model.roi_heads, pixels.shape[0]
        images = self.network.normalize(pixels)
        features = self.network.extract_features(images.to(self.dtype))
        proposals, is_proposal, has_rpn_overflow = self._generate_proposals(features, image_sizes)
        with self._autocast():
            boxes, scores, *encoded = heads.score_proposals(images, image_sizes, features, proposals)
        has_non_finite = _has_non_finite_values([*features.values(), boxes, scores, *encoded], image_count)
        scored = ScoredProposals(proposals.image_indices, boxes, scores * is_proposal[:, None], *encoded)
        verifier = heads.verifier
        min_score = score_threshold if verifier is None else verifier.get_candidate_threshold(score_threshold)
        detections = postprocess_padded(
            scored, image_sizes, min_score, heads.iou_thresholds, self.capacities.detections
        )
        if verifier is not None:
            detections = self._verify_detections(images, detections).select_above(score_threshold)
        return detections._replace(has_overflow=detections.has_overflow | has_rpn_overflow | has_non_finite)

    def _autocast(self) -> torch.autocast:
        # A graph must not read weights from autocast's cache, which is freed after the capture.
        is_half = self.dtype == torch.float16
        return torch.autocast(self.anchors.device.type, torch.float16, enabled=is_half, cache_enabled=False)

    def _verify_detections(self, images: Tensor, detections: PaddedDetections) -> PaddedDetections:
        """Replace the scores of the uncertain detections with those of the crop verifier."""
        verifier = self.network.model.roi_heads.verifier
        is_uncertain = detections.is_valid & verifier.is_uncertain(detections.scores)
        indices, is_crop, has_excess_crops = select_top(detections.scores, is_uncertain, self.capacities.crops)
        boxes = gather_rows(detections.boxes, indices).nan_to_num(0, 0, 0)
        scores, classes = detections.scores.gather(1, indices), detections.classes.gather(1, indices)
        with self._autocast():
            fields = (field.flatten(0, 1) for field in (_get_image_indices(indices), boxes, scores, classes))
            new_scores = verifier.rescore(images, *fields).view_as(scores).where(is_crop, scores)
        has_overflow = detections.has_overflow | has_excess_crops | ~new_scores.sum(dim=1).isfinite()
        return detections._replace(scores=detections.scores.scatter(1, indices, new_scores), has_overflow=has_overflow)

    def _generate_proposals(
        self, features: dict[str, Tensor], image_sizes: Tensor
    ) -> tuple[BatchedProposals, Tensor, Tensor]:
        """Apply `find_top_proposals`.

        Returns:
            R consecutive proposals per image, the (B · R,) mask of those that are not padding, and (B,) overflow flags.
        """
        rpn, image_count = self.network.model.proposal_generator, image_sizes.shape[0]
        logits, deltas = (torch.cat(levels, dim=1) for levels in run_rpn_head(rpn, features))
        has_non_finite = _has_non_finite_values([logits, deltas], image_count)

        indices, is_valid, has_excess_anchors = select_top(logits, logits >= rpn.min_logit, self.capacities.anchors)
        candidate_sizes = image_sizes[:, None].expand(-1, indices.shape[1], -1).flatten(0, 1)
        boxes = decode_anchors(
            rpn, gather_rows(deltas, indices).flatten(0, 1), self.anchors[indices.flatten()], candidate_sizes
        ).unflatten(0, indices.shape)
        logits = logits.gather(1, indices)
        is_valid = is_valid & (get_box_sizes(boxes).amin(dim=2) > rpn.min_box_size)
        keep, has_long_chain = padded_nms(boxes, self.level_ids[indices], is_valid, rpn.nms_thresh)

        indices, is_valid, has_excess_proposals = select_top(logits, keep, self.capacities.proposals)
        # RoIAlign computes addresses from the coordinates, so they must be finite also after a float16 overflow.
        is_valid = is_valid & ~has_non_finite[:, None]
        boxes = gather_rows(boxes, indices).where(is_valid[..., None], 0)
        image_indices = _get_image_indices(indices)
        proposals = BatchedProposals(image_indices.flatten(), boxes.flatten(0, 1), logits.gather(1, indices).flatten())
        has_overflow = has_non_finite | has_excess_anchors | has_long_chain | has_excess_proposals
        return proposals, is_valid.flatten(), has_overflow
