"""Synthetic Sentinel-1 scenes around real 30 px VV chips of wind turbines, boats, sea and farmland.

The chips, from github.com/aelbrecht/cs-windmill, are amplitudes that were each divided by their maximum. Dividing by
the median instead restores their contrast. Turbines and boats pass through the same resampling and blending, so that
only the echo distinguishes the negative from the positive.
"""

from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from numpy.random import Generator

from ...errors import DatasetError
from ...structures.rotated_boxes import fit_rotated_box, transform_rotated_boxes
from .coasts import sample_coast
from .geometry import make_rotation_matrix, to_rotated_boxes, warp_image
from .labeled_image import LabeledImage
from .placement import sample_offshore_ships
from .radar import SCENE_SIZE, get_min_ship_length, sample_parcel_log_gains, sample_sea, sample_speckle
from .radar_ships import add_ship, compute_echo_boxes
from .radar_sources import limit_beams
from .sampling import sample_category, sample_log_uniform

# The chips are on a grid of longitude and latitude whose pixels are about 9.5 m wide and 15.5 m high.
CHIP_SCALE_FACTORS = (0.95, 1.55)
PATCH_SIZE = 64  # It holds a resampled chip at any angle.
_CHIP_SIZE = 30
_BLEND_RAMP = np.interp(np.arange(_CHIP_SIZE), [0, 3, _CHIP_SIZE - 4, _CHIP_SIZE - 1], [0, 1, 1, 0])
_CHIP_ALPHA = np.outer(_BLEND_RAMP, _BLEND_RAMP)
# (west, south, east, north) in degrees. Each region contains whole wind farms.
_HELD_OUT_REGIONS = {"val": [(1.4, 52.0, 5.0, 52.5)], "test": [(0.9, 52.5, 5.0, 53.5), (6.65, 53.5, 7.5, 54.5)]}
# Contrasts are relative to a chip's median. Speckle reaches about 2.
_MIN_BOAT_CONTRAST, _MIN_ECHO_CONTRAST = 3.5, 2.5
_MIN_ECHO_FRACTION = 0.22  # Of the peak amplitude, which excludes side lobes.
_MIN_ECHO_PIXEL_COUNT = 8
# A gray level. A calm sea does not make a turbine faint, and a faint negative would suppress small boats.
_MIN_TURBINE_AMPLITUDE = 140
_CELL_CONTENT_WEIGHTS = {"turbine": 0.38, "boat": 0.2, "sea": 0.07, "empty": 0.35}


class Chips(NamedTuple):
    """The chips of one split by content. Each is a float32 (30, 30) amplitude with a median of 1."""

    turbines: list[np.ndarray]
    boats: list[np.ndarray]
    sea: list[np.ndarray]
    land: list[np.ndarray]


def read_chips(directory: Path, split: str) -> Chips:
    """Read the chips of a split, without the boats that are faint.

    Args:
        directory: contains windmills/, boats/, ocean/ and land/, whose PNG files are named after their coordinates.
        split: "train", "val" or "test".

    Raises:
        DatasetError: if one of these directories has no chip in the split.
    """
    groups = []
    for name in ("windmills", "boats", "ocean", "land"):
        paths = [path for path in sorted((directory / name).glob("*.png")) if _get_split(path) == split]
        if not paths:
            raise DatasetError(f"{directory / name} has no PNG chips in the {split} split")
        images = [np.array(cv2.imread(str(path), cv2.IMREAD_GRAYSCALE), np.float32) for path in paths]
        groups.append([image / max(float(np.median(image)), 1) for image in images])
    chips = Chips(*groups)
    return chips._replace(boats=[chip for chip in chips.boats if fit_boat_box(chip) is not None])


def _get_split(chip_path: Path) -> str:
    longitude, latitude = map(float, chip_path.stem.replace("_", ".").rsplit("-", 1))
    for split, regions in _HELD_OUT_REGIONS.items():
        if any(west <= longitude < east and south <= latitude < north for west, south, east, north in regions):
            return split
    return "train"


def fit_boat_box(chip: np.ndarray) -> np.ndarray | None:
    """Return the (5,) rotated box of the echo that remains of a chip after blending, or None if it is faint."""
    blended = 1 + (chip - 1) * _CHIP_ALPHA
    points = np.argwhere(blended > max(_MIN_ECHO_FRACTION * blended.max(), _MIN_ECHO_CONTRAST))[:, ::-1] + 0.5
    if blended.max() < _MIN_BOAT_CONTRAST or len(points) < _MIN_ECHO_PIXEL_COUNT:
        return None
    return fit_rotated_box(points)


def sample_chip_mosaic(rng: Generator, chips: list[np.ndarray], size: int) -> np.ndarray:
    """Return a float32 (size, size) amplitude of randomly flipped chips, at a GSD of 10 m and with a median near 1."""
    side_count = size // (_CHIP_SIZE - 2) + 2
    rows = [
        [np.flip(chips[index], tuple(np.flatnonzero(rng.random(2) < 0.5))) for index in indices]
        for indices in rng.integers(len(chips), size=(side_count, side_count))
    ]
    return warp_image(np.block(rows), np.column_stack([np.diag(CHIP_SCALE_FACTORS), (-1, -1)]), size)


