"""The metadata of an exported file, which states how to compute its input from a sensor's values."""

from typing import Any

from ..imagery.radiometry.normalization import DARK_LEVEL
from ..imagery.sensors import get_sensors
from ..imagery.sensors.base import Sensor
from ..inference.loaded_model import LoadedModel

_QUANTITIES = {
    "reflectance": "reflectance, from 0 to 1",
    "backscatter": "backscatter amplitude, which is sqrt(linear sigma0) or 10 ** (dB / 20)",
}
_LUMA_WEIGHTS = (0.299, 0.587, 0.114)  # Those of `convert_format`.


def build_metadata(model: LoadedModel) -> dict[str, Any]:
    """Return the JSON-serializable values that describe the input and the outputs of any graph of `model`."""
    config, sensors = model.preprocessing, get_sensors()
    sensor = sensors.get(model.training_sensor or model.options.sensor or model.name)
    bands = list(model.read_options.bands or (sensor.default_bands if sensor else ()))
    if sensor:
        bands = [(isinstance(band, str) and sensor.parse_band_label(band)) or band for band in bands]
    metadata = {
        "class_names": model.class_names,
        "score_threshold": model.score_threshold,
        "gsd": model.gsd,
        "scale": config.scale,
        "sensor": sensor.name if sensor else None,
        "bands": bands,
        "normalization": _describe_normalization(model, sensor, bands),
    }
    if config.dehaze:
        resizing = {"scale": config.scale, "shortest_edge": config.min_size, "longest_edge": config.max_size}
        metadata["preparation"] = resizing | {"defog": True}
    return metadata


def _describe_normalization(model: LoadedModel, sensor: Sensor | None, bands: list[Any]) -> dict[str, Any]:
    mode = model.preprocessing.normalization
    if sensor and mode != "noise" and (formulas := _build_channel_formulas(model, sensor, bands)):
        return {"quantity": _QUANTITIES[sensor.quantity], "channels": formulas, "nodata_level": DARK_LEVEL}
    note = (
        "The model has no fixed formula. 8-bit images are used unchanged; read any other with "
        f"kcpnet.data.read_image(path, kcpnet.imagery.reading.Reading(bands, {mode!r}))"
    )
    return {"quantity": "8-bit levels", "channels": None, "note": note}


def _build_channel_formulas(model: LoadedModel, sensor: Sensor, bands: list[Any]) -> list[str] | None:
    """Return an expression in the band names for each input channel, or None if a band has no fixed function."""
    if not all(band in sensor.band_positions and sensor.get_transfer_formula(band) for band in bands):
        return None
    operands = bands
    if sensor.grayscale_weights and not model.read_options.bands:
        operands = [f"({_format_weighted_sum(sensor.grayscale_weights, bands)})"]
    formulas = [
        _format_rounding(str(sensor.get_transfer_formula(band)).format(x=operand))
        for band, operand in zip(bands, operands, strict=False)
    ]
    config = model.preprocessing
    if config.image_format == "L" and len(formulas) == len(_LUMA_WEIGHTS):
        return [_format_rounding(_format_weighted_sum(_LUMA_WEIGHTS, formulas))]
    return formulas * config.channel_count if len(formulas) == 1 else formulas


def _format_weighted_sum(weights: tuple[float, ...], terms: list[str]) -> str:
    return " + ".join(f"{weight} * {term}" for weight, term in zip(weights, terms, strict=True))


def _format_rounding(expression: str) -> str:
    return f"clip(floor({expression} + 0.5), 0, 255)"
