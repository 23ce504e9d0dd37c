"""Sentinel-2 imagery gives the same levels in every supported container and naming scheme."""

import zipfile
from dataclasses import replace
from datetime import datetime, timezone

import cv2
import numpy as np
import pytest
import rasterio
from product_files import (
    SENTINEL2_NAME,
    assert_levels_close,
    make_reflectance,
    make_sentinel2_band,
    write_sentinel2,
    zip_product,
)
from rasters import make_utm_grid, write_raster

from kcpnet.errors import ImageryError
from kcpnet.imagery.discovery import get_scene_stem, list_scenes
from kcpnet.imagery.images import identify_source_sensor, open_scene, read_image
from kcpnet.imagery.radiometry.normalization import DARK_LEVEL
from kcpnet.imagery.reading import Reading
from kcpnet.structures import Window

MODEL_OPTIONS = Reading(["B11", "B08", "B04"], allow_band_substitution=True)
STACK_BANDS = ("B02", "B03", "B04", "B08", "B11")


def get_expected_levels(bands=("B11", "B08", "B04"), upsample_first_band=False):
    planes = [make_reflectance(band) for band in bands]
    if upsample_first_band:
        planes[0] = cv2.resize(cv2.resize(planes[0], (90, 60), interpolation=cv2.INTER_AREA), (180, 120))
    return 255 * np.sqrt(np.dstack(planes) / 0.6).squeeze()


def make_stack(bands=STACK_BANDS, gain=10_000, offset=0, dtype=np.uint16):
    values = np.dstack([make_reflectance(band) for band in bands]) * gain + offset
    return (values if dtype == np.float32 else values.round()).astype(dtype)


