"""A common interface to local files, archive members and URLs."""

import io
import os
import shutil
import struct
import tarfile
import tempfile
import weakref
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path, PurePath, PurePosixPath
from typing import IO, Any

from lxml import etree

from ...errors import ImageryError
from .http import download_file, fetch_range, is_url, redact_url
from .providers import get_file_path
from .range_reader import BLOCK_BYTES, GDAL_FILE_NAME, RangeReader

HEAD_BYTES = 512  # Enough to detect a file's format.
MAX_METADATA_BYTES = 64 * 2**20
MAX_COPY_BYTES = 8 * 2**30  # The limit for one file that is extracted or downloaded.

# The (offset, magic bytes) alternatives of each format.
_SIGNATURES = {
    "tiff": [(0, b"II*\0"), (0, b"MM\0*"), (0, b"II+\0"), (0, b"MM\0+")],
    "jpeg2000": [(4, b"jP  \r\n\x87\n"), (0, b"\xff\x4f\xff\x51")],
    "png": [(0, b"\x89PNG")],
    "jpeg": [(0, b"\xff\xd8\xff")],
    "other_image": [(0, b"GIF87a"), (0, b"GIF89a"), (8, b"WEBPVP8"), (4, b"ftypavi")],
    "zip": [(0, b"PK\3\4")],
    "tar": [(257, b"ustar"), (0, b"\x1f\x8b")],
}
_ZIP_NAME_LENGTH_OFFSET = 26  # In a member's local file header.
_READ_ERRORS = (EOFError, OSError, RuntimeError, ValueError, zlib.error)
_ARCHIVE_ERRORS = (struct.error, tarfile.TarError, zipfile.BadZipFile)


@contextmanager
def _wrap_io_errors(file: object) -> Iterator[None]:
    try:
        yield
    except (*_READ_ERRORS, *_ARCHIVE_ERRORS) as error:
        raise ImageryError(f"{file}: cannot be read ({getattr(error, 'strerror', None) or error})") from error


class StoredFile:
    """A readable file in any location. Every failure raises an `ImageryError` that names the file."""

    @property
    def path(self) -> PurePath:
        """The file's name and parent directories, by which products are recognized."""
        raise NotImplementedError

    def _open(self) -> Any:
        raise NotImplementedError

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """Open the file as a binary stream. I/O errors inside the block are converted too."""
        with _wrap_io_errors(self), self._open() as stream:
            yield stream

    def read_head(self) -> bytes:
        """Return the first `HEAD_BYTES` bytes."""
        return self._read_prefix(HEAD_BYTES)

    def _read_prefix(self, size: int) -> bytes:
        with self.open() as stream:
            return stream.read(size)

    def detect_format(self) -> str | None:
        """Detect the format from the content.

        Returns:
            "tiff", "jpeg2000", "png", "jpeg", "other_image", "zip", "tar", "json", or None for any other format.
        """
        head = self.read_head()
        for file_format, signatures in _SIGNATURES.items():
            if any(head.startswith(signature, offset) for offset, signature in signatures):
                return file_format
        return "json" if head.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"{") else None

    def read_bytes(self) -> bytes:
        """Return the content of a metadata file of at most `MAX_METADATA_BYTES`."""
        content = self._read_prefix(MAX_METADATA_BYTES + 1)
        if len(content) > MAX_METADATA_BYTES:
            raise ImageryError(f"{self}: exceeds the limit of {MAX_METADATA_BYTES // 2**20} MiB for metadata")
        return content

    def read_xml(self) -> Any:
        """Return the root element. Entities are not resolved, so no other file is read."""
        try:
            return etree.fromstring(self.read_bytes(), etree.XMLParser(resolve_entities=False, no_network=True))
        except etree.XMLSyntaxError as error:
            raise ImageryError(f"{self}: is not valid XML ({error.msg})") from error

    def copy_to(self, path: Path) -> None:
        """Copy a file of at most `MAX_COPY_BYTES` to the local `path`."""
        with self.open() as source, path.open("wb") as target:
            while chunk := source.read(2**20):
                target.write(chunk)
                self._check_copy_size(target.tell())

    def _check_copy_size(self, size: int) -> None:
        if size > MAX_COPY_BYTES:
            raise ImageryError(f"{self}: exceeds the limit of {MAX_COPY_BYTES // 2**30} GiB for a temporary copy")


