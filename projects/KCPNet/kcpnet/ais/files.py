"""Opening AIS files by their content: decompression, and the header and encoding of a text file."""

import bz2
import codecs
import csv
import gzip
import io
import lzma
import re
import zipfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path, PurePosixPath
from typing import IO, Any, Literal

import zstandard

_DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
    b"\x28\xb5\x2f\xfd": zstandard.open,
}
_ZIP_SIGNATURE = b"PK\3\4"
_DOCUMENTATION_REGEX = r"^[._]|readme|licen[cs]e|\.(xml|html?|pdf|md|json)$"
_NMEA_PATTERN = re.compile(rb"![A-Z]{2}VD[MO],\d")
_DELIMITERS = ",;\t|"
HEAD_BYTES = 1 << 16


def is_data_file(name: str) -> bool:
    """Return whether a file in an archive or a directory may hold reports, rather than documentation."""
    return not re.search(_DOCUMENTATION_REGEX, name, re.I)


def decompress(file: Any) -> IO[bytes]:
    """Return the content of a gzip, bzip2, xz or Zstandard file, or else `file` itself, which has `peek`."""
    open_stream = next((value for key, value in _DECOMPRESSORS.items() if file.peek(8).startswith(key)), None)
    return open_stream(file) if open_stream else file


def iter_streams(path: Path) -> Iterator[tuple[str, IO[bytes]]]:
    """Yield the name and the decompressed content of a file, or of each data file in a zip archive."""
    with ExitStack() as stack:
        file = stack.enter_context(path.open("rb"))
        if not file.peek(8).startswith(_ZIP_SIGNATURE):
            yield str(path), stack.enter_context(decompress(file))
            return
        archive = stack.enter_context(zipfile.ZipFile(file))
        for member in archive.infolist():
            if not member.is_dir() and is_data_file(PurePosixPath(member.filename).name):
                with archive.open(member) as member_stream, decompress(member_stream) as stream:
                    yield f"{path}/{member.filename}", stream


def is_compressed(stream: IO[bytes]) -> bool:
    """Return whether a stream of `iter_streams` differs from the file on disk."""
    return not isinstance(stream, io.BufferedReader)


def detect_format(head: bytes) -> Literal["parquet", "nmea", "csv"]:
    """Return the format of a file that starts with `head`."""
    if head.startswith(b"PAR1"):
        return "parquet"
    return "nmea" if _NMEA_PATTERN.search(head) else "csv"


def detect_encoding(head: bytes) -> str:
    """Return the encoding of a text file that starts with `head`."""
    return "utf-16" if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"


def parse_header(head: bytes) -> tuple[list[str], str]:
    """Return the column names and the delimiter of a CSV file that starts with `head`."""
    line = next(iter(head.decode(detect_encoding(head), "replace").lstrip("\r\n").splitlines()), "")
    delimiter = max(_DELIMITERS, key=line.count)
    return next(csv.reader([line], delimiter=delimiter), []), delimiter


def needs_repair(head: bytes) -> bool:
    """Return whether DuckDB would misread a CSV file that starts with `head`, unless `repair_csv` copies it."""
    return detect_encoding(head) == "utf-16" or head.removeprefix(codecs.BOM_UTF8).startswith((b"\r", b"\n"))


def repair_csv(source: Path, target: Path, encoding: str) -> None:
    """Copy a CSV file as UTF-8 with LF line ends, without empty lines and unbalanced quotes.

    Names in AIS are free text. An unescaped quote would merge the following rows into one field.
    """
    with source.open(encoding=encoding, errors="replace") as lines, target.open("w", encoding="utf-8") as output:
        output.writelines(line.replace('"', "") if line.count('"') % 2 else line for line in lines if line != "\n")
