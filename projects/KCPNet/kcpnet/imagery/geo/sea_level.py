"""Moving the ground control points (GCPs) of a radar image from the terrain to sea level.

A radar sees raised terrain nearer than it is. Ships between GCPs on land would be displaced by that distance.
Over the sea, Sentinel-1's GCPs lie on the ellipsoid, from which sea level differs by up to 106 m.
"""

from pathlib import Path

import numpy as np

# NGA's EGM96 geoid (public domain), rounded to meters at each whole degree from 90° N and 180° W.
_GEOID_PATH = Path(__file__).with_name("egm96.npz")
# Sentinel-1's incidence angles in degrees at the near edge, the center and the far edge, by the minimum swath width in
# meters: Extra Wide, Interferometric Wide, and a subset at an unknown offset.
_INCIDENCE_ANGLES = {350_000: (19.0, 34.8, 47.0), 230_000: (30.3, 38.9, 46.1), 0: (38.9, 38.9, 38.9)}


def estimate_incidence_angles(columns: np.ndarray, range_spacing: float) -> np.ndarray:
    """Return Sentinel-1's nominal (N,) incidence angles in degrees at the (N,) columns of a grid of GCPs."""
    swath_width = np.ptp(columns) * range_spacing
    angles = next(angles for min_width, angles in _INCIDENCE_ANGLES.items() if swath_width >= min_width)
    return np.polyval(np.polyfit([0, 0.5, 1], angles, 2), (columns - columns.min()) / np.ptp(columns))


def compute_geoid_heights(lonlat: np.ndarray) -> np.ndarray:
    """Return the (N,) heights of sea level above the WGS84 ellipsoid at (N, 2) positions, to about a meter."""
    from scipy.ndimage import map_coordinates  # noqa: PLC0415 - SciPy takes 0.5 s to import.

    with np.load(_GEOID_PATH) as file:
        return map_coordinates(file["heights"], [90 - lonlat[:, 1], lonlat[:, 0] + 180], float, 1, "grid-wrap")


def shift_to_sea_level(grid: np.ndarray, incidence_angles: np.ndarray, range_spacing: float) -> np.ndarray:
    """Compute where GCPs would be imaged if they were at sea level.

    Args:
        grid: the (N, 5) column, row, longitude, latitude and height above the ellipsoid in meters of the GCPs. Range
            increases with the column.
        incidence_angles: their (N,) incidence angles in degrees.
        range_spacing: the distance between columns in meters.

    Returns:
        (N, 2) pixel coordinates, in which the first pixel's center is (0.5, 0.5).
    """
    elevations = grid[:, 4] - compute_geoid_heights(grid[:, 2:4])
    columns = grid[:, 0] + elevations / np.tan(np.radians(incidence_angles)) / range_spacing
    return np.column_stack([columns, grid[:, 1]]) + 0.5
