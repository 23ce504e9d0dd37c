"""Radiometric normalization, which maps stored values to 8-bit levels."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from .nodata import is_all_valid

DARK_LEVEL = 8  # The level of nodata pixels, and of the darkest percentile after a stretch.
_CHUNK_PIXELS = 2**16  # Converted at a time, so that all passes over them stay in the CPU cache.

# Maps floating-point values to levels that are neither rounded nor clipped.
TransferFunction = Callable[[np.ndarray], np.ndarray]
CalibrationUnit = Literal["linear", "power", "decibels"]
CalibrationSource = Literal["metadata", "tags", "estimate", "corrected", "option"]


@dataclass(frozen=True, eq=False)
class Calibration:
    """Converts a band's stored values to reflectance or backscatter amplitude.

    Attributes:
        gain: a scalar, or a float32 (W,) array with one gain per scene column.
        offset: is added after the gain.
        unit: the unit after the gain and the offset. Power and decibels are converted to amplitude.
        source: product or STAC "metadata", a raster's scale "tags", an "estimate" from the values, "corrected" because
            those were implausible, or an "option".
    """

    gain: float | np.ndarray = 1.0
    offset: float = 0.0
    unit: CalibrationUnit = "linear"
    source: CalibrationSource = field(default="metadata", kw_only=True)

    @property
    def mean_gain(self) -> float:
        """The gain, averaged over the columns."""
        return float(np.mean(self.gain))

    def __call__(self, stored: np.ndarray, left: int) -> np.ndarray:
        """Return the float32 calibrated values of an (H, W) window that starts at scene column `left`."""
        values = stored.astype(np.float32)
        values *= self.gain[left : left + stored.shape[1]] if isinstance(self.gain, np.ndarray) else self.gain
        if self.offset:
            values += self.offset
        if self.unit == "decibels":
            return np.exp(values * np.float32(np.log(10) / 20))
        return np.sqrt(np.maximum(values, 0)) if self.unit == "power" else values


@dataclass(frozen=True, eq=False)
class RadiometricNormalization:
    """The complete mapping of one scene to 8 bits. It can be pickled and reused when the scene is opened again.

    Attributes:
        curves: one transfer function per output channel, or None if the stored values are 8-bit levels.
        calibrations: one calibration per band, applied first, or None.
        grayscale_weights: fuse the calibrated bands into one channel, or None.
        fill_value: an undeclared stored value that marks nodata, or None.
        needs_verification: whether `calibrations` have yet to be checked against the windows that are read.
    """

    curves: tuple[TransferFunction, ...] | None = None
    calibrations: tuple[Calibration, ...] | None = None
    grayscale_weights: tuple[float, ...] | None = None
    fill_value: float | None = None
    needs_verification: bool = False

    def calibrate(self, stored: np.ndarray, left: int) -> list[np.ndarray]:
        """Compute the inputs of the transfer functions.

        Args:
            stored: the (H, W, C) stored values of a window.
            left: the scene column at which the window starts.

        Returns:
            One floating-point (H, W) plane per output channel.
        """
        planes = [stored[..., band] for band in range(stored.shape[2])]
        if self.calibrations is None:
            return [plane.astype(np.promote_types(plane.dtype, np.float32)) for plane in planes]
        planes = [calibration(plane, left) for calibration, plane in zip(self.calibrations, planes, strict=True)]
        if self.grayscale_weights is None:
            return planes
        weighted = [weight * plane for weight, plane in zip(self.grayscale_weights, planes, strict=True)]
        return [sum(weighted[1:], weighted[0])]

    def apply(self, stored: np.ndarray, valid: np.ndarray, left: int) -> np.ndarray:
        """Normalize a window.

        Args:
            stored: the (H, W, C) stored values of the window.
            valid: its (H, W) validity mask.
            left: the scene column at which the window starts.

        Returns:
            A uint8 (H, W, C') image. Invalid pixels are `DARK_LEVEL`, or 0 if there are no `curves`.
        """
        if self.curves is None:
            return stored if is_all_valid(valid) else stored * valid[..., None]
        height, width = valid.shape
        image = np.full((height, width, len(self.curves)), DARK_LEVEL, dtype=np.uint8)
        rows_per_chunk = max(_CHUNK_PIXELS // width, 1)
        with np.errstate(over="ignore", invalid="ignore"):
            for top in range(0, height, rows_per_chunk):
                rows = slice(top, top + rows_per_chunk)
                if not valid[rows].any():
                    continue
                invalid = None if valid[rows].all() else ~valid[rows]
                for channel, plane in enumerate(self.calibrate(stored[rows], left)):
                    levels = self.curves[channel](plane)
                    levels += 0.5
                    if invalid is not None:
                        levels[invalid] = DARK_LEVEL
                    image[rows, :, channel] = levels.clip(0, 255, out=levels)
        return image
