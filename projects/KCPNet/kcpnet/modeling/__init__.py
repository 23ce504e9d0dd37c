"""KCPNet's model components.

Importing this package registers them with Detectron2 and applies the patches in `detectron2_patches`.
"""

from ..config.loading import add_kcpnet_config, load_config
from .backbone import (
    BFFNet,
    ChannelAttention,
    FeatureFusion,
    ReceptiveFieldExpansion,
    TimmBackbone,
    TimmRes5Head,
    ZFNet,
    build_bff_backbone,
    build_timm_backbone,
    build_timm_fpn_backbone,
)
from .ca_net import ATTENTION_REGISTRY, CANet
from .detectron2_patches import apply_patches
from .meta_arch import AlternatingRCNN, KCPNet
from .poolers import BatchPooler
from .proposal_generator import DenseRPN, StaticRPN
from .roi_heads import KnowledgeHead, KnowledgeROIHeads, OutputLayers, QualityOutputLayers

__all__ = [
    "ATTENTION_REGISTRY",
    "AlternatingRCNN",
    "BFFNet",
    "BatchPooler",
    "CANet",
    "ChannelAttention",
    "DenseRPN",
    "FeatureFusion",
    "KCPNet",
    "KnowledgeHead",
    "KnowledgeROIHeads",
    "OutputLayers",
    "QualityOutputLayers",
    "ReceptiveFieldExpansion",
    "StaticRPN",
    "TimmBackbone",
    "TimmRes5Head",
    "ZFNet",
    "add_kcpnet_config",
    "build_bff_backbone",
    "build_timm_backbone",
    "build_timm_fpn_backbone",
    "load_config",
]

apply_patches()
