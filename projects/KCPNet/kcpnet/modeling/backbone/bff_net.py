"""BFF-Net: a neck that fuses backbone stages into one stride-8 feature map with a large receptive field.

C2, C3 and C4 are the backbone outputs of stride 4, 8 and 16.
"""

import math
from collections.abc import Sequence

import torch
from detectron2.config import CfgNode
from detectron2.layers import ASPP, ShapeSpec
from detectron2.modeling import BACKBONE_REGISTRY, Backbone
from torch import Tensor, nn
from torch.nn import functional as F

from ...errors import ConfigError
from ..layers import make_conv, resize_like
from ..roi_heads.pooled_backbone_feature import LAST_STAGE_FEATURE
from .dilated import convert_to_channel_padded

# Randomly initialized branches start with a small output, so that they do not dominate the pretrained features.
_NEW_BRANCH_GAIN = 0.25


class ChannelAttention(nn.Module):
    """The channel attention of CBAM, with global or local pooling."""

    def __init__(self, channels: int, reduction: int = 8, window: int = 0) -> None:
        """Build the shared MLP.

        Args:
            channels: the number of input and output channels.
            reduction: the ratio of `channels` to the MLP's hidden width.
            window: the size of the pooling window in cells, rounded up to 3×3 blocks, or 0 for global pooling. With
                a window, the output is the same on a training crop, a whole image and a tile of a scene.
        """
        super().__init__()
        hidden_channels = max(channels // reduction, 1)
        self.mlp = nn.Sequential(
            make_conv(channels, hidden_channels, 1), make_conv(hidden_channels, channels, 1, relu=False, gain=0.01)
        )
        self.block_size = math.ceil(window / 3)

    def forward(self, x: Tensor) -> Tensor:
        """Rescale the channels of a (B, C, H, W) feature map."""
        if not self.block_size:
            return x * self._compute_gate(x.mean(dim=(2, 3), keepdim=True), x.amax(dim=(2, 3), keepdim=True))
        has_partial_blocks = not torch.compiler.is_exporting() and any(size % self.block_size for size in x.shape[2:])
        block_means = F.avg_pool2d(x, self.block_size, ceil_mode=has_partial_blocks)
        average = F.avg_pool2d(block_means, 3, 1, 1, count_include_pad=False)
        block_maxima = F.max_pool2d(x, self.block_size, ceil_mode=has_partial_blocks)
        maximum = F.max_pool2d(block_maxima, 3, 1, 1)
        gate = F.interpolate(self._compute_gate(average, maximum), scale_factor=self.block_size, mode="bilinear")
        return x * (gate[..., : x.shape[2], : x.shape[3]] if has_partial_blocks else gate)

    def _compute_gate(self, average: Tensor, maximum: Tensor) -> Tensor:
        return torch.sigmoid(self.mlp(average) + self.mlp(maximum))


class FeatureFusion(nn.Module):
    """The feature fusion module (FFM): conv(up(C4)) + CA(C3) + CA(conv(down(C2))), with channel attention CA."""

    def __init__(
        self, in_channels: Sequence[int], *, width: int = 0, reduction: int = 8, window: int = 0, norm: str = ""
    ) -> None:
        """Build the projections and the attention modules.

        Args:
            in_channels: the channels of C2, C3, C4 and any deeper stages, which are fused in the same way as C4.
            width: the number of output channels, or 0 for that of C3.
            reduction: see `ChannelAttention`.
            window: see `ChannelAttention`.
            norm: the normalization of the projections, as in Detectron2's `get_norm`.
        """
        super().__init__()
        c2_channels, c3_channels, c4_channels, *deeper_channels = in_channels
        self.out_channels = width or c3_channels

        def make_projection(channels: int) -> nn.Module:
            return make_conv(channels, self.out_channels, 1, norm=norm, relu=False, gain=_NEW_BRANCH_GAIN)

        self.project_c3 = make_conv(c3_channels, width, 1, norm=norm, relu=False) if width else nn.Identity()
        self.project_deeper = nn.ModuleList(map(make_projection, deeper_channels))
        self.project_c2 = make_projection(c2_channels)
        self.project_c4 = make_projection(c4_channels)
        self.attend_c2 = ChannelAttention(self.out_channels, reduction, window)
        self.attend_c3 = ChannelAttention(self.out_channels, reduction, window)

    def forward(self, c2: Tensor, c3: Tensor, c4: Tensor, *deeper_stages: Tensor) -> Tensor:
        """Fuse the stages into one feature map with the spatial size of `c3`."""
        # A 1×1 convolution commutes with upsampling, and costs a quarter as much before it.
        semantic = self.project_c4(c4)
        for depth, (projection, stage) in enumerate(zip(self.project_deeper, deeper_stages, strict=True), 1):
            semantic = semantic + resize_like(projection(stage), c4, 2**depth)
        detail = self.attend_c2(self.project_c2(resize_like(c2, c3, 0.5)))
        return resize_like(semantic, c3, 2) + self.attend_c3(self.project_c3(c3)) + detail


class ReceptiveFieldExpansion(nn.Module):
    """The receptive field expansion module (RFEM): densely connected dilated convolutions."""

    def __init__(
        self,
        in_channels: int,
        *,
        dilations: Sequence[int] = (2, 4, 8),
        widths: Sequence[int] = (256, 128, 128),
        norm: str = "",
    ) -> None:
        """Build one branch per dilation rate. Each branch after the first starts with a 1×1 bottleneck.

        Args:
            in_channels: the number of input channels.
            dilations: the dilation rate of each branch.
            widths: the number of output channels of each branch.
            norm: the normalization, as in Detectron2's `get_norm`.
        """
        super().__init__()
        self.branches = nn.ModuleList()
        self.out_channels = in_channels
        for dilation, width in zip(dilations, widths, strict=True):
            bottleneck = [make_conv(self.out_channels, width, 1, norm=norm)] if self.branches else []
            channels = width if bottleneck else in_channels
            dilated_conv = make_conv(channels, width, 3, dilation=dilation, norm=norm, gain=_NEW_BRANCH_GAIN)
            self.branches.append(nn.Sequential(*bottleneck, dilated_conv))
            self.out_channels += width

    def forward(self, x: Tensor) -> Tensor:
        """Return the outputs of all branches and `x`, concatenated to (B, out_channels, H, W)."""
        for branch in self.branches:
            x = torch.cat([branch(x), x], dim=1)
        return x


class FinePath(nn.Module):
    """A top-down path to the resolution of C2, for localizing boxes that are only a few pixels wide."""

    def __init__(self, c2_channels: int, bff_channels: int, out_channels: int, norm: str = "") -> None:
        super().__init__()
        self.out_channels = out_channels
        self.lateral = make_conv(c2_channels, out_channels, 1, norm=norm, relu=False)
        self.top_down = make_conv(bff_channels, out_channels, 1, norm=norm, relu=False)

    def forward(self, c2: Tensor, bff: Tensor) -> Tensor:
        """Merge `c2` with the upsampled stride-8 feature map `bff`."""
        return F.relu(self.lateral(c2) + resize_like(self.top_down(bff), c2, 2))


class BFFNet(Backbone):
    """A bottom-up network followed by feature fusion and receptive field expansion."""

    def __init__(
        self,
        bottom_up: Backbone,
        in_features: Sequence[str],
        *,
        fusion: nn.Module,
        expansion: nn.Module,
        out_channels: int,
        fine_path: FinePath | None = None,
        output_last_stage: bool = False,
    ) -> None:
        """Assemble the backbone. Its main output is named "bff".

        Args:
            bottom_up: any Detectron2 backbone.
            in_features: three or more of its outputs, each with twice the stride of the previous one.
            fusion: merges those outputs, as `FeatureFusion` does.
            expansion: runs on the merged feature map, as `ReceptiveFieldExpansion` does.
            out_channels: the number of output channels of `expansion`.
            fine_path: computes a second output, "fine", at the stride of the first input.
            output_last_stage: whether to also output the last input unchanged, for `PooledBackboneFeature`.
        """
        super().__init__()
        self.bottom_up = bottom_up
        self.in_features = in_features
        self.fusion = fusion
        self.expansion = expansion
        self.fine_path = fine_path
        convert_to_channel_padded(self)
        c2, c3, *_, last_stage = (bottom_up.output_shape()[name] for name in in_features)
        # Translating an image by a multiple of this translates every feature map by whole cells and attention blocks.
        block_strides = [
            module.block_size * c3.stride for module in fusion.modules() if isinstance(module, ChannelAttention)
        ]
        divisors = filter(None, [bottom_up.size_divisibility, *block_strides])
        self._size_divisibility = math.lcm(last_stage.stride, *divisors)
        self._output_shapes = {"bff": ShapeSpec(channels=out_channels, stride=c3.stride)}
        if fine_path is not None:
            self._output_shapes["fine"] = ShapeSpec(channels=fine_path.out_channels, stride=c2.stride)
        if output_last_stage:
            self._output_shapes[LAST_STAGE_FEATURE] = last_stage

    @property
    def size_divisibility(self) -> int:
        """The multiple to which the input height and width are padded."""
        return self._size_divisibility

    def output_shape(self) -> dict[str, ShapeSpec]:
        """Return the channels and stride of each output."""
        return self._output_shapes

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        """Return the feature maps of normalized (B, C, H, W) images by name."""
        stages = self.bottom_up(images)
        c2, *deeper_stages = (stages[name] for name in self.in_features)
        outputs = {"bff": self.expansion(self.fusion(c2, *deeper_stages))}
        if self.fine_path is not None:
            outputs["fine"] = self.fine_path(c2, outputs["bff"])
        if LAST_STAGE_FEATURE in self._output_shapes:
            outputs[LAST_STAGE_FEATURE] = deeper_stages[-1]
        return outputs


def _build_expansion(bff_cfg: CfgNode, channels: int) -> nn.Module:
    layers: list[nn.Module] = []
    if bff_cfg.EXPANSION == "RFEM":
        rfem = ReceptiveFieldExpansion(channels, dilations=bff_cfg.DILATIONS, widths=bff_cfg.WIDTHS, norm=bff_cfg.NORM)
        layers.append(rfem)
        channels = rfem.out_channels
    elif bff_cfg.EXPANSION == "ASPP":
        layers.append(ASPP(channels, bff_cfg.WIDTHS[0], bff_cfg.DILATIONS, norm=bff_cfg.NORM, activation=F.relu))
        channels = bff_cfg.WIDTHS[0]
    elif bff_cfg.EXPANSION != "none":
        raise ConfigError(f"MODEL.BFF.EXPANSION must be RFEM, ASPP or none, not {bff_cfg.EXPANSION!r}")
    if channels != bff_cfg.OUT_CHANNELS:
        layers.append(make_conv(channels, bff_cfg.OUT_CHANNELS, 1, norm=bff_cfg.NORM))
    return nn.Sequential(*layers)


@BACKBONE_REGISTRY.register()
def build_bff_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> BFFNet:
    """Build a `BFFNet` from MODEL.BFF, on the registered backbone MODEL.BFF.BOTTOM_UP."""
    bff_cfg = cfg.MODEL.BFF
    bottom_up = BACKBONE_REGISTRY.get(bff_cfg.BOTTOM_UP)(cfg, input_shape)
    in_channels = [bottom_up.output_shape()[name].channels for name in bff_cfg.IN_FEATURES]
    fine_path = None
    if bff_cfg.FINE_CHANNELS:
        fine_path = FinePath(in_channels[0], bff_cfg.OUT_CHANNELS, bff_cfg.FINE_CHANNELS, bff_cfg.NORM)
    fusion = FeatureFusion(
        in_channels,
        width=bff_cfg.FUSED_CHANNELS,
        reduction=bff_cfg.REDUCTION,
        window=bff_cfg.ATTENTION_WINDOW,
        norm=bff_cfg.NORM,
    )
    return BFFNet(
        bottom_up,
        bff_cfg.IN_FEATURES,
        fusion=fusion,
        expansion=_build_expansion(bff_cfg, fusion.out_channels),
        out_channels=bff_cfg.OUT_CHANNELS,
        fine_path=fine_path,
        output_last_stage=bff_cfg.GIST,
    )