def blend_chip(patch: np.ndarray, chip: np.ndarray, linear: np.ndarray) -> np.ndarray:
    """Blend a chip into the center of a patch of sea, at the sea's median level.

    Args:
        patch: the (PATCH_SIZE, PATCH_SIZE) amplitude, which is modified in place.
        chip: an element of `Chips`.
        linear: the (2, 2) matrix that scales, flips and rotates the chip.

    Returns:
        The (2, 3) transform from chip to patch coordinates.
    """
    transform = np.column_stack([linear, PATCH_SIZE / 2 - linear @ np.full(2, _CHIP_SIZE / 2)])
    alpha = warp_image(_CHIP_ALPHA, transform, PATCH_SIZE, cv2.BORDER_CONSTANT, cv2.INTER_LINEAR)
    patch += alpha * (warp_image(chip, transform, PATCH_SIZE).clip(0) * np.median(patch) - patch)
    return transform


class ChipSceneGenerator:
    """Generates scenes of `SCENE_SIZE` × `SCENE_SIZE` pixels in which turbines and farms are unlabeled negatives.

    Args:
        chips: the real imagery. Its boats and further simulated ships are the positives.
    """

    def __init__(self, chips: Chips) -> None:
        self._chips = chips

    def __call__(self, rng: Generator) -> LabeledImage:
        """Generate one scene. Its boxes may extend beyond the image."""
        has_land = rng.random() < 0.3
        sea_amplitude = sample_log_uniform(rng, 35, 90) if has_land else sample_log_uniform(rng, 16, 90)
        if rng.random() < 0.5:
            amplitude = sample_chip_mosaic(rng, self._chips.sea, SCENE_SIZE) * sea_amplitude
        else:
            amplitude = np.sqrt(sample_sea(rng, sea_amplitude) * sample_speckle(rng))
        free_mask = np.ones(amplitude.shape, bool)
        if has_land:
            free_mask = sample_coast(rng, SCENE_SIZE, "shore") < 0.5 if rng.random() < 0.5 else ~free_mask
            # Each chip has lost its mean level, so the fields get synthetic ones.
            gain = np.exp(sample_parcel_log_gains(rng, rng.uniform(0.15, 0.55)) / 2) * sample_log_uniform(rng, 45, 95)
            amplitude = np.where(free_mask, amplitude, sample_chip_mosaic(rng, self._chips.land, SCENE_SIZE) * gain)
        boats = self._add_chips(rng, amplitude, free_mask)
        power = amplitude.clip(0) ** 2
        ships = sample_offshore_ships(rng, free_mask, int(rng.integers(12)), get_min_ship_length(sea_amplitude))
        for ship in ships:
            add_ship(rng, power, ship, sea_amplitude)
        rotated_boxes = np.vstack([boats, to_rotated_boxes(ships)])
        image = np.sqrt(power).clip(0, 255).round().astype(np.uint8)
        return LabeledImage(image, compute_echo_boxes(rotated_boxes), rotated_boxes)

    def _add_chips(self, rng: Generator, amplitude: np.ndarray, free_mask: np.ndarray) -> np.ndarray:
        """Blend chips into a grid of free cells, clear those in `free_mask`, and return the boats' (N, 5) boxes."""
        chips = {"turbine": self._chips.turbines, "boat": self._chips.boats, "sea": self._chips.sea}
        boats = [np.empty((0, 5))]
        for row, column in np.ndindex(SCENE_SIZE // PATCH_SIZE, SCENE_SIZE // PATCH_SIZE):
            top, left = row * PATCH_SIZE, column * PATCH_SIZE
            cell = np.s_[top : top + PATCH_SIZE, left : left + PATCH_SIZE]
            content = sample_category(rng, _CELL_CONTENT_WEIGHTS)
            if content == "empty" or not free_mask[cell].all():
                continue
            chip = chips[content][rng.integers(len(chips[content]))]
            if content == "turbine" and chip.max() * np.median(amplitude[cell]) < _MIN_TURBINE_AMPLITUDE:
                continue
            transform = blend_chip(amplitude[cell], chip, _sample_linear_transform(rng))
            free_mask[cell] = content == "sea"
            if content == "boat":
                transform[:, 2] += (left, top)
                boats.append(transform_rotated_boxes(np.array([fit_boat_box(chip)]), transform))
        return limit_beams(np.vstack(boats))


def _sample_linear_transform(rng: Generator) -> np.ndarray:
    """Return a (2, 2) matrix that gives a chip the pixel aspect ratio of a product or of a geographic export."""
    scale_factors = np.array([rng.uniform(0.85, 1.15), rng.uniform(0.9, 1.7)]) * rng.choice([-1, 1], 2)
    # Moving blades smear a turbine along azimuth, which is within 15° of the y axis in products and in maps.
    return make_rotation_matrix(rng.normal(0, 0.15)) @ np.diag(scale_factors)
