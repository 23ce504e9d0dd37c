"""A sensor is defined by one module, which is discovered from the sensors directory."""

import subprocess
import sys

import numpy as np
import pytest
from product_files import assert_levels_close, make_reflectance, write_text
from rasters import make_utm_grid, write_raster

from kcpnet.imagery import reading, sensors
from kcpnet.imagery.discovery import get_scene_stem, list_scenes
from kcpnet.imagery.images import open_scene, read_image
from kcpnet.imagery.products.naming import get_file_patterns

NEW_SENSOR_SOURCE = """
import json

from ..acquisition_time import parse_time
from ..products.naming import FilePatterns
from ..radiometry.normalization import Calibration
from .base import Sensor


def reflectance_to_levels(reflectance):
    return reflectance * 500


class ExampleSat(Sensor):
    name = "examplesat"
    display_name = "ExampleSat"
    identifier_regex = r"EXS_\\d{4}"
    file_patterns = FilePatterns(file_prefix=r"EXS_\\d{4}_", metadata_suffix=r"_INFO\\.json", mask_layer="FLAGS")
    band_positions = {"X1": 660, "X2": 840, "X3": 1600}
    common_names = {"nir": "X2"}
    default_bands = ("X3", "X2", "X1")

    def read_metadata(self, product, bands):
        metadata = json.loads(product.find_metadata(self.file_patterns.metadata_suffix).read_bytes())
        product.time = parse_time(metadata["time"])
        for band in bands:
            band.calibration = Calibration(metadata["gain"])

    def get_transfer_function(self, band):
        return reflectance_to_levels
"""


@pytest.fixture
def install_sensor(tmp_path_factory, monkeypatch):
    """A function that adds a module to the sensors package for the duration of the test."""
    module_names = []

    def clear_caches():
        sensors.get_sensors.cache_clear()
        get_file_patterns.cache_clear()

    def install_module(name, source):
        path = write_text(tmp_path_factory.mktemp("sensors") / f"{name}.py", source)
        monkeypatch.setattr(sensors, "__path__", [*sensors.__path__, str(path.parent)])
        monkeypatch.setattr(reading, "SENSOR_NAMES", sensors.list_sensor_names())
        module_names.append(f"{sensors.__name__}.{name}")
        clear_caches()

    yield install_module
    clear_caches()
    for module_name in module_names:
        sys.modules.pop(module_name, None)


def test_new_sensor_module_reads_multi_file_product(tmp_path, install_sensor):
    install_sensor("examplesat", NEW_SENSOR_SOURCE)
    reflectance = {"X3": make_reflectance("B11"), "X2": make_reflectance("B08"), "X1": make_reflectance("B04")}
    for band, values in reflectance.items():
        write_raster(tmp_path / f"EXS_0042_{band}.tif", (values * 20_000).round().astype(np.uint16), **make_utm_grid(5))
    write_raster(tmp_path / "EXS_0042_FLAGS.tif", np.ones((120, 180), np.uint8), **make_utm_grid(5))
    metadata_path = write_text(tmp_path / "EXS_0042_INFO.json", '{"gain": 5e-5, "time": "2024-03-01T09:30:00Z"}')

    assert "examplesat" in reading.SENSOR_NAMES
    assert list_scenes(tmp_path) == [metadata_path]
    assert get_scene_stem(metadata_path) == "EXS_0042"
    for source in (tmp_path, metadata_path):
        with open_scene(source) as scene:
            assert (scene.sensor, scene.time.isoformat()) == ("examplesat", "2024-03-01T09:30:00+00:00")
            assert_levels_close(scene.read()[0], 500 * np.dstack(list(reflectance.values())))
    assert_levels_close(read_image(tmp_path, reading.Reading(["nir"], sensor="examplesat")), 500 * reflectance["X2"])
    assert_levels_close(read_image(tmp_path / "EXS_0042_X1.tif"), 500 * reflectance["X1"])


def test_module_without_matching_class_is_rejected(install_sensor):
    install_sensor("misnamed", NEW_SENSOR_SOURCE)
    with pytest.raises(ImportError, match="name = 'misnamed'"):
        sensors.get_sensors()


@pytest.mark.parametrize("name", reading.SENSOR_NAMES)
def test_sensor_declarations_are_consistent(name):
    sensor = sensors.get_sensors()[name]
    assert sensor.display_name
    stack_bands = [band for bands in sensor.stack_bands.values() for band in bands]
    assert {*sensor.default_bands, *sensor.common_names.values(), *stack_bands} <= sensor.band_positions.keys()
    assert all(sensor.parse_band_label(band) == band for band in sensor.band_positions)


def test_sensor_names_are_listed_without_numpy():
    script = "import sys; sys.modules['numpy'] = None; import kcpnet.imagery.reading as r; print(*r.SENSOR_NAMES)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == list(sensors.get_sensors())
