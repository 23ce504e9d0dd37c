"""The process-wide changes that importing `kcpnet.modeling` makes to Detectron2.

`DefaultPredictor` and `DefaultTrainer` construct a `DetectionCheckpointer` themselves, and Detectron2 has no registry
for checkpoint formats, so a subclass cannot be substituted. The patched class:

- reads .safetensors model files;
- migrates the parameter names of earlier KCPNet releases;
- raises if a file has no weights for the backbone, where Detectron2 only logs a warning. This applies only to
  .safetensors files and to models that contain a KCPNet component.

`CfgNode.merge_from_file` migrates the keys of earlier releases, only in a config that has KCPNet's keys.

One warning is filtered: the `torch.meshgrid` deprecation that Detectron2's anchor generator triggers.
iopath's telemetry is disabled, because iopath 0.1.9 otherwise prints a traceback on the first use of `PathManager`.
"""

import warnings
from collections.abc import Set
from functools import wraps
from pathlib import Path
from typing import Any

import safetensors.torch
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.config import CfgNode
from detectron2.utils.file_io import PathManager
from torch import nn

from ..config.migration import migrate_config
from ..config.renamed_keys import migrate_state_dict
from ..errors import ModelError, wrap_errors


def check_backbone_loaded(model: nn.Module, missing_keys: Set[str], weights_path: str) -> None:
    """Check that a weights file provided at least one parameter of the backbone.

    Args:
        model: the model that was loaded. If it has no `backbone`, any parameter counts.
        missing_keys: the state-dict keys that the file lacks, or holds with another shape.
        weights_path: the file, for the error message.

    Raises:
        ModelError: if all backbone parameters are in `missing_keys`.
    """
    names = {name for name, _ in model.named_parameters()}
    backbone_names = {name for name in names if name.startswith("backbone.")} or names
    if backbone_names <= missing_keys:
        raise ModelError(
            f"no tensor of MODEL.WEIGHTS {weights_path} fits this model's backbone. Use the config that it was trained "
            "with; kcpnet.model_zoo.get_config(path) returns the config of a model file.\n"
            "Weights from Detectron2's model zoo need MODEL.BFF.BOTTOM_UP build_resnet_backbone. "
            "Set the weights of a timm backbone with MODEL.TIMM.WEIGHTS."
        )


def apply_patches() -> None:
    """Apply the changes that the module docstring lists."""
    _patch_checkpointer()
    _patch_config_merge()
    warnings.filterwarnings("ignore", "torch.meshgrid: in an upcoming release", UserWarning)
    PathManager.set_logging(False)


def _is_safetensors_file(path: str) -> bool:
    return Path(path).suffix == ".safetensors"


def _has_kcpnet_component(model: nn.Module) -> bool:
    return any(type(module).__module__.startswith("kcpnet.") for module in model.modules())


def _patch_config_merge() -> None:
    """Wrap the method to which `merge_from_file` passes the parsed file."""
    original_merge = CfgNode.merge_from_other_cfg

    @wraps(original_merge)
    def merge_from_other_cfg(self: CfgNode, cfg_other: CfgNode) -> None:
        has_kcpnet_keys = "BACKGROUND_CLASSES" in self.get("MODEL", ())
        original_merge(self, migrate_config(cfg_other) if has_kcpnet_keys else cfg_other)

    CfgNode.merge_from_other_cfg = merge_from_other_cfg


def _patch_checkpointer() -> None:
    """After `load`, the checkpointer's `missing_keys` attribute holds the state-dict keys that were not loaded."""
    original_load_file = DetectionCheckpointer._load_file
    original_load_model = DetectionCheckpointer._load_model
    original_load = DetectionCheckpointer.load

    @wraps(original_load_file)
    def load_file(self: DetectionCheckpointer, filename: str) -> dict[str, Any]:
        if not _is_safetensors_file(filename):
            return original_load_file(self, filename)
        with wrap_errors(f"{filename} is not a readable model file", ModelError):
            return {"model": safetensors.torch.load(Path(filename).read_bytes())}

    @wraps(original_load_model)
    def load_model(self: DetectionCheckpointer, checkpoint: dict[str, Any]) -> Any:
        incompatible = original_load_model(self, checkpoint | {"model": migrate_state_dict(checkpoint["model"])})
        self.missing_keys = {*incompatible.missing_keys, *(name for name, *_ in incompatible.incorrect_shapes)}
        return incompatible

    @wraps(original_load)
    def load(self: DetectionCheckpointer, path: str, *args: Any, **kwargs: Any) -> dict[str, Any]:
        self.missing_keys = set()
        extra_data = original_load(self, path, *args, **kwargs)
        if self.missing_keys and (_has_kcpnet_component(self.model) or _is_safetensors_file(path)):
            check_backbone_loaded(self.model, self.missing_keys, str(path))
        return extra_data

    DetectionCheckpointer._load_file = load_file
    DetectionCheckpointer._load_model = load_model
    DetectionCheckpointer.load = load
