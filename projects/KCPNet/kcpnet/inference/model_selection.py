"""Selection of the shipped model for a source, from its sensor and its bands."""

from collections.abc import Sequence

import numpy as np

from ..checkpoint.header import SHIPPED_MODELS
from ..imagery.io.raster import ArrayRaster, Raster
from ..imagery.products.product import Product
from ..imagery.scene import get_sample_windows
from ..imagery.sensors import get_sensors

DEFAULT_MODEL = "infrared"
TRUE_COLOR_MODEL = "true_color"
# The model for a color picture with neither a known sensor nor a georeference: the best one on aerial photographs.
COLOR_PICTURE_MODEL = TRUE_COLOR_MODEL

_SAMPLE_GRID_SIZE = 4  # Patches per side of a large image.
_SAMPLE_STRIDE = 4  # Pixels.
# A gray image that is stored as RGB may have compression noise in its channels, and colored text or markers.
_MAX_GRAY_CHANNEL_RANGE = 3
_MIN_COLORED_FRACTION = 0.1


def select_shipped_model(image: Product | np.ndarray, sensor: str | None, bands: Sequence[int | str] = ()) -> str:
    """Return the name of the shipped model for an image.

    Args:
        image: an open product, or an array.
        sensor: the image's sensor, or None if it is unknown.
        bands: the bands that the user requested, if any.
    """
    if sensor is None:
        if bands or not is_color_image(image):
            return DEFAULT_MODEL
        is_georeferenced = isinstance(image, Product) and image.get_raster(image.bands[0]).georeference
        return TRUE_COLOR_MODEL if is_georeferenced else COLOR_PICTURE_MODEL
    if isinstance(image, Product) and get_sensors()[sensor].is_true_color(image, bands):
        return TRUE_COLOR_MODEL
    return sensor if sensor in SHIPPED_MODELS else DEFAULT_MODEL


def is_color_image(image: Product | np.ndarray) -> bool:
    """Return whether `image` is one 8-bit RGB, RGBA or palette image whose pixels are not all gray."""
    if isinstance(image, Product):
        return image.is_single_file and _is_color_raster(image.get_raster(image.bands[0]))
    return image.ndim == 3 and image.size > 0 and _is_color_raster(ArrayRaster(image, "the array"))


def _is_color_raster(raster: Raster) -> bool:
    if raster.palette is None and (raster.dtypes[0] != np.uint8 or raster.band_count not in (3, 4)):
        return False
    samples = []
    for window in get_sample_windows(raster.width, raster.height, _SAMPLE_GRID_SIZE):
        planes = raster.read([1, 2, 3] if raster.palette is None else [1], window)
        values = planes[:, ::_SAMPLE_STRIDE, ::_SAMPLE_STRIDE].reshape(len(planes), -1)
        samples.append(values if raster.palette is None else raster.palette.take(values[0], axis=0, mode="clip").T)
    colors = np.hstack(samples)
    darkest, brightest = colors.min(axis=0), colors.max(axis=0)
    is_content = (brightest > 0) & (darkest < 255)  # Black and white are often fill, or saturated cloud.
    colored_count = np.count_nonzero(brightest - darkest > _MAX_GRAY_CHANNEL_RANGE)
    return bool(colored_count > _MIN_COLORED_FRACTION * np.count_nonzero(is_content))
