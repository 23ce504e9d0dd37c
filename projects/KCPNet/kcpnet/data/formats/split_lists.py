"""Split lists: text files that name the images of one split, such as ImageSets/Main/train.txt."""

import re
from collections import defaultdict
from contextlib import suppress
from itertools import chain
from pathlib import Path

from .file_index import FileIndex, infer_split, split_path
from .labels import ImageRecord, ParsedDataset
from .text import read_file_head, read_label_lines

_SPLIT_NAME_PATTERN = re.compile("train|val|valid|validation|trainval|test", re.I)
_SUBSET_NAME_PATTERN = re.compile(r"(train|val|test)[_-]\w+", re.I)  # For example SSDD's test_inshore.
_CLASS_LIST_LINE_PATTERN = re.compile(rb"\S+ +-?[01]\s")  # VOC's per-class lists have a flag after each name.
_SECOND_COLUMN_PATTERN = re.compile(r"[\s,;]+(-?[01]|\S+\.(xml|txt|json))$", re.I)


def _get_filename(path: str) -> str:
    return (split_path(path) or [""])[-1]


def _parse_image_name(line: str, file_index: FileIndex) -> str:
    """Return the image name in `line`, without a trailing VOC class flag or label file path."""
    line = line.strip('"')
    if file_index.find_images(_get_filename(line)):
        return line
    return _SECOND_COLUMN_PATTERN.sub("", line)


def _find_line_images(line: str, file_index: FileIndex) -> list[Path]:
    return file_index.find_images(_get_filename(_parse_image_name(line.strip(), file_index)))


def _is_split_list(path: Path, file_index: FileIndex) -> bool:
    if not (_SPLIT_NAME_PATTERN.search(path.name) and infer_split(path.stem)) or file_index.find_images(path.stem):
        return False
    if _SPLIT_NAME_PATTERN.fullmatch(path.stem):
        return True
    lines = read_file_head(path).decode(errors="replace").splitlines()
    return any(_find_line_images(line, file_index) for line in lines)


def _find_split_lists(file_index: FileIndex) -> dict[str, list[Path]]:
    """Find the lists of each split. An exact name (test.txt) takes precedence over ship_test.txt or test2017.txt."""
    paths = [path for path in file_index.get_files(".txt") if _is_split_list(path, file_index)]
    # VOC has lists for other tasks, such as segmentation, next to ImageSets/Main.
    paths = (
        file_index.filter_by_directory(paths, ["main"]) or file_index.filter_by_directory(paths, ["imagesets"]) or paths
    )
    exact_splits = {infer_split(path.stem) for path in paths if _SPLIT_NAME_PATTERN.fullmatch(path.stem)}
    lists_by_split = defaultdict(list)
    for path in paths:
        split, is_exact = infer_split(path.stem) or "", _SPLIT_NAME_PATTERN.fullmatch(path.stem)
        if exact_splits and not is_exact and _CLASS_LIST_LINE_PATTERN.match(read_file_head(path) + b"\n"):
            continue
        if is_exact or split not in exact_splits:
            lists_by_split[split].append(path)
        elif _SUBSET_NAME_PATTERN.fullmatch(path.stem):
            lists_by_split[path.stem.lower()].append(path)
    return lists_by_split


def find_listed_images(file_index: FileIndex) -> set[Path]:
    """Return all images that match a line of any split list."""
    lines: list[str] = []
    for list_file in chain(*_find_split_lists(file_index).values()):
        with suppress(OSError, ValueError):  # `apply_split_lists` reports unreadable lists.
            lines += [line for _, line in read_label_lines(list_file)]
    return {path for line in lines for path in _find_line_images(line, file_index)}


def _resolve_listed_image(
    line: str, list_file: Path, split: str, file_index: FileIndex, images: dict[Path, ImageRecord]
) -> Path:
    """Resolve one line of a split list to an image.

    HRSC2016 stores each image in FullDataSet/ and again in Train/ or Test/. All lists must resolve to the same copy,
    so a labeled copy outside the split directories takes precedence.
    """
    name = _parse_image_name(line, file_index)
    labeled_copies = [path for path in file_index.find_images(name) if path in images and images[path].label_file]
    has_unsplit_copy = any(file_index.infer_directory_split(path) is None for path in labeled_copies)
    return file_index.resolve_image(name, list_file, None if has_unsplit_copy else split, images.__contains__)


def _read_split_list(
    list_file: Path, split: str, file_index: FileIndex, images: dict[Path, ImageRecord], parsed: ParsedDataset
) -> list[ImageRecord]:
    split_images = []
    with parsed.capture_errors(list_file):
        for line_number, line in read_label_lines(list_file):
            try:
                path = _resolve_listed_image(line, list_file, split, file_index, images)
            except (FileNotFoundError, ValueError) as error:
                if not line.startswith("#"):
                    parsed.errors.append(f"{list_file}: line {line_number}: {error}")
                continue
            if path in images:
                split_images.append(images[path])
            else:
                parsed.count_note("listed images have no labels and are ignored", path)
    return split_images


def apply_split_lists(file_index: FileIndex, parsed: ParsedDataset) -> None:
    """Update `parsed.splits` from the split lists in `file_index`, which take precedence over directory names."""
    images = {image.path: image for image in parsed.images}
    listed_splits: dict[str, list[ImageRecord]] = {}
    for split, list_files in _find_split_lists(file_index).items():
        split_images = listed_splits[split] = []
        for list_file in list_files:
            split_images += _read_split_list(list_file, split, file_index, images, parsed)
        # Release 0.2.0 read only the exactly named lists of VOC datasets.
        is_voc = any(image.label_file and image.label_file.suffix.lower() == ".xml" for image in split_images)
        if split == infer_split(split) and not (is_voc and _SPLIT_NAME_PATTERN.fullmatch(list_files[0].stem)):
            parsed.split_file_ignored_by_0_2_0 = list_files[0]
        if not split_images:
            parsed.notes.append(f"{list_files[0]} lists no usable image")
    if listed_splits:
        listed_names = {image.path.name for split_images in listed_splits.values() for image in split_images}
        directory_splits = {
            split: [image for image in split_images if image.path.name not in listed_names]
            for split, split_images in parsed.splits.items()
        }
        parsed.splits = directory_splits | listed_splits
