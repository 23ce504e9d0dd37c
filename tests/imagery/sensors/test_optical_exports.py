"""Rendered images, Copernicus Browser exports, and Landsat bands that have no CRS."""

import cv2
import numpy as np
import pytest
from product_files import assert_levels_close, write_landsat
from rasters import make_utm_grid, write_raster
from scene_invariance import make_scene_reflectance

from kcpnet.errors import ImageryError
from kcpnet.imagery.images import identify_source_sensor, open_scene, read_image
from kcpnet.imagery.reading import Reading

MODEL_OPTIONS = Reading(["B11", "B08", "B04"], allow_band_substitution=True)
BROWSER_INTERVAL = "2023-08-21-00_00_2023-08-21-23_59"
UTM_FIELDS = {"MAP_PROJECTION": "UTM", "UTM_ZONE": 23}
POLAR_FIELDS = {"MAP_PROJECTION": "PS", "TRUE_SCALE_LAT": "-71.00000", "VERTICAL_LON_FROM_POLE": "0.00000"}


def make_color_reflectance():
    return np.dstack([make_scene_reflectance(0, wavelength, 10) for wavelength in (665, 560, 490)])


def to_levels(reflectance):
    return 255 * np.sqrt(reflectance / 0.6)


def write_landsat_without_crs(directory, projection_fields, window=np.s_[:]):
    name = write_landsat(directory)
    for path in directory.glob("*_B?.TIF"):
        cv2.imwrite(path, cv2.imread(path, cv2.IMREAD_UNCHANGED)[window])
    fields = {"GROUP": "PROJECTION_ATTRIBUTES", **projection_fields, "GRID_CELL_SIZE_REFLECTIVE": 30}
    fields |= {"REFLECTIVE_SAMPLES": 180, "REFLECTIVE_LINES": 120}
    for corner, x, y in (("UL", 583_500, -2_222_700), ("LR", 583_500 + 179 * 30, -2_222_700 - 119 * 30)):
        fields |= {f"CORNER_{corner}_PROJECTION_X_PRODUCT": x, f"CORNER_{corner}_PROJECTION_Y_PRODUCT": y}
    with (directory / f"{name}_MTL.txt").open("a") as file:
        file.writelines(f"\n{key} = {value}" for key, value in fields.items())


@pytest.mark.parametrize(
    ("name", "labels"),
    [
        ("T33SUB_20230821T101559_TCI_10m.jp2", None),
        ("T33SUB_20230821T101559_TCI_10m_crop.tif", None),
        ("TCI.tif", ("red", "green", "blue")),
        ("sentinel2_true_color.tif", None),
        ("export.tif", ("TCI_R", "TCI_G", "TCI_B")),
    ],
)
def test_true_color_image_is_converted_to_reflectance(tmp_path, caplog, name, labels):
    reflectance = make_color_reflectance()
    path = write_raster(tmp_path / name, (reflectance * 1020).round().astype(np.uint8), labels, **make_utm_grid(10))
    assert_levels_close(read_image(path, MODEL_OPTIONS), to_levels(reflectance), 1.5)
    assert "B08 and B11 give better results" in caplog.text


@pytest.mark.parametrize(("dtype", "white"), [(np.uint8, 255), (np.uint16, 65_535), (np.float32, 1)])
def test_browser_tone_curve_is_inverted(tmp_path, dtype, white):
    # The display values that the Browser's Level 2A script gives for these reflectances.
    reflectance, display = np.array([0.02, 0.1, 0.25]), np.array([0.1901, 0.5308, 0.7507])
    values = np.tile([*display * white, white], (16, 16, 1))
    values = (values if white == 1 else values.round()).astype(dtype)
    path = write_raster(tmp_path / f"{BROWSER_INTERVAL}_Sentinel-2_L2A_True_color.tiff", values, **make_utm_grid(10))
    assert_levels_close(read_image(path, MODEL_OPTIONS)[0, 0], to_levels(reflectance), 1.5)


@pytest.mark.parametrize(("layer", "indices"), [("False_color", [0, 0, 1]), ("SWIR", [0, 1, 2])])
def test_linear_browser_layer_is_converted_to_reflectance(tmp_path, layer, indices):
    reflectance, path = make_color_reflectance(), tmp_path / f"{BROWSER_INTERVAL}_Sentinel-2_L2A_{layer}.png"
    cv2.imwrite(path, (reflectance[..., ::-1] * 255 / 0.4).round().astype(np.uint8))
    assert_levels_close(read_image(path, MODEL_OPTIONS), to_levels(reflectance[..., indices]), 2)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_landsat_true_color_is_converted_and_fused(tmp_path, caplog, dtype):
    reflectance = make_color_reflectance().clip(max=0.1)
    values = (reflectance * np.iinfo(dtype).max / 0.4).round().astype(dtype)
    path = write_raster(tmp_path / f"{BROWSER_INTERVAL}_Landsat_8-9_L1_True_color.tiff", values, **make_utm_grid(30))
    assert_levels_close(read_image(path), 8 + 1000 * reflectance @ [0.299, 0.587, 0.114], 1.5)
    assert "download the raw bands B7, B5, B4" in caplog.text


