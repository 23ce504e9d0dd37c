"""Migration of the stored keys that format version 3 renamed. This module does not import PyTorch."""

from collections.abc import Mapping
from typing import Any, TypeVar

T = TypeVar("T")

# Each table maps the name in format versions 1 and 2 to the current name.
RENAMED_CONFIG_KEYS = {
    "DATASETS.SCENERY": "DATASETS.BACKGROUND_DIR",
    "INPUT.PREPARE_AS": "INPUT.MODEL_FORMAT",
    "INPUT.QUARTER_TURNS": "INPUT.ROTATE_90",
    "INPUT.UPRIGHT_AFTER": "INPUT.GEOMETRIC_AUG_END_FRACTION",
    "MODEL.KNOWLEDGE.JOINED": "MODEL.KNOWLEDGE.CONCAT_TO_CLASSIFIER",
    "MODEL.SCENERY": "MODEL.BACKGROUND_CLASSES",
}
_RENAMED_TRAINING_STATE_KEYS = {"averaged_steps": "ema_steps", "live_model": "raw_model", "mistakes": "hard_examples"}


def migrate_state_dict(state_dict: Mapping[str, T]) -> dict[str, T]:
    """Return a model's `state_dict` of any release under the current parameter names."""
    return {
        name.replace("roi_heads.hull_head.", "roi_heads.rotated_box_head."): value for name, value in state_dict.items()
    }


def migrate_training_state(state: Mapping[str, Any]) -> dict[str, Any]:
    """Return a checkpoint's training state of any release under the current keys."""
    migrated = {_RENAMED_TRAINING_STATE_KEYS.get(key, key): value for key, value in state.items()}
    return migrated | {"raw_model": migrate_state_dict(migrated["raw_model"])}
