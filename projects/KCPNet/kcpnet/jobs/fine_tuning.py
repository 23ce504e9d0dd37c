"""The defaults of a fine-tuning run without a config file, which depend on the initial model and on the dataset."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from detectron2.config import CfgNode

from ..checkpoint.initial_weights import list_logit_classes
from ..config.nodes import flatten_config, get_value, merge_configs
from ..config.schedule import rescale_schedule
from ..data import Dataset, Sample
from ..data.dataset import concatenate_annotations
from ..data.image_info import get_channel_count
from ..data.statistics import fit_config, infer_image_format
from ..model_file import ModelFile
from .domain import ImagerySummary, detects_most_objects, match_sensor
from .request import RunRequest
from .sources import DataSource, load_run_dataset

# With fewer files, the holdout splits are too small to measure anything, and their corrections would not be learned.
_MIN_HOLDOUT_FILE_COUNT = 10
# A dataset with fewer objects cannot replace the model's own training set, so forgetting is limited.
_MIN_OBJECTS_FOR_FULL_TRAINING = 1000
_STEPS_PER_OBJECT = 2
_CORRECTION_STEP_RANGE = (200, 1000)
_FULL_TRAINING_STEP_RANGE = (500, 4000)
_FULL_TRAINING_LR = 0.0006  # That of the shipped models' last stage.
_FULL_TRAINING_MINING_AT = (0.05, 0.4)
# The product of SOLVER.BASE_LR and SOLVER.MAX_ITER, which bounds how far Muon and AdamW can move a weight.
_CORRECTION_LR_BUDGET = 0.02
_MAX_CORRECTION_LR = 0.0001
_REHEARSAL_FRACTION = 0.5
_CORRECTION_BATCH_SIZE = 2
_CORRECTION_MINING_FRACTION = 0.2
_SCALE_RANGE = (0.5, 3.0)


def _set_defaults(cfg: CfgNode, request: RunRequest, values: Mapping[str, Any]) -> None:
    """Set those of `values`, by dotted key, that the user did not set."""
    cfg.update(merge_configs(cfg, merge_configs(values, exclude=flatten_config(request.override_cfg))))


def _get_training_samples(cfg: CfgNode, dataset: Dataset) -> list[Sample]:
    return dataset.get_samples(*cfg.DATASETS.TRAIN)


def _accepts_channels(model_cfg: CfgNode, channel_count: int) -> bool:
    """Return whether images with `channel_count` channels convert to the model's INPUT.FORMAT."""
    return channel_count in ((len(model_cfg.MODEL.PIXEL_MEAN),) if model_cfg.INPUT.FORMAT == "BANDS" else (1, 3))


def load_fine_tuning_dataset(
    data: DataSource, cfg: CfgNode, request: RunRequest, weights: ModelFile
) -> tuple[Dataset, bool]:
    """Load a dataset with the model's GSD and bands if it is in the model's domain, and otherwise with its own.

    Args:
        data: the dataset directories, or None for `DatasetCatalog`.
        cfg: the complete config. Its INPUT.GSD and INPUT.BANDS are updated.
        request: the user's config, which takes precedence.
        weights: the initial model.

    Returns:
        The dataset, and whether it is in the model's domain.
    """
    imagery, model_input = ImagerySummary.read(data, request.sensor), weights.cfg.INPUT
    is_same_sensor = match_sensor(imagery, weights)
    has_other_gsd = model_input.GSD and cfg.INPUT.GSD not in (0, model_input.GSD)
    all_bands = list(range(1, imagery.band_count + 1))
    has_other_bands = (
        all_bands and not get_value(request.override_cfg, "INPUT.BANDS") and all_bands != model_input.BANDS
    )
    if is_same_sensor is not False and not has_other_gsd and not has_other_bands:
        _set_defaults(cfg, request, {"INPUT.GSD": model_input.GSD} | ({"INPUT.BANDS": all_bands} if all_bands else {}))
        keeps_default_splits = get_value(request.override_cfg, "DATASETS.TEST") is None and not cfg.TEST.EVAL_PERIOD
        record = replace(weights.split, min_holdout_file_count=_MIN_HOLDOUT_FILE_COUNT * keeps_default_splits)
        dataset = load_run_dataset(data, cfg, request, record, training=True)
        samples = _get_training_samples(cfg, dataset)
        if _accepts_channels(weights.cfg, get_channel_count(samples[0].read())) and (
            is_same_sensor or weights.split.find_trained_paths(samples) or detects_most_objects(weights, samples)
        ):
            _set_defaults(cfg, request, {"DATASETS.TEST": tuple(filter(dataset.splits.get, cfg.DATASETS.TEST))})
            return dataset, True
    # Another scene of the same known sensor has the same named bands.
    keeps_bands = imagery.sensor and is_same_sensor is not False
    _set_defaults(cfg, request, {"INPUT.GSD": 0.0} | ({} if keeps_bands else {"INPUT.BANDS": all_bands}))
    return load_run_dataset(data, cfg, request, weights.split, training=True), False


