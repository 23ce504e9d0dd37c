"""Finding the columns of an AIS table, and the SQL that converts their values."""

import re
from collections.abc import Mapping, Sequence

from ..errors import AisError, ConfigError

# The recognized names of each field, in order of precedence, in lowercase and without punctuation. They include those
# of the Danish Maritime Authority (DMA) and of both MarineCadastre headers.
COLUMN_NAMES = {
    "mmsi": ("mmsi",),
    "time": ("timestamp", "basedatetime", "datetimeutc", "timeutc", "datetime", "time"),
    "longitude": ("longitude", "lon", "long", "lng", "geometry"),
    "latitude": ("latitude", "lat", "geometry"),
    "speed": ("sog", "speedoverground", "speed"),
    "course": ("cog", "courseoverground", "course"),
    "heading": ("heading", "trueheading"),
    "name": ("name", "vesselname", "shipname"),
    "type": ("shiptype", "vesseltype"),
    "length": ("length",),
    "beam": ("width", "beam"),
    "to_bow": ("tobow", "sizea", "a"),
    "to_stern": ("tostern", "sizeb", "b"),
    "to_port": ("toport", "sizec", "c"),
    "to_starboard": ("tostarboard", "sized", "d"),
    "station_type": ("typeofmobile", "stationtype"),
}
_REQUIRED_FIELDS = ("mmsi", "time", "longitude", "latitude")
# The first two are several times faster than the general cast. The last is the DMA's.
_TIME_FORMATS = ("%Y-%m-%dT%H:%M:%S", "%Y-%m-%d %H:%M:%S", "%d/%m/%Y %H:%M:%S")
_MIN_UNIX_TIME, _MAX_UNIX_TIME = 946_684_800, 4_102_444_800  # The years 2000 and 2100.


def _normalize_name(name: str) -> str:
    return re.sub(r"[\W_]", "", name).casefold()


def validate_column_mapping(mapping: Mapping[str, str]) -> None:
    """Raise a `ConfigError` if a key of `mapping` is not a field."""
    if unknown := [field for field in mapping if field not in COLUMN_NAMES]:
        raise ConfigError(f"--ais-columns: {unknown[0]!r} is not one of the fields {', '.join(COLUMN_NAMES)}")


def match_columns(header: Sequence[str], mapping: Mapping[str, str]) -> dict[str, int]:
    """Return the index in `header` of each field that has a column.

    Args:
        header: the file's column names.
        mapping: column names by field. They take precedence over `COLUMN_NAMES` in the files that have them.
    """
    names = [_normalize_name(name) for name in header]
    indices = {}
    for field, known_names in COLUMN_NAMES.items():
        candidates = (_normalize_name(mapping[field]), *known_names) if field in mapping else known_names
        if name := next((name for name in candidates if name in names), None):
            indices[field] = names.index(name)
    return indices


def find_columns(file_name: str, header: Sequence[str], mapping: Mapping[str, str]) -> dict[str, int]:
    """Return the result of `match_columns`, or raise an `AisError` if a required field has no column."""
    indices = match_columns(header, mapping)
    if missing := [field for field in _REQUIRED_FIELDS if field not in indices]:
        if any("\0" in name for name in header):
            raise AisError(f"{file_name}: is not CSV, Parquet or NMEA; extract an archive other than a zip file first")
        raise AisError(
            f"{file_name}: has no column for {', '.join(missing)} among {', '.join(header)[:300]!r}; "
            f"name it with --ais-columns {missing[0]}=COLUMN"
        )
    return indices


def find_unused_mappings(headers: Sequence[Sequence[str]], mapping: Mapping[str, str]) -> list[str]:
    """Return the column names of `mapping` that are in none of `headers`."""
    names = {_normalize_name(name) for header in headers for name in header}
    return [name for name in mapping.values() if _normalize_name(name) not in names]


def build_number_sql(column: str) -> str:
    """Return SQL for a column's values as numbers, which may have a decimal comma. Other values give NULL."""
    return f"coalesce(try_cast({column} AS DOUBLE), try_cast(replace({column}::VARCHAR, ',', '.') AS DOUBLE))"


def build_coordinate_sql(column: str, field: str) -> str:
    """Return SQL for the "longitude" or "latitude" of a column of points, which are GeoParquet geometries or WKT."""
    group = 1 if field == "longitude" else 2
    return rf"try_cast(regexp_extract({column}::VARCHAR, '\(([^ ]+) ([^ )]+)', {group}) AS DOUBLE)"


def list_time_parsers(column: str, column_type: str) -> list[str]:
    """Return SQL expressions, each of which gives the Unix time for one format of `column`, and NULL for the others.

    A time without a UTC offset is in UTC. A date without a time of day is invalid.
    """
    if column_type.startswith("TIMESTAMP"):
        return [f"epoch({column})"]
    text, number = f"{column}::VARCHAR", f"try_cast({column} AS DOUBLE)"
    return [
        *(f"epoch(try_strptime({text}, '{time_format}'))" for time_format in _TIME_FORMATS),
        rf"if(regexp_matches({text}, '^\s*\d{{4}}\D.*\d:\d'), epoch(try_cast({text} AS TIMESTAMPTZ)), NULL)",
        *(
            f"if({number} / {scale} BETWEEN {_MIN_UNIX_TIME} AND {_MAX_UNIX_TIME}, {number} / {scale}, NULL)"
            for scale in (1, 1000)
        ),
    ]
