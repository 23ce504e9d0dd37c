"""CA-Net: spatial attention that is supervised with masks of ships and of their context."""

from collections.abc import Sequence
from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from detectron2.structures import Instances
from detectron2.utils.registry import Registry
from torch import Tensor, nn
from torch.nn import functional as F

from ..errors import ConfigError
from .box_ops import IGNORE_LABEL, PaddedTargets, image_sizes_to_tensor, scale_boxes
from .layers import make_conv_tower, resize_like

ATTENTION_REGISTRY = Registry("ATTENTION")
ATTENTION_REGISTRY.__doc__ = """
Registry for attention modules, which run between the backbone and the RPN.

The registered object is called as `obj(cfg, input_shape)` and returns a module. That module is called as
`module(features, targets)` and returns the new features and a dict of losses.
"""


def build_mask_targets(
    targets: PaddedTargets, image_sizes: Tensor, box_scale: float, stride: int, feature_size: Sequence[int]
) -> Tensor:
    """Rasterize ground-truth boxes into segmentation labels for one feature map.

    Args:
        targets: the ground truth of the batch.
        image_sizes: (B, 2) height and width of each image before padding.
        box_scale: the factor by which each box is scaled about its center.
        stride: the stride of the feature map.
        feature_size: its size (H, W).

    Returns:
        int64 (B, H, W) labels: 1 if the cell's center is inside a scaled box or the cell contains a box's center,
        `IGNORE_LABEL` in the padding, and 0 elsewhere.
    """
    boxes = scale_boxes(targets.boxes, box_scale) / stride
    # A box is separable, so rows and columns are tested independently and combined by a matrix product.
    in_box, in_image = [], []
    for axis, cell_count, image_extent in zip((1, 0), feature_size, image_sizes.unbind(dim=1), strict=True):
        index = torch.arange(cell_count, device=boxes.device)
        low, high = boxes[..., axis, None], boxes[..., axis + 2, None]
        is_covered = ((low <= index + 0.5) & (index + 0.5 <= high)) | (((low + high) / 2).floor() == index)
        in_box.append((is_covered & (targets.classes != IGNORE_LABEL)[..., None]).float())
        in_image.append(index * stride < image_extent[:, None])
    foreground = in_box[0].mT @ in_box[1] > 0
    return torch.where(in_image[0][:, :, None] & in_image[1][:, None], foreground.long(), IGNORE_LABEL)


