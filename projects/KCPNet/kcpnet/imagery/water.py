"""Testing whether imagery shows water next to a candidate. Every threshold errs toward water.

Levels are those of each sensor's fixed transfer function, and segmenters take float32 (H, W, C) levels at 10 m.
"""

from collections.abc import Callable
from functools import partial

import cv2
import numpy as np

from .scene import Scene

WaterSegmenter = Callable[[np.ndarray], np.ndarray]  # Returns a bool (H, W) mask of the pixels that may be water.

_GSD_METERS = 10.0  # Of the analysis. The following sizes are in its pixels.
_CONTEXT_PIXELS = 40
_MAX_GAP_PIXELS = 6  # Between a hull and the water, for blur, sidelobes and a neighboring ship.
_MIN_WATER_PIXELS = 100  # One hectare, or 500 m of a canal that is 20 m wide.

_SWIR_NIR_RED_BANDS = ({"B11", "B12"}, {"B08", "B8A"}, {"B04", "B03", "B02"})
_MAX_INFRARED_EXCESS = 20  # Over the red level. Glint and haze raise all bands, but soil and plants raise infrared.
_MAX_DARK_INFRARED_LEVEL = 90  # Sentinel-2 reflectance of 0.075.
_MAX_COLOR_DEVIATION = 3.0  # At 2, a ship in a narrow dock is lost.
_MIN_CANAL_CONTRAST = 8  # Below the local mean. At 12, a city canal is missed.
_CANAL_WINDOW_SIZE = 15
_MAX_UNCALIBRATED_DEVIATION = 10.0  # Display images have more contrast.
_MAX_DARK_GRAY_LEVEL = 135  # Reflectance of 0.13 in Landsat and 0.17 in Sentinel-2, as in a muddy river.
_MIN_GRAY_CONTRAST = 45  # Of a hull on glint. The brightest roofs have it too, and are kept.
_GRAY_CONTRAST_WINDOW_SIZE = 31
_MAX_GRAY_DEVIATION = 1.0
_MIN_SMOOTH_GRAY_PIXELS = 2000

_SPECKLE_FILTER_SIZE = 5
_MAX_CROSS_POL_LEVEL = 51  # −20 dB. At −22 dB, ships are lost.
_MAX_CALM_CO_POL_LEVEL = 41  # −14 dB.
_MAX_WINDY_CO_POL_LEVEL = 102  # −6 dB.
_MAX_WINDY_VARIATION = 0.12  # The coefficient of variation after the speckle filter. At 0.11, ships are lost.
_WINDY_WINDOW_SIZE = 15
_MIN_WINDY_PIXELS = 2000


def select_water_segmenter(scene: Scene, channel_count: int) -> WaterSegmenter | None:
    """Return the segmenter for `channel_count` channels of a scene that has been read, or None if none is reliable."""
    bands, unit = scene.provenance.bands, scene.provenance.unit
    if scene.sensor == "sentinel1":
        if not unit or channel_count < len(bands):
            return None
        return _segment_cross_pol if bands[0] in ("VH", "HV") else _segment_co_pol
    if channel_count == 1 or len(bands) == 1:
        return _segment_gray if unit == "reflectance" else None
    is_sentinel2 = scene.sensor == "sentinel2" and unit == "reflectance"
    has_infrared = len(bands) == 3 and all(map(set.__contains__, _SWIR_NIR_RED_BANDS, bands))
    if is_sentinel2 and has_infrared:
        return _segment_swir_nir_red
    return partial(_segment_color, max_deviation=_MAX_COLOR_DEVIATION if is_sentinel2 else _MAX_UNCALIBRATED_DEVIATION)


def has_adjacent_water(
    pixels: np.ndarray, valid_mask: np.ndarray, corners: np.ndarray, gsd: np.ndarray, segment_water: WaterSegmenter
) -> bool:
    """Return whether a body of water may adjoin a hull. Nodata, and anything outside `pixels`, counts as water.

    Args:
        pixels: uint8 (H, W, C) levels.
        valid_mask: bool (H, W), False at nodata pixels.
        corners: the (4, 2) corners of the hull in `pixels`.
        gsd: the (2,) meters per pixel in x and y.
        segment_water: see `select_water_segmenter`.
    """
    scale = gsd / _GSD_METERS
    start = np.floor(corners.min(axis=0) - _CONTEXT_PIXELS / scale).clip(min=0).astype(int)
    end = np.ceil(corners.max(axis=0) + _CONTEXT_PIXELS / scale).clip(min=start + 1).astype(int)
    slices = np.s_[start[1] : end[1], start[0] : end[0]]
    size = np.round(valid_mask[slices].shape[::-1] * scale).astype(int)
    if size.min() < _SPECKLE_FILTER_SIZE:
        return True
    interpolation = cv2.INTER_AREA if scale.max() < 1 else cv2.INTER_LINEAR
    levels = np.atleast_3d(cv2.resize(pixels[slices].astype(np.float32), size.tolist(), interpolation=interpolation))
    is_nodata = cv2.resize((~valid_mask[slices]).astype(np.float32), size.tolist(), interpolation=interpolation) > 0

    hull = np.zeros(is_nodata.shape, np.uint8)
    cv2.fillConvexPoly(hull, np.round((corners - start) * scale - 0.5).astype(np.int32), 1)
    is_near = cv2.distanceTransform(1 - hull, cv2.DIST_L2, cv2.DIST_MASK_5) <= _MAX_GAP_PIXELS
    is_cut = is_near[[0, -1]].any() or is_near[:, [0, -1]].any()
    water = _remove_small_regions(segment_water(levels) & (hull == 0), _MIN_WATER_PIXELS)
    return bool(is_cut or ((water | is_nodata) & is_near).any())


