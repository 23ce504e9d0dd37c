"""Ship-sized objects that are not ships, for synthetic Sentinel-2 scenes. Lengths are in 10 m pixels.

Images are square, (S, S, 5) reflectance in `optical_sources.BANDS`, and are modified in place.
Masks are boolean (S, S).
"""

import cv2
import numpy as np
from numpy.random import Generator

from .geometry import Rectangle, blur_image
from .optical_ships import FOAM_COLOR, blend_layer, sample_band_gains, sample_paint_color
from .sampling import sample_log_uniform, sample_noise

# The reflectance that floating matter adds to the water's. It is wet, so unlike a ship it is dark in B11.
_DRIFT_COLORS = np.array(
    [
        [0.02, 0.1, 0.12, 0.12, 0.11],  # Foam.
        [0.03, 0.2, 0.03, 0.015, -0.005],  # Sargassum.
        [0.03, 0.12, 0.05, 0.04, 0.03],  # Debris.
    ]
)
_POND_COLORS = np.array(
    [
        [0.015, 0.025, 0.02, 0.03, 0.02],  # Clear.
        [0.02, 0.06, 0.05, 0.08, 0.04],  # Algae.
        [0.03, 0.12, 0.17, 0.14, 0.08],  # Silt.
    ]
)
_ROCK_COLOR = np.array([0.2, 0.17, 0.12, 0.1, 0.075])


def add_drift_lines(rng: Generator, image: np.ndarray, water_mask: np.ndarray) -> None:
    """Add thin, broken lines of foam, seaweed or debris."""
    size = len(image)
    noise = sample_noise(rng, size, 120, 2.2, sample_log_uniform(rng, 1, 5))
    lines = np.exp(-((noise / rng.uniform(0.02, 0.08)) ** 2))
    density = (sample_noise(rng, size, sample_log_uniform(rng, 10, 40), 2) + rng.uniform(-1, 0.6)).clip(0, 1.2)
    color = _DRIFT_COLORS[rng.integers(len(_DRIFT_COLORS))] * sample_log_uniform(rng, 0.3, 1.8)
    image += blur_image(lines * density * water_mask, 0.6)[..., None] * color * sample_band_gains(rng, 0.15)


def add_surf(rng: Generator, image: np.ndarray, water_mask: np.ndarray) -> None:
    """Add breaking waves, as broken lines that are parallel to the shore."""
    if water_mask.all():
        return
    size = len(image)
    distance = blur_image(cv2.distanceTransform(water_mask.view(np.uint8), cv2.DIST_L2, 5), 2)
    phase = distance * 2 * np.pi / rng.uniform(5, 14) + sample_noise(rng, size, 50, 2)
    crests = (np.sin(phase) - rng.uniform(0, 0.6)).clip(0) * np.exp(-((distance / rng.uniform(5, 25)) ** 2))
    density = (sample_noise(rng, size, sample_log_uniform(rng, 10, 40), 1.6) + rng.uniform(-0.6, 0.5)).clip(0, 1.5)
    foam = blur_image(crests * density * water_mask, 0.6) * sample_log_uniform(rng, 0.08, 0.6)
    image += foam[..., None] * FOAM_COLOR


def add_islets(rng: Generator, image: np.ndarray, land_texture: np.ndarray, psf_sigma: float) -> np.ndarray:
    """Add rocks and islets with a fringe of surf or shallows, and return their mask.

    Args:
        rng: the source of all randomness.
        image: (S, S, 5) reflectance.
        land_texture: (S, S, 5) reflectance of real land.
        psf_sigma: see `blend_layer`.
    """
    size = len(image)
    alpha = _sample_blobs(rng, np.ones((size, size), bool), min_width=3, max_width=12, max_aspect_ratio=2.2)
    fringe = blur_image(alpha, rng.uniform(1, 4)) * (sample_noise(rng, size, 10) + 0.8).clip(0)
    fringe_color = FOAM_COLOR if rng.random() < 0.5 else np.array([0, 0.02, 0.25, 0.7, 0.55])
    image += fringe[..., None] * fringe_color * sample_log_uniform(rng, 0.02, 0.4)
    if rng.random() < 0.4:
        land_texture = 0.3 * land_texture + _ROCK_COLOR * rng.uniform(0.3, 1.2)
    blend_layer(image, land_texture.astype(np.float32), alpha, psf_sigma)
    return alpha > 0


def add_ponds(rng: Generator, image: np.ndarray, land_mask: np.ndarray, psf_sigma: float) -> None:
    """Add round or elongated ponds within `land_mask`."""
    alpha = _sample_blobs(rng, land_mask, min_width=2, max_width=14, max_aspect_ratio=5)
    color = _POND_COLORS[rng.integers(len(_POND_COLORS))] * rng.lognormal(0, 0.3)
    blend_layer(image, color.astype(np.float32), alpha, psf_sigma)


def add_sheds(rng: Generator, image: np.ndarray, land_mask: np.ndarray, psf_sigma: float) -> None:
    """Add long roofs within `land_mask`, singly or in parallel rows as on a farm."""
    size = len(image)
    for _ in range(rng.integers(1, 4)):
        width = sample_log_uniform(rng, 1.3, 5)
        x, y = rng.uniform(0, size, 2)
        shed = Rectangle(x, y, width * rng.uniform(2.5, 7), width, rng.uniform(0, np.pi))
        along, across = shed.compute_local_coordinates(size)
        offsets = np.arange(rng.choice([1, 1, 1, 2, 3, 5])) * width * rng.uniform(1.5, 2.5)
        distance = np.abs(across[..., None] - offsets).min(axis=2)
        alpha = ((width + 1) / 2 - distance).clip(0, 1) * ((shed.length + 1) / 2 - np.abs(along)).clip(0, 1)
        if land_mask[alpha > 0].all():
            color = sample_paint_color(rng) * rng.uniform(1, 1.8)
            blend_layer(image, color.astype(np.float32), alpha.astype(np.float32), psf_sigma)


def _sample_blobs(
    rng: Generator, allowed_mask: np.ndarray, min_width: float, max_width: float, max_aspect_ratio: float
) -> np.ndarray:
    """Return the float32 (S, S) coverage of up to five irregular ellipses that lie within `allowed_mask`."""
    size = len(allowed_mask)
    roughness = sample_noise(rng, size, 12, 2) * rng.uniform(0.1, 0.3)
    alpha = np.zeros((size, size), np.float32)
    for _ in range(rng.integers(1, 6)):
        width = sample_log_uniform(rng, min_width, max_width)
        x, y = rng.uniform(0, size, 2)
        blob = Rectangle(x, y, width * rng.uniform(1, max_aspect_ratio), width, rng.uniform(0, np.pi))
        along, across = blob.compute_local_coordinates(size)
        radius = 2 * np.hypot(along / blob.length, across / width) * np.exp(roughness)
        coverage = ((1 - radius) * width / 2 + 0.5).clip(0, 1)
        if allowed_mask[coverage > 0].all():
            np.maximum(alpha, coverage, out=alpha)
    return alpha
