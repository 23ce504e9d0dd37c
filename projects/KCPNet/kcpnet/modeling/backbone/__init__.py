"""Backbones: timm networks, ZFNet and the BFF-Net neck."""

from .bff_net import BFFNet, ChannelAttention, FeatureFusion, ReceptiveFieldExpansion, build_bff_backbone
from .timm_backbone import TimmBackbone, TimmRes5Head, build_timm_backbone, build_timm_fpn_backbone
from .zfnet import ZFNet

__all__ = [
    "BFFNet",
    "ChannelAttention",
    "FeatureFusion",
    "ReceptiveFieldExpansion",
    "TimmBackbone",
    "TimmRes5Head",
    "ZFNet",
    "build_bff_backbone",
    "build_timm_backbone",
    "build_timm_fpn_backbone",
]
