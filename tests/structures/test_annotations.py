"""Tests of the geometric transforms of `Annotations`."""

import numpy as np

from kcpnet.structures import Annotations


def test_rotate_preserves_box_margin():
    annotations = Annotations(np.array([[-12.0, -3, 12, 3]]), np.array([0]), np.array([[0.0, 0, 20, 2, 0]]))
    rotated = annotations.rotate(np.array([[0.0, -1], [1, 0]]), tightness=0)
    np.testing.assert_allclose(rotated.boxes, [[-3, -12, 3, 12]], atol=1e-6)


def test_transform_keeps_corner_order_under_flips():
    annotations = Annotations(
        np.array([[10.0, 20, 30, 24]]), np.array([0]), np.array([[20.0, 22, 20, 4, 0]]), np.array([50.0])
    )
    transformed = annotations.transform(np.array([[0, -2, 100], [2, 0, 0]]))
    np.testing.assert_allclose(transformed.boxes, [[52, 20, 60, 60]])
    np.testing.assert_allclose(transformed.rotated_boxes, [[56, 40, 40, 8, -90]])
    np.testing.assert_allclose(transformed.areas, [200])
