"""Conversion between pixel and map coordinates.

rasterio (0.1 s) and SciPy (0.5 s) are imported inside functions, because only georeferenced imagery needs them.
"""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import Any

import numpy as np

WGS84 = "EPSG:4326"
_GEOCENTRIC_CRS = "EPSG:4978"
_CYLINDRICAL_PROJECTIONS = ("merc", "webmerc", "eqc", "cea")  # Their x coordinate continues past the antimeridian.
_MAX_GCP_COUNT = 1000
# A GSD outside this range means that the coordinates are not in the declared CRS.
_MIN_GSD_METERS = 1e-3
_MAX_GSD_METERS = 1e7


def open_gdal_environment() -> AbstractContextManager:
    """Return a new GDAL environment unless this thread has one. Opening it takes as long as a transform."""
    from rasterio import env  # noqa: PLC0415

    return nullcontext() if env.hasenv() else env.Env()


def transform_points(points: np.ndarray, source_crs: Any, target_crs: Any) -> np.ndarray:
    """Transform points between coordinate reference systems.

    Args:
        points: (N, 2) or (N, 3) coordinates in x, y, z order.
        source_crs: the CRS of `points`, in any form that rasterio accepts.
        target_crs: the CRS of the result.

    Returns:
        A float64 array of the same shape. Points that cannot be transformed are NaN.
    """
    from rasterio import warp  # noqa: PLC0415
    from rasterio._err import CPLE_BaseError  # noqa: PLC0415

    transformed = np.full(points.shape, np.nan)
    is_finite = np.isfinite(points).all(axis=1)
    if is_finite.any():
        try:
            with open_gdal_environment():
                transformed[is_finite] = np.transpose(warp.transform(source_crs, target_crs, *points[is_finite].T))
        except CPLE_BaseError:  # One invalid point fails the whole call, so bisect to isolate it.
            if len(points) > 1:
                halves = np.array_split(points, 2)
                return np.concatenate([transform_points(half, source_crs, target_crs) for half in halves])
    return np.where(np.isfinite(transformed), transformed, np.nan)


