"""Products that combine the providers' real metadata, from the directory in KCPNET_PRODUCTS, with synthetic pixels."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import rasterio
from lxml import etree
from rasters import make_utm_grid, write_raster

from kcpnet.imagery.discovery import list_scenes
from kcpnet.imagery.images import open_scene, read_image

PRODUCTS_DIRECTORY = Path(os.environ.get("KCPNET_PRODUCTS", "absent"))
pytestmark = pytest.mark.skipif(
    not PRODUCTS_DIRECTORY.is_dir(), reason="set KCPNET_PRODUCTS to a directory of real product metadata"
)


def copy_product(pattern, directory):
    (source,) = PRODUCTS_DIRECTORY.glob(pattern)
    return Path(shutil.copytree(source, directory / source.name, copy_function=shutil.copyfile))


def get_sentinel2_gsd(file_name):
    if "R60m" in file_name:
        return 60
    return 20 if "R20m" in file_name or "B11" in file_name else 10


@pytest.mark.parametrize(("name", "expected"), [("MSIL1C_2023", 104), ("MSIL2A_2019", 147), ("MSIL2A_2023", 104)])
def test_sentinel2_offset_applies_from_2022(tmp_path, name, expected):
    root = copy_product(f"sentinel2/S2A_{name}*", tmp_path)
    for element in etree.parse(next(root.glob("MTD_MSIL*"))).iter("IMAGE_FILE"):
        gsd = get_sentinel2_gsd(element.text)
        write_raster(root / f"{element.text}.jp2", np.full((360 // gsd,) * 2, 2000, np.uint16), **make_utm_grid(gsd))
    assert list_scenes(tmp_path) == [root]
    with open_scene(root) as scene:
        np.testing.assert_array_equal(scene.read()[0], np.full((36, 36, 3), expected))
        assert scene.time.year == int(name[-4:])


def test_sentinel2_band_without_georeference_uses_tile_metadata(tmp_path):
    root = copy_product("sentinel2/S2A_MSIL1C*", tmp_path)
    (granule,) = root.glob("GRANULE/*")
    write_raster(granule / "IMG_DATA/T51MUP_20230804T021351_B01.jp2", np.ones((1830, 1830), np.uint16))
    origin = [float(etree.parse(granule / "MTD_TL.xml").findtext(f".//{key}")) for key in ("ULX", "ULY")]
    with open_scene(root) as scene:
        assert scene.georeference.to_map([1, 2], "EPSG:32751") - origin == pytest.approx([60, -120])


@pytest.mark.parametrize("metadata_suffix", ["MTL.txt", "MTL.xml", "SR_stac.json"])
def test_landsat_level_2_is_calibrated_from_each_metadata_format(tmp_path, metadata_suffix):
    (source,) = PRODUCTS_DIRECTORY.glob(f"landsat/*/LC08_L2SP_*_{metadata_suffix}")
    metadata_path = shutil.copyfile(source, tmp_path / source.name)
    for band in (7, 5, 4):
        name = source.name.replace(metadata_suffix, f"SR_B{band}.TIF")
        write_raster(tmp_path / name, np.full((16, 16), 9091, np.uint16), **make_utm_grid(30))  # Reflectance 0.05.
    if metadata_suffix.endswith("json"):
        item = json.loads(source.read_text())
        item["assets"] = {key: asset | {"href": Path(asset["href"]).name} for key, asset in item["assets"].items()}
        metadata_path.write_text(json.dumps(item))
    assert list_scenes(tmp_path) == [metadata_path]
    assert (read_image(tmp_path) == 58).all()


def test_sentinel1_sea_level_correction_removes_terrain_displacement(tmp_path):
    root = copy_product("sentinel1/*.SAFE", tmp_path)
    (annotation,) = root.glob("annotation/*-vh-*.xml")
    path = root / f"measurement/{annotation.stem}.tiff"
    path.unlink()
    rasterio.open(path, "w", "GTiff", 26144, 16676, 1, dtype="uint16", sparse_ok=True).close()
    keys = ("pixel", "line", "longitude", "latitude")
    points = np.array(
        [[float(point.findtext(key)) for key in keys] for point in etree.parse(annotation).iter("geolocationGridPoint")]
    )
    pixels, annotated_lonlat = points[:, :2], points[:, 2:]
    columns = pixels[pixels[:, 1] == 0, 0]

    def compute_max_residual(lonlat):
        """Return the largest residual in meters of a cubic fit to the longitudes of each grid row."""
        eastings = lonlat[:, 0].reshape(-1, len(columns)) * 111_320 * np.cos(np.radians(annotated_lonlat[:, 1].mean()))
        return max(np.abs(row - np.polynomial.Polynomial.fit(columns, row, 3)(columns)).max() for row in eastings)

    with open_scene(root) as scene:
        assert compute_max_residual(scene.georeference.to_map(pixels)) < compute_max_residual(annotated_lonlat) / 10
