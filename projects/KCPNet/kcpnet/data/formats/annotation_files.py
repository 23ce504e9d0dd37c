"""Shared logic for formats in which one file annotates many images: COCO, CVAT and Airbus."""

from dataclasses import dataclass, field
from itertools import permutations
from pathlib import Path

from ..class_names import get_class_key
from .file_index import FileIndex, infer_split, is_backup
from .labels import ImageRecord, ParsedDataset
from .split_lists import apply_split_lists


@dataclass(eq=False)
class AnnotationFile:
    """The parsed content of one annotation file.

    Attributes:
        path: the annotation file.
        split: the split inferred from the file name or, failing that, from its directories.
        images: each annotated image, with its own split if the file declares one.
        missing_images: the image names that match no file.
        category_ids: COCO's category id for each class name.
        has_scores: whether all annotations have a score, which indicates model predictions.
    """

    path: Path
    split: str | None
    images: list[tuple[ImageRecord, str | None]] = field(default_factory=list)
    missing_images: list[str] = field(default_factory=list)
    category_ids: dict[str, int | str] = field(default_factory=dict)
    has_scores: bool = False

    @classmethod
    def from_path(cls, path: Path, file_index: FileIndex) -> "AnnotationFile":
        """Create an empty instance whose split is inferred from `path`."""
        return cls(path, infer_split(*file_index.get_directory_parts(path), path.stem))

    def add_image(self, name: str, file_index: FileIndex, split: str | None = None) -> ImageRecord:
        """Resolve an image name and add a record for it.

        Args:
            name: the image name or path as written in the annotation file.
            file_index: the files of the dataset.
            split: the split that the file declares for this image.

        Returns:
            The record for the caller to fill in. For a missing image, a placeholder without a `label_file`.
        """
        try:
            image = ImageRecord(file_index.resolve_image(name, self.path, split or self.split), self.path)
        except FileNotFoundError:
            self.missing_images.append(name)
            return ImageRecord(Path(name))
        self.images.append((image, split))
        return image

    def merge_duplicate_images(self) -> None:
        """Merge the records of the same image. Converters from CSV often list an image once per object."""
        unique_images: dict[Path, tuple[ImageRecord, str | None]] = {}
        for image, split in self.images:
            first_record, _ = unique_images.setdefault(image.path, (image, split))
            if first_record is not image:
                first_record.labels += image.labels
        self.images = list(unique_images.values())


def _exclude_backups(files: list[AnnotationFile], parsed: ParsedDataset) -> list[AnnotationFile]:
    """Remove the files with backup names, unless there are no others."""
    current_files = [file for file in files if not is_backup(file.path.stem)] or files
    parsed.notes += [f"{file.path} is a backup and is ignored" for file in files if file not in current_files]
    return current_files


def _assign_subset_splits(files: list[AnnotationFile]) -> None:
    """Give a subset of a split, such as SSDD's test_inshore.json within test.json, a split named after its file."""
    image_names = {file: {image.path.name for image, _ in file.images} for file in files}
    for subset, superset in permutations(files, 2):
        stem = subset.path.stem.lower()
        is_subset = stem.startswith(f"{superset.path.stem.lower()}_") and image_names[subset] < image_names[superset]
        if is_subset and superset.split and subset.split == superset.split:
            subset.split = stem


def _is_secondary(file: AnnotationFile, files: list[AnnotationFile]) -> bool:
    """Return whether `file` may hold predictions, a sample or the union of the splits in the other `files`."""
    if file.has_scores and not all(other.has_scores for other in files):
        return True
    if file.split:
        return False
    return any((other.split and other.images) or 2 * len(file.images) < len(other.images) for other in files)


def _find_conflicting_image(file: AnnotationFile, images_by_path: dict[Path, ImageRecord]) -> ImageRecord | None:
    """Return the first record in `images_by_path` for which `file` has different labels."""
    for image, _ in file.images:
        existing = images_by_path.get(image.path)
        if existing and existing.get_comparable_labels() != image.get_comparable_labels():
            return existing
    return None


def merge_annotation_files(
    file_index: FileIndex, files: list[AnnotationFile], parsed: ParsedDataset
) -> ParsedDataset | None:
    """Merge the annotation files of one format into a dataset.

    A file is secondary if it has scores while another does not, or if it has no split while another has one or
    annotates more than twice as many images. A secondary file that is inconsistent with the others is ignored with a
    note. A conflict between other files is an error.

    Args:
        file_index: the files of the dataset.
        files: the annotation files that were parsed successfully.
        parsed: holds the errors and notes from parsing, and receives the images and splits.

    Returns:
        `parsed`, or None if there are neither files nor errors.
    """
    if not files and not parsed.errors:
        return None
    files = _exclude_backups(files, parsed)
    _assign_subset_splits(files)
    secondary_files = {file for file in files if _is_secondary(file, files)}

    images_by_path: dict[Path, ImageRecord] = {}
    known_classes: set[str] = set()
    for file in sorted(files, key=lambda file: file in secondary_files):
        conflict = _find_conflicting_image(file, images_by_path)
        file_classes = {get_class_key(label.class_name) for image, _ in file.images for label in image.labels}
        inconsistency = ""
        if conflict:
            inconsistency = f"has conflicting labels for {conflict.path.name}"
        elif not file.images:
            inconsistency = "annotates no existing image"
        elif file_classes and known_classes and file_classes.isdisjoint(known_classes):
            inconsistency = "has no class in common with the other files"
        if inconsistency and file in secondary_files:
            reason = "has scores" if file.has_scores else "has no split in its name"
            parsed.notes.append(f"{file.path} {reason} and {inconsistency}, so it is ignored")
            continue

        known_classes |= file_classes
        parsed.errors += [f"{file.path}: no images are named {name!r}" for name in file.missing_images]
        if conflict:
            parsed.errors.append(
                f"{file.path}: the labels of {conflict.path.name} conflict with those in {conflict.label_file}; "
                "pass one of these files as the dataset"
            )
        parsed.category_ids = file.category_ids | parsed.category_ids
        for image, image_split in file.images:
            split = image_split or file.split
            if not split and image.path not in images_by_path:
                split = file_index.infer_directory_split(image.path)
            parsed.add_image(images_by_path.setdefault(image.path, image), split)

    parsed.images = list(images_by_path.values())
    unlisted_images = [path for path in file_index.images if path not in images_by_path]
    parsed.count_notes("images are in no annotation file and are ignored", unlisted_images)
    if not parsed.splits:
        apply_split_lists(file_index, parsed)
    return parsed
