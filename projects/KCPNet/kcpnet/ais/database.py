"""Reading AIS files in one pass, which keeps only the reports near some scenes."""

import itertools
import logging
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import duckdb
import numpy as np

from ..errors import AisError, wrap_errors
from ..imagery.geo.local_frame import EARTH_RADIUS_METERS
from . import files
from .columns import build_number_sql, find_columns, find_unused_mappings
from .tables import SourceTable
from .tracks import METERS_PER_SECOND_PER_KNOT

logger = logging.getLogger(__name__)

Columns = dict[str, np.ndarray]  # Arrays of equal length. An unknown number is NaN, and unknown text is None.

_MEMORY_LIMIT = "500MB"  # DuckDB spills to disk above it.
_MAX_THREAD_COUNT = 4  # Each thread needs buffers within that limit.
_TIME_MARGIN_SECONDS = 3600  # Reports up to this long before and after a scene are kept.
_FULL_RATE_MARGIN_SECONDS = 120  # Farther from a scene, a track is thinned to one report in each interval.
_THINNED_INTERVAL_SECONDS = 60
_SLOT_SECONDS = 300  # Reports are selected by cells of this duration and one degree.

# A file has been clipped at a side of its bounding box if this many tracks cross a distance to end at that side.
_MIN_CLIPPED_TRACK_COUNT = 3
_MIN_CLIPPED_TRACK_DEGREES = 0.02
_CLIP_TOLERANCE_DEGREES = 0.005

_CELL_SQL = f"floor(time / {_SLOT_SECONDS}) * 1e6 + floor(latitude + 90) * 1e3 + floor(longitude + 180) % 360"
_SKIP_REASONS = ("with no valid time", "with no valid MMSI", "with no valid position")
# Longitude 181° and latitude 91° mean "not available", and a receiver without a fix often reports (0, 0).
_SKIP_REASON_SQL = """CASE
    WHEN time IS NULL THEN 0
    WHEN (mmsi BETWEEN 1 AND 999999999) IS NOT TRUE THEN 1
    WHEN (abs(longitude) <= 180 AND abs(latitude) <= 90 AND (longitude != 0 OR latitude != 0)) IS NOT TRUE THEN 2
END"""
# By ITU-R M.585, these are coast stations, aircraft, distress beacons and virtual aids to navigation.
_STATION_KIND_SQL = """CASE
    WHEN mmsi BETWEEN 2010000 AND 7759999 OR mmsi BETWEEN 111201000 AND 111775999
        OR mmsi // 1000000 IN (970, 972, 974) OR (mmsi BETWEEN 992010000 AND 997759999 AND mmsi // 1000 % 10 = 6)
        OR regexp_matches(station_type, '(?i)base station|airborne|rescue|overboard|emergency') THEN 'other'
    WHEN mmsi BETWEEN 992010000 AND 997759999 OR lower(station_type) = 'aton' THEN 'aid'
    ELSE 'vessel'
END"""


def _build_range_sql(field: str, low: float, high: float) -> str:
    number = build_number_sql(f'"{field}"')
    return f"CASE WHEN {number} BETWEEN {low} AND {high} THEN {number} END"


def _build_text_sql(field: str) -> str:
    text = f"""trim("{field}"::VARCHAR, ' @')"""
    return f"CASE WHEN lower({text}) NOT IN ('', '0', '0.0', 'unknown', 'undefined', 'not available') THEN {text} END"


