"""Index the files of a dataset directory, and resolve the image names in label files to paths."""

import filecmp
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from copy import copy
from functools import cache
from itertools import islice, takewhile
from pathlib import Path
from typing import NamedTuple

from ...imagery.discovery import IMAGE_SUFFIXES
from .text import normalize_filename

IMAGE_DIRECTORY_NAMES = ("images", "jpegimages", "allimages")
_SPLIT_BY_WORD = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "trainval": "trainval",
    "test": "test",
    "testing": "test",
}
_BACKUP_PATTERN = re.compile(r"(^|[\W_])(backups?|bak|macosx|(old|copy)[\W\d_]*$)([\W\d_]|$)|^runs$", re.I)
_MAX_PROBED_FILES = 40  # Per directory, for format detection.
_MAX_BLANK_FILE_BYTES = 2  # One CRLF.


@cache
def infer_split(*names: str) -> str | None:
    """Infer a split from file or directory names, such as `valid` or `instances_train2017`.

    Args:
        *names: path components. The last one that contains a split word decides.

    Returns:
        "train", "val", "trainval" or "test". None if there is no split word or the name is ambiguous (`train_test`).
    """
    for name in reversed(names):
        words = re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower())
        splits = {_SPLIT_BY_WORD[word] for word in words if word in _SPLIT_BY_WORD}
        if splits == {"train", "val"}:
            return "trainval"
        if splits:
            return splits.pop() if len(splits) == 1 else None
    return None


def is_backup(name: str) -> bool:
    """Return whether a directory name or file stem indicates a backup, a copy or YOLO's `runs` output."""
    return bool(_BACKUP_PATTERN.search(name))


def split_path(path: str) -> list[str]:
    """Split a POSIX or Windows path into its components."""
    return [part for part in path.replace("\\", "/").split("/") if part not in ("", ".")]


def count_common_prefix(first: Sequence[str], second: Sequence[str]) -> int:
    """Return the number of leading elements that are equal in both sequences."""
    return sum(takewhile(bool, map(str.__eq__, first, second)))


def select_best_paths(candidates: Sequence[Path], key: Callable[[Path], tuple]) -> list[Path]:
    """Select the candidates with the highest score.

    Args:
        candidates: the paths to choose from.
        key: returns the score of a path.

    Returns:
        The first best path, followed by the tied paths whose content differs from it.
    """
    if len(candidates) < 2:
        return list(candidates)
    scores = list(map(key, candidates))
    best_score = max(scores)
    first, *ties = (path for path, score in zip(candidates, scores, strict=True) if score == best_score)
    return [first, *(path for path in ties if not (path.is_file() and filecmp.cmp(first, path, shallow=False)))]


class PathMatchScore(NamedTuple):
    """How well a path matches the file that refers to it. Scores compare field by field, and higher is better.

    Attributes:
        declared_directory_count: the number of trailing directories that match those in the reference.
        is_same_split: whether the path is in the split of the referring file.
        proximity: the number of common leading directories, the number of common directory names, and whether both
            files are in the same directory.
        is_in_image_directory: whether the path is under one of `IMAGE_DIRECTORY_NAMES`.
    """

    declared_directory_count: int
    is_same_split: bool
    proximity: tuple[int, int, bool]
    is_in_image_directory: bool


