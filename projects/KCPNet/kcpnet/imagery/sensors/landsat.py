"""Landsat 4 to 9, calibrated to reflectance."""

import math
import re
from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from ...errors import ImageryError
from ..acquisition_time import parse_time
from ..io.storage import RemoteFile
from ..products.landsat_mtl import MtlGroups, flatten_groups, make_mtl_georeference, parse_mtl_text, read_mtl_file
from ..products.naming import FilePatterns
from ..products.product import Band, Product
from ..products.renderings import (
    BROWSER_INDEX_REGEX,
    BROWSER_INTERVAL_REGEX,
    BROWSER_RAW_REGEX,
    BROWSER_WHITE_REFLECTANCE,
    calibrate_browser_bands,
    get_unit_gain,
    make_rendering_bands,
)
from ..radiometry.normalization import DARK_LEVEL, Calibration, TransferFunction
from .base import Geolocation, Sensor, is_float_reflectance, warn_once

_MTL_SUFFIX_REGEX = r"_MTL\.(txt|xml|json)"
_HLS_REGEX = r"HLS2?[-._]?L30"
_BROWSER_DATASET_REGEX = r"Landsat[_ ]\d[-\w+ ]*?[_ ]L[12]_"
_LEVELS_PER_REFLECTANCE = 1000
_KNEE_LEVEL = 128  # The transfer function is linear up to this level and logarithmic above it.
_SHOULDER_LEVELS = 60
_SURFACE_REFLECTANCE = Calibration(2.75e-5, -0.2)  # Collection 2, Level 2.
_SCALED_REFLECTANCE = Calibration(1e-4)  # HLS, and Collection 1 surface and top-of-atmosphere reflectance.
_SCALED_REFLECTANCE_NODATA = -9999
_OLI_LEVEL_1_GAIN, _OLI_LEVEL_1_OFFSET = 2e-5, -0.1  # The same in every band and scene.
_MAX_REFLECTANCE_GAIN = 0.01  # The gains of 8-bit bands are below this for reflectance, and above it for radiance.
_MAX_MEDIAN_REFLECTANCE = 2.0  # Even the red radiance of water is higher, in W/(m² sr µm).
_TYPICAL_SUN_ELEVATION_SINE = 0.8
_SUPPORTED_INSTRUMENTS = "only TM, ETM+ and OLI of Landsat 4, 5, 7, 8 and 9 are supported"


