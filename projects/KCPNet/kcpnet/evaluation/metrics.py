"""COCO metrics, and precision and recall at a score threshold."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from pycocotools.cocoeval import COCOeval

from ..data.dataset import Sample, concatenate_annotations
from ..structures import Annotations, Detections
from ..structures.iou import box_iou
from ..structures.rotated_boxes import is_known
from .coco import detections_to_coco, get_image_ids, ground_truth_to_coco
from .coco_eval import compute_average_precision, run_coco_eval
from .rotated_coco import compute_median_errors, compute_rotated_precision

_AREA_RANGE_INDICES = {"s": 1, "m": 2, "l": 3}  # By metric name suffix. Index 0 is all areas.
_IOU_50_INDEX = 0
_IOU_75_INDEX = 5

Summary = dict[str, float | None]


@dataclass(frozen=True)
class Matches:
    """The D detections and G ground-truth objects of all images, matched by COCO's rule at an IoU of 0.5.

    Attributes:
        detections: all detections, except those that match a crowd region.
        image_indices: (D,) image index of each detection.
        matched_gt_indices: (D,) index into `ground_truth` of each detection's match, or -1 for a false positive.
        ground_truth: all objects, without crowd regions.
        gt_image_indices: (G,) image index of each object, ascending.
    """

    detections: Detections
    image_indices: np.ndarray
    matched_gt_indices: np.ndarray
    ground_truth: Annotations
    gt_image_indices: np.ndarray

    @classmethod
    def from_coco_eval(cls, evaluator: COCOeval, samples: list[Sample], detections: list[Detections]) -> "Matches":
        """Extract the matches from the result of `run_coco_eval` on these `samples` and `detections`."""
        all_detections, ground_truth = Detections.cat(detections), concatenate_annotations(samples)
        matched_gt_indices = np.full(len(all_detections), -1)
        for result in evaluator.evalImgs:
            if result and result["aRng"] == evaluator.params.areaRng[0]:
                indices = np.array(result["dtIds"], dtype=int) - 1
                matched_gt_indices[indices] = result["dtMatches"][_IOU_50_INDEX] - 1
        keep = matched_gt_indices < len(ground_truth)  # Crowd regions follow the objects.
        image_indices = np.repeat(np.arange(len(samples)), [len(per_image) for per_image in detections])
        gt_image_indices = np.repeat(np.arange(len(samples)), [len(sample.annotations) for sample in samples])
        return cls(all_detections[keep], image_indices[keep], matched_gt_indices[keep], ground_truth, gt_image_indices)

    @property
    def scores(self) -> np.ndarray:
        """The (D,) scores of `detections`."""
        return self.detections.scores

    @cached_property
    def is_true_positive(self) -> np.ndarray:
        """The (D,) mask of the detections that match an object."""
        return self.matched_gt_indices >= 0

    @cached_property
    def gt_scores(self) -> np.ndarray:
        """The (G,) score of the detection that matches each object, or -1 if none does."""
        scores = np.full(len(self.ground_truth), -1.0)
        scores[self.matched_gt_indices[self.is_true_positive]] = self.scores[self.is_true_positive]
        return scores

    @property
    def has_rotated_boxes(self) -> bool:
        """Whether both the ground truth and the detections have a known rotated box."""
        return bool(is_known(self.ground_truth.rotated_boxes).any() and is_known(self.detections.rotated_boxes).any())


class EvaluationResult:
    """The evaluation of detections against the ground truth of a set of images.

    Args:
        samples: the images and their ground truth.
        detections: the detections of each sample.
        class_names: the name of each class index.
        category_ids: `Dataset.category_ids`, for the COCO results file.

    Attributes:
        samples, detections: the arguments, sorted by image ID. Image indices refer to this order.
        precision: (10, 101, K, 4) interpolated precision by IoU threshold, recall, class and area range.
        recall_thresholds: (101,) recall values of the second axis of `precision`.
        matches: the matches at an IoU of 0.5.
    """

    def __init__(
        self,
        samples: list[Sample],
        detections: list[Detections],
        class_names: list[str],
        category_ids: Mapping[str, int | str] | None = None,
    ) -> None:
        # COCO breaks score ties between images by image ID.
        order = sorted(range(len(samples)), key=get_image_ids(samples).__getitem__)
        self.samples = [samples[index] for index in order]
        self.detections = [detections[index] for index in order]
        self.class_names = class_names
        self.category_ids = category_ids or {}
        coco_gt, coco_dt = ground_truth_to_coco(self.samples), detections_to_coco(self.detections)
        evaluator = run_coco_eval(coco_gt, coco_dt, len(class_names))
        self.precision = evaluator.eval["precision"][..., 0]
        self.recall_thresholds = evaluator.params.recThrs
        self.matches = Matches.from_coco_eval(evaluator, self.samples, self.detections)

    def get_precision_curve(self, class_index: int, iou_threshold: float) -> np.ndarray | None:
        """Return the precision at each of `recall_thresholds`, or None if the class has no ground truth.

        Args:
            class_index: the class.
            iou_threshold: a multiple of 0.05 from 0.5 to 0.95.
        """
        curve = self.precision[round((iou_threshold - 0.5) / 0.05), :, class_index, 0]
        return curve if curve[0] >= 0 else None

    def find_best_threshold(self) -> float | None:
        """Find the score threshold that maximizes F1.

        Returns:
            The midpoint of the lowest accepted and the highest rejected score, or None without a true positive.
        """
        matches = self.matches
        if not matches.is_true_positive.any():
            return None
        order = np.argsort(-matches.scores, kind="stable")
        scores = np.append(matches.scores[order], 0)
        detection_counts = np.arange(1, len(order) + 1)
        f1 = 2 * matches.is_true_positive[order].cumsum() / (detection_counts + len(matches.ground_truth))
        best = np.argmax(np.where(scores[:-1] > scores[1:], f1, 0))  # No threshold separates equal scores.
        return float(scores[best] + scores[best + 1]) / 2

    def compute_confusion_matrix(self, score_threshold: float) -> np.ndarray:
        """Count the outcomes by true and predicted class.

        A false negative is paired with the highest-scoring false positive of another class whose IoU with it is at
        least 0.5.

        Returns:
            (K + 1, K + 1) counts by true class and predicted class, with the true positives on the diagonal. The last
            row has the unpaired false positives, and the last column the unpaired false negatives.
        """
        matches, background = self.matches, len(self.class_names)
        detections, ground_truth = matches.detections, matches.ground_truth
        predicted_classes = np.where(matches.gt_scores >= score_threshold, ground_truth.classes, background)
        counts = np.zeros((background + 1, background + 1), dtype=int)
        false_positives = np.flatnonzero((matches.scores >= score_threshold) & ~matches.is_true_positive)
        for index in false_positives[np.argsort(-matches.scores[false_positives], kind="stable")]:
            image_index, class_index = matches.image_indices[index], detections.classes[index]
            gt_indices = np.arange(*np.searchsorted(matches.gt_image_indices, [image_index, image_index + 1]))
            is_unpaired = predicted_classes[gt_indices] == background
            gt_indices = gt_indices[is_unpaired & (ground_truth.classes[gt_indices] != class_index)]
            ious = box_iou(detections.boxes[index], ground_truth.boxes[gt_indices])
            if (ious >= 0.5).any():
                predicted_classes[gt_indices[ious.argmax()]] = class_index
            else:
                counts[background, class_index] += 1
        np.add.at(counts, (ground_truth.classes, predicted_classes), 1)
        return counts

    def _select_classes(self, class_index: int | None) -> Sequence[int]:
        return range(len(self.class_names)) if class_index is None else [class_index]

    def _select_detections(self, score_threshold: float, classes: Sequence[int]) -> np.ndarray:
        return (self.matches.scores >= score_threshold) & np.isin(self.matches.detections.classes, classes)

    def summarize(self, score_threshold: float, class_index: int | None = None) -> Summary:
        """Compute the metrics of the axis-aligned boxes.

        Args:
            score_threshold: the minimum score for precision, recall, F1 and the counts. It does not affect AP.
            class_index: the class to evaluate, or None for all classes.

        Returns:
            AP by IoU threshold and area range, precision, recall and F1, in percent or None if undefined. `hits`,
            `misses` and `false_alarms` count the true positives, false negatives and false positives.
        """
        classes = self._select_classes(class_index)
        precision = self.precision[:, :, classes]
        selected = self._select_detections(score_threshold, classes)
        gt_count = int(np.isin(self.matches.ground_truth.classes, classes).sum())
        detection_count = int(selected.sum())
        true_positive_count = int(self.matches.is_true_positive[selected].sum())
        summary = {
            "AP": compute_average_precision(precision[..., 0]),
            "AP50": compute_average_precision(precision[_IOU_50_INDEX, ..., 0]),
            "AP75": compute_average_precision(precision[_IOU_75_INDEX, ..., 0]),
        }
        for name, values in (("AP", precision), ("AP50", precision[_IOU_50_INDEX])):
            for suffix, area_index in _AREA_RANGE_INDICES.items():
                summary[name + suffix] = compute_average_precision(values[..., area_index])
        return summary | {
            "precision": 100 * true_positive_count / detection_count if detection_count else None,
            "recall": 100 * true_positive_count / gt_count if gt_count else None,
            "F1": 200 * true_positive_count / (detection_count + gt_count) if detection_count + gt_count else None,
            "hits": true_positive_count,
            "misses": gt_count - true_positive_count,
            "false_alarms": detection_count - true_positive_count,
        }

    @cached_property
    def _rotated_precision(self) -> np.ndarray:
        return compute_rotated_precision(self.samples, self.detections, len(self.class_names))

    def summarize_rotated_boxes(self, score_threshold: float, class_index: int | None = None) -> Summary:
        """Compute rotated AP, and the median errors of the true positives' rotated boxes.

        True positives are matched by axis-aligned IoU, so that a wrong rotated box increases the errors instead of
        being excluded from them.

        Args:
            score_threshold: the minimum score for the median errors. It does not affect AP.
            class_index: the class to evaluate, or None for all classes.

        Returns:
            Rotated AP in percent and the result of `compute_median_errors`. It is empty unless both the ground truth
            and the detections have rotated boxes.
        """
        matches = self.matches
        if not matches.has_rotated_boxes:
            return {}
        classes = self._select_classes(class_index)
        precision = self._rotated_precision[:, :, classes]
        selected = matches.is_true_positive & self._select_detections(score_threshold, classes)
        gt_rotated_boxes = matches.ground_truth.rotated_boxes[matches.matched_gt_indices[selected]]
        return {
            "rotated_AP": compute_average_precision(precision),
            "rotated_AP50": compute_average_precision(precision[_IOU_50_INDEX]),
            "rotated_AP75": compute_average_precision(precision[_IOU_75_INDEX]),
            **compute_median_errors(matches.detections.rotated_boxes[selected], gt_rotated_boxes),
        }
