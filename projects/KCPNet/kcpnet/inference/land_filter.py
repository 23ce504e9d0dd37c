"""Dropping candidates that the coastline puts inland, unless the imagery shows water next to them."""

import numpy as np

from ..imagery.geo.coastline import compute_shore_distances, is_on_land
from ..imagery.scene import Scene
from ..imagery.water import has_adjacent_water, select_water_segmenter
from ..structures import Detections
from ..structures.rotated_boxes import fill_unknown_rotated_boxes, rotated_boxes_to_corners
from .tiled_inference import TileInput

_SHORE_MARGIN_METERS = 200.0  # Within this, the coastline cannot tell a quay from a berth.


def find_inland_detections(
    scene: Scene, tile_input: TileInput, detections: Detections, scale_factor: np.ndarray
) -> np.ndarray:
    """Return a bool (N,) mask of the detections that are inland and have no adjacent water.

    It uses the tile's pixels, because another thread may have closed `scene`.

    Args:
        scene: the scene, which must be georeferenced.
        tile_input: the tile in which the detections were found, with its channels in the order of the scene's bands.
        detections: N detections in the coordinates of the preprocessed scene.
        scale_factor: the (2,) factors from the coordinates of `scene` to those.
    """
    assert scene.georeference and scene.gsd
    lonlat = scene.georeference.to_map(detections.centers / scale_factor)
    is_inland = is_on_land(lonlat)
    if not is_inland.any():
        return is_inland
    pixels = tile_input.pixels
    segment_water = select_water_segmenter(scene, pixels.shape[2])
    if segment_water is None:
        return np.zeros_like(is_inland)
    is_inland[is_inland] = compute_shore_distances(lonlat[is_inland]) < -_SHORE_MARGIN_METERS
    hulls = fill_unknown_rotated_boxes(detections.boxes, detections.rotated_boxes)
    corners, gsd = rotated_boxes_to_corners(hulls) - tile_input.tile.window[:2], scene.gsd / scale_factor
    for index in np.flatnonzero(is_inland):
        is_inland[index] = not has_adjacent_water(pixels, tile_input.valid_mask, corners[index], gsd, segment_water)
    return is_inland
