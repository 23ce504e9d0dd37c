"""Run pycocotools' `COCOeval` in near-linear time on images with thousands of objects.

`COCOeval` compares every detection of an image with every ground-truth box. A crowded image is therefore partitioned
into groups whose boxes do not overlap, and each group is evaluated as a separate image. The metrics are identical.
"""

import contextlib
import io
from collections import defaultdict

import numpy as np
import shapely
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from scipy.sparse import coo_array, csgraph

from ..structures.rotated_boxes import rotated_boxes_to_xyxy
from .coco import CocoAnnotation

_GROUP_SIZE = 32  # The approximate number of annotations per group.
_UNKNOWN_ROTATED_BOX = (np.nan,) * 5


def _group_annotations(annotations: list[CocoAnnotation]) -> np.ndarray:
    """Return (N,) consecutive group indices from 0, such that overlapping annotations are in the same group."""
    boxes = np.array([annotation["bbox"] for annotation in annotations])
    boxes[:, 2:] += boxes[:, :2]
    rotated_boxes = np.array([annotation.get("rotated_box", _UNKNOWN_ROTATED_BOX) for annotation in annotations])
    rotated_bounds = rotated_boxes_to_xyxy(rotated_boxes)
    bounds = shapely.box(*np.fmin(boxes, rotated_bounds).T[:2], *np.fmax(boxes, rotated_bounds).T[2:])
    edges = shapely.STRtree(bounds).query(bounds)
    _, components = csgraph.connected_components(coo_array((np.ones(edges.shape[1]), edges)), directed=False)
    _, group_by_component = np.unique(np.bincount(components).cumsum() // _GROUP_SIZE, return_inverse=True)
    return group_by_component[components]


def _partition_images(annotations: list[CocoAnnotation]) -> tuple[list[CocoAnnotation], int]:
    """Return copies of `annotations` in which `image_id` is a group index, and the number of groups."""
    copies = list(map(dict.copy, annotations))
    annotations_by_image = defaultdict(list)
    for annotation in copies:
        annotations_by_image[annotation["image_id"]].append(annotation)
    group_count = 0
    for per_image in annotations_by_image.values():
        is_crowded = len(per_image) > 4 * _GROUP_SIZE
        groups = _group_annotations(per_image).tolist() if is_crowded else [0] * len(per_image)
        for annotation, group in zip(per_image, groups, strict=True):
            annotation["image_id"] = group_count + group
        group_count += max(groups) + 1
    return copies, max(group_count, 1)


def _build_coco_index(annotations: list[CocoAnnotation], image_count: int, class_count: int) -> COCO:
    coco = COCO()
    coco.dataset = {
        "images": [{"id": image_id} for image_id in range(image_count)],
        "categories": [{"id": category_id} for category_id in range(class_count)],
        "annotations": [annotation | {"id": index + 1} for index, annotation in enumerate(annotations)],
    }
    coco.createIndex()
    return coco


def run_coco_eval(
    ground_truth: list[CocoAnnotation],
    detections: list[CocoAnnotation],
    class_count: int,
    evaluator_type: type[COCOeval] = COCOeval,
) -> COCOeval:
    """Match detections to ground truth and accumulate precision, with no limit on the detections per image.

    Args:
        ground_truth: the result of `ground_truth_to_coco`.
        detections: the result of `detections_to_coco`.
        class_count: the number of classes.
        evaluator_type: `COCOeval` or a subclass.

    Returns:
        The evaluator after `evaluate` and `accumulate`. Its annotation IDs are 1-based indices into `ground_truth` and
        `detections`. Its image IDs are group indices.
    """
    annotations, group_count = _partition_images(ground_truth + detections)
    ground_truth, detections = annotations[: len(ground_truth)], annotations[len(ground_truth) :]
    # Replace scores with ranks, so that ties are broken in the same order as without partitioning.
    for rank, detection in enumerate(sorted(detections, key=lambda detection: -detection["score"])):
        detection["score"] = -rank
    with contextlib.redirect_stdout(io.StringIO()):
        coco_gt = _build_coco_index(ground_truth, group_count, class_count)
        coco_dt = _build_coco_index(detections, group_count, class_count)
        evaluator = evaluator_type(coco_gt, coco_dt, "bbox")
        evaluator.params.maxDets = [max(len(detections), 1)]
        evaluator.evaluate()
        evaluator.accumulate()
    return evaluator


def compute_average_precision(precision: np.ndarray) -> float | None:
    """Average a slice of `COCOeval`'s precision array, in which -1 marks classes and sizes without ground truth.

    Returns:
        The AP in percent, or None if the slice has no ground truth.
    """
    valid = precision[precision >= 0]
    return 100 * float(valid.mean()) if len(valid) else None
