"""Tests that the keys that count steps scale with `SOLVER.MAX_ITER` and with the world size."""

import pytest
import torch
from tiny import OFFLINE_OVERRIDES

from kcpnet import load_config
from kcpnet.checkpoint.training_checkpoint import Checkpoint, save_checkpoint
from kcpnet.config.loading import CONFIG_DIR
from kcpnet.engine.solver import build_scheduler, clip_gradients
from kcpnet.jobs.request import RunRequest
from kcpnet.jobs.resolve import resolve_training
from kcpnet.model_file import ModelFile

CONFIG_PATHS = sorted([*CONFIG_DIR.glob("*.yaml"), *CONFIG_DIR.glob("fog/*.yaml")])
TRAINABLE_CONFIG_PATHS = [path for path in CONFIG_PATHS if path.stem.partition("_")[0] != "base"]
LOSS_WEIGHTS_IN_STEPS = ["MODEL.KNOWLEDGE.LOSS_WEIGHTS", "[[0, 0.1], [15000, 0.01]]"]


def compute_lr_multipliers(cfg):
    """Return each step's learning rate as a fraction of `SOLVER.BASE_LR`."""
    scheduler = build_scheduler(cfg, torch.optim.SGD([torch.zeros(1)], 1.0))
    return [scheduler._multiplier(step / cfg.SOLVER.MAX_ITER) for step in range(cfg.SOLVER.MAX_ITER)]


@pytest.mark.parametrize("config_path", TRAINABLE_CONFIG_PATHS, ids=lambda path: path.stem)
def test_short_schedule_reaches_base_lr_and_decays(config_path):
    multipliers = compute_lr_multipliers(load_config(config_path, ["SOLVER.MAX_ITER", "100"]))
    assert max(multipliers[:20]) > 0.9
    assert multipliers[-1] < 0.05


@pytest.mark.parametrize("max_iter", [1, 2, 3, 5])
def test_shortest_schedules_start_at_base_lr(max_iter):
    for config_name in ("kcpnet_r50", "kcpnet_nano"):
        assert compute_lr_multipliers(load_config(config_name, ["SOLVER.MAX_ITER", str(max_iter)]))[0] == 1


def test_steps_scale_with_max_iter_from_file_or_command_line(tmp_path):
    base_cfg = load_config("kcpnet_r50", ["SOLVER.WARMUP_ITERS", "1300", *LOSS_WEIGHTS_IN_STEPS])
    (tmp_path / "base.yaml").write_text(base_cfg.dump())
    (tmp_path / "short.yaml").write_text("_BASE_: base.yaml\nSOLVER:\n  MAX_ITER: 650")
    for cfg in (load_config(tmp_path / "short.yaml"), load_config(tmp_path / "base.yaml", ["SOLVER.MAX_ITER", "650"])):
        assert (cfg.SOLVER.WARMUP_ITERS, cfg.SOLVER.STEPS) == (13, (200, 500))
        assert cfg.MODEL.KNOWLEDGE.LOSS_WEIGHTS == [[0, 0.1], [150, 0.01]]


def test_steps_set_together_with_max_iter_are_not_scaled():
    cfg = load_config("kcpnet_r50", ["SOLVER.WARMUP_ITERS", "7", "SOLVER.STEPS", "[90]", "SOLVER.MAX_ITER", "100"])
    assert (cfg.SOLVER.WARMUP_ITERS, cfg.SOLVER.STEPS) == (7, (90,))


def test_fine_tuning_scales_inherited_schedule(scenes):
    cfg = resolve_training(scenes, RunRequest.read(None, ["SOLVER.MAX_ITER", "100"]), "infrared").cfg
    assert max(compute_lr_multipliers(cfg)[:10]) > 0.9


def test_steps_scale_with_world_size(scenes):
    request = RunRequest.read("kcpnet_r50", [*OFFLINE_OVERRIDES, *LOSS_WEIGHTS_IN_STEPS, "SOLVER.WARMUP_ITERS", "800"])
    cfg = resolve_training(scenes, request, world_size=8).cfg
    assert (cfg.SOLVER.MAX_ITER, cfg.SOLVER.WARMUP_ITERS, cfg.SOLVER.STEPS) == (8125, 100, (2500, 6250))
    assert cfg.MODEL.KNOWLEDGE.LOSS_WEIGHTS == [[0, 0.1], [1875, 0.01]]


@pytest.mark.parametrize("config_name", ["kcpnet_r50", None])
@pytest.mark.parametrize(("old_size", "new_size"), [(1, 8), (8, 2), (8, 8)])
def test_resume_with_other_world_size_keeps_schedule_fraction(scenes, tmp_path, config_name, old_size, new_size):
    cfg = resolve_training(scenes, RunRequest.read("kcpnet_r50", OFFLINE_OVERRIDES), world_size=old_size).cfg
    path = tmp_path / "model_0000001.pth"
    save_checkpoint(path, Checkpoint(ModelFile(cfg, ["ship"], {}), {"step": 40000 // old_size, "raw_model": {}}))
    request = RunRequest.read(config_name, OFFLINE_OVERRIDES)
    run = resolve_training(scenes, request, checkpoint_path=path, world_size=new_size)
    assert (run.checkpoint.training["step"], run.cfg.SOLVER.MAX_ITER) == (40000 // new_size, 65000 // new_size)


def test_norm_clipping_is_per_parameter_as_in_detectron2():
    actual, expected = ([torch.zeros(3, requires_grad=True) for _ in range(3)] for _ in range(2))
    for parameters in (actual, expected):
        parameters[0].grad, parameters[1].grad = torch.full((3,), 50.0), torch.ones(3)
    clip_gradients(load_config("kcpnet_r50").SOLVER.CLIP_GRADIENTS, actual)
    for parameter in expected:
        torch.nn.utils.clip_grad_norm_(parameter, 10.0)
    torch.testing.assert_close([parameter.grad for parameter in actual], [parameter.grad for parameter in expected])
