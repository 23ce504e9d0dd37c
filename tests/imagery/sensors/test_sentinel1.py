"""Sentinel-1 imagery gives the same levels in every supported container and unit, and is geolocated at sea level."""

import json
import pickle
import shutil
import zipfile

import numpy as np
import pytest
from product_files import (
    SENTINEL1_STEM_FORMAT,
    assert_levels_close,
    get_radar_lonlat,
    make_backscatter,
    write_sentinel1,
    write_text,
    zip_product,
)
from rasterio.control import GroundControlPoint
from rasterio.transform import from_origin
from rasters import make_utm_grid, write_raster

from kcpnet.errors import ImageryError
from kcpnet.imagery.discovery import list_scenes
from kcpnet.imagery.geo.sea_level import compute_geoid_heights
from kcpnet.imagery.images import identify_source_sensor, open_scene, read_image
from kcpnet.imagery.preparation import resample_to_gsd
from kcpnet.imagery.reading import Reading
from kcpnet.structures import Window

BROWSER_PREFIX = "2023-08-21-00_00_2023-08-21-23_59_Sentinel-1_IW_"
# Conversions from linear power to each stored unit.
UNIT_CONVERTERS = {
    "power": lambda power: power.astype(np.float32),
    "amplitude": lambda power: np.sqrt(power).astype(np.float32),
    "decibels": lambda power: (10 * np.log10(power)).astype(np.float32),
    "centidecibels": lambda power: (1000 * np.log10(power)).round().astype(np.int16),
    "digital_numbers": lambda power: (600 * np.sqrt(power)).round().astype(np.uint16),
    "squared_digital_numbers": lambda power: (600**2 * power).astype(np.float32),
}


def get_expected_levels(sea_db, white_amplitude, looks=4.4):
    return 255 * np.sqrt(make_backscatter(sea_db, looks)) / white_amplitude


@pytest.mark.parametrize("polarizations", [("vv", "vh"), ("vv",), ("hh", "hv")])
@pytest.mark.parametrize("is_zipped", [False, True])
def test_grd_product_is_calibrated_across_swath(tmp_path, polarizations, is_zipped):
    path = write_sentinel1(tmp_path, polarizations)
    if is_zipped:
        path = zip_product(path, zipfile.ZIP_DEFLATED)
    assert list_scenes(tmp_path) == [path]
    assert identify_source_sensor(path) == "sentinel1"
    expected = get_expected_levels(-24, 0.5) if len(polarizations) == 2 else get_expected_levels(-16, 1.25)
    with open_scene(path) as scene:
        assert_levels_close(scene.read()[0], expected, 1.1)
        assert_levels_close(scene.read(Window(200, 9, 90, 50))[0], expected[9:59, 200:290], 1.1)
        assert scene.time.isoformat() == "2022-06-12T17:33:29.384150+00:00"
        pickled_normalization = pickle.dumps(scene.normalization)
    with open_scene(path) as scene:
        scene.normalization = pickle.loads(pickled_normalization)
        assert_levels_close(scene.read()[0], expected, 1.1)
    assert_levels_close(read_image(path, [polarizations[0]]), get_expected_levels(-16, 1.25), 1.1)


@pytest.mark.parametrize(("longitude", "terrain_height"), [(2, 0), (179.99, 0), (2, 800)])
def test_geolocation_grid_is_corrected_to_sea_level(tmp_path, longitude, terrain_height):
    with open_scene(write_sentinel1(tmp_path, origin_longitude=longitude, terrain_height=terrain_height)) as scene:
        pixels = np.array([[30, 50], [150, 200], [280, 10]])
        lonlat = np.transpose(get_radar_lonlat(*pixels.T, longitude))
        np.testing.assert_allclose(scene.georeference.to_map(pixels + 0.5), lonlat, atol=2e-5, rtol=0)
        np.testing.assert_allclose(scene.georeference.to_pixels(lonlat), pixels + 0.5, atol=0.2)


def test_cropped_measurement_keeps_gsd_but_has_no_georeference(tmp_path, caplog):
    root = write_sentinel1(tmp_path, ["vh"])
    write_raster(root / f"measurement/{SENTINEL1_STEM_FORMAT.format('vh', 1)}.tiff", np.full((50, 50), 40, np.uint16))
    with open_scene(root) as scene:
        assert (scene.georeference, scene.gsd) == (None, (10, 10))
    assert "not georeferenced" in caplog.text