class Landsat(Sensor):
    """Landsat 8 and 9 (OLI).

    Level 1 is calibrated to top-of-atmosphere reflectance and Level 2 to surface reflectance. The default bands are
    fused into one grayscale channel, as in the ISDD dataset.
    """

    name = "landsat"
    display_name = "Landsat"
    identifier_regex = (
        rf"(?<![a-z0-9])L[COTEM]0?[4-9](_|\d{{13}})|landsat|_MTL\.|(?<![a-z0-9])SR_B(and)?\d|{_HLS_REGEX}"
    )
    platform_tags = ("SPACECRAFT_ID",)
    file_patterns = FilePatterns(
        product_prefix=r"L[COTE]0[4-9]_",
        file_prefix=(
            r"L[COTEM]0[1-9]_L[12]\w\w_\d{6}_\d{8}_\d{8}_\d\d_\w\w_"
            f"|{BROWSER_INTERVAL_REGEX}{_BROWSER_DATASET_REGEX}"
        ),
        band_code=r"B\d",
        band_prefix=r"S[RT]_|(?:sr|toa|bt)_",
        ancillary_name=(
            rf"{_HLS_REGEX}.*[._][SV][AZ]A(?![a-z])|{_BROWSER_DATASET_REGEX}(?:{BROWSER_INDEX_REGEX})"
            r"|^L[COTE]0?[4-9]\w*_(?:qa|sr_aerosol|atmos_opacity|cfmask(?:_conf)?|(?:azimuth|zenith)_band\d+|sr_[a-z]+i)$"
        ),
        rendering_name=f"{_BROWSER_DATASET_REGEX}(?!{BROWSER_RAW_REGEX}|custom)",
        mask_layer=r"B?QA|VAA|VZA|SAA|SZA|ST_[A-Z]+|ATMOS|GM",
        preview_layer=r"thumb",
        ancillary_layer=r"TIR|QB|refl|aerosol",
        metadata_suffix=_MTL_SUFFIX_REGEX,
    )

    band_positions: ClassVar = {
        **{"B1": 443, "B2": 482, "B3": 562, "B4": 655, "B5": 865, "B6": 1610, "B7": 2200},
        **{"B8": 590, "B9": 1375, "B10": 10_900, "B11": 12_000},
    }
    common_names: ClassVar = {
        **{"coastal": "B1", "blue": "B2", "green": "B3", "red": "B4", "nir": "B5", "nir08": "B5"},
        **{"swir16": "B6", "swir1": "B6", "swir22": "B7", "swir2": "B7", "pan": "B8", "cirrus": "B9"},
        **{"coastal_aerosol": "B1", "near_infrared": "B5", "swir_1": "B6", "swir_2": "B7"},
    }
    default_bands: ClassVar[tuple[str, ...]] = ("B7", "B5", "B4")
    grayscale_weights = (0.299, 0.587, 0.114)  # The BT.601 luma weights of red, green and blue.
    stack_bands: ClassVar = {6: ("B2", "B3", "B4", "B5", "B6", "B7"), 7: ("B1", "B2", "B3", "B4", "B5", "B6", "B7")}

    def matches_metadata(self, product: Product, description: str) -> bool:
        """Also match a raster that embeds its MTL file as a tag."""
        is_named = "MTL" in product.tags or super().matches_metadata(product, description)
        return is_named and not _has_foreign_band(product)

    def matches_bands(self, product: Product) -> bool:
        """Match three or more bands at 30 m that include the second shortwave infrared band."""
        bands = [band for band in product.bands if self.parse_band_label(band.label)]
        has_swir = any(re.fullmatch(r"swir_?\d+|B0?7", band.label, re.I) for band in bands)
        # Sentinel-2 pads its band numbers too, and its near infrared band is B08.
        if len(bands) < 3 or not has_swir or _has_foreign_band(product) or "B08" in _get_labels(product):
            return False
        georeference = product.get_raster(bands[-1]).georeference
        return georeference is not None and 25 < max(georeference.gsd) < 31

    def get_instrument(self, product: Product, description: str) -> "Landsat":
        """Distinguish OLI from TM and ETM+ by the MTL file, or else by the product's name or its set of bands."""
        groups = _read_mtl(product)
        if groups is None:
            if re.search(r"(?<![a-z0-9])(LM0[1-5]_|Landsat_1-5_MSS)", description, re.I):
                raise ImageryError(f"{product.name}: {_SUPPORTED_INSTRUMENTS}")
            if re.search(r"(?<![a-z0-9])L[TE]0?[457](_|\d{13})|landsat[-_ ]?[457]", description, re.I):
                return ThematicMapper()
            is_oli = re.search(rf"(?<![a-z0-9])L[CO]0?[89]|landsat[-_ ]?[89]|{_HLS_REGEX}", description, re.I)
            return ThematicMapper() if not is_oli and _has_thematic_mapper_bands(product) else self
        fields = flatten_groups(groups)
        spacecraft = fields.get("SPACECRAFT_ID", "")
        if not re.fullmatch(r"LANDSAT_?[45789]", spacecraft, re.I) or fields.get("SENSOR_ID") == "MSS":
            raise ImageryError(f"{product.name}: {_SUPPORTED_INSTRUMENTS}")
        return self if spacecraft[-1] in "89" else ThematicMapper()

    def parse_band_label(self, label: str) -> str | None:
        """Parse a band number such as "B4", "B04" or "Band 4" anywhere in `label`, or a common name."""
        # "B08" is excluded, so that a Sentinel-2 model's near infrared band never selects the panchromatic band.
        if match := re.search(r"(?<![A-Z0-9])B(?:AND[ _]?)?(?!08)0?([1-9]\d?)(?![A-Z0-9])", label.upper()):
            label = f"B{match[1]}"
        return super().parse_band_label(label)

    def get_rendering_bands(self, product: Product) -> list[Band] | None:
        """Convert the Copernicus Browser's linearly scaled layers."""
        band = product.bands[0]
        match = re.search(f"{_BROWSER_DATASET_REGEX}(?!custom)(.*)", band.file.path.stem, re.I)
        if not match:
            return None
        layer, gain = match[1], get_unit_gain(product, band)
        if re.match(BROWSER_RAW_REGEX, layer, re.I) and (name := self.parse_band_label(layer)):
            channels = [(name, 1)] * len(self.default_bands)
        elif re.match("true.color|false.color", layer, re.I):
            colors = ("red", "green", "blue") if layer.lower().startswith("true") else ("nir", "red", "green")
            channels = [(self.common_names[color], index) for index, color in enumerate(colors, 1)]
            gain *= BROWSER_WHITE_REFLECTANCE
        else:
            channels = []
        advice = f"download the raw bands {', '.join(self.default_bands)} as TIFF"
        if not channels or self.get_spectral_region(channels[0][0]) == "thermal":
            raise ImageryError(f"{product.name}: the layer {layer} cannot be converted to reflectance; {advice}")
        labels = ", ".join(dict(channels))
        warn_once(f"{product.name}: is a display image of {labels}, in which ships may be missed; {advice}")
        return make_rendering_bands(product, channels, Calibration(gain))

    def read_metadata(self, product: Product, bands: Sequence[Band]) -> None:
        """Read the acquisition time, and each band's calibration from its name, the MTL file or the STAC item."""
        if product.is_rendering:
            return
        groups = _read_mtl(product)
        if groups is not None:
            fields = flatten_groups(groups)
            time = parse_time(f"{fields.get('DATE_ACQUIRED')}T{fields.get('SCENE_CENTER_TIME')}")
            product.time = time or product.time
        reflective_bands = [band for band in bands if band.name and not self._is_thermal(band)]
        calibrate_browser_bands(product, reflective_bands, _BROWSER_DATASET_REGEX)
        for band in reflective_bands:
            if product.get_dtype(band).kind != "f":
                band.calibration = _get_declared_calibration(product, band, groups)

    def estimate_calibrations(
        self, product: Product, bands: Sequence[Band], samples: Sequence[np.ndarray]
    ) -> list[Calibration] | None:
        """Infer the processing level from the data type, the darkest values and the file name."""
        if any(map(self._is_thermal, bands)):
            return None
        darkest = min(np.quantile(sample, 0.002) for sample in samples)
        description = _describe_band(product, bands[0])
        is_snap_float = samples[0].dtype.kind == "f" and "NEAR_INFRARED" in _get_labels(product)
        if is_snap_float and darkest < 3000 and max(map(np.median, samples)) > _MAX_MEDIAN_REFLECTANCE:
            raise ImageryError(
                f"{product.name}: its values appear to be radiance, which is SNAP's default for Landsat; "
                "export reflectance, or pass the product's directory"
            )
        if is_float_reflectance(samples):
            calibration = Calibration()
        elif samples[0].dtype == np.uint8:  # Approximates the Level 1 digital numbers of Landsat 4 to 7.
            calibration = Calibration(0.003, -0.01)
        elif darkest < 3000:  # No offset: zero reflectance is 5,000 in Level 1 and 7,273 in Level 2.
            calibration = _SCALED_REFLECTANCE
        elif re.search(r"SR_|_L2S", description) or (darkest > 6800 and "_L1" not in description):
            calibration = _SURFACE_REFLECTANCE
        else:
            sun_factor = _get_sun_factor(product, _read_mtl(product)) or _TYPICAL_SUN_ELEVATION_SINE
            calibration = Calibration(_OLI_LEVEL_1_GAIN / sun_factor, _OLI_LEVEL_1_OFFSET / sun_factor)
        return [calibration] * len(bands)

    def get_transfer_function(self, band: Band) -> TransferFunction:
        """Return a linear function with a logarithmic shoulder."""
        return _reflectance_to_levels

    def get_transfer_formula(self, band_name: str) -> str:
        """See `Sensor.get_transfer_formula`."""
        levels = f"{_LEVELS_PER_REFLECTANCE} * {{x}} + {DARK_LEVEL}"
        shoulder = f"{_SHOULDER_LEVELS} * log(1 + max({levels} - {_KNEE_LEVEL}, 0) / {_SHOULDER_LEVELS})"
        return f"min({levels}, {_KNEE_LEVEL}) + {shoulder}"

    def get_geolocation(self, product: Product, band: Band) -> Geolocation:
        """Fall back to the MTL file's grid, or else to the nominal GSD, if a band file has no georeference."""
        raster = product.get_raster(band)
        groups = None if raster.georeference else _read_mtl(product)
        if groups is None:
            return super().get_geolocation(product, band)
        georeference = make_mtl_georeference(flatten_groups(groups), raster, is_panchromatic=band.name == "B8")
        gsd = 15.0 if band.name == "B8" else 30.0
        if not georeference:
            warn_once(
                f"{product.name}: has no CRS, and its MTL file describes no grid of {raster.width}×{raster.height} "
                f"pixels, so ships get no positions. A GSD of {gsd:g} m is assumed; pass --gsd if it was resampled"
            )
        return georeference, (gsd, gsd)

    def _is_thermal(self, band: Band) -> bool:
        return band.name is not None and self.get_spectral_region(band.name) == "thermal"


