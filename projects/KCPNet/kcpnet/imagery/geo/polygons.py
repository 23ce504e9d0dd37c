"""Intersection tests between polygons in map coordinates and boxes in pixel coordinates."""

import threading
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import shapely
from rasterio.crs import CRS

from ...errors import ImageryError
from ..scene import Scene
from .georeference import WGS84, transform_points
from .wgs84 import project_to_wgs84

# The positions at which each box edge is sampled, because a projection curves straight edges.
_EDGE_FRACTIONS = np.linspace(0, 1, 8, endpoint=False)[:, None]
# `make_valid` computes every self-intersection, of which N vertices can have about N²/2. Larger geometries are tested
# as they are: a prepared geometry applies the even-odd rule, which needs no valid topology.
_MAX_REPAIRED_VERTEX_COUNT = 100
_SEGMENTS_PER_SIDE = 16
_CLIP_MARGIN_FRACTION = 0.01


def densify_boxes(boxes: np.ndarray) -> np.ndarray:
    """Return (N, 32, 2) points along the edges of (N, 4) XYXY boxes."""
    corners = boxes[:, [[0, 1], [2, 1], [2, 3], [0, 3]]]
    edges = np.roll(corners, -1, axis=1) - corners
    return (corners[:, :, None] + _EDGE_FRACTIONS * edges[:, :, None]).reshape(len(boxes), 4 * len(_EDGE_FRACTIONS), 2)


def project_boxes(scene: Scene, boxes: np.ndarray, crs: CRS, area_name: str) -> np.ndarray:
    """Project the outlines of boxes to map coordinates.

    Args:
        scene: the scene that contains the boxes.
        boxes: (N, 4) XYXY boxes in pixels.
        crs: the target CRS.
        area_name: names the mask or the area of interest in the error message.

    Returns:
        (N, 32, 2) points. Longitudes are unwrapped, so an outline is continuous across the antimeridian.

    Raises:
        ImageryError: if `scene` is not georeferenced.
    """
    if not scene.georeference:
        raise ImageryError(f"{scene.name}: is not georeferenced, so {area_name} cannot be applied to it")
    points = scene.georeference.to_map(densify_boxes(boxes), crs)
    if crs.is_geographic:
        points[..., 0] = np.unwrap(points[..., 0], period=360)
    return points


def _densify_geometry(geometry: shapely.Geometry) -> shapely.Geometry:
    """Add vertices to the long edges of a valid geometry, which a projection curves."""
    west, south, east, north = geometry.bounds
    max_length = max(east - west, north - south) / _SEGMENTS_PER_SIDE
    return geometry.segmentize(max_length) if geometry.is_valid and max_length > 0 else geometry


