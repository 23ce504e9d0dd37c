"""Load a dataset in any supported annotation format."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..errors import DatasetError, KCPNetError
from ..imagery.discovery import list_images
from ..imagery.io.storage import list_files
from ..imagery.reading import Reading
from .builder import build_dataset, build_samples, raise_validation_errors, sort_samples_by_name
from .class_names import get_class_key
from .dataset import MAIN_SPLITS, Dataset, Sample
from .formats import yolo_config
from .formats.coco import read_coco
from .formats.file_index import FileIndex
from .formats.labels import ImageRecord, ParsedDataset
from .formats.registry import AUTO_FORMAT, get_first_label_file, parse_format_option, parse_matching_formats
from .formats.review import is_review_file, read_reviews
from .formats.run_layers import RUN_FILE_SUFFIXES, read_run_layers
from .formats.yolo import read_yolo_from_config
from .image_info import ImageInfoReader
from .split_record import SplitRecord
from .splits import complete_splits, resolve_declared_splits

_BOX_TOLERANCE_PIXELS = 1.01  # Converters disagree on whether VOC coordinates are 1-based.
_DEFAULT_BACKGROUND_DIRECTORY = "scenery"  # Relative to the dataset's root.


class _Candidate(NamedTuple):
    """The result of loading a directory in one annotation format."""

    dataset: Dataset
    parsed: ParsedDataset
    missing_splits: tuple[str, ...]


def _list_background_images(directory: Path) -> dict[str, list[ImageRecord]]:
    """Return the images of each background class, which is a subdirectory that has images."""
    paths_by_class = {path.name: list_images(path) for path in sorted(directory.glob("[!.]*")) if path.is_dir()}
    return {name: [ImageRecord(path) for path in paths] for name, paths in paths_by_class.items() if paths}


def _parse_annotations(
    path: Path, format_option: str, info_reader: ImageInfoReader, background_directory: str | Path
) -> tuple[Path, dict[str, ParsedDataset]]:
    """Return the dataset's root, and its parsed labels in each annotation format that matches."""
    backup_files: Sequence[Path] = ()

    def index_files(root: Path) -> FileIndex:
        nonlocal backup_files
        background_images = _list_background_images(Path(background_directory or root / _DEFAULT_BACKGROUND_DIRECTORY))
        excluded = {image.path for image in chain(*background_images.values())}
        files = list_files(root)
        index = FileIndex(root, [file for file in files if file not in excluded] if excluded else files)
        backup_files = index.backup_files
        return index

    def get_image_size(image_path: Path) -> tuple[int, int]:
        return info_reader.read(image_path)[:2]

    suffix, format_name = path.suffix.lower(), parse_format_option(format_option)[0]
    if path.is_dir():
        root = path
        parsed_by_format = parse_matching_formats(
            index_files(root), format_option, info_reader.read_options, info_reader.gsd, get_image_size
        )
    elif not path.exists():
        raise DatasetError(f"{path} does not exist")
    elif suffix in yolo_config.CONFIG_SUFFIXES and format_name in (AUTO_FORMAT, "yolo"):
        root, parsed = read_yolo_from_config(path, index_files)
        parsed_by_format = {"yolo": parsed}
    elif suffix == ".json" and format_name in (AUTO_FORMAT, "coco"):
        index = index_files(path.parent)
        if not index.images:  # The file is in a directory such as annotations/, a sibling of the image directory.
            path = path.absolute()
            index = index_files(path.parent.parent)
        root, parsed_by_format = index.root, {"coco": read_coco(index, annotation_file=path) or ParsedDataset()}
    elif is_review_file(path) and format_name in (AUTO_FORMAT, "review"):
        reviews = read_reviews([path], info_reader.read_options, info_reader.gsd)
        root, parsed_by_format = path.parent, {"review": reviews or ParsedDataset()}
    elif suffix in RUN_FILE_SUFFIXES and format_name in (AUTO_FORMAT, "geojson"):
        parsed = read_run_layers(path, info_reader.read_options, info_reader.gsd)
        root, parsed_by_format = path.parent, {"geojson": parsed}
    else:
        raise DatasetError(
            f"{path} is not a directory, a YOLO dataset's YAML or .data file, a COCO file, "
            "a run's GeoPackage, KMZ or GeoJSON file, or a download of the report"
        )
    for parsed in parsed_by_format.values():
        parsed.count_notes("files in backup or run directories are not used", backup_files)
    return root, parsed_by_format


def _has_same_objects(first: Sample, second: Sample) -> bool:
    is_close = (np.abs(first.boxes[:, None] - second.boxes) <= _BOX_TOLERANCE_PIXELS).all(axis=2)
    is_match = is_close & (first.classes[:, None] == second.classes)
    return len(first.boxes) == len(second.boxes) and is_match.any(axis=0).all() and is_match.any(axis=1).all()


def _is_same_dataset(first: Dataset, second: Dataset) -> bool:
    """Return whether two datasets have the same classes, splits, images and objects."""
    if list(map(get_class_key, first.class_names)) != list(map(get_class_key, second.class_names)):
        return False
    if first.splits.keys() != second.splits.keys():
        return False
    for split, samples in first.splits.items():
        other_samples = second.splits[split]
        if [sample.path for sample in samples] != [sample.path for sample in other_samples]:
            return False
        if not all(map(_has_same_objects, samples, other_samples)):
            return False
    return True


