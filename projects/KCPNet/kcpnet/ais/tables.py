"""Presenting an AIS file of any format as an SQL table with the fields of `COLUMN_NAMES`."""

import shutil
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO

import duckdb

from ..errors import AisError
from . import files
from .columns import COLUMN_NAMES, build_coordinate_sql, build_number_sql, find_columns, list_time_parsers

_SAMPLE_ROW_COUNT = 1000
_MAX_REJECTED_ROW_COUNT = 100_000  # Bounds the memory of DuckDB's table of rejected rows, and therefore their count.


def quote_text(text: object) -> str:
    """Return `text` as an SQL string literal."""
    return "'" + str(text).replace("'", "''") + "'"


class SourceTable:
    """One file, or one member of an archive.

    Args:
        connection: the connection on which its queries run.
        name: its name in messages, which is its path unless `stream` is compressed.
        stream: a stream of `iter_streams`.
        directory: an empty directory for temporary files, which must exist until the last query has run.

    Attributes:
        header: the column names.
        skipped_counts: the number of rows that the queries do not see, by reason.
    """

    def __init__(self, connection: duckdb.DuckDBPyConnection, name: str, stream: IO[bytes], directory: Path) -> None:
        self._connection, self.name, self._path = connection, name, directory / "content"
        if files.is_compressed(stream):
            with self._path.open("wb") as file:
                shutil.copyfileobj(stream, file)
        else:
            self._path.symlink_to(Path(name).absolute())  # DuckDB would interpret wildcards and suffixes in the name.
        with self._path.open("rb") as file:
            self._head = file.read(files.HEAD_BYTES)
        self.skipped_counts: Counter[str] = Counter()
        self._format = files.detect_format(self._head)
        if self._format == "parquet":
            self._relation = f"read_parquet({quote_text(self._path)})"
            self.header = connection.sql(f"FROM {self._relation}").columns
        elif self._format == "nmea":
            self._decode_nmea(directory)
        else:
            self.header, self._delimiter = files.parse_header(self._head)
            self._relation = _build_csv_sql(self._path, len(self.header), self._delimiter, has_header=True)

    def create_table(self, table_name: str, query: str, column_mapping: Mapping[str, str]) -> None:
        """Store the result of `query`, which reads the table `source`, as `table_name`.

        In `source`, `time` is a Unix time, `mmsi`, `longitude` and `latitude` are numbers, and the other fields are
        unconverted. A missing column or an invalid value is NULL.
        """
        indices = find_columns(self.name, self.header, column_mapping)
        if self._format == "csv":
            with suppress(duckdb.InvalidInputException):
                if not files.needs_repair(self._head) and self._run_query(table_name, query, indices):
                    return
            repaired_path = self._path.with_name("repaired")
            files.repair_csv(self._path, repaired_path, files.detect_encoding(self._head))
            self._relation = _build_csv_sql(repaired_path, len(self.header), self._delimiter, True, is_strict=False)
        self._run_query(table_name, query, indices)

    def _run_query(self, table_name: str, query: str, indices: Mapping[str, int]) -> bool:
        """Return whether repairing the file could recover none of the rejected rows."""
        aliases = ", ".join(f"c{index}" for index in range(len(self.header)))
        relation = f"(FROM {self._relation}) AS file({aliases})"
        fields = {field: f"c{indices[field]}" if field in indices else "NULL" for field in COLUMN_NAMES}
        for field in ("mmsi", "longitude", "latitude"):
            is_geometry = indices["longitude"] == indices["latitude"] == indices[field]
            fields[field] = (
                build_coordinate_sql(fields[field], field) if is_geometry else build_number_sql(fields[field])
            )
        fields["time"] = self._build_time_sql(relation, indices["time"])
        selection = ", ".join(f'{sql} AS "{field}"' for field, sql in fields.items())
        self._connection.execute("DROP TABLE IF EXISTS reject_errors; DROP TABLE IF EXISTS reject_scans")
        self._connection.execute(
            f"CREATE OR REPLACE TABLE {table_name} AS WITH source AS (SELECT {selection} FROM {relation}) {query}"
        )
        if self._format != "csv":
            return True
        ((rejected_count, repairable_count),) = self._connection.sql(
            "SELECT count(DISTINCT line), count(*) FILTER (error_type != 'MISSING COLUMNS') FROM reject_errors"
        ).fetchall()
        self.skipped_counts["malformed"] = rejected_count
        return not repairable_count

    def _build_time_sql(self, relation: str, index: int) -> str:
        """Return SQL that parses column `index`. It first tries the format of the first rows, as failures are slow."""
        column = f"c{index}"
        self._connection.execute(
            f"CREATE OR REPLACE TABLE time_sample AS SELECT {column} FROM {relation} LIMIT {_SAMPLE_ROW_COUNT}"
        )
        sample = self._connection.table("time_sample")
        parsers = list_time_parsers(column, str(sample.types[0]))
        ((example, *counts),) = sample.aggregate(
            f"any_value({column})::VARCHAR, " + ", ".join(f"count({parser})" for parser in parsers)
        ).fetchall()
        if example and not any(counts):
            raise AisError(
                f"{self.name}: the time {example[:50]!r} in the column {self.header[index]!r} is neither an ISO 8601 "
                "date and time, nor a Unix time, nor the Danish Maritime Authority's DD/MM/YYYY HH:MM:SS"
            )
        parsers.insert(0, parsers.pop(counts.index(max(counts))))
        return f"coalesce({', '.join(parsers)})"

    def _decode_nmea(self, directory: Path) -> None:
        from .nmea import POSITION_HEADER, STATIC_HEADER, convert_nmea  # noqa: PLC0415 - Only NMEA needs pyais.

        paths = directory / "positions", directory / "static"
        self.skipped_counts = convert_nmea(self.name, self._path, *paths)
        headers: Sequence[Sequence[str]] = POSITION_HEADER, STATIC_HEADER
        positions, static = (_build_csv_sql(path, len(header)) for path, header in zip(paths, headers, strict=True))
        self.header = [*POSITION_HEADER, *STATIC_HEADER[1:]]
        self._relation = f"(SELECT p.*, s.* EXCLUDE (c0) FROM {positions} p LEFT JOIN {static} s ON p.c0 = s.c0)"


def _build_csv_sql(
    path: Path, column_count: int, delimiter: str = ",", has_header: bool = False, is_strict: bool = True
) -> str:
    """Return SQL that reads all columns as text, so that an invalid optional value does not reject its row."""
    columns = {f"c{index}": "VARCHAR" for index in range(column_count)}
    rejects = f", store_rejects = true, rejects_limit = {_MAX_REJECTED_ROW_COUNT}" if has_header else ""
    return (
        f"read_csv({quote_text(path)}, auto_detect = false, header = {has_header}, delim = {quote_text(delimiter)}, "
        f"""quote = '"', escape = '"', strict_mode = {is_strict}, columns = {columns}{rejects})"""
    )
