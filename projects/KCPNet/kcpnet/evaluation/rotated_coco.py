"""Metrics of rotated boxes: COCO AP by rotated IoU, and the errors of length, beam and angle."""

from typing import Any

import numpy as np
from pycocotools.cocoeval import COCOeval

from ..data.dataset import Sample, concatenate_annotations
from ..structures import Detections
from ..structures.iou import rotated_box_iou
from ..structures.rotated_boxes import compute_angle_difference, is_known, make_unknown_rotated_boxes
from .coco import detections_to_coco, ground_truth_to_coco
from .coco_eval import run_coco_eval


class _RotatedCOCOeval(COCOeval):
    """Matches by the IoU of each annotation's `rotated_box`, or of its `bbox` if the ground truth's is unknown."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.params.areaRng, self.params.areaRngLbl = self.params.areaRng[:1], ["all"]

    def computeIoU(self, image_id: int, category_id: int) -> Any:
        ious = super().computeIoU(image_id, category_id)
        if not len(ious):
            return ious
        detections = sorted(self._dts[image_id, category_id], key=lambda detection: -detection["score"])
        boxes = np.array([detection["rotated_box"] for detection in detections])
        gt_boxes = np.array([annotation["rotated_box"] for annotation in self._gts[image_id, category_id]])
        # Only boxes whose circumscribed circles intersect can overlap.
        radius_sums = (np.hypot(*boxes[:, 2:4].T)[:, None] + np.hypot(*gt_boxes[:, 2:4].T)) / 2
        distances = np.hypot(*(boxes[:, None, :2] - gt_boxes[:, :2]).transpose(2, 0, 1))
        rows, columns = np.nonzero(distances < radius_sums)
        ious[:, is_known(gt_boxes)] = 0
        ious[rows, columns] = rotated_box_iou(boxes[rows], gt_boxes[columns])
        return ious


def compute_rotated_precision(samples: list[Sample], detections: list[Detections], class_count: int) -> np.ndarray:
    """Compute COCO's interpolated precision with rotated IoU.

    Crowd regions and ground truth without a rotated box are ignored, as are the detections that match them.

    Args:
        samples: the images and their ground truth.
        detections: the detections of each sample.
        class_count: the number of classes.

    Returns:
        (10, 101, `class_count`) precision by IoU threshold, recall and class. It is -1 without ground truth.
    """
    coco_gt, coco_dt = ground_truth_to_coco(samples), detections_to_coco(detections)
    gt_boxes = concatenate_annotations(samples).rotated_boxes
    gt_boxes = np.concatenate([gt_boxes, make_unknown_rotated_boxes(len(coco_gt) - len(gt_boxes))])  # Crowd regions.
    for annotation, rotated_box, known in zip(coco_gt, gt_boxes, is_known(gt_boxes), strict=True):
        annotation["rotated_box"] = rotated_box
        if not known:
            annotation["area"] = -1  # pycocotools ignores ground truth whose area is outside the evaluated range.
    for detection, rotated_box in zip(coco_dt, Detections.cat(detections).rotated_boxes, strict=True):
        detection["rotated_box"] = rotated_box
    return run_coco_eval(coco_gt, coco_dt, class_count, _RotatedCOCOeval).eval["precision"][..., 0, 0]


def compute_median_errors(rotated_boxes: np.ndarray, gt_rotated_boxes: np.ndarray) -> dict[str, float | None]:
    """Compute the median absolute errors of matched rotated boxes.

    Args:
        rotated_boxes: (N, 5) predicted rotated boxes.
        gt_rotated_boxes: (N, 5) corresponding ground truth. A pair is skipped if either box is unknown.

    Returns:
        The length and beam errors in percent of the ground truth, and the heading error in degrees. Each is None if no
        pair remains.
    """
    known = is_known(rotated_boxes) & is_known(gt_rotated_boxes)
    rotated_boxes, gt_rotated_boxes = rotated_boxes[known], gt_rotated_boxes[known]
    length_errors, beam_errors = 100 * np.abs(rotated_boxes[:, 2:4] / gt_rotated_boxes[:, 2:4] - 1).T
    errors = {
        "length_error_percent": length_errors,
        "beam_error_percent": beam_errors,
        "heading_error_degrees": compute_angle_difference(rotated_boxes[:, 4], gt_rotated_boxes[:, 4]),
    }
    return {name: float(np.median(values)) if len(values) else None for name, values in errors.items()}
