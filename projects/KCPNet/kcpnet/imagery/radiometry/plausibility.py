"""Checking calibrated reflectance and backscatter against the values that a real surface can have.

The limits are far outside real scenes, including those that show only cloud, snow, desert or calm sea.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from .normalization import Calibration

_MIN_CONCLUSIVE_BLOCK_COUNT = 64  # A smaller chip can be filled by one ship or one shadow.
_MAX_BLOCK_COUNT = 2048  # More blocks per band would only take longer.
_DARK_QUANTILE = 0.02  # Of the block means. This is water, if the scene has any.
_BRIGHT_QUANTILE = 0.9

# Atmospheric correction leaves water slightly negative, and rarely below the first limit in a single visible band.
_MIN_REFLECTANCE_OF_ANY_BAND = -0.075
_MIN_REFLECTANCE_OF_MOST_BANDS = -0.04
_MIN_DARK_BACKSCATTER = -0.01  # More than subtracting thermal noise can explain.
_MAX_DARK_REFLECTANCE = 2.0  # Snow and cloud reach about 1.6 under a low sun.
_MAX_BRIGHT_REFLECTANCE = 4.0  # Unsigned numbers that wrapped around below zero give about 6.5.
_MIN_REFLECTANCE_RANGE = 2.5e-4  # Reflectance that was divided by 10,000 twice spans less.
_MAX_QUANTIZED_VALUE_COUNT = 16  # Calm water can span only a few digital numbers.
_MAX_DARK_AMPLITUDE = 0.7  # −3 dB. Even a city has darker blocks.
_MIN_BRIGHT_AMPLITUDE = 0.006  # −44 dB, which is far below a radar's noise floor.

_PRODUCT_OFFSETS = (0.1, 0.2)  # Those of Sentinel-2 and Landsat Level 1, and that of Landsat Level 2.
_WATER_REFLECTANCE_RANGE = (-0.02, 0.065)  # In the darkest band.


@dataclass(frozen=True)
class Implausibility:
    """Calibrated values that no real scene is expected to have.

    Attributes:
        description: the symptom and its values, as a clause.
        is_conclusive: False if a real scene could still have such values.
    """

    description: str
    is_conclusive: bool = True


def is_conclusive_sample(samples: Sequence[np.ndarray]) -> bool:
    """Return whether each band's (N, 64) blocks cover enough pixels to judge a calibration."""
    return len(samples[0]) >= _MIN_CONCLUSIVE_BLOCK_COUNT


def find_implausibility(
    samples: Sequence[np.ndarray], calibrations: Sequence[Calibration], quantity: str
) -> Implausibility | None:
    """Check whether calibrated values are constant, saturated or far below zero.

    Args:
        samples: for each band, the (N, 64) stored values of N > 0 valid 8×8 blocks.
        calibrations: one calibration per band.
        quantity: "reflectance" or "backscatter".

    Returns:
        The first symptom, or None if the values are plausible.
    """
    if all(sample.min() == sample.max() for sample in samples):
        # An 8-bit instrument saturates over cloud.
        is_conclusive = is_conclusive_sample(samples) and samples[0].dtype != np.uint8
        values = ", ".join(f"{sample.flat[0]:g}" for sample in samples)
        return Implausibility(f"its stored values are constant ({values})", is_conclusive)
    bands = _select_blocks(samples, calibrations)
    with np.errstate(over="ignore", invalid="ignore"):
        find_range_error = _find_reflectance_range_error if quantity == "reflectance" else _find_backscatter_range_error
        implausibility = find_range_error(bands) or _find_negative_values(bands, quantity)
    if implausibility and not is_conclusive_sample(samples):
        return replace(implausibility, is_conclusive=False)
    return implausibility


def find_repeated_offset(samples: Sequence[np.ndarray], calibrations: Sequence[Calibration]) -> float | None:
    """Return the product offset that restores the reflectance of water in every band, or None if none does."""
    dark_values = _compute_dark_values(_select_blocks(samples, calibrations))
    if not dark_values or max(dark_values) > 0:
        return None
    low, high = _WATER_REFLECTANCE_RANGE
    return next((offset for offset in _PRODUCT_OFFSETS if low < min(dark_values) + offset < high), None)


