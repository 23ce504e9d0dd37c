"""Pascal VOC: one XML file per image, including the rotated box extensions of ship datasets and labeling tools."""

import math
import re
from pathlib import Path
from typing import Any

from .file_index import FileIndex
from .labels import ImageRecord, ObjectLabel, ParsedDataset
from .pairing import read_per_image_labels
from .shapes import (
    find_angle_field,
    find_orientation_field,
    make_polygon_label,
    make_rotated_label,
    make_rotated_label_from_xyxy,
)
from .text import read_file_head
from .xml_fields import Fields, get_child_fields, parse_image_size, parse_numbers, read_root_element

_BOX_TAGS = ("xmin", "ymin", "xmax", "ymax")
_SSDD_TAGS = tuple(f"rotated_bbox_{name}" for name in ("cx", "cy", "w", "h", "theta"))
_MBOX_TAGS = tuple(f"mbox_{name}" for name in ("cx", "cy", "w", "h", "ang"))
_STANDARD_OBJECT_TAGS = {"name", "bndbox", "pose", "truncated", "occluded", "difficult"}
_X_TAG_PATTERN = re.compile(r"x_?\d+|x_(left|right)_(top|bottom)")
_POINT_TAG_PATTERN = re.compile(r"(point|pt)\d*")
_MAX_ANGLE_RADIANS = 2 * math.pi + 0.01  # Allows for rounding. A larger angle is probably in degrees.


def _convert_to_degrees(radians: float) -> float:
    if abs(radians) > _MAX_ANGLE_RADIANS:
        raise ValueError(f"the angle {radians:g} must be in radians")
    return math.degrees(radians)


def parse_mbox(class_name: str, fields: Fields, box: list[float] | None) -> ObjectLabel | None:
    """Parse HRSC2016's rotated box.

    Args:
        class_name: the class of the object.
        fields: the children of the element that may contain the `mbox_*` tags.
        box: the axis-aligned box (x0, y0, x1, y1), if the object has one too.

    Returns:
        The label, or None if `fields` has no `mbox_cx`.
    """
    if not fields.get("mbox_cx"):
        return None
    x, y, width, height, radians = parse_numbers(fields, _MBOX_TAGS)
    return make_rotated_label(class_name, x, y, width, height, _convert_to_degrees(radians), box)


def _parse_points(element: Any, fields: Fields) -> list[list[float]]:
    """Parse <x1> and <y1>, DIOR-R's <x_left_top>, <point>x,y</point>, <pt> with <x> and <y>, or <polygon> text."""
    points = [parse_numbers(fields, (tag, f"y{tag[1:]}")) for tag in fields if _X_TAG_PATTERN.fullmatch(tag)]
    for child in element.iterchildren("{*}*"):
        if _POINT_TAG_PATTERN.fullmatch(child.tag):
            coordinates = get_child_fields(child)
            if not coordinates:
                coordinates = dict(zip("xy", (child.text or "").replace(",", " ").split(), strict=False))
            points.append(parse_numbers(coordinates, ("x", "y")))
    if not points and (text := fields.get("polygon") or fields.get("points")):
        values = list(map(float, re.split(r"[\s,;]+", text)))
        points = [values[start : start + 2] for start in range(0, len(values), 2)]
    return points


def _parse_rotated_box(
    class_name: str, fields_by_tag: dict[str, Fields], box: list[float] | None
) -> ObjectLabel | None:
    """Parse a center, size and angle in one of the extensions whose angle convention is known."""
    if fields := fields_by_tag.get("robndbox"):
        x, y, width, height, radians = parse_numbers(fields, ("cx", "cy", "w", "h", "angle"))
        # roLabelImg stores the angle of <w>. RSDD-SAR writes <h> first, and stores the angle of the longer side.
        tags = list(fields)
        if tags.index("h") < tags.index("w"):
            width, height = max(width, height), min(width, height)
        return make_rotated_label(class_name, x, y, width, height, _convert_to_degrees(radians), box)
    if fields := fields_by_tag.get("rotated_bndbox"):
        x, y, width, height, degrees = parse_numbers(fields, _SSDD_TAGS)
        return make_rotated_label(class_name, x, y, width, height, degrees, box)
    for fields in fields_by_tag.values():
        if label := parse_mbox(class_name, fields, box):
            return label
    return None


