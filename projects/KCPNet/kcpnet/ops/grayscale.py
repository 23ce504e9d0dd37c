"""Conversion of a model's input channels to the single channel that the operators take."""

from torch import Tensor


def to_grayscale(images: Tensor, image_format: str) -> Tensor:
    """Convert a batch of images to grayscale.

    Args:
        images: floating-point tensor of shape (B, C, H, W).
        image_format: the channel order. "RGB" and "BGR" use the BT.601 weights, and all other formats use the mean.

    Returns:
        A tensor of shape (B, H, W) with the same dtype.
    """
    if image_format not in ("RGB", "BGR"):
        return images.mean(dim=1)
    red, green, blue = (images[:, image_format.index(channel)] for channel in "RGB")
    return 0.299 * red + 0.587 * green + 0.114 * blue
