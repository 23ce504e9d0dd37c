"""Reading polygons from GeoJSON, KML, Shapefile, GeoPackage and FlatGeobuf files."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import shapely

from ...errors import ImageryError, wrap_errors
from ..io.storage import ArchivedFile, LocalFile, StoredFile, list_archive
from .geojson import get_features, get_geojson_crs, iter_points, iter_polygons
from .polygons import PolygonSet

# Shapefile, GeoPackage and FlatGeobuf. GDAL gets no other files, because it selects a driver by content and some
# drivers follow references.
_GDAL_SIGNATURES = (b"\0\0\x27\x0a", b"SQLite format 3\0", b"fgb\3fgb\0", b"fgb\3fgb\1")
_KML_TAG_PATTERN = re.compile(rb"<(\w+:)?kml\b")
_LABEL_FIELDS = ("zone", "name", "title", "label")  # The attributes that name a polygon, in order of precedence.


def read_polygons(path: Path, with_points: bool = False) -> PolygonSet:
    """Read the polygons of a vector file. Lines are ignored.

    Args:
        path: a vector file, or a zip archive with one Shapefile or KML file. The format is detected from the content.
        with_points: whether to read points too.

    Raises:
        ImageryError: if the file is damaged or unsupported, or has no polygons or no CRS.
    """
    file = LocalFile(path)
    head, file_format = file.read_head(), file.detect_format()
    with wrap_errors(f"{path} is not a readable vector file", ImageryError):
        if head.startswith(_GDAL_SIGNATURES):
            return _read_gdal_layer(str(path), str(path.absolute()), with_points)
        if file_format == "zip":
            return _read_zip(path, with_points)
        first_character = head.lstrip(b"\xef\xbb\xbf\xff\xfe\0 \t\r\n")[:1]
        # Comments of any length may precede the root element.
        if first_character == b"<" and _KML_TAG_PATTERN.search(file.read_bytes().replace(b"\0", b"")):
            return _read_kml(file, with_points)
        if first_character == b"{":
            return _read_geojson(path, with_points)
    raise ImageryError(f"{path} is not GeoJSON, KML, a Shapefile's .shp, a GeoPackage or FlatGeobuf")


def _find_label(properties: Mapping[str, Any]) -> str | None:
    """Return the first value of `_LABEL_FIELDS`, in any case, that is neither empty nor NaN."""
    values = {key.casefold(): value for key, value in properties.items()}
    labels = (str(values[key]).strip() for key in _LABEL_FIELDS if values.get(key) is not None)
    return next((label for label in labels if label not in ("", "nan")), None)


def _read_geojson(path: Path, with_points: bool) -> PolygonSet:
    content = json.loads(path.read_bytes())
    polygons, labels = [], []
    for feature in get_features(content):
        shapes = [shapely.Polygon(rings[0], rings[1:]) for rings in iter_polygons(feature)]
        for shape in [*shapes, *map(shapely.Point, iter_points(feature) if with_points else ())]:
            polygons.append(shape)
            labels.append(_find_label(feature.get("properties") or {}))
    return PolygonSet.from_geometries(str(path), polygons, get_geojson_crs(content), labels)


def _parse_kml_rings(polygon: Any, boundary_tag: str) -> list[list[list[float]]]:
    """Return the [longitude, latitude] points of each ring or point under the `boundary_tag` elements."""
    rings = []
    for element in polygon.iterfind(f".//{{*}}{boundary_tag}//{{*}}coordinates"):
        points = re.sub(r"\s*,\s*", ",", element.text).split()
        rings.append([[float(value) for value in point.split(",")[:2]] for point in points])
    return rings


def parse_kml_polygon(element: Any) -> shapely.Polygon:
    """Convert a KML `Polygon` element."""
    return shapely.Polygon(
        _parse_kml_rings(element, "outerBoundaryIs")[0], _parse_kml_rings(element, "innerBoundaryIs")
    )


def _find_kml_label(polygon: Any) -> str | None:
    """Return the name of a `Polygon` element's placemark."""
    placemark = next(polygon.iterancestors("{*}Placemark"), None)
    return None if placemark is None else _find_label({"name": placemark.findtext("{*}name")})


def _read_kml(file: StoredFile, with_points: bool) -> PolygonSet:
    root = file.read_xml()
    elements = list(root.iter("{*}Polygon"))
    polygons = list(map(parse_kml_polygon, elements))
    if with_points:
        elements += root.iterfind(".//{*}Point//{*}coordinates")
        polygons += [shapely.Point(point) for (point,) in _parse_kml_rings(root, "Point")]
    return PolygonSet.from_geometries(str(file), polygons, labels=list(map(_find_kml_label, elements)))


def _read_gdal_layer(name: str, gdal_path: str, with_points: bool) -> PolygonSet:
    """Index a file's polygon layer. Features are loaded on demand, because one file may cover all oceans."""
    import pyogrio  # noqa: PLC0415 (it loads a second GDAL, which takes 0.1 s)

    layers = [
        layer
        for layer, geometry_type in pyogrio.list_layers(gdal_path)
        if re.search("Polygon|Unknown|Point" if with_points else "Polygon|Unknown", geometry_type or "")
    ]
    if len(layers) != 1:
        raise ImageryError(f"{name} must contain one polygon layer, but contains {len(layers)}")
    crs = pyogrio.read_info(gdal_path, layers[0])["crs"]
    if not crs:
        raise ImageryError(f"{name} has no CRS; a Shapefile needs its .prj file in the same directory")
    feature_ids, bounds = pyogrio.read_bounds(gdal_path, layers[0])

    def load_geometries(indices: np.ndarray) -> np.ndarray:
        with wrap_errors(f"{name} is damaged", ImageryError):
            return shapely.from_wkb(pyogrio.raw.read(gdal_path, layers[0], columns=[], fids=feature_ids[indices])[2])

    def load_labels() -> list[str | None]:
        with wrap_errors(f"{name} is damaged", ImageryError):
            layer_info, _, _, columns = pyogrio.raw.read(gdal_path, layers[0], read_geometry=False, fids=feature_ids)
        fields = dict(zip(layer_info["fields"], columns, strict=True))
        return [_find_label({key: values[row] for key, values in fields.items()}) for row in range(len(feature_ids))]

    return PolygonSet(name, crs, bounds.T, load_geometries, load_labels)


def _read_zip(path: Path, with_points: bool) -> PolygonSet:
    members = [file for file in list_archive(path) if file.path.suffix.lower() in (".shp", ".kml")]
    if len(members) != 1:
        raise ImageryError(f"{path} must contain one Shapefile or KML file, but contains {len(members)}")
    (member,) = members
    assert isinstance(member, ArchivedFile)
    if member.read_head().startswith(_GDAL_SIGNATURES):
        return _read_gdal_layer(str(path), f"/vsizip/{{{path.resolve()}}}/{member.member}", with_points)
    return _read_kml(member, with_points)