def _parse_box_attributes(class_name: str, element: Any, box: list[float]) -> ObjectLabel:
    """Apply CVAT's `rotation` attribute to `box`, or record a field that may hold an unsupported orientation."""
    entries = map(get_child_fields, element.iterfind("attributes/attribute"))
    attributes = {entry.get("name", "").lower(): entry.get("value", "") for entry in entries}
    if "rotation" in attributes:
        return make_rotated_label_from_xyxy(class_name, box, *parse_numbers(attributes, ("rotation",)))
    children = {child.tag: len(child) or (child.text or "").strip() for child in element.iterchildren("{*}*")}
    return ObjectLabel(class_name, box, unparsed_field=find_orientation_field(attributes | children | {"bndbox": ""}))


def _parse_object(element: Any) -> ObjectLabel:
    """Parse an <object>. A polygon takes precedence over a rotated box, and that over an axis-aligned box."""
    shape_elements = [element]
    shape_elements += [child for child in element if len(child) and child.tag not in ("part", "attributes", "object")]
    fields_by_tag = {shape.tag: dict(shape.attrib) | get_child_fields(shape) for shape in shape_elements}
    if len(fields_by_tag) < len(shape_elements):
        raise ValueError("an <object> has two shapes with the same tag; use one <object> per ship")
    object_fields = fields_by_tag["object"]
    class_name = object_fields.get("name") or fields_by_tag.get("possibleresult", {}).get("name")
    if not class_name:
        raise ValueError("an <object> has no <name>")
    box_fields = fields_by_tag.get("bndbox", object_fields)
    box = parse_numbers(box_fields, _BOX_TAGS) if any(tag in box_fields for tag in _BOX_TAGS) else None

    # Fast path for standard VOC.
    if len(shape_elements) == 2 and box and len(box_fields) == 4 and object_fields.keys() <= _STANDARD_OBJECT_TAGS:
        return ObjectLabel(class_name, box)

    for shape in shape_elements:
        points = _parse_points(shape, fields_by_tag[shape.tag])
        if len(points) > 2:
            return make_polygon_label(class_name, points, box)
        if len(points) == 2 and shape.tag == "bndbox" and not box:
            box = [*points[0], *points[1]]
    if label := _parse_rotated_box(class_name, fields_by_tag, box):
        return label
    for shape_tag, fields in fields_by_tag.items():
        if angle_tag := find_angle_field(fields):
            raise ValueError(
                f"the unit and direction of <{angle_tag}> in <{shape_tag}> are unknown; "
                "specify the four corners as <x1> to <y4>"
            )
    if not box:
        raise ValueError(f"the <object> {class_name!r} has no <bndbox>, rotated box or polygon")
    return _parse_box_attributes(class_name, element, box)


def parse_voc_annotation(image: ImageRecord, parsed: ParsedDataset) -> None:
    """Parse one VOC file.

    Args:
        image: receives the labels and the declared size from its `label_file`.
        parsed: receives notes on ignored annotations.

    Raises:
        ValueError: if the file is invalid.
    """
    root = read_root_element(image, "annotation", parsed)
    if root is None:
        return
    if (size_element := root.find("size")) is not None:
        image.declared_size = parse_image_size(get_child_fields(size_element), ("width", "height"))
    for element in root.iter("object"):
        if element.findtext("deleted", "").strip() == "1":
            parsed.count_note("labels are marked as deleted and are ignored", f"one in {image.label_file}")
        else:
            image.labels.append(_parse_object(element))
    if any(box.getparent().tag not in ("object", "part") for box in root.iter("bndbox", "robndbox")):
        raise ValueError("a box element is not a child of an <object>")


def _is_voc_file(path: Path) -> bool:
    head = re.sub(rb"(?s)<!--.*?-->", b"", read_file_head(path))
    root_match = re.search(rb"<(?:\w+:)?(\w+)", head)
    return bool(root_match and root_match[1].lower() == b"annotation")


def read_voc(file_index: FileIndex, label_directories: str = "") -> ParsedDataset | None:
    """Read a VOC dataset. Label files are paired with images by file name, since <filename> is often outdated.

    Args:
        file_index: the files of the dataset.
        label_directories: comma-separated names of the directories to read label files from. Detected by default.
    """
    xml_files = file_index.find_format_files(".xml", _is_voc_file)
    return read_per_image_labels(
        file_index,
        [path for path in xml_files if not path.name.lower().endswith(".aux.xml")],
        parse_label_file=parse_voc_annotation,
        is_format=_is_voc_file,
        default_directory="annotations",
        format_name="voc",
        label_directories=label_directories,
    )
