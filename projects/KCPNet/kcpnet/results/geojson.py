"""Conversion of detections to GeoJSON features (RFC 7946)."""

from typing import Any

import numpy as np
import shapely

from ..inference.measurements import DetectionRecord, Measurements


def to_geojson_features(measurements: Measurements, records: list[DetectionRecord]) -> list[dict[str, Any]]:
    """Convert the detections of a georeferenced scene to WGS84 polygon features.

    Args:
        measurements: provides the polygons.
        records: the output of `measurements.to_records`, which provides the properties.

    Returns:
        One feature per detection. `width_m` and `height_m` are the ground size of its axis-aligned box.
    """
    assert measurements.scene.georeference
    polygons = measurements.scene.georeference.to_map(measurements.corners)
    meters_per_pixel = np.linalg.norm(measurements.ground_jacobians, axis=1)
    sizes = (measurements.detections.sizes * meters_per_pixel).round(1).tolist()
    features = []
    for record, corners, (width, height) in zip(records, polygons, sizes, strict=True):
        properties = {key: value for key, value in record.items() if key != "hull"}
        properties |= {"width_m": width, "height_m": height}
        features.append({"type": "Feature", "geometry": _to_geometry(corners), "properties": properties})
    return features


def _to_geometry(corners: np.ndarray) -> dict[str, Any]:
    """Convert (4, 2) longitudes and latitudes to a Polygon, or to a MultiPolygon if they span the antimeridian."""
    parts = _split_at_antimeridian(corners) if np.ptp(corners[:, 0]) > 180 else [corners]
    polygons = [[_to_linear_ring(part)] for part in parts]
    if len(polygons) == 1:
        return {"type": "Polygon", "coordinates": polygons[0]}
    return {"type": "MultiPolygon", "coordinates": polygons}


def _split_at_antimeridian(corners: np.ndarray) -> list[np.ndarray]:
    """Return the vertices of the non-empty parts in the eastern and the western hemisphere."""
    polygon = shapely.Polygon(np.column_stack([corners[:, 0] % 360, corners[:, 1]]))
    parts = []
    for west, longitude_offset in ((0, 0), (180, 360)):
        part = polygon & shapely.box(west, -90, west + 180, 90)
        if part.area:
            parts.append(shapely.get_coordinates(part)[:-1] - [longitude_offset, 0])
    return parts


def _to_linear_ring(vertices: np.ndarray) -> list[list[float]]:
    """Return `vertices` as a closed, counterclockwise ring."""
    x, y = (vertices - vertices[0]).T
    is_counterclockwise = x[:-1] @ y[1:] > y[:-1] @ x[1:]  # The sign of the shoelace formula.
    points = vertices.round(7).tolist()
    if not is_counterclockwise:
        points.reverse()
    return [*points, points[0]]
