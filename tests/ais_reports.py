"""AIS reports and run scenes for tests. Positions are in meters east and north of an origin."""

import csv
from dataclasses import asdict
from datetime import datetime, timedelta, timezone
from pathlib import Path

import numpy as np
import shapely
from rasterio import warp

from kcpnet.ais import create_ais_stages
from kcpnet.imagery.acquisition import Acquisition
from kcpnet.results.run import Run, RunScene
from kcpnet.survey.duplicates import mark_duplicates

ORIGIN = (11.0, 55.0)
TIME = datetime(2026, 3, 4, 5, 30, tzinfo=timezone.utc)  # The day could be taken for the month.
MMSI = 219000001


def to_lonlat(point, origin=ORIGIN):
    crs = f"+proj=aeqd +lon_0={origin[0]} +lat_0={origin[1]} +datum=WGS84"
    longitudes, latitudes = warp.transform(crs, "EPSG:4326", *np.reshape(point, (-1, 2)).T)
    return np.column_stack([longitudes, latitudes]).reshape(np.shape(point))


def make_track(mmsi, point, velocity=(0, 0), seconds=range(-300, 301, 60), origin=ORIGIN, **fields):
    """Return the rows of a vessel that is at `point` at `TIME`."""
    course = np.degrees(np.arctan2(*velocity)) % 360
    motion = {"sog": round(np.hypot(*velocity) * 3600 / 1852, 2), "cog": course, "heading": round(course)}
    positions = to_lonlat(np.add(point, np.outer(seconds, velocity)), origin).tolist()
    return [
        {"mmsi": mmsi, "time": (TIME + timedelta(seconds=second)).isoformat(), "lon": longitude, "lat": latitude}
        | motion
        | {"length": 100}
        | fields
        for second, (longitude, latitude) in zip(seconds, positions, strict=True)
    ]


def write_reports(path, rows):
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(dict.fromkeys(key for row in rows for key in row)))
        writer.writeheader()
        writer.writerows(rows)
    return path


def make_scene(targets, name="scene", time=TIME, origin=ORIGIN, box=(-5000, -5000, 5000, 5000), **acquisition_fields):
    """Return a scene with a detection for each x, y and optional length and heading of `targets`."""
    records = []
    for index, target in enumerate(targets):
        x, y, length, heading = (*target, *(100.0, 0.0)[len(target) - 2 :])
        longitude, latitude = to_lonlat((x, y), origin).tolist()
        position = {"longitude": longitude, "latitude": latitude, "box": [0, 0, 10, 10]}
        records.append({"id": f"{name}-{index}", "length_m": length, "beam_m": 20.0, "heading_deg": heading} | position)
    acquisition = asdict(Acquisition(time, (-1, 1), origin)) | {"time": time.isoformat()} | acquisition_fields
    fields = {"image": name, "status": "ok", "time": time.isoformat(), "acquisition": acquisition}
    area = shapely.Polygon(to_lonlat(shapely.get_coordinates(shapely.box(*box)), origin))
    return RunScene(name, fields, records, area, area)


def run_stages(scenes, **arguments):
    run = Run("run", Path(), scenes)
    for stage in (mark_duplicates, *create_ais_stages(**arguments)):
        stage(run)
    return run


def get_outcomes(scene):
    """Return each detection's MMSI, or else its infrastructure flag, or else its status."""
    return [each.get("mmsi") or each.get("infrastructure") or each.get("ais_status") for each in scene.detections]
