"""Model files: safetensors files that include their config and class names. Loading one runs no code."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from detectron2.config import CfgNode, get_cfg
from detectron2.modeling import build_model
from torch import Tensor, nn

from . import modeling  # noqa: F401  (registers the components that a stored config names)
from .checkpoint.header import (
    METADATA_KEY,
    SHIPPED_MODELS,
    read_model_metadata,
    resolve_model_path,
    wrap_model_read_errors,
)
from .config.loading import LOCAL_KEYS, load_stored_config
from .config.renamed_keys import migrate_state_dict
from .data.split_record import SplitRecord
from .errors import ConfigError, ModelError, wrap_errors
from .modeling.roi_heads.crop_verifier import VERIFIER_STATE_PREFIX
from .utils.files import atomic_write

FORMAT_VERSION = 3
SHIPPED_MODEL = SHIPPED_MODELS["infrared"]
_MAX_REPORTED_MISMATCHES = 4


def diff_config(cfg: CfgNode, reference: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return the values of `cfg` that differ from `reference` as nested dicts, without the `LOCAL_KEYS`.

    Args:
        cfg: a config, or a section of one.
        reference: the config to compare with. A key that it lacks counts as different.
        prefix: the dotted path of the section, such as "MODEL.".
    """
    difference = {}
    for key, value in cfg.items():
        if isinstance(value, CfgNode):
            if section_difference := diff_config(value, reference.get(key, {}), f"{prefix}{key}."):
                difference[key] = section_difference
        elif prefix + key not in LOCAL_KEYS and (key not in reference or value != reference[key]):
            difference[key] = value
    return difference


def build_model_checked(cfg: CfgNode) -> Any:
    """Call Detectron2's `build_model`, and convert its exceptions to `ConfigError`."""
    with wrap_errors("cannot build a model from the config's MODEL keys", ConfigError):
        return build_model(cfg)


def build_model_without_weights(cfg: CfgNode) -> Any:
    """Build a randomly initialized model, without downloading the pretrained backbone."""
    cfg = cfg.clone()
    cfg.defrost()
    cfg.MODEL.TIMM.PRETRAINED = False
    return build_model_checked(cfg)