class FileIndex:
    """A case-insensitive index of the files under a dataset directory.

    Attributes:
        root: the dataset directory.
        files: all indexed files.
        images: the image files among `files`.
        backup_files: the files that are excluded because they are in backup directories. Empty if no other
            subdirectory has files.
    """

    def __init__(self, root: Path, files: Iterable[Path]) -> None:
        self.root = root
        self._root_depth = len(root.parts)
        files_by_directory: dict[tuple[str, ...], list[Path]] = defaultdict(list)
        for path in files:
            files_by_directory[path.parts[self._root_depth : -1]].append(path)
        backup_directories = [directory for directory in files_by_directory if any(map(is_backup, directory))]
        self.backup_files: list[Path] = []
        if any(set(files_by_directory).difference(backup_directories)):
            self.backup_files = [path for directory in backup_directories for path in files_by_directory.pop(directory)]
        self.files = [path for paths in files_by_directory.values() for path in paths]

        self.images: list[Path] = []
        self._files_by_suffix: dict[str, list[Path]] = defaultdict(list)
        self._images_by_stem: dict[str, list[Path]] = defaultdict(list)
        for path in self.files:
            # os.path.splitext is several times faster than Path.stem and Path.suffix.
            stem, suffix = os.path.splitext(normalize_filename(path.name))  # noqa: PTH122
            self._files_by_suffix[suffix].append(path)
            if suffix in IMAGE_SUFFIXES:
                self.images.append(path)
                self._images_by_stem[stem].append(path)

    def with_images(self, stems: dict[Path, str]) -> "FileIndex":
        """Return a copy with other images, so that a satellite product of several files can count as one image.

        Args:
            stems: the path of each image, and the name by which label files refer to it.
        """
        file_index = copy(self)
        file_index.images = list(stems)
        file_index._images_by_stem = defaultdict(list)
        for path, stem in stems.items():
            file_index._images_by_stem[normalize_filename(stem)].append(path)
        return file_index

    def get_files(self, *suffixes: str) -> list[Path]:
        """Return the files with any of the lowercase `suffixes`."""
        return [path for suffix in suffixes for path in self._files_by_suffix.get(suffix, ())]

    def get_images_under(self, directory: Path) -> list[Path]:
        """Return the images in `directory` and its subdirectories. Empty if `directory` is above `root`."""
        parts = directory.parts
        depth = len(parts)
        if depth < self._root_depth:
            return []
        return [path for path in self.images if path.parts[:depth] == parts]

    def get_directory_parts(self, path: Path) -> tuple[str, ...]:
        """Return the names of the directories between `root` and the file `path`."""
        return path.parts[self._root_depth : -1]

    def infer_directory_split(self, path: Path) -> str | None:
        """Infer the split of a file from the names of its directories."""
        return infer_split(*self.get_directory_parts(path))

    def find_format_files(self, suffix: str, is_format: Callable[[Path], bool]) -> list[Path]:
        """Find the label files of one annotation format.

        Args:
            suffix: the lowercase suffix of the label files.
            is_format: returns whether the content of a file is in the format.

        Returns:
            All files with `suffix` in each directory where a probed file matches. Files that do not match are
            included, so that they are reported as errors instead of being ignored.
        """
        files_by_directory = defaultdict(list)
        for path in self.get_files(suffix):
            files_by_directory[self.get_directory_parts(path)].append(path)
        label_files = []
        for paths in files_by_directory.values():
            # Most images can be negatives, whose empty label files do not identify a format.
            non_empty_files = (path for path in paths if path.is_file() and path.stat().st_size > _MAX_BLANK_FILE_BYTES)
            if any(map(is_format, islice(non_empty_files, _MAX_PROBED_FILES))):
                label_files += paths
        return label_files

    def filter_by_directory(self, paths: list[Path], directory_names: Sequence[str]) -> list[Path]:
        """Return the `paths` that are under a directory with one of the lowercase `directory_names`."""
        is_match = cache(lambda parts: any(part.lower() in directory_names for part in parts))
        return [path for path in paths if is_match(self.get_directory_parts(path))]

    def score_path_match(
        self, path: Path, referrer: Path, split: str | None, declared_directories: Sequence[str] = ()
    ) -> PathMatchScore:
        """Score a candidate for a file that another file refers to.

        Args:
            path: the candidate.
            referrer: the file that contains the reference.
            split: the split of `referrer`.
            declared_directories: the directory components of the reference.
        """
        parts = list(map(normalize_filename, self.get_directory_parts(path)))
        referrer_parts = list(map(normalize_filename, self.get_directory_parts(referrer)))
        declared_parts = list(map(normalize_filename, declared_directories))
        return PathMatchScore(
            count_common_prefix(declared_parts[::-1], parts[::-1]),
            self.infer_directory_split(path) == split,
            (count_common_prefix(parts, referrer_parts), len({*parts} & {*referrer_parts}), parts == referrer_parts),
            any(part in IMAGE_DIRECTORY_NAMES for part in parts),
        )

    def find_images(self, name: str) -> list[Path]:
        """Find images by file name or stem. If no image has the suffix in `name`, any other suffix matches."""
        name = normalize_filename(name)
        stem, suffix = os.path.splitext(name)  # noqa: PTH122
        matches = self._images_by_stem.get(stem, []) if suffix in IMAGE_SUFFIXES else []
        if len(matches) > 1:
            matches = [path for path in matches if normalize_filename(path.name) == name] or matches
        # The whole name can also be a stem, as "a.png" is for "a.png.jpg". Only an exact match takes precedence.
        stem_matches = self._images_by_stem.get(name, [])
        if matches and (not stem_matches or normalize_filename(matches[0].name) == name):
            return matches
        return stem_matches

    def resolve_image(
        self, reference: str, referrer: Path, split: str | None, is_preferred: Callable[[Path], bool] | None = None
    ) -> Path:
        """Resolve an image reference to exactly one indexed image.

        Args:
            reference: a stem, a file name or a path, possibly from another machine.
            referrer: the file that contains the reference.
            split: the split of `referrer`.
            is_preferred: restricts the candidates, unless it rejects all of them.

        Raises:
            FileNotFoundError: if no image matches.
            ValueError: if different images match equally well.
        """
        *directories, filename = split_path(reference) or [""]
        candidates = self.find_images(filename)
        if len(candidates) > 1:
            candidates = select_best_paths(
                list(filter(is_preferred, candidates)) or candidates,
                key=lambda path: (self.score_path_match(path, referrer, split, directories), filename in path.name),
            )
        if not candidates:
            raise FileNotFoundError(f"no images are named {reference!r}")
        if len(candidates) > 1:
            raise ValueError(f"{reference!r} is ambiguous: it matches {candidates[0]} and {candidates[1]}")
        return candidates[0]
