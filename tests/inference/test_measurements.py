"""Tests of ground measurements against ships whose geometry is computed independently."""

import csv
import io
from datetime import datetime, timezone

import numpy as np
import pytest
import shapely
from georeferenced_scenes import (
    GEOREFERENCE_CASES,
    make_affine_georeference,
    make_case_georeference,
    make_local_crs,
    make_rotated_detections,
    make_scene,
    reproject_points,
)

from kcpnet.imagery.geo.georeference import WGS84
from kcpnet.inference.measurements import Measurements
from kcpnet.results.geojson import to_geojson_features
from kcpnet.results.schema import DETECTION_COLUMNS, to_detection_row
from kcpnet.results.writers import format_table
from kcpnet.structures import Detections
from kcpnet.structures.rotated_boxes import rotated_boxes_to_corners

LENGTH_METERS = 300
BEAM_METERS = 40
HEADINGS = np.array([0.5, 30, 90, 135, 179])


def make_ships(lonlat, georeference):
    """Return one ship per heading at `lonlat`, as (N, 4, 2) corners in local meters and as detections in pixels."""
    ground_boxes = np.array([[0, 0, LENGTH_METERS, BEAM_METERS, heading - 90] for heading in HEADINGS])
    ground_corners = rotated_boxes_to_corners(ground_boxes)
    corners = georeference.to_pixels(reproject_points(ground_corners, make_local_crs(lonlat), WGS84)).reshape(-1, 4, 2)
    # The rotated box in pixels preserves the ship's endpoints and area.
    dx, dy = (corners[:, 1] - corners[:, 0]).T
    lengths, angles = np.hypot(dx, dy), np.degrees(np.arctan2(-dy, dx))
    beams = shapely.area(shapely.polygons(corners)) / lengths
    return ground_corners, make_rotated_detections(np.column_stack([corners.mean(1), lengths, beams, angles]))


def measure_rotated_box(rotated_box, scene):
    (record,) = Measurements(make_rotated_detections([rotated_box]), scene).to_records(["ship"])
    return record


@pytest.mark.parametrize("case_name", GEOREFERENCE_CASES)
def test_measurements_and_polygons_match_ground_truth(case_name):
    lonlat, _ = GEOREFERENCE_CASES[case_name]
    scene, local_crs = make_scene(make_case_georeference(case_name)), make_local_crs(lonlat)
    ground_corners, detections = make_ships(lonlat, scene.georeference)
    measurements = Measurements(detections, scene)
    features = to_geojson_features(measurements, measurements.to_records(["ship"]))
    for feature, heading, gt_corners in zip(features, HEADINGS, ground_corners, strict=True):
        record = feature["properties"]
        actual = (record["length_m"], record["beam_m"], record["heading_deg"])
        assert actual == pytest.approx((LENGTH_METERS, BEAM_METERS, heading), abs=0.1)
        assert (record["longitude"], record["latitude"]) == pytest.approx(lonlat, abs=1e-6)

        parts = shapely.get_parts(shapely.geometry.shape(feature["geometry"]))
        assert len(parts) == (2 if "antimeridian" in case_name else 1)
        assert all(part.exterior.is_ccw and part.bounds[2] - part.bounds[0] < 1 for part in parts)
        ground_parts = shapely.transform(parts, lambda points: reproject_points(points, WGS84, local_crs))
        difference = shapely.union_all(ground_parts) ^ shapely.Polygon(gt_corners)
        assert difference.area < 0.005 * LENGTH_METERS * BEAM_METERS


def test_heading_is_clockwise_from_north():
    scene = make_scene(make_affine_georeference((15, 0), "EPSG:32633", 10, 10))
    record = measure_rotated_box([200, 200, 30, 4, 60], scene)
    assert (record["heading_deg"], record["length_m"]) == (30, 300.1)


def test_length_is_longer_ground_axis_with_anisotropic_pixels():
    scene = make_scene(make_affine_georeference((10, 80), WGS84, 1e-4, 1e-4))
    gsd_x, gsd_y = scene.gsd
    record = measure_rotated_box([200, 200, 80 / gsd_y, 20 / gsd_x, 90], scene)
    assert (record["length_m"], record["beam_m"], record["heading_deg"]) == (80, 20, 0)


def test_records_and_csv_omit_unknown_values():
    rotated = make_rotated_detections([[50, 50, 30, 4, 90]])
    axis_aligned = Detections(rotated.boxes, rotated.scores, rotated.classes)
    georeferenced_scene = make_scene(make_affine_georeference((15, 40), "EPSG:32633", 10, 10))
    georeferenced_scene.time = datetime(2024, 5, 6, tzinfo=timezone.utc)
    cases = [
        (axis_aligned, make_scene(), set()),
        (rotated, make_scene(), {"hull"}),
        (rotated, make_scene(gsd=(10, 20)), {"hull", "length_m", "beam_m"}),
        (axis_aligned, georeferenced_scene, {"longitude", "latitude", "distance_to_shore_m", "time"}),
    ]
    records = []
    for detections, scene, optional_keys in cases:
        (record,) = Measurements(detections, scene).to_records(["=ship"])
        assert record.keys() == {"box", "score", "class"} | optional_keys
        records.append(record)
    assert (records[2]["length_m"], records[2]["beam_m"]) == (600, 40)

    text = format_table(DETECTION_COLUMNS, [to_detection_row('-a,"b".tif', record) for record in records])
    rows = list(csv.DictReader(io.StringIO(text)))
    assert [row["length_m"] for row in rows] == ["", "", "600.0", ""]
    assert not any(row["heading_deg"] for row in rows)
    assert (rows[0]["image"], rows[0]["class"], rows[1]["hull_angle"]) == ('\'-a,"b".tif', "'=ship", "-90.0")
