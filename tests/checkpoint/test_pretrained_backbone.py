"""Tests of loading and freezing the pretrained weights of timm backbones."""

import logging

import pytest
import safetensors.torch
import timm
import torch
from detectron2.layers import ShapeSpec
from tiny import make_config

from kcpnet.errors import ModelError
from kcpnet.modeling import build_timm_backbone

TIMM_MODELS = ["resnet18", "efficientnet_b0", "regnety_002", "densenet121", "mobilenetv3_small_050", "resnetv2_50"]


@pytest.fixture
def mobilenet_state_dict():
    """The state dict of the default config's backbone, with all layers, as timm publishes it."""
    torch.manual_seed(1)
    return timm.create_model(make_config("kcpnet_nano").MODEL.TIMM.NAME).state_dict()


def build_pretrained_backbone(state_dict, directory, channels=3):
    path = directory / "backbone.safetensors"
    safetensors.torch.save_file(state_dict, path)
    cfg = make_config("kcpnet_nano", "MODEL.TIMM.PRETRAINED", "True", "MODEL.TIMM.WEIGHTS", str(path))
    return build_timm_backbone(cfg, ShapeSpec(channels=channels))


@pytest.mark.parametrize("name", TIMM_MODELS)
@torch.no_grad()
def test_frozen_bn_matches_bn_in_eval_mode(name, monkeypatch):
    original_create_model = timm.create_model

    def create_model_with_random_bn(*args, **kwargs):
        torch.manual_seed(0)
        network = original_create_model(*args, **kwargs)
        for layer in network.modules():
            if isinstance(layer, torch.nn.BatchNorm2d):
                for tensor in (layer.weight, layer.bias, layer.running_mean, layer.running_var):
                    tensor.uniform_(0.5, 1)
        return network

    monkeypatch.setattr(timm, "create_model", create_model_with_random_bn)
    shape, images = ShapeSpec(channels=3), torch.randn(1, 3, 64, 64)
    frozen, unfrozen = (
        build_timm_backbone(make_config("kcpnet_r50", "MODEL.TIMM.NAME", name, "MODEL.TIMM.FROZEN_BN", flag), shape)
        for flag in ("True", "False")
    )
    assert not any(isinstance(layer, torch.nn.BatchNorm2d) for layer in frozen.modules())
    torch.testing.assert_close(frozen.train()(images), unfrozen.eval()(images), rtol=1e-3, atol=1e-3)


@torch.no_grad()
def test_frozen_stage_does_not_update_bn_statistics():
    backbone = build_timm_backbone(make_config("kcpnet_lite", "MODEL.BACKBONE.FREEZE_AT", "2"), ShapeSpec(channels=3))
    images = torch.randn(2, 3, 64, 64)
    before = backbone.eval()(images)
    backbone.train()(images + 1)
    after = backbone.eval()(images)
    assert torch.equal(before["res2"], after["res2"])
    assert not torch.equal(before["res3"], after["res3"])


def test_default_backbone_loads_without_warning(mobilenet_state_dict, tmp_path, caplog):
    with caplog.at_level(logging.WARNING):
        network = build_pretrained_backbone(mobilenet_state_dict, tmp_path).network
    assert not caplog.records
    assert torch.equal(network.conv_stem.weight, mobilenet_state_dict["conv_stem.weight"])


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("prefix", ["classifier", "conv_stem"])
def test_incomplete_timm_weights_are_rejected(mobilenet_state_dict, tmp_path, prefix, channels):
    incomplete = {name: tensor for name, tensor in mobilenet_state_dict.items() if name.startswith(prefix)}
    with pytest.raises(ModelError, match=r"cannot load the backbone .* from .*backbone\.safetensors"):
        build_pretrained_backbone(incomplete, tmp_path, channels)
