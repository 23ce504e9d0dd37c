"""The optimizer, the learning rate schedule, gradient clipping and mixed precision."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from detectron2 import solver
from detectron2.config import CfgNode
from fvcore.common.param_scheduler import CompositeParamScheduler
from torch import Tensor, nn

from ..errors import ConfigError
from ..modeling import TimmBackbone
from ..modeling.meta_arch.alternating_rcnn import get_stage_end_iters
from .muon import Muon


def _split_pretrained_groups(
    solver_cfg: CfgNode, model: nn.Module, param_groups: list[dict[str, Any]]
) -> list[dict[str, Any]]:
    """Move the parameters of timm backbones to separate groups, and apply SOLVER.PRETRAINED_LR_FACTOR to those."""
    backbones = [module for module in model.modules() if isinstance(module, TimmBackbone)]
    pretrained = {parameter for backbone in backbones for parameter in backbone.parameters()}
    split_groups = []
    for is_pretrained, lr_factor in ((False, 1), (True, solver_cfg.PRETRAINED_LR_FACTOR)):
        for group in param_groups:
            if parameters := [parameter for parameter in group["params"] if (parameter in pretrained) == is_pretrained]:
                lr = lr_factor * group.get("lr", solver_cfg.BASE_LR)
                split_groups.append(group | {"params": parameters, "lr": lr})
    return split_groups


def build_optimizer(cfg: CfgNode, model: nn.Module) -> torch.optim.Optimizer:
    """Build SOLVER.OPTIMIZER with Detectron2's parameter groups. It does not clip gradients; see `clip_gradients`."""
    solver_cfg = cfg.SOLVER
    lr, weight_decay = solver_cfg.BASE_LR, solver_cfg.WEIGHT_DECAY
    param_groups = solver.get_default_optimizer_params(
        model,
        base_lr=lr,
        weight_decay_norm=solver_cfg.WEIGHT_DECAY_NORM,
        bias_lr_factor=solver_cfg.BIAS_LR_FACTOR,
        weight_decay_bias=solver_cfg.WEIGHT_DECAY_BIAS,
    )
    if solver_cfg.PRETRAINED_LR_FACTOR != 1:
        param_groups = _split_pretrained_groups(solver_cfg, model, param_groups)
    if solver_cfg.OPTIMIZER == "AdamW":
        return torch.optim.AdamW(param_groups, lr, weight_decay=weight_decay, fused=True)
    if solver_cfg.OPTIMIZER == "Muon":
        dtype = torch.bfloat16 if get_autocast_dtype(cfg) is torch.bfloat16 else torch.float32
        return Muon(param_groups, lr, weight_decay, dtype)
    if solver_cfg.OPTIMIZER == "SGD":
        return torch.optim.SGD(
            param_groups, lr, solver_cfg.MOMENTUM, weight_decay=weight_decay, nesterov=solver_cfg.NESTEROV
        )
    raise ConfigError(f"SOLVER.OPTIMIZER must be SGD, AdamW or Muon, not {solver_cfg.OPTIMIZER!r}")


def build_scheduler(cfg: CfgNode, optimizer: torch.optim.Optimizer) -> solver.LRMultiplier:
    """Build Detectron2's learning rate schedule, rescaled to run once within each of SOLVER.STAGES."""
    scheduler = solver.build_lr_scheduler(cfg, optimizer)
    stage_count = len(cfg.SOLVER.STAGES)
    if stage_count == 1:
        return scheduler
    lengths = [(end - start) / cfg.SOLVER.MAX_ITER for start, end in pairwise([0, *get_stage_end_iters(cfg)])]
    multiplier = CompositeParamScheduler([scheduler._multiplier] * stage_count, lengths, ["rescaled"] * stage_count)
    return solver.LRMultiplier(optimizer, multiplier, cfg.SOLVER.MAX_ITER)


def clip_gradients(clip_cfg: CfgNode, parameters: Sequence[Tensor]) -> None:
    """Clip gradients in place.

    Args:
        clip_cfg: SOLVER.CLIP_GRADIENTS. Its CLIP_TYPE is Detectron2's "value" or per-parameter "norm", or
            "full_model" for one norm over all parameters.
        parameters: the parameters whose gradients are clipped.
    """
    if clip_cfg.CLIP_TYPE == "value":
        nn.utils.clip_grad_value_(parameters, clip_cfg.CLIP_VALUE)
    elif clip_cfg.CLIP_TYPE == "full_model":
        nn.utils.clip_grad_norm_(parameters, clip_cfg.CLIP_VALUE, clip_cfg.NORM_TYPE)
    elif clip_cfg.CLIP_TYPE == "norm":
        # Calling `clip_grad_norm_` would launch several kernels per parameter.
        gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
        norms = torch.stack(torch._foreach_norm(gradients, clip_cfg.NORM_TYPE))
        torch._foreach_mul_(gradients, (clip_cfg.CLIP_VALUE / (norms + 1e-6)).clamp(max=1).unbind())
    else:
        raise ConfigError(
            f"SOLVER.CLIP_GRADIENTS.CLIP_TYPE must be value, norm or full_model, not {clip_cfg.CLIP_TYPE!r}"
        )


def get_autocast_dtype(cfg: CfgNode) -> torch.dtype | None:
    """Return the mixed-precision dtype, or None for float32. "auto" selects one that the device supports natively."""
    dtype_name = cfg.SOLVER.AMP.DTYPE
    if dtype_name not in ("auto", "bfloat16", "float16"):
        raise ConfigError(f"SOLVER.AMP.DTYPE must be auto, bfloat16 or float16, not {dtype_name!r}")
    if not cfg.SOLVER.AMP.ENABLED:
        return None
    if dtype_name != "auto":
        return getattr(torch, dtype_name)
    if torch.device(cfg.MODEL.DEVICE).type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    return torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else None
