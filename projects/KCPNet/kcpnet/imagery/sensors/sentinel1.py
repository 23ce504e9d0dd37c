"""Sentinel-1 GRD products and their GeoTIFF exports, calibrated to backscatter amplitude."""

import re
from collections.abc import Sequence
from functools import partial
from typing import ClassVar

import numpy as np

from ...errors import ImageryError
from ..io.raster import Raster
from ..products.naming import FilePatterns, find_band_labels
from ..products.product import Band, Product
from ..products.sentinel1_annotation import read_calibration_table, read_geolocation
from ..radiometry import backscatter
from ..radiometry.nodata import Patch
from ..radiometry.normalization import Calibration, TransferFunction
from ..scene import get_sample_windows, read_bands
from .base import CALIBRATION_GRID_SIZE, Geolocation, Sensor, warn_once

# Copernicus Browser names a file after the time range, the mode, the product's polarizations and the layer.
_BROWSER_PREFIX = r"\d{4}-\d\d-\d\d-[\d:_ -]+Sentinel-1_(AWS-)?(IW|EW|SM)"
_BROWSER_POLARIZATIONS = r"(?<=Sentinel-1_(IW|EW|SM)_)(VV[+_ ]VH|HH[+_ ]HV|VV|HH)"
_BROWSER_RAW_LAYER = r"[VH][VH][_ ]\(Raw\)"
_BROWSER_GAMMA_LAYER = r"[VH][VH][_ ](-[_ ]|\[)(?:decibel|dB|linear)[_ ]gamma0"
_BROWSER_COMPOSITES = r"RGB.ratio|SAR.urban|Urban.areas|Deforestation|custom|visualization"
_BROWSER_COMPOSITE_LAYER = rf"{_BROWSER_PREFIX}.*_({_BROWSER_COMPOSITES})"
_HYP3_NAME = r"S1[A-D]_\w\w_\d{8}T\d{6}_\w{3}_RTC\d+_\w_[a-z]{6}_[0-9A-F]{4}"
_OPERA_PREFIX = r"OPERA_L2_RTC-S1"
_POWER_FILE_REGEX = rf"{_BROWSER_RAW_LAYER}|{_OPERA_PREFIX}|\.rtc\.tiff?$"  # The last is Planetary Computer's.

_MAX_UNLABELED_BAND_COUNT = 6  # Two polarizations, and the angles, the elevation and the mask that SNAP can add.
_MIN_INCIDENCE_DEGREES, _MAX_INCIDENCE_DEGREES = 18, 48
_MIN_GSD_METERS, _MAX_GSD_METERS = 3, 110  # From a 10 m geographic grid at high latitudes to a coarse export.