def _select_format(
    root: Path, parsed_by_format: dict[str, ParsedDataset], info_reader: ImageInfoReader, record: SplitRecord | None
) -> _Candidate:
    """Build the dataset. If several formats match, they must agree, and one with rotated boxes is preferred."""

    def build_candidate(parsed: ParsedDataset) -> _Candidate:
        missing_splits = resolve_declared_splits(parsed, root, record)
        return _Candidate(build_dataset(root, parsed, info_reader), parsed, missing_splits)

    if len(parsed_by_format) == 1:
        return build_candidate(*parsed_by_format.values())
    with suppress(KCPNetError):
        candidates = list(map(build_candidate, parsed_by_format.values()))
        if all(_is_same_dataset(candidates[0].dataset, other.dataset) for other in candidates[1:]):
            selected = max(candidates, key=lambda candidate: candidate.dataset.has_rotated_boxes)
            selected.dataset.notes.append(f"its {' and '.join(parsed_by_format)} labels agree")
            return selected
    examples = [f"  {name}, such as {get_first_label_file(parsed)}" for name, parsed in parsed_by_format.items()]
    options = " or ".join(f"--format {name}" for name in parsed_by_format)
    raise DatasetError(
        "\n".join([f"{root} has labels in several annotation formats, which differ:", *examples, f"Pass {options}."])
    )


def _add_background_samples(
    dataset: Dataset, parsed: ParsedDataset, directory: Path, info_reader: ImageInfoReader
) -> None:
    """Load the background classes in `directory` into `dataset`. `parsed` must not have labels for their images."""
    images_by_class = _list_background_images(directory)
    if not images_by_class:
        return
    images, background = list(chain(*images_by_class.values())), ParsedDataset()
    paths = {image.path for image in images}
    background.errors += [
        f"{image.path}: has labeled objects, but is in the directory of a background class"
        for image in parsed.images
        if image.labels and image.path in paths
    ]
    samples = build_samples(images, [], background, info_reader)
    raise_validation_errors(dataset.root, background.errors)
    for class_index, (name, class_images) in enumerate(images_by_class.items()):
        dataset.background_samples[name] = [
            replace(sample, background_class=class_index) for sample in sort_samples_by_name(class_images, samples)
        ]
        dataset.notes.append(
            f"{len(class_images)} negative images train the background class {name!r}, which is never reported"
        )


def _is_too_small_for_holdout(dataset: Dataset, record: SplitRecord | None) -> bool:
    """Return whether train has fewer files than `record.min_holdout_file_count`, none of which was held out."""
    paths = list({sample.path for sample in dataset.splits["train"]})
    if not record or record.is_from_0_2_0 or len(paths) >= record.min_holdout_file_count:
        return False
    return set(record.get_splits(paths, MAIN_SPLITS).values()) <= {"train"}


def load_dataset(
    path: str | Path,
    bands: Sequence[int | str] | Reading = (),
    gsd: float = 0.0,
    background_directory: str | Path = "",
    *,
    annotation_format: str = AUTO_FORMAT,
    record: SplitRecord | None = None,
    decode: bool = False,
) -> Dataset:
    """Load and validate a dataset, and hold out the splits that it does not declare.

    Args:
        path: the dataset's directory, a YOLO dataset's YAML or .data file, one COCO file, a run's GeoPackage, KMZ
            or GeoJSON file, or a download of the HTML report.
        bands: the bands to read, as names or 1-based indices, or complete read options.
        gsd: the ground sample distance to which georeferenced scenes are resampled, in meters per pixel. 0
            selects their median.
        background_directory: has one subdirectory of negative images for each background class. The default is
            scenery/ in the dataset's directory.
        annotation_format: the annotation format, as `--format` takes it. By default it is detected from the files.
        record: the split record of an earlier run, whose held-out images are held out again.
        decode: decode every image, instead of checking only its header and its end marker.

    Raises:
        DatasetError: listing the invalid files, or if the annotation format is ambiguous.
    """
    if background_directory and not _list_background_images(Path(background_directory)):
        raise DatasetError(
            f"{background_directory} must have subdirectories of negative images, such as fog/ and coast/"
        )
    read_options = bands if isinstance(bands, Reading) else Reading(bands)
    info_reader = ImageInfoReader(read_options, gsd, decode=decode)
    root, parsed_by_format = _parse_annotations(Path(path), annotation_format, info_reader, background_directory)
    dataset, parsed, missing_splits = _select_format(root, parsed_by_format, info_reader, record)
    if not any(dataset.splits.values()):
        raise DatasetError("\n  ".join([f"{root} has no images with labels", *dataset.notes]))
    background_directory = Path(background_directory or root / _DEFAULT_BACKGROUND_DIRECTORY)
    _add_background_samples(dataset, parsed, background_directory, info_reader)
    if missing_splits and _is_too_small_for_holdout(dataset, record):
        dataset.notes.append(f"there are too few files to hold out {' and '.join(missing_splits)}; all are trained on")
        missing_splits = ()
    complete_splits(dataset, missing_splits, record)
    return dataset
