"""Sentinel-2 Level 1C and 2A, calibrated to reflectance."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from ...errors import ImageryError
from ..acquisition_time import parse_time
from ..geo.georeference import AffineGeoreference
from ..io.raster import Raster
from ..io.storage import RemoteFile
from ..products.naming import FilePatterns, get_band_directory, has_word
from ..products.product import Band, Product
from ..products.renderings import (
    BROWSER_INDEX_REGEX,
    BROWSER_INTERVAL_REGEX,
    BROWSER_RAW_REGEX,
    BROWSER_WHITE_REFLECTANCE,
    ToneCurveCalibration,
    calibrate_browser_bands,
    estimate_white_level,
    get_unit_gain,
    make_rendering_bands,
)
from ..radiometry.normalization import Calibration, TransferFunction
from .base import Geolocation, Sensor, is_float_reflectance, warn_once

_WHITE_REFLECTANCE = 0.6  # Maps to level 255.
_QUANTIFICATION_VALUE = 10_000
_RADIOMETRIC_OFFSET = -1000  # Applies from processing baseline 04.00 (January 2022).
_MIN_DN_WITH_OFFSET = 850  # Below 1,000 because surface reflectance over water can be slightly negative.
_MAX_WATER_DN_WITH_OFFSET = 1650  # Turbid water reflects up to 0.065.
_PRODUCT_METADATA_REGEX = r"MTD_MSIL(1C|2A)\.xml"
_TILE_METADATA_REGEX = r"(MTD_TL|(?<!product_)metadata)\.xml"
_HLS_REGEX = r"HLS2?[-._]?S30"
_BROWSER_PRODUCT_REGEX = r"Sentinel-2[_ ]L(?:1C|2A)_"
_BROWSER_DATASET_REGEX = rf"(?:{_BROWSER_PRODUCT_REGEX}|Sentinel-2_Quarterly_Mosaics_)"
_BROWSER_LEVEL_1_GAMMA, _BROWSER_LEVEL_2_GAMMA = 2.3, 1.8  # Of the true color tone curve.
TCI_WHITE_REFLECTANCE = 0.25
# The label and the 1-based index of each channel that replaces one of the default bands.
_TRUE_COLOR_CHANNELS = (("B04", 1), ("B03", 2), ("B02", 3))
_LINEAR_LAYER_CHANNELS = {
    "false_color": (("B08", 1), ("B08", 1), ("B04", 2)),
    "swir": (("B12", 1), ("B8A", 2), ("B04", 3)),
}
_OTHER_LAYER_REGEX = rf"false.?colou?r|swir|{BROWSER_RAW_REGEX}"
_INFRARED_BANDS = ("B08", "B8A", "B11", "B12")
_WAVELENGTHS_NM = {
    **{"B01": 443, "B02": 490, "B03": 560, "B04": 665, "B05": 705, "B06": 740, "B07": 783},
    **{"B08": 842, "B8A": 865, "B09": 945, "B10": 1375, "B11": 1610, "B12": 2190},
}


class Sentinel2(Sensor):
    """The MultiSpectral Instrument of Sentinel-2."""

    name = "sentinel2"
    display_name = "Sentinel-2"
    identifier_regex = (
        r"(?<![a-z0-9])(S2[A-D]?_|T\d\d[A-Z]{3}_\d{8}T|\d{8}T\d{6}_T\d\d[A-Z]{3}|TCI(_\d0m)?\.)"
        f"|sentinel[-_ ]?2|MTD_MSIL|{_HLS_REGEX}"
    )
    platform_tags = ("SPACECRAFT_NAME", "DATATAKE_1_SPACECRAFT_NAME")
    stack_regex = r"S2[A-D]_MSIL"
    stack_band_counts = (12, 13)
    file_patterns = FilePatterns(
        product_prefix=r"S2[A-D]_",
        file_prefix=rf"T\d\d[A-Z]{{3}}_\d{{8}}T\d{{6}}_|{BROWSER_INTERVAL_REGEX}{_BROWSER_DATASET_REGEX}",
        band_code=r"B\d",
        band_suffix=r"^_\d0m",
        ancillary_name=rf"{_HLS_REGEX}.*[._][SV][AZ]A(?![a-z])|{_BROWSER_DATASET_REGEX}(?:{BROWSER_INDEX_REGEX})",
        rendering_name=(
            r"(?<![a-z0-9])TCI(?:_\d0m)?$|T\d{6}_TCI_"
            f"|{_BROWSER_DATASET_REGEX}(?!{BROWSER_RAW_REGEX}|custom)"
        ),
        mask_prefix=r"MSK_[A-Z]{6}_",
        mask_layer=r"SCL|AOT|WVP|CLD|SNW|CLDPRB|SNWPRB|MSK|QA\d\d",
        preview_layer=r"TCI|PVI",
        layer_affix=r"^L2A_|_\d0m(?=_|$)",
        sidecar_metadata=r"(MTD_TL|(granule_)?metadata)\.xml",
        directory_metadata=rf"manifest\.safe|{_PRODUCT_METADATA_REGEX}",
        directory_suffix=r"\.SAFE",
        data_directory=r"GRANULE",
        resolution_directory=r"R\d0m",
        mask_directory=r"qi",
    )

    band_positions = _WAVELENGTHS_NM
    common_names: ClassVar = {
        **{"coastal": "B01", "blue": "B02", "green": "B03", "red": "B04", "rededge1": "B05", "rededge2": "B06"},
        **{"rededge3": "B07", "nir": "B08", "nir08": "B8A", "nir09": "B09", "cirrus": "B10"},
        **{"swir16": "B11", "swir1": "B11", "swir22": "B12", "swir2": "B12"},
    }
    default_bands = ("B11", "B08", "B04")
    stack_bands: ClassVar = {
        4: ("B02", "B03", "B04", "B08"),
        5: ("B02", "B03", "B04", "B08", "B11"),
        6: ("B02", "B03", "B04", "B08", "B11", "B12"),
        10: [band for band in _WAVELENGTHS_NM if band not in ("B01", "B09", "B10")],
        12: [band for band in _WAVELENGTHS_NM if band != "B10"],
        13: list(_WAVELENGTHS_NM),
    }

    def matches_bands(self, product: Product) -> bool:
        """Match Sentinel-2 band labels at a plausible GSD. Labels alone are not enough, as many sensors use them."""
        if _has_true_color_labels(product):
            return True
        bands = self._get_labeled_bands(product)
        if not bands:
            return False
        gsd = self._get_reference_gsd(product, bands)
        is_zero_padded = any(re.match(r"B(0\d|8A)", band.label, re.I) for band in bands.values())
        is_named_after_band = next(iter(bands.values())).file.path.stem.upper() in bands
        # In the Arctic, a 10 m Web Mercator pixel covers 4 m of ground.
        if is_zero_padded and (len(bands) > 1 or is_named_after_band) and (gsd is None or 3.5 < gsd < 65):
            return True
        if gsd is not None and 3.5 < gsd < 65 and {"B8", "B12"} <= {band.label.upper() for band in bands.values()}:
            return True  # Earth Engine's labels, at any export scale.
        has_infrared = len(bands) > 1 and not bands.keys().isdisjoint({"B08", "B11", "B12"})
        return gsd is not None and 8 < gsd < 21 and (is_zero_padded or has_infrared)

    def _get_labeled_bands(self, product: Product) -> dict[str, Band]:
        """Return the bands that have Sentinel-2 labels by name, or none if any band number exceeds 12."""
        numbers = [int(number) for band in product.bands for number in re.findall(r"^B(\d+)$", band.label, re.I)]
        if max(numbers, default=0) > 12:
            return {}
        return {name: band for band in product.bands if (name := self.parse_band_label(band.label))}

    def _get_reference_gsd(self, product: Product, bands: Mapping[str, Band]) -> float | None:
        """Return the GSD in meters of B08, B04 or else the first of `bands`, or None if it has no georeference."""
        band = bands.get("B08") or bands.get("B04") or next(iter(bands.values()))
        georeference = product.get_raster(band).georeference
        return max(georeference.gsd) if georeference else None

    def parse_band_label(self, label: str) -> str | None:
        """Parse a band number such as "B8", "B08" or "Band 8A" anywhere in `label`, or a common name."""
        if label.startswith("view_"):  # SNAP's viewing angles, such as view_zenith_B4.
            return None
        if match := re.search(r"(?<![A-Z0-9])B(?:AND[ _]?)?(8A|\d\d?)(?![A-Z0-9])", label.upper()):
            label = f"B{match[1]:0>2}"
        return super().parse_band_label(label)

    def infer_band_names(self, raster: Raster) -> Sequence[str] | None:
        """Also name the spectral bands of a whole resampled product, which precede its masks and angles."""
        match = re.search(r"S2[A-D]_MSIL(1C|2A)", raster.file.path.name)
        if match and raster.band_count > len(_WAVELENGTHS_NM):
            return self.stack_bands[13 if match[1] == "1C" else 12]
        return super().infer_band_names(raster)

    def is_true_color(self, product: Product, requested_bands: Sequence[int | str]) -> bool:
        """Match a true color rendering, an 8-bit color image of unknown bands, and B04, B03 and B02 alone."""
        visible_bands = [name for name, _ in _TRUE_COLOR_CHANNELS]
        if requested_bands:
            return [self.parse_band_label(str(band)) for band in requested_bands] == visible_bands
        if labeled_bands := self._get_labeled_bands(product):
            return labeled_bands.keys() >= {*visible_bands} and labeled_bands.keys().isdisjoint(_INFRARED_BANDS)
        if not product.is_single_file:
            return False
        stem, raster = product.bands[0].file.path.stem, product.get_raster(product.bands[0])
        if raster.band_count not in (3, 4) or re.search(_OTHER_LAYER_REGEX, stem, re.I):
            return False
        return raster.dtypes[0] == np.uint8 or _is_named_true_color(product)

    def get_rendering_bands(self, product: Product) -> list[Band] | None:
        """Convert a true color image (TCI), or a layer of the Copernicus Browser."""
        band = product.bands[0]
        stem, gain = band.file.path.stem, get_unit_gain(product, band)
        is_color = product.get_raster(band).band_count >= len(_TRUE_COLOR_CHANNELS)
        if match := re.search(f"{_BROWSER_DATASET_REGEX}(?!custom)(.*)", stem, re.I):
            channels, calibration = self._parse_browser_layer(product, match[1], gain)
        elif is_color and _is_named_true_color(product):
            channels = _TRUE_COLOR_CHANNELS
            calibration = Calibration(TCI_WHITE_REFLECTANCE / estimate_white_level(product))
        else:
            if is_color and product.get_raster(band).georeference:
                warn_once(
                    f"{product.name}: its bands are unknown, so its 8-bit values are used unchanged. If it is a true "
                    "color image (TCI), end its name with _TCI; bands B08 and B11 give better results"
                )
            return None
        labels = ", ".join(dict(channels))
        warn_once(
            f"{product.name}: is a display image of {labels}, in which more ships are missed; the product's bands "
            "B04, B08 and B11 give better results"
        )
        return make_rendering_bands(product, channels, calibration)

    def _parse_browser_layer(
        self, product: Product, layer: str, gain: float
    ) -> tuple[Sequence[tuple[str, int]], Calibration]:
        """Return the channels and the calibration of a layer whose stored values times `gain` range from 0 to 1."""
        if re.match(BROWSER_RAW_REGEX, layer, re.I) and (name := self.parse_band_label(layer)):
            return [(name, 1)] * len(self.default_bands), Calibration(gain)
        # The name may end in a suffix such as " (1)" or "_crop", but these words denote other layers.
        title = "" if has_word(layer, "urban|IR") else layer.lower().replace(" ", "_")
        if title.startswith("true_color"):
            gamma = _BROWSER_LEVEL_1_GAMMA if "L1C" in product.bands[0].file.path.name else _BROWSER_LEVEL_2_GAMMA
            return _TRUE_COLOR_CHANNELS, ToneCurveCalibration(gain, gamma=gamma)
        for prefix, channels in _LINEAR_LAYER_CHANNELS.items():
            if title.startswith(prefix):
                return channels, Calibration(gain * BROWSER_WHITE_REFLECTANCE)
        raise ImageryError(
            f"{product.name}: the layer {layer} cannot be converted to reflectance; download the raw bands B04, B08 "
            "and B11 as TIFF, or the layer True color"
        )

    def filter_band_files(self, bands: list[Band], product_name: str) -> list[Band]:
        """Remove the per-band quality indicators, and reject products that contain several tiles."""
        bands = [band for band in bands if "QI_DATA" not in band.file.path.parts]
        if len({get_band_directory(band.file.path) for band in bands if "IMG_DATA" in band.file.path.parts}) > 1:
            raise ImageryError(
                f"{product_name}: contains several tiles, as products from before 2017 do; "
                "copy each IMG_DATA directory out of the product"
            )
        return bands

    def read_metadata(self, product: Product, bands: Sequence[Band]) -> None:
        """Read the sensing time, the quantification value and the radiometric offsets."""
        tile_file = product.find_metadata(_TILE_METADATA_REGEX)
        if tile_file and not isinstance(tile_file, RemoteFile):
            tile_time = parse_time(tile_file.read_xml().findtext(".//SENSING_TIME"))
            product.time, product.has_tile_time = tile_time or product.time, bool(tile_time)
        if product.is_rendering:
            return
        calibrate_browser_bands(product, bands, _BROWSER_PRODUCT_REGEX)
        for band in bands:
            if re.search(_HLS_REGEX, band.file.path.name, re.I) and product.get_dtype(band).kind != "f":
                band.calibration = _make_calibration(0)
            # GDAL copies these tags from a product to the rasters that are cropped from it.
            tags = product.get_raster(band).band_tags[band.index - 1]
            offset = tags.get("BOA_ADD_OFFSET") or tags.get("RADIO_ADD_OFFSET")
            if offset == str(_RADIOMETRIC_OFFSET) and product.get_dtype(band) == np.uint16:
                band.calibration = band.calibration or _make_calibration(_RADIOMETRIC_OFFSET)
        file = product.find_metadata(_PRODUCT_METADATA_REGEX)
        # A catalog that reports on the offset may have subtracted it, without changing the product's metadata.
        if not file or _get_offset_flags(product.properties):
            return
        if isinstance(file, RemoteFile) and all(band.calibration for band in bands):
            return
        root = file.read_xml()
        product.time = product.time or parse_time(root.findtext(".//PRODUCT_START_TIME"))
        band_names = list(self.band_positions)
        try:
            quantification = float(root.xpath("string(//QUANTIFICATION_VALUE | //*[contains(name(), 'BOA_QUANT')])"))
            offsets = {
                band_names[int(element.get("band_id"))]: float(element.text)
                for element in root.iter("BOA_ADD_OFFSET", "RADIO_ADD_OFFSET")
            }
            for band in bands:
                # A band that was converted to floating point does not hold the product's digital numbers.
                if band.name and product.get_dtype(band).kind != "f":
                    band.calibration = _make_calibration(offsets.get(band.name, 0), quantification)
        except (ArithmeticError, LookupError, TypeError, ValueError) as error:
            raise ImageryError(f"{file}: the quantification value or an offset is invalid ({error})") from error

    def adjust_stac_calibration(
        self, calibration: Calibration | None, properties: Mapping[str, Any]
    ) -> Calibration | None:
        """Apply the `boa_offset_applied` and `s2:processing_baseline` properties."""
        # Earth Search lists the offset even if it has subtracted it. A false flag is often wrong, so in that case the
        # calibration is estimated from the pixel values.
        if flags := _get_offset_flags(properties):
            predates_offset = float(properties.get("s2:processing_baseline", 4)) < 4
            return _make_calibration(0) if any(flags) or predates_offset else None
        if calibration is None and "s2:processing_baseline" in properties:
            return _make_calibration(_RADIOMETRIC_OFFSET if float(properties["s2:processing_baseline"]) >= 4 else 0)
        return calibration

    def parse_scale_tags(self, gain: float, offset: float) -> Calibration:
        """Accept tags that convert to reflectance, and tags that only remove the offset from the digital numbers."""
        if gain < 0.01:
            return Calibration(gain, offset)
        return Calibration(gain / _QUANTIFICATION_VALUE, offset / _QUANTIFICATION_VALUE)

    def estimate_calibrations(
        self, product: Product, bands: Sequence[Band], samples: Sequence[np.ndarray]
    ) -> list[Calibration]:
        """Infer from the darkest values whether the digital numbers include the radiometric offset."""
        if is_float_reflectance(samples):
            # Digital numbers that were only divided by 10,000 leave water slightly above 0.1 in every band.
            dark_dns = [np.quantile(sample, 0.002) * _QUANTIFICATION_VALUE for sample in samples]
            has_offset = all(_MIN_DN_WITH_OFFSET <= dn < _MAX_WATER_DN_WITH_OFFSET for dn in dark_dns)
            return [Calibration(1.0, _RADIOMETRIC_OFFSET / _QUANTIFICATION_VALUE if has_offset else 0.0)] * len(bands)
        # Without the offset, water, shadow or vegetation is close to zero in at least one band.
        has_offset = min(np.quantile(sample, 0.002) for sample in samples) >= _MIN_DN_WITH_OFFSET
        return [_make_calibration(_RADIOMETRIC_OFFSET if has_offset else 0)] * len(bands)

    def get_transfer_function(self, band: Band) -> TransferFunction:
        """Return a square-root function."""
        return _reflectance_to_levels

    def get_transfer_formula(self, band_name: str) -> str:
        """See `Sensor.get_transfer_formula`."""
        return f"255 * sqrt(max({{x}}, 0) / {_WHITE_REFLECTANCE})"

    def get_geolocation(self, product: Product, band: Band) -> Geolocation:
        """Fall back to the tile metadata if an uncropped band has no georeference."""
        raster, file = product.get_raster(band), product.find_metadata(_TILE_METADATA_REGEX)
        if raster.georeference or not file:
            return super().get_geolocation(product, band)
        from rasterio import CRS, Affine  # noqa: PLC0415 (arrays and PNG files are read without rasterio)

        root = file.read_xml()
        size_xpath = f"//Size[NCOLS={raster.width} and NROWS={raster.height}]"
        positions = root.xpath(f"//Geoposition[@resolution={size_xpath}/@resolution]")
        if not positions:
            return None, None
        try:
            left, top, x_step, y_step = (float(positions[0].findtext(key)) for key in ("ULX", "ULY", "XDIM", "YDIM"))
            crs = CRS.from_epsg(int(root.findtext(".//HORIZONTAL_CS_CODE").removeprefix("EPSG:")))
            georeference = AffineGeoreference(crs, Affine(x_step, 0, left, 0, y_step, top), raster.width, raster.height)
        except (AttributeError, TypeError, ValueError) as error:
            raise ImageryError(f"{file}: the Geoposition or the CRS is invalid ({error})") from error
        return georeference, georeference.gsd


def _is_named_true_color(product: Product) -> bool:
    """Return whether the file name, the STAC role or the band labels denote a true color image."""
    band = product.bands[0]
    has_name = has_word(band.file.path.stem, "TCI|visual|true.?colou?r")
    return has_name or "visual" in band.stac_fields.get("roles", ()) or _has_true_color_labels(product)


def _has_true_color_labels(product: Product) -> bool:
    """Return whether the bands are those of a true color image (TCI), as Earth Engine labels them."""
    return [band.label for band in product.bands] == ["TCI_R", "TCI_G", "TCI_B"]


def _get_offset_flags(properties: Mapping[str, Any]) -> list[Any]:
    """Return the values of the STAC properties that state whether the radiometric offset has been subtracted."""
    return [value for key, value in properties.items() if key.endswith(":boa_offset_applied")]


def _make_calibration(offset: float, quantification: float = _QUANTIFICATION_VALUE) -> Calibration:
    """Return the calibration `reflectance = (digital number + offset) / quantification`."""
    return Calibration(1 / quantification, offset / quantification)


def _reflectance_to_levels(reflectance: np.ndarray) -> np.ndarray:
    return np.sqrt(np.maximum(reflectance, 0) * (255**2 / _WHITE_REFLECTANCE))
