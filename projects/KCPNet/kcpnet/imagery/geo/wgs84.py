"""Polygons in WGS84 degrees that are cut at the antimeridian, as RFC 7946 requires."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import shapely
from shapely.affinity import translate

_SEMI_MAJOR_AXIS_KM = 6378.137
_ECCENTRICITY = 0.0818191908426
_COORDINATE_DECIMALS = 7  # About a centimeter.
_WORLD = shapely.box(-180, -90, 180, 90)


def keep_polygons(geometry: shapely.Geometry) -> shapely.MultiPolygon:
    """Drop the points and lines that an overlay or a repair can produce."""
    return shapely.MultiPolygon([part for part in shapely.get_parts(shapely.get_parts(geometry)) if part.area])


def project_to_wgs84(geometry: shapely.Geometry, to_lonlat: Callable[[np.ndarray], np.ndarray]) -> shapely.MultiPolygon:
    """Project polygons, and cut those that cross the antimeridian or surround a pole.

    Args:
        geometry: polygons whose edges are short enough to stay straight.
        to_lonlat: maps (N, 2) coordinates of `geometry` to longitudes and latitudes. NaN vertices are dropped.
    """

    def project(points: np.ndarray) -> np.ndarray:
        """Keep rings closed: equal points may round differently in a matrix product, and NaN is unequal to itself."""
        unique_points, indices = np.unique(np.ascontiguousarray(points).view(complex).ravel(), return_inverse=True)
        lonlat = to_lonlat(unique_points.view(float).reshape(-1, 2))[indices]
        return np.where(np.isfinite(lonlat).all(axis=1, keepdims=True), lonlat, np.inf)

    parts = []
    for polygon in shapely.transform(keep_polygons(geometry), project).geoms:
        points = shapely.get_coordinates(polygon)
        if (np.abs(points[:, 0]) <= 180).all() and np.ptp(points[:, 0]) < 180:
            parts.append(polygon)
        else:
            shell, *holes = (_cut_ring(shapely.get_coordinates(ring)) for ring in shapely.get_rings(polygon))
            parts += keep_polygons(shell - shapely.union_all(holes)).geoms
    return shapely.MultiPolygon(parts)


def _cut_ring(points: np.ndarray) -> shapely.Geometry:
    """Return the area in a closed (K, 2) ring whose longitudes may jump by 360°."""
    points = points[np.isfinite(points).all(axis=1)]
    if len(points) < 4:
        return shapely.MultiPolygon()
    points[:, 0] = np.unwrap(points[:, 0], period=360)
    if abs(points[-1, 0] - points[0, 0]) > 180:
        pole = math.copysign(90, points[:, 1].mean())
        points = np.vstack([points, [[points[-1, 0], pole], [points[0, 0], pole]]])
    polygon = keep_polygons(shapely.make_valid(shapely.Polygon(points)))
    return keep_polygons(shapely.union_all([translate(polygon, shift) & _WORLD for shift in (-360, 0, 360)]))


def compute_area_km2(geometry: shapely.Geometry) -> float:
    """Return the area on the WGS84 ellipsoid, from the cylindrical equal-area projection (Snyder 1987, eq. 3-12)."""

    def project(lonlat: np.ndarray) -> np.ndarray:
        longitude, sine = np.radians(lonlat[:, 0]), _ECCENTRICITY * np.sin(np.radians(lonlat[:, 1]))
        q = (1 - _ECCENTRICITY**2) / _ECCENTRICITY * (sine / (1 - sine**2) + np.arctanh(sine))
        return _SEMI_MAJOR_AXIS_KM * np.column_stack([longitude, q / 2])

    return shapely.transform(geometry, project).area


def to_geojson_multipolygon(geometry: shapely.Geometry) -> dict[str, Any]:
    """Convert polygons to a valid GeoJSON MultiPolygon with rounded coordinates and counterclockwise shells."""
    rounded = shapely.set_precision(keep_polygons(shapely.make_valid(geometry)), 10**-_COORDINATE_DECIMALS)
    polygons = map(shapely.geometry.polygon.orient, keep_polygons(rounded).geoms)
    coordinates = [
        [shapely.get_coordinates(ring).round(_COORDINATE_DECIMALS).tolist() for ring in shapely.get_rings(polygon)]
        for polygon in polygons
    ]
    return {"type": "MultiPolygon", "coordinates": coordinates}


def from_geojson_multipolygon(geometry: dict[str, Any]) -> shapely.MultiPolygon:
    """Invert `to_geojson_multipolygon`, several times faster than `shapely.geometry.shape`."""
    polygons = [
        shapely.polygons(shell, list(map(shapely.linearrings, holes)) or None)
        for shell, *holes in geometry["coordinates"]
    ]
    return shapely.multipolygons(polygons) if polygons else shapely.MultiPolygon()
