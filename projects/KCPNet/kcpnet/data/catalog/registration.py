"""Register a dataset in any supported annotation format with Detectron2's `DatasetCatalog`."""

import hashlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache, partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.data.detection_utils import _apply_exif_orientation, convert_PIL_to_numpy
from detectron2.structures import BoxMode
from PIL import Image
from platformdirs import user_cache_path

from ...errors import ConfigError
from ...imagery.images import convert_format
from ...imagery.reading import Reading
from ...structures import Annotations
from ...structures.rotated_boxes import is_known, rotated_boxes_to_corners
from ...utils.files import atomic_write
from ..dataset import Dataset, Sample
from ..formats.registry import AUTO_FORMAT
from ..loading import load_dataset

_EVALUATION_SPLIT_PREFIXES = ("val", "test")
_DETECTRON2_IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp")
_MAX_DECODER_DIFFERENCE = 1.0  # Gray levels. The mean absolute difference between two JPEG decoders is below this.


def register_dataset(
    name: str,
    path: str | Path,
    bands: Sequence[int | str] = (),
    pixel_size: float = 0.0,
    sensor: str | None = None,
    layout: str = AUTO_FORMAT,
) -> list[str]:
    """Register each split of a dataset in `DatasetCatalog` and `MetadataCatalog`.

    Detectron2 reads only 8-bit images. Other imagery is converted to PNG files in the user's cache directory, which
    hold the pixels that `kcpnet train` would use. Scenes are cut into chips for training, and are whole for evaluation.

    Args:
        name: the prefix of the entries, which are named NAME_train, NAME_val and so on.
        path: the dataset, as `--data` takes it.
        bands: one or three bands of multi-band imagery, as names or 1-based indices.
        pixel_size: the ground sample distance (GSD) to which georeferenced scenes are resampled, in meters per pixel.
            0 selects their median.
        sensor: the sensor of imagery whose metadata names none.
        layout: the annotation format, as `--format` takes it. By default it is detected from the files.

    Returns:
        The names of the new entries.

    Raises:
        ConfigError: if `bands` has another length, or an entry of the same name exists.
        DatasetError: if the dataset is invalid.
    """
    read_options = Reading(bands, sensor=sensor)
    if len(read_options.bands) not in (0, 1, 3):
        raise ConfigError(f"Detectron2 reads grayscale and color images, so choose one band or three, not {bands}")
    dataset = load_dataset(path, read_options, pixel_size, annotation_format=layout)
    entry_names = {split: f"{name}_{split}" for split, samples in dataset.splits.items() if samples}
    for entry_name in entry_names.values():
        if entry_name in DatasetCatalog:
            raise ConfigError(f"{entry_name} is in DatasetCatalog already; choose another name")

    metadata = _build_metadata(dataset, read_options)
    get_image_file = cache(_export_image)  # Splits share samples.
    for split, entry_name in entry_names.items():
        if split.startswith(_EVALUATION_SPLIT_PREFIXES):
            samples = dataset.get_scenes(split)
            with_polygons = False  # `COCOEvaluator` would assign size ranges by polygon area instead of box area.
        else:
            samples = [*dataset.get_samples(split), *chain(*dataset.background_samples.values())]
            with_polygons = dataset.has_rotated_boxes
        DatasetCatalog.register(entry_name, partial(_samples_to_records, samples, with_polygons, get_image_file))
        MetadataCatalog.get(entry_name).set(**metadata)
    return list(entry_names.values())


def _build_metadata(dataset: Dataset, read_options: Reading) -> dict[str, Any]:
    metadata: dict[str, Any] = {
        "thing_classes": list(dataset.class_names),
        "evaluator_type": "coco",
        "background_classes": list(dataset.background_samples),
        "bands": list(read_options.bands),
        "gsd": dataset.gsd,
    }
    ids = [dataset.category_ids.get(class_name) for class_name in dataset.class_names]
    if ids and len(set(ids)) == len(ids) and all(isinstance(category_id, int) for category_id in ids):
        metadata["thing_dataset_id_to_contiguous_id"] = {category_id: index for index, category_id in enumerate(ids)}
    return metadata


def _read_like_detectron2(path: Path) -> np.ndarray:
    """Detectron2's `read_image` without `PathManager`, whose telemetry prints a traceback in iopath 0.1.9."""
    with Image.open(path) as image:
        return convert_PIL_to_numpy(_apply_exif_orientation(image), "RGB")


def _export_image(sample: Sample) -> Path:
    """Return a file from which Detectron2 reads the sample's pixels: the original if possible, or a cached PNG."""
    pixels = sample.read()
    rgb = convert_format(pixels, "RGB")
    if sample.parent_scene is None and sample.path.suffix.lower() in _DETECTRON2_IMAGE_SUFFIXES:
        with suppress(OSError, ValueError, Image.DecompressionBombError):
            decoded = _read_like_detectron2(sample.path)
            if decoded.shape == rgb.shape and np.abs(decoded.astype(np.int16) - rgb).mean() < _MAX_DECODER_DIFFERENCE:
                return sample.path.absolute()
    digest = hashlib.sha256(repr(pixels.shape).encode() + pixels.tobytes()).hexdigest()[:24]
    path = user_cache_path("kcpnet") / "catalog" / f"{digest}.png"
    if not path.is_file():
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(path) as file:
            Image.fromarray(rgb if pixels.size == rgb.size else rgb[..., 0]).save(file, "PNG", compress_level=1)
    return path


def _annotations_to_records(annotations: Annotations, with_polygons: bool, *, is_crowd: bool) -> list[dict[str, Any]]:
    """With polygons, `segmentation` has the corners of the rotated box if it is known, and else those of the box."""
    records = []
    for box, class_index in zip(annotations.boxes.tolist(), annotations.classes.tolist(), strict=True):
        record = {"bbox": box, "bbox_mode": BoxMode.XYXY_ABS, "category_id": class_index, "iscrowd": int(is_crowd)}
        if with_polygons:
            x0, y0, x1, y1 = box
            record |= {"segmentation": [[x0, y0, x1, y0, x1, y1, x0, y1]], "rotated_box": None}
        records.append(record)
    if not is_crowd:
        for index in np.flatnonzero(is_known(annotations.rotated_boxes)):
            rotated_box = annotations.rotated_boxes[index]
            records[index]["rotated_box"] = rotated_box.tolist()
            if with_polygons:
                records[index]["segmentation"] = [rotated_boxes_to_corners(rotated_box[None]).ravel().tolist()]
    return records


def _samples_to_records(
    samples: list[Sample], with_polygons: bool, get_image_file: Callable[[Sample], Path]
) -> list[dict[str, Any]]:
    """Convert samples to Detectron2's standard dataset format."""
    with ThreadPoolExecutor() as pool:
        image_files = list(pool.map(get_image_file, samples))
    image_ids = [sample.image_id for sample in samples]
    has_unique_ids = None not in image_ids and len(set(image_ids)) == len(image_ids)
    records = []
    for index, (sample, image_file) in enumerate(zip(samples, image_files, strict=True)):
        record = {
            "file_name": str(image_file),
            "image_id": sample.image_id if has_unique_ids else index,
            "width": sample.width,
            "height": sample.height,
            "annotations": [
                *_annotations_to_records(sample.annotations, with_polygons, is_crowd=False),
                *_annotations_to_records(sample.crowds, with_polygons, is_crowd=True),
            ],
        }
        if sample.background_class is not None:
            record["background_class_id"] = sample.background_class
        records.append(record)
    return records
