"""Load entries of Detectron2's `DatasetCatalog` as the splits of one `Dataset`."""

import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from difflib import get_close_matches
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.structures import BoxMode, PolygonMasks
from detectron2.utils.file_io import PathManager
from pycocotools import mask as mask_utils

from ...errors import DatasetError, wrap_errors
from ...imagery.reading import Reading
from ..builder import build_samples, raise_validation_errors
from ..dataset import Dataset, Sample
from ..formats.coco import parse_coco_annotation
from ..formats.labels import ImageRecord, ObjectLabel, ParsedDataset
from ..formats.shapes import make_rotated_label
from ..image_info import ImageInfoReader

_Record = dict[str, Any]  # An image or an annotation in Detectron2's standard dataset format.


def get_registered_bands(names: Sequence[str]) -> list[int | str]:
    """Return the bands that `register_dataset` selected for the entries `names`, or an empty list if it selected none.

    A model that is trained on these entries must read the same bands from other scenes.

    Raises:
        DatasetError: if the entries have different bands.
    """
    selections = {tuple(MetadataCatalog.get(name).get("bands", ())) for name in names if name in MetadataCatalog} - {()}
    if len(selections) > 1:
        raise DatasetError(f"{', '.join(names)} were registered with different bands")
    return list(next(iter(selections), ()))


def load_catalog(
    train_names: Sequence[str], test_names: Sequence[str] = (), read_options: Reading | None = None
) -> Dataset:
    """Load catalog entries, with the same validation as `load_dataset`.

    Args:
        train_names: DATASETS.TRAIN.
        test_names: DATASETS.TEST.
        read_options: the options with which images are opened. They do not apply to entries of `register_dataset`.

    Returns:
        A dataset with one split for each entry, and the catalog's class order. The first of `test_names` that does not
        contain "test" is also the split "val", on which score thresholds are chosen.

    Raises:
        DatasetError: if an entry is unknown or invalid, or the entries have different classes.
    """
    names = list(dict.fromkeys([*train_names, *test_names]))
    dataset = Dataset(Path("DatasetCatalog"), [], {})
    for name in names:
        records = _get_records(name)
        metadata = MetadataCatalog.get(name)
        class_names = list(metadata.get("thing_classes") or ())
        if not class_names:
            raise DatasetError(f"{name} has no class names: MetadataCatalog.get({name!r}).thing_classes = ['ship']")
        if dataset.class_names and class_names != dataset.class_names:
            raise DatasetError(f"{name} has the classes {class_names}, but {names[0]} has {dataset.class_names}")
        dataset.class_names = class_names
        dataset.gsd = dataset.gsd or metadata.get("gsd", 0.0)
        if not dataset.category_ids and (name in test_names or not test_names):
            id_map = metadata.get("thing_dataset_id_to_contiguous_id", {})
            dataset.category_ids = {class_names[index]: category_id for category_id, index in id_map.items()}

        # The images of `register_dataset` contain only the selected bands already.
        entry_options = Reading() if read_options is None or metadata.get("bands") is not None else read_options
        samples, notes = _records_to_samples(name, records, class_names, entry_options)
        dataset.notes += [f"{name}: {note}" for note in notes]
        dataset.splits[name] = [sample for sample in samples if sample.background_class is None]
        for sample in samples:
            if name in train_names and sample.background_class is not None:
                _add_background_sample(dataset, metadata.background_classes[sample.background_class], sample)
    if val_name := next((name for name in test_names if "test" not in name.lower()), None):
        dataset.splits.setdefault("val", dataset.splits[val_name])
    return dataset


def _add_background_sample(dataset: Dataset, class_name: str, sample: Sample) -> None:
    """Append `sample`, with the index that its background class has in `dataset`."""
    samples = dataset.background_samples.setdefault(class_name, [])
    samples.append(replace(sample, background_class=list(dataset.background_samples).index(class_name)))


def _get_records(name: str) -> list[_Record]:
    if name not in DatasetCatalog:
        similar_names = get_close_matches(name, DatasetCatalog.list(), n=1, cutoff=0.8)
        suggestion = f"; did you mean {similar_names[0]}?" if similar_names else "."
        raise DatasetError(
            f"{name!r} is not in Detectron2's DatasetCatalog{suggestion} "
            "Pass a dataset's directory as --data, or registered names as DATASETS.TRAIN and DATASETS.TEST."
        )
    with wrap_errors(f"cannot load {name} from DatasetCatalog", DatasetError):
        return list(DatasetCatalog.get(name))


