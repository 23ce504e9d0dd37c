"""The EXIF and TIFF orientation tag, which specifies how stored pixels are flipped and transposed for display."""

import struct
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image

from ...errors import KCPNetError
from ...structures import Window
from .image_header import open_image
from .storage import LocalFile, StoredFile
from .tiff import read_tiff_tags

DEFAULT_ORIENTATION = 1
TRANSPOSED_ORIENTATIONS = (5, 6, 7, 8)
# The flips are applied before the transpose.
_X_FLIPPED_ORIENTATIONS = (2, 3, 7, 8)
_Y_FLIPPED_ORIENTATIONS = (3, 4, 6, 7)


def read_exif_orientation(path: Path) -> int:
    """Return an image file's orientation from 1 to 8, or 1 if the file has no such tag or cannot be read."""
    file = LocalFile(path)
    try:
        if file.detect_format() == "tiff":
            return read_tiff_orientation(file)
        with file.open() as stream, open_image(stream) as image:
            return get_image_orientation(image)
    except (KCPNetError, SyntaxError):
        return DEFAULT_ORIENTATION


def read_tiff_orientation(file: StoredFile) -> int:
    """Return the orientation in a TIFF's first IFD. Pillow cannot open every TIFF, and GDAL omits the tag."""
    with file.open() as stream:
        try:
            return parse_orientation(read_tiff_tags(stream).get(ExifTags.Base.Orientation))
        except (OSError, OverflowError, SyntaxError, ValueError, struct.error):
            return DEFAULT_ORIENTATION


def get_image_orientation(image: Image.Image) -> int:
    """Return the orientation of an open Pillow image."""
    return parse_orientation(image.getexif().get(ExifTags.Base.Orientation))


def apply_orientation(stored: np.ndarray, orientation: int) -> np.ndarray:
    """Return a view of (H, W, ...) stored pixels as they are displayed."""
    x_step = -1 if orientation in _X_FLIPPED_ORIENTATIONS else 1
    y_step = -1 if orientation in _Y_FLIPPED_ORIENTATIONS else 1
    flipped = stored[::y_step, ::x_step]
    return flipped.swapaxes(0, 1) if orientation in TRANSPOSED_ORIENTATIONS else flipped


def to_stored_window(window: Window, orientation: int, stored_width: int, stored_height: int) -> Window:
    """Convert a window of the displayed image to the corresponding window of the stored image."""
    x, y, width, height = window
    if orientation in TRANSPOSED_ORIENTATIONS:
        x, y, width, height = y, x, height, width
    if orientation in _X_FLIPPED_ORIENTATIONS:
        x = stored_width - x - width
    if orientation in _Y_FLIPPED_ORIENTATIONS:
        y = stored_height - y - height
    return Window(x, y, width, height)


def parse_orientation(tag: object) -> int:
    """Return the value of an orientation tag, or 1 if it is missing or invalid."""
    return tag if isinstance(tag, int) and 1 <= tag <= 8 else DEFAULT_ORIENTATION
