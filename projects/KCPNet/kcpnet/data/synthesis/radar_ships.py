"""Rendering of ships for synthetic Sentinel-1 scenes, as coherent sums of point scatterers.

The x axis is range, and the y axis is azimuth.
"""

import numpy as np
from numpy.random import Generator

from ...structures.rotated_boxes import get_axis_vectors
from .geometry import Rectangle, to_rotated_boxes
from .sampling import sample_log_uniform

_LOOK_BANDWIDTH = 0.5  # Cycles per pixel.
_LOOK_COUNT = 4
_PATCH_RADIUS = 44  # Side lobes are rendered up to this many pixels from a ship's center.
_BOX_MARGIN = 2.5  # Pixels on each side, so that a box includes the ship's blur.
_FREQUENCIES = (np.arange(64) - 31.5) / 64 * _LOOK_BANDWIDTH
_PATCH_OFFSETS = np.arange(-_PATCH_RADIUS, _PATCH_RADIUS)
_INVERSE_DFT_MATRIX = np.exp(2j * np.pi * _PATCH_OFFSETS[:, None] * _FREQUENCIES).astype(np.complex64)


def compute_hamming_window(frequencies: np.ndarray) -> np.ndarray:
    """Evaluate the spectral window of the Sentinel-1 processor at `frequencies`, in cycles per pixel."""
    is_in_band = np.abs(frequencies) <= _LOOK_BANDWIDTH / 2
    return (0.72 + 0.28 * np.cos(2 * np.pi * frequencies / _LOOK_BANDWIDTH)) * is_in_band


def _compute_impulse_responses(positions: np.ndarray, defocus: np.ndarray) -> np.ndarray:
    """Return the complex (2 * _PATCH_RADIUS, N) responses along one axis of N points, spread over `defocus` pixels."""
    frequencies = _FREQUENCIES[:, None]
    phases = (np.pi * frequencies * (defocus * frequencies / _LOOK_BANDWIDTH - 2 * positions)).astype(np.float32)
    spectra = compute_hamming_window(frequencies).astype(np.float32) * (np.cos(phases) + 1j * np.sin(phases))
    return _INVERSE_DFT_MATRIX @ spectra


def _sample_scatterers(rng: Generator, ship: Rectangle) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the (N,) offsets from the ship's center as fractions of its length and beam, and the (N,) amplitudes."""
    count = int(8 + ship.length * min(ship.width, 3) * 1.2)
    along = (np.arange(count) + rng.random(count)) / count - 0.5
    # The side that faces the radar forms a dihedral reflector with the sea.
    is_on_side = rng.random(count) < rng.uniform(0, 0.5)
    across = np.where(is_on_side, rng.choice([-0.5, 0.5]), rng.uniform(-0.5, 0.5, count))
    across *= np.sqrt((0.52 - along) / 0.15).clip(max=1)
    amplitudes = rng.lognormal(0, rng.uniform(0.3, 1.0), count)
    amplitudes *= np.exp(np.interp(along, np.linspace(-0.5, 0.5, 7), rng.normal(0, rng.uniform(0.1, 0.5), 7)))
    amplitudes[along < -0.3] *= sample_log_uniform(rng, 1, 2.5)  # The superstructure.
    if rng.random() < 0.25:  # A corner reflector.
        amplitudes[rng.integers(count)] *= sample_log_uniform(rng, 3, 15)
    return along, across, amplitudes