def _keep_input_geometry(cfg: CfgNode, request: RunRequest, weights: ModelFile, samples: list[Sample]) -> None:
    """Keep the model's scale and anchors, and raise INPUT.LONGEST_BOX if the data has longer objects."""
    model_input = weights.cfg.INPUT
    _set_defaults(cfg, request, {"INPUT.SCALE": model_input.SCALE})
    if any(len(sample.boxes) for sample in samples):
        fit_config(cfg, samples)
    # The mosaic grid that fits a few objects need not fit those that the model was trained on.
    tile_count = cfg.INPUT.MOSAIC.TILES or model_input.MOSAIC.TILES
    longest_box = max(cfg.INPUT.LONGEST_BOX, model_input.LONGEST_BOX)
    tile_count = min(tile_count, model_input.MOSAIC.TILES or tile_count)
    _set_defaults(cfg, request, {"INPUT.LONGEST_BOX": longest_box, "INPUT.MOSAIC.TILES": tile_count})


def _match_object_scale(object_sizes: np.ndarray, anchor_sizes: np.ndarray) -> float:
    """Return the scale that gives the median object the size of the model's median anchor. Sizes are in pixels.

    Downscaling stops when a tenth of the objects is smaller than the smallest anchor.
    """
    min_scale = min(anchor_sizes.min() / np.percentile(object_sizes, 10), 1)
    scale = max(np.median(anchor_sizes) / np.median(object_sizes), min_scale)
    return float(np.clip(round(4 * scale) / 4, *_SCALE_RANGE))


def _fit_to_new_sensor(cfg: CfgNode, request: RunRequest, weights: ModelFile, samples: list[Sample]) -> None:
    """Fit the image format, the scale and the anchors to `samples`."""
    image_format = get_value(request.override_cfg, "INPUT.FORMAT") or infer_image_format(samples)
    gains_color = (weights.cfg.INPUT.FORMAT, image_format) == ("L", "RGB")
    if gains_color or not _accepts_channels(weights.cfg, get_channel_count(samples[0].read())):
        _set_defaults(cfg, request, {"INPUT.FORMAT": image_format, "MODEL.PIXEL_MEAN": [], "MODEL.PIXEL_STD": []})
    model_anchors, max_scale = weights.cfg.MODEL.ANCHOR_GENERATOR.SIZES, 1.0
    if len(model_anchors) == 1 and cfg.MODEL.PROPOSAL_GENERATOR.NAME == "DenseRPN":
        _set_defaults(cfg, request, {"MODEL.ANCHOR_GENERATOR.SIZES": []})
    if len(sizes := concatenate_annotations(samples).sizes):
        max_scale = _match_object_scale(np.sqrt(sizes.prod(axis=1)), np.concatenate(model_anchors))
    fit_config(cfg, samples, max_scale, anchor_count=len(model_anchors[0]))


