"""Tests of the CUDA backend that require a GPU. They must import without Detectron2 and rasterio."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from conftest import needs_gpu
from operator_cases import EDGE_CASES, assert_bitwise_equal, make_patterns, parametrize_operators

from kcpnet.benchmark.cases import assert_features_close, assert_rotated_boxes_close, make_case, make_random_rois
from kcpnet.benchmark.sweeps import has_reference
from kcpnet.benchmark.workloads import load_scenes, make_workload
from kcpnet.ops.hull_reference import reference_hulls

pytestmark = needs_gpu


@pytest.fixture(scope="module")
def mixed_size_case():
    """A case on the CPU with 2000 RoIs, whose sides range from 1 to 600 pixels."""
    rng = np.random.default_rng(0)
    images = make_patterns(("noise", "blobs", "rings", "comb"), 600, 700, rng)
    return make_case(images, make_random_rois(2000, images.shape, 1, 600, rng))


def convert_bit_depth(case, dtype):
    """Return a case whose values lie between the gray levels, and beyond both ends of its value range."""
    return replace(case, images=(case.images * 37.3).to(dtype), value_range=(100, 9000))


def assert_cuda_matches_cpu(run_operator, case):
    assert_bitwise_equal(run_operator(case.to("cuda")), run_operator(case))


@parametrize_operators
def test_edge_cases_match_cpu(run_operator):
    """tools/gpu_check.py also runs this test under compute-sanitizer, so its inputs must stay small."""
    images = make_patterns(("noise",), 500, 500, np.random.default_rng(0))
    # Each operator has one kernel for calls with few RoIs, and another for calls with many.
    rois = [[0, 0, 0, 500, 500], [0, 9, 9, 99, 99], [0, 9, 9, 30, 40], *[[0, 0, 0, 0, 0]] * 1024]
    for case in [*EDGE_CASES.values(), make_case(images, rois[:3]), make_case(images, rois)]:
        assert_cuda_matches_cpu(run_operator, case)


@parametrize_operators
def test_large_inputs_match_cpu(run_operator, mixed_size_case):
    assert_cuda_matches_cpu(run_operator, mixed_size_case)
    for image in make_patterns(("noise", "rings", "comb"), 4096, 4096, np.random.default_rng(0)):
        assert_cuda_matches_cpu(run_operator, make_case(image[None], [[0, 0, 0, 4096, 4096]]))


@parametrize_operators
def test_workload_matches_cpu_at_each_bit_depth(run_operator):
    case = make_workload(load_scenes(None), 4096, max_side=160)
    assert_cuda_matches_cpu(run_operator, case)
    for dtype in (torch.uint16, torch.float16, torch.float32, torch.float64):
        assert_cuda_matches_cpu(run_operator, convert_bit_depth(case, dtype))


@pytest.mark.skipif(not has_reference(), reason="needs scikit-image, SciPy and OpenCV")
def test_features_match_reference():
    from kcpnet.ops.reference import reference_features  # noqa: PLC0415 (optional dependencies)

    for case in EDGE_CASES.values():
        assert_features_close(case.to("cuda").compute_features(), case.compute_features(reference_features))


def test_rotated_boxes_match_reference():
    for case in EDGE_CASES.values():
        expected = case.estimate_rotated_boxes(reference_hulls)
        assert_rotated_boxes_close(case.to("cuda").estimate_rotated_boxes(), expected)


@parametrize_operators
def test_results_are_deterministic_in_any_roi_order(run_operator, mixed_size_case):
    case = mixed_size_case.to("cuda")
    expected = run_operator(case)
    for _ in range(20):
        permutation = torch.randperm(len(case.rois), device="cuda")
        assert torch.equal(run_operator(replace(case, rois=case.rois[permutation])), expected[permutation])


@parametrize_operators
def test_kernels_run_on_current_stream(run_operator, mixed_size_case):
    case = mixed_size_case.to("cuda")
    expected = run_operator(case)
    delayed_images = torch.zeros_like(case.images)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        # A kernel on any other stream would run before the copy, and read zeros.
        torch.cuda._sleep(200_000_000)
        delayed_images.copy_(case.images)
        actual = run_operator(replace(case, images=delayed_images))
    torch.cuda.synchronize()
    assert torch.equal(actual, expected)


@parametrize_operators
def test_cuda_graph_replays_with_new_rois(run_operator, mixed_size_case):
    for case in (mixed_size_case.to("cuda"), convert_bit_depth(mixed_size_case, torch.uint16).to("cuda")):
        expected = run_operator(case)
        static_rois = torch.zeros_like(case.rois)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            static_output = run_operator(replace(case, rois=static_rois))

        static_rois.copy_(case.rois)
        graph.replay()
        assert torch.equal(static_output, expected)

        static_rois.copy_(case.rois.flip(0))
        graph.replay()
        assert torch.equal(static_output, expected.flip(0))


@parametrize_operators
def test_call_does_not_synchronize(run_operator, mixed_size_case):
    padded_case = replace(mixed_size_case, image_sizes=torch.full((4, 2), 550, dtype=torch.int32))
    for case in (padded_case.to("cuda"), convert_bit_depth(padded_case, torch.uint16).to("cuda")):
        run_operator(case)  # Warm-up.
        torch.cuda.synchronize()
        torch.cuda._sleep(1_000_000_000)
        sleep_finished = torch.cuda.Event()
        sleep_finished.record()
        run_operator(case)
        assert not sleep_finished.query(), "the call waited for earlier work on the stream"
        torch.cuda.synchronize()
