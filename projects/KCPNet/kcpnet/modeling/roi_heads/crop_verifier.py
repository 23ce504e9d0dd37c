"""A second stage that rescores each uncertain detection from a crop of the image around it."""

import torch
from detectron2.config import CfgNode
from detectron2.layers import Conv2d
from torch import Tensor, nn
from torch.nn import functional as F

from ..box_ops import get_box_centers, get_box_sizes
from .crop_ops import crop_regions, replace_scores
from .postprocessing import BatchedDetections, map_in_chunks

VERIFIER_STATE_PREFIX = "roi_heads.verifier."

_CROP_SIZE = 48
# Input pixels on each side of a box's longer side. A tile's margin is wider, so a crop does not depend on the tiling.
_CONTEXT_PIXELS = 20
_SAMPLING_RATIO = 2  # The crop of a 100 px ship is downsampled threefold, which would alias with one sample.
# The (output channels, stride) of each 3 × 3 convolution: 7.7 MFLOP per flip of an RGB crop.
_LAYERS = ((16, 2), (32, 2), (32, 1), (48, 2), (48, 1), (64, 2))
_OUTPUT_STRIDE = 16
_CROPS_PER_BATCH = 256
_EPSILON = 1e-6


def extract_crops(images: Tensor, image_indices: Tensor, boxes: Tensor) -> Tensor:
    """Cut a square crop around each box, and append the box's mask as the last channel.

    Args:
        images: the detector's normalized (B, C, H, W) input.
        image_indices: int64 (N,) index of each box's image in the batch.
        boxes: (N, 4) boxes (x0, y0, x1, y1).

    Returns:
        float32 (N, C + 1, 48, 48) crops. The mask is antialiased, so a crop is continuous in its box.
    """
    centers, box_sizes = get_box_centers(boxes.float()), get_box_sizes(boxes.float())
    radii = box_sizes.amax(dim=1, keepdim=True) / 2 + _CONTEXT_PIXELS
    regions = torch.cat([centers - radii, centers + radii], dim=1)
    crops = crop_regions(images, image_indices, regions, (_CROP_SIZE, _CROP_SIZE), _SAMPLING_RATIO)
    distances = (torch.arange(_CROP_SIZE, device=boxes.device) - (_CROP_SIZE - 1) / 2).abs()
    half_sizes = box_sizes / radii * (_CROP_SIZE / 4)  # In crop pixels.
    coverage = (half_sizes[..., None] - distances + 0.5).clamp(0, 1)
    return torch.cat([crops, coverage[:, 1:, :, None] * coverage[:, :1, None, :]], dim=1)


