"""One-to-one assignment of the detections of a scene to AIS tracks.

Each pair has a gain: the log of the odds that the detection is that vessel rather than one without AIS, given its
position, length and heading. The assignment maximizes the total gain.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import min_weight_full_bipartite_matching
from scipy.spatial import KDTree

from ..imagery.acquisition import Acquisition
from ..imagery.geo.local_frame import LocalFrame, bearings_to_vectors
from ..structures.rotated_boxes import compute_angle_difference
from .records import get_record_values
from .tracks import MIN_MOVING_SPEED, Tracks, VesselStates, compute_outer_products

# Standard errors of a detection against a report that has no gap.
_POSITION_ERROR_METERS = 20.0  # GNSS and the georeference.
_POSITION_ERROR_FRACTION = 0.1  # Of the length: the center of a box is not that of the hull.
_TIMESTAMP_ERROR_SECONDS = 3.0  # A report has the time of its reception.
_LENGTH_ERROR_FRACTION, _LENGTH_ERROR_PIXELS = 0.15, 2.0
_HEADING_ERROR_DEGREES, _HEADING_ERROR_PIXELS = 8.0, 1.5
_MAX_HEADING_ERROR_DEGREES = 45.0  # A less certain heading is ignored.
_HEADING_OUTLIER_FRACTION = 0.15
_DEGREES_OF_FREEDOM = 4  # Errors of position and length have Student's t distribution, whose tails allow for outliers.

# The gate is a distance plus half of the length plus a multiple of the position's standard error.
_GATE_METERS, _GATE_SIGMAS = 100.0, 4.0
# The alternative to a match: a fraction of the detections within a radius has no AIS.
_DARK_FRACTION, _DENSITY_RADIUS_METERS = 0.1, 3000.0
_LOG_LENGTH_RANGE = 3.0  # Their lengths are log-uniform over a factor of 20.

_TIME_STEP_SECONDS = 10  # Between the offsets that are tried if the scene's time is inexact.
_MAX_EVIDENCE_EXTRAPOLATION_SECONDS = 60.0
_TYPICAL_TIME_OFFSET_SECONDS = 300.0  # The scale of an exponential prior.
_PLAUSIBLE_GAIN_MARGIN = 3.0  # An offset is plausible if the best one is at most e³ = 20 times as likely.
# A match needs better than even odds. Between these gains, a detection is neither matched nor known to be dark.
_MIN_PLAUSIBLE_GAIN, _MIN_MATCH_GAIN = -1.5, 1.0


class Targets(NamedTuple):
    """N detections in a `LocalFrame`.

    Attributes:
        points: (N, 2) centers in meters.
        lengths: (N,) in meters, or NaN.
        headings: (N,) directions of their axes in degrees from the y axis, or NaN.
    """

    points: np.ndarray
    lengths: np.ndarray
    headings: np.ndarray

    @classmethod
    def from_records(cls, records: Sequence[Mapping[str, Any]], frame: LocalFrame) -> "Targets":
        """Convert detection records."""
        values = get_record_values(records, "longitude", "latitude", "length_m", "heading_deg")
        return cls(frame.project(values[:, :2]), values[:, 2], values[:, 3] + frame.get_north_bearings(values[:, :2]))


class Pairs(NamedTuple):
    """K candidate pairs: (K,) indices of detections and vessels, and their gains."""

    detection_indices: np.ndarray
    vessel_indices: np.ndarray
    gains: np.ndarray

    def select(self, indices: np.ndarray) -> "Pairs":
        """Return the pairs at `indices`, which may be a mask."""
        return Pairs(*(values[indices] for values in self))


@dataclass(frozen=True)
class SceneMatch:
    """The comparison of a scene's N detections with V tracks.

    Attributes:
        time_offset: the most likely error of the acquisition's time, in seconds.
        plausible_offsets: the least and the greatest plausible error.
        states: the vessels at the most likely time, where they appear in the image.
        pairs: the candidates at that time.
        is_explained: (N,) whether a detection could be a vessel that no other detection takes, at any plausible time.
    """

    time_offset: float
    plausible_offsets: tuple[float, float]
    states: VesselStates
    pairs: Pairs
    is_explained: np.ndarray


def predict_image_states(tracks: Tracks, acquisition: Acquisition, time_offset: float) -> VesselStates:
    """Return where each vessel appears in the image if the acquisition's times are `time_offset` seconds early."""
    states = tracks.estimate_states(np.full(len(tracks.lengths), acquisition.time.timestamp() + time_offset))
    # The sensor sweeps the ground a thousand times faster than a ship moves, so one iteration converges.
    states = tracks.estimate_states(acquisition.compute_times(states.centers) + time_offset)
    velocities = states.velocities
    time_error = math.hypot(_TIMESTAMP_ERROR_SECONDS, min(np.ptp(acquisition.time_error_s), _TIME_STEP_SECONDS) / 2)
    variances = _POSITION_ERROR_METERS**2 + acquisition.gsd_m**2 + (_POSITION_ERROR_FRACTION * tracks.lengths) ** 2
    covariances = states.covariances + compute_outer_products(velocities * time_error)
    shift_errors = acquisition.shift_factor_error_s * np.hypot(*velocities.T)
    if acquisition.shift_factor_s:
        shift_errors = np.hypot(shift_errors, acquisition.shift_factor_s * states.velocity_errors)
        covariances += compute_outer_products(
            shift_errors[:, None] * bearings_to_vectors(acquisition.track_heading_deg)
        )
    else:
        variances += shift_errors**2
    return replace(
        states,
        centers=states.centers + acquisition.compute_azimuth_shifts(states.centers, velocities),
        covariances=covariances + variances[:, None, None] * np.eye(2),
    )


