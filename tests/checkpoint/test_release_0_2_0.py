"""Tests of backward compatibility with the files of release 0.2.0.

That release wrote fixtures/release_0_2_0/: 400 steps of a narrow kcpnet_lite on generated scenes. detections.json has
the (box, score) rows of its `Detector` on scene.png and on a 16-bit copy, with no limit on the number of proposals.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from kcpnet import Detector, load_config
from kcpnet.checkpoint.training_checkpoint import load_checkpoint, load_weights
from kcpnet.cli import main

RUN_DIR = Path(__file__).parents[1] / "fixtures/release_0_2_0"


@pytest.mark.parametrize("bit_depth", ["8-bit", "16-bit"])
def test_model_file_reproduces_stored_detections(bit_depth):
    image = np.asarray(Image.open(RUN_DIR / "scene.png"))
    detector = Detector(RUN_DIR / "model.safetensors", 0.5, runtime="pytorch")
    detections = detector(image if bit_depth == "8-bit" else image.astype(np.uint16) * 40 + 5000)
    expected = np.array(json.loads((RUN_DIR / "detections.json").read_text())[bit_depth])
    np.testing.assert_allclose(detections.pred_boxes.tensor, expected[:, :4], atol=0.05)
    np.testing.assert_allclose(detections.scores, expected[:, 4], atol=0.002)


def test_checkpoint_model_file_and_config_agree():
    model_file, checkpoint = (load_weights(RUN_DIR / name) for name in ("model.safetensors", "model_final.pth"))
    torch.testing.assert_close(checkpoint.state, model_file.state, rtol=0, atol=0)
    expected = model_file.cfg
    for cfg in (checkpoint.cfg, load_config(RUN_DIR / "config.yaml", ["MODEL.DEVICE", expected.MODEL.DEVICE])):
        assert json.dumps([cfg.MODEL, cfg.INPUT]) == json.dumps([expected.MODEL, expected.INPUT])
    assert (expected.INPUT.TONES, expected.MODEL.BFF.FUSED_CHANNELS) == ("noise", 16)


@pytest.mark.slow
@pytest.mark.parametrize("args", [[], ["--config-file", str(RUN_DIR / "config.yaml")]], ids=["stored", "dumped"])
def test_run_resumes(scenes, tmp_path, args):
    output_directory = shutil.copytree(RUN_DIR, tmp_path / "run")
    overrides = ["SOLVER.MAX_ITER", "402", "DATASETS.TEST", "['val']", "SEED", "0", "OUTPUT_DIR", str(output_directory)]
    assert main(["train", "--resume", "--data", str(scenes), *args, *overrides]) == 0
    before, after = (load_checkpoint(directory / "model_final.pth") for directory in (RUN_DIR, output_directory))
    assert after.training["step"] == after.training["ema_steps"] == after.training["optimizer"][0]["step"] == 402
    weights = [{name: tensor for name, tensor in run.model.state.items() if tensor.ndim > 1} for run in (before, after)]
    torch.testing.assert_close(*weights, rtol=0, atol=0.01)
    assert after.model.cfg.INPUT.TONES == "noise"
    assert (output_directory / "model.earlier.safetensors").read_bytes() == (RUN_DIR / "model.safetensors").read_bytes()
