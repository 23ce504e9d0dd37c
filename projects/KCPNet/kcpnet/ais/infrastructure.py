"""Flagging detections of fixed structures, such as wind turbines and platforms."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from datetime import date
from pathlib import Path

import numpy as np
import shapely

from ..imagery.geo.local_frame import lonlat_to_geocentric
from ..inference.measurements import DetectionRecord
from ..results.run import Run, RunScene
from .records import get_record_values, get_target_id, group_by_target

# A detection is at a known point within this distance, or half of its own length. It allows for a radar's layover.
_POINT_RADIUS_METERS = 100.0
_MAX_AID_LENGTH_METERS, _MAX_AID_LENGTH_RATIO = 150.0, 1.5  # A target that exceeds both is a ship beside the aid.

# A recurring target is small, and is seen within a radius on several dates that span months.
_MAX_RECURRING_LENGTH_METERS = 100.0  # The median over the dates.
_RECURRENCE_RADIUS_METERS = 35.0
_MIN_DATE_COUNT, _MIN_SPAN_DAYS = 3, 56
_MIN_DETECTED_FRACTION = 0.5  # Of the dates on which its position was searched.
# Ships swing at anchor, and anchor at other points each time, so they scatter around a position at which some coincide.
_SCATTER_RADIUS_METERS = 200.0
_MIN_CONCENTRATION = 0.8  # The fraction of the detections within that radius that are at the position.
_MAX_MATCHED_FRACTION = 0.25  # A position at which AIS identifies more of them is a berth or a mooring.


def flag_infrastructure(records: Iterable[DetectionRecord], source: str) -> None:
    """Flag the rows of one target, unless it is an AIS vessel. A structure is not dark, so it has no `ais_status`."""
    for record in records:
        if "mmsi" not in record:
            record.setdefault("infrastructure", source)
            record.pop("ais_status", None)


def find_targets_at_aids(
    points: np.ndarray, lengths: np.ndarray, aid_points: np.ndarray, aid_lengths: np.ndarray
) -> np.ndarray:
    """Return an (N,) mask of the targets at one of M aids to navigation. Points and lengths are in meters."""
    is_near, nearest = _find_nearest_points(points, lengths, aid_points)
    max_lengths = np.fmax(_MAX_AID_LENGTH_METERS, _MAX_AID_LENGTH_RATIO * np.append(aid_lengths, np.nan)[nearest])
    return is_near & ~(lengths > max_lengths)


def _find_nearest_points(
    points: np.ndarray, lengths: np.ndarray, known_points: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return whether each of N targets is at one of `known_points`, and the (N,) indices of the nearest ones."""
    from scipy.spatial import KDTree  # noqa: PLC0415 - SciPy takes 0.5 s to import, and most runs do not need it.

    distances, indices = KDTree(known_points).query(points)
    return distances <= np.fmax(_POINT_RADIUS_METERS, lengths / 2), indices


class InfrastructureStage:
    """A `Stage` that follows AIS matching, flags the listed and the recurring structures, and counts the statuses.

    Args:
        paths: files for `read_structures`, which are read now.
    """

    def __init__(self, paths: Sequence[Path]) -> None:
        self._structures = np.zeros(0, object)
        if paths:
            from .structure_files import read_structures  # noqa: PLC0415 - rasterio takes 0.1 s to import.

            self._structures = np.concatenate(list(map(read_structures, paths)))

    def __call__(self, run: Run) -> None:
        """Set the `infrastructure` key of the records."""
        targets = group_by_target(run.scenes)
        for source, records in ("listed", self._find_listed(run.scenes)), ("recurring", _iter_recurring(run.scenes)):
            for target_id in set(map(get_target_id, records)):
                flag_infrastructure(targets[target_id], source)
        counts = Counter(
            "fixed infrastructure" if "infrastructure" in record else record.get("ais_status")
            for record, *_ in targets.values()
        )
        names = ["matched", "dark", "no_coverage"] if "undetected" in run.tables else []
        names += ["fixed infrastructure"] if counts["fixed infrastructure"] or len(self._structures) else []
        if names:
            run.summary.append("Detections: " + ", ".join(f"{counts[name]} {name}" for name in names))

    def _find_listed(self, scenes: Sequence[RunScene]) -> list[DetectionRecord]:
        if not len(self._structures):
            return []
        records = [record for scene in scenes for record in scene.detections if "longitude" in record]
        values = get_record_values(records, "longitude", "latitude", "length_m")
        is_point = shapely.get_dimensions(self._structures) == 0
        known_points = lonlat_to_geocentric(shapely.get_coordinates(self._structures[is_point]))
        is_listed, _ = _find_nearest_points(lonlat_to_geocentric(values[:, :2]), values[:, 2], known_points)
        tree = shapely.STRtree(self._structures[~is_point])
        for longitude_shift in (0, -360, 360):  # A polygon may continue past the antimeridian.
            is_listed[tree.query(shapely.points(values[:, 0] + longitude_shift, values[:, 1]), "intersects")[0]] = True
        return [records[index] for index in np.flatnonzero(is_listed)]


def _iter_recurring(scenes: Sequence[RunScene]) -> Iterator[DetectionRecord]:
    """Yield the records of the small targets that stay at one position for months."""
    dated_scenes = [(scene, scene.time.date()) for scene in scenes if scene.time]
    if not _is_long_series({day for _, day in dated_scenes}):
        return
    from scipy.spatial import KDTree  # noqa: PLC0415 - See above.

    rows = [
        (record, day)
        for scene, day in dated_scenes
        for record in scene.detections
        if "longitude" in record and "duplicate_of" not in record
    ]
    values = get_record_values([record for record, _ in rows], "longitude", "latitude", "length_m")
    points, lengths = lonlat_to_geocentric(values[:, :2]), values[:, 2]
    tree = KDTree(points)
    area_tree = shapely.STRtree(
        [scene.searched_area if scene.clear_area is None else scene.clear_area for scene, _ in dated_scenes]
    )
    neighbor_counts = tree.query_ball_point(points, 2 * _RECURRENCE_RADIUS_METERS, return_length=True)
    is_pending = (neighbor_counts >= _MIN_DATE_COUNT) & (lengths <= _MAX_RECURRING_LENGTH_METERS)
    for seed in np.flatnonzero(is_pending):
        if not is_pending[seed]:
            continue
        center = np.median(points[tree.query_ball_point(points[seed], 2 * _RECURRENCE_RADIUS_METERS)], axis=0)
        members = tree.query_ball_point(center, _RECURRENCE_RADIUS_METERS)
        is_pending[members] = False
        days = {rows[index][1] for index in members}
        if not _is_long_series(days):
            continue
        searched_days = {
            dated_scenes[index][1] for index in area_tree.query(shapely.Point(values[seed, :2]), "intersects")
        }
        if (
            np.median(lengths[members]) <= _MAX_RECURRING_LENGTH_METERS
            and len(days) >= _MIN_DETECTED_FRACTION * len(days | searched_days)
            and len(members)
            >= _MIN_CONCENTRATION * tree.query_ball_point(center, _SCATTER_RADIUS_METERS, return_length=True)
            and np.mean(["mmsi" in rows[index][0] for index in members]) <= _MAX_MATCHED_FRACTION
        ):
            yield from (rows[index][0] for index in members if lengths[index] <= _MAX_AID_LENGTH_METERS)


def _is_long_series(days: set[date]) -> bool:
    return len(days) >= _MIN_DATE_COUNT and (max(days) - min(days)).days >= _MIN_SPAN_DAYS
