"""COCO: one JSON file per split or per dataset, with boxes, polygons or RLE masks."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from .annotation_files import AnnotationFile, merge_annotation_files
from .file_index import FileIndex, infer_split
from .labels import ImageRecord, ObjectLabel, ParsedDataset
from .shapes import (
    convert_rle_counts_to_points,
    find_angle_field,
    find_orientation_field,
    make_mask_label,
    make_polygon_label,
    make_rotated_label_from_xyxy,
)
from .text import MAX_LABEL_BYTES, read_file_head, read_label_json

_GEOMETRY_KEYS = ("bbox", "bbox_mode", "segmentation", "keypoints", "num_keypoints")
# The values of Detectron2's BoxMode, which is not imported because it loads PyTorch.
_XYXY_ABS = 0
_XYWH_ABS = 1
_XYXY_MESSAGE = "x0, y0, x1, y1, but a COCO bbox is x, y, width, height"
# Thresholds for detecting a bbox that holds two corners: by its polygon, or by the statistics of the file.
_MAX_CORNER_MATCH_PIXELS = 2
_MIN_CORNER_MISMATCH_PIXELS = 8
_MIN_BOX_COUNT = 10
_MAX_RELATIVE_COORDINATE = 1.1  # A box that extends further, relative to the image size, is out of bounds.
_MAX_OUT_OF_BOUNDS_FRACTION = 0.25


def _decompress_rle_counts(text: str) -> list[int]:
    """Decode a compressed RLE: 5 bits per character, and from the fourth count on a delta to the count two before.

    pycocotools only decodes to a full mask, which is about 1,000 times slower for a large image.
    """
    counts: list[int] = []
    value = shift = 0
    for character in text.encode("ascii"):
        bits = character - 48
        value |= (bits & 0x1F) << shift
        shift += 5
        if not bits & 0x20:  # No continuation bit.
            if bits & 0x10:  # Sign bit.
                value -= 1 << shift
            counts.append(value + (counts[-2] if len(counts) > 2 else 0))
            value = shift = 0
    return counts


def _parse_segmentation(class_name: str, segmentation: Any, box: list[float] | None) -> ObjectLabel | None:
    if isinstance(segmentation, dict):
        counts = segmentation["counts"]
        if isinstance(counts, bytes):
            counts = counts.decode()
        if isinstance(counts, str):
            counts = _decompress_rle_counts(counts)
        return make_mask_label(class_name, convert_rle_counts_to_points(counts, segmentation["size"][0]), box)
    # All polygons belong to one object. Some tools omit the outer list for a single polygon.
    coordinates = np.concatenate([np.ravel(polygon) for polygon in segmentation])
    return make_polygon_label(class_name, coordinates, box) if len(coordinates) >= 6 else None


def parse_coco_annotation(annotation: dict[str, Any], class_name: str) -> ObjectLabel:
    """Convert a COCO annotation to a label.

    Args:
        annotation: has a `bbox` (x, y, width, height) in pixels, a `segmentation` or both. `area`, `iscrowd` and
            CVAT's `rotation` are optional.
        class_name: the name of the annotation's category.

    Raises:
        ValueError: if the annotation has neither a valid `bbox` nor a `segmentation`.
    """
    box = label = None
    bbox, segmentation = annotation.get("bbox"), annotation.get("segmentation")
    is_crowd = annotation.get("iscrowd") not in (None, 0, "0", "")
    if bbox is not None and len(bbox) == 4:
        x, y, width, height = map(float, bbox)
        box = [x, y, x + width, y + height]
    attributes = annotation.get("attributes")
    angle = attributes.get("rotation") if isinstance(attributes, dict) else None
    if angle is None:
        angle = annotation.get("rotation")
    if segmentation and not (is_crowd and box):
        label = _parse_segmentation(class_name, segmentation, box)
    if box and angle is not None and not (label and label.is_rotated):
        label = make_rotated_label_from_xyxy(class_name, box, float(angle))
    if not (label or box):
        raise ValueError(f"expected a bbox (x, y, width, height) or a segmentation, got the bbox {bbox}")
    area = annotation.get("area")
    label = label or ObjectLabel(class_name, box)
    return label._replace(area=None if area is None else float(area), is_crowd=is_crowd)


def _parse_file_annotation(annotation: dict[str, Any], class_name: str, image: ImageRecord) -> ObjectLabel:
    """Extend `parse_coco_annotation` with the variations of COCO exporters and with consistency checks."""
    bbox, segmentation = annotation.get("bbox"), annotation.get("segmentation")
    if not (bbox or segmentation) and {"bbox", "segmentation"} & annotation.keys():
        return ObjectLabel(class_name, (0, 0, 0, 0))  # Validation counts and removes empty boxes.
    bbox_mode = annotation.get("bbox_mode", _XYWH_ABS)
    if bbox_mode not in (_XYXY_ABS, _XYWH_ABS):
        raise ValueError(f"bbox_mode must be {_XYXY_ABS} (XYXY_ABS) or {_XYWH_ABS} (XYWH_ABS), got {bbox_mode!r}")
    if bbox_mode == _XYXY_ABS and bbox and len(bbox) == 4:
        x0, y0, x1, y1 = map(float, bbox)
        annotation = annotation | {"bbox": [x0, y0, x1 - x0, y1 - y0]}

    label = parse_coco_annotation(annotation, class_name)
    if label.polygon is None or not label.is_rotated:
        extra_fields = {key: value for key, value in annotation.items() if key not in _GEOMETRY_KEYS}
        if angle_key := find_angle_field(extra_fields):
            raise ValueError(
                f"the unit and direction of {angle_key!r} are unknown; specify the four corners as the segmentation"
            )
        if isinstance(attributes := annotation.get("attributes"), dict):
            extra_fields |= attributes
        label = label._replace(unparsed_field=find_orientation_field(extra_fields))
    if label.polygon is not None and label.box is not None:
        max_corner = label.polygon.max(axis=0)
        x0, y0, x1, y1 = label.box
        if (
            math.dist(max_corner, (x1 - x0, y1 - y0)) < _MAX_CORNER_MATCH_PIXELS
            and math.dist(max_corner, (x1, y1)) > _MIN_CORNER_MISMATCH_PIXELS
        ):
            raise ValueError(f"the segmentation shows that the bbox is {_XYXY_MESSAGE}")
    if isinstance(segmentation, dict) and label.polygon is not None:
        height, width = segmentation["size"]
        image.declared_size = image.declared_size or (width, height)
        if image.declared_size != (width, height):
            raise ValueError(f"the mask size {width}×{height} differs from the size of {image.path.name}")
    return label


def _reject_xyxy_boxes(annotation_file: AnnotationFile) -> None:
    """Raise ValueError if every bbox is also a valid pair of corners and many boxes are out of bounds."""
    rows = [
        (*label.xyxy, *image.declared_size)
        for image, _ in annotation_file.images
        if image.declared_size
        for label in image.labels
    ]
    if len(rows) < _MIN_BOX_COUNT:
        return
    min_corners, max_corners, image_sizes = np.split(np.array(rows), 3, axis=1)
    is_out_of_bounds = (max_corners > _MAX_RELATIVE_COORDINATE * image_sizes).any(axis=1)
    if (max_corners - min_corners > min_corners).all() and is_out_of_bounds.mean() > _MAX_OUT_OF_BOUNDS_FRACTION:
        raise ValueError(f"the boxes appear to be {_XYXY_MESSAGE}")


def _normalize_id(identifier: Any) -> str:
    """Map 1, 1.0 and "1" to the same key."""
    return str(int(identifier) if isinstance(identifier, float) else identifier)


def _add_images(
    entries: list[dict[str, Any]], annotation_file: AnnotationFile, file_index: FileIndex
) -> dict[str, ImageRecord]:
    """Add the entries of COCO's `images` to `annotation_file`, and return their records by normalized id."""
    entries_by_id: dict[str, Any] = {}
    for entry in entries:
        image_id = _normalize_id(entry["id"])
        if entries_by_id.setdefault(image_id, entry) != entry:
            raise ValueError(f"two images have the id {image_id}")
    images = {}
    for image_id, entry in entries_by_id.items():
        image = images[image_id] = annotation_file.add_image(entry["file_name"], file_index)
        image.image_id = entry["id"]
        if entry.get("width") and entry.get("height"):
            image.declared_size = float(entry["width"]), float(entry["height"])
    return images