def _read_declared_areas(name: str) -> dict[Any, list[float | None]]:
    """Return the annotation areas by image ID from the entry's COCO file, if any. Detectron2's records omit them."""
    areas = defaultdict(list)
    if path := MetadataCatalog.get(name).get("json_file"):
        with wrap_errors(f"cannot read {path}", DatasetError), PathManager.open(str(path), "rb") as file:
            for annotation in json.load(file).get("annotations", []):
                areas[annotation["image_id"]].append(annotation.get("area"))
    return areas


def _compute_area(segmentation: Any, xywh: np.ndarray) -> float:
    """Return the area that Detectron2 writes for `COCOEvaluator`."""
    if not segmentation:
        return xywh[2] * xywh[3]
    return PolygonMasks([segmentation]).area()[0] if isinstance(segmentation, list) else mask_utils.area(segmentation)


def _parse_annotation(annotation: _Record, class_names: list[str], area: float | None) -> ObjectLabel:
    class_index = annotation["category_id"]
    if not 0 <= class_index < len(class_names):
        raise ValueError(f"the category_id {class_index} is not from 0 to {len(class_names) - 1}")
    class_name = class_names[class_index]
    box_mode, box = BoxMode(annotation["bbox_mode"]), np.array(annotation["bbox"], float)
    if box_mode == BoxMode.XYWHA_ABS:
        x, y, width, height, angle = box
        label = make_rotated_label(class_name, x, y, width, height, -angle)
        return label._replace(is_crowd=bool(annotation.get("iscrowd")))
    if box_mode not in (BoxMode.XYXY_ABS, BoxMode.XYWH_ABS):
        raise ValueError(f"Detectron2 does not support the bbox_mode {box_mode.name}")

    xywh = BoxMode.convert(box[None], box_mode, BoxMode.XYWH_ABS)[0]
    if area is None:
        area = _compute_area(annotation.get("segmentation"), xywh)
    coco_annotation = annotation | {"bbox": xywh, "area": area}
    if "rotated_box" in annotation:
        # `register_dataset` derives the polygon from this key, or from the axis-aligned box if the key is None.
        coco_annotation["segmentation"] = None
    label = parse_coco_annotation(coco_annotation, class_name)
    if annotation.get("rotated_box") is None:
        return label
    x, y, length, beam, angle = annotation["rotated_box"]
    return label._replace(polygon=make_rotated_label(class_name, x, y, length, beam, -angle).polygon, is_rotated=True)


def _records_to_samples(
    name: str, records: list[_Record], class_names: list[str], read_options: Reading
) -> tuple[list[Sample], list[str]]:
    """Validate the records of the entry `name`, and return its samples and the validation notes."""
    parsed, declared_areas, background_classes = ParsedDataset(), _read_declared_areas(name), {}
    for index, record in enumerate(records):
        source = Path(f"{name}[{index}]")
        with parsed.capture_errors(source):
            path = Path(PathManager.get_local_path(str(record["file_name"])))
            size = (record["width"], record["height"]) if record.keys() >= {"width", "height"} else None
            annotations = record.get("annotations", [])
            areas = declared_areas.get(record.get("image_id"), [])
            if len(areas) != len(annotations):
                areas = [None] * len(annotations)
            labels = [
                _parse_annotation(annotation, class_names, area)
                for annotation, area in zip(annotations, areas, strict=True)
            ]
            image = ImageRecord(path, source, size, labels, image_id=record.get("image_id"))
            parsed.add_image(image, name)
            background_classes[image] = record.get("background_class_id")
    samples_by_image = build_samples(parsed.images, class_names, parsed, ImageInfoReader(read_options, 0.0))
    raise_validation_errors(Path(name), parsed.errors)
    if {type(image.image_id) for image in parsed.images} in ({int}, {str}):
        parsed.images.sort(key=attrgetter("image_id"))  # `COCOEvaluator` breaks score ties in this order.
    samples = [
        replace(samples_by_image[image][0], background_class=background_classes[image]) for image in parsed.images
    ]
    return samples, parsed.get_notes()
