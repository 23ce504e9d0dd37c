"""Parsing Landsat's MTL metadata files, in text, XML or JSON format."""

import json

from ...errors import ImageryError
from ..geo.georeference import AffineGeoreference
from ..io.raster import Raster
from ..io.storage import StoredFile

_UTM_NORTH_EPSG = 32600  # Plus the zone. Southern scenes also use the northern zones, with negative northings.
_ANTARCTIC_STEREOGRAPHIC_EPSG = 3031

MtlGroups = dict[str, dict[str, str]]  # The fields of an MTL file by group name.


def read_mtl_file(file: StoredFile) -> MtlGroups:
    """Parse an MTL file in the format that its suffix denotes."""
    if file.path.suffix.lower() == ".xml":
        return {group.tag: {field.tag: field.text or "" for field in group} for group in file.read_xml()}
    text = file.read_bytes().decode("utf-8-sig", errors="replace")
    if file.path.suffix.lower() != ".json":
        return parse_mtl_text(text)
    try:
        (groups,) = json.loads(text).values()
        return {name: {key: str(value) for key, value in group.items()} for name, group in groups.items()}
    except (AttributeError, RecursionError, ValueError) as error:
        raise ImageryError(f"{file}: is not valid Landsat metadata ({error})") from error


def parse_mtl_text(text: str) -> MtlGroups:
    """Parse the text format, which consists of `KEY = VALUE` lines."""
    groups: MtlGroups = {}
    group: dict[str, str] = {}
    for line in text.splitlines():
        key, _, value = (part.strip().strip('"') for part in line.partition("="))
        if key == "GROUP":
            group = groups.setdefault(value, {})
        group[key] = value
    return groups


def flatten_groups(groups: MtlGroups) -> dict[str, str]:
    """Return the fields of all groups. Of several with the same key, the last is used."""
    return {key: value for group in groups.values() for key, value in group.items()}


def make_mtl_georeference(fields: dict[str, str], raster: Raster, is_panchromatic: bool) -> AffineGeoreference | None:
    """Georeference a band from the product's corners.

    Args:
        fields: the result of `flatten_groups`.
        raster: the band's file.
        is_panchromatic: whether the band is on the 15 m grid.

    Returns:
        The georeference, or None if the fields are incomplete or describe a grid of another size than `raster`, as
        they do for a cropped or resampled copy.
    """
    from rasterio import CRS, Affine  # noqa: PLC0415 (arrays and PNG files are read without rasterio)

    grid = "PANCHROMATIC" if is_panchromatic else "REFLECTIVE"
    try:
        step = float(fields[f"GRID_CELL_SIZE_{grid}"])
        left, top, right, bottom = (
            float(fields[f"CORNER_{corner}_PROJECTION_{axis}_PRODUCT"]) for corner in ("UL", "LR") for axis in "XY"
        )
        # The corner coordinates refer to pixel centers.
        corner_size = round((right - left) / step) + 1, round((top - bottom) / step) + 1
        declared_size = int(fields[f"{grid}_SAMPLES"]), int(fields[f"{grid}_LINES"])
        epsg_code = _get_epsg_code(fields)
        if not epsg_code or not corner_size == declared_size == (raster.width, raster.height):
            return None
        transform = Affine(step, 0, left - step / 2, 0, -step, top + step / 2)
        return AffineGeoreference(CRS.from_epsg(epsg_code), transform, raster.width, raster.height)
    except (ArithmeticError, KeyError, ValueError):
        return None


def _get_epsg_code(fields: dict[str, str]) -> int | None:
    """Return the code of a north-up grid in one of the two projections of USGS scenes, or else None."""
    if fields.get("DATUM", "WGS84") != "WGS84" or fields.get("ORIENTATION", "NORTH_UP") not in ("NORTH_UP", "NUP"):
        return None
    if fields["MAP_PROJECTION"] == "UTM":
        zone = int(fields["UTM_ZONE"])
        return _UTM_NORTH_EPSG + zone if 1 <= zone <= 60 else None
    keys = ("TRUE_SCALE_LAT", "VERTICAL_LON_FROM_POLE")
    is_antarctic = fields["MAP_PROJECTION"] == "PS" and [float(fields[key]) for key in keys] == [-71, 0]
    return _ANTARCTIC_STEREOGRAPHIC_EPSG if is_antarctic else None
