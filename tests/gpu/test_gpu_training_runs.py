"""Runs `kcpnet train` on a GPU: the crop verifier's training, fine-tuning and the validation curve."""

import json

import pytest
from conftest import needs_gpu

pytest.importorskip("detectron2")
pytest.importorskip("rasterio")

from kcpnet.cli import main
from kcpnet.engine import validation
from kcpnet.model_file import ModelFile

pytestmark = needs_gpu

DEVICE = "cuda"
# The shipped model and a short run both find most generated ships, and a broken run finds none.
MIN_AP50 = 30


def run_training(scenes, output_directory, *arguments):
    """Train, check the validation AP50 and that the CUDA graph was used, and return the saved model's state."""
    overrides = ["MODEL.DEVICE", DEVICE, "SEED", "0", "INPUT.MOSAIC.SIZE", "128", "SOLVER.IMS_PER_BATCH", "8"]
    assert main(["train", "--data", str(scenes), *arguments, *overrides, "OUTPUT_DIR", str(output_directory)]) == 0
    assert json.loads((output_directory / "eval/val/metrics.json").read_text())["AP50"] > MIN_AP50
    log = (output_directory / "log.txt").read_text()
    assert ", as a CUDA graph" in log
    assert "Training without the CUDA graph" not in log
    state = ModelFile.load(output_directory / "model.safetensors").state
    assert all(tensor.isfinite().all() for tensor in state.values())
    return state


def test_training_from_scratch_trains_verifier(scenes, tmp_path):
    state = run_training(
        scenes,
        tmp_path,
        *("MODEL.TIMM.PRETRAINED", "False", "MODEL.VERIFIER.ENABLED", "True", "SOLVER.MAX_ITER", "250"),
        *("SOLVER.VERIFIER.MAX_IMAGES", "256", "SOLVER.VERIFIER.CROPS_PER_IMAGE", "1"),
    )
    assert state["roi_heads.verifier.trained_steps"] > 0


def test_fine_tuning_updates_weights_and_logs_validation_curve(scenes, tmp_path, monkeypatch):
    monkeypatch.setattr(validation, "_MIN_INTERVAL_SECONDS", 0)
    state = run_training(scenes, tmp_path, "--init", "infrared", "SOLVER.MAX_ITER", "20")
    name = "roi_heads.box_predictor.cls_score.weight"
    assert not state[name].equal(ModelFile.load("infrared").state[name].float())
    records = map(json.loads, (tmp_path / "metrics.json").read_text().splitlines())
    curve = [record["val_subset/AP50"] for record in records if "val_subset/AP50" in record]
    assert curve and max(curve) > MIN_AP50