class VerifierNetwork(nn.Module):
    """A small CNN that maps (N, C + 1, 48, 48) results of `extract_crops` to (N, K) logits, one per class."""

    def __init__(self, channel_count: int, class_count: int) -> None:
        super().__init__()
        self.body = nn.Sequential()
        in_channels = channel_count + 1
        for out_channels, stride in _LAYERS:
            norm = nn.BatchNorm2d(out_channels)
            self.body.append(Conv2d(in_channels, out_channels, 3, stride, 1, bias=False, norm=norm, activation=F.relu))
            in_channels = out_channels
        self.linear = nn.Linear(in_channels * (_CROP_SIZE // _OUTPUT_STRIDE) ** 2, class_count)
        nn.init.zeros_(self.linear.weight)
        nn.init.zeros_(self.linear.bias)

    def forward(self, crops: Tensor) -> Tensor:
        """Return the logits."""
        return self.linear(self.body(crops).flatten(1))


class CropVerifier(nn.Module):
    """Blends the detector's score with a `VerifierNetwork`'s, for scores inside MODEL.VERIFIER.SCORE_RANGE.

    The logits are blended on a scale on which that range is (0, 1). The new score therefore stays inside the range,
    increases with the detector's, and equals it at both ends. The detector's optimizer does not update this module;
    `engine.verifier_training` does.

    Attributes:
        score_range: the open interval of the scores that are rescored.
        trained_steps: an int64 scalar, the number of training steps. While it is 0, no score changes.
    """

    trained_steps: Tensor

    def __init__(self, cfg: CfgNode) -> None:
        super().__init__()
        self.score_range: tuple[float, float] = tuple(cfg.MODEL.VERIFIER.SCORE_RANGE)
        self.logit_fraction = cfg.MODEL.VERIFIER.LOGIT_FRACTION
        self.max_logit = cfg.MODEL.VERIFIER.MAX_LOGIT
        with torch.random.fork_rng(devices=[]):  # A seed gives the same detector with and without a verifier.
            self.network = VerifierNetwork(len(cfg.MODEL.PIXEL_MEAN), cfg.MODEL.ROI_HEADS.NUM_CLASSES)
        self.register_buffer("trained_steps", torch.tensor(0))
        self.requires_grad_(False)

    def get_candidate_threshold(self, score_threshold: float | Tensor) -> float | Tensor:
        """Return the detector's threshold that keeps every candidate whose new score can exceed `score_threshold`."""
        if isinstance(score_threshold, Tensor):
            return score_threshold.clamp(max=self.score_range[0])
        return min(score_threshold, self.score_range[0])

    def is_uncertain(self, scores: Tensor) -> Tensor:
        """Return the bool (N,) mask of the scores that are rescored."""
        return (scores > self.score_range[0]) & (scores < self.score_range[1]) & (self.trained_steps > 0)

    def blend_scores(self, scores: Tensor, logits: Tensor) -> Tensor:
        """Combine the detector's (N,) `scores` with the network's (N,) `logits`."""
        low, high = self.score_range
        relative_scores = ((scores - low) / (high - low)).clamp(_EPSILON, 1 - _EPSILON)
        detector_logits = (relative_scores / (1 - relative_scores)).log()
        blended_logits = detector_logits + self.logit_fraction * (logits.clamp(max=self.max_logit) - detector_logits)
        return torch.where(self.is_uncertain(scores), low + (high - low) * blended_logits.sigmoid(), scores)

    def rescore(self, images: Tensor, image_indices: Tensor, boxes: Tensor, scores: Tensor, classes: Tensor) -> Tensor:
        """Return the float32 (N,) new scores, with static shapes and no synchronization. Every row is cropped.

        Args:
            images: the detector's normalized (B, C, H, W) input.
            image_indices: int64 (N,) index of each detection's image in the batch. N must be at least 1.
            boxes: (N, 4) boxes (x0, y0, x1, y1).
            scores: (N,) scores of the detector.
            classes: int64 (N,) class indices.
        """
        logits = self.network(stack_flips(extract_crops(images, image_indices, boxes)))
        return self.blend_scores(scores.float(), average_flips(logits).gather(1, classes[:, None])[:, 0])

    def forward(
        self, images: Tensor, detections: BatchedDetections, score_threshold: float | Tensor
    ) -> BatchedDetections:
        """Rescore the uncertain detections, and crop no others.

        Args:
            images: the detector's normalized (B, C, H, W) input.
            detections: the detector's output at `get_candidate_threshold(score_threshold)`.
            score_threshold: applies to the new scores.

        Returns:
            The detections above the threshold, by decreasing score.
        """
        indices = self.is_uncertain(detections.scores).nonzero()[:, 0]
        uncertain = detections.select(indices)

        def rescore_rows(rows: slice) -> list[Tensor]:
            fields = uncertain.select(rows)[:4]
            count = fields[0].shape[0]
            # Convolutions reject an empty batch, and cuDNN builds an execution plan for each new batch size.
            padding = _CROPS_PER_BATCH - count if images.is_cuda else 1
            padded = (F.pad(field, (0, 0) * (field.ndim - 1) + (0, padding)) for field in fields)
            return [self.rescore(images, *padded)[:count]]

        (scores,) = map_in_chunks(rescore_rows, indices.shape[0], lambda: _CROPS_PER_BATCH)
        return replace_scores(detections, detections.scores.float().scatter(0, indices, scores), score_threshold)


def stack_flips(crops: Tensor) -> Tensor:
    """Return the (4 N, C, H, W) horizontal and vertical flips of (N, C, H, W) crops."""
    crops = torch.cat([crops, crops.flip(2)])
    return torch.cat([crops, crops.flip(3)])


def average_flips(logits: Tensor) -> Tensor:
    """Return the float32 (N, K) means of the (4 N, K) logits of `stack_flips`, which are invariant to those flips."""
    return logits.float().reshape(4, -1, logits.shape[1]).mean(dim=0)
