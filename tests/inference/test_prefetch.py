"""Tests that decoding image files ahead of time changes neither results nor errors."""

import cv2
import numpy as np
from tiny import make_sea_image

from kcpnet import Detector
from kcpnet.inference import prefetch


def test_prefetching_preserves_order_results_and_errors(tmp_path, monkeypatch):
    monkeypatch.setattr(prefetch, "MAX_PREFETCH_IMAGE_PIXELS", 100 * 100)
    monkeypatch.setattr(prefetch, "_MAX_PENDING_IMAGES", 2)
    for name, size in (("a.png", 64), ("b.JPG", 96), ("large.png", 128)):
        cv2.imwrite(str(tmp_path / name), make_sea_image(size, size, [(size // 2, 30)]))
    (tmp_path / "truncated.png").write_bytes((tmp_path / "a.png").read_bytes()[:200])
    sources = [tmp_path / name for name in ("a.png", "truncated.png", "missing.png", "large.png", "b.JPG")]
    sources.insert(4, make_sea_image(64, 64, [(20, 20)]))
    is_decoded = [product is not None for _, product in prefetch.prefetch_images(sources, True)]
    assert is_decoded == [True, False, False, False, False, True]

    detector = Detector(device="cpu", runtime="pytorch", score_threshold=0.05)
    expected_results = list(detector.scan_each(sources))
    monkeypatch.setattr(
        "kcpnet.inference.detector.prefetch_images", lambda items, _: prefetch.prefetch_images(items, True)
    )
    for result, expected in zip(detector.scan_each(sources), expected_results, strict=True):
        if isinstance(expected, Exception):
            assert str(result) == str(expected)
        else:
            assert result.scene.name == expected.scene.name
            np.testing.assert_array_equal(result.detections.boxes, expected.detections.boxes)
