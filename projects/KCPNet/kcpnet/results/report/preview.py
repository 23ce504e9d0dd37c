"""The preview of a scene: the part of the report that needs its pixels or its georeference.

Positions are in view coordinates, with x to the right and y down. All georeferenced scenes share one view, whose
coordinates are Web Mercator meters. Every other scene has its own, in meters if it has a GSD or else in pixels.
"""

import base64
import io
import math
from typing import Any

import cv2
import numpy as np
from PIL import Image

from ...imagery.scene import Scene
from ...inference.measurements import Measurements
from ...inference.thumbnails import Thumbnail, encode_jpeg, limit_image_size

EARTH_RADIUS_METERS = 6_378_137  # Must match assets/results.js.
MAX_MERCATOR_LATITUDE = 88
_MAX_TOTAL_OVERVIEW_PIXELS = 30_000_000
_MIN_OVERVIEW_SIZE = 96  # Pixels per side.
_MAX_OVERVIEW_SIZE = 2048
_OVERVIEW_JPEG_QUALITY = 80
_MAX_URL_BYTES_PER_PIXEL = 2  # About eight times that of a typical overview.
_WARP_GRID_SIZE = 33  # Points per side that are projected exactly. The positions between them are interpolated.
_FOOTPRINT_POINTS_PER_SIDE = 8
_UNIT_SQUARE = np.array([[0, 0], [1, 0], [1, 1], [0, 1]])


def get_overview_size(scene_count: int) -> int:
    """Return the maximum side of each overview in pixels, which decreases with the number of scenes in the report."""
    size = math.sqrt(_MAX_TOTAL_OVERVIEW_PIXELS / max(scene_count, 1))
    return int(np.clip(size, _MIN_OVERVIEW_SIZE, _MAX_OVERVIEW_SIZE))


def build_scene_preview(
    measurements: Measurements, thumbnails: list[Thumbnail], overview: np.ndarray, max_overview_size: int
) -> dict[str, Any]:
    """Convert a scene and its detections to view coordinates.

    Args:
        measurements: the detections and their scene.
        thumbnails: one per detection.
        overview: uint8 (H, W, 3) RGB image of the whole scene.
        max_overview_size: `overview` is downsampled to at most this many pixels per side.

    Returns:
        A JSON object. Its `scene` has `unit` ("map", "m" or "px"), `footprint` (the vertices of the scene's outline)
        and `overview_url` (a data URL of the overview, which fills the bounds of the footprint). Each of its
        `detections` has `at` (the center), `outline` (four x, y pairs relative to the center), `crop` (a data URL of
        the thumbnail) and `frame` (the affine matrix from the unit square to the thumbnail, relative to the center).
    """
    scene = measurements.scene
    overview = limit_image_size(overview, max_overview_size)
    footprint = _compute_mercator_footprint(scene)
    if footprint is None:
        unit = "m" if scene.gsd else "px"
        pixel_size = np.array(scene.gsd or (1, 1))
        footprint = _UNIT_SQUARE * pixel_size * [scene.width, scene.height]
        positions = measurements.centers * pixel_size
        view_jacobians = np.broadcast_to(np.diag(pixel_size), measurements.ground_jacobians.shape)
    else:
        unit = "map"
        overview = _warp_to_mercator(overview, scene, footprint)
        positions = project_to_mercator(measurements.lonlat, math.degrees(footprint[0, 0] / EARTH_RADIUS_METERS))
        latitude_cosines = np.cos(np.radians(measurements.lonlat[:, 1]))
        view_jacobians = measurements.ground_jacobians * [[1], [-1]] / latitude_cosines[:, None, None]
    scene_object = {
        "unit": unit,
        "footprint": footprint.round(2).tolist(),
        "overview_url": _to_data_url(encode_jpeg(overview, _OVERVIEW_JPEG_QUALITY)),
    }
    detection_objects = _build_detection_objects(measurements, thumbnails, positions, view_jacobians)
    return {"scene": scene_object, "detections": detection_objects}


def limit_overview_url(url: str, max_size: int) -> str:
    """Downsample a stored overview to `max_size` pixels per side if it is far larger, as that of a smaller run is."""
    if len(url) <= _MAX_URL_BYTES_PER_PIXEL * max_size**2:
        return url
    image = Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2])))
    image.thumbnail((max_size, max_size))
    return _to_data_url(encode_jpeg(np.asarray(image), _OVERVIEW_JPEG_QUALITY))


