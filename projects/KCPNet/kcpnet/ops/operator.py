"""Registers the PyTorch operators `kcpnet::visual_features` and `kcpnet::measure_hulls`."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .columns import FEATURE_NAMES, HULL_NAMES
from .conversion import convert_arguments
from .native import ROTATED_BOX_BETA, run_feature_kernel, run_rotated_box_kernel
from .quantization import quantize_images
from .validation import validate_arguments

_MAX_ROI_COUNT = 1 << 24


def _prepare_images(
    images: Tensor, rois: Tensor, image_sizes: Tensor | None, beta: float, value_range: Sequence[float] | None
) -> Tensor:
    """Validate the arguments of a call with real tensors, and return the images as uint8."""
    validate_arguments(images, rois, image_sizes, beta, value_range)
    if rois.shape[0] > _MAX_ROI_COUNT:
        raise ValueError(f"rois must have at most {_MAX_ROI_COUNT} rows, not {rois.shape[0]}")
    if images.device.type not in ("cpu", "cuda"):
        raise ValueError(f"images must be on the CPU or a CUDA device, not {images.device}")
    return quantize_images(images, rois, image_sizes, beta, value_range)


def _compute_features(
    images: Tensor, rois: Tensor, image_sizes: Tensor | None, beta: float, value_range: Sequence[float] | None = None
) -> Tensor:
    images = _prepare_images(images, rois, image_sizes, beta, value_range)
    return run_feature_kernel(images, rois, image_sizes, beta)


def _make_fake_features(
    images: Tensor, rois: Tensor, image_sizes: Tensor | None, beta: float, value_range: Sequence[float] | None = None
) -> Tensor:
    validate_arguments(images, rois, image_sizes, beta, value_range)
    return rois.new_empty((rois.shape[0], len(FEATURE_NAMES)), requires_grad=False)


def _estimate_rotated_boxes(
    images: Tensor, rois: Tensor, image_sizes: Tensor | None, value_range: Sequence[float] | None = None
) -> Tensor:
    images = _prepare_images(images, rois, image_sizes, ROTATED_BOX_BETA, value_range)
    return run_rotated_box_kernel(images, rois, image_sizes)


def _make_fake_rotated_boxes(
    images: Tensor, rois: Tensor, image_sizes: Tensor | None, value_range: Sequence[float] | None = None
) -> Tensor:
    validate_arguments(images, rois, image_sizes, ROTATED_BOX_BETA, value_range)
    return rois.new_empty((rois.shape[0], len(HULL_NAMES)), requires_grad=False)


_library = torch.library.Library("kcpnet", "DEF")


def _register_operator(
    name: str, parameters: str, implementation: Callable[..., Tensor], fake_implementation: Callable[..., Tensor]
) -> None:
    _library.define(f"{name}({parameters}, float[]? value_range=None) -> Tensor")
    _library.impl(name, implementation, "CompositeExplicitAutograd")
    _library.impl(name, torch.library.fallthrough_kernel, "Autograd")  # The operators are not differentiable.
    torch.library.register_fake(f"kcpnet::{name}", fake_implementation, lib=_library)


_register_operator(
    "visual_features",
    "Tensor images, Tensor rois, Tensor? image_sizes, float beta",
    _compute_features,
    _make_fake_features,
)
_register_operator(
    "measure_hulls",
    "Tensor images, Tensor rois, Tensor? image_sizes",
    _estimate_rotated_boxes,
    _make_fake_rotated_boxes,
)


def visual_features(
    images: Tensor,
    rois: Tensor | Sequence[Tensor],
    image_sizes: Tensor | None = None,
    *,
    beta: float = 2.0,
    value_range: Sequence[float] | None = None,
) -> Tensor:
    """Compute the 84 handcrafted features of each RoI: geometry, HOG, GLCM texture and contrast.

    Args:
        images: grayscale images of shape (B, H, W) or (B, 1, H, W), or RGB images of shape (B, 3, H, W), which are
            converted with the BT.601 weights. The dtype is uint8 or, with `value_range`, any real dtype.
        rois: a floating-point tensor of shape (N, 5) with rows (image index, x0, y0, x1, y1) in pixels, or a list with
            one tensor of shape (L, 4) per image, as for torchvision's `roi_align`. They are converted to float32.
        image_sizes: integer tensor of shape (B, 2) with the height and width of each image in a padded batch.
        beta: the ratio of the context's sides to the RoI's. It must be at least 1.
        value_range: the values (low, high) that map to the gray levels 0 and 255. Values are rounded to the nearest
            level, values outside the range are clipped, and NaN maps to 0.

    Returns:
        A float32 tensor of shape (N, 84) on the device of `images`, with the columns `FEATURE_NAMES`.
        The row of an empty or invalid RoI is zero.

    Raises:
        TypeError: an argument has an unsupported type or dtype.
        ValueError: a shape, a device, `beta` or `value_range` is invalid.
    """
    images, rois = convert_arguments(images, rois, image_sizes, value_range)
    return torch.ops.kcpnet.visual_features.default(images, rois, image_sizes, beta, value_range)


def measure_hulls(
    images: Tensor,
    rois: Tensor | Sequence[Tensor],
    image_sizes: Tensor | None = None,
    *,
    value_range: Sequence[float] | None = None,
) -> Tensor:
    """Estimate the rotated box (oriented bounding box) of the ship in each RoI.

    Args:
        images: grayscale or RGB images, as for `visual_features`.
        rois: N boxes, as for `visual_features`. Each should be a tight axis-aligned box around one ship, which may be
            brighter or darker than the water.
        image_sizes: integer tensor of shape (B, 2) with the height and width of each image in a padded batch.
        value_range: the values (low, high) that map to the gray levels 0 and 255, as for `visual_features`.

    Returns:
        A float32 tensor of shape (N, 5) on the device of `images`. Each row is (center x, center y, length, beam,
        angle), as in Detectron2's `RotatedBoxes`: the angle is in degrees counterclockwise from the x axis, in
        [-90, 90). The row of an empty or invalid RoI is NaN.

    Raises:
        TypeError: an argument has an unsupported type or dtype.
        ValueError: a shape, a device or `value_range` is invalid.
    """
    images, rois = convert_arguments(images, rois, image_sizes, value_range)
    return torch.ops.kcpnet.measure_hulls.default(images, rois, image_sizes, value_range)
