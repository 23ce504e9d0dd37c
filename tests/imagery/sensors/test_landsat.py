"""Landsat products of every satellite, level and metadata format give the same fused grayscale image."""

import tarfile

import cv2
import numpy as np
import pytest
from product_files import SHIP_SLICES, assert_levels_close, make_reflectance, write_landsat
from rasters import write_raster

from kcpnet.imagery.discovery import get_scene_stem, list_scenes
from kcpnet.imagery.images import identify_source_sensor, open_scene, read_image
from kcpnet.imagery.reading import Reading

SENTINEL2_MODEL_OPTIONS = Reading(["B11", "B08", "B04"], allow_band_substitution=True)


def get_linear_levels():
    return 8 + 1000 * np.dstack([make_reflectance(band) for band in ("B11", "B08", "B04")]) @ [0.299, 0.587, 0.114]


def assert_fused_levels(image, tolerance=1):
    is_sea = np.ones(image.shape, dtype=bool)
    is_sea[SHIP_SLICES] = False
    assert_levels_close(image[is_sea], get_linear_levels()[is_sea], tolerance)
    assert np.abs(image[SHIP_SLICES] - 150.0).max() <= tolerance  # The shoulder compresses the linear level of 153.


@pytest.mark.parametrize("satellite", [5, 7, 8, 9])
@pytest.mark.parametrize(("level", "metadata_format"), [(1, "txt"), (2, "txt"), (1, "xml"), (1, "json"), (2, None)])
def test_product_is_calibrated_and_fused(tmp_path, satellite, level, metadata_format):
    name = write_landsat(tmp_path, satellite, level, metadata_format)
    (path,) = list_scenes(tmp_path)
    assert (get_scene_stem(path), identify_source_sensor(path)) == (name, "landsat")
    for source, read_options in ((path, Reading()), (tmp_path, SENTINEL2_MODEL_OPTIONS)):
        with open_scene(source, read_options) as scene:
            assert_fused_levels(scene.read()[0], 2 if satellite < 8 else 1)
            if metadata_format:
                assert scene.time.isoformat() == "2021-05-25T11:14:12.415025+00:00"


@pytest.mark.parametrize(("suffix", "mode"), [(".tar", "w"), (".tar.gz", "w:gz")])
def test_tar_archive_is_read_without_extracting_next_to_it(tmp_path, suffix, mode):
    name = write_landsat(tmp_path / "extracted")
    path = tmp_path / f"downloads/{name}{suffix}"
    path.parent.mkdir()
    with tarfile.open(path, mode) as archive:
        archive.add(tmp_path / "extracted", ".")
    assert list_scenes(path.parent) == [path]
    assert get_scene_stem(path) == name
    assert_fused_levels(read_image(path))
    assert list(path.parent.iterdir()) == [path]


def test_product_opens_by_lowercase_metadata_file(tmp_path):
    name = write_landsat(tmp_path)
    for path in list(tmp_path.iterdir()):
        path.rename(tmp_path / path.name.lower())
    metadata_path = tmp_path / f"{name.lower()}_mtl.txt"
    assert list_scenes(tmp_path) == [metadata_path]
    assert_fused_levels(read_image(metadata_path))


def test_derived_raster_is_separate_scene(tmp_path):
    name = write_landsat(tmp_path)
    crop_path = write_raster(tmp_path / f"{name}_harbor.tif", np.full((120, 180), 200, np.uint16))
    assert list_scenes(tmp_path) == [tmp_path / f"{name}_MTL.txt", crop_path]


def test_bands_without_georeference_have_nominal_gsd(tmp_path):
    write_landsat(tmp_path)
    for path in tmp_path.glob("*_B?.TIF"):
        cv2.imwrite(path, cv2.imread(path, cv2.IMREAD_UNCHANGED))
    with open_scene(tmp_path) as scene:
        assert (scene.georeference, scene.gsd) == (None, (30, 30))


def test_noise_mode_stretches_default_bands_and_ignores_model_band_indices(tmp_path, caplog):
    write_landsat(tmp_path)
    expected = read_image(get_linear_levels(), Reading(tones="noise")).astype(int)
    assert_levels_close(read_image(tmp_path, Reading([4], "noise", allow_band_substitution=True)), expected, 2)
    assert "select others with --bands" in caplog.text
