"""The regression error of the knowledge head, relative to a constant predictor."""

from functools import partial
from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode
from torch import Tensor

from ..data import Sample
from ..errors import ModelError
from ..imagery.preparation import PreprocessedScene, PreprocessingConfig
from ..imagery.resampling import ArrayPixelSource
from ..inference.dataset_inference import map_distributed
from ..inference.inspection import NetworkInspector
from ..inference.runtimes.base import TILE_SIZE
from ..ops import FEATURE_FAMILIES, FEATURE_NAMES
from ..structures import Window

_PROPOSALS_PER_IMAGE = 32


def _compare_features(model: Any, preprocessing: PreprocessingConfig, sample: Sample) -> Tensor:
    """Return the (2, R, F) predicted and computed features of a sample's ground-truth boxes and top proposals."""
    scene = PreprocessedScene(preprocessing, ArrayPixelSource(sample.read()))
    gt_boxes = sample.boxes * scene.scale_factor
    # In a large image, use only one tile around the first object.
    x, y = np.maximum(gt_boxes[0, :2] - TILE_SIZE / 2, 0).astype(int).tolist() if len(gt_boxes) else (0, 0)
    x, y = min(x, max(scene.width - TILE_SIZE, 0)), min(y, max(scene.height - TILE_SIZE, 0))
    inspector = NetworkInspector(model, scene, Window(x, y, TILE_SIZE, TILE_SIZE).expand(0, scene.extent))
    gt_boxes = gt_boxes - np.array([x, y, x, y])
    is_inside = ((gt_boxes >= 0) & (gt_boxes <= TILE_SIZE)).all(axis=1)
    boxes = np.concatenate([gt_boxes[is_inside], inspector.generate_proposals()[:_PROPOSALS_PER_IMAGE]])
    return torch.stack(inspector.compare_features(boxes)) if len(boxes) else torch.empty(2, 0, len(FEATURE_NAMES))


def compute_feature_errors(cfg: CfgNode, model: Any, samples: list[Sample]) -> dict[str, dict[str, float]]:
    """Compare the knowledge head's predictions with the operator's features. Every process must call this.

    The RoIs are each image's ground-truth boxes and top proposals. Each feature's error is divided by that of the best
    constant on the same RoIs: the median for the absolute error, and the mean for the RMS error. A ratio below 1 means
    that the head is better than the constant.

    Args:
        cfg: the model's config.
        model: a KCPNet model.
        samples: the images to evaluate.

    Returns:
        For each feature family, the "absolute" and "rms" ratios, averaged over its features.

    Raises:
        ModelError: if the model has no knowledge head that regresses features.
    """
    head = getattr(model.roi_heads, "knowledge_head", None)
    if head is None or not head.regress:
        raise ModelError("this model predicts no features")
    compare_sample = partial(_compare_features, model, PreprocessingConfig.from_config(cfg))
    results = map_distributed(samples, partial(map, compare_sample), "Features")
    predicted, computed = torch.cat(results, dim=1).double()
    residuals = predicted - computed
    absolute_ratios = residuals.abs().mean(dim=0) / (computed - computed.median(dim=0).values).abs().mean(dim=0)
    rms_ratios = (residuals.square().mean(dim=0) / computed.var(dim=0, correction=0)).sqrt()
    errors = {}
    for family, columns in FEATURE_FAMILIES.items():
        # The ratio is not finite for a feature that the head does not predict, or that is constant.
        if valid := [column for column in columns if absolute_ratios[column].isfinite()]:
            errors[family] = {"absolute": float(absolute_ratios[valid].mean()), "rms": float(rms_ratios[valid].mean())}
    return errors
