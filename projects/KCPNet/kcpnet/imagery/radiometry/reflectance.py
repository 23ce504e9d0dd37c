"""Detecting reflectance that is physically possible, but suggests a missing band or a wrongly estimated scale."""

from collections.abc import Sequence

import numpy as np

from .normalization import Calibration

_MAX_BLOCK_COUNT = 2048  # More blocks per band would only take longer.
_MIN_BRIGHT_REFLECTANCE = 0.1  # Land, cloud or a ship, which is never exactly zero in another band.
_MAX_MISSING_FRACTION = 0.1  # Of the bright blocks. The bands' footprints differ slightly at a swath edge.
_MIN_SWIR_WAVELENGTH_NM = 1500
_MAX_SWIR_REFLECTANCE = 1.2  # Only fire and glint exceed this, in small areas.
_MAX_UNDERSCALED_REFLECTANCE = 0.026  # Values up to 255, read as reflectance × 10,000.
_MIN_NOISE_REFLECTANCE = 1e-4  # The instrument noise over calm water is several times larger.
_MAX_LINEAR_WATER_LEVEL = 10  # Reflectance of 0.04 × 255. A transfer function maps water to about 30.


def find_empty_band(samples: Sequence[np.ndarray], calibrations: Sequence[Calibration]) -> int | None:
    """Return the index of a band whose (N, 64) blocks are zero where most bands are bright, or None."""
    samples = [_subsample_blocks(sample) for sample in samples]
    maxima = [calibration(sample, 0).max(axis=1) for sample, calibration in zip(samples, calibrations, strict=True)]
    is_bright = np.median(maxima, axis=0) > _MIN_BRIGHT_REFLECTANCE
    missing_counts = [np.count_nonzero(is_bright & ~sample.any(axis=1)) for sample in samples]
    return int(np.argmax(missing_counts)) if max(missing_counts) > _MAX_MISSING_FRACTION * is_bright.sum() else None


def find_scale_error(
    samples: Sequence[np.ndarray], calibrations: Sequence[Calibration], wavelengths: Sequence[float]
) -> str | None:
    """Return a clause that says why an estimated scale appears to be too large or too small, or None.

    Args:
        samples: for each band, the (N, 64) stored values of N > 0 valid 8×8 blocks.
        calibrations: one calibration per band.
        wavelengths: each band's wavelength in nm, or 0 if it is unknown.
    """
    bands = [each(_subsample_blocks(sample), 0) for sample, each in zip(samples, calibrations, strict=True)]
    for blocks, wavelength in zip(bands, wavelengths, strict=True):
        bright = np.quantile(blocks.mean(axis=1), 0.98)
        if wavelength >= _MIN_SWIR_WAVELENGTH_NM and bright > _MAX_SWIR_REFLECTANCE:
            return f"its shortwave infrared reflectance reaches {bright:.3g}, as if the values were scaled to 65,535"
    maximum = max(blocks.max() for blocks in bands)
    if maximum < _MAX_UNDERSCALED_REFLECTANCE and max(map(_estimate_noise, bands)) < _MIN_NOISE_REFLECTANCE:
        return f"its reflectance is at most {maximum:.3g}, as if the values were scaled to 100 or 255"
    return None


def has_linear_levels(samples: Sequence[np.ndarray]) -> bool:
    """Return whether the darkest of the (N, 64) 8-bit blocks of most bands resemble water in reflectance × 255."""
    dark_levels = [np.quantile(_subsample_blocks(sample).mean(axis=1), 0.1) for sample in samples]
    return bool(0 < np.median(dark_levels) < _MAX_LINEAR_WATER_LEVEL)


def _subsample_blocks(blocks: np.ndarray) -> np.ndarray:
    return blocks[:: len(blocks) // _MAX_BLOCK_COUNT | 1]  # An odd step does not keep to the same columns.


def _estimate_noise(blocks: np.ndarray) -> float:
    """Return the first decile of the standard deviations of the (N, 64) blocks that are not constant."""
    deviations = blocks[np.ptp(blocks, axis=1) > 0].std(axis=1)
    return float(np.quantile(deviations, 0.1)) if deviations.size else 0.0
