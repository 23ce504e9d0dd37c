"""The land filter, with a network that detects every bright rectangle."""

import json

import cv2
import numpy as np
import pytest
from rasterio.transform import from_origin
from rasters import write_raster
from survey_scenes import read_table, stub_network

from kcpnet.cli import main
from kcpnet.inference.detector import Detector

INLAND = {"crs": "EPSG:32630", "transform": from_origin(440_000, 4_470_000, 10, 10)}  # Madrid.
OFFSHORE = {"crs": "EPSG:32626", "transform": from_origin(440_000, 3_470_000, 10, 10)}
SIZE = 200
SHED_X, POND_X, RIVER_X = 40, 100, 160

# The bands, and the reflectance or decibels of land, water and a target.
SENSORS = {
    "sentinel2": (("B11", "B08", "B04"), (0.2, 0.2, 0.05), (0.02, 0.06, 0.1), 0.6),
    "true color": (("B04", "B03", "B02"), (0.13, 0.1, 0.07), (0.13, 0.1, 0.07), 0.6),
    "landsat": (("B7", "B5", "B4"), (0.2, 0.24, 0.12), (0.01, 0.05, 0.1), 0.3),
    "VH": (("VH",), (-15.5,), (-25,), 8),
    "VV": (("VV",), (-8,), (-20,), 15),
}


@pytest.fixture(autouse=True)
def searched_names(monkeypatch):
    return stub_network(monkeypatch)


def write_scene(path, sensor="sentinel2", grid=INLAND, shed_x=SHED_X, water=None, river_half_width=4):
    """Write fields with three targets: one on land, one beside a pond, and one in a river that is 80 m wide."""
    bands, land, default_water, target = SENSORS[sensor]
    rng, is_radar = np.random.default_rng(0), len(bands) == 1
    is_water = np.zeros((SIZE, SIZE, 1), bool)
    is_water[:, RIVER_X - river_half_width : RIVER_X + river_half_width] = True
    is_water[96:103, POND_X + 2 : POND_X + 8] = True
    contrast = 0.15 if sensor == "landsat" else 0.5
    cell_count = SIZE // (8 if is_radar else 2)
    texture = cv2.resize(rng.uniform(-1, 1, (cell_count,) * 2), (SIZE, SIZE), interpolation=cv2.INTER_NEAREST)[
        ..., None
    ]
    values = np.where(
        is_water, water or default_water, land + 3 * texture if is_radar else land * (1 + texture * contrast)
    )
    if is_radar:
        values += (10 * np.log10(rng.gamma(4.4, 1 / 4.4, values.shape))).clip(max=3.5)
    for x in (shed_x, POND_X, RIVER_X):
        values[95:105, x - 2 : x + 2] = target
    return write_raster(path, values.astype(np.float32), bands, **grid)


def detect_columns(path, sensor="sentinel2", **arguments):
    """Return the distinct x of the detections, rounded to 10 px, and the number of dropped candidates."""
    name = {"true color": "sentinel2", "VH": "sentinel1", "VV": "sentinel1"}.get(sensor, sensor)
    detector = Detector("infrared" if name == "landsat" else name, sensor=name, bands=SENSORS[sensor][0], **arguments)
    (result,) = detector.scan_each([path])
    return sorted(set(result.detections.centers[:, 0].round(-1).tolist())), result.inland_count


@pytest.mark.parametrize("sensor", SENSORS)
def test_river_ship_is_kept_and_land_targets_are_dropped(tmp_path, sensor):
    path = write_scene(tmp_path / "scene.tif", sensor)
    assert detect_columns(path, sensor, land_filter=False) == ([SHED_X, POND_X, RIVER_X], None)
    columns, inland_count = detect_columns(path, sensor)
    assert columns == [RIVER_X] and inland_count >= 2


@pytest.mark.parametrize(("sensor", "water"), [("VV", (-8,)), ("sentinel2", (0.25, 0.24, 0.25))])
def test_ship_on_windy_or_hazy_water_as_bright_as_land_is_kept(tmp_path, sensor, water):
    path = write_scene(tmp_path / "scene.tif", sensor, water=water, river_half_width=30)
    columns, _ = detect_columns(path, sensor)
    assert RIVER_X in columns and SHED_X not in columns


@pytest.mark.parametrize(("grid", "expected_count"), [(OFFSHORE, 0), ({}, None)])
def test_nothing_is_dropped_offshore_or_without_a_georeference(tmp_path, grid, expected_count):
    path = write_scene(tmp_path / "scene.tif", grid=grid)
    assert detect_columns(path) == ([SHED_X, POND_X, RIVER_X], expected_count)


def test_target_at_the_scene_edge_is_kept(tmp_path):
    assert detect_columns(write_scene(tmp_path / "scene.tif", shed_x=3)) == ([0, RIVER_X], 1)


def test_detect_reports_the_dropped_count_and_searches_again_without_the_filter(tmp_path, capsys):
    command = ["detect", str(write_scene(tmp_path / "scene.tif")), "--out", str(tmp_path / "out")]
    assert main(command) == 0
    assert "2 inland candidates" in capsys.readouterr().out
    result = json.loads((tmp_path / "out/scene.json").read_text())
    (ship,) = result["detections"]
    assert result["inland_count"] == 2 and ship["distance_to_shore_m"] < -10_000
    assert read_table(next((tmp_path / "out").glob("*.scenes.csv")))[0]["inland_count"] == "2"

    assert main([*command, "--no-land-filter"]) == 0
    result = json.loads((tmp_path / "out/scene.json").read_text())
    assert (len(result["detections"]), result["inland_count"]) == (3, None)
