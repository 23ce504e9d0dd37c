"""Rendering of ships, cranes and wakes for synthetic Sentinel-2 scenes.

Images are square, (S, S, 5) reflectance in `optical_sources.BANDS`, and are modified in place.
"""

from functools import partial

import cv2
import numpy as np
from numpy.random import Generator

from .geometry import Rectangle, blur_image, make_rotation_matrix, warp_image
from .optical_sources import BANDS
from .sampling import sample_log_uniform

_SUPERSAMPLING_FACTOR = 3
_SPRITE_PADDING = 4 * _SUPERSAMPLING_FACTOR  # Sprite pixels, to contain the blur.
_B11_EXTRA_SIGMA = 0.8  # Pixels. B11 has a GSD of 20 m, so it is blurrier than the other bands.
FOAM_COLOR = np.array([0.25, 0.75, 1.0, 1.08, 1.05], np.float32)
_PAINT_COLORS = np.array(
    [
        [0.27, 0.2, 0.15, 0.075, 0.06],  # Red oxide.
        [0.2, 0.17, 0.06, 0.11, 0.085],  # Green.
        [0.15, 0.14, 0.14, 0.14, 0.135],  # Gray.
        [0.33, 0.45, 0.48, 0.47, 0.43],  # White.
        [0.16, 0.2, 0.07, 0.11, 0.17],  # Blue.
        [0.1, 0.08, 0.07, 0.06, 0.05],  # Weathered.
        [0.33, 0.32, 0.28, 0.14, 0.08],  # Orange.
    ]
)
_WHITE_PAINT = _PAINT_COLORS[3]
_SHIP_TYPES = ("tanker", "bulk_carrier", "container_ship", "ferry")
_MAX_YACHT_LENGTH = 14  # Pixels. Shorter ships are more often white.


def blend_layer(image: np.ndarray, color: np.ndarray, alpha: np.ndarray, psf_sigma: float) -> None:
    """Alpha-blend a layer into `image`, blurred by the sensor's point spread function (PSF).

    Args:
        image: (S, S, 5) reflectance.
        color: the layer's (5,) or (S, S, 5) reflectance.
        alpha: (S, S), the fraction of each pixel that the layer covers.
        psf_sigma: the standard deviation of the PSF of the 10 m bands, in pixels.
    """
    difference = (color - image) * alpha[..., None]
    image[..., 0] += blur_image(difference[..., 0], np.hypot(psf_sigma, _B11_EXTRA_SIGMA))
    image[..., 1:] += blur_image(difference[..., 1:], psf_sigma)


def extract_deck_texture(image: np.ndarray, ship: Rectangle) -> np.ndarray:
    """Resample a real ship's deck to (12, 72, 5), without the edge pixels that are mixed with water."""
    corners = (ship.expand(-1, -0.3).to_corners()[:3] - 0.5).astype(np.float32)
    transform = cv2.getAffineTransform(corners, np.array([[71.5, 11.5], [71.5, -0.5], [-0.5, -0.5]], np.float32))
    warp = partial(cv2.warpAffine, M=transform, dsize=(72, 12), flags=cv2.INTER_CUBIC, borderMode=cv2.BORDER_REFLECT)
    return np.dstack([warp(band) for band in cv2.split(image)])


def sample_band_gains(rng: Generator, sigma: float) -> np.ndarray:
    """Sample (5,) log-normal gains. Those of the visible bands are correlated, as in real spectra."""
    gains = rng.lognormal(0, sigma, len(BANDS))
    gains[3:] = gains[2] * gains[3:] ** 0.5
    return gains.astype(np.float32)


def sample_paint_color(rng: Generator) -> np.ndarray:
    """Sample the (5,) reflectance of a painted deck or roof."""
    return _PAINT_COLORS[rng.integers(len(_PAINT_COLORS))] * rng.lognormal(0, 0.25) * sample_band_gains(rng, 0.12)


