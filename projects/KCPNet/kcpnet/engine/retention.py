"""Measures against catastrophic forgetting, for fine-tuning on a few scenes."""

import logging
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.evaluation import inference_context
from torch import Tensor, nn

from ..data import Sample
from ..data.synthesis.demo_scenes import generate_scene
from ..errors import DatasetError
from ..inference.dataset_inference import map_distributed, prefetch_samples
from ..inference.predictor import Predictor
from ..structures import Annotations
from .mining import DEFAULT_POLICY, find_hard_examples

logger = logging.getLogger(__name__)

_REHEARSAL_SCENE_COUNT = 64
_PSEUDO_LABEL_SCORE_THRESHOLD = 0.5


def freeze_batch_norm_statistics(model: nn.Module) -> None:
    """Make each BatchNorm layer use its running statistics, even after `model.train()`. Its affine parameters train."""

    def set_evaluation_mode(module: nn.Module, _inputs: object) -> None:
        module.eval()

    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d | nn.SyncBatchNorm):
            module.register_forward_pre_hook(set_evaluation_mode)


def add_rehearsal_samples(cfg: CfgNode, model: nn.Module, samples: list[Sample]) -> tuple[list[Sample], list[float]]:
    """Append generated scenes, whose pseudo-labels are the model's own detections, as one more dataset.

    Args:
        cfg: provides SOLVER.FINE_TUNING.REHEARSAL_FRACTION, the sampling probability of those scenes.
        model: the model before training.
        samples: the training samples.

    Returns:
        All samples, and their DATASETS.SHARES.
    """
    image_counts = np.bincount([sample.dataset_index for sample in samples])
    shares, fraction = np.array(cfg.DATASETS.SHARES or np.sqrt(image_counts)), cfg.SOLVER.FINE_TUNING.REHEARSAL_FRACTION
    rng, generated_samples = np.random.default_rng(0), []
    images = [generate_scene(rng)[0] for _ in range(_REHEARSAL_SCENE_COUNT)]
    with inference_context(model):
        predictor = Predictor.from_model(cfg, model, _PSEUDO_LABEL_SCORE_THRESHOLD, runtime=None)
        for image, detections in zip(images, predictor.predict_images(images), strict=True):
            boxes, rotated_boxes = detections.boxes.astype(np.float32), detections.rotated_boxes.astype(np.float32)
            height, width = image.shape
            annotations = Annotations(boxes, detections.classes, rotated_boxes)
            read = partial(np.copy, image)
            generated_samples.append(
                Sample(Path("generated"), width, height, annotations, read, None, len(image_counts))
            )
    if not any(len(sample.boxes) for sample in samples + generated_samples):
        raise DatasetError("the training split has no boxes, and the model detects none in the generated scenes")
    return samples + generated_samples, [*(shares / shares.sum() * (1 - fraction)).tolist(), fraction]


def mine_all_samples(cfg: CfgNode, model: nn.Module, samples: list[Sample]) -> Tensor:
    """Find the model's errors in every sample, which include all that a user corrected. Every process must call this.

    Returns:
        (N, 6) rows in the format of `Trainer.hard_examples`.
    """

    def mine_shard(shard: list[Sample]) -> Iterator[Tensor]:
        return map(find_hard_examples, shard, predictor.predict_images(prefetch_samples(shard)))

    with inference_context(model):
        predictor = Predictor.from_model(cfg, model, DEFAULT_POLICY.min_severity, runtime=None)
        results = map_distributed(samples, mine_shard, "Mining")
    logger.info(f"Mined {sum(map(len, results))} hard examples from {len(samples)} images with the initial model")
    return torch.cat(
        [torch.column_stack([torch.full((len(rows),), index), rows]) for index, rows in enumerate(results)]
    )
