"""The footprint, searched area, nodata, cloud and status of a scene."""

import json
from pathlib import Path

import numpy as np
import pytest
import shapely
from georeferenced_scenes import GEOREFERENCE_CASES, SCENE_SIZE, make_affine_georeference, make_case_georeference
from rasters import write_raster
from survey_scenes import PIXEL_KM2, SIZE, get_grid, make_pixels, read_table, stub_network, to_lonlat_box, write_scene

from kcpnet.imagery.geo.wgs84 import (
    compute_area_km2,
    from_geojson_multipolygon,
    project_to_wgs84,
    to_geojson_multipolygon,
)
from kcpnet.survey import run_survey

PREFIX = "in/T33SVV_20240101T100000_"


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    stub_network(monkeypatch)


def survey(inputs="in", **options):
    return run_survey(inputs, "out", weights="infrared", device="cpu", **options)


def write_band(path):
    return write_raster(Path(path), make_pixels(()).astype(np.uint16) * 20, **get_grid())


def make_mask(clear_value, cloud_value, dtype):
    """Return a mask at half the resolution, whose left 60% is cloud."""
    return np.tile(np.where(np.arange(SIZE // 2) < 30, cloud_value, clear_value).astype(dtype), (SIZE // 2, 1))


def test_only_searched_sea_has_ship_count_of_zero():
    write_scene(Path("in/empty.tif"), ())
    write_scene(Path("in/outside.tif"), left=500)
    write_raster(Path("in/blank.tif"), np.full((SIZE, SIZE), 9, np.uint8), **get_grid())
    for name, nodata_width in (("half.tif", 20), ("margin.tif", 60)):
        pixels = make_pixels()
        pixels[:, :nodata_width] = 0
        write_raster(Path("in", name), pixels, nodata=0, **get_grid())
    Path("in/damaged.tif").write_text("no image")
    Path("nothing").mkdir()
    run = survey(["in", "nothing"], aoi=to_lonlat_box(-50, -50, 40, 50).wkt)
    rows = {Path(row["image"]).stem: row for row in read_table(run.paths[".scenes.csv"])}
    assert {name: (row["status"], row["ship_count"], row["cloud_fraction"]) for name, row in rows.items()} == {
        "nothing": ("failed", "", ""),
        "blank": ("nodata", "", ""),
        "damaged": ("failed", "", ""),
        "empty": ("ok", "0", ""),
        "half": ("ok", "1", ""),
        "margin": ("nodata", "", ""),
        "outside": ("outside", "", ""),
    }
    assert all(bool(row["message"]) == (row["status"] != "ok") for row in rows.values())
    areas = [float(rows[name]["searched_km2"]) / PIXEL_KM2 for name in ("empty", "half", "margin", "blank", "outside")]
    assert areas == pytest.approx([2000, 1000, 0, 0, 0], abs=1)
    assert float(rows["half"]["nodata_fraction"]) == pytest.approx(0.5, abs=1e-3)
    (scene,) = (scene for scene in run.scenes if scene.name == "half")
    assert scene.footprint.hausdorff_distance(to_lonlat_box(0, 0, SIZE, SIZE)) < 1e-6
    assert scene.searched_area.hausdorff_distance(to_lonlat_box(20, 0, 40, 50)) < 1e-6


def write_sentinel2_files():
    for band in ("B04", "B08"):
        write_band(f"{PREFIX}{band}_10m.tif")
    write_raster(Path(f"{PREFIX}SCL_20m.tif"), make_mask(6, 9, np.uint8), **get_grid(gsd=30))
    return "in"


def write_landsat_files():
    prefix = "in/LC08_L2SP_190035_20240101_20240108_02_T1_"
    write_raster(Path(f"{prefix}QA_PIXEL.TIF"), make_mask(21952, 22280, np.uint16), **get_grid(gsd=30))
    return write_raster(Path(f"{prefix}SR_B5.TIF"), make_pixels(()).astype(np.uint16) * 400, **get_grid())


def write_stack():
    mask = make_mask(6, 8, np.uint16).repeat(2, axis=0).repeat(2, axis=1)
    values = np.dstack([make_pixels(()).astype(np.uint16) * 20] * 3 + [mask])
    return write_raster(Path("in/S2A_stack.tif"), values, ("B04", "B08", "B11", "SCL"), **get_grid())


def write_item(has_mask=True):
    write_band("nir.tif")
    write_raster(Path("classes.tif"), make_mask(6, 10, np.uint8), **get_grid(gsd=30))
    assets = {"nir": {"href": "nir.tif"}} | ({"scl": {"href": "classes.tif", "roles": ["cloud"]}} if has_mask else {})
    properties = {"platform": "sentinel-2a", "eo:cloud_cover": 70}
    Path("item.json").write_text(json.dumps({"type": "Feature", "properties": properties, "assets": assets}))
    return "item.json"


@pytest.mark.parametrize("write_product", [write_sentinel2_files, write_landsat_files, write_stack, write_item])
def test_cloud_fraction_is_measured_in_searched_area(write_product):
    source = write_product()
    (scene,) = survey(source).scenes
    assert (scene.status, scene.fields["cloud_fraction"], scene.fields["cloud_source"]) == ("cloudy", 0.6, "mask")
    (scene,) = survey(source, aoi=to_lonlat_box(50, -9, 120, 120).wkt).scenes
    assert (scene.status, scene.fields["cloud_fraction"]) == ("ok", pytest.approx(0.2, abs=1e-3))
    assert scene.clear_area.hausdorff_distance(to_lonlat_box(60, 0, SIZE, SIZE)) < 1e-6


@pytest.mark.parametrize("has_damaged_mask", [False, True])
def test_cloud_fraction_falls_back_to_metadata(has_damaged_mask):
    source = write_item(has_damaged_mask)
    Path("classes.tif").write_text("no image")
    (scene,) = survey(source).scenes
    assert (scene.status, scene.fields["cloud_fraction"], scene.fields["cloud_source"]) == ("cloudy", 0.7, "metadata")


@pytest.mark.parametrize("case_name", [*GEOREFERENCE_CASES, "pole"])
def test_footprint_is_valid_and_has_true_area(case_name):
    is_pole = case_name == "pole"
    georeference = (
        make_affine_georeference((0, 90), "EPSG:3413", 9, 9) if is_pole else make_case_georeference(case_name)
    )
    box = shapely.box(0, 0, SCENE_SIZE, SCENE_SIZE).segmentize(5)
    footprint = from_geojson_multipolygon(to_geojson_multipolygon(project_to_wgs84(box, georeference.to_map)))
    assert footprint.is_valid and shapely.box(-180, -90, 180, 90).covers(footprint)
    assert compute_area_km2(footprint) == pytest.approx(SCENE_SIZE**2 * np.prod(georeference.gsd) / 1e6, rel=1e-3)
