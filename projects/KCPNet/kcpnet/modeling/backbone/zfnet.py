"""The convolutional layers of ZFNet as a backbone."""

from detectron2.config import CfgNode
from detectron2.layers import Conv2d, ShapeSpec, get_norm
from detectron2.modeling import BACKBONE_REGISTRY, Backbone
from torch import Tensor, nn

from ..layers import make_conv


def _make_downsampling_layers(in_channels: int, out_channels: int, kernel_size: int) -> list[nn.Module]:
    conv = Conv2d(
        in_channels,
        out_channels,
        kernel_size,
        stride=2,
        padding=kernel_size // 2,
        bias=False,
        norm=get_norm("GN", out_channels),
        activation=nn.ReLU(),
    )
    return [conv, nn.MaxPool2d(3, stride=2, padding=1)]


@BACKBONE_REGISTRY.register()
class ZFNet(Backbone):
    """ZFNet up to "conv5", at stride 16. It trains from scratch, so GroupNorm replaces local response normalization."""

    def __init__(self, cfg: CfgNode, input_shape: ShapeSpec) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            *_make_downsampling_layers(input_shape.channels, 96, 7),
            *_make_downsampling_layers(96, 256, 5),
            make_conv(256, 384, 3, norm="GN"),
            make_conv(384, 384, 3, norm="GN"),
            make_conv(384, 256, 3, norm="GN"),
        )

    def output_shape(self) -> dict[str, ShapeSpec]:
        """Return the channels and stride of the output."""
        return {"conv5": ShapeSpec(channels=256, stride=16)}

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        """Return the feature map of normalized (B, C, H, W) images by name."""
        return {"conv5": self.layers(images)}
