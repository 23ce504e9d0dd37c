"""Generated images and rasters in which the shipped models detect ships."""

import numpy as np
from PIL import Image
from rasterio.transform import from_origin
from rasters import UTM, write_raster
from tiny import make_sea_image

from kcpnet.data.synthesis.demo_scenes import generate_scene

UTM_10_M = {"crs": UTM["crs"], "transform": from_origin(500_000, 4_000_000, 10, 10)}


def _generate_scene_with_ships(min_ship_count):
    scenes = (generate_scene(np.random.default_rng(seed)) for seed in range(99))
    return next((image, boxes) for image, boxes in scenes if len(boxes) >= min_ship_count)


IMAGE, GT_BOXES = _generate_scene_with_ships(4)


def write_image(directory):
    """Write `IMAGE` as sea.png."""
    Image.fromarray(IMAGE).save(directory / "sea.png")
    return directory / "sea.png"


def _make_two_ship_image():
    return make_sea_image(300, 300, [(80, 90), (200, 220)], 24, 200)


def write_sentinel2_raster(directory):
    """Write a GeoTIFF with two ships that is identified as Sentinel-2 by its band names."""
    reflectance = np.dstack([_make_two_ship_image()] * 3).astype(np.uint16) * 12
    return write_raster(directory / "optical.tif", reflectance, ("B04", "B08", "B11"), **UTM_10_M)


def write_sentinel1_raster(directory):
    """Write a GeoTIFF with two ships that is identified as Sentinel-1 by its band name."""
    amplitude = _make_two_ship_image() / 255
    speckle = np.random.default_rng(0).gamma(4.4, 1 / 4.4, amplitude.shape)
    decibels = (10 * np.log10(speckle * amplitude**2)).astype(np.float32)
    return write_raster(directory / "radar.tif", decibels, ("VH",), **UTM_10_M)
