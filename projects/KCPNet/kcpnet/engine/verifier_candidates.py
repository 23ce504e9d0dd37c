"""The crop verifier's training set: a trained detector's candidates in augmented crops of its training images.

A detector has few false positives in the images that it was trained on. New augmentations of those images, centered
on clutter and on hard examples, and a low score threshold give many more per pixel.
"""

import gc
import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.evaluation import inference_context
from detectron2.utils import comm
from torch import Tensor
from torch.nn import functional as F

from ..config.nodes import merge_configs
from ..data.train_loader import TrainLoader
from ..data.transforms.image_cache import TrainingImageCache
from ..data.transforms.mapper import HardExamples, TrainingExample
from ..inference.tiling import round_up
from ..modeling.box_ops import get_box_sizes
from ..modeling.meta_arch import DetectionNetwork
from ..modeling.roi_heads import BatchedDetections
from ..modeling.roi_heads.crop_verifier import extract_crops
from ..structures.iou import box_iou
from ..utils.progress import create_progress_bar

_SCORE_THRESHOLD = 0.01
# The target rises from 0 to 1 between these IoUs, so that a box on part of a ship ranks below a box that fits it.
_TARGET_IOU_RANGE = (0.1, 0.5)
_BOX_JITTER = 0.07  # The standard deviation of a ground-truth box's corners, relative to its size.
_MAX_CANDIDATES = 32_000  # The crops of so many RGB candidates take 0.6 GB.
_MIN_IMAGE_SIZE = 160  # Pixels per side.
_BORDER_PIXELS = 2  # A ship that an image's border truncates can be unlabeled, so boxes this close are dropped.
_CPU_BATCH_SIZE = 16
_GPU_BATCH_SIZE = 128


class Candidates(NamedTuple):
    """N labeled crops.

    Attributes:
        crops: float16 results of `extract_crops`.
        scores: (N,) scores of the detector, which are 1 for ground-truth boxes.
        classes: int64 (N,) predicted class indices.
        targets: (N,) probabilities from 0 for a false positive to 1 for a box that matches an object of its class.
    """

    crops: Tensor
    scores: Tensor
    classes: Tensor
    targets: Tensor

    @property
    def is_positive(self) -> Tensor:
        """The bool (N,) mask of the candidates that count as objects."""
        return self.targets > 0.5


class CandidateBatch(NamedTuple):
    """The candidates in a batch of images.

    Attributes:
        images: the normalized (B, C, H, W) batch.
        detections: N detections and jittered ground-truth boxes.
        targets: (N,) values for `Candidates.targets`.
    """

    images: Tensor
    detections: BatchedDetections
    targets: Tensor


@contextmanager
def disable_verifier(model: Any) -> Iterator[None]:
    """Detach the verifier of an R-CNN with `KnowledgeROIHeads`, so that its scores are the detector's."""
    verifier, model.roi_heads.verifier = model.roi_heads.verifier, None
    try:
        yield
    finally:
        model.roi_heads.verifier = verifier


def compute_targets(detections: BatchedDetections, ground_truth: BatchedDetections) -> Tensor:
    """Return the (N,) `Candidates.targets` of `detections`."""
    is_same_image = detections.image_indices[:, None] == ground_truth.image_indices
    is_same_class = detections.classes[:, None] == ground_truth.classes
    iou = box_iou(detections.boxes[:, None], ground_truth.boxes) * (is_same_image & is_same_class)
    low, high = _TARGET_IOU_RANGE
    return ((F.pad(iou, (0, 1)).amax(dim=1) - low) / (high - low)).clamp(0, 1)


def _stack_ground_truth(examples: list[TrainingExample]) -> BatchedDetections:
    annotations = [example.annotations for example in examples]
    image_indices = torch.arange(len(examples)).repeat_interleave(torch.tensor(list(map(len, annotations))))
    boxes = torch.from_numpy(np.concatenate([each.boxes for each in annotations])).float()
    classes = torch.from_numpy(np.concatenate([each.classes for each in annotations])).long()
    return BatchedDetections.from_axis_aligned(image_indices, boxes, torch.ones(len(boxes)), classes)


