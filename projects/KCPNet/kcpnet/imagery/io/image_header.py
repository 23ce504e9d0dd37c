"""Opening an image with Pillow, under KCPNet's own size limit."""

import struct
from collections.abc import Sequence
from typing import IO

from PIL import Image, ImageFile

MAX_PIXELS = 13_000**2  # The limit for an image that is read whole. TIFF and JPEG 2000 scenes are read by window.
PILLOW_FORMATS = tuple(
    name
    for name in ("PNG", "JPEG", "BMP", "GIF", "WEBP", "PPM", "AVIF")
    if name in Image.registered_extensions().values()
)


def detect_pillow_format(head: bytes, formats: Sequence[str] = PILLOW_FORMATS) -> str | None:
    """Return the one of `formats` whose signature is in a file's first bytes, or None."""
    for name in formats:
        _, is_accepted = Image.OPEN[name]
        # A plugin whose codec is not installed returns a string.
        if is_accepted and is_accepted(head) is True:
            return name
    return None


def open_image(stream: IO[bytes], formats: Sequence[str] = PILLOW_FORMATS) -> ImageFile.ImageFile:
    """Read an image's header like `PIL.Image.open`, with `MAX_PIXELS` in place of Pillow's size limit.

    `Image.open` warns about images below `MAX_PIXELS`, and only process-wide settings can prevent that.

    Args:
        stream: a seekable stream, which must stay open until the pixels are loaded.
        formats: the Pillow formats to accept.

    Returns:
        The image, whose pixels are decoded on first use.

    Raises:
        PIL.UnidentifiedImageError: if the format is not one of `formats`, or the header is damaged.
        ValueError: if the image has more than `MAX_PIXELS` pixels.
    """
    stream.seek(0)
    name = detect_pillow_format(stream.read(16), formats)
    if name is None:
        raise Image.UnidentifiedImageError(f"the format is not one of {', '.join(formats)}")
    open_format, _ = Image.OPEN[name]
    stream.seek(0)
    try:
        image = open_format(stream, "")
    except (IndexError, SyntaxError, TypeError, struct.error) as error:
        raise Image.UnidentifiedImageError(f"the {name} header is damaged") from error
    if image.width * image.height > MAX_PIXELS:
        raise ValueError(f"{image.width}×{image.height} exceeds the limit of {MAX_PIXELS:,} pixels; use TIFF")
    return image
