"""Quantization of high-bit-depth images to the 256 gray levels on which both operators are defined."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from .regions import iter_valid_rois

# Images are converted in chunks, which fit in the cache on a CPU and bound the temporary memory on a GPU.
_CPU_CHUNK_PIXELS = 1 << 17
_MAX_CHUNK_PIXELS = 1 << 24
# The fixed cost of one chunk, as an equivalent number of pixels.
_CHUNK_OVERHEAD_PIXELS = 20_000

_Chunk = tuple[slice, slice, slice]  # An index into (B, H, W) images.


def get_compute_dtype(dtype: torch.dtype) -> torch.dtype:
    """Return float32 if it represents every value of `dtype` exactly, or else float64."""
    return torch.float32 if dtype == torch.float32 or dtype.itemsize <= 2 else torch.float64


def _split_images(image_count: int, height: int, width: int, chunk_pixels: int) -> Iterator[_Chunk]:
    """Yield chunks of whole rows that cover the batch."""
    rows_per_chunk = max(chunk_pixels // max(width, 1), 1)
    images_per_chunk = max(rows_per_chunk // max(height, 1), 1)
    for index in range(0, image_count, images_per_chunk):
        for y in range(0, height, rows_per_chunk):
            yield slice(index, index + images_per_chunk), slice(y, y + rows_per_chunk), slice(None)


def _select_chunks(images: Tensor, rois: Tensor, image_sizes: Tensor | None, beta: float) -> list[_Chunk]:
    """Return the contexts of the RoIs if converting only those is cheaper, or else chunks that cover the batch."""
    image_count, height, width = images.shape
    if images.is_cuda:  # Reading the RoIs on the host would synchronize the stream.
        return list(_split_images(image_count, height, width, _MAX_CHUNK_PIXELS))
    if len(rois) * _CHUNK_OVERHEAD_PIXELS < images.numel():
        valid_rois = list(iter_valid_rois(images, rois, image_sizes, beta))
        areas = [roi.context.area for roi in valid_rois]
        cost = sum(areas) + len(areas) * _CHUNK_OVERHEAD_PIXELS
        if cost < images.numel() and max(areas, default=0) <= _MAX_CHUNK_PIXELS:
            return [(slice(roi.image_index, roi.image_index + 1), *roi.context.slices) for roi in valid_rois]
    return list(_split_images(image_count, height, width, _CPU_CHUNK_PIXELS))


def quantize_images(
    images: Tensor, rois: Tensor, image_sizes: Tensor | None, beta: float, value_range: Sequence[float] | None
) -> Tensor:
    """Map `value_range` linearly to the gray levels 0 to 255, with rounding and clipping.

    The arguments are those of `visual_features`.

    Returns:
        A uint8 tensor of shape (B, H, W), which may be uninitialized outside the contexts of the RoIs.
        If `value_range` is None, it is `images` itself.
    """
    if value_range is None:
        return images
    low, high = value_range
    compute_dtype = get_compute_dtype(images.dtype)
    quantized = torch.empty(images.shape, dtype=torch.uint8, device=images.device)
    for chunk in _select_chunks(images, rois, image_sizes, beta):
        values = images.detach()[chunk].to(compute_dtype, copy=True)
        quantized[chunk] = values.sub_(low).mul_(255 / (high - low)).add_(0.5).nan_to_num_(0).clamp_(0, 255)
    return quantized
