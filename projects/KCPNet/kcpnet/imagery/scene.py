"""Scenes: imagery of any size and bit depth, read window by window as 8-bit pixels."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime
from functools import cached_property
from itertools import islice, product
from typing import TYPE_CHECKING, TypeVar

import cv2
import numpy as np

from ..errors import ImageryError
from ..structures import Window
from .acquisition import Timing
from .geo.georeference import Georeference
from .io.raster import Raster
from .provenance import Provenance, build_provenance
from .radiometry.nodata import Patch, compute_fill_mask, compute_valid_mask, detect_fill_value, is_alpha
from .radiometry.normalization import RadiometricNormalization
from .radiometry.stretch import fit_bit_depth_stretch, fit_stretch
from .reading import Reading
from .sensors.base import warn_once

if TYPE_CHECKING:
    from .products.product import Product

_SAMPLE_PATCH_SIZE = 128  # In pixels.
_SAMPLE_GRID_SIZE = 12  # Patches per side.

_SceneT = TypeVar("_SceneT", bound="Scene")


class Scene:
    """The base class of all scenes. Subclasses read stored values, which are normalized to 8 bits here.

    One normalization applies to the whole scene, so a pixel's value does not depend on the window. Any thread may read
    a scene, but only one at a time. Close it after use, or use it as a context manager.

    Attributes:
        name: the scene's name in messages.
        width: the width in pixels.
        height: the height in pixels.
        read_options: the options with which the scene was opened.
        sensor: one of `SENSOR_NAMES`, or None if the sensor is unknown.
        time: the acquisition time in UTC, or None.
        timing: what the metadata declares about the time at which each pixel was imaged.
        georeference: converts between pixel and map coordinates, or None.
        gsd: the (x, y) ground sample distance in meters, or None.
        product: the files and metadata from which the scene was opened, or None for an array.
        is_8_bit: whether the stored values are 8-bit levels that need no normalization.
    """

    name: str
    width: int
    height: int
    read_options: Reading
    sensor: str | None = None
    time: datetime | None = None
    timing: Timing = Timing()
    georeference: Georeference | None = None
    gsd: tuple[float, float] | None = None
    product: "Product | None" = None
    is_8_bit: bool

    @property
    def extent(self) -> Window:
        """The window that covers the whole scene."""
        return Window(0, 0, self.width, self.height)

    @cached_property
    def normalization(self) -> RadiometricNormalization:
        """The normalization, fitted on first use. Assign that of an earlier instance of the scene to skip fitting."""
        return self._fit_normalization()

    @property
    def provenance(self) -> Provenance:
        """The bands, the unit and the calibration that `read` uses. A closed scene has it only if it has been read."""
        raise NotImplementedError

    def read(self, window: Window | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Read normalized pixels.

        Args:
            window: the region to read. The default is the whole scene.

        Returns:
            A uint8 image, (H, W) for one channel and (H, W, C) for several, and its (H, W) validity mask. Either may
            be a view of the scene's data, so copy it before modifying it.
        """
        window, normalization = window or self.extent, self.normalization
        values, valid = self.read_values(window)
        if normalization.needs_verification:
            normalization = self.normalization = self._verify_normalization(values, valid)
        if normalization.fill_value is not None:
            valid &= ~compute_fill_mask(values, normalization.fill_value)
        image = normalization.apply(values, valid, window.x)
        if image.shape[2] == 1:
            return image[..., 0], valid
        if image.strides[2] != 1:
            image = cv2.merge(list(image.transpose(2, 0, 1)))  # Many times faster than interleaving with NumPy.
        return image, valid

    def read_values(self, window: Window) -> Patch:
        """Return the (H, W, C) stored values of the selected bands in `window`, and their (H, W) validity mask."""
        raise NotImplementedError

    def close(self) -> None:
        """Close any open files."""

    def __enter__(self: _SceneT) -> _SceneT:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _verify_normalization(self, values: np.ndarray, valid: np.ndarray) -> RadiometricNormalization:
        """Return the normalization to use from now on, given a window's (H, W, C) values and (H, W) validity mask."""
        return self.normalization

    def _fit_normalization(self) -> RadiometricNormalization:
        if self.read_options.overrides_calibration:
            warn_once(
                "--scale, --offset and --unit are ignored for imagery that is not calibrated, such as an 8-bit image "
                "or a raster of no known sensor; see --sensor"
            )
        if self.is_8_bit:
            return RadiometricNormalization()
        if self.read_options.tones == "photograph" and not (self.sensor or self.georeference):
            patches = [self.read_values(window) for window in get_sample_windows(self.width, self.height)]
            return RadiometricNormalization(fit_bit_depth_stretch(patches))
        return self._fit_stretch(RadiometricNormalization())

    def _fit_stretch(self, normalization: RadiometricNormalization) -> RadiometricNormalization:
        """Return `normalization` with a stretch that is fitted to its calibrated values."""
        patches, fill_value = self._sample_patches()
        with np.errstate(over="ignore", invalid="ignore"):
            calibrated = [
                (np.dstack(normalization.calibrate(values, window.x)), valid)
                for window, (values, valid) in patches.items()
            ]
        curves = fit_stretch(calibrated, compress_highlights=self.read_options.tones != "noise")
        return replace(normalization, curves=curves, fill_value=fill_value)

    def _sample_patches(self, grid_size: int = _SAMPLE_GRID_SIZE) -> tuple[dict[Window, Patch], float | None]:
        """Return sample patches of stored values, and any undeclared fill value, which is masked in the patches."""
        windows = get_sample_windows(self.width, self.height, grid_size)
        patches = {window: self.read_values(window) for window in windows}
        if len(patches) > 1 and sum(map(_count_informative_pixels, patches.values())) < _SAMPLE_PATCH_SIZE**2:
            patches |= self._scan_for_informative_patches()
        fill_value = detect_fill_value(list(patches.values()))
        if fill_value is not None:
            patches = {
                window: (values, valid & ~compute_fill_mask(values, fill_value))
                for window, (values, valid) in patches.items()
            }
        return patches, fill_value

    def _scan_for_informative_patches(self) -> dict[Window, Patch]:
        """Return the first non-constant patches, for a scene whose valid area is so small that the grid misses it."""
        size = 4 * _SAMPLE_PATCH_SIZE
        corners = product(range(0, self.height, size), range(0, self.width, size))
        windows = (Window(x, y, min(size, self.width - x), min(size, self.height - y)) for y, x in corners)
        patches = ((window, self.read_values(window)) for window in windows)
        informative = ((window, patch) for window, patch in patches if _count_informative_pixels(patch))
        return dict(islice(informative, _SAMPLE_GRID_SIZE))


