"""Helpers for partial configs.

A partial config is a `CfgNode` that holds only the keys that one source sets, such as a YAML file or the command line.
"""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from detectron2.config import CfgNode

from ..errors import ConfigError

# YAML aliases can expand a few lines into billions of keys.
_MAX_KEYS = 10_000


def _iter_items(node: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in node.items():
        yield f"{prefix}{key}", value
        if isinstance(value, dict):
            yield from _iter_items(value, f"{prefix}{key}.")


def flatten_config(cfg: Mapping[Any, Any]) -> dict[str, Any]:
    """Return the leaves of a config or of nested dicts by dotted key, such as `{"SOLVER.MAX_ITER": 1000}`."""
    leaves = {}
    for index, (key, value) in enumerate(_iter_items(cfg)):
        if index > _MAX_KEYS:
            raise ConfigError(f"a config may have at most {_MAX_KEYS:,} keys")
        if not isinstance(value, dict):
            leaves[key] = value
    return leaves


def get_value(cfg: CfgNode, key: str, default: Any = None) -> Any:
    """Return the value of the dotted `key`, or `default` if the partial config `cfg` does not set it."""
    *sections, name = key.split(".")
    for section in sections:
        cfg = cfg.get(section, {})
    return cfg.get(name, default)


def merge_configs(*configs: Mapping[str, Any], exclude: Collection[str] = ()) -> CfgNode:
    """Merge partial configs into a new one.

    `CfgNode.merge_from_other_cfg` cannot do this: it evaluates strings again, which turns `OUTPUT_DIR` "2024" into an
    integer, and it rejects keys that the target lacks.

    Args:
        *configs: validated configs, or dicts with dotted keys. A later one overrides an earlier one.
        exclude: dotted keys to omit from the result.
    """
    merged = CfgNode()
    for cfg in configs:
        for key, value in flatten_config(cfg).items():
            if key in exclude:
                continue
            *sections, name = key.split(".")
            node = merged
            for section in sections:
                if section not in node:
                    node[section] = CfgNode()
                node = node[section]
            node[name] = value
    return merged
