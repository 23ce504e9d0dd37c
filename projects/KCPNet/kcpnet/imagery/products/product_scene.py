"""Reading the bands of a product as one calibrated scene."""

from dataclasses import replace
from itertools import groupby

import cv2
import numpy as np

from ...errors import ImageryError
from ...structures import Window
from ..geo.georeference import AffineGeoreference
from ..io.raster import Raster
from ..provenance import Provenance, build_provenance
from ..radiometry.nodata import Patch, compute_valid_mask
from ..radiometry.normalization import RadiometricNormalization
from ..radiometry.plausibility import is_conclusive_sample
from ..radiometry.reflectance import has_linear_levels
from ..reading import Reading
from ..scene import Scene, read_bands
from ..sensors.base import CALIBRATION_GRID_SIZE, Sensor, warn_once
from .band_selection import assign_band_names, select_bands
from .calibration import Calibrations, Calibrator
from .grouping import has_same_footprint
from .product import Product

_MAX_SAMPLED_PRODUCT_PIXELS = 1536**2
_WINDOW_GRID_SIZE = 24  # Blocks per side that are checked in each window of a larger product.


class ProductScene(Scene):
    """The selected bands of a known sensor's product, on the pixel grid of the finest of them.

    Args:
        product: the product, which is closed with the scene.
        sensor: the result of `identify_sensor`.
        read_options: the bands to select and the normalization mode.
    """

    def __init__(self, product: Product, sensor: Sensor, read_options: Reading) -> None:
        self._product, self._sensor, self.read_options = product, sensor, read_options
        self.name, self.sensor = product.name, sensor.name
        if read_options.unit and sensor.quantity != "backscatter":
            raise ImageryError(f"{self.name}: --unit applies only to radar, not to {sensor.display_name}")
        assign_band_names(product, sensor, read_options)
        selected, is_default = select_bands(product, sensor, read_options)
        self._requested_bands = [
            sensor.parse_band_label(band) if isinstance(band, str) else None
            for band in (sensor.default_bands if is_default else read_options.bands)
        ]
        # A band that fills several channels is read once.
        self._bands = list({id(band): band for band in selected}.values())
        self._channel_indices = [self._bands.index(band) for band in selected]
        self._grayscale_weights = sensor.grayscale_weights if is_default else None
        for band in self._bands:
            if band.index > product.get_raster(band).band_count:
                raise ImageryError(f"{band.file}: has no band {band.index}")

        finest_band = max(self._bands, key=lambda band: product.get_raster(band).width)
        reference = product.get_raster(finest_band)
        self.width, self.height = reference.width, reference.height
        self._grid_transforms = {
            band.file: _compute_grid_transform(product.get_raster(band), reference, self.name) for band in self._bands
        }

        sensor.read_metadata(product, self._bands)
        for band in self._bands:
            scale_tags = product.get_raster(band).scales[band.index - 1]
            if scale_tags and not band.calibration and (calibration := sensor.parse_scale_tags(*scale_tags)):
                band.calibration = replace(calibration, source="tags")
        self._calibrator, self._has_accepted_window = Calibrator(product, sensor, selected, read_options), False
        self.georeference, self.gsd = sensor.get_geolocation(product, finest_band)
        self.time = product.time
        is_raw_uint8 = all(product.get_dtype(band) == np.uint8 and not band.calibration for band in self._bands)
        self.is_8_bit = is_raw_uint8 and not self._grayscale_weights and read_options.scale is None

    @property
    def provenance(self) -> Provenance:
        """See `Scene.provenance`."""
        bands: list[str | int] = [band.name or band.label or band.index for band in self._calibrator.bands]
        calibrations = self.normalization.calibrations or ()
        return build_provenance(bands, self._requested_bands, calibrations, self._sensor.quantity)

    def read_values(self, window: Window) -> Patch:
        """See `Scene.read_values`. Coarser bands are upsampled bilinearly."""
        parts = []
        for file, bands in groupby(self._bands, key=lambda band: band.file):
            raster, indices = self._product.rasters[file], [band.index for band in bands]
            transform = self._grid_transforms[file]
            if transform is None:
                parts.append(read_bands(raster, indices, window, self.is_8_bit or self._product.has_valid_zeros))
            else:
                parts.append(_read_warped(raster, indices, transform, window))
        planes, valid = parts[0]
        if len(parts) > 1:
            planes = np.concatenate([part_planes for part_planes, _ in parts])
            for _, part_valid in parts[1:]:
                valid = valid & part_valid
        if self._product.has_valid_zeros:
            valid = valid & compute_valid_mask(list(planes))
        if len(planes) != len(self._channel_indices):
            planes = planes[self._channel_indices]
        return planes.transpose(1, 2, 0), valid

    def close(self) -> None:
        """Close the product."""
        self._product.close()

    def _fit_normalization(self) -> RadiometricNormalization:
        use_sensor_curves = self.read_options.tones != "noise"
        bands = self._calibrator.bands
        # For example, a cloud probability layer that was selected by its index.
        has_unknown_band = any(band.name for band in self._product.bands) and not all(band.name for band in bands)
        if self.is_8_bit and use_sensor_curves and self._sensor.quantity == "reflectance":
            self._warn_about_linear_levels()
        if self.is_8_bit or has_unknown_band or not (use_sensor_curves or self._grayscale_weights):
            return super()._fit_normalization()
        calibrations, fill_value = self._calibrator.get_declared(), None
        # A provider's own product has no undeclared fill value, and sampling a large one would decode or download much
        # of it. So its calibration is checked against the windows that are read anyway.
        is_provider_product = bool(calibrations and (self._product.metadata or not self._product.is_single_file))
        is_large = self.width * self.height > _MAX_SAMPLED_PRODUCT_PIXELS
        needs_verification = is_provider_product and is_large and not self.read_options.overrides_calibration
        if not needs_verification:
            samples, fill_value = self._sample_blocks()
            calibrations = self._calibrator.resolve(samples)
        if calibrations is None:
            return super()._fit_normalization()
        fill_value = None if is_provider_product else fill_value
        return self._build_normalization(calibrations, fill_value, needs_verification and use_sensor_curves)

    def _warn_about_linear_levels(self) -> None:
        """Warn if 8-bit bands, which are used unchanged, are too dark to have had a transfer function applied."""
        samples = self._sample_blocks()[0]
        if is_conclusive_sample(samples) and has_linear_levels(samples):
            warn_once(
                f"{self.name}: its 8-bit values are used unchanged, but they are as dark as reflectance × 255, in "
                "which ships are missed. If that is their unit, pass --scale 0.00392"
            )

    def _build_normalization(
        self, calibrations: Calibrations, fill_value: float | None = None, needs_verification: bool = False
    ) -> RadiometricNormalization:
        weights, bands = self._grayscale_weights, self._calibrator.bands
        normalization = RadiometricNormalization(None, calibrations, weights, fill_value, needs_verification)
        if self.read_options.tones == "noise":
            return self._fit_stretch(normalization)
        output_bands = bands[:1] if weights else bands
        return replace(normalization, curves=tuple(map(self._sensor.get_transfer_function, output_bands)))

    def _sample_blocks(self) -> tuple[list[np.ndarray], float | None]:
        """Return each channel's (N, 64) valid blocks from all over the scene, and any undeclared fill value."""
        patches, fill_value = self._sample_patches(CALIBRATION_GRID_SIZE)
        return self._sensor.extract_samples(list(patches.values())), fill_value

    def _verify_normalization(self, values: np.ndarray, valid: np.ndarray) -> RadiometricNormalization:
        """Check a window. Only if it is implausible, sample the whole scene to accept, correct or reject it."""
        calibrator, declared = self._calibrator, self.normalization.calibrations
        assert declared
        grid = np.ix_(*map(_select_block_indices, valid.shape))
        window_samples = self._sensor.extract_samples([(values[grid], valid[grid])])
        if not is_conclusive_sample(window_samples):
            return self.normalization
        if not calibrator.find_implausibility(window_samples, declared):
            self._has_accepted_window = True
            return self.normalization
        samples = [np.concatenate(pair) for pair in zip(window_samples, self._sample_blocks()[0], strict=True)]
        calibrations = calibrator.verify(samples, declared)
        if calibrations is not declared and self._has_accepted_window:
            raise ImageryError(
                f"{self.name}: part of it was read with {calibrator.describe(declared)}, but it needs "
                f"{calibrator.describe(calibrations)}; pass these values as {calibrator.option_names}"
            )
        return self._build_normalization(calibrations)


