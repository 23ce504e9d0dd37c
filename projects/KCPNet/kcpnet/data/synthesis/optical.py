"""Synthetic Sentinel-2 scenes: crops of real ports with added ships, coasts, sea states and atmospheres.

Images are (H, W, 5) reflectance in `optical_sources.BANDS`, at a GSD of 10 m.
"""

from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
from numpy.random import Generator

from ...structures.rotated_boxes import transform_rotated_boxes
from .coasts import sample_coast
from .geometry import Rectangle, blur_image, crop_axis_aligned, reflect_rotated_boxes, to_rectangles, to_rotated_boxes
from .labeled_image import LabeledImage
from .optical_clutter import add_drift_lines, add_islets, add_ponds, add_sheds, add_surf
from .optical_effects import add_clouds, add_whitecaps, sample_open_water, simulate_sensor
from .optical_rendering import Renderer, drop_invisible_boats
from .optical_ships import (
    FOAM_COLOR,
    add_cranes,
    add_ship,
    add_wake,
    blend_layer,
    extract_deck_texture,
    sample_band_gains,
)
from .optical_sources import (
    SURFACE_TYPES,
    classify_surfaces,
    estimate_water_mask,
    find_sea_clutter,
    make_labeled_image,
    to_reflectance,
)
from .placement import sample_moored_ships, sample_offshore_ships, sample_stern_moored_row
from .sampling import sample_category, sample_log_uniform, sample_noise, sample_rotated_crop

SCENE_SIZE = 128
_SCENE_TYPE_WEIGHTS = {
    "ships": 0.28,
    "quay": 0.16,
    "shore": 0.08,
    "clutter": 0.05,
    "land": 0.06,
    "synthetic_coast": 0.12,
    "sea": 0.25,
}
_COAST_TYPE_WEIGHTS = {"harbor": 2.5, "river": 1, "islands": 1, "shore": 0.5}
_SEA_TYPE_WEIGHTS = {"sea": 0.2, "rough_sea": 0.15, "sea_clutter": 0.35, "synthetic": 0.3}
# For each region type, the probability that a crop comes from a port image.
_PORT_PROBABILITIES = {
    "ships": 0.88,
    "quay": 1,
    "shore": 0.4,
    "clutter": 0.5,
    "land": 0.2,
    "town": 0.7,
    "sea": 0.15,
    "rough_sea": 0.1,
    "sea_clutter": 0.02,
}
_CROP_CENTER_STRIDE = 3  # Pixels between candidate crop centers.
_MIN_DECK_TEXTURE_LENGTH = 10.5  # Pixels.


class _SourceImage:
    """A real image, indexed for cropping.

    Attributes:
        layers: float32 (H, W, 6), reflectance and a last channel that is 1 on water.
        rotated_boxes: (N, 5), the ships and their copies in the reflection padding.
        deck_textures: the decks of the larger ships.
        crop_centers: for each region type, (K, 2) candidate crop centers as (x, y).
    """

    def __init__(self, sample: LabeledImage) -> None:
        image = to_reflectance(sample.image)
        water = estimate_water_mask(image).astype(np.float32)
        self.layers = np.dstack([image, water])
        self.rotated_boxes = reflect_rotated_boxes(sample.rotated_boxes, image, SCENE_SIZE)
        ships = to_rectangles(sample.rotated_boxes)
        self.deck_textures = [
            extract_deck_texture(image, ship) for ship in ships if ship.length > _MIN_DECK_TEXTURE_LENGTH
        ]
        local_water_fraction = cv2.blur(water, (9, 9))
        crop_water_fraction = cv2.blur(water, (SCENE_SIZE, SCENE_SIZE))
        is_shore = (local_water_fraction > 0.3) & (local_water_fraction < 0.7)
        is_built_up = cv2.blur(image[..., 1] - 1.5 * image[..., 2], (15, 15)) < 0.02
        contrast = cv2.blur(np.abs(image[..., 1] - blur_image(image[..., 1], 3)), (15, 15))
        region_masks = {
            "shore": is_shore,
            "quay": is_shore & is_built_up,
            "clutter": (local_water_fraction < 0.5) & (contrast > np.percentile(contrast, 75)),
            "land": crop_water_fraction < 0.01,
            "town": (crop_water_fraction < 0.04) & is_built_up & (contrast > 0.015),
            "sea": crop_water_fraction > 0.98,
            "rough_sea": (crop_water_fraction > 0.8) & (local_water_fraction > 0.9) & (contrast > 0.002),
            "sea_clutter": find_sea_clutter(sample),
        }
        stride = _CROP_CENTER_STRIDE
        self.crop_centers = {
            region_type: np.argwhere(mask[::stride, ::stride])[:, ::-1] * float(stride)
            for region_type, mask in region_masks.items()
        }
        self.crop_centers["ships"] = sample.rotated_boxes[:, :2]


