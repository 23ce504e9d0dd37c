"""The GeoPackage, KMZ or GeoJSON file of a `kcpnet detect` run, whose ships label the searched areas of its scenes."""

import json
import statistics
import zipfile
from collections import defaultdict
from pathlib import Path
from typing import Any

import shapely

from ...imagery.geo.vector_files import parse_kml_polygon
from ...imagery.images import open_scene
from ...imagery.io.storage import list_archive
from ...imagery.reading import Reading
from ...utils.export_formats import SEARCHED_AREAS_LAYER, SHIPS_LAYER
from .detection_results import find_local_scene, project_labeled_area
from .geojson import assign_class_names, is_run_geojson, parse_features
from .labels import ImageRecord, ParsedDataset
from .text import read_label_json

RUN_FILE_SUFFIXES = (".gpkg", ".kmz", ".geojson")

_Feature = dict[str, Any]  # As in GeoJSON, in WGS84.


def _make_feature(properties: dict[str, Any], geometry: shapely.Geometry | None) -> _Feature:
    return {"properties": properties, "geometry": json.loads(shapely.to_geojson(geometry)) if geometry else None}


def _read_geopackage_layer(path: Path, layer: str) -> list[_Feature]:
    import pyogrio.raw  # noqa: PLC0415 - It loads a second GDAL.

    with path.open("rb") as file:  # GDAL selects a driver by content, and some drivers follow references.
        if file.read(16) != b"SQLite format 3\0":
            raise ValueError("is not a GeoPackage")
    try:
        info, _, geometries, columns = pyogrio.raw.read(
            path.absolute(), layer, columns=["image", "class"], force_2d=True
        )
    except RuntimeError as error:
        raise ValueError(f"cannot read the layer {layer}: {error}") from None
    if info["crs"] != "EPSG:4326":
        raise ValueError(f"the layer {layer} must be in EPSG:4326, not {info['crs']}")
    return [
        _make_feature(dict(zip(info["fields"], values, strict=True)), geometry)
        for geometry, *values in zip(shapely.from_wkb(geometries), *columns, strict=True)
    ]


def _read_kmz_layer(path: Path, layer: str) -> list[_Feature]:
    members = [file for file in list_archive(path) if file.path.suffix == ".kml"] if zipfile.is_zipfile(path) else []
    layer_elements = [
        each for file in members for each in file.read_xml().iter("{*}Folder") if each.findtext("{*}name") == layer
    ]
    if len(layer_elements) != 1:
        raise ValueError(f"must contain one KML Folder named {layer}, but contains {len(layer_elements)}")
    return [
        _make_feature(
            {data.get("name"): data.findtext("{*}value") for data in placemark.iter("{*}Data")},
            shapely.MultiPolygon(list(map(parse_kml_polygon, placemark.iter("{*}Polygon")))),
        )
        for placemark in layer_elements[0].iter("{*}Placemark")
    ]


def _read_geojson_layer(path: Path, layer: str) -> list[_Feature]:
    if not is_run_geojson(path):
        raise ValueError("was not written by `--export geojson`; pass its directory as the dataset")
    return read_label_json(path)["features" if layer == SHIPS_LAYER else layer]


def _group_ships(ships: list[_Feature], areas: dict[str, shapely.Geometry]) -> dict[str, list[_Feature]]:
    """Group `ships` by their `image`. One that was drawn without it belongs to the only area that it intersects."""
    groups = defaultdict(list)
    for number, ship in enumerate(ships, 1):
        if not ship["geometry"]:
            continue
        if not (image := (ship["properties"] or {}).get("image")):
            polygon = shapely.geometry.shape(ship["geometry"])
            images = [image for image, area in areas.items() if area.intersects(polygon)]
            if len(images) != 1:
                raise ValueError(f"ship {number} is in {len(images)} searched areas, so it needs an `image` value")
            (image,) = images
        if image not in areas:
            raise ValueError(f"ship {number} has the `image` {image!r}, which is not in {SEARCHED_AREAS_LAYER}")
        groups[image].append(ship)
    return groups


def read_run_layers(path: Path, read_options: Reading, gsd: float) -> ParsedDataset:
    """Read a run's file, which may have been corrected in a GIS. Only searched, georeferenced scenes are included.

    Args:
        path: a file with one of `RUN_FILE_SUFFIXES`.
        read_options: how to open the scenes.
        gsd: the meters per pixel to resample the scenes to. 0 selects the median GSD of the scenes.
    """
    read_layer = {".gpkg": _read_geopackage_layer, ".kmz": _read_kmz_layer}.get(
        path.suffix.lower(), _read_geojson_layer
    )
    parsed, properties_by_image, scene_gsds = ParsedDataset(), {}, []
    with parsed.capture_errors(path):
        features = read_layer(path, SEARCHED_AREAS_LAYER)
        areas = {each["properties"]["image"]: shapely.geometry.shape(each["geometry"]) for each in features}
        if not areas or len(areas) < len(features):
            raise ValueError(f"{SEARCHED_AREAS_LAYER} must list one or more scenes, each with a different `image`")
        ships = _group_ships(read_layer(path, SHIPS_LAYER), areas)
        for reference, area in areas.items():
            if not (scene_path := find_local_scene(reference, path)):
                raise ValueError(f"its scene {reference} is not a local file")
            with open_scene(scene_path, read_options) as scene:
                if not (scene.georeference and scene.gsd):
                    raise ValueError(f"{scene_path} is not georeferenced")
                image = ImageRecord(scene_path, path)
                properties_by_image[image] = parse_features(
                    {"features": ships[reference]}, image, scene.georeference, parsed
                )
                image.labeled_area = project_labeled_area(
                    area, scene.georeference, [each.xyxy for each in image.labels]
                )
                scene_gsds.append(min(scene.gsd))
            parsed.add_image(image, None)
        assign_class_names(properties_by_image, None, parsed)
        parsed.gsd = gsd or round(statistics.median_low(scene_gsds), 3)
    return parsed
