"""Estimating where each vessel was at a given time, and how uncertain that is."""

from dataclasses import dataclass

import numpy as np

from ..imagery.geo.local_frame import LocalFrame, bearings_to_vectors
from .vessels import Vessels

METERS_PER_SECOND_PER_KNOT = 1852 / 3600
MIN_MOVING_SPEED = 0.5  # In m/s. Below it, the course is noise, or that of a ship that swings at anchor.
_DEFAULT_LENGTH_METERS = 60.0
_MIN_DIFFERENTIATION_SECONDS = 120  # Over less, errors of the timestamps dominate the derivative of the positions.
_DEFAULT_SPEED = 5.0  # In m/s, of a vessel with a single report that has no speed.

# A step between two reports is impossible if it exceeds a distance plus that which a maximum speed covers.
_MAX_POSITION_JITTER_METERS = 200.0
_MAX_SPEED = 55.0  # In m/s, for reports without a speed.
_MAX_SPEED_RATIO, _MAX_SPEED_EXCESS = 1.5, 8.0  # The maximum for reports with one, as a factor and a sum in m/s.

# Standard errors after a gap. A vessel under way deviates from its estimated track by a fraction of the distance run,
# which grows with time. One at anchor swings about its own length, and may have started or stopped moving.
_MIN_DEVIATION_FRACTION, _MAX_DEVIATION_FRACTION = 0.05, 0.5
_DEVIATION_SECONDS = 2000.0
_SWING_SECONDS = 1200.0
_DRIFT_SPEED = 0.05  # In m/s.
_TURN_RATE = 0.05  # In degrees per second.
_ANTENNA_ERROR_FRACTION = 0.3  # Of the length. Antennas are usually near one end.


@dataclass(frozen=True)
class VesselStates:
    """The estimated states of V vessels, in the coordinates of a `LocalFrame`.

    Attributes:
        centers: (V, 2) centers of the hulls in meters, or the antennas if their offsets are unknown.
        velocities: (V, 2) in m/s.
        headings: (V,) directions of the bows in degrees from the y axis, or NaN.
        time_gaps: (V,) seconds to the nearest report.
        is_interpolated: (V,) whether the time is between two reports.
        covariances: (V, 2, 2) of `centers`, in m².
        heading_errors: (V,) standard errors of `headings` that result from the gaps, in degrees.
        velocity_errors: (V,) those of `velocities`, in m/s.
    """

    centers: np.ndarray
    velocities: np.ndarray
    headings: np.ndarray
    time_gaps: np.ndarray
    is_interpolated: np.ndarray
    covariances: np.ndarray
    heading_errors: np.ndarray
    velocity_errors: np.ndarray


def compute_outer_products(vectors: np.ndarray) -> np.ndarray:
    """Return the (N, 2, 2) covariances of errors whose directions and standard deviations are (N, 2) `vectors`."""
    return vectors[:, :, None] * vectors[:, None, :]