class ThematicMapper(Landsat):
    """Landsat 4, 5 and 7 (TM and ETM+), whose band numbers differ from OLI's."""

    band_positions: ClassVar = {
        **{"B1": 485, "B2": 560, "B3": 660, "B4": 830},
        **{"B5": 1650, "B6": 11_450, "B7": 2215, "B8": 710},
    }
    common_names: ClassVar = {
        **{"blue": "B1", "green": "B2", "red": "B3", "nir": "B4", "nir08": "B4"},
        **{"swir16": "B5", "swir1": "B5", "swir22": "B7", "swir2": "B7", "pan": "B8"},
        **{"near_infrared": "B4", "swir_1": "B5", "swir_2": "B7"},
    }
    default_bands = ("B7", "B4", "B3")
    stack_bands: ClassVar = {6: ("B1", "B2", "B3", "B4", "B5", "B7"), 7: ("B1", "B2", "B3", "B4", "B5", "B6", "B7")}


def _reflectance_to_levels(reflectance: np.ndarray) -> np.ndarray:
    levels = reflectance * _LEVELS_PER_REFLECTANCE + DARK_LEVEL
    excess = np.maximum(levels - _KNEE_LEVEL, 0)
    return np.minimum(levels, _KNEE_LEVEL) + _SHOULDER_LEVELS * np.log1p(excess / _SHOULDER_LEVELS)


