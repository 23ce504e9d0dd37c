"""Faster R-CNN with four-stage alternating training."""

import copy
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from detectron2.modeling import META_ARCH_REGISTRY
from detectron2.structures import ImageList, Instances
from detectron2.utils.events import get_event_storage
from torch import Tensor

from ...errors import ConfigError
from .rcnn import KCPNet


def get_stage_end_iters(cfg: CfgNode) -> list[int]:
    """Return the iteration at which each of SOLVER.STAGES ends."""
    lengths = cfg.SOLVER.STAGES
    if not lengths or min(lengths) <= 0:
        raise ConfigError(f"SOLVER.STAGES must be a list of positive relative lengths, not {lengths}")
    return [round(cfg.SOLVER.MAX_ITER * end / sum(lengths)) for end in accumulate(lengths)]


@META_ARCH_REGISTRY.register()
class AlternatingRCNN(KCPNet):
    """Trains the RPN and the detector in alternation.

    1. Train the RPN with a separate copy of the backbone.
    2. Train the backbone, from its initial weights, and the RoI heads on the proposals of that RPN.
    3. Train the RPN on the frozen backbone.
    4. Train the RoI heads on the new proposals.

    The stage depends only on the iteration, so training can resume at any point. Frozen modules get no gradient.
    """

    @configurable
    def __init__(self, *, stage_end_iters: Sequence[int], **kwargs: Any) -> None:
        """Build the model and the RPN's copy of the backbone.

        Args:
            stage_end_iters: the iteration at which each of the four stages ends.
            **kwargs: the arguments of `KCPNet`.
        """
        super().__init__(**kwargs)
        if len(stage_end_iters) != 4 or self.attention is not None:
            raise ConfigError("AlternatingRCNN needs four SOLVER.STAGES and MODEL.ATTENTION.ENABLED False")
        self.stage_end_iters = stage_end_iters
        self.proposal_backbone = copy.deepcopy(self.backbone)

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        """Return the constructor arguments for `cfg`."""
        return super().from_config(cfg) | {"stage_end_iters": get_stage_end_iters(cfg)}

    def compute_losses(
        self, images: ImageList, targets: list[Instances], **roi_heads_kwargs: Any
    ) -> tuple[list[Instances], dict[str, Tensor]]:
        """Compute the losses of the current stage only. See `KCPNet.compute_losses`."""
        storage = get_event_storage()
        stage = min(bisect_right(self.stage_end_iters, storage.iter), 3) + 1
        storage.put_scalar("stage", stage, smoothing_hint=False)
        # A frozen backbone must not update its normalization statistics either.
        self.proposal_backbone.train(stage == 1)
        self.backbone.train(stage == 2)

        is_rpn_stage = stage in (1, 3)
        with torch.set_grad_enabled(stage == 1):
            features = (self.proposal_backbone if stage <= 2 else self.backbone)(images.tensor)
        with torch.set_grad_enabled(is_rpn_stage):
            proposals, proposal_losses = self.proposal_generator(images, features, targets)
        if is_rpn_stage:
            return proposals, proposal_losses
        if stage == 2:
            features = self.backbone(images.tensor)
        _, detector_losses = self.roi_heads(images, features, proposals, targets, **roi_heads_kwargs)
        return proposals, detector_losses
