"""The JSON that the report embeds. See preview.py for its view coordinates."""

import math
from typing import Any

import numpy as np
import shapely

from ...inference.measurements import DetectionRecord
from ..run import Run, RunScene
from ..schema import DETECTION_COLUMNS, to_detection_row
from .preview import (
    EARTH_RADIUS_METERS,
    MAX_MERCATOR_LATITUDE,
    get_overview_size,
    limit_overview_url,
    project_to_mercator,
)

MAX_REPORT_DETECTIONS = 50_000  # A file of about 100 MB.

_DEFAULT_GSD_METERS = 10  # For the results of earlier releases, which record none.

JsonObject = dict[str, Any]


def build_page_data(run: Run) -> JsonObject:
    """Return the data of the report.

    Returns:
        `name`; `columns`, the names of the detection table; `aoi` and `zones`, as rings in degrees; `scenes`, each with
        its row of the scene table, its preview and its `ais`; and `ships`, each with its `scene` index, its `row` of
        the detection table and its preview. Of more than `MAX_REPORT_DETECTIONS`, those with the lowest scores are
        only in their scene's `omitted_boxes`.
    """
    max_overview_size = get_overview_size(len(run.scenes))
    scenes, ships = [], []
    for scene_index, scene in enumerate(run.scenes):
        preview = scene.read_preview() or _estimate_preview(scene)
        scene_object = preview["scene"] | {key: value for key, value in scene.to_row().items() if value is not None}
        if url := scene_object.get("overview_url"):
            scene_object["overview_url"] = limit_overview_url(url, max_overview_size)
        if scene.time:
            scene_object["time"] = scene.time.isoformat()
        if "ais" in scene.fields:
            scene_object["ais"] = scene.fields["ais"]
        scenes.append(scene_object)
        for record, geometry, limit in zip(
            scene.detections, preview["detections"], _compute_margin_limits(scene), strict=True
        ):
            row = to_detection_row("", record)
            del row["image"]  # The scene has it.
            ships.append({"scene": scene_index, "row": row} | geometry | limit)
    ships.sort(key=lambda ship: -ship["row"]["score"])
    for ship in ships[MAX_REPORT_DETECTIONS:]:
        box = {key: ship["row"][key] for key in ("x0", "y0", "x1", "y1")}
        scenes[ship["scene"]].setdefault("omitted_boxes", []).append(box)
    return {
        "name": run.name,
        "columns": [column.name for column in DETECTION_COLUMNS],
        "aoi": _get_rings(run.aoi),
        "zones": [{"name": name, "rings": _get_rings(zone)} for name, zone in run.zones.items()],
        "scenes": scenes,
        "ships": ships[:MAX_REPORT_DETECTIONS],
    }


def _get_rings(geometry: shapely.Geometry | None) -> list[list[list[float]]]:
    rings = shapely.get_rings(shapely.get_parts(geometry))
    return [shapely.get_coordinates(ring).round(6).tolist() for ring in rings]


def _has_map_position(record: DetectionRecord) -> bool:
    return "longitude" in record and abs(record.get("latitude", 90)) < MAX_MERCATOR_LATITUDE


def _estimate_preview(scene: RunScene) -> JsonObject:
    """Return a preview without images from the stored result alone. Its detections have no `frame` and no `crop`."""
    if not scene.has_result:
        return {"scene": {}, "detections": []}
    records = scene.detections
    boxes = np.reshape([record["box"] for record in records], (-1, 2, 2))
    positions, half_sizes = boxes.mean(axis=1), np.diff(boxes, axis=1) / 2
    if (records or scene.footprint) and all(map(_has_map_position, records)):
        lonlat = np.reshape([(record["longitude"], record["latitude"]) for record in records], (-1, 2))
        extent = shapely.get_coordinates(scene.footprint) if scene.footprint else lonlat
        extent = extent.clip([-180, -MAX_MERCATOR_LATITUDE], [180, MAX_MERCATOR_LATITUDE])
        hull = shapely.MultiPoint(project_to_mercator(extent, extent[0, 0])).convex_hull
        unit, footprint, positions = "map", shapely.get_coordinates(hull), project_to_mercator(lonlat, extent[0, 0])
        gsd = scene.fields.get("gsd_m") or _DEFAULT_GSD_METERS
        half_sizes = half_sizes * gsd / np.cos(np.radians(lonlat[:, 1, None, None]))
    else:
        width, height = (scene.fields.get(key) or boxes.max(initial=1) for key in ("width", "height"))
        unit, footprint = "px", np.array([[0, 0], [width, 0], [width, height], [0, height]])
    outlines = (half_sizes * [[-1, -1], [1, -1], [1, 1], [-1, 1]]).reshape(-1, 8)
    geometries = np.hstack([positions, outlines]).round(2).tolist()
    return {
        "scene": {"unit": unit, "footprint": footprint.round(2).tolist()},
        "detections": [{"at": geometry[:2], "outline": geometry[2:]} for geometry in geometries],
    }


def _compute_margin_limits(scene: RunScene) -> list[JsonObject]:
    """Return the `max_margin` of each detection, if an AOI or a water mask restricted the search.

    It is the number of pixels by which the box can grow on each side and stay inside the searched area.
    """
    area, gsd = scene.searched_area, scene.fields.get("gsd_m")
    if not (scene.fields.get("is_restricted") and area and gsd and scene.detections):
        return [{}] * len(scene.detections)
    boundary, limits = area.boundary, []
    for record in scene.detections:
        x0, y0, x1, y1 = record["box"]
        longitude, latitude = record.get("longitude", 0), record.get("latitude", 0)
        # A degree of longitude is the shorter one, so this is a lower bound of the distance.
        meters_per_degree = math.radians(EARTH_RADIUS_METERS) * math.cos(math.radians(latitude))
        distance = boundary.distance(shapely.Point(longitude, latitude)) * meters_per_degree / gsd
        limits.append({"max_margin": max(int(distance / math.sqrt(2) - max(x1 - x0, y1 - y0) / 2), 0)})
    return limits
