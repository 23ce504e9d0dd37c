"""Estimating the unit of radar backscatter from its name, its level and its speckle."""

import re
from collections.abc import Sequence
from typing import Literal

import numpy as np

from .nodata import Patch, extract_valid_blocks
from .normalization import Calibration

CROSS_POL_WHITE_AMPLITUDE = 0.5  # −6 dB maps to level 255 in VH and HV.
CO_POL_WHITE_AMPLITUDE = 1.25  # +2 dB maps to level 255 in VV and HH.
_TYPICAL_DN_PER_AMPLITUDE = 600  # Products declare 560 to 670 across an IW swath.
# The range of the darkest decile's digital numbers (DN) in a GRD image.
_MIN_DARK_DN = 10
_MAX_DARK_DN = 300
# Bounds on a scene's median. Between them, only the speckle distinguishes amplitude from power.
_MIN_MEDIAN_AMPLITUDE = 0.016  # −36 dB.
_MAX_MEDIAN_POWER = {CROSS_POL_WHITE_AMPLITUDE: 0.06, CO_POL_WHITE_AMPLITUDE: 0.22}  # −12 dB and −6.5 dB.
_MAX_NOISE_POWER = 0.03  # −15 dB, which is five times Sentinel-1's specified thermal noise of −22 dB.
_MAX_DECIBEL_MAGNITUDE = 100  # Values that are more negative are hundredths of a decibel.
_MIN_RELATIVE_SPECKLE = 0.005  # An incidence angle varies far less within a block, and filtered speckle more.
# The last alternative of each is the code in the Alaska Satellite Facility's file names.
_AMPLITUDE_REGEX = r"(?<![a-z])(amp|amplitude|[gs]a[uw][nf][ec][dm])(?![a-z])"
_POWER_REGEX = r"(?<![a-z])(power|intensity|sigma|gamma|beta|m\^?2/m\^?2|[gs]p[uw][nf][ec][dm])(?![a-z])"

LinearUnit = Literal["amplitude", "power"]


def parse_linear_unit(text: str) -> LinearUnit | None:
    """Return the unit that a band label, a file name or a STAC unit names, or None if it names neither."""
    if re.search(_AMPLITUDE_REGEX, text, re.I):
        return "amplitude"
    return "power" if re.search(_POWER_REGEX, text, re.I) else None


def extract_backscatter_blocks(patches: Sequence[Patch]) -> list[np.ndarray]:
    """Return the (N, 64) blocks of each band like `extract_valid_blocks`, but keep a sea that is clipped at zero.

    Zero usually denotes nodata. If most blocks that hold data also hold zeros, the zeros are clipped values instead,
    and the blocks without any would be only ships and land.
    """
    valid_blocks = extract_valid_blocks(patches)
    blocks = extract_valid_blocks([(values, valid | ~values.any(axis=2)) for values, valid in patches])
    has_data = np.any([band_blocks.any(axis=1) for band_blocks in blocks], axis=0)
    if 2 * len(valid_blocks[0]) >= has_data.sum():
        return valid_blocks
    return [band_blocks[has_data] for band_blocks in blocks]


def compute_dark_value(blocks: np.ndarray) -> float:
    """Return the first decile of the means of (N, 64) blocks, which is calm sea if the scene has any."""
    return float(np.quantile(blocks.mean(axis=1, dtype=np.float64), 0.1))


def compute_speckle_deviation(blocks: np.ndarray) -> float:
    """Return the median standard deviation of (N, 64) blocks."""
    return float(np.median(blocks.std(axis=1, dtype=np.float64)))


def has_speckle(blocks: np.ndarray) -> bool:
    """Return whether (N, 64) blocks vary like backscatter, unlike an incidence angle or a mask."""
    return bool(len(blocks)) and compute_speckle_deviation(blocks) > _MIN_RELATIVE_SPECKLE * abs(np.median(blocks))


def is_decibels(blocks: np.ndarray) -> bool:
    """Return whether (N, 64) values are decibels, or a multiple of them.

    Noise subtraction makes linear power negative too, but by a small fraction of 1. In squared digital numbers, it
    reaches the range of hundredths of a decibel, and only the skewness of the speckle differs.
    """
    dark_value = compute_dark_value(blocks)
    if dark_value >= -max(1, compute_speckle_deviation(blocks)):
        return False
    is_clipped = np.mean(blocks == blocks.min()) > 0.01  # A lower limit also skews decibels to the right.
    if dark_value > -_MAX_DECIBEL_MAGNITUDE or is_clipped:
        return True
    return _compute_speckle_skewness(blocks) < 0.4


def is_shifted_decibels(blocks: np.ndarray) -> bool:
    """Return whether (N, 64) positive values appear to be decibels plus an offset, which cannot be estimated."""
    is_in_range = 0 < compute_dark_value(blocks) < _MAX_DECIBEL_MAGNITUDE and 1 < compute_speckle_deviation(blocks) < 5
    return is_in_range and _compute_speckle_skewness(blocks) < -0.1


def _compute_speckle_skewness(blocks: np.ndarray) -> float:
    """Return the median skewness. For 4.4 looks, it is about −0.4 in decibels, 0.2 in amplitude and 0.8 in power."""
    deviations = blocks - blocks.mean(axis=1, keepdims=True, dtype=np.float64)
    return float(np.median((deviations**3).mean(axis=1) / np.maximum(deviations.std(axis=1) ** 3, 1e-24)))


