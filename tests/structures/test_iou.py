"""Tests of the IoU functions on NumPy arrays and PyTorch tensors, against shapely and torchvision."""

import numpy as np
import pytest
import shapely
import torch
import torchvision
from shapely import affinity

from kcpnet.structures.iou import box_iou, contains_points, rotated_box_iou


@pytest.fixture(params=[np.asarray, torch.as_tensor], ids=["numpy", "torch"])
def to_array(request):
    """A function that converts a NumPy array to the array type under test."""
    return request.param


def make_random_boxes(rng, count):
    corners = rng.uniform(0, 60, (count, 2))
    return np.hstack([corners, corners + rng.uniform(1, 40, (count, 2))])


def make_random_rotated_boxes(rng, count):
    return rng.uniform([0, 0, 15, 2, -90], [40, 40, 60, 15, 90], (count, 5))


def to_polygons(rotated_boxes):
    """The angle is negated because shapely's y axis points up."""
    return np.array(
        [
            affinity.rotate(shapely.box(x - length / 2, y - beam / 2, x + length / 2, y + beam / 2), -angle)
            for x, y, length, beam, angle in rotated_boxes
        ]
    )


def compute_shapely_iou(polygons1, polygons2):
    intersection = shapely.area(shapely.intersection(polygons1, polygons2))
    return intersection / (shapely.area(polygons1) + shapely.area(polygons2) - intersection)


def test_box_iou_matches_torchvision_and_shapely(to_array):
    rng = np.random.default_rng(0)
    boxes1, boxes2 = make_random_boxes(rng, 40), make_random_boxes(rng, 30)
    ious = box_iou(to_array(boxes1)[:, None], to_array(boxes2))
    assert type(ious) is type(to_array(boxes1))
    expected = torchvision.ops.box_iou(torch.tensor(boxes1), torch.tensor(boxes2))
    assert (expected == 0).any() and (expected > 0.5).any()
    np.testing.assert_allclose(ious, expected, atol=1e-12)
    expected = compute_shapely_iou(shapely.box(*boxes1.T)[:, None], shapely.box(*boxes2.T))
    np.testing.assert_allclose(ious, expected, atol=1e-12)


def test_iou_of_empty_boxes_is_zero(to_array):
    assert box_iou(to_array(np.ones((1, 4))), to_array(np.ones((1, 4)))).tolist() == [0]
    assert rotated_box_iou(to_array(np.zeros((1, 5))), to_array(np.zeros((1, 5)))).tolist() == [0]


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-6), (np.float32, 1e-4)])
def test_rotated_box_iou_matches_shapely(to_array, dtype, tolerance):
    rng = np.random.default_rng(0)
    boxes1, boxes2 = make_random_rotated_boxes(rng, 500), make_random_rotated_boxes(rng, 500)
    boxes2[:100] = boxes1[:100] + rng.normal(0, 0.3, (100, 5))
    expected = compute_shapely_iou(to_polygons(boxes1), to_polygons(boxes2))
    assert (expected == 0).any() and (expected > 0.8).any()
    ious = rotated_box_iou(to_array(boxes1.astype(dtype)), to_array(boxes2.astype(dtype)))
    np.testing.assert_allclose(ious, expected, atol=tolerance)


@pytest.mark.parametrize(
    ("other", "expected"),
    [
        pytest.param([0, 0, 20, 4, 0], 1, id="identical"),
        pytest.param([0, 0, 20, 4, 180], 1, id="reversed"),
        pytest.param([0, 0, 20, 4, -90], 16 / 144, id="perpendicular"),
        pytest.param([10, 0, 20, 4, 0], 1 / 3, id="collinear-edges"),
        pytest.param([0, 4, 20, 4, 0], 0, id="touching"),
        pytest.param([1, 0, 2, 1, 30], 2 / 80, id="contained"),
    ],
)
def test_rotated_box_iou_of_degenerate_configurations(to_array, other, expected):
    boxes1, boxes2 = to_array(np.array([[0.0, 0, 20, 4, 0]])), to_array(np.array([other], np.float64))
    np.testing.assert_allclose(rotated_box_iou(boxes1, boxes2), [expected], atol=1e-6)
    np.testing.assert_allclose(rotated_box_iou(boxes2, boxes1), [expected], atol=1e-6)


def test_contains_points_matches_shapely(to_array):
    rng = np.random.default_rng(0)
    rotated_boxes, points = make_random_rotated_boxes(rng, 30), rng.uniform(0, 40, (50, 2))
    expected = shapely.contains_xy(to_polygons(rotated_boxes)[:, None], *points.T)
    assert expected.any()
    np.testing.assert_array_equal(contains_points(to_array(rotated_boxes)[:, None], to_array(points)), expected)