@dataclass(frozen=True)
class LocalFile(StoredFile):
    """A file on disk."""

    location: Path

    def __str__(self) -> str:
        return str(self.location)

    @property
    def path(self) -> Path:
        """The file's path."""
        return self.location

    def _open(self) -> IO[bytes]:
        if self.location.exists() and not self.location.is_file():  # Opening a named pipe would block forever.
            raise OSError("it is not a regular file")
        return self.location.open("rb")


@dataclass(frozen=True)
class ArchivedFile(StoredFile):
    """A member of a local zip or tar archive.

    Attributes:
        archive: the archive's path.
        entry: the member's header.
        member: the member's name as the archive stores it.
    """

    archive: Path
    entry: zipfile.ZipInfo | tarfile.TarInfo = field(compare=False)
    member: str

    def __str__(self) -> str:
        return f"{self.archive}/{self.path}"

    @property
    def path(self) -> PurePosixPath:
        """The member's path inside the archive."""
        return PurePosixPath(self.member.replace("\\", "/"))

    @contextmanager
    def _open(self) -> Iterator[Any]:
        if isinstance(self.entry, zipfile.ZipInfo):
            with zipfile.ZipFile(self.archive) as zip_file, zip_file.open(self.entry) as stream:
                yield stream
        else:
            with tarfile.open(self.archive) as tar_file:
                yield tar_file.extractfile(self.entry)

    def get_byte_range(self) -> tuple[int, int] | None:
        """Return the (offset, size) of the member's data in the archive, or None if it is compressed or sparse.

        A zip member's CRC is verified first, because reading the range directly bypasses that check.
        """
        with LocalFile(self.archive).open() as stream:
            if isinstance(self.entry, tarfile.TarInfo):
                is_contiguous = stream.read(262).endswith(b"ustar") and not self.entry.issparse()
                return (self.entry.offset_data, self.entry.size) if is_contiguous else None
            if self.entry.compress_type != zipfile.ZIP_STORED:
                return None
            _verify_crc(self, self.entry.CRC, self.archive.stat().st_mtime_ns)
            stream.seek(self.entry.header_offset + _ZIP_NAME_LENGTH_OFFSET)
            name_length, extra_length = struct.unpack("<HH", stream.read(4))
            return stream.tell() + name_length + extra_length, self.entry.file_size


@lru_cache(maxsize=4096)
def _verify_crc(file: ArchivedFile, _crc: int, _modification_time: int) -> None:
    """Read a zip member to its end, where `zipfile` compares the CRC. The other arguments invalidate the cache."""
    with file.open() as stream:
        _read_to_end(stream)


def _read_to_end(stream: Any) -> None:
    while stream.read(2**20):
        pass