@pytest.mark.parametrize("unit", UNIT_CONVERTERS)
@pytest.mark.parametrize(
    ("polarization", "sea_db", "white_amplitude", "looks"),
    [("VH", -25, 0.5, 4.4), ("VV", -10, 1.25, 4.4), ("VV", -14, 1.25, 16)],
)
def test_geotiff_gives_same_levels_in_every_unit(tmp_path, unit, polarization, sea_db, white_amplitude, looks):
    values, grid = UNIT_CONVERTERS[unit](make_backscatter(sea_db, looks)), make_utm_grid(10)
    cases = [
        (write_raster(tmp_path / "a.tif", values, [polarization], **grid), None),
        (write_raster(tmp_path / f"tampa_{polarization}.tif", values, **grid), None),
        (write_raster(tmp_path / "S1A_IW_GRDH_1SDV_TC.tif", values, **grid), None),
        (values, "sentinel1"),
    ]
    expected = get_expected_levels(sea_db, white_amplitude, looks)
    for source, sensor in cases:
        assert identify_source_sensor(source, sensor) == "sentinel1"
        assert_levels_close(read_image(source, Reading(sensor=sensor)), expected, 1.1)


def test_cross_polarization_is_selected_from_one_file_or_two(tmp_path):
    vv, vh = (make_backscatter(sea_db).astype(np.float32) for sea_db in (-16, -24))
    for layer, values in (("VV", vv), ("VH", vh), ("ls_map", np.ones((240, 300), np.uint8))):
        write_raster(tmp_path / f"rtc/S1A_IW_X_{layer}.tif", values, **make_utm_grid(10))
    (band_files,) = list_scenes(tmp_path)
    stack = write_raster(tmp_path / "a.tif", np.dstack([vv, vh, vv]), ["Sigma0_VV", "Sigma0_VH", "angle"])
    for source, sensor in ((band_files, None), (stack, None), (np.dstack([vh, vv]), "sentinel1")):
        assert_levels_close(read_image(source, Reading(sensor=sensor)), get_expected_levels(-24, 0.5))


@pytest.mark.parametrize("noise_fraction", [0.5, 1, 1.2, 4])
@pytest.mark.parametrize(("sea_db", "polarization", "white_amplitude"), [(-24, "VH", 0.5), (-22, "VV", 1.25)])
def test_subtracted_noise_floor_is_restored(tmp_path, noise_fraction, sea_db, polarization, white_amplitude):
    power = make_backscatter(sea_db) - noise_fraction * 10 ** (sea_db / 10)
    levels = read_image(write_raster(tmp_path / "a.tif", power.astype(np.float32), [polarization]))
    expected = get_expected_levels(sea_db, white_amplitude)
    assert np.median(levels) == pytest.approx(np.median(expected), rel=0.1)


def test_negative_values_next_to_bright_targets_add_no_offset(tmp_path):
    power = make_backscatter(-24).astype(np.float32)
    power[::20, ::20], power[::20, 1::20] = 1, -0.02
    levels = read_image(write_raster(tmp_path / "a.tif", power, ["Sigma0_VH"]))
    assert_levels_close(levels, 510 * np.sqrt(power.clip(0)), 1.1)


@pytest.mark.parametrize("unit", ["power", "amplitude"])
def test_unit_is_estimated_from_sea_that_is_clipped_at_zero(tmp_path, unit):
    power = np.maximum(make_backscatter(-24) - 0.004, 0)
    power[16:40, 16:40] += 0.2  # The only blocks without zeros.
    levels = read_image(write_raster(tmp_path / "a.tif", UNIT_CONVERTERS[unit](power), ["VH"]))
    assert_levels_close(levels[power > 0], 510 * np.sqrt(power[power > 0]), 1.1)


@pytest.mark.parametrize(
    ("layer", "dtype", "script"),
    [
        ("VV_VH_VH_(Raw)", np.uint16, lambda power: 65535 * power.clip(0, 1)),
        ("HH_HV_HV_(Raw)", np.float32, lambda power: power),
        ("VV+VH_VH_-_linear_gamma0", np.float32, lambda power: 2 * power),
        ("VV+VH_VH_-_decibel_gamma0", np.uint8, lambda power: 255 * np.clip(np.log10(power) / 2 + 1, 0, 1)),
        ("VV+VH_IW_-_VH_[dB_gamma0]", np.float32, lambda power: np.maximum(np.log10(power) / 2 + 1, 0)),
        ("VV+VH_VH_-_decibel_gamma0", np.float32, lambda power: 10 * np.log10(power)),
    ],
)
def test_copernicus_browser_script_is_inverted(tmp_path, layer, dtype, script):
    power = make_backscatter(-15)
    values = script(power) + 0.5 * np.issubdtype(dtype, np.integer)
    levels = read_image(write_raster(tmp_path / f"{BROWSER_PREFIX}{layer}.tiff", values.astype(dtype)))
    is_unclipped = power > 0.011
    assert_levels_close(levels[is_unclipped], 510 * np.sqrt(power[is_unclipped]), 1.7)


@pytest.mark.parametrize("layer", ["RGB_ratio", "SAR_urban", "Enhanced_visualization", "custom"])
def test_copernicus_browser_composite_is_rejected(tmp_path, layer):
    path = write_raster(tmp_path / f"{BROWSER_PREFIX}VV_VH_{layer}.tiff", np.ones((64, 64, 3), np.uint8))
    with pytest.raises(ImageryError, match=r"color composite.*--bands 1"):
        read_image(path)
    assert read_image(path, [1]).shape == (64, 64)


