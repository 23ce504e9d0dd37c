"""Tests of the evaluation metrics and report files, on cases with known results."""

import json
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from PIL import Image

from kcpnet.data import Sample, read_image
from kcpnet.evaluation.metrics import EvaluationResult
from kcpnet.evaluation.report import write_report
from kcpnet.structures import Annotations, Detections
from kcpnet.structures.rotated_boxes import rotated_boxes_to_xyxy

CLASS_NAMES = ["boat", "tanker"]
BOAT_1 = [0, 0, 10, 10]
BOAT_2 = [20, 20, 30, 30]
TANKER = [40, 40, 90, 90]
BACKGROUND = [0, 60, 10, 70]


def make_detections(*rows):
    """Each row is (box, score, class index)."""
    if not rows:
        return Detections.empty()
    boxes, scores, classes = zip(*rows, strict=True)
    return Detections(np.array(boxes, np.float64), np.float32(scores), np.array(classes, np.int64))


@pytest.fixture
def samples(tmp_path):
    """An image with two boats and a tanker, and a negative image. The file name needs HTML escaping."""
    path = tmp_path / "<i>&.png"
    Image.new("L", (100, 100)).save(path)
    annotations = Annotations(np.array([BOAT_1, BOAT_2, TANKER], np.float32), np.array([0, 0, 1]))
    read = partial(read_image, path)
    return [Sample(path, 100, 100, annotations, read), Sample(path, 100, 100, Annotations.empty(), read)]


def test_summary_matches_analytic_values(samples):
    detections = [
        make_detections((BOAT_1, 0.9, 0), (BOAT_1, 0.3, 0), (BOAT_2, 0.6, 0), (TANKER, 0.2, 0)),
        make_detections((BACKGROUND, 0.7, 0)),
    ]
    result = EvaluationResult(samples, detections, CLASS_NAMES)
    boats, overall = result.summarize(0.5, class_index=0), result.summarize(0.5)
    assert boats["AP50"] == pytest.approx(100 * (51 + 50 * 2 / 3) / 101)
    assert overall["AP50"] == pytest.approx(boats["AP50"] / 2)
    assert (overall["AP50m"], overall["AP50l"]) == (0, None)
    assert (overall["hits"], overall["misses"], overall["false_alarms"]) == (2, 1, 1)
    assert (boats["precision"], boats["recall"], boats["F1"]) == pytest.approx((200 / 3, 100, 80))
    assert result.find_best_threshold() == pytest.approx(0.45)


def test_no_detections_give_zero_ap_and_no_threshold(samples, tmp_path):
    result = EvaluationResult(samples, [make_detections(), make_detections()], CLASS_NAMES)
    assert result.find_best_threshold() is None
    assert write_report(result, "val", 0.5, tmp_path)["val"]["bbox"]["AP"] == 0


def test_report_escapes_html_and_mathtext_in_names(samples, tmp_path):
    detections = [make_detections((BOAT_1, 0.9, 0)), make_detections((BACKGROUND, 0.7, 1))]
    write_report(EvaluationResult(samples, detections, ["<script>", "$\\bad{$"]), "val", 0.5, tmp_path)
    page = (tmp_path / "gallery.html").read_text()
    assert "<script>" not in page and "<i>" not in page
    assert "&lt;script&gt;" in page
    assert all(heading in page for heading in ("Misses (2)", "False alarms (1)", "Hits (1)"))
    assert page.count("<img") == 4


def test_gallery_limits_entries_per_section(samples, tmp_path, monkeypatch):
    monkeypatch.setattr("kcpnet.evaluation.gallery._MAX_SECTION_ENTRIES", 2)
    write_report(EvaluationResult(samples, [make_detections(), make_detections()], CLASS_NAMES), "val", 0.5, tmp_path)
    page = (tmp_path / "gallery.html").read_text()
    assert "Misses (3, the worst 2)" in page
    assert page.count("<img") == 2


def test_confusion_matrix_pairs_misclassified_objects(samples):
    detections = [
        make_detections((BOAT_1, 0.9, 0), (BOAT_1, 0.8, 1), (BOAT_2, 0.2, 0), (TANKER, 0.7, 0)),
        make_detections((BACKGROUND, 0.7, 0)),
    ]
    matrix = EvaluationResult(samples, detections, CLASS_NAMES).compute_confusion_matrix(0.5)
    assert matrix.tolist() == [[1, 0, 1], [1, 0, 0], [1, 1, 0]]


def test_rotated_box_errors_use_axis_aligned_matches(samples, tmp_path):
    gt_rotated_boxes = np.array([[20, 20, 20, 4, 89], [60, 20, 20, 4, 45], [20, 60, 20, 4, 0], [60, 60, 20, 4, 30.0]])
    boxes, classes = rotated_boxes_to_xyxy(gt_rotated_boxes), np.zeros(4, np.int64)
    rotated_boxes = gt_rotated_boxes * [1, 1, 1.1, 1.25, 1]
    rotated_boxes[:, 4] = [-88, -45, 0, 30]  # The first three have errors of 3, 90 and 0 degrees.
    detections = [Detections(boxes, np.float32([0.9, 0.8, 0.7, 0.95]), classes, rotated_boxes)]
    gt_rotated_boxes[3] = np.nan
    sample = replace(samples[0], annotations=Annotations(boxes.astype(np.float32), classes, gt_rotated_boxes))
    write_report(EvaluationResult([sample], detections, ["ship"]), "val", 0.75, tmp_path)
    metrics = json.loads((tmp_path / "metrics.json").read_text())
    assert metrics["AP50"] == pytest.approx(100)
    assert metrics["rotated_AP50"] == pytest.approx(100 * (34 + 33 * 2 / 3) / 101)
    assert metrics["heading_error_degrees"] == pytest.approx((3 + 90) / 2)
    assert (metrics["length_error_percent"], metrics["beam_error_percent"]) == pytest.approx((10, 25))

    # Rotated metrics need rotated boxes on both sides.
    axis_aligned_sample = replace(sample, annotations=Annotations(sample.boxes, sample.classes))
    assert EvaluationResult([axis_aligned_sample], detections, ["ship"]).summarize_rotated_boxes(0.5) == {}
    assert EvaluationResult([sample], [make_detections((BOAT_1, 0.9, 0))], ["ship"]).summarize_rotated_boxes(0.5) == {}
