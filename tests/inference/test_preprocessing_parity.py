"""Tests that evaluation, `detect`, `explain` and `Detector` produce the same detections."""

import json

import numpy as np
import pytest
from detector_inputs import UTM_10_M
from PIL import Image
from rasters import write_raster
from tiny import assert_same_boxes, make_sea_image

from kcpnet import Detector
from kcpnet.cli import main
from kcpnet.data import Dataset, Sample, load_dataset
from kcpnet.errors import KCPNetError
from kcpnet.evaluation.report import evaluate_split
from kcpnet.imagery import preparation
from kcpnet.imagery.preparation import PreprocessingConfig
from kcpnet.model_file import ModelFile
from kcpnet.results import explain
from kcpnet.structures import Annotations


def make_dataset(image_path, image, gt_boxes):
    """Return a dataset whose `val` split has one image."""
    height, width = image.shape
    sample = Sample(image_path, width, height, Annotations(gt_boxes, np.zeros(len(gt_boxes), int)), lambda: image)
    return Dataset(image_path.parent, ["ship"], {"val": [sample]})


@pytest.mark.parametrize("scale", [1.0, 2 / 3, 1.5])
def test_all_entry_points_return_same_boxes(tmp_path, monkeypatch, scale):
    model_file, model_path = ModelFile.load("infrared"), tmp_path / "model.safetensors"
    model_file.cfg.INPUT.SCALE = scale
    model_file.save(model_path)
    # The image is tiled at every scale, exceeds COCO's limit of 100 detections, and has ships that its edges truncate.
    centers = [(x, y) for x in range(0, 1700, 60) for y in range(40, 301, 65)]
    image, image_path = make_sea_image(301, 1700, centers), tmp_path / "sea.png"
    Image.fromarray(image).save(image_path)
    expected = Detector(model_path)(image).pred_boxes.tensor.numpy()
    assert len(expected) > 100

    dataset = make_dataset(image_path, image, expected)
    matches = evaluate_split(model_file.cfg, model_file.build(), dataset, "val").matches
    assert_same_boxes(matches.detections.boxes[matches.scores > model_file.score_threshold], expected, 0.01)

    assert main(["detect", str(image_path), "--weights", str(model_path), "--out", str(tmp_path)]) == 0
    records = json.loads((tmp_path / "sea.json").read_text())["detections"]
    assert_same_boxes([record["box"] for record in records], expected, 0.01)

    def check_boxes_and_skip_plots(image, detections, class_names):
        assert_same_boxes(detections.boxes, expected, 0.01)
        raise StopIteration

    monkeypatch.setattr(explain, "draw_detections", check_boxes_and_skip_plots)
    with pytest.raises(StopIteration):
        explain.write_explanation(Detector(model_path), image_path, tmp_path)


def test_evaluation_and_detector_reject_image_too_large_for_untiled_model(tmp_path, monkeypatch):
    monkeypatch.setattr(preparation, "MAX_PIXELS", 200**2)
    detector, image = Detector(), make_sea_image(300, 300, [(80, 90)])
    detector.cfg.INPUT.MIN_SIZE_TEST = 100
    dataset = make_dataset(tmp_path / "sea.png", image, np.empty((0, 4)))
    with pytest.raises(KCPNetError, match="whole images"):
        detector(image)
    with pytest.raises(KCPNetError, match=r"sea\.png: .*whole images"):
        evaluate_split(detector.cfg, detector.model.network, dataset, "val")


@pytest.mark.parametrize("annotation_format", ["GeoJSON", "YOLO"])
def test_evaluation_matches_detector_on_resampled_scene_with_nodata(tmp_path, annotation_format):
    centers = [(x, y) for x in range(60, 2000, 95) for y in (80, 420, 770)]
    pixels = make_sea_image(900, 2000, centers, 39).astype(np.uint16) * 30 + 4000
    for x, y in centers[:6]:
        pixels[y - 3 : y + 4, x - 3 : x + 4] = 0
    split_directory = tmp_path / "val"
    scene_path = write_raster(split_directory / "a.tif", pixels, nodata=0, **UTM_10_M)
    expected = Detector()(scene_path).pred_boxes.tensor.numpy()
    assert len(expected) > 50
    if annotation_format == "GeoJSON":
        assert main(["detect", str(scene_path), "--out", str(split_directory)]) == 0
        (split_directory / "a.detections.jpg").unlink()
    else:
        (tmp_path / "classes.txt").write_text("ship")
        xywh_boxes = np.hstack([(expected[:, :2] + expected[:, 2:]) / 2, expected[:, 2:] - expected[:, :2]])
        np.savetxt(split_directory / "a.txt", xywh_boxes / [2000, 900, 2000, 900], "0 %f %f %f %f")

    model_file = ModelFile.load("infrared")
    preprocessing = PreprocessingConfig.from_config(model_file.cfg)
    dataset = load_dataset(tmp_path, preprocessing.get_read_options(), preprocessing.gsd)
    result = evaluate_split(model_file.cfg, model_file.build(), dataset, "val")
    summary = result.summarize(model_file.score_threshold)
    assert (summary["hits"], summary["misses"], summary["false_alarms"]) == (len(expected), 0, 0)
    boxes_at_15_m = result.matches.detections.boxes[result.matches.scores > model_file.score_threshold]
    assert_same_boxes(1.5 * boxes_at_15_m, expected, 0.02)
