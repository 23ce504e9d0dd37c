"""Loading of configs from YAML files, command-line overrides and model files."""

from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
from detectron2.config import CfgNode, get_cfg

from ..errors import ConfigError
from .data_keys import add_data_keys
from .devices import select_device
from .imagery_keys import add_imagery_keys
from .migration import migrate_values
from .model_keys import add_model_keys
from .nodes import flatten_config, get_value, merge_configs
from .parsing import coerce_value, read_yaml_with_bases
from .schedule import rescale_schedule
from .solver_keys import add_solver_keys
from .validation import validate_range, validate_type

CONFIG_DIR = Path(__file__).parents[1] / "configs"
# These keys are machine-specific or name other files. A model file omits them when saved and ignores them when loaded.
LOCAL_KEYS = (
    "OUTPUT_DIR",
    "MODEL.DEVICE",
    "MODEL.WEIGHTS",
    "MODEL.TIMM.WEIGHTS",
    "DATASETS.FORMATS",
    "DATASETS.BACKGROUND_DIR",
    "DATASETS.SHIP_FREE",
    "DATASETS.SHARES",
    "SOLVER.TEACHER.WEIGHTS",
)


class ConfigFile(NamedTuple):
    """One YAML file of a `_BASE_` chain.

    Attributes:
        path: the file's path.
        cfg: the validated partial config that this file sets, without its bases.
        is_packaged: whether it is one of KCPNet's own configs.
        is_dump: whether `CfgNode.dump` wrote it, so that it lists every key.
    """

    path: Path
    cfg: CfgNode
    is_packaged: bool
    is_dump: bool


def add_kcpnet_config(cfg: CfgNode) -> None:
    """Add KCPNet's keys to a Detectron2 config, in place. The model's defaults are the paper's."""
    for add_keys in (add_model_keys, add_imagery_keys, add_data_keys, add_solver_keys):
        add_keys(cfg)


def get_default_config() -> CfgNode:
    """Return a new config with the defaults of Detectron2 and KCPNet."""
    cfg = get_cfg()
    add_kcpnet_config(cfg)
    return cfg


@cache
def get_default_values() -> Mapping[str, Any]:
    """Return a cached view of `get_default_config()` by dotted key."""
    return flatten_config(get_default_config())


def validate_config(cfg: CfgNode) -> None:
    """Validate a config that was edited in Python.

    Args:
        cfg: a complete or partial config, which is not modified. Strings are not parsed: "0.5" is not a number.

    Raises:
        ConfigError: for an unknown key, a value of the wrong type, or a value out of range.
    """
    defaults = get_default_values()
    for key, value in flatten_config(cfg).items():
        validate_type(key, value, defaults)
        if value != defaults[key]:
            validate_range(key, value, defaults[key])


def _parse_config(raw_values: Mapping[str, Any], source: object) -> CfgNode:
    """Convert unparsed values by dotted key to a validated partial config. Errors are prefixed with `source`."""
    defaults = get_default_values()
    try:
        values = {key: coerce_value(value, defaults.get(key)) for key, value in raw_values.items()}
        for key, value in values.items():
            validate_type(key, value, defaults)
            validate_range(key, value, defaults[key])
    except (ConfigError, OverflowError, RecursionError) as error:
        raise ConfigError(f"{source}: {error}") from error
    return merge_configs(values)


def find_config(config_file: str | Path) -> Path:
    """Return `config_file` if it exists, or else the path of the packaged config with that name."""
    if Path(config_file).is_file():
        return Path(config_file)
    paths = [*CONFIG_DIR.glob("*.yaml"), *CONFIG_DIR.glob("fog/*.yaml")]
    packaged = {path.relative_to(CONFIG_DIR).with_suffix("").as_posix(): path for path in paths}
    if path := packaged.get(str(config_file).removesuffix(".yaml")):
        return path
    names = ", ".join(sorted(name for name in packaged if name.partition("_")[0] != "base"))
    raise ConfigError(f"no config file {config_file}; the packaged configs are {names}")


def read_config_files(config_file: str | Path | None) -> list[ConfigFile]:
    """Read a YAML file or a packaged config, preceded by its `_BASE_` files in merge order. None reads nothing."""
    files = []
    for path, raw_values in read_yaml_with_bases(find_config(config_file)) if config_file else ():
        is_dump = "GLOBAL.HACK" in raw_values  # A placeholder of Detectron2's that only a dump contains.
        cfg = _parse_config(migrate_values(raw_values, is_dump=is_dump), path)
        files.append(ConfigFile(path, cfg, path.resolve().is_relative_to(CONFIG_DIR.resolve()), is_dump))
    return files


def parse_overrides(overrides: Sequence[str]) -> CfgNode:
    """Convert `[KEY, VALUE, ...]` strings, as given on the command line, to a validated partial config."""
    if len(overrides) % 2:
        raise ConfigError(f"overrides must be KEY VALUE pairs, but their number is odd: {' '.join(overrides)}")
    raw_values = dict(zip(overrides[::2], overrides[1::2], strict=True))
    return _parse_config(migrate_values(raw_values, is_dump=False), "bad KEY VALUE pair")