# AIS's "not available" values are 102.3 kn, a course of 360°, a heading of 511°, and a dimension or a type of 0.
_MOTION_SQL = {
    "speed": f"{_build_range_sql('speed', 0, 102.2)} * {METERS_PER_SECOND_PER_KNOT}",
    "course": _build_range_sql("course", 0, 359.99),
    "heading": _build_range_sql("heading", 0, 359.99),
}
_STATIC_SQL = {
    **{field: _build_text_sql(field) for field in ("name", "type", "station_type")},
    **{field: _build_range_sql(field, 1, 500) for field in ("length", "to_bow", "to_stern")},
    **{field: _build_range_sql(field, 1, 130) for field in ("beam", "to_port", "to_starboard")},
}
# The optional fields are packed into one string, because an aggregate for each takes twice the time and memory.
_OPTIONAL_FIELDS = (*_MOTION_SQL, *_STATIC_SQL)
_PACKING_SQL = ", chr(31), ".join(f'"{field}"' for field in _OPTIONAL_FIELDS)
_UNPACKING_SQL = ", ".join(f'items[{index}] AS "{field}"' for index, field in enumerate(_OPTIONAL_FIELDS, 1))
# A selected row is grouped with the others of its MMSI and interval. The remaining rows of an MMSI, or of a reason to
# skip them, form one group, of which only the count and the extent are used.
_GROUPING_SQL = f"""
SELECT skip_reason, if(skip_reason IS NULL, mmsi, NULL)::INTEGER AS mmsi,
    if(skip_reason IS NULL, floor(time / interval_seconds) * interval_seconds, NULL) AS bucket, count(*) AS row_count,
    min(time) AS time, max(time) AS end_time,
    min(longitude) AS west, min(latitude) AS south, max(longitude) AS east, max(latitude) AS north,
    arg_min(longitude, time) AS longitude, arg_min(latitude, time) AS latitude,
    arg_min(if(interval_seconds IS NULL, NULL, concat({_PACKING_SQL})), time) AS packed
FROM (SELECT *, {_SKIP_REASON_SQL} AS skip_reason, {_CELL_SQL} AS cell FROM source) LEFT JOIN cells USING (cell)
GROUP BY 1, 2, 3
"""


class Extent(NamedTuple):
    """A range of Unix times, and a bounding box in degrees. A box across the antimeridian extends beyond ±180°."""

    start_time: float
    end_time: float
    west: float
    south: float
    east: float
    north: float

    @classmethod
    def from_circle(cls, start_time: float, end_time: float, center: Sequence[float], radius: float) -> "Extent":
        """Return the extent of a circle with a longitude and latitude as its `center`, and a `radius` in meters."""
        (longitude, latitude), angle = center, math.degrees(radius / EARTH_RADIUS_METERS)
        south, north = max(latitude - angle, -90), min(latitude + angle, 90)
        half_width = min(angle / math.cos(math.radians(max(-south, north))), 180)
        return cls(start_time, end_time, longitude - half_width, south, longitude + half_width, north)


@dataclass(frozen=True)
class FileSummary:
    """The content of one file.

    Attributes:
        name: the file's name in messages.
        report_count: the number of valid reports.
        skipped_counts: the number of other rows, by reason.
        extent: that of the valid reports, or None if there are none.
        clip_box: the west, south, east and north limits at which tracks are cut off. The others are infinite.
    """

    name: str
    report_count: int
    skipped_counts: Counter[str]
    extent: Extent | None
    clip_box: np.ndarray


