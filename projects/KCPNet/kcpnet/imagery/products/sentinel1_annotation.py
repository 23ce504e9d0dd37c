"""Reading the calibration table and the geolocation grid of a Sentinel-1 GRD measurement file."""

import re
from typing import Any

import numpy as np

from ...errors import ImageryError
from ..acquisition import Acquisition, fit_radar_acquisition
from ..acquisition_time import parse_time
from ..geo.georeference import WGS84, GCPGeoreference, transform_points
from ..geo.sea_level import estimate_incidence_angles, shift_to_sea_level
from ..io.raster import Raster
from ..io.storage import StoredFile
from ..radiometry.normalization import Calibration
from ..sensors.base import Geolocation, warn_once
from .product import Band, Product

# The start of a measurement file's name in a SAFE directory, and in the public buckets that shorten it to iw-vh.tiff.
_MEASUREMENT_REGEX = r"(s1[a-d]-)?(iw|ew|s\d)-(grd-)?[vh][vh]"
_SPEED_OF_LIGHT = 299_792_458.0


def read_calibration_table(product: Product, band: Band) -> Calibration | None:
    """Return the per-column sigma nought gain of `band` and set `product.time`, or return None if there is no table."""
    file = _find_annotation(product, band, "calibration-")
    if not file:
        return None
    root = file.read_xml()
    product.time = parse_time(root.findtext("adsHeader/startTime")) or product.time
    columns = np.arange(product.get_raster(band).width)
    try:
        vectors = zip(_parse_numbers(root, ".//pixel"), _parse_numbers(root, ".//sigmaNought"), strict=True)
        # There is one vector every few hundred rows. They differ by far less than a gray level.
        divisors = np.mean([np.interp(columns, *vector) for vector in vectors] or [0], axis=0)
        if not np.all(divisors > 0):
            raise ValueError("its values must be positive")
    except (AttributeError, ValueError) as error:
        raise ImageryError(f"{file}: the sigmaNought table is missing or invalid ({error})") from error
    return Calibration((1 / divisors).astype(np.float32))


def read_geolocation(product: Product, band: Band) -> Geolocation:
    """Georeference `band` at sea level: by its annotation's grid if it is uncropped, or else by its own file.

    It also sets `product.acquisition`, if the annotation determines it.
    """
    raster, file = product.get_raster(band), _find_annotation(product, band)
    if not file:
        return _get_raster_geolocation(raster)
    root = file.read_xml()
    try:
        range_spacing, azimuth_spacing, width, height = (
            float(root.findtext(f".//imageInformation/{key}"))
            for key in ("rangePixelSpacing", "azimuthPixelSpacing", "numberOfSamples", "numberOfLines")
        )
        gsd = (range_spacing, azimuth_spacing)
        if not all(0 < spacing < np.inf for spacing in gsd):
            raise ValueError(f"the pixel spacing must be positive, not {gsd}")
        product.acquisition = _parse_acquisition(root)
        if (width, height) == (raster.width, raster.height):
            keys = ("pixel", "line", "longitude", "latitude", "height", "incidenceAngle")
            grid = np.column_stack([_parse_numbers(root, f".//geolocationGridPoint/{key}")[:, 0] for key in keys])
            return _make_sea_level_georeference(grid[:, :5], grid[:, 5], range_spacing, raster), gsd
    except (AttributeError, IndexError, TypeError, ValueError) as error:
        raise ImageryError(f"{file}: the geolocation grid is missing or invalid ({error})") from error
    if raster.georeference:
        return _get_raster_geolocation(raster)
    warn_once(
        f"{product.name}: is a {raster.width}×{raster.height} crop of the annotated {width:.0f}×{height:.0f} px "
        "image at an unknown offset, so it is not georeferenced"
    )
    return None, gsd


def _parse_acquisition(root: Any) -> Acquisition | None:
    """Return the timing and geometry in an annotation's geolocation grid, or None if the grid does not have them."""
    points = root.findall(".//geolocationGridPoint[slantRangeTime][incidenceAngle]")
    times = [time for point in points if (time := parse_time(point.findtext("azimuthTime")))]
    if len(times) != len(points) or len(set(times)) < 2:
        return None
    keys = ("longitude", "latitude", "slantRangeTime", "incidenceAngle")
    grid = np.array([[float(point.findtext(key)) for key in keys] for point in points])
    slant_ranges = grid[:, 2] * _SPEED_OF_LIGHT / 2
    return fit_radar_acquisition(grid[:, :2], times, slant_ranges * np.sin(np.radians(grid[:, 3])))


def _get_raster_geolocation(raster: Raster) -> Geolocation:
    """Return the file's own georeference. GCPs that have heights are a copy of the annotation's grid."""
    georeference = raster.georeference
    if isinstance(georeference, GCPGeoreference) and georeference.control_points[:, 4].any():
        grid = georeference.control_points
        # Terrain distorts the spacing locally, so it is fitted to all points, with their heights as a covariate.
        predictors = np.column_stack([grid[:, :2], grid[:, 4], np.ones(len(grid))])
        slopes = np.linalg.lstsq(predictors, transform_points(grid[:, 2:4], WGS84, georeference.crs), rcond=None)[0]
        range_spacing = float(np.linalg.norm(slopes[0]))
        incidence_angles = estimate_incidence_angles(grid[:, 0], range_spacing)
        georeference = _make_sea_level_georeference(grid, incidence_angles, range_spacing, raster)
    return georeference, georeference.gsd if georeference else None


def _make_sea_level_georeference(
    grid: np.ndarray, incidence_angles: np.ndarray, range_spacing: float, raster: Raster
) -> GCPGeoreference:
    """Fit a georeference to the (N, 5) column, row, longitude, latitude and height of points on the terrain."""
    pixels = shift_to_sea_level(grid, incidence_angles, range_spacing)
    return GCPGeoreference(pixels, grid[:, 2:4], WGS84, raster.width, raster.height)


def _find_annotation(product: Product, band: Band, prefix: str = "") -> StoredFile | None:
    """Find the XML file that is named after `band`. The saved assets of a STAC item may be in any directory."""
    stem = band.file.path.stem.removesuffix("-cog")
    directory_regex = "(^|/)" if re.match(_MEASUREMENT_REGEX, stem, re.I) else "annotation/(calibration/)?"
    return product.find_metadata(rf"{directory_regex}{prefix}{re.escape(stem)}(-cog)?\.xml")


def _parse_numbers(root: Any, xpath: str) -> np.ndarray:
    """Return the (N, K) whitespace-separated numbers of the N elements that match `xpath`."""
    return np.array([element.text.split() for element in root.iterfind(xpath)], dtype=np.float64)