@torch.no_grad()
def _find_candidates(network: DetectionNetwork, examples: list[TrainingExample], max_count: int) -> CandidateBatch:
    """Return up to `max_count` random positives and as many top-scoring negatives. The selection runs on the CPU."""
    device = network.model.device
    images = network.normalize(torch.from_numpy(np.stack([example.image for example in examples])).to(device))
    image_size = images.shape[2]
    image_sizes = torch.full((len(examples), 2), image_size, device=device)
    detections = network.detect(images, image_sizes, network.extract_features(images), _SCORE_THRESHOLD)

    ground_truth = _stack_ground_truth(examples)
    jitter = _BOX_JITTER * torch.randn_like(ground_truth.boxes) * get_box_sizes(ground_truth.boxes).repeat(1, 2)
    jittered = ground_truth._replace(boxes=ground_truth.boxes + jitter)
    candidates = BatchedDetections(*(torch.cat([a.cpu(), b]) for a, b in zip(detections, jittered, strict=True)))
    is_inside = (candidates.boxes > _BORDER_PIXELS) & (candidates.boxes < image_size - _BORDER_PIXELS)
    candidates = candidates.select(is_inside.all(dim=1))

    targets = compute_targets(candidates, ground_truth)
    positives, negatives = (targets > 0.5).nonzero()[:, 0], (targets <= 0.5).nonzero()[:, 0]
    positives = positives[torch.randperm(len(positives))]
    negatives = negatives[candidates.scores[negatives].argsort(descending=True)]
    keep = torch.cat([positives[:max_count], negatives[:max_count]])
    selected = BatchedDetections(*(field.to(device) for field in candidates.select(keep)))
    return CandidateBatch(images, selected, targets[keep].to(device))


def iter_candidate_batches(
    cfg: CfgNode,
    model: Any,
    image_cache: TrainingImageCache,
    image_count: int,
    hard_examples: HardExamples | None = None,
) -> Iterator[CandidateBatch]:
    """Run the detector, without its verifier, on this process's share of `image_count` augmented images.

    Args:
        cfg: the resolved config. An image is one tile of a training mosaic, with the same sampling and augmentation.
        model: the trained R-CNN.
        image_cache: the training set.
        image_count: the number of images over all processes.
        hard_examples: the regions around which INPUT.MINING.FRACTION of the images are cropped.
    """
    network, mosaic_cfg = DetectionNetwork(model), cfg.INPUT.MOSAIC
    tile_size = mosaic_cfg.SIZE / mosaic_cfg.TILES if mosaic_cfg.SIZE else 2 * cfg.INPUT.LONGEST_BOX * cfg.INPUT.SCALE
    batch_size = (_CPU_BATCH_SIZE if model.device.type == "cpu" else _GPU_BATCH_SIZE) * comm.get_world_size()
    batch_count = math.ceil(image_count / batch_size)
    loader_values = {
        "INPUT.MOSAIC.SIZE": round_up(max(tile_size, _MIN_IMAGE_SIZE), network.size_divisibility),
        "INPUT.MOSAIC.TILES": 1,
        "INPUT.GEOMETRIC_AUG_END_FRACTION": 1.0,
        "SOLVER.IMS_PER_BATCH": batch_size,
        "SOLVER.MAX_ITER": batch_count,
    }
    loader = TrainLoader(merge_configs(cfg, loader_values), image_cache.samples, image_cache)
    gc.collect()  # A forked worker aborts if its garbage collector frees a CUDA object.
    batches = loader.iter_batches(hard_examples=hard_examples)
    max_count = math.ceil(_MAX_CANDIDATES / (2 * batch_count * comm.get_world_size()))
    progress_bar = create_progress_bar(
        "Mining", iterable=batches, total=batch_count, disable=not comm.is_main_process()
    )
    with inference_context(model), disable_verifier(model):
        for examples in progress_bar:
            yield _find_candidates(network, examples, max_count)


def crop_candidates(batch: CandidateBatch) -> Candidates:
    """Cut the crops of a batch's candidates."""
    detections = batch.detections
    crops = extract_crops(batch.images, detections.image_indices, detections.boxes)
    return Candidates(crops.half(), detections.scores, detections.classes, batch.targets)


def cat_candidates(parts: Iterable[Candidates]) -> Candidates:
    """Concatenate one or more `Candidates`."""
    return Candidates(*map(torch.cat, zip(*parts, strict=True)))


def gather_candidates(candidates: Candidates) -> Candidates:
    """Return the candidates of all processes, on the device of this one's. Every process must call this."""
    if comm.get_world_size() == 1:
        return candidates
    gathered = cat_candidates(comm.all_gather(Candidates(*(field.cpu() for field in candidates))))
    return Candidates(*(field.to(candidates.crops.device) for field in gathered))