class _PlainScene(Scene):
    """A single image that is read without a sensor's calibration, and whose last band may be alpha."""

    @property
    def provenance(self) -> Provenance:
        """See `Scene.provenance`."""
        names = dict(enumerate(self._band_names, 1))
        return build_provenance([names.get(index) or index for index in self.bands], self.read_options.bands)

    def _select_bands(self, band_count: int, has_alpha: bool, band_names: Sequence[str] = ()) -> None:
        self.sensor, self._band_names = self.read_options.sensor, band_names
        self.bands = select_band_indices(band_count, has_alpha, self.read_options, self.name, band_names)
        is_explicit = band_count in self.bands or any(isinstance(band, int) for band in self.read_options.bands)
        self._may_have_alpha = has_alpha and not is_explicit

    def _mask_transparent_pixels(self, valid: np.ndarray, window: Window) -> np.ndarray:
        if self._may_have_alpha:
            opaque = self._read_last_band(window) > 0
            if not opaque.all() and self._has_alpha:
                return valid & opaque
        return valid

    @cached_property
    def _has_alpha(self) -> bool:
        return is_alpha([self._read_last_band(window) for window in get_sample_windows(self.width, self.height)])

    def _read_last_band(self, window: Window) -> np.ndarray:
        raise NotImplementedError