def _render_patch(rng: Generator, ship: Rectangle) -> tuple[np.ndarray, float]:
    """Return a square patch of unscaled power around the ship's center pixel, and its median over the deck."""
    along, across, amplitudes = _sample_scatterers(rng, ship)
    count = len(amplitudes)
    cos, sin = np.cos(ship.heading), np.sin(ship.heading)
    x = ship.x - int(ship.x) - 0.5 + along * ship.length * cos - across * ship.width * sin
    y = ship.y - int(ship.y) - 0.5 + along * ship.length * sin + across * ship.width * cos
    # Elevated scatterers are displaced along range by layover, and along azimuth by the ship's roll.
    heights = rng.random(count) ** 3 * np.where(along < -0.3, 1, 0.35)
    crane_indices = rng.integers(count, size=rng.integers(1 + int(ship.length / 3)))
    heights[crane_indices] = rng.uniform(0.5, 1, len(crane_indices))
    azimuth_shift = sample_log_uniform(rng, 1.5, 14) * rng.choice([-1, 1]) if rng.random() < 0.6 else 0.0
    if ship.length > 12 and rng.random() < 0.4:  # Deck equipment whose displaced echo looks like a separate boat.
        is_equipment = np.abs(along - rng.uniform(-0.45, 0.3)) < 0.08
        heights[is_equipment] = rng.uniform(0.35, 1, is_equipment.sum())
        amplitudes[is_equipment] *= sample_log_uniform(rng, 0.7, 2)
        azimuth_shift = rng.uniform(7, 16) * rng.choice([-1, 1])
    range_responses = _compute_impulse_responses(x + heights * ship.width * rng.uniform(-0.6, 0.6), np.zeros(count))
    defocus = heights * azimuth_shift + rng.normal(0, 1 + abs(azimuth_shift) / 4)
    azimuth_responses = _compute_impulse_responses(y + heights * azimuth_shift, defocus)
    echoes = amplitudes * np.exp(2j * np.pi * rng.random((_LOOK_COUNT, 1, count)))
    patch = (np.abs((azimuth_responses * echoes.astype(np.complex64)) @ range_responses.T) ** 2).sum(axis=0)
    return patch, np.median(patch[np.round(y).astype(int) + _PATCH_RADIUS, np.round(x).astype(int) + _PATCH_RADIUS])


def add_ship(rng: Generator, power: np.ndarray, ship: Rectangle, background_amplitude: float) -> np.ndarray:
    """Draw a ship, and at random its wake.

    Args:
        rng: the source of all randomness.
        power: the (S, S) scene in squared gray levels, which is modified in place.
        ship: the footprint, whose center must be inside the scene.
        background_amplitude: the gray level around the ship. The ship is at least twice as bright.

    Returns:
        The ship's (4,) axis-aligned box as (x0, y0, x1, y1), including its blur.
    """
    patch, median_deck_power = _render_patch(rng, ship)
    min_amplitude = max((2 + 4 / ship.length) * background_amplitude, 70)
    median_deck_amplitude = max(rng.lognormal(np.log(95 * ship.length**0.5), 0.55), min_amplitude)
    patch *= median_deck_amplitude**2 / median_deck_power
    if rng.random() < 0.25:
        _add_wake(rng, power, ship)
    top, left = int(ship.y) - _PATCH_RADIUS, int(ship.x) - _PATCH_RADIUS
    window = power[max(top, 0) : top + len(patch), max(left, 0) : left + len(patch)]
    window += patch[max(-top, 0) :, max(-left, 0) :][: window.shape[0], : window.shape[1]]
    return compute_echo_boxes(to_rotated_boxes([ship]))[0]


def compute_echo_boxes(rotated_boxes: np.ndarray) -> np.ndarray:
    """Return the (N, 4) axis-aligned boxes, as (x0, y0, x1, y1), around the echoes of (N, 5) ships at a GSD of 10 m."""
    half_sizes = np.linalg.norm(get_axis_vectors(rotated_boxes), axis=1) / 2 + _BOX_MARGIN
    return np.hstack([rotated_boxes[:, :2] - half_sizes, rotated_boxes[:, :2] + half_sizes])


def _add_wake(rng: Generator, power: np.ndarray, ship: Rectangle) -> None:
    along, across = ship.compute_local_coordinates(len(power))
    astern = -along - ship.length / 2
    profile = np.exp(-(((across - rng.normal(0, 5) - astern * rng.normal(0, 0.15)) / rng.uniform(1, 4)) ** 2))
    power *= 1 + profile * (astern > 0) * np.exp(-astern.clip(0) / 90) * rng.uniform(-0.7, 1.5)
