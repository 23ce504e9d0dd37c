"""The vector layers of a run, which the GeoPackage, KMZ and GeoJSON writers share."""

import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import shapely

from ..imagery.geo.wgs84 import from_geojson_multipolygon, project_to_wgs84
from ..inference.measurements import DetectionRecord
from ..structures.rotated_boxes import rotated_boxes_to_corners
from ..utils.export_formats import RUN_GEOJSON_MARKER, SEARCHED_AREAS_LAYER, SHIPS_LAYER
from .run import Run, RunScene
from .schema import DETECTION_COLUMNS, SCENE_COLUMNS, Column, Row

_METERS_PER_DEGREE = 111_195  # On a sphere, which is within 0.6% of the ellipsoid.
_UNKNOWN_SIZE_METERS = 10


class Layer(NamedTuple):
    """A table with one WGS84 MultiPolygon per row, which is None if its position is unknown."""

    columns: Sequence[Column]
    rows: Sequence[Row]
    geometries: Sequence[shapely.Geometry | None]


def build_layers(run: Run) -> dict[str, Layer]:
    """Return the layers by name. They have the rows of RUN.csv, of RUN.scenes.csv, and of its searched scenes."""
    polygons = [polygon for scene in run.scenes for polygon in _read_ship_polygons(run.directory, scene)]
    scene_rows = {scene: scene.to_row() for scene in run.scenes}
    searched_scenes = [scene for scene in run.scenes if scene.searched_area and scene.is_searched]
    return {
        SHIPS_LAYER: Layer(DETECTION_COLUMNS, list(run.iter_detection_rows()), polygons),
        "footprints": Layer(SCENE_COLUMNS, list(scene_rows.values()), [scene.footprint for scene in run.scenes]),
        SEARCHED_AREAS_LAYER: Layer(
            SCENE_COLUMNS,
            [scene_rows[scene] for scene in searched_scenes],
            [scene.searched_area for scene in searched_scenes],
        ),
    }


def _read_ship_polygons(directory: Path, scene: RunScene) -> list[shapely.Geometry | None]:
    """Return the polygon of each detection from NAME.geojson, which the user may have edited or deleted."""
    if not any("longitude" in record for record in scene.detections):
        return [None] * len(scene.detections)
    features, polygons = [], {}
    with suppress(KeyError, OSError, TypeError, ValueError):
        features = list(json.loads((directory / f"{scene.name}.geojson").read_bytes())["features"])
    for feature in features:
        with suppress(KeyError, TypeError, ValueError, shapely.errors.ShapelyError):
            geometry = feature["geometry"]
            if geometry["type"] == "Polygon":
                geometry = {"coordinates": [geometry["coordinates"]]}
            polygons[_get_match_key(feature["properties"])] = from_geojson_multipolygon(geometry)
    return [polygons.get(_get_match_key(record)) or _estimate_polygon(record) for record in scene.detections]


def _get_match_key(record: DetectionRecord) -> tuple:
    """The features of earlier releases have no `id`."""
    return record["score"], record.get("longitude"), record.get("latitude")


def _estimate_polygon(record: DetectionRecord) -> shapely.Geometry | None:
    """Return the rectangle that a record's position, size and heading describe."""
    if not {"longitude", "latitude"} <= record.keys():
        return None
    size = [record.get(key) or _UNKNOWN_SIZE_METERS for key in ("length_m", "beam_m")]
    offsets = rotated_boxes_to_corners(np.array([[0, 0, *size, record.get("heading_deg", 0) - 90]]))[0]
    center = np.array([record["longitude"], record["latitude"]])
    scale = _METERS_PER_DEGREE * np.array([np.cos(np.radians(center[1])), 1])
    return project_to_wgs84(shapely.Polygon(offsets), lambda points: center + points / scale)


def _to_features(layer: Layer) -> list[dict[str, Any]]:
    return [
        {
            "type": "Feature",
            "properties": {column.name: row.get(column.name) for column in layer.columns},
            "geometry": geometry.__geo_interface__ if geometry else None,
        }
        for row, geometry in zip(layer.rows, layer.geometries, strict=True)
    ]


def format_geojson(layers: dict[str, Layer]) -> str:
    """Return a FeatureCollection of the ships. The searched areas are a foreign member, which a GIS ignores."""
    document = {
        "type": "FeatureCollection",
        "generator": RUN_GEOJSON_MARKER,
        "features": _to_features(layers[SHIPS_LAYER]),
        SEARCHED_AREAS_LAYER: _to_features(layers[SEARCHED_AREAS_LAYER]),
    }
    return json.dumps(document, allow_nan=False) + "\n"
