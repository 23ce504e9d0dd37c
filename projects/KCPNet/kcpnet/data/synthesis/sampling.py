"""Random values, noise fields and crops for the optical and radar scene generators."""

from functools import cache

import numpy as np
from numpy.random import Generator

from .geometry import make_rotation_matrix, warp_image


def sample_log_uniform(rng: Generator, low: float, high: float) -> float:
    """Sample from the log-uniform distribution between `low` and `high`."""
    return float(low * (high / low) ** rng.random())


def sample_category(rng: Generator, weights: dict[str, float]) -> str:
    """Sample a key of `weights`, with a probability proportional to its value."""
    values = np.array(list(weights.values()))
    return list(weights)[rng.choice(len(values), p=values / values.sum())]


@cache
def _get_frequency_grid(size: int) -> tuple[np.ndarray, np.ndarray]:
    return np.fft.rfftfreq(size).astype(np.float32)[None], np.fft.fftfreq(size).astype(np.float32)[:, None]


def sample_noise(
    rng: Generator, size: int, feature_size: float, spectral_exponent: float = 1.6, anisotropy: float = 1.0
) -> np.ndarray:
    """Sample a field of fractal noise.

    Args:
        rng: the source of all randomness.
        size: the field's width and height, which must be even.
        feature_size: the size of the largest features, in pixels.
        spectral_exponent: the rate at which amplitude decays with frequency. Larger values give smoother noise.
        anisotropy: the factor by which features are elongated in a random direction.

    Returns:
        float32 (size, size), with zero mean and unit variance.
    """
    x, y = _get_frequency_grid(size)
    angle = rng.uniform(0, np.pi)
    cos, sin = float(np.cos(angle)), float(np.sin(angle))
    squared_frequency = ((x * cos + y * sin) * anisotropy) ** 2 + (y * cos - x * sin) ** 2
    white_noise = rng.standard_normal((size, size // 2 + 1, 2), np.float32).view(np.complex64)[..., 0]
    noise = np.fft.irfft2(white_noise * (1 + squared_frequency * feature_size**2) ** (-spectral_exponent / 2))
    return ((noise - noise.mean()) / noise.std()).astype(np.float32)


def sample_rotated_crop(
    rng: Generator, image: np.ndarray, center: np.ndarray, size: int, scale_factor: float
) -> tuple[np.ndarray, np.ndarray]:
    """Crop a square at a random angle.

    Args:
        rng: the source of all randomness.
        image: (H, W) or (H, W, C). It is padded by reflection.
        center: (2,) as (x, y). It is shifted to keep most of the crop inside the image.
        size: the crop's width and height.
        scale_factor: the magnification, which is jittered by up to 8% along each axis.

    Returns:
        The crop, and the (2, 3) transform from image to crop coordinates.
    """
    linear = scale_factor * make_rotation_matrix(rng.uniform(0, 2 * np.pi))
    linear = linear * [[sample_log_uniform(rng, 0.92, 1.08)], [sample_log_uniform(rng, 0.92, 1.08)]]
    image_size = np.array(image.shape[1::-1])
    margin = np.minimum(size / 2 / scale_factor * 0.6, image_size / 2)
    transform = np.column_stack([linear, size / 2 - linear @ np.clip(center, margin, image_size - margin)])
    # Only the window that the crop can reach is warped, because `warp_image` copies an image with many channels.
    source_center = np.clip(center, margin, image_size - margin).astype(int)
    radius = int(size / scale_factor)
    left, top = (source_center - radius).clip(0)
    window = image[top : source_center[1] + radius, left : source_center[0] + radius]
    return warp_image(window, np.column_stack([linear, transform @ [left, top, 1]]), size), transform
