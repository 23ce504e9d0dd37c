"""Which items of a catalog's response to search: those in the AOI, in their newest processing."""

import math
import re
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import shapely

from ..imagery.acquisition_time import parse_time
from ..imagery.geo.wgs84 import keep_polygons, project_to_wgs84
from ..imagery.products.stac_source import ItemSource

_FOOTPRINT_TOLERANCE_DEGREES = 0.01  # Catalogs simplify footprints.
_MAX_TIME_SHIFT_SECONDS = 10  # Reprocessing moves a scene's time slightly. Sentinel-1 slices are 25 s apart.
_MIN_SAME_FOOTPRINT_IOU = 0.9  # Identifies a scene that has no tile name.
_TILE_PROPERTIES = (("grid:code",), ("s2:mgrs_tile",), ("landsat:wrs_path", "landsat:wrs_row"))
_TILE_ID_PATTERN = re.compile(r"_T?(\d\d[A-Z]{3})(?:_|$)|^L[A-Z]\d\d_\w{4}_(\d{6})_")
# In order of precedence. `updated` and `created` date only the catalog's record.
_VERSION_PROPERTIES = ("s2:processing_baseline", "processing:version")
_PROCESSING_TIME_PROPERTIES = ("s2:generation_time", "processing:datetime", "updated", "created")


@dataclass(frozen=True, eq=False)
class CatalogScene:
    """One item of a catalog.

    Attributes:
        id: the item's ID.
        source: the input that opens it.
        time: the acquisition time in UTC, or None.
        cloud_percent: the cloud cover of the whole scene, or None if the item declares none.
        footprint: its outline in WGS84 degrees, or None.
        series: the platform, the polarizations and the tile, which all processings of an acquisition share.
        processing_rank: is greater for a newer processing.
    """

    id: str
    source: ItemSource
    time: datetime | None
    cloud_percent: float | None
    footprint: shapely.Geometry | None
    series: tuple[str, str, str]
    processing_rank: tuple[Any, ...]

    @classmethod
    def from_item(cls, item: dict[str, Any], source: ItemSource) -> "CatalogScene":
        """Describe `item`. A malformed field counts as missing."""
        properties = item["properties"] if isinstance(item.get("properties"), dict) else {}
        identifier, cloud_percent = str(item.get("id")), None
        with suppress(KeyError, TypeError, ValueError):
            if 0 <= (value := float(properties["eo:cloud_cover"])) <= 100:  # Landsat declares -1 if it is unknown.
                cloud_percent = value
        platform, polarizations = (str(properties.get(key)).lower() for key in ("platform", "sar:polarizations"))
        times = [parse_time(str(properties.get(key))) for key in _PROCESSING_TIME_PROPERTIES]
        rank = (
            *(_parse_numbers(properties.get(key)) for key in _VERSION_PROPERTIES),
            *(time.timestamp() if time else -math.inf for time in times),
            _parse_numbers(identifier),  # It ends with a processing date or a sequence number.
        )
        return cls(
            identifier,
            source,
            parse_time(str(properties.get("datetime") or properties.get("start_datetime"))),
            cloud_percent,
            _parse_footprint(item.get("geometry")),
            (platform, polarizations, _find_tile(identifier, properties)),
            rank,
        )

    def may_intersect(self, aoi: shapely.STRtree) -> bool:
        """Return False only if the footprint is outside all polygons of `aoi`."""
        return self.footprint is None or _intersects_aoi(self.footprint.buffer(_FOOTPRINT_TOLERANCE_DEGREES), aoi)

    def supersedes(self, older: "CatalogScene", aoi: shapely.STRtree) -> bool:
        """Return whether this is the same acquisition as `older`, of the same `series`, and covers its part of `aoi`.

        The coverage matters because Sentinel-2 delivers a tile at the border of two datastrips as two products.
        """
        if not (self.time and older.time) or abs((self.time - older.time).total_seconds()) > _MAX_TIME_SHIFT_SECONDS:
            return False
        has_tile = bool(self.series[-1])
        if self.footprint is None or older.footprint is None:
            return has_tile
        iou = (self.footprint & older.footprint).area / (self.footprint | older.footprint).area
        uncovered = older.footprint - self.footprint.buffer(_FOOTPRINT_TOLERANCE_DEGREES)
        return (has_tile or iou >= _MIN_SAME_FOOTPRINT_IOU) and not _intersects_aoi(uncovered, aoi)


def select_newest_processings(scenes: list[CatalogScene], aoi: shapely.STRtree) -> list[CatalogScene]:
    """Return the scenes that no other supersedes, by time and ID."""
    kept_scenes: dict[tuple[Any, ...], list[CatalogScene]] = defaultdict(list)
    for scene in sorted(scenes, key=lambda scene: scene.processing_rank, reverse=True):
        newer_scenes = kept_scenes[scene.series, scene.time and scene.time.date()]
        if not any(newer.supersedes(scene, aoi) for newer in newer_scenes):
            newer_scenes.append(scene)
    newest_scenes = (scene for group in kept_scenes.values() for scene in group)
    return sorted(newest_scenes, key=lambda scene: (scene.time.timestamp() if scene.time else math.inf, scene.id))


def _intersects_aoi(geometry: shapely.Geometry, aoi: shapely.STRtree) -> bool:
    return bool(len(aoi.query(geometry, "intersects")))


def _parse_numbers(value: Any) -> list[float]:
    return [float(digits) for digits in re.findall(r"\d+", str(value))]


def _find_tile(identifier: str, properties: dict[str, Any]) -> str:
    """Return the MGRS tile or the WRS path and row, or an empty string."""
    if match := _TILE_ID_PATTERN.search(identifier):
        return match[1] or match[2]
    keys = next((keys for keys in _TILE_PROPERTIES if keys[0] in properties), ())
    return " ".join(str(properties.get(key)) for key in keys)


def _parse_footprint(geometry: Any) -> shapely.Geometry | None:
    """Return the valid polygons of a GeoJSON geometry, cut at the antimeridian, or None if it has none."""
    with suppress(AttributeError, LookupError, TypeError, ValueError, shapely.errors.ShapelyError):
        polygons = project_to_wgs84(shapely.geometry.shape(geometry), lambda points: points)
        return keep_polygons(shapely.make_valid(polygons)) or None
    return None
