"""Tests that every assignment to a `Detector` attribute and every edit of its config takes effect or raises."""

import subprocess
import sys
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from detector_inputs import IMAGE, UTM_10_M, write_sentinel1_raster, write_sentinel2_raster
from detectron2.config import CfgNode, get_cfg
from rasters import write_raster
from tiny import build_seeded_model, make_config, make_sea_image, propose_all_anchors

from kcpnet import Detector
from kcpnet.errors import ConfigError, KCPNetError, ModelError
from kcpnet.inference import config_overrides
from kcpnet.model_file import ModelFile


def set_key(cfg, key, value):
    *sections, name = key.split(".")
    for section in sections:
        cfg = cfg[section]
    setattr(cfg, name, value)


def assert_same_detections(actual, expected):
    assert torch.equal(actual.pred_boxes.tensor, expected.pred_boxes.tensor)
    assert torch.equal(actual.scores, expected.scores)


@pytest.fixture
def detector():
    return Detector(device="cpu")


@pytest.fixture
def forbid_rebuild(monkeypatch):
    monkeypatch.setattr(ModelFile, "build", lambda _: pytest.fail("the network was built in PyTorch"))


def test_score_threshold_assignment_takes_effect(detector, forbid_rebuild):
    default_threshold, expected = detector.score_threshold, detector(IMAGE)
    runtime = detector.model.predictor.runtime
    detector.score_threshold = 1.0
    assert len(expected) >= 3 and len(detector(IMAGE)) == 0
    assert detector.score_threshold == detector.model.score_threshold == 1.0
    assert detector.model.predictor.runtime is runtime

    detector.score_threshold = None
    assert detector.score_threshold == default_threshold
    assert_same_detections(detector(IMAGE), expected)


def test_score_threshold_assignment_does_not_import_pytorch():
    script = "import sys, kcpnet; kcpnet.Detector(device='cpu').score_threshold = 0.3; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("value", [-0.1, 1.1, float("nan"), "high", [0.5]], ids=str)
def test_invalid_score_threshold_is_rejected(detector, value):
    expected = detector.score_threshold
    with pytest.raises(ConfigError, match="from 0 to 1"):
        detector.score_threshold = value
    assert detector.score_threshold == expected


@pytest.mark.parametrize("through_cfg", [False, True])
def test_score_threshold_applies_to_sensor_models(detector, tmp_path, through_cfg):
    sources = [write_sentinel2_raster(tmp_path), write_sentinel1_raster(tmp_path)]
    assert len(detector(sources[0])) > 0  # One model is loaded before the assignment and one after it.
    if through_cfg:
        detector.cfg.MODEL.ROI_HEADS.SCORE_THRESH_TEST = 1.0
    else:
        detector.score_threshold = 1.0
    results = [(result.model.score_threshold, len(result.detections)) for result in detector.scan_each(sources)]
    assert results == [(1.0, 0), (1.0, 0)]


def test_score_threshold_and_config_key_agree():
    detector = Detector(score_threshold=0.4)
    roi_heads_cfg = detector.cfg.MODEL.ROI_HEADS
    assert roi_heads_cfg.SCORE_THRESH_TEST == 0.4
    detector.score_threshold = 0.2
    assert roi_heads_cfg.SCORE_THRESH_TEST == 0.2
    roi_heads_cfg.SCORE_THRESH_TEST = 0.4
    assert detector.score_threshold == detector.model.cfg.MODEL.ROI_HEADS.SCORE_THRESH_TEST == 0.4
    roi_heads_cfg.SCORE_THRESH_TEST = 0.9
    detector.score_threshold = 0.3
    assert roi_heads_cfg.SCORE_THRESH_TEST == detector.score_threshold == 0.3


@pytest.mark.parametrize("name", ["class_names", "model", "gsd", "score_treshold"])
def test_other_detector_attributes_are_read_only(detector, name):
    with pytest.raises(AttributeError):
        setattr(detector, name, None)


@pytest.mark.parametrize("name", ["score_threshold", "cfg", "gsd", "class_names", "network", "predictor", "misspelled"])
def test_model_attributes_are_read_only(detector, name):
    with pytest.raises(AttributeError):
        setattr(detector.model, name, None)


def test_model_config_is_frozen(detector):
    with pytest.raises(AttributeError, match="immutable"):
        detector.model.cfg.INPUT.SCALE = 2.0


def test_reading_config_does_not_rebuild_or_validate(detector, forbid_rebuild, monkeypatch):
    monkeypatch.setattr(config_overrides, "validate_config", lambda _: pytest.fail("the config was validated"))
    model = detector.model
    assert detector.cfg.INPUT.GSD == 15
    assert len(detector(IMAGE)) >= 3
    assert detector.model is model


