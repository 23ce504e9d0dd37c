"""Detecting nodata pixels, whether or not the file declares them."""

from collections.abc import Sequence

import cv2
import numpy as np

Patch = tuple[np.ndarray, np.ndarray]  # (H, W, C) values and their (H, W) validity mask.

_COMMON_FILL_VALUES = (-9999, -32767, -32768, -99999)
_MAX_VALID_MAGNITUDE = 1e30  # Floating-point files use fill values at or near the limits of their type.
_MAX_SATURATED_RUN_PIXELS = 64  # A longer constant run along an edge is fill rather than a saturated ship.
_BLOCK_SIZE = 8


def compute_valid_mask(
    planes: Sequence[np.ndarray], nodata: Sequence[float | None] = (), is_8_bit: bool = False
) -> np.ndarray:
    """Determine which pixels hold data.

    Args:
        planes: the (H, W) stored values of each band.
        nodata: the declared nodata value of each band, or None.
        is_8_bit: whether the bands are 8-bit color, where a pixel is invalid only if all bands equal their nodata
            value. Otherwise, a pixel is invalid if all bands are zero, or if any band equals its nodata value, equals
            a common fill value or is not finite.

    Returns:
        An (H, W) boolean mask, which may be a read-only broadcast array if `is_8_bit` is set.
    """
    declared = [(plane, value) for plane, value in zip(planes, nodata, strict=False) if value is not None]
    if is_8_bit:
        if len(declared) < len(planes):
            return np.broadcast_to(True, planes[0].shape)
        return np.logical_or.reduce([plane != value for plane, value in declared])
    valid = planes[0] != 0
    for plane in planes[1:]:
        valid |= plane != 0
    if planes[0].dtype.kind != "u" and not valid.all() and (planes[0] < 0).any():
        # Zero is an ordinary value in signed data such as decibels, so only contiguous areas of zeros are nodata.
        valid = cv2.morphologyEx(valid.view(np.uint8), cv2.MORPH_CLOSE, np.ones((3, 3), np.uint8)).view(bool)
    with np.errstate(over="ignore"):
        for plane, value in declared:
            valid &= plane != (value if plane.dtype.kind == "f" or not value.is_integer() else int(value))
        for plane in planes:
            # The minimum and maximum let most planes skip the per-pixel tests. The negated comparisons catch NaN.
            if plane.dtype.kind != "u" and not plane.min() > max(_COMMON_FILL_VALUES):
                valid &= (plane > -_MAX_VALID_MAGNITUDE) & ~np.isin(plane, _COMMON_FILL_VALUES)
            if plane.dtype.kind == "f" and not plane.max() < _MAX_VALID_MAGNITUDE:
                valid &= plane < _MAX_VALID_MAGNITUDE
    return valid


def is_all_valid(valid: np.ndarray) -> bool:
    """Return `valid.all()`, in constant time for the broadcast mask of an 8-bit image."""
    return bool(valid.all() if any(valid.strides) else valid.flat[0])


def compute_fill_mask(values: np.ndarray, fill_value: float) -> np.ndarray:
    """Return an (H, W) mask of the pixels in (H, W, C) `values` that equal `fill_value` in every band."""
    is_fill = values[..., 0] == values.dtype.type(fill_value)
    for band in range(1, values.shape[2]):
        is_fill &= values[..., band] == values.dtype.type(fill_value)
    return is_fill


def split_into_blocks(plane: np.ndarray, size: int) -> np.ndarray:
    """Return the (N, size * size) non-overlapping blocks of an (H, W) plane. Partial blocks are dropped."""
    row_count, column_count = plane.shape[0] // size, plane.shape[1] // size
    cropped = plane[: row_count * size, : column_count * size]
    return cropped.reshape(row_count, size, column_count, size).swapaxes(1, 2).reshape(-1, size**2)


def extract_valid_blocks(patches: Sequence[Patch]) -> list[np.ndarray]:
    """Return, for each band, the (N, 64) values of the 8×8 blocks of `patches` that contain no nodata."""
    block_masks = [split_into_blocks(valid, _BLOCK_SIZE).all(axis=1) for _, valid in patches]
    band_count = patches[0][0].shape[2]
    return [
        np.concatenate(
            [
                split_into_blocks(values[..., band], _BLOCK_SIZE)[block_mask]
                for (values, _), block_mask in zip(patches, block_masks, strict=True)
            ]
        )
        for band in range(band_count)
    ]


def detect_fill_value(patches: Sequence[Patch]) -> float | None:
    """Detect an undeclared fill value.

    A fill value is the minimum or the maximum, forms a long run along an edge of a patch, and is far from all other
    values. Saturated cloud and clipped water are constant too, but other values approach theirs.

    Args:
        patches: samples of a scene's stored values.

    Returns:
        The fill value, or None if there is none.
    """
    pixels = np.concatenate([values[..., 0][valid] for values, valid in patches])
    if not pixels.size:
        return None
    for candidate in (pixels.min(), pixels.max()):
        masks = [compute_fill_mask(values, candidate) & valid for values, valid in patches]
        if not any(map(_has_long_edge_run, masks)):
            continue
        remainder = [(values[..., :1], valid & ~mask) for (values, valid), mask in zip(patches, masks, strict=True)]
        (blocks,) = extract_valid_blocks(remainder)
        other_values = pixels[pixels != candidate].astype(np.float64)
        if (blocks == blocks[:, :1]).all() or not other_values.size:  # A synthetic image with a uniform background.
            continue
        low, high = np.quantile(other_values, [0.001, 0.999])
        gap = max(low - candidate, candidate - high)
        if gap > (high - low) / 8 and gap > 32 * np.diff(np.unique(other_values)).min(initial=np.inf):
            return candidate.item()
    return None


def is_alpha(samples: Sequence[np.ndarray]) -> bool:
    """Return whether samples of a band look like alpha. GDAL tags any fourth 8-bit band so, even near infrared."""
    nonzero = np.concatenate([sample[sample > 0] for sample in samples])
    return bool(nonzero.size) and nonzero.max() >= 255 and bool((nonzero == nonzero.max()).mean() > 0.9)


def _has_long_edge_run(mask: np.ndarray) -> bool:
    """Return whether `mask` covers a whole edge, or a longer run of one than a saturated ship could."""
    for edge in (mask[0], mask[-1], mask[:, 0], mask[:, -1]):
        run_boundaries = np.flatnonzero(np.concatenate([[True], ~edge, [True]]))
        if np.diff(run_boundaries).max() > min(_MAX_SATURATED_RUN_PIXELS, len(edge)):
            return True
    return False
