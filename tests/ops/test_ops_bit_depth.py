"""Tests of both operators on images with more than 8 bits per pixel."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from operator_cases import EDGE_CASES, assert_bitwise_equal, parametrize_operators

from kcpnet.benchmark.cases import make_case, make_pattern, make_random_rois
from kcpnet.ops import measure_hulls, visual_features


@parametrize_operators
@pytest.mark.parametrize(
    ("dtype", "low", "step"),
    [
        (torch.uint8, 0, 1),
        (torch.uint16, 0, 257),
        (torch.int16, -20_000, 100),
        (torch.int32, 2**30, 1),
        (torch.float16, -1, 1 / 128),
        (torch.bfloat16, 0, 1),
        (torch.float32, -25, 0.1),
        (torch.float64, 1, 1e-12),
    ],
)
def test_scaled_images_match_uint8_images(run_operator, dtype, low, step):
    for case in (EDGE_CASES["padded"], EDGE_CASES["degenerate"]):
        images = (low + step * case.images.double()).to(dtype)
        original_images = images.clone()
        scaled_case = replace(case, images=images, value_range=(low, low + 255 * step))
        assert_bitwise_equal(run_operator(scaled_case), run_operator(case))
        assert torch.equal(images, original_images)


@parametrize_operators
@pytest.mark.parametrize("roi_count", [12, 400], ids=["quantizes_contexts", "quantizes_whole_image"])
def test_values_are_rounded_and_clipped(run_operator, roi_count):
    rng = np.random.default_rng(0)
    images = make_pattern("blobs", 700, 900, rng)[None]
    case = make_case(images, make_random_rois(roi_count, images.shape, 2, 70, rng), beta=2.5)
    values = case.images + torch.from_numpy(rng.uniform(-0.49, 0.49, case.images.shape))
    for gray_level, out_of_range_values in ((0, [math.nan, -math.inf, -7]), (255, [math.inf, 256, 1e30])):
        mask = torch.from_numpy(rng.random(values.shape) < 0.05)
        case.images[mask] = gray_level
        values[mask] = torch.from_numpy(rng.choice(out_of_range_values, int(mask.sum())))
    float_case = replace(case, images=(values / 255).float().requires_grad_(), value_range=(0, 1))
    assert_bitwise_equal(run_operator(float_case), run_operator(case))


@pytest.mark.parametrize("operator", [visual_features, measure_hulls])
def test_value_range_is_required_and_validated(operator):
    images, rois = EDGE_CASES["small"].images.to(torch.uint16), EDGE_CASES["small"].rois
    with pytest.raises(TypeError, match="value_range"):
        operator(images, rois)
    for value_range in [(5, 5), (9, 1), (0, math.inf), (math.nan, 1), (1,), (1, 2, 3)]:
        with pytest.raises(ValueError, match="value_range"):
            operator(images, rois, value_range=value_range)
    assert len(operator(images[:, :0], rois, value_range=(0, 1))) == len(rois)


def test_value_range_compiles_without_graph_breaks():
    def compute_features(images, rois):
        return visual_features(images, rois, value_range=(0, 510))

    case = EDGE_CASES["small"]
    compiled = torch.compile(compute_features, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_bitwise_equal(compiled(2.0 * case.images, case.rois), case.compute_features())
