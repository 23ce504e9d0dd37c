"""Geometric and photometric augmentations of uint8 (H, W, C) images."""

import cv2
import numpy as np

from ...structures import Annotations
from ...structures.rotated_boxes import normalize_rotated_boxes

_NORMALIZED_LEVELS = np.linspace(0, 1, 256, dtype=np.float32)
_PIXELS_PER_HOT_PIXEL = 500
_FOG_GRID_SIZE = 40  # Fog density is smooth, so it is computed on a coarse grid and upsampled.


def sample_log_uniform(rng: np.random.Generator, limit: float) -> float:
    """Draw a factor from the log-uniform distribution between 1 / `limit` and `limit`."""
    return float(limit ** rng.uniform(-1, 1))


def flip_and_transpose(
    image: np.ndarray, annotations: Annotations, *, flip_x: bool, flip_y: bool, transpose: bool
) -> tuple[np.ndarray, Annotations]:
    """Apply one of the eight symmetries of a square to an image and its annotations.

    Args:
        image: (H, W, C) image.
        annotations: the objects in `image`.
        flip_x: flip horizontally.
        flip_y: flip vertically.
        transpose: swap the axes, after flipping.

    Returns:
        A view of `image`, and the transformed annotations.
    """
    height, width = image.shape[:2]
    x0, y0, x1, y1 = annotations.boxes.T
    x, y, length, beam, angle = annotations.rotated_boxes.T
    if flip_x:
        image = image[:, ::-1]
        x0, x1, x, angle = width - x1, width - x0, width - x, -angle
    if flip_y:
        image = image[::-1]
        y0, y1, y, angle = height - y1, height - y0, height - y, -angle
    if transpose:
        image = image.swapaxes(0, 1)
        x0, y0, x1, y1 = y0, x0, y1, x1
        x, y, angle = y, x, 90 - angle
    if not len(annotations):
        return image, annotations
    rotated_boxes = normalize_rotated_boxes(np.array([x, y, length, beam, angle]).T)
    return image, Annotations(np.array([x0, y0, x1, y1]).T, annotations.classes, rotated_boxes, annotations.areas)


def jitter_contrast(image: np.ndarray, rng: np.random.Generator, max_factor: float, invert_prob: float) -> np.ndarray:
    """Randomly scale the contrast about the median and the median itself, and randomly invert the image.

    Args:
        image: uint8 (H, W, C) image.
        rng: the random generator.
        max_factor: each scale factor is log-uniform between 1 / `max_factor` and `max_factor`.
        invert_prob: the probability of inverting the intensities.
    """
    if max_factor == 1 and not invert_prob:
        return image
    subsample = image[::4, ::4].ravel()
    median = float(np.partition(subsample, len(subsample) // 2)[len(subsample) // 2])
    contrast = sample_log_uniform(rng, max_factor)
    brightness = sample_log_uniform(rng, max_factor)
    table = (np.arange(256) - median) * contrast + median * brightness
    if rng.random() < invert_prob:
        table = 255 - table
    return cv2.LUT(np.ascontiguousarray(image), table.round().clip(0, 255).astype(np.uint8)).reshape(image.shape)


def jitter_sensor(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Simulate another sensor with a random gamma, Gaussian blur and Gaussian noise, each applied at random."""
    height, width, channel_count = image.shape
    gamma = sample_log_uniform(rng, 1.5) if rng.random() < 0.5 else 1
    values: np.ndarray = cv2.LUT(np.ascontiguousarray(image), 255 * _NORMALIZED_LEVELS**gamma).reshape(image.shape)
    if rng.random() < 0.2:
        values = cv2.GaussianBlur(values, (0, 0), rng.uniform(0.4, 1.1)).reshape(image.shape)
    if rng.random() < 0.3:
        # The noise is drawn at half resolution, because it is spatially correlated in resampled imagery.
        noise = rng.normal(0, rng.uniform(0, 3), (height // 2 + 1, width // 2 + 1, channel_count)).astype(np.float32)
        values += cv2.resize(noise, (width, height)).reshape(image.shape)
    return values.round().clip(0, 255).astype(np.uint8)


def add_hot_pixels(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return a copy of `image` in which up to one pixel in 500 is saturated, as by a defective sensor."""
    image = image.copy()
    height, width = image.shape[:2]
    count = rng.integers(1, height * width // _PIXELS_PER_HOT_PIXEL + 2)
    image[rng.integers(height, size=count), rng.integers(width, size=count)] = 255
    return image


def add_fog(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Add synthetic fog by the atmospheric scattering model, with a tinted airlight and sensor noise.

    The density is multi-scale noise plus a vertical gradient, since the top of a ground-level view is farther away.

    Args:
        image: uint8 (H, W, C) image.
        rng: the random generator.

    Returns:
        uint8 (H, W, C) image.
    """
    height, width, channel_count = image.shape
    log_density = rng.uniform(0, 0.8) * np.linspace(0.5, -0.5, _FOG_GRID_SIZE, dtype=np.float32)[:, None]
    for size in (2, 5, 11):
        octave = rng.normal(0, rng.uniform(0, 0.6) / size**0.5, (size, size)).astype(np.float32)
        log_density = log_density + cv2.resize(octave, (_FOG_GRID_SIZE, _FOG_GRID_SIZE), interpolation=cv2.INTER_CUBIC)
    transmission = cv2.resize(np.exp(-rng.uniform(0.1, 1.6) * np.exp(log_density)).clip(min=0.08), (width, height))
    airlights = rng.normal(rng.uniform(150, 255), 5, (channel_count,)).tolist()
    noise_scale = rng.uniform(0, 7) / 256
    noise_planes = np.frombuffer(rng.bytes(image.size), np.int8).reshape(channel_count, height, width)
    planes = []
    for plane, airlight, noise in zip(np.moveaxis(image, 2, 0), airlights, noise_planes, strict=True):
        attenuated = np.subtract(plane, airlight, dtype=np.float32) * transmission
        planes.append(cv2.addWeighted(attenuated, 1, noise.astype(np.float32), noise_scale, airlight, dtype=cv2.CV_8U))
    return np.dstack(planes)
