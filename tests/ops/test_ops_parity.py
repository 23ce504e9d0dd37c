"""Compares every backend of the feature operator with the reference implementation."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from conftest import needs_gpu
from hypothesis import given
from hypothesis import strategies as st
from operator_cases import EDGE_CASES, PATTERNS, make_patterns

from kcpnet.benchmark.cases import assert_features_close, make_case, make_pattern, make_random_rois
from kcpnet.benchmark.workloads import load_scenes, make_workload
from kcpnet.ops import FEATURE_NAMES, visual_features
from kcpnet.ops.native import CPU_PATHS, run_feature_kernel
from kcpnet.ops.reference import compute_hog, compute_hog_float64, reference_features

BACKENDS = [*CPU_PATHS, pytest.param("cuda", marks=needs_gpu)]


def run_backend(backend, case):
    if backend == "cuda":
        return case.to("cuda").compute_features().cpu()
    return case.compute_features(partial(run_feature_kernel, cpu_path=backend))


def assert_backends_match_reference(case):
    expected = case.compute_features(reference_features)
    cpu_results = [run_backend(cpu_path, case) for cpu_path in CPU_PATHS]
    for features in cpu_results:
        assert_features_close(features, expected)
        assert torch.equal(features, cpu_results[0])
    if torch.cuda.is_available():
        assert_features_close(run_backend("cuda", case), expected)


@pytest.mark.parametrize("case_name", EDGE_CASES)
def test_edge_cases_match_reference(case_name):
    assert_backends_match_reference(EDGE_CASES[case_name])


@given(
    pattern=st.sampled_from(PATTERNS),
    height=st.integers(1, 140),
    width=st.integers(1, 140),
    beta=st.sampled_from([1.0, 1.1, 1.5, 2.0, 3.0]),
    seed=st.integers(0, 1 << 20),
)
def test_random_rois_match_reference(pattern, height, width, beta, seed):
    rng = np.random.default_rng(seed)
    rois = make_random_rois(12, (1, height, width), 0.5, 140, rng)
    rois[::3, 1:] += rng.normal(0, 8, (4, 4))
    assert_backends_match_reference(make_case(make_pattern(pattern, height, width, rng)[None], rois, beta=beta))


@pytest.mark.parametrize("max_side", [40, 160])
def test_isdd_crops_match_reference(isdd, max_side):
    assert_backends_match_reference(make_workload(load_scenes(isdd, count=12), 400, max_side))


@pytest.mark.parametrize("backend", BACKENDS)
def test_hog_bin_is_correct_for_all_8_bit_gradients(backend):
    # The image has one 3×3 tile per gradient.
    gy, gx = np.mgrid[-255:256, -255:256].reshape(2, -1)
    tiles = np.zeros((len(gx), 3, 3), np.uint8)
    tiles[:, 1, 0], tiles[:, 1, 2] = np.maximum(-gx, 0), np.maximum(gx, 0)
    tiles[:, 0, 1], tiles[:, 2, 1] = np.maximum(-gy, 0), np.maximum(gy, 0)
    images = tiles.reshape(511, 511, 3, 3).transpose(0, 2, 1, 3).reshape(1, 1533, 1533)
    y, x = 3 * (gy + 255), 3 * (gx + 255)
    # The contexts of adjacent RoIs overlap, so the swept rows are long enough for the SIMD code.
    rois = np.column_stack([np.zeros_like(x), x, y, x + 3, y + 3])
    target_hog = run_backend(backend, make_case(images, rois))[:, 3:12]
    is_nonzero = (gx != 0) | (gy != 0)
    expected_bins = np.degrees(np.arctan2(gy, gx)) % 180 // 20
    np.testing.assert_array_equal(target_hog.argmax(dim=1)[is_nonzero], expected_bins[is_nonzero])


def test_4096_pixel_roi_matches_reference():
    image = make_pattern("faint_noise", 4096, 4096, np.random.default_rng(0)) // 4
    y, x = np.ogrid[:4096, :4096]
    image[(x + y - 4096) ** 2 / 4 + (x - y) ** 2 < 2600**2] += 150
    assert_backends_match_reference(make_case(image[None], [[0, 0, 0, 4096, 4096]]))


def test_maximum_image_side_matches_reference():
    images = np.zeros((1, 6, 32767), np.uint8)
    images[0, np.arange(32767) * 6 // 32767, np.arange(32767)] = 200
    assert_backends_match_reference(make_case(images, [[0, 0, 0, 32767, 6]]))
    assert_backends_match_reference(make_case(images.transpose(0, 2, 1).copy(), [[0, 0, 0, 6, 32767]]))


@pytest.mark.parametrize("backend", BACKENDS)
def test_features_are_independent_of_batch_and_thread_count(backend, threads):
    rng = np.random.default_rng(1)
    images = make_patterns(("blobs", "faint_noise"), 700, 1300, rng)
    case = make_case(images, make_random_rois(700, images.shape, 1, 300, rng))
    expected = run_backend(backend, case)
    for thread_count in (1, 2, 7):
        threads(thread_count)
        permutation = torch.from_numpy(rng.permutation(700))
        assert torch.equal(run_backend(backend, replace(case, rois=case.rois[permutation])), expected[permutation])
    for index in range(0, 700, 23):
        assert torch.equal(run_backend(backend, replace(case, rois=case.rois[index, None]))[0], expected[index])


@pytest.mark.parametrize("implementation", [visual_features, reference_features])
def test_features_match_analytic_values(implementation):
    # A 16×4 bar and a single pixel, in a 20×20 RoI on a black background.
    images = np.zeros((1, 40, 40), np.uint8)
    images[0, 14:18, 12:28] = 160
    images[0, 25, 25] = 160
    values = make_case(images, [[0, 10, 10, 30, 30]]).compute_features(implementation)[0].tolist()
    features = dict(zip(FEATURE_NAMES, values, strict=True))
    assert features["rectangularity"] == pytest.approx(1)
    assert features["aspect_ratio"] == pytest.approx(0.25)
    assert features["component_count"] == pytest.approx(0.4)
    assert features["glcm_dissimilarity_000"] == pytest.approx(10 * 10 / (19 * 20))
    assert features["glcm_contrast_090"] == pytest.approx(34 * 100 / (19 * 20))
    assert features["ril_contrast_k6"] == pytest.approx(0.002 * 65025)


@pytest.mark.parametrize("cells_per_side", [1, 2])
def test_float64_hog_matches_skimage_hog(cells_per_side):
    crop = make_pattern("blobs", 37, 52, np.random.default_rng(0))
    expected = compute_hog(crop, cells_per_side, min_side=4)
    np.testing.assert_allclose(compute_hog_float64(crop, cells_per_side), expected, atol=1e-6)
