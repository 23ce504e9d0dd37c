"""Converting edits of `Detector.cfg` to overrides, and checking that inference can act on them."""

import copy
import logging
from fnmatch import fnmatchcase
from typing import Any

from detectron2.config import CfgNode

from ..config.loading import validate_config
from ..config.nodes import flatten_config, merge_configs
from ..config.unused_keys import PROPOSAL_LIMIT_KEYS, find_unused_keys, format_unused_key_errors
from ..errors import ConfigError

logger = logging.getLogger(__name__)

# These are fields of `InferenceOptions`, not overrides.
_OPTION_KEYS = ("MODEL.DEVICE", "MODEL.ROI_HEADS.SCORE_THRESH_TEST")
# The keys that inference reads outside the network, so that a change needs no rebuild.
_PREPROCESSING_KEYS = (
    "INPUT.BANDS",
    "INPUT.DEFOG",
    "INPUT.GSD",
    "INPUT.LONGEST_BOX",
    "INPUT.MAX_SIZE_TEST",
    "INPUT.MIN_SIZE_TEST",
    "INPUT.SCALE",
    "INPUT.TONES",
)
# The MODEL keys that only initialization, label assignment, sampling or a loss reads.
_TRAINING_KEY_PATTERNS = (
    "*LOSS*",
    "*_TRAIN",
    "*.BATCH_SIZE_PER_IMAGE",
    "*.IOU_LABELS",
    "*.IOU_THRESHOLDS",
    "*.POSITIVE_FRACTION",
    "*.SMOOTH_L1_BETA",
    "MODEL.ATTENTION.MASK_*",
    "MODEL.BACKBONE.FREEZE_AT",
    "MODEL.BACKGROUND_CLASSES",
    "MODEL.KEYPOINT_ON",
    "MODEL.KNOWLEDGE.DETACH_AFTER",
    "MODEL.KNOWLEDGE.STATISTICS_STEPS",
    "MODEL.KNOWLEDGE.TARGETS",
    "MODEL.LOAD_PROPOSALS",
    "MODEL.MASK_ON",
    "MODEL.QUALITY.L1_WEIGHT",
    "MODEL.ROI_BOX_CASCADE_HEAD.IOUS",
    "MODEL.ROI_BOX_HEAD.TRAIN_ON_PRED_BOXES",
    "MODEL.ROI_HEADS.PROPOSAL_APPEND_GT",
    "MODEL.RPN.BOUNDARY_THRESH",
    "MODEL.TIMM.FROZEN_BN",
    "MODEL.TIMM.PRETRAINED",
    "MODEL.TIMM.WEIGHTS",
)


def find_overrides(cfg: CfgNode, base_cfg: CfgNode) -> dict[str, Any]:
    """Validate an edited config and compare it with the config before the edits.

    Returns:
        The values of `cfg` that differ from `base_cfg`, by dotted key, except the device and the score threshold.

    Raises:
        ConfigError: if `cfg` lacks a key, has an unknown key, or has an invalid value.
    """
    values, base_values = flatten_config(cfg), flatten_config(base_cfg)
    if missing_keys := sorted(base_values.keys() - values.keys()):
        raise ConfigError(
            f"cfg lacks {len(missing_keys)} keys, such as {missing_keys[0]}; edit a clone of Detector.cfg"
        )
    validate_config(cfg)
    if cfg.INPUT.SCALE == 0:
        raise ConfigError("INPUT.SCALE must be positive; only training can derive it from a dataset")
    return {
        key: copy.deepcopy(value)
        for key, value in values.items()
        if key not in _OPTION_KEYS and _to_lists(value) != _to_lists(base_values.get(key))
    }


def select_network_overrides(stored_cfg: CfgNode, overrides: dict[str, Any], model_name: str) -> dict[str, Any]:
    """Check that inference with a model reads every key of `overrides`, and select those that change its network.

    Args:
        stored_cfg: the config in the model file.
        overrides: values by dotted key.
        model_name: the name of the model in messages.

    Returns:
        The overrides that require rebuilding the network.

    Raises:
        ConfigError: if an override has no effect.
    """
    if not overrides:
        return {}
    unused_keys = _find_unused_keys(merge_configs(stored_cfg, overrides), overrides)
    errors = {key: reason for key, reason in unused_keys.items() if key not in PROPOSAL_LIMIT_KEYS}
    if errors:
        raise ConfigError(f"cannot apply cfg to the model {model_name}: {'; '.join(format_unused_key_errors(errors))}")
    for message in format_unused_key_errors(unused_keys):
        logger.warning(message)
    return {key: value for key, value in overrides.items() if key not in _PREPROCESSING_KEYS and key not in unused_keys}


def _find_unused_keys(cfg: CfgNode, overrides: dict[str, Any]) -> dict[str, str]:
    """Map each key of `overrides` that inference does not read under the complete `cfg` to the reason."""
    reasons = {}
    for key, value in overrides.items():
        if key == "MODEL.WEIGHTS":
            reasons[key] = "create a new Detector to load other weights"
        elif key == "MODEL.CROPS.POWER" and not cfg.MODEL.CROPS.NAME:
            reasons[key] = "MODEL.CROPS.NAME is empty"
        elif not _is_inference_key(key):
            reasons[key] = "inference does not read it"
        else:
            reasons |= find_unused_keys(cfg, merge_configs({key: value}))
    return reasons


def _is_inference_key(key: str) -> bool:
    if key.startswith("MODEL."):
        return not any(fnmatchcase(key, pattern) for pattern in _TRAINING_KEY_PATTERNS)
    return key in _PREPROCESSING_KEYS or key == "INPUT.FORMAT"


def _to_lists(value: Any) -> Any:
    """Convert nested tuples to lists, as a round trip through YAML does."""
    return [_to_lists(item) for item in value] if isinstance(value, list | tuple) else value
