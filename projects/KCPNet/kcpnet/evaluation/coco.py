"""Convert ground truth and detections to the COCO format."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from ..data import Sample
from ..structures import Detections

CocoAnnotation = dict[str, Any]


def _to_xywh(boxes: np.ndarray) -> np.ndarray:
    boxes = boxes.astype(np.float64)
    return np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]])


def _make_annotations(
    image_id: int, boxes: np.ndarray, classes: np.ndarray, **extra_fields: Iterable[Any]
) -> list[CocoAnnotation]:
    """Convert (N, 4) boxes and (N,) classes. Each of `extra_fields` has N values, and can override a default field."""
    xywh = _to_xywh(boxes)
    columns = {"category_id": classes.tolist(), "bbox": xywh.tolist(), "area": xywh[:, 2:].prod(axis=1).tolist()}
    columns |= extra_fields
    rows = zip(*columns.values(), strict=True)
    return [{"image_id": image_id, "iscrowd": 0} | dict(zip(columns, row, strict=True)) for row in rows]


def ground_truth_to_coco(samples: list[Sample]) -> list[CocoAnnotation]:
    """Convert the annotations of `samples`.

    Returns:
        All objects in order, followed by all crowd regions. `image_id` is an index into `samples`, and `category_id` is
        a class index.
    """
    objects, crowds = [], []
    for index, sample in enumerate(samples):
        declared_areas, box_areas = sample.annotations.areas, _to_xywh(sample.boxes)[:, 2:].prod(axis=1)
        areas = np.where(np.isnan(declared_areas), box_areas, declared_areas)
        objects += _make_annotations(index, sample.boxes, sample.classes, area=areas.tolist())
        crowds += _make_annotations(index, sample.crowds.boxes, sample.crowds.classes, iscrowd=[1] * len(sample.crowds))
    return objects + crowds


def detections_to_coco(detections: list[Detections]) -> list[CocoAnnotation]:
    """Convert the detections of each image.

    Returns:
        All detections in order. `image_id` is an index into `detections`, and `category_id` is a class index.
    """
    annotations = []
    for index, per_image in enumerate(detections):
        annotations += _make_annotations(index, per_image.boxes, per_image.classes, score=per_image.scores.tolist())
    return annotations


def get_image_ids(samples: list[Sample]) -> list[Any]:
    """Return the samples' COCO image IDs if all are present, unique and of one type, and otherwise their indices."""
    ids = [sample.image_id for sample in samples]
    are_valid = len(set(ids) - {None}) == len(ids) and len(set(map(type, ids))) == 1
    return ids if are_valid else list(range(len(samples)))


def build_coco_results(
    samples: list[Sample], detections: list[Detections], class_names: list[str], category_ids: Mapping[str, int | str]
) -> list[CocoAnnotation]:
    """Build the content of coco_instances_results.json.

    Args:
        samples: the evaluated images. Their IDs are those of `get_image_ids`.
        detections: the detections of each sample, in its coordinates.
        class_names: the name of each class index.
        category_ids: the COCO category ID by class name. Detections of a class without an ID are omitted. If it is
            empty, the class index is the ID, as in Detectron2.

    Returns:
        The `image_id`, `category_id`, `bbox` and `score` of each detection. Boxes are in the image file's own pixels.
    """
    ids_by_class = [category_ids.get(name) if category_ids else index for index, name in enumerate(class_names)]
    image_ids = get_image_ids(samples)
    unscaled = [
        per_image.scale(*np.divide(1, sample.scale_factors))
        for sample, per_image in zip(samples, detections, strict=True)
    ]
    return [
        {
            "image_id": image_ids[detection["image_id"]],
            "category_id": category_id,
            "bbox": detection["bbox"],
            "score": detection["score"],
        }
        for detection in detections_to_coco(unscaled)
        if (category_id := ids_by_class[detection["category_id"]]) is not None
    ]
