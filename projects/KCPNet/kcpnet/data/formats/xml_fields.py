"""Helpers for the XML annotation formats: Pascal VOC, HRSC2016 and CVAT."""

from typing import Any

from .labels import ImageRecord, ParsedDataset
from .text import read_label_xml

Fields = dict[str, str]  # The text of an element's children by tag, or its attributes by name.


def read_root_element(image: ImageRecord, expected_tag: str, parsed: ParsedDataset) -> Any:
    """Parse `image.label_file` and check its root tag.

    Args:
        image: the image whose label file to parse.
        expected_tag: the required root tag, in any case.
        parsed: receives a note if the file is empty.

    Returns:
        The root element, or None if the file is empty.
    """
    assert image.label_file
    root = read_label_xml(image.label_file)
    if root is None:
        parsed.count_note("XML files are empty, so their images are used as negatives", image.label_file)
    elif root.tag != expected_tag.lower():
        raise ValueError(f"expected the root element <{expected_tag}>, got <{root.tag}>")
    return root


def get_child_fields(element: Any) -> Fields:
    """Return the stripped text of each child element, by tag."""
    return {child.tag: (child.text or "").strip() for child in element if isinstance(child.tag, str)}


def parse_numbers(fields: Fields, tags: tuple[str, ...]) -> list[float]:
    """Return the values of `tags` as floats. Raise ValueError if one is missing or not a number."""
    values = []
    for tag in tags:
        try:
            values.append(float(fields.get(tag, "")))
        except ValueError:
            raise ValueError(f"<{tag}> must be a number, got {fields.get(tag)!r}") from None
    return values


def parse_image_size(fields: Fields, tags: tuple[str, str]) -> tuple[float, float] | None:
    """Return the (width, height) in `tags`, or None if either is missing or 0."""
    if any(fields.get(tag, "") == "" for tag in tags):
        return None
    width, height = parse_numbers(fields, tags)
    return (width, height) if width and height else None
