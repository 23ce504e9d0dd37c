"""Plausibility checks, corrections, overrides and the provenance of calibrated scenes."""

import pickle

import numpy as np
import pytest
import rasterio
from product_files import write_sentinel1, write_sentinel2
from rasters import make_utm_grid, write_raster
from scene_invariance import make_scene_power, make_scene_reflectance

from kcpnet.errors import ConfigError, ImageryError
from kcpnet.imagery.images import open_scene, read_image
from kcpnet.imagery.io.raster import Raster
from kcpnet.imagery.provenance import BandCalibration, Provenance
from kcpnet.imagery.reading import Reading
from kcpnet.imagery.sensors.base import warn_once
from kcpnet.structures import Window

BAND_NAMES = {"sentinel2": ("B11", "B08", "B04"), "landsat": ("B7", "B5", "B4"), "sentinel1": ("VH",)}
FILE_PREFIXES = {"sentinel2": "S2B", "landsat": "LC08", "sentinel1": "S1A"}
REFLECTANCE = np.dstack([make_scene_reflectance(0, wavelength, 10) for wavelength in (1610, 842, 665)])
DIGITAL_NUMBERS = (REFLECTANCE * 10_000).round().astype(np.uint16)
POWER = make_scene_power(0, "VH")
DECIBELS = 10 * np.log10(POWER)


def write_stack(directory, sensor, values, scale_tags=None, band_names=None):
    path = directory / f"{FILE_PREFIXES[sensor]}_stack.tif"
    write_raster(path, values, band_names or BAND_NAMES[sensor], **make_utm_grid(30 if sensor == "landsat" else 10))
    if scale_tags:
        set_scale_tags(path, *scale_tags)
    return path


def set_scale_tags(path, scale, offset):
    with rasterio.open(path, "r+") as dataset:
        dataset.scales, dataset.offsets = [scale] * dataset.count, [offset] * dataset.count


def write_large_product(directory, digital_numbers):
    """Write band files that declare the Sentinel-2 offset, and are too large to be sampled in advance."""
    for index, name in enumerate(BAND_NAMES["sentinel2"]):
        path = write_raster(directory / f"{name}.tif", digital_numbers[..., index], **make_utm_grid(10))
        set_scale_tags(path, 1e-4, -0.1)
    return directory


def assert_same_levels(image, directory, sensor):
    reference_path = write_stack(directory / "reference", sensor, POWER if sensor == "sentinel1" else REFLECTANCE)
    assert np.abs(image.astype(int) - read_image(reference_path)).max() <= 1


def get_sources(scene):
    return {record.source for record in scene.provenance.calibration}


@pytest.mark.parametrize(
    ("sensor", "values", "scale_tags", "cause"),
    [
        ("sentinel2", REFLECTANCE - 0.1, None, "applied twice"),
        ("sentinel2", DIGITAL_NUMBERS.astype(np.int16) - 1000, None, "applied twice"),
        ("sentinel2", DIGITAL_NUMBERS.astype(np.int16) - 1000, (1e-4, -0.1), "applied twice"),
        ("sentinel2", DIGITAL_NUMBERS, (1e-4, -0.1), "already been applied"),
        ("sentinel2", DIGITAL_NUMBERS, (1, -1000), "already been applied"),
        ("sentinel2", REFLECTANCE, (1e-4, 0), "already been scaled"),
        ("sentinel2", REFLECTANCE, (1e-4, -0.1), "already been scaled"),
        ("landsat", REFLECTANCE - 0.2, None, "applied twice"),
        ("landsat", REFLECTANCE, (2.75e-5, -0.2), "already been scaled"),
        ("sentinel1", DECIBELS, (0.01, 0), "already been scaled"),
        ("sentinel1", POWER, (1e-4, 0), "already been scaled"),
    ],
)
def test_unambiguous_cause_is_corrected(tmp_path, caplog, sensor, values, scale_tags, cause):
    with open_scene(write_stack(tmp_path, sensor, values, scale_tags)) as scene:
        assert_same_levels(scene.read()[0], tmp_path, sensor)
        assert get_sources(scene) == {"corrected"}
    (message,) = caplog.messages
    assert cause in message


