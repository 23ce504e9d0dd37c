"""The options for reading a scene. `kcpnet --help` imports this module, so it must not import NumPy."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral, Real

from ..errors import ConfigError
from .sensors import list_sensor_names

SENSOR_NAMES = list_sensor_names()
NORMALIZATION_MODES = ("calibrated", "noise", "photograph")
RADAR_UNITS = ("amplitude", "power", "decibels")


@dataclass(frozen=True, init=False)
class Reading:
    """Read options: the band selection and the radiometric normalization to 8 bits.

    Args:
        bands: 1-based indices, or names such as "B08", "VH" or "nir". The default is the sensor's default bands, or
            the one or three bands of any other image.
        tones: the radiometric normalization mode. "calibrated" applies a known sensor's fixed transfer function, and
            otherwise a stretch that compresses highlights. "noise" always applies a linear stretch. "photograph"
            scales by the bit depth if the image has neither a sensor nor a georeference, and is otherwise "calibrated".
        sensor: one of `SENSOR_NAMES`, for imagery whose metadata does not identify its sensor.
        allow_band_substitution: whether the nearest band replaces a named band that the scene lacks, and RGB replaces
            any named bands. Enable it for a model's bands, but not for bands that the user requested.
        scale: overrides the factor in `value = stored value × scale + offset`, which gives a known sensor's reflectance
            or backscatter. It also sets the default `offset` to 0.
        offset: overrides the offset in that formula.
        unit: overrides the unit of a radar's values in that formula. It is one of `RADAR_UNITS`.

    Raises:
        ConfigError: if an argument is invalid.
    """

    bands: tuple[int | str, ...]
    tones: str
    sensor: str | None
    allow_band_substitution: bool
    scale: float | None
    offset: float | None
    unit: str | None

    def __init__(
        self,
        bands: Sequence[int | str] | None = None,
        tones: str = "calibrated",
        sensor: str | None = None,
        allow_band_substitution: bool = False,
        *,
        scale: float | None = None,
        offset: float | None = None,
        unit: str | None = None,
    ) -> None:
        if tones not in NORMALIZATION_MODES:
            raise ConfigError(f"INPUT.TONES must be one of {', '.join(NORMALIZATION_MODES)}, not {tones!r}")
        if sensor not in (None, *SENSOR_NAMES):
            raise ConfigError(f"--sensor must be one of {', '.join(SENSOR_NAMES)}, not {sensor!r}")
        if scale is not None and not (isinstance(scale, Real) and 0 < scale < math.inf):
            raise ConfigError(f"--scale must be a positive number, not {scale!r}")
        if offset is not None and not (isinstance(offset, Real) and math.isfinite(offset)):
            raise ConfigError(f"--offset must be a finite number, not {offset!r}")
        if unit not in (None, *RADAR_UNITS):
            raise ConfigError(f"--unit must be one of {', '.join(RADAR_UNITS)}, not {unit!r}")
        if isinstance(bands, str):
            bands = bands.split(",")
        bands = () if bands is None else tuple(map(_parse_band, bands))
        vars(self).update(bands=bands, tones=tones, sensor=sensor, allow_band_substitution=allow_band_substitution)
        vars(self).update(scale=scale, offset=offset, unit=unit)

    @property
    def overrides_calibration(self) -> bool:
        """Whether `scale`, `offset` or `unit` is given."""
        return (self.scale, self.offset, self.unit) != (None, None, None)


def parse_bands(text: str) -> tuple[int | str, ...]:
    """Parse a comma-separated list of bands, such as "B11,B08,B04" or "6,4,3"."""
    return tuple(map(_parse_band, text.split(",")))


def _parse_band(band: object) -> int | str:
    if isinstance(band, str):
        band = band.strip()
        if band[:1].isalpha():
            return band
        band = int(band) if band.isdecimal() else band
    if isinstance(band, Integral) and int(band) >= 1:
        return int(band)
    raise ConfigError(f"--bands takes indices from 1 or names such as B08, not {band!r}")
