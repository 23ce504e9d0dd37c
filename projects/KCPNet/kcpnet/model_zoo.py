"""Packaged configs and trained models, adapted to Detectron2's own predictor, trainer and checkpointer."""

from collections.abc import Sequence
from pathlib import Path

from detectron2.checkpoint import DetectionCheckpointer
from detectron2.config import CfgNode
from detectron2.data import DatasetCatalog
from detectron2.modeling import build_model
from torch import nn

from .checkpoint.header import SHIPPED_MODELS, resolve_model_path
from .config.data_dependent_keys import inherit_data_dependent_keys
from .config.loading import (
    build_config,
    find_config,
    merge_and_rescale,
    merge_config_files,
    parse_overrides,
    read_config_files,
)
from .config.nodes import get_value
from .config.unused_keys import find_keys_unused_by_detectron2, format_unused_key_errors
from .data import Dataset
from .data.catalog import load_catalog
from .data.statistics import fit_config
from .errors import ConfigError, ModelError
from .model_file import ModelFile

__all__ = ["fit_to_data", "get", "get_config", "get_config_file"]

# Detectron2's default of 100 would drop ships in a crowded harbor.
_MAX_DETECTIONS_PER_IMAGE = 100_000
# AdamW and Muon use decoupled weight decay. SGD adds it to the gradient, where their 0.05 would zero the weights.
_MIN_DECOUPLED_WEIGHT_DECAY = 0.01
_SGD_WEIGHT_DECAY = 0.0001


def get_config_file(name: str) -> str:
    """Return the path of a packaged config, such as "kcpnet_r50"."""
    return str(find_config(name))


def get_config(name: str | Path, overrides: Sequence[str] = (), *, trained: bool | None = None) -> CfgNode:
    """Return a config for Detectron2's `DefaultPredictor`, `DefaultTrainer` and `build_model`.

    Args:
        name: a shipped model, a .safetensors model file, a packaged config or a YAML file. A model's config points to
            its weights, downloads nothing, and has its score threshold in `MODEL.ROI_HEADS.SCORE_THRESH_TEST`.
        overrides: `[KEY, VALUE, ...]`, as on the command line. If they set `DATASETS.TRAIN`, an untrained config is
            fitted to that data, and a trained model takes its classes.
        trained: False selects the packaged config of a shipped model, without the weights. True requires weights.

    Raises:
        ConfigError: if an override is invalid or Detectron2's tools would ignore it.
        ModelError: if the model cannot be loaded, or `trained` is True and `name` is not a model.
    """
    if trained and not _is_model(name):
        raise ModelError(f"{name} has no trained weights; the shipped models are {', '.join(SHIPPED_MODELS)}")
    override_cfg = parse_overrides([str(item) if isinstance(item, str | Path) else repr(item) for item in overrides])
    if _is_model(name) and trained is not False:
        partial_cfg = merge_and_rescale(_load_model_config(name), override_cfg)
    else:
        partial_cfg = merge_config_files(read_config_files(name), override_cfg)

    weights = get_value(partial_cfg, "MODEL.WEIGHTS", "")
    if _is_model(weights):
        weights_cfg = _load_model_config(weights)
        cfg = build_config(
            {"MODEL.ROI_HEADS.NUM_CLASSES": weights_cfg.MODEL.ROI_HEADS.NUM_CLASSES},
            inherit_data_dependent_keys(partial_cfg, weights_cfg),
            {"MODEL.WEIGHTS": weights_cfg.MODEL.WEIGHTS, "MODEL.TIMM.PRETRAINED": False},
        )
    else:
        cfg = build_config(partial_cfg)
    if errors := format_unused_key_errors(find_keys_unused_by_detectron2(cfg, override_cfg)):
        raise ConfigError("\n".join(errors))

    for key in ("TRAIN", "TEST"):
        # A packaged config names the splits of a --data directory, and a model names its original training data.
        registered = [dataset for dataset in cfg.DATASETS[key] if dataset in DatasetCatalog and not _is_model(name)]
        cfg.DATASETS[key] = tuple(get_value(override_cfg, f"DATASETS.{key}", registered))
    if cfg.DATASETS.TRAIN and _is_model(weights):
        _set_classes(cfg, load_catalog(cfg.DATASETS.TRAIN))
        # `DefaultTrainer` cannot fine-tune the verifier, which would reject objects that only the new data has.
        cfg.MODEL.VERIFIER.ENABLED = get_value(override_cfg, "MODEL.VERIFIER.ENABLED", False)
    elif cfg.DATASETS.TRAIN:
        fit_to_data(cfg)
    _adapt_to_default_trainer(cfg)
    cfg.SOLVER.WEIGHT_DECAY = get_value(override_cfg, "SOLVER.WEIGHT_DECAY", cfg.SOLVER.WEIGHT_DECAY)
    return cfg