def _sample_synthetic_deck(rng: Generator, length: int, width: int, ship_type: str) -> np.ndarray:
    """Return a procedural (width, length, 5) deck with the bow to the right."""
    deck = np.ones((width, length, len(BANDS))) * sample_paint_color(rng)
    bay_pitch = max(round(rng.uniform(1.4, 3.2) * _SUPERSAMPLING_FACTOR), 2)
    bay_starts = range(round(0.2 * length), round(0.9 * length), bay_pitch)
    if ship_type == "tanker":
        deck[width // 2 : width // 2 + 1] *= rng.uniform(0.5, 1.8)
        deck[:, length // 2 : length // 2 + 2] *= rng.uniform(0.6, 1.7)
    elif ship_type == "bulk_carrier":
        hatch_color = sample_paint_color(rng) * rng.choice([0.25, 1, 1.2])
        for start in bay_starts:
            deck[width // 5 : width - width // 5, start : start + max(round(0.65 * bay_pitch), 1)] = hatch_color
    elif ship_type == "container_ship":
        row_count, column_count = max(width // 3, 1), max(length // 4, 1)
        containers = np.array([[sample_paint_color(rng) for _ in range(column_count)] for _ in range(row_count)])
        deck = 0.3 * deck + 0.7 * cv2.resize(containers, (length, width), interpolation=cv2.INTER_NEAREST)
        deck[:, bay_starts] *= 0.4
    else:
        deck[:, length // 8 : -length // 5] = _WHITE_PAINT * rng.uniform(0.6, 1.5)
    if rng.random() < 0.85:  # The superstructure and its shadow.
        start = round(length * rng.choice([0.08, 0.08, 0.12, 0.3, 0.7]))
        end = start + max(round(length * rng.uniform(0.05, 0.12)), 2)
        deck[:, start:end] = _WHITE_PAINT * rng.uniform(0.5, 1.5)
        deck[:, end : end + 2] *= rng.uniform(0.3, 1)
    return deck * np.exp(blur_image(rng.normal(0, rng.uniform(0.1, 0.8), (width, length)), 1))[..., None]


def _sample_real_deck(rng: Generator, deck_textures: list[np.ndarray], length: int, width: int) -> np.ndarray:
    """Return one of `deck_textures` resized to (width, length, 5), with random flips and color jitter."""
    bands = cv2.split(deck_textures[rng.integers(len(deck_textures))])
    deck = np.dstack([cv2.resize(band, (length, width), interpolation=cv2.INTER_AREA) for band in bands])
    deck = deck[:: rng.choice([-1, 1]), :: rng.choice([-1, 1])]
    mean = deck.mean(axis=(0, 1))
    # Raise the contrast, since the real sensor has already blurred the texture once.
    deck = (mean + (deck - mean) * rng.uniform(1, 1.8)).clip(0.01) * rng.lognormal(0.1, 0.15)
    return deck * sample_band_gains(rng, 0.1)


def add_ship(
    rng: Generator, image: np.ndarray, ship: Rectangle, deck_textures: list[np.ndarray], psf_sigma: float
) -> None:
    """Draw a ship with a real or procedural deck, and its shadow.

    Args:
        rng: the source of all randomness.
        image: (S, S, 5) reflectance.
        ship: the footprint, whose center must be inside `image`.
        deck_textures: results of `extract_deck_texture`. If there are none, the deck is procedural.
        psf_sigma: see `blend_layer`.
    """
    length = max(round(ship.length * _SUPERSAMPLING_FACTOR), 4)
    width = max(round(ship.width * _SUPERSAMPLING_FACTOR), 2)
    if ship.length < _MAX_YACHT_LENGTH and rng.random() < 0.3:
        deck = _sample_synthetic_deck(rng, length, width, "ferry")
    elif deck_textures and rng.random() < 0.55:
        deck = _sample_real_deck(rng, deck_textures, length, width)
    else:
        deck = _sample_synthetic_deck(rng, length, width, _SHIP_TYPES[rng.integers(len(_SHIP_TYPES))])
    min_reflectance = image[int(ship.y), int(ship.x), :3].mean() + 0.03 + 0.15 / ship.length
    deck = deck * max(1, min_reflectance / deck[..., :3].mean())

    # `along` runs from 0 at the stern to 1 at the bow, and `across` from 0 on the centerline to 1 at the sides.
    along, across = np.linspace(0, 1, length)[None], np.abs(np.linspace(-1, 1, width + 2)[1:-1, None])
    relative_beam = np.minimum(((1.01 - along) / rng.uniform(0.06, 0.25)) ** 0.5, 0.75 + along * 5)
    alpha = (across < relative_beam)[..., None]
    padding = (_SPRITE_PADDING, _SPRITE_PADDING)
    sprite = np.pad(np.dstack([deck * alpha, alpha]).astype(np.float32), [padding, padding, (0, 0)])

    linear = make_rotation_matrix(ship.heading) / _SUPERSAMPLING_FACTOR
    transform = np.column_stack([linear, (ship.x, ship.y) - linear @ sprite.shape[1::-1] / 2])
    # The last channel of each layer is its alpha.
    layer_10m, layer_20m = (
        warp_image(blur_image(layer, sigma * _SUPERSAMPLING_FACTOR), transform, len(image), cv2.BORDER_CONSTANT)
        for layer, sigma in (
            (sprite[..., 1:], psf_sigma),
            (sprite[..., [0, -1]], np.hypot(psf_sigma, _B11_EXTRA_SIGMA)),
        )
    )
    shadow = np.roll(layer_10m[..., -1], rng.integers(-2, 3, 2), (0, 1))
    image *= (1 - rng.uniform(0, 0.35) * shadow)[..., None]
    image[..., :1] = image[..., :1] * (1 - layer_20m[..., -1:]) + layer_20m[..., :-1]
    image[..., 1:] = image[..., 1:] * (1 - layer_10m[..., -1:]) + layer_10m[..., :-1]


def add_cranes(rng: Generator, image: np.ndarray, ship: Rectangle, psf_sigma: float) -> None:
    """Draw up to five gantry crane booms across a moored ship."""
    along, across = ship.compute_local_coordinates(len(image))
    boom_offsets = rng.uniform(-0.4, 0.4, rng.integers(1, 6)) * ship.length
    boom_distance = np.abs(along[..., None] - boom_offsets).min(axis=2)
    alpha = (1 - boom_distance).clip(0) * (np.abs(across) < ship.width / 2 + 2)
    blend_layer(image, sample_paint_color(rng) * 1.3, alpha * rng.uniform(0.3, 0.9), psf_sigma)


def add_wake(rng: Generator, image: np.ndarray, ship: Rectangle, water_mask: np.ndarray) -> None:
    """Draw a ship's turbulent wake and Kelvin wake where the boolean (S, S) `water_mask` is true."""
    along, across = ship.compute_local_coordinates(len(image))
    astern, behind_bow = -along - ship.length / 2, (ship.length / 2 - along).clip(0)
    wake_sigma = ship.width * rng.uniform(0.3, 0.6) + 0.4 + astern.clip(0) * rng.uniform(0, 0.04)
    decay = np.exp(-astern.clip(0) / sample_log_uniform(rng, 3, 45)) + rng.uniform(0, 0.12)
    foam = np.exp(-0.5 * (across / wake_sigma) ** 2) * decay * (astern + 2).clip(0, 2) / 2
    kelvin_arms = np.exp(-0.5 * ((np.abs(across) - ship.width / 2 - behind_bow * rng.uniform(0.1, 0.35)) / 0.8) ** 2)
    kelvin_arms *= behind_bow.clip(0, 1)
    foam += kelvin_arms * np.exp(-behind_bow / sample_log_uniform(rng, 3, 25)) * rng.uniform(0, 0.7)
    foam *= np.exp(blur_image(rng.standard_normal(foam.shape, np.float32), 0.8) * rng.uniform(0.2, 1.2))
    image += (foam * water_mask * sample_log_uniform(rng, 0.01, 0.2))[..., None] * FOAM_COLOR
    wave_envelope = blur_image(kelvin_arms.astype(np.float32), 1.2)
    waves = wave_envelope * np.sin(behind_bow * rng.uniform(0.7, 2)) * np.exp(-behind_bow / 70)
    image *= (1 + waves * water_mask * rng.uniform(0, 0.7))[..., None]
