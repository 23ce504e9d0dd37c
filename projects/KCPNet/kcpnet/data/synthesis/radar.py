"""Synthetic Sentinel-1 scenes: simulated 10 m GRD imagery, in part over real land and water.

Scenes are rendered as power, in squared gray levels, because the radar normalization is linear in amplitude.
The x axis is range, and the y axis is azimuth.
"""

from functools import cache

import cv2
import numpy as np
from numpy.random import Generator

from .coasts import sample_coast
from .geometry import Rectangle, blur_image, crop_axis_aligned, remove_small_components, to_rotated_boxes
from .labeled_image import LabeledImage
from .placement import sample_moored_ships, sample_offshore_ships
from .radar_ships import add_ship, compute_hamming_window
from .sampling import sample_category, sample_log_uniform, sample_noise, sample_rotated_crop

SCENE_SIZE = 256
_SCENE_SHAPE = (SCENE_SIZE, SCENE_SIZE)
_SCENE_TYPE_WEIGHTS = {
    "sea": 0.32,
    "real": 0.18,
    "land": 0.08,
    "farmland": 0.12,
    "harbor": 0.1,
    "river": 0.06,
    "islands": 0.08,
    "shore": 0.06,
}
_PSF_SIGMA = 0.8  # Pixels. IW GRD products have a resolution of about 20 m.
_NODATA_AMPLITUDE = 8  # The gray level outside a product's swath.
# A bright point that is closer to water, or on a darker background, could be a boat, so no building is drawn there.
_MIN_BUILDING_SHORE_DISTANCE = 12
_MIN_BUILDING_BACKGROUND_AMPLITUDE = 35
# A sea this bright also has the texture of land, so a small boat in it cannot be distinguished from a building.
_ROUGH_SEA_AMPLITUDE = 55
_MIN_SHIP_LENGTH, _MIN_ROUGH_SEA_SHIP_LENGTH = 3.5, 6
_SPECKLE_TEXTURE_SIZE = 1024


class RadarSceneGenerator:
    """Generates Sentinel-1 scenes of `SCENE_SIZE` × `SCENE_SIZE` pixels.

    Args:
        backgrounds: real grayscale negative images with a GSD of 10 m. At least one must be almost entirely land.
    """

    def __init__(self, backgrounds: list[LabeledImage]) -> None:
        images = [background.image for background in backgrounds]
        water_images, self._land_images = [], []
        for image in images:
            if _estimate_water_mask(image).mean() >= 0.1:
                water_images.append(image)
            else:
                self._land_images.append(image)
        self._real_images = images + 2 * water_images  # Real water is scarce, so it is oversampled.

    def __call__(self, rng: Generator) -> LabeledImage:
        """Generate one scene. Its boxes may extend beyond the image."""
        scene_type = sample_category(rng, _SCENE_TYPE_WEIGHTS)
        sea_amplitude = sample_log_uniform(rng, 12, 45) if rng.random() < 0.65 else sample_log_uniform(rng, 30, 110)
        if scene_type == "farmland":  # In co-polarization, wind makes the sea as bright as fields.
            sea_amplitude = sample_log_uniform(rng, 40, 95)
        sea_power, speckle = sample_sea(rng, sea_amplitude), sample_speckle(rng)
        power, water_mask = sea_power * speckle, np.ones(_SCENE_SHAPE, bool)
        if scene_type == "real":
            crop = _sample_crop(rng, self._real_images)
            power, water_mask = (crop * np.float32(sample_log_uniform(rng, 0.8, 1.4))) ** 2, _estimate_water_mask(crop)
        elif scene_type != "sea":
            land_fraction = _sample_land_fraction(rng, scene_type)
            if scene_type == "farmland":
                land_power = _sample_farmland(rng, speckle, sea_amplitude * sample_log_uniform(rng, 0.75, 1.3))
            else:
                land_power = self._sample_land(rng, speckle, is_urban=scene_type == "harbor")
            power += (land_power - power) * blur_image(land_fraction, _PSF_SIGMA)
            water_mask = land_fraction < 0.3

        ships = []
        if rng.random() < 0.8:
            free_mask = water_mask.copy()
            if scene_type == "harbor":
                ships += sample_moored_ships(rng, water_mask, free_mask, int(rng.integers(4)))
            ships += sample_offshore_ships(rng, free_mask, int(rng.integers(1, 9)), get_min_ship_length(sea_amplitude))
        # A local mean, because a moored ship must also be brighter than its quay.
        background_amplitude = np.sqrt(blur_image(power, 4))
        boxes = [add_ship(rng, power, ship, float(background_amplitude[int(ship.y), int(ship.x)])) for ship in ships]
        if scene_type != "sea" and rng.random() < 0.7:
            _add_isolated_buildings(rng, power, water_mask, background_amplitude)
        if scene_type == "sea" and rng.random() < 0.3:
            _add_azimuth_ambiguities(rng, power, sea_power, speckle)

        if scene_type != "real" and rng.random() < 0.2:  # Thermal noise removal, which makes calm water noisier.
            power = (power - min(sea_amplitude, 32) ** 2 * rng.uniform(0.4, 1)).clip(9)
        if rng.random() < 0.2:  # Reprojection or speckle filtering.
            power = blur_image(np.sqrt(power), rng.uniform(0.4, 0.9)) ** 2
        image = np.sqrt(power).clip(0, 255).round().astype(np.uint8)
        if not ships and rng.random() < 0.15:
            image[sample_coast(rng, SCENE_SIZE, "shore") > 0.5] = _NODATA_AMPLITUDE
        return LabeledImage(image, np.reshape(boxes, (-1, 4)), to_rotated_boxes(ships))

    def _sample_land(self, rng: Generator, speckle: np.ndarray, is_urban: bool) -> np.ndarray:
        """Return the power of real or synthetic land."""
        if rng.random() < 0.4:
            crop = _sample_crop(rng, self._land_images)
            return (crop * np.float32(sample_log_uniform(rng, 0.8 if is_urban else 0.55, 1.6))) ** 2
        return _sample_synthetic_land(rng, speckle, is_urban)


