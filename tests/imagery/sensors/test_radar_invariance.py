"""One radar scene gives the same ships in every supported container, unit and naming."""

import json
import zipfile

import cv2
import numpy as np
import pytest
from product_files import SENTINEL1_NAME, SENTINEL1_STEM_FORMAT, write_text, zip_product
from rasters import make_utm_grid, write_raster
from scene_invariance import SCENE_SIZE, assert_same_ships, make_scene_power

from kcpnet.imagery.discovery import list_scenes

GSD = 10
BROWSER_PREFIX = "2023-08-21-00_00_2023-08-21-23_59_Sentinel-1_"
HYP3_NAME = "S1A_IW_20230821T170000_DVP_RTC10_G_g{}uned_1A2B"
OPERA_NAME = "OPERA_L2_RTC-S1_T035-073251-IW2_20240113T020816Z_20240113T113128Z_S1A_30_v1.0"
ANGLE = np.tile(np.linspace(38, 38.2, SCENE_SIZE, dtype=np.float32), (SCENE_SIZE, 1))
MASK = np.ones((SCENE_SIZE, SCENE_SIZE), np.uint8)


def to_decibels(power):
    return 10 * np.log10(power)


def quantize(values, dtype):
    """Store the output of a Copernicus Browser script, whose range of 0 to 1 spans an integer type."""
    if dtype == np.float32:
        return values.astype(dtype)
    return (values.clip(0, 1) * np.iinfo(dtype).max).round().astype(dtype)


# Conversions from linear power to each stored unit.
UNIT_CONVERTERS = {
    "power": lambda power: power,
    "amplitude": np.sqrt,
    "decibels": to_decibels,
    "centidecibels": lambda power: (100 * to_decibels(power)).round().astype(np.int16),
    "digital_numbers": lambda power: (600 * np.sqrt(power)).round().astype(np.uint16),
    "partly_negative_power": lambda power: power - 0.002,
    "mostly_negative_power": lambda power: power - 0.006,
    "negative_squared_digital_numbers": lambda power: 600**2 * (power - 0.006),
    "power_clipped_at_zero": lambda power: np.maximum(power - 0.003, 0),
}


def write_layers(directory, layers, **options):
    for name, values in layers.items():
        write_raster(directory / name, values, **make_utm_grid(GSD), **options)


def write_band_files(directory, name_format, bands, **options):
    write_layers(directory, {name_format.format(name): values for name, values in bands.items()}, **options)


def write_stac_item(directory, bands, band_fields):
    write_band_files(directory, "data/{}.tif", bands)
    assets = {name.lower(): {"href": f"data/{name}.tif", "raster:bands": [band_fields]} for name in bands}
    properties = {"datetime": "2023-08-21T17:00:00Z", "platform": "sentinel-1a"}
    header = {"type": "Feature", "stac_version": "1.0.0", "id": "item", "geometry": None, "links": []}
    write_text(directory / "item.json", json.dumps(header | {"properties": properties, "assets": assets}))


def write_labeled_stack(directory, bands):
    values = np.dstack([bands["VV"], bands["VH"]])
    write_raster(directory / "export.tif", values, ["VV", "VH"], **make_utm_grid(GSD))


def write_snap_stack(directory, bands):
    values = np.dstack([bands["VH"], bands["VV"], ANGLE.astype(bands["VH"].dtype)])
    write_layers(directory, {f"Subset_{SENTINEL1_NAME}_Orb_Cal_TC.tif": values})


# Containers that declare no unit.
CONTAINER_WRITERS = {
    "band_files": lambda directory, bands: write_band_files(directory, "port_{}.tif", bands),
    "labeled_stack": write_labeled_stack,
    "snap_stack": write_snap_stack,
    "stac_item": lambda directory, bands: write_stac_item(directory, bands, {}),
}


def convert_bands(bands, convert):
    return {name: convert(power) for name, power in bands.items()}


