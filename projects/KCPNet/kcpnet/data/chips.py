"""Cut scenes of any size into overlapping chips for training."""

from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import shapely

from ..imagery.images import open_scene
from ..imagery.preparation import resample_to_gsd
from ..imagery.reading import Reading
from ..imagery.scene import compute_overlapping_spans
from ..structures import Annotations, Window
from .dataset import Sample
from .image_info import ImageInfo, get_channel_count
from .reader import SceneReader
from .transforms.crops import MIN_VISIBLE_FRACTION, clip_boxes_to_crop

_CHIP_SIZE = 512  # Pixels. Scenes with large objects get larger chips.


def inspect_scene(
    path: Path, read_options: Reading, gsd: float, labeled_area: shapely.Geometry | None = None
) -> tuple[ImageInfo, SceneReader]:
    """Get the dimensions of a scene without reading all of its pixels.

    Args:
        path: the image file or product.
        read_options: the options with which it is opened.
        gsd: the target ground sample distance in meters per pixel, or 0 for no resampling.
        labeled_area: see `SceneReader`.

    Returns:
        The dimensions, and a reader that reuses the radiometric normalization fitted to the whole scene.
    """
    with open_scene(path, read_options) as scene:
        scale_x, scale_y = map(float, resample_to_gsd(scene, gsd).scale_factor)
        first_pixel, _ = scene.read(Window(0, 0, 1, 1))
        info = ImageInfo(scene.width, scene.height, get_channel_count(first_pixel), (scale_x, scale_y))
        return info, SceneReader(path, read_options, gsd, scene.normalization, labeled_area)


def _crop_annotations(annotations: Annotations, window: Window) -> Annotations:
    """Return the objects that are mostly inside `window`, in its coordinates. Rotated boxes are not clipped."""
    x, y, width, height = window
    boxes, visible_fractions = clip_boxes_to_crop(annotations.boxes, np.array([x, y]), np.array([width, height]))
    rotated_boxes = annotations.rotated_boxes - np.array([x, y, 0, 0, 0], np.float32)
    cropped = Annotations(boxes.round(2).astype(np.float32), annotations.classes, rotated_boxes)
    return cropped[visible_fractions >= MIN_VISIBLE_FRACTION]


def cut_chips(scene: Sample) -> list[Sample]:
    """Cut a scene into chips that overlap enough for every object to be entirely inside one of them.

    Args:
        scene: a sample whose `read` is a `SceneReader`.

    Returns:
        The chips that contain an object or a valid pixel, in row-major order.
    """
    reader = scene.read
    assert isinstance(reader, SceneReader)
    overlap = int(np.max(scene.annotations.sizes, initial=0)) + 2
    chip_size = max(_CHIP_SIZE, 3 * overlap)
    rows = compute_overlapping_spans(scene.height, chip_size, overlap)
    columns = compute_overlapping_spans(scene.width, chip_size, overlap)
    chips = []
    with reader.open() as view:
        for (y, height), (x, width) in product(rows, columns):
            window = Window(x, y, width, height)
            annotations = _crop_annotations(scene.annotations, window)
            if len(annotations) or view.read(window)[1].any():
                read = partial(reader.read_window, window)
                chips.append(
                    replace(scene, width=width, height=height, annotations=annotations, read=read, parent_scene=scene)
                )
    return chips
