"""Compare AIS matching with nearest-neighbor matching, on simulated crowded anchorages.

The simulation shares no model with the matcher. Ships swing on their cables in a turning tide, or steer and change
speed at random. Reception fails in bursts. A radar image is formed by finding each ship's closest approach to a moving
satellite. The reports go through a CSV file and the same stage as in `kcpnet detect`.
"""

import argparse
import csv
from collections import Counter
from dataclasses import asdict, replace
from datetime import datetime, timedelta, timezone
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
from rasterio import warp
from scipy.spatial.distance import cdist
from tabulate import tabulate

from kcpnet.ais import create_ais_stages
from kcpnet.imagery.acquisition import estimate_acquisition
from kcpnet.results.run import Run, RunScene

_ORIGIN = (104.0, 1.2)
_CRS = f"+proj=aeqd +lon_0={_ORIGIN[0]} +lat_0={_ORIGIN[1]} +datum=WGS84"
_TIME = datetime(2026, 6, 1, 22, 48, tzinfo=timezone.utc)  # Of a descending radar pass.
_SECONDS = np.arange(-3600, 3601, 10)  # Relative to the acquisition.
_NOW = len(_SECONDS) // 2
_KNOT = 1852 / 3600
_NEIGHBOR_RADIUS_METERS = 500
_HEADER = ("mmsi", "time", "longitude", "latitude", "sog", "cog", "heading", "length", "to_bow", "to_stern")


class Scenario(NamedTuple):
    """The conditions of a simulation.

    Attributes:
        is_radar: whether moving ships are displaced in the image.
        mean_outage_seconds: the mean duration of an outage of reception. They fill a third of the time.
        has_antenna_offsets: whether the file has them, as the Danish files do and MarineCadastre's do not.
        max_time_error_seconds: the image is up to this much later than the scene's time, as in a Sentinel-2 name.
    """

    is_radar: bool
    mean_outage_seconds: float
    has_antenna_offsets: bool = True
    max_time_error_seconds: float = 0


SCENARIOS = {
    "radar": Scenario(True, 300),
    "optical": Scenario(False, 300),
    "radar, no antenna offsets": Scenario(True, 300, has_antenna_offsets=False),
    "optical, datatake time": Scenario(False, 300, max_time_error_seconds=600),
    "radar, long outages": Scenario(True, 1200),
}


def to_vectors(bearings: np.ndarray | float) -> np.ndarray:
    """Convert bearings in degrees to east and north components."""
    return np.stack([np.sin(np.radians(bearings)), np.cos(np.radians(bearings))], axis=-1)


def to_lonlat(points: np.ndarray) -> np.ndarray:
    """Convert (N, 2) meters east and north of the origin to degrees."""
    return np.transpose(warp.transform(_CRS, "EPSG:4326", *points.T))