class Tracks:
    """The tracks of the vessels near one scene.

    Args:
        reports: the vessels' rows of `ReportDatabase.query_reports`.
        static_data: the result of `ReportDatabase.query_static_data`.
        frame: the coordinates of all results.

    Attributes:
        vessels: the V vessels that have a report.
        lengths: their (V,) lengths in meters, with a typical value for those that are unknown.
        has_motion: whether any of them may be under way.
    """

    def __init__(self, reports: dict[str, np.ndarray], static_data: dict[str, np.ndarray], frame: LocalFrame) -> None:
        points = frame.project(np.column_stack([reports["longitude"], reports["latitude"]]))
        keep = ~_find_outliers(reports["mmsi"], reports["time"], points, reports["speed"])
        reports = {key: values[keep] for key, values in reports.items()}
        mmsis, self._starts, counts = np.unique(reports["mmsi"], return_index=True, return_counts=True)
        self._ends, self._times, self._antennas = self._starts + counts, reports["time"], points[keep]
        self.vessels = Vessels.from_columns(static_data, mmsis)
        self.lengths = np.nan_to_num(self.vessels.lengths, nan=_DEFAULT_LENGTH_METERS)
        vessel_indices = np.repeat(np.arange(len(mmsis)), counts)
        self._sort_keys = vessel_indices + 1j * self._times  # Complex numbers are ordered lexicographically.

        north = frame.get_north_bearings(np.column_stack([reports["longitude"], reports["latitude"]]))
        self._speeds, courses = reports["speed"], reports["course"] + north
        self._velocities = self._speeds[:, None] * bearings_to_vectors(courses)
        self._velocities[self._speeds < MIN_MOVING_SPEED] = 0
        self.has_motion = bool(self._velocities.any())
        is_course_usable = np.isnan(reports["heading"]) & (self._speeds > 2 * MIN_MOVING_SPEED)
        self._headings = np.where(is_course_usable, courses, reports["heading"] + north)

    def get_path(self, index: int, start_time: float, end_time: float) -> np.ndarray:
        """Return one vessel's (N, 2) reported positions between two Unix times, or else the nearest one."""
        rows = slice(self._starts[index], self._ends[index])
        distances = np.abs(self._times[rows] - (start_time + end_time) / 2)
        return self._antennas[rows][distances <= max((end_time - start_time) / 2, distances.min())]

    def estimate_states(self, times: np.ndarray) -> VesselStates:
        """Interpolate or extrapolate each track to its own one of the (V,) Unix `times`."""
        insertion = np.searchsorted(self._sort_keys, np.arange(len(times)) + 1j * times)
        first, second = (np.clip(insertion + step, self._starts, self._ends - 1) for step in (-1, 0))
        first_gaps, second_gaps = np.abs(times - self._times[first]), np.abs(times - self._times[second])
        nearest, time_gaps = np.where(first_gaps <= second_gaps, first, second), np.minimum(first_gaps, second_gaps)
        durations, chords = self._times[second] - self._times[first], self._antennas[second] - self._antennas[first]
        is_between = (durations > 0) & _is_possible_step(chords, durations, self._speeds[first], self._speeds[second])
        first, second = np.where(is_between, first, nearest), np.where(is_between, second, nearest)
        durations = np.where(is_between, durations, 1)
        fractions = np.where(is_between, first_gaps / durations, 0)

        centers = [self._get_centers(rows) for rows in (first, second)]
        mean_velocities = self._compute_mean_velocities(first, second)
        velocities = [
            np.where(np.isnan(self._velocities[rows]), np.nan_to_num(mean_velocities), self._velocities[rows])
            for rows in (first, second)
        ]
        interpolated = _interpolate_hermite(centers, velocities, durations[:, None], fractions[:, None])
        extrapolated = centers[0] + velocities[0] * (times - self._times[nearest])[:, None], velocities[0]
        center, velocity = np.where(is_between[:, None], interpolated, extrapolated)
        reported_velocity = velocities[0] + fractions[:, None] * (velocities[1] - velocities[0])
        velocity = np.where(durations[:, None] < _MIN_DIFFERENTIATION_SECONDS, reported_velocity, velocity)

        turns = (self._headings[second] - self._headings[first] + 180) % 360 - 180
        headings = np.where(np.isnan(turns), self._headings[nearest], self._headings[first] + fractions * turns)
        # Both reports constrain an interpolation, so its error is that of a shorter extrapolation.
        effective_gaps = np.where(is_between, first_gaps * (1 - fractions), time_gaps)
        speeds = np.fmax(self._speeds[first], self._speeds[second])
        speeds = np.where(is_between | np.isnan(speeds), np.fmax(speeds, np.hypot(*mean_velocities.T)), speeds)
        deviations = np.minimum(_MIN_DEVIATION_FRACTION + effective_gaps / _DEVIATION_SECONDS, _MAX_DEVIATION_FRACTION)
        deviations[np.isnan(self._velocities[nearest, 0]) & np.isnan(mean_velocities[:, 0])] = 1
        velocity_errors = np.nan_to_num(speeds, nan=_DEFAULT_SPEED) * deviations
        covariances = self._compute_covariances(effective_gaps, velocity_errors, headings)
        heading_errors = _TURN_RATE * effective_gaps
        return VesselStates(
            center, velocity, headings, time_gaps, is_between, covariances, heading_errors, velocity_errors
        )

    def _get_centers(self, rows: np.ndarray) -> np.ndarray:
        """Return the (V, 2) centers of the hulls in one report of each vessel."""
        axes = bearings_to_vectors(self._headings[rows, None] + np.array([0, 90]))
        return self._antennas[rows] + np.nansum(self.vessels.center_offsets[..., None] * axes, axis=1)

    def _compute_mean_velocities(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """Return the (V, 2) velocities between two reports, or beside one. They are NaN for a track of one report."""
        is_single = first == second
        first = np.where(is_single, np.maximum(first - 1, self._starts), first)
        second = np.where(is_single, np.minimum(second + 1, self._ends - 1), second)
        durations = self._times[second] - self._times[first]
        return (self._antennas[second] - self._antennas[first]) / np.where(durations > 0, durations, np.nan)[:, None]

    def _compute_covariances(self, gaps: np.ndarray, velocity_errors: np.ndarray, headings: np.ndarray) -> np.ndarray:
        swings = self.lengths * np.minimum(gaps / _SWING_SECONDS, 1) + _DRIFT_SPEED * gaps
        # An antenna's offset cannot be applied if it is unknown, or if the heading is.
        offsets, has_heading = np.abs(self.vessels.center_offsets[:, 0]), ~np.isnan(headings)
        antenna_errors = np.where(np.isnan(offsets), _ANTENNA_ERROR_FRACTION * self.lengths, offsets * ~has_heading)
        antenna_covariances = compute_outer_products(
            antenna_errors[:, None] * np.nan_to_num(bearings_to_vectors(headings))
        )
        variances = (velocity_errors * gaps) ** 2 + swings**2 + antenna_errors**2 * ~has_heading / 2
        return variances[:, None, None] * np.eye(2) + antenna_covariances


def _interpolate_hermite(
    points: list[np.ndarray], velocities: list[np.ndarray], durations: np.ndarray, fractions: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the positions and velocities on the cubic curves that have two given points and velocities."""
    chord_velocities, rest = (points[1] - points[0]) / durations, 1 - fractions
    start_excess, end_excess = (velocity - chord_velocities for velocity in velocities)
    bulges = rest * (start_excess * rest - end_excess * fractions)
    return (
        points[0] + durations * fractions * (chord_velocities + bulges),
        chord_velocities + start_excess * rest * (1 - 3 * fractions) + end_excess * fractions * (1 - 3 * rest),
    )


def _is_possible_step(
    steps: np.ndarray, durations: np.ndarray, start_speeds: np.ndarray, end_speeds: np.ndarray
) -> np.ndarray:
    max_speeds = np.nan_to_num(
        _MAX_SPEED_RATIO * np.maximum(start_speeds, end_speeds) + _MAX_SPEED_EXCESS, nan=_MAX_SPEED
    )
    return np.hypot(*steps.T) <= _MAX_POSITION_JITTER_METERS + max_speeds * durations


def _find_outliers(mmsis: np.ndarray, times: np.ndarray, points: np.ndarray, speeds: np.ndarray) -> np.ndarray:
    """Return an (N,) mask of the sorted reports that a vessel could not have reached, between two consistent ones."""

    def is_consistent(step: int) -> np.ndarray:
        steps, durations = points[step:] - points[:-step], times[step:] - times[:-step]
        return (mmsis[step:] == mmsis[:-step]) & _is_possible_step(steps, durations, speeds[:-step], speeds[step:])

    is_outlier, is_jump = np.zeros(len(times), bool), ~is_consistent(1)
    is_outlier[1:-1] = is_jump[:-1] & is_jump[1:] & is_consistent(2)
    return is_outlier