class Sentinel1(Sensor):
    """The C-band synthetic aperture radar of Sentinel-1. Its bands are polarizations."""

    name = "sentinel1"
    display_name = "Sentinel-1"
    quantity = "backscatter"
    identifier_regex = (
        r"sentinel[-_ ]?1(?!\d)"
        r"|(?<![a-z0-9])(S1[A-D]?[-_](IW|EW|SM|GRD|RTC)|S1[A-D][-_]S\d|RTC-S1|(sigma|gamma)0(?!\.?\d))"
    )
    platform_tags = ("MISSION_ID",)
    stack_regex = r"S1[A-D]_(IW|EW|S\d)_GRD"
    stack_band_counts = (1, 2)
    file_patterns = FilePatterns(
        product_prefix=r"S1[A-D]_",
        file_prefix=rf"s1[a-d]-\w\w-grd-|{_BROWSER_PREFIX}|{_HYP3_NAME}",
        band_code=r"[VH][VH]",
        band_suffix=r"-00\d(-cog)?$",
        non_band_text=rf"{_BROWSER_POLARIZATIONS}(?=_(\w\w_-_)?[VH][VH]_[-(\[]|.*_({_BROWSER_COMPOSITES}))",
        generic_name=r"dB|(Sigma|Gamma)0(_dB)?",
        ancillary_name=rf"(^|\.)angle$|{_HYP3_NAME}_(area|dem|inc_map|ls_map)|{_OPERA_PREFIX}(-STATIC|.*_(mask|browse))",
        rendering_name=rf"{_BROWSER_GAMMA_LAYER}|{_BROWSER_COMPOSITE_LAYER}|{_HYP3_NAME}(_rgb)?$",
        directory_metadata=r"manifest\.safe",
        directory_suffix=r"\.SAFE",
        data_directory=r"measurement",
        metadata_directory=r"annotation",  # STAC items do not repeat the calibration tables.
    )

    band_positions: ClassVar = {"VH": 0, "HV": 1, "HH": 9, "VV": 10}  # Cross-polarizations are near each other.
    default_bands = ("VH",)  # The sea is darkest in cross-polarization at any wind speed.
    has_interchangeable_bands = True  # Single-polarization products are common, and each has its transfer function.

    def matches_metadata(self, product: Product, description: str) -> bool:
        """Match every product whose band labels are polarizations."""
        return True

    def matches_values(self, product: Product) -> bool:
        """Match an Earth Engine export: one or two bands with speckle, in decibels or followed by the angle."""
        raster = product.get_raster(product.bands[0])
        if raster.band_count > 3 or raster.dtypes[0].kind != "f" or not raster.georeference:
            return False
        if not _MIN_GSD_METERS < max(raster.georeference.gsd) < _MAX_GSD_METERS:
            return False
        samples = _sample_bands(raster)
        if len(samples) > 1 and _is_incidence_angle(samples[-1]):
            return all(map(backscatter.has_speckle, samples[:-1]))
        return len(samples) < 3 and all(map(backscatter.has_decibel_speckle, samples))

    def parse_band_label(self, label: str) -> str | None:
        """Parse the polarization in a label such as "VV" or "Sigma0_VV_db". A ratio such as "VV/VH" is not a band."""
        polarizations = re.findall(r"(?<![A-Z])[VH][VH](?![A-Z])", label.upper())
        return polarizations[0] if len(polarizations) == 1 else None

    def infer_band_names(self, raster: Raster) -> Sequence[str] | None:
        """Name the one or two bands with speckle. Any other band, such as an angle or a mask, gets an empty name.

        The darker of two is VH. A single one has the file name's label, or is VH if a tenth is below −20 dB.
        """
        if re.search(_BROWSER_RAW_LAYER, raster.file.path.name, re.I):  # The other band is the data mask.
            return self._parse_file_polarizations(raster)[-1:]
        if raster.band_count > _MAX_UNLABELED_BAND_COUNT or raster.dtypes[0] == np.uint8:
            return None
        samples = _sample_bands(raster)
        indices = [index for index, blocks in enumerate(samples) if backscatter.has_speckle(blocks)]
        if not indices or len(indices) > 2:
            return ("VV", "VH")[: raster.band_count] if raster.band_count <= 2 else None
        polarizations = self._parse_file_polarizations(raster)
        if len(indices) == 2:
            is_darker_first = np.median(samples[indices[0]]) < np.median(samples[indices[1]])
            polarizations = ["VH", "VV"] if is_darker_first else ["VV", "VH"]
        elif len(polarizations) != 1:
            blocks = samples[indices[0]]
            with np.errstate(over="ignore"):
                amplitudes = _estimate_calibration(raster, Band("", raster.file, indices[0] + 1), blocks)(blocks, 0)
            polarizations = ["VH" if backscatter.compute_dark_value(amplitudes) < 0.1 else "VV"]
        names = dict(zip(indices, polarizations, strict=True))
        return [names.get(index, "") for index in range(raster.band_count)]

    def get_rendering_bands(self, product: Product) -> list[Band] | None:
        """Invert Copernicus Browser's grayscale layers, and reject color composites."""
        raster = product.get_raster(product.bands[0])
        file_name = raster.file.path.name
        if re.search(f"{_BROWSER_GAMMA_LAYER}|{_BROWSER_RAW_LAYER}", file_name, re.I):
            label = self._parse_file_polarizations(raster)[-1]
            return [Band(label, raster.file, calibration=_get_browser_calibration(raster))]
        if re.search(f"{_BROWSER_COMPOSITE_LAYER}|{_HYP3_NAME}_rgb", file_name, re.I):
            raise ImageryError(
                f"{product.name}: is a color composite, from which backscatter cannot be recovered; download the VH or "
                "VV band as a TIFF, or pass --bands 1 to search one channel as it is"
            )
        if raster.dtypes[0] == np.uint8:
            return None
        # A user's stack of bands may have the same name as HyP3's preview.
        names = [self.parse_band_label(band.label) for band in product.bands]
        named_bands = zip(names if any(names) else self.infer_band_names(raster) or (), product.bands, strict=False)
        bands = [Band(name, band.file, band.index) for name, band in named_bands if name]
        return sorted(bands, key=lambda band: self.band_positions[band.label])[:1]

    def read_metadata(self, product: Product, bands: Sequence[Band]) -> None:
        """Read the start time and each band's calibration table, or else take the unit that its source declares."""
        if product.is_rendering:
            return
        for band in bands:
            # This replaces a STAC item's scale, which alone does not say whether it gives amplitude, power or decibels.
            band.calibration = (
                read_calibration_table(product, band)
                or _get_stac_decibel_calibration(product, band)
                or _get_browser_calibration(product.get_raster(band))
            )

    def parse_scale_tags(self, gain: float, offset: float) -> Calibration | None:
        """Return None, because the tags do not say whether the unit is amplitude, power or decibels."""
        return None

    def extract_samples(self, patches: Sequence[Patch]) -> list[np.ndarray]:
        """Keep a sea that noise subtraction or quantization has clipped at zero."""
        return backscatter.extract_backscatter_blocks(patches)

    def estimate_calibrations(
        self, product: Product, bands: Sequence[Band], samples: Sequence[np.ndarray]
    ) -> list[Calibration]:
        """Infer each band's unit from its STAC fields, its label, its file name, its value range and its speckle."""
        if any(map(backscatter.is_shifted_decibels, samples)):
            warn_once(
                f"{product.name}: its positive values have the speckle of decibels, so ships may be missed; "
                "pass --unit decibels with the --scale and --offset that restore them"
            )
        return [
            _estimate_calibration(product.get_raster(band), band, blocks)
            for band, blocks in zip(bands, samples, strict=True)
        ]

    def get_transfer_function(self, band: Band) -> TransferFunction:
        """Return a linear function whose slope depends on the polarization."""
        return partial(_amplitude_to_levels, _get_white_amplitude(band.name))

    def get_transfer_formula(self, band_name: str) -> str:
        """See `Sensor.get_transfer_formula`."""
        return f"255 * {{x}} / {_get_white_amplitude(band_name)}"

    def get_geolocation(self, product: Product, band: Band) -> Geolocation:
        """Use the annotation's geolocation grid or the file's control points, corrected to sea level."""
        return read_geolocation(product, band)

    def _parse_file_polarizations(self, raster: Raster) -> list[str]:
        return [name for label in find_band_labels(raster.file.path) if (name := self.parse_band_label(label[0]))]


