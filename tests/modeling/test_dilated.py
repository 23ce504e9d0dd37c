"""Tests of the gradients of dilated convolutions under bfloat16 autocast."""

import pytest
import torch
from detectron2.modeling import build_backbone
from tiny import make_config


@pytest.mark.parametrize("expansion_name", ["RFEM", "ASPP"])
@pytest.mark.parametrize("channel_count", [24, 40])
def test_bfloat16_gradients_match_float32_with_partial_channel_block(expansion_name, channel_count):
    torch.manual_seed(0)
    overrides = ["MODEL.BFF.EXPANSION", expansion_name, "MODEL.BFF.FUSED_CHANNELS", str(channel_count)]
    cfg = make_config("kcpnet_nano", *overrides, "MODEL.BFF.WIDTHS", str([channel_count] * 3))
    expansion = build_backbone(cfg).expansion.to(memory_format=torch.channels_last)
    weights = [module.weight for module in expansion.modules() if getattr(module, "dilation", (1, 1)) != (1, 1)]
    features = torch.randn(2, channel_count, 48, 48).contiguous(memory_format=torch.channels_last)
    output = expansion(features)
    output_gradient = torch.randn_like(output)
    expected_gradients = torch.autograd.grad(output, weights, output_gradient)
    with torch.autocast("cpu", torch.bfloat16):
        output = expansion(features)
    gradients = torch.autograd.grad(output, weights, output_gradient.to(output.dtype))
    assert len(gradients) == 3
    for gradient, expected in zip(gradients, expected_gradients, strict=True):
        assert (gradient - expected).norm() < 0.2 * expected.norm()
