"""CVAT for images: one XML file per task or project."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from .annotation_files import AnnotationFile, merge_annotation_files
from .file_index import FileIndex, infer_split
from .labels import ObjectLabel, ParsedDataset
from .shapes import (
    IGNORED_KEYPOINTS_NOTE,
    convert_rle_counts_to_points,
    make_mask_label,
    make_polygon_label,
    make_rotated_label,
    make_rotated_label_from_xyxy,
)
from .text import read_file_head, read_label_xml
from .xml_fields import parse_image_size, parse_numbers

_KEYPOINT_TAGS = ("points", "polyline", "skeleton")


def _parse_shape(shape: Any) -> ObjectLabel:
    fields = dict(shape.attrib)
    class_name, angle = fields["label"].strip(), float(fields.get("rotation", 0))
    if shape.tag == "box":
        return make_rotated_label_from_xyxy(class_name, parse_numbers(fields, ("xtl", "ytl", "xbr", "ybr")), angle)
    if shape.tag == "ellipse":
        x, y, radius_x, radius_y = parse_numbers(fields, ("cx", "cy", "rx", "ry"))
        return make_rotated_label(class_name, x, y, 2 * radius_x, 2 * radius_y, angle)
    if shape.tag == "polygon":
        return make_polygon_label(class_name, [float(value) for value in re.split("[,;]", fields["points"])])
    if shape.tag == "mask":
        # The RLE is row-major and relative to the mask's bounding box, so it is decoded as the transposed mask.
        left, top, width = parse_numbers(fields, ("left", "top", "width"))
        counts = [int(count) for count in fields["rle"].split(",")]
        points = convert_rle_counts_to_points(counts, int(width))[:, ::-1]
        return make_mask_label(class_name, points + np.array([left, top]))
    raise ValueError(f"line {shape.sourceline}: <{shape.tag}> is not a box, ellipse, polygon or mask")


def _read_annotation_file(path: Path, file_index: FileIndex, parsed: ParsedDataset) -> AnnotationFile:
    root = read_label_xml(path)
    if root.find("track") is not None:
        raise ValueError("contains video tracks; export it as `CVAT for images`")
    annotation_file = AnnotationFile.from_path(path, file_index)
    for element in root.iterfind("image"):
        image = annotation_file.add_image(element.attrib["name"], file_index, infer_split(element.get("subset", "")))
        image.declared_size = parse_image_size(dict(element.attrib), ("width", "height"))
        shapes = [shape for shape in element.iterchildren("{*}*") if shape.tag != "tag"]
        # Keypoints that are grouped with an object are ignored. `_parse_shape` rejects all others.
        object_group_ids = {shape.get("group_id") for shape in shapes if shape.tag not in _KEYPOINT_TAGS} - {None, "0"}
        objects = [
            shape
            for shape in shapes
            if shape.tag not in _KEYPOINT_TAGS or shape.get("group_id") not in object_group_ids
        ]
        parsed.count_note(IGNORED_KEYPOINTS_NOTE, f"one in {path}", len(shapes) - len(objects))
        image.labels = list(map(_parse_shape, objects))
    annotation_file.merge_duplicate_images()
    return annotation_file


def read_cvat(file_index: FileIndex) -> ParsedDataset | None:
    """Read and merge all CVAT files in `file_index`."""
    parsed, annotation_files = ParsedDataset(), []
    for path in file_index.get_files(".xml"):
        if not file_index.find_images(path.stem) and b"<annotations>" in read_file_head(path, 512):
            with parsed.capture_errors(path):
                annotation_files.append(_read_annotation_file(path, file_index, parsed))
    return merge_annotation_files(file_index, annotation_files, parsed)
