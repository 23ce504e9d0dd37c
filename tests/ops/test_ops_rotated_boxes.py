"""Compares the rotated box operator with its reference implementation, and with synthetic ships of known shape."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from operator_cases import EDGE_CASES, PATTERNS, assert_bitwise_equal

from kcpnet.benchmark.cases import assert_rotated_boxes_close, make_case, make_pattern, make_random_rois
from kcpnet.benchmark.rotated_box_baselines import BASELINES
from kcpnet.benchmark.workloads import load_scenes, make_workload
from kcpnet.ops import measure_hulls
from kcpnet.ops.hull_reference import reference_hulls

SUPERSAMPLING = 4


def assert_backends_match_reference(case):
    rotated_boxes = case.estimate_rotated_boxes()
    assert_rotated_boxes_close(rotated_boxes, case.estimate_rotated_boxes(reference_hulls))
    if torch.cuda.is_available():
        assert_bitwise_equal(case.to("cuda").estimate_rotated_boxes(), rotated_boxes)
    _, _, length, beam, angle = rotated_boxes[~rotated_boxes.isnan().all(dim=1)].T
    assert ((beam > 0) & (beam <= length) & (angle >= -90) & (angle < 90)).all()


def make_ship_case(length, beam, angle, has_quay=False):
    """Return an elliptical ship on noisy water, with its tight box. The quay is brighter, and touches its side."""
    side = 2 * length + 8
    y, x = (np.indices((side * SUPERSAMPLING, side * SUPERSAMPLING)) + 0.5) / SUPERSAMPLING - side / 2
    cos, sin = np.cos(np.radians(angle)), np.sin(np.radians(angle))
    longitudinal, lateral = x * cos - y * sin, x * sin + y * cos
    ship_mask = np.hypot(longitudinal / length, lateral / beam) < 0.5
    quay_mask = has_quay & (lateral > beam / 2)
    supersampled = 40 + 90 * ship_mask + 170 * quay_mask
    image = supersampled.reshape(side, SUPERSAMPLING, side, SUPERSAMPLING).mean(axis=(1, 3))
    image += np.random.default_rng(0).normal(0, 4, image.shape)
    half_size = np.hypot([length * cos, length * sin], [beam * sin, beam * cos]) / 2
    return make_case(image[None], [[0, *(side / 2 - half_size), *(side / 2 + half_size)]])


def compute_angle_error(actual, expected):
    """Return the absolute difference of two angles in degrees, modulo 180."""
    return abs((actual - expected + 90) % 180 - 90)


@pytest.mark.parametrize("case_name", EDGE_CASES)
def test_edge_cases_match_reference(case_name):
    assert_backends_match_reference(EDGE_CASES[case_name])


@given(
    pattern=st.sampled_from(PATTERNS),
    height=st.integers(1, 140),
    width=st.integers(1, 140),
    seed=st.integers(0, 1 << 20),
)
def test_random_rois_match_reference(pattern, height, width, seed):
    rng = np.random.default_rng(seed)
    rois = make_random_rois(12, (1, height, width), 0.5, 140, rng)
    rois[::3, 1:] += rng.normal(0, 8, (4, 4))
    rois[1::3] = rois[1::3].round()
    assert_backends_match_reference(make_case(make_pattern(pattern, height, width, rng)[None], rois))


def test_isdd_crops_match_reference(isdd):
    assert_backends_match_reference(make_workload(load_scenes(isdd, count=4), 400, max_side=160))


def test_cell_sums_do_not_overflow_at_maximum_image_side():
    images = np.full((1, 600, 32767), 255, np.uint8)
    images[0, np.arange(32767) * 600 // 32767, np.arange(32767)] = 0
    assert_backends_match_reference(make_case(images, [[0, 0, 0, 32767, 600]]))
    assert_backends_match_reference(make_case(images.transpose(0, 2, 1).copy(), [[0, 0, 0, 600, 32767]]))


@pytest.mark.parametrize("has_quay", [False, True])
@pytest.mark.parametrize(("length", "beam"), [(6, 2), (20, 5), (90, 18)])
def test_operator_recovers_synthetic_ship(length, beam, has_quay):
    for angle in range(-90, 90, 10):
        rotated_box = make_ship_case(length, beam, angle, has_quay).estimate_rotated_boxes()[0].tolist()
        assert rotated_box[:3] == pytest.approx([length + 4, length + 4, length], rel=0.08)
        assert beam / 2 < rotated_box[3] < 1.5 * beam
        assert compute_angle_error(rotated_box[4], angle) < 4


@pytest.mark.parametrize("baseline", BASELINES)
def test_baseline_recovers_synthetic_ship(baseline):
    for angle in (-60, 30):
        rotated_box = make_ship_case(60, 15, angle).estimate_rotated_boxes(BASELINES[baseline])[0].tolist()
        assert rotated_box[:4] == pytest.approx([64, 64, 60, 15], rel=0.1)
        assert compute_angle_error(rotated_box[4], angle) < 4


def test_result_is_invariant_to_intensity_inversion():
    case = EDGE_CASES["small"]
    inverted_case = replace(case, images=255 - case.images)
    assert_bitwise_equal(inverted_case.estimate_rotated_boxes(), case.estimate_rotated_boxes())


def test_horizontal_flip_negates_angle():
    images = EDGE_CASES["small"].images
    rois = (4 * EDGE_CASES["small"].rois).round() / 4  # Multiples of 1/4 are flipped without rounding errors.
    flipped_rois = rois.clone()
    flipped_rois[:, [1, 3]] = images.shape[2] - rois[:, [3, 1]]
    rotated_boxes, flipped_boxes = measure_hulls(images, rois), measure_hulls(images.flip(2), flipped_rois)
    assert_rotated_boxes_close(flipped_boxes[:, 1:4], rotated_boxes[:, 1:4])
    assert (compute_angle_error(flipped_boxes[:, 4], -rotated_boxes[:, 4]) < 1e-3).all()


def test_constant_image_returns_input_box_and_invalid_roi_returns_nan():
    rois = [[0, 2, 4, 12.5, 8], [0, 2, 4, 6, 30], [0, 0, 0, 0, 0], [1, 2, 2, 8, 8], [0, 25, 2, 30, 8]]
    rotated_boxes = make_case(np.full((1, 20, 20), 9), rois).estimate_rotated_boxes()
    assert rotated_boxes[:2].tolist() == [[7.25, 6, 10.5, 4, 0], [4, 12, 16, 4, -90]]
    assert rotated_boxes[2:].isnan().all()


def test_result_is_independent_of_batch_and_thread_count(threads):
    images, rois = EDGE_CASES["small"].images, EDGE_CASES["small"].rois.repeat(10, 1)
    expected = torch.cat([measure_hulls(images, roi[None]) for roi in rois])
    threads(3)
    assert_bitwise_equal(measure_hulls(images, rois), expected)


def test_operator_passes_opcheck():
    case = EDGE_CASES["small"]
    for arguments in [(case.images, case.rois, None), (case.images.float(), case.rois[:0], None, [0.0, 255.0])]:
        assert set(torch.library.opcheck(torch.ops.kcpnet.measure_hulls.default, arguments).values()) == {"SUCCESS"}


def test_compiled_operator_accepts_strided_inputs():
    case = EDGE_CASES["small"]
    compiled = torch.compile(measure_hulls, fullgraph=True, dynamic=True, backend="aot_eager")
    images, rois = case.images.transpose(1, 2).contiguous().transpose(1, 2), case.rois.T.contiguous().T
    assert_bitwise_equal(compiled(images, rois), case.estimate_rotated_boxes())


def test_float64_rois_give_the_float32_result():
    images, rois = EDGE_CASES["small"].images, EDGE_CASES["small"].rois
    expected = measure_hulls(images, rois)
    torch.testing.assert_close(measure_hulls(images, rois.double()), expected, rtol=0, atol=0, equal_nan=True)
