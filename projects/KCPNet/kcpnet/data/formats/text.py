"""Read label files as text, JSON or XML. An invalid file raises a ValueError to which the caller adds the path."""

import json
import os
import unicodedata
from pathlib import Path
from typing import Any

from lxml import etree

MAX_LABEL_BYTES = 1 << 30  # Per label file.
_UTF8_BOM = b"\xef\xbb\xbf"
_NOT_UTF8_MESSAGE = "is not UTF-8 text; save it again with the encoding UTF-8"
_XML_ENCODING_ERRORS = (etree.ErrorTypes.ERR_INVALID_CHAR, etree.ErrorTypes.ERR_INVALID_ENCODING)


def normalize_filename(name: str) -> str:
    """Return a comparison key for `name` that ignores case and the Unicode normalization form."""
    return name.lower() if name.isascii() else unicodedata.normalize("NFC", name).casefold()


def read_file_head(path: Path, size: int = 4096) -> bytes:
    """Read the start of a file for format detection.

    NUL bytes are removed, so that a UTF-16 file is detected and then rejected instead of being ignored.

    Args:
        path: the file to read.
        size: the maximum number of bytes to read.

    Returns:
        The bytes without a leading BOM or whitespace. Empty if the file cannot be read.
    """
    try:
        with path.open("rb") as file:
            return file.read(size).replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xff\xfe \t\r\n")
    except OSError:
        return b""


def _read_label_bytes(path: Path) -> bytes:
    with path.open("rb", buffering=0) as file:
        if os.fstat(file.fileno()).st_size > MAX_LABEL_BYTES:
            raise ValueError(f"exceeds the size limit of {MAX_LABEL_BYTES >> 20} MiB for a label file")
        return file.readall()


def read_label_text(path: Path) -> str:
    """Read a UTF-8 file, with or without a BOM."""
    try:
        text = _read_label_bytes(path).decode("utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError(_NOT_UTF8_MESSAGE) from None
    if "\0" in text:
        raise ValueError(_NOT_UTF8_MESSAGE)
    return text


def read_label_lines(path: Path) -> list[tuple[int, str]]:
    """Return the 1-based line number and the stripped text of each non-blank line."""
    lines = enumerate(map(str.strip, read_label_text(path).splitlines()), 1)
    return [(line_number, line) for line_number, line in lines if line]


def read_label_json(path: Path) -> Any:
    """Parse a UTF-8 JSON file."""
    try:
        return json.loads(read_label_text(path))
    except json.JSONDecodeError as error:
        raise ValueError(f"not valid JSON: {error}") from None


def read_label_xml(path: Path) -> Any:
    """Parse an XML file without resolving entities.

    Returns:
        The root element, with all tags in lowercase and without namespaces. None if the file is empty.
    """
    content = _read_label_bytes(path).strip()
    if not content.removeprefix(_UTF8_BOM):
        return None
    try:
        root = etree.fromstring(content, etree.XMLParser(resolve_entities=False, remove_comments=True))
    except etree.XMLSyntaxError as error:
        message = _NOT_UTF8_MESSAGE if error.code in _XML_ENCODING_ERRORS else f"not valid XML: {error.msg}"
        raise ValueError(message) from None
    for element in root.iter(etree.Element):
        tag = element.tag
        if not tag.islower() or tag[0] == "{":
            element.tag = tag.rpartition("}")[2].lower()
    return root
