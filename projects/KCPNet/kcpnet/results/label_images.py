"""The images that a labeling tool opens: 8-bit, upright, of limited size, and black where nothing was searched."""

import io
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import shapely
from PIL import ExifTags, Image

from ..data.formats.detection_results import project_labeled_area
from ..errors import ImageryError
from ..imagery.scene import ArrayScene, Scene
from ..structures import Window
from ..structures.rotated_boxes import fill_unknown_rotated_boxes, rotated_boxes_to_corners
from .run import RunScene
from .schema import Row, to_detection_row

MAX_IMAGE_SIZE = 4096  # In pixels. A larger scene or searched area is cut into tiles of at most `TILE_SIZE`.
TILE_SIZE = 2048

_COPIED_SUFFIXES = {"JPEG": ".jpg", "PNG": ".png"}


class Label(NamedTuple):
    """A detection in the pixel coordinates of a `LabelImage`.

    Attributes:
        row: its values of `DETECTION_COLUMNS`.
        box: (4,) x0, y0, x1 and y1, clipped to the image.
        corners: (4, 2) corners of its rotated box, or else of its axis-aligned box, clockwise on screen.
    """

    row: Row
    box: np.ndarray
    corners: np.ndarray


class LabelImage(NamedTuple):
    """A window of a scene, with the content and the suffix of its image file."""

    window: Window
    content: bytes
    suffix: str
    labels: list[Label]


def iter_label_images(result: RunScene, scene: Scene) -> Iterator[LabelImage]:
    """Yield images that cover the searched area of `result` at the resolution of its open `scene`, without overlap.

    Raises:
        ImageryError: if the scene cannot be read, or the searched area is unknown.
    """
    rows = [to_detection_row(result.fields["image"], record) for record in result.detections]
    boxes = np.array([record["box"] for record in result.detections], float).reshape(-1, 4)
    hulls = np.array([record.get("hull", [np.nan] * 5) for record in result.detections], float).reshape(-1, 5)
    corners = rotated_boxes_to_corners(fill_unknown_rotated_boxes(boxes, hulls))
    area = _get_labeled_area(result, scene, boxes)
    left, top, right, bottom = area.bounds
    x, y = int(left), int(top)
    extent = Window(x, y, int(np.ceil(right)) - x, int(np.ceil(bottom)) - y)
    for window in _split_window(extent, boxes, MAX_IMAGE_SIZE if max(extent[2:]) <= MAX_IMAGE_SIZE else TILE_SIZE):
        clipped_boxes = (boxes - np.tile(window[:2], 2)).clip(0, np.tile(window[2:], 2))
        indices = np.flatnonzero((clipped_boxes[:, 2:] > clipped_boxes[:, :2]).all(axis=1))
        labels = [Label(rows[index], clipped_boxes[index], corners[index] - window[:2]) for index in indices]
        if image := _encode_window(scene, window, area):
            yield LabelImage(window, *image, labels)


def _get_labeled_area(result: RunScene, scene: Scene, boxes: np.ndarray) -> shapely.Geometry:
    extent = shapely.box(0, 0, scene.width, scene.height)
    if result.fields.get("is_restricted") is False:
        return extent
    if not (result.searched_area and scene.georeference):
        raise ImageryError("its result does not record which pixels were searched")
    return project_labeled_area(result.searched_area, scene.georeference, boxes) & extent


def _split_window(window: Window, boxes: np.ndarray, max_size: int) -> Iterator[Window]:
    """Bisect `window` recursively, at the line of its middle third that crosses the fewest (N, 4) `boxes`."""
    if max(window[2:]) <= max_size:
        yield window
        return
    start, end = np.array(window[:2]), np.add(window[:2], window[2:])
    boxes = boxes[((boxes[:, :2] < end) & (boxes[:, 2:] > start)).all(axis=1)]
    axis = int(window.height > window.width)
    length = window[2 + axis]
    lines = start[axis] + np.arange(length // 3, length - length // 3)
    crossing_counts = np.sort(boxes[:, axis]).searchsorted(lines)
    crossing_counts -= np.sort(boxes[:, 2 + axis]).searchsorted(lines, "right")
    line = lines[np.lexsort([np.abs(lines - start[axis] - length / 2), crossing_counts])[0]]
    for bounds in ((start[axis], line), (line, end[axis])):
        start[axis], end[axis] = bounds
        yield from _split_window(Window(*start.tolist(), *(end - start).tolist()), boxes, max_size)


def _encode_window(scene: Scene, window: Window, area: shapely.Geometry) -> tuple[bytes, str] | None:
    """Return the content and the suffix of an image file, or None if no valid pixel of `window` is in `area`."""
    outline = shapely.box(window.x, window.y, window.x + window.width, window.y + window.height)
    if not area.intersects(outline):
        return None
    pixels, valid = scene.read(window)
    if not area.covers(outline):
        from rasterio import Affine, features  # noqa: PLC0415 - Plain images do not need GDAL.

        valid = valid & features.geometry_mask([area], valid.shape, Affine.translation(*window[:2]), invert=True)
    if not valid.any():
        return None
    if window == scene.extent and valid.all() and (original := _read_original(scene)):
        return original
    if pixels.ndim == 3:
        pixels = pixels[..., :3] if pixels.shape[2] >= 3 else pixels[..., 0]
    buffer = io.BytesIO()
    Image.fromarray(pixels * (valid[..., None] if pixels.ndim == 3 else valid)).save(buffer, "PNG", compress_level=1)
    return buffer.getvalue(), ".png"


def _read_original(scene: Scene) -> tuple[bytes, str] | None:
    """Return the scene's own file if every tool decodes it to the same pixels. Tools disagree on EXIF orientation."""
    if not (isinstance(scene, ArrayScene) and scene.is_8_bit and Path(scene.name).is_file()):
        return None
    with Image.open(scene.name) as image:
        suffix = _COPIED_SUFFIXES.get(image.format or "")
        has_same_bands = image.mode in ("L", "RGB") and not scene.read_options.bands
        if suffix and has_same_bands and image.getexif().get(ExifTags.Base.Orientation, 1) == 1:
            return Path(scene.name).read_bytes(), suffix
    return None
