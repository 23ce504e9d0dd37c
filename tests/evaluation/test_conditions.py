"""Tests of the image corruptions of `kcpnet eval --condition`."""

from pathlib import Path

import numpy as np
import pytest

from kcpnet.data import Dataset, Sample
from kcpnet.errors import ConfigError
from kcpnet.evaluation.conditions import apply_condition
from kcpnet.evaluation.metrics import EvaluationResult
from kcpnet.structures import Annotations, Detections


@pytest.fixture
def dataset():
    """One image with two medium-sized objects, of which only the first has a declared area."""
    boxes = np.float32([[0, 0, 80, 40], [100, 80, 180, 120]])
    annotations = Annotations(boxes, np.zeros(2, np.int64), areas=np.array([2400, np.nan]))
    sample = Sample(Path("a.png"), 200, 120, annotations, lambda: np.zeros((120, 200), np.uint8))
    return Dataset(Path(), ["ship"], {"val": [sample]})


def test_shrunk_scales_boxes_and_declared_areas(dataset):
    (sample,) = apply_condition(dataset, "shrunk").get_samples("val")
    np.testing.assert_allclose(sample.boxes, [[75, 45, 95, 55], [100, 65, 120, 75]])
    np.testing.assert_allclose(sample.annotations.areas, [150, np.nan])
    detections = Detections(sample.boxes.astype(np.float64), np.float32([0.9, 0.8]), sample.classes)
    summary = EvaluationResult([sample], [detections], ["ship"]).summarize(0.5)
    assert summary["APs"] == pytest.approx(100)
    assert summary["APm"] is None


def test_unknown_condition_is_rejected(dataset):
    with pytest.raises(ConfigError, match="'rain'"):
        apply_condition(dataset, "rain")
