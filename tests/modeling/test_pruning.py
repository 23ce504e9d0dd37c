"""Pruning the hidden layers of a MobileNetV4."""

import copy

import pytest
import timm
import torch

from kcpnet.errors import ConfigError
from kcpnet.modeling.backbone.pruning import prune_hidden_layers

WIDTHS = [32, 32, 96, 192, 192]


def create_network():
    torch.manual_seed(0)
    network = timm.create_model("mobilenetv4_conv_small", features_only=True, out_indices=[1, 2, 3])
    network.blocks = torch.nn.Sequential(*(stage[:2] for stage in network.blocks[:3]))
    return network.eval()


def test_removing_channels_that_are_always_zero_preserves_the_outputs():
    network = create_network()
    first_stage, second_stage, residual_stage = network.blocks
    norms = [network.bn1, first_stage[0].bn1, second_stage[0].bn1, *(block.dw_mid.bn for block in residual_stage)]
    with torch.no_grad():
        for norm in norms:
            norm.running_mean.normal_(std=0.1)
            norm.weight[torch.randperm(norm.num_features)[::2]] = 0
    pruned, images = copy.deepcopy(network), torch.randn(1, 3, 64, 64)
    prune_hidden_layers(pruned, [width // 2 for width in WIDTHS])
    assert pruned.conv_stem.weight.shape[0] == 16 and pruned.blocks[2][1].dw_mid.conv.groups == 96
    assert network(images)[-1].std() > 0.01
    torch.testing.assert_close(pruned(images), network(images), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("channel_counts", [[16], [0, *WIDTHS[1:]], [64, *WIDTHS[1:]]])
def test_invalid_channel_counts_are_reported_with_the_widths(channel_counts):
    with pytest.raises(ConfigError, match=r"HIDDEN_CHANNELS .* up to \[32, 32, 96, 192, 192\]"):
        prune_hidden_layers(create_network(), channel_counts)


def test_another_architecture_is_rejected():
    with pytest.raises(ConfigError, match="requires a convolutional MobileNetV4"):
        prune_hidden_layers(timm.create_model("resnet18", features_only=True), [16])
