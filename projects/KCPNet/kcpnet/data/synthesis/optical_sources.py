"""Readers of public Sentinel-2 data. Images have a GSD of 10 m, and rotated boxes have the ships' true size."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path

import cv2
import numpy as np
import rasterio

from ...errors import DatasetError
from ...imagery.geo.geojson import get_features, iter_polygons
from ...imagery.images import open_scene
from ...imagery.reading import Reading
from ...imagery.scene import Scene
from ...structures.rotated_boxes import (
    fit_rotated_box,
    normalize_rotated_boxes,
    rotated_boxes_to_corners,
    rotated_boxes_to_xyxy,
    transform_rotated_boxes,
)
from .geometry import fill_polygon, remove_small_components
from .labeled_image import LabeledImage

BANDS = ("B11", "B08", "B04", "B03", "B02")
GSD_METERS = 10
SURFACE_TYPES = ("sea", "cloud", "land")
_MAX_REFLECTANCE = 0.6  # Sentinel-2's normalization maps it to 255.
# The rotated boxes of the port dataset are about this much longer and wider than their ships, in pixels.
LABEL_MARGIN = np.array([0, 0, 1.5, 2.0, 0])
# A boat that is shorter, or has less reflectance above the water's, looks like a whitecap. It is neither a positive
# nor a negative example, so it is erased.
_MIN_SHIP_LENGTH_PIXELS = 3.0
_MIN_SHIP_CONTRAST = 0.03
_CHIP_BAND_INDICES = [10, 7, 3, 2, 1]  # `BANDS`, zero-based.
_MARIDA_BAND_INDICES = [10, 8, 4, 3, 2]  # `BANDS`, one-based.
_MARIDA_SHIP_CLASS = 5
_UNLABELED_SHIP_RADIUS = 16  # Pixels. It covers a ship of 300 m.
# The model-checked (x, y) positions of ships that MARIDA does not label. They are erased.
_MARIDA_UNLABELED_SHIPS = {
    "S2_14-9-18_16PCC_41": [(141, 82), (130, 144)],
    "S2_18-5-19_51PTS_0": [(22, 5)],
    "S2_30-8-18_16PCC_15": [(139, 49)],
    "S2_30-8-18_16PCC_18": [(92, 183), (114, 186)],
    "S2_4-3-18_50LLR_2": [(121, 33)],
    "S2_4-3-18_50LLR_7": [(250, 173)],
    "S2_4-3-18_50LLR_8": [(50, 158)],
}


def to_reflectance(image: np.ndarray) -> np.ndarray:
    """Convert a normalized uint8 image to float32 reflectance. This inverts `normalize_reflectance`."""
    return (image / np.float32(255)) ** 2 * np.float32(_MAX_REFLECTANCE)


def normalize_reflectance(reflectance: np.ndarray) -> np.ndarray:
    """Convert reflectance to uint8 with Sentinel-2's square-root normalization."""
    return (255 * np.sqrt(reflectance.clip(0, _MAX_REFLECTANCE) / _MAX_REFLECTANCE)).round().astype(np.uint8)


def make_labeled_image(image: np.ndarray, rotated_boxes: np.ndarray) -> LabeledImage:
    """Label `image` with (N, 5) `rotated_boxes`, and with axis-aligned boxes that have the port dataset's margin."""
    return LabeledImage(image, rotated_boxes_to_xyxy(rotated_boxes + LABEL_MARGIN), rotated_boxes)


def compute_median_image(image: np.ndarray, kernel_size: int) -> np.ndarray:
    """Apply a median filter to each band of a uint8 (H, W, C) image."""
    return np.dstack([cv2.medianBlur(band, kernel_size) for band in cv2.split(image)])


def find_sea_clutter(sample: LabeledImage) -> np.ndarray:
    """Return the boolean (H, W) mask of bright spots on water that are not ships, such as weed, surf and islets."""
    infrared = sample.image[..., :2]
    background = to_reflectance(compute_median_image(infrared, 15))
    is_clutter = (background[..., 0] < 0.04) & (background[..., 1] < 0.06)
    is_clutter &= to_reflectance(infrared[..., 1]) > background[..., 1] + 0.02
    for left, top, right, bottom in (sample.boxes + np.array([-8, -8, 8, 8])).clip(0).astype(int):
        is_clutter[top:bottom, left:right] = False
    return is_clutter


def classify_surfaces(reflectance: np.ndarray) -> np.ndarray:
    """Return the uint8 (H, W) index into `SURFACE_TYPES` of each pixel, from the median spectrum around it."""
    b11, b08, _, _, b02 = cv2.split(to_reflectance(compute_median_image(normalize_reflectance(reflectance), 15)))
    is_land = (np.maximum(b11, b08) > 1.35 * b02) & (np.maximum(b11, b08) > 0.08)
    is_cloud = (b11 > 0.06) & (b02 > 0.08)
    return np.select([is_land, is_cloud], [SURFACE_TYPES.index("land"), SURFACE_TYPES.index("cloud")]).astype(np.uint8)


