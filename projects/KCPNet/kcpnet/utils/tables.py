"""CSV formatting that is safe to open in a spreadsheet."""

import csv
import io
from collections.abc import Iterable, Sequence

_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")


def _escape_formula(cell: object) -> object:
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(_FORMULA_PREFIXES) else cell


def unescape_formula(cell: str) -> str:
    """Remove the apostrophe that `format_csv` puts before a formula."""
    return cell[1:] if cell.startswith("'") and cell[1:].startswith(_FORMULA_PREFIXES) else cell


def format_csv(rows: Iterable[Sequence[object]]) -> str:
    """Format `rows` as CSV lines.

    None becomes an empty cell. A string that a spreadsheet would evaluate as a formula gets a leading apostrophe.
    """
    buffer = io.StringIO()
    csv.writer(buffer).writerows(map(_escape_formula, row) for row in rows)
    return buffer.getvalue()
