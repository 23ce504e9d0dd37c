"""Image files are decoded by content, never cause other files to be read, and raise clear errors if damaged."""

import contextlib
import os
import subprocess
import sys

import cv2
import numpy as np
import pytest
import rasterio
from loopback import get_requests, serve_directory
from PIL import ExifTags, Image, ImageOps
from rasters import UTM, write_raster

from kcpnet.errors import ImageryError
from kcpnet.imagery.discovery import list_scenes
from kcpnet.imagery.images import open_scene, read_image
from kcpnet.imagery.io import image_header
from kcpnet.imagery.io.orientation import read_exif_orientation
from kcpnet.structures import Window

RNG = np.random.default_rng(0)
GRAY_IMAGE = RNG.integers(1, 256, (40, 60), dtype=np.uint8)
RGB_IMAGE = RNG.integers(1, 256, (40, 60, 3), dtype=np.uint8)


@pytest.mark.parametrize("image_format", ["PNG", "TIFF", "JPEG2000", "BMP"])
@pytest.mark.parametrize("name", ["a.tif", "a.jpg", "a.jp2", "a.zip", "a.json", "a"])
def test_format_is_detected_from_content(tmp_path, image_format, name):
    Image.fromarray(GRAY_IMAGE).save(tmp_path / name, image_format)
    np.testing.assert_array_equal(read_image(tmp_path / name), GRAY_IMAGE)


@pytest.mark.parametrize(
    "name", [os.fsdecode(b"caf\xe9.tif"), "a!b?c#d%20{e}.tif", "GTIFF_DIR:1:a\n.tif", "*.tif", "n" * 251 + ".tif"]
)
def test_special_characters_in_file_name_are_supported(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    write_raster(tmp_path / "a.tif", GRAY_IMAGE).rename(name)
    np.testing.assert_array_equal(read_image(name), GRAY_IMAGE)
    assert list_scenes(tmp_path) == [tmp_path / name]


def test_list_scenes_skips_sidecars_and_non_images(tmp_path):
    scene_names = ["a.tif", "plot_B01.tif", "plot_B02.tif", "red.tif", "scene.dat"]
    for name in (*scene_names, "a.tif.ovr", "a.tif.msk", "b.tif.part"):
        write_raster(tmp_path / name, GRAY_IMAGE)
    for name in ("notes.md", "a.tfw", "empty.png", "other.zip"):
        (tmp_path / name).write_text("1")
    os.mkfifo(tmp_path / "pipe")
    assert [path.name for path in list_scenes(tmp_path)] == sorted([*scene_names, "empty.png"])


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("name", ["a.png", "a.tif"])
def test_exif_orientation_is_applied_to_any_window(tmp_path, name, orientation):
    stored = Image.fromarray(RGB_IMAGE)
    stored.getexif()[ExifTags.Base.Orientation] = orientation
    stored.save(tmp_path / name, exif=stored.getexif())
    expected = np.asarray(ImageOps.exif_transpose(stored))
    assert read_exif_orientation(tmp_path / name) == orientation
    with open_scene(tmp_path / name) as scene:
        np.testing.assert_array_equal(scene.read()[0], expected)
        np.testing.assert_array_equal(scene.read(Window(3, 5, 20, 11))[0], expected[5:16, 3:23])


def test_tiff_pages_are_bands_and_thumbnails_are_skipped(tmp_path):
    path = tmp_path / "a.tif"
    cv2.imwritemulti(path, [*RGB_IMAGE.transpose(2, 0, 1), GRAY_IMAGE[:9, :9]])
    np.testing.assert_array_equal(read_image(path), RGB_IMAGE)
    cv2.imwritemulti(path, [RGB_IMAGE[..., ::-1], GRAY_IMAGE])
    np.testing.assert_array_equal(read_image(path, [4, 1, 4]), np.dstack([GRAY_IMAGE, RGB_IMAGE[..., 0], GRAY_IMAGE]))
    with pytest.raises(ImageryError, match="has 4 bands"):
        read_image(path)
    cv2.imwritemulti(path, [GRAY_IMAGE, GRAY_IMAGE[:35]])
    with pytest.raises(ImageryError, match="pages differ in size"):
        read_image(path)


def test_bilevel_miniswhite_and_cmyk_tiffs_are_converted(tmp_path):
    path = tmp_path / "a.tif"
    Image.fromarray(GRAY_IMAGE > 128).save(path)
    np.testing.assert_array_equal(read_image(path)[..., 0], 255 * (GRAY_IMAGE > 128))
    write_raster(path, 255 - GRAY_IMAGE, photometric="MINISWHITE")
    np.testing.assert_array_equal(read_image(path, [1]), GRAY_IMAGE)
    Image.fromarray(RGB_IMAGE).convert("CMYK").save(path)
    np.testing.assert_array_equal(read_image(path), RGB_IMAGE)


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
def test_fourth_band_masks_only_if_it_is_alpha_and_no_bands_are_selected(tmp_path, name):
    is_opaque = GRAY_IMAGE > 99
    alpha, infrared = np.uint8(255) * is_opaque, GRAY_IMAGE * is_opaque
    cases = [(alpha, [], RGB_IMAGE * is_opaque[..., None]), (alpha, [1, 2, 3], RGB_IMAGE), (infrared, [], RGB_IMAGE)]
    for fourth_band, bands, expected in cases:
        Image.fromarray(np.dstack([RGB_IMAGE, fourth_band])).save(tmp_path / name)
        np.testing.assert_array_equal(read_image(tmp_path / name, bands), expected)
    np.testing.assert_array_equal(read_image(tmp_path / name, [4]), infrared)


@pytest.mark.parametrize("is_internal", [True, False])
def test_internal_and_sidecar_masks_are_applied(tmp_path, is_internal):
    path = write_raster(tmp_path / "a.tif", GRAY_IMAGE)
    with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=is_internal), rasterio.open(path, "r+") as file:
        file.write_mask(GRAY_IMAGE > 99)
    assert (tmp_path / "a.tif.msk").exists() != is_internal
    np.testing.assert_array_equal(read_image(path), GRAY_IMAGE * (GRAY_IMAGE > 99))


