"""Layer factories and resizing that the model components share."""

import torch
from detectron2.layers import Conv2d, get_norm
from torch import Tensor, nn
from torch.nn import functional as F


def make_conv(
    in_channels: int,
    out_channels: int,
    kernel_size: int,
    *,
    dilation: int = 1,
    norm: str = "",
    relu: bool = True,
    gain: float = 1.0,
) -> Conv2d:
    """Create a convolution with Kaiming initialization that preserves the spatial size.

    Args:
        in_channels: the number of input channels.
        out_channels: the number of output channels.
        kernel_size: an odd kernel size.
        dilation: the dilation rate.
        norm: the normalization, as in Detectron2's `get_norm`. Without one, the convolution has a bias.
        relu: whether a ReLU follows.
        gain: a factor on the initial scale of the output.
    """
    conv = Conv2d(
        in_channels,
        out_channels,
        kernel_size,
        padding=dilation * (kernel_size // 2),
        dilation=dilation,
        bias=not norm,
        norm=get_norm(norm, out_channels),
        activation=nn.ReLU() if relu else None,
    )
    nn.init.kaiming_normal_(conv.weight, nonlinearity="relu" if relu else "linear")
    if conv.bias is not None:
        nn.init.zeros_(conv.bias)
    with torch.no_grad():
        if conv.norm is None:
            conv.weight *= gain
        else:
            # Before a normalization layer, the scale of the weights only sets their effective learning rate.
            conv.weight *= 0.4
            conv.norm.weight *= gain
    return conv


def make_conv_tower(in_channels: int, conv_dim: int, num_convs: int, norm: str = "") -> nn.Sequential:
    """Create `num_convs` 3×3 convolutions, each with `conv_dim` output channels and a ReLU."""
    convs = [make_conv(conv_dim if index else in_channels, conv_dim, 3, norm=norm) for index in range(num_convs)]
    return nn.Sequential(*convs)


def make_output_linear(in_features: int, out_features: int) -> nn.Linear:
    """Create a linear layer whose initial output is close to zero."""
    linear = nn.Linear(in_features, out_features)
    nn.init.normal_(linear.weight, std=0.01)
    nn.init.zeros_(linear.bias)
    return linear


def _has_exact_size_ratio(large: Tensor, small: Tensor, ratio: int) -> bool:
    """The input of an exported graph is padded, so its ratios are always exact."""
    return torch.compiler.is_exporting() or all(large.shape[axis] == ratio * small.shape[axis] for axis in (2, 3))


def resize_like(source: Tensor, target: Tensor, scale_factor: float) -> Tensor:
    """Resize a feature map bilinearly to the spatial size of another.

    Args:
        source: the (B, C, H, W) feature map to resize.
        target: a feature map of the output size.
        scale_factor: the nominal ratio of the output size to the input size. If it is exact, an equivalent operator
            is used for which ONNX Runtime has a fast kernel.
    """
    if scale_factor == 0.5 and _has_exact_size_ratio(source, target, 2):
        return F.avg_pool2d(source, 2)
    if scale_factor > 1 and _has_exact_size_ratio(target, source, int(scale_factor)):
        return F.interpolate(source, scale_factor=scale_factor, mode="bilinear")
    return F.interpolate(source, size=target.shape[-2:], mode="bilinear")
