"""Reading a STAC item's assets as the bands of a product."""

import json
import math
import re
from pathlib import PurePosixPath
from typing import Any
from urllib.parse import urlsplit

from ...errors import ImageryError
from ..acquisition_time import parse_time
from ..io.storage import StoredFile
from ..radiometry.normalization import Calibration
from ..sensors import get_sensors
from .naming import get_file_patterns, has_raster_suffix, is_band_label, is_preview, is_quality_mask
from .product import Band, Product
from .stac_assets import AssetLocator

# Asset keys and roles that denote something other than measurements.
_NON_DATA_ROLES = {"thumbnail", "overview", "visual", "rendered_preview", "preview", "metadata", "cloud", "data-mask"}
_ITEM_ERRORS = (ArithmeticError, AttributeError, LookupError, OSError, RecursionError, TypeError, ValueError)


def load_json_object(file: StoredFile, marker: bytes) -> dict[str, Any]:
    """Parse `file` if it contains `marker`. Return an empty dict if it does not, or is not a JSON object."""
    content = file.read_bytes()
    try:
        document = json.loads(content) if marker in content else {}
    except (RecursionError, ValueError) as error:
        raise ImageryError(f"{file}: is not valid JSON ({error})") from error
    return document if isinstance(document, dict) else {}


def load_stac_item(file: StoredFile) -> dict[str, Any] | None:
    """Parse `file` as a STAC item, or return None if it is another kind of JSON."""
    item = load_json_object(file, b'"assets"')
    return item if item.get("type") == "Feature" and isinstance(item.get("assets"), dict) else None


def list_asset_files(item: dict[str, Any], item_file: StoredFile) -> list[StoredFile]:
    """Return the files of all reachable assets of `item`, or an empty list if it is malformed."""
    try:
        return list(filter(None, map(AssetLocator(item, item_file).resolve_asset, item["assets"].values())))
    except _ITEM_ERRORS:
        return []


def stac_item_to_product(
    item: dict[str, Any], item_file: StoredFile, name: str | None = None, has_siblings: bool = False
) -> Product:
    """Convert a STAC item to a product. No asset is opened.

    Args:
        item: the result of `load_stac_item`.
        item_file: the item's location, against which relative hrefs are resolved.
        name: the product's name in messages. The default is that of `item_file`.
        has_siblings: whether `item_file` contains other items too.

    Returns:
        A product with the item's labeled bands, or else its only image, or else its `visual` asset.

    Raises:
        ImageryError: if the item is malformed or has no usable image.
    """
    name, locator = name or str(item_file), AssetLocator(item, item_file, has_siblings)
    bands: list[Band] = []
    visual_files, layers, unreachable_hrefs = {}, {}, []
    try:
        properties = item.get("properties") or {}
        for key, asset in sorted(item["assets"].items(), key=lambda entry: _get_asset_rank(entry[1])):
            path = PurePosixPath(urlsplit(asset["href"]).path)
            is_data = _is_data_raster(key, asset, path)
            if not is_data and not _is_visual_raster(key, asset, path):
                if _is_raster(asset, path) and (layer := locator.resolve_asset(asset)):
                    layers[key] = layer
                continue
            file = locator.resolve_asset(asset)
            if file is None:
                unreachable_hrefs.append(asset["href"].partition("?")[0])
            elif is_data:
                bands += _parse_bands(key, asset, file, properties)
            else:
                visual_files[key] = file
        metadata = locator.list_metadata(list(item["assets"].values()), [band.file for band in bands])
        platforms = [properties.get(key) for key in ("platform", "eo:platform", "constellation")]
        identifiers = [*platforms, item.get("collection"), item.get("id")]
        tags = {"PLATFORM": " ".join(str(identifier) for identifier in identifiers if identifier)}
        time = parse_time(properties.get("datetime") or properties.get("start_datetime"))
    except _ITEM_ERRORS as error:
        raise ImageryError(f"{name}: is not a valid STAC item ({type(error).__name__}: {error})") from error
    if not bands and unreachable_hrefs:
        raise ImageryError(f"{name}: its image assets are not HTTP(S) or S3 URLs, for example {unreachable_hrefs[0]}")
    product = Product(name, bands, metadata, tags, time, properties=properties, layers=layers)
    if not product.is_single_file:
        product.bands = [band for band in bands if band.label]
        # The band files of another sensor cannot be calibrated or combined.
        is_other_sensor = any(platforms) and not any(
            re.search(sensor.identifier_regex, tags["PLATFORM"], re.I) for sensor in get_sensors().values()
        )
        if ("visual" in visual_files or len(visual_files) == 1) and (not product.bands or is_other_sensor):
            product.bands = [Band("", visual_files.get("visual") or visual_files.popitem()[1])]
        if not product.bands:
            raise ImageryError(f"{name}: its assets contain neither named bands nor exactly one image")
    return product


def _is_raster(asset: dict[str, Any], path: PurePosixPath) -> bool:
    return has_raster_suffix(path) or any(media_type in asset.get("type", "") for media_type in ("tiff", "jp2"))


def _is_visual_raster(key: str, asset: dict[str, Any], path: PurePosixPath) -> bool:
    """Return whether the asset is a full-resolution true-color image."""
    return "visual" in (key, *asset.get("roles", [])) and _is_raster(asset, path)


def _is_data_raster(key: str, asset: dict[str, Any], path: PurePosixPath) -> bool:
    is_ancillary = _NON_DATA_ROLES & {key, *asset.get("roles", [])} or is_quality_mask(path) or is_preview(path)
    is_mask_key = re.fullmatch(rf"({get_file_patterns().mask_layer})([_-].*)?", key, re.I)
    return _is_raster(asset, path) and not is_ancillary and not is_mask_key


def _get_spectral_bands(asset: dict[str, Any]) -> list[dict[str, Any]]:
    """Return the asset's band objects, or one empty object if it lists none."""
    return [band for band in asset.get("eo:bands") or asset.get("bands") or [] if isinstance(band, dict)] or [{}]


def _get_asset_rank(asset: dict[str, Any]) -> tuple[int, float]:
    """Return a sort key that prefers single-band assets and then the finest GSD, if several hold the same band."""
    return len(_get_spectral_bands(asset)), asset.get("gsd") or math.inf


def _parse_bands(key: str, asset: dict[str, Any], file: StoredFile, properties: dict[str, Any]) -> list[Band]:
    spectral_bands, raster_bands = _get_spectral_bands(asset), asset.get("raster:bands") or []
    bands = []
    for index, spectral_band in enumerate(spectral_bands):
        labels = [spectral_band.get(field) for field in ("name", "common_name", "eo:common_name")]
        if len(spectral_bands) == 1:
            labels.insert(0, key)
        label = next((label for label in labels if label and is_band_label(label)), "")
        band_fields = asset | spectral_band | (raster_bands[index] if index < len(raster_bands) else {})
        calibration = _parse_calibration(band_fields, properties)
        bands.append(Band(label, file, index + 1, calibration=calibration, stac_fields=band_fields))
    return bands


def _parse_calibration(band_fields: dict[str, Any], properties: dict[str, Any]) -> Calibration | None:
    gain, offset = (band_fields.get(key, band_fields.get(f"raster:{key}")) for key in ("scale", "offset"))
    calibration = None
    if gain is not None and (gain, offset or 0) != (1, 0):
        calibration = Calibration(float(gain), float(offset or 0))
    for sensor in get_sensors().values():
        calibration = sensor.adjust_stac_calibration(calibration, properties)
    return calibration