def _parse_annotation_file(path: Path, content: Any, file_index: FileIndex, parsed: ParsedDataset) -> AnnotationFile:
    annotation_file = AnnotationFile.from_path(path, file_index)
    class_names: dict[str, str] = {}
    for category in content["categories"]:
        class_name = "" if category["name"] is None else str(category["name"])
        if class_names.setdefault(_normalize_id(category["id"]), class_name) != class_name:
            raise ValueError(f"two categories have the id {category['id']}")
        annotation_file.category_ids[class_name] = category["id"]

    images = _add_images(content["images"], annotation_file, file_index)
    annotations = content["annotations"]
    for annotation in annotations:
        try:
            if (image_id := _normalize_id(annotation["image_id"])) not in images:
                raise ValueError(f"image_id {image_id} is not in `images`")
            if (category_id := _normalize_id(annotation["category_id"])) not in class_names:
                raise ValueError(f"category_id {category_id} is not in `categories`")
            image = images[image_id]
            image.labels.append(_parse_file_annotation(annotation, class_names[category_id], image))
        except (TypeError, ValueError) as error:
            parsed.add_error(path, f"annotation {annotation.get('id')}: {error}")
    annotation_file.has_scores = bool(annotations) and all("score" in annotation for annotation in annotations)
    annotation_file.merge_duplicate_images()
    _reject_xyxy_boxes(annotation_file)
    return annotation_file


def _is_coco_candidate(path: Path) -> bool:
    """Search for COCO's keys without parsing, since unrelated files such as metrics.json can be invalid JSON."""
    if not path.is_file():
        return False
    content = read_file_head(path, min(path.stat().st_size, MAX_LABEL_BYTES))
    if not content:
        # An empty file named after a split is a failed export. Ignoring it would silently generate another split.
        return bool(infer_split(path.stem))
    has_coco_key = any(key in content for key in (b'"images"', b'"annotations"', b'"licenses"'))
    return has_coco_key and not content.startswith(b"[")


def read_coco(file_index: FileIndex, annotation_file: Path | None = None) -> ParsedDataset | None:
    """Read and merge the COCO files of a dataset.

    Args:
        file_index: the files of the dataset.
        annotation_file: the one annotation file to read. By default, all COCO files in `file_index` are read.
    """
    parsed, annotation_files = ParsedDataset(), []
    for path in [annotation_file] if annotation_file else filter(_is_coco_candidate, file_index.get_files(".json")):
        with parsed.capture_errors(path):
            content = read_label_json(path)
            keys = {key for key in ("images", "annotations", "categories") if isinstance(content.get(key), list)}
            if len(keys) == 3:
                annotation_files.append(_parse_annotation_file(path, content, file_index, parsed))
            elif annotation_file or (
                keys == {"images", "annotations"} and any("bbox" in item for item in content["annotations"])
            ):
                raise ValueError("a COCO file must contain the lists `images`, `annotations` and `categories`")
            elif len(keys) == 2:
                parsed.notes.append(f"{path} has no boxes and is ignored")
    return merge_annotation_files(file_index, annotation_files, parsed)