class ReportDatabase:
    """The reports near some scenes. Create it with `open_database`.

    Attributes:
        files: the summary of each file that has been read.
    """

    def __init__(self, connection: duckdb.DuckDBPyConnection) -> None:
        self._connection = connection
        self.files: list[FileSummary] = []

    def add_file(self, table: SourceTable, column_mapping: Mapping[str, str]) -> None:
        """Read a file."""
        table.create_table("groups", _GROUPING_SQL, column_mapping)
        fields = ", ".join(f'{sql} AS "{field}"' for field, sql in (_MOTION_SQL | _STATIC_SQL).items())
        self._connection.execute(
            ("INSERT INTO reports " if self.files else "CREATE TABLE reports AS ")
            + f"SELECT *, {_STATION_KIND_SQL} AS kind FROM (SELECT {len(self.files)} AS file_index, mmsi, time, "
            f"longitude, latitude, {fields} FROM (SELECT *, {_UNPACKING_SQL} FROM "
            "(SELECT *, string_split(packed, chr(31)) AS items FROM groups WHERE bucket IS NOT NULL)))"
        )
        counts = dict(self._connection.sql("SELECT skip_reason, sum(row_count) FROM groups GROUP BY 1").fetchall())
        report_count = counts.pop(None, 0)
        skipped_counts = table.skipped_counts + Counter({_SKIP_REASONS[key]: count for key, count in counts.items()})
        track_extents = self._fetch(
            "SELECT min(time), max(end_time), min(west), min(south), max(east), max(north) "
            "FROM groups WHERE skip_reason IS NULL GROUP BY mmsi"
        )
        start_times, end_times, *sides = track_extents.values()
        boxes, extent = np.column_stack(sides), None
        if report_count:
            extent = Extent(start_times.min(), end_times.max(), *boxes[:, :2].min(axis=0), *boxes[:, 2:].max(axis=0))
        self.files.append(FileSummary(table.name, report_count, skipped_counts, extent, _find_clip_box(boxes)))

    def query_reports(self, extent: Extent) -> Columns:
        """Return the reports of vessels and aids to navigation for one of the extents of `open_database`.

        Returns:
            `file_index`, `mmsi`, `is_aid`, `time`, `longitude`, `latitude`, `speed` in m/s, `course` and `heading`,
            sorted by MMSI and time.
        """
        return self._fetch(
            "SELECT file_index, mmsi, kind = 'aid' AS is_aid, time, longitude, latitude, speed, course, heading "
            f"FROM reports WHERE {_build_filter_sql(extent)} ORDER BY mmsi, time, file_index"
        )

    def query_static_data(self, extent: Extent) -> Columns:
        """Return the latest name, type and dimensions of each MMSI of `query_reports`, sorted by MMSI."""
        fields = ", ".join(f'arg_max("{field}", time) AS "{field}"' for field in _STATIC_SQL)
        return self._fetch(
            f"SELECT mmsi, {fields} FROM reports WHERE {_build_filter_sql(extent)} GROUP BY 1 ORDER BY 1"
        )

    def _fetch(self, query: str) -> Columns:
        columns = self._connection.sql(query).fetchnumpy()
        return {
            key: np.where(np.ma.getmaskarray(values), np.nan if values.dtype.kind == "f" else np.array(None), values)
            if np.ma.is_masked(values)
            else np.asarray(values)
            for key, values in columns.items()
        }


def check_files(paths: Sequence[Path], column_mapping: Mapping[str, str]) -> None:
    """Raise an `AisError` if a file is unreadable, or is a CSV file whose header lacks a required column."""
    for path in paths:
        with wrap_errors(f"{path} is not a readable AIS file", AisError):
            heads = {name: stream.read(files.HEAD_BYTES) for name, stream in files.iter_streams(path)}
            if not any(heads.values()):
                raise AisError(f"{path} is empty, or is an archive or a workbook without a CSV, Parquet or NMEA file")
            for name, head in heads.items():
                if files.detect_format(head) == "csv":
                    find_columns(name, files.parse_header(head)[0], column_mapping)