def assign_pairs(pairs: Pairs) -> np.ndarray:
    """Return the indices of the distinct `pairs` that have the greatest total gain and share no detection or vessel."""
    if not len(candidates := np.flatnonzero(pairs.gains > _MIN_MATCH_GAIN)):
        return candidates
    pairs = pairs.select(candidates)
    rows, columns = (np.unique(indices, return_inverse=True)[1] for indices in pairs[:2])
    # Each detection has a column of its own, with no gain, so that a full matching exists. Weights must be nonzero.
    weights = sparse.hstack([sparse.csr_array((pairs.gains + 1, (rows, columns))), sparse.identity(rows.max() + 1)])
    assigned_columns = min_weight_full_bipartite_matching(sparse.csr_matrix(weights), maximize=True)[1]
    return candidates[assigned_columns[rows] == columns]


def match_scene(targets: Targets, tracks: Tracks, acquisition: Acquisition) -> SceneMatch:
    """Compare detections with tracks. If the scene's time is inexact, the moving vessels determine it."""
    tree = KDTree(targets.points)
    neighbor_counts = tree.query_ball_point(targets.points, _DENSITY_RADIUS_METERS, return_length=True)
    dark_densities = _DARK_FRACTION * neighbor_counts / (math.pi * _DENSITY_RADIUS_METERS**2)

    def find_pairs(offset: float) -> tuple[VesselStates, Pairs]:
        states = predict_image_states(tracks, acquisition, offset)
        return states, _find_pairs(targets, tree, dark_densities, tracks, states, acquisition.gsd_m)

    time_errors = acquisition.time_error_s if tracks.has_motion else (0, 0)
    first_step, last_step = (int(error / _TIME_STEP_SECONDS) for error in time_errors)
    offsets = np.arange(first_step, last_step + 1) * float(_TIME_STEP_SECONDS)
    scores, explained_indices = -np.abs(offsets) / _TYPICAL_TIME_OFFSET_SECONDS, []
    for index, offset in enumerate(offsets):
        states, pairs = find_pairs(offset)
        assigned = pairs.select(assign_pairs(pairs))
        is_free = ~np.isin(pairs.vessel_indices, assigned.vessel_indices)
        # A track that is extrapolated far enough passes some detection by chance, so it is no evidence of the time.
        is_evidence = states.is_interpolated | (states.time_gaps <= _MAX_EVIDENCE_EXTRAPOLATION_SECONDS)
        is_evidence &= np.hypot(*states.velocities.T) > MIN_MOVING_SPEED
        scores[index] += assigned.gains[is_evidence[assigned.vessel_indices]].sum()
        explained_indices.append(np.append(assigned.detection_indices, pairs.detection_indices[is_free]))

    plausible_indices = np.flatnonzero(scores >= scores.max() - _PLAUSIBLE_GAIN_MARGIN)
    is_explained = np.isin(np.arange(tree.n), np.concatenate([explained_indices[index] for index in plausible_indices]))
    best_offset, (min_offset, max_offset) = (
        float(offsets[scores.argmax()]),
        offsets[plausible_indices[[0, -1]]].tolist(),
    )
    return SceneMatch(best_offset, (min_offset, max_offset), *find_pairs(best_offset), is_explained)


