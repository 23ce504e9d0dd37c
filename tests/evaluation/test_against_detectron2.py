"""Compare KCPNet's metrics with Detectron2's evaluators, on the same ground truth and detections."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.data.datasets import register_coco_instances
from detectron2.evaluation import COCOEvaluator, RotatedCOCOEvaluator
from detectron2.structures import RotatedBoxes, pairwise_iou_rotated
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from kcpnet.data import Sample
from kcpnet.evaluation import coco_eval
from kcpnet.evaluation.coco import build_coco_results, ground_truth_to_coco
from kcpnet.evaluation.metrics import EvaluationResult
from kcpnet.evaluation.report import write_report
from kcpnet.structures import Annotations, Detections
from kcpnet.structures.iou import rotated_box_iou
from kcpnet.structures.rotated_boxes import normalize_rotated_boxes, rotated_boxes_to_xyxy

CLASS_NAMES = ["boat", "tanker"]
CATEGORY_IDS = {"boat": 3, "tanker": 7}
IMAGE_SIZE = 600


def make_random_rotated_boxes(rng, count):
    return normalize_rotated_boxes(rng.uniform([150, 150, 15, 5, -90], [450, 450, 180, 30, 90], (count, 5)))


def perturb_rotated_boxes(rng, rotated_boxes):
    factors = rng.normal(1, [0, 0, 0.1, 0.1, 0], rotated_boxes.shape)
    offsets = rng.normal(0, [2, 2, 0, 0, 3], rotated_boxes.shape)
    return normalize_rotated_boxes(rotated_boxes * factors + offsets)


def make_annotations(rotated_boxes, classes):
    return Annotations(rotated_boxes_to_xyxy(rotated_boxes).astype(np.float32), classes, rotated_boxes)


def simulate_detections(rng, annotations):
    """Return two detections near each object and ten at random. The scores are rounded, so that many are tied."""
    perturbed = [perturb_rotated_boxes(rng, annotations.rotated_boxes) for _ in range(2)]
    rotated_boxes = np.concatenate([*perturbed, make_random_rotated_boxes(rng, 10)])
    classes = np.concatenate([annotations.classes, annotations.classes, rng.integers(0, 2, 10)])
    scores = rng.random(len(classes), np.float32).round(2)
    return Detections(rotated_boxes_to_xyxy(rotated_boxes), scores, classes, rotated_boxes)


def read_blank_image():
    return np.zeros((IMAGE_SIZE, IMAGE_SIZE), np.uint8)


@pytest.fixture
def samples_and_detections(tmp_path):
    """Six images with 0 to 20 objects and descending IDs, and their detections."""
    rng, samples, detections = np.random.default_rng(0), [], []
    for index in range(6):
        annotations = make_annotations(make_random_rotated_boxes(rng, 4 * index), rng.integers(0, 2, 4 * index))
        path = tmp_path / f"{index}.png"
        Image.fromarray(read_blank_image()).save(path)
        samples.append(Sample(path, IMAGE_SIZE, IMAGE_SIZE, annotations, read_blank_image, image_id=100 - 3 * index))
        detections.append(simulate_detections(rng, annotations))
    return samples, detections


def to_xywh(box):
    return [*box[:2].tolist(), *(box[2:] - box[:2]).tolist()]


def write_coco_file(directory, samples, iter_labels):
    """`iter_labels(sample)` yields each annotation's class index and its other COCO fields."""
    annotations = [
        {"image_id": sample.image_id, "category_id": CATEGORY_IDS[CLASS_NAMES[class_index]], **fields}
        for sample in samples
        for class_index, fields in iter_labels(sample)
    ]
    content = {
        "info": {},
        "images": [
            {"id": sample.image_id, "file_name": sample.path.name, "width": IMAGE_SIZE, "height": IMAGE_SIZE}
            for sample in samples
        ],
        "categories": [{"id": category_id, "name": name} for name, category_id in CATEGORY_IDS.items()],
        "annotations": [annotation | {"id": index + 1} for index, annotation in enumerate(annotations)],
    }
    path = directory / "labels.json"
    path.write_text(json.dumps(content))
    return path


def run_detectron2_evaluator(evaluator_type, coco_path, samples, instances):
    register_coco_instances("reference", {}, str(coco_path), str(coco_path.parent))
    try:
        MetadataCatalog.get("reference").set(thing_classes=CLASS_NAMES, thing_dataset_id_to_contiguous_id={3: 0, 7: 1})
        evaluator = evaluator_type("reference", distributed=False, use_fast_impl=False)
        evaluator.reset()
        inputs = [{"image_id": sample.image_id} for sample in samples]
        evaluator.process(inputs, [{"instances": per_image} for per_image in instances])
        return evaluator.evaluate()["bbox"]
    finally:
        DatasetCatalog.remove("reference")
        MetadataCatalog.remove("reference")