def test_scale_edit_takes_effect_and_can_be_reverted(detector, forbid_rebuild):
    expected, original_scale = detector(IMAGE), detector.cfg.INPUT.SCALE
    assert len(expected) >= 3
    detector.cfg.INPUT.SCALE = 0.02
    assert len(detector(IMAGE)) == 0
    assert len(Detector()(IMAGE)) >= 3
    detector.cfg.INPUT.SCALE = original_scale
    assert_same_detections(detector(IMAGE), expected)


def test_gsd_edit_overrides_constructor_argument(tmp_path):
    path, detector = write_raster(tmp_path / "a.tif", IMAGE, **UTM_10_M), Detector(gsd=20)
    assert detector.cfg.INPUT.GSD == 20
    detector.cfg.INPUT.GSD = 10
    assert len(detector(path)) >= 3
    assert_same_detections(detector(path), Detector(gsd=10)(path))


def test_bands_edit_overrides_constructor_argument(tmp_path):
    path = write_raster(tmp_path / "a.tif", np.dstack([np.full_like(IMAGE, 20), IMAGE]))
    detector = Detector(bands=[1])
    assert detector.cfg.INPUT.BANDS == [1] and len(detector(path)) == 0
    detector.cfg.INPUT.BANDS[0] = 2
    assert_same_detections(detector(path), Detector()(IMAGE))
    detector.cfg.INPUT.BANDS = ["B08"]
    with pytest.raises(KCPNetError, match="B08"):
        detector(path)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("INPUT.TONES", "photograph"),
        ("MODEL.PIXEL_MEAN", [60.0]),
        ("MODEL.QUALITY.SCORE_POWERS", [1.0, 0.0, 0.0]),
        ("MODEL.ANCHOR_GENERATOR.SIZES", [[14.0, 20.0, 31.0]]),
    ],
)
def test_edit_is_equivalent_to_model_file_with_that_value(tmp_path, key, value):
    image, model_file = IMAGE.astype(np.uint16) * 40 + 5000, ModelFile.load("infrared")
    set_key(model_file.cfg, key, value)
    model_file.save(tmp_path / "edited.safetensors")
    detector = Detector(runtime="pytorch")
    original = detector(image)
    set_key(detector.cfg, key, value)
    assert_same_detections(detector(image), Detector(tmp_path / "edited.safetensors", runtime="pytorch")(image))
    assert not torch.equal(detector(image).scores, original.scores)


def test_network_edit_takes_effect_in_onnx_runtime_without_altering_cache(tmp_path):
    path = tmp_path / "model.safetensors"
    ModelFile.load("infrared").save(path)
    detector = Detector(path, device="cpu")
    original = detector(IMAGE)
    detector.cfg.MODEL.PIXEL_MEAN[0] += 15
    assert not torch.equal(detector(IMAGE).scores, original.scores)
    assert detector.model.predictor.runtime.name == "onnxruntime"
    assert_same_detections(Detector(path, device="cpu")(IMAGE), original)


def test_network_edit_does_not_reread_model_file(tmp_path):
    path = tmp_path / "model.safetensors"
    ModelFile.load("infrared").save(path)
    detector = Detector(path, runtime="pytorch")
    path.unlink()
    detector.cfg.MODEL.RPN.LEAST_OBJECTNESS = 1.0
    assert len(detector(IMAGE)) == 0


def test_device_edit_moves_network(monkeypatch):
    detector = Detector(device="cpu", runtime="pytorch")
    detector.cfg.MODEL.DEVICE = "cuda:99"
    with pytest.raises(ConfigError, match="cuda:99"):
        detector(IMAGE)
    # The meta device substitutes for a GPU.
    monkeypatch.setattr("kcpnet.config.devices.select_device", lambda name: name)
    monkeypatch.setattr(config_overrides, "validate_config", lambda _: None)
    monkeypatch.setattr("kcpnet.inference.runtimes.torch_runtime.build_runtime", lambda *_: Mock(tile_size=1024))
    monkeypatch.setattr("kcpnet.inference.predictor.Predictor.warm_up", lambda _: None)
    detector.cfg.MODEL.DEVICE = "meta"
    with pytest.warns(UserWarning, match="meta"):
        assert detector.model.network.device.type == "meta"


def test_assigned_config_takes_effect_and_stays_editable(detector):
    cfg = CfgNode.load_cfg(Detector(device="cpu").cfg.dump())
    cfg.MODEL.ROI_HEADS.SCORE_THRESH_TEST = 1.0
    detector.cfg = cfg
    assert detector.cfg is cfg and len(detector(IMAGE)) == 0
    cfg.MODEL.ROI_HEADS.SCORE_THRESH_TEST = 0.5
    assert len(detector(IMAGE)) >= 3