def estimate_water_mask(reflectance: np.ndarray) -> np.ndarray:
    """Segment water as the large regions that are nearly as dark in the infrared as the image's darkest pixels.

    Args:
        reflectance: (H, W, 5) in `BANDS`.

    Returns:
        Boolean (H, W). It is all false if the darkest pixels are too bright or too textured to be water.
    """
    dark_level = np.percentile(reflectance[::4, ::4], 3, axis=(0, 1))
    is_dark = (reflectance[..., :2] < dark_level[:2] + np.array([0.04, 0.06])).all(axis=2)
    gradients = np.abs(np.diff(reflectance[..., 1], axis=1, append=0))[is_dark]
    has_water = dark_level[1] < 0.05 or (dark_level[1] < 0.2 and is_dark.any() and np.median(gradients) < 0.003)
    return remove_small_components(is_dark & has_water, 600)


def read_geojson_labels(path: Path, scene: Scene) -> np.ndarray:
    """Fit a rotated box to each polygon in a scene's GeoJSON sidecar file.

    Args:
        path: the scene's path. The sidecar has the same stem, and WGS84 coordinates.
        scene: the open scene.

    Returns:
        (N, 5) rotated boxes in the scene's pixels. N is 0 if there is no sidecar.

    Raises:
        DatasetError: if there are polygons, but the scene is not georeferenced.
    """
    label_path = path.with_suffix(".geojson")
    features = get_features(json.loads(label_path.read_bytes())) if label_path.exists() else []
    exteriors = [rings[0] for feature in features for rings in iter_polygons(feature, strict=True)]
    if not exteriors:
        return np.empty((0, 5))
    if not scene.georeference:
        raise DatasetError(f"cannot convert {label_path} to pixel coordinates: {path} is not georeferenced")
    return np.array([fit_rotated_box(scene.georeference.to_pixels(exterior)) for exterior in exteriors])


def read_labeled_scene(path: Path) -> LabeledImage:
    """Read a Sentinel-2 scene at 10 m with its refined GeoJSON labels. A scene without labels is a negative image.

    The nearest band replaces each of `BANDS` that the scene lacks.
    """
    with open_scene(path, Reading(BANDS, allow_band_substitution=True)) as scene:
        if not scene.georeference or not scene.gsd:
            raise DatasetError(f"cannot resample {path} to a GSD of {GSD_METERS} m: it is not georeferenced")
        labels = read_geojson_labels(path, scene)
        image, scale_factor = scene.read()[0], float(np.mean(scene.gsd)) / GSD_METERS
    image = cv2.resize(image, None, fx=scale_factor, fy=scale_factor, interpolation=cv2.INTER_CUBIC)
    if not len(labels):
        return LabeledImage(image)
    return refine_labels(image, transform_rotated_boxes(labels, scale_factor * np.eye(2, 3)))


def refine_labels(image: np.ndarray, labels: np.ndarray) -> LabeledImage:
    """Tighten oversized labels to their ships, and erase unlabeled objects that are surrounded by water.

    Args:
        image: normalized uint8 (H, W, 5) in `BANDS`.
        labels: (N, 5) rotated boxes of the port dataset. Those of faint boats are dropped, and the boats are erased.
    """
    reflectance = to_reflectance(image)
    background = compute_median_image(image, 21)
    contrast = (reflectance - to_reflectance(background))[..., 1:3].max(axis=2)
    is_land = remove_small_components(~estimate_water_mask(reflectance), 150)
    is_labeled, is_faint = np.zeros(is_land.shape, bool), np.zeros(is_land.shape, bool)
    rotated_boxes = []
    for label in labels:
        label_mask = _rasterize_rotated_box(label, is_land.shape)
        border_mask = _rasterize_rotated_box(label + 3 * LABEL_MARGIN, is_land.shape) & ~label_mask
        rotated_box = label - LABEL_MARGIN
        rotated_box[3] = np.clip(rotated_box[3], rotated_box[2] / 7.5, rotated_box[2] / 5.5)
        if label[2] < 13 and np.percentile(np.abs(contrast[border_mask]), 75) < 0.012:
            # A boat in open water, whose label is often axis-aligned and twice its size.
            peak_contrast = contrast[label_mask].max()
            if peak_contrast < _MIN_SHIP_CONTRAST:
                is_faint |= label_mask
                continue
            rotated_box = _fit_rotated_box_to_mask(label_mask & (contrast >= 0.5 * peak_contrast))
        is_labeled |= label_mask
        rotated_boxes.append(rotated_box)
    blobs = remove_small_components((contrast > 0.015) & ~is_land, 4)
    blobs = cv2.dilate(blobs.view(np.uint8), np.ones((5, 5), np.uint8))
    _, components = cv2.connectedComponents(blobs)
    is_unlabeled_object = (blobs > 0) & ~np.isin(components, components[is_labeled | is_land])
    image = np.where((is_faint | is_unlabeled_object)[..., None], background, image)
    return make_labeled_image(image, np.reshape(rotated_boxes, (-1, 5)))