def _build_detection_objects(
    measurements: Measurements, thumbnails: list[Thumbnail], positions: np.ndarray, view_jacobians: np.ndarray
) -> list[dict[str, Any]]:
    """Return a preview's `detections`, given (N, 2) centers and (N, 2, 2) maps from pixel to view offsets."""
    centers, pixel_to_view = measurements.centers[:, None], view_jacobians.transpose(0, 2, 1)
    outlines = (measurements.corners - centers) @ pixel_to_view
    crop_corners = np.reshape([thumbnail.box for thumbnail in thumbnails], (-1, 2, 2))
    crop_axes, crop_origins = np.eye(2) * np.diff(crop_corners, axis=1), crop_corners[:, :1] - centers
    crop_matrices = np.hstack([crop_axes, crop_origins]) @ pixel_to_view
    geometries = np.hstack([positions[:, None], outlines, crop_matrices]).round(2).reshape(-1, 16).tolist()
    return [
        {"at": geometry[:2], "outline": geometry[2:10], "frame": geometry[10:], "crop": _to_data_url(thumbnail.jpeg)}
        for thumbnail, geometry in zip(thumbnails, geometries, strict=True)
    ]


def project_to_mercator(lonlat: np.ndarray, reference_longitude: float) -> np.ndarray:
    """Project (N, 2) degrees to view coordinates, unwrapping longitudes to within 180° of `reference_longitude`."""
    unwrapped = (lonlat[:, 0] - reference_longitude + 180) % 360 - 180 + reference_longitude
    longitude, latitude = np.radians([unwrapped, lonlat[:, 1]])
    return EARTH_RADIUS_METERS * np.column_stack([longitude, -np.arcsinh(np.tan(latitude))])


def _compute_mercator_footprint(scene: Scene) -> np.ndarray | None:
    """Return the (K, 2) outline of `scene`, or None if it is not georeferenced, is polar, or spans a hemisphere."""
    if not scene.georeference:
        return None
    next_corners = np.roll(_UNIT_SQUARE, -1, axis=0)
    outline = np.linspace(_UNIT_SQUARE, next_corners, _FOOTPRINT_POINTS_PER_SIDE, endpoint=False, axis=1)
    lonlat = scene.georeference.to_map(outline.reshape(-1, 2) * [scene.width, scene.height])
    footprint = project_to_mercator(lonlat, lonlat[0, 0])
    has_valid_latitudes = (np.abs(lonlat[:, 1]) < MAX_MERCATOR_LATITUDE).all()
    return footprint if has_valid_latitudes and np.ptp(footprint[:, 0]) < math.pi * EARTH_RADIUS_METERS else None


def _warp_to_mercator(overview: np.ndarray, scene: Scene, footprint: np.ndarray) -> np.ndarray:
    """Warp an image of the whole scene to a north-up image that fills the bounds of `footprint`."""
    assert scene.georeference
    top_left, bottom_right = footprint.min(axis=0), footprint.max(axis=0)
    x, y = np.meshgrid(*np.linspace(top_left, bottom_right, _WARP_GRID_SIZE).T / EARTH_RADIUS_METERS)
    grid = scene.georeference.to_pixels(np.degrees(np.dstack([x, np.arctan(np.sinh(-y))])))
    grid = grid * [overview.shape[1] / scene.width, overview.shape[0] / scene.height] - 0.5
    extent = bottom_right - top_left
    width, height = np.ceil(extent * max(overview.shape[:2]) / extent.max()).astype(int)
    x_weights, y_weights = _compute_grid_weights(width), _compute_grid_weights(height).astype(np.float32)
    map_x, map_y = (y_weights @ (grid[..., axis] @ x_weights.T).astype(np.float32) for axis in (0, 1))
    return cv2.remap(overview, map_x, map_y, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)


def _compute_grid_weights(size: int) -> np.ndarray:
    """Return the (size, _WARP_GRID_SIZE) matrix that linearly interpolates grid values at `size` pixel centers."""
    positions = (np.arange(size)[:, None] + 0.5) * (_WARP_GRID_SIZE - 1) / size
    return np.maximum(1 - np.abs(positions - np.arange(_WARP_GRID_SIZE)), 0)


def _to_data_url(jpeg: bytes) -> str:
    return f"data:image/jpeg;base64,{base64.b64encode(jpeg).decode()}"
