"""Converts the argument forms of torchvision's `roi_align` to those of the registered operators."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from .grayscale import to_grayscale
from .quantization import get_compute_dtype
from .validation import describe_argument, validate_image_dtype


def convert_arguments(
    images: Tensor, rois: Tensor | Sequence[Tensor], image_sizes: Tensor | None, value_range: Sequence[float] | None
) -> tuple[Tensor, Tensor]:
    """Return grayscale (B, H, W) images and float32 RoIs. The arguments are those of `visual_features`.

    Raises:
        TypeError: an argument is not a tensor, or has an unsupported dtype.
        ValueError: `images` or a list of boxes has an invalid shape.
    """
    if image_sizes is not None and not isinstance(image_sizes, Tensor):
        raise TypeError(f"image_sizes must be a tensor of shape (B, 2) or None, not {describe_argument(image_sizes)}")
    images = _convert_images(images, value_range)
    if isinstance(rois, list | tuple):
        return images, _concatenate_boxes(rois, images)
    if not isinstance(rois, Tensor) or not rois.is_floating_point():
        raise TypeError(
            "rois must be a floating-point tensor of shape (N, 5) or a list of tensors of shape (L, 4), "
            f"not {describe_argument(rois)}"
        )
    return images, rois.float()


def _convert_images(images: Tensor, value_range: Sequence[float] | None) -> Tensor:
    if not isinstance(images, Tensor):
        raise TypeError(f"images must be a tensor, not {describe_argument(images)}")
    if images.ndim == 3:
        return images
    if images.ndim != 4 or images.shape[1] not in (1, 3):
        raise ValueError(f"images must have shape (B, H, W), (B, 1, H, W) or (B, 3, H, W), not {tuple(images.shape)}")
    validate_image_dtype(images, value_range)
    if images.shape[1] == 1:
        return images[:, 0]
    gray = to_grayscale(images.detach().to(get_compute_dtype(images.dtype)), "RGB")
    return gray.round_().to(torch.uint8) if value_range is None else gray


def _concatenate_boxes(box_lists: Sequence[Tensor], images: Tensor) -> Tensor:
    """Convert one (L, 4) tensor of boxes per image to (N, 5) RoIs."""
    if len(box_lists) != images.shape[0]:
        raise ValueError(
            f"rois must have one tensor of boxes for each of the {images.shape[0]} images, not {len(box_lists)}"
        )
    rois = [images.new_empty((0, 5), dtype=torch.float32)]
    for index, boxes in enumerate(box_lists):
        if not isinstance(boxes, Tensor) or not boxes.is_floating_point():
            raise TypeError(f"rois[{index}] must be a floating-point tensor, not {describe_argument(boxes)}")
        if boxes.ndim != 2 or boxes.shape[1] != 4:
            raise ValueError(
                f"rois[{index}] must have shape (L, 4) with rows (x0, y0, x1, y1), not {tuple(boxes.shape)}"
            )
        if boxes.device != images.device:
            raise ValueError(f"rois[{index}] must be on the device of images, {images.device}, not {boxes.device}")
        rois.append(F.pad(boxes.float(), (1, 0), value=index))
    return torch.cat(rois)