@pytest.mark.parametrize("name", ["a.tif", "a.jp2"])
def test_references_in_sidecars_and_tags_are_not_followed(tmp_path, name):
    write_raster(tmp_path / "served/b.tif", GRAY_IMAGE * 0)
    with serve_directory(tmp_path / "served") as base_url:
        target = f"/vsicurl/{base_url}/b.tif"
        band = f"<VRTRasterBand><SimpleSource><SourceFilename>{target}</SourceFilename></SimpleSource></VRTRasterBand>"
        flags = '<Metadata><MDI key="INTERNAL_MASK_FLAGS_1">2</MDI></Metadata>'
        vrt = f'<VRTDataset rasterXSize="60" rasterYSize="40">{flags}{band}</VRTDataset>'
        path = write_raster(tmp_path / name, GRAY_IMAGE)
        for suffix in (".msk", ".ovr", ".aux"):
            (tmp_path / f"{name}{suffix}").write_text(vrt)
        (tmp_path / f"{name}.aux.xml").write_text(f"<PAMDataset><SRS>{base_url}/crs</SRS></PAMDataset>")
        np.testing.assert_array_equal(read_image(path), GRAY_IMAGE)

        overviews = f'<Metadata domain="OVERVIEWS"><MDI key="OVERVIEW_FILE">{target}</MDI></Metadata>'
        (tmp_path / f"{name}.aux.xml").write_text(f"<PAMDataset>{overviews}</PAMDataset>")
        tagged_path = write_raster(tmp_path / "tagged.tif", GRAY_IMAGE)
        with rasterio.open(tagged_path, "r+") as file:
            file.update_tags(ns="OVERVIEWS", OVERVIEW_FILE=target)
        (tmp_path / "vrt.tif").write_text(vrt)
        for rejected_path in (path, tagged_path, tmp_path / "vrt.tif"):
            with pytest.raises(ImageryError, match=rejected_path.name):
                read_image(rejected_path)
    assert not get_requests(tmp_path / "served")


