"""Read a delimited text table as spreadsheets, pandas and NumPy save it."""

import csv
import io
import re
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from .text import read_label_text

# Percent signs are kept, so that "x0 %" is not read as a column in pixels.
_IGNORED_IN_COLUMN_NAMES = re.compile(r"[^\w%]|_")

Row = tuple[int, list[str]]  # The 1-based line number and the stripped cells.


class CsvTable(NamedTuple):
    """A parsed table without its blank rows.

    Attributes:
        delimiter: the character between cells.
        rows: the data rows.
        column_names: the normalized header cells. Empty if the table has no header.
        required_columns: the set of required columns that the header contains.
        title_rows: the rows above the header.
    """

    delimiter: str
    rows: list[Row]
    column_names: Sequence[str] = ()
    required_columns: Sequence[str] = ()
    title_rows: Sequence[Row] = ()


def normalize_column_name(name: str) -> str:
    """Convert `name` to lowercase and remove whitespace and punctuation."""
    return _IGNORED_IN_COLUMN_NAMES.sub("", name).lower()


def find_column_set(names: Sequence[str], column_sets: Sequence[Sequence[str]]) -> Sequence[str]:
    """Return the first of `column_sets` whose columns all occur in `names`, or an empty tuple."""
    return next((columns for columns in column_sets if all(column in names for column in columns)), ())


def _read_lines(path: Path, is_comment: Callable[[str], bool] | None) -> list[str]:
    """Read all lines. Lines without data become empty strings, which preserves the line numbers."""
    lines = []
    for line in io.StringIO(read_label_text(path), newline=None):
        is_ignored = not line.strip(" \t,;\n") or line[:4].lower() == "sep=" or (is_comment and is_comment(line))
        lines.append("" if is_ignored else line.strip(" \n") + "\n")
    return lines


def _parse_rows(lines: list[str], delimiter: str) -> list[Row]:
    read_rows = partial(csv.reader, delimiter=delimiter, skipinitialspace=True)
    lines = [*lines, ""]  # Makes an unclosed quote in the last row span two lines too.
    reader = read_rows(lines)
    rows = []
    start_index = 0
    try:
        for cells in reader:
            # Strict parsing rejects spaces after a closing quote, so it is applied only to multi-line rows, where an
            # unclosed quote would otherwise merge the following rows into one cell.
            if reader.line_num > start_index + 1:
                next(read_rows(lines[start_index : reader.line_num], strict=True))
            start_index = reader.line_num
            cells = list(map(str.strip, cells))
            if any(cells):
                rows.append((reader.line_num, cells))
    except csv.Error as error:
        raise ValueError(f"line {start_index + 1} is not valid CSV ({error}); check for an unclosed quote") from None
    return rows


def read_csv_table(
    path: Path, column_sets: Sequence[Sequence[str]], is_comment: Callable[[str], bool] | None = None
) -> CsvTable:
    """Read a UTF-8 table, with or without a header.

    The delimiter is taken from the header line or, without a header, from the first line, so Excel's `sep=` line is
    ignored. The header may be a comment, as `numpy.savetxt` writes it.

    Args:
        path: the file to read.
        column_sets: alternative sets of required columns, as normalized names. The header is the first row that
            contains one of these sets.
        is_comment: returns True for a line to ignore.

    Raises:
        ValueError: if the file is not valid CSV, the header repeats a required column, or a row is longer than the
            header.
    """
    lines = _read_lines(path, is_comment)
    header_candidates = (
        index for index, line in enumerate(lines) if find_column_set(normalize_column_name(line), column_sets)
    )
    header_index = next(header_candidates, None)
    if header_index is None:
        # The comma has a low priority, since it can also be the decimal separator.
        first_line = next(filter(None, lines), "")
        delimiter = next((character for character in ";\t," if character in first_line), " ")
    else:
        header_line = lines[header_index] = lines[header_index].removeprefix("# ")
        delimiter = max(",;\t|", key=header_line.count)
        if delimiter not in header_line:
            delimiter = " "

    rows = _parse_rows(lines, delimiter)
    # If no single line contains the columns, the first row can still be a header with a line break in a cell.
    for index, (_, cells) in enumerate(rows[:1] if header_index is None else rows):
        column_names = list(map(normalize_column_name, cells))
        if required_columns := find_column_set(column_names, column_sets):
            table = CsvTable(delimiter, rows[index + 1 :], column_names, required_columns, rows[:index])
            _validate_columns(table)
            return table
    return CsvTable(delimiter, rows)


def _validate_columns(table: CsvTable) -> None:
    for column in table.required_columns:
        if table.column_names.count(column) > 1:
            raise ValueError(f"the header contains the column {column!r} more than once")
    for line_number, cells in table.rows:
        if any(cells[len(table.column_names) :]):
            raise ValueError(f"line {line_number} has more cells than the header: {table.delimiter.join(cells)!r:.120}")
