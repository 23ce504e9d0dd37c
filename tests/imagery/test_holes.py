"""Interpolation of small nodata holes."""

import numpy as np
import pytest
from rasters import UTM, write_raster
from scene_invariance import SCENE_SIZE, assert_same_ships, detect_scene, make_scene_power, make_ship_coverage

from kcpnet.imagery.holes import HoleFilledSource
from kcpnet.imagery.resampling import ArrayPixelSource
from kcpnet.structures import Window

SEED, GSD = 0, 10
EXTENT = Window(0, 0, SCENE_SIZE, SCENE_SIZE)
Y, X = np.indices((SCENE_SIZE, SCENE_SIZE))
CENTER_X, CENTER_Y = make_ship_coverage(SEED, GSD)[1].astype(int).T
CENTER_DISTANCE = np.maximum(abs(X[..., None] - CENTER_X), abs(Y[..., None] - CENTER_Y)).min(axis=2)
HOLES = {
    "center_pixel": CENTER_DISTANCE == 0,
    "center_block": CENTER_DISTANCE <= 1,
    "dead_rows": np.isin(Y, CENTER_Y),
    "dead_columns": np.isin(X, CENTER_X),
    "scattered": np.random.default_rng(0).random(X.shape) < 0.05,
}


def make_source(invalid, channel_shape=()):
    pixels = np.random.default_rng(0).integers(50, 200, (*invalid.shape, *channel_shape), np.uint8)
    pixels[invalid] = 0
    pixels.flags.writeable = False
    return HoleFilledSource(ArrayPixelSource(pixels, ~invalid))


def write_radar_scene(path, power, **profile):
    transform = UTM["transform"] * UTM["transform"].scale(GSD / UTM["transform"].a)
    return write_raster(path, power, crs=UTM["crs"], transform=transform, **profile)


@pytest.mark.parametrize("name", [*HOLES, "saturated"])
def test_holes_change_no_detection(tmp_path, name):
    power = make_scene_power(SEED, "VH")
    if name == "saturated":
        power = power.clip(max=0.125)
        path = write_radar_scene(tmp_path / "b_Sigma0_VH.tif", power, nodata=0.125)
    else:
        path = write_radar_scene(tmp_path / "b_Sigma0_VH.tif", np.where(HOLES[name], np.nan, power))
    reference = write_radar_scene(tmp_path / "a_Sigma0_VH.tif", power)
    assert_same_ships(path, reference, SEED, GSD, tolerance=1.5)


def test_nodata_regions_produce_no_detection(tmp_path):
    power = make_scene_power(SEED, "VH")
    power[(CENTER_DISTANCE < 20) | (X + Y / 3 < 70) | HOLES["scattered"] | (Y % 50 < 6)] = np.nan
    assert not len(detect_scene(write_radar_scene(tmp_path / "a_Sigma0_VH.tif", power)).detections)


@pytest.mark.parametrize("invalid", [HOLES["center_block"], (Y > 50) & (Y <= 58), abs(X - Y) < 4])
def test_narrow_nodata_is_interpolated_and_other_pixels_are_unchanged(invalid):
    source = make_source(invalid, (3,))
    pixels, valid = source.read(EXTENT)
    assert valid[5:-5, 5:-5].all() and pixels[valid].min() >= 50
    np.testing.assert_array_equal(pixels[~invalid], source.source.pixels[~invalid])


@pytest.mark.parametrize(
    "invalid",
    [X < 0, X >= 0, X < 1, X + Y / 7 < 20, (Y > 50) & (Y <= 59), CENTER_DISTANCE <= 4, (X % 5 > 0) | (Y % 5 > 0)],
    ids=["none", "all", "edge_column", "swath_border", "wide_strip", "wide_block", "sparse_data"],
)
def test_other_nodata_is_unchanged(invalid):
    source = make_source(invalid)
    pixels, valid = source.read(EXTENT)
    np.testing.assert_array_equal(pixels, source.source.pixels)
    np.testing.assert_array_equal(valid, ~invalid)


@pytest.mark.parametrize("density", [0.01, 0.6])
@pytest.mark.parametrize("channel_shape", [(), (1,), (5,)])
def test_values_do_not_depend_on_the_window(monkeypatch, density, channel_shape):
    rng = np.random.default_rng(1)
    invalid = (rng.random(X.shape) < density) | (X + Y / 3 < 70) | (Y % 40 < Y // 20)
    source = make_source(invalid, channel_shape)
    expected_pixels, expected_valid = source.read(EXTENT)
    monkeypatch.setattr("kcpnet.imagery.holes._CELL_SIZE", 16)
    for x, y, width, height in rng.integers([0, 0, 1, 1], [206, 206, 52, 52], (60, 4)).tolist():
        window = Window(x, y, width, height)
        pixels, valid = source.read(window)
        np.testing.assert_array_equal(pixels, expected_pixels[window.slices])
        np.testing.assert_array_equal(valid, expected_valid[window.slices])
