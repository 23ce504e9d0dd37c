"""Tests of the migration of the keys that release 0.3.0 stored and format version 3 renamed.

That release wrote fixtures/release_0_3_0/: 400 steps of a narrow kcpnet_lite, with a rotated box head, EMA, hard
example mining and one background class, on the data of the `dataset_directory` fixture. detections.json has the
(box, score, class, rotated box) rows of its `Detector` on fixtures/shipped_models/overhead.png.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.config import get_cfg
from detectron2.engine import DefaultPredictor
from PIL import Image

from kcpnet import Detector, add_kcpnet_config, load_config, model_zoo
from kcpnet.checkpoint.header import read_model_metadata
from kcpnet.checkpoint.initial_weights import build_initial_model
from kcpnet.checkpoint.training_checkpoint import load_checkpoint, load_weights
from kcpnet.cli import main
from kcpnet.config.nodes import get_value, merge_configs
from kcpnet.config.renamed_keys import RENAMED_CONFIG_KEYS
from kcpnet.data.synthesis.demo_scenes import write_demo_dataset
from kcpnet.engine import Trainer
from kcpnet.jobs.request import RunRequest
from kcpnet.jobs.resolve import resolve_evaluation, resolve_training
from kcpnet.model_file import FORMAT_VERSION, ModelFile, build_model_without_weights

RUN_DIR = Path(__file__).parents[1] / "fixtures/release_0_3_0"
MODEL_PATH = RUN_DIR / "model.safetensors"
CHECKPOINT_PATH = RUN_DIR / "model_final.pth"
CONFIG_PATH = RUN_DIR / "config.yaml"
# A value other than the default for each renamed key.
OLD_KEY_VALUES = {
    "DATASETS.SCENERY": "backgrounds",
    "INPUT.PREPARE_AS": "L",
    "INPUT.QUARTER_TURNS": False,
    "INPUT.UPRIGHT_AFTER": 0.9,
    "MODEL.KNOWLEDGE.JOINED": False,
    "MODEL.SCENERY": ["cloud"],
}


@pytest.fixture(scope="module")
def dataset_directory(tmp_path_factory):
    """The stored run's dataset. The pixels of its background images differ."""
    directory = tmp_path_factory.mktemp("data")
    write_demo_dataset(directory, {"train": 48, "val": 12}, size=128)
    (directory / "scenery/cloud").mkdir(parents=True)
    rng = np.random.default_rng(0)
    for index in range(3):
        image = Image.fromarray(rng.integers(60, 220, (8, 8), dtype=np.uint8)).resize((128, 128))
        image.save(directory / f"scenery/cloud/c{index}.png")
    return directory


@pytest.fixture
def image():
    """The image that detections.json belongs to."""
    return np.asarray(Image.open(RUN_DIR.parent / "shipped_models/overhead.png").convert("RGB"))


def assert_matches_stored_detections(detections):
    expected = np.array(json.loads((RUN_DIR / "detections.json").read_text()))
    detections = detections.to("cpu")
    assert len(detections) == len(expected) > 0
    np.testing.assert_allclose(detections.pred_boxes.tensor, expected[:, :4], atol=0.05)
    np.testing.assert_allclose(detections.scores, expected[:, 4], atol=0.002)
    np.testing.assert_array_equal(detections.pred_classes, expected[:, 5])
    np.testing.assert_allclose(detections.pred_hulls.tensor, expected[:, 6:], atol=0.05)


def test_model_file_reproduces_stored_detections(image):
    assert_matches_stored_detections(Detector(MODEL_PATH, 0.4, "cpu", runtime="pytorch")(image))


