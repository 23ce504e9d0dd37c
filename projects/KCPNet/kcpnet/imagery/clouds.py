"""Cloud cover from a product's own mask or metadata."""

import logging
import math
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from ..errors import ImageryError
from ..structures import Window
from .io.raster import Raster
from .io.storage import LocalFile, RemoteFile, StoredFile
from .products.directory_index import get_directory_index
from .products.landsat_mtl import flatten_groups, read_mtl_file
from .products.naming import find_band_labels, get_file_patterns, has_raster_suffix
from .products.product import Product
from .scene import Scene

logger = logging.getLogger(__name__)

_MASK_NAME_PATTERN = re.compile(r"(?:^|[_.-])(SCL|QA_PIXEL)(?:[_-]\d0m)?(?:-jp2)?$", re.I)
# Sentinel-2's scene classes: cloud of medium and of high probability, and thin cirrus. Class 0 is nodata.
_SCL_CLOUD_CLASSES = (8, 9, 10)
# Landsat Collection 2's QA_PIXEL: bit 0 is fill, bit 2 cirrus and bit 3 cloud.
_QA_FILL_BITS, _QA_CLOUD_BITS = 0b1, 0b1100
_PERCENTAGE_TAGS = ("CLOUDY_PIXEL_PERCENTAGE", "CLOUD_COVERAGE_ASSESSMENT", "CLOUD_COVER")
_SENTINEL_2_METADATA_REGEX = r"(MTD_TL|MTD_MSIL(1C|2A)|metadata)\.xml"
_SENTINEL_2_PERCENTAGE_XPATH = "string(//CLOUDY_PIXEL_PERCENTAGE | //Cloud_Coverage_Assessment)"
_MAX_PIXELS_PER_READ = 1 << 23


class CloudMask(NamedTuple):
    """The location of a cloud mask.

    Attributes:
        kind: "SCL" or "QA_PIXEL".
        file: the raster.
        band_index: the mask's 1-based band in `file`.
    """

    kind: str
    file: StoredFile
    band_index: int = 1

    def sample(self, scene: Scene, points: np.ndarray) -> np.ndarray:
        """Return 1 for cloud, 0 for clear and NaN for unknown at (N, 2) pixel coordinates of `scene`."""
        with Raster(self.file) as raster:
            size = np.array([raster.width, raster.height])
            if scene.georeference and raster.georeference:
                crs = raster.georeference.crs
                points = raster.georeference.to_pixels(scene.georeference.to_map(points, crs), crs)
            else:
                points = points * size / [scene.width, scene.height]
            values = np.full(len(points), np.nan)
            is_inside = ((points >= 0) & (points < size)).all(axis=1)
            if is_inside.any():
                values[is_inside] = _read_pixels(raster, self.band_index, points[is_inside].astype(int))
        codes = np.nan_to_num(values).astype(int)
        if self.kind == "SCL":
            return np.where(codes == 0, np.nan, np.isin(codes, _SCL_CLOUD_CLASSES))
        return np.where((codes == 0) | (codes & _QA_FILL_BITS > 0), np.nan, codes & _QA_CLOUD_BITS > 0)


def _read_pixels(raster: Raster, band_index: int, pixels: np.ndarray) -> np.ndarray:
    """Return the values at (N, 2) integer x and y. Their bounding box is read in strips."""
    (left, top), (right, bottom) = pixels.min(axis=0).tolist(), (pixels.max(axis=0) + 1).tolist()
    values, strip_height = np.empty(len(pixels)), max(_MAX_PIXELS_PER_READ // (right - left), 1)
    for y in range(top, bottom, strip_height):
        (strip,) = raster.read([band_index], Window(left, y, right - left, min(strip_height, bottom - y)))
        in_strip = (pixels[:, 1] >= y) & (pixels[:, 1] < y + strip_height)
        values[in_strip] = strip[pixels[in_strip, 1] - y, pixels[in_strip, 0] - left]
    return values


def find_cloud_mask(product: Product) -> CloudMask | None:
    """Return the mask among the product's bands or layers, or beside its band files. No raster is opened."""
    for name, file, band_index in _iter_mask_candidates(product):
        if match := _MASK_NAME_PATTERN.search(name):
            return CloudMask(match[1].upper(), file, band_index)
    return None


def _iter_mask_candidates(product: Product) -> Iterator[tuple[str, StoredFile, int]]:
    yield from ((band.label, band.file, band.index) for band in product.bands)
    for key, file in product.layers.items():
        yield from ((name, file, 1) for name in (key, file.path.stem))
    file = product.bands[0].file
    if isinstance(file, LocalFile) and (labels := find_band_labels(file.path)):
        prefix = re.sub(f"(?:{get_file_patterns().band_prefix})$", "", file.path.name[: labels[0].start()])
        for path in get_directory_index(file.path.parent).find_prefixed(prefix):
            if _MASK_NAME_PATTERN.match(path.stem[len(prefix) :]) and has_raster_suffix(path):
                yield path.stem, LocalFile(path), 1


def read_declared_cloud_fraction(product: Product) -> float | None:
    """Return the cloud cover of the whole product from its metadata, from 0 to 1, or None if it declares none."""
    try:
        for percentage in _iter_declared_percentages(product):
            with suppress(TypeError, ValueError):
                if 0 <= float(percentage) <= 100:  # Landsat declares -1 if it is unknown.
                    return float(percentage) / 100
    except ImageryError as error:
        logger.warning(f"{product.name}: its cloud cover is unknown: {error}")
    return None


def _iter_declared_percentages(product: Product) -> Iterator[str | float]:
    yield product.properties.get("eo:cloud_cover", math.nan)
    yield from (product.tags[key] for key in _PERCENTAGE_TAGS if key in product.tags)
    for file in product.metadata:
        if isinstance(file, RemoteFile):  # Its STAC item declares the same value.
            continue
        if re.fullmatch(_SENTINEL_2_METADATA_REGEX, file.path.name, re.I):
            yield file.read_xml().xpath(_SENTINEL_2_PERCENTAGE_XPATH)
        elif file.path.stem.upper().endswith("_MTL"):
            yield flatten_groups(read_mtl_file(file)).get("CLOUD_COVER", math.nan)