def _rasterize_rotated_box(rotated_box: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    return fill_polygon(np.zeros(shape, np.uint8), rotated_boxes_to_corners(rotated_box[None])[0]) > 0


def _fit_rotated_box_to_mask(mask: np.ndarray) -> np.ndarray:
    """Return a (5,) rotated box from the second moments of `mask`, corrected for the sensor's blur."""
    points = np.argwhere(mask)[:, ::-1] + 0.5
    variances, axes = np.linalg.eigh(np.cov(points.T, bias=True))
    length = max(np.sqrt(12 * variances[1] + 1) - 0.5, 2)
    angle = -np.degrees(np.arctan2(axes[1, 1], axes[0, 1]))
    return normalize_rotated_boxes(np.array([[*points.mean(axis=0), length, max(length / 6, 1), angle]]))[0]


def read_marida_patch(path: Path, unlabeled_ships: Sequence[Sequence[int]] = ()) -> LabeledImage:
    """Read a MARIDA patch, and label its ships from the class mask `{stem}_cl.tif` in the same directory.

    Args:
        path: the patch's GeoTIFF file.
        unlabeled_ships: the (x, y) positions of further ships to erase.
    """
    with rasterio.open(path) as patch_file, rasterio.open(path.with_stem(f"{path.stem}_cl")) as class_file:
        reflectance = np.nan_to_num(np.dstack(patch_file.read(_MARIDA_BAND_INDICES)))
        ship_mask = class_file.read(1) == _MARIDA_SHIP_CLASS
    # MARIDA upsamples B11 by repeating pixels, whereas products are read with interpolation.
    reflectance[..., 0] = cv2.resize(reflectance[::2, ::2, 0], ship_mask.shape[::-1])
    component_count, components = cv2.connectedComponents(ship_mask.view(np.uint8))
    rotated_boxes = np.reshape(
        [_fit_rotated_box_to_mask(components == index) for index in range(1, component_count)], (-1, 5)
    )
    keep = rotated_boxes[:, 2] >= _MIN_SHIP_LENGTH_PIXELS
    erase_mask = np.zeros(ship_mask.shape, np.uint8)
    for x, y in rotated_boxes[~keep, :2]:
        cv2.circle(erase_mask, (int(x), int(y)), 4, (1,), cv2.FILLED)
    for center in [*_MARIDA_UNLABELED_SHIPS.get(path.stem, []), *unlabeled_ships]:
        cv2.circle(erase_mask, center, _UNLABELED_SHIP_RADIUS, (1,), cv2.FILLED)
    image = normalize_reflectance(reflectance)
    if erase_mask.any():
        image = np.where(erase_mask[..., None], compute_median_image(image, 41), image)
    return make_labeled_image(image, rotated_boxes[keep])


def list_land_chips(directory: Path) -> dict[str, list[Path]]:
    """Return the .npy files of "train", "val" and "test". The last two each hold one chip in eight."""
    paths = sorted(directory.glob("*.npy"))
    return {"train": [path for index, path in enumerate(paths) if index % 4], "val": paths[::8], "test": paths[4::8]}


def iter_chip_mosaics(paths: list[Path]) -> Iterator[LabeledImage]:
    """Assemble the more textured half of a set of land chips into negative images.

    Args:
        paths: .npy files of shape (64, 64, C), holding reflectance × 10000.

    Yields:
        256 × 256 mosaics, each of 4 × 4 chips of similar color.
    """
    chips = np.array([normalize_reflectance(np.load(path)[..., _CHIP_BAND_INDICES] / 10000) for path in paths])
    edge_strengths = np.percentile(np.abs(np.diff(chips.astype(np.int16), axis=1)), 99.5, axis=(1, 2, 3))
    chips = chips[np.argsort(-edge_strengths, kind="stable")[: len(chips) // 32 * 16]]
    mean_colors = chips.mean(axis=(1, 2))
    chips = chips[np.lexsort([mean_colors[:, 2], mean_colors[:, 1] // 25])]
    for grid in chips.reshape(-1, 4, 4, 64, 64, len(BANDS)):
        yield LabeledImage(grid.swapaxes(1, 2).reshape(256, 256, len(BANDS)))
