"""Pads the input channels of dilated convolutions under CPU autocast, to avoid a bug in oneDNN.

In oneDNN 3.7, the AVX-512 bfloat16 kernel for the weight gradient of a dilated channels-last convolution returns NaN
or crashes if the input has more than one block of channels and the last block is partial, as with 24 or 40 channels.
"""

import torch
from detectron2.layers import Conv2d
from torch import Tensor, nn
from torch.nn import functional as F

_CHANNEL_BLOCK_SIZE = 16


class ChannelPaddedConv2d(Conv2d):
    """A Detectron2 `Conv2d` that appends zero channels to its input and its weight under CPU autocast."""

    def forward(self, x: Tensor) -> Tensor:
        """Convolve, normalize and activate `x`. The padding does not change the result."""
        if not (x.is_cpu and torch.is_autocast_enabled("cpu")):
            return super().forward(x)
        padding = (0, 0, 0, 0, 0, -self.in_channels % _CHANNEL_BLOCK_SIZE)
        x = self._conv_forward(F.pad(x, padding), F.pad(self.weight, padding), self.bias)
        for layer in (self.norm, self.activation):
            x = x if layer is None else layer(x)
        return x


def convert_to_channel_padded(network: nn.Module) -> None:
    """Convert, in place, each dense dilated convolution with a partial channel block to `ChannelPaddedConv2d`."""
    for module in network.modules():
        if not isinstance(module, nn.Conv2d) or module.groups > 1:
            continue
        if type(module) is Conv2d and module.dilation != (1, 1) and module.in_channels % _CHANNEL_BLOCK_SIZE:
            module.__class__ = ChannelPaddedConv2d