def _select_block_indices(length: int) -> np.ndarray:
    """Return the pixel indices of at most `_WINDOW_GRID_SIZE` evenly spaced 8-pixel blocks along a window's axis."""
    starts = np.linspace(0, length - 8, min(length // 8, _WINDOW_GRID_SIZE)).astype(int)
    return (starts[:, None] + np.arange(8)).ravel()


def _compute_grid_transform(raster: Raster, reference: Raster, product_name: str) -> np.ndarray | None:
    """Return the (2, 3) affine matrix from `reference` pixels to `raster` pixels, or None if the grids are equal."""
    size, reference_size = np.array([raster.width, raster.height]), np.array([reference.width, reference.height])
    target, source = raster.georeference, reference.georeference
    if source and target:
        is_aligned = raster is reference or has_same_footprint(raster, reference)
    else:
        is_aligned = np.ptp(size / reference_size) <= 2 / reference_size.min()
    if not is_aligned:
        raise ImageryError(
            f"{product_name}: {raster.file.path.name} and {reference.file.path.name} have different footprints"
        )
    if isinstance(source, AffineGeoreference) and isinstance(target, AffineGeoreference) and target.crs == source.crs:
        transform = np.linalg.solve(np.reshape(target.transform, (3, 3)), np.reshape(source.transform, (3, 3)))[:2]
    else:
        transform = np.column_stack([np.diag(size / reference_size), [0, 0]])
    if (size == reference_size).all() and np.allclose(transform, np.eye(2, 3), atol=1e-3):
        return None
    return transform


def _read_warped(
    raster: Raster, indices: list[int], transform: np.ndarray, window: Window
) -> tuple[np.ndarray, np.ndarray]:
    """Return bilinearly interpolated (C, H, W) values, and an (H, W) mask of those whose inputs are all valid."""
    linear, translation = transform[:, :2], transform[:, 2]
    corners = (np.array([[0, 0], [1, 0], [0, 1], [1, 1]]) * window[2:] + window[:2]) @ linear.T + translation
    size = np.array([raster.width, raster.height])
    start = np.floor(corners.min(axis=0) - 1).clip(0, size - 1).astype(int)
    stop = np.ceil(corners.max(axis=0) + 1).clip(start + 1, size).astype(int)
    planes, valid = read_bands(raster, indices, Window(*start.tolist(), *(stop - start).tolist()), is_8_bit=False)
    # OpenCV's coordinates refer to pixel centers.
    window_to_source = np.column_stack([linear, corners[0] + linear.sum(axis=1) / 2 - 0.5 - start])

    def warp_plane(plane: np.ndarray) -> np.ndarray:
        if plane.dtype not in (np.uint8, np.uint16, np.int16):
            plane = plane.astype(np.float32)
        flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        return cv2.warpAffine(plane, window_to_source, window[2:], flags=flags, borderMode=cv2.BORDER_REPLICATE)

    if valid.all():
        valid = np.ones((window.height, window.width), dtype=bool)
    else:
        valid = warp_plane(valid.view(np.uint8) * np.uint8(255)) == 255
    return np.stack([warp_plane(plane) for plane in planes]), valid
