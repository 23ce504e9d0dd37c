"""Classifying files by name, with the patterns that the sensors declare."""

import re
from dataclasses import dataclass, fields
from functools import cache
from pathlib import Path, PurePath

from ...errors import ImageryError
from ..sensors import get_sensors

RASTER_SUFFIXES = (".tif", ".tiff", ".jp2")
DIMAP_SUFFIX = ".dim"  # The header of SNAP's BEAM-DIMAP format, whose bands are in a .data directory.
NO_MATCH = "(?!)"  # A regular expression that never matches.
# Layers of any provider that are never scenes. They end the stem, so wind_speed_port.tif remains a scene.
_ANCILLARY_NAME_REGEX = (
    r"(?<![a-z0-9])(data_?mask|fmask|udm2?|bathymetry|owi(mask|wind[a-z]+)|wind_?(speed|direction|quality)"
    r"|(local_?|projected_?local_?)?incidence(_?angle)?|inc_angle|(inc|ls)_map|layover(_?shadow)?(_?mask)?|dem"
    r"|shadow_?mask|scattering_?area|(sun|view)_?(azimuth|zenith)_?(angles?|mean)?)(_clip|(?P<raw>_\(raw\)))?$"
)


@dataclass(frozen=True)
class FilePatterns:
    """Regular expressions for the file and directory names of a sensor's products. Each is optional.

    Band files whose names differ only in the band label are grouped into a product without any pattern. A provider's
    own packaging needs `directory_metadata` and `data_directory` if each product has its own directory tree, or
    `file_prefix` and `metadata_suffix` if its files share a name prefix.

    Attributes:
        product_prefix: the start of a product's name, by which its archive is recognized without being opened.
        file_prefix: the start of the provider's band, mask and preview file names, which identifies the acquisition.
        band_code: the start of an unambiguous band label. It takes precedence over words such as "red" in a file name.
        band_prefix: text directly before the band label that the product's metadata file name lacks.
        band_suffix: text after the band label that differs between the bands of one product.
        non_band_text: text that contains no band label although it seems to, such as a product's polarization pair.
        generic_name: the whole name, less the band label, of band files that are named alike in every product. The
            results of such a product are named after its directory.
        ancillary_name: text anywhere in the stem of a layer that is never a scene, such as a mask or an angle.
        rendering_name: text anywhere in the stem of an image that is rendered for display, such as true color. It is
            a scene if the user names it, or if no band file with the same `file_prefix` accompanies it.
        mask_prefix: the start of a file name that always denotes a quality mask.
        mask_layer: a word after `file_prefix` that denotes a quality mask.
        preview_layer: a word after `file_prefix` that denotes a preview image.
        ancillary_layer: a word that denotes any other raster of a product that has `metadata_suffix`.
        layer_affix: text to ignore in the name of a mask or preview that lacks `file_prefix`.
        metadata_suffix: the end of a metadata file's name. The rest of the name is the prefix of the product's files.
        sidecar_metadata: the name of a metadata file that describes the band files next to it.
        directory_metadata: the name of a metadata file in a product's root directory.
        directory_suffix: the suffix of a product's root directory.
        data_directory: the child of a product's root directory that contains the rasters.
        resolution_directory: a directory that holds only the bands of one resolution.
        mask_directory: a directory next to the band files that holds their masks.
        metadata_directory: a directory whose files are needed as metadata when they are assets of a STAC item.
    """

    product_prefix: str = NO_MATCH
    file_prefix: str = NO_MATCH
    band_code: str = NO_MATCH
    band_prefix: str = NO_MATCH
    band_suffix: str = NO_MATCH
    non_band_text: str = NO_MATCH
    generic_name: str = NO_MATCH
    ancillary_name: str = NO_MATCH
    rendering_name: str = NO_MATCH
    mask_prefix: str = NO_MATCH
    mask_layer: str = NO_MATCH
    preview_layer: str = NO_MATCH
    ancillary_layer: str = NO_MATCH
    layer_affix: str = NO_MATCH
    metadata_suffix: str = NO_MATCH
    sidecar_metadata: str = NO_MATCH
    directory_metadata: str = NO_MATCH
    directory_suffix: str = NO_MATCH
    data_directory: str = NO_MATCH
    resolution_directory: str = NO_MATCH
    mask_directory: str = NO_MATCH
    metadata_directory: str = NO_MATCH