@pytest.mark.parametrize(
    ("sensor", "values", "scale_tags", "symptom", "overrides"),
    [
        ("sentinel2", REFLECTANCE - 0.5, None, "negative", {"offset": 0.5}),
        ("sentinel2", REFLECTANCE / 10_000, None, "nearly constant", {"scale": 10_000}),
        ("sentinel2", DIGITAL_NUMBERS, (10_000, 0), "saturated", {"scale": 1e-4}),
        ("sentinel2", DIGITAL_NUMBERS - np.uint16(4000), None, "saturated", {"scale": 1e-4, "offset": -6.1536}),
        ("landsat", DIGITAL_NUMBERS, (2.75e-5, -0.2), "negative", {"scale": 1e-4}),
        ("sentinel1", POWER - 0.1, None, "negative", {"offset": 0.1, "unit": "power"}),
        ("sentinel1", POWER / 10_000, None, "nearly zero", {"scale": 10_000}),
        ("sentinel1", DECIBELS / 8 + 5, None, "saturated", {"scale": 8, "offset": -40}),
    ],
)
def test_ambiguous_cause_needs_an_override(tmp_path, caplog, sensor, values, scale_tags, symptom, overrides):
    path = write_stack(tmp_path, sensor, values, scale_tags)
    with pytest.raises(ImageryError, match=rf"stack.tif: with scale \S+ and offset .*{symptom}.*--scale.* --offset"):
        read_image(path)
    with open_scene(path, Reading(**overrides)) as scene:
        assert_same_levels(scene.read()[0], tmp_path, sensor)
        assert get_sources(scene) == {"option"}
    assert not caplog.messages


@pytest.mark.parametrize("sensor", BAND_NAMES)
def test_constant_scene_is_rejected(tmp_path, sensor):
    path = write_stack(tmp_path, sensor, np.full((64, 64, len(BAND_NAMES[sensor])), 1200, np.uint16))
    with pytest.raises(ImageryError, match="constant"):
        read_image(path)


def test_small_chip_is_never_rejected(tmp_path, caplog):
    read_image(write_stack(tmp_path, "sentinel2", REFLECTANCE[:32, :32] - 0.5))
    assert "negative reflectance" in caplog.text


@pytest.mark.parametrize(
    ("means", "deviation"),
    [
        pytest.param((0.7, 1.3, 1.3), 0.03, id="cloud"),
        pytest.param((0.05, 1.2, 1.55), 0.03, id="snow"),
        pytest.param((0.7, 0.6, 0.5), 0.002, id="desert"),
        pytest.param((0.0001, 0.0001, 0.0001), 0.00003, id="calm sea"),
        pytest.param((-0.005, -0.02, -0.06), 0.002, id="overcorrected water"),
    ],
)
@pytest.mark.parametrize("valid_width", [256, 12])
def test_extreme_surface_is_accepted(tmp_path, caplog, means, deviation, valid_width):
    values = (np.random.default_rng(0).normal(means, deviation, (256, 256, 3)) * 10_000 + 1000).round()
    values[:, valid_width:] = 0
    with open_scene(write_stack(tmp_path, "sentinel2", values.astype(np.uint16), (1e-4, -0.1))) as scene:
        assert get_sources(scene) == {"tags"}
    assert not caplog.messages


def test_fill_in_one_band_is_not_negative_reflectance(tmp_path, caplog):
    values = DIGITAL_NUMBERS + 1000
    values[:, :40, 0] = 0
    read_image(write_stack(tmp_path, "sentinel2", values, (1e-4, -0.1)))
    assert not caplog.messages


@pytest.mark.parametrize("power", [POWER / 10, POWER * 100, POWER - 0.0035, np.maximum(POWER - 0.0035, 0)])
def test_extreme_backscatter_is_accepted(tmp_path, power):
    with open_scene(write_stack(tmp_path, "sentinel1", power)) as scene:
        assert get_sources(scene) == {"estimate"}


def test_implausible_override_is_trusted(tmp_path, caplog):
    with open_scene(write_stack(tmp_path, "sentinel2", REFLECTANCE), Reading(offset=-0.1)) as scene:
        assert np.median(scene.read()[0]) == 0
    assert "negative reflectance" in caplog.text


@pytest.mark.parametrize(("unit", "values"), [("amplitude", POWER**0.5), ("power", POWER), ("decibels", DECIBELS)])
def test_unit_overrides_the_band_label(tmp_path, unit, values):
    path = write_stack(tmp_path, "sentinel1", values, band_names=["Amplitude_VH" if unit == "power" else "Sigma0_VH"])
    with open_scene(path, Reading(unit=unit)) as scene:
        assert_same_levels(scene.read()[0], tmp_path, "sentinel1")
        assert scene.provenance.unit == unit


@pytest.mark.parametrize(
    "overrides", [{"scale": 0}, {"scale": np.nan}, {"scale": "1"}, {"offset": np.inf}, {"unit": "kelvin"}]
)
def test_invalid_override_is_rejected(overrides):
    with pytest.raises(ConfigError, match=f"--{next(iter(overrides))} must be"):
        Reading(**overrides)


def test_inapplicable_override_is_reported(tmp_path, caplog):
    with pytest.raises(ImageryError, match="--unit applies only to radar"):
        open_scene(write_stack(tmp_path, "sentinel2", REFLECTANCE), Reading(unit="power"))
    warn_once.cache_clear()
    read_image(DIGITAL_NUMBERS, Reading(scale=1e-4))
    assert "ignored" in caplog.text


