"""Contrast stretches for uncalibrated 16-bit and floating-point imagery.

For overhead imagery, the scale is derived from the noise of calm water rather than from the value range. Therefore
bright cloud does not reduce the contrast of the sea, noise in an empty sea is not amplified, and the result is
invariant to the input's gain and offset.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from .nodata import Patch, split_into_blocks
from .normalization import DARK_LEVEL

_MAX_NOISE_LEVELS = 1.0  # The mean difference between calm-water pixels two apart, after the stretch.
_MAX_SEA_LEVEL = 128
_NOISE_BLOCK_SIZE = 16
_LINEAR_RANGE_LEVELS = 48  # The stretch is linear this far above calm water, so dim ships keep their contrast.
_DARK_QUANTILE = 0.01
_HIGHLIGHT_QUANTILE = 0.995  # The shoulder keeps values up to this quantile from saturating.
_MIN_SHOULDER_LEVELS = 24  # Cloud is allowed to saturate rather than compress land any further.
_BIT_DEPTHS = (8, 10, 12, 14, 16)  # Cameras store any of these in 16 bits.
_MAX_UNIT_RANGE_VALUE = 16  # Floating-point images below this have white at 1.0, which highlights may exceed.


@dataclass(frozen=True)
class Stretch:
    """One band's transfer function, which is linear up to `knee` and optionally logarithmic above it.

    Attributes:
        dark_value: the input value that maps to `DARK_LEVEL`.
        step: the input difference per gray level in the linear range.
        knee: the level at which the shoulder starts.
        shoulder: the number of levels above `knee` that stay nearly linear, or None for a linear function.
    """

    dark_value: float
    step: float
    knee: float = DARK_LEVEL
    shoulder: float | None = None

    def __call__(self, values: np.ndarray) -> np.ndarray:
        """Map floating-point values to unrounded levels."""
        levels = (values - self.dark_value) / self.step + DARK_LEVEL
        if self.shoulder is None:
            return levels
        excess = np.maximum(levels - self.knee, 0) / self.shoulder
        return np.minimum(levels, self.knee) + self.shoulder * np.log1p(excess)


def fit_stretch(patches: Sequence[Patch], compress_highlights: bool) -> tuple[Stretch, ...]:
    """Fit a stretch to overhead imagery.

    Args:
        patches: a whole image, or samples from all over a scene.
        compress_highlights: whether bright values get a logarithmic shoulder instead of saturating.

    Returns:
        One stretch per band. They differ only in `dark_value`, which preserves the colors.
    """
    band_count = patches[0][0].shape[2]
    dark_values, steps, sea_values, highlights = np.transpose([_fit_band(patches, band) for band in range(band_count)])
    step = float(np.median(steps))
    knee = min(float((sea_values - dark_values).max()) / step + DARK_LEVEL, _MAX_SEA_LEVEL) + _LINEAR_RANGE_LEVELS
    highlight_level = float((highlights - dark_values).max()) / step + DARK_LEVEL
    shoulder = _fit_shoulder(highlight_level - knee, 255 - knee) if compress_highlights else None
    return tuple(Stretch(dark_value, step, knee, shoulder) for dark_value in dark_values.tolist())


def fit_bit_depth_stretch(patches: Sequence[Patch]) -> tuple[Stretch, ...]:
    """Return a linear stretch per band that maps zero to black and the bit depth's maximum to white, for photos."""
    pixels = np.concatenate([values[valid] for values, valid in patches])
    max_value = float(pixels.max(initial=0))
    if pixels.dtype.kind == "f" and max_value < _MAX_UNIT_RANGE_VALUE:
        white_value = 1.0
    else:
        white_value = next((2.0**bits - 1 for bits in _BIT_DEPTHS if max_value < 2**bits), max_value)
    return (Stretch(DARK_LEVEL * white_value / 255, white_value / 255),) * pixels.shape[1]


def _estimate_noise_floor(patches: Sequence[Patch], band: int) -> tuple[float, float]:
    """Return the noise and the value of calm water. They come from the smoothest 3% of blocks, so little is needed."""
    planes = (np.where(valid, values[..., band], np.nan).astype(np.float64) for values, valid in patches)
    blocks = np.concatenate([split_into_blocks(plane, _NOISE_BLOCK_SIZE) for plane in planes])
    blocks = blocks[np.isfinite(blocks).all(axis=1)].reshape(-1, _NOISE_BLOCK_SIZE, _NOISE_BLOCK_SIZE)
    if not len(blocks):
        return 0.0, -np.inf
    differences = np.abs(blocks[:, :, 2:] - blocks[:, :, :-2]).reshape(len(blocks), -1)
    # Trimming the largest 5% of the differences removes hot pixels.
    noise = np.sort(differences, axis=1)[:, : differences.shape[1] * 19 // 20].mean(axis=1)
    medians = np.median(blocks, axis=(1, 2))
    # Constant blocks are usually saturated cloud or fill. If they dominate, they are coarsely quantized water.
    is_constant = noise == 0
    if (is_constant & (medians < blocks.max())).mean() < 0.5 and not is_constant.all():
        noise, medians = noise[~is_constant], medians[~is_constant]
    noise_floor = np.quantile(noise, 0.03, method="lower")
    return float(noise_floor), float(np.quantile(medians[noise <= noise_floor], 0.25, method="lower"))


def _fit_band(patches: Sequence[Patch], band: int) -> tuple[float, float, float, float]:
    """Return the dark value, the step, the value of calm water and the highlight value of one band."""
    pixels = np.sort(np.concatenate([values[..., band][valid] for values, valid in patches])).astype(np.float64)
    if not pixels.size:
        return 0.0, 1.0, 0.0, 0.0
    dark_value = float(pixels[int(_DARK_QUANTILE * (len(pixels) - 1))])
    highlight = float(pixels[int(_HIGHLIGHT_QUANTILE * (len(pixels) - 1))])
    noise, sea_value = _estimate_noise_floor(patches, band)
    gaps = np.diff(pixels)
    gaps = gaps[gaps > 0]
    if not gaps.size:
        return dark_value, 1.0, dark_value, dark_value
    if noise == 0 and gaps.size < 4:  # A synthetic image or a mask, with a few distinct values.
        return dark_value, float(gaps.sum()) / (255 - DARK_LEVEL), dark_value, dark_value
    # One quantization step of the input never becomes more than one gray level.
    step = max(float(np.quantile(gaps, 0.25, method="lower")), noise / _MAX_NOISE_LEVELS)
    dark_value = max(dark_value, sea_value - (_MAX_SEA_LEVEL - DARK_LEVEL) * step)
    return dark_value, step, max(sea_value, dark_value), highlight


def _fit_shoulder(input_levels: float, output_levels: float) -> float | None:
    """Return the widest shoulder that compresses `input_levels` into `output_levels`, or None if none is needed."""
    if input_levels <= output_levels + DARK_LEVEL:
        return None
    widths = _MIN_SHOULDER_LEVELS * 2 ** np.linspace(0, 8, 257)
    feasible = [width for width in widths if width * math.log1p(input_levels / width) <= output_levels]
    return float(max(feasible, default=_MIN_SHOULDER_LEVELS))
