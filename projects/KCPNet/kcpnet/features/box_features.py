"""Run the native operators on a scene of any size, reading only the windows around the boxes."""

from collections import defaultdict

import numpy as np
import torch

from ..errors import DatasetError, ImageryError
from ..imagery.images import convert_format
from ..imagery.radiometry.normalization import RadiometricNormalization
from ..imagery.scene import Scene
from ..ops import FEATURE_NAMES, HULL_NAMES, measure_hulls, visual_features
from ..ops.native import MAX_SIDE, ROTATED_BOX_BETA
from ..ops.regions import compute_regions
from ..structures import Window

_TILE_SIZE = 1024  # In pixels. Boxes whose context regions start in the same tile are read in one window.
_MAX_CONTEXT_PIXELS = 1 << 28


def set_value_range(scene: Scene, low: float, high: float) -> None:
    """Make `scene` map the stored values `low` and `high` linearly to 0 and 255, like the operators' `value_range`."""
    channel_count = scene.read_values(Window(0, 0, 1, 1))[0].shape[2]
    scene.normalization = RadiometricNormalization(
        curves=(lambda values: (values - low) * (255 / (high - low)),) * channel_count
    )


def _group_boxes_by_window(scene: Scene, boxes: np.ndarray, beta: float) -> list[tuple[Window, list[int]]]:
    """Return windows in row-major order, each with the indices of the boxes whose context regions it contains."""
    groups: dict[tuple[int, ...], dict[int, Window]] = defaultdict(dict)
    for index, box in enumerate(boxes.tolist()):
        regions = compute_regions(box, scene.height, scene.width, beta)
        if regions is None:
            raise DatasetError(f"the box {box} is outside {scene.name}")
        x0, y0, x1, y1 = regions.context
        longer_side = max(x1 - x0, y1 - y0)
        if longer_side > MAX_SIDE or regions.context.area > _MAX_CONTEXT_PIXELS:
            raise DatasetError(
                f"the context region of the box {box} exceeds {MAX_SIDE:,} pixels per side "
                f"or {_MAX_CONTEXT_PIXELS:,} pixels in total"
            )
        tile = (y0 // _TILE_SIZE, x0 // _TILE_SIZE)
        group_key = tile if longer_side <= _TILE_SIZE else (*tile, index)  # A large box gets its own window.
        groups[group_key][index] = Window(x0, y0, x1 - x0, y1 - y0)
    return [(Window.union(list(groups[key].values())), list(groups[key])) for key in sorted(groups)]


def compute_box_features(
    scene: Scene, boxes: np.ndarray, beta: float = 2.0, with_rotated_boxes: bool = False
) -> np.ndarray:
    """Compute the handcrafted features of boxes on the grayscale version of a scene.

    Args:
        scene: an open scene with one or three bands.
        boxes: (N, 4) boxes as (x0, y0, x1, y1), in the scene's pixel coordinates.
        beta: the size of the context region relative to the box.
        with_rotated_boxes: whether to append the rotated box that `measure_hulls` estimates in each box.

    Returns:
        A float32 array of shape (N, 84) with the columns `FEATURE_NAMES`, or (N, 89) with `HULL_NAMES` appended.

    Raises:
        DatasetError: if a box is outside the scene or too large.
        ImageryError: if the scene has another number of bands.
    """
    boxes = np.asarray(boxes, np.float32)
    feature_count = len(FEATURE_NAMES)
    column_count = feature_count + len(HULL_NAMES) if with_rotated_boxes else feature_count
    window_beta = max(beta, ROTATED_BOX_BETA) if with_rotated_boxes else beta
    features = np.empty((len(boxes), column_count), np.float32)
    for window, indices in _group_boxes_by_window(scene, boxes, window_beta):
        pixels = scene.read(window)[0]
        if pixels.shape[2:] not in ((), (3,)):
            raise ImageryError(f"{scene.name}: select one or three bands with --bands, got {pixels.shape[2]}")
        grayscale = torch.tensor(convert_format(pixels, "L")[None, ..., 0])
        origin = np.array(window[:2], np.float32)
        # The padding is the batch index in column 0.
        rois = torch.from_numpy(np.pad(boxes[indices] - np.tile(origin, 2), ((0, 0), (1, 0))))
        features[indices, :feature_count] = visual_features(grayscale, rois, beta=beta).numpy()
        if with_rotated_boxes:
            features[indices, feature_count:] = measure_hulls(grayscale, rois).numpy() + np.pad(origin, (0, 3))
    return features
