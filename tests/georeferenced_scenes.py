"""Blank scenes in various coordinate reference systems, and detections with given rotated boxes."""

import numpy as np
from rasterio import Affine, warp
from rasterio.crs import CRS

from kcpnet.imagery.geo.georeference import WGS84, AffineGeoreference, GCPGeoreference
from kcpnet.imagery.scene import ArrayScene
from kcpnet.structures import Detections
from kcpnet.structures.rotated_boxes import normalize_rotated_boxes, rotated_boxes_to_xyxy

SCENE_SIZE = 400


def make_local_crs(lonlat):
    """Return an azimuthal equidistant CRS, in which distances and bearings from `lonlat` are exact."""
    return CRS.from_dict(proj="aeqd", lon_0=lonlat[0], lat_0=lonlat[1], datum="WGS84")


def reproject_points(points, source_crs, target_crs):
    return np.transpose(warp.transform(source_crs, target_crs, *np.reshape(points, (-1, 2)).T))


def make_affine_georeference(lonlat, crs, pixel_width, pixel_height):
    """Return a grid that is centered on `lonlat`. The pixel size is in the units of `crs`."""
    ((x, y),) = reproject_points(lonlat, WGS84, crs)
    left, top = x - pixel_width * SCENE_SIZE / 2, y + pixel_height * SCENE_SIZE / 2
    transform = Affine(pixel_width, 0, left, 0, -pixel_height, top)
    return AffineGeoreference(CRS.from_user_input(crs), transform, SCENE_SIZE, SCENE_SIZE)


def make_radar_georeference(lonlat):
    """Return the mirrored geometry of an ascending pass: the row index increases to the north-northwest."""
    pixels = np.mgrid[0 : SCENE_SIZE + 1 : 100, 0 : SCENE_SIZE + 1 : 100].reshape(2, -1).T.astype(float)
    cos, sin = np.cos(np.radians(12)), np.sin(np.radians(12))
    meters = (pixels - SCENE_SIZE / 2) @ (10 * np.array([[cos, sin], [-sin, cos]]))
    control_points = reproject_points(meters, make_local_crs(lonlat), WGS84)
    return GCPGeoreference(pixels, control_points, WGS84, SCENE_SIZE, SCENE_SIZE)


# Each case is the center's longitude and latitude, and the CRS and pixel size, or None for a radar geometry.
GEOREFERENCE_CASES = {
    "UTM far from central meridian": ((20.9, 70), ("EPSG:32633", 10, 10)),
    "Web Mercator": ((5, 60), ("EPSG:3857", 10, 10)),
    "degrees": ((-70, -60), (WGS84, 1e-4, 1e-4)),
    "feet": ((-74, 40.6), ("EPSG:2263", 30, 30)),
    "polar stereographic": ((100, 80), ("EPSG:3413", 10, 10)),
    "south up": ((15, 40), ("EPSG:32633", 10, -10)),
    "radar": ((-9, 38), None),
    "degrees at antimeridian": ((179.9999, -17), (WGS84, 1e-4, 1e-4)),
    "radar at antimeridian": ((-179.9999, 52), None),
}


def make_case_georeference(case_name):
    lonlat, grid = GEOREFERENCE_CASES[case_name]
    return make_affine_georeference(lonlat, *grid) if grid else make_radar_georeference(lonlat)


def make_scene(georeference=None, gsd=None):
    scene = ArrayScene(np.zeros((SCENE_SIZE, SCENE_SIZE), np.uint8))
    scene.georeference = georeference
    scene.gsd = georeference.gsd if georeference else gsd
    return scene


def make_rotated_detections(rotated_boxes):
    """Return detections of class 0 and score 0.9."""
    rotated_boxes = normalize_rotated_boxes(np.array(rotated_boxes, float))
    scores, classes = np.full(len(rotated_boxes), 0.9, np.float32), np.zeros(len(rotated_boxes), int)
    return Detections(rotated_boxes_to_xyxy(rotated_boxes), scores, classes, rotated_boxes)
