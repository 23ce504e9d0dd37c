"""Tests that fixed structures are flagged, and that ships are not."""

import gzip
import json
from datetime import timedelta

import numpy as np
import pyogrio
import pytest
import shapely
from ais_reports import MMSI, TIME, get_outcomes, make_scene, make_track, run_stages, write_reports
from rasterio import warp

from kcpnet import KCPNetError

POINT = {"type": "Point", "coordinates": [11, 55]}
CONTENTS = {
    "geojson_gzip": gzip.compress(json.dumps({"type": "Feature", "geometry": POINT}).encode()),
    "polygon": shapely.to_geojson(shapely.box(10.999, 54.999, 11.001, 55.001)).encode(),
    "csv": "Name;Lat;Lon\r\nA1;55,0;11,0\r\n\r\n".encode("utf-8-sig"),
    "kml": b"<kml><Placemark><Point><coordinates>11,55,0</coordinates></Point></Placemark></kml>",
}


def make_series(targets_by_date, interval_days=12):
    return [
        make_scene(targets, f"scene{index}", TIME + timedelta(days=interval_days * index))
        for index, targets in enumerate(targets_by_date)
    ]


@pytest.mark.parametrize("name", [*CONTENTS, "geopackage"])
def test_listed_structure_is_flagged(tmp_path, name):
    if name in CONTENTS:
        (path := tmp_path / name).write_bytes(CONTENTS[name])
    else:
        geometry = shapely.geometry.shape(warp.transform_geom("EPSG:4326", "EPSG:32632", POINT))
        path = tmp_path / "structures.gpkg"
        pyogrio.raw.write(path, np.array([geometry.wkb], object), [], [], geometry_type="Point", crs="EPSG:32632")
    (scene,) = run_stages([make_scene([(30, 30), (300, 0)])], infrastructure=path).scenes
    assert get_outcomes(scene) == ["listed", None]


@pytest.mark.parametrize("content", ["x,y\n1,2\n", "lon,lat\n500000,6000000\n", '{"type": "LineString"}'])
def test_unusable_structure_file_is_named(tmp_path, content):
    (path := tmp_path / "structures").write_text(content)
    with pytest.raises(KCPNetError, match="structures"):
        run_stages([], infrastructure=path)


def test_aids_to_navigation(tmp_path):
    """The targets are a buoy, a large ship beside one, a ship at a virtual aid, and a vessel at a listed structure."""
    points = {992191001: (1000, 0), 992191002: (2000, 0), 992196001: (3000, 0), MMSI: (0, 0)}
    rows = [row for mmsi, point in points.items() for row in make_track(mmsi, point, length=None)]
    (structures_path := tmp_path / "structures.csv").write_bytes(CONTENTS["csv"])
    scene = make_scene([(1000, 20, 40), (2000, 50, 250), (3000, 0, 40), (0, 0)])
    run = run_stages([scene], ais=write_reports(tmp_path / "ais.csv", rows), infrastructure=structures_path)
    assert get_outcomes(scene) == ["aid_to_navigation", "dark", "dark", MMSI]
    assert "ais_status" not in scene.detections[0]
    assert run.tables["undetected"].rows == []


def test_recurring_turbine_is_flagged_and_anchorage_is_not():
    rng = np.random.default_rng(0)
    series = []
    for index in range(20):
        turbine, large_ship_at_berth = (*rng.normal(0, 7, 2), 50), (2000, 0, 200)
        # Small ships swing around the same 20 anchor positions on every date.
        angles = rng.uniform(0, 2 * np.pi, 20)
        swinging = [
            (500 * slot + 60 * np.sin(angle), 2000 + 60 * np.cos(angle), 60) for slot, angle in enumerate(angles)
        ]
        occasional_boat = [(-2000, 0, 30)] if index % 5 == 0 else []
        series.append([turbine, large_ship_at_berth, *swinging, *occasional_boat])
    for scene in run_stages(make_series(series)).scenes:
        assert get_outcomes(scene) == ["recurring"] + [None] * (len(scene.detections) - 1)


def test_target_that_stays_for_weeks_is_not_flagged():
    run = run_stages(make_series([[(0, 0, 50)]] * 8, interval_days=5))
    assert [get_outcomes(scene) for scene in run.scenes] == [[None]] * 8


def test_berth_of_an_ais_vessel_is_not_flagged(tmp_path):
    rows = make_track(MMSI, (0, 0), seconds=[0, 30 * 86400], length=50)
    run = run_stages(make_series([[(0, 0, 50)]] * 4, 30), ais=write_reports(tmp_path / "ais.csv", rows))
    assert [get_outcomes(scene) for scene in run.scenes] == [[MMSI], [MMSI], ["no_coverage"], ["no_coverage"]]
