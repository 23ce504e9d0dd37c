"""Encoding a processed image as a GeoTIFF."""

from typing import Any

import numpy as np

from ..geo.georeference import WGS84, AffineGeoreference, GCPGeoreference, Georeference


def encode_geotiff(image: np.ndarray, georeference: Georeference, valid: np.ndarray, nodata: int | None) -> bytes:
    """Return the content of a losslessly compressed GeoTIFF.

    Args:
        image: uint8 (H, W) grayscale or (H, W, 3) RGB.
        georeference: is written as a geotransform, or as ground control points in WGS84.
        valid: the (H, W) validity mask. Without `nodata`, it is written as an internal mask if any pixel is invalid.
        nodata: the value of invalid pixels, or None. A valid pixel with this value in all bands moves by one level.
    """
    import rasterio  # noqa: PLC0415 - Only georeferenced imagery needs GDAL.
    from rasterio.control import GroundControlPoint  # noqa: PLC0415

    profile: dict[str, Any]
    if isinstance(georeference, GCPGeoreference):
        gcps = [GroundControlPoint(y, x, *position) for x, y, *position in georeference.control_points.tolist()]
        profile = {"crs": WGS84, "gcps": gcps}
    else:
        assert isinstance(georeference, AffineGeoreference)
        profile = {"crs": georeference.crs, "transform": georeference.transform}
    planes = np.atleast_3d(image).transpose(2, 0, 1).copy()
    if nodata is not None:
        planes[:, (planes == nodata).all(axis=0)] = nodata + 1 if nodata < 255 else 254
        planes[:, ~valid] = nodata
    count, height, width = planes.shape
    profile |= {"count": count, "height": height, "width": width, "dtype": "uint8", "nodata": nodata}
    with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=True), rasterio.MemoryFile() as file:
        with file.open(driver="GTiff", compress="deflate", predictor=2, tiled=True, **profile) as dataset:
            dataset.write(planes)
            if nodata is None and not valid.all():
                dataset.write_mask(valid)
        return file.read()
