"""Finding a product's files in a directory that holds thousands, without listing it again for each scene."""

import os
import re
import time
from bisect import bisect_left
from functools import lru_cache
from pathlib import Path

from .naming import get_file_patterns

# A directory that changed more recently could change again without a new modification time. FAT's resolution is 2 s.
_MIN_CACHED_AGE_NS = 2 * 10**9


class DirectoryIndex:
    """The entries of one directory, except hidden ones. Use `get_directory_index`.

    Attributes:
        shared_metadata: the entries that may describe a product without having its prefix.
        resolution_directories: the entries that are named like a subdirectory of bands, such as R10m.
    """

    def __init__(self, directory: Path) -> None:
        patterns = get_file_patterns()
        self._paths = sorted(directory.glob("[!.]*"), key=lambda path: path.name.upper())
        self._keys = [path.name.upper() for path in self._paths]
        self.shared_metadata = [
            path for path in self._paths if path.suffix == ".xml" or re.fullmatch(patterns.sidecar_metadata, path.name)
        ]
        self.resolution_directories = [
            path for path in self._paths if re.fullmatch(patterns.resolution_directory, path.name)
        ]

    def find_prefixed(self, prefix: str) -> list[Path]:
        """Return the entries whose names start with `prefix`, in any case."""
        start = stop = bisect_left(self._keys, prefix.upper())
        while stop < len(self._keys) and self._keys[stop].startswith(prefix.upper()):
            stop += 1
        return self._paths[start:stop]


def get_directory_index(directory: Path) -> DirectoryIndex:
    """Return the current index of `directory`, which is empty if it does not exist."""
    status = directory.stat() if os.path.isdir(directory) else None  # noqa: PTH112 - Accepts too long a name.
    if status is None or time.time_ns() - status.st_ctime_ns < _MIN_CACHED_AGE_NS:
        return DirectoryIndex(directory)
    return _get_cached_index(directory, status.st_dev, status.st_ino, status.st_ctime_ns)


@lru_cache(maxsize=16)
def _get_cached_index(directory: Path, *_version: int) -> DirectoryIndex:
    return DirectoryIndex(directory)
