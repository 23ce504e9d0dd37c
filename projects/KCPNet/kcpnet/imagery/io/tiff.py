"""TIFF header parsing, for the tags that GDAL does not report and for files that need not be decoded."""

import struct
from typing import IO

from PIL import TiffImagePlugin

# The color map, the GeoTIFF tags, GDAL's metadata and nodata tags, and the RPC model.
_INTERPRETED_TAGS = {320, 33550, 33922, 34264, 34735, 34736, 34737, 42112, 42113, 50844}
_VALUE_SIZES = {3: 2, 12: 8}  # Bytes per value of the field types SHORT and DOUBLE. The other tags above are ASCII.


def read_tiff_tags(stream: IO[bytes]) -> TiffImagePlugin.ImageFileDirectory_v2:
    """Read the first image file directory (IFD) of a TIFF or BigTIFF, including files that Pillow cannot decode.

    Args:
        stream: a seekable stream at position 0.

    Returns:
        The tags by number. `next` is the offset of the second IFD, or 0 if there is none.
    """
    header = stream.read(16)
    tags = TiffImagePlugin.ImageFileDirectory_v2(header if header[2] == ord("+") else header[:8])
    stream.seek(tags.next)
    tags.load(stream)
    return tags


def find_truncated_tag(stream: IO[bytes]) -> int | None:
    """Return a tag of the first IFD whose value extends past the end of the file, or None.

    An edited TIFF stores its tags last. If they are cut off, GDAL opens it without its georeference, scale or nodata.
    """
    header = stream.read(16)
    byte_order = "<" if header.startswith(b"II") else ">"
    is_bigtiff = b"+" in header[2:4]
    count_format, entry_format = ("Q", "HHQQ") if is_bigtiff else ("H", "HHII")
    offset_size = 8 if is_bigtiff else 4

    def read_fields(field_format: str) -> tuple[int, ...]:
        return struct.unpack(byte_order + field_format, stream.read(struct.calcsize(byte_order + field_format)))

    stream.seek(offset_size)
    stream.seek(*read_fields(entry_format[-1]))
    entries = [read_fields(entry_format) for _ in range(*read_fields(count_format))]
    for tag, field_type, value_count, offset in entries:
        size = value_count * _VALUE_SIZES.get(field_type, 1)
        if tag in _INTERPRETED_TAGS and size > offset_size:
            stream.seek(offset + size - 1)
            if not stream.read(1):
                return tag
    return None
