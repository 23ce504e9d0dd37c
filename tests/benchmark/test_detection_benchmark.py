"""Tests the rows of `kcpnet bench --mode detect`. No test asserts a speed."""

from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import numpy as np
import pytest

from kcpnet.benchmark import detection


def test_every_case_has_ratio_to_baseline(monkeypatch):
    monkeypatch.setattr(detection, "ProcessPoolExecutor", lambda *_: ThreadPoolExecutor(1))
    monkeypatch.setattr(detection, "YoloBaseline", Mock())
    monkeypatch.setattr(detection, "find_spec", lambda _: object())
    monkeypatch.setattr(detection, "_COOLDOWN_SECONDS", 0)
    images = list(np.random.default_rng(0).integers(0, 255, (2, 128, 128), np.uint8))
    rows = {(row.case, row.contestant): row for row in detection.time_detection(None, "cpu", images, 128)}

    repeated_cases = ["an image", "2 images", "a directory of 2", "a 128 px scene"]
    for case in ("loading and the first scene", "the first 128 px scene", *repeated_cases):
        row, baseline = rows[case, "Detector"], rows[case, "yolo26n.yaml, predict"]
        assert row.vs_baseline == pytest.approx(baseline.milliseconds / row.milliseconds)
    assert [case for case, name in rows if "stubbed out" in name] == repeated_cases
