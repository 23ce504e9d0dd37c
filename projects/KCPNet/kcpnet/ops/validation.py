"""Argument validation shared by the operators, their fake implementations and their references."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .native import MAX_SIDE

_INTEGER_DTYPES = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


def describe_argument(value: object) -> str:
    """Return the dtype of a tensor or the type of another value, with its shape if it has one."""
    kind = str(value.dtype) if isinstance(value, Tensor) else type(value).__name__
    return f"{kind} of shape {tuple(value.shape)}" if hasattr(value, "shape") else kind


def validate_arguments(
    images: Tensor, rois: Tensor, image_sizes: Tensor | None, beta: float, value_range: Sequence[float] | None = None
) -> None:
    """Validate the arguments of `visual_features` without reading the data of any tensor.

    Raises:
        TypeError: a tensor has an unsupported dtype.
        ValueError: a shape, a device, `beta` or `value_range` is invalid.
    """
    _validate_images(images, value_range)
    if rois.dtype != torch.float32:
        raise TypeError(f"rois must be float32, not {describe_argument(rois)}")
    if rois.ndim != 2 or rois.shape[1] != 5:
        raise ValueError(
            f"rois must have shape (N, 5) with rows (image index, x0, y0, x1, y1), not {tuple(rois.shape)}"
        )
    if rois.device != images.device:
        raise ValueError(f"rois must be on the device of images, {images.device}, not {rois.device}")
    if image_sizes is not None:
        if image_sizes.dtype not in _INTEGER_DTYPES:
            raise TypeError(f"image_sizes must have an integer dtype, not {describe_argument(image_sizes)}")
        if image_sizes.shape != (images.shape[0], 2):
            raise ValueError(f"image_sizes must have shape ({images.shape[0]}, 2), not {tuple(image_sizes.shape)}")
        if image_sizes.device != images.device:
            raise ValueError(f"image_sizes must be on the device of images, {images.device}, not {image_sizes.device}")
    if not 1 <= beta < math.inf:
        raise ValueError(f"beta must be finite and at least 1, not {beta}")


def validate_image_dtype(images: Tensor, value_range: Sequence[float] | None) -> None:
    """Raise a TypeError unless `images` is uint8, or is real and has a `value_range`."""
    if images.dtype.is_complex:
        raise TypeError(f"images must have a real dtype, not {describe_argument(images)}")
    if value_range is None and images.dtype != torch.uint8:
        raise TypeError(
            f"images must be uint8, not {describe_argument(images)}, unless value_range=(low, high) gives the values "
            "that map to the gray levels 0 and 255"
        )


def _validate_images(images: Tensor, value_range: Sequence[float] | None) -> None:
    validate_image_dtype(images, value_range)
    if value_range is not None and (len(value_range) != 2 or not 0 < value_range[1] - value_range[0] < math.inf):
        raise ValueError(
            f"value_range must be two finite numbers (low, high) with low < high, not {tuple(value_range)}"
        )
    if images.ndim != 3:
        raise ValueError(f"images must be grayscale with shape (B, H, W), not {tuple(images.shape)}")
    if images.shape[1] > MAX_SIDE or images.shape[2] > MAX_SIDE:
        raise ValueError(f"the height and width of images must be at most {MAX_SIDE}, not {tuple(images.shape[1:])}")
