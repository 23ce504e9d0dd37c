"""Tests of the crop verifier's training, alone and as the last stage of a run."""

import runpy
from dataclasses import replace

import pytest
import torch
from conftest import ROOT

from kcpnet.checkpoint.training_checkpoint import load_weights
from kcpnet.engine import verifier_training
from kcpnet.engine.verifier_candidates import Candidates, compute_targets
from kcpnet.engine.verifier_training import VerifierSchedule, fit_network
from kcpnet.errors import ConfigError
from kcpnet.jobs.training import train
from kcpnet.model_file import ModelFile, remove_verifier
from kcpnet.modeling.roi_heads import BatchedDetections
from kcpnet.modeling.roi_heads.crop_verifier import VerifierNetwork

STEPS_KEY = "roi_heads.verifier.trained_steps"
VERIFIER_ONLY_OVERRIDES = ["SOLVER.FINE_TUNING.VERIFIER_ONLY", "True"]


def make_candidates(count):
    """Return noise crops, in which the positives have a bright center."""
    crops, targets = torch.randn(count, 2, 48, 48), (torch.arange(count) % 2).float()
    crops[:, 0, 20:28, 20:28] += 3 * targets[:, None, None]
    return Candidates(crops.half(), torch.full((count,), 0.5), torch.zeros(count, dtype=torch.int64), targets)


def make_detections(rows):
    """Convert rows of (image index, class index, x0, y0, x1, y1)."""
    table = torch.tensor(rows).reshape(-1, 6).long()
    return BatchedDetections.from_axis_aligned(table[:, 0], table[:, 2:].float(), torch.ones(len(table)), table[:, 1])


@pytest.fixture(scope="module")
def detector_path(tmp_path_factory):
    """A trained detector with no verifier, whose RPN also proposes background."""
    model_file, path = ModelFile.load("infrared"), tmp_path_factory.mktemp("detector") / "model.safetensors"
    model_file.cfg.MODEL.VERIFIER.ENABLED = True
    model_file.cfg.MODEL.RPN.LEAST_OBJECTNESS = 0.02
    model_file.state["roi_heads.box_predictor.cls_score.bias"][0] += 5
    replace(model_file, state=remove_verifier(model_file.state)).save(path)
    return path


@pytest.fixture
def run_training(scenes, tmp_path, monkeypatch):
    """A function that fine-tunes for two steps, for which the verifier's minimum schedule and data are lowered."""
    for name in ("IMAGES_FOR_TRAINING", "IMAGES_FOR_FINE_TUNING", "CANDIDATES_FOR_TRAINING"):
        monkeypatch.setattr(verifier_training, f"_MIN_{name}", 1)
    overrides = [
        *("SOLVER.MAX_ITER", "2", "SOLVER.IMS_PER_BATCH", "2", "INPUT.MOSAIC.SIZE", "96", "INPUT.MINING.AT", "[]"),
        *("SOLVER.FINE_TUNING.REHEARSAL_FRACTION", "0.0", "SOLVER.FINE_TUNING.MINE_FIRST", "False"),
        *("DATASETS.TEST", "[]", "DATALOADER.NUM_WORKERS", "0", "MODEL.DEVICE", "cpu", "OUTPUT_DIR", str(tmp_path)),
    ]

    def run(*more_overrides, **options):
        train(scenes, None, [*overrides, *more_overrides], **options)
        return ModelFile.load(tmp_path / "model.safetensors")

    return run


def test_target_rises_with_iou_within_same_image_and_class():
    box = [0, 0, 10, 10]
    detections = make_detections([[0, 0, *box], [0, 0, 0, 0, 10, 3], [0, 0, 0, 0, 10, 1], [1, 0, *box], [0, 1, *box]])
    assert compute_targets(detections, make_detections([[0, 0, *box]])).tolist() == pytest.approx([1, 0.5, 0, 0, 0])
    assert not compute_targets(detections, make_detections([])).any()


@pytest.mark.parametrize(
    ("crop_count", "expected"), [(64, (2, 32)), (32_000, (1000, 32)), (480_000, (1500, 320)), (10**8, (1500, 1024))]
)
def test_longer_schedule_gets_larger_batches(crop_count, expected):
    assert VerifierSchedule.from_crop_count(crop_count)[:2] == expected


def test_network_generalizes_and_correction_keeps_consistent_outputs():
    network, unseen = VerifierNetwork(1, 1), make_candidates(20)
    fit_network(network, make_candidates(64), VerifierSchedule(40, 8))
    probabilities = network.eval()(unseen.crops.float())[:, 0].sigmoid().detach()
    assert torch.equal(probabilities > 0.5, unseen.is_positive)

    unseen.targets[1] = 0  # The user deleted this detection.
    expected = probabilities.index_fill(0, torch.tensor(1), 0)
    torch.testing.assert_close(verifier_training._distill_targets(network, unseen).targets, expected)


def test_final_checkpoint_has_verifier_and_resume_does_not_retrain_it(run_training, detector_path, tmp_path):
    model_file = run_training(init=detector_path)
    assert model_file.state[STEPS_KEY] == 2
    assert model_file.state["roi_heads.verifier.network.linear.weight"].any()
    assert "The verifier's effect on val" in (tmp_path / "log.txt").read_text()
    torch.testing.assert_close(dict(load_weights(tmp_path / "model_final.pth").state), model_file.state)
    torch.testing.assert_close(run_training(resume=True).state, model_file.state)


def test_verifier_only_keeps_detector(run_training, detector_path):
    state_dict = run_training(*VERIFIER_ONLY_OVERRIDES, init=detector_path).state
    assert state_dict[STEPS_KEY] == 2
    expected = ModelFile.load(detector_path).state
    torch.testing.assert_close(remove_verifier(state_dict), expected, check_dtype=False, atol=0, rtol=0)


def test_verifier_only_needs_initial_model(run_training):
    with pytest.raises(ConfigError, match="VERIFIER_ONLY needs --init"):
        run_training(*VERIFIER_ONLY_OVERRIDES)


def test_too_few_candidates_leave_verifier_untrained(run_training, detector_path, tmp_path, monkeypatch):
    monkeypatch.setattr(verifier_training, "_MIN_CANDIDATES_FOR_TRAINING", 10_000)
    assert run_training(*VERIFIER_ONLY_OVERRIDES, init=detector_path).state[STEPS_KEY] == 0
    assert "changes no score: it needs 10000 positive" in (tmp_path / "log.txt").read_text()


def test_study_measures_ranking():
    measure_ranking = runpy.run_path(str(ROOT / "tools/verifier_study.py"))["measure_ranking"]
    scores, is_positive = torch.tensor([0.1, 0.9, 0.8, 0.7]), torch.tensor([False, True, False, True])
    assert measure_ranking(scores, is_positive) == (pytest.approx(100 * (1 + 2 / 3) / 2), 1)
