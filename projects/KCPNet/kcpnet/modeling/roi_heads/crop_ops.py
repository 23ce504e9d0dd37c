"""The cropping and rescoring that the crop verifier and the crop classifier share."""

import torch
from torch import Tensor
from torchvision.ops import roi_align

from .postprocessing import BatchedDetections


def crop_regions(
    images: Tensor, image_indices: Tensor, regions: Tensor, size: tuple[int, int], sampling_ratio: int = 1
) -> Tensor:
    """Resample image regions to a fixed size. Outside an image the value is 0, which is the mean pixel.

    Args:
        images: the detector's normalized (B, C, H, W) input.
        image_indices: (N,) index of each region's image in the batch.
        regions: (N, 4) regions (x0, y0, x1, y1).
        size: the (height, width) of a crop.
        sampling_ratio: the number of bilinear samples per crop pixel and axis.

    Returns:
        float32 (N, C, height, width) crops.
    """
    rois = torch.cat([image_indices[:, None].float(), regions.float()], dim=1)
    return roi_align(images.float(), rois, size, sampling_ratio=sampling_ratio, aligned=True)


def replace_scores(detections: BatchedDetections, scores: Tensor, score_threshold: float | Tensor) -> BatchedDetections:
    """Return the detections whose new (N,) `scores` exceed `score_threshold`, by decreasing score."""
    detections = detections._replace(scores=scores).select(scores.argsort(descending=True))
    return detections.select((detections.scores > score_threshold).nonzero()[:, 0])