@cache
def get_file_patterns() -> FilePatterns:
    """Return the union of all sensors' patterns, because files are classified before their sensor is known."""
    declared = [sensor.file_patterns for sensor in get_sensors().values()]
    unions = {field.name: "|".join(getattr(each, field.name) for each in declared) for field in fields(FilePatterns)}
    return FilePatterns(**{name: f"(?:{regex})" for name, regex in unions.items()})


def has_word(text: str, regex: str) -> bool:
    """Return whether `text` contains a case-insensitive match of `regex` with no letter or digit next to it."""
    return bool(re.search(rf"(?<![a-z0-9])({regex})(?![a-z0-9])", text, re.I))


def _is_provider_layer(path: PurePath, layer_regex: str) -> bool:
    """Return whether the file name is a provider's prefix followed by a word that matches `layer_regex`."""
    prefix = re.match(get_file_patterns().file_prefix, path.name, re.I)
    return prefix is not None and has_word(path.stem[prefix.end() :], layer_regex)


def is_quality_mask(path: PurePath) -> bool:
    """Return whether `path` is named like a quality mask or another ancillary layer, which is never a scene."""
    patterns = get_file_patterns()
    if re.search(patterns.ancillary_name, path.stem, re.I):
        return True
    layer = re.search(_ANCILLARY_NAME_REGEX, path.stem, re.I) if has_raster_suffix(path) else None
    # A stack such as VV_VH_incidence.tif holds bands too, but a raw export of the Copernicus Browser holds one layer.
    if layer and (layer["raw"] or not find_band_labels(path)):
        return True
    return bool(re.match(patterns.mask_prefix, path.name)) or _is_provider_layer(path, patterns.mask_layer)


def is_preview(path: PurePath) -> bool:
    """Return whether `path` is named like a product's preview image."""
    return _is_provider_layer(path, get_file_patterns().preview_layer)


def is_rendering(path: PurePath) -> bool:
    """Return whether `path` is named like an image that a provider renders for display, such as true color."""
    return bool(re.search(get_file_patterns().rendering_name, path.stem, re.I))


def is_never_scene(path: PurePath) -> bool:
    """Return whether `path` is named like an ancillary layer, or like a preview that is not a full-size rendering."""
    return is_quality_mask(path) or (is_preview(path) and not is_rendering(path))


def is_product_metadata(path: PurePath) -> bool:
    """Return whether `path` is named like the main metadata file of a product."""
    patterns = get_file_patterns()
    return bool(re.fullmatch(f"{patterns.directory_metadata}|.*{patterns.metadata_suffix}", path.name, re.I))


def check_not_dimap(path: PurePath) -> None:
    """Raise `ImageryError` if `path` is the header, the data directory or a band of a BEAM-DIMAP product."""
    is_band = path.suffix in (".img", ".hdr") and path.parent.suffix == ".data"
    is_data_directory = path.suffix == ".data" and any(Path(path).glob("*.img"))
    if path.suffix.lower() == DIMAP_SUFFIX or is_band or is_data_directory:
        raise ImageryError(f"{path}: SNAP's BEAM-DIMAP format is not supported; export the product as GeoTIFF")


def has_raster_suffix(path: PurePath) -> bool:
    """Return whether `path` has the suffix of a TIFF or JPEG 2000 file."""
    return path.suffix.lower() in RASTER_SUFFIXES


def is_band_label(label: str) -> bool:
    """Return whether `label` denotes a band of any sensor."""
    return any(sensor.parse_band_label(label) for sensor in get_sensors().values())


def find_band_labels(path: PurePath) -> list[re.Match[str]]:
    """Return the matches in `path.stem` of the words that denote bands."""
    stem = re.sub(get_file_patterns().non_band_text, lambda match: " " * len(match[0]), path.stem, flags=re.I)
    labels = [word for word in re.finditer(r"[A-Za-z0-9]+", stem) if is_band_label(word[0])]
    # In red_sea_B04.tif, "red" is not a band.
    return [label for label in labels if re.match(get_file_patterns().band_code, label[0], re.I)] or labels


def is_band_file(path: PurePath) -> bool:
    """Return whether `path` is named like a raster that holds exactly one band of a product."""
    has_one_label = has_raster_suffix(path) and len(find_band_labels(path)) == 1
    return has_one_label and not is_quality_mask(path) and not is_rendering(path)


def get_band_directory(path: PurePath) -> PurePath:
    """Return the directory of a band file, or its parent if each resolution has its own directory."""
    if re.fullmatch(get_file_patterns().resolution_directory, path.parent.name):
        return path.parent.parent
    return path.parent