def test_partitioning_crowded_scene_preserves_metrics(samples_and_detections, monkeypatch):
    samples, _ = samples_and_detections
    rng = np.random.default_rng(2)
    annotations = make_annotations(make_random_rotated_boxes(rng, 100) * [6, 6, 1, 1, 1], rng.integers(0, 2, 100))
    scene, detections = replace(samples[0], annotations=annotations), simulate_detections(rng, annotations)
    summaries, group_counts = [], []
    for group_size in (8, 1000):
        monkeypatch.setattr(coco_eval, "_GROUP_SIZE", group_size)
        result = EvaluationResult([scene], [detections], CLASS_NAMES)
        summaries.append(result.summarize(0.5) | result.summarize_rotated_boxes(0.5))
        group_counts.append(len(coco_eval.run_coco_eval(ground_truth_to_coco([scene]), [], 2).params.imgIds))
    assert summaries[0] == summaries[1]
    assert group_counts[0] > 10 * group_counts[1]


def test_coco_results_undo_gsd_resampling(samples_and_detections):
    samples, detections = samples_and_detections
    results = build_coco_results([replace(samples[1], scale_factors=(2, 4))], [detections[1]], CLASS_NAMES, {})
    assert results[0]["bbox"] == pytest.approx(to_xywh(detections[1].boxes[0] / [2, 4, 2, 4]))


def test_rotated_box_iou_matches_detectron2():
    rng = np.random.default_rng(1)
    boxes1 = make_random_rotated_boxes(rng, 300)
    boxes2 = np.concatenate([perturb_rotated_boxes(rng, boxes1[:200]), make_random_rotated_boxes(rng, 100)])
    expected = pairwise_iou_rotated(RotatedBoxes(torch.tensor(boxes1)), RotatedBoxes(torch.tensor(boxes2))).diagonal()
    assert rotated_box_iou(boxes1, boxes2) == pytest.approx(expected.numpy(), abs=1e-4)
    assert (expected > 0.5).sum() > 50 and (expected == 0).sum() > 50


def test_rotated_ap_matches_rotated_coco_evaluator(samples_and_detections, tmp_path):
    samples, detections = samples_and_detections

    def iter_labels(sample):
        for class_index, box in zip(sample.classes, sample.rotated_boxes, strict=True):
            yield class_index, {"bbox": box.tolist(), "area": box[2] * box[3], "iscrowd": 0}

    instances = [per_image.to_instances(IMAGE_SIZE, IMAGE_SIZE) for per_image in detections]
    for per_image in instances:
        per_image.pred_boxes = per_image.pred_hulls
    coco_path = write_coco_file(tmp_path, samples, iter_labels)
    expected = run_detectron2_evaluator(RotatedCOCOEvaluator, coco_path, samples, instances)
    result = EvaluationResult(samples, detections, CLASS_NAMES)
    summary = result.summarize_rotated_boxes(0.5)
    for name in ("AP", "AP50", "AP75"):
        assert summary[f"rotated_{name}"] == pytest.approx(expected[name])
    assert result.summarize_rotated_boxes(0.5, class_index=1)["rotated_AP"] == pytest.approx(expected["AP-tanker"])
    assert 10 < summary["rotated_AP50"] < result.summarize(0.5)["AP50"] - 1


def test_metrics_and_results_file_match_coco_evaluator_with_crowds(samples_and_detections, tmp_path):
    samples, detections = samples_and_detections
    without_crowds = EvaluationResult(samples, detections, CLASS_NAMES).summarize(0.5)
    crowds = Annotations(np.float32([[100, 100, 350, 500]]), np.array([1]))
    samples = [replace(sample, crowds=crowds) for sample in samples]

    def iter_labels(sample):
        for annotations, is_crowd in ((sample.annotations, 0), (sample.crowds, 1)):
            for class_index, box in zip(annotations.classes, annotations.boxes, strict=True):
                area = float(np.prod(box[2:] - box[:2]))
                yield class_index, {"bbox": to_xywh(box), "area": area, "iscrowd": is_crowd}

    coco_path = write_coco_file(tmp_path, samples, iter_labels)
    instances = [per_image.to_instances(IMAGE_SIZE, IMAGE_SIZE) for per_image in detections]
    expected = run_detectron2_evaluator(COCOEvaluator, coco_path, samples, instances)
    result = EvaluationResult(samples, detections, CLASS_NAMES, CATEGORY_IDS)
    metrics = write_report(result, "val", 0.5, tmp_path)["val"]["bbox"]
    names = ("AP", "AP50", "AP75", "APs", "APm", "APl")
    assert [metrics[name] for name in names] == pytest.approx([expected[name] for name in names])
    assert metrics["hits"] == without_crowds["hits"]
    assert metrics["false_alarms"] < without_crowds["false_alarms"]
    assert metrics["AP"] > without_crowds["AP"]

    coco_gt = COCO(coco_path)
    evaluator = COCOeval(coco_gt, coco_gt.loadRes(str(tmp_path / "coco_instances_results.json")), "bbox")
    evaluator.evaluate()
    evaluator.accumulate()
    evaluator.summarize()
    assert 100 * evaluator.stats[:6] == pytest.approx([metrics[name] for name in names])
