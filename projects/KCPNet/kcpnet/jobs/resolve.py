"""Resolution of a request, initial weights and a dataset into one frozen config."""

from dataclasses import dataclass, replace
from pathlib import Path

import torch
from detectron2.config import CfgNode
from detectron2.engine import DefaultTrainer

from ..checkpoint.detectron2_weights import is_detectron2_file, load_detectron2_weights
from ..checkpoint.header import MODEL_FILENAME, resolve_model_path
from ..checkpoint.training_checkpoint import Checkpoint, find_last_checkpoint, load_checkpoint, load_weights
from ..config.loading import build_config, get_default_config, merge_config_files, read_config_files
from ..config.nodes import get_value, merge_configs
from ..config.schedule import rescale_schedule
from ..config.unused_keys import UNSUPPORTED_KEYS
from ..data import Dataset
from ..data.statistics import fit_config
from ..errors import ConfigError, DatasetError, ModelError
from ..model_file import ModelFile, build_model_without_weights
from ..ops.native import CUDA_ARCHITECTURES
from .domain import ImagerySummary
from .fine_tuning import fit_fine_tuning_config, load_fine_tuning_dataset
from .request import RunRequest
from .sources import DEFAULT_SPLITS, DataSource, load_run_dataset, select_evaluation_splits, select_model_for_data

DEFAULT_CONFIG = "kcpnet_nano"


@dataclass(frozen=True)
class ResolvedRun:
    """The inputs of a training or evaluation run.

    Attributes:
        cfg: the complete, frozen config.
        dataset: the data, with all of its splits.
        weights: the model to evaluate or to initialize from, if any.
        checkpoint: the checkpoint to resume from, if any.
    """

    cfg: CfgNode
    dataset: Dataset
    weights: ModelFile | None
    checkpoint: Checkpoint | None = None


def _get_inherited_config(weights: ModelFile) -> CfgNode:
    """Return the model's config without its device, and without the features that only other trainers support."""
    return merge_configs(weights.cfg, exclude={"MODEL.DEVICE", *UNSUPPORTED_KEYS})


def _get_fine_tuning_config(weights: ModelFile) -> CfgNode:
    """Return the inherited config, with the keys that must be derived from the new data reset."""
    cfg = merge_configs(_get_inherited_config(weights), DEFAULT_SPLITS)
    default_solver = get_default_config().SOLVER
    cfg.SOLVER.FINE_TUNING, cfg.SOLVER.VERIFIER = default_solver.FINE_TUNING, default_solver.VERIFIER
    cfg.INPUT.GSD = 0.0
    cfg.INPUT.LONGEST_BOX = 0.0
    cfg.INPUT.MOSAIC.TILES = 0
    if not all(isinstance(band, str) for band in cfg.INPUT.BANDS):  # Only band names are portable between datasets.
        cfg.INPUT.BANDS = []
    if cfg.INPUT.MOSAIC.SIZE:
        cfg.INPUT.SCALE = 0.0
    return cfg


def _scale_to_world_size(cfg: CfgNode, world_size: int) -> CfgNode:
    """Apply Detectron2's linear scaling rule, including to the steps of KCPNet's own keys."""
    if cfg.SOLVER.IMS_PER_BATCH % (cfg.SOLVER.REFERENCE_WORLD_SIZE or 1):
        raise ConfigError("SOLVER.IMS_PER_BATCH must be a multiple of SOLVER.REFERENCE_WORLD_SIZE")
    scaled_cfg = DefaultTrainer.auto_scale_workers(cfg, world_size)
    if scaled_cfg is not cfg:
        scaled_cfg.merge_from_other_cfg(rescale_schedule(cfg, max(scaled_cfg.SOLVER.MAX_ITER, 1)))
    return scaled_cfg


def _check_trainable(cfg: CfgNode, *, is_resumed: bool) -> None:
    """Reject configs that would otherwise fail only during training, or silently."""
    model, solver = cfg.MODEL, cfg.SOLVER
    uses_extension = model.ROI_HEADS.NAME == "KnowledgeROIHeads" and (model.KNOWLEDGE.ENABLED or model.HULL.ENABLED)
    if uses_extension and torch.device(model.DEVICE).type == "cuda" and not CUDA_ARCHITECTURES:
        raise ConfigError(
            "this config computes its training targets on the GPU, but kcpnet's extension was built without CUDA.\n"
            "Run `make env` in the repository's root. Or put nvcc on PATH and run `KCPNET_CUDA=1 pip install -e .` "
            "there. Or train on the CPU with MODEL.DEVICE cpu."
        )
    if model.CROPS.NAME:
        raise ConfigError("train without MODEL.CROPS.NAME; tools/add_crop_classifier.py adds it to the trained model")
    if not is_resumed and max(solver.MAX_ITER, 2) <= solver.WARMUP_ITERS:
        raise ConfigError(
            f"SOLVER.WARMUP_ITERS is {solver.WARMUP_ITERS}, so the warm-up would not end within the "
            f"{solver.MAX_ITER} steps of SOLVER.MAX_ITER"
        )


