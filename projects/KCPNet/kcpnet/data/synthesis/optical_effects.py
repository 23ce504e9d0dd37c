"""Sea surface, cloud, atmosphere and sensor effects for synthetic Sentinel-2 scenes.

Images are square, (S, S, 5) reflectance in `optical_sources.BANDS`. The `add_*` functions modify them in place.
"""

import numpy as np
from numpy.random import Generator

from .geometry import Rectangle, blur_image
from .optical_ships import sample_band_gains
from .sampling import sample_log_uniform, sample_noise

_MAX_CLOUD_OPACITY_OVER_SHIPS = 0.3
_RAYLEIGH_REFLECTANCE = np.array([0.003, 0.015, 0.033, 0.052, 0.08], np.float32)


def sample_open_water(rng: Generator, size: int) -> np.ndarray:
    """Sample (size, size, 5) clear or turbid water, with sun glint that is modulated by waves and slicks."""
    mean_turbidity = sample_log_uniform(rng, 0.002, 0.12)
    plumes = sample_noise(rng, size, 120, 2, sample_log_uniform(rng, 1, 3)) * rng.uniform(0, 0.3)
    turbidity = mean_turbidity * np.exp(plumes)
    green_ratio = rng.uniform(0.9, 1.6)
    sediment_color = np.array([0.05, rng.uniform(0.15, 0.6), 1, green_ratio, green_ratio * rng.uniform(0.55, 0.9)])
    clear_water_color = np.array([0, 0, 0, rng.uniform(0.3, 1.2), 1]) * sample_log_uniform(rng, 0.004, 0.05)
    image = (turbidity[..., None] * sediment_color + clear_water_color).astype(np.float32)
    waves = sample_noise(rng, size, sample_log_uniform(rng, 3, 25), rng.uniform(1.5, 3), sample_log_uniform(rng, 1, 5))
    waves = (waves - blur_image(waves, 6)) * sample_log_uniform(rng, 0.03, 0.35)
    slicks = sample_noise(rng, size, 100, 1.8, sample_log_uniform(rng, 1, 4)) * rng.uniform(0, 0.2)
    glint = sample_log_uniform(rng, 0.002, 0.09) * np.exp(waves + slicks)
    b11_glint = blur_image(glint, 0.9) * rng.uniform(0.7, 1.1)
    b04_glint = np.roll(glint, rng.integers(2), 0)  # The waves move between the acquisition times of the bands.
    return image + np.dstack([b11_glint, glint, b04_glint, glint, glint])


def add_whitecaps(rng: Generator, image: np.ndarray) -> None:
    """Add the foam of breaking waves."""
    crests = sample_noise(rng, len(image), rng.uniform(3, 7), 2.5, sample_log_uniform(rng, 1, 2.5))
    foam = blur_image((crests - rng.uniform(1.7, 2.7)).clip(0, 1.2), 0.5) * sample_log_uniform(rng, 0.02, 0.22)
    image += np.dstack([blur_image(foam, 0.9) * rng.uniform(0.15, 0.5), foam * rng.uniform(0.7, 1), *[foam] * 3])


def add_clouds(rng: Generator, image: np.ndarray, ships: list[Rectangle]) -> None:
    """Add scattered or broken clouds and their shadows. The opacity is limited so that `ships` remain visible."""
    size = len(image)
    feature_size = sample_log_uniform(rng, 15, 120)
    noise = sample_noise(rng, size, feature_size, rng.uniform(1.6, 2.3), sample_log_uniform(rng, 1, 1.8))
    optical_depth = (noise - rng.uniform(-0.3, 2.4)).clip(0) * sample_log_uniform(rng, 0.15, 1.6)
    opacity = blur_image(1 - np.exp(-optical_depth), rng.uniform(0.6, 1.2))
    ship_mask = np.zeros((size, size), bool)
    for ship in ships:
        ship_mask |= ship.expand(2, 2).to_mask(size)
    if ship_mask.any():
        candidates = [np.roll(opacity, shift, (0, 1)) for shift in rng.integers(size, size=(6, 2))]
        opacity = min(candidates, key=lambda candidate: candidate[ship_mask].max())
        opacity = opacity * min(1, _MAX_CLOUD_OPACITY_OVER_SHIPS / (opacity[ship_mask].max() + 1e-6))
    shadow = rng.uniform(0, 0.6) * np.roll(opacity, rng.integers(-40, 40, 2), (0, 1))
    image *= (1 - shadow)[..., None]
    parallax = rng.integers(-1, 2, 2)  # The cloud's displacement from one band to the next, in pixels.
    b11_opacity = blur_image(np.roll(opacity, 2 * parallax, (0, 1)), 0.8)
    b04_opacity = np.roll(opacity, parallax, (0, 1))
    band_opacities = np.dstack([b11_opacity, opacity, b04_opacity, (opacity + b04_opacity) / 2, opacity])
    color = np.array([rng.uniform(0.5, 1), 1, *[rng.uniform(0.9, 1)] * 3]) * rng.uniform(0.3, 0.85)
    image += (color * np.exp(0.12 * sample_noise(rng, size, 15, 2))[..., None] - image) * band_opacities


def simulate_sensor(rng: Generator, image: np.ndarray) -> np.ndarray:
    """Apply a random illumination, atmosphere, noise and processing level, and return the reflectance."""
    if rng.random() < 0.6:  # Sharpen, since the port images were resampled and are blurrier than products.
        band_weights = np.array([0.4, 1, 1, 1, 1], np.float32)
        image = image + (image - blur_image(image, 0.8)) * band_weights * rng.uniform(0, 1.2)
    image = image * sample_log_uniform(rng, 0.7, 1.35) * sample_band_gains(rng, 0.06)
    random_value = rng.random()
    if random_value < 0.35:  # Level 1C, in which atmospheric scattering is strongest in the blue band.
        image = image * rng.uniform(0.8, 1) + _RAYLEIGH_REFLECTANCE * rng.uniform(0.5, 1.6)
    elif random_value < 0.5:  # Haze.
        image = image * rng.uniform(0.65, 1)
        haze_color = np.array([rng.uniform(0.4, 1), 1, 1.1, 1.15, 1.2], np.float32)
        image = image + haze_color * sample_log_uniform(rng, 0.01, 0.12)
    elif random_value < 0.75:  # Level 2A, whose atmospheric correction often reduces water to zero.
        image = image - np.percentile(image[::4, ::4], 5, axis=(0, 1)).clip(0, 0.12) * rng.uniform(0.6, 1.1)
    image = image + rng.standard_normal(image.shape, np.float32) * sample_log_uniform(rng, 0.0002, 0.0015)
    if rng.random() < 0.15:  # Nearest-neighbor upsampling of B11 from 20 m.
        image[..., 0] = image[..., 0].reshape(len(image) // 2, 2, -1, 2).mean(axis=(1, 3)).repeat(2, 0).repeat(2, 1)
    return image
