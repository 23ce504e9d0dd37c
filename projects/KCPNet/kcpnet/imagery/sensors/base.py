"""The base class of all sensors."""

import logging
import re
from collections.abc import Container, Mapping, Sequence
from functools import lru_cache
from typing import Any, ClassVar, Literal

import numpy as np

from ..geo.georeference import Georeference
from ..io.raster import Raster
from ..products.naming import NO_MATCH, FilePatterns
from ..products.product import Band, Product
from ..radiometry.nodata import Patch, extract_valid_blocks
from ..radiometry.normalization import Calibration, TransferFunction

logger = logging.getLogger(__name__)

CALIBRATION_GRID_SIZE = 5  # Sample patches per side. Estimating a unit needs fewer than fitting a stretch.

# Wavelength ranges in nm. The gap holds the water vapor and cirrus bands, which hardly show the surface.
_SPECTRAL_REGIONS = (("visible", 0, 700), ("infrared", 700, 900), ("infrared", 1500, 3000), ("thermal", 3000, 15_000))

Geolocation = tuple[Georeference | None, tuple[float, float] | None]  # A georeference, and the (x, y) GSD in meters.


@lru_cache(maxsize=1024)
def warn_once(message: str) -> None:
    """Log a warning unless it has been logged before. Training opens each scene many times."""
    logger.warning("%s", message)


