"""A copy of a model for inference, with BatchNorm folded into the convolutions."""

import copy
from itertools import chain, pairwise
from typing import Any

import torch
from detectron2.layers import Conv2d, FrozenBatchNorm2d
from timm.layers import BatchNormAct2d
from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_weights

from .backbone.depthwise import FloatDepthwiseConv2d
from .backbone.timm_backbone import FrozenBatchNormAct2d
from .backbone.winograd import WinogradConv2d

_PLAIN_CONV_TYPES = (nn.Conv2d, FloatDepthwiseConv2d, WinogradConv2d)
_BATCH_NORM_TYPES = (nn.BatchNorm2d, nn.SyncBatchNorm, FrozenBatchNorm2d, BatchNormAct2d, FrozenBatchNormAct2d)


def _fold_into(conv: Any, norm: Any) -> nn.Module:
    """Fold `norm` into `conv` in place, and return the layers of `norm` that remain."""
    conv.weight, conv.bias = fuse_conv_bn_weights(
        conv.weight, conv.bias, norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
    )
    if isinstance(norm, BatchNormAct2d):
        return norm.act
    return norm.after if isinstance(norm, FrozenBatchNormAct2d) else nn.Identity()


def fold_batch_norm(model: nn.Module) -> None:
    """Fold, in place, each BatchNorm layer that follows a convolution.

    That is the `norm` of a Detectron2 convolution, the next layer of a `Sequential`, or timm's "bn*" after "conv*".
    """
    for module in list(model.modules()):
        if isinstance(module, Conv2d) and type(module.norm) in _BATCH_NORM_TYPES:
            module.norm = _fold_into(module, module.norm)
        for (conv_name, conv), (norm_name, norm) in pairwise(list(module.named_children())):
            # Other subclasses may transform their weights or apply an activation.
            is_plain_conv = type(conv) in _PLAIN_CONV_TYPES
            has_timm_names = conv_name.startswith("conv") and norm_name.startswith("bn")
            is_consecutive = has_timm_names or type(module) is nn.Sequential
            if is_plain_conv and is_consecutive and type(norm) in _BATCH_NORM_TYPES:
                setattr(module, norm_name, _fold_into(conv, norm))


@torch.no_grad()
def copy_for_inference(model: Any, dtype: torch.dtype) -> Any:
    """Return a channels-last copy of an R-CNN with folded BatchNorm.

    Args:
        model: a `GeneralizedRCNN` in evaluation mode.
        dtype: the type of the backbone, the attention module and the RPN head. Unlike autocast, a conversion keeps
            their resized feature maps in float16. Any remaining BatchNorm statistics stay in float32.
    """
    model = copy.deepcopy(model).requires_grad_(False)
    fold_batch_norm(model)
    dense_parts = [model.backbone, getattr(model, "attention", None), model.proposal_generator.rpn_head]
    for module in nn.ModuleList(part for part in dense_parts if part is not None).modules():
        if not isinstance(module, _BATCH_NORM_TYPES):
            for tensor in chain(module.parameters(recurse=False), module.buffers(recurse=False)):
                if tensor.is_floating_point():
                    tensor.data = tensor.to(dtype)
    return model.to(memory_format=torch.channels_last)
