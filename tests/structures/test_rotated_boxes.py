"""Tests of the rotated box conventions and transforms."""

import numpy as np
import pytest

from kcpnet.structures import Detections
from kcpnet.structures.rotated_boxes import (
    fit_rotated_box,
    is_known,
    normalize_rotated_boxes,
    rotated_boxes_to_corners,
    rotated_boxes_to_xyxy,
    transform_rotated_boxes,
)


def make_random_rotated_boxes(count=50):
    return np.random.default_rng(0).uniform([0, 0, 20, 2, -90], [9000, 9000, 60, 15, 90], (count, 5))


def test_positive_angle_is_counter_clockwise_on_screen():
    corners = rotated_boxes_to_corners(np.array([[0, 0, 10, 0, np.degrees(np.arctan2(3, 4))]]))[0]
    np.testing.assert_allclose(corners[:2], [[-4, 3], [4, -3]])


def test_fit_rotated_box_inverts_corner_conversion():
    rotated_boxes = make_random_rotated_boxes()
    fitted = [fit_rotated_box(corners) for corners in rotated_boxes_to_corners(rotated_boxes)]
    np.testing.assert_allclose(fitted, rotated_boxes, atol=1e-3)


def test_normalize_orders_sides_and_wraps_angle():
    normalized = normalize_rotated_boxes(np.array([[1.0, 2, 3, 8, 0], [1, 2, 8, 3, 200]]))
    assert normalized.tolist() == [[1, 2, 8, 3, -90], [1, 2, 8, 3, 20]]


@pytest.mark.parametrize("matrix", [[[0, 1, 0], [1, 0, 0]], [[-2, 0, 7], [0, 2, 1]], [[0.6, -0.8, 3], [0.8, 0.6, 0]]])
def test_transform_matches_fit_to_transformed_corners(matrix):
    rotated_boxes, matrix = make_random_rotated_boxes(), np.array(matrix)
    transformed_corners = rotated_boxes_to_corners(rotated_boxes) @ matrix[:, :2].T + matrix[:, 2]
    expected = [fit_rotated_box(corners) for corners in transformed_corners]
    np.testing.assert_allclose(transform_rotated_boxes(rotated_boxes, matrix), expected, atol=1e-3)


def test_detections_transform_boxes_and_rotated_boxes_consistently():
    rotated_boxes = make_random_rotated_boxes(3)
    scores = np.float32([0.1, 0.9, 0.5])
    rotated = Detections(rotated_boxes_to_xyxy(rotated_boxes), scores, np.zeros(3, int), rotated_boxes)
    axis_aligned = Detections(np.ones((1, 4)), np.float32([0.7]), np.zeros(1, int))
    transformed = Detections.cat([rotated, axis_aligned]).translate(5, -3).scale(2, 2).sort_by_score()
    known = is_known(transformed.rotated_boxes)
    assert known.tolist() == [True, False, True, True]
    np.testing.assert_allclose(rotated_boxes_to_xyxy(transformed.rotated_boxes[known]), transformed.boxes[known])
