"""Tests of registering datasets in Detectron2's `DatasetCatalog`, and of loading them from it."""

import json

import numpy as np
import pytest
import torch
from detectron2.data import DatasetCatalog, DatasetMapper, MetadataCatalog
from detectron2.data.datasets import register_coco_instances
from detectron2.data.detection_utils import read_image
from detectron2.evaluation import COCOEvaluator
from detectron2.structures import Boxes, BoxMode, Instances
from PIL import Image
from tiny import SHORT_RUN_OVERRIDES, make_sea_image

from kcpnet import KCPNetError, register_dataset
from kcpnet.cli import main
from kcpnet.data import load_dataset
from kcpnet.data.catalog import load_catalog
from kcpnet.errors import DatasetError
from kcpnet.evaluation.report import evaluate_split
from kcpnet.jobs import evaluation
from kcpnet.jobs.request import RunRequest
from kcpnet.jobs.resolve import resolve_training
from kcpnet.modeling.input_adapter import add_rotated_boxes_from_masks, get_background_regions
from kcpnet.structures.rotated_boxes import rotated_boxes_to_corners

ROTATED_BOX = np.array([60.0, 40, 26, 6, -30])


@pytest.fixture(autouse=True)
def isolated_catalog(tmp_path, monkeypatch):
    """Redirects the image cache, and removes the test's catalog entries afterwards."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    original_entries = [(catalog, set(catalog)) for catalog in (DatasetCatalog, MetadataCatalog)]
    yield
    for catalog, names in original_entries:
        for name in set(catalog) - names:
            catalog.remove(name)


@pytest.fixture
def dataset_directory(tmp_path):
    directory = tmp_path / "data"
    directory.mkdir()
    return directory


def register_records(name, records, class_names=("ship",)):
    DatasetCatalog.register(name, lambda: records)
    MetadataCatalog.get(name).thing_classes = list(class_names)


def write_coco_split(directory, split, dtype=np.uint8):
    """Write three images. Each has a ship with a polygon, a ship with only a box, and a ship in a crowd region."""
    pixels = make_sea_image(96, 160, [(60, 40), (110, 70), (20, 78)]).astype(dtype) * dtype(np.iinfo(dtype).max // 255)
    polygon = rotated_boxes_to_corners(ROTATED_BOX[None]).ravel().tolist()
    images, annotations = [], []
    for image_id in (11, 5, 8):
        file_name = f"{split}{image_id}.png"
        Image.fromarray(pixels).save(directory / file_name)
        images.append({"id": image_id, "file_name": file_name, "width": 160, "height": 96})
        for fields in (
            {"bbox": [48, 32, 25, 17], "area": 2000, "iscrowd": 0, "segmentation": [polygon]},
            {"bbox": [98, 62 + image_id // 4, 25, 17], "area": 150, "iscrowd": 0},
            {"bbox": [0, 60, 45, 36], "area": 1620, "iscrowd": 1},
        ):
            annotations.append({"id": len(annotations) + 1, "image_id": image_id, "category_id": 7} | fields)
    content = {"info": {}, "images": images, "annotations": annotations, "categories": [{"id": 7, "name": "ship"}]}
    path = directory / f"{split}.json"
    path.write_text(json.dumps(content))
    return path


def run_coco_evaluator(name, results, output_directory):
    evaluator = COCOEvaluator(name, ["bbox"], False, str(output_directory), use_fast_impl=False)
    evaluator.reset()
    for record in DatasetCatalog.get(name):
        rows = [row for row in results if row["image_id"] == record["image_id"]]
        boxes = BoxMode.convert(torch.tensor([row["bbox"] for row in rows]), BoxMode.XYWH_ABS, BoxMode.XYXY_ABS)
        instances = Instances(
            (96, 160),
            pred_boxes=Boxes(boxes),
            scores=torch.tensor([row["score"] for row in rows]),
            pred_classes=torch.tensor([0] * len(rows)),
        )
        evaluator.process([record], [{"instances": instances}])
    return evaluator.evaluate()["bbox"]


@pytest.mark.slow
@pytest.mark.parametrize("registered_by", ["detectron2", "kcpnet"])
def test_metrics_on_catalog_entry_match_coco_evaluator(tmp_path, dataset_directory, monkeypatch, registered_by):
    monkeypatch.setattr(evaluation, "evaluate_split", lambda *args, **_: evaluate_split(*args, runtime="pytorch"))
    write_coco_split(dataset_directory, "train")
    coco_path = write_coco_split(dataset_directory, "val")
    metric_names = ["AP", "AP50", "AP75", "APs"]
    if registered_by == "detectron2":
        register_coco_instances("port_val", {}, str(coco_path), str(dataset_directory))
        metric_names.append("APm")  # Only the COCO file declares an area in this range.
    else:
        register_dataset("port", dataset_directory)
    overrides = ["DATASETS.TEST", "['port_val']", "OUTPUT_DIR", str(tmp_path / "out")]
    assert main(["train", "--eval-only", "--init", "infrared", *overrides]) == 0
    metrics = json.loads((tmp_path / "out/eval/port_val/metrics.json").read_text())
    results = json.loads((tmp_path / "out/eval/port_val/coco_instances_results.json").read_text())
    assert {(row["image_id"], row["category_id"]) for row in results} == {(11, 7), (5, 7), (8, 7)}
    expected = run_coco_evaluator("port_val", results, tmp_path)
    for name in metric_names:
        assert metrics[name] == pytest.approx(expected[name], abs=0.01)
    assert metrics["AP50"] > 90
    assert metrics["false_alarms"] == 0


@pytest.mark.slow
def test_training_without_data_option_uses_catalog_entries(scenes, tmp_path):
    register_dataset("sea", scenes)
    overrides = ["DATASETS.TRAIN", "['sea_train']", "DATASETS.TEST", "['sea_test']", "TEST.EVAL_PERIOD", "3"]
    assert main(["train", *SHORT_RUN_OVERRIDES, *overrides, "OUTPUT_DIR", str(tmp_path)]) == 0
    assert json.loads((tmp_path / "eval/sea_test/metrics.json").read_text())["images"] == 4


def test_entry_named_test_is_never_used_as_val(scenes):
    register_dataset("sea", scenes)
    assert "val" not in load_catalog(["sea_train"], ["sea_test"]).splits
    splits = load_catalog(["sea_train"], ["sea_test", "sea_val"]).splits
    assert splits["val"] is splits["sea_val"]


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_catalog_round_trip_preserves_pixels_and_annotations(dataset_directory, dtype):
    for split in ("train", "val"):
        write_coco_split(dataset_directory, split, dtype)
    assert register_dataset("port", dataset_directory) == ["port_train", "port_val", "port_trainval"]
    original, reloaded = load_dataset(dataset_directory), load_catalog(["port_train"], ["port_val"])
    for split in ("train", "val"):
        records = DatasetCatalog.get(f"port_{split}")
        reloaded_by_id = {sample.image_id: sample for sample in reloaded.get_samples(f"port_{split}")}
        for expected, record in zip(original.get_samples(split), records, strict=True):
            actual = reloaded_by_id[expected.image_id]
            assert (record["file_name"] == str(expected.path)) == (dtype is np.uint8)
            np.testing.assert_array_equal(read_image(record["file_name"], "L")[..., 0], expected.read())
            np.testing.assert_allclose(actual.boxes, expected.boxes, atol=0.01)
            np.testing.assert_allclose(actual.rotated_boxes, expected.rotated_boxes, atol=0.02)
            np.testing.assert_array_equal(actual.crowds.boxes, expected.crowds.boxes)
    mapper = DatasetMapper(True, augmentations=[], image_format="BGR", use_instance_mask=True)
    instances = add_rotated_boxes_from_masks(mapper(DatasetCatalog.get("port_train")[0]))["instances"]
    np.testing.assert_allclose(instances.gt_rotated_boxes.tensor, [ROTATED_BOX, [np.nan] * 5], atol=0.02)


def test_background_classes_reach_detectron2_and_kcpnet_trainers(dataset_directory):
    (dataset_directory / "scenery/coast").mkdir(parents=True)
    write_coco_split(dataset_directory, "train")
    Image.new("L", (50, 40)).save(dataset_directory / "scenery/coast/a.png")
    register_dataset("port", dataset_directory)
    mapped = DatasetMapper(True, augmentations=[], image_format="BGR")(DatasetCatalog.get("port_train")[-1])
    assert get_background_regions(mapped).gt_boxes.tensor.tolist() == [[0, 0, 50, 40]]
    run = resolve_training(None, RunRequest.read("baseline_r18", ["DATASETS.TRAIN", "['port_train']"]))
    assert (run.cfg.MODEL.BACKGROUND_CLASSES, run.cfg.MODEL.META_ARCHITECTURE) == (["coast"], "KCPNet")
    request = RunRequest.read("baseline_r18", ["MODEL.ROI_HEADS.NAME", "StandardROIHeads"])
    with pytest.raises(KCPNetError, match="StandardROIHeads cannot learn the background classes"):
        resolve_training(dataset_directory, request)


def test_load_catalog_supports_all_box_modes_and_keeps_class_order(tmp_path):
    path = tmp_path / "a.png"
    Image.new("L", (99, 99)).save(path)
    boxes = {"XYXY_ABS": [1, 2, 11, 6], "XYWH_ABS": [21, 2, 10, 4], "XYWHA_ABS": ROTATED_BOX}
    annotations = [{"bbox": box, "bbox_mode": BoxMode[mode], "category_id": 0} for mode, box in boxes.items()]
    register_records("custom", [{"file_name": path, "annotations": annotations}], ["tanker", "barge"])
    dataset = load_catalog(["custom"])
    (sample,) = dataset.get_samples("custom")
    assert dataset.class_names == ["tanker", "barge"]
    assert sample.classes.tolist() == [0, 0, 0]
    assert sample.boxes[:2].tolist() == [[1, 2, 11, 6], [21, 2, 31, 6]]
    np.testing.assert_allclose(sample.rotated_boxes[2], ROTATED_BOX, atol=0.02)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"file_name": "missing.png"}, "missing.png"),
        ({"width": 7}, "7×99"),
        ({"annotations": [{"bbox": [1, 2, 3, 4], "category_id": 0}]}, "bbox_mode"),
        ({"annotations": [{"bbox": [1, 2, 3, 4], "bbox_mode": 0, "category_id": 1}]}, "category_id 1"),
    ],
)
def test_load_catalog_rejects_invalid_record(tmp_path, fields, message):
    path = tmp_path / "a.png"
    Image.new("L", (99, 99)).save(path)
    register_records("custom", [{"file_name": path, "width": 99, "height": 99} | fields])
    with pytest.raises(DatasetError, match=message):
        load_catalog(["custom"])


def test_training_without_any_dataset_suggests_data_option(tmp_path, capsys):
    assert main(["train", "OUTPUT_DIR", str(tmp_path)]) == 1
    assert "--data" in capsys.readouterr().err
