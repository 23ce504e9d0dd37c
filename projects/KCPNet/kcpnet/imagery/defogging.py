"""Dehazing with the dark channel prior and a guided filter.

The haze model I = J·t + A·(1 − t) is solved for the scene radiance J, given the transmission t and the airlight A.
"""

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

import cv2
import numpy as np

from ..errors import ImageryError

_WORKING_SIZE = 96  # Haze varies slowly, so it is estimated at this size, or at half the image size if that is less.
_DARK_CHANNEL_KERNEL = np.ones((7, 7), np.uint8)
_BORDER_KERNEL = np.ones((3, 3), np.uint8)
_GUIDED_FILTER_SIZE = 25
_GUIDED_FILTER_EPSILON = 0.1 * 255**2
_HAZE_REMOVAL_FRACTION = 0.85  # Below 1 because the prior overestimates haze on sky and bright water.
_MIN_TRANSMISSION = 0.3
# The dehazing strength rises from 0 to 1 as the ratio of the darkest pixels to the airlight crosses this range.
_CLEAR_DARK_RATIO = 0.07
_HAZY_DARK_RATIO = 0.17
_DARK_QUANTILE = 0.002
_MID_GRAY_LEVEL = 115.0
_UNIT_LEVELS = np.arange(256) / 255
_EMA_TIME_CONSTANT_SECONDS = 1.0
_SHOT_CHANGE_LEVELS = 20.0  # A larger mean absolute difference between consecutive frames starts a new shot.


def defog(image: np.ndarray) -> np.ndarray:
    """Dehaze an image.

    Haze brightens even the darkest pixels, so an image that has near-black pixels counts as clear and is not changed.

    Args:
        image: a uint8 (H, W), (H, W, 1) or (H, W, 3) array, in any channel order.

    Returns:
        A new uint8 array of the same shape.

    Raises:
        ImageryError: if `image` is empty or has another shape or data type.
    """
    return Defogger(frame_rate=1)(image)


class Defogger:
    """Dehazes the frames of a video, which must be passed in order.

    Per-frame estimates would flicker as objects move, so they are smoothed with an exponential moving average (EMA)
    over about one second of the current shot. The smoothed values have low spatial frequency and edges come from the
    current frame, so moving objects leave no ghosting.

    Args:
        frame_rate: the number of frames per second.
    """

    def __init__(self, frame_rate: float) -> None:
        self._ema_weight = 1 - math.exp(-1 / (frame_rate * _EMA_TIME_CONSTANT_SECONDS))
        self._ema_state: dict[str, Any] = {}
        self._previous_frame: np.ndarray | None = None

    def __call__(self, image: np.ndarray) -> np.ndarray:
        """Dehaze the next frame. See `defog` for the argument and the result."""
        image = np.asarray(image)
        if image.dtype != np.uint8 or image.ndim < 2 or image.shape[2:] not in ((), (1,), (3,)) or not image.size:
            raise ImageryError(f"defog takes a uint8 (H, W) or (H, W, 3) array, not {image.dtype} {image.shape}")
        pixels, full_size = np.ascontiguousarray(image), image.shape[1::-1]
        size = [max(round(length * min(_WORKING_SIZE / max(full_size), 0.5)), 1) for length in full_size]
        # Sampling at twice the working size and then averaging is cheap at any image size, and still reduces noise.
        sampled = cv2.resize(pixels, [2 * length for length in size])
        small = cv2.resize(sampled, size, interpolation=cv2.INTER_AREA)
        planes, small_planes = cv2.split(sampled), cv2.split(small)
        self._reset_on_shot_change(small)

        airlight = self._update_ema("airlight", _estimate_airlight(small, small_planes)).tolist()
        dark_channel, valid = _compute_dark_channel(planes, airlight)
        cumulative_counts = _compute_histogram(dark_channel, valid).cumsum()
        dark_ratio = int(cumulative_counts.searchsorted(_DARK_QUANTILE * cumulative_counts[-1])) / 255
        strength = (dark_ratio - _CLEAR_DARK_RATIO) / (_HAZY_DARK_RATIO - _CLEAR_DARK_RATIO)
        strength = self._update_ema("strength", min(max(strength, 0), 1))
        if strength < 1 / 255 or not cumulative_counts[-1]:
            return image.copy()

        dark_channel = cv2.erode(cv2.resize(dark_channel, size, interpolation=cv2.INTER_AREA), _DARK_CHANNEL_KERNEL)
        coarse_transmission = 1 - np.float32(_HAZE_REMOVAL_FRACTION * strength / 255) * dark_channel
        slope, offset = _fit_guided_filter(_average_channels(small_planes), coarse_transmission)
        slope, offset = self._update_ema("slope", slope), self._update_ema("offset", offset)
        radiance = _recover_radiance(pixels, airlight, slope, offset)

        # With the channels interleaved in each row, one histogram covers all of them.
        levels = cv2.resize(radiance, sampled.shape[1::-1]).reshape(len(sampled), -1)
        histogram = _compute_histogram(levels, None if valid is None else valid.repeat(len(planes), axis=1))
        hazy_mean = sum(cv2.mean(sampled, valid)) / len(planes)
        return cv2.LUT(radiance, self._compute_exposure_lut(hazy_mean, histogram, strength)).reshape(image.shape)

    def _update_ema(self, key: str, value: Any) -> Any:
        previous = self._ema_state.get(key)
        if previous is not None:
            value = previous + self._ema_weight * (value - previous)
        self._ema_state[key] = value
        return value

    def _reset_on_shot_change(self, frame: np.ndarray) -> None:
        previous, self._previous_frame = self._previous_frame, frame
        if (
            previous is None
            or previous.shape != frame.shape
            or cv2.norm(previous, frame, cv2.NORM_L1) > _SHOT_CHANGE_LEVELS * frame.size
        ):
            self._ema_state.clear()

    def _compute_exposure_lut(self, hazy_mean: float, histogram: np.ndarray, strength: float) -> np.ndarray:
        """Return a lookup table that restores most of the brightness lost to dehazing, half by gamma and half by gain.

        Args:
            hazy_mean: the mean level of the input.
            histogram: the (256,) histogram of the recovered radiance.
            strength: the dehazing strength in [0, 1].
        """
        fractions = self._update_ema("histogram", histogram / histogram.sum())
        mean = min(max(255 * float(fractions @ _UNIT_LEVELS), 1), 254)
        reference_mean = min(self._update_ema("hazy_mean", hazy_mean), _MID_GRAY_LEVEL)
        target_mean = mean * max(reference_mean / mean, 1) ** (0.7 * strength)
        curve = _UNIT_LEVELS ** ((1 + math.log(target_mean / 255) / math.log(mean / 255)) / 2)
        return np.minimum(curve * (target_mean / max(fractions @ curve, 1 / 255)) + 0.5, 255).astype(np.uint8)