@pytest.mark.parametrize(("level", "offset"), [("1C", 0), ("1C", 1000), ("2A", 0), ("2A", 1000), ("2A", 300)])
@pytest.mark.parametrize("compression", [None, zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_safe_product_is_discovered_and_calibrated(tmp_path, level, offset, compression):
    path = write_sentinel2(tmp_path, level, offset)
    if compression is not None:
        path = zip_product(path, compression)
    assert list_scenes(tmp_path) == [path]
    assert get_scene_stem(path) == SENTINEL2_NAME.replace("2A", level)
    assert identify_source_sensor(path, "landsat") == "sentinel2"
    with open_scene(path) as scene:
        assert_levels_close(scene.read()[0], get_expected_levels(upsample_first_band=True))
        assert scene.time == datetime(2023, 8, 21, 10, 20, 45, 500_000, timezone.utc)
        assert scene.gsd == pytest.approx((10, 10), abs=0.01)


def test_mixed_resolution_window_matches_full_read(tmp_path):
    with open_scene(write_sentinel2(tmp_path)) as scene:
        full_image = scene.read()[0]
        for window in (Window(61, 39, 33, 8), Window(0, 0, 1, 1), Window(179, 3, 1, 117)):
            np.testing.assert_array_equal(scene.read(window)[0], full_image[window.slices])


def test_renamed_product_opens_by_directory_or_metadata_file(tmp_path):
    root = write_sentinel2(tmp_path, offset=300).rename(tmp_path / "harbor")
    for source in (root, root / "MTD_MSIL2A.xml", root / "manifest.safe", tmp_path):
        assert_levels_close(read_image(source), get_expected_levels(upsample_first_band=True))
    assert get_scene_stem(root / "MTD_MSIL2A.xml") == "harbor"


def test_single_band_file_uses_product_offset_and_mask_is_rejected(tmp_path):
    root = write_sentinel2(tmp_path, offset=300).rename(tmp_path / "harbor")
    assert_levels_close(read_image(next(root.rglob("*B08_10m.jp2"))), get_expected_levels(["B08"]))
    with pytest.raises(ImageryError, match="quality mask"):
        read_image(next(root.rglob("MSK_*")))


def test_nodata_in_coarse_band_invalidates_interpolated_pixels(tmp_path):
    root = write_sentinel2(tmp_path)
    values, grid = make_sentinel2_band("B11", 1000)
    values[:, :10] = 0
    write_raster(next(root.rglob("*B11_20m.jp2")), values, **grid)
    with open_scene(root) as scene:
        image, valid = scene.read()
    assert not valid[:, :21].any() and valid[:, 21:].all()
    assert (image[~valid] == DARK_LEVEL).all()
    assert_levels_close(image[:, 21:], get_expected_levels(upsample_first_band=True)[:, 21:])


@pytest.mark.parametrize(
    ("descriptions", "values"),
    [
        (STACK_BANDS, make_stack()),
        (STACK_BANDS, make_stack(offset=1000)),
        (STACK_BANDS, make_stack(gain=1, dtype=np.float32)),
        (("B2", "B3", "B4", "B8", "B11"), make_stack(dtype=np.float32)),
        (("blue", "green", "red", "nir", "swir16"), make_stack(dtype=np.int16)),
        ([f"{band}, central wavelength 665 nm" for band in STACK_BANDS], make_stack()),
    ],
)
def test_geotiff_is_identified_by_band_descriptions(tmp_path, descriptions, values):
    path = write_raster(tmp_path / "a.tif", values, descriptions, **make_utm_grid(10))
    assert identify_source_sensor(path) == "sentinel2"
    assert_levels_close(read_image(path), get_expected_levels())
    expected = get_expected_levels(["B04", "B02", "B08", "B11", "B03"])
    assert_levels_close(read_image(path, ["red", "B2", "b08", 5, 2]), expected)


def test_scale_tags_override_estimated_calibration(tmp_path):
    path = write_raster(tmp_path / "a.tif", make_stack(gain=20_000, offset=200), STACK_BANDS, **make_utm_grid(10))
    with rasterio.open(path, "r+") as file:
        file.scales, file.offsets = [5e-5] * 5, [-0.01] * 5
    assert_levels_close(read_image(path), get_expected_levels())


@pytest.mark.parametrize(
    ("descriptions", "gsd"), [(STACK_BANDS[:3], 0.5), (("B1", "B2", "B3"), 10), (("red", "green", "blue"), 10)]
)
def test_ambiguous_band_descriptions_are_not_identified(tmp_path, descriptions, gsd):
    path = write_raster(tmp_path / "a.tif", make_stack(STACK_BANDS[:3]), descriptions, **make_utm_grid(gsd))
    assert identify_source_sensor(path) is None


def test_missing_band_is_substituted_only_if_allowed(tmp_path, caplog):
    path = write_raster(tmp_path / "a.tif", make_stack(STACK_BANDS[:4]), STACK_BANDS[:4], **make_utm_grid(10))
    assert_levels_close(read_image(path, MODEL_OPTIONS), get_expected_levels(["B08", "B08", "B04"]))
    assert "substituting B08" in caplog.text
    for band, message in (("B11", "lacks band B11; it has B02, B03"), ("VH", "--bands VH is not one of")):
        with pytest.raises(ImageryError, match=message):
            read_image(path, [band])


def test_sensor_option_names_unlabeled_bands_of_files_and_arrays(tmp_path):
    path = write_raster(tmp_path / "a.tif", make_stack(), **make_utm_grid(10))
    assert identify_source_sensor(path) is None
    with pytest.raises(ImageryError, match="--sensor"):
        read_image(path, MODEL_OPTIONS)
    for source in (path, make_stack()):
        assert_levels_close(read_image(source, Reading(sensor="sentinel2")), get_expected_levels())


def test_sensor_option_does_not_calibrate_8_bit_image(tmp_path):
    image = np.random.default_rng(0).integers(0, 256, (20, 30), dtype=np.uint8)
    path = write_raster(tmp_path / "a.tif", image)
    np.testing.assert_array_equal(read_image(path, replace(MODEL_OPTIONS, sensor="sentinel2")), image)


@pytest.mark.parametrize(
    ("name_format", "expected_stem"),
    [
        ("{}.tif", "new"),
        ("T33SUB_20230821T101559_{}.jp2", "T33SUB_20230821T101559"),
        ("red_sea_{}_(Raw).tiff", "red_sea_(Raw)"),
    ],
)
def test_band_files_in_one_directory_form_one_scene(tmp_path, name_format, expected_stem):
    for directory, offset in ((tmp_path / "old", 0), (tmp_path / "new", 1000)):
        for band in STACK_BANDS:
            values, grid = make_sentinel2_band(band, offset)
            write_raster(directory / name_format.format(band), values, **grid)
        for layer in ("SCL", "TCI"):
            write_raster(directory / name_format.format(layer), np.ones((60, 90), np.uint8), **make_utm_grid(20))
    scenes = list_scenes(tmp_path)
    assert len(scenes) == 2
    assert get_scene_stem(scenes[0]) == expected_stem
    for source in (*scenes, tmp_path / "new"):
        assert_levels_close(read_image(source), get_expected_levels(upsample_first_band=True))


def test_unrelated_image_next_to_band_files_is_separate_scene(tmp_path):
    for name in ("B04", "B08", "harbor_map", "MSK_CLDPRB_20m"):
        write_raster(tmp_path / f"{name}.tif", make_stack(["B08"]), **make_utm_grid(10))
    assert list_scenes(tmp_path) == [tmp_path / "*", tmp_path / "harbor_map.tif"]
