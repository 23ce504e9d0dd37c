"""Converting optical images that were scaled for display, such as true color, back to reflectance."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from ...errors import ImageryError
from ..radiometry.normalization import Calibration
from ..scene import get_sample_windows, read_bands
from ..sensors.base import CALIBRATION_GRID_SIZE
from .product import Band, Product

# The search interval that starts the name of a Copernicus Browser export. Older versions write colons.
BROWSER_INTERVAL_REGEX = r"(?:\d{4}-\d\d-\d\d-\d\d[_:]\d\d_){1,2}"
BROWSER_RAW_REGEX = r"B\w\w(?:_VCID_\d)?[_ ]+\(?Raw"
BROWSER_INDEX_REGEX = r"ND[A-Z]I|EVI|ARVI|SAVI|mARI|Moisture|Scene.classification|Normalized|Thermal"
BROWSER_WHITE_REFLECTANCE = 0.4  # Of the layers that are scaled linearly.

_MAX_OVERSHOOT = 1.5  # Cubic resampling exceeds the white level next to bright pixels.

_TONE_CURVE_MAX_REFLECTANCE = 3.0
_TONE_CURVE_MID_REFLECTANCE = 0.13
_TONE_CURVE_GAMMA_OFFSET = 0.01
_TONE_CURVE_SAMPLE_COUNT = 512


@dataclass(frozen=True, eq=False)
class ToneCurveCalibration(Calibration):
    """Inverts the tone curve of the Copernicus Browser's Sentinel-2 true color, except for its saturation enhancement.

    Attributes:
        gamma: the curve's exponent. `gain` converts stored values to display values from 0 to 1.
    """

    gamma: float = field(kw_only=True)

    def __call__(self, stored: np.ndarray, left: int) -> np.ndarray:
        """See `Calibration.__call__`."""
        reflectance = np.linspace(0, 1, _TONE_CURVE_SAMPLE_COUNT) ** 2
        display = super().__call__(stored, left)
        return np.interp(display, _apply_tone_curve(reflectance, self.gamma), reflectance).astype(np.float32)


def get_unit_gain(product: Product, band: Band) -> float:
    """Return the gain that maps the full range of an integer band to [0, 1], or 1 for a floating-point band."""
    dtype = product.get_dtype(band)
    return 1.0 if dtype.kind == "f" else 1 / np.iinfo(dtype).max


def estimate_white_level(product: Product) -> int:
    """Return the stored value of white in an 8-bit color image that may have been saved in a wider type.

    Raises:
        ImageryError: if the values suggest no range of 1, 255 or 65,535.
    """
    raster = product.get_raster(product.bands[0])
    if raster.dtypes[0] == np.uint8:
        return 255
    windows = get_sample_windows(raster.width, raster.height, CALIBRATION_GRID_SIZE)
    patches = (read_bands(raster, [1, 2, 3], window, is_8_bit=False) for window in windows)
    maximum = max(float(planes[:, valid].max(initial=0)) for planes, valid in patches)
    if 0 < maximum <= _MAX_OVERSHOOT:
        return 1
    if maximum <= 255 * _MAX_OVERSHOOT:
        return 255
    if maximum > np.iinfo(np.int16).max:  # Above any reflectance × 10,000.
        return 65_535
    raise ImageryError(
        f"{product.name}: is named like a true color image, but its values reach {maximum:g} instead of 255. If they "
        "are digital numbers, rename it, and pass --sensor and --bands with the names of its bands"
    )


def calibrate_browser_bands(product: Product, bands: Sequence[Band], dataset_regex: str) -> None:
    """Set the calibration of each band that is a raw export of a Browser dataset that `dataset_regex` matches."""
    for band in bands:
        is_raw = re.search(f"{dataset_regex}{BROWSER_RAW_REGEX}", band.file.path.name, re.I)
        if is_raw and product.get_dtype(band).kind in "uf":
            band.calibration = Calibration(get_unit_gain(product, band))
            product.has_valid_zeros = True


def make_rendering_bands(product: Product, channels: Sequence[tuple[str, int]], calibration: Calibration) -> list[Band]:
    """Return one band of a single-file product for each (label, 1-based index) in `channels`.

    Raises:
        ImageryError: if the file has too few bands.
    """
    file, band_count = product.bands[0].file, product.get_raster(product.bands[0]).band_count
    if band_count < max(index for _, index in channels):
        raise ImageryError(
            f"{product.name}: is named like a color image, but its band count is {band_count}; pass the original file"
        )
    bands = {index: Band(label, file, index, calibration=calibration) for label, index in channels}
    return [bands[index] for _, index in channels]


def _apply_tone_curve(reflectance: np.ndarray, gamma: float) -> np.ndarray:
    """Return display values from 0 to 1, after highlight compression, gamma and sRGB encoding."""
    value, middle = reflectance / _TONE_CURVE_MAX_REFLECTANCE, _TONE_CURVE_MID_REFLECTANCE / _TONE_CURVE_MAX_REFLECTANCE
    compressed = value * (value * middle - 1) / (value * (2 * middle - 1) - middle)
    black, white = _TONE_CURVE_GAMMA_OFFSET**gamma, (1 + _TONE_CURVE_GAMMA_OFFSET) ** gamma
    linear = np.maximum((compressed + _TONE_CURVE_GAMMA_OFFSET) ** gamma - black, 0) / (white - black)
    return np.where(linear <= 0.0031308, 12.92 * linear, 1.055 * linear ** (1 / 2.4) - 0.055)