def _set_classes(cfg: CfgNode, dataset: Dataset) -> None:
    model = cfg.MODEL
    model.ROI_HEADS.NUM_CLASSES = len(dataset.class_names)
    model.BACKGROUND_CLASSES = list(dataset.background_samples)
    if model.BACKGROUND_CLASSES and model.ROI_HEADS.NAME != "KnowledgeROIHeads":
        raise ConfigError(
            f"{model.ROI_HEADS.NAME} cannot learn the background classes {model.BACKGROUND_CLASSES}. "
            "Use MODEL.ROI_HEADS.NAME KnowledgeROIHeads, or pass those images with --ship-free."
        )
    if model.BACKGROUND_CLASSES and model.META_ARCHITECTURE == "GeneralizedRCNN":
        # KCPNet without attention is the same network, and passes the background regions to the RoI heads.
        model.META_ARCHITECTURE = "KCPNet"
        model.ATTENTION.ENABLED = False


def _load_initial_weights(
    request: RunRequest, init: str | Path | None, checkpoint: Checkpoint | None
) -> tuple[ModelFile | None, CfgNode]:
    """Return the KCPNet model that training starts from, if any, and the run's partial config."""
    if init and get_value(request.override_cfg, "MODEL.WEIGHTS"):
        raise ConfigError("--init and MODEL.WEIGHTS both set the initial weights; use only one")
    if checkpoint:
        return checkpoint.model, request.merge_with_weights(_get_inherited_config(checkpoint.model))
    source = str(init or get_value(request.partial_cfg, "MODEL.WEIGHTS", ""))
    if source and not is_detectron2_file(source):
        if get_value(request.override_cfg, "MODEL.TIMM.WEIGHTS"):
            raise ConfigError(f"MODEL.TIMM.WEIGHTS would have no effect: the backbone's weights come from {source}")
        weights = load_weights(source)
        return weights, request.merge_with_weights(_get_fine_tuning_config(weights))
    partial_cfg = request.partial_cfg
    if not request.config_files:
        partial_cfg = merge_config_files(read_config_files(DEFAULT_CONFIG), request.override_cfg)
    return None, merge_configs(partial_cfg, {"MODEL.WEIGHTS": source})


def resolve_training(
    data: DataSource,
    request: RunRequest,
    init: str | Path | None = None,
    checkpoint_path: Path | None = None,
    world_size: int = 1,
) -> ResolvedRun:
    """Resolve a training run.

    Args:
        data: the dataset directories, or None for `DatasetCatalog`.
        request: the user's config.
        init: the weights to fine-tune. The default is `MODEL.WEIGHTS`.
        checkpoint_path: the checkpoint to resume from. It takes precedence over `init`.
        world_size: the total number of training processes.
    """
    checkpoint = load_checkpoint(checkpoint_path) if checkpoint_path else None
    weights, partial_cfg = _load_initial_weights(request, init, checkpoint)
    cfg = build_config(DEFAULT_SPLITS, partial_cfg)
    request.check_unused_keys(cfg)
    _check_trainable(cfg, is_resumed=bool(checkpoint))
    if cfg.SOLVER.FINE_TUNING.VERIFIER_ONLY and (checkpoint or not weights or not cfg.MODEL.VERIFIER.ENABLED):
        raise ConfigError(
            "SOLVER.FINE_TUNING.VERIFIER_ONLY needs --init, MODEL.VERIFIER.ENABLED True and no checkpoint to resume"
        )
    if not cfg.MODEL.PIXEL_MEAN and not request.sets_key("MODEL.PIXEL_STD"):
        cfg.MODEL.PIXEL_STD = []  # A default deviation belongs to the default mean.

    derives_defaults = not checkpoint and not request.config_files
    is_in_domain = False
    if weights and derives_defaults:
        dataset, is_in_domain = load_fine_tuning_dataset(data, cfg, request, weights)
    else:
        split_record = replace(weights.split, is_resumed=bool(checkpoint)) if weights else None
        dataset = load_run_dataset(data, cfg, request, split_record, training=True)
    if first_names := [name for name in cfg.DATASETS.CLASS_ORDER if name in dataset.class_names]:
        dataset = dataset.with_classes(list(dict.fromkeys([*first_names, *dataset.class_names])))
    if weights and not dataset.class_names:  # The corrections only removed false positives.
        dataset = dataset.with_classes(weights.class_names)
    class_names = [*dataset.class_names, *dataset.background_samples]
    if checkpoint and checkpoint.model.all_class_names != class_names:
        raise DatasetError(
            f"{checkpoint_path} was trained on the classes {checkpoint.model.all_class_names}, not {class_names}"
        )
    _set_classes(cfg, dataset)
    request.check_class_keys(cfg)
    cfg.INPUT.GSD = dataset.gsd or cfg.INPUT.GSD
    if not checkpoint and get_value(request.override_cfg, "INPUT.SENSOR") is None:
        is_new_domain = weights and derives_defaults and not is_in_domain
        cfg.INPUT.SENSOR = ImagerySummary.read(data, request.sensor).sensor or (
            "" if is_new_domain else cfg.INPUT.SENSOR
        )
    cfg.DATASETS.TEST = select_evaluation_splits(cfg, dataset)
    if cfg.TEST.EVAL_PERIOD and not cfg.DATASETS.TEST:
        dataset.get_samples("val")  # If the split is missing, raise before training starts.
    if weights and derives_defaults:
        fit_fine_tuning_config(cfg, request, weights, dataset, is_in_domain)
        _check_trainable(cfg, is_resumed=False)
    samples = dataset.get_samples(*cfg.DATASETS.TRAIN)
    # Rehearsal supplies ships, so the data needs none if the config is complete.
    is_complete = is_in_domain or checkpoint
    if not (is_complete and cfg.SOLVER.FINE_TUNING.REHEARSAL_FRACTION):
        fit_config(cfg, samples, max(weights.cfg.INPUT.SCALE, 1.0) if weights else 1.0)
    if weights and not checkpoint:
        cfg.SOLVER.FINE_TUNING.SCORE_THRESH = cfg.SOLVER.FINE_TUNING.SCORE_THRESH or weights.score_threshold

    cfg = _scale_to_world_size(cfg, world_size)
    if checkpoint and cfg.SOLVER.REFERENCE_WORLD_SIZE:
        # A different world size changes SOLVER.MAX_ITER. Resume at the same fraction of the schedule.
        previous_world_size = checkpoint.model.cfg.SOLVER.REFERENCE_WORLD_SIZE or world_size
        checkpoint.training["step"] = round(checkpoint.training["step"] * previous_world_size / world_size)
    cfg.freeze()
    return ResolvedRun(cfg, dataset, weights, checkpoint)