@dataclass(frozen=True)
class RemoteFile(StoredFile):
    """A file at an HTTP(S) or S3 URL."""

    url: str

    def __str__(self) -> str:
        return redact_url(self.url)

    @property
    def path(self) -> PurePosixPath:
        """The URL's decoded path."""
        with _wrap_io_errors(self):
            return PurePosixPath(get_file_path(self.url))

    @contextmanager
    def _open(self) -> Iterator[IO[bytes]]:
        with tempfile.TemporaryFile() as stream:
            self._download(stream)
            stream.seek(0)
            yield stream

    def _download(self, target: IO[bytes]) -> None:
        download_file(self.url, target, MAX_COPY_BYTES)
        self._check_copy_size(target.tell())

    def _read_prefix(self, size: int) -> bytes:
        with _wrap_io_errors(self), io.BytesIO() as content:
            download_file(self.url, content, size)
            return content.getvalue()[:size]

    def read_head(self) -> bytes:
        """Return the first `HEAD_BYTES` bytes, with a range request."""
        with _wrap_io_errors(self):
            return fetch_range(self.url, 0, HEAD_BYTES).content

    def copy_to(self, path: Path) -> None:
        """See `StoredFile.copy_to`."""
        with _wrap_io_errors(self), path.open("wb") as target:
            self._download(target)

    def open_seekable(self) -> "SeekableRemoteFile | None":
        """Return this file with random access, or None if the server does not support range requests."""
        with _wrap_io_errors(self):
            first_block = fetch_range(self.url, 0, BLOCK_BYTES)
        return (
            None if first_block.file_size is None else SeekableRemoteFile(self.url, RangeReader(self.url, first_block))
        )


@dataclass(frozen=True)
class SeekableRemoteFile(RemoteFile):
    """A remote file whose streams download only what is read. The caller must check `reader.error` after reading."""

    reader: RangeReader

    def _open(self) -> Any:
        return self.reader.open(GDAL_FILE_NAME)


class ScratchDirectory:
    """A temporary directory that is deleted by `close` or garbage collection, but never by a forked child process."""

    def __init__(self) -> None:
        self.path = Path(tempfile.mkdtemp(prefix="kcpnet-"))
        self.close = weakref.finalize(self, self._remove_directory, self.path, os.getpid())

    @staticmethod
    def _remove_directory(path: Path, owner_pid: int) -> None:
        if os.getpid() == owner_pid:
            shutil.rmtree(path, ignore_errors=True)


def make_stored_file(source: str | os.PathLike) -> StoredFile:
    """Return the file at a local path or a URL."""
    return RemoteFile(str(source)) if is_url(source) else LocalFile(Path(source))


def list_files(directory: Path) -> list[Path]:
    """Recursively list the files in `directory` in path order, except hidden ones such as macOS's `._*`."""
    paths = []
    for parent_name, subdirectories, file_names in os.walk(directory, followlinks=True):
        parent = Path(parent_name)
        # A symlink to an ancestor would recurse forever.
        subdirectories[:] = [
            name
            for name in subdirectories
            if not name.startswith(".") and not parent.resolve().is_relative_to((parent / name).resolve())
        ]
        paths += [parent / name for name in file_names if not name.startswith(".")]
    return sorted(paths, key=lambda path: path.parts)  # Ten times faster than comparing `Path` objects.


def _verify_tar_end(tar_file: Any) -> None:
    """Check that the listing reached the end-of-archive marker. `tarfile` also stops at a damaged header."""
    tar_file.fileobj.seek(tar_file.offset)
    if tar_file.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
        raise OSError(f"the tar archive is truncated or damaged at byte {tar_file.offset}")
    _read_to_end(tar_file.fileobj)  # Verifies the CRC of a gzip stream.


def list_archive(archive: Path) -> list[StoredFile]:
    """List the regular files in a zip or tar archive in path order, except hidden ones."""
    with _wrap_io_errors(archive):
        if LocalFile(archive).detect_format() == "zip":
            if not zipfile.is_zipfile(archive):
                raise OSError("the zip archive is truncated: it has no central directory")
            with zipfile.ZipFile(archive) as zip_file:
                entries = zip_file.infolist()
                files = [ArchivedFile(archive, entry, entry.filename) for entry in entries if not entry.is_dir()]
        else:
            with tarfile.open(archive) as tar_file:
                files = [ArchivedFile(archive, entry, entry.name) for entry in tar_file if entry.isfile()]
                _verify_tar_end(tar_file)
    visible_files = [file for file in files if not any(part.startswith(".") for part in file.path.parts)]
    return sorted(visible_files, key=lambda file: file.path)
