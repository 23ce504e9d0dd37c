"""GeoJSON: one file of polygons per georeferenced scene or satellite product, paired by name or by its `image` key."""

import re
import statistics
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from ...imagery.discovery import IMAGE_SUFFIXES, find_scenes, get_scene_stem
from ...imagery.geo.geojson import get_features, get_geojson_crs, iter_polygons
from ...imagery.geo.georeference import WGS84, Georeference
from ...imagery.images import open_scene
from ...imagery.reading import Reading
from ...utils.export_formats import RUN_GEOJSON_MARKER
from ..class_names import get_class_key
from .detection_results import is_result_file, pair_result_file, read_labeled_area
from .file_index import FileIndex
from .labels import DEFAULT_CLASS_NAME, ImageRecord, ObjectLabel, ParsedDataset
from .pairing import pair_label_files
from .review import is_review_file
from .shapes import is_axis_aligned
from .split_lists import apply_split_lists
from .text import normalize_filename, read_file_head, read_label_json

_NO_CLASS_PROPERTY = "none"  # `--format geojson:none` puts all objects in one class.
_NON_GEOREFERENCED_SUFFIXES = IMAGE_SUFFIXES - {".tif", ".tiff", ".jp2"}
_CLASS_WORDS = ("class", "cls", "label", "category", "classification", "type", "kind")  # In order of priority.
_CLASS_KEY_PATTERN = re.compile(
    rf"(ship|vessel|boat|object|obj|target)?(?P<word>{'|'.join(_CLASS_WORDS)})(name|(?P<numeric>id|code|index))?"
)
_FREE_TEXT_KEY_PATTERN = re.compile("name|id$|note|comment|descr|remark")
_NUMERIC_OR_BOOLEAN_PATTERN = re.compile(r"\d|^(true|false|yes|no)$", re.I)
_MAX_UNREPEATED_CLASSES = 5  # A property with more distinct values is categorical only if they repeat.

Properties = dict[str, str]


def _get_exterior_rings(feature: Any, crs: str) -> list[np.ndarray]:
    """Return one (K, 2) ring per object. The two halves of a polygon that is cut at the antimeridian are joined."""
    rings = [polygon[0] for polygon in iter_polygons(feature, strict=True)]
    if crs == WGS84 and len(rings) == 2 and all((np.abs(ring[:, 0]) == 180).any() for ring in rings):
        return [np.concatenate(rings)]
    return rings


def _parse_properties(feature: dict[str, Any]) -> Properties:
    """Return the non-empty properties as strings."""
    properties = {}
    for key, value in (feature.get("properties") or {}).items():
        if isinstance(value, dict):
            value = value.get("name")
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        if value is not None and (text := str(value).strip()):
            properties[key] = text
    return properties


def parse_geojson_features(image: ImageRecord, georeference: Georeference, parsed: ParsedDataset) -> list[Properties]:
    """Parse the polygons of one GeoJSON file.

    Args:
        image: receives one label per polygon in its `label_file`, in pixel coordinates and without a class name.
        georeference: the georeference of the image.
        parsed: receives errors and notes on individual features.

    Returns:
        The feature properties of each label.

    Raises:
        ValueError: if the file is invalid or its coordinates cannot be transformed.
    """
    assert image.label_file
    return parse_features(read_label_json(image.label_file), image, georeference, parsed)


