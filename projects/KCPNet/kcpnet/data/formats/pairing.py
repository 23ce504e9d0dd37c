"""Shared logic for formats with one label file per image, which are paired by file name."""

import re
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from operator import attrgetter
from pathlib import Path

from ...errors import DatasetError
from ...utils.files import is_unmodified_output
from .file_index import FileIndex, is_backup, select_best_paths
from .labels import ImageRecord, ParsedDataset
from .split_lists import apply_split_lists, find_listed_images
from .text import normalize_filename

# Fills in an image record from its `label_file`, and adds notes on ignored annotations to the dataset.
LabelFileParser = Callable[[ImageRecord, ParsedDataset], None]

_REDUNDANT_LABELS_NOTE = "label files are ignored because their images have other label files"
# DIOR and DOTA store axis-aligned copies of their rotated labels in directories with these names.
_AXIS_ALIGNED_DIRECTORY_PATTERN = re.compile(r"(?<![a-z])(horizontal|hbb|task2)(?![a-z])", re.I)
_STANDARD_IMAGE_DIRECTORIES = ("jpegimages", "allimages")  # VOC and HRSC2016 have dataset images only in these.
_MASK_STEM_SUFFIXES = ("mask", "seg", "gt", "label")


def pair_label_files(
    file_index: FileIndex,
    label_files: list[Path],
    parsed: ParsedDataset,
    get_image_name: Callable[[Path], str] = attrgetter("stem"),
    format_name: str = "",
) -> tuple[dict[Path, Path], list[Path]]:
    """Pair label files with images. Of several label files for one image, the one with the closest path is used.

    Args:
        file_index: the files of the dataset.
        label_files: the files to pair.
        parsed: receives an error for each ambiguous pairing.
        get_image_name: returns the name of the image that a label file annotates.
        format_name: if set, error messages suggest `--format {format_name}:DIRECTORY`.

    Returns:
        The label file of each paired image, and the label files without an image.
    """
    candidates_by_image, orphan_files = defaultdict(list), []
    for label_file in label_files:
        try:
            split = file_index.infer_directory_split(label_file)
            image_path = file_index.resolve_image(get_image_name(label_file), label_file, split)
        except FileNotFoundError:
            orphan_files.append(label_file)
        except ValueError as error:
            parsed.add_error(label_file, str(error))
        else:
            candidates_by_image[image_path].append(label_file)

    def score_label_file(image_path: Path, label_file: Path) -> tuple:
        path_score = file_index.score_path_match(label_file, image_path, file_index.infer_directory_split(image_path))
        directory = "/".join(file_index.get_directory_parts(label_file))
        return path_score, not _AXIS_ALIGNED_DIRECTORY_PATTERN.search(directory)

    pairs = {}
    for image_path, candidates in candidates_by_image.items():
        best_file, *tied_files = select_best_paths(candidates, key=partial(score_label_file, image_path))
        pairs[image_path] = best_file
        if tied_files:
            message = f"{best_file} has different labels for the same image; move one out of the dataset"
            if format_name:
                message += f", or pass --format {format_name}:DIRECTORY"
            parsed.add_error(tied_files[0], message)
        elif len(candidates) > 1:
            parsed.count_notes(_REDUNDANT_LABELS_NOTE, [path for path in candidates if path != best_file])
    return pairs, orphan_files


def _partition_unpaired_images(file_index: FileIndex, pairs: dict[Path, Path]) -> tuple[list[Path], list[Path]]:
    """Divide the images without a label file into negatives and auxiliary images (masks, copies and figures)."""
    unpaired_images = [path for path in file_index.images if path not in pairs]
    if not unpaired_images:
        return [], []
    standard_images = set(file_index.filter_by_directory(file_index.images, _STANDARD_IMAGE_DIRECTORIES))
    paired_directories = set(map(file_index.get_directory_parts, pairs))
    paired_stems = {normalize_filename(path.stem) for path in pairs}

    def is_auxiliary(path: Path) -> bool:
        directory_parts, stem = file_index.get_directory_parts(path), normalize_filename(path.stem)
        base_stem, _, stem_suffix = stem.rpartition("_")
        if stem_suffix in _MASK_STEM_SUFFIXES and base_stem in paired_stems:
            return True
        if directory_parts in paired_directories:
            return False
        if standard_images:
            return path not in standard_images
        is_mask = any(word in part.lower() for part in directory_parts for word in ("mask", "segmentation"))
        return is_mask or stem in paired_stems or not directory_parts or is_unmodified_output(path)

    negative_images: list[Path] = []
    auxiliary_images: list[Path] = []
    for path in unpaired_images:
        (auxiliary_images if is_auxiliary(path) else negative_images).append(path)
    return negative_images, auxiliary_images


