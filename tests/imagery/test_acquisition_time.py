"""Acquisition times come from names and tags, and never from a date, an interval or a processing time."""

import numpy as np
import pytest
import rasterio
from PIL import Image
from rasters import UTM, write_raster

from kcpnet.imagery.acquisition_time import find_acquisition_time, parse_time
from kcpnet.imagery.images import open_scene

EXPECTED_TIME = parse_time("2023-08-21T10:15:59Z")


@pytest.mark.parametrize(
    "text",
    [
        *("2023-08-21T10:15:59", "2023-08-21 10:15:59Z", "20230821t101559z", "2023-08-21T10:15:59.000000000Z"),
        *("2023-08-21T12:15:59+0200", "2023-08-21T12:15:59+02", "2023-08-21T12:15:59+02:00", "20230821T121559+0200"),
        *("2023-08-21 12:15:59 +0200", "2023-08-21 12:15:59 UTC+2", "2023-08-21T15:45:59+0530"),
        *("2023-08-20T23:15:59-11", "2023-08-21T06:45:59,0-03:30", "20230821T101559-20230821T101624"),
    ],
)
def test_parse_time_honors_utc_offset(text):
    assert parse_time(text).isoformat() == "2023-08-21T10:15:59+00:00"


@pytest.mark.parametrize("text", [None, "", "2023-08-21", "2023-13-21T10:15:59", "2023-08-21T10:15:59+25:00"])
def test_parse_time_rejects_incomplete_or_invalid_time(text):
    assert parse_time(text) is None


@pytest.mark.parametrize(
    "name",
    [
        "S2B_MSIL2A_20230821T101559_N0509_R065_T33SUB_20230821T132000.tif",
        "S2A_OPER_PRD_MSIL1C_PDMC_20230822T030000_R065_V20230821T101559_20230821T101559.tif",
        "s1a-iw-grd-vv-20230821t101559-20230821t101624-043633-05359a-001.tiff",
        "S1A_IW_20230821T101559_DVP_RTC10_G_gpuned_F8E2_VV.tif",
        "20230821T101559_20230821T102045_T33SUB.tif",
        "port_20230821T101559-0000000000-0000023296.tif",
        "HLS.L30.T33SUB.2023233T101559.v2.0.B04.tif",
        "20230821_101559_12_2486_3B_AnalyticMS_SR.tif",
        "20230821_101559_104e_3B_Visual.tif",
        "20230821_101559_ssc1_u0001_analytic.tif",
        "23AUG21101559-M2AS_R1C1-014493935010_01_P001.TIF",
        "CAPELLA_C02_SP_GEO_HH_20230821101559_20230821101603.tif",
        "2023-08-21-10-15-59_UMBRA-04_GEC.tif",
        "port_2023-08-21T10-15-59Z.tif",
        "port_2023-08-21T12_15_59+02_00.tif",
        "port_20230821T121559+0200.tif",
        "port_20230821T051559-0500.tif",
        "port_20230821_101559Z.tif",
        "processed_20240101T120000_port_20230821T101559.tif",
    ],
)
def test_time_is_parsed_from_name(name):
    assert find_acquisition_time([name], {}, True) == EXPECTED_TIME


@pytest.mark.parametrize(
    "name",
    [
        "LC09_L2SP_010065_20220129_20220131_02_T1_SR_B4.TIF",
        "2023-08-21-00_00_2023-08-21-23_59_Sentinel-2_L2A_B04_(Raw).tiff",
        "S2A_OPER_MSI_L2A_TL_MSFT_20231113T091204_A043831_T45SXS.tif",
        "HLS.L30.T33SUB.2023366T101559.v2.0.B04.tif",
        "mosaic_20230101T000000_20231231T235959.tif",
        "port_created_2023-08-21T10-15-59.tif",
        "port_20230821T101559-01.tif",
        "IMG_20230821_101559.jpg",
        "galveston-2020-01-24.tiff",
    ],
)
def test_name_without_acquisition_instant_has_no_time(name):
    assert find_acquisition_time([name], {}, True) is None


@pytest.mark.parametrize(
    ("name", "tags", "expected"),
    [
        ("a.tif", {"ACQUISITION_TIME": "2023-08-21T12:15:59+0200"}, EXPECTED_TIME),
        ("a_20230821T100000.tif", {"SENSING_TIME": "2023-08-21T10:15:59Z; 2023-08-21T10:16:23Z"}, EXPECTED_TIME),
        ("a.tif", {"system-time_start": "1692612959000"}, EXPECTED_TIME),
        ("a.tif", {"TIFFTAG_DATETIME": "2023:08:21 10:15:59"}, EXPECTED_TIME),
        ("a_20230821T101559.tif", {"TIFFTAG_DATETIME": "2023:08:21 18:00:00"}, EXPECTED_TIME),
        ("a.tif", {"TIFFTAG_DATETIME": "2023:08:21 10:15:59", "TIFFTAG_SOFTWARE": "GIMP 2.10"}, None),
        ("a_20230801.tif", {"TIFFTAG_DATETIME": "2023:08:21 10:15:59"}, None),
        ("a.tif", {"ACQUISITION_DATE": "2023-08-21", "PROCESSING_TIME": "2023-08-21T10:15:59Z"}, None),
    ],
)
def test_scene_of_unknown_sensor_has_time_from_tags(tmp_path, name, tags, expected):
    path = write_raster(tmp_path / name, np.ones((8, 8), np.uint8), **UTM)
    with rasterio.open(path, "r+") as file:
        file.update_tags(**tags)
    with open_scene(path) as scene:
        assert scene.time == expected


@pytest.mark.parametrize(
    ("relative_path", "expected"),
    [
        ("port_20230821T101559Z.png", EXPECTED_TIME),
        ("S1A_IW_GRDH_1SDV_20230821T101559_20230821T101624/port.png", EXPECTED_TIME),
        ("download_of_20230821T101559/port.png", None),
    ],
)
def test_only_product_directory_gives_time(tmp_path, relative_path, expected):
    path = tmp_path / relative_path
    path.parent.mkdir(exist_ok=True)
    Image.new("L", (8, 8)).save(path)
    with open_scene(path) as scene:
        assert scene.time == expected