def parse_features(
    content: Any, image: ImageRecord, georeference: Georeference, parsed: ParsedDataset
) -> list[Properties]:
    """Apply `parse_geojson_features` to the GeoJSON document `content`."""
    assert image.label_file
    crs = get_geojson_crs(content)
    example = f"one in {image.label_file}"
    rings, properties = [], []
    for feature_number, feature in enumerate(get_features(content), 1):
        try:
            feature_rings = _get_exterior_rings(feature, crs)
        except ValueError as error:
            parsed.add_error(image.label_file, f"feature {feature_number}: {error}")
            continue
        if not feature_rings:
            parsed.count_note("features have no geometry and are ignored", example)
        elif len(feature_rings) > 1:
            parsed.count_note("features have several polygons, each of which is read as one ship", example)
        rings += feature_rings
        properties += [_parse_properties(feature) for _ in feature_rings]
    if not rings:
        return []

    points = georeference.to_pixels(np.concatenate(rings), crs)
    if not np.isfinite(points).all():
        raise ValueError(f"the coordinates are out of range for {crs}; the GeoJSON order is longitude, latitude")
    polygons = np.split(points, np.cumsum([len(ring) for ring in rings])[:-1])
    for ring, polygon in zip(rings, polygons, strict=True):
        # A north-up box is slightly rotated in the scene's CRS, so both coordinate systems are tested.
        is_rotated = not (is_axis_aligned(ring) or is_axis_aligned(polygon))
        image.labels.append(ObjectLabel("", None, polygon, is_rotated))
    return properties


def _find_class_properties(properties: list[Properties]) -> list[str]:
    """Return the property keys that conventionally hold a class name or, if there are none, a class id, best first."""
    name_ranks: dict[str, tuple[int, int]] = {}
    id_ranks: dict[str, tuple[int, int]] = {}
    for key in dict.fromkeys(key for feature_properties in properties for key in feature_properties):
        if match := _CLASS_KEY_PATTERN.fullmatch(re.sub(r"[\W_]", "", key).lower()):
            ranks = id_ranks if match["numeric"] else name_ranks
            ranks[key] = _CLASS_WORDS.index(match["word"]), len(key)
    ranks = name_ranks or id_ranks
    return sorted(ranks, key=ranks.__getitem__)


def _find_categorical_property(properties: list[Properties]) -> str | None:
    """Return the first property key whose values look like class names: a few distinct, non-numeric strings."""
    values_by_key = defaultdict(list)
    for feature_properties in properties:
        for key, value in feature_properties.items():
            values_by_key[key].append(value)
    for key, values in values_by_key.items():
        max_class_count = len(values) / 2
        if not _FREE_TEXT_KEY_PATTERN.search(key.lower()):
            max_class_count = max(max_class_count, _MAX_UNREPEATED_CLASSES)
        if 2 <= len(set(values)) <= max_class_count and not any(map(_NUMERIC_OR_BOOLEAN_PATTERN.search, values)):
            return key
    return None


def get_class_names(properties: list[Properties], class_property: str | None = None) -> list[str]:
    """Return the class name of each object, or an empty string where it has none.

    Args:
        properties: the feature properties of each object in one file.
        class_property: the case-insensitive key that holds the class name. Detected by default.
    """
    if class_property:
        all_keys = dict.fromkeys(key for feature_properties in properties for key in feature_properties)
        keys = [key for key in all_keys if normalize_filename(key) == normalize_filename(class_property)]
    else:
        keys = _find_class_properties(properties)
    return [next(filter(None, map(feature_properties.get, keys)), "") for feature_properties in properties]


def _report_missing_classes(
    properties_by_image: dict[ImageRecord, list[Properties]], class_property: str | None, parsed: ParsedDataset
) -> None:
    """Add an error or a note for a dataset in which no object has a class name."""
    all_properties = [item for properties in properties_by_image.values() for item in properties]
    if not all_properties or class_property == _NO_CLASS_PROPERTY:
        return
    label_file = next(image.label_file for image in properties_by_image if image.labels)
    if class_property:
        parsed.errors.append(f"{label_file}: no feature has the property {class_property!r}")
    elif candidate_key := _find_categorical_property(all_properties):
        parsed.errors.append(
            f"{label_file}: the property {candidate_key!r} may hold the class. If it does, pass "
            f"--format geojson:{candidate_key}; otherwise pass --format geojson:{_NO_CLASS_PROPERTY}"
        )
    elif keys := sorted({key for feature_properties in all_properties for key in feature_properties}):
        parsed.notes.append(
            f"all objects are in one class; --format geojson:PROPERTY reads the class from one of {', '.join(keys)}"
        )


