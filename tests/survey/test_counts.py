"""Duplicates, IDs and zones."""

import math
from datetime import datetime
from pathlib import Path

import numpy as np
import pyogrio
import pytest
import shapely
from survey_scenes import read_table, stub_network, to_lonlat_box, write_scene, write_zones

from kcpnet.imagery.regions import read_aoi
from kcpnet.results.run import Run, RunScene
from kcpnet.survey import build_report, run_survey
from kcpnet.survey.duplicates import mark_duplicates
from kcpnet.survey.zones import add_zone_table

DEGREES_PER_METER = math.degrees(1 / 6_371_000)
VECTOR_SUFFIXES = {"GeoJSON": "json", "KML": "kml", "GPKG": "gpkg", "ESRI Shapefile": "shp", "FlatGeobuf": "fgb"}
TIME = "2024-01-01T10:00:00+00:00"


def make_scene(name, offsets, time=TIME, sensor="sentinel2", longitude=0):
    """Return a scene with a ship of 200 × 30 m, heading north, at each (east, north) offset in meters."""
    records = [
        {"id": f"{name}{index}", "box": [0, 0, 3, 20], "length_m": 200, "beam_m": 30, "heading_deg": 0}
        | {"longitude": (longitude + east * DEGREES_PER_METER + 180) % 360 - 180, "latitude": north * DEGREES_PER_METER}
        for index, (east, north) in enumerate(offsets)
    ]
    return RunScene(name, {"image": name, "status": "ok", "time": time, "sensor": sensor, "gsd_m": 10}, records)


def find_duplicates(*scenes):
    mark_duplicates(Run("run", Path(), list(scenes)))
    return [record.get("duplicate_of") for scene in scenes[1:] for record in scene.detections]


@pytest.mark.parametrize(
    ("offsets", "options", "expected"),
    [
        ([(8, 8)], {"time": "2024-01-01T10:00:25+00:00"}, ["a0"]),
        ([(0, 70)], {}, ["a0"]),  # The scene's edge cuts the ship.
        ([(30, 0)], {}, [None]),  # Moored alongside.
        ([(0, 200)], {}, [None]),  # Moored ahead.
        ([(12, 0), (-3, 0)], {}, [None, "a0"]),
        ([(0, 0)], {"time": "2024-01-06T10:00:00+00:00"}, [None]),
        ([(0, 0)], {"time": "2024-01-01T10:10:00+00:00"}, [None]),
        ([(0, 0)], {"time": None}, [None]),
        ([(0, 0)], {"sensor": "landsat"}, [None]),
    ],
)
def test_duplicate_is_same_ship_in_same_pass(offsets, options, expected):
    assert find_duplicates(make_scene("a", [(0, 0)]), make_scene("b", offsets, **options)) == expected


def test_duplicates_name_first_detection_across_antimeridian():
    scenes = [
        make_scene(name, [(east, 0), (east + 30, 0)], longitude=180)
        for name, east in zip("abc", (-4, 4, 0), strict=True)
    ]
    assert find_duplicates(*scenes) == ["a0", "a1"] * 2


def test_coincident_ships_without_time_are_counted_and_mentioned():
    run = Run("run", Path(), [make_scene(name, [(0, 0)], time=None) for name in "ab"])
    mark_duplicates(run)
    assert [scene.to_row()["ship_count"] for scene in run.scenes] == [1, 1] and "--time" in run.summary[0]


def test_overlapping_tiles_add_up_per_zone(tmp_path, monkeypatch):
    stub_network(monkeypatch)
    write_scene(tmp_path / "in/a.tif", [(20, 20), (80, 50)])
    write_scene(tmp_path / "in/b.tif", [(20, 50), (70, 80)], left=60)
    zones = {"=west $x^$": (0, 0, 50, 100), "east": (50, 0, 270, 100), "far": (900, 0, 950, 50)}
    options = {"aoi": write_zones(tmp_path / "zones.geojson", zones), "time": datetime(2024, 1, 1, 10)}
    run = run_survey(tmp_path / "in", tmp_path / "out", weights="infrared", **options)
    rows = read_table(run.paths[".csv"])
    assert [row["zone"] for row in rows] == ["'=west $x^$", "east", "east", "east"]
    assert [row["duplicate_of"] for row in rows] == ["", "", rows[1]["id"], ""]
    assert [row["ship_count"] for row in read_table(run.paths[".scenes.csv"])] == ["2", "1"]
    zone_rows = read_table(run.paths[".zones.csv"])
    assert [(row["date"], row["ship_count"]) for row in zone_rows] == [
        ("2024-01-01", count) for count in ("1", "2", "")
    ]
    assert [float(row["seen_fraction"]) for row in zone_rows] == pytest.approx([1, 0.5, 0], abs=1e-3)
    assert run.paths[".zones.png"].read_bytes().startswith(b"\x89PNG")
    assert read_table(build_report(tmp_path / "out").paths[".zones.csv"]) == zone_rows

    run = run_survey(tmp_path / "in", tmp_path / "out", weights="infrared", time=options["time"], score_threshold=0.1)
    assert [row["id"] for row in read_table(run.paths[".csv"])] == [row["id"] for row in rows]
    assert len({row["id"] for row in rows}) == 4 and not list((tmp_path / "out").glob("*.zones.*"))


def test_seen_fraction_is_union_of_pass_without_cloud():
    masked, declared, overcast = make_scene("a", []), make_scene("b", []), make_scene("c", [], "2024-02-01T10:00:00Z")
    masked.searched_area, masked.clear_area = shapely.box(0, 0, 0.6, 1), shapely.box(0.3, 0, 0.6, 1)
    declared.searched_area, declared.fields["cloud_fraction"] = shapely.box(0.4, 0, 0.8, 1), 0.5
    overcast.searched_area, overcast.clear_area = shapely.box(0, 0, 1, 1), shapely.MultiPolygon()
    run = Run("run", Path(), [overcast, masked, declared], zones={"zone": shapely.box(0, 0, 1, 1)})
    add_zone_table(run)
    values = [(row["searched_fraction"], row["seen_fraction"], row["ship_count"]) for row in run.tables["zones"].rows]
    assert values == [(0.8, 0.4, 0), (1, 0, None)]


@pytest.mark.parametrize("driver", VECTOR_SUFFIXES)
def test_zone_names_are_read_from_any_vector_format(tmp_path, driver):
    polygons = {"Göteborg & Co": to_lonlat_box(0, 0, 9, 9), None: to_lonlat_box(20, 0, 29, 9)}
    path = tmp_path / f"zones.{VECTOR_SUFFIXES[driver]}"
    arguments = shapely.to_wkb(list(polygons.values())), [np.array(list(polygons), object)], ["NAME"]
    pyogrio.raw.write(str(path), *arguments, driver=driver, geometry_type="Polygon", crs="EPSG:4326")
    actual = dict(read_aoi(str(path)).to_wgs84())
    assert actual.keys() == polygons.keys()
    assert all(actual[name].hausdorff_distance(polygon) < 1e-7 for name, polygon in polygons.items())