@ATTENTION_REGISTRY.register()
class CANet(nn.Module):
    """Rescales each feature map P with predicted masks: P' = P · (1 + Σ weight_i · mask_i)."""

    @configurable
    def __init__(
        self,
        input_shape: dict[str, ShapeSpec],
        *,
        in_features: Sequence[str],
        mask_scales: Sequence[float] = (1.0, 2.0),
        mask_weights: Sequence[float] = (0.5, 0.5),
        shortcut: bool = True,
        num_convs: int = 5,
        conv_dim: int = 256,
        norm: str = "",
        loss_weight: float = 1.0,
    ) -> None:
        """Build the mask predictor.

        Args:
            input_shape: the shapes of all backbone outputs.
            in_features: the feature maps to predict masks for, with shared weights. Every other feature map uses the
                resized masks of the first.
            mask_scales: for each mask, the factor by which the ground-truth boxes are scaled to form its target.
            mask_weights: the weight of each mask in the sum.
            shortcut: whether the sum includes the constant 1.
            num_convs: the number of 3×3 convolutions before the predictor.
            conv_dim: their number of output channels.
            norm: their normalization, as in Detectron2's `get_norm`.
            loss_weight: the weight of each mask loss.
        """
        super().__init__()
        if len(mask_scales) != len(mask_weights):
            raise ConfigError("MODEL.ATTENTION.MASK_SCALES and MASK_WEIGHTS must have the same length")
        self.strides = {name: input_shape[name].stride for name in in_features}
        self.scale_factors = {name: self.strides[in_features[0]] / shape.stride for name, shape in input_shape.items()}
        self.mask_scales = mask_scales
        self.mask_weights = mask_weights
        self.shortcut = shortcut
        self.loss_weight = loss_weight
        self.tower = make_conv_tower(input_shape[in_features[0]].channels, conv_dim, num_convs, norm)
        self.predictor = nn.Conv2d(conv_dim, 2 * len(mask_scales), 3, padding=1)
        nn.init.normal_(self.predictor.weight, std=0.01)
        assert self.predictor.bias is not None
        with torch.no_grad():  # Nearly all cells are background, so the initial bias favors that class.
            self.predictor.bias.copy_(torch.tensor([1.5, -1.5]).repeat(len(mask_scales)))

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: dict[str, ShapeSpec]) -> dict[str, Any]:
        """Return the constructor arguments for MODEL.ATTENTION."""
        attention_cfg = cfg.MODEL.ATTENTION
        return {
            "input_shape": input_shape,
            "in_features": cfg.MODEL.RPN.IN_FEATURES,
            "mask_scales": attention_cfg.MASK_SCALES,
            "mask_weights": attention_cfg.MASK_WEIGHTS,
            "shortcut": attention_cfg.SHORTCUT,
            "num_convs": attention_cfg.NUM_CONV,
            "conv_dim": attention_cfg.CONV_DIM,
            "norm": attention_cfg.NORM,
            "loss_weight": attention_cfg.LOSS_WEIGHT,
        }

    def predict_mask_logits(self, feature: Tensor) -> tuple[Tensor, ...]:
        """Return (B, 2, H, W) background and foreground logits for each mask, given a (B, C, H, W) feature map."""
        return self.predictor(self.tower(feature)).float().split(2, dim=1)

    def forward(
        self, features: dict[str, Tensor], targets: list[Instances] | None = None
    ) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """Apply the attention to every feature map.

        Args:
            features: (B, C, H, W) feature maps by name.
            targets: the ground truth of each image, with `gt_boxes` and `gt_classes`.

        Returns:
            The rescaled feature maps, and the losses `loss_mask1`, `loss_mask2`, ... (empty without `targets`).
        """
        logits = {name: self.predict_mask_logits(features[name]) for name in self.strides}
        gains = {name: self._compute_gain(mask_logits) for name, mask_logits in logits.items()}
        first_gain = next(iter(gains.values()))
        for name, feature in features.items():
            if name not in gains:
                gains[name] = resize_like(first_gain, feature, self.scale_factors[name])
        outputs = {name: feature * gains[name].to(feature.dtype) for name, feature in features.items()}
        return outputs, {} if targets is None else self._compute_losses(logits, targets)

    def _compute_gain(self, mask_logits: Sequence[Tensor]) -> Tensor:
        # The sigmoid of the difference equals the foreground probability of the two-class softmax.
        masks = [(logits[:, 1:] - logits[:, :1]).sigmoid() for logits in mask_logits]
        weighted = [weight * mask for weight, mask in zip(self.mask_weights, masks, strict=True)]
        return torch.stack(weighted).sum(dim=0) + float(self.shortcut)

    def _compute_losses(self, logits: dict[str, tuple[Tensor, ...]], targets: list[Instances]) -> dict[str, Tensor]:
        padded_targets = PaddedTargets.from_instances(targets)
        image_sizes = image_sizes_to_tensor([target.image_size for target in targets], padded_targets.boxes.device)
        losses = {}
        for index, box_scale in enumerate(self.mask_scales):
            level_losses = []
            for name, stride in self.strides.items():
                mask_logits = logits[name][index]
                labels = build_mask_targets(padded_targets, image_sizes, box_scale, stride, mask_logits.shape[2:])
                level_losses.append(F.cross_entropy(mask_logits, labels, ignore_index=IGNORE_LABEL))
            losses[f"loss_mask{index + 1}"] = self.loss_weight * torch.stack(level_losses).mean()
        return losses
