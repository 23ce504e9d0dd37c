"""A damaged or unsupported product raises an error that states the cause."""

import shutil
import zipfile

import numpy as np
import pytest
from product_files import write_landsat, write_sentinel1, write_sentinel2, zip_product
from rasters import make_utm_grid, write_raster

from kcpnet.errors import ImageryError
from kcpnet.imagery.images import read_image


@pytest.fixture(scope="module")
def products_directory(tmp_path_factory):
    """A directory with one invalid product per subdirectory."""
    root = tmp_path_factory.mktemp("products")
    write_landsat(root / "negative_sun_elevation", sun_elevation=-20)

    write_landsat(root / "missing_band")
    next((root / "missing_band").glob("*B5.TIF")).unlink()

    write_landsat(root / "mismatched_band")
    write_raster(next((root / "mismatched_band").glob("*B5.TIF")), np.ones((120, 180), np.uint16), **make_utm_grid(60))

    (write_sentinel2(root / "invalid_xml") / "MTD_MSIL2A.xml").write_text("<Product>")
    next(write_sentinel1(root / "empty_calibration").rglob("calibration-*vh*")).write_text("<calibration/>")

    archive = zip_product(write_sentinel2(root / "truncated_archive"), zipfile.ZIP_STORED)
    archive.write_bytes(archive.read_bytes()[:9000])

    (granule,) = write_sentinel2(root / "two_granules").glob("GRANULE/*")
    shutil.copytree(granule, granule.with_name("another"))
    return root


@pytest.mark.parametrize(
    ("subdirectory", "message"),
    [
        ("negative_sun_elevation", "night"),
        ("missing_band", "lacks band B5"),
        ("mismatched_band", "different footprints"),
        ("invalid_xml", "not valid XML"),
        ("empty_calibration", "sigmaNought"),
        ("truncated_archive", "zip"),
        ("two_granules", "several tiles"),
        (".", "contains 6 products"),
    ],
)
def test_invalid_product_is_rejected(products_directory, subdirectory, message):
    with pytest.raises(ImageryError, match=message):
        read_image(products_directory / subdirectory)
