"""Reading numbers from detection records, and writing them back."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from ..inference.measurements import DetectionRecord
from ..results.run import RunScene


def get_record_values(records: Sequence[Mapping[str, Any]], *keys: str) -> np.ndarray:
    """Return the (N, K) numbers of N records for K keys. Unknown values are NaN."""
    return np.array([[record.get(key) for key in keys] for record in records], float).reshape(-1, len(keys))


def omit_unknown(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Return `fields` without the values that are None or NaN."""
    return {
        key: value
        for key, value in fields.items()
        if not (value is None or (isinstance(value, float) and math.isnan(value)))
    }


def get_target_id(record: DetectionRecord) -> str:
    """Return the id that the rows of one target in overlapping scenes share."""
    return record.get("duplicate_of") or record["id"]


def group_by_target(scenes: Iterable[RunScene]) -> dict[str, list[DetectionRecord]]:
    """Return the records of `scenes` by `get_target_id`."""
    groups = defaultdict(list)
    for scene in scenes:
        for record in scene.detections:
            groups[get_target_id(record)].append(record)
    return groups
