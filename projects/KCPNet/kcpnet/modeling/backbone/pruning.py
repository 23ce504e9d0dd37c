"""Structured pruning of a pretrained MobileNetV4's hidden layers, which leaves the width of every stage output."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from timm.layers import ConvNormAct
from torch import Tensor, nn

from ...errors import ConfigError


class _HiddenLayer(NamedTuple):
    """A feature map that only one convolution reads.

    Attributes:
        producers: the convolution that creates its channels, then the per-channel layers. The last is a BN layer.
        consumer: the convolution that reads it.
    """

    producers: list[Any]
    consumer: nn.Conv2d


def _iter_hidden_layers(network: Any) -> Iterator[_HiddenLayer]:
    """Yield the stem's output, the outputs of plain blocks within a stage, and the expansions of residual blocks."""
    producers = [network.conv_stem, network.bn1]
    for stage in network.blocks:
        for block in stage:
            if hasattr(block, "pw_exp"):
                parts = [part for part in (block.pw_exp, block.dw_mid) if isinstance(part, ConvNormAct)]
                yield _HiddenLayer([layer for part in parts for layer in (part.conv, part.bn)], block.pw_proj.conv)
            else:
                if producers:
                    yield _HiddenLayer(producers, block.conv)
                producers = [block.conv, block.bn1]
        producers = []


def _keep_output_channels(layer: Any, indices: Tensor) -> None:
    for tensor in (*layer.parameters(recurse=False), *layer.buffers(recurse=False)):
        if tensor.ndim:
            tensor.data = tensor.data[indices]
    if not isinstance(layer, nn.Conv2d):
        layer.num_features = len(indices)
        return
    layer.out_channels = len(indices)
    if layer.groups > 1:
        layer.in_channels = layer.groups = len(indices)


@torch.no_grad()
def prune_hidden_layers(network: Any, channel_counts: Sequence[int]) -> None:
    """Keep, in place, the `channel_counts[i]` channels of hidden layer i that contribute most to the next layer.

    Args:
        network: a timm MobileNetV4 feature extractor.
        channel_counts: the value of MODEL.TIMM.HIDDEN_CHANNELS.

    Raises:
        ConfigError: if `network` has another architecture, or `channel_counts` does not match its hidden layers.
    """
    try:
        layers = list(_iter_hidden_layers(network))
    except AttributeError as error:
        raise ConfigError("MODEL.TIMM.HIDDEN_CHANNELS requires a convolutional MobileNetV4 backbone") from error
    widths = [layer.consumer.in_channels for layer in layers]
    if len(channel_counts) != len(widths) or not all(
        0 < count <= width for count, width in zip(channel_counts, widths, strict=True)
    ):
        raise ConfigError(f"MODEL.TIMM.HIDDEN_CHANNELS {channel_counts} must have positive values up to {widths}")
    for (producers, consumer), count in zip(layers, channel_counts, strict=True):
        # A BN layer's scale is the standard deviation of its output.
        importance = producers[-1].weight.abs() * consumer.weight.square().sum(dim=(0, 2, 3)).sqrt()
        indices = importance.topk(count).indices.sort().values
        for layer in producers:
            _keep_output_channels(layer, indices)
        consumer.weight.data, consumer.in_channels = consumer.weight.data[:, indices].contiguous(), count