def resolve_evaluation(data: DataSource, request: RunRequest) -> ResolvedRun:
    """Resolve an evaluation run.

    The model is `MODEL.WEIGHTS`, or else the run in `OUTPUT_DIR`, or else, if there is no config file, the shipped
    model for the data's sensor.

    Args:
        data: the dataset directories, or None for `DatasetCatalog`.
        request: the user's config.
    """
    directory = request.output_directory
    source = (
        get_value(request.partial_cfg, "MODEL.WEIGHTS")
        or next(directory.glob(MODEL_FILENAME), None)
        or find_last_checkpoint(directory)
    )
    if not source and request.config_files:
        raise ModelError(f"{directory} holds no trained model to evaluate; set MODEL.WEIGHTS")
    if source and is_detectron2_file(str(source)):
        return _resolve_detectron2_evaluation(data, request, str(source))
    path = resolve_model_path(source or select_model_for_data(data, request.sensor))
    weights = load_weights(path)
    inherited_cfg = _get_inherited_config(weights)
    # Without --data, a model is evaluated on the catalog datasets that its own config names.
    if data or not inherited_cfg.DATASETS.TEST:
        inherited_cfg.merge_from_other_cfg(DEFAULT_SPLITS)
    cfg = build_config(DEFAULT_SPLITS, request.merge_with_weights(inherited_cfg))
    request.check_unused_keys(cfg)
    cfg.MODEL.WEIGHTS = str(path)
    cfg.MODEL.ROI_HEADS.NUM_CLASSES = len(weights.class_names)
    request.check_class_keys(cfg)
    dataset = load_run_dataset(data, cfg, request, weights.split, training=False).with_classes(weights.class_names)
    cfg.DATASETS.TEST = select_evaluation_splits(cfg, dataset)
    cfg.freeze()
    return ResolvedRun(cfg, dataset, weights)


def _resolve_detectron2_evaluation(data: DataSource, request: RunRequest, source: str) -> ResolvedRun:
    """Evaluate weights that Detectron2 wrote. The config file defines their network, and the data their classes."""
    if not request.config_files:
        raise ConfigError(f"{source} holds no config; pass the one that it was trained with as --config-file")
    cfg = build_config(DEFAULT_SPLITS, request.partial_cfg, {"MODEL.WEIGHTS": source})
    request.check_unused_keys(cfg)
    dataset = load_run_dataset(data, cfg, request, None, training=False)
    cfg.MODEL.ROI_HEADS.NUM_CLASSES = len(dataset.class_names)
    request.check_class_keys(cfg)
    cfg.DATASETS.TEST = select_evaluation_splits(cfg, dataset)
    cfg.freeze()
    model = build_model_without_weights(cfg)
    load_detectron2_weights(model, source, strict=True)
    state_dict = {name: tensor.cpu() for name, tensor in model.state_dict().items()}
    return ResolvedRun(cfg, dataset, ModelFile(cfg, dataset.class_names, state_dict))