def test_assigned_config_must_be_complete_cfg_node(detector):
    with pytest.raises(ConfigError, match="must be a CfgNode"):
        detector.cfg = {"INPUT": {"SCALE": 2.0}}
    detector.cfg = get_cfg()
    with pytest.raises(ConfigError, match="cfg lacks"):
        detector(IMAGE)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("INPUT.SCALE", -1.0),
        ("INPUT.SCALE", "large"),
        ("INPUT.SCALE", "2.0"),
        ("INPUT.SCALE", 0.0),
        ("INPUT.SCAEL", 2.0),
        ("INPUT.TONES", "sepia"),
        ("INPUT.MAX_SIZE_TEST", 100),
        ("INPUT.MOSAIC.SIZE", 64),
        ("MODEL.FPN.OUT_CHANNELS", 8),
        ("MODEL.HULL.LOSS_WEIGHT", 3.0),
        ("MODEL.ROI_HEADS.SCORE_THRESH_TEST", 2.0),
        ("MODEL.RPN.PRE_NMS_TOPK_TRAIN", 7),
        ("MODEL.WEIGHTS", "other.safetensors"),
        ("SOLVER.BASE_LR", 0.5),
        ("TEST.DETECTIONS_PER_IMAGE", 1),
    ],
)
def test_invalid_or_unused_key_raises_at_next_call(detector, key, value):
    original_cfg = detector.cfg.clone()
    set_key(detector.cfg, key, value)
    for _ in range(2):
        with pytest.raises(ConfigError, match=key):
            list(detector.scan_each([IMAGE]))
    detector.cfg = original_cfg
    assert len(detector(IMAGE)) >= 3


@pytest.mark.parametrize(("key", "value"), [("MODEL.ROI_HEADS.NUM_CLASSES", 2), ("MODEL.HULL.ENABLED", False)])
def test_edit_that_does_not_fit_weights_raises_at_next_call(detector, key, value):
    set_key(detector.cfg, key, value)
    with pytest.raises(ModelError, match="roi_heads"):
        detector(IMAGE)


def test_proposal_limits_only_warn_with_dense_rpn(detector, forbid_rebuild, caplog, monkeypatch):
    monkeypatch.setattr(config_overrides.logger, "handlers", [caplog.handler])
    expected = detector(IMAGE)
    detector.cfg.MODEL.RPN.PRE_NMS_TOPK_TEST = detector.cfg.MODEL.RPN.POST_NMS_TOPK_TEST = 1
    assert_same_detections(detector(IMAGE), expected)
    assert "PRE_NMS_TOPK_TEST" in caplog.text and "POST_NMS_TOPK_TEST" in caplog.text


def test_proposal_limits_take_effect_with_standard_rpn(tmp_path):
    cfg = make_config("baseline_r18")
    model = propose_all_anchors(build_seeded_model(cfg))
    ModelFile(cfg, ["ship"], model.state_dict(), 0.0).save(tmp_path / "model.safetensors")
    detector, image = Detector(tmp_path / "model.safetensors", runtime="pytorch"), make_sea_image(96, 96, [(40, 40)])
    assert len(detector(image)) > 2
    detector.cfg.MODEL.RPN.POST_NMS_TOPK_TEST = 2
    assert len(detector(image)) <= 2


def test_edit_overrides_only_that_key_in_sensor_models(detector, tmp_path):
    path = write_sentinel2_raster(tmp_path)
    (original,) = detector.scan_each([path])
    detector.cfg.INPUT.GSD = 12.0
    (edited,) = detector.scan_each([path])
    assert (original.model.gsd, edited.model.gsd) == (10, 12)
    assert edited.model.score_threshold == original.model.score_threshold != detector.score_threshold
    assert edited.model.read_options == original.model.read_options
    assert_same_detections(edited.to_instances(), Detector(gsd=12)(path))


def test_edit_that_sensor_model_cannot_take_fails_its_sources(detector, tmp_path):
    detector.cfg.MODEL.PIXEL_MEAN = [50.0]  # The Sentinel-2 model has three channels.
    sensor_result, default_result = detector.scan_each([write_sentinel2_raster(tmp_path), IMAGE])
    assert isinstance(sensor_result, ConfigError | ModelError) and "sentinel2" in str(sensor_result)
    assert len(default_result.detections) >= 3


def test_running_iteration_keeps_its_options(detector):
    results = detector.scan_each([IMAGE] * 20)
    expected_count = len(next(results).detections)
    detector.score_threshold = 1.0
    assert [len(result.detections) for result in results] == [expected_count] * 19
