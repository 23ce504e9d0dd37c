"""The ships in each named polygon of the AOI at each pass, and the fraction of the polygon that the pass showed."""

from collections import Counter
from collections.abc import Iterator

import shapely

from ..imagery.geo.wgs84 import compute_area_km2, keep_polygons
from ..inference.measurements import DetectionRecord
from ..results.run import Run, RunScene, Table, group_passes
from ..results.schema import Column, Row, is_counted_ship

ZONE_COLUMNS = (
    *(Column(name, str) for name in ("zone", "date", "time", "sensor")),
    Column("ship_count", int),
    *(Column(name, float) for name in ("seen_fraction", "searched_fraction", "zone_km2")),
    Column("cloud_source", str),
)
_ZONE_SEPARATOR = "; "


class _ZoneIndex:
    def __init__(self, zones: dict[str, shapely.Geometry]) -> None:
        self._names, self._tree = list(zones), shapely.STRtree(list(zones.values()))
        shapely.prepare(self._tree.geometries)

    def find_zones(self, geometry: shapely.Geometry | None) -> list[str]:
        """Return the names of the zones that intersect `geometry`, in the AOI's order."""
        indices = sorted(self._tree.query(geometry))
        return [self._names[index] for index in indices if self._tree.geometries[index].intersects(geometry)]

    def find_record_zones(self, record: DetectionRecord) -> list[str]:
        """Return the names of the zones that contain a detection's center."""
        has_position = "longitude" in record and "latitude" in record
        return self.find_zones(shapely.points(record["longitude"], record["latitude"])) if has_position else []


def assign_zones(run: Run) -> None:
    """Set `zone` on each detection in a zone. Where zones overlap, it lists them all."""
    if not run.zones:
        return
    index = _ZoneIndex(run.zones)
    for scene in run.scenes:
        for record in scene.detections:
            if names := index.find_record_zones(record):
                record["zone"] = _ZONE_SEPARATOR.join(names)


def add_zone_table(run: Run) -> None:
    """Add the table "zones", with a row for each zone and pass. A scene that has no time is a pass of its own."""
    if not run.zones:
        return
    index = _ZoneIndex(run.zones)
    rows: dict[str, list[Row]] = {name: [] for name in run.zones}
    for scenes in [*group_passes(run.scenes), *([scene] for scene in run.scenes if not scene.time)]:
        for row in _iter_pass_rows(scenes, run.zones, index):
            rows[row["zone"]].append(row)
    run.tables["zones"] = Table(ZONE_COLUMNS, [row for zone_rows in rows.values() for row in zone_rows])


def _iter_pass_rows(scenes: list[RunScene], zones: dict[str, shapely.Geometry], index: _ZoneIndex) -> Iterator[Row]:
    ships = (record for scene in scenes for record in scene.detections if is_counted_ship(record))
    ship_counts = Counter(name for record in ships for name in index.find_record_zones(record))
    scenes_by_zone: dict[str, list[RunScene]] = {}
    for scene in scenes:
        for name in index.find_zones(scene.searched_area):
            scenes_by_zone.setdefault(name, []).append(scene)
    time = min((scene.time for scene in scenes if scene.time), default=None)
    has_unknown_coverage = any(scene.is_searched and scene.searched_area is None for scene in scenes)
    for name, zone in zones.items():
        if not (time or name in scenes_by_zone or name in ship_counts):
            continue
        row: Row = {
            "zone": name,
            "sensor": scenes[0].fields.get("sensor"),
            "zone_km2": round(compute_area_km2(zone), 4),
        }
        if time:
            row |= {"date": time.date().isoformat(), "time": time.isoformat()}
        if not has_unknown_coverage:
            row |= _measure_coverage(zone, scenes_by_zone.get(name, []))
        # Zero would claim that a zone which was not seen is empty.
        yield row | {"ship_count": ship_counts[name] if ship_counts[name] or row.get("seen_fraction") else None}


def _measure_coverage(zone: shapely.Geometry, scenes: list[RunScene]) -> Row:
    """Return the fractions of `zone` that the scenes of one pass searched, and that they showed free of cloud."""
    searched_parts, clear_parts = [], []  # Each clear part has the fraction of it that is visible.
    for scene in scenes:
        searched_parts.append(keep_polygons(zone & scene.searched_area))
        if scene.clear_area is None:  # The metadata does not say where the cloud is.
            clear_parts.append((1 - (scene.fields.get("cloud_fraction") or 0), searched_parts[-1]))
        else:
            clear_parts.append((1, keep_polygons(zone & scene.clear_area)))
    seen_km2 = covered_km2 = 0.0
    covered = shapely.MultiPolygon()
    for visible_fraction in sorted({fraction for fraction, _ in clear_parts}, reverse=True):
        covered = shapely.union_all(
            [covered, *(part for fraction, part in clear_parts if fraction == visible_fraction)]
        )
        previous_km2, covered_km2 = covered_km2, compute_area_km2(covered)
        seen_km2 += visible_fraction * (covered_km2 - previous_km2)
    zone_km2, sources = compute_area_km2(zone), {scene.fields.get("cloud_source") for scene in scenes}
    return {
        "seen_fraction": round(min(seen_km2 / zone_km2, 1), 4),
        "searched_fraction": round(min(compute_area_km2(shapely.union_all(searched_parts)) / zone_km2, 1), 4),
        "cloud_source": None
        if None in sources
        else max(map(str, sources), default=None),  # "metadata" sorts after "mask".
    }
