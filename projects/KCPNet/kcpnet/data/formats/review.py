"""The CSV and GeoJSON downloads of the HTML report: one file of reviewed detections for any number of scenes."""

import statistics
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import shapely

from ...imagery.geo.geojson import get_features, get_geojson_crs, iter_polygons
from ...imagery.geo.georeference import Georeference
from ...imagery.images import open_scene
from ...imagery.reading import Reading
from ...utils.tables import unescape_formula
from .csv_table import normalize_column_name, read_csv_table
from .detection_results import find_local_scene
from .file_index import split_path
from .labels import DEFAULT_CLASS_NAME, ImageRecord, ObjectLabel, ParsedDataset
from .shapes import make_polygon_label, make_rotated_label
from .text import read_file_head, read_label_json

_SUFFIXES = (".csv", ".geojson")

_BOX_COLUMNS = ("x0", "y0", "x1", "y1")
_HULL_COLUMNS = ("hullx", "hully", "hulllength", "hullbeam", "hullangle")
_MARGIN_COLUMN = "labeledmarginpx"
_DECISIONS = ("accepted", "rejected", "unreviewed")
_MAX_UNEDITED_OFFSET_PIXELS = 0.5  # A polygon that is further from its pixel columns has been edited in a GIS.


class _Entry(NamedTuple):
    """A row or a feature.

    Attributes:
        location: such as "line 3", for messages.
        values: its non-empty values as text, by normalized column name.
        ring: the (K, 2) vertices of a feature's polygon, in `crs`.
        crs: the coordinate reference system of `ring`.
    """

    location: str
    values: dict[str, str]
    ring: np.ndarray | None = None
    crs: str = ""

    def parse_numbers(self, *columns: str) -> list[float]:
        """Return the values of `columns`, which may have a decimal comma."""
        try:
            return [float(self.values.get(column, "").replace(",", ".")) for column in columns]
        except ValueError:
            raise ValueError(f"{self.location} must have numbers in {', '.join(columns)}") from None


def is_review_file(path: Path) -> bool:
    """Return whether `path` is a download of the HTML report."""
    return path.suffix.lower() in _SUFFIXES and b"labeled_margin_px" in read_file_head(path).lower()


def _make_entry(location: str, values: dict[str, Any], ring: np.ndarray | None = None, crs: str = "") -> _Entry:
    texts = {normalize_column_name(key): str(value) for key, value in values.items() if value not in (None, "")}
    return _Entry(location, texts, ring, crs)


def _read_entries(path: Path) -> list[_Entry]:
    if path.suffix.lower() == ".csv":
        table = read_csv_table(path, [("image", "review", _MARGIN_COLUMN, *_BOX_COLUMNS)])
        if not table.column_names:
            raise ValueError("expected the columns image, review, labeled_margin_px, x0, y0, x1 and y1")
        return [
            _make_entry(f"line {number}", dict(zip(table.column_names, map(unescape_formula, cells), strict=False)))
            for number, cells in table.rows
        ]
    content, entries = read_label_json(path), []
    for number, feature in enumerate(get_features(content), 1):
        ring = next((rings[0] for rings in iter_polygons(feature)), None)
        entries.append(_make_entry(f"feature {number}", feature["properties"] or {}, ring, get_geojson_crs(content)))
    return entries


def _parse_label(entry: _Entry, georeference: Georeference | None) -> ObjectLabel:
    """Return the label of the pixel columns, or of the polygon if that has been added or edited."""
    class_name, label = entry.values.get("class", DEFAULT_CLASS_NAME), None
    if "x0" in entry.values or entry.ring is None or not georeference:
        label = ObjectLabel(class_name, entry.parse_numbers(*_BOX_COLUMNS))
        if "hullx" in entry.values:
            x, y, length, beam, angle = entry.parse_numbers(*_HULL_COLUMNS)
            label = make_rotated_label(class_name, x, y, length, beam, -angle, label.box)._replace(is_rotated=True)
    if entry.ring is not None and georeference:
        drawn = make_polygon_label(class_name, georeference.to_pixels(entry.ring, entry.crs))
        outline = label and (label if label.polygon is None else label._replace(box=None))
        if not outline or not np.allclose(drawn.xyxy, outline.xyxy, 0, _MAX_UNEDITED_OFFSET_PIXELS):
            return drawn
    assert label
    return label