def _find_pairs(
    targets: Targets, tree: KDTree, dark_densities: np.ndarray, tracks: Tracks, states: VesselStates, gsd: float
) -> Pairs:
    gates = _GATE_METERS + tracks.lengths / 2 + _GATE_SIGMAS * np.sqrt(np.linalg.eigvalsh(states.covariances)[:, 1])
    neighbors = tree.query_ball_point(states.centers, gates)
    vessels = np.repeat(np.arange(len(gates)), [len(indices) for indices in neighbors])
    detections = np.concatenate([[], *neighbors]).astype(int)

    errors = targets.points[detections] - states.centers[vessels]
    squared_distances = np.einsum("ki,kij,kj->k", errors, np.linalg.inv(states.covariances)[vessels], errors)
    peak_densities = 1 / (2 * math.pi * np.sqrt(np.linalg.det(states.covariances)))
    gains = np.log(peak_densities[vessels] / dark_densities[detections]) + _compute_log_kernel(squared_distances, 2)

    length_errors = np.hypot(_LENGTH_ERROR_FRACTION, _LENGTH_ERROR_PIXELS * gsd / tracks.lengths[vessels])
    log_ratios = np.log(np.maximum(targets.lengths[detections], 1) / tracks.vessels.lengths[vessels])
    peak_ratios = np.maximum(_LOG_LENGTH_RANGE / (math.sqrt(2 * math.pi) * length_errors), 1)
    gains += np.nan_to_num(np.log(peak_ratios) + _compute_log_kernel((log_ratios / length_errors) ** 2, 1))

    resolutions = np.degrees(_HEADING_ERROR_PIXELS * gsd / tracks.lengths)
    heading_errors = np.sqrt(_HEADING_ERROR_DEGREES**2 + resolutions**2 + states.heading_errors**2)[vessels]
    differences = compute_angle_difference(targets.headings[detections], states.headings[vessels])
    ratios = 180 / (math.sqrt(2 * math.pi) * heading_errors) * np.exp(-((differences / heading_errors) ** 2) / 2)
    is_informative = heading_errors < _MAX_HEADING_ERROR_DEGREES
    gains += (
        np.nan_to_num(np.log(_HEADING_OUTLIER_FRACTION + (1 - _HEADING_OUTLIER_FRACTION) * ratios)) * is_informative
    )
    return Pairs(detections, vessels, gains).select(gains > _MIN_PLAUSIBLE_GAIN)


def _compute_log_kernel(squared_distances: np.ndarray, dimension_count: int) -> np.ndarray:
    """Return the log density of Student's t distribution, relative to its peak, at squared Mahalanobis distances."""
    return -(_DEGREES_OF_FREEDOM + dimension_count) / 2 * np.log1p(squared_distances / _DEGREES_OF_FREEDOM)
