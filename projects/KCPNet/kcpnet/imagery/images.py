"""The entry points for reading imagery, shared by training and inference."""

import os
import re
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from datetime import datetime

import cv2
import numpy as np

from ..errors import ConfigError, ImageryError
from ..structures import Window
from .acquisition import get_timing
from .acquisition_time import find_acquisition_time
from .geo.georeference import Georeference
from .io.image_header import MAX_PIXELS
from .io.pillow_reader import decode_image
from .io.raster import ArrayRaster
from .io.storage import StoredFile, make_stored_file
from .products.band_selection import check_hinted_bands
from .products.identification import Identification, identify_sensor, list_container_names
from .products.naming import get_file_patterns, is_rendering
from .products.opening import open_source
from .products.product import Band, Product
from .products.product_scene import ProductScene
from .reading import Reading
from .resampling import PixelSource
from .scene import ArrayScene, RasterScene, Scene, validate_image_array
from .sensors.base import Sensor

MAX_SCENE_PIXELS = 10**11

Source = str | os.PathLike | np.ndarray


def open_scene(source: Source, read_options: Reading | Sequence[int | str] = ()) -> Scene:
    """Open an array, an image, a product or a STAC item. The format is detected from the content.

    Args:
        source: an (H, W) or (H, W, C) array; the path of a file, an archive or a product directory; or an HTTP(S) URL.
        read_options: the read options, or only the bands.

    Returns:
        The scene, which the caller must close.

    Raises:
        ImageryError: if the source is missing, damaged or unsupported, or lacks a requested band.
    """
    options = read_options if isinstance(read_options, Reading) else Reading(read_options)
    return open_scene_by_sensor(source, options.sensor, lambda *_: options)


def open_product(source: str | os.PathLike) -> Product:
    """Open a path or a URL as a product, which the caller must close. A file such as a PNG is decoded here."""
    opened = open_source(source)
    return opened if isinstance(opened, Product) else _decode_product(opened)


def open_scene_by_sensor(
    source: Source,
    sensor_name: str | None,
    get_read_options: Callable[[Product | np.ndarray, str | None], Reading],
    product: Product | None = None,
) -> Scene:
    """Open a scene with read options that depend on its sensor.

    Args:
        source: see `open_scene`.
        sensor_name: the sensor to assume if the source's metadata identifies none.
        get_read_options: is called with the product or the array, and the result that `identify_source_sensor` would
            return.
        product: the result of `open_product(source)`, if it has been called already.

    Returns:
        The scene, which the caller must close.
    """
    if not isinstance(source, str | os.PathLike):
        array = np.asanyarray(source)
        return _open_array(array, get_read_options(array, sensor_name))
    product = product or open_product(source)
    with ExitStack() as on_failure:
        on_failure.callback(product.close)
        identification = identify_sensor(product, sensor_name)
        read_options = get_read_options(product, identification.sensor.name if identification else None)
        scene = _open_product(product, identification, read_options)
        scene.time = product.time or _find_time(product, scene)
        scene.timing = get_timing(product, scene.time)
        scene.product = product
        check_pixel_count(scene.name, scene, MAX_SCENE_PIXELS)
        on_failure.pop_all()
    return scene


def identify_source_sensor(source: Source, sensor_name: str | None = None) -> str | None:
    """Identify the sensor of a scene without normalizing it.

    Args:
        source: see `open_scene`.
        sensor_name: the sensor to assume if the source's metadata identifies none.

    Returns:
        One of `SENSOR_NAMES`, or None if the sensor is unknown.
    """
    if not isinstance(source, str | os.PathLike):
        return sensor_name
    with closing(open_product(source)) as product:
        identification = identify_sensor(product, sensor_name)
    return identification.sensor.name if identification else None


def describe_unidentified_raster(scene: Scene) -> str | None:
    """Return why a scene of no known sensor resembles satellite data, such as "is georeferenced", or else None."""
    if scene.sensor:
        return None
    if scene.georeference:
        return "is georeferenced"
    if not scene.is_8_bit:
        return "has more than 8 bits per band"
    if isinstance(scene, RasterScene) and scene.raster.band_count - scene.raster.has_alpha_tag not in (1, 3):
        return f"has {scene.raster.band_count} bands"
    return None


def read_image(source: Source, bands: Reading | Sequence[int | str] = ()) -> np.ndarray:
    """Read a whole scene, with its EXIF orientation applied and its values normalized to 8 bits.

    Args:
        source: see `open_scene`.
        bands: 1-based band indices or band names, or complete read options.

    Returns:
        A uint8 array, (H, W) for one band and (H, W, C) for several.

    Raises:
        ImageryError: if the source cannot be read or has more than `MAX_PIXELS` pixels.
    """
    with open_scene(source, bands) as scene:
        return read_full_image(scene)


def read_full_image(scene: Scene, view: PixelSource | None = None) -> np.ndarray:
    """Return a contiguous copy of all pixels of `scene`, or of a resampled `view` of it."""
    view = view or scene
    check_pixel_count(scene.name, view, MAX_PIXELS)
    return np.array(view.read(Window(0, 0, view.width, view.height))[0], order="C")


