"""Tests of `Detector` with the shipped models, and of the commands that use it."""

import json
import shutil

import numpy as np
import pytest
import torch
from detector_inputs import GT_BOXES, IMAGE, write_image, write_sentinel1_raster, write_sentinel2_raster
from rasters import UTM, write_raster
from tiny import assert_same_boxes
from torchvision.ops import box_iou

from kcpnet import Detector
from kcpnet.cli import main
from kcpnet.errors import ConfigError, KCPNetError, ModelError
from kcpnet.imagery import images
from kcpnet.model_file import SHIPPED_MODEL, ModelFile


def run_cli(*arguments):
    return main([str(argument) for argument in arguments])


def test_default_model_is_small_kcpnet_and_detects_offline(tmp_path, monkeypatch):
    monkeypatch.setattr("timm.models._builder.load_pretrained", lambda *_, **__: pytest.fail("tried to download"))
    detector, image_path = Detector(), write_image(tmp_path)
    assert SHIPPED_MODEL.stat().st_size <= 4e6
    module_names = dict(detector.model.network.named_modules()).keys()
    assert {"backbone.fusion", "attention.tower", "roi_heads.knowledge_head"} <= module_names

    instances = detector(image_path)
    assert (box_iou(torch.tensor(GT_BOXES), instances.pred_boxes.tensor).amax(dim=1) > 0.4).sum() >= 3
    assert instances.scores.min() >= detector.score_threshold
    rgb_image = np.dstack([IMAGE] * 3)
    rgba_image = np.dstack([rgb_image, np.full_like(IMAGE, 255)])
    for array in (IMAGE, rgb_image, rgba_image):
        assert torch.equal(detector(array).pred_boxes.tensor, instances.pred_boxes.tensor)
    assert len(Detector(score_threshold=1.0)(image_path)) == 0


@pytest.mark.parametrize("shape", [(1, 1), (5, 5), (3, 500), (500, 500)])
def test_uniform_image_has_no_detections(shape):
    assert len(Detector(score_threshold=0.0)(np.full(shape, 20, np.uint8))) == 0


def test_isdd_metrics_match_model_card(isdd, tmp_path):
    assert run_cli("eval", "--data", isdd, "--split", "test", "--out", tmp_path) == 0
    metrics = json.loads((tmp_path / "eval/test/metrics.json").read_text())
    card_lines = SHIPPED_MODEL.with_suffix(".md").read_text().splitlines()
    row = next(line for line in card_lines if line.startswith("| test |"))
    expected = [float(cell) for cell in row.split("|")[2:4]]
    assert [metrics["AP50"], metrics["AP"]] == pytest.approx(expected, abs=0.1)


def test_invalid_model_file_is_rejected(tmp_path):
    torch.save({"model": {}}, tmp_path / "pickle.safetensors")
    with pytest.raises(ModelError, match="not a KCPNet model file"):
        Detector(tmp_path / "pickle.safetensors")
    with pytest.raises(ModelError, match="newer KCPNet"):
        ModelFile.from_metadata({"format_version": 99}, {}, "file")


@pytest.mark.parametrize("arguments", [{"score_threshold": 1.5}, {"gsd": 0}, {"runtime": "tensorrt"}], ids=str)
def test_invalid_argument_is_rejected(arguments):
    with pytest.raises(ConfigError, match="must be"):
        Detector(**arguments)


def test_scan_each_matches_single_calls_and_isolates_errors(tmp_path):
    detector, corrupt_path = Detector(), tmp_path / "corrupt.jpg"
    corrupt_path.write_text("not an image")
    sources = [
        corrupt_path,
        write_image(tmp_path),
        IMAGE[::-1, :200],
        corrupt_path,
        np.tile(IMAGE, (5, 2)),
        np.zeros((9, 9), np.uint8),
        corrupt_path,
    ]
    results = list(detector.scan_each(sources))
    assert [isinstance(result, KCPNetError) for result in results] == [source is corrupt_path for source in sources]
    assert "corrupt.jpg" in str(results[0])
    assert len(results[4].detections) >= 30
    for source, result in zip(sources, results, strict=True):
        if source is not corrupt_path:
            assert_same_boxes(result.detections.boxes, detector(source).pred_boxes.tensor, 0.01)


def test_onnx_runtime_is_default_and_matches_pytorch():
    actual = Detector(score_threshold=0.05, runtime="onnxruntime")(IMAGE)
    expected = Detector(score_threshold=0.05, runtime="pytorch")(IMAGE)
    assert Detector().model.predictor.runtime.name == "onnxruntime"
    assert len(actual) >= 3
    torch.testing.assert_close(actual.pred_boxes.tensor, expected.pred_boxes.tensor, atol=0.01, rtol=0)
    torch.testing.assert_close(actual.scores, expected.scores, atol=1e-4, rtol=0)


def test_sensor_is_identified_once_per_product(tmp_path, monkeypatch):
    calls, identify_sensor = [], images.identify_sensor

    def record_call(*arguments):
        calls.append(arguments)
        return identify_sensor(*arguments)

    monkeypatch.setattr(images, "identify_sensor", record_call)
    assert len(Detector()(write_raster(tmp_path / "a.tif", IMAGE, **UTM))) >= 3
    assert len(calls) == 1


@pytest.mark.parametrize("score_threshold", [None, 1.0])
def test_instances_have_same_measurements_as_json_output(tmp_path, score_threshold):
    path, detector = write_raster(tmp_path / "a.tif", IMAGE, **UTM), Detector(score_threshold=score_threshold)
    assert run_cli("detect", path, "--out", tmp_path, "--score-threshold", detector.score_threshold) == 0
    records, instances = json.loads((tmp_path / "a.json").read_text())["detections"], detector(path)
    keys = {"longitude", "latitude", "distance_to_shore_m", "length_m", "beam_m", "heading_deg"}
    assert instances.get_fields().keys() - detector(IMAGE).get_fields().keys() == keys
    assert bool(records) == (score_threshold is None)
    for key in keys:
        tolerance = 1e-7 if key in ("longitude", "latitude") else 0.051
        np.testing.assert_allclose(instances.get(key), [record[key] for record in records], atol=tolerance, rtol=0)


def test_model_is_selected_by_sensor_in_both_runtimes(tmp_path):
    sources = [write_sentinel2_raster(tmp_path), write_sentinel1_raster(tmp_path), write_image(tmp_path)]
    onnx_results = list(Detector(score_threshold=0.3).scan_each(sources))
    torch_results = list(Detector(score_threshold=0.3, runtime="pytorch").scan_each(sources))
    assert [result.model.name for result in onnx_results] == ["sentinel2", "sentinel1", "infrared"]
    for actual, expected in zip(onnx_results, torch_results, strict=True):
        assert len(actual.detections) >= 2
        np.testing.assert_allclose(actual.detections.scores, expected.detections.scores, atol=1e-4)


def test_demo_command_trains_and_draws_detections(scenes, tmp_path, capsys):
    dataset_directory = shutil.copytree(scenes, tmp_path / "data")
    overrides = ["MODEL.TIMM.PRETRAINED", False]
    assert run_cli("demo", "--data", dataset_directory, "--out", tmp_path, "--steps", 2, *overrides) == 0
    assert "on val: AP50" in capsys.readouterr().out
    assert (tmp_path / "detections.png").exists()