class Sensor:
    """A family of instruments, with its file patterns, bands and calibration.

    To add a sensor, add a module to this directory with a subclass whose `name` is the module name. The subclass sets
    the attributes that have no default and implements `get_transfer_function`. To calibrate values, it also implements
    `read_metadata` or `estimate_calibrations`. Instances are shared between threads and must be stateless.

    Attributes:
        name: the value of `--sensor` and `Scene.sensor`.
        display_name: the name in messages, such as "Sentinel-2".
        quantity: the physical quantity that calibration gives, which determines the plausible values.
        identifier_regex: matches the sensor in platform tags, band labels, and file or directory names, in any case.
        platform_tags: the keys of the raster metadata tags that name the platform.
        stack_regex: matches the name of an export that keeps the product's name but has no band labels, as SNAP's.
        stack_band_counts: the band counts that such an export can have.
        file_patterns: the names of the sensor's files and directories.
        band_positions: each band's canonical name, and a coordinate such as its wavelength in nm. A missing band is
            substituted by the available band of the same spectral region with the nearest coordinate.
        common_names: canonical band names by lowercase alias, such as "nir".
        default_bands: the bands that are read if none are requested.
        grayscale_weights: if set, the default bands are fused into one channel with these weights.
        stack_bands: the band names of a file without band labels, by its band count.
        has_interchangeable_bands: whether any band can substitute for a missing band without a warning.
    """

    name: ClassVar[str]
    display_name: ClassVar[str]
    quantity: ClassVar[Literal["reflectance", "backscatter"]] = "reflectance"
    identifier_regex: ClassVar[str] = NO_MATCH
    platform_tags: ClassVar[tuple[str, ...]] = ()
    stack_regex: ClassVar[str] = NO_MATCH
    stack_band_counts: ClassVar[Container[int]] = ()
    file_patterns: ClassVar[FilePatterns] = FilePatterns()

    band_positions: ClassVar[Mapping[str, float]]
    common_names: ClassVar[Mapping[str, str]] = {}
    default_bands: ClassVar[tuple[str, ...]]
    grayscale_weights: ClassVar[tuple[float, ...] | None] = None
    stack_bands: ClassVar[Mapping[int, Sequence[str]]] = {}
    has_interchangeable_bands: ClassVar[bool] = False

    # Identification. `identify_sensor` tries the kinds of evidence in this order.

    def matches_metadata(self, product: Product, description: str) -> bool:
        """Return whether a product that has a band label of this sensor also names the sensor.

        Args:
            product: the product to identify.
            description: the product's platform tags, file names and band labels, joined by spaces.
        """
        return bool(re.search(self.identifier_regex, description, re.I))

    def matches_bands(self, product: Product) -> bool:
        """Return whether the band labels and the GSD of a product that names no sensor imply this sensor."""
        return False

    def matches_stack_name(self, product: Product) -> bool:
        """Return whether `product` is a single file that matches `stack_regex` and `stack_band_counts`."""
        if not product.is_single_file or len(product.bands) not in self.stack_band_counts:
            return False
        return bool(re.search(self.stack_regex, product.bands[0].file.path.name))

    def matches_name(self, name: str) -> bool:
        """Return whether a platform tag, a file name or a directory name shows signs of this sensor."""
        return bool(re.search(self.identifier_regex, name, re.I))

    def matches_values(self, product: Product) -> bool:
        """Return whether the values of an anonymous, unlabeled raster of more than 8 bits imply this sensor."""
        return False

    def get_instrument(self, product: Product, description: str) -> "Sensor":
        """Return the member of the sensor family that acquired `product`. See `matches_metadata` for the arguments."""
        return self

    # Bands.

    def parse_band_label(self, label: str) -> str | None:
        """Return the canonical name for a label such as "B8", "Band4 - Red" or "nir", or None if it is unknown."""
        return label.upper() if label.upper() in self.band_positions else self.common_names.get(label.lower())

    def infer_band_names(self, raster: Raster) -> Sequence[str] | None:
        """Return the canonical band names of a raster without band labels, or None if they are unknown."""
        return self.stack_bands.get(raster.band_count)

    def get_spectral_region(self, name: str) -> str | None:
        """Return the region within which the band `name` may be substituted, or None if it belongs to none."""
        if self.has_interchangeable_bands:
            return self.quantity
        return next(
            (region for region, low, high in _SPECTRAL_REGIONS if low <= self.band_positions[name] < high), None
        )

    def is_true_color(self, product: "Product", requested_bands: Sequence[int | str]) -> bool:
        """Return whether `product` is read as red, green and blue, given the user's `requested_bands`, if any."""
        return False

    def get_rendering_bands(self, product: Product) -> list[Band] | None:
        """Describe how to convert a rendered image, such as true color, back to physical values.

        Args:
            product: a single file that matches `rendering_name`, or an 8-bit image without band labels.

        Returns:
            One band of that file per model channel, each with a `label` and a `calibration`. None to read the image
            like any other, which leaves 8-bit values unchanged.

        Raises:
            ImageryError: if the image is a rendering in which this sensor's model cannot detect ships.
        """
        return None

    def filter_band_files(self, bands: list[Band], product_name: str) -> list[Band]:
        """Remove the files that are named like bands but are not bands, according to this sensor's directory structure.

        This is called before identification, so the bands of other sensors must be returned unchanged.

        Args:
            bands: one band per candidate file of a product.
            product_name: the product's name in error messages.
        """
        return bands

    # Calibration. `ProductScene` uses the metadata first, then a raster's scale tags, then an estimate.

    def read_metadata(self, product: Product, bands: Sequence[Band]) -> None:
        """Set `product.time` and the `calibration` of each of `bands`, as far as the metadata declares them."""

    def adjust_stac_calibration(
        self, calibration: Calibration | None, properties: Mapping[str, Any]
    ) -> Calibration | None:
        """Apply this sensor's STAC extension fields to a band's calibration.

        This is called before identification, so `calibration` must be returned unchanged if those fields are absent.

        Args:
            calibration: the asset's scale and offset, if it has them.
            properties: the item's properties.
        """
        return calibration

    def parse_scale_tags(self, gain: float, offset: float) -> Calibration | None:
        """Return the calibration that a raster's scale and offset tags imply, or None if it must be estimated."""
        return Calibration(gain, offset)

    def extract_samples(self, patches: Sequence[Patch]) -> list[np.ndarray]:
        """Return, for each band, the (N, 64) stored values of the 8×8 blocks of `patches` that hold measurements."""
        return extract_valid_blocks(patches)

    def estimate_calibrations(
        self, product: Product, bands: Sequence[Band], samples: Sequence[np.ndarray]
    ) -> list[Calibration] | None:
        """Estimate the calibration from pixel values, for a product that does not declare it.

        Args:
            product: the product.
            bands: the selected bands.
            samples: for each band, the (N, 64) stored values of N > 0 valid 8×8 blocks.

        Returns:
            One calibration per band, or None to normalize the scene like imagery of an unknown sensor.
        """
        return None

    def get_transfer_function(self, band: Band) -> TransferFunction:
        """Return the picklable function that maps the calibrated values of `band` to 8-bit levels."""
        raise NotImplementedError

    def get_transfer_formula(self, band_name: str) -> str | None:
        """Return the transfer function as an expression in `{x}`, for the metadata of an exported model."""
        return None

    # Geolocation.

    def get_geolocation(self, product: Product, band: Band) -> Geolocation:
        """Return the georeference and the GSD of `band`. Either is None if it is unknown."""
        georeference = product.get_raster(band).georeference
        return georeference, georeference.gsd if georeference else None


def is_float_reflectance(samples: Sequence[np.ndarray]) -> bool:
    """Return whether the samples of all bands are floating-point reflectance rather than digital numbers."""
    return samples[0].dtype.kind == "f" and max(np.quantile(sample, 0.99) for sample in samples) < 10