def test_anonymous_raster_without_speckle_is_not_radar(tmp_path):
    rng = np.random.default_rng(0)
    depths = -20 + 0.8 * np.abs(np.arange(300) % 32 - 16) + rng.normal(0, 0.05, (240, 300))
    for values in (depths, np.dstack([depths, depths]), rng.normal(0.05, 0.01, (240, 300, 3))):
        path = write_raster(tmp_path / "a.tif", values.astype(np.float32), **make_utm_grid(10))
        assert identify_source_sensor(path) is None


def test_ambiguous_unlabeled_stack_is_rejected(tmp_path):
    values = np.dstack([make_backscatter(sea_db) for sea_db in (-24, -20, -16)]).astype(np.float32)
    with pytest.raises(ImageryError, match="--bands"):
        read_image(write_raster(tmp_path / "sentinel1_stack.tif", values, **make_utm_grid(10)))


@pytest.mark.parametrize(
    ("swath_width", "near_angle", "far_angle"), [(260_000, 30.3, 46.1), (410_000, 19, 47), (3000, 38.8, 39)]
)
def test_control_point_heights_are_corrected_without_annotation(tmp_path, swath_width, near_angle, far_angle):
    earth_radius, orbit_radius, meters_per_degree = 6371e3, 7071e3, 111_320
    edge_angles = np.radians([near_angle, far_angle])
    edge_arcs = edge_angles - np.arcsin(earth_radius / orbit_radius * np.sin(edge_angles))
    columns = np.linspace(0, swath_width / 10, 11)
    arcs = np.linspace(*edge_arcs, len(columns))
    cotangents = (orbit_radius * np.cos(arcs) - earth_radius) / (orbit_radius * np.sin(arcs))
    gcps = [
        GroundControlPoint(row, column, (10 * column + height * cotangent) / meters_per_degree, row / 11_057, height)
        for column, cotangent in zip(columns, cotangents, strict=True)
        for row, height in ((0, 0), (120, 900), (239, 400))
    ]
    values = UNIT_CONVERTERS["digital_numbers"](make_backscatter(-24))
    with open_scene(write_raster(tmp_path / "iw-vh.tiff", values, gcps=gcps, crs="EPSG:4326")) as scene:
        longitudes = scene.georeference.to_map(np.column_stack([columns, np.full(len(columns), 120)]) + 0.5)[:, 0]
    sea_levels = compute_geoid_heights(np.column_stack([longitudes, np.zeros(len(columns))]))
    np.testing.assert_allclose(longitudes * meters_per_degree, 10 * columns + sea_levels * cotangents, atol=15)


def test_stac_item_with_flat_assets_equals_product_directory(tmp_path):
    root = write_sentinel1(tmp_path, ["vh"], terrain_height=800)
    files = [path for path in root.rglob("*-vh-*") if path.is_file()]
    assets = {"vh" if path.suffix == ".tiff" else path.name: {"href": path.name} for path in files}
    item = {"type": "Feature", "stac_version": "1.0.0", "id": "a", "geometry": None, "links": [], "assets": assets}
    write_text(tmp_path / "saved/item.json", json.dumps(item | {"properties": {"datetime": "2022-06-12T17:33:29Z"}}))
    for path in files:
        shutil.copy(path, tmp_path / "saved")
    with open_scene(tmp_path / "saved/item.json") as scene, open_scene(root) as expected:
        np.testing.assert_array_equal(scene.read()[0], expected.read()[0])
        np.testing.assert_array_equal(scene.georeference.to_map([280, 10]), expected.georeference.to_map([280, 10]))


@pytest.mark.parametrize("crs", ["EPSG:3413", "EPSG:3031", "+proj=stere +lat_0=90 +lat_ts=60 +datum=WGS84"])
def test_polar_grid_of_40_meters_is_accepted(tmp_path, crs):
    def open_grid(pixel_size):
        values, transform = make_backscatter(-24).astype(np.float32), from_origin(1e5, 1e5, pixel_size, pixel_size)
        return open_scene(write_raster(tmp_path / "a.tif", values, ["HV"], crs=crs, transform=transform))

    with open_grid(40) as scene:
        assert resample_to_gsd(scene, 10).width > 4 * scene.width
    with open_grid(50) as scene, pytest.raises(ImageryError, match="upsampling"):
        resample_to_gsd(scene, 10)


@pytest.mark.parametrize("is_shifted", [True, False])
def test_decibels_with_positive_offset_get_warning(tmp_path, caplog, is_shifted):
    power = make_backscatter(-30)
    values = 10 * np.log10(power) + 50 if is_shifted else 600 * np.sqrt(power)
    read_image(write_raster(tmp_path / "port.tif", values.astype("float32"), ["VH"], **make_utm_grid(10)))
    assert ("--unit decibels" in caplog.text) == is_shifted
