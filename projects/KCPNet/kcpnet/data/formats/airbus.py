"""Airbus Ship Detection Challenge: a CSV file with the `ImageId` and RLE mask (`EncodedPixels`) of one ship per row."""

import re
from collections.abc import Callable
from pathlib import Path

import numpy as np

from .annotation_files import AnnotationFile, merge_annotation_files
from .csv_table import read_csv_table
from .file_index import FileIndex
from .labels import DEFAULT_CLASS_NAME, ImageRecord, ObjectLabel, ParsedDataset
from .shapes import convert_runs_to_points, make_mask_label
from .text import read_file_head

_HEADER_PATTERN = re.compile(r"^(?=.*image[ _]?id).*encoded[ _]?pixels", re.I | re.M)
_REQUIRED_COLUMNS = ("imageid", "encodedpixels")
_MISSING_VALUES = ("", "nan", "na", "n/a", "null", "none")  # How pandas and R write an empty cell.

ImageSizeGetter = Callable[[Path], tuple[int, int]]  # Returns (width, height).


def _parse_encoded_pixels(class_name: str, encoded_pixels: str, width: int, height: int) -> ObjectLabel:
    """Parse (start, length) pairs, whose starts are 1-based, column-major pixel indices."""
    values = np.array(encoded_pixels.split(), dtype=np.int64)
    starts, lengths = values[::2] - 1, values[1::2]
    if len(starts) != len(lengths) or min(starts.min(), lengths.min()) < 0:
        raise ValueError("EncodedPixels must consist of pairs of a 1-based start and a length")
    if (starts + lengths).max() > width * height:
        raise ValueError(f"EncodedPixels extends past the end of the image ({width}×{height} pixels)")
    return make_mask_label(class_name, convert_runs_to_points(starts, lengths, height))


def _read_annotation_file(
    path: Path, file_index: FileIndex, get_image_size: ImageSizeGetter, parsed: ParsedDataset
) -> AnnotationFile:
    table = read_csv_table(path, [_REQUIRED_COLUMNS])
    if not table.column_names:
        raise ValueError("the header must contain the columns ImageId and EncodedPixels")
    annotation_file = AnnotationFile.from_path(path, file_index)
    images: dict[str, ImageRecord] = {}
    for line_number, cells in table.rows:
        row = dict(zip(table.column_names, cells, strict=False))
        image_name, encoded_pixels = row.get("imageid"), row.get("encodedpixels", "")
        if not image_name:
            raise ValueError(f"line {line_number} has no ImageId")
        if image_name not in images:
            images[image_name] = annotation_file.add_image(image_name, file_index)
        image = images[image_name]
        if image.label_file and encoded_pixels.lower() not in _MISSING_VALUES:
            class_name = row.get("classid") or row.get("class") or DEFAULT_CLASS_NAME
            try:
                image.labels.append(_parse_encoded_pixels(class_name, encoded_pixels, *get_image_size(image.path)))
            except (OverflowError, ValueError) as error:
                parsed.add_error(path, f"line {line_number}: {error}")
    annotation_file.merge_duplicate_images()
    if annotation_file.images:  # Missing images are not errors, since most users keep only a subset of the 30 GB.
        parsed.count_notes(f"image names in {path} match no file and are ignored", annotation_file.missing_images)
        annotation_file.missing_images = []
    return annotation_file


def read_airbus(file_index: FileIndex, get_image_size: ImageSizeGetter) -> ParsedDataset | None:
    """Read and merge all Airbus tables in a dataset.

    Args:
        file_index: the files of the dataset.
        get_image_size: returns the (width, height) of an image, which is needed to decode its masks.
    """
    parsed, annotation_files = ParsedDataset(), []
    for path in file_index.get_files(".csv", ".tsv"):
        if not _HEADER_PATTERN.search(read_file_head(path).decode(errors="replace")):
            continue
        if "submission" in path.name.lower():  # The sample submission has the same header, but placeholder masks.
            parsed.notes.append(f"{path} is a submission file and is ignored")
            continue
        with parsed.capture_errors(path):
            annotation_files.append(_read_annotation_file(path, file_index, get_image_size, parsed))
    return merge_annotation_files(file_index, annotation_files, parsed)
