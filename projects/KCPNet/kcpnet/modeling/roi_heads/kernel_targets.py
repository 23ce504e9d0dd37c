"""Training targets that the native operators compute from the input batch in each iteration."""

from collections.abc import Sequence

import torch
from detectron2.structures import Instances, RotatedBoxes
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.ops import roi_align

from ...ops import measure_hulls, visual_features
from ...ops.grayscale import to_grayscale
from ..proposal_generator import BatchedProposals

_PIXEL_TARGET_SIZE = (7, 12)  # 84 values, as many as there are visual features.


def cat_gt_rotated_boxes(instances: Sequence[Instances]) -> Tensor:
    """Concatenate the `gt_rotated_boxes` of all images to (N, 5), with NaN rows for an image without that field."""
    return torch.cat(
        [
            per_image.gt_rotated_boxes.tensor
            if per_image.has("gt_rotated_boxes")
            else torch.full((len(per_image), 5), torch.nan, device=per_image.gt_classes.device)
            for per_image in instances
        ]
    )


class KernelTargetGenerator(nn.Module):
    """Runs the native operators on the uint8 grayscale images that it recovers from the normalized batch."""

    pixel_mean: Tensor
    pixel_std: Tensor

    def __init__(self, pixel_mean: Sequence[float], pixel_std: Sequence[float], input_format: str) -> None:
        super().__init__()
        self.input_format = input_format
        self.register_buffer("pixel_mean", torch.tensor(pixel_mean).view(-1, 1, 1), persistent=False)
        self.register_buffer("pixel_std", torch.tensor(pixel_std).view(-1, 1, 1), persistent=False)

    def _to_uint8_grayscale(self, images: Tensor) -> Tensor:
        pixels = torch.addcmul(self.pixel_mean, images, self.pixel_std).round_()
        return to_grayscale(pixels, self.input_format).round_().clamp_(0, 255).to(torch.uint8)

    def compute_features(
        self,
        images: Tensor,
        image_sizes: Tensor,
        proposals: BatchedProposals,
        beta: float,
        target_type: str = "features",
    ) -> Tensor:
        """Compute the regression targets of the knowledge head.

        Args:
            images: the normalized (B, C, H, W) batch.
            image_sizes: int64 (B, 2) height and width of each image before padding.
            proposals: N proposals.
            beta: the size of the context region relative to the proposal.
            target_type: "features" for the visual features, or a control for ablations: "shuffled" permutes them
                among the proposals, and "pixels" returns resampled gray values.

        Returns:
            float32 (N, 84) targets.
        """
        gray = self._to_uint8_grayscale(images)
        if target_type == "pixels":
            with torch.autocast(images.device.type, enabled=False):
                crops = roi_align(
                    gray[:, None].float(), proposals.rois, _PIXEL_TARGET_SIZE, sampling_ratio=2, aligned=True
                )
            return crops.flatten(1)
        features = visual_features(gray, proposals.rois, image_sizes, beta=beta)
        return features[torch.rand_like(proposals.logits).argsort()] if target_type == "shuffled" else features

    def fill_rotated_boxes(self, images: Tensor, image_sizes: Tensor, targets: list[Instances]) -> list[Instances]:
        """Estimate a rotated box from the pixels for each object that is not annotated with one.

        Args:
            images: the normalized (B, C, H, W) batch.
            image_sizes: int64 (B, 2) height and width of each image before padding.
            targets: the ground truth of each image. `gt_rotated_boxes` may be absent or have NaN rows.

        Returns:
            Copies of `targets` with `gt_rotated_boxes`.
        """
        gt_boxes = [target.gt_boxes.tensor for target in targets]
        rois = torch.cat([F.pad(boxes, (1, 0), value=index) for index, boxes in enumerate(gt_boxes)])
        annotated = cat_gt_rotated_boxes(targets)
        estimated = measure_hulls(self._to_uint8_grayscale(images), rois, image_sizes)
        rotated_boxes = estimated.where(annotated.isnan().any(dim=1, keepdim=True), annotated)
        return [
            Instances(target.image_size, **(target.get_fields() | {"gt_rotated_boxes": RotatedBoxes(per_image)}))
            for target, per_image in zip(targets, rotated_boxes.split(list(map(len, gt_boxes))), strict=True)
        ]
