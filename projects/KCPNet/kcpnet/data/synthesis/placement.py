"""Random placement of ships, moored along a shore or in open water. Lengths are in 10 m pixels."""

import cv2
import numpy as np
from numpy.random import Generator

from .geometry import Rectangle, blur_image, make_unit_vector
from .sampling import sample_log_uniform

_MAX_SHIP_LENGTH = 40
_MOORING_ATTEMPTS_PER_SHIP = 12
_ROW_ATTEMPTS = 20


def sample_moored_ships(rng: Generator, water_mask: np.ndarray, free_mask: np.ndarray, count: int) -> list[Rectangle]:
    """Sample berths along straight stretches of shore, some with several ships side by side.

    Args:
        rng: the source of all randomness.
        water_mask: boolean (S, S).
        free_mask: boolean (S, S), true on unoccupied water. The new ships' pixels are cleared in place.
        count: the maximum number of ships.
    """
    size = len(water_mask)
    ships: list[Rectangle] = []
    for row, column, normal_angle in _sample_shore_points(rng, water_mask, _MOORING_ATTEMPTS_PER_SHIP * count):
        normal = make_unit_vector(normal_angle)  # Points toward the water.
        ship = _sample_ship(rng, size, min_length=6)._replace(heading=normal_angle + rng.choice([-0.5, 0.5]) * np.pi)
        x, y = np.array([column, row]) + 0.5 + normal * (ship.width / 2 + rng.uniform(-1.1, 0.2))
        ship = ship._replace(x=x, y=y)
        quay_x, quay_y = np.array([x, y]) - normal * (ship.width / 2 + 1.2)
        quay_mask = ship._replace(x=quay_x, y=quay_y, width=1).to_mask(size)
        if not quay_mask.any() or water_mask[quay_mask].mean() > 0.4:
            continue
        while len(ships) < count and _try_occupy(ship, free_mask):
            ships.append(ship)
            neighbor_probability = 0.45 if ship.length < 13 else 0.08
            if rng.random() > neighbor_probability:
                break
            x, y = np.array([ship.x, ship.y]) + normal * (ship.width + rng.uniform(0.6, 1.4))
            ship = ship._replace(x=x, y=y, length=ship.length * rng.uniform(0.8, 1.1))
        if len(ships) == count:
            break
    return ships


def sample_stern_moored_row(rng: Generator, water_mask: np.ndarray, free_mask: np.ndarray) -> list[Rectangle]:
    """Sample a row of small ships with their sterns to a quay. The arguments are those of `sample_moored_ships`."""
    size = len(water_mask)
    for row, column, normal_angle in _sample_shore_points(rng, water_mask, _ROW_ATTEMPTS):
        stern = np.array([column, row]) + 0.5
        heading = normal_angle + rng.normal(0, 0.15)
        direction, step = make_unit_vector(heading), make_unit_vector(normal_angle + np.pi / 2)
        mean_length, max_gap = sample_log_uniform(rng, 6, 19), sample_log_uniform(rng, 1, 5)
        ships = []
        for _ in range(rng.integers(2, 9)):
            length = mean_length * rng.uniform(0.75, 1.25)
            width = max(length / rng.uniform(4.8, 6.5), 1.2)
            x, y = stern + step * width / 2 + direction * (length / 2 + rng.uniform(-0.3, 1))
            ship = Rectangle(x, y, length, width, heading + rng.normal(0, 0.03))
            quay_x, quay_y = stern - direction * 2
            is_at_quay = not water_mask[Rectangle(quay_x, quay_y, 3, 2, heading).to_mask(size)].all()
            if not is_at_quay or not _try_occupy(ship, free_mask):
                break
            ships.append(ship)
            stern += step * (width + rng.uniform(0.6, max_gap))
        if ships:
            return ships
    return []


def sample_offshore_ships(rng: Generator, free_mask: np.ndarray, count: int, min_length: float) -> list[Rectangle]:
    """Sample ships that are clear of the shore and of each other.

    Args:
        rng: the source of all randomness.
        free_mask: boolean (S, S), true on unoccupied water. The new ships' pixels are cleared in place.
        count: the maximum number of ships.
        min_length: the minimum ship length, in pixels.
    """
    size = len(free_mask)
    ships = []
    for _ in range(count):
        ship = _sample_ship(rng, size, min_length)
        if free_mask[ship.expand(5, 5).to_mask(size)].all() and _try_occupy(ship, free_mask):
            ships.append(ship)
    return ships


def _sample_shore_points(rng: Generator, water_mask: np.ndarray, count: int) -> list[tuple[int, int, float]]:
    """Return `count` shore pixels as (row, column, angle of the normal toward the water), or none without a shore."""
    shore_pixels = np.argwhere(water_mask & (cv2.erode(water_mask.view(np.uint8), np.ones((3, 3), np.uint8)) == 0))
    if not len(shore_pixels):
        return []
    rows, columns = shore_pixels[rng.integers(len(shore_pixels), size=count)].T
    gradient_y, gradient_x = np.gradient(blur_image(water_mask.astype(np.float32), 2.5))
    return list(zip(rows, columns, np.arctan2(gradient_y[rows, columns], gradient_x[rows, columns]), strict=True))


def _sample_ship(rng: Generator, size: int, min_length: float) -> Rectangle:
    length = sample_log_uniform(rng, min_length, _MAX_SHIP_LENGTH)
    x, y = rng.uniform(6, size - 6, 2)
    beam = max(length / rng.uniform(4.8, 7.5), rng.uniform(0.9, 1.5))
    return Rectangle(x, y, length, beam, rng.uniform(0, 2 * np.pi))


def _try_occupy(ship: Rectangle, free_mask: np.ndarray) -> bool:
    """Clear the ship's pixels in `free_mask` if they are mostly free, and return whether they were."""
    size = len(free_mask)
    interior = ship.expand(0, -min(1.5, ship.width - 0.2)).to_mask(size)
    is_in_image = 0 < min(ship.x, ship.y) < max(ship.x, ship.y) < size
    if not is_in_image or not interior.any() or free_mask[interior].mean() < 0.9:
        return False
    free_mask[ship.expand(1, -0.8).to_mask(size)] = False
    return True