def _get_white_amplitude(band_name: str | None) -> float:
    return backscatter.CROSS_POL_WHITE_AMPLITUDE if band_name in ("VH", "HV") else backscatter.CO_POL_WHITE_AMPLITUDE


def _amplitude_to_levels(white_amplitude: float, amplitude: np.ndarray) -> np.ndarray:
    return amplitude * (255 / white_amplitude)


def _sample_bands(raster: Raster) -> list[np.ndarray]:
    """Return the (N, 64) sample blocks of each band. N differs between bands, and is 0 for an empty band."""
    windows = get_sample_windows(raster.width, raster.height, CALIBRATION_GRID_SIZE)
    samples = []
    for index in range(1, raster.band_count + 1):
        patches = (read_bands(raster, [index], window, is_8_bit=False) for window in windows)
        samples += backscatter.extract_backscatter_blocks([(planes[0, ..., None], valid) for planes, valid in patches])
    return samples


def _is_incidence_angle(blocks: np.ndarray) -> bool:
    is_smooth = bool(len(blocks)) and not backscatter.has_speckle(blocks)
    return is_smooth and _MIN_INCIDENCE_DEGREES < np.median(blocks) < _MAX_INCIDENCE_DEGREES


def _get_browser_calibration(raster: Raster) -> Calibration | None:
    """Return the inverse of the script of a Copernicus Browser layer, or None if the unit must be estimated."""
    file_name, dtype = raster.file.path.name, raster.dtypes[0]
    gain = 1 / np.iinfo(dtype).max if dtype.kind == "u" else 1.0  # Integer formats span the script's 0 to 1.
    if layer := re.search(_BROWSER_GAMMA_LAYER, file_name, re.I):
        if "linear" in layer[0].lower():
            return Calibration(gain / 2, unit="power")
        # The script maps −20 dB to 0 and 0 dB to 1. A custom script under the same name may return decibels.
        if dtype.kind != "u" and len(blocks := _sample_bands(raster)[0]) and backscatter.is_decibels(blocks):
            return None
        return Calibration(20 * gain, -20, "decibels")
    is_raw_integer = dtype.kind == "u" and re.search(_BROWSER_RAW_LAYER, file_name, re.I)
    return Calibration(gain, unit="power") if is_raw_integer else None


def _get_stac_scale(band: Band) -> tuple[float, float] | None:
    """Return the (gain, offset) that the band's STAC asset declares, or None if it declares no conversion."""
    gain, offset = (band.stac_fields.get(key, band.stac_fields.get(f"raster:{key}")) for key in ("scale", "offset"))
    scale = (1.0 if gain is None else float(gain), float(offset or 0))
    return None if scale == (1, 0) else scale


def _get_stac_decibel_calibration(product: Product, band: Band) -> Calibration | None:
    """Return the calibration of integers that a STAC asset scales to decibels. Other units depend on the values."""
    scale, is_integer = _get_stac_scale(band), product.get_dtype(band).kind != "f"
    is_decibels = re.search("db|decibel", str(band.stac_fields.get("unit")), re.I)
    return Calibration(*scale, "decibels") if scale and is_integer and is_decibels else None


def _estimate_calibration(raster: Raster, band: Band, blocks: np.ndarray) -> Calibration:
    """Estimate the calibration of a band's (N, 64) stored values, including its STAC scale or its scale tags."""
    file_name, scale = raster.file.path.name, _get_stac_scale(band) or raster.scales[band.index - 1]
    unit = backscatter.parse_linear_unit(str(band.stac_fields.get("unit")))
    # Unsigned integers that look like a product's digital numbers are treated so, whatever their name says.
    if not unit and (scale or blocks.dtype.kind != "u"):
        unit = backscatter.parse_linear_unit(f"{band.label} {file_name}")
        unit = unit or ("power" if re.search(_POWER_FILE_REGEX, file_name, re.I) else None)
    return backscatter.estimate_backscatter_calibration(blocks, _get_white_amplitude(band.name), unit, scale)
