"""Tests of the shipped models' configs on other datasets than those that they were written for."""

import pytest

from kcpnet.checkpoint.header import SHIPPED_MODELS
from kcpnet.data.transforms.image_cache import TrainingImageCache
from kcpnet.errors import ConfigError
from kcpnet.jobs.request import RunRequest
from kcpnet.jobs.resolve import resolve_training


def build_image_cache(data, config_name, *overrides):
    run = resolve_training(data, RunRequest.read(config_name, overrides))
    return TrainingImageCache(run.cfg, run.dataset.get_samples(*run.cfg.DATASETS.TRAIN))


@pytest.mark.parametrize("config_name", list(SHIPPED_MODELS))
def test_shipped_config_accepts_single_dataset(scenes, config_name):
    assert build_image_cache(scenes, config_name).sampler.is_single_dataset


def test_requested_sampling_weights_must_match_dataset_count(scenes):
    with pytest.raises(ConfigError, match="SHARES needs 1"):
        build_image_cache(scenes, "infrared", "DATASETS.SHARES", "[0.93, 0.07]")
