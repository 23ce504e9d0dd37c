"""Serving a remote file to GDAL through range requests that follow the policy in `http`."""

import io
from collections import OrderedDict

from .http import RangeResponse, fetch_range

BLOCK_BYTES = 2**17  # The unit of requests and caching. One block usually holds a cloud-optimized GeoTIFF's header.
GDAL_FILE_NAME = "source.image"

_MAX_READAHEAD_BLOCKS = 16
_MAX_CACHED_BLOCKS = 128


class RangeReader:
    """A block cache over a remote file. It is not thread-safe.

    Args:
        url: the file's URL.
        first_block: the server's response for the first `BLOCK_BYTES` bytes.

    Attributes:
        size: the file's size in bytes.
        error: the exception that a read raised, if any. GDAL's callbacks cannot propagate it, so the caller must.
    """

    def __init__(self, url: str, first_block: RangeResponse) -> None:
        self.size = first_block.file_size or 0
        self.error: BaseException | None = None
        self._url, self._etag = url, first_block.etag
        self._blocks = OrderedDict({0: first_block.content})
        self._next_index, self._sequential_count = 1, 0

    def open(self, path: str, mode: str = "rb") -> io.RawIOBase:
        """Return a new stream, as rasterio's `opener` does. No other file exists, so GDAL finds no sidecars."""
        if path != GDAL_FILE_NAME:
            raise FileNotFoundError(path)
        return _RangeStream(self)

    def read(self, offset: int, size: int) -> bytes:
        """Return up to `size` bytes at `offset`, or no bytes while `error` is set."""
        end = min(offset + size, self.size)
        if self.error or offset >= end:
            return b""
        indices = range(offset // BLOCK_BYTES, (end - 1) // BLOCK_BYTES + 1)
        try:
            if missing := [index for index in indices if index not in self._blocks]:
                self._fetch_blocks(missing[0], missing[-1] + 1)
        except BaseException as error:  # Includes KeyboardInterrupt.
            self.error = error
            return b""
        for index in indices:
            self._blocks.move_to_end(index)
        content = b"".join(self._blocks[index] for index in indices)
        while len(self._blocks) > _MAX_CACHED_BLOCKS:
            self._blocks.popitem(last=False)
        return content[offset % BLOCK_BYTES :][: end - offset]

    def _fetch_blocks(self, start: int, stop: int) -> None:
        # The readahead grows with the length of a sequential run, so a scan needs few requests and a window few bytes.
        self._sequential_count = self._sequential_count if start == self._next_index else 0
        stop = max(stop, start + min(self._sequential_count, _MAX_READAHEAD_BLOCKS))
        response = fetch_range(self._url, start * BLOCK_BYTES, (stop - start) * BLOCK_BYTES)
        if response.file_size is None:
            raise OSError("the server stopped supporting range requests")
        if (response.file_size, response.etag) != (self.size, self._etag):
            raise OSError("the file changed on the server while it was read")
        for index, offset in enumerate(range(0, len(response.content), BLOCK_BYTES), start):
            self._blocks[index] = response.content[offset : offset + BLOCK_BYTES]
        self._next_index, self._sequential_count = stop, self._sequential_count + stop - start


class _RangeStream(io.RawIOBase):
    def __init__(self, reader: RangeReader) -> None:
        self._reader, self._position = reader, 0

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._reader.size)[whence]
        return self._position

    def read(self, size: int = -1) -> bytes:
        content = self._reader.read(self._position, self._reader.size if size < 0 else size)
        self._position += len(content)
        return content
