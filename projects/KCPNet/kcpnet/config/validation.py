"""Validation of config keys, types and value ranges, so that a bad value fails early and with its key's name."""

import math
from collections.abc import Callable, Iterator, Mapping
from difflib import get_close_matches
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from ..errors import ConfigError
from ..imagery.reading import SENSOR_NAMES


class _Constraint(NamedTuple):
    description: str  # Completes the message "KEY must be ...".
    is_satisfied: Callable[[Any], bool]


def _require_number(description: str, predicate: Callable[[float], bool], *, integer: bool = False) -> _Constraint:
    types = (int,) if integer else (int, float)
    return _Constraint(description, lambda value: type(value) in types and abs(value) < math.inf and predicate(value))


def _require_choice(*choices: str) -> _Constraint:
    return _Constraint(" or ".join(map(repr, choices)), lambda value: value in choices)


def _get_length(value: Any) -> int | None:
    return len(value) if isinstance(value, list | tuple) else None


def _is_interval(values: Any) -> bool:
    return len(values) == 2 and all(type(value) in (int, float) for value in values) and values[0] < values[1]


_STRING = _Constraint("a string", lambda value: isinstance(value, str) and "\0" not in value)
_NON_NEGATIVE = _require_number("0 or more", lambda value: value >= 0)
_BAND = _Constraint(
    "a band name or a 1-based index", lambda band: isinstance(band, str) or (type(band) is int and band > 0)
)
_LOCAL_DIRECTORY = _Constraint(
    "a local directory", lambda path: path and _STRING.is_satisfied(path) and "://" not in path
)
# For a name with the prefix hf-hub: or local-dir:, timm reads the architecture from that source on every build.
_TIMM_NAME = _Constraint("a timm model name (MODEL.TIMM.WEIGHTS sets its weights)", lambda name: ":" not in name)

# Constraints on a scalar or on each element of a list, with the glob patterns of their keys. The first match applies.
# Any other number must be non-negative.
_ELEMENT_CONSTRAINTS = {
    _require_number("a number", lambda _: True): "*.PIXEL_MEAN *.IOU_LABELS *.BOUNDARY_THRESH *.ANGLES *.OUT_INDICES",
    _Constraint("more than 0", lambda value: value > 0): "*.NORM_TYPE",  # It may be infinite.
    _require_number("-1 or a channel count", lambda value: value == -1 or value > 0, integer=True): "*.RPN.CONV_DIMS",
    _require_number("less than 2³¹, or negative for a random seed", lambda value: value < 2**31): "SEED",
    _require_number("from 0 to 1", lambda value: 0 <= value <= 1): """
        *FRACTION *_PROB *_THRESH *_THRESH_TEST *.IOU_THRESHOLDS *.VOTE_IOU *.WARMUP_FACTOR *.MOMENTUM
        *.AVERAGE_DECAY *.MINING.AT *.SCORE_RANGE""",
    _require_number("a positive integer", lambda value: value >= 1, integer=True): """
        *.MAX_ITER *.IMS_PER_BATCH *.BATCH_SIZE_PER_IMAGE *_NMS_TOPK_* *.DETECTIONS_PER_IMAGE *.POOLER_RESOLUTION
        *.OUT_CHANNELS *.CONV_DIM *.FC_DIM *.WIDTHS *.DILATIONS *.REDUCTION INPUT.MAX_SIZE_*
        SOLVER.VERIFIER.*""",
    _require_number("more than 0", lambda value: value > 0): """
        *.PIXEL_STD *.ANCHOR_GENERATOR.SIZES *.ASPECT_RATIOS *.BBOX_REG_WEIGHTS *.MASK_SCALES *.CLIP_VALUE
        INPUT.ZOOM_JITTER INPUT.CONTRAST_JITTER SOLVER.STAGES""",
    _require_number("1 or more", lambda value: value >= 1): "MODEL.KNOWLEDGE.BETA",
    _require_number("from 0 to 16", lambda value: 0 <= value <= 16): "INPUT.SCALE",
    _require_number("0, or from 32 to 8192", lambda value: value == 0 or 32 <= value <= 8192): "INPUT.MOSAIC.SIZE",
    _require_number("a non-negative integer", lambda value: value >= 0, integer=True): """
        INPUT.MIN_SIZE_TRAIN SOLVER.STEPS""",
    _require_number("from 0 to 32", lambda value: 0 <= value <= 32): "INPUT.MOSAIC.TILES",
    _NON_NEGATIVE: "DATASETS.SHARES SOLVER.WEIGHT_DECAY_BIAS",
    _BAND: "INPUT.BANDS",
    _require_choice("none", "horizontal", "vertical"): "INPUT.RANDOM_FLIP",
    _require_choice("", "L", "RGB", "BGR", "BANDS"): "INPUT.FORMAT INPUT.MODEL_FORMAT",
    _require_choice("", *SENSOR_NAMES): "INPUT.SENSOR",
    _require_choice("choice", "range"): "INPUT.MIN_SIZE_TRAIN_SAMPLING",
    _require_choice("constant", "linear"): "SOLVER.WARMUP_METHOD",
    _LOCAL_DIRECTORY: "OUTPUT_DIR",
    _TIMM_NAME: "MODEL.TIMM.NAME MODEL.CROPS.NAME",
    _STRING: """
        DATASETS.TRAIN DATASETS.TEST DATASETS.SHIP_FREE DATASETS.FORMATS DATASETS.CLASS_ORDER MODEL.BACKGROUND_CLASSES
        *_FEATURES""",
}
# Constraints on a whole list.
_LIST_CONSTRAINTS = {
    _Constraint("two increasing numbers", _is_interval): "*.SCORE_RANGE",
    _Constraint("three numbers", lambda values: len(values) == 3): "*.SCORE_POWERS",
    _Constraint("four numbers", lambda values: len(values) == 4): "*.RPN.BBOX_REG_WEIGHTS *_BOX_HEAD.BBOX_REG_WEIGHTS",
    _Constraint("a list of [step, weight]", lambda pairs: set(map(_get_length, pairs)) == {2}): "*.LOSS_WEIGHTS",
    _Constraint("non-empty lists, or [] to derive the sizes", lambda levels: 0 not in map(_get_length, levels)): """
        *.ANCHOR_GENERATOR.SIZES""",
    _Constraint("a non-empty list", bool): """
        DATASETS.TRAIN SOLVER.STAGES *.ASPECT_RATIOS *.IOU_THRESHOLDS *.IOU_LABELS *.OUT_INDICES
        MODEL.RPN.CONV_DIMS MODEL.RPN.IN_FEATURES MODEL.BFF.IN_FEATURES MODEL.ROI_HEADS.IN_FEATURES""",
}
_TYPE_DESCRIPTIONS = {bool: "True or False", int: "an integer", float: "a number", str: "a string"}


