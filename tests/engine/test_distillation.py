"""Tests for knowledge distillation."""

import numpy as np
import pytest
import torch
from detectron2.utils.events import EventStorage
from tiny import build_seeded_model, make_config, make_training_examples

from kcpnet.engine.solver import build_optimizer
from kcpnet.engine.step import TrainStep
from kcpnet.errors import ModelError
from kcpnet.model_file import ModelFile


def build_student_step(directory, *teacher_overrides, unmatched_as_background=False):
    """Return a `TrainStep` whose teacher classifies every proposal as a ship and shifts every box to the right."""
    teacher_cfg = make_config("kcpnet_lite", *teacher_overrides)
    teacher = build_seeded_model(teacher_cfg)
    teacher.roi_heads.box_predictor.cls_score.bias.data[0] = 20
    teacher.roi_heads.box_predictor.bbox_pred.bias.data[0] = 5
    teacher_path = directory / "teacher.safetensors"
    ModelFile(teacher_cfg, ["ship"], teacher.state_dict()).save(teacher_path)
    cfg = make_config(
        "kcpnet_nano",
        *("INPUT.MOSAIC.SIZE", "96", "SOLVER.AMP.ENABLED", "False"),
        *("SOLVER.TEACHER.WEIGHTS", str(teacher_path), "SOLVER.TEACHER.LABEL_WEIGHT", "0.0"),
        *("SOLVER.TEACHER.OVERRULED", str(unmatched_as_background)),
    )
    student = build_seeded_model(cfg)
    return TrainStep(cfg, student, build_optimizer(cfg, student))


def test_student_converges_to_teacher_and_does_not_store_its_path(tmp_path):
    step = build_student_step(tmp_path)
    batch = make_training_examples(step.cfg, [2, 1], np.random.default_rng(0))
    with EventStorage():
        losses = [dict(zip(*step(batch), strict=True)) for _ in range(12)]
    for name in ("loss_distill_cls", "loss_distill_box", "loss_distill_features"):
        assert losses[-1][name] < losses[0][name]
    box_predictor = step.model.roi_heads.box_predictor
    assert box_predictor.bbox_pred.bias[0] > 0.01
    assert box_predictor.cls_score.bias[0] > box_predictor.cls_score.bias[1]
    assert losses[0]["loss_cls"] == torch.tensor(0.0)
    assert "teacher.safetensors" not in str(ModelFile(step.cfg, ["ship"], step.model.state_dict()).to_metadata())


@pytest.mark.parametrize("unmatched_as_background", [True, False])
def test_ground_truth_can_override_teacher_false_positives(tmp_path, unmatched_as_background):
    step = build_student_step(tmp_path, unmatched_as_background=unmatched_as_background)
    with EventStorage():
        for _ in range(3):
            step(make_training_examples(step.cfg, [0, 0], np.random.default_rng(0)))
    ship_bias, background_bias = step.model.roi_heads.box_predictor.cls_score.bias
    assert bool(ship_bias < background_bias) == unmatched_as_background


def test_teacher_with_different_input_scale_is_rejected(tmp_path):
    with pytest.raises(ModelError, match="same feature maps, classes, color format and scale"):
        build_student_step(tmp_path, "INPUT.SCALE", "0.5")
