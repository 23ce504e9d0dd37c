"""The record of how a scene's stored values were read."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import cycle

from .radiometry.normalization import Calibration, CalibrationSource


@dataclass(frozen=True)
class BandCalibration:
    """The conversion `value = stored value × scale + offset` that was applied to one band.

    Attributes:
        band: the band, as in `Provenance.bands`.
        unit: "reflectance", or the "amplitude", "power" or "decibels" of backscatter.
        scale: the factor, averaged over the columns if it comes from a calibration table.
        offset: is added after the scale.
        source: the origin of these values; see `Calibration.source`.
    """

    band: str | int
    unit: str
    scale: float
    offset: float
    source: CalibrationSource


@dataclass(frozen=True)
class Provenance:
    """The bands and the calibration with which a scene is read.

    Attributes:
        bands: the name of each channel's band, or its 1-based index if it has none.
        substitutions: the band that was read in place of each missing band.
        unit: the distinct units in `calibration`, joined by commas. None if the values are not calibrated.
        calibration: one entry per band, or none if the values are 8-bit levels or are stretched.
    """

    bands: list[str | int] = field(default_factory=list)
    substitutions: dict[str, str | int] = field(default_factory=dict)
    unit: str | None = None
    calibration: list[BandCalibration] = field(default_factory=list)


def get_unit_name(calibration: Calibration, quantity: str) -> str:
    """Return the `BandCalibration.unit` of a calibration that gives `quantity`."""
    if calibration.unit != "linear":
        return calibration.unit
    return "amplitude" if quantity == "backscatter" else quantity


def build_provenance(
    bands: Sequence[str | int],
    requested_bands: Sequence[str | int | None],
    calibrations: Sequence[Calibration] = (),
    quantity: str = "reflectance",
) -> Provenance:
    """Describe how a scene is read.

    Args:
        bands: the name or the index of each channel's band.
        requested_bands: the band that was requested for each channel. Only a name can have a substitute.
        calibrations: one calibration per channel, if the values are calibrated.
        quantity: see `Sensor.quantity`.
    """
    substitutions = {
        requested: band
        for requested, band in zip(requested_bands, cycle(bands))
        if isinstance(requested, str) and requested.casefold() != str(band).casefold()
    }
    records = [
        BandCalibration(band, get_unit_name(each, quantity), each.mean_gain, float(each.offset), each.source)
        for band, each in zip(bands, calibrations, strict=False)
    ]
    unit = ",".join(dict.fromkeys(record.unit for record in records))
    return Provenance(list(bands), substitutions, unit or None, records)