_BandBlocks = tuple[np.ndarray, Calibration]  # (N, 64) stored values, and a calibration with a scalar gain.


def _select_blocks(samples: Sequence[np.ndarray], calibrations: Sequence[Calibration]) -> list[_BandBlocks]:
    """Subsample the blocks of each band, and drop those that contain fill."""
    bands = []
    for sample, calibration in zip(samples, calibrations, strict=True):
        blocks = sample[:: len(sample) // _MAX_BLOCK_COUNT | 1]  # An odd step does not keep to the same columns.
        # The bands' footprints differ at a swath edge, and an offset would make the zero fill negative.
        if blocks.dtype.kind == "u" and calibration.offset < 0:
            blocks = blocks[blocks.all(axis=1)]
        if len(blocks):
            bands.append((blocks, replace(calibration, gain=calibration.mean_gain)))
    return bands


def _compute_dark_values(bands: Sequence[_BandBlocks]) -> list[float]:
    """Return the dark quantile of each band's block means, in the band's unit. Decibels are omitted."""
    return [
        float(np.quantile(blocks.mean(axis=1, dtype=np.float64) * each.mean_gain + each.offset, _DARK_QUANTILE))
        for blocks, each in bands
        if each.unit != "decibels"
    ]


def _find_negative_values(bands: Sequence[_BandBlocks], quantity: str) -> Implausibility | None:
    dark_values = _compute_dark_values(bands) or [0.0]
    is_conclusive = min(dark_values) < (
        _MIN_DARK_BACKSCATTER if quantity == "backscatter" else _MIN_REFLECTANCE_OF_ANY_BAND
    )
    if is_conclusive or np.median(dark_values) < _MIN_REFLECTANCE_OF_MOST_BANDS:
        return Implausibility(f"its darkest areas have a negative {quantity} of {min(dark_values):.3g}", is_conclusive)
    return None


def _find_reflectance_range_error(bands: Sequence[_BandBlocks]) -> Implausibility | None:
    ranges = [(float(blocks.max()) - float(blocks.min())) * abs(each.mean_gain) for blocks, each in bands]
    for (blocks, calibration), value_range in zip(bands, ranges, strict=True):
        dark, bright = np.quantile(calibration(blocks, 0).mean(axis=1), [_DARK_QUANTILE, _BRIGHT_QUANTILE])
        if not (dark < _MAX_DARK_REFLECTANCE and bright < _MAX_BRIGHT_REFLECTANCE):
            return Implausibility(f"its reflectance is saturated ({dark:.3g} to {bright:.3g})")
        # One band of resampled calm water can be this flat, so an unscaled band is judged together with the others.
        is_flat = (max(ranges) if calibration.gain == 1 else value_range) < _MIN_REFLECTANCE_RANGE
        if is_flat and len(np.unique(blocks)) > _MAX_QUANTIZED_VALUE_COUNT:
            return Implausibility(f"its reflectance is nearly constant ({dark:.3g}, with a range of {value_range:.2g})")
    return None


def _find_backscatter_range_error(bands: Sequence[_BandBlocks]) -> Implausibility | None:
    for blocks, calibration in bands:
        amplitudes = calibration(blocks, 0)
        dark = np.quantile(amplitudes.mean(axis=1), _DARK_QUANTILE, method="lower")
        if dark > _MAX_DARK_AMPLITUDE:
            return Implausibility(f"its backscatter is saturated (the darkest areas have {20 * np.log10(dark):.1f} dB)")
        # Thermal noise removal leaves much of a calm sea at or below zero.
        positive = amplitudes[amplitudes > 0]
        if not positive.size:
            return Implausibility("its backscatter is zero or negative everywhere")
        if (bright := np.quantile(positive, _BRIGHT_QUANTILE)) < _MIN_BRIGHT_AMPLITUDE:
            return Implausibility(f"its backscatter is nearly zero (90% is below {20 * np.log10(bright):.1f} dB)")
    return None
