"""GeoJSON parsing, for annotation files, water masks and areas of interest alike."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from .georeference import WGS84


def get_features(content: dict[str, Any]) -> list[dict[str, Any]]:
    """Return the features of a parsed FeatureCollection, Feature or bare geometry. An entry may be None."""
    if "features" in content:
        return content["features"] or []
    return [content if content["type"] == "Feature" else {"geometry": content}]


def iter_polygons(feature: dict[str, Any] | None, *, strict: bool = False) -> Iterator[list[np.ndarray]]:
    """Yield each non-empty polygon of a feature as its float64 (K, 2) rings, the exterior ring first.

    Args:
        feature: an entry of `get_features`.
        strict: whether points and lines raise ValueError. Otherwise they are skipped.
    """
    geometry = feature.get("geometry") if feature else None
    if not geometry:
        return
    geometry_type = geometry["type"].lower()
    if geometry_type == "geometrycollection":
        for part in geometry["geometries"]:
            yield from iter_polygons({"geometry": part}, strict=strict)
    elif geometry_type in ("polygon", "multipolygon"):
        for rings in [geometry["coordinates"]] if geometry_type == "polygon" else geometry["coordinates"] or []:
            if rings and rings[0]:
                yield [np.array([(point[0], point[1]) for point in ring], dtype=np.float64) for ring in rings if ring]
    elif strict and geometry["coordinates"]:
        raise ValueError(f"a {geometry['type']} is not a polygon")


def iter_points(feature: dict[str, Any] | None) -> Iterator[list[float]]:
    """Yield the x and y of each point of an entry of `get_features`."""
    geometry = (feature or {}).get("geometry") or {}
    for part in geometry.get("geometries", ()):
        yield from iter_points({"geometry": part})
    geometry_type, coordinates = geometry.get("type", "").lower(), geometry.get("coordinates")
    if coordinates and geometry_type in ("point", "multipoint"):
        yield from (point[:2] for point in ([coordinates] if geometry_type == "point" else coordinates))


def get_geojson_crs(content: dict[str, Any]) -> str:
    """Return the CRS in the legacy `crs` member, or WGS84. Only EPSG codes are accepted, as GDAL would fetch a URL."""
    if not content.get("crs"):
        return WGS84
    properties = content["crs"]["properties"]
    name = str(properties.get("name") or properties["code"])
    if name.upper().endswith("CRS84"):
        return WGS84
    match = re.fullmatch(r"(?:.*EPSG.*[:/])?(\d+)", name, re.I)
    if not match:
        raise ValueError(f"its crs must be an EPSG code, not {name!r}")
    return f"EPSG:{int(match[1])}"
