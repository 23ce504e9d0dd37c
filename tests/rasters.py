"""Writing GeoTIFF and JPEG 2000 files for tests."""

import numpy as np
import rasterio
from rasterio.transform import from_origin


def make_utm_grid(gsd):
    """Return the `crs` and `transform` options of a north-up UTM grid with `gsd` meters per pixel."""
    return {"crs": "EPSG:32633", "transform": from_origin(500_000, 4_000_000, gsd, gsd)}


UTM = make_utm_grid(15)


def write_raster(path, values, descriptions=None, **options):
    """Write a lossless raster, creating its directory if necessary.

    Args:
        path: a .jp2 path for JPEG 2000, or any other path for GeoTIFF.
        values: an (H, W) or (H, W, C) array.
        descriptions: one description per band.
        **options: arguments of `rasterio.open`, such as `crs` and `transform`.

    Returns:
        `path`.
    """
    values = np.atleast_3d(values)
    height, width, band_count = values.shape
    path.parent.mkdir(parents=True, exist_ok=True)
    jpeg2000_options = {"driver": "JP2OpenJPEG", "reversible": True, "quality": 100}
    options |= jpeg2000_options if path.suffix == ".jp2" else {"driver": "GTiff"}
    with rasterio.open(path, "w", width=width, height=height, count=band_count, dtype=values.dtype, **options) as file:
        file.write(np.moveaxis(values, 2, 0))
        if descriptions:
            file.descriptions = descriptions
    return path
