"""Water masks from a raster, a vector file or the global coastline."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from rasterio.crs import CRS

from ..errors import ImageryError
from ..structures import Window
from .geo.coastline import compute_shore_distances, is_on_land
from .geo.georeference import WGS84
from .geo.local_frame import lonlat_to_geocentric
from .geo.polygons import densify_boxes, project_boxes
from .geo.vector_files import read_polygons
from .io.raster import Raster
from .io.storage import LocalFile
from .regions import Area
from .scene import Scene

_COASTLINE_KEYWORD = "coast"
_TOLERANCE_PIXELS = 1e-3  # Exceeds the rounding error of reprojecting a point.
_MAX_PIXELS_PER_READ = 1 << 22
_COAST_BUFFER_METERS = 8000.0  # The coastline cuts across estuaries, in which ports extend for kilometers.


@contextmanager
def open_water_mask(source: str) -> Iterator[Area]:
    """Open a water mask as a context manager.

    Args:
        source: the path of a raster that is zero on land, the path of a vector file whose polygons cover the water,
            or "coast" for the global coastline.

    Yields:
        The water area, for `SceneRegion`.
    """
    path = Path(source)
    if source == _COASTLINE_KEYWORD and not path.is_file():
        yield CoastlineMask()
    elif LocalFile(path).detect_format() in ("tiff", "jpeg2000", "png", "jpeg"):
        with Raster(path) as raster:
            yield RasterWaterMask(raster)
    else:
        yield read_polygons(path)


class RasterWaterMask:
    """A raster whose first band is zero on land. Anything outside the raster counts as water."""

    def __init__(self, raster: Raster) -> None:
        self.name, self._raster = raster.name, raster
        self._lock = threading.Lock()

    def intersects(self, scene: Scene, boxes: np.ndarray) -> np.ndarray:
        """See `Area.intersects`."""
        outlines = self._to_mask_pixels(scene, densify_boxes(boxes))
        return np.array([self._has_water(outline) for outline in outlines], bool)

    def _to_mask_pixels(self, scene: Scene, points: np.ndarray) -> np.ndarray:
        mask = self._raster
        if scene.georeference and mask.georeference:
            crs = mask.georeference.crs
            return mask.georeference.to_pixels(scene.georeference.to_map(points, crs), crs)
        if (mask.width, mask.height) != (scene.width, scene.height):
            raise ImageryError(
                f"{scene.name}: the scene and the water mask {self.name} must both be georeferenced, "
                "or have the same size"
            )
        return points

    def _has_water(self, outline: np.ndarray) -> bool:
        """Return whether the bounding box of a (K, 2) outline in mask pixels contains water."""
        width, height = self._raster.width, self._raster.height
        size = np.array([width, height])
        if not ((outline > -_TOLERANCE_PIXELS) & (outline < size + _TOLERANCE_PIXELS)).all():
            return True
        left, top = np.floor(outline.min(axis=0) + _TOLERANCE_PIXELS).clip(0, size - 1).astype(int).tolist()
        right, bottom = (
            np.ceil(outline.max(axis=0) - _TOLERANCE_PIXELS).clip([left + 1, top + 1], size).astype(int).tolist()
        )
        column_spans = [(left, right)]
        sorted_x = np.sort(outline[:, 0])
        gaps = np.diff(sorted_x)
        if gaps.max() > width / 2:  # The outline wraps around the edge of a global mask.
            gap_start, gap_end = sorted_x[gaps.argmax()], sorted_x[gaps.argmax() + 1]
            column_spans = [(0, int(gap_start) + 1), (min(int(gap_end), width - 1), width)]
        rows_per_read = max(_MAX_PIXELS_PER_READ // (right - left), 1)
        windows = (
            Window(start, y, end - start, min(rows_per_read, bottom - y))
            for start, end in column_spans
            for y in range(top, bottom, rows_per_read)
        )
        with self._lock:
            return any(self._raster.read([1], window).any() for window in windows)


class CoastlineMask:
    """The seas and large lakes of the global coastline, with an inland buffer that includes docks and berths."""

    name = "the coastline"

    def intersects(self, scene: Scene, boxes: np.ndarray) -> np.ndarray:
        """See `Area.intersects`. Each box is approximated by the circle around it."""
        outlines = lonlat_to_geocentric(project_boxes(scene, boxes, CRS.from_user_input(WGS84), self.name))
        assert scene.georeference
        centers = scene.georeference.to_map((boxes[:, :2] + boxes[:, 2:]) / 2)
        radii = np.linalg.norm(outlines - lonlat_to_geocentric(centers)[:, None], axis=2).max(axis=1)
        is_inland = is_on_land(centers)
        is_inland[is_inland] = compute_shore_distances(centers[is_inland]) < -_COAST_BUFFER_METERS - radii[is_inland]
        return ~is_inland
