"""Tests of the config that a run resolves from its request, weights and data."""

import pytest

from kcpnet.jobs.request import RunRequest
from kcpnet.jobs.resolve import resolve_evaluation, resolve_training
from kcpnet.model_file import ModelFile


def test_resolved_config_is_frozen_and_scaled_to_world_size(scenes):
    evaluation_cfg = resolve_evaluation(scenes, RunRequest.read(None, [])).cfg
    training_cfg = resolve_training(scenes, RunRequest.read("kcpnet_r50", []), world_size=4).cfg
    for cfg in (evaluation_cfg, training_cfg):
        with pytest.raises(AttributeError, match="immutable"):
            cfg.INPUT.SCALE = 2.0
    assert (training_cfg.SOLVER.IMS_PER_BATCH, training_cfg.SOLVER.MAX_ITER) == (4, 65000 // 4)


@pytest.mark.parametrize("config_name", [None, "kcpnet_lite"])
def test_fine_tuning_inherits_normalization_and_derives_sizes_only_with_config_file(scenes, config_name):
    shipped_cfg = ModelFile.load("infrared").cfg
    cfg = resolve_training(scenes, RunRequest.read(config_name, []), "infrared").cfg
    assert (cfg.MODEL.PIXEL_MEAN, cfg.INPUT.TONES) == (shipped_cfg.MODEL.PIXEL_MEAN, shipped_cfg.INPUT.TONES)
    if config_name:
        assert cfg.INPUT.GSD == 0
        assert 10 < cfg.INPUT.LONGEST_BOX < 45 < shipped_cfg.INPUT.LONGEST_BOX
    else:  # The generated scenes are in the model's domain.
        assert (cfg.INPUT.GSD, cfg.INPUT.LONGEST_BOX) == (shipped_cfg.INPUT.GSD, shipped_cfg.INPUT.LONGEST_BOX)
