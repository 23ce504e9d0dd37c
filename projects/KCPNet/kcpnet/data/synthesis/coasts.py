"""Procedural coastlines. Lengths are in 10 m pixels."""

import cv2
import numpy as np
from numpy.random import Generator

from .geometry import Rectangle, blur_image, fill_polygon, make_unit_vector, remove_small_components
from .sampling import sample_log_uniform, sample_noise

_SUPERSAMPLING_FACTOR = 4  # Antialiases piers and bridges.
_MIN_ISLAND_AREA = 30  # A smaller island cannot be distinguished from a ship.


def sample_coast(rng: Generator, size: int, coast_type: str) -> np.ndarray:
    """Sample a land mask.

    Args:
        rng: the source of all randomness.
        size: the mask's width and height.
        coast_type: "harbor" (with piers), "river" (with bridges), "islands" or "shore".

    Returns:
        (size, size), the fraction of each pixel that is land.
    """
    if coast_type == "islands":
        elevation = sample_noise(rng, size, sample_log_uniform(rng, 20, 80), rng.uniform(1.7, 2.2))
        islands = remove_small_components(elevation > rng.uniform(0.8, 2.2), _MIN_ISLAND_AREA)
        return blur_image(islands.astype(np.float32), 0.6)
    x, y = rng.uniform(0.3, 0.7, 2) * size
    axis = Rectangle(x, y, 0, 0, rng.uniform(0, 2 * np.pi))  # The shoreline, or the river's centerline.
    along, across = axis.compute_local_coordinates(size)
    if coast_type == "shore":
        return (0.5 - across + sample_noise(rng, size, 90, 2) * sample_log_uniform(rng, 2, 25)).clip(0, 1)
    river_width = sample_log_uniform(rng, 7, 60)  # Also drawn for harbors; moving it would change the seeded scenes.
    if coast_type == "river":
        bank_distance = np.abs(across + np.sin(along / rng.uniform(25, 90)) * rng.uniform(0, 14)) - river_width / 2
        land = (0.5 + bank_distance + sample_noise(rng, size, 30, 2) * rng.uniform(0, 1.2)).clip(0, 1)
        structures = _sample_bridges(rng, axis, size)
    else:
        land = (0.5 - across).clip(0, 1)
        structures = _sample_piers(rng, axis, size)
    canvas = np.zeros((size * _SUPERSAMPLING_FACTOR, size * _SUPERSAMPLING_FACTOR), np.uint8)
    for structure in structures:
        fill_polygon(canvas, structure.to_corners() * _SUPERSAMPLING_FACTOR, 255)
    return np.maximum(land, cv2.resize(canvas, (size, size), interpolation=cv2.INTER_AREA) / np.float32(255))


def _make_segment(start: np.ndarray, heading: float, length: float, width: float) -> tuple[Rectangle, np.ndarray]:
    """Return a line segment with square caps as a rectangle, and its (2,) end point."""
    end = start + length * make_unit_vector(heading)
    x, y = (start + end) / 2
    return Rectangle(x, y, length + width, width, heading), end


def _sample_bridges(rng: Generator, river: Rectangle, size: int) -> list[Rectangle]:
    offsets = rng.uniform(-0.4, 0.4, (rng.integers(3), 2)) * size
    return [
        Rectangle(river.x + x, river.y + y, 2 * size, rng.uniform(1, 4), river.heading + rng.normal(np.pi / 2, 0.2))
        for x, y in offsets
    ]


def _sample_piers(rng: Generator, shoreline: Rectangle, size: int) -> list[Rectangle]:
    piers = []
    heading = shoreline.heading + np.pi / 2 + rng.choice([0, rng.uniform(-0.7, 0.7)])
    offset = -size / 2 + rng.uniform(0, 30)
    while offset < size / 2:
        start = np.array([shoreline.x, shoreline.y]) + offset * make_unit_vector(shoreline.heading)
        width = sample_log_uniform(rng, 1, 22)
        pier, end = _make_segment(start, heading, sample_log_uniform(rng, 8, 70), width)
        piers.append(pier)
        if width < 4 and rng.random() < 0.4:
            breakwater_heading = heading + rng.choice([-1, 1]) * rng.uniform(0.4, 1.6)
            breakwater, _ = _make_segment(end, breakwater_heading, sample_log_uniform(rng, 8, 70), width)
            piers.append(breakwater)
        offset += width + sample_log_uniform(rng, 12, 90)
    return piers