def _get_labels(product: Product) -> set[str]:
    return {band.label.upper() for band in product.bands}


def _has_foreign_band(product: Product) -> bool:
    """Return whether a band is labeled 8A or has a number above 11, which no Landsat band does."""
    return any(re.fullmatch(r"B(8A|1[2-9]|[2-9]\d|\d{3,})", label) for label in _get_labels(product))


def _has_thematic_mapper_bands(product: Product) -> bool:
    """Return whether band 6 is thermal, or is the only one of bands 1 to 7 that a stack omits."""
    labels = {label.removeprefix("SR_") for label in _get_labels(product)}
    lacks_only_band_6 = {f"B{number}" for number in range(1, 8)} - labels == {"B6"}
    return lacks_only_band_6 or not labels.isdisjoint({"ST_B6", "B6_VCID_1"})


def _describe_band(product: Product, band: Band) -> str:
    """Join the band's label, its file name and the STAC item's identifiers, which may name the processing level."""
    return f"{band.label} {band.file.path.name} {product.tags.get('PLATFORM', '')}"


def _read_mtl(product: Product) -> MtlGroups | None:
    """Read the product's MTL file or its embedded copy. Return None if it has neither, or does not need it."""
    if file := product.find_metadata(r"_MTL\.txt") or product.find_metadata(_MTL_SUFFIX_REGEX):
        # Level 2 coefficients are constant, so they are not worth a request.
        return None if isinstance(file, RemoteFile) and "_L2S" in file.path.name else read_mtl_file(file)
    return parse_mtl_text(product.tags["MTL"]) if "MTL" in product.tags else None


