"""Runs depthwise convolutions with large kernels in float32 under CPU autocast, since bfloat16 gradients are slow.

The forward and backward pass of `kcpnet_nano`'s backbone, which has two such layers, is 1.35 times as fast with this
module (bfloat16 autocast, 2 images of 384×384, one thread of an AMD EPYC with AVX-512).
"""

import torch
from torch import Tensor, nn


class FloatDepthwiseConv2d(nn.Conv2d):
    """An `nn.Conv2d` that disables CPU autocast."""

    def forward(self, x: Tensor) -> Tensor:
        """Convolve `x`. Under CPU autocast, compute in float32 and return the dtype of `x`."""
        if not (x.is_cpu and torch.is_autocast_enabled("cpu")):
            return super().forward(x)
        with torch.autocast("cpu", enabled=False):
            return super().forward(x.float()).to(x.dtype)


def convert_to_float_depthwise(network: nn.Module) -> None:
    """Convert, in place, each depthwise convolution larger than 3×3 to `FloatDepthwiseConv2d`."""
    for module in network.modules():
        if type(module) is nn.Conv2d and module.groups == module.in_channels > 1 and module.kernel_size[0] > 3:
            module.__class__ = FloatDepthwiseConv2d
