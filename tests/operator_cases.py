"""Inputs and assertions shared by the CPU and GPU tests of the native operators. They need only PyTorch and NumPy."""

import math

import numpy as np
import pytest
import torch

from kcpnet.benchmark.cases import OperatorCase, make_case, make_pattern, make_random_rois

PATTERNS = ("noise", "faint_noise", "blobs", "flat", "checkerboard", "rings", "diagonals", "comb", "ramp", "specks")

# Runs a test once per operator. `run_operator` takes an `OperatorCase` and returns one row per RoI.
parametrize_operators = pytest.mark.parametrize(
    "run_operator",
    [OperatorCase.compute_features, OperatorCase.estimate_rotated_boxes],
    ids=["features", "rotated_boxes"],
)


def assert_bitwise_equal(actual, expected):
    """Assert exact equality of two tensors on any devices. All NaN values compare equal."""
    torch.testing.assert_close(actual.cpu(), expected.cpu(), rtol=0, atol=0, equal_nan=True)


def make_patterns(names, height, width, rng):
    """Return a uint8 array of shape (len(names), height, width) with one test pattern per image."""
    return np.stack([make_pattern(name, height, width, rng) for name in names])


def make_edge_cases():
    """Return named cases that together cover both CUDA feature kernels and every branch of the CPU backend."""
    rng = np.random.default_rng(0)
    images = make_patterns(PATTERNS, 150, 203, rng)
    tall_images = make_patterns(("noise", "comb"), 2100, 24, rng)
    wide_images = make_patterns(("rings", "blobs"), 40, 1700, rng)
    large_images = make_patterns(("blobs", "flat", "noise", "diagonals", "rings"), 390, 391, rng)
    # The gradient magnitudes of the stripes overflow a 32-bit sum.
    striped_image = make_pattern("noise", 4600, 32, rng)
    striped_image[:2300] = np.arange(32) // 2 % 2 * 255
    # Two components of three pixels each. The L-shaped one starts one row higher, so it wins the tie.
    tie_image = np.zeros((8, 70))
    tie_image[3, 2:5] = 200
    tie_image[[2, 3, 3], [41, 40, 41]] = 200

    thin_sizes = [(1, 1), (1, 2), (2, 1), (2, 2), (3, 3), (1, 140), (190, 1), (2, 60), (33, 3)]
    border_rois = [
        [0, -9, -9, 9, 9],
        [2, 190, 140, 300, 300],
        [5, 0, 0, 203, 150],
        [0, 202.5, 0, 203, 9],
        [4, -1e30, 3, 1e30, 8],
    ]
    degenerate_rois = [
        [0, 5, 5, 5, 9],
        [0, 9, 9, 5, 5],
        [0, 300, 5, 320, 9],
        [0, -9, -9, 0, 0],
        [0, 5.2, 5.2, 5.3, 5.3],
        [0, math.nan, 0, 9, 9],
        [0, 0, 0, math.inf, 9],
        [-1, 0, 0, 9, 9],
        [10, 0, 0, 9, 9],
        [math.nan, 0, 0, 9, 9],
    ]
    padded_rois = [[index, *box] for index in range(10) for box in ([0, 0, 30, 30], [25, 40, 99, 70])]
    sizes = [[150, 203], [60, 41], [0, 0], [999, 999], [-1, 50], [149, 100], [3, 203], [150, 2], [75, 75], [1, 1]]
    # With a beta of 7, the contexts of these small targets exceed the limit of one CUDA block.
    large_context_rois = [[index, 150 + index, 170, 220 + 9 * index, 231] for index in range(len(large_images))]
    return {
        "small": make_case(images, make_random_rois(40, images.shape, 3, 60, rng)),
        "medium": make_case(images, make_random_rois(10, images.shape, 70, 120, rng)),
        "thin": make_case(images, [[0, 9, 9, 9 + width, 9 + height] for width, height in thin_sizes]),
        "border": make_case(images, border_rois),
        "degenerate": make_case(images, degenerate_rois),
        "padded": make_case(images, padded_rois, sizes),
        "empty_ring": make_case(images, make_random_rois(4, images.shape, 3, 30, rng), beta=1.0),
        "large_beta": make_case(images, make_random_rois(4, images.shape, 8, 30, rng), beta=7.3),
        "tall": make_case(tall_images, [[0, 1, 0, 23, 2100], [1, 0, 10, 20, 2090]]),
        "wide": make_case(wide_images, [[0, 0, 0, 1700, 40], [1, 500, 5, 1100, 12]]),
        "large_context": make_case(large_images, large_context_rois, beta=7.0),
        "gradient_overflow": make_case(striped_image[None], [[0, 12, 2250, 20, 2350]], beta=50.0),
        "component_tie": make_case(tie_image[None], [[0, x, y, 70, 8] for x in (0, 1) for y in (0, 1)]),
    }


EDGE_CASES = make_edge_cases()
