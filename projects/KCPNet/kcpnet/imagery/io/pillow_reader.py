"""Decoding PNG, JPEG and the other formats that are read whole."""

import io
import os
import struct

import cv2
import numpy as np
from PIL import Image, ImageFile, ImageMode

from ...errors import ImageryError
from ..geo.georeference import Georeference
from .image_header import detect_pillow_format, open_image
from .orientation import DEFAULT_ORIENTATION, apply_orientation, get_image_orientation
from .raster import Raster
from .storage import HEAD_BYTES, LocalFile, StoredFile

_DECODE_ERRORS = (EOFError, OSError, RuntimeError, SyntaxError, ValueError, struct.error, Image.DecompressionBombError)


def decode_image(file: StoredFile) -> tuple[np.ndarray, Georeference | None]:
    """Decode a whole image file.

    Args:
        file: an image in one of `PILLOW_FORMATS`.

    Returns:
        The (H, W) or (H, W, C) values including any alpha channel, and the georeference from sidecar files, if any.
        The EXIF orientation is applied unless the image is georeferenced.

    Raises:
        ImageryError: if the file is damaged, too large or in another format.
    """
    with file.open() as stream:
        content = stream.read(HEAD_BYTES)
        if detect_pillow_format(content) is None:
            reason = "its format is not supported" if content else "it is empty"
            raise ImageryError(f"{file}: not a readable image ({reason})")
        content += stream.read()
    try:
        values, orientation = _decode_content(content)
    except _DECODE_ERRORS as error:
        raise ImageryError(f"{file}: not a readable image ({error})") from error
    georeference = _read_sidecar_georeference(file)
    return apply_orientation(values, DEFAULT_ORIENTATION if georeference else orientation), georeference


def _decode_content(content: bytes) -> tuple[np.ndarray, int]:
    """Return the stored pixels and the EXIF orientation."""
    with open_image(io.BytesIO(content)) as image:
        if image.format == "PNG" and ";16" in str(image.tile[0][3]) and len(image.getbands()) > 1:
            values = _decode_16_bit_png(content, image)
        elif np.dtype(ImageMode.getmode(image.mode).typestr).itemsize > 1:
            values = np.asarray(image)
        else:
            mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
            if image.has_transparency_data:
                mode += "A"
            values = np.asarray(image if image.mode == mode else image.convert(mode))
        return values, get_image_orientation(image)


def _decode_16_bit_png(content: bytes, image: ImageFile.ImageFile) -> np.ndarray:
    """Decode a multi-channel 16-bit PNG with OpenCV, because Pillow drops the low byte."""
    is_grayscale = str(image.tile[0][3]).startswith("L")
    image.load()  # Pillow reports why a file is damaged, and OpenCV does not.
    values = cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_UNCHANGED)
    if values is None:
        raise ValueError("its pixel data is damaged")
    return values[..., [0, 3] if is_grayscale else [2, 1, 0, 3][: values.shape[2]]]


def _read_sidecar_georeference(file: StoredFile) -> Georeference | None:
    """Read the georeference of a PNG or JPEG whose CRS is in an .aux.xml file, where GIS software stores it."""
    # Unlike `Path.is_file`, `os.path.isfile` returns False for a name that is too long.
    has_sidecar = isinstance(file, LocalFile) and os.path.isfile(f"{file}.aux.xml")  # noqa: PTH113
    if not has_sidecar or file.detect_format() not in ("png", "jpeg"):
        return None
    with Raster(file) as raster:
        return raster.georeference