def add_images(
    file_index: FileIndex, pairs: dict[Path, Path], parse_label_file: LabelFileParser, parsed: ParsedDataset
) -> None:
    """Add the paired and the negative images to a dataset, with splits from split lists or directory names.

    Args:
        file_index: the files of the dataset.
        pairs: the label file of each paired image.
        parse_label_file: parses the label file of one image.
        parsed: receives the images, splits, errors and notes.
    """
    _, auxiliary_images = _partition_unpaired_images(file_index, pairs)
    parsed.count_notes("images appear to be masks, copies or figures and are ignored", auxiliary_images)
    ignored_images = set(auxiliary_images)
    for path in file_index.images:
        if path in ignored_images:
            continue
        image = ImageRecord(path, pairs.get(path))
        split = file_index.infer_directory_split(path)
        if image.label_file:
            split = split or file_index.infer_directory_split(image.label_file)
            with parsed.capture_errors(image.label_file):
                parse_label_file(image, parsed)
        parsed.add_image(image, split)
    apply_split_lists(file_index, parsed)


def _select_label_directories(file_index: FileIndex, label_files: list[Path], label_directories: str) -> list[Path]:
    """Return the `label_files` under the comma-separated `label_directories`, each of which must contain some."""
    directory_names = label_directories.lower().split(",")
    for name in directory_names:
        if not file_index.filter_by_directory(label_files, [name]):
            raise DatasetError(f"{file_index.root} has no label files of this format in a directory named {name!r}")
    return file_index.filter_by_directory(label_files, directory_names)


def _pair_remaining_images(
    file_index: FileIndex, pairs: dict[Path, Path], unselected_files: list[Path], parsed: ParsedDataset
) -> dict[Path, Path]:
    """Pair the images that would otherwise become negatives with label files outside the selected directories."""
    negative_images, _ = _partition_unpaired_images(file_index, pairs)
    paired_stems = {path.stem for path in pairs}
    # The split lists of LS-SSDD refer to its chips, while the standard directories hold its whole scenes.
    listed_images = [path for path in find_listed_images(file_index) if path.stem not in paired_stems]
    remaining_images = {*negative_images, *listed_images}
    label_files = [
        path
        for path in unselected_files
        if remaining_images.intersection(file_index.find_images(path.stem)) and not is_unmodified_output(path)
    ]
    return pair_label_files(file_index, label_files, parsed)[0]


def read_per_image_labels(
    file_index: FileIndex,
    label_files: list[Path],
    *,
    parse_label_file: LabelFileParser,
    is_format: Callable[[Path], bool],
    default_directory: str,
    format_name: str = "",
    label_directories: str = "",
    get_image_name: Callable[[Path], str] = attrgetter("stem"),
) -> ParsedDataset | None:
    """Read a dataset that has one label file per image.

    Label files outside the selected directories are treated as copies or conversions. They are read only for images
    that have no other label file.

    Args:
        file_index: the files of the dataset.
        label_files: all candidate label files, which have the same suffix.
        parse_label_file: parses the label file of one image.
        is_format: returns whether a file is in the format. Such a file is an error if it has no image.
        default_directory: the lowercase name of the format's standard label directory, which is selected if it exists.
        format_name: the format's `--format` name, if that option accepts directory names.
        label_directories: comma-separated directory names to select instead of `default_directory`.
        get_image_name: returns the name of the image that a label file annotates.

    Returns:
        The dataset, or None if `label_files` is empty.

    Raises:
        DatasetError: if one of `label_directories` contains no label files.
    """
    if not label_files:
        return None
    if label_directories:
        selected_files = _select_label_directories(file_index, label_files, label_directories)
    else:
        selected_files = file_index.filter_by_directory(label_files, [default_directory]) or label_files

    parsed = ParsedDataset()
    pairs, orphan_files = pair_label_files(file_index, selected_files, parsed, get_image_name, format_name)
    for path in orphan_files:
        if is_backup(path.stem):
            parsed.count_note("label files are backups and are ignored", path)
        elif is_format(path):
            parsed.errors.append(f"{path}: no images match this label file's name")

    used_files = set(selected_files)
    unselected_files = [path for path in file_index.get_files(label_files[0].suffix.lower()) if path not in used_files]
    if unselected_files:
        pairs = _pair_remaining_images(file_index, pairs, unselected_files, parsed) | pairs
        used_files.update(pairs.values())
        redundant_files = [path for path in label_files if path not in used_files and file_index.find_images(path.stem)]
        parsed.count_notes(_REDUNDANT_LABELS_NOTE, redundant_files)
    add_images(file_index, pairs, parse_label_file, parsed)
    return parsed