def get_min_ship_length(sea_amplitude: float) -> float:
    """Return the length, in pixels, of the shortest ship to render on a sea whose gray level is `sea_amplitude`."""
    return _MIN_SHIP_LENGTH if sea_amplitude < _ROUGH_SEA_AMPLITUDE else _MIN_ROUGH_SEA_SHIP_LENGTH


def _sample_land_fraction(rng: Generator, scene_type: str) -> np.ndarray:
    if scene_type == "farmland":
        scene_type = "land" if rng.random() < 0.4 else "shore"
    return np.ones(_SCENE_SHAPE, np.float32) if scene_type == "land" else sample_coast(rng, SCENE_SIZE, scene_type)


def _sample_crop(rng: Generator, images: list[np.ndarray]) -> np.ndarray:
    image = images[rng.integers(len(images))]
    center = rng.random(2) * image.shape[::-1]
    if rng.random() < 0.5:
        return crop_axis_aligned(image, center, SCENE_SIZE)[0]
    return sample_rotated_crop(rng, image, center, SCENE_SIZE, sample_log_uniform(rng, 0.8, 1.25))[0]


def _estimate_water_mask(image: np.ndarray) -> np.ndarray:
    return remove_small_components(blur_image(image, 2) < 32, 1500)


@cache
def _get_speckle_texture(look_count: int) -> np.ndarray:
    """Return periodic speckle of unit mean with the spatial correlation of a GRD product, padded by one scene."""
    size = _SPECKLE_TEXTURE_SIZE
    rng = np.random.default_rng(look_count)
    noise = rng.standard_normal((look_count, size, size, 2), np.float32).view(np.complex64)[..., 0]
    window = compute_hamming_window(np.fft.fftfreq(size)).astype(np.float32)
    power = (np.abs(np.fft.ifft2(noise * window * window[:, None])) ** 2).sum(axis=0)
    return np.pad(power / power.mean(), (0, SCENE_SIZE), "wrap")


def sample_speckle(rng: Generator) -> np.ndarray:
    """Return a scene of multiplicative speckle in power, with a mean of 1."""
    top, left = rng.integers(_SPECKLE_TEXTURE_SIZE, size=2)
    look_count = int(rng.choice([3, 4, 4, 5, 5]))
    return _get_speckle_texture(look_count)[top : top + SCENE_SIZE, left : left + SCENE_SIZE]


