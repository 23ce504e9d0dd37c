"""Regression tests for the outputs of the shipped models and for their packaged ONNX graphs.

fixtures/shipped_models/detections.json holds the detections of each model on two generated images. A row is
(x0, y0, x1, y1, score, class index), followed by the rotated box if the model predicts one.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from detector_inputs import write_image
from tiny import assert_same_boxes

from kcpnet import Detector
from kcpnet.checkpoint.header import SHIPPED_MODELS
from kcpnet.imagery.images import read_image
from kcpnet.imagery.preparation import preprocess_image
from kcpnet.inference.runtimes.onnx_graph import build_manifest
from kcpnet.inference.runtimes.onnx_manifest import Manifest
from kcpnet.model_file import ModelFile
from kcpnet.modeling.meta_arch.detection_network import DetectionNetwork

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "fixtures/shipped_models"
STALE_GRAPH_MESSAGE = "After changing the network, increment GRAPH_VERSION and run `python tools/pack_model.py graphs`"


def get_fixture_image_path(name):
    return FIXTURE_DIRECTORY / ("side_view.png" if name == "ship_types" else "overhead.png")


def make_crowded_image(name):
    """Overlay shifted copies of the fixture image, so that NMS and box voting have overlapping ships to resolve."""
    image = read_image(get_fixture_image_path(name))
    shifts = [(0, 0), (5, 3), (-9, 14), (60, 45), (64, 41), (130, -70)]
    return np.maximum.reduce([np.roll(image, shift, axis=(0, 1)) for shift in shifts])[:-7, :-13]


def assert_packaged_graph_matches_network(name):
    """Compare the untiled outputs at a score threshold of 0, so that low-scoring detections count too."""
    tables = []
    for runtime_name in ("onnxruntime", "pytorch"):
        model = Detector(name, device="cpu", runtime=runtime_name).model
        rows = []
        for image in (read_image(get_fixture_image_path(name)), make_crowded_image(name)):
            pixels, _ = preprocess_image(model.preprocessing, image)
            (detections,) = model.predictor.runtime.create_task([pixels], 0.0, is_single_batch=True)()
            columns = [detections.scores, detections.classes, detections.boxes, detections.rotated_boxes]
            rows.append(np.column_stack(columns))
        tables.append(np.concatenate(rows))
    actual, expected = tables
    assert len(expected) >= 10
    assert actual.shape == expected.shape, STALE_GRAPH_MESSAGE
    np.testing.assert_allclose(actual[:, :2], expected[:, :2], atol=1e-4, rtol=0, err_msg=STALE_GRAPH_MESSAGE)
    np.testing.assert_allclose(actual[:, 2:], expected[:, 2:], atol=0.02, rtol=0, err_msg=STALE_GRAPH_MESSAGE)


@pytest.mark.parametrize("runtime", ["onnxruntime", "pytorch"])
@pytest.mark.parametrize("name", SHIPPED_MODELS)
def test_shipped_model_reproduces_pinned_detections(name, runtime):
    score_threshold = 0.2 if name == "ship_types" else 0.5
    expected = np.array(json.loads((FIXTURE_DIRECTORY / "detections.json").read_text())[name])
    instances = Detector(name, score_threshold, "cpu", runtime=runtime)(get_fixture_image_path(name))
    np.testing.assert_allclose(instances.pred_boxes.tensor, expected[:, :4], atol=0.01)
    np.testing.assert_allclose(instances.scores, expected[:, 4], atol=2e-4)
    np.testing.assert_array_equal(instances.pred_classes, expected[:, 5])
    if expected.shape[1] > 6:
        np.testing.assert_allclose(instances.pred_hulls.tensor, expected[:, 6:], atol=0.02)


@pytest.mark.parametrize("name", SHIPPED_MODELS)
def test_packaged_manifest_matches_model_file(name):
    path = SHIPPED_MODELS[name]
    model_file = ModelFile.load(path)
    model_file.cfg.MODEL.DEVICE = "cpu"
    expected = build_manifest(model_file, path.read_bytes(), model_file.build())
    assert Manifest.from_bytes(path.with_suffix(".json").read_bytes()) == expected, STALE_GRAPH_MESSAGE
    assert path.with_suffix(".onnx").is_file()


@pytest.mark.parametrize("name", SHIPPED_MODELS)
def test_packaged_graph_matches_network(name):
    assert_packaged_graph_matches_network(name)


def test_parity_check_detects_change_to_network(monkeypatch):
    normalize = DetectionNetwork.normalize
    monkeypatch.setattr(DetectionNetwork, "normalize", lambda network, pixels: normalize(network, pixels) * 1.001)
    with pytest.raises(AssertionError, match="GRAPH_VERSION"):
        assert_packaged_graph_matches_network("infrared")


@pytest.mark.parametrize("name", SHIPPED_MODELS)
def test_detect_command_runs_without_pytorch_and_with_empty_cache(name, tmp_path):
    script = (
        "import sys; sys.modules.update(torch=None, detectron2=None); from kcpnet.cli import main; sys.exit(main())"
    )
    image_path = write_image(tmp_path)
    options = ["--weights", name, "--device", "cpu", "--score-threshold", "0.05", "--out", tmp_path]
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path / "cache")}
    command = [sys.executable, "-c", script, "detect", image_path, *options]
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, f"{process.stderr}\n{STALE_GRAPH_MESSAGE}"

    records = json.loads((tmp_path / "sea.json").read_text())["detections"]
    expected = Detector(name, 0.05, "cpu", runtime="pytorch")(image_path).pred_boxes.tensor
    assert_same_boxes(np.reshape([record["box"] for record in records], (-1, 4)), expected, 0.02)
