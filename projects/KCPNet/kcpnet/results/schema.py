"""The columns of detections and scenes, from which every table, layer and report takes its names and types."""

from enum import Enum
from typing import Any, NamedTuple

Row = dict[str, Any]  # Values by column name. An unknown value is omitted or None.


class Column(NamedTuple):
    """One column of a table.

    Attributes:
        name: the header, and the key in a `Row`.
        dtype: str, int or float.
        is_run_level: whether the value depends on other scenes or files, so that each report computes it again.
    """

    name: str
    dtype: type
    is_run_level: bool = False


class SceneStatus(str, Enum):
    """The outcome for one input. Only `OK` with no detections means that no ship was seen in the searched area."""

    OK = "ok"
    CLOUDY = "cloudy"  # It was searched, but clouds cover much of the searched area.
    NODATA = "nodata"  # Every pixel that was read is nodata, or has the same value.
    OUTSIDE = "outside"  # The AOI or the water mask excludes the whole scene.
    EXCLUDED = "excluded"  # Its catalog declares more cloud than --max-cloud, so it was not searched.
    FAILED = "failed"
    PENDING = "pending"  # The run stopped before this scene, or its result is missing.

    def __str__(self) -> str:
        return self.value


_BOX_COLUMNS = ("x0", "y0", "x1", "y1")
_HULL_COLUMNS = ("hull_x", "hull_y", "hull_length", "hull_beam", "hull_angle")

DETECTION_COLUMNS = (
    *(Column(name, str) for name in ("image", "time", "class")),
    *(Column(name, float) for name in ("score", "longitude", "latitude", "length_m", "beam_m", "heading_deg")),
    *(Column(name, float) for name in _BOX_COLUMNS + _HULL_COLUMNS),
    Column("id", str),
    Column("duplicate_of", str, is_run_level=True),
    Column("zone", str, is_run_level=True),
    Column("distance_to_shore_m", float),
    Column("ais_status", str, is_run_level=True),
    Column("mmsi", int, is_run_level=True),
    Column("ais_name", str, is_run_level=True),
    Column("ais_type", str, is_run_level=True),
    Column("ais_length_m", float, is_run_level=True),
    Column("ais_distance_m", float, is_run_level=True),
    Column("ais_time_gap_s", float, is_run_level=True),
    Column("bow_heading_deg", float, is_run_level=True),
    Column("infrastructure", str, is_run_level=True),
)

SCENE_COLUMNS = (
    *(Column(name, str) for name in ("image", "name", "time", "sensor", "status")),
    *(Column(name, float) for name in ("searched_km2", "nodata_fraction", "cloud_fraction")),
    Column("cloud_source", str),
    Column("ship_count", int, is_run_level=True),
    Column("detection_count", int),
    Column("inland_count", int),
    Column("model", str),
    Column("score_threshold", float),
    Column("message", str),
)

RUN_LEVEL_DETECTION_KEYS = frozenset(column.name for column in DETECTION_COLUMNS if column.is_run_level)
RUN_LEVEL_SCENE_KEYS = frozenset({"ais"})  # The top-level keys that stages add to a scene's result.


def to_detection_row(image: str, record: dict[str, Any]) -> Row:
    """Flatten a detection record of the input `image` to the keys of `DETECTION_COLUMNS`."""
    row = {key: value for key, value in record.items() if key not in ("box", "hull")}
    row |= zip(_BOX_COLUMNS, record["box"], strict=True)
    row |= zip(_HULL_COLUMNS, record.get("hull", ()), strict=False)
    return row | {"image": image}


def is_counted_ship(record: dict[str, Any]) -> bool:
    """Return whether a detection adds to a `ship_count`: it is neither a duplicate nor fixed infrastructure."""
    return "duplicate_of" not in record and "infrastructure" not in record
