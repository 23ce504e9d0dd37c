"""A file is read as the sensor that it shows signs of, or rejected, and ancillary layers are never scenes."""

import zipfile

import numpy as np
import pytest
import rasterio
from product_files import make_backscatter, make_reflectance, write_landsat, write_sentinel1, write_sentinel2
from rasters import make_utm_grid, write_raster

from kcpnet.errors import ImageryError
from kcpnet.imagery.discovery import list_scenes, scan_directory
from kcpnet.imagery.images import describe_unidentified_raster, identify_source_sensor, open_scene, read_image
from kcpnet.imagery.reading import Reading

MODEL_OPTIONS = Reading(["B11", "B08", "B04"], allow_band_substitution=True)
STACK_BANDS = ("B02", "B03", "B04", "B08", "B11")
TILE_PREFIX = "T33SUB_20230821T101559"
GRID = make_utm_grid(10)


@pytest.fixture
def directory(tmp_path_factory):
    """A temporary directory whose name, unlike that of `tmp_path`, cannot contain a sensor's name."""
    return tmp_path_factory.mktemp("download")


def write_stack(path, bands=STACK_BANDS, descriptions=None):
    values = np.dstack([make_reflectance(band) for band in bands]) * 10_000
    return write_raster(path, values.astype(np.uint16), descriptions, **GRID)


def write_layers(directory, names):
    for name in names:
        write_raster(directory / name, make_backscatter(-20).astype(np.float32), **GRID)


@pytest.mark.parametrize(
    ("relative_path", "expected"),
    [
        ("S2A_port.tif", "sentinel2"),
        ("sentinel-2/port.tif", "sentinel2"),
        ("LC08_port.tif", "landsat"),
        ("sentinel2/landsat_port.tif", "landsat"),
        ("landsat_and_sentinel2.tif", None),
        ("sentinel2/2023/port.tif", None),
    ],
)
def test_unlabeled_raster_is_identified_by_name(directory, relative_path, expected):
    path = write_stack(directory / relative_path)
    assert identify_source_sensor(path) == expected
    assert identify_source_sensor(path, "sentinel1") == "sentinel1"


def test_tags_and_band_names_take_precedence_over_name(directory):
    assert identify_source_sensor(write_stack(directory / "landsat/a.tif", descriptions=STACK_BANDS)) == "sentinel2"
    path = write_stack(directory / "S2A_port.tif")
    with rasterio.open(path, "r+") as file:
        file.update_tags(SPACECRAFT_ID="LANDSAT_8")
    assert identify_source_sensor(path) == "landsat"


def test_directory_does_not_identify_plain_image(directory):
    assert identify_source_sensor(write_raster(directory / "sentinel2/plot.tif", np.ones((8, 8), np.uint8))) is None


def test_assumed_band_order_is_logged(directory, caplog):
    expected = read_image(write_stack(directory / "a.tif", descriptions=STACK_BANDS))
    assert not caplog.text
    np.testing.assert_array_equal(read_image(write_stack(directory / "S2A_port.tif"), MODEL_OPTIONS), expected)
    assert "assumed to be B02,B03,B04,B08,B11" in caplog.text


def test_unknown_band_order_is_rejected_with_options_that_settle_it(directory):
    path = write_stack(directory / "S2A_port.tif", ("B11", "B08", "B04"))
    with pytest.raises(ImageryError, match=r"suggests Sentinel-2.*--sensor sentinel2.*--bands.*--weights"):
        read_image(path, MODEL_OPTIONS)
    expected = read_image(write_stack(directory / "a.tif", descriptions=STACK_BANDS))
    for read_options in (Reading(["B11", "B08", "B04"]), Reading([1, 2, 3], sensor="sentinel2")):
        np.testing.assert_array_equal(read_image(path, read_options), expected)
    # A model that names no bands sees the same pixels under any file name.
    anonymous_path = write_stack(directory / "b.tif", ("B11", "B08", "B04"))
    np.testing.assert_array_equal(read_image(path), read_image(anonymous_path))


@pytest.mark.parametrize(
    ("band_count", "dtype", "grid", "expected"),
    [
        (3, np.uint8, {}, None),
        (3, np.uint8, GRID, "is georeferenced"),
        (1, np.uint16, {}, "has more than 8 bits per band"),
        (5, np.uint8, {}, "has 5 bands"),
    ],
)
def test_unidentified_satellite_raster_is_described(directory, band_count, dtype, grid, expected):
    with open_scene(write_raster(directory / "a.tif", np.ones((8, 8, band_count), dtype), **grid), [1]) as scene:
        assert describe_unidentified_raster(scene) == expected


@pytest.mark.parametrize(
    ("labels", "missing_band"),
    [(("B02", "B03", "B04"), "B11"), (("B08", "B11"), "B04"), (("B04", "B09", "B10"), "B11")],
)
def test_substitute_must_be_in_same_spectral_region(directory, labels, missing_band):
    path = write_stack(directory / "S2A_port.tif", STACK_BANDS[: len(labels)], labels)
    with pytest.raises(ImageryError, match=f"lacks band {missing_band}; it has {', '.join(labels)}.*--bands"):
        read_image(path, MODEL_OPTIONS)


def test_thermal_band_is_no_substitute(directory):
    path = write_stack(directory / "LC08_port.tif", STACK_BANDS[:4], ("B5", "B7", "B10", "B11"))
    with pytest.raises(ImageryError, match="lacks band B4"):
        read_image(path)


