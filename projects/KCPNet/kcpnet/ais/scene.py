"""Comparing one scene of a run with the AIS reports near it."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import shapely

from ..imagery.acquisition import Acquisition, estimate_acquisition
from ..imagery.geo.local_frame import LocalFrame
from ..results.run import RunScene
from ..structures.rotated_boxes import compute_angle_difference
from .accuracy import Comparison
from .coverage import COVERAGE_RADIUS_METERS, COVERAGE_SECONDS, compute_coverage_mask, describe_missing_coverage
from .database import Extent, ReportDatabase
from .infrastructure import find_targets_at_aids
from .matching import Targets, match_scene, predict_image_states
from .records import get_record_values, omit_unknown
from .tracks import METERS_PER_SECOND_PER_KNOT, Tracks
from .vessels import Vessels

_SEARCH_MARGIN_METERS = 1.5 * COVERAGE_RADIUS_METERS  # Reports this far outside a scene are read.
_MAX_BOW_ANGLE_DEGREES = 60.0  # If AIS's heading is farther from a detection's axis, it does not identify the bow.
_DRAWN_TRACK_SECONDS = 1800.0  # Before and after the acquisition.
_DRAWN_TRACK_TOLERANCE_METERS = 10.0


@dataclass(frozen=True)
class LocatedScene:
    """A searched scene whose time and position are known.

    Attributes:
        scene: the scene.
        acquisition: its timing and geometry.
        extent: the times and the area in which reports can affect it.
    """

    scene: RunScene
    acquisition: Acquisition
    extent: Extent


def locate_scene(scene: RunScene) -> LocatedScene | None:
    """Return None if `scene` has no time or no position."""
    outline = _get_outline(scene)
    if not (scene.time and len(outline)):
        return None
    if scene.fields.get("acquisition"):
        acquisition = Acquisition.from_dict(scene.fields["acquisition"])
    else:
        acquisition = estimate_acquisition(scene.time, tuple(outline[0].tolist()), scene.fields.get("sensor"))
    frame = LocalFrame(acquisition.origin)
    points = frame.project(outline)
    center = (points.min(axis=0) + points.max(axis=0)) / 2
    radius = np.hypot(*(points - center).T).max() + _SEARCH_MARGIN_METERS
    times, (min_error, max_error) = acquisition.compute_times(points), acquisition.time_error_s
    extent = Extent.from_circle(
        times.min() + min_error, times.max() + max_error, frame.unproject(center[None])[0], radius
    )
    return LocatedScene(scene, acquisition, extent)


def _get_outline(scene: RunScene) -> np.ndarray:
    """Return the (N, 2) longitudes and latitudes of the detections and the vertices of the searched area."""
    lonlat = np.vstack(
        [shapely.get_coordinates(scene.searched_area), get_record_values(scene.detections, "longitude", "latitude")]
    )
    return lonlat[np.isfinite(lonlat).all(axis=1)]


class SceneComparison:
    """The N detections of a scene and the V vessels near it. Indices refer to these.

    Attributes:
        scene: the scene.
        mmsis: (V,) identifiers.
        match: the candidate pairs.
        is_covered: (N,) whether the files cover a detection's position and time.
        is_at_aid: (N,) whether a detection is at an aid to navigation.
    """

    def __init__(self, located: LocatedScene, database: ReportDatabase) -> None:
        self.scene, self._acquisition, self._files = located.scene, located.acquisition, database.files
        self._frame = LocalFrame(self._acquisition.origin)
        reports, static_data = database.query_reports(located.extent), database.query_static_data(located.extent)
        is_aid = reports["is_aid"]
        self._reports, aids = ({key: values[rows] for key, values in reports.items()} for rows in (~is_aid, is_aid))
        self._tracks = Tracks(self._reports, static_data, self._frame)
        self._targets = Targets.from_records(self.scene.detections, self._frame)
        self.mmsis = self._tracks.vessels.mmsis
        self.match = match_scene(self._targets, self._tracks, self._acquisition)
        self._time = self._acquisition.time.timestamp() + self.match.time_offset
        self._lonlat = self._frame.unproject(self.match.states.centers)
        self._headings = self.match.states.headings - self._frame.get_north_bearings(self._lonlat)

        lonlat = get_record_values(self.scene.detections, "longitude", "latitude")
        self.is_covered = compute_coverage_mask(lonlat, self._time, self._reports, self._files)
        aid_mmsis, first_rows = np.unique(aids["mmsi"], return_index=True)
        aid_points = self._frame.project(np.column_stack([aids["longitude"], aids["latitude"]])[first_rows])
        aid_lengths = Vessels.from_columns(static_data, aid_mmsis).lengths
        self.is_at_aid = find_targets_at_aids(self._targets.points, self._targets.lengths, aid_points, aid_lengths)

    def get_match_fields(self, detection_index: int, vessel_index: int) -> dict[str, Any]:
        """Return the record keys of a matched detection."""
        states, heading = self.match.states, self._headings[vessel_index]
        axis = self.scene.detections[detection_index].get("heading_deg", np.nan)
        is_resolved = compute_angle_difference(axis, heading) <= _MAX_BOW_ANGLE_DEGREES
        is_reversed = abs((axis - heading + 180) % 360 - 180) > 90
        distance = np.hypot(*(self._targets.points[detection_index] - states.centers[vessel_index]))
        fields = {
            "ais_distance_m": round(float(distance), 1),
            "ais_time_gap_s": round(float(states.time_gaps[vessel_index]), 1),
            "bow_heading_deg": round(axis + 180 * bool(is_reversed), 1) if is_resolved else None,
        }
        return omit_unknown({"ais_status": "matched"} | self._tracks.vessels.get_fields(vessel_index) | fields)

    def get_undetected_fields(self, vessel_index: int) -> dict[str, Any]:
        """Return the description of a vessel that has no detection."""
        states, (longitude, latitude) = self.match.states, self._lonlat[vessel_index].round(7).tolist()
        fields = {
            "longitude": longitude,
            "latitude": latitude,
            "speed_kn": round(float(np.hypot(*states.velocities[vessel_index])) / METERS_PER_SECOND_PER_KNOT, 1),
            "bow_heading_deg": round(float(self._headings[vessel_index]) % 360, 1) % 360,
            "ais_time_gap_s": round(float(states.time_gaps[vessel_index]), 1),
        }
        return omit_unknown(self._tracks.vessels.get_fields(vessel_index) | fields)

    def compare_measurements(self, detection_index: int, vessel_index: int) -> Comparison:
        """Return the errors of a matched detection."""
        records = [self.scene.detections[detection_index]]
        length, beam, axis = get_record_values(records, "length_m", "beam_m", "heading_deg")[0]
        ais_length, ais_beam = self._tracks.vessels.lengths[vessel_index], self._tracks.vessels.beams[vessel_index]
        heading_error = float(compute_angle_difference(axis, self._headings[vessel_index]))
        return Comparison(ais_length, True, length / ais_length, beam / ais_beam, heading_error)

    def find_visible_vessels(self) -> list[int]:
        """Return the vessels that were in the cloud-free searched area, by a margin of their positions' errors."""
        area = self.scene.searched_area if self.scene.clear_area is None else self.scene.clear_area
        is_visible = self.match.states.time_gaps <= COVERAGE_SECONDS
        if area is None or area.is_empty or not is_visible.any():
            return []
        shapely.prepare(area)
        for offset in {self.match.time_offset, *self.match.plausible_offsets}:
            states = predict_image_states(self._tracks, self._acquisition, offset)
            margins = np.sqrt(np.diagonal(states.covariances, axis1=1, axis2=2))
            for direction in ((1, 0), (-1, 0), (0, 1), (0, -1)):
                is_visible &= shapely.intersects_xy(
                    area, *self._frame.unproject(states.centers + margins * direction).T
                )
        return np.flatnonzero(is_visible).tolist()

    def get_track_fields(self, vessel_index: int, is_matched: bool) -> dict[str, Any]:
        """Return a vessel's simplified track around the acquisition, for drawing."""
        path = self._tracks.get_path(vessel_index, self._time - _DRAWN_TRACK_SECONDS, self._time + _DRAWN_TRACK_SECONDS)
        if len(path) > 2:
            path = shapely.get_coordinates(shapely.simplify(shapely.linestrings(path), _DRAWN_TRACK_TOLERANCE_METERS))
        mmsi, name = int(self.mmsis[vessel_index]), self._tracks.vessels.names[vessel_index]
        coordinates = self._frame.unproject(path).round(5).tolist()
        return omit_unknown({"mmsi": mmsi, "name": name, "matched": is_matched, "coordinates": coordinates})

    def find_coverage_warning(self) -> str | None:
        """Return a warning if no vessel was received near the scene at its time."""
        outline = _get_outline(self.scene)
        area = shapely.convex_hull(shapely.multipoints(self._frame.project(outline)))
        is_recent = np.abs(self._reports["time"] - self._time) <= COVERAGE_SECONDS
        points = self._frame.project(
            np.column_stack([self._reports["longitude"], self._reports["latitude"]])[is_recent]
        )
        if shapely.distance(area, shapely.multipoints(points.reshape(-1, 2))) <= COVERAGE_RADIUS_METERS:
            return None
        return describe_missing_coverage(
            Extent(self._time, self._time, *outline.min(axis=0), *outline.max(axis=0)), self._files
        )