class PolygonSet:
    """A spatially indexed set of polygons, each of which is loaded on first use. It is thread-safe.

    Args:
        name: the set's name in messages.
        crs: the CRS of the polygons.
        bounds: the (N, 4) XYXY bounds of the polygons.
        load_geometries: returns the Shapely geometries for an array of indices.
        load_labels: returns the name of each polygon, or None for one that has no name.

    Raises:
        ImageryError: if the set is empty, or its coordinates are out of range for a geographic CRS.
    """

    def __init__(
        self,
        name: str,
        crs: str,
        bounds: np.ndarray,
        load_geometries: Callable[[np.ndarray], np.ndarray],
        load_labels: Callable[[], Sequence[str | None]],
    ) -> None:
        self._load_labels = load_labels
        self.name, self.crs, self._load_geometries = name, CRS.from_user_input(crs), load_geometries
        if not np.isfinite(bounds).any():
            raise ImageryError(f"{name} contains no polygons")
        if self.crs.is_geographic and (np.abs(bounds) > [360.1, 90.1, 360.1, 90.1]).any():
            raise ImageryError(f"{name}: its coordinates are not longitudes and latitudes, in that order")
        self._tree = shapely.STRtree(shapely.box(*bounds.T))
        self._geometries = np.full(len(bounds), None)
        self._lock = threading.Lock()  # GEOS builds a prepared geometry's index lazily, during queries.

    @classmethod
    def from_geometries(
        cls, name: str, geometries: Sequence[shapely.Geometry], crs: str = WGS84, labels: Sequence[str | None] = ()
    ) -> "PolygonSet":
        """Create a set from polygons in memory, which `labels` may name."""
        # The even-odd rule would exclude the overlaps of a MultiPolygon's parts.
        parts, indices = shapely.get_parts(np.array(geometries, dtype=object), return_index=True)
        part_labels = [labels[index] if labels else None for index in indices]
        return cls(name, crs, shapely.bounds(parts), parts.__getitem__, lambda: part_labels)

    def to_wgs84(self) -> list[tuple[str | None, shapely.Geometry]]:
        """Return the name and the WGS84 geometry of each polygon. A large invalid one is repaired only if named."""
        with self._lock:
            geometries = self._get_geometries(np.arange(len(self._geometries)))
        to_lonlat = partial(transform_points, source_crs=self.crs, target_crs=WGS84)
        return [
            (label, project_to_wgs84(_densify_geometry(shapely.make_valid(geometry) if label else geometry), to_lonlat))
            for label, geometry in zip(self._load_labels(), geometries, strict=True)
            if geometry
        ]

    def clip_to_scene(self, scene: Scene) -> shapely.Geometry | None:
        """Return the part of `scene` in the polygons, in pixels, or None if it cannot be computed from their edges."""
        extent = np.array([0, 0, scene.width, scene.height], float)
        # The margin covers the curvature of the scene's edges between the projected points.
        margin = _CLIP_MARGIN_FRACTION * max(scene.width, scene.height) * np.array([-1, -1, 1, 1])
        (outline,) = project_boxes(scene, (extent + margin)[None], self.crs, self.name)
        surrounds_pole = self.crs.is_geographic and abs(outline[-1, 0] - outline[0, 0]) > 180
        if surrounds_pole or not np.isfinite(outline).all():
            return None
        assert scene.georeference
        parts = []
        for longitude_shift in (0, -360, 360) if self.crs.is_geographic else (0,):
            footprint = shapely.polygons(outline + np.array([longitude_shift, 0]))
            with self._lock:
                geometries = self._get_geometries(self._tree.query(footprint))
                if not (footprint.is_valid and shapely.is_valid(geometries).all()):
                    return None
                parts += [_densify_geometry(part) for part in shapely.intersection(geometries, footprint) if part.area]
        to_pixels = partial(scene.georeference.to_pixels, crs=self.crs)
        pixel_parts = [shapely.make_valid(shapely.transform(part, to_pixels)) for part in parts]
        return shapely.union_all(pixel_parts) & shapely.box(*extent)

    def intersects(self, scene: Scene, boxes: np.ndarray) -> np.ndarray:
        """Return an (N,) mask of the (N, 4) XYXY boxes, in pixels of `scene`, that intersect any polygon."""
        outlines = project_boxes(scene, boxes, self.crs, self.name)
        finite_indices = np.flatnonzero(np.isfinite(outlines).all(axis=(1, 2)))
        mask = np.zeros(len(boxes), bool)
        for longitude_shift in (0, -360, 360) if self.crs.is_geographic else (0,):
            footprints = shapely.polygons(outlines[finite_indices] + [longitude_shift, 0])
            with self._lock:
                box_indices, polygon_indices = self._tree.query(footprints)
                is_hit = shapely.intersects(self._get_geometries(polygon_indices), footprints[box_indices])
            mask[finite_indices[box_indices[is_hit]]] = True
        return mask

    def load_wgs84_geometries(self) -> np.ndarray:
        """Return all geometries in WGS84 degrees, with each part of a collection on its own."""
        parts = shapely.get_parts(self._load_geometries(np.arange(len(self._geometries))))
        return shapely.transform(parts, lambda points: transform_points(points, self.crs, WGS84))

    def _get_geometries(self, indices: np.ndarray) -> np.ndarray:
        unloaded = np.unique(indices[shapely.is_missing(self._geometries[indices])])
        if len(unloaded):
            geometries = self._load_geometries(unloaded)
            is_small = shapely.get_num_coordinates(geometries) <= _MAX_REPAIRED_VERTEX_COUNT
            geometries[is_small] = shapely.make_valid(geometries[is_small])
            shapely.prepare(geometries)
            self._geometries[unloaded] = geometries
        return self._geometries[indices]