def test_large_product_is_checked_without_extra_reads(tmp_path, monkeypatch):
    windows, read_window = [], Raster.read
    with open_scene(write_large_product(tmp_path, np.tile(DIGITAL_NUMBERS + 1000, (7, 7, 1)))) as scene:
        monkeypatch.setattr(Raster, "read", lambda *arguments: windows.append(arguments[2]) or read_window(*arguments))
        scene.read(Window(0, 0, 256, 256))
    assert windows == [Window(0, 0, 256, 256)] * 3


def test_large_product_is_never_read_with_two_calibrations(tmp_path):
    values = np.tile(DIGITAL_NUMBERS, (7, 7, 1))
    values[-256:] += 3000  # A desert, which is plausible with either offset.
    path, water, desert = (
        write_large_product(tmp_path / "product", values),
        Window(0, 0, 256, 256),
        Window(0, 1536, 256, 256),
    )
    with open_scene(path) as scene:
        scene.normalization = pickle.loads(pickle.dumps(scene.normalization))
        assert_same_levels(scene.read(water)[0], tmp_path, "sentinel2")
        assert get_sources(scene) == {"corrected"}
    with open_scene(path) as scene:
        scene.read(desert)
        with pytest.raises(ImageryError, match=r"needs scale 0.0001 and offset 0 .*--scale and --offset"):
            scene.read(water)


def test_provenance_records_metadata_and_substitutions(tmp_path):
    with open_scene(write_sentinel2(tmp_path), Reading(["swir22", "B8"], allow_band_substitution=True)) as scene:
        provenance = scene.provenance
    assert (provenance.bands, provenance.substitutions) == (["B11", "B08"], {"B12": "B11"})
    assert provenance.calibration[0] == BandCalibration("B11", "reflectance", 1e-4, -0.1, "metadata")
    with open_scene(write_sentinel1(tmp_path, ("vv",))) as scene:
        assert (scene.provenance.substitutions, scene.provenance.unit) == ({"VH": "VV"}, "amplitude")
    with open_scene(DIGITAL_NUMBERS, [3]) as scene:
        assert scene.provenance == Provenance([3])


def test_offset_is_removed_from_digital_numbers_divided_by_10000(tmp_path):
    assert_same_levels(read_image(write_stack(tmp_path, "sentinel2", REFLECTANCE + 0.1)), tmp_path, "sentinel2")
    with open_scene(write_stack(tmp_path / "cloud", "sentinel2", REFLECTANCE + 0.3)) as scene:
        assert {record.offset for record in scene.provenance.calibration} == {0}


@pytest.mark.parametrize(
    ("white", "dtype", "expected"),
    [
        (100, np.float32, "scaled to 100 or 255"),
        (255, np.float32, "scaled to 100 or 255"),
        (65_535, np.uint16, "65,535"),
    ],
)
def test_unsupported_scale_is_logged(tmp_path, caplog, white, dtype, expected):
    reflectance = REFLECTANCE.copy()
    reflectance[:32] += 0.25  # Land.
    path = write_stack(tmp_path, "sentinel2", (reflectance * white).astype(dtype))
    read_image(path, Reading(scale=1 / white))
    assert not caplog.text
    read_image(path)
    assert expected in caplog.text


def test_dark_sea_without_ships_is_not_logged(tmp_path, caplog):
    values = np.random.default_rng(0).normal(30, 4, (128, 128, 3)).astype(np.uint16)
    values[..., 0] = 0
    read_image(write_stack(tmp_path, "sentinel2", values))
    assert not caplog.text


@pytest.mark.parametrize("row_count", [128, 256])
def test_band_that_is_zero_at_ships_is_logged(tmp_path, caplog, row_count):
    values = DIGITAL_NUMBERS.copy()
    values[:row_count, :, 0] = 0
    read_image(write_stack(tmp_path, "sentinel2", values))
    assert "band B11 is zero where the others have data" in caplog.text


def test_cross_polarized_power_in_16_bits_is_not_read_as_amplitude(tmp_path):
    path = write_stack(tmp_path, "sentinel1", (POWER.clip(max=1) * 65_535).astype(np.uint16))
    with open_scene(path) as scene:
        assert [record.unit for record in scene.provenance.calibration] == ["power"]


def test_linear_8_bit_reflectance_is_logged(tmp_path, caplog):
    levels = read_image(write_stack(tmp_path / "reference", "sentinel2", REFLECTANCE))
    read_image(write_stack(tmp_path / "levels", "sentinel2", levels))
    path = write_stack(tmp_path, "sentinel2", (REFLECTANCE * 255).round().astype(np.uint8))
    read_image(path, Reading(scale=0.00392))
    assert not caplog.text
    read_image(path)
    assert "--scale 0.00392" in caplog.text
