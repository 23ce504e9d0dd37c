"""Metric coordinates for comparing nearby positions, which are continuous across the antimeridian and the poles."""

from collections.abc import Sequence

import numpy as np

EARTH_RADIUS_METERS = 6_371_000.0  # Short distances on this sphere are within 0.6% of those on the ellipsoid.


def lonlat_to_geocentric(lonlat: np.ndarray) -> np.ndarray:
    """Convert (..., 2) longitudes and latitudes in degrees to (..., 3) points on the sphere, in meters."""
    longitude, latitude = np.moveaxis(np.radians(lonlat), -1, 0)
    components = [np.cos(latitude) * np.cos(longitude), np.cos(latitude) * np.sin(longitude), np.sin(latitude)]
    return EARTH_RADIUS_METERS * np.stack(components, axis=-1)


def bearings_to_vectors(bearings: np.ndarray | float) -> np.ndarray:
    """Convert (...) angles in degrees clockwise from the y axis to (..., 2) unit vectors."""
    return np.stack([np.sin(np.radians(bearings)), np.cos(np.radians(bearings))], axis=-1)


class LocalFrame:
    """A stereographic projection in meters. At `origin`, a longitude and a latitude, x is east and y is north.

    It takes microseconds to create, whereas a PROJ transformer takes milliseconds, and each scene needs its own.
    """

    def __init__(self, origin: Sequence[float]) -> None:
        up = lonlat_to_geocentric(np.array(origin)) / EARTH_RADIUS_METERS
        east = np.array([-np.sin(np.radians(origin[0])), np.cos(np.radians(origin[0])), 0])
        self._axes = np.stack([east, np.cross(up, east), up])

    def project(self, lonlat: np.ndarray) -> np.ndarray:
        """Convert (N, 2) longitudes and latitudes to (N, 2) points."""
        local = lonlat_to_geocentric(lonlat) @ self._axes.T
        return 2 * local[:, :2] / (1 + local[:, 2:] / EARTH_RADIUS_METERS)

    def unproject(self, points: np.ndarray) -> np.ndarray:
        """Convert (N, 2) points to (N, 2) longitudes in [−180, 180] and latitudes."""
        scaled = points / (2 * EARTH_RADIUS_METERS)
        x, y, z = (np.column_stack([2 * scaled, 1 - (scaled**2).sum(axis=1)]) @ self._axes).T
        return np.degrees(np.column_stack([np.arctan2(y, x), np.arctan2(z, np.hypot(x, y))]))

    def get_north_bearings(self, lonlat: np.ndarray) -> np.ndarray:
        """Return the (N,) angles in degrees, clockwise from the y axis, of true north at (N, 2) positions."""
        step = np.array([0, 1e-5])
        return np.degrees(np.arctan2(*(self.project(lonlat + step) - self.project(lonlat)).T))
