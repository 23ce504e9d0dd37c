"""DOTA: one text file per image, with the four corners, the class and the difficulty of one object per line."""

import re
from pathlib import Path

from .file_index import FileIndex
from .labels import ImageRecord, ParsedDataset
from .pairing import read_per_image_labels
from .shapes import make_polygon_label
from .text import read_file_head, read_label_json, read_label_lines

CLASS_NAMES_FILENAME = "dota_class_names.json"  # Maps the token in a row to a class name, which may have spaces.

_HEADER_PATTERN = re.compile(r"'?(imagesource|gsd|acquisition dates?)'?\s*:", re.I)
_ROW_PATTERN = re.compile(
    r"(?P<corners>(?:[-+]?[\d.]+(?:e[-+]?\d+)?[\s,]+){8})(?P<class_name>\S.*?)(?:[\s,]+\d)?", re.I
)
# A number in the class name would be a score, or the start of a second object on the same line.
_EXTRA_NUMBER_PATTERN = re.compile(r"[\s,][-\d.]+([\s,]|$)|^-?\d*\.\d+$")
_MAX_PROBED_LINES = 8


def _parse_label_file(image: ImageRecord, parsed: ParsedDataset) -> None:
    assert image.label_file
    for line_number, line in read_label_lines(image.label_file):
        is_comment = line.startswith("#") and not _ROW_PATTERN.fullmatch(line.lstrip("# "))
        if is_comment or _HEADER_PATTERN.match(line):
            continue
        row = _ROW_PATTERN.fullmatch(line)
        if not row or _EXTRA_NUMBER_PATTERN.search(row["class_name"]):
            raise ValueError(f"line {line_number} is not `x1 y1 x2 y2 x3 y3 x4 y4 class difficulty`: {line!r:.120}")
        corners = list(map(float, row["corners"].replace(",", " ").split()))
        image.labels.append(make_polygon_label(row["class_name"], corners))


def is_dota_file(path: Path) -> bool:
    """Return whether a text file starts with a DOTA header or row.

    A YOLO polygon can have as many values, so a numeric class name counts only in a `labelTxt` directory.
    """
    lines = read_file_head(path).decode(errors="replace").splitlines()
    for line in map(str.strip, lines[:_MAX_PROBED_LINES]):
        if _HEADER_PATTERN.match(line):
            return True
        row = _ROW_PATTERN.fullmatch(line)
        if row and (re.search(r"[^-+\d.eE\s,]", row["class_name"]) or "labeltxt" in str(path).lower()):
            return True
    return False


def read_dota(file_index: FileIndex, label_directories: str = "") -> ParsedDataset | None:
    """Read a DOTA dataset.

    Args:
        file_index: the files of the dataset.
        label_directories: comma-separated names of the directories to read label files from. Detected by default.
    """
    text_files = file_index.find_format_files(".txt", is_dota_file)
    parsed = read_per_image_labels(
        file_index,
        # DOTA's meta/ directory has one header-only file per image.
        [path for path in text_files if file_index.get_directory_parts(path)[-1:] != ("meta",)],
        parse_label_file=_parse_label_file,
        is_format=is_dota_file,
        default_directory="labeltxt",
        format_name="dota",
        label_directories=label_directories,
    )
    for path in file_index.get_files(".json"):
        if parsed and path.name == CLASS_NAMES_FILENAME:
            with parsed.capture_errors(path):
                _restore_class_names(parsed.images, path)
    return parsed


def _restore_class_names(images: list[ImageRecord], path: Path) -> None:
    """Apply the `CLASS_NAMES_FILENAME` file `path` to those `images` whose label files are under its directory."""
    names = read_label_json(path)
    for image in images:
        if image.label_file and image.label_file.is_relative_to(path.parent):
            image.labels = [
                each._replace(class_name=str(names.get(each.class_name, each.class_name))) for each in image.labels
            ]