class ArrayScene(_PlainScene):
    """An image in memory.

    Args:
        array: (H, W) or (H, W, C) values, optionally a masked array. The last of two or four unsigned channels is
            treated as alpha unless `read_options` selects bands.
        read_options: the band selection and the normalization mode.
        name: the scene's name in messages.
    """

    def __init__(self, array: np.ndarray, read_options: Reading | None = None, name: str = "the array") -> None:
        self.name, self.read_options = name, read_options or Reading()
        self.array = validate_image_array(array, name)
        self.height, self.width, band_count = self.array.shape
        self.is_8_bit = array.dtype == np.uint8
        has_alpha = band_count in (2, 4) and array.dtype.kind == "u" and band_count != len(self.read_options.bands)
        self._select_bands(band_count, has_alpha)

    def read_values(self, window: Window) -> Patch:
        """See `Scene.read_values`."""
        crop = self.array[window.slices]
        values = np.asarray(crop)
        if self.bands != list(range(1, crop.shape[2] + 1)):
            values = values[..., [band - 1 for band in self.bands]]
        valid = compute_valid_mask(list(values.transpose(2, 0, 1)), is_8_bit=self.is_8_bit)
        if np.ma.is_masked(crop):
            valid = valid & ~np.ma.getmaskarray(crop).any(axis=2)
        return values, self._mask_transparent_pixels(valid, window)

    def _read_last_band(self, window: Window) -> np.ndarray:
        return np.asarray(self.array[window.slices][..., -1])


class RasterScene(_PlainScene):
    """A TIFF or JPEG 2000 file that is read without a sensor's calibration.

    Args:
        raster: the open file, which is closed with the scene.
        read_options: the band selection and the normalization mode.
    """

    def __init__(self, raster: Raster, read_options: Reading) -> None:
        self.raster, self.read_options = raster, read_options
        self.name, self.width, self.height = raster.name, raster.width, raster.height
        self.georeference = raster.georeference
        self.gsd = raster.georeference.gsd if raster.georeference else None
        self._palette = None
        if raster.palette is not None:
            # The requested bands refer to the palette's red, green and blue, as in any other color image.
            channels = select_band_indices(3, False, read_options, self.name)
            self._palette = raster.palette[:, np.subtract(channels, 1)]
            self.read_options = replace(read_options, bands=())
        self._select_bands(raster.band_count, raster.has_alpha_tag, raster.descriptions)
        self.is_8_bit = self._palette is not None or all(raster.dtypes[band - 1] == np.uint8 for band in self.bands)

    def read_values(self, window: Window) -> Patch:
        """See `Scene.read_values`. Palette indices are converted to colors."""
        planes, valid = read_bands(self.raster, self.bands, window, self.is_8_bit)
        if self._palette is None:
            values = planes.transpose(1, 2, 0)
        else:
            values = self._palette.take(planes[0], axis=0, mode="clip")
        return values, self._mask_transparent_pixels(valid, window)

    def close(self) -> None:
        """Close the raster."""
        self.raster.close()

    def _read_last_band(self, window: Window) -> np.ndarray:
        return self.raster.read([self.raster.band_count], window)[0]


