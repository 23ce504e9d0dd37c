"""JPEG thumbnails of detections, cropped from tiles during inference so that no pixel is read twice."""

from typing import NamedTuple

import cv2
import numpy as np

from ..imagery.resampling import resample
from ..structures import Detections
from .overview import to_display_image

_CONTEXT_FACTOR = 2.2  # The side of a crop, relative to the longer side of its box.
_MIN_CROP_SIZE = 40  # Pixels per side.
_MAX_THUMBNAIL_SIZE = 112  # Pixels per side. Larger crops are downsampled.
_JPEG_QUALITY = 92


class Thumbnail(NamedTuple):
    """A crop around one detection.

    Attributes:
        jpeg: the encoded image.
        box: (4,) XYXY extent of the crop, in the coordinates of the detection.
    """

    jpeg: bytes
    box: np.ndarray


def encode_jpeg(image: np.ndarray, quality: int) -> bytes:
    """Encode a uint8 (H, W) grayscale or (H, W, 3) RGB image with a `quality` from 0 to 100."""
    if image.ndim == 3:
        image = cv2.cvtColor(image, cv2.COLOR_RGB2BGR)
    _, buffer = cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, quality, cv2.IMWRITE_JPEG_OPTIMIZE, 1])
    return buffer.tobytes()


def crop_thumbnails(pixels: np.ndarray, origin: tuple[int, int], detections: Detections) -> list[Thumbnail]:
    """Crop a square around each detection, clipped to the image.

    Args:
        pixels: uint8 (H, W, C) image. Color channels are in RGB order.
        origin: x and y of the top-left corner of `pixels` in the coordinates of `detections`.
        detections: the detections, whose centers lie inside `pixels`.

    Returns:
        One thumbnail per detection.
    """
    image = to_display_image(pixels)
    height, width = image.shape[:2]
    offset = np.tile(origin, 2)
    radii = np.maximum(_CONTEXT_FACTOR * detections.sizes.max(axis=1, keepdims=True), _MIN_CROP_SIZE) / 2
    boxes = np.hstack([np.floor(detections.centers - radii), np.ceil(detections.centers + radii)]) - offset
    thumbnails = []
    for box in boxes.clip(0, [width, height, width, height]).astype(int):
        crop = limit_image_size(image[box[1] : box[3], box[0] : box[2]], _MAX_THUMBNAIL_SIZE)
        thumbnails.append(Thumbnail(encode_jpeg(crop, _JPEG_QUALITY), box + offset))
    return thumbnails


def limit_image_size(image: np.ndarray, max_size: int) -> np.ndarray:
    """Downsample an (H, W) or (H, W, C) image if its longer side exceeds `max_size` pixels."""
    height, width = image.shape[:2]
    scale_factor = min(max_size / max(height, width), 1)
    return resample(image, max(round(width * scale_factor), 1), max(round(height * scale_factor), 1))
