"""The backbone's last stage, average-pooled over each RoI."""

from detectron2.layers import ShapeSpec
from torch import Tensor, nn
from torch.nn import functional as F

from ..poolers import BatchPooler

LAST_STAGE_FEATURE = "gist"  # The name of the backbone output that MODEL.BFF.GIST enables.
_SAMPLING_RATIO = 4


class PooledBackboneFeature(nn.Module):
    """A skip connection from the backbone's last stage to the output layers.

    Pretrained features already discriminate ship types. A short schedule loses most of that information if it must
    pass through randomly initialized layers.
    """

    def __init__(self, input_shape: ShapeSpec) -> None:
        super().__init__()
        self.out_channels: int = input_shape.channels
        self.pooler = BatchPooler([input_shape], 1, _SAMPLING_RATIO, "ROIAlignV2")

    def forward(self, features: dict[str, Tensor], image_indices: Tensor, boxes: Tensor) -> Tensor:
        """Pool and normalize one vector per box.

        Args:
            features: the backbone outputs, including `LAST_STAGE_FEATURE`.
            image_indices: int64 (N,) index of each box's image in the batch.
            boxes: (N, 4) boxes.

        Returns:
            (N, out_channels) layer-normalized features.
        """
        pooled = self.pooler([features[LAST_STAGE_FEATURE]], image_indices, boxes)
        return F.layer_norm(pooled.flatten(1), [self.out_channels])
