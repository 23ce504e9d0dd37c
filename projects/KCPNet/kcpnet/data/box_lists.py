"""Read lists of axis-aligned boxes from CSV tables, VOC annotations, detection results and GeoJSON files."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..errors import DatasetError, ImageryError
from ..imagery.discovery import get_scene_stem
from ..imagery.scene import Scene
from .formats.csv_table import CsvTable, find_column_set, read_csv_table
from .formats.geojson import get_class_names, parse_geojson_features
from .formats.labels import ImageRecord, ParsedDataset
from .formats.text import read_file_head, read_label_json
from .formats.voc import parse_voc_annotation

_CORNER_COLUMN_SETS = (("x0", "y0", "x1", "y1"), ("x1", "y1", "x2", "y2"), ("xmin", "ymin", "xmax", "ymax"))
_CLASS_COLUMNS = ("class", "classname", "label", "category")
_IMAGE_COLUMNS = ("image", "imagepath", "imagename", "filename")
_SUMMARY_CELL_PATTERN = re.compile(r"((grand|sub)[ -]?)?totals?:?|sum:?|mean:?|average:?", re.I)
_DIGIT_GROUPS_PATTERN = re.compile(r"[1-9]\d{0,2}([.,]\d{3})+")
# Tables with these delimiters can have decimal commas. The values are the characters that may group thousands instead.
_AMBIGUOUS_SEPARATORS_BY_DELIMITER = {";": ".", "\t": ".,"}
_MIN_NUMBERS_PER_ROW = 3  # Distinguishes a data row, even with one invalid coordinate, from a title or a comment.
_MIN_PLAUSIBLE_BOX_PIXELS = 2
_MAX_CENTER_SHIFT_PIXELS = 0.1  # Allows for `detect` rounding its coordinates to about 1 cm.


class BoxRecord(NamedTuple):
    """One box, with the metadata that its file provides.

    Attributes:
        corners: (x0, y0, x1, y1) in pixels.
        class_name: the name of the class.
        score: the detection score.
        image: the path or URL of the image.
    """

    corners: list[float]
    class_name: str = ""
    score: float | None = None
    image: str = ""


class BoxList(NamedTuple):
    """The content of a box file.

    Attributes:
        boxes: the boxes in file order.
        image_size: the (width, height) of the image, if the file is a detection result.
    """

    boxes: list[BoxRecord]
    image_size: tuple[int, int] | None = None


def _parse_number(text: str) -> float | None:
    """Parse a number with a decimal point or comma. Return None for any other text."""
    try:
        return float(text.replace(",", "."))
    except ValueError:
        return None


def _is_comment(line: str) -> bool:
    """Distinguish comments from NumPy's header and from data rows that start with an id (#1) or Excel's #N/A."""
    if not line.lstrip().startswith("#"):
        return False
    words = re.split(r"[\s,;]+", line.strip().lstrip("# ").replace("_", "").lower())
    number_count = sum(bool(re.fullmatch(r'"?-?[\d.]+"?', word)) for word in words)
    return number_count < _MIN_NUMBERS_PER_ROW and not find_column_set(words, _CORNER_COLUMN_SETS)


def _get_corner_cells(table: CsvTable, cells: list[str]) -> list[str]:
    if table.required_columns:
        return [cells[table.column_names.index(column)] for column in table.required_columns]
    return [cell for cell in cells if cell]


def _parse_box_row(table: CsvTable, line_number: int, cells: list[str]) -> BoxRecord:
    try:
        corner_cells = _get_corner_cells(table, cells)
        if table.delimiter in _AMBIGUOUS_SEPARATORS_BY_DELIMITER:
            corner_cells = [cell.replace(",", ".") for cell in corner_cells]
        x0, y0, x1, y1 = map(float, corner_cells)
    except (IndexError, ValueError):
        line = table.delimiter.join(cells)
        raise ValueError(f"line {line_number} is not x0, y0, x1, y1 in pixels: {line!r}") from None
    row = {column: " ".join(cell.split()) for column, cell in zip(table.column_names, cells, strict=False)}
    class_name = next(filter(None, map(row.get, _CLASS_COLUMNS)), "")
    image = next(filter(None, map(row.get, _IMAGE_COLUMNS)), "")
    return BoxRecord([x0, y0, x1, y1], class_name, _parse_number(row.get("score", "")), image)


def _reject_summary_rows(table: CsvTable, corners: np.ndarray) -> None:
    """Raise ValueError for a row that is labeled as a total, or a last row that is the sum of at least three others."""
    line_numbers = [number for number, cells in table.rows if any(map(_SUMMARY_CELL_PATTERN.fullmatch, cells))]
    if len(corners) > 3 and np.allclose(corners[:-1].sum(axis=0), corners[-1]):
        line_numbers.append(table.rows[-1][0])
    if line_numbers:
        raise ValueError(f"line {line_numbers[0]} is a summary row, not a box; delete it")


def _reject_thousands_separators(table: CsvTable, corners: np.ndarray) -> None:
    """Raise ValueError if 1.200 could mean 1200, unless all values have 3 decimals and the sizes are plausible."""
    for separator in _AMBIGUOUS_SEPARATORS_BY_DELIMITER.get(table.delimiter, ""):
        values = [cell for _, cells in table.rows for cell in _get_corner_cells(table, cells) if separator in cell]
        if not values or not all(map(_DIGIT_GROUPS_PATTERN.fullmatch, values)):
            continue
        if len(values) < corners.size or (corners[:, 2:] - corners[:, :2]).min() < _MIN_PLAUSIBLE_BOX_PIXELS:
            raise ValueError(
                f"{separator!r} in {values[0]} can be a decimal or a thousands separator; "
                "save the table without thousands separators"
            )