def write_browser_export(directory, bands, dtype, mode="IW_VV_VH", has_mask=False):
    """Write the raw bands, with the rendered layers that the same download can include."""
    for name, power in bands.items():
        raw = quantize(np.dstack([power, MASK]) if has_mask else power, dtype)
        rendering = quantize(np.dstack([2 * power] * 3), dtype)
        layers = {f"{name}_(Raw)": raw, f"{name}_-_linear_gamma0": rendering, "RGB_ratio": rendering}
        write_band_files(directory, f"{BROWSER_PREFIX}{mode}_{{}}.tiff", layers)


def write_browser_layer(directory, bands, layer, dtype):
    """Write only rendered layers: one in grayscale per polarization, and a color composite."""
    for name, power in bands.items():
        values = 2 * power if layer == "linear" else np.maximum(to_decibels(power) / 20 + 1, 0)
        rendering = quantize(np.dstack([values, values, values, MASK]), dtype)
        layers = {f"{name}_-_{layer}_gamma0": rendering, "SAR_urban": rendering}
        write_band_files(directory, f"{BROWSER_PREFIX}IW_VV+VH_{{}}.tiff", layers)


def write_hyp3_product(directory, bands, unit):
    name = HYP3_NAME.format(unit[0])
    layers = convert_bands(bands, UNIT_CONVERTERS[unit])
    layers |= {"area": ANGLE, "dem": ANGLE, "inc_map": ANGLE, "ls_map": MASK, "rgb": np.dstack([MASK] * 3)}
    write_band_files(directory / name, f"{name}_{{}}.tif", layers)
    for suffix in ("", "_rgb", "_area", "_dem"):
        cv2.imwrite(directory / name / f"{name}{suffix}.png", MASK)


def write_xview3_scene(directory, bands):
    write_band_files(directory / "05bc615a9b0e1159t", "{}_dB.tif", convert_bands(bands, to_decibels), nodata=-32768)
    names = ("bathymetry", "owiMask", "owiWindDirection", "owiWindQuality", "owiWindSpeed")
    write_band_files(directory / "05bc615a9b0e1159t", "{}.tif", dict.fromkeys(names, ANGLE[:6, :6]))


def write_zipped_safe(directory, bands):
    root = directory / f"{SENTINEL1_NAME}.SAFE"
    table = "<calibration><pixel>0 255</pixel><sigmaNought>1900 1300</sigmaNought></calibration>"
    for number, (name, power) in enumerate(bands.items(), 1):
        stem = SENTINEL1_STEM_FORMAT.format(name.lower(), number)
        digital_numbers = (np.sqrt(power) * np.linspace(1900, 1300, SCENE_SIZE)).round().astype(np.uint16)
        write_layers(root, {f"measurement/{stem}.tiff": digital_numbers})
        write_text(root / f"annotation/calibration/calibration-{stem}.xml", table)
    write_text(root / "manifest.safe", "<XFDU/>")
    zip_product(root, zipfile.ZIP_DEFLATED)


