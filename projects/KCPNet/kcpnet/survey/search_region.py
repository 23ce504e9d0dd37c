"""The outline of the part of a scene that was searched, which is all that a result labels."""

from collections.abc import Sequence

import numpy as np
import shapely

from ..imagery.geo.polygons import PolygonSet
from ..imagery.geo.wgs84 import keep_polygons
from ..imagery.regions import Area
from ..imagery.scene import Scene

_MIN_SUBDIVISIONS = 4  # A gap that contains no corner of this 16 × 16 grid may be missed.
_MAX_BOUNDARY_CELLS = 256  # Bounds the time, which is up to a millisecond per cell and corner.
_MIN_CELL_PIXELS = 4
_POINT_MARGIN_PIXELS = 0.01
_CORNER_COLUMNS = [[0, 1], [2, 1], [2, 3], [0, 3]]


def _subdivide_cells(cells: np.ndarray) -> np.ndarray:
    """Return the (4 N, 4) quadrants of (N, 4) XYXY cells."""
    corners, centers = cells[:, _CORNER_COLUMNS], (cells[:, None, :2] + cells[:, None, 2:]) / 2
    return np.concatenate([np.minimum(corners, centers), np.maximum(corners, centers)], axis=2).reshape(-1, 4)


def _trace_area(scene: Scene, area: Area) -> shapely.Geometry:
    """Return the union of the quadtree cells, in pixels, whose four corners are in `area`."""
    size = np.array([scene.width, scene.height], float)
    cells, inner_cells = np.array([[0, 0, *size]]), []
    for _ in range(_MIN_SUBDIVISIONS):
        cells = _subdivide_cells(cells)
    while len(cells):
        points, indices = np.unique(cells[:, _CORNER_COLUMNS].reshape(-1, 2), axis=0, return_inverse=True)
        points = points.clip(0.5, size - 0.5)
        point_boxes = np.hstack([points - _POINT_MARGIN_PIXELS, points + _POINT_MARGIN_PIXELS])
        is_inside = area.intersects(scene, point_boxes)[indices].reshape(-1, 4).all(axis=1)
        inner_cells.append(cells[is_inside])
        cells = cells[~is_inside]
        if len(cells):
            cells = cells[area.intersects(scene, cells)]
        if len(cells) > _MAX_BOUNDARY_CELLS or (cells[:, 2:] - cells[:, :2] < _MIN_CELL_PIXELS).all():
            break
        cells = _subdivide_cells(cells)
    return shapely.union_all(shapely.box(*np.concatenate(inner_cells).T)).simplify(0)


def compute_search_region(scene: Scene, areas: Sequence[Area]) -> shapely.MultiPolygon:
    """Return the intersection of a scene with all `areas`, in pixels. A mask is approximated from inside."""
    region = shapely.box(0, 0, scene.width, scene.height)
    for area in areas:
        clipped = area.clip_to_scene(scene) if isinstance(area, PolygonSet) else None
        region &= _trace_area(scene, area) if clipped is None else clipped
    return keep_polygons(region)
