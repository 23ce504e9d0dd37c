"""LabelMe and compatible tools: one JSON file per image."""

import base64
import io
import math
from collections import defaultdict
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from .file_index import FileIndex, split_path
from .labels import ImageRecord, ObjectLabel, ParsedDataset
from .pairing import read_per_image_labels
from .shapes import (
    IGNORED_KEYPOINTS_NOTE,
    compute_pixel_corners,
    find_orientation_field,
    is_axis_aligned,
    make_mask_label,
    make_polygon_label,
)
from .text import MAX_LABEL_BYTES, read_file_head, read_label_json

_POLYGON_TYPES = ("polygon", "oriented_rectangle", "rotation", "quadrilateral")
_KEYPOINT_TYPES = ("point", "points", "line", "linestrip")
_IGNORED_CLASS_NAMES = ("__ignore__", "_background_")


def _parse_shape(class_name: str, shape_type: str, shape: dict[str, Any]) -> ObjectLabel:
    points = np.array(shape["points"], dtype=np.float64).reshape(-1, 2)
    is_rotated_rectangle = shape_type == "rectangle" and len(points) > 2 and not is_axis_aligned(points)
    if shape_type in _POLYGON_TYPES or is_rotated_rectangle:
        return make_polygon_label(class_name, points)
    if shape_type == "rectangle":  # The corners are stored in drawing order.
        unparsed_field = find_orientation_field(shape | {"points": None})
        return ObjectLabel(class_name, (*points.min(axis=0), *points.max(axis=0)), unparsed_field=unparsed_field)
    if shape_type == "circle":
        radius = math.dist(*points)
        return ObjectLabel(class_name, (*(points[0] - radius), *(points[0] + radius)))
    if shape_type == "mask":
        with Image.open(io.BytesIO(base64.b64decode(shape["mask"])), formats=["PNG"]) as mask:
            pixels = np.argwhere(np.asarray(mask.convert("L")))[:, ::-1] + points.min(axis=0).astype(int)
        return make_mask_label(class_name, compute_pixel_corners(pixels))
    raise ValueError(f"{class_name!r} has the unsupported shape_type {shape_type!r}; draw a polygon or a rectangle")


def _merge_group(labels: list[ObjectLabel]) -> ObjectLabel:
    """Merge the shapes of one object, such as the parts of an occluded ship, or a box and a polygon."""
    class_name = labels[0].class_name
    polygons = [label.polygon for label in labels if label.polygon is not None]
    box = None
    if len(polygons) < len(labels):
        boxes = np.array([label.xyxy for label in labels])
        box = (*boxes[:, :2].min(axis=0), *boxes[:, 2:].max(axis=0))
    return make_polygon_label(class_name, np.concatenate(polygons), box) if polygons else ObjectLabel(class_name, box)


def _parse_label_file(image: ImageRecord, parsed: ParsedDataset) -> None:
    assert image.label_file
    content = read_label_json(image.label_file)
    if content.get("imageWidth") and content.get("imageHeight"):
        image.declared_size = float(content["imageWidth"]), float(content["imageHeight"])
    shapes = [(str(shape.get("shape_type") or "polygon").lower(), shape) for shape in content["shapes"] or ()]
    object_group_ids = {shape.get("group_id") for shape_type, shape in shapes if shape_type not in _KEYPOINT_TYPES}
    example = f"one in {image.label_file}"
    groups = defaultdict(list)
    for shape_type, shape in shapes:
        class_name, group_id = str(shape["label"] or "").strip(), shape.get("group_id")
        if not class_name:
            raise ValueError(f"a {shape_type} has no label")
        if class_name in _IGNORED_CLASS_NAMES or not shape["points"]:
            parsed.count_note("shapes are empty, __ignore__ or _background_ and are ignored", example)
        elif group_id is None:
            image.labels.append(_parse_shape(class_name, shape_type, shape))
        elif shape_type in _KEYPOINT_TYPES and group_id in object_group_ids:
            parsed.count_note(IGNORED_KEYPOINTS_NOTE, example)
        else:
            groups[class_name, group_id].append(_parse_shape(class_name, shape_type, shape))
    image.labels += map(_merge_group, groups.values())
    merged_count = sum(len(labels) > 1 for labels in groups.values())
    parsed.count_note("ships are merged from several shapes with the same group_id", example, merged_count)


def _is_labelme_file(path: Path) -> bool:
    # Search the whole file, since the embedded image data can precede the shapes.
    return b'"shapes"' in read_file_head(path, min(path.stat().st_size, MAX_LABEL_BYTES))


def _get_image_name(file_index: FileIndex, label_file: Path) -> str:
    """Return the file's stem if it identifies one image. `imagePath` is only a fallback, since it is often outdated."""
    stem_matches = file_index.find_images(label_file.stem)
    if len(stem_matches) != 1:
        with suppress(LookupError, OSError, TypeError, ValueError):  # `_parse_label_file` reports invalid files.
            image_path = str(read_label_json(label_file)["imagePath"])
            path_matches = file_index.find_images(split_path(image_path)[-1])
            if path_matches and (not stem_matches or path_matches[0] in stem_matches):
                return image_path
    return label_file.stem


def read_labelme(file_index: FileIndex, label_directories: str = "") -> ParsedDataset | None:
    """Read a LabelMe dataset.

    Args:
        file_index: the files of the dataset.
        label_directories: comma-separated names of the directories to read label files from. Detected by default.
    """
    return read_per_image_labels(
        file_index,
        file_index.find_format_files(".json", _is_labelme_file),
        parse_label_file=_parse_label_file,
        is_format=_is_labelme_file,
        default_directory="annotations",
        format_name="labelme",
        label_directories=label_directories,
        get_image_name=partial(_get_image_name, file_index),
    )
