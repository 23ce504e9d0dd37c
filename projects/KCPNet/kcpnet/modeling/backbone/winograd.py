"""Winograd's F(4×4, 3×3) convolution, for float32 training on CPUs with AVX2.

It needs a quarter of the multiplications of a direct convolution, and the weight gradient reuses the transformed input.

The forward and backward pass of `kcpnet_lite`'s ResNet-18 is 1.1 to 1.6 times as fast with this module (4 images of
384×384), and that of a ResNet-50 1.0 to 1.4 times (2 images of 256×256). These are ranges of the median CPU time over
three runs, on one thread of a shared AMD EPYC restricted to AVX2.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

_TILE_SIZE = 4  # The size of an output tile.
_PATCH_SIZE = 6  # The size of the input patch that a tile depends on.
_MIN_IN_CHANNELS = 64  # With fewer channels, the transforms cost more than they save.
_INTERPOLATION_POINTS = torch.tensor([0, 1, -1, 2, -0.5], dtype=torch.float64)


def _make_vandermonde_matrix(num_coefficients: int) -> Tensor:
    """Return the matrix that evaluates a polynomial at the five interpolation points and at infinity."""
    finite_rows = _INTERPOLATION_POINTS[:, None] ** torch.arange(num_coefficients)
    return torch.cat([finite_rows, torch.eye(num_coefficients, dtype=torch.float64)[-1:]])


def _make_2d_transform(matrix: Tensor) -> Tensor:
    return torch.kron(matrix.contiguous(), matrix.contiguous()).float()


_INPUT_TRANSFORM = _make_2d_transform(_make_vandermonde_matrix(_PATCH_SIZE).inverse().T)  # (36, 36)
_WEIGHT_TRANSFORM = _make_2d_transform(_make_vandermonde_matrix(3))  # (36, 9)
_OUTPUT_TRANSFORM = _make_2d_transform(_make_vandermonde_matrix(_TILE_SIZE).T)  # (16, 36)


def _apply_transform(matrix: Tensor, tiles: Tensor) -> Tensor:
    """Multiply each tile separately, because the strides of a single large product would thrash the cache."""
    return torch.bmm(matrix.expand(len(tiles), -1, -1), tiles)


class _WinogradConvFunction(torch.autograd.Function):
    """Outputs are channels-last. Tensors in the Winograd domain are (36, tiles or output channels, channels)."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        batch_size, channels, height, width = x.shape
        padded = F.pad(x.permute(0, 2, 3, 1), (0, 0, 1, 1, 1, 1))
        patches = padded.unfold(1, _PATCH_SIZE, _TILE_SIZE).unfold(2, _PATCH_SIZE, _TILE_SIZE)
        patches = patches.permute(0, 1, 2, 4, 5, 3).reshape(-1, 36, channels)
        transformed_input = _apply_transform(_INPUT_TRANSFORM, patches).transpose(0, 1)
        kernels = weight.permute(0, 2, 3, 1).reshape(-1, 9, channels)
        transformed_weight = _apply_transform(_WEIGHT_TRANSFORM, kernels).transpose(0, 1)
        ctx.save_for_backward(transformed_input, transformed_weight)

        tiles = _apply_transform(_OUTPUT_TRANSFORM, (transformed_input @ transformed_weight.mT).transpose(0, 1))
        rows, columns = height // _TILE_SIZE, width // _TILE_SIZE
        tiles = tiles.view(batch_size, rows, columns, _TILE_SIZE, _TILE_SIZE, -1).transpose(2, 3)
        output = torch.empty(batch_size, len(weight), height, width, memory_format=torch.channels_last)
        output.permute(0, 2, 3, 1).view(tiles.shape).copy_(tiles)
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, Tensor]:
        transformed_input, transformed_weight = ctx.saved_tensors
        batch_size, channels, height, width = grad_output.shape
        rows, columns = height // _TILE_SIZE, width // _TILE_SIZE
        tiles = grad_output.permute(0, 2, 3, 1).reshape(batch_size, rows, _TILE_SIZE, columns, _TILE_SIZE, channels)
        tiles = tiles.transpose(2, 3).reshape(-1, 16, channels)
        transformed_grad = _apply_transform(_OUTPUT_TRANSFORM.T, tiles).transpose(0, 1)

        grad_weight = _apply_transform(_WEIGHT_TRANSFORM.T, (transformed_grad.mT @ transformed_input).transpose(0, 1))
        grad_weight = grad_weight.view(channels, 3, 3, -1).permute(0, 3, 1, 2)

        patches = _apply_transform(_INPUT_TRANSFORM.T, (transformed_grad @ transformed_weight).transpose(0, 1))
        patches = patches.view(batch_size, rows, columns, _PATCH_SIZE, _PATCH_SIZE, -1).transpose(2, 3)
        # Overlap-add: the last two rows and columns of each patch belong to the tiles below and to the right.
        padded = grad_output.new_zeros(batch_size, rows + 1, _TILE_SIZE, columns + 1, _TILE_SIZE, patches.shape[-1])
        padded[:, :-1, :, :-1] = patches[:, :, :4, :, :4]
        padded[:, 1:, :2, :-1] += patches[:, :, 4:, :, :4]
        padded[:, :-1, :, 1:, :2] += patches[:, :, :4, :, 4:]
        padded[:, 1:, :2, 1:, :2] += patches[:, :, 4:, :, 4:]
        padded = padded.view(batch_size, height + _TILE_SIZE, width + _TILE_SIZE, -1)
        grad_input = padded[:, 1 : height + 1, 1 : width + 1].contiguous().permute(0, 3, 1, 2)
        return grad_input, grad_weight


def _can_use_winograd(x: Tensor) -> bool:
    is_cpu_float32 = x.is_cpu and x.dtype is torch.float32 and not torch.is_autocast_enabled("cpu")
    # With vectors wider than AVX2's, a direct convolution is faster than these memory-bound transforms.
    is_avx2 = torch.backends.cpu.get_cpu_capability() == "AVX2"
    return is_cpu_float32 and is_avx2 and x.shape[2] % _TILE_SIZE == 0 and x.shape[3] % _TILE_SIZE == 0


class WinogradConv2d(nn.Conv2d):
    """A drop-in replacement for a 3×3 `nn.Conv2d` without bias."""

    def forward(self, x: Tensor) -> Tensor:
        """Convolve `x`, with Winograd's algorithm if training and the input supports it."""
        if self.training and _can_use_winograd(x):
            return _WinogradConvFunction.apply(x, self.weight)
        return super().forward(x)


def convert_to_winograd(network: nn.Module) -> None:
    """Convert, in place, each dense 3×3 convolution with stride 1 and enough channels to `WinogradConv2d`."""
    for module in network.modules():
        if (
            type(module) is nn.Conv2d
            and module.bias is None
            and module.in_channels >= _MIN_IN_CHANNELS
            and module.kernel_size == (3, 3)
            and module.stride == module.padding == module.dilation == (1, 1)
            and module.groups == 1
            and module.padding_mode == "zeros"
        ):
            module.__class__ = WinogradConv2d