def _get_declared_calibration(product: Product, band: Band, groups: MtlGroups | None) -> Calibration | None:
    """Return the calibration of an integer reflective band, or None if it must be estimated."""
    description = _describe_band(product, band)
    # A Collection 1 reflectance product includes the MTL file of its Level 1 source, which does not apply to it.
    if re.search(rf"(?<![a-z])(sr|toa)_band\d|{_HLS_REGEX}", description, re.I):
        return _SCALED_REFLECTANCE
    if product.get_raster(band).nodata[band.index - 1] == _SCALED_REFLECTANCE_NODATA and not band.calibration:
        return None
    # A Level 2 file also contains the Level 1 coefficients, under the same keys.
    if level_2_fields := (groups or {}).get("LEVEL2_SURFACE_REFLECTANCE_PARAMETERS"):
        return _parse_coefficients(product, band, level_2_fields, 1.0)
    if re.search(r"SR_B\d|_L2S", description):
        return band.calibration
    if groups is not None:
        return _parse_coefficients(product, band, flatten_groups(groups), _get_sun_factor(product, groups))
    if not band.stac_fields or "_L1" not in description:
        return band.calibration
    # A Level 1 item's scale and offset give radiance, or reflectance without the correction for the sun elevation.
    if product.get_dtype(band) != np.uint8:
        gain, offset = _OLI_LEVEL_1_GAIN, _OLI_LEVEL_1_OFFSET
    elif band.calibration and band.calibration.gain < _MAX_REFLECTANCE_GAIN:
        gain, offset = float(band.calibration.gain), band.calibration.offset
    else:
        return None
    sun_factor = _get_sun_factor(product, None) or _TYPICAL_SUN_ELEVATION_SINE
    return Calibration(gain / sun_factor, offset / sun_factor)


def _parse_coefficients(product: Product, band: Band, fields: dict[str, str], sun_factor: float | None) -> Calibration:
    assert band.name
    try:
        gain, offset = (float(fields[f"REFLECTANCE_{term}_BAND_{band.name[1:]}"]) for term in ("MULT", "ADD"))
        if not (0 < gain < math.inf and math.isfinite(offset) and sun_factor):
            raise ValueError(f"gain {gain}, offset {offset}, sine of the sun elevation {sun_factor}")
    except (KeyError, ValueError) as error:
        raise ImageryError(
            f"{product.name}: a reflectance coefficient or the sun elevation is missing or invalid ({error})"
        ) from error
    return Calibration(gain / sun_factor, offset / sun_factor)


def _get_sun_factor(product: Product, groups: MtlGroups | None) -> float | None:
    """Return the sine of the sun elevation in the MTL file or the STAC item, or None if it is missing or invalid."""
    fields = product.properties | flatten_groups(groups or {})
    keys = ("SUN_ELEVATION", "view:sun_elevation", "eo:sun_elevation")
    try:
        sine = math.sin(math.radians(float(next((fields[key] for key in keys if key in fields), math.nan))))
    except (TypeError, ValueError):
        return None
    if sine <= 0:
        raise ImageryError(f"{product.name}: a night scene (SUN_ELEVATION <= 0) has no reflectance")
    return None if math.isnan(sine) else sine
