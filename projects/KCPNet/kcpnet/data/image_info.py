"""Read image sizes from file headers, so that a large dataset loads without decoding every image."""

import os
import struct
from collections.abc import Hashable
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image

from ..imagery.images import open_scene, read_full_image
from ..imagery.io.image_header import MAX_PIXELS, open_image
from ..imagery.io.orientation import (
    DEFAULT_ORIENTATION,
    TRANSPOSED_ORIENTATIONS,
    parse_orientation,
    read_exif_orientation,
)
from ..imagery.io.tiff import read_tiff_tags
from ..imagery.preparation import resample_to_gsd
from ..imagery.reading import Reading

_TAIL_BYTES = 1024
_JPEG_END_MARKER = b"\xff\xd9"
_Tag = ExifTags.Base
_GDAL_METADATA_TAG = 42112  # Holds the band names.
_TIFF_ENCODING_TAGS = (
    _Tag.BitsPerSample,
    _Tag.SamplesPerPixel,
    _Tag.SampleFormat,
    _Tag.ExtraSamples,
    _Tag.PhotometricInterpretation,
    _Tag.Compression,
    _GDAL_METADATA_TAG,
)


class ImageInfo(NamedTuple):
    """The dimensions of an image, after its EXIF orientation is applied.

    Attributes:
        width, height: the size in the file's own pixels.
        channel_count: the number of channels that reading it returns.
        scale_factors: the (x, y) factors that resample it to the dataset's GSD.
        orientation: the EXIF orientation that reading it applies.
    """

    width: int
    height: int
    channel_count: int
    scale_factors: tuple[float, float] = (1, 1)
    orientation: int = DEFAULT_ORIENTATION


class _Header(NamedTuple):
    width: int
    height: int
    encoding: tuple[object, ...]  # The file format, then every field that determines the channel count.
    orientation: int = DEFAULT_ORIENTATION


def get_channel_count(image: np.ndarray) -> int:
    """Return the number of channels of an (H, W) or (H, W, C) image."""
    return image.shape[2] if image.ndim > 2 else 1


def _read_pillow_header(file: IO[bytes], file_size: int) -> _Header | None:
    with open_image(file, ["PNG", "JPEG", "BMP"]) as image:
        if image.format == "BMP":
            tile: Any = image.tile[0]
            data_offset, row_stride = tile[2], tile[3][1]
            is_valid = data_offset + row_stride * image.height <= file_size
        else:
            file.seek(max(file_size - _TAIL_BYTES, 0))
            tail = file.read()
            if image.format == "PNG":
                # An EXIF chunk after the pixel data is only parsed by decoding the image.
                is_valid = b"IEND" in tail and b"exif" not in tail.lower()
            else:
                is_valid = _JPEG_END_MARKER in tail[-64:]
        if not is_valid:
            return None
        # Call the base class, because the PNG plugin's `getexif` decodes the image.
        orientation = parse_orientation(Image.Image.getexif(image).get(_Tag.Orientation) if image.info else None)
        width, height = image.size[::-1] if orientation in TRANSPOSED_ORIENTATIONS else image.size
        return _Header(width, height, (image.format, image.mode, image.has_transparency_data), orientation)


def _read_tiff_header(file: IO[bytes], file_size: int) -> _Header | None:
    tags = read_tiff_tags(file)
    offsets = tags.get(_Tag.StripOffsets) or tags[_Tag.TileOffsets]
    byte_counts = tags.get(_Tag.StripByteCounts) or tags[_Tag.TileByteCounts]
    is_truncated = max(map(sum, zip(offsets, byte_counts, strict=True))) > file_size
    if is_truncated or tags.next or tags.get(_Tag.Orientation, 1) != 1:
        return None
    return _Header(tags[_Tag.ImageWidth], tags[_Tag.ImageLength], ("TIFF", *map(tags.get, _TIFF_ENCODING_TAGS)))


def _read_header(path: Path) -> _Header | None:
    """Return None if the file is truncated, or is unusual enough that it must be decoded."""
    try:
        with path.open("rb") as file:
            file_size = os.fstat(file.fileno()).st_size
            is_tiff = file.peek(2)[:2] in (b"II", b"MM")
            header = _read_tiff_header(file, file_size) if is_tiff else _read_pillow_header(file, file_size)
    except (OSError, SyntaxError, ValueError, LookupError, TypeError, struct.error):
        return None
    return header if header and 0 < header.width * header.height <= MAX_PIXELS else None


class ImageInfoReader:
    """Reads and caches `ImageInfo`. It decodes only the first image of each encoding, to get the channel count.

    Args:
        read_options: the options with which images are opened.
        gsd: the target ground sample distance in meters per pixel, or 0 for no resampling.
        decode: decode every image, which also detects corrupt pixel data.
    """

    def __init__(self, read_options: Reading, gsd: float, *, decode: bool = False) -> None:
        self.read_options = read_options
        self.gsd = gsd
        self.decode = decode
        self._channel_counts: dict[Hashable, int] = {}
        self._cache: dict[Path, ImageInfo] = {}

    def read(self, path: Path) -> ImageInfo:
        """Return the dimensions of the image at `path`.

        Raises:
            KCPNetError: if the image cannot be read.
        """
        if (info := self._cache.get(path)) is None:
            info = self._cache[path] = self._read_uncached(path)
        return info

    def _read_uncached(self, path: Path) -> ImageInfo:
        # An .aux.xml sidecar holds a georeference, and the EXIF orientation of a georeferenced image is ignored.
        has_sidecar = os.path.exists(f"{path}.aux.xml")  # noqa: PTH110
        header = None if has_sidecar else _read_header(path)
        channel_count = self._channel_counts.get(header.encoding) if header and not self.decode else None
        # Resampling a TIFF to `gsd` needs its georeference, which the header does not include.
        if header and channel_count and not (self.gsd and header.encoding[0] == "TIFF"):
            return ImageInfo(header.width, header.height, channel_count, orientation=header.orientation)
        with open_scene(path, self.read_options) as scene:
            scale_x, scale_y = map(float, resample_to_gsd(scene, self.gsd).scale_factor)
            channel_count = channel_count or get_channel_count(read_full_image(scene))
            orientation = DEFAULT_ORIENTATION
            if scene.georeference is None and path.is_file():
                orientation = header.orientation if header else read_exif_orientation(path)
            info = ImageInfo(scene.width, scene.height, channel_count, (scale_x, scale_y), orientation)
        if header and (header.width, header.height) == (info.width, info.height):
            self._channel_counts[header.encoding] = channel_count
        return info
