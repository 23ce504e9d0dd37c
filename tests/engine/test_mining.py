"""Tests for hard example mining and its budgets."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from detectron2.utils.events import EventStorage
from tiny import build_seeded_model, make_config

from kcpnet.data import Sample
from kcpnet.engine import build_trainer, mining
from kcpnet.engine.mining import HardExampleMiningHook, find_hard_examples
from kcpnet.structures import Annotations, Detections

GT_BOXES = np.array([[10, 10, 30, 20], [50, 50, 70, 60], [10, 70, 30, 80]], np.float32)


def make_sample(size=96):
    annotations = Annotations(GT_BOXES, np.zeros(3, np.int64))
    return Sample("a.png", size, size, annotations, lambda: np.zeros((size, size), np.uint8))


def run_with_fake_clock(monkeypatch, max_iter, seconds_per_image):
    """Run the hook with one-second iterations and no detections. Return the mining time and the trainer."""
    cfg = make_config(
        "kcpnet_nano", "INPUT.MOSAIC.SIZE", "96", "SOLVER.MAX_ITER", str(max_iter), "SOLVER.IMS_PER_BATCH", "2"
    )
    samples = [make_sample() for _ in range(500)]
    clock = SimpleNamespace(now=0.0)

    def predict_images(predictor, images):
        for _ in images:
            clock.now += seconds_per_image
            yield Detections.empty()

    monkeypatch.setattr(mining, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    monkeypatch.setattr(mining.Predictor, "predict_images", predict_images)
    hook = HardExampleMiningHook(samples)
    hook.trainer = trainer = build_trainer(cfg, build_seeded_model(cfg), samples, ["ship"])
    with EventStorage() as trainer.storage:
        hook.before_train()
        for iteration in range(max_iter):
            trainer.iter = iteration
            hook.before_step()
            clock.now += 1
    return clock.now - max_iter, trainer


def test_false_positives_and_misses_are_ordered_by_severity():
    false_positive, low_scoring, poorly_localized = [80, 0, 90, 10], [80, 80, 90, 90], [20, 10, 40, 20]
    boxes = np.array([GT_BOXES[0], false_positive, poorly_localized, GT_BOXES[1], low_scoring])
    scores = np.float32([0.95, 0.9, 0.8, 0.3, 0.1])
    hard_examples = find_hard_examples(make_sample(), Detections(boxes, scores, np.zeros(5, np.int64)))
    assert hard_examples[:, :4].tolist() == [false_positive, GT_BOXES[2].tolist(), GT_BOXES[1].tolist()]
    assert hard_examples[:, 4].tolist() == pytest.approx([0.9**3, 0.7**3, 0.55**3])
    assert len(find_hard_examples(make_sample(), Detections.empty())) == 3


def test_detections_in_crowd_regions_are_not_hard_examples():
    crowds = Annotations(np.array([[100, 100, 300, 300]], np.float32), np.zeros(1, np.int64))
    inside, partly_inside, outside = [150, 150, 170, 160], [290, 150, 310, 160], [299, 200, 319, 210]
    boxes = np.array([*GT_BOXES, inside, partly_inside, outside], np.float32)
    detections = Detections(boxes, np.full(6, 0.9, np.float32), np.zeros(6, np.int64))
    hard_examples = find_hard_examples(replace(make_sample(400), crowds=crowds), detections)
    assert hard_examples[:, :4].tolist() == [outside]


@pytest.mark.parametrize(("max_iter", "seconds_per_image"), [(10, 0.1), (100, 0.5), (100, 2.0), (1000, 0.5)])
def test_mining_takes_at_most_a_tenth_of_training_time(monkeypatch, max_iter, seconds_per_image):
    mining_seconds, trainer = run_with_fake_clock(monkeypatch, max_iter, seconds_per_image)
    assert 0 < mining_seconds <= 0.1 * (max_iter + mining_seconds)
    assert len(trainer.hard_examples) == round(len(GT_BOXES) * mining_seconds / seconds_per_image)


def test_passes_cover_different_images_and_decay_earlier_weights(monkeypatch):
    _, trainer = run_with_fake_clock(monkeypatch, 200, 0.001)
    sample_indices, weights = trainer.hard_examples[::3, 0], trainer.hard_examples[::3, 5]
    assert len(set(sample_indices.tolist())) == len(sample_indices) == 4 * 35
    assert weights[::35].tolist() == pytest.approx([0.7**3 * 0.3**age for age in (3, 2, 1, 0)])
