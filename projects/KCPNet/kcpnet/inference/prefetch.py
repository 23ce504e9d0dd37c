"""Decoding small image files ahead of time, because a GPU runs an image faster than one core decodes it."""

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from os import PathLike
from pathlib import Path
from typing import TypeVar

from ..errors import KCPNetError
from ..imagery.images import open_product
from ..imagery.io.image_header import open_image
from ..imagery.products.product import Product
from .runtimes.base import get_thread_pool

T = TypeVar("T")

MAX_PREFETCH_IMAGE_PIXELS = 1500**2
_DECODER_THREAD_COUNT = 6
_MAX_PENDING_IMAGES = 2 * _DECODER_THREAD_COUNT
_IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".webp")


def _decode_small_image(path: str | PathLike) -> Product | None:
    """Return None for a large or unreadable image, whose error is reported when it is opened again."""
    with suppress(KCPNetError, OSError, ValueError):
        with Path(path).open("rb") as stream:
            width, height = open_image(stream).size
        if width * height <= MAX_PREFETCH_IMAGE_PIXELS:
            return open_product(path)
    return None


def prefetch_images(sources: Iterable[T], is_enabled: bool) -> Iterator[tuple[T, Product | None]]:
    """Yield each source in order, with its `open_product` result if `is_enabled` and it is a small image file.

    `sources` is never advanced past any other source, so a generator may reuse the array that it yields.
    """
    pending: deque[tuple[T, Future[Product | None]]] = deque()

    def drain_pending(max_count: int) -> Iterator[tuple[T, Product | None]]:
        while len(pending) > max_count:
            source, future = pending.popleft()
            yield source, future.result()

    for source in sources:
        if is_enabled and isinstance(source, str | PathLike) and str(source).lower().endswith(_IMAGE_SUFFIXES):
            pending.append((source, get_thread_pool(_DECODER_THREAD_COUNT).submit(_decode_small_image, source)))
            yield from drain_pending(_MAX_PENDING_IMAGES)
        else:
            yield from drain_pending(0)
            yield source, None
    yield from drain_pending(0)
