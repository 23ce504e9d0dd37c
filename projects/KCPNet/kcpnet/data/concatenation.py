"""Concatenate several datasets and directories of negative images."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain, cycle
from pathlib import Path

from ..errors import ConfigError, DatasetError
from ..imagery.discovery import list_scenes
from ..imagery.reading import Reading
from .builder import build_samples, raise_validation_errors
from .class_names import select_class_spellings
from .dataset import Dataset, Sample
from .formats.labels import ImageRecord, ParsedDataset
from .formats.registry import AUTO_FORMAT
from .image_info import ImageInfoReader
from .loading import load_dataset
from .split_record import SplitRecord


def load_datasets(
    paths: Sequence[str | Path],
    read_options: Reading,
    gsd: float = 0.0,
    background_directory: str | Path = "",
    negative_directories: Sequence[str | Path] = (),
    *,
    annotation_formats: Sequence[str] = (),
    record: SplitRecord | None = None,
) -> Dataset:
    """Load several datasets with `load_dataset`, and merge their splits and classes by name.

    Args:
        paths: the datasets.
        read_options: the options with which images are opened.
        gsd: the ground sample distance to which georeferenced scenes are resampled, in meters per pixel. 0 selects
            that of the first dataset that has one.
        background_directory: the background classes of the first dataset; see `load_dataset`.
        negative_directories: directories of images or scenes without ships, which are added to train and trainval.
        annotation_formats: one annotation format for all `paths`, or one for each. By default they are detected.
        record: the split record of an earlier run, whose held-out images are held out again.

    Returns:
        The merged dataset. Each sample's `dataset_index` is an index into `paths` followed by `negative_directories`.

    Raises:
        ConfigError: if a path is repeated, or `annotation_formats` has the wrong length.
        DatasetError: if a dataset is invalid.
    """
    resolved_paths = [Path(path).resolve() for path in (*paths, *negative_directories)]
    if duplicates := [path for path in resolved_paths if resolved_paths.count(path) > 1]:
        raise ConfigError(f"{duplicates[0]} is given twice; use DATASETS.SHARES to set each dataset's sampling weight")
    if len(annotation_formats) not in (0, 1, len(paths)):
        raise ConfigError(
            f"give --format once, or once for each --data; `{AUTO_FORMAT}` detects a dataset's annotation format"
        )
    datasets: list[Dataset] = []
    for path, annotation_format in zip(paths, cycle(annotation_formats or [AUTO_FORMAT])):
        backgrounds = "" if datasets else background_directory
        datasets.append(
            load_dataset(path, read_options, gsd, backgrounds, annotation_format=annotation_format, record=record)
        )
        gsd = gsd or datasets[-1].gsd
    if negative_directories:
        samples = chain.from_iterable(map(_get_all_samples, datasets))
        positive_paths = {sample.path.resolve() for sample in samples if len(sample.boxes)}
        datasets += [_load_negatives(Path(path), read_options, gsd, positive_paths) for path in negative_directories]
    return datasets[0] if len(datasets) == 1 else _concatenate_datasets(datasets)


def _get_all_samples(dataset: Dataset) -> list[Sample]:
    return list(dict.fromkeys(chain(*dataset.splits.values())))


def _load_negatives(directory: Path, read_options: Reading, gsd: float, positive_paths: set[Path]) -> Dataset:
    """Load every image in `directory` as training chips without objects. None may be in `positive_paths`."""
    images, parsed = list(map(ImageRecord, list_scenes(directory))), ParsedDataset()
    for image in images:
        if image.path.resolve() in positive_paths:
            parsed.errors.append(f"{image.path}: has labeled objects, but is given as a negative image")
    chips = build_samples(images, [], parsed, ImageInfoReader(read_options, gsd), gsd)
    raise_validation_errors(directory, parsed.errors)
    samples = [chip for image in images for chip in chips[image]]
    if not samples:
        raise DatasetError(f"{directory} has no imagery to use as negative images")
    note = f"{len(samples)} negative images are added to the training split"
    return Dataset(directory, [], {"train": samples, "trainval": samples}, [note])


def _concatenate_datasets(datasets: list[Dataset]) -> Dataset:
    all_names = [name for dataset in datasets for name in dataset.class_names]
    spellings = select_class_spellings(all_names)
    class_names = [name for name in dict.fromkeys(all_names) if name in spellings]
    notes = [f"{dataset.root}: {note}" for dataset in datasets for note in dataset.notes]
    if len(class_names) > 1 and all(len(dataset.class_names) <= 1 for dataset in datasets):
        notes.append(f"each dataset has one class, so {', '.join(class_names)} are merged into {class_names[0]}")
        class_names = class_names[:1]
    class_names.sort()

    splits: dict[str, list[Sample]] = defaultdict(list)
    background_samples: dict[str, list[Sample]] = {}
    category_ids: dict[str, int | str] = {}
    for dataset_index, dataset in enumerate(datasets):
        dataset = dataset.with_classes(class_names)
        category_ids = dataset.category_ids | category_ids
        copies = {sample: replace(sample, dataset_index=dataset_index) for sample in _get_all_samples(dataset)}
        for name, samples in dataset.splits.items():
            splits[name] += [copies[sample] for sample in samples]
        for name, samples in dataset.background_samples.items():
            merged = background_samples.setdefault(name, [])
            class_index = list(background_samples).index(name)
            merged += [replace(sample, dataset_index=dataset_index, background_class=class_index) for sample in samples]
    gsd = next((dataset.gsd for dataset in datasets if dataset.gsd), 0.0)
    return Dataset(datasets[0].root, class_names, dict(splits), notes, gsd, background_samples, category_ids)
