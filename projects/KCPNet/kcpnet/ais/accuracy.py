"""A detector's recall and its errors of measurement, with AIS as the ground truth."""

import math
from collections.abc import Sequence
from statistics import median
from typing import NamedTuple

from ..results.run import Table
from ..results.schema import Column

_LENGTH_RANGES_METERS = {"under 50 m": (0, 50), "50 to 100 m": (50, 100), "100 m or more": (100, math.inf)}
_ERROR_NAMES = ("length_error_percent", "length_bias_percent", "beam_error_percent", "heading_error_deg")
_COLUMNS = (
    Column("ais_length", str),
    Column("vessel_count", int),
    Column("detected_count", int),
    *(Column(name, float) for name in ("recall", *_ERROR_NAMES)),
)


class Comparison(NamedTuple):
    """An AIS vessel in the searched area, and its detection. Unknown values are NaN.

    Attributes:
        ais_length: in meters.
        is_detected: whether it has a detection.
        length_ratio: the measured length over AIS's.
        beam_ratio: the measured beam over AIS's.
        heading_error: the angle between the measured axis and AIS's heading, in [0, 90] degrees.
    """

    ais_length: float
    is_detected: bool = False
    length_ratio: float = math.nan
    beam_ratio: float = math.nan
    heading_error: float = math.nan


def tabulate_accuracy(comparisons: Sequence[Comparison]) -> Table:
    """Return the recall and the median errors for each range of lengths, and in the last row for all vessels."""
    groups = {
        name: [each for each in comparisons if low <= each.ais_length < high]
        for name, (low, high) in _LENGTH_RANGES_METERS.items()
    }
    rows = []
    for name, group in (groups | {"all": list(comparisons)}).items():
        detected_count = sum(each.is_detected for each in group)
        row = {"ais_length": name, "vessel_count": len(group), "detected_count": detected_count}
        if group:
            row["recall"] = round(detected_count / len(group), 3)
        errors = (
            [100 * abs(each.length_ratio - 1) for each in group],
            [100 * (each.length_ratio - 1) for each in group],
            [100 * abs(each.beam_ratio - 1) for each in group],
            [each.heading_error for each in group],
        )
        for key, values in zip(_ERROR_NAMES, errors, strict=True):
            if known_values := [float(value) for value in values if not math.isnan(value)]:
                row[key] = round(median(known_values), 1)
        rows.append(row)
    return Table(_COLUMNS, rows)