@contextmanager
def open_database(
    paths: Sequence[Path], extents: Sequence[Extent], column_mapping: Mapping[str, str]
) -> Iterator[ReportDatabase]:
    """Read AIS files.

    Args:
        paths: CSV, Parquet or NMEA files, which may be compressed.
        extents: the time and area of each scene.
        column_mapping: see `find_columns`.

    Raises:
        AisError: if a file is damaged, or has no column or no recognized time format for a required field.
    """
    config: dict[str, Any] = {
        "memory_limit": _MEMORY_LIMIT,
        "preserve_insertion_order": False,
        "autoinstall_known_extensions": False,
        # DuckDB underestimates a CSV file's row count, and would hash the whole file to join it with the cells.
        "disabled_optimizers": "build_side_probe_side",
    }
    with (
        _restore_keyboard_interrupt(),
        TemporaryDirectory(prefix="kcpnet-ais-") as directory,
        duckdb.connect(config={**config, "temp_directory": f"{directory}/spill"}) as connection,
    ):
        ((thread_count,),) = connection.sql("SELECT current_setting('threads')").fetchall()
        connection.execute(f"SET threads = {min(thread_count, _MAX_THREAD_COUNT)}")
        connection.execute("SET TimeZone = 'UTC'; SET enable_progress_bar = false")
        connection.register("cells", _list_cells(extents))
        database, headers = ReportDatabase(connection), []
        for path in paths:
            with wrap_errors(f"{path} is not a readable AIS file", AisError):
                for name, stream in files.iter_streams(path):
                    with TemporaryDirectory(dir=directory) as file_directory:
                        table = SourceTable(connection, name, stream, Path(file_directory))
                        database.add_file(table, column_mapping)
                        headers.append(table.header)
        for name in find_unused_mappings(headers, column_mapping):
            logger.warning("--ais-columns: no AIS file has a column named %r", name)
        # In time order, a scene's query skips all but a few row groups.
        connection.execute("SET preserve_insertion_order = true; DROP TABLE groups")
        connection.execute("CREATE OR REPLACE TABLE reports AS FROM reports ORDER BY time")
        yield database


@contextmanager
def _restore_keyboard_interrupt() -> Iterator[None]:
    """Raise KeyboardInterrupt instead of the RuntimeError with which DuckDB reports a signal during a query."""
    try:
        yield
    except (AisError, RuntimeError) as error:
        if str(error.__cause__ or error) == "Query interrupted":
            raise KeyboardInterrupt from None
        raise


def _list_cells(extents: Sequence[Extent]) -> Columns:
    """Return the `_CELL_SQL` value of each cell near one of `extents`, and the interval to which it is thinned."""
    intervals: dict[float, int] = {}
    for margin, interval in (_TIME_MARGIN_SECONDS, _THINNED_INTERVAL_SECONDS), (_FULL_RATE_MARGIN_SECONDS, 1):
        for start_time, end_time, west, south, east, north in extents:
            times = (start_time - margin) / _SLOT_SECONDS, (end_time + margin) / _SLOT_SECONDS
            limits = times, (south + 90, north + 90), (west + 180, east + 180)
            cells = itertools.product(*(range(math.floor(low), math.floor(high) + 1) for low, high in limits))
            intervals |= {slot * 1e6 + row * 1e3 + column % 360: interval for slot, row, column in cells}
    return {"cell": np.fromiter(intervals, float), "interval_seconds": np.fromiter(intervals.values(), float)}


def _build_filter_sql(extent: Extent) -> str:
    start_time, end_time, west, south, east, north = extent
    return (
        f"time BETWEEN {start_time - _TIME_MARGIN_SECONDS}::DOUBLE AND {end_time + _TIME_MARGIN_SECONDS}::DOUBLE "
        f"AND latitude BETWEEN {south} AND {north} AND (longitude + 720 - ({west})) % 360 <= {east - west} "
        "AND kind != 'other'"
    )


def _find_clip_box(boxes: np.ndarray) -> np.ndarray:
    """Return `FileSummary.clip_box` for the (N, 4) bounding boxes of a file's tracks."""
    signs = np.array([-1, -1, 1, 1])
    limits = (boxes * signs).max(axis=0, initial=-np.inf)
    is_long = np.tile(boxes[:, 2:] - boxes[:, :2], 2) > _MIN_CLIPPED_TRACK_DEGREES
    track_counts = (is_long & (boxes * signs > limits - _CLIP_TOLERANCE_DEGREES)).sum(axis=0)
    return np.where(track_counts >= _MIN_CLIPPED_TRACK_COUNT, limits, np.inf) * signs
