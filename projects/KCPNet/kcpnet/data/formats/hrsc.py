"""HRSC2016: one <HRSC_Image> XML file per image."""

from functools import partial
from pathlib import Path

from .file_index import FileIndex
from .labels import DEFAULT_CLASS_NAME, ImageRecord, ObjectLabel, ParsedDataset
from .pairing import read_per_image_labels
from .text import read_file_head
from .voc import parse_mbox
from .xml_fields import get_child_fields, parse_image_size, parse_numbers, read_root_element

_BOX_TAGS = ("box_xmin", "box_ymin", "box_xmax", "box_ymax")


def _parse_label_file(
    image: ImageRecord, parsed: ParsedDataset, *, use_class_ids: bool, unannotated_images: set[ImageRecord]
) -> None:
    root = read_root_element(image, "HRSC_Image", parsed)
    if root is None:
        return
    image_fields = get_child_fields(root)
    image.declared_size = parse_image_size(image_fields, ("img_sizewidth", "img_sizeheight"))
    for fields in map(get_child_fields, root.iter("hrsc_object")):
        class_name = fields["class_id"] if use_class_ids else DEFAULT_CLASS_NAME
        has_only_rotated_box = fields.get("mbox_cx") and not fields.get("box_xmin")
        box = None if has_only_rotated_box else parse_numbers(fields, _BOX_TAGS)
        image.labels.append(parse_mbox(class_name, fields, box) or ObjectLabel(class_name, box))
    if image_fields.get("annotated") == "0" and not image.labels:
        unannotated_images.add(image)


def _is_hrsc_file(path: Path) -> bool:
    return b"<hrsc_image" in read_file_head(path).lower()


def read_hrsc(file_index: FileIndex, use_class_ids: bool = False) -> ParsedDataset | None:
    """Read HRSC2016, excluding the images that it marks as not annotated.

    Args:
        file_index: the files of the dataset.
        use_class_ids: whether each `Class_ID` is a class. By default there is one class, as in the dataset's benchmark.
    """
    unannotated_images: set[ImageRecord] = set()
    parsed = read_per_image_labels(
        file_index,
        file_index.find_format_files(".xml", _is_hrsc_file),
        parse_label_file=partial(_parse_label_file, use_class_ids=use_class_ids, unannotated_images=unannotated_images),
        is_format=_is_hrsc_file,
        default_directory="annotations",
    )
    if parsed is None:
        return None
    unannotated_paths = sorted(image.path for image in unannotated_images)
    parsed.count_notes("images are marked as not annotated and are ignored", unannotated_paths)
    for images in (parsed.images, *parsed.splits.values()):
        images[:] = [image for image in images if image not in unannotated_images]
    if not use_class_ids:
        parsed.notes.append("HRSC2016's ship types are merged into one class; --format hrsc:types keeps each Class_ID")
    return parsed