def _parse_scene(image: ImageRecord, entries: list[_Entry], georeference: Georeference | None) -> None:
    """Set the labels of `image` and, if any entry has a margin, its `labeled_area`."""
    areas = []
    for entry in entries:
        decision = entry.values.get("review", "unreviewed").lower()
        if decision not in _DECISIONS:
            raise ValueError(f"{entry.location} has the review {decision!r}; expected one of {', '.join(_DECISIONS)}")
        if decision == "unreviewed" and "infrastructure" in entry.values:
            continue
        label = _parse_label(entry, georeference)
        (margin,) = entry.parse_numbers(_MARGIN_COLUMN) if _MARGIN_COLUMN in entry.values else (0,)
        if decision != "rejected":
            image.labels.append(label)
            margin = max(margin, 0)  # A ship stays whole, even if an unlabeled neighbor overlaps it.
        areas.append(shapely.box(*label.xyxy).buffer(margin, join_style="mitre"))
    if any(_MARGIN_COLUMN in entry.values for entry in entries):
        image.labeled_area = shapely.union_all(areas)


def _group_by_scene(label_file: Path) -> dict[Path, list[_Entry]]:
    """Return the entries of each scene. A scene that is not at its path may be beside `label_file`."""
    entries = _read_entries(label_file)
    references = dict.fromkeys(entry.values["image"] for entry in entries if "image" in entry.values)
    filename_counts = Counter(split_path(reference)[-1] for reference in references)
    paths = {}
    for reference in references:
        filename = split_path(reference)[-1]
        path = find_local_scene(reference, label_file)
        if path is None and filename_counts[filename] == 1 and (label_file.parent / filename).exists():
            path = label_file.parent / filename
        if path is None:
            raise ValueError(
                f"its scene {reference} is not a local file; run this where `kcpnet detect` ran, put the scene beside "
                "this file, or correct the `image` values"
            )
        paths[reference] = path
    entries_by_path = defaultdict(list)
    for entry in entries:
        if "image" not in entry.values and len(paths) != 1:
            raise ValueError(f"{entry.location} has no `image`, and the file has {len(paths)} scenes")
        entries_by_path[paths[entry.values.get("image") or next(iter(paths))]].append(entry)
    return entries_by_path


def read_reviews(paths: list[Path], read_options: Reading, gsd: float) -> ParsedDataset | None:
    """Read the downloads among `paths`. A rejected detection is background, and any other one is a ship.

    Args:
        paths: files of any kind.
        read_options: how to open the scenes.
        gsd: the meters per pixel to resample georeferenced scenes to. 0 selects their median GSD.
    """
    label_files = list(filter(is_review_file, paths))
    if not label_files:
        return None
    parsed, scene_gsds = ParsedDataset(), []
    images: dict[Path, ImageRecord] = {}
    for label_file in label_files:
        with parsed.capture_errors(label_file):
            for path, entries in _group_by_scene(label_file).items():
                image = ImageRecord(path, label_file)
                with open_scene(path, read_options) as scene:
                    _parse_scene(image, entries, scene.georeference)
                    scene_gsds += [min(scene.gsd)] if scene.georeference and scene.gsd else []
                first = images.setdefault(path.resolve(), image)
                if first.get_comparable_labels() != image.get_comparable_labels():
                    raise ValueError(f"{first.label_file} has other labels for {path}; pass one file as the dataset")
    parsed.images = [image for image in images.values() if image.labeled_area is None or image.labeled_area.area]
    partial_paths = [image.path for image in parsed.images if image.labeled_area is not None]
    parsed.count_notes("scenes are labeled only around the downloaded detections", partial_paths)
    if scene_gsds:
        parsed.gsd = gsd or round(statistics.median_low(scene_gsds), 3)
    return parsed
