"""Identifying the sensor of a product."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..io.storage import ArchivedFile
from ..sensors import get_sensors
from ..sensors.base import Sensor
from .naming import get_band_directory
from .product import Product


@dataclass(frozen=True)
class Identification:
    """A product's sensor, and the evidence for it.

    Attributes:
        sensor: the sensor's instrument.
        hint: the tag, file name or directory name that is the only evidence, or None if the evidence is stronger.
    """

    sensor: Sensor
    hint: str | None = None


def identify_sensor(product: Product, sensor_name: str | None = None) -> Identification | None:
    """Identify the sensor that acquired `product`: by its metadata, its band names, its name, and then its values.

    Args:
        product: the product, whose rasters may be opened.
        sensor_name: the user's `--sensor`. It takes precedence over heuristics, but not over the product's metadata.

    Returns:
        The identification, or None if the sensor is unknown.
    """
    file_names = [file.path.name for file in (*(band.file for band in product.bands), *product.metadata)]
    description = " ".join([_join_platform_tags(product), *file_names, *(band.label for band in product.bands)])
    if sensor := next(_iter_candidates(product, description, sensor_name), None):
        return Identification(sensor.get_instrument(product, description))
    sensors = get_sensors().values()
    for hint in _iter_hints(product):
        matches = [sensor for sensor in sensors if sensor.matches_name(hint)]
        if len(matches) == 1:
            return Identification(matches[0].get_instrument(product, f"{description} {hint}"), hint)
    if product.is_single_file and not any(band.label for band in product.bands) and not _is_8_bit(product):
        return next((Identification(sensor) for sensor in sensors if sensor.matches_values(product)), None)
    return None


def list_container_names(product: Product) -> list[str]:
    """Return the names of the directory and of the archive, if any, that hold the first band file of `product`."""
    file = product.bands[0].file
    path = file.path.absolute() if isinstance(file.path, Path) else file.path
    return [get_band_directory(path).name, *([file.archive.name] if isinstance(file, ArchivedFile) else [])]


def _join_platform_tags(product: Product) -> str:
    keys = [key for sensor in get_sensors().values() for key in sensor.platform_tags]
    return " ".join(product.tags.get(key, "") for key in (*keys, "PLATFORM")).strip()


def _is_8_bit(product: Product) -> bool:
    return product.get_dtype(product.bands[0]) == np.uint8


def _iter_candidates(product: Product, description: str, sensor_name: str | None) -> Iterator[Sensor]:
    """Yield the matching sensors lazily, from the strongest evidence to the weakest."""
    sensors = get_sensors()
    for sensor in sensors.values():
        has_known_band = any(sensor.parse_band_label(band.label) for band in product.bands)
        if has_known_band and sensor.matches_metadata(product, description):
            yield sensor
    if sensor_name in sensors:
        yield sensors[sensor_name]
    yield from (sensor for sensor in sensors.values() if sensor.matches_bands(product))
    yield from (sensor for sensor in sensors.values() if sensor.matches_stack_name(product))


def _iter_hints(product: Product) -> Iterator[str]:
    """Yield the texts that may name the sensor, from the most specific to the least."""
    band = product.bands[0]
    yield _join_platform_tags(product)
    yield band.file.path.name
    # A directory of one sensor's data often also holds screenshots and plots.
    is_plain_image = _is_8_bit(product) and not product.get_raster(band).georeference
    if not is_plain_image:
        yield from list_container_names(product)