def convert_format(image: np.ndarray, image_format: str) -> np.ndarray:
    """Convert an image to a model's channel format.

    Args:
        image: an (H, W) or (H, W, C) array, as `read_image` returns it. Three channels are RGB.
        image_format: INPUT.FORMAT, which is "L", "RGB", "BGR", or "BANDS" for any number of unconverted channels.

    Returns:
        An (H, W, C') array, which may be a view of `image`.
    """
    if image_format not in ("L", "RGB", "BGR", "BANDS"):
        raise ConfigError(f"INPUT.FORMAT must be L, RGB, BGR or BANDS, not {image_format!r}")
    if image_format == "BANDS":
        return np.atleast_3d(image)
    image = image[..., 0] if image.shape[2:] == (1,) else image
    if image.shape[2:] not in ((), (3,)):
        raise ConfigError(f"--bands must select one band or three for format {image_format}, not {image.shape[2]}")
    if image_format == "L":
        return (image if image.ndim == 2 else cv2.cvtColor(image, cv2.COLOR_RGB2GRAY))[..., None]
    if image.ndim == 2:
        return cv2.cvtColor(image, cv2.COLOR_GRAY2RGB)
    return image if image_format == "RGB" else cv2.cvtColor(image, cv2.COLOR_RGB2BGR)


class _DecodedRaster(ArrayRaster):
    """An array, or a whole decoded file such as a PNG, with its georeference."""

    def __init__(self, values: np.ndarray, file: StoredFile, georeference: Georeference | None = None) -> None:
        self.values = validate_image_array(values, str(file))
        super().__init__(self.values, str(file))
        self.file, self.georeference, self.tags = file, georeference, {}

    def to_product(self) -> Product:
        """Return a product with one unlabeled band per channel."""
        bands = [Band("", self.file, index) for index in range(1, self.band_count + 1)]
        return Product(self.name, bands, rasters={self.file: self})


def _decode_product(file: StoredFile) -> Product:
    values, georeference = decode_image(file)
    return _DecodedRaster(values, file, georeference).to_product()


def _open_array(values: np.ndarray, read_options: Reading) -> Scene:
    if read_options.sensor is None or values.dtype == np.uint8:
        return ArrayScene(values, read_options)
    product = _DecodedRaster(values, make_stored_file("the array")).to_product()
    return _open_product(product, identify_sensor(product, read_options.sensor), read_options)


def _open_product(product: Product, identification: Identification | None, read_options: Reading) -> Scene:
    if not identification:
        if not product.is_single_file:
            raise ImageryError(f"{product.name}: the sensor of its band files is unknown; pass --sensor, or one file")
        return _open_plain_image(product, None, read_options)
    sensor = identification.sensor
    if not product.is_single_file:
        return ProductScene(product, sensor, read_options)
    raster = product.get_raster(product.bands[0])
    has_labels = any(sensor.parse_band_label(band.label) for band in product.bands)
    is_8_bit_image = (
        raster.dtypes[0] == np.uint8 and raster.band_count <= 4 and (raster.palette is not None or not has_labels)
    )
    if is_8_bit_image or is_rendering(raster.file.path):
        # An optical model that names no bands was trained on such images, and needs their 8-bit values unchanged.
        has_named_bands = any(isinstance(band, str) for band in read_options.bands)
        # The default models for radar and for fused grayscale name no bands either, but expect calibrated values.
        is_default = not read_options.bands and (sensor.quantity == "backscatter" or bool(sensor.grayscale_weights))
        needs_conversion = has_named_bands or is_default or not is_8_bit_image
        bands = sensor.get_rendering_bands(product) if needs_conversion and raster.palette is None else None
        if not bands:
            return _open_plain_image(product, sensor, read_options)
        product.bands, product.is_rendering = bands, True
    elif identification.hint and not check_hinted_bands(product, identification, read_options):
        return _open_plain_image(product, sensor, read_options)
    return ProductScene(product, sensor, read_options)


def _open_plain_image(product: Product, sensor: Sensor | None, read_options: Reading) -> Scene:
    """Open a single-file product without a sensor's calibration."""
    raster = product.get_raster(product.bands[0])
    scene: Scene
    if isinstance(raster, _DecodedRaster):
        scene = ArrayScene(raster.values, read_options, raster.name)
        if raster.georeference:
            scene.georeference, scene.gsd = raster.georeference, raster.georeference.gsd
    else:
        scene = RasterScene(raster, read_options)
    scene.sensor = sensor.name if sensor else None
    return scene


def _find_time(product: Product, scene: Scene) -> datetime | None:
    """Return the acquisition time from the tags and the name of a band file that `scene` has opened."""
    raster = next(iter(product.rasters.values()))
    # Any other directory may be named after the time of a download or of another scene.
    prefix_regex = get_file_patterns().product_prefix
    product_names = [name for name in list_container_names(product) if re.match(prefix_regex, name)]
    return find_acquisition_time([raster.file.path.name, *product_names], raster.tags, bool(scene.georeference))


def check_pixel_count(name: str, source: PixelSource, max_pixels: int) -> None:
    """Raise an `ImageryError` that starts with `name` if `source` has more than `max_pixels` pixels."""
    if source.width * source.height > max_pixels:
        raise ImageryError(f"{name}: {source.width}×{source.height} exceeds the limit of {max_pixels:,} pixels")