def assign_class_names(
    properties_by_image: dict[ImageRecord, list[Properties]], class_property: str | None, parsed: ParsedDataset
) -> None:
    """Set the class of each image's labels from their properties. See `read_geojson` for `class_property`."""
    names_by_image = {
        image: get_class_names(properties, class_property) for image, properties in properties_by_image.items()
    }
    classes = {get_class_key(name): name for names in names_by_image.values() for name in names if name}
    if not classes:
        _report_missing_classes(properties_by_image, class_property, parsed)
    default_name = next(iter(classes.values()), DEFAULT_CLASS_NAME)
    for image, names in names_by_image.items():
        # A polygon drawn in a GIS often has no class, which is unambiguous only in a single-class dataset.
        if "" in names and len(classes) > 1:
            parsed.errors.append(f"{image.label_file}: a feature has no class; expected one of {sorted(classes)}")
        elif classes:
            description = "features have no class and are assigned the only class"
            parsed.count_note(description, f"one in {image.label_file}", names.count(""))
        image.labels = [
            label._replace(class_name=name or default_name) for label, name in zip(image.labels, names, strict=True)
        ]


def is_run_geojson(path: Path) -> bool:
    """Return whether `path` has the ships of a whole run, and not those of the scene that it is named after."""
    return RUN_GEOJSON_MARKER.encode() in read_file_head(path)


def _is_feature_collection(path: Path) -> bool:
    return b'"FeatureCollection"' in read_file_head(path)


def read_geojson(
    file_index: FileIndex, read_options: Reading, gsd: float, class_property: str | None = None
) -> ParsedDataset | None:
    """Read georeferenced scenes with GeoJSON labels. Scenes without a GeoJSON file are ignored.

    Args:
        file_index: the files of the dataset.
        read_options: how to open the scenes.
        gsd: the meters per pixel to resample the scenes to. 0 selects the median GSD of the scenes.
        class_property: the property that holds the class name, or "none" for a single class. Detected by default.
    """
    label_files = file_index.get_files(".geojson") + file_index.find_format_files(".json", _is_feature_collection)
    label_files = [path for path in label_files if not (is_review_file(path) or is_run_geojson(path))]
    if not label_files:
        return None
    parsed = ParsedDataset()
    scene_paths = [
        path for path in find_scenes(file_index.files) if path.suffix.lower() not in _NON_GEOREFERENCED_SUFFIXES
    ]
    file_index = file_index.with_images({path: get_scene_stem(path) for path in scene_paths})
    pairs, orphan_files = pair_label_files(file_index, label_files, parsed)
    if all(map(is_result_file, pairs.values())):  # Beside other labels, stray results are probably uncorrected.
        for path in filter(is_result_file, orphan_files):
            pair_result_file(path, pairs, parsed)
        orphan_files = [path for path in orphan_files if not is_result_file(path)]
    if pairs:  # The other files may be an area of interest or a coastline.
        parsed.count_notes("GeoJSON files have no scene with the same name and are ignored", orphan_files)
    else:
        parsed.errors += [f"{path}: requires a georeferenced scene with the same name" for path in orphan_files]

    properties_by_image, scene_gsds = {}, []
    for path, label_file in pairs.items():
        with parsed.capture_errors(label_file), open_scene(path, read_options) as scene:
            if not (scene.georeference and scene.gsd):
                raise ValueError(f"{path} is not georeferenced")
            image = ImageRecord(path, label_file)
            properties_by_image[image] = parse_geojson_features(image, scene.georeference, parsed)
            image.labeled_area = read_labeled_area(image, scene.georeference)
            if image.labeled_area is not None:
                parsed.count_note("scenes are labeled only in the area that was searched", path)
            scene_gsds.append(min(scene.gsd))
            scene_split = file_index.infer_directory_split(path) if path in scene_paths else None
            parsed.add_image(image, scene_split or file_index.infer_directory_split(label_file))
    assign_class_names(properties_by_image, class_property, parsed)
    if scene_gsds:
        parsed.gsd = gsd or round(statistics.median_low(scene_gsds), 3)
    unlabeled_scenes = [path for path in scene_paths if path not in pairs]
    parsed.count_notes("scenes have no GeoJSON file and are ignored", unlabeled_scenes)
    apply_split_lists(file_index, parsed)
    return parsed