class OpticalSceneGenerator:
    """Generates Sentinel-2 scenes of `SCENE_SIZE` × `SCENE_SIZE` pixels.

    Args:
        ports: real images of ports. All of their ships must have rotated boxes.
        backgrounds: real images of other seas, coasts and land, labeled likewise.
        render: converts reflectance to a model's input.
    """

    def __init__(self, ports: list[LabeledImage], backgrounds: list[LabeledImage], render: Renderer) -> None:
        self._render = render
        with ThreadPoolExecutor() as executor:
            self._sources = list(executor.map(_SourceImage, ports + backgrounds))
        self._deck_textures = [texture for source in self._sources for texture in source.deck_textures]
        is_port = np.arange(len(self._sources)) < len(ports)
        self._source_probabilities = {}
        for region_type, port_probability in _PORT_PROBABILITIES.items():
            center_counts = np.array([len(source.crop_centers[region_type]) for source in self._sources])
            weights = center_counts ** (1 if region_type == "ships" else 0.5)
            background_total, port_total = np.bincount(is_port, weights, minlength=2).clip(1)
            weights = weights * np.where(
                is_port, port_probability / port_total, (1 - port_probability) / background_total
            )
            if weights.any():
                self._source_probabilities[region_type] = weights / weights.sum()

    def __call__(self, rng: Generator) -> LabeledImage:
        """Generate one scene. Its boxes may extend beyond the image."""
        scene_type = sample_category(rng, _SCENE_TYPE_WEIGHTS)
        has_quays = scene_type in ("ships", "quay")
        ships: list[Rectangle] = []
        psf_sigma = rng.uniform(0.45, 0.85)
        if scene_type == "sea":
            image, water_mask = self._sample_sea(rng)
            if rng.random() < 0.15:
                water_mask &= ~add_islets(rng, image, self._sample_negative_crop(rng, "land")[0], psf_sigma)
        elif scene_type == "synthetic_coast":
            coast_type = sample_category(rng, _COAST_TYPE_WEIGHTS)
            has_quays = coast_type in ("harbor", "river")
            image, water_mask = self._sample_synthetic_coast(rng, coast_type, psf_sigma)
        else:
            image, water_mask, ships = self._sample_crop(rng, scene_type)
            ships = _augment_real_ships(rng, image, water_mask, ships)
            if scene_type == "shore" and not ships and rng.random() < 0.4:
                add_surf(rng, image, water_mask)
        if rng.random() < (0.6 if scene_type == "land" else 0.15):
            inland_mask = _find_inland_pixels(image, water_mask, ships)
            add_ponds(rng, image, inland_mask, psf_sigma)
            add_sheds(rng, image, inland_mask, psf_sigma)
        if rng.random() < (0.4 if scene_type == "ships" else 0.75):
            berth_count = int(rng.integers(1, 6)) if has_quays else 0
            ships += self._add_ships(rng, image, water_mask, ships, berth_count, psf_sigma)
        if rng.random() < (0.35 if scene_type == "sea" else 0.1):
            add_clouds(rng, image, ships)
        rendered = self._render(rng, simulate_sensor(rng, image))
        return drop_invisible_boats(make_labeled_image(rendered, to_rotated_boxes(ships)))

    def _sample_crop(self, rng: Generator, region_type: str) -> tuple[np.ndarray, np.ndarray, list[Rectangle]]:
        """Return the reflectance, water mask and ships of a real crop that is centered on `region_type`."""
        if region_type not in self._source_probabilities:  # No source image has such a region.
            region_type = "shore"
        source = self._sources[rng.choice(len(self._sources), p=self._source_probabilities[region_type])]
        center = rng.choice(source.crop_centers[region_type])
        jitter = rng.uniform(-20, 20, 2)
        if region_type in ("ships", "shore", "quay", "sea_clutter"):
            center = center + jitter
        if region_type != "ships" and rng.random() < 0.3:
            layers, transform = crop_axis_aligned(source.layers, center, SCENE_SIZE)
        else:
            scale_factor = sample_log_uniform(rng, 0.78, 1.22)
            layers, transform = sample_rotated_crop(rng, source.layers, center, SCENE_SIZE, scale_factor)
        rotated_boxes = transform_rotated_boxes(source.rotated_boxes, transform)
        is_visible = np.abs(rotated_boxes[:, :2] - SCENE_SIZE / 2).max(axis=1) < (SCENE_SIZE + rotated_boxes[:, 2]) / 2
        return layers[..., :-1].clip(0), layers[..., -1] > 0.5, to_rectangles(rotated_boxes[is_visible])

    def _sample_negative_crop(self, rng: Generator, region_type: str) -> tuple[np.ndarray, np.ndarray]:
        """Return the reflectance and water mask of a real crop without ships."""
        while True:
            image, water_mask, ships = self._sample_crop(rng, region_type)
            if not ships:
                return image, water_mask

    def _sample_sea(self, rng: Generator) -> tuple[np.ndarray, np.ndarray]:
        """Return the reflectance and water mask of a real or synthetic sea."""
        sea_type = sample_category(rng, _SEA_TYPE_WEIGHTS)
        if sea_type == "synthetic":
            image, water_mask = sample_open_water(rng, SCENE_SIZE), np.ones((SCENE_SIZE, SCENE_SIZE), bool)
        else:
            image, water_mask = self._sample_negative_crop(rng, sea_type)
        if rng.random() < 0.2:
            add_whitecaps(rng, image)
        if rng.random() < 0.25:
            add_drift_lines(rng, image, water_mask)
        return image, water_mask

    def _sample_synthetic_coast(
        self, rng: Generator, coast_type: str, psf_sigma: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the reflectance and water mask of a procedural coastline that is textured with real land."""
        image, water_mask = self._sample_sea(rng)
        land_fraction = sample_coast(rng, SCENE_SIZE, coast_type)
        texture, _ = self._sample_negative_crop(rng, "town" if coast_type == "harbor" else "land")
        if coast_type in ("islands", "shore"):
            surf = blur_image(land_fraction, rng.uniform(1, 3)) * (sample_noise(rng, SCENE_SIZE, 8) + 0.3).clip(0)
            image += (surf * sample_log_uniform(rng, 0.01, 0.4))[..., None] * FOAM_COLOR
            if rng.random() < 0.4:
                add_surf(rng, image, land_fraction < 0.5)
            if rng.random() < 0.2:  # Ice, which is dark in B11.
                brightness = np.exp(0.15 * sample_noise(rng, SCENE_SIZE, 20))
                texture = brightness[..., None] * [0.04, 0.5, 0.6, 0.62, 0.64] * rng.uniform(0.3, 1.2)
        elif rng.random() < 0.4:  # Bare concrete.
            texture = 0.35 * texture + np.array([0.2, 0.16, 0.14, 0.125, 0.1]) * rng.uniform(0.4, 1.3)
        blend_layer(image, texture.astype(np.float32), land_fraction, psf_sigma)
        return image, water_mask & (land_fraction < 0.3)

    def _add_ships(
        self,
        rng: Generator,
        image: np.ndarray,
        water_mask: np.ndarray,
        existing_ships: list[Rectangle],
        berth_count: int,
        psf_sigma: float,
    ) -> list[Rectangle]:
        """Draw up to `berth_count` moored ships and a few offshore ships into `image`, and return them."""
        is_occupied = np.zeros((SCENE_SIZE, SCENE_SIZE), bool)
        for ship in existing_ships:
            is_occupied |= ship.expand(3.5, 4).to_mask(SCENE_SIZE)
        free_mask = water_mask & ~is_occupied
        moored_ships = sample_moored_ships(rng, water_mask | is_occupied, free_mask, berth_count)
        if berth_count and rng.random() < 0.4:
            moored_ships += sample_stern_moored_row(rng, water_mask | is_occupied, free_mask)
        offshore_ships = sample_offshore_ships(rng, free_mask, int(rng.integers(1, 5)), min_length=3.5)
        for ship in offshore_ships:
            if rng.random() < 0.5:
                add_wake(rng, image, ship, water_mask)
        for ship in moored_ships + offshore_ships:
            add_ship(rng, image, ship, self._deck_textures, psf_sigma)
        for ship in moored_ships:
            if ship.length > 14 and rng.random() < 0.3:
                add_cranes(rng, image, ship, psf_sigma)
        return moored_ships + offshore_ships


def _find_inland_pixels(image: np.ndarray, water_mask: np.ndarray, ships: list[Rectangle]) -> np.ndarray:
    """Return the boolean mask of land that is at least 3 pixels from water and ships.

    `water_mask` misses water under haze or glint, so the spectrum must be that of land too.
    """
    is_not_land = classify_surfaces(image) != SURFACE_TYPES.index("land")
    is_excluded = np.any([is_not_land, water_mask, *(ship.to_mask(SCENE_SIZE) for ship in ships)], axis=0)
    return cv2.dilate(is_excluded.view(np.uint8), np.ones((7, 7), np.uint8)) == 0


def _augment_real_ships(
    rng: Generator, image: np.ndarray, water_mask: np.ndarray, ships: list[Rectangle]
) -> list[Rectangle]:
    """Erase or recolor random ships in place, so that the model cannot memorize berths. Return the remaining ships."""
    if not ships or water_mask.mean() < 0.05:
        return ships
    water_color = np.median(image[water_mask], axis=0)
    remaining_ships = []
    for ship in ships:
        random_value = rng.random()
        if random_value < 0.12 and ship.length > 8:
            erase_mask = ship.expand(3, 3).to_mask(SCENE_SIZE)
            image += (water_color - image) * blur_image(erase_mask.astype(np.float32), 0.6)[..., None]
            water_mask |= erase_mask
            continue
        if random_value > 0.6:
            gain = rng.lognormal(0.05, 0.25) * sample_band_gains(rng, 0.15)
            alpha = blur_image(ship.expand(1, 1).to_mask(SCENE_SIZE).astype(np.float32), 0.7)[..., None]
            image += (image - water_color) * (gain - 1) * alpha
        remaining_ships.append(ship)
    image.clip(0, out=image)
    return remaining_ships