def sample_sea(rng: Generator, amplitude: float) -> np.ndarray:
    """Return the power of a sea without speckle. Its roughness increases with its mean `amplitude`."""
    roughness = min(amplitude / 60, 1)
    swell = sample_noise(rng, SCENE_SIZE, sample_log_uniform(rng, 5, 30), 2.5, sample_log_uniform(rng, 1, 5))
    log_gain = (swell - blur_image(swell, 8)) * rng.uniform(0, 0.4) * roughness
    wind = sample_noise(rng, SCENE_SIZE, sample_log_uniform(rng, 40, 250), 1.9, sample_log_uniform(rng, 1, 4))
    log_gain += wind * sample_log_uniform(rng, 0.03, 0.6) * roughness
    if rng.random() < 0.15:
        slicks = sample_noise(rng, SCENE_SIZE, 150, 2, sample_log_uniform(rng, 1, 5))
        log_gain -= (slicks * 3 - 2).clip(0, rng.uniform(0.5, 2)) * roughness
    if rng.random() < 0.1:  # Fronts and internal waves.
        log_gain += np.exp(-((sample_noise(rng, SCENE_SIZE, 200, 2.6, 3) / 0.08) ** 2)) * rng.uniform(0.3, 1.1)
    if rng.random() < 0.1:  # Radio-frequency interference, which forms streaks along range.
        noise = rng.standard_normal(_SCENE_SHAPE, np.float32)
        streaks = blur_image(noise, sample_log_uniform(rng, 10, 50), sample_log_uniform(rng, 0.6, 3))
        log_gain += (streaks / streaks.std() - rng.uniform(0, 1.5)).clip(0, 2.5) * rng.uniform(0.2, 0.7)
    if rng.random() < 0.12:  # Breaking waves, whose motion smears them along azimuth.
        crests = blur_image(rng.standard_normal(_SCENE_SHAPE, np.float32), 0.9, sample_log_uniform(rng, 1.5, 6))
        log_gain += (crests / crests.std() - 1).clip(0) * rng.uniform(0.2, 0.55)
    if rng.random() < 0.1:  # The boundary between two subswaths.
        log_gain[:, rng.integers(SCENE_SIZE) :] += rng.uniform(-0.6, 0.6)
    return amplitude**2 * np.exp(log_gain)


def sample_parcel_log_gains(rng: Generator, deviation: float) -> np.ndarray:
    """Return a scene of log power gains that are constant in each field, with a standard deviation of `deviation`."""
    voronoi_sites = (rng.random(_SCENE_SHAPE) > sample_log_uniform(rng, 0.0005, 0.01)).astype(np.uint8)  # 0 at a site.
    parcel_ids = cv2.distanceTransformWithLabels(voronoi_sites, cv2.DIST_L1, 3)[1].astype(int)
    return blur_image(rng.normal(0, deviation, int(parcel_ids.max()) + 1).astype(np.float32)[parcel_ids], _PSF_SIGMA)


def _sample_farmland(rng: Generator, speckle: np.ndarray, amplitude: float) -> np.ndarray:
    """Return the power of flat fields of low contrast, with hedges and with clusters of farm buildings."""
    log_gain = sample_parcel_log_gains(rng, rng.uniform(0.15, 0.45))
    log_gain += sample_noise(rng, SCENE_SIZE, sample_log_uniform(rng, 6, 40), 1.4) * rng.uniform(0.08, 0.25)
    echoes = np.zeros(_SCENE_SHAPE, np.float32)
    for _ in range(rng.integers(12)):  # Hedges.
        echoes[_sample_rectangle_mask(rng, length_range=(10, 70), width_range=(0.3, 1))] = rng.uniform(0.3, 2)
    for center in rng.uniform(0, SCENE_SIZE, (rng.integers(4, 25), 2)):
        heading, log_power = rng.uniform(0, np.pi), rng.uniform(1, 4)
        for x, y in rng.normal(center, 2.2, (rng.integers(1, 5), 2)):
            building_heading = heading + rng.integers(2) * np.pi / 2
            building = Rectangle(x, y, sample_log_uniform(rng, 1, 10), rng.uniform(0.3, 1.5), building_heading)
            mask = building.to_mask(SCENE_SIZE)
            echoes[mask] += rng.lognormal(log_power, 1, mask.sum())
    return amplitude**2 * (np.exp(log_gain) * speckle + _apply_psf(rng, echoes) * np.sqrt(speckle))