def matches_any(key: str, patterns: str) -> bool:
    """Return whether the dotted `key` matches one of the whitespace-separated glob `patterns`."""
    return any(fnmatchcase(key, pattern) for pattern in patterns.split())


def _find_constraint(constraints: dict[_Constraint, str], key: str) -> _Constraint | None:
    return next((constraint for constraint, patterns in constraints.items() if matches_any(key, patterns)), None)


def _iter_elements(value: Any, max_depth: int = 2) -> Iterator[Any]:
    if isinstance(value, list | tuple) and max_depth:
        for item in value:
            yield from _iter_elements(item, max_depth - 1)
    else:
        yield value


def _infer_constraint(default: Any) -> _Constraint | None:
    """Return the generic constraint that all elements of `default` satisfy, if any."""
    elements = list(_iter_elements(default))
    for constraint in (_NON_NEGATIVE, _STRING):
        if elements and all(map(constraint.is_satisfied, elements)):
            return constraint
    return None


def validate_type(key: str, value: Any, defaults: Mapping[str, Any]) -> None:
    """Raise `ConfigError` if `key` is not among the flattened `defaults`, or `value` has the wrong type."""
    if key not in defaults:
        if any(known_key.startswith(f"{key}.") for known_key in defaults):
            raise ConfigError(f"{key} is a section; set the keys under it")
        similar_keys = get_close_matches(key.upper(), defaults, n=1, cutoff=0.8)
        raise ConfigError(f"there is no key {key}" + (f"; did you mean {similar_keys[0]}?" if similar_keys else ""))
    default = defaults[key]
    if default is None:
        return
    if value is None:
        raise ConfigError(f"{key} has no value; set one or omit the key")
    if isinstance(default, list | tuple):
        if not isinstance(value, list | tuple):
            raise ConfigError(f"{key} must be a list such as [{value!r}], not {value!r}")
    elif type(value) is not type(default) and (type(value), type(default)) != (int, float):
        raise ConfigError(f"{key} must be {_TYPE_DESCRIPTIONS[type(default)]}, not {value!r}")


def validate_range(key: str, value: Any, default: Any) -> None:
    """Raise `ConfigError` if `value`, which has passed `validate_type`, violates a constraint on `key`."""
    if isinstance(value, list | tuple):
        constraint = _find_constraint(_LIST_CONSTRAINTS, key)
        if constraint and not constraint.is_satisfied(value):
            raise ConfigError(f"{key} must be {constraint.description}, not {value!r:.80}")
    if value == default:
        return
    constraint = _find_constraint(_ELEMENT_CONSTRAINTS, key) or _infer_constraint(default)
    for element in _iter_elements(value):
        if constraint and not constraint.is_satisfied(element):
            subject = key if element is value else f"each element of {key}"
            raise ConfigError(f"{subject} must be {constraint.description}, not {element!r:.80}")
