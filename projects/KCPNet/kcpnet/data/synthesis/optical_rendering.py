"""Conversion of (H, W, 5) reflectance in `optical_sources.BANDS` to the uint8 (H, W, 3) input of a model."""

from collections.abc import Callable

import cv2
import numpy as np
from numpy.random import Generator

from ...imagery.sensors.sentinel2 import TCI_WHITE_REFLECTANCE
from .labeled_image import LabeledImage
from .optical_sources import normalize_reflectance
from .sampling import sample_category, sample_log_uniform

Renderer = Callable[[Generator, np.ndarray], np.ndarray]

# The reader substitutes the nearest band for one that a file lacks.
_BAND_SUBSTITUTIONS = [[0, 1, 2], [1, 1, 2], [1, 1, 1], [2, 2, 2]]
_BAND_SUBSTITUTION_PROBABILITIES = [0.9, 0.06, 0.02, 0.02]
# "tci" and "bands" are calibrated by the reader. A "picture" has no known sensor, so its values are used unchanged.
_TRUE_COLOR_SOURCE_WEIGHTS = {"tci": 0.5, "bands": 0.15, "picture": 0.35}
_MIN_LEVEL_RANGE = 12  # A box whose 8-bit values span fewer levels shows nothing but water.


def render_infrared_bands(rng: Generator, reflectance: np.ndarray) -> np.ndarray:
    """Return B11, B08 and B04, at random with the substitutions that the reader makes for missing bands."""
    bands = _BAND_SUBSTITUTIONS[rng.choice(len(_BAND_SUBSTITUTIONS), p=_BAND_SUBSTITUTION_PROBABILITIES)]
    return normalize_reflectance(reflectance[..., bands])


def render_tci(reflectance: np.ndarray, white_reflectance: float = TCI_WHITE_REFLECTANCE) -> np.ndarray:
    """Return the stored values of a true color image (TCI), which are linear from 1 to 255. 0 means nodata."""
    return (reflectance[..., 2:] * (255 / white_reflectance)).round().clip(1, 255).astype(np.uint8)


def render_true_color(rng: Generator, reflectance: np.ndarray) -> np.ndarray:
    """Return B04, B03 and B02 as the reader presents a TCI, the raw bands, or a picture with a random tone curve."""
    source = sample_category(rng, _TRUE_COLOR_SOURCE_WEIGHTS)
    if source == "bands":
        return normalize_reflectance(reflectance[..., 2:])
    if source == "tci":
        # The white point depends on the product's level and baseline, but the reader assumes one value.
        white_reflectance = TCI_WHITE_REFLECTANCE if rng.random() < 0.5 else sample_log_uniform(rng, 0.19, 0.38)
        stored = _compress_randomly(rng, render_tci(reflectance, white_reflectance), probability=0.15)
        return normalize_reflectance(stored * np.float32(TCI_WHITE_REFLECTANCE / 255))
    linear = (reflectance[..., 2:] / sample_log_uniform(rng, 0.18, 0.5)).clip(0, 1)
    display = linear ** (1 if rng.random() < 0.5 else rng.uniform(0.45, 1))
    gray = display.mean(axis=2, keepdims=True)
    display = gray + (display - gray) * rng.uniform(0.7, 1.4)
    return _compress_randomly(rng, (255 * display.clip(0, 1)).round().astype(np.uint8), probability=0.4)


def drop_invisible_boats(sample: LabeledImage) -> LabeledImage:
    """Remove the labels of ships that the rendering hides, such as a boat that contrasts only in the infrared."""
    windows = [sample.image[top:bottom, left:right] for left, top, right, bottom in sample.boxes.clip(0).astype(int)]
    keep = np.array([window.size and np.ptp(window, (0, 1)).max() >= _MIN_LEVEL_RANGE for window in windows], bool)
    return LabeledImage(sample.image, sample.boxes[keep], sample.rotated_boxes[keep])


def _compress_randomly(rng: Generator, image: np.ndarray, probability: float) -> np.ndarray:
    """Return an RGB `image`, with the given probability after JPEG compression of a random quality."""
    if rng.random() >= probability:
        return image
    _, encoded = cv2.imencode(".jpg", image[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, int(rng.integers(65, 97))])
    return np.asarray(cv2.imdecode(encoded, cv2.IMREAD_COLOR))[..., ::-1]