def _read_csv_boxes(path: Path) -> BoxList:
    """Read four numbers per row, or any columns under a header that names the corners."""
    table = read_csv_table(path, _CORNER_COLUMN_SETS, _is_comment)
    for line_number, cells in table.title_rows:
        if sum(_parse_number(cell) is not None for cell in cells) >= _MIN_NUMBERS_PER_ROW:
            raise ValueError(f"line {line_number} has data above the header; move the header to the first line")
    boxes = [_parse_box_row(table, line_number, cells) for line_number, cells in table.rows]
    corners = np.array([box.corners for box in boxes])
    _reject_summary_rows(table, corners)
    _reject_thousands_separators(table, corners)
    return BoxList(boxes)


def _read_json_boxes(path: Path) -> BoxList:
    """Read a result of `kcpnet detect`, or a plain list of [x0, y0, x1, y1]."""
    content = read_label_json(path)
    if not isinstance(content, dict):
        return BoxList([BoxRecord(corners) for corners in content])
    image = str(content.get("image", ""))
    boxes = [
        BoxRecord(detection["box"], str(detection.get("class", "")), detection.get("score"), image)
        for detection in content["detections"]
    ]
    return BoxList(boxes, (content["width"], content["height"]) if "width" in content else None)


def _read_voc_boxes(path: Path) -> BoxList:
    record = ImageRecord(path, label_file=path)
    parse_voc_annotation(record, ParsedDataset())
    return BoxList([BoxRecord(list(label.xyxy), label.class_name) for label in record.labels])


@contextmanager
def _wrap_parse_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise DatasetError(f"{path}: cannot read boxes: {error}") from error


def _validate_boxes(boxes: list[BoxRecord], path: Path) -> list[BoxRecord]:
    """Return `boxes` with float corners. Each must be finite and non-empty in float32, which the operators use."""
    corners = np.array([box.corners for box in boxes], dtype=np.float64).reshape(len(boxes), 4)
    with np.errstate(over="ignore"):
        float32_corners = corners.astype(np.float32)
    is_valid = np.isfinite(float32_corners).all(axis=1) & (float32_corners[:, 2:] > float32_corners[:, :2]).all(axis=1)
    if not is_valid.all():
        invalid_box = corners[~is_valid][0].tolist()
        raise DatasetError(f"{path}: the box {invalid_box} is reversed, empty or not finite; expected x0, y0, x1, y1")
    return [box._replace(corners=row) for box, row in zip(boxes, corners.tolist(), strict=True)]


def read_box_list(path: Path) -> BoxList:
    """Read boxes in pixel coordinates, with their metadata.

    Args:
        path: a VOC .xml file, a .json file or, with any other suffix, a delimited text table.

    Raises:
        DatasetError: if the file is invalid or ambiguous, or contains an invalid box.
    """
    read_file = {".xml": _read_voc_boxes, ".json": _read_json_boxes}.get(path.suffix.lower(), _read_csv_boxes)
    with _wrap_parse_errors(path):
        box_list = read_file(path)
        return box_list._replace(boxes=_validate_boxes(box_list.boxes, path))


def read_boxes(path: Path) -> np.ndarray:
    """Return the boxes of `read_box_list` as a float32 array of shape (N, 4), in (x0, y0, x1, y1) order."""
    return np.array([box.corners for box in read_box_list(path).boxes], np.float32).reshape(-1, 4)


def is_geojson_file(path: Path) -> bool:
    """Return whether `path` is a .geojson file, or a .json file with GeoJSON features."""
    suffix = path.suffix.lower()
    return suffix == ".geojson" or (suffix == ".json" and b'"Feature' in read_file_head(path))


def read_geojson_boxes(path: Path, image: str, scene: Scene) -> list[BoxRecord]:
    """Read the bounding box of each polygon in a GeoJSON file.

    A polygon that `kcpnet detect` wrote for the same image is a rotated box. Unless the polygon was moved, its tighter
    `box` property is returned instead.

    Args:
        path: the GeoJSON file.
        image: the path or URL that `scene` was opened from.
        scene: defines the pixel coordinates of the boxes.

    Raises:
        DatasetError: if the file is invalid.
        ImageryError: if `scene` is not georeferenced.
    """
    if not scene.georeference:
        raise ImageryError(f"{path} has map coordinates, but {scene.name} is not georeferenced")
    with _wrap_parse_errors(path):
        record, parsed = ImageRecord(path, label_file=path), ParsedDataset()
        properties = parse_geojson_features(record, scene.georeference, parsed)
        if parsed.errors:
            raise DatasetError(parsed.errors[0])

        lonlats = np.full((len(properties), 2), np.nan)
        declared_image = read_label_json(path).get("image")
        if declared_image and get_scene_stem(declared_image) == get_scene_stem(image):
            for index, feature_properties in enumerate(properties):
                lonlats[index] = [float(feature_properties.get(key, "nan")) for key in ("longitude", "latitude")]
        detected_centers = scene.georeference.to_pixels(lonlats)

        boxes = []
        for label, class_name, feature_properties, detected_center in zip(
            record.labels, get_class_names(properties), properties, detected_centers, strict=True
        ):
            bounds = np.array(label.xyxy)
            center_shift = np.abs((bounds[:2] + bounds[2:]) / 2 - detected_center).max()
            if "box" in feature_properties and center_shift < _MAX_CENTER_SHIFT_PIXELS:
                corners = json.loads(feature_properties["box"])
            else:
                corners = bounds.round(2).tolist()
            boxes.append(BoxRecord(corners, class_name, _parse_number(feature_properties.get("score", ""))))
        return _validate_boxes(boxes, path)
