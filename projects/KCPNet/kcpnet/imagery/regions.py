"""Restricting detection to an area of interest (AOI) and to water."""

import logging
import re
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

import numpy as np
import shapely

from ..errors import ConfigError, wrap_errors
from ..structures import Detections, Window
from .geo.polygons import PolygonSet
from .geo.vector_files import read_polygons
from .scene import Scene

logger = logging.getLogger(__name__)

# Only water within this distance of a detection's center counts, so land that is farther from water can be skipped.
_WATER_MARGIN_METERS = 250.0
_MIN_WATER_MARGIN_PIXELS = 64.0
_CENTER_MARGIN_PIXELS = 0.01  # Half the side of the box that represents a detection's center.


class Area(Protocol):
    """A geographic area, or a pixel mask that applies to every image of the same size."""

    name: str

    def intersects(self, scene: Scene, boxes: np.ndarray) -> np.ndarray:
        """Return an (N,) mask of the (N, 4) XYXY boxes, in pixels of `scene`, that intersect the area."""


class SceneRegion:
    """The part of a scene in which detections are kept.

    Args:
        scene: the scene.
        aoi: the area that must contain a detection's center, or None; see `read_aoi`.
        water: the area that a detection's box must intersect, or None; see `open_water_mask`.
    """

    def __init__(self, scene: Scene, aoi: Area | None, water: Area | None) -> None:
        self._scene = scene
        water_margin = _MIN_WATER_MARGIN_PIXELS
        if scene.gsd:
            water_margin = max(_WATER_MARGIN_METERS / min(scene.gsd), water_margin)
        constraints = ((aoi, _CENTER_MARGIN_PIXELS), (water, water_margin))
        self._constraints = [(area, margin) for area, margin in constraints if area]
        for area, _ in self._constraints:
            if not self._intersects_window(area, scene.extent):
                logger.warning(f"{scene.name}: {area.name} excludes the whole scene")

    def may_contain(self, window: Window) -> bool:
        """Return False only if every detection that is centered in `window` would be discarded."""
        return all(
            self._intersects_window(area, window.expand(int(margin) + 2, self._scene.extent))
            for area, margin in self._constraints
        )

    def compute_keep_mask(self, detections: Detections) -> np.ndarray:
        """Return an (N,) mask of the detections that are in the region."""
        keep, centers = np.ones(len(detections), bool), np.tile(detections.centers, 2)
        for area, margin in self._constraints:
            if keep.any():
                clipped_boxes = detections.boxes.clip(centers - margin, centers + margin)
                keep[keep] = area.intersects(self._scene, clipped_boxes[keep])
        return keep

    def _intersects_window(self, area: Area, window: Window) -> bool:
        x, y, width, height = window
        return area.intersects(self._scene, np.array([[x, y, x + width, y + height]], float))[0]


def make_region_factory(aoi: Area | None, water: Area | None) -> Callable[[Scene], SceneRegion | None]:
    """Return the `create_region` argument of `Detector.scan_each` that applies `aoi` and `water`."""
    return lambda scene: SceneRegion(scene, aoi, water) if aoi or water else None


def read_aoi(text: str) -> PolygonSet:
    """Read an area of interest.

    Args:
        text: a bounding box "WEST,SOUTH,EAST,NORTH" or a WKT polygon, both in degrees, or the path of a vector file.

    Raises:
        ConfigError: if the bounding box or the WKT is malformed.
        ImageryError: if the file cannot be read, or the coordinates are out of range.
    """
    with wrap_errors(f"--aoi {text:.60} is neither a bounding box nor a polygon", ConfigError):
        if re.fullmatch(r"[-+\d.,\s\[\]()]+", text):
            return PolygonSet.from_geometries("--aoi", [_parse_bounding_box(text)])
        if re.match(r"(?i)\s*(multi)?polygon\s*z?\s*\(\s*\(", text):
            return PolygonSet.from_geometries("--aoi", [shapely.from_wkt(text)])
    return read_polygons(Path(text))


def _parse_bounding_box(text: str) -> shapely.Polygon:
    numbers = [float(word) for word in re.split(r"[,\s]+", text.strip("[]() "))]
    if len(numbers) != 4 or numbers[0] == numbers[2] or not numbers[1] < numbers[3]:
        raise ConfigError(f"--aoi {text}: a bounding box is WEST,SOUTH,EAST,NORTH in degrees")
    west, south, east, north = numbers
    if west > east:  # The box crosses the antimeridian.
        east += 360
        if east - west > 180:
            raise ConfigError(f"--aoi {text}: WEST is greater than EAST; a bounding box is WEST,SOUTH,EAST,NORTH")
    return shapely.box(west, south, east, north)
