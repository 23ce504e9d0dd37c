"""The user's config for a run, and the checks that every key of it takes effect."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from detectron2.config import CfgNode

from ..config.data_dependent_keys import inherit_data_dependent_keys
from ..config.loading import (
    ConfigFile,
    get_default_values,
    merge_and_rescale,
    merge_config_files,
    parse_overrides,
    read_config_files,
    restore_model_format,
)
from ..config.nodes import flatten_config, get_value, merge_configs
from ..config.unused_keys import PROPOSAL_LIMIT_KEYS, check_supported, find_unused_keys, format_unused_key_errors
from ..errors import ConfigError

logger = logging.getLogger(__name__)

_CLASS_KEYS = ("MODEL.ROI_HEADS.NUM_CLASSES", "MODEL.BACKGROUND_CLASSES")


@dataclass(frozen=True)
class RunRequest:
    """The config file and command-line overrides of a run, before defaults, weights and data complete them.

    Attributes:
        config_files: the config file, preceded by its `_BASE_` files. Empty if the user gave none.
        override_cfg: the partial config that the command line sets.
        partial_cfg: the merge of `config_files` and `override_cfg`.
        sensor: the sensor to assume for imagery whose metadata names none.
    """

    config_files: Sequence[ConfigFile]
    override_cfg: CfgNode
    partial_cfg: CfgNode
    sensor: str | None

    @classmethod
    def read(cls, config_file: str | Path | None, overrides: Sequence[str], sensor: str | None = None) -> "RunRequest":
        """Read and validate a request.

        Args:
            config_file: a YAML file, the name of a packaged config, or None.
            overrides: `[KEY, VALUE, ...]` strings.
            sensor: the sensor to assume for imagery whose metadata names none.
        """
        override_cfg, files = parse_overrides(overrides), read_config_files(config_file)
        return cls(files, override_cfg, restore_model_format(merge_config_files(files, override_cfg)), sensor)

    @property
    def output_directory(self) -> Path:
        """The run's `OUTPUT_DIR`."""
        return Path(self.partial_cfg.get("OUTPUT_DIR", "output"))

    def merge_with_weights(self, weights_cfg: CfgNode) -> CfgNode:
        """Return the partial config for a run on trained weights.

        A config file inherits only the data-dependent keys of `weights_cfg`. Without one, every key is inherited.
        """
        cfg = self.partial_cfg if self.config_files else merge_and_rescale(weights_cfg, self.partial_cfg)
        return inherit_data_dependent_keys(cfg, weights_cfg)

    def check_unused_keys(self, cfg: CfgNode) -> None:
        """Raise `ConfigError` if a key that the user set would have no effect under the complete config `cfg`.

        A `_BASE_` file or a dump also configures components that are not in use, so its unused keys are only logged.
        """
        check_supported(cfg)
        defaults = get_default_values()
        errors = format_unused_key_errors(find_unused_keys(cfg, self.override_cfg))
        for file in self.config_files:
            if file.is_packaged:
                continue
            reasons = find_unused_keys(cfg, merge_configs(file.cfg, exclude=flatten_config(self.override_cfg)))
            if self._is_user_written(file):
                # The command line may disable a component that the file configures, which is not an error.
                cfg_without_overrides = merge_configs(defaults, merge_config_files(self.config_files, CfgNode()))
                unused_without_overrides = find_unused_keys(cfg_without_overrides, file.cfg)
                reasons = {key: reason for key, reason in reasons.items() if key in unused_without_overrides}
                rejected = {key: reasons.pop(key) for key in list(reasons) if key not in PROPOSAL_LIMIT_KEYS}
                errors += [f"{file.path}: {error}" for error in format_unused_key_errors(rejected)]
            if keys := [key for key in reasons if get_value(file.cfg, key) != defaults[key]]:
                logger.warning(f"These keys of {file.path} have no effect on this run: {', '.join(keys)}")
        if errors:
            raise ConfigError("\n".join(errors))

    def check_class_keys(self, cfg: CfgNode) -> None:
        """Raise `ConfigError` if the user set other classes than `cfg` has taken from the data or the weights."""
        user_files = filter(self._is_user_written, self.config_files)
        user_cfg = merge_configs(*(file.cfg for file in user_files), self.override_cfg)
        for key in _CLASS_KEYS:
            requested, actual = get_value(user_cfg, key), get_value(cfg, key)
            if requested not in (None, actual):
                raise ConfigError(f"{key} is {requested}, but the classes require {actual}; omit the key")

    def sets_key(self, key: str) -> bool:
        """Return whether the command line, or a config file that is not packaged, sets the dotted `key`."""
        configs = [self.override_cfg, *(file.cfg for file in self.config_files if not file.is_packaged)]
        return any(get_value(cfg, key) is not None for cfg in configs)

    def _is_user_written(self, file: ConfigFile) -> bool:
        """Return whether `file` is the config file that the user named, and neither packaged nor a dump."""
        return file is self.config_files[-1] and not file.is_packaged and not file.is_dump