def select_band_indices(
    band_count: int, has_alpha: bool, read_options: Reading, scene_name: str, band_names: Sequence[str] = ()
) -> list[int]:
    """Resolve the requested bands in an image whose sensor is unknown.

    Args:
        band_count: the number of bands, including alpha.
        has_alpha: whether the last band may be alpha.
        read_options: the requested bands.
        scene_name: the image's name in error messages.
        band_names: the description of each band, if the image has them.

    Returns:
        The 1-based band index of each channel.

    Raises:
        ImageryError: if a requested band does not exist, or if none is requested and there is no default.
    """
    color_count = band_count - has_alpha
    color_indices = list(range(1, color_count + 1))
    index_by_name = {name.casefold(): index for index, name in enumerate(band_names, 1)}
    bands = [index_by_name.get(band.casefold(), band) if isinstance(band, str) else band for band in read_options.bands]
    if any(isinstance(band, str) for band in bands):
        # An image with a matching channel count is assumed to have been prepared for the model.
        if color_count in (1, len(bands)) or (color_count == 3 and read_options.allow_band_substitution):
            return color_indices
        requested = ",".join(map(str, read_options.bands))
        raise ImageryError(f"{scene_name}: has no bands named {requested}; pass their indices, or --sensor")
    if not bands and color_count not in (1, 3):
        raise ImageryError(
            f"{scene_name}: has {color_count} bands; select one, or three as RGB, with --bands. If it is satellite "
            "data, pass --sensor"
        )
    if any(int(band) > band_count for band in bands):
        raise ImageryError(f"{scene_name}: --bands must be indices from 1 to {band_count}, not {bands}")
    return [int(band) for band in bands] or color_indices


def validate_image_array(array: np.ndarray, name: str) -> np.ndarray:
    """Return `array` as (H, W, C) in native byte order, or raise `ImageryError` if it is not a numeric image."""
    if array.ndim not in (2, 3) or not array.size or array.dtype.kind not in "uif":
        raise ImageryError(
            f"{name}: an image must be a numeric (H, W) or (H, W, C) array, not {array.dtype} {array.shape}"
        )
    return np.atleast_3d(array).astype(array.dtype.newbyteorder("="), copy=False)


def read_bands(raster: Raster, bands: Sequence[int], window: Window, is_8_bit: bool) -> tuple[np.ndarray, np.ndarray]:
    """Read stored values and determine which pixels are valid.

    Args:
        raster: the open file.
        bands: C 1-based band indices.
        window: the region to read.
        is_8_bit: selects the nodata rule; see `compute_valid_mask`.

    Returns:
        The (C, H, W) values and their (H, W) validity mask.
    """
    planes, mask = raster.read(bands, window), raster.read_mask(window)
    valid = compute_valid_mask(list(planes), [raster.nodata[band - 1] for band in bands], is_8_bit)
    return planes, valid if mask is None else valid & mask


def get_sample_windows(width: int, height: int, grid_size: int = _SAMPLE_GRID_SIZE) -> list[Window]:
    """Return windows that sample an image: `grid_size` patches along a long side, and the whole of a short side."""

    def get_spans(length: int) -> list[tuple[int, int]]:
        if length <= _SAMPLE_PATCH_SIZE * _SAMPLE_GRID_SIZE:
            return [(0, length)]
        return [(int(start), _SAMPLE_PATCH_SIZE) for start in np.linspace(0, length - _SAMPLE_PATCH_SIZE, grid_size)]

    return [Window(x, y, w, h) for (y, h), (x, w) in product(get_spans(height), get_spans(width))]


def compute_overlapping_spans(length: int, max_size: int, overlap: int) -> list[tuple[int, int]]:
    """Cover one image axis with as few spans of equal size as possible.

    Args:
        length: the length of the axis in pixels.
        max_size: the maximum size of a span.
        overlap: the minimum overlap of adjacent spans.

    Returns:
        The (start, size) of each span.
    """
    span_count = max(-(-(length - overlap) // (max_size - overlap)), 1)
    size = -(-(length - overlap) // span_count) + overlap if span_count > 1 else length
    return [(round(start), size) for start in np.linspace(0, length - size, span_count)]


def _count_informative_pixels(patch: Patch) -> int:
    """Return the number of valid pixels, or 0 if they all have the same value, as fill does."""
    values, valid = patch
    pixels = values[..., 0][valid]
    return pixels.size if pixels.size and pixels.min() != pixels.max() else 0
