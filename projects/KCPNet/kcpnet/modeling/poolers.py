"""RoI pooling."""

from collections.abc import Sequence

import torch
from detectron2.layers import ShapeSpec
from detectron2.modeling.poolers import ROIPooler, assign_boxes_to_levels
from detectron2.structures import Boxes
from torch import Tensor, nn
from torch.nn import functional as F


class GatherRoIAlign(nn.Module):
    """RoIAlign as a weighted gather, equal to torchvision's with `aligned=True` and a positive `sampling_ratio`.

    It is many times faster on a CPU, where torchvision's kernel uses one thread and processes one channel at a time.
    """

    def __init__(self, output_size: int, stride: int, sampling_ratio: int) -> None:
        super().__init__()
        self.samples_per_axis = output_size * sampling_ratio
        self.stride = stride
        self.sampling_ratio = sampling_ratio

    def _compute_interpolation_taps(self, low: Tensor, high: Tensor, cell_count: int) -> tuple[Tensor, Tensor]:
        """Return the (N, samples_per_axis, 2) indices and weights of linear interpolation along one axis."""
        fractions = (torch.arange(self.samples_per_axis, device=low.device) + 0.5) / self.samples_per_axis
        position = (low[:, None] + fractions * (high - low)[:, None]) / self.stride - 0.5
        in_bounds = (position >= -1) & (position <= cell_count)
        position = position.clamp(0, cell_count - 1)
        floor = position.floor()
        indices = torch.stack([floor, (floor + 1).clamp(max=cell_count - 1)], dim=2).long()
        weights = torch.stack([1 - (position - floor), position - floor], dim=2)
        return indices, weights * in_bounds[..., None]

    def forward(self, feature: Tensor, rois: Tensor) -> Tensor:
        """Pool one feature map.

        Args:
            feature: a (B, C, H, W) feature map.
            rois: (N, 5) rows of (image index, x0, y0, x1, y1), in image pixels.

        Returns:
            float32 (N, C, output_size, output_size) features.
        """
        _, channels, height, width = feature.shape
        rows, row_weights = self._compute_interpolation_taps(rois[:, 2], rois[:, 4], height)
        columns, column_weights = self._compute_interpolation_taps(rois[:, 1], rois[:, 3], width)
        rows = rows + rois[:, 0, None, None].long() * height
        indices = rows[:, :, None, :, None] * width + columns[:, None, :, None, :]
        weights = row_weights[:, :, None, :, None] * column_weights[:, None, :, None, :]
        cells = feature.permute(0, 2, 3, 1).reshape(-1, channels).float()
        pooled = F.embedding_bag(indices.reshape(-1, 4), cells, per_sample_weights=weights.reshape(-1, 4), mode="sum")
        pooled = pooled.reshape(-1, self.samples_per_axis, self.samples_per_axis, channels).permute(0, 3, 1, 2)
        return pooled if self.sampling_ratio == 1 else F.avg_pool2d(pooled, self.sampling_ratio)


class BatchPooler(ROIPooler):
    """Detectron2's `ROIPooler`, for the boxes of a whole batch in one tensor."""

    def __init__(self, levels: Sequence[ShapeSpec], size: int, sampling_ratio: int, pooler_type: str) -> None:
        """Build one pooler per feature level.

        Args:
            levels: the shapes of the input feature maps, by increasing stride.
            size: the height and width of the output.
            sampling_ratio: the number of samples per output cell and axis, or 0 for an adaptive number.
            pooler_type: as in `ROIPooler`.
        """
        super().__init__(size, [1 / level.stride for level in levels], sampling_ratio, pooler_type)
        self.cpu_poolers = []
        if sampling_ratio > 0 and pooler_type == "ROIAlignV2":
            self.cpu_poolers = [GatherRoIAlign(size, level.stride, sampling_ratio) for level in levels]

    def forward(self, features: list[Tensor], image_indices: Tensor, boxes: Tensor) -> Tensor:
        """Pool each box from the feature level that matches its size.

        Args:
            features: one (B, C, H, W) feature map per level.
            image_indices: int64 (N,) index of each box's image in the batch.
            boxes: (N, 4) boxes, in image pixels.

        Returns:
            float32 (N, C, size, size) features.
        """
        use_cpu_poolers = self.cpu_poolers and boxes.is_cpu and not torch.compiler.is_exporting()
        poolers = self.cpu_poolers if use_cpu_poolers else self.level_poolers
        rois = torch.cat([image_indices[:, None].to(boxes.dtype), boxes], dim=1)
        if len(features) == 1:
            return poolers[0](features[0].float(), rois)
        level_assignments = assign_boxes_to_levels(
            [Boxes(boxes)], self.min_level, self.max_level, self.canonical_box_size, self.canonical_level
        )
        pooled = boxes.new_zeros((boxes.shape[0], features[0].shape[1], *self.output_size))
        for level, (pooler, feature) in enumerate(zip(poolers, features, strict=True)):
            indices = (level_assignments == level).nonzero()[:, 0]
            pooled[indices] = pooler(feature.float(), rois[indices])
        return pooled