def simulate_ships(rng: np.random.Generator, count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the (N,) lengths, (N, T, 2) centers and (N, T) headings of ships at a density of 3 per km²."""
    half_side = 500 * np.sqrt(count / 3)
    tide = rng.uniform(0, 360) + rng.choice([0, 60, 180]) * np.tanh((_SECONDS - rng.uniform(-3600, 3600)) / 1500) / 2
    lengths: list[float] = []
    centers: list[np.ndarray] = []
    headings: list[np.ndarray] = []
    while len(lengths) < count:
        length: float = rng.choice([45, 110, 183, 230, 330], p=[0.2, 0.2, 0.3, 0.2, 0.1]) * rng.lognormal(0, 0.08)
        point, draw = rng.uniform(-half_side, half_side, 2), rng.random()
        if draw < 0.05 and lengths and lengths[-1] > 150:  # A bunker barge or a lighter alongside the previous ship.
            length = rng.uniform(50, 120)
            heading, center = headings[-1], centers[-1] + to_vectors(headings[-1] + 90) * (lengths[-1] + length) / 12
        else:
            if draw < 0.25:  # Under way, with alterations of course and speed that may stop the ship.
                turns, changes = (rng.normal(0, scale, 721) * (rng.random(721) < 0.025) for scale in (30, 1.5))
                turns, changes = (np.convolve(steps, np.ones(12) / 12, "same").cumsum() for steps in (turns, changes))
                heading = rng.uniform(0, 360) + turns
                speeds = np.clip(rng.uniform(2, 8) + changes - changes[_NOW], 0, 11)
                path = (10 * (speeds[:, None] * to_vectors(heading + rng.normal(0, 4)))).cumsum(axis=0)
            else:  # At anchor, yawing about the tide's direction.
                phases = 2 * np.pi * (_SECONDS / rng.uniform(400, 1200) + rng.random())
                yaw, direction = rng.uniform(3, 25), tide + rng.normal(0, 15)
                heading = direction + yaw * np.sin(phases)
                cable = rng.uniform(80, 220) * to_vectors(direction + yaw * np.cos(phases))
                path = -cable - length / 2 * to_vectors(heading)
            center = point + path - path[_NOW]
            clearances = [np.hypot(*(other[_NOW] - point)) for other in centers] - (np.array(lengths) + length) / 2
            if (clearances < 50).any():
                continue
        lengths.append(length)
        centers.append(center)
        headings.append(heading)
    return np.array(lengths), np.array(centers), np.array(headings)


def simulate_reports(
    rng: np.random.Generator, length: float, centers: np.ndarray, headings: np.ndarray, scenario: Scenario
) -> np.ndarray:
    """Return one ship's (K, 9) seconds, x, y, speed, course, heading, length, and distances to the bow and stern."""
    bow_fraction = rng.choice([0.15, 0.5, 0.83], p=[0.2, 0.15, 0.65])
    antennas = centers + (0.5 - bow_fraction) * length * to_vectors(headings)
    velocities = np.gradient(antennas, 10, axis=0) + rng.normal(0, 0.05, antennas.shape)
    speeds = np.hypot(*velocities.T)
    switch_times = -20_000 + rng.exponential(np.tile([2, 1], 200) * scenario.mean_outage_seconds).cumsum()
    is_received = (np.searchsorted(switch_times, _SECONDS) % 2 == 0) & (rng.random(len(_SECONDS)) < 0.8)
    periods = np.where(speeds > 3 * _KNOT, 3 if length < 60 else 1, 18)  # In steps of 10 s.
    is_sent = (np.arange(len(_SECONDS)) + rng.integers(18)) % periods == 0
    antennas += rng.normal(0, 5, 2) + rng.normal(0, 4, antennas.shape)
    antennas += rng.normal(0, 5000, antennas.shape) * (rng.random((len(antennas), 1)) < 0.003)
    has_heading = rng.random() > (0.5 if length < 60 else 0.1)
    reported_length = length * rng.choice([1, np.nan, rng.lognormal(0, 0.5)], p=[0.92, 0.05, 0.03])
    fractions = np.array([bow_fraction, 1 - bow_fraction])[:: -1 if rng.random() < 0.03 else 1]
    has_offsets = scenario.has_antenna_offsets and rng.random() > 0.05
    dimensions = reported_length * np.array([1, *(fractions if has_offsets else [np.nan] * 2)])
    columns = [
        _SECONDS + rng.exponential(2, len(_SECONDS)).round(),
        antennas,
        (speeds / _KNOT).round(1),
        np.degrees(np.arctan2(*velocities.T)).round(1) % 360,
        (headings + rng.normal(0, 2)).round() % 360 if has_heading else np.full(len(headings), 511),
        np.tile(dimensions.round(), (len(headings), 1)),
    ]
    return np.column_stack(columns)[is_sent & is_received]


def form_radar_image(points: np.ndarray, velocities: np.ndarray, ground_range: float) -> np.ndarray:
    """Return the (N, 2) positions at which a satellite that flies at 192° sees ships: where it is nearest to each."""
    forward, right = to_vectors(np.array([192, 282]))
    relative_points, relative_velocities = points + ground_range * right, velocities - 6750 * forward
    times = -(relative_points * relative_velocities).sum(axis=1) / (relative_velocities**2).sum(axis=1)
    return (points @ right)[:, None] * right + 6750 * times[:, None] * forward


def simulate_scene(
    rng: np.random.Generator, scenario: Scenario, ship_count: int
) -> tuple[np.ndarray, np.ndarray, dict[int, np.ndarray]]:
    """Return (N, 4) detections as x, y, length and heading, their (N,) true MMSIs or 0, and the reports by MMSI."""
    lengths, centers, headings = simulate_ships(rng, ship_count)
    mmsis = np.where(rng.random(ship_count) < 0.15, 0, 563_000_000 + np.arange(ship_count))
    reports = {
        int(mmsi): simulate_reports(rng, lengths[index], centers[index], headings[index], scenario)
        for index, mmsi in enumerate(mmsis)
        if mmsi
    }
    points = centers[:, _NOW]
    if scenario.is_radar:
        points = form_radar_image(points, (centers[:, _NOW + 1] - centers[:, _NOW - 1]) / 20, rng.uniform(360e3, 610e3))
    along_errors = (0.08 * lengths * rng.normal(size=ship_count))[:, None] * to_vectors(headings[:, _NOW])
    points = points + along_errors + rng.normal(0, 12, 2) + rng.laplace(0, 7, points.shape)
    measured_lengths = lengths * rng.lognormal(0.05, 0.12, ship_count) + rng.uniform(0, 20, ship_count)
    is_axis_wrong = rng.random(ship_count) < np.where(lengths < 60, 0.4, 0.05)
    axes = headings[:, _NOW] + np.where(is_axis_wrong, rng.uniform(0, 180, ship_count), rng.laplace(0, 5, ship_count))
    is_detected = rng.random(ship_count) < np.where(lengths < 60, 0.7, 0.95)
    extent = np.abs(centers[:, _NOW]).max()
    false_positives = rng.uniform([-extent, -extent, 20, 0], [extent, extent, 120, 180], (ship_count // 30, 4))
    detections = np.vstack([np.column_stack([points, measured_lengths, axes % 180])[is_detected], false_positives])
    return detections, np.append(mmsis[is_detected], np.zeros(len(false_positives), int)), reports


def match_with_kcpnet(
    detections: np.ndarray, reports: dict[int, np.ndarray], scenario: Scenario, time_error: float
) -> np.ndarray:
    """Return the (N,) MMSIs that the AIS stage assigns: 0 for a dark detection, and −1 if it cannot tell."""
    time = _TIME - timedelta(seconds=time_error)
    acquisition = estimate_acquisition(time, _ORIGIN, "sentinel1" if scenario.is_radar else "sentinel2")
    if not scenario.max_time_error_seconds:
        acquisition = replace(acquisition, time_error_s=(-1, 1))
    keys = ("longitude", "latitude", "length_m", "heading_deg")
    values = np.column_stack([to_lonlat(detections[:, :2]), detections[:, 2:]]).tolist()
    records: list[dict[str, Any]] = [
        {"id": str(index), **dict(zip(keys, row, strict=True))} for index, row in enumerate(values)
    ]
    fields = {"image": "simulated", "status": "ok", "time": time.isoformat()}
    scene = RunScene("simulated", fields | {"acquisition": asdict(acquisition) | {"time": fields["time"]}}, records)
    rows = np.vstack([np.insert(rows, 0, mmsi, axis=1) for mmsi, rows in reports.items()])
    rows[:, 1] += _TIME.timestamp()
    rows[:, 2:4] = to_lonlat(rows[:, 2:4])
    with TemporaryDirectory() as directory:
        with (path := Path(directory, "ais.csv")).open("w", newline="") as file:
            csv.writer(file).writerows([_HEADER, *rows.tolist()])
        for stage in create_ais_stages(path):
            stage(Run("simulated", Path(directory), [scene]))
    return np.array([record.get("mmsi", 0 if record["ais_status"] == "dark" else -1) for record in records])


def match_nearest_neighbors(detections: np.ndarray, reports: dict[int, np.ndarray], time_error: float) -> np.ndarray:
    """Return (N,) MMSIs or 0, by interpolating each track linearly and pairing the nearest points first, one to one."""
    tracks = {mmsi: rows[rows[:, 0].argsort()] for mmsi, rows in reports.items() if len(rows)}
    points = [[np.interp(-time_error, rows[:, 0], rows[:, axis]) for axis in (1, 2)] for rows in tracks.values()]
    distances, mmsis = cdist(detections[:, :2], points), np.zeros(len(detections), int)
    while distances.min() <= _NEIGHBOR_RADIUS_METERS:
        row, column = np.unravel_index(distances.argmin(), distances.shape)
        mmsis[row] = list(tracks)[column]
        distances[row] = distances[:, column] = np.inf
    return mmsis


def evaluate_scenario(scenario: Scenario, seeds: range, ship_count: int = 150) -> dict[str, dict[str, float]]:
    """Return the figures of each method in percent, and its number of matches."""
    counts = {"KCPNet": Counter[str](), "nearest neighbor": Counter[str]()}
    for seed in seeds:
        rng = np.random.default_rng(seed)
        detections, true_mmsis, reports = simulate_scene(rng, scenario, ship_count)
        time_error = rng.uniform(0, scenario.max_time_error_seconds)
        results = (
            match_with_kcpnet(detections, reports, scenario, time_error),
            match_nearest_neighbors(detections, reports, time_error),
        )
        for counter, mmsis in zip(counts.values(), results, strict=True):
            masks = {"matched": mmsis > 0, "right": (mmsis > 0) & (mmsis == true_mmsis), "with_ais": true_mmsis > 0}
            masks |= {"dark": mmsis == 0, "right_dark": (mmsis == 0) & (true_mmsis == 0), "no_ais": true_mmsis == 0}
            counter.update({key: int(mask.sum()) for key, mask in masks.items()})
    return {
        method: {
            "matches": counter["matched"],
            "matches that are right": 100 * counter["right"] / counter["matched"],
            "AIS ships identified": 100 * counter["right"] / counter["with_ais"],
            "dark that are right": 100 * counter["right_dark"] / counter["dark"],
            "dark targets found": 100 * counter["right_dark"] / counter["no_ais"],
        }
        for method, counter in counts.items()
    }


def main() -> None:
    """Print a Markdown table with a row for each scenario and method."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scenes", type=int, default=20, help="scenes per scenario (default: %(default)s)")
    parser.add_argument("--seed", type=int, default=2000, help="the first scene's seed (default: %(default)s)")
    args = parser.parse_args()
    rows = [
        {"scenario": name, "method": method, **figures}
        for name, scenario in SCENARIOS.items()
        for method, figures in evaluate_scenario(scenario, range(args.seed, args.seed + args.scenes)).items()
    ]
    print(tabulate(rows, "keys", tablefmt="pipe", floatfmt=".1f"))


if __name__ == "__main__":
    main()
