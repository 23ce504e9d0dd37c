"""What a search covered: the footprint, the searched area, nodata and cloud, and the status that follows from them."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import shapely

from ..errors import ImageryError
from ..imagery.clouds import find_cloud_mask, read_declared_cloud_fraction
from ..imagery.geo.wgs84 import compute_area_km2, keep_polygons, project_to_wgs84, to_geojson_multipolygon
from ..imagery.regions import Area
from ..imagery.scene import Scene
from ..inference.scene_job import SceneResult
from ..results.schema import SceneStatus
from .search_region import compute_search_region

logger = logging.getLogger(__name__)

MIN_CLOUDY_FRACTION = 0.5  # From here on, more ships are hidden than visible.

_GRID_SIZE = 256  # Samples per side. A fraction has a standard error of at most 0.2%.
_MAX_SEPARATE_PARTS = 16  # Up to this many parts of a region, such as distant ports, each get a grid of their own.
_MAX_EDGE_METERS = 5000  # Such an edge is straight in degrees too, to within a meter at 60° of latitude.
_MAX_EDGES_PER_SIDE = 64

_PointTest = Callable[[np.ndarray], np.ndarray]  # Maps (N, 2) pixel coordinates to a bool (N,) mask.


def describe_coverage(result: SceneResult, areas: Sequence[Area]) -> dict[str, Any]:
    """Return the scene fields from `status` to `clear_area`, as docs/outputs.md lists them.

    Args:
        result: a result with previews.
        areas: the AOI and the water mask that restricted the search.
    """
    scene, valid_mask = result.scene, result.valid_mask
    assert valid_mask is not None
    region = searched = compute_search_region(scene, areas)
    if not valid_mask.all():
        searched = _select_area(region, partial(_sample_mask, valid_mask, scene))
    nodata_fraction = 1 - searched.area / region.area if region.area else None
    if result.warning:
        searched = shapely.MultiPolygon()

    clear = _find_clear_area(scene, searched)
    cloud_fraction: float | None
    if clear is not None:
        cloud_fraction, cloud_source = 1 - clear.area / searched.area, "mask"
    else:
        cloud_fraction = read_declared_cloud_fraction(scene.product) if scene.product else None
        cloud_source = "metadata"

    status, warning = SceneStatus.OK, None
    if not len(result.detections) and not region.area:
        status, warning = SceneStatus.OUTSIDE, "the AOI or the water mask leaves no measurable part of the scene"
    elif not len(result.detections) and not searched.area:
        status, warning = SceneStatus.NODATA, result.warning or "every pixel in the AOI and the water mask is nodata"
    elif cloud_fraction is not None and cloud_fraction >= MIN_CLOUDY_FRACTION:
        status, warning = SceneStatus.CLOUDY, f"the cloud cover is {cloud_fraction:.0%}, so ships may be hidden"
    return {
        "status": status.value,
        "warning": warning,
        "nodata_fraction": _round_fraction(nodata_fraction),
        "cloud_fraction": _round_fraction(cloud_fraction),
        "cloud_source": None if cloud_fraction is None else cloud_source,
        "is_restricted": bool(areas),
        **_describe_areas(scene, searched, clear),
    }


def _round_fraction(fraction: float | None) -> float | None:
    return None if fraction is None else round(max(0.0, fraction), 4)


def _describe_areas(scene: Scene, searched: shapely.Geometry, clear: shapely.Geometry | None) -> dict[str, Any]:
    """Convert the areas from pixels to GeoJSON geometries and square kilometers, as far as the scene allows."""
    georeference = scene.georeference
    if not georeference:
        return {"searched_km2": round(searched.area * scene.gsd[0] * scene.gsd[1] / 1e6, 4) if scene.gsd else None}
    max_edge_pixels = max(
        _MAX_EDGE_METERS / max(georeference.gsd), max(scene.width, scene.height) / _MAX_EDGES_PER_SIDE
    )
    pixel_areas = {"footprint": shapely.box(0, 0, scene.width, scene.height), "searched_area": searched}
    if clear is not None:
        pixel_areas["clear_area"] = clear
    map_areas = {
        key: project_to_wgs84(area.segmentize(max_edge_pixels), georeference.to_map)
        for key, area in pixel_areas.items()
    }
    geometries = {key: to_geojson_multipolygon(area) for key, area in map_areas.items()}
    return {"searched_km2": round(compute_area_km2(map_areas["searched_area"]), 4), **geometries}


def _sample_mask(mask: np.ndarray, scene: Scene, points: np.ndarray) -> np.ndarray:
    """Look up (N, 2) pixel coordinates of `scene` in an (H, W) mask that covers it at any size."""
    height, width = mask.shape
    x, y = (points * [width / scene.width, height / scene.height]).astype(int).T
    return mask[y, x]


def _find_clear_area(scene: Scene, searched: shapely.Geometry) -> shapely.Geometry | None:
    """Return the part of `searched` that the product's mask does not call cloud, or None if no mask says anything."""
    mask = find_cloud_mask(scene.product) if scene.product and searched.area else None
    if mask is None:
        return None
    has_known_value = False

    def is_clear(points: np.ndarray) -> np.ndarray:
        nonlocal has_known_value
        values = mask.sample(scene, points)
        has_known_value |= not np.isnan(values).all()
        return values != 1

    try:
        clear = _select_area(searched, is_clear)
    except ImageryError as error:
        logger.warning(f"{scene.name}: its cloud mask is ignored: {error}")
        return None
    return clear if has_known_value else None


def _select_area(region: shapely.MultiPolygon, test_points: _PointTest) -> shapely.MultiPolygon:
    """Return the part of `region` that lies in grid cells whose centers pass `test_points`."""
    from rasterio import Affine, features  # noqa: PLC0415 - Most plain images have neither nodata nor a mask.

    selected_parts = []
    for part in region.geoms if len(region.geoms) <= _MAX_SEPARATE_PARTS else [region]:
        start, end = np.floor(part.bounds[:2]), np.ceil(np.subtract(part.bounds[2:], 1e-6))
        cell_counts = (end - start).clip(1, _GRID_SIZE).astype(int)
        cell_size = (end - start).clip(min=1) / cell_counts
        centers = start + (np.dstack(np.meshgrid(*map(np.arange, cell_counts))) + 0.5) * cell_size
        is_selected = test_points(centers.reshape(-1, 2)).reshape(centers.shape[:2])
        transform = Affine(cell_size[0], 0, start[0], 0, cell_size[1], start[1])
        shapes = features.shapes(is_selected.view(np.uint8), is_selected, transform=transform)
        cells = shapely.MultiPolygon([shapely.geometry.shape(geometry) for geometry, _ in shapes])
        selected_parts += keep_polygons(part & shapely.make_valid(cells)).geoms
    return shapely.MultiPolygon(selected_parts)
