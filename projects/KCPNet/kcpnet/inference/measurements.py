"""Ground measurements of detections: length and beam in meters, heading, longitude and latitude."""

from typing import Any

import numpy as np

from ..errors import ImageryError
from ..imagery.geo.coastline import compute_shore_distances
from ..imagery.scene import Scene
from ..structures import Detections
from ..structures.rotated_boxes import fill_unknown_rotated_boxes, get_axis_vectors, is_known, rotated_boxes_to_corners

DetectionRecord = dict[str, Any]  # One detection, with the keys of the result files.

_UNIT_SQUARE_CORNERS = np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]]) / 2


class Measurements:
    """The ground measurements of the detections in one scene.

    A value is NaN if it needs a georeference or a rotated box that is not available.

    Args:
        detections: N detections in the pixel coordinates of `scene`.
        scene: provides the georeference, GSD and acquisition time. It may be closed.

    Attributes:
        centers: (N, 2) x and y in pixels.
        corners: (N, 4, 2) pixel coordinates of each rotated box, corrected to be a rectangle on the ground. The
            axis-aligned box is used where there is no rotated box.
        lonlat: (N, 2) WGS84 longitude and latitude of the centers, in degrees.
        ground_jacobians: (N, 2, 2) matrices that map a pixel offset to a ground offset: east and north in a
            georeferenced scene, otherwise right and up. The unit is meters, or pixels if the GSD is unknown.
        length: (N,) in the unit of `ground_jacobians`.
        beam: (N,) in the unit of `ground_jacobians`.
        heading: (N,) degrees clockwise from true north, in [0, 180).

    Raises:
        ImageryError: if the georeference maps a detection to invalid coordinates.
    """

    def __init__(self, detections: Detections, scene: Scene) -> None:
        self.detections, self.scene = detections, scene
        count, rotated_boxes = len(detections), detections.rotated_boxes
        filled_boxes = fill_unknown_rotated_boxes(detections.boxes, rotated_boxes)
        self.centers, self.corners = filled_boxes[:, :2], rotated_boxes_to_corners(filled_boxes)
        self.lonlat, self.ground_jacobians = _geolocate_points(self.centers, scene)

        # If pixels are not square on the ground, a rotated box in pixel coordinates preserves only the endpoints and
        # the area of the ship, and its longer side is not necessarily the longer one on the ground.
        pixel_axes = get_axis_vectors(rotated_boxes)
        ground_axes = pixel_axes @ self.ground_jacobians.transpose(0, 2, 1)
        major_axis_index = np.arange(count), np.linalg.norm(ground_axes, axis=2).argmax(axis=1)
        east, north = ground_axes[major_axis_index].T
        ground_area = rotated_boxes[:, 2] * rotated_boxes[:, 3] * np.abs(np.linalg.det(self.ground_jacobians))
        self.length = np.hypot(east, north)
        self.beam = ground_area / self.length
        self.heading = np.degrees(np.arctan2(east, north)) % 180 if scene.georeference else np.full(count, np.nan)

        ground_minor_axis = np.column_stack([-north, east]) * (self.beam / self.length)[:, None]
        pixel_minor_axis = (np.linalg.inv(self.ground_jacobians) @ ground_minor_axis[..., None])[..., 0]
        corrected_axes = np.stack([pixel_axes[major_axis_index], pixel_minor_axis], axis=1)
        has_rotated_box = is_known(rotated_boxes)
        self.corners[has_rotated_box] = (self.centers[:, None] + _UNIT_SQUARE_CORNERS @ corrected_axes)[has_rotated_box]

    def get_columns(self, with_rotated_boxes: bool) -> dict[str, np.ndarray]:
        """Return the (N,) measurements that the scene's metadata supports, by their keys in the result files.

        Args:
            with_rotated_boxes: whether to include length, beam and heading, which are derived from rotated boxes.
        """
        columns: dict[str, np.ndarray] = {}
        if with_rotated_boxes and self.scene.gsd:
            columns |= {"length_m": self.length, "beam_m": self.beam}
        if with_rotated_boxes and self.scene.georeference:
            columns["heading_deg"] = self.heading
        if self.scene.georeference:
            columns |= {"longitude": self.lonlat[:, 0], "latitude": self.lonlat[:, 1]}
            columns["distance_to_shore_m"] = compute_shore_distances(self.lonlat).round(-1) + 0.0  # Avoids −0.
        return columns

    def to_records(self, class_names: list[str]) -> list[DetectionRecord]:
        """Return one JSON-serializable record per detection. Values are rounded, and unknown values are omitted."""
        detections = self.detections
        rows = zip(detections.boxes.round(2).tolist(), detections.scores.tolist(), detections.classes, strict=True)
        records = [{"box": box, "score": round(score, 4), "class": class_names[index]} for box, score, index in rows]

        columns = {"hull": detections.rotated_boxes.round(2)}
        for key, values in self.get_columns(with_rotated_boxes=True).items():
            columns[key] = values.round(7 if key in ("longitude", "latitude") else 1)
        if "heading_deg" in columns:
            columns["heading_deg"] %= 180  # Rounding can produce 180.
        for key, values in columns.items():
            known_indices = np.flatnonzero(~np.isnan(values if values.ndim == 1 else values[:, 0]))
            for index, value in zip(known_indices, values[known_indices].tolist(), strict=True):
                records[index][key] = value

        time_field = {"time": self.scene.time.isoformat()} if self.scene.time else {}
        return [record | time_field for record in records]


def _geolocate_points(points: np.ndarray, scene: Scene) -> tuple[np.ndarray, np.ndarray]:
    """Return the (N, 2) longitudes and latitudes and the (N, 2, 2) ground Jacobians of (N, 2) pixel coordinates."""
    if not scene.georeference:
        gsd_x, gsd_y = scene.gsd or (1.0, 1.0)
        return np.full((len(points), 2), np.nan), np.tile([[gsd_x, 0], [0, -gsd_y]], (len(points), 1, 1))
    lonlat = scene.georeference.to_map(points)
    jacobians = scene.georeference.compute_ground_jacobians(points)
    if not ((np.abs(lonlat) <= [180, 90]).all() and np.isfinite(jacobians).all()):
        raise ImageryError(f"{scene.name}: the georeference maps some detections to invalid longitudes or latitudes")
    return lonlat, jacobians