def has_decibel_speckle(blocks: np.ndarray) -> bool:
    """Return whether (N, 64) values have the level and the speckle of backscatter in decibels, unlike water depths."""
    if not (len(blocks) and -50 < compute_dark_value(blocks) < -5):
        return False
    # Speckle is about 2 dB, and nearly independent between pixels that are two apart. A slope is not.
    deviation, squares = compute_speckle_deviation(blocks), blocks.reshape(-1, 8, 8)
    differences = (squares[..., 2:] - squares[..., :-2]).reshape(len(blocks), -1)
    return 1 < deviation < 10 and compute_speckle_deviation(differences) > deviation


def estimate_backscatter_calibration(
    blocks: np.ndarray, white_amplitude: float, unit: LinearUnit | None, scale: tuple[float, float] | None = None
) -> Calibration:
    """Estimate the conversion of a band's stored values to amplitude.

    Args:
        blocks: the (N, 64) stored values of N > 0 blocks.
        white_amplitude: `CROSS_POL_WHITE_AMPLITUDE` or `CO_POL_WHITE_AMPLITUDE`, by the band's polarization.
        unit: the declared unit, if any. It is ignored if the values are decibels.
        scale: the declared (gain, offset) from stored values to any unit of backscatter, if any.
    """
    if scale is None or _is_stale_scale(blocks, *scale):
        return _estimate_unscaled_calibration(blocks, white_amplitude, unit)
    gain, offset = scale
    estimate = _estimate_unscaled_calibration(blocks.astype(np.float64) * gain + offset, white_amplitude, unit)
    return Calibration(estimate.gain * gain, float(estimate.gain * offset + estimate.offset), estimate.unit)


def _is_stale_scale(blocks: np.ndarray, gain: float, offset: float) -> bool:
    """Return whether floating-point values are already backscatter, although they kept the scale of their integers."""
    if blocks.dtype.kind != "f":
        return False
    if is_decibels(blocks):
        return compute_dark_value(blocks) > -_MAX_DECIBEL_MAGNITUDE and not is_decibels(blocks * gain + offset)
    # Integers that need a gain this small, or an offset in decibels, are far above 1.
    return bool(np.median(blocks) < 1 and (gain <= 0.01 or offset < -1))


def _estimate_unscaled_calibration(blocks: np.ndarray, white_amplitude: float, unit: LinearUnit | None) -> Calibration:
    if is_decibels(blocks):
        is_hundredths = compute_dark_value(blocks) < -_MAX_DECIBEL_MAGNITUDE
        return Calibration(0.01 if is_hundredths else 1.0, unit="decibels")
    is_integer, blocks = blocks.dtype.kind != "f", blocks.astype(np.float64)
    noise_power = 0.0 if unit == "amplitude" else _estimate_subtracted_noise(blocks)
    blocks += noise_power
    positive_values = blocks[blocks > 0]
    median, dark_value = float(np.median(positive_values)) if positive_values.size else 0, compute_dark_value(blocks)
    is_digital_number = is_integer or median > 5
    if unit or noise_power:
        is_power = unit != "amplitude"
    elif is_digital_number:
        max_dark_dn = _MAX_DARK_DN * white_amplitude / CO_POL_WHITE_AMPLITUDE  # Cross-polarization is darker.
        is_power = dark_value > max_dark_dn and not _has_amplitude_speckle(blocks)
    elif median < _MIN_MEDIAN_AMPLITUDE:
        is_power = True
    else:
        is_power = median < _MAX_MEDIAN_POWER[white_amplitude] and not _has_amplitude_speckle(blocks)
    if not is_digital_number:
        # A larger deficit is not thermal noise, so it is left for the plausibility check to report.
        return Calibration(
            1.0, noise_power if noise_power <= _MAX_NOISE_POWER else 0, "power" if is_power else "linear"
        )
    dark_dn = max(dark_value, 0) ** 0.5 if is_power else dark_value
    # Digital numbers on another scale, such as another radar's, are scaled so that the sea has its typical level.
    is_typical = _MIN_DARK_DN <= dark_dn <= _MAX_DARK_DN or dark_dn <= 0
    gain = 1 / _TYPICAL_DN_PER_AMPLITUDE if is_typical else white_amplitude / 8 / dark_dn
    return Calibration(gain**2, noise_power * gain**2, "power") if is_power else Calibration(gain)


def _estimate_subtracted_noise(blocks: np.ndarray) -> float:
    """Return the offset that makes the speckle of noise-subtracted power nonnegative again, or 0 if it is so.

    The model was trained with the noise, and misses marginal ships on a sea that is clipped to black. Only the darker
    half of the (N, 64) blocks is used, because cubic resampling also gives negative values, next to bright targets.
    """
    maxima = blocks.max(axis=1)
    return max(0.0, -float(np.quantile(blocks[maxima <= np.median(maxima)], 0.001)))


def _has_amplitude_speckle(blocks: np.ndarray) -> bool:
    """Return whether the speckle in (N, 64) blocks is distributed like amplitude rather than power.

    For any number of looks, the skewness is about the coefficient of variation in amplitude, and twice it in power.
    """
    blocks = blocks[blocks.mean(axis=1) > 0]
    deviations = blocks / blocks.mean(axis=1, keepdims=True) - 1
    ratios = (deviations**3).mean(axis=1) / np.maximum((deviations**2).mean(axis=1) ** 2, 1e-24)
    return bool(len(ratios) and np.median(ratios) < 1.3)  # Blocks of this size give about 0.8 and 1.6.
