"""Generated scenes in physical units, and a check that two encodings of one scene give the same ships."""

from functools import cache

import cv2
import numpy as np

import kcpnet

SCENE_SIZE = 256
# The wavelengths in nm, and the reflectance of open water and of a ship's deck at each.
_WAVELENGTHS = (443, 490, 560, 665, 842, 1610, 2190)
_WATER_REFLECTANCE = (0.045, 0.04, 0.035, 0.02, 0.012, 0.008, 0.006)
_DECK_REFLECTANCE = (0.09, 0.1, 0.11, 0.14, 0.17, 0.21, 0.17)
_WATER_POWER = {"VV": 0.03, "HH": 0.02, "VH": 0.003, "HV": 0.003}
_SHIP_POWER = {"VV": 2.5, "HH": 2.5, "VH": 0.3, "HV": 0.3}
_LOOK_COUNT = 4.4  # The equivalent number of looks of Sentinel-1 IW GRD.


def make_ship_coverage(seed, gsd):
    """Return the (H, W) fraction of each pixel that a ship covers, and the (4, 2) ship centers in pixels."""
    rng = np.random.default_rng(seed)
    centers = np.array([[64, 64], [192, 64], [64, 192], [192, 192]]) + rng.uniform(-25, 25, (4, 2))
    y, x = np.indices((SCENE_SIZE, SCENE_SIZE)) + 0.5
    coverage = np.zeros((SCENE_SIZE, SCENE_SIZE), np.float32)
    for center_x, center_y in centers:
        angle, half_length = rng.uniform(0, np.pi), rng.uniform(90, 140) / gsd
        along = np.cos(angle) * (x - center_x) + np.sin(angle) * (y - center_y)
        across = np.cos(angle) * (y - center_y) - np.sin(angle) * (x - center_x)
        coverage += 1 / (1 + ((along / half_length) ** 4 + (across / (half_length / 6)) ** 2) ** 3)
    return cv2.GaussianBlur(coverage, (0, 0), 0.5), centers


def make_scene_reflectance(seed, wavelength, gsd):
    """Return the float32 (H, W) reflectance of four ships at sea, at `wavelength` nm and `gsd` meters per pixel."""
    water, deck = (np.interp(wavelength, _WAVELENGTHS, values) for values in (_WATER_REFLECTANCE, _DECK_REFLECTANCE))
    noise = np.random.default_rng([seed, wavelength]).normal(0, 0.001, (SCENE_SIZE, SCENE_SIZE))
    return (water + (deck - water) * make_ship_coverage(seed, gsd)[0] + noise).astype(np.float32)


def make_scene_power(seed, polarization, gsd=10):
    """Return the float32 (H, W) sigma nought, in linear power, of four ships at sea."""
    rng = np.random.default_rng([seed, *polarization.encode()])
    speckle = rng.gamma(_LOOK_COUNT, 1 / _LOOK_COUNT, (SCENE_SIZE, SCENE_SIZE))
    power = _WATER_POWER[polarization] + _SHIP_POWER[polarization] * make_ship_coverage(seed, gsd)[0] ** 2
    return (power * speckle).astype(np.float32)


@cache
def _get_detector():
    return kcpnet.Detector(device="cpu")


def detect_scene(source):
    """Return the `SceneResult` of the default detector, and raise its error if there is one."""
    (result,) = _get_detector().scan_each([source])
    if isinstance(result, Exception):
        raise result
    return result


def assert_same_ships(source, reference_source, seed, gsd, tolerance=1.0):
    """Assert that both sources use one model, detect exactly the scene's ships, and agree within `tolerance` pixels."""
    result, reference = detect_scene(source), detect_scene(reference_source)
    assert (result.scene.sensor, result.model.name) == (reference.scene.sensor, reference.model.name)
    centers = make_ship_coverage(seed, gsd)[1]
    assert len(result.detections.boxes) == len(reference.detections.boxes) == len(centers)
    for center in centers:
        box, reference_box = (_find_enclosing_box(each.detections.boxes, center) for each in (result, reference))
        np.testing.assert_allclose(box, reference_box, atol=tolerance)


def _find_enclosing_box(boxes, point):
    (box,) = boxes[((boxes[:, :2] < point) & (point < boxes[:, 2:])).all(axis=1)]
    return box