@pytest.mark.filterwarnings("ignore:Truncated File Read")
@pytest.mark.parametrize("name", ["a.png", "a.jpg", "a.bmp", "a.webp", "a.gif", "a.tif", "a.jp2"])
def test_truncated_or_corrupted_file_raises_only_imagery_error(tmp_path, name):
    path, rng = tmp_path / name, np.random.default_rng(0)
    if path.suffix in (".tif", ".jp2"):
        write_raster(path, GRAY_IMAGE.astype(np.uint16), **UTM)
    else:
        Image.fromarray(RGB_IMAGE).save(path)
    content = np.frombuffer(path.read_bytes(), np.uint8)
    for length in (0, 3, 20, len(content) // 2):
        path.write_bytes(content[:length])
        with pytest.raises(ImageryError, match=name):
            read_image(path)
    for _ in range(30):
        corrupted = content.copy()
        corrupted[rng.integers(0, 400, 3)] = rng.integers(0, 256, 3)
        path.write_bytes(corrupted)
        with contextlib.suppress(ImageryError):
            assert read_image(path).dtype == np.uint8


def test_latin1_tags_are_tolerated(tmp_path):
    path = write_raster(tmp_path / "a.tif", GRAY_IMAGE, ["rouge fonce"], **UTM)
    with rasterio.open(path, "r+") as file:
        file.update_tags(TIFFTAG_IMAGEDESCRIPTION="fonce")
    path.write_bytes(path.read_bytes().replace(b"fonce", "foncé".encode("latin-1")))
    np.testing.assert_array_equal(read_image(path), GRAY_IMAGE)


def test_path_that_is_not_regular_file_is_rejected(tmp_path):
    os.mkfifo(tmp_path / "pipe.tif")
    for name in ("pipe.tif", "missing.tif", "n" * 300, "a\0.tif", "missing/*.tif"):
        with pytest.raises(ImageryError, match="cannot be read"):
            read_image(tmp_path / name)


@pytest.mark.filterwarnings("error", "ignore::ResourceWarning")  # The garbage of earlier tests may be collected here.
def test_max_pixels_replaces_pillow_size_limit(tmp_path, monkeypatch):
    Image.fromarray(GRAY_IMAGE).save(tmp_path / "a.png")
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", GRAY_IMAGE.size - 1)
    np.testing.assert_array_equal(read_image(tmp_path / "a.png"), GRAY_IMAGE)
    monkeypatch.setattr(image_header, "MAX_PIXELS", GRAY_IMAGE.size - 1)
    with pytest.raises(ImageryError, match="60×40 exceeds the limit"):
        read_image(tmp_path / "a.png")


def test_missing_georeference_warning_is_suppressed_only_in_kcpnet(tmp_path):
    script = """
import sys, rasterio
from kcpnet.imagery.images import read_image
read_image(sys.argv[1])
print("user code", file=sys.stderr)
rasterio.open(sys.argv[1]).close()
"""
    command = [sys.executable, "-c", script, write_raster(tmp_path / "a.tif", GRAY_IMAGE)]
    kcpnet_output, user_output = subprocess.run(command, capture_output=True, text=True).stderr.split("user code")
    assert "NotGeoreferencedWarning" not in kcpnet_output
    assert "NotGeoreferencedWarning" in user_output


def test_png_and_arrays_are_read_without_rasterio(tmp_path):
    cv2.imwrite(tmp_path / "a.png", RGB_IMAGE.astype(np.uint16))
    script = """
import sys
sys.modules["rasterio"] = None
from kcpnet.imagery.images import read_image
from kcpnet.imagery.reading import Reading
print(read_image(read_image(sys.argv[1])[..., 0] / 255, Reading(sensor="sentinel1")).shape)
"""
    assert subprocess.check_output([sys.executable, "-c", script, tmp_path / "a.png"], text=True) == "(40, 60)\n"