# Each writes a directory from the power of VV and VH, as its provider would.
PROVIDER_WRITERS = {
    "safe_zip": write_zipped_safe,
    "browser_float32": lambda path, bands: write_browser_export(path, bands, np.float32),
    "browser_uint16": lambda path, bands: write_browser_export(path, bands, np.uint16, "IW_VV+VH"),
    "browser_uint8": lambda path, bands: write_browser_export(path, bands, np.uint8),
    "browser_data_mask": lambda path, bands: write_browser_export(path, bands, np.uint16, has_mask=True),
    "browser_one_band": lambda path, bands: write_browser_export(path, {"VH": bands["VH"]}, np.uint16, has_mask=True),
    "eo_browser": lambda path, bands: write_browser_export(path, bands, np.float32, "AWS-IW-VVVH"),
    "browser_linear_float32": lambda path, bands: write_browser_layer(path, bands, "linear", np.float32),
    "browser_linear_uint8": lambda path, bands: write_browser_layer(path, bands, "linear", np.uint8),
    "browser_decibel_float32": lambda path, bands: write_browser_layer(path, bands, "decibel", np.float32),
    "browser_decibel_uint16": lambda path, bands: write_browser_layer(path, bands, "decibel", np.uint16),
    "browser_decibel_uint8": lambda path, bands: write_browser_layer(path, bands, "decibel", np.uint8),
    "earth_engine": lambda path, bands: write_layers(
        path, {"download.tif": np.dstack([*map(to_decibels, bands.values()), ANGLE]).astype(np.float64)}
    ),
    "earth_engine_power": lambda path, bands: write_layers(path, {"download.tif": np.dstack([*bands.values(), ANGLE])}),
    "earth_engine_one_band": lambda path, bands: write_layers(path, {"download.tif": to_decibels(bands["VH"])}),
    "earth_engine_band_files": lambda path, bands: write_band_files(
        path, "download.{}.tif", convert_bands(bands, to_decibels) | {"angle": ANGLE}
    ),
    "hyp3_power": lambda path, bands: write_hyp3_product(path, bands, "power"),
    "hyp3_amplitude": lambda path, bands: write_hyp3_product(path, bands, "amplitude"),
    "hyp3_decibels_one_band": lambda path, bands: write_hyp3_product(path, {"VH": bands["VH"]}, "decibels"),
    "opera": lambda path, bands: write_band_files(path, f"{OPERA_NAME}_{{}}.tif", bands | {"mask": MASK}),
    "planetary_computer": lambda path, bands: write_layers(
        path, {f"iw-{name.lower()}.rtc.tiff": power for name, power in bands.items()}, nodata=-32768
    ),
    "xview3": write_xview3_scene,
    "stac_decibels": lambda path, bands: write_stac_item(
        path,
        convert_bands(bands, lambda power: (4 * to_decibels(power) + 200).round().astype(np.uint8)),
        {"scale": 0.25, "offset": -50, "unit": "dB"},
    ),
    "stac_power": lambda path, bands: write_stac_item(
        path, convert_bands(bands, lambda power: (5000 * power).round().astype(np.uint16)), {"scale": 0.0002}
    ),
    "stac_stale_scale": lambda path, bands: write_stac_item(
        path, convert_bands(bands, to_decibels), {"scale": 0.01, "unit": "dB"}
    ),
}


def assert_encoding_keeps_ships(tmp_path, write_scene, seed, tolerance=1.0):
    """Assert that `write_scene(directory, power_by_polarization)` writes one scene with the reference's ships."""
    bands = {name: make_scene_power(seed, name, GSD) for name in ("VV", "VH")}
    reference = write_raster(tmp_path / "reference.tif", bands["VH"], ["Sigma0_VH"], **make_utm_grid(GSD))
    write_scene(tmp_path / "downloads", bands)
    (source,) = list_scenes(tmp_path / "downloads")
    assert_same_ships(source, reference, seed, GSD, tolerance)


@pytest.mark.parametrize(("seed", "unit"), list(enumerate(UNIT_CONVERTERS)))
@pytest.mark.parametrize("container", CONTAINER_WRITERS)
def test_every_unit_gives_same_ships_in_every_container(tmp_path, container, seed, unit):
    def write_scene(directory, bands):
        CONTAINER_WRITERS[container](directory, convert_bands(bands, UNIT_CONVERTERS[unit]))

    assert_encoding_keeps_ships(tmp_path, write_scene, seed)


@pytest.mark.parametrize(("seed", "provider"), list(enumerate(PROVIDER_WRITERS)))
def test_every_provider_gives_same_ships(tmp_path, seed, provider):
    # These formats clip the sea and the faint edges of a ship, which moves a box slightly more.
    is_lossy = provider.startswith(("browser_uint8", "browser_decibel"))
    assert_encoding_keeps_ships(tmp_path, PROVIDER_WRITERS[provider], seed, tolerance=1.5 if is_lossy else 1.0)
