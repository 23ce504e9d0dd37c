"""Build validated samples and datasets from parsed annotation files."""

import filecmp
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import numpy as np

from ..errors import DatasetError, KCPNetError
from ..imagery.resampling import exact_zoom, scale_length
from .chips import cut_chips, inspect_scene
from .class_names import get_class_key, select_class_spellings
from .dataset import Dataset, Sample
from .formats.labels import ImageRecord, ParsedDataset
from .image_info import ImageInfo, ImageInfoReader
from .label_orientation import find_unoriented_images
from .reader import SceneReader
from .validation import AnnotationValidator

_MAX_LISTED_ERRORS = 100
_COMPARED_PAIR_COUNT = 20  # The number of same-name image pairs that are sampled for a byte comparison.


def raise_validation_errors(root: Path, errors: list[str]) -> None:
    """Raise a `DatasetError` that lists the distinct `errors` of the dataset at `root`, if there are any."""
    errors = list(dict.fromkeys(errors))
    if not errors:
        return
    lines = [f"{root} has {len(errors)} problem(s):", *errors[:_MAX_LISTED_ERRORS]]
    if len(errors) > _MAX_LISTED_ERRORS:
        lines.append(f"and {len(errors) - _MAX_LISTED_ERRORS} more")
    raise DatasetError("\n  ".join(lines))


def _inspect_images(
    images: Sequence[ImageRecord], info_reader: ImageInfoReader, scene_gsd: float | None, errors: list[str]
) -> dict[ImageRecord, tuple[ImageInfo, SceneReader]]:
    """Return the dimensions and reader of each readable image, and append to `errors` for the others."""
    read_options = info_reader.read_options
    band_count = len(read_options.bands)

    def inspect_image(image: ImageRecord) -> tuple[ImageInfo, SceneReader] | str:
        try:
            if scene_gsd is None:
                info = info_reader.read(image.path)
                reader = SceneReader(image.path, read_options, info_reader.gsd, labeled_area=image.labeled_area)
            else:
                info, reader = inspect_scene(image.path, read_options, scene_gsd, image.labeled_area)
        except KCPNetError as error:
            return str(error)
        # Grayscale and RGB convert to each other, but not to any other band count.
        if band_count not in (0, 1, 3, info.channel_count):
            return f"{image.path}: has {info.channel_count} band(s), but {band_count} are selected"
        return info, reader

    with ThreadPoolExecutor() as pool:
        # Threads speed up decoding, but slow down header parsing.
        needs_decoding = info_reader.decode or scene_gsd is not None
        results = list(pool.map(inspect_image, images) if needs_decoding else map(inspect_image, images))
    errors += [result for result in results if isinstance(result, str)]
    return {image: result for image, result in zip(images, results, strict=True) if not isinstance(result, str)}


def build_samples(
    images: Sequence[ImageRecord],
    class_names: list[str],
    parsed: ParsedDataset,
    info_reader: ImageInfoReader,
    scene_gsd: float | None = None,
) -> dict[ImageRecord, list[Sample]]:
    """Validate images and their labels, and convert them to samples.

    Args:
        images: the images to convert.
        class_names: the name of each class index.
        parsed: receives the errors and notes. The caller passes its errors to `raise_validation_errors`.
        info_reader: provides the image dimensions and the read options.
        scene_gsd: if not None, the images are scenes to cut into chips at this GSD in meters per pixel. 0 keeps each
            scene's own GSD.

    Returns:
        For each readable image, its single sample or its chips.
    """
    inspected = _inspect_images(images, info_reader, scene_gsd, parsed.errors)
    if not inspected:
        return {}
    image_infos = {image: info for image, (info, _) in inspected.items()}
    scale_factors = np.array([info.scale_factors for info, _ in inspected.values()], dtype=np.float64)
    validator = AnnotationValidator(image_infos, find_unoriented_images(inspected, parsed), parsed)
    validated = validator.validate(class_names, scale_factors)

    @cache
    def compute_scaled_length(length: int, scale_factor: float) -> int:
        return scale_length(length, exact_zoom(scale_factor))

    samples = {}
    for (image, (info, reader)), (annotations, crowds) in zip(inspected.items(), validated, strict=True):
        sample = Sample(
            image.path,
            width=compute_scaled_length(info.width, info.scale_factors[0]),
            height=compute_scaled_length(info.height, info.scale_factors[1]),
            annotations=annotations,
            read=reader,
            crowds=crowds,
            scale_factors=info.scale_factors,
            image_id=image.image_id,
        )
        try:
            samples[image] = [sample] if scene_gsd is None else cut_chips(sample)
        except KCPNetError as error:
            parsed.errors.append(str(error))
    return samples


def sort_samples_by_name(images: Iterable[ImageRecord], samples: dict[ImageRecord, list[Sample]]) -> list[Sample]:
    """Return the `samples` of the distinct `images`, ordered by file name."""
    sorted_images = sorted(dict.fromkeys(images), key=lambda image: image.path.name)
    return [sample for image in sorted_images for sample in samples[image]]


def _check_conflicting_copies(images: Sequence[ImageRecord], errors: list[str]) -> None:
    """Report a directory that holds several copies of a dataset with different labels, as SSDD's download does."""
    first_by_name: dict[str, ImageRecord] = {}
    same_name_pairs = []
    for image in images:
        first = first_by_name.setdefault(image.path.name, image)
        if first is not image:
            same_name_pairs.append((first, image))
    if len(same_name_pairs) < max(len(first_by_name) / 2, _COMPARED_PAIR_COUNT):
        return
    compared_pairs = same_name_pairs[:: len(same_name_pairs) // _COMPARED_PAIR_COUNT]
    conflicts = [
        (first, second)
        for first, second in compared_pairs
        if first.get_comparable_labels() != second.get_comparable_labels()
        and first.path.is_file()
        and filecmp.cmp(first.path, second.path, shallow=False)
    ]
    if 4 * len(conflicts) > len(compared_pairs):
        first, second = conflicts[0]
        errors.append(
            f"{first.path} and {second.path} are one image with two sets of labels, like many others; "
            "pass the directory of one set as the dataset"
        )


def build_dataset(root: Path, parsed: ParsedDataset, info_reader: ImageInfoReader) -> Dataset:
    """Validate the images in `parsed.splits`, and convert them to a dataset.

    Args:
        root: the dataset's directory.
        parsed: the output of an annotation format's parser, with its splits resolved.
        info_reader: provides the image dimensions and the read options.

    Raises:
        DatasetError: listing the invalid files.
    """
    images = list(dict.fromkeys(image for split in parsed.splits.values() for image in split))
    class_names = select_class_spellings(
        label.class_name for image in images for label in image.labels if not label.is_crowd
    )
    if "" in class_names:
        parsed.errors += [
            f"{image.label_file}: a label's class has no name"
            for image in images
            if not all(get_class_key(label.class_name) for label in image.labels)
        ]
    samples = build_samples(images, class_names, parsed, info_reader, parsed.gsd or None)
    _check_conflicting_copies(list(samples), parsed.errors)
    raise_validation_errors(root, parsed.errors)
    splits = {name: sort_samples_by_name(split, samples) for name, split in parsed.splits.items()}
    ids_by_key = {get_class_key(name): category_id for name, category_id in parsed.category_ids.items()}
    category_ids = {name: ids_by_key[get_class_key(name)] for name in class_names if get_class_key(name) in ids_by_key}
    return Dataset(root, class_names, splits, parsed.get_notes(), parsed.gsd, category_ids=category_ids)
