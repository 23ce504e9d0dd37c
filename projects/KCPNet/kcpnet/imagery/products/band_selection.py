"""Naming a product's bands and selecting those that become a scene's channels."""

from collections.abc import Sequence

from ...errors import ImageryError
from ..reading import Reading
from ..scene import select_band_indices
from ..sensors.base import Sensor, warn_once
from .identification import Identification
from .product import Band, Product


def check_hinted_bands(product: Product, identification: Identification, read_options: Reading) -> bool:
    """Check that the bands of a single file can be named although only a hint, such as its name, gives the sensor.

    Returns:
        Whether the sensor can calibrate the file. Otherwise its bands are selected by position, as in a plain image.

    Raises:
        ImageryError: if a model needs named bands, and the file's bands cannot be named.
    """
    sensor, bands = identification.sensor, product.bands
    requested_names = [band for band in read_options.bands if isinstance(band, str)]
    if any(sensor.parse_band_label(band.label) for band in bands):
        return True
    if read_options.bands and not requested_names:
        return False
    if len(requested_names) == len(bands) and not read_options.allow_band_substitution:
        return True
    evidence = f"{product.name}: {identification.hint!r} suggests {sensor.display_name}"
    names = sensor.infer_band_names(product.get_raster(bands[0]))
    if names and not sensor.has_interchangeable_bands:
        warn_once(
            f"{evidence}, so its {len(bands)} unnamed bands are assumed to be {','.join(filter(None, names))}; "
            f"confirm this with --sensor {sensor.name}, or select bands by index with --bands"
        )
    if not names and len(bands) > 1 and (requested_names or sensor.quantity == "backscatter"):
        needed_bands = ",".join(requested_names or sensor.default_bands)
        raise ImageryError(
            f"{evidence}, but its {len(bands)} bands have no {sensor.display_name} names. Pass --sensor {sensor.name} "
            f"and --bands with their names or with the indices of {needed_bands}, or else --weights"
        )
    if not names and not requested_names and len(bands) > 1:
        warn_once(
            f"{evidence}, but its {len(bands)} bands have no {sensor.display_name} names, so it is not calibrated. "
            f"Pass --sensor {sensor.name} and --bands with their names"
        )
    # A single band fills every channel, so it can be calibrated without a name.
    return bool(names or requested_names)


def assign_band_names(product: Product, sensor: Sensor, read_options: Reading) -> None:
    """Set the `name` of each band of `product` from its label or, in an unlabeled file, from its position."""
    bands = product.bands
    names: Sequence[str | None] = [sensor.parse_band_label(band.label) for band in bands]
    if not any(names) and product.is_single_file:
        requested = [sensor.parse_band_label(band) if isinstance(band, str) else None for band in read_options.bands]
        if len(requested) == len(bands) and all(requested):
            names = requested
        else:
            names = sensor.infer_band_names(product.get_raster(bands[0])) or names
    for band, name in zip(bands, names, strict=False):
        band.name = name


def select_bands(product: Product, sensor: Sensor, read_options: Reading) -> tuple[list[Band], bool]:
    """Select the bands that `read_options` requests.

    Args:
        product: a product whose bands have been named by `assign_band_names`.
        sensor: the product's sensor.
        read_options: the requested bands, and whether they may be substituted.

    Returns:
        One band per channel, and whether these are the sensor's default bands.

    Raises:
        ImageryError: if a requested band is unknown or missing and may not be substituted.
    """
    requested = read_options.bands
    if product.is_rendering and (not requested or read_options.allow_band_substitution):
        return product.bands, len(product.bands) == len(sensor.default_bands)
    if product.is_single_file:
        if _is_selected_by_index(product, sensor, read_options):
            indices = select_band_indices(len(product.bands), False, read_options, product.name)
            return [product.bands[index - 1] for index in indices], False
    elif read_options.allow_band_substitution and any(isinstance(band, int) for band in requested):
        warn_once(
            f"{product.name}: the model's band indices refer to its training files, so bands "
            f"{','.join(sensor.default_bands)} are used; select others with --bands"
        )
        requested = ()
    names = [_resolve_band_name(product, sensor, band) for band in requested]
    if not all(names) and not read_options.allow_band_substitution:
        unknown = requested[names.index(None)]
        raise ImageryError(f"{product.name}: --bands {unknown} is not one of {', '.join(sensor.band_positions)}")
    # A model for another sensor gets this sensor's default bands.
    is_default = not names or not all(names)
    # A complete product that lacks a band is damaged, and a substitute would change its fused grayscale image.
    is_fused_product = bool(sensor.grayscale_weights and product.metadata)
    allow_substitution = (read_options.allow_band_substitution or is_default) and not is_fused_product
    selected_names = sensor.default_bands if is_default else names
    return [_find_band(product, sensor, name, allow_substitution) for name in selected_names if name], is_default


def _is_selected_by_index(product: Product, sensor: Sensor, read_options: Reading) -> bool:
    """Return whether the bands of a single-file product are selected by position, as in a plain image."""
    names = {band.name for band in product.bands if band.name}
    if not names:
        return True
    if read_options.bands:
        return all(isinstance(band, int) for band in read_options.bands)
    has_default_bands = sensor.has_interchangeable_bands or names.issuperset(sensor.default_bands)
    # In the "noise" mode, every file with one or three bands is a plain image.
    return len(product.bands) in (1, 3) and (read_options.tones == "noise" or not has_default_bands)


def _resolve_band_name(product: Product, sensor: Sensor, band: int | str) -> str | None:
    """Return the canonical name for a label, a 1-based index in a single file, or a sensor's band number."""
    if isinstance(band, str):
        return sensor.parse_band_label(band)
    if product.is_single_file:
        return product.bands[band - 1].name if band <= len(product.bands) else None
    return sensor.parse_band_label(f"B{band}")


def _find_band(product: Product, sensor: Sensor, name: str, allow_substitution: bool) -> Band:
    """Return the band called `name` or, if it is missing and substitution is allowed, the nearest of its region."""
    available = {band.name: band for band in reversed(product.bands) if band.name}
    if name in available:
        return available[name]
    message = f"{product.name}: lacks band {name}; it has {', '.join(sorted(available)) or 'none'}"
    if not (allow_substitution and available):
        raise ImageryError(message)
    region = sensor.get_spectral_region(name)
    substitutes = [other for other in available if region and sensor.get_spectral_region(other) == region]
    # A band file that the user names is read alone, so it fills every channel.
    if len(product.bands) == 1 and sensor.get_spectral_region(next(iter(available))) != "thermal":
        substitutes = list(available)
    if not substitutes:
        raise ImageryError(
            f"{message}, of which none is in the same spectral region. Add {name}, or select other bands with --bands"
        )
    nearest = min(substitutes, key=lambda other: abs(sensor.band_positions[other] - sensor.band_positions[name]))
    if not sensor.has_interchangeable_bands:
        warn_once(f"{product.name}: lacks band {name}; substituting {nearest}")
    return available[nearest]