def _estimate_airlight(image: np.ndarray, planes: Sequence[np.ndarray]) -> np.ndarray:
    """Return the (C,) mean color of the pixels at which the dark channel is brightest."""
    dark_channel = cv2.erode(reduce(cv2.min, planes), _DARK_CHANNEL_KERNEL)
    is_brightest = dark_channel == cv2.minMaxLoc(dark_channel)[1]
    return np.maximum(cv2.mean(image, is_brightest.view(np.uint8))[: len(planes)], 1)


def _compute_dark_channel(planes: Sequence[np.ndarray], airlight: list[float]) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the per-pixel channel minimum with the airlight scaled to 255, and a validity mask if one is needed."""
    scaled = (cv2.convertScaleAbs(plane, alpha=255 / level) for plane, level in zip(planes, airlight, strict=True))
    dark_channel = reduce(cv2.min, scaled)
    if cv2.countNonZero(dark_channel) == dark_channel.size:
        return dark_channel, None
    # Black borders and nodata fill carry no information about the haze.
    valid = cv2.erode(reduce(cv2.max, planes), _BORDER_KERNEL)
    dark_channel[valid == 0] = 255
    return dark_channel, valid


def _fit_guided_filter(guide: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the coefficients of the guided filter's output, `slope * guide + offset`."""
    window = [min(_GUIDED_FILTER_SIZE, length | 1) for length in guide.shape[::-1]]
    mean_guide, mean_values = cv2.blur(guide, window), cv2.blur(values, window)
    covariance = cv2.blur(guide * values, window) - mean_guide * mean_values
    slope = covariance / (cv2.blur(guide * guide, window) - mean_guide * mean_guide + _GUIDED_FILTER_EPSILON)
    return cv2.blur(slope, window), cv2.blur(mean_values - slope * mean_guide, window)


def _average_channels(planes: Sequence[np.ndarray]) -> np.ndarray:
    """Return the unweighted float32 mean, which does not depend on the channel order."""
    total = planes[0].astype(np.float32)
    for plane in planes[1:]:
        total += plane
    total *= 1 / len(planes)
    return total


def _compute_histogram(plane: np.ndarray, mask: np.ndarray | None) -> np.ndarray:
    return cv2.calcHist([plane], [0], mask, [256], [0, 256]).ravel()


def _recover_radiance(image: np.ndarray, airlight: list[float], slope: np.ndarray, offset: np.ndarray) -> np.ndarray:
    """Solve for J with the transmission `slope * grayscale + offset`. The coefficients are resized to the image."""
    planes, size = cv2.split(image), image.shape[1::-1]
    transmission = _average_channels(planes)
    transmission *= cv2.resize(slope, size)
    transmission += cv2.resize(offset, size)
    gain = np.reciprocal(transmission.clip(_MIN_TRANSMISSION, 1, out=transmission), out=transmission)
    radiance_planes, difference = [], np.empty_like(gain)
    for plane, level in zip(planes, airlight, strict=True):
        np.subtract(plane, level, out=difference, dtype=np.float32)
        difference *= gain
        radiance_planes.append(cv2.addWeighted(difference, 1, difference, 0, level, dtype=cv2.CV_8U))
    return cv2.merge(radiance_planes)