def test_single_band_file_fills_every_channel(directory):
    assert read_image(write_stack(directory / f"{TILE_PREFIX}_B08.tif", ["B08"]), MODEL_OPTIONS).shape[2] == 3


@pytest.mark.parametrize(
    ("band_files", "layers"),
    [
        (["VV_dB.tif", "VH_dB.tif"], ["bathymetry.tif", "owiMask.tif", "owiWindSpeed.tif", "owiWindQuality.tif"]),
        (["a_VV.tif"], ["a_area.tif", "a_dem.tif", "a_inc_map.tif", "a_ls_map.tif", "a_mask.tif", "a_rgb.tif"]),
        (["a.tif"], ["a_cloud_mask.tif", "a_angle.tif", "a_wind.tif", "a_preview.tif"]),
        (["a_VH_(Raw).tiff"], ["a_VV+VH_dataMask_(Raw).tiff", "a_VV+VH_localIncidenceAngle_(Raw).tiff"]),
        (["a.VV.tif", "a.VH.tif"], ["a.angle.tif"]),
        (["a.tif"], ["a_udm2.tif", "a_dataMask.tif", "a.Fmask.tif", "a_local_incidence_angle.tif"]),
    ],
)
def test_ancillary_layers_are_skipped_and_counted(directory, caplog, band_files, layers):
    write_layers(directory, band_files + layers)
    scenes = scan_directory(directory)
    assert len(scenes) == 1 and scenes == list_scenes(directory)
    assert f"Skipping {len(layers)} file" in caplog.text


def test_complete_products_are_listed_without_warning(directory, caplog):
    for write_product in (write_landsat, write_sentinel1, write_sentinel2):
        write_product(directory)
    assert len(scan_directory(directory)) == 3 and not caplog.text


def test_ancillary_layer_is_rejected_by_name(directory):
    write_layers(directory, ["bathymetry.tif"])
    with pytest.raises(ImageryError, match="ancillary layer"):
        read_image(directory / "bathymetry.tif")


def test_scenes_with_layer_words_are_kept(directory, caplog):
    names = ["VV_VH_incidence.tif", "bay_area.tif", "demerara.tif", "port_VV.tif", "port_area_VV.tif", "wind_farm.tif"]
    write_layers(directory, names)
    assert [path.name for path in scan_directory(directory)] == names
    assert not caplog.text


def test_unsupported_files_are_counted_in_warning(directory, caplog):
    (directory / "scene.nc").write_bytes(b"CDF\1")
    zipfile.ZipFile(directory / "photos.zip", "w").close()
    assert scan_directory(directory) == []
    assert "Skipping 2 files" in caplog.text and "photos.zip, scene.nc" in caplog.text


def test_true_color_image_is_scene_only_without_its_bands(directory):
    finest_path = directory / f"{TILE_PREFIX}_TCI_10m.tif"
    for path in (finest_path, directory / f"{TILE_PREFIX}_TCI_20m.tif"):
        write_raster(path, np.ones((8, 8, 3), np.uint8), **GRID)
    write_layers(directory, ["T33SUB_20230826T101601_B04.tif", "T33SUB_20230826T101601_B08.tif"])
    assert list_scenes(directory) == [finest_path, directory / "T33SUB_20230826T101601_*"]
    write_layers(directory, [f"{TILE_PREFIX}_B04.tif", f"{TILE_PREFIX}_B08.tif"])
    assert list_scenes(directory) == [directory / f"{TILE_PREFIX}_*", directory / "T33SUB_20230826T101601_*"]


def test_archive_of_one_band_is_scene_and_of_two_products_is_error(directory):
    source = write_stack(directory / "bands/a.tif", ["B08"])
    members = {"one.zip": [f"{TILE_PREFIX}_B08.tif"], "two.zip": ["a_B04.tif", "a_B08.tif", "b_B04.tif", "b_B08.tif"]}
    for archive_name, names in members.items():
        with zipfile.ZipFile(directory / archive_name, "w") as archive:
            for name in names:
                archive.write(source, name)
    assert list_scenes(directory) == [source, directory / "one.zip", directory / "two.zip"]
    assert identify_source_sensor(directory / "one.zip") == "sentinel2"
    with pytest.raises(ImageryError, match="contains 2 products; extract"):
        read_image(directory / "two.zip")


def test_dimap_product_is_rejected_with_remedy(directory, caplog):
    band_path = directory / "subset.data/Sigma0_VV.img"
    band_path.parent.mkdir()
    band_path.write_bytes(bytes(64))
    (directory / "subset.dim").write_text("<Dimap_Document/>")
    assert scan_directory(directory) == [directory / "subset.dim"] and not caplog.text
    for source in (directory, directory / "subset.dim", band_path.parent, band_path):
        with pytest.raises(ImageryError, match=r"BEAM-DIMAP.*GeoTIFF"):
            read_image(source)


def test_unnamed_landsat_bands_are_reported_as_uncalibrated(directory, caplog):
    path = write_stack(directory / "LC08_port.tif", ("B11", "B08", "B04"))
    read_image(path, Reading(["B7", "B5", "B4"], sensor="landsat"))
    assert not caplog.text
    read_image(path)
    assert "its 3 bands have no Landsat names, so it is not calibrated" in caplog.text


def test_error_for_unidentified_stack_names_sensor_option(directory):
    with pytest.raises(ImageryError, match=r"has 5 bands.*--bands.*--sensor"):
        read_image(write_stack(directory / "a.tif"))