def _set_schedule(cfg: CfgNode, request: RunRequest, object_count: int, step_range: tuple[int, int]) -> None:
    if get_value(request.override_cfg, "SOLVER.MAX_ITER") is None:
        max_iter = int(np.clip(round(_STEPS_PER_OBJECT * object_count, -2), *step_range))
        _set_defaults(cfg, request, flatten_config(rescale_schedule(cfg, max_iter)))


def _limit_forgetting(cfg: CfgNode, request: RunRequest) -> None:
    """Freeze the BatchNorm statistics, lower the learning rate, distill, and rehearse on generated scenes."""
    values: dict[str, Any] = {"SOLVER.FINE_TUNING.FREEZE_BN_STATISTICS": True}
    has_quality_head = cfg.MODEL.ROI_HEADS.NAME == "KnowledgeROIHeads" and cfg.MODEL.QUALITY.ENABLED
    if cfg.MODEL.META_ARCHITECTURE == "KCPNet" and has_quality_head and not cfg.SOLVER.TEACHER.WEIGHTS:
        values["SOLVER.FINE_TUNING.DISTILL"] = True
    if cfg.SOLVER.OPTIMIZER != "SGD":
        values["SOLVER.BASE_LR"] = round(min(_CORRECTION_LR_BUDGET / cfg.SOLVER.MAX_ITER, _MAX_CORRECTION_LR), 8)
    if cfg.INPUT.MOSAIC.SIZE and not cfg.INPUT.MIN_SIZE_TEST:
        values |= {"SOLVER.FINE_TUNING.MINE_FIRST": True, "INPUT.MINING.AT": []}
        values |= {"INPUT.MINING.FRACTION": _CORRECTION_MINING_FRACTION, "SOLVER.IMS_PER_BATCH": _CORRECTION_BATCH_SIZE}
        if cfg.INPUT.FORMAT != "BANDS" and cfg.MODEL.ROI_HEADS.NUM_CLASSES == 1:
            values["SOLVER.FINE_TUNING.REHEARSAL_FRACTION"] = _REHEARSAL_FRACTION
    _set_defaults(cfg, request, values)


def fit_fine_tuning_config(
    cfg: CfgNode, request: RunRequest, weights: ModelFile, dataset: Dataset, is_in_domain: bool
) -> None:
    """Derive the input geometry, the schedule and the regularization. The user's values take precedence.

    Args:
        cfg: the complete config, which is modified in place.
        request: the user's config.
        weights: the initial model.
        dataset: the first result of `load_fine_tuning_dataset`.
        is_in_domain: its second result.
    """
    samples = _get_training_samples(cfg, dataset)
    (_keep_input_geometry if is_in_domain else _fit_to_new_sensor)(cfg, request, weights, samples)
    object_count = sum(len(sample.boxes) for sample in samples)
    has_new_classes = not set(list_logit_classes(dataset.class_names, cfg, weights)) <= {None, *weights.all_class_names}
    if is_in_domain and not has_new_classes and object_count < _MIN_OBJECTS_FOR_FULL_TRAINING:
        _set_schedule(cfg, request, object_count, _CORRECTION_STEP_RANGE)
        _limit_forgetting(cfg, request)
        return
    _set_schedule(cfg, request, object_count, _FULL_TRAINING_STEP_RANGE)
    if weights.cfg.SOLVER.FINE_TUNING.FREEZE_BN_STATISTICS and cfg.SOLVER.OPTIMIZER != "SGD":
        # The initial model's config has the values of `_limit_forgetting`.
        values: dict[str, Any] = {"SOLVER.BASE_LR": _FULL_TRAINING_LR}
        if weights.cfg.SOLVER.FINE_TUNING.MINE_FIRST:
            values["INPUT.MINING.AT"] = list(_FULL_TRAINING_MINING_AT)
        _set_defaults(cfg, request, values)