def _sample_synthetic_land(rng: Generator, speckle: np.ndarray, is_urban: bool) -> np.ndarray:
    """Return the power of farmland, hills and buildings."""
    log_gain = sample_parcel_log_gains(rng, rng.uniform(0.1, 0.7))
    log_gain += sample_noise(rng, SCENE_SIZE, sample_log_uniform(rng, 6, 40), 1.4) * rng.uniform(0.25, 0.6)
    if not is_urban and rng.random() < 0.35:  # Foreshortening compresses slopes that face the radar into bright ridges.
        slope = np.gradient(np.abs(sample_noise(rng, SCENE_SIZE, sample_log_uniform(rng, 40, 150), 2.6)), axis=1)
        log_gain += (slope / slope.std()).clip(-2.5, 3) * rng.uniform(0.4, 1.1)
    amplitude = sample_log_uniform(rng, 70 if is_urban else 40, 120)
    power = amplitude**2 * np.exp(log_gain) * speckle
    if is_urban or rng.random() < 0.7:
        density = np.exp(sample_noise(rng, SCENE_SIZE, 60, 2) * rng.uniform(0.3, 1.6))
        min_rate = 0.01 if is_urban else 0.0003
        is_scatterer = rng.random(_SCENE_SHAPE) < density / density.mean() * sample_log_uniform(rng, min_rate, 0.06)
        echoes = (is_scatterer * rng.lognormal(2.6, rng.uniform(0.8, 1.5), _SCENE_SHAPE)).astype(np.float32)
        for _ in range(rng.integers(5)):  # Warehouses, which are as long and bright as ships.
            mask = _sample_rectangle_mask(rng, length_range=(4, 35), width_range=(1, 8))
            echoes[mask] += rng.lognormal(rng.uniform(0.5, 3), 1, mask.sum())
        power += _apply_psf(rng, echoes * amplitude**2) * np.sqrt(speckle)
    return power


def _sample_rectangle_mask(
    rng: Generator, length_range: tuple[float, float], width_range: tuple[float, float]
) -> np.ndarray:
    x, y = rng.uniform(0, SCENE_SIZE, 2)
    length, width = sample_log_uniform(rng, *length_range), sample_log_uniform(rng, *width_range)
    return Rectangle(x, y, length, width, rng.uniform(0, np.pi)).to_mask(SCENE_SIZE)


def _apply_psf(rng: Generator, echoes: np.ndarray) -> np.ndarray:
    """Convolve point echoes with the radar's point spread function, which has side lobes along range and azimuth."""
    main_lobes = blur_image(echoes, _PSF_SIGMA * rng.uniform(0.85, 1.15))
    offsets = np.arange(-45, 46)
    kernel = ((1.2 + np.cos(offsets * rng.uniform(2, 2.9))) / (offsets**2 + 9)).astype(np.float32)
    range_kernel = kernel[None] * sample_log_uniform(rng, 0.002, 0.04)
    azimuth_kernel = kernel[:, None] * sample_log_uniform(rng, 0.002, 0.04)
    range_lobes = cv2.filter2D(main_lobes, -1, range_kernel, borderType=cv2.BORDER_CONSTANT)
    azimuth_lobes = cv2.filter2D(main_lobes, -1, azimuth_kernel, borderType=cv2.BORDER_CONSTANT)
    return (main_lobes + range_lobes + azimuth_lobes).clip(0)


def _add_isolated_buildings(
    rng: Generator, power: np.ndarray, water_mask: np.ndarray, background_amplitude: np.ndarray
) -> None:
    """Add inland farms and pylons. They are rendered as boats, so that only their context distinguishes them."""
    shore_distance = cv2.distanceTransform((~water_mask).view(np.uint8), cv2.DIST_L2, 3)
    is_inland = shore_distance > _MIN_BUILDING_SHORE_DISTANCE
    rows, columns = np.nonzero(is_inland & (background_amplitude > _MIN_BUILDING_BACKGROUND_AMPLITUDE))
    building_count = min(int(rng.integers(2, 9)), len(rows) // 3000)
    for index in rng.choice(len(rows), building_count):
        row, column = rows[index], columns[index]
        length = sample_log_uniform(rng, 2, 14)
        x, y = column + rng.random(), row + rng.random()
        building = Rectangle(x, y, length, sample_log_uniform(rng, 1, 3), rng.uniform(0, np.pi))
        add_ship(rng, power, building, float(background_amplitude[row, column]))


def _add_azimuth_ambiguities(rng: Generator, power: np.ndarray, sea_power: np.ndarray, speckle: np.ndarray) -> None:
    """Add faint smears like the azimuth ambiguities of distant bright targets. Breaking waves look the same."""
    for _ in range(rng.integers(1, 6)):
        mask = _sample_rectangle_mask(rng, length_range=(1, 25), width_range=(1, 5))
        echoes = mask * rng.lognormal(0, 1, mask.shape).astype(np.float32)
        smear = blur_image(echoes, 1, sample_log_uniform(rng, 1, 5))
        power += smear / (smear.max() + 1e-9) * sea_power * speckle * rng.uniform(1, 4)
