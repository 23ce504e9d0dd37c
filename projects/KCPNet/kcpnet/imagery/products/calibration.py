"""Choosing the calibration of a product's bands: declared, estimated, corrected or given by options."""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, replace

import numpy as np

from ...errors import ImageryError
from ..provenance import get_unit_name
from ..radiometry.normalization import Calibration, CalibrationUnit
from ..radiometry.plausibility import Implausibility, find_implausibility, find_repeated_offset, is_conclusive_sample
from ..radiometry.reflectance import find_empty_band, find_scale_error
from ..reading import Reading
from ..sensors.base import Sensor, warn_once
from .product import Band, Product

Calibrations = tuple[Calibration, ...]

_CALIBRATION_UNITS: dict[str, CalibrationUnit] = {"amplitude": "linear", "power": "power", "decibels": "decibels"}


@dataclass(frozen=True)
class Calibrator:
    """Resolves and checks calibrations. `samples` are each band's (N, 64) stored values of N valid 8×8 blocks.

    Attributes:
        product: the open product.
        sensor: the product's sensor.
        bands: the band of each channel.
        read_options: may override the scale, the offset and the unit.
    """

    product: Product
    sensor: Sensor
    bands: Sequence[Band]
    read_options: Reading

    def get_declared(self) -> Calibrations | None:
        """Return the calibrations from metadata and tags, or None if a band has none."""
        declared = tuple(band.calibration for band in self.bands if band.calibration)
        return declared if len(declared) == len(self.bands) else None

    def resolve(self, samples: Sequence[np.ndarray]) -> Calibrations | None:
        """Return checked calibrations, or None if they are unknown. Raises as `verify`."""
        calibrations = self.get_declared()
        if self.read_options.scale is not None:
            calibrations = self._apply_scale_option(samples)
        elif calibrations is None and (estimates := self._estimate(samples)):
            calibrations = tuple(
                band.calibration or self._attribute_estimate(band, estimate)
                for band, estimate in zip(self.bands, estimates, strict=True)
            )
        if calibrations and self.read_options.overrides_calibration:
            calibrations = tuple(map(self._apply_offset_and_unit_options, self.bands, calibrations))
        if calibrations:
            calibrations = self.verify(samples, calibrations)
            self._warn_about_reflectance(samples, calibrations)
        return calibrations

    def verify(self, samples: Sequence[np.ndarray], calibrations: Calibrations) -> Calibrations:
        """Return `calibrations`, or corrected ones with a warning if they are implausible for an unambiguous cause.

        Raises:
            ImageryError: if the values are implausible, no correction applies, and no option gave the calibration.
        """
        implausibility = self.find_implausibility(samples, calibrations)
        if not implausibility:
            return calibrations
        message = f"{self.product.name}: with {self.describe(calibrations)}, {implausibility.description}"
        if self.read_options.overrides_calibration:
            warn_once(f"{message}; ships may be missed")
            return calibrations
        if correction := self._find_correction(samples, calibrations):
            cause, corrected = correction
            warn_once(f"{message}. {cause}, so it is read with {self.describe(corrected)}")
            return corrected
        message += f". Check the file, or pass {self.option_names}, where value = stored value × scale + offset"
        if implausibility.is_conclusive:
            raise ImageryError(message)
        warn_once(message)
        return calibrations

    def find_implausibility(self, samples: Sequence[np.ndarray], calibrations: Calibrations) -> Implausibility | None:
        """Return the first symptom of a wrong calibration. A rendering is exempt, as it is clipped by design."""
        if self.product.is_rendering or not len(samples[0]):
            return None
        return find_implausibility(samples, calibrations, self.sensor.quantity)

    @property
    def option_names(self) -> str:
        """The options that override this sensor's calibration, for messages."""
        return "--scale, --offset and --unit" if self.sensor.quantity == "backscatter" else "--scale and --offset"

    def describe(self, calibrations: Calibrations) -> str:
        """Return the distinct scales, offsets, units and sources of `calibrations`, for messages."""
        descriptions = (
            f"scale {each.mean_gain:g} and offset {each.offset:g} "
            f"(unit: {get_unit_name(each, self.sensor.quantity)}, source: {each.source})"
            for each in calibrations
        )
        return " or ".join(dict.fromkeys(descriptions))

    def _warn_about_reflectance(self, samples: Sequence[np.ndarray], calibrations: Calibrations) -> None:
        """Warn if a band is empty where the others have data, or if an estimated scale appears to be wrong."""
        if self.sensor.quantity != "reflectance" or self.product.is_rendering or not is_conclusive_sample(samples):
            return
        if (index := find_empty_band(samples, calibrations)) is not None:
            warn_once(
                f"{self.product.name}: band {self.bands[index].name or self.bands[index].index} is zero where the "
                "others have data, so ships are missed there. Export it again, or select other bands with --bands"
            )
        wavelengths = [self.sensor.band_positions.get(band.name or "", 0) for band in self.bands]
        is_estimate = all(each.source == "estimate" for each in calibrations)
        if is_estimate and (symptom := find_scale_error(samples, calibrations, wavelengths)):
            warn_once(
                f"{self.product.name}: with {self.describe(calibrations)}, {symptom}. If so, ships are missed; "
                "pass --scale, where reflectance = stored value × scale"
            )

    def _estimate(self, samples: Sequence[np.ndarray]) -> Calibrations | None:
        estimates = self.sensor.estimate_calibrations(self.product, self.bands, samples) if len(samples[0]) else None
        return tuple(replace(each, source="estimate") for each in estimates) if estimates else None

    def _attribute_estimate(self, band: Band, estimate: Calibration) -> Calibration:
        """Record whether a sensor's estimate applied the band's scale tags, or discarded them as stale."""
        scale, offset = self.product.get_raster(band).scales[band.index - 1] or (1, 0)
        if scale == 1 or estimate.mean_gain not in (1, scale):
            return estimate
        if estimate.mean_gain == scale:
            return replace(estimate, source="tags")
        corrected = replace(estimate, source="corrected")
        warn_once(
            f"{self.product.name}: its tags declare scale {scale:g} and offset {offset:g}, but the values have already "
            f"been scaled, so it is read with {self.describe((corrected,))}"
        )
        return corrected

    def _estimate_without_tags(self, samples: Sequence[np.ndarray]) -> Calibrations | None:
        """Estimate the calibrations as if neither the rasters nor a STAC item declared a scale or an offset."""
        rasters = {file: copy(raster) for file, raster in self.product.rasters.items()}
        for raster in rasters.values():
            raster.scales = [None] * raster.band_count
        bands = [
            replace(band, calibration=None, stac_fields={k: v for k, v in band.stac_fields.items() if k == "unit"})
            for band in self.bands
        ]
        return replace(self, product=replace(self.product, rasters=rasters), bands=bands)._estimate(samples)

    def _find_correction(
        self, samples: Sequence[np.ndarray], calibrations: Calibrations
    ) -> tuple[str, Calibrations] | None:
        """Return the cause of implausible values and the calibrations that remove it, or None if it is ambiguous."""
        estimates = self._estimate_without_tags(samples)
        if estimates is None:
            return None
        if np.allclose([each.mean_gain for each in estimates], [each.mean_gain for each in calibrations], atol=0):
            candidates = [("The offset has already been applied", estimates)]
        elif all(sample.dtype.kind == "f" for sample in samples):
            candidates = [("The values have already been scaled", estimates)]
        else:  # Integers that contradict their declared scale could be on any other.
            return None
        can_shift = self.sensor.quantity == "reflectance" and is_conclusive_sample(samples)
        if can_shift and (offset := find_repeated_offset(samples, estimates)):
            shifted = tuple(replace(each, offset=each.offset + offset) for each in estimates)
            candidates.append((f"The offset of {-offset:g} has been applied twice", shifted))
        for cause, candidate in candidates:
            if not self.find_implausibility(samples, candidate):
                return cause, tuple(replace(each, source="corrected") for each in candidate)
        return None

    def _apply_scale_option(self, samples: Sequence[np.ndarray]) -> Calibrations:
        """Return calibrations with the options' scale and offset, and the radar unit that the scaled values suggest."""
        calibration = Calibration(self.read_options.scale or 1.0, self.read_options.offset or 0.0)
        needs_unit = self.sensor.quantity == "backscatter" and not self.read_options.unit
        if needs_unit and (estimates := self._estimate_without_tags([calibration(sample, 0) for sample in samples])):
            return tuple(replace(calibration, unit=each.unit) for each in estimates)
        return (calibration,) * len(self.bands)

    def _apply_offset_and_unit_options(self, band: Band, calibration: Calibration) -> Calibration:
        options = self.read_options
        if options.unit and options.unit != get_unit_name(calibration, self.sensor.quantity):
            if options.scale is None:  # A scale that was inferred for another unit does not apply.
                calibration = Calibration(*self.product.get_raster(band).scales[band.index - 1] or ())
            calibration = replace(calibration, unit=_CALIBRATION_UNITS[options.unit])
        offset = calibration.offset if options.offset is None else options.offset
        return replace(calibration, offset=offset, source="option")