def _segment_swir_nir_red(levels: np.ndarray) -> np.ndarray:
    """Water is dark in shortwave infrared. Under haze or glint, it has a flat spectrum and little texture."""
    swir, nir, red = levels.transpose(2, 0, 1)
    is_flat = np.maximum(swir, nir) < red + _MAX_INFRARED_EXCESS
    return (swir < _MAX_DARK_INFRARED_LEVEL) | (is_flat & ((swir < nir) | _segment_color(levels, _MAX_COLOR_DEVIATION)))


def _segment_color(levels: np.ndarray, max_deviation: float) -> np.ndarray:
    """Rivers have the colors of fields and of soil, so water is smooth, or else at least 30 m wide and locally dark."""
    gray = levels.mean(axis=2)
    is_dark = gray < cv2.blur(gray, (_CANAL_WINDOW_SIZE,) * 2) - _MIN_CANAL_CONTRAST
    is_canal = cv2.morphologyEx(is_dark.view(np.uint8), cv2.MORPH_OPEN, np.ones((3, 3), np.uint8)) > 0
    return is_canal | (_compute_local_deviation(gray, 3) < max_deviation)


def _segment_gray(levels: np.ndarray) -> np.ndarray:
    """Water is dark, or else, under haze or glint, it is smooth over a large area or much darker than a hull."""
    is_smooth = _compute_local_deviation(levels[..., 0], 9) < _MAX_GRAY_DEVIATION
    peaks = cv2.dilate(levels, np.ones((_GRAY_CONTRAST_WINDOW_SIZE,) * 2, np.uint8))
    is_dark = levels[..., 0] < np.maximum(_MAX_DARK_GRAY_LEVEL, peaks - _MIN_GRAY_CONTRAST)
    return is_dark | _remove_small_regions(is_smooth, _MIN_SMOOTH_GRAY_PIXELS)


def _segment_cross_pol(levels: np.ndarray) -> np.ndarray:
    """Water is near the noise floor at any usual wind speed."""
    return _filter_speckle(levels) < _MAX_CROSS_POL_LEVEL


def _segment_co_pol(levels: np.ndarray) -> np.ndarray:
    """Calm water is dark. Windy water is as bright as fields, but is uniform over a larger area."""
    filtered = _filter_speckle(levels)
    is_uniform = _compute_local_deviation(filtered, _WINDY_WINDOW_SIZE) < _MAX_WINDY_VARIATION * filtered
    is_windy = _remove_small_regions(is_uniform & (filtered < _MAX_WINDY_CO_POL_LEVEL), _MIN_WINDY_PIXELS)
    window = np.ones((_WINDY_WINDOW_SIZE, _WINDY_WINDOW_SIZE), np.uint8)
    return (filtered < _MAX_CALM_CO_POL_LEVEL) | (cv2.dilate(is_windy.view(np.uint8), window) > 0)


def _filter_speckle(levels: np.ndarray) -> np.ndarray:
    """Return the first channel's local median, which keeps a narrow river dark between bright banks."""
    return cv2.medianBlur(np.ascontiguousarray(levels[..., 0]), _SPECKLE_FILTER_SIZE)


def _compute_local_deviation(plane: np.ndarray, size: int) -> np.ndarray:
    return np.sqrt(np.maximum(cv2.blur(plane**2, (size, size)) - cv2.blur(plane, (size, size)) ** 2, 0))


def _remove_small_regions(mask: np.ndarray, min_pixel_count: int) -> np.ndarray:
    _, labels, statistics, _ = cv2.connectedComponentsWithStats(mask.view(np.uint8))
    return mask & (statistics[:, cv2.CC_STAT_AREA] >= min_pixel_count).take(np.asarray(labels, np.int32))