def merge_and_rescale(base_cfg: CfgNode, override_cfg: CfgNode) -> CfgNode:
    """Merge two partial configs. If `SOLVER.MAX_ITER` changes, rescale the steps that `override_cfg` does not set."""
    base_max_iter, max_iter = (get_value(cfg, "SOLVER.MAX_ITER") for cfg in (base_cfg, override_cfg))
    if base_max_iter is None or max_iter in (None, base_max_iter):
        return merge_configs(base_cfg, override_cfg)
    cfg = merge_configs(get_default_values(), base_cfg)
    cfg.SOLVER.LR_SCHEDULER_NAME = get_value(override_cfg, "SOLVER.LR_SCHEDULER_NAME", cfg.SOLVER.LR_SCHEDULER_NAME)
    return merge_configs(base_cfg, rescale_schedule(cfg, max_iter), override_cfg)


def merge_config_files(files: Sequence[ConfigFile], override_cfg: CfgNode) -> CfgNode:
    """Merge the result of `read_config_files`, and then that of `parse_overrides`, into one partial config."""
    cfg = CfgNode()
    for file in files:
        # A packaged config was tuned with the steps that it inherits, so they are not rescaled.
        cfg = merge_configs(cfg, file.cfg) if file.is_packaged else merge_and_rescale(cfg, file.cfg)
    weights = get_value(cfg, "MODEL.WEIGHTS", "")
    if "://" in weights and not weights.startswith("detectron2://"):
        raise ConfigError(
            f"{files[-1].path}: MODEL.WEIGHTS is a URL, {weights}. To download it, set it on the command line"
        )
    if get_value(cfg, "MODEL.DEVICE", "").startswith("cuda") and not torch.cuda.is_available():
        del cfg.MODEL["DEVICE"]  # The file was written on another machine.
    if get_value(override_cfg, "MODEL.TIMM.NAME") not in (None, get_value(cfg, "MODEL.TIMM.NAME")):
        # These values are specific to a backbone.
        cfg = merge_configs(cfg, exclude=["MODEL.TIMM.BLOCKS", "MODEL.TIMM.HIDDEN_CHANNELS"])
    return merge_and_rescale(cfg, override_cfg)


def update_config(cfg: CfgNode, partial_cfg: Mapping[str, Any]) -> None:
    """Merge a validated partial config into `cfg`, and select `MODEL.DEVICE` automatically unless it sets one."""
    values = flatten_config(partial_cfg)
    overrides = []
    for key, value in values.items():
        overrides += [key, repr(value) if isinstance(value, str) else value]  # yacs evaluates strings as literals.
    cfg.merge_from_list(overrides)
    cfg.MODEL.DEVICE = select_device(values.get("MODEL.DEVICE"))


def build_config(*partial_cfgs: Mapping[str, Any]) -> CfgNode:
    """Return a complete config: the defaults, overridden by each validated partial config in turn."""
    cfg = get_default_config()
    update_config(cfg, merge_configs(*partial_cfgs))
    return cfg


def load_config(config_file: str | Path, overrides: Sequence[str] = ()) -> CfgNode:
    """Load and validate a complete config.

    Args:
        config_file: a YAML file, or the name of a packaged config such as "kcpnet_lite".
        overrides: `[KEY, VALUE, ...]` strings, as on the command line.

    Raises:
        ConfigError: if the file is unreadable, a key is unknown or a value is invalid.
    """
    return build_config(merge_config_files(read_config_files(find_config(config_file)), parse_overrides(overrides)))


def restore_model_format(partial_cfg: CfgNode) -> CfgNode:
    """Move `INPUT.MODEL_FORMAT` back to `INPUT.FORMAT`, because KCPNet's loader and predictor do the preprocessing."""
    if image_format := get_value(partial_cfg, "INPUT.MODEL_FORMAT"):
        return merge_configs(partial_cfg, {"INPUT.FORMAT": image_format, "INPUT.MODEL_FORMAT": ""})
    return partial_cfg


def load_stored_config(stored: Mapping[str, Any], source: object) -> CfgNode:
    """Load the config in a model file or checkpoint of any release.

    Args:
        stored: the nested dicts of the metadata's "config" entry.
        source: names the file in error messages.
    """
    raw_values = migrate_values(flatten_config(stored), is_dump=True)
    # Keys that exist only in another version of Detectron2 must not prevent the file from loading.
    known_keys = get_default_values().keys() - LOCAL_KEYS
    cfg = _parse_config({key: value for key, value in raw_values.items() if key in known_keys}, source)
    if get_value(cfg, "MODEL.TIMM.FROZEN_BN"):
        # Releases without this key dropped the activations of frozen BN layers, and trained the weights that way.
        cfg.MODEL.TIMM.setdefault("BN_ACTIVATIONS", False)
    return build_config(restore_model_format(cfg))