@pytest.mark.parametrize(
    "layer", ["Sentinel-2_L2A_Wildfires", "Sentinel-2_L1C_False_color_(urban)", "Landsat_8-9_L2_Wildfires"]
)
def test_other_browser_layer_is_rejected(tmp_path, layer):
    path = write_raster(tmp_path / f"{BROWSER_INTERVAL}_{layer}.tiff", np.ones((16, 16, 3), np.uint8))
    with pytest.raises(ImageryError, match="download the raw bands"):
        read_image(path, MODEL_OPTIONS)


@pytest.mark.parametrize(("dtype", "white"), [(np.uint8, 255), (np.uint16, 65_535), (np.float32, 1)])
def test_zero_in_one_browser_band_is_not_nodata(tmp_path, dtype, white):
    for band, wavelength in (("B04", 665), ("B08", 842), ("B11", 1610)):
        values = (make_scene_reflectance(0, wavelength, 10) - (0.008 if band == "B11" else 0)).clip(0) * white
        values[:10] = 0
        path = tmp_path / f"{BROWSER_INTERVAL}_Sentinel-2_L2A_{band}_(Raw).tiff"
        write_raster(path, values.astype(dtype), **make_utm_grid(10))
    with open_scene(tmp_path) as scene:
        valid = scene.read()[1]
    assert valid[10:].all()
    assert not valid[:10].any()


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (("B4", "B7", "B8", "B11", "B12"), "sentinel2"),
        (("B04", "B07", "B08", "B11"), "sentinel2"),
        (("B04", "B05", "B07", "B10", "B11"), "landsat"),
        (("B4", "B5", "B7", "B8", "B11"), "landsat"),
    ],
)
def test_band_labels_distinguish_sensors_at_30_meters(tmp_path, labels, expected):
    path = write_raster(tmp_path / "a.tif", np.ones((16, 16, len(labels)), np.uint16), labels, **make_utm_grid(30))
    assert identify_source_sensor(path) == expected


def test_landsat_radiance_from_snap_is_rejected(tmp_path):
    radiance = (make_color_reflectance() * [400, 250, 20]).astype(np.float32)
    path = write_raster(tmp_path / "LC08_subset.tif", radiance, ("red", "near_infrared", "swir_2"))
    with pytest.raises(ImageryError, match="radiance"):
        read_image(path)


@pytest.mark.parametrize(("fields", "crs"), [(UTM_FIELDS, "EPSG:32623"), (POLAR_FIELDS, "EPSG:3031")])
def test_landsat_without_crs_is_georeferenced_from_mtl(tmp_path, fields, crs):
    write_landsat_without_crs(tmp_path, fields)
    with open_scene(tmp_path) as scene:
        np.testing.assert_allclose(scene.georeference.to_map([0.5, 0.5], crs), [583_500, -2_222_700], rtol=0, atol=0.01)


@pytest.mark.parametrize(
    ("fields", "window"),
    [(UTM_FIELDS, np.s_[1:]), (UTM_FIELDS, np.s_[::2, ::2]), ({"MAP_PROJECTION": "AEA"}, np.s_[:])],
    ids=["cropped", "resampled", "other_projection"],
)
def test_landsat_that_differs_from_mtl_grid_has_no_georeference(tmp_path, caplog, fields, window):
    write_landsat_without_crs(tmp_path, fields, window)
    with open_scene(tmp_path) as scene:
        assert scene.georeference is None
    assert "ships get no positions" in caplog.text


@pytest.mark.parametrize(("dtype", "white"), [("float32", 1), ("float32", 255), ("uint16", 255), ("uint16", 65_535)])
def test_true_color_image_in_wider_type_is_converted_to_reflectance(tmp_path, dtype, white):
    reflectance = make_color_reflectance()
    path = write_raster(tmp_path / "port_TCI.tif", (reflectance * 4 * white).astype(dtype), **make_utm_grid(10))
    assert_levels_close(read_image(path, MODEL_OPTIONS), to_levels(reflectance), 2)


def test_true_color_image_of_unknown_range_is_rejected(tmp_path):
    path = write_raster(tmp_path / "port_TCI.tif", (make_color_reflectance() * 10_000).astype(np.uint16))
    with pytest.raises(ImageryError, match=r"instead of 255.*--sensor and --bands"):
        read_image(path, MODEL_OPTIONS)