def remove_verifier(state_dict: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return `state_dict` without the tensors of the crop verifier."""
    return {name: tensor for name, tensor in state_dict.items() if not name.startswith(VERIFIER_STATE_PREFIX)}


def load_state_dict_strict(model: nn.Module, state_dict: dict[str, Tensor], source: object) -> None:
    """Load all of `state_dict` into `model`, or nothing.

    The verifier is optional on either side, so MODEL.VERIFIER.ENABLED can differ from the value in training.

    Args:
        model: modified only if every name and shape matches.
        state_dict: the tensors by name.
        source: names the weights in the error message.

    Raises:
        ModelError: if a tensor is missing, is unexpected or has another shape.
    """
    expected = model.state_dict()
    if not all(any(name.startswith(VERIFIER_STATE_PREFIX) for name in names) for names in (expected, state_dict)):
        model_verifier = {name: tensor for name, tensor in expected.items() if name.startswith(VERIFIER_STATE_PREFIX)}
        state_dict = remove_verifier(state_dict) | model_verifier
    # Some versions of Detectron2 store num_batches_tracked for frozen BN layers.
    state_dict = {
        name: tensor for name, tensor in state_dict.items() if name in expected or "num_batches_tracked" not in name
    }
    mismatches = [f"{name} is missing" for name in expected if name not in state_dict]
    mismatches += [f"{name} is unexpected" for name in state_dict if name not in expected]
    mismatches += [
        f"{name} has shape {list(state_dict[name].shape)} instead of {list(tensor.shape)}"
        for name, tensor in expected.items()
        if name in state_dict and state_dict[name].shape != tensor.shape
    ]
    if mismatches:
        summary = "; ".join(mismatches[:_MAX_REPORTED_MISMATCHES])
        raise ModelError(
            f"{source} does not fit the configured model: {summary} ({len(mismatches)} in total).\n"
            "Use the config and classes that it was trained with, or fine-tune it with `kcpnet train --init`."
        )
    model.load_state_dict(state_dict)


@dataclass
class ModelFile:
    """A trained model, with everything that inference needs.

    Attributes:
        cfg: the complete config.
        class_names: the foreground classes, in the order of their indices.
        state: the model's state dict.
        score_threshold: the default minimum score of a detection.
        split: the images that the model was trained on, and those that were held out.
    """

    cfg: CfgNode
    class_names: list[str]
    state: dict[str, Tensor]
    score_threshold: float = 0.5
    split: SplitRecord = field(default_factory=SplitRecord)

    @property
    def all_class_names(self) -> list[str]:
        """The foreground classes, followed by the background classes."""
        return [*self.class_names, *self.cfg.MODEL.BACKGROUND_CLASSES]

    @property
    def is_finite(self) -> bool:
        """Whether no weight is NaN or infinite."""
        return all(tensor.isfinite().all() for tensor in self.state.values())

    def build(self) -> Any:
        """Build the model with its weights, in evaluation mode and channels-last memory format."""
        model = build_model_without_weights(self.cfg)
        load_state_dict_strict(model, self.state, "the model file")
        return model.to(memory_format=torch.channels_last).eval()

    def to_metadata(self) -> dict[str, Any]:
        """Return everything except the tensors, as JSON-serializable values."""
        return {
            "format_version": FORMAT_VERSION,
            "config": diff_config(self.cfg, get_cfg()),
            "class_names": self.class_names,
            "score_threshold": self.score_threshold,
            "split": self.split.encode(),
        }

    def to_bytes(self, *, half: bool = False) -> bytes:
        """Serialize to the safetensors format. With `half`, convolution and linear weights are stored as float16."""
        state_dict = {
            name: (tensor.half() if half and tensor.ndim > 1 else tensor).detach().cpu().contiguous()
            for name, tensor in self.state.items()
        }
        return safetensors.torch.save(state_dict, {METADATA_KEY: json.dumps(self.to_metadata())})

    def save(self, path: Path, *, half: bool = False) -> None:
        """Write the result of `to_bytes` to `path` atomically."""
        with atomic_write(path) as file:
            file.write(self.to_bytes(half=half))

    @classmethod
    def from_metadata(cls, metadata: dict[str, Any], state_dict: dict[str, Tensor], source: object) -> "ModelFile":
        """Create a model file from stored data, and migrate it to the current format version.

        Args:
            metadata: the result of `to_metadata` in this or an earlier release.
            state_dict: the stored tensors.
            source: names the file in error messages.

        Raises:
            ModelError: if the format version is newer, or the metadata is inconsistent.
            ConfigError: if the stored config has an invalid value.
        """
        format_version = metadata["format_version"]
        if format_version > FORMAT_VERSION:
            raise ModelError(f"{source} was written by a newer KCPNet; upgrade to open it")
        cfg = load_stored_config(metadata["config"], source)
        class_names, score_threshold = metadata["class_names"], float(metadata["score_threshold"])
        has_valid_classes = len(class_names) == cfg.MODEL.ROI_HEADS.NUM_CLASSES and all(
            isinstance(name, str) for name in class_names
        )
        if not has_valid_classes or not 0 <= score_threshold <= 1:
            raise ModelError(f"{source} is damaged: its class names or its score threshold are invalid")
        split = SplitRecord.decode(metadata.get("split", None if format_version == 1 else {}))
        return cls(cfg, list(class_names), migrate_state_dict(state_dict), score_threshold, split)

    @classmethod
    def load(cls, path: str | Path) -> "ModelFile":
        """Load a model file, or a shipped model by name."""
        path = resolve_model_path(path)
        with wrap_model_read_errors(path):
            return cls.from_metadata(read_model_metadata(path), safetensors.torch.load(path.read_bytes()), path)