class Georeference:
    """Converts between a raster's pixel coordinates and map coordinates. Pixel (0, 0) is the top-left corner.

    Args:
        crs: the rasterio CRS in which the subclass's own transform is defined.
        width: the raster's width in pixels.
        height: the raster's height in pixels.

    Attributes:
        gsd: the (x, y) ground sample distance in meters at the raster's center.

    Raises:
        ValueError: if the raster has no plausible position on the Earth.
    """

    def __init__(self, crs: Any, width: int, height: int) -> None:
        self.crs = crs
        x, y = width / 2, height / 2
        points = self._pixels_to_crs(np.array([[x, y], [x + 1, y], [x, y + 1]]))
        self._center = points[0]
        # Distances are geocentric, because map units may be degrees, feet or Web Mercator's scaled meters.
        center, *neighbors = transform_points(np.column_stack([points, np.zeros(3)]), crs, _GEOCENTRIC_CRS)
        x_gsd, y_gsd = (float(np.linalg.norm(neighbor - center)) for neighbor in neighbors)
        self.gsd = (x_gsd, y_gsd)
        if not all(_MIN_GSD_METERS < gsd < _MAX_GSD_METERS for gsd in self.gsd):
            x, y = self._center
            raise ValueError(f"its coordinates around ({x:g}, {y:g}) are invalid in its CRS, {crs!s:.60}")

    def to_map(self, points: np.ndarray, crs: Any = WGS84) -> np.ndarray:
        """Convert (..., 2) pixel coordinates to (..., 2) coordinates in `crs`. WGS84 longitudes are in [−180, 180]."""
        points = np.asarray(points, dtype=np.float64)
        map_points = transform_points(self._pixels_to_crs(points.reshape(-1, 2)), self.crs, crs)
        if crs == WGS84:
            map_points[:, 0] -= 360 * np.round(map_points[:, 0] / 360)
        return map_points.reshape(points.shape)

    def to_pixels(self, points: np.ndarray, crs: Any = WGS84) -> np.ndarray:
        """Convert (..., 2) coordinates in `crs` to (..., 2) pixel coordinates. Longitudes are taken modulo 360°."""
        points = np.asarray(points, dtype=np.float64)
        map_points = transform_points(points.reshape(-1, 2), crs, self.crs)
        if self._x_period:
            map_points[:, 0] -= self._x_period * np.round((map_points[:, 0] - self._center[0]) / self._x_period)
        return self._crs_to_pixels(map_points).reshape(points.shape)

    def compute_ground_jacobians(self, points: np.ndarray) -> np.ndarray:
        """Linearize the georeference at some points.

        Args:
            points: (N, 2) pixel coordinates.

        Returns:
            (N, 2, 2) matrices that map a pixel offset (x, y) to meters east and meters toward true north.
        """
        neighbors = (points[:, None] + [[0.5, 0], [-0.5, 0], [0, 0.5], [0, -0.5]]).reshape(-1, 2)
        map_points = np.column_stack([self._pixels_to_crs(neighbors), np.zeros(len(neighbors))])
        geocentric = transform_points(map_points, self.crs, _GEOCENTRIC_CRS)
        differences = (geocentric[::2] - geocentric[1::2]).reshape(-1, 2, 3)
        longitude, latitude = np.radians(self.to_map(points)).T
        east = np.column_stack([-np.sin(longitude), np.cos(longitude), np.zeros(len(points))])
        up = np.column_stack([np.cos(latitude) * east[:, 1], np.cos(latitude) * -east[:, 0], np.sin(latitude)])
        return np.stack([east, np.cross(up, east)], axis=1) @ differences.transpose(0, 2, 1)

    @cached_property
    def _x_period(self) -> float | None:
        """The x distance that corresponds to 360° of longitude, or None if x is not periodic in `crs`."""
        if self.crs.is_geographic:
            return 2 * math.pi / self.crs.units_factor[1]
        if self.crs.to_dict().get("proj") not in _CYLINDRICAL_PROJECTIONS:
            return None
        equator = transform_points(np.array([[10.0, 0], [11, 0], [12, 0], [13, 0]]), WGS84, self.crs)
        return 360 * float(np.median(np.diff(equator[:, 0])))

    def _pixels_to_crs(self, points: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def _crs_to_pixels(self, points: np.ndarray) -> np.ndarray:
        raise NotImplementedError


class AffineGeoreference(Georeference):
    """A georeference whose `transform`, an `Affine`, maps pixel coordinates to `crs`."""

    def __init__(self, crs: Any, transform: Any, width: int, height: int) -> None:
        if transform.is_degenerate:
            raise ValueError("its geotransform is degenerate")
        self.transform = transform
        super().__init__(crs, width, height)

    def _pixels_to_crs(self, points: np.ndarray) -> np.ndarray:
        return _apply_affine(self.transform, points)

    def _crs_to_pixels(self, points: np.ndarray) -> np.ndarray:
        return _apply_affine(~self.transform, points)


class GCPGeoreference(Georeference):
    """A georeference that interpolates ground control points (GCPs) with a thin-plate spline.

    Args:
        pixels: the (N, 2) pixel coordinates of the GCPs.
        map_points: their (N, 2) coordinates in `crs`, or (N, 3) with heights in meters, which are not interpolated.
        crs: the CRS of `map_points`. The `crs` attribute is a local projection instead.
        width: the raster's width in pixels.
        height: the raster's height in pixels.

    Attributes:
        control_points: the (M, 5) x, y, WGS84 longitude, latitude and height of the distinct GCPs.
    """

    def __init__(self, pixels: np.ndarray, map_points: np.ndarray, crs: Any, width: int, height: int) -> None:
        from rasterio.crs import CRS  # noqa: PLC0415

        pixels, unique_indices = np.unique(pixels, axis=0, return_index=True)
        lonlat = transform_points(map_points[unique_indices, :2], crs, WGS84)
        heights = map_points[unique_indices, 2] if map_points.shape[1] > 2 else np.zeros(len(pixels))
        self.control_points = np.column_stack([pixels, lonlat, np.nan_to_num(heights)])
        if not (np.isfinite(pixels).all() and (np.abs(lonlat[:, 1]) <= 90).all()):
            raise ValueError(f"its control points are invalid in their CRS, {crs!s:.60}")
        # An azimuthal projection centered on the scene is continuous across the antimeridian and the poles.
        longitude, latitude = lonlat[len(lonlat) // 2]
        local_crs = CRS.from_dict(proj="aeqd", lon_0=longitude, lat_0=latitude, datum="WGS84")
        indices = np.random.default_rng(0).permutation(len(pixels))[:_MAX_GCP_COUNT]
        pixels, local_points = pixels[indices], transform_points(lonlat[indices], WGS84, local_crs)
        self._forward_spline = _fit_spline(pixels, local_points)
        self._inverse_spline = _fit_spline(local_points, pixels)
        super().__init__(local_crs, width, height)

    def _pixels_to_crs(self, points: np.ndarray) -> np.ndarray:
        return self._forward_spline(points)

    def _crs_to_pixels(self, points: np.ndarray) -> np.ndarray:
        # The two splines are not exact inverses between the GCPs, so one correction step is applied.
        estimate = self._inverse_spline(points)
        return 2 * estimate - self._inverse_spline(self._forward_spline(estimate))


def _apply_affine(transform: Any, points: np.ndarray) -> np.ndarray:
    matrix = np.reshape(transform[:6], (2, 3))
    return points @ matrix[:, :2].T + matrix[:, 2]


def _fit_spline(sources: np.ndarray, targets: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    from scipy.interpolate import RBFInterpolator  # noqa: PLC0415

    if np.linalg.matrix_rank(sources - sources.mean(axis=0), tol=1e-3) < 2:
        raise ValueError("it needs at least three control points that are not collinear")
    return RBFInterpolator(sources, targets)
