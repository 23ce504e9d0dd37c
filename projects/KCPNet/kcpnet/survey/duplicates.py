"""Ships that overlapping scenes of one satellite pass show more than once."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import product

from ..inference.measurements import DetectionRecord
from ..results.run import MAX_PASS_GAP_SECONDS, Run, RunScene, group_passes

_EARTH_RADIUS_METERS = 6_371_000
_DEFAULT_GSD_METERS = 10  # For the results of earlier releases, which record none.
# Ships that lie side by side are at least their mean beam apart, and bow to stern at least their mean length.
_ACROSS_GATE_BEAMS = 0.6
_ALONG_GATE_LENGTHS = 0.5  # A scene's edge can cut off a part of a ship, which moves its center by up to this much.
_MAX_GATE_METERS = 250  # Half the length of the longest ships.

_Cell = tuple[int, ...]


@dataclass(eq=False)
class _Ship:
    """A detection that has a position, with its size in meters."""

    record: DetectionRecord
    scene: RunScene
    position: tuple[float, float, float]  # Geocentric, which is continuous at the antimeridian and the poles.
    length: float
    beam: float
    gsd: float
    matched_scenes: set[RunScene] = field(default_factory=set)


def mark_duplicates(run: Run) -> None:
    """Set `duplicate_of` on each detection of a ship that an earlier scene of the same pass also shows."""
    for scenes in group_passes(run.scenes):
        for duplicate, first in _iter_matches(scenes):
            duplicate.record["duplicate_of"] = first.record["id"]
    if match := next(_iter_matches([scene for scene in run.scenes if not scene.time]), None):
        run.summary.append(
            f"{match[1].scene.name} and {match[0].scene.name} have ships at the same position, "
            "but no acquisition time, so both are counted. If they are one pass, give --time"
        )


def _iter_matches(scenes: list[RunScene]) -> Iterator[tuple[_Ship, _Ship]]:
    """Yield each duplicate and its first detection. Each scene is matched one to one, the closest pairs first."""
    if len(scenes) < 2:
        return
    first_ships: dict[_Cell, list[_Ship]] = defaultdict(list)
    for scene in scenes:
        ships = [_make_ship(record, scene) for record in scene.detections if {"longitude", "latitude"} <= record.keys()]
        pairs = [
            (distance, ship, first)
            for ship in ships
            for cell in _iter_cells(ship, _MAX_GATE_METERS)
            for first in first_ships.get(cell, ())
            if (distance := _compute_gate_distance(ship, first)) <= 1
        ]
        duplicates = set()
        for _, ship, first in sorted(pairs, key=lambda pair: pair[0]):
            if ship not in duplicates and scene not in first.matched_scenes:
                duplicates.add(ship)
                first.matched_scenes.add(scene)
                yield ship, first
        for ship in ships:
            if ship not in duplicates:
                first_ships[next(_iter_cells(ship, 0))].append(ship)


def _make_ship(record: DetectionRecord, scene: RunScene) -> _Ship:
    longitude, latitude = math.radians(record["longitude"]), math.radians(record["latitude"])
    radius, z = _EARTH_RADIUS_METERS * math.cos(latitude), _EARTH_RADIUS_METERS * math.sin(latitude)
    gsd = scene.fields.get("gsd_m") or _DEFAULT_GSD_METERS
    x0, y0, x1, y1 = record["box"]
    size = min(x1 - x0, y1 - y0) * gsd / 2  # The box of a diagonal ship is much wider than its beam.
    position = radius * math.cos(longitude), radius * math.sin(longitude), z
    return _Ship(record, scene, position, record.get("length_m", size), record.get("beam_m", size), gsd)


def _iter_cells(ship: _Ship, radius: float) -> Iterator[_Cell]:
    """Yield the cells of a geocentric grid that are within `radius` meters of `ship` on each axis."""
    cell_size = 2 * _MAX_GATE_METERS
    return product(*({int((value + offset) // cell_size) for offset in (-radius, radius)} for value in ship.position))


def _compute_gate_distance(ship: _Ship, other: _Ship) -> float:
    """Return the offset between two detections as a multiple of the most that one ship's can differ."""
    times = ship.scene.time, other.scene.time
    if math.dist(ship.position, other.position) > _MAX_GATE_METERS or (
        times[0] and times[1] and abs((times[0] - times[1]).total_seconds()) > MAX_PASS_GAP_SECONDS
    ):
        return math.inf
    longitude_offset = (ship.record["longitude"] - other.record["longitude"] + 180) % 360 - 180
    east = math.radians(longitude_offset) * _EARTH_RADIUS_METERS * math.cos(math.radians(ship.record["latitude"]))
    north = math.radians(ship.record["latitude"] - other.record["latitude"]) * _EARTH_RADIUS_METERS
    longer = ship if ship.length > other.length else other
    heading, gsd = math.radians(longer.record.get("heading_deg", 0)), max(ship.gsd, other.gsd)
    along = east * math.sin(heading) + north * math.cos(heading)
    across = east * math.cos(heading) - north * math.sin(heading)
    along_gate = max(_ALONG_GATE_LENGTHS * longer.length, gsd)
    across_gate = max(_ACROSS_GATE_BEAMS * (ship.beam + other.beam) / 2, gsd)
    return math.hypot(along / along_gate, across / across_gate)
