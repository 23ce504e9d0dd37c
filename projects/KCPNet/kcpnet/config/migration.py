"""Migration of the config values that earlier releases wrote."""

from collections.abc import Mapping
from typing import Any

from detectron2.config import CfgNode

from .nodes import flatten_config, merge_configs
from .renamed_keys import RENAMED_CONFIG_KEYS
from .unused_keys import UNSUPPORTED_KEYS


def migrate_values(raw_values: Mapping[str, Any], *, is_dump: bool) -> dict[str, Any]:
    """Translate the unparsed values of any release to the current keys and semantics.

    Args:
        raw_values: values by dotted key, before type conversion and validation.
        is_dump: whether they include every KCPNet key of their release, as a model file or a run's config.yaml does.
            Only then does a missing key identify the release.
    """
    migrated = {RENAMED_CONFIG_KEYS.get(key, key): value for key, value in raw_values.items()}
    if is_dump and "MODEL.TIMM.NAME" in migrated and "INPUT.TONES" not in migrated:
        # Release 0.2.0 had one radiometric normalization, and ignored the unsupported keys and an overlong warm-up.
        migrated = {key: value for key, value in migrated.items() if key not in UNSUPPORTED_KEYS}
        migrated["INPUT.TONES"] = "noise"
        warmup_iters, max_iter = migrated.get("SOLVER.WARMUP_ITERS", 1000), migrated.get("SOLVER.MAX_ITER", 40000)
        if isinstance(warmup_iters, int) and isinstance(max_iter, int) and warmup_iters >= max_iter:
            migrated["SOLVER.WARMUP_ITERS"] = max_iter // 10
    if isinstance(name := migrated.get("MODEL.TIMM.NAME"), str):
        # Without the prefix, timm builds the same network and weights and does not query the hub for the architecture.
        migrated["MODEL.TIMM.NAME"] = name.removeprefix("hf-hub:timm/").removeprefix("hf_hub:timm/")
    return migrated


def migrate_config(cfg: CfgNode) -> CfgNode:
    """Return a partial config under the current key names, which is `cfg` itself if it has no renamed key."""
    values = flatten_config(cfg)
    if RENAMED_CONFIG_KEYS.keys().isdisjoint(values):
        return cfg
    return merge_configs(migrate_values(values, is_dump="GLOBAL.HACK" in values))