def test_model_file_exports_to_onnx_under_current_names(image, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    for _ in range(2):  # The second detector reads the cached graph.
        assert_matches_stored_detections(Detector(MODEL_PATH, 0.4, "cpu", runtime="onnxruntime")(image))


def test_checkpoint_model_file_and_config_agree_on_renamed_values():
    model_file, checkpoint = load_weights(MODEL_PATH), load_weights(CHECKPOINT_PATH)
    torch.testing.assert_close(checkpoint.state, model_file.state, rtol=0, atol=0)
    expected = model_file.cfg
    for cfg in (checkpoint.cfg, load_config(CONFIG_PATH, ["MODEL.DEVICE", expected.MODEL.DEVICE])):
        assert json.dumps([cfg.MODEL, cfg.INPUT, cfg.SOLVER]) == json.dumps(
            [expected.MODEL, expected.INPUT, expected.SOLVER]
        )
    assert expected.INPUT.ROTATE_90 is False
    assert expected.INPUT.GEOMETRIC_AUG_END_FRACTION == 0.9
    assert expected.MODEL.KNOWLEDGE.CONCAT_TO_CLASSIFIER is False
    assert expected.MODEL.BACKGROUND_CLASSES == ["cloud"]


@pytest.mark.slow
@pytest.mark.parametrize("args", [[], ["--config-file", str(CONFIG_PATH)]], ids=["stored", "dumped"])
def test_run_resumes_with_hard_examples_ema_and_optimizer_state(dataset_directory, tmp_path, monkeypatch, args):
    stored = torch.load(CHECKPOINT_PATH, weights_only=True)["training"]
    assert len(stored["mistakes"]) > 0
    steps, original_run_step = [], Trainer.run_step

    def check_state_and_run_step(trainer):
        if not steps:
            torch.testing.assert_close(trainer.hard_examples, stored["mistakes"], rtol=0, atol=0)
            torch.testing.assert_close(trainer.optimizer.state_dict()["state"], stored["optimizer"], rtol=0, atol=0)
            raw_weights = list(trainer.raw_model.state_dict().values())
            torch.testing.assert_close(raw_weights, list(stored["live_model"].values()), rtol=0, atol=0)
            assert trainer.ema.num_updates == stored["averaged_steps"] == 400
        steps.append(trainer.iter)
        original_run_step(trainer)

    monkeypatch.setattr(Trainer, "run_step", check_state_and_run_step)
    output_directory = shutil.copytree(RUN_DIR, tmp_path / "run")
    overrides = ["SOLVER.MAX_ITER", "402", "MODEL.DEVICE", "cpu", "OUTPUT_DIR", str(output_directory)]
    assert main(["train", "--resume", "--data", str(dataset_directory), *args, *overrides]) == 0
    assert steps == [400, 401]
    state = load_checkpoint(output_directory / "model_final.pth").training
    assert state["step"] == state["ema_steps"] == state["optimizer"][0]["step"] == 402
    assert read_model_metadata(output_directory / "model.safetensors")["format_version"] == FORMAT_VERSION


@pytest.mark.parametrize("path", [MODEL_PATH, CHECKPOINT_PATH], ids=lambda path: path.name)
def test_detection_checkpointer_loads_every_tensor(path):
    model_file = ModelFile.load(MODEL_PATH)
    model = build_model_without_weights(model_file.cfg)
    for tensor in model.state_dict().values():
        tensor.fill_(-7)
    DetectionCheckpointer(model).load(str(path))
    torch.testing.assert_close(model.state_dict(), model_file.state, rtol=0, atol=0, check_device=False)


def test_default_trainer_checkpoint_loads_as_model_weights(dataset_directory, tmp_path):
    state_dict = safetensors.torch.load_file(MODEL_PATH)
    assert any(name.startswith("roi_heads.hull_head.") for name in state_dict)
    torch.save({"model": state_dict, "trainer": {}, "iteration": 399}, tmp_path / "model_final.pth")
    overrides = ["MODEL.WEIGHTS", str(tmp_path / "model_final.pth"), "MODEL.DEVICE", "cpu"]
    request, expected = RunRequest.read(CONFIG_PATH, overrides), ModelFile.load(MODEL_PATH).state
    torch.testing.assert_close(resolve_evaluation(dataset_directory, request).weights.state, expected, rtol=0, atol=0)
    run = resolve_training(dataset_directory, request)
    model = build_initial_model(run.cfg, run.weights, ["ship"])
    torch.testing.assert_close(model.state_dict(), expected, rtol=0, atol=0)


def test_model_file_with_prepare_as_reproduces_stored_detections(image, tmp_path):
    # A model that was saved from a `model_zoo.get_config` config has this form.
    metadata = read_model_metadata(MODEL_PATH)
    inputs = metadata["config"]["INPUT"]
    inputs["PREPARE_AS"] = inputs.pop("FORMAT")
    path = tmp_path / "model.safetensors"
    safetensors.torch.save_file(safetensors.torch.load_file(MODEL_PATH), path, {"kcpnet": json.dumps(metadata)})
    assert ModelFile.load(path).cfg.INPUT == ModelFile.load(MODEL_PATH).cfg.INPUT
    assert_matches_stored_detections(Detector(path, 0.4, "cpu", runtime="pytorch")(image))


def test_default_predictor_reproduces_stored_detections(image):
    cfg = model_zoo.get_config(MODEL_PATH, ["MODEL.ROI_HEADS.SCORE_THRESH_TEST", "0.4", "MODEL.DEVICE", "cpu"])
    assert_matches_stored_detections(DefaultPredictor(cfg)(image[..., ::-1].copy())["instances"])


@pytest.mark.parametrize(("old_key", "new_key"), RENAMED_CONFIG_KEYS.items())
def test_old_key_takes_effect_in_file_and_on_command_line(tmp_path, old_key, new_key):
    value = OLD_KEY_VALUES[old_key]
    (tmp_path / "user.yaml").write_text(merge_configs({old_key: value}).dump())
    assert get_value(load_config("base"), new_key) != value
    for cfg in (load_config(tmp_path / "user.yaml"), load_config("base", [old_key, repr(value)])):
        assert get_value(cfg, new_key) == value


@pytest.mark.parametrize(("old_key", "new_key"), RENAMED_CONFIG_KEYS.items())
def test_old_key_takes_effect_in_merge_from_file(tmp_path, old_key, new_key):
    (tmp_path / "user.yaml").write_text(merge_configs({old_key: OLD_KEY_VALUES[old_key]}).dump())
    cfg = get_cfg()
    with pytest.raises(KeyError, match="Non-existent config key"):
        cfg.merge_from_file(str(tmp_path / "user.yaml"))
    add_kcpnet_config(cfg)
    cfg.merge_from_file(str(tmp_path / "user.yaml"))
    assert get_value(cfg, new_key) == OLD_KEY_VALUES[old_key]


@pytest.mark.parametrize("release", ["release_0_2_0", "release_0_3_0"])
def test_merge_from_file_equals_load_config_on_stored_config(release):
    path = MODEL_PATH.parents[1] / release / "config.yaml"
    cfg = get_cfg()
    add_kcpnet_config(cfg)
    cfg.merge_from_file(str(path))
    assert cfg == load_config(path)