def get(config_path: str | Path, trained: bool = False, device: str | None = None) -> nn.Module:
    """Build a model by name, like `detectron2.model_zoo.get`. It is in training mode.

    Args:
        config_path: a name that `get_config` takes.
        trained: whether to load the weights of a shipped model or a model file. Otherwise its architecture
            gets random weights. A config's backbone is initialized as the config says.
        device: a PyTorch device name. The default is the GPU if there is one.

    Raises:
        ConfigError: if the config derives values from a dataset. Use `get_config` with `DATASETS.TRAIN` for those.
        ModelError: if `trained` is True and `config_path` is not a model.
    """
    cfg = get_config(config_path, ["MODEL.DEVICE", device] if device else [], trained=trained or None)
    if not trained and _is_model(cfg.MODEL.WEIGHTS):
        cfg.MODEL.WEIGHTS = ""
    model = build_model(cfg)
    DetectionCheckpointer(model).load(cfg.MODEL.WEIGHTS)
    return model


def fit_to_data(cfg: CfgNode) -> None:
    """Complete a config from its training data, so that Detectron2's own tools accept it.

    This sets the classes, and derives the color format, pixel statistics, scale and anchor sizes if they are empty.

    Args:
        cfg: modified in place. `DATASETS.TRAIN` must name datasets in `DatasetCatalog`.
    """
    if not cfg.DATASETS.TRAIN:
        raise ConfigError("set DATASETS.TRAIN to names in DatasetCatalog, such as those of kcpnet.register_dataset")
    dataset = load_catalog(cfg.DATASETS.TRAIN)
    _set_classes(cfg, dataset)
    cfg.INPUT.FORMAT = cfg.INPUT.MODEL_FORMAT or cfg.INPUT.FORMAT
    cfg.INPUT.MODEL_FORMAT = ""
    fit_config(cfg, dataset.get_samples(*cfg.DATASETS.TRAIN))
    _adapt_to_default_trainer(cfg)


def _is_model(name: str | Path) -> bool:
    return str(name) in SHIPPED_MODELS or Path(name).suffix == ".safetensors"


def _load_model_config(name: str | Path) -> CfgNode:
    model_file = ModelFile.load(name)
    cfg = model_file.cfg
    cfg.MODEL.WEIGHTS = str(resolve_model_path(name).resolve())
    cfg.MODEL.TIMM.PRETRAINED = False
    cfg.MODEL.ROI_HEADS.SCORE_THRESH_TEST = model_file.score_threshold
    cfg.TEST.DETECTIONS_PER_IMAGE = _MAX_DETECTIONS_PER_IMAGE
    return cfg


def _set_classes(cfg: CfgNode, dataset: Dataset) -> None:
    cfg.MODEL.ROI_HEADS.NUM_CLASSES = len(dataset.class_names)
    cfg.MODEL.BACKGROUND_CLASSES = list(dataset.background_samples)


def _adapt_to_default_trainer(cfg: CfgNode) -> None:
    """Replace the values that only KCPNet's own data loader and trainer support."""
    model, inputs, solver = cfg.MODEL, cfg.INPUT, cfg.SOLVER
    inputs.MIN_SIZE_TRAIN = tuple(inputs.MIN_SIZE_TRAIN) or (0,)
    if solver.CLIP_GRADIENTS.CLIP_TYPE == "full_model":
        solver.CLIP_GRADIENTS.CLIP_TYPE = "norm"
    if solver.OPTIMIZER != "SGD" and solver.WEIGHT_DECAY >= _MIN_DECOUPLED_WEIGHT_DECAY:
        solver.WEIGHT_DECAY = _SGD_WEIGHT_DECAY
    solver.CHECKPOINT_PERIOD = solver.CHECKPOINT_PERIOD or solver.MAX_ITER
    solver.AMP.ENABLED &= model.DEVICE.startswith("cuda")

    is_fitted = inputs.FORMAT and inputs.SCALE and model.PIXEL_MEAN
    needs_preprocessing = is_fitted and (inputs.FORMAT not in ("RGB", "BGR") or inputs.SCALE != 1 or inputs.DEFOG)
    if needs_preprocessing and not inputs.MODEL_FORMAT:
        if len(model.PIXEL_MEAN) not in (1, 3):
            raise ConfigError(f"Detectron2 reads 3 channels and this model takes {len(model.PIXEL_MEAN)}; use Detector")
        inputs.FORMAT, inputs.MODEL_FORMAT = "BGR", inputs.FORMAT
    if (needs_preprocessing or model.BACKGROUND_CLASSES) and model.META_ARCHITECTURE == "GeneralizedRCNN":
        # KCPNet without attention is the same network, and supports both.
        model.META_ARCHITECTURE = "KCPNet"
        model.ATTENTION.ENABLED = False
