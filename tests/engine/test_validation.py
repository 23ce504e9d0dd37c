"""Tests of the validation curve, on a simulated clock."""

from types import SimpleNamespace

import pytest
import torch
from detectron2.utils.events import EventStorage

from kcpnet.data import load_dataset
from kcpnet.engine import validation
from kcpnet.model_file import ModelFile

SECONDS_PER_IMAGE = 0.25


def run_hook(monkeypatch, samples, step_seconds):
    """Simulate 100 steps, and return the storage and the fraction of the time that validation took."""
    clock, open_sample = SimpleNamespace(now=0.0), validation.open_sample

    def open_sample_slowly(sample):
        clock.now += SECONDS_PER_IMAGE
        return open_sample(sample)

    monkeypatch.setattr(validation, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    monkeypatch.setattr(validation, "open_sample", open_sample_slowly)
    model_file = ModelFile.load("infrared")
    model_file.cfg.MODEL.DEVICE = "cpu"
    model = model_file.build().train()
    hook = validation.ValidationCurveHook(samples, ["ship"])
    rng_state = torch.get_rng_state()
    with EventStorage() as storage:
        hook.trainer = SimpleNamespace(
            cfg=model_file.cfg, final_model=model, storage=storage, start_iter=0, max_iter=100
        )
        hook.before_train()
        for iteration in range(100):
            hook.trainer.iter = storage.iter = iteration
            clock.now += step_seconds
            hook.after_step()
    assert model.training and torch.equal(torch.get_rng_state(), rng_state)
    return storage, 1 - 100 * step_seconds / clock.now


@pytest.mark.parametrize(("step_seconds", "point_count", "image_count"), [(2, 10, 3), (0.5, 5, 2), (1000, 10, 5)])
def test_curve_uses_fixed_subset_within_time_budget(scenes, monkeypatch, step_seconds, point_count, image_count):
    storage, time_fraction = run_hook(monkeypatch, load_dataset(scenes).get_samples("val"), step_seconds)
    image_counts = [value for value, _ in storage.history("val_subset/images").values()]
    assert set(image_counts) == {image_count}
    assert point_count - 1 <= len(image_counts) == len(storage._vis_data) <= point_count
    assert storage.history("val_subset/AP50").latest() > 50
    assert time_fraction < 0.05


def test_short_run_is_not_validated(scenes, monkeypatch):
    storage, _ = run_hook(monkeypatch, load_dataset(scenes).get_samples("val"), step_seconds=0.05)
    assert not storage.histories()
