"""Tests of the shipped model that is selected for a source."""

import numpy as np
import pytest
from detector_inputs import IMAGE, UTM_10_M
from PIL import Image
from rasters import write_raster

from kcpnet import Detector
from kcpnet.imagery.images import open_scene_by_sensor
from kcpnet.imagery.reading import Reading
from kcpnet.inference.model_selection import COLOR_PICTURE_MODEL, select_shipped_model

GRAY_AS_RGB = np.dstack([IMAGE] * 3)
COLOR = (GRAY_AS_RGB * [0.6, 0.8, 1]).astype(np.uint8)
BROWSER_PREFIX = "2023-08-21-00_00_2023-08-21-23_59_Sentinel-2_L2A_"


def get_model_name(source, bands=()):
    names = []

    def get_read_options(image, sensor):
        names.append(select_shipped_model(image, sensor, bands))
        return Reading(("B04",), allow_band_substitution=True) if sensor else Reading()

    open_scene_by_sensor(source, None, get_read_options).close()
    return names[0]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("T33SVU_20230821T094041_TCI_10m", "true_color"),
        ("S2A_subset", "true_color"),
        ("export", "true_color"),
        (f"{BROWSER_PREFIX}True_color", "true_color"),
        (f"{BROWSER_PREFIX}False_color", "sentinel2"),
        (f"{BROWSER_PREFIX}SWIR", "sentinel2"),
    ],
)
def test_color_geotiff_is_routed_by_its_name(tmp_path, name, expected):
    assert get_model_name(write_raster(tmp_path / f"{name}.tif", COLOR, **UTM_10_M)) == expected


@pytest.mark.parametrize(
    ("labels", "bands", "expected"),
    [
        ("B02 B03 B04", (), "true_color"),
        ("B02 B03 B04 B08", (), "sentinel2"),
        ("B02 B03 B04 B08", ("red", "green", "blue"), "true_color"),
        ("B02 B03 B04 B08", ("B08", "B04", "B03"), "sentinel2"),
    ],
)
def test_sentinel2_stack_is_routed_by_its_bands(tmp_path, labels, bands, expected):
    values = np.dstack([IMAGE.astype(np.uint16) * 8] * len(labels.split()))
    path = write_raster(tmp_path / "stack.tif", values, labels.split(), **UTM_10_M)
    assert get_model_name(path, bands=bands) == expected


@pytest.mark.parametrize("suffix", [".png", ".jpg", ".gif"])
def test_gray_picture_with_colored_marker_is_not_color(tmp_path, suffix):
    gray_with_marker = GRAY_AS_RGB.copy()
    gray_with_marker[:12, :60] = (255, 0, 0)
    for name, image in (("gray", gray_with_marker), ("color", COLOR)):
        Image.fromarray(image).save(tmp_path / f"{name}{suffix}")
    assert get_model_name(tmp_path / f"gray{suffix}") == "infrared"
    assert get_model_name(tmp_path / f"color{suffix}") == COLOR_PICTURE_MODEL


def test_detector_logs_expected_gsd_for_color_picture(tmp_path, caplog):
    Image.fromarray(COLOR).save(tmp_path / "color.png")
    with Detector(device="cpu").open(tmp_path / "color.png") as (_, model):
        assert f"the {COLOR_PICTURE_MODEL} model is used, which expects a GSD of {model.gsd:g} m" in caplog.text


def test_array_is_color_despite_fill_but_not_with_requested_bands_or_16_bits():
    padded = np.pad(COLOR[:40, :40], [(0, 400), (0, 400), (0, 0)])
    assert select_shipped_model(padded, None) == COLOR_PICTURE_MODEL
    assert select_shipped_model(COLOR, None, bands=[1]) == "infrared"
    assert select_shipped_model(COLOR.astype(np.uint16), None) == "infrared"
    assert select_shipped_model(IMAGE, None) == "infrared"
