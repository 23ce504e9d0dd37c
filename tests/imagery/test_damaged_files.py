"""Damaged rasters and archives must be errors, never partial pixels."""

import tarfile
import zipfile

import numpy as np
import pytest
import rasterio
from rasters import UTM, write_raster

from kcpnet.errors import ImageryError
from kcpnet.imagery.images import read_image
from kcpnet.imagery.io.raster import Raster
from kcpnet.structures import Window

PIXELS = np.random.default_rng(0).integers(1, 255, (300, 400), dtype=np.uint8)
TILES = {"blockxsize": 128, "blockysize": 128}
ENCODINGS = {
    "jpeg2000": {"driver": "JP2OpenJPEG", "quality": 100, "reversible": True, **TILES},
    "untiled_jpeg2000": {"driver": "JP2OpenJPEG", "quality": 100, "reversible": True},
    "deflate": {"tiled": True, "compress": "deflate", **TILES},
    "lzw": {"tiled": True, "compress": "lzw", **TILES},
    "jpeg": {"tiled": True, "compress": "jpeg", **TILES},
    "cog": {"driver": "COG", "blocksize": 128, "compress": "zstd"},
    "uncompressed": {},
}


@pytest.fixture(autouse=True, params=["1", "4"])
def set_gdal_thread_count(request, monkeypatch):
    monkeypatch.setenv("GDAL_NUM_THREADS", request.param)


def write_scene(directory, encoding):
    return write_raster(directory / f"scene.{'jp2' if '2000' in encoding else 'tif'}", PIXELS, **ENCODINGS[encoding])


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_truncated_raster_is_error(tmp_path, encoding):
    path = write_scene(tmp_path, encoding)
    content = path.read_bytes()
    for size in np.linspace(20, len(content) - 20, 12).astype(int):
        path.write_bytes(content[:size])
        with pytest.raises(ImageryError, match=path.name):
            read_image(path)


@pytest.mark.parametrize("encoding", ["jpeg2000", "deflate", "lzw", "jpeg", "cog"])
def test_preallocated_download_is_error(tmp_path, encoding):
    path = write_scene(tmp_path, encoding)
    content = path.read_bytes()
    for size in np.linspace(0.1 * len(content), 0.9 * len(content), 6).astype(int):
        path.write_bytes(content[:size].ljust(len(content), b"\0"))
        with pytest.raises(ImageryError, match=path.name):
            read_image(path)


@pytest.mark.parametrize("options", [{}, {"bigtiff": "YES"}, {"endianness": "BIG"}])
def test_truncated_trailing_tags_are_error(tmp_path, options):
    path = write_raster(tmp_path / "scene.tif", PIXELS, **UTM, **options)
    with rasterio.open(path, "r+") as dataset:  # Moves the tags to the end of the file.
        dataset.update_tags(SOURCE="test")
    np.testing.assert_array_equal(read_image(path), PIXELS)
    content = path.read_bytes()
    for missing_size in range(2, 300, 20):
        path.write_bytes(content[:-missing_size])
        with pytest.raises(ImageryError, match=path.name):
            read_image(path)


def test_jpeg2000_windows_are_exact_across_tiles(tmp_path):
    with Raster(write_scene(tmp_path, "jpeg2000")) as raster:
        for window in (Window(0, 0, 400, 300), Window(127, 128, 129, 130), Window(5, 6, 70, 80)):
            np.testing.assert_array_equal(raster.read([1], window)[0], PIXELS[window.slices])


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_damaged_zip_is_error(tmp_path, compression):
    path = tmp_path / "scene.zip"
    with zipfile.ZipFile(path, "w", compression) as archive:
        archive.write(write_scene(tmp_path, "uncompressed"), "scene.tif")
    np.testing.assert_array_equal(read_image(path), PIXELS)
    content = path.read_bytes()
    for message, damaged in [("CRC", content[:50_000] + b"\0" + content[50_001:]), ("truncated", content[:50_000])]:
        path = tmp_path / f"{len(damaged)}.zip"
        path.write_bytes(damaged)
        with pytest.raises(ImageryError, match=message):
            read_image(path)


@pytest.mark.parametrize("mode", ["w", "w:gz"])
def test_damaged_tar_is_error(tmp_path, mode):
    path = tmp_path / "scene.tar"
    with tarfile.open(path, mode) as archive:
        archive.add(write_scene(tmp_path, "uncompressed"), "scene.tif")
        second_header_offset = archive.offset
        archive.addfile(tarfile.TarInfo("notes.txt"))
    np.testing.assert_array_equal(read_image(path), PIXELS)
    content = path.read_bytes()
    if mode == "w":
        variants = [content[:second_header_offset], content[: second_header_offset + 100]]
    else:
        variants = [content[:-4], content[:50_000] + b"\0" + content[50_001:]]
    for damaged in [content[:50_000], *variants]:
        path.write_bytes(damaged)
        with pytest.raises(ImageryError, match=r"scene\.tar"):
            read_image(path)
