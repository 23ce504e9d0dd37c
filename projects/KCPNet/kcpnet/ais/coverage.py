"""Whether the AIS files would hold a ship's reports if it had sent any."""

from collections.abc import Sequence
from datetime import datetime, timezone

import numpy as np
from scipy.spatial import KDTree

from ..imagery.geo.local_frame import lonlat_to_geocentric
from .database import Columns, Extent, FileSummary

# A position is covered if another vessel was received this near to it, which is well within a receiver's range.
COVERAGE_RADIUS_METERS = 20_000.0
COVERAGE_SECONDS = 600.0  # A ship at anchor reports every 3 minutes.


def compute_coverage_mask(
    lonlat: np.ndarray, time: float, reports: Columns, files: Sequence[FileSummary]
) -> np.ndarray:
    """Return an (N,) mask of the (N, 2) positions that a file covers at a Unix `time`, given the vessels' `reports`."""
    is_covered, points = np.zeros(len(lonlat), bool), lonlat_to_geocentric(lonlat)
    is_recent = np.abs(reports["time"] - time) <= COVERAGE_SECONDS
    for file_index in np.unique(reports["file_index"][is_recent]):
        rows = is_recent & (reports["file_index"] == file_index)
        tree = KDTree(lonlat_to_geocentric(np.column_stack([reports["longitude"][rows], reports["latitude"][rows]])))
        box = files[file_index].clip_box
        is_inside = ((lonlat >= box[:2]) & (lonlat <= box[2:])).all(axis=1)
        is_covered |= is_inside & (tree.query(points)[0] <= COVERAGE_RADIUS_METERS)
    return is_covered


def describe_missing_coverage(scene_extent: Extent, files: Sequence[FileSummary]) -> str:
    """Return a warning that gives the time and area of a scene and of the files, none of which covers it."""
    extents = np.array([file.extent for file in files if file.extent])
    content = "no valid reports"
    if len(extents):
        lowest, highest = Extent(*extents.min(axis=0)), Extent(*extents.max(axis=0))
        content = _format_extent(lowest._replace(end_time=highest.end_time, east=highest.east, north=highest.north))
    return f"no AIS report is near the scene, which covers {_format_extent(scene_extent)}; the files have {content}"


def _format_extent(extent: Extent) -> str:
    start, end = (f"{datetime.fromtimestamp(time, timezone.utc):%Y-%m-%d %H:%M:%S}" for time in extent[:2])
    return (
        f"{start if start == end else f'{start} to {end}'} UTC, "
        f"longitude {extent.west:.2f} to {extent.east:.2f}, latitude {extent.south:.2f} to {extent.north:.2f}"
    )
