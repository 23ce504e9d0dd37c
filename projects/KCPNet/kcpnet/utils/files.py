"""Atomic output files that never overwrite the user's data.

Each output has a checksum marker in the `.kcpnet/` directory beside it: an empty file that is named by the SHA-256 of
the output's filename and content. A file without a matching marker was created or modified by someone else.
"""

import errno
import hashlib
import io
import logging
import os
import secrets
import shutil
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from itertools import count
from pathlib import Path
from typing import IO, TYPE_CHECKING, BinaryIO

from ..errors import OutputError

if TYPE_CHECKING:
    from matplotlib.figure import Figure

logger = logging.getLogger(__name__)

STATE_DIRECTORY_NAME = ".kcpnet"
TEMPORARY_FILENAME = ".kcpnet-{}.partial"

_HASH_BLOCK_BYTES = 1 << 16
_STORAGE_REMEDIES = {
    **dict.fromkeys((errno.ENOSPC, errno.EDQUOT, errno.EFBIG), "free some disk space"),
    **dict.fromkeys((errno.EROFS, errno.EACCES, errno.EPERM), "make it writable"),
}


@contextmanager
def atomic_write(path: Path, *, durable: bool = True) -> Iterator[BinaryIO]:
    """Open a temporary file that replaces `path` when the block ends without an exception.

    Args:
        path: the destination, whose directory must exist.
        durable: whether to fsync the file before it is renamed.
    """
    temporary_path = path.with_name(TEMPORARY_FILENAME.format(secrets.token_hex(8)))
    try:
        with temporary_path.open("xb") as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        temporary_path.replace(path)
    except OSError as error:
        # A failed write has no filename, and a failed open has the temporary one.
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        temporary_path.unlink(missing_ok=True)


def _get_checksum_path(path: Path, content: IO[bytes] | None = None) -> Path:
    """Return the path of the marker for `path` with its current content, or with the rest of the stream `content`."""
    digest = hashlib.sha256(os.fsencode(path.name) + b"/")
    with nullcontext(content) if content else path.open("rb", buffering=0) as file:
        while block := file.read(_HASH_BLOCK_BYTES):
            digest.update(block)
    return path.parent / STATE_DIRECTORY_NAME / digest.hexdigest()[:32]


def _find_checksum(path: Path) -> Path | None:
    """Return the marker of `path` if it is an unmodified output."""
    try:
        checksum_path = _get_checksum_path(path) if stat.S_ISREG(path.lstat().st_mode) else None
    except OSError:  # It is missing or unreadable.
        return None
    return checksum_path if checksum_path and os.path.lexists(checksum_path) else None


def is_unmodified_output(path: Path) -> bool:
    """Return whether KCPNet wrote the regular file `path`, and its name and content are unchanged."""
    return _find_checksum(path) is not None


def _is_missing_or_empty(path: Path) -> bool:
    if not os.path.lexists(path):
        return True
    file_status = path.lstat()
    return stat.S_ISREG(file_status.st_mode) and not file_status.st_size


def can_overwrite(path: Path) -> bool:
    """Return whether `path` is missing, an unmodified output, or an empty file such as `mktemp` creates."""
    return _is_missing_or_empty(path) or is_unmodified_output(path)


def check_can_overwrite(path: Path) -> None:
    """Raise OutputError unless `can_overwrite(path)`."""
    if not can_overwrite(path):
        raise OutputError(f"{path} exists and is not an unmodified KCPNet output; remove it or choose another name")


def record_checksum(path: Path) -> None:
    """Mark `path`, with its current content, as an output of KCPNet."""
    (path.parent / STATE_DIRECTORY_NAME).mkdir(exist_ok=True)
    _get_checksum_path(path).touch()


def remove_checksum(path: Path) -> None:
    """Remove the checksum marker of `path`, which protects it as a user's file."""
    _get_checksum_path(path).unlink(missing_ok=True)


def remove_unmodified_output(path: Path) -> None:
    """Delete `path` and its checksum marker if it is an unmodified output."""
    if checksum_path := _find_checksum(path):
        path.unlink()  # In the other order, a killed process would leave the file protected as the user's.
        checksum_path.unlink(missing_ok=True)


def iter_numbered_paths(path: Path) -> Iterator[Path]:
    """Yield NAME.EXT, NAME-2.EXT, NAME-3.EXT and so on."""
    yield path
    for number in count(2):
        yield path.with_name(f"{path.stem}-{number}{path.suffix}")


def _select_target(path: Path) -> tuple[Path, Path | None]:
    """Return the first numbered path that can be overwritten, and its marker if it has one. Create its directory."""
    for target in iter_numbered_paths(path):
        if (checksum_path := _find_checksum(target)) or _is_missing_or_empty(target):
            break
    if target != path:
        logger.warning(
            f"{path} was modified or not written by KCPNet (checksum mismatch); writing {target.name} instead"
        )
    target.parent.mkdir(parents=True, exist_ok=True)
    return target, checksum_path


@contextmanager
def _replace_checksum(old_checksum_path: Path | None, new_checksum_path: Path) -> Iterator[None]:
    """Keep both markers while the block replaces a file, so that a killed process leaves it marked as an output."""
    new_checksum_path.parent.mkdir(exist_ok=True)
    new_checksum_path.touch()
    yield
    if old_checksum_path and old_checksum_path != new_checksum_path:
        old_checksum_path.unlink(missing_ok=True)


def write_output(path: Path, content: bytes | str | IO[bytes], *, durable: bool = False) -> Path:
    """Write an output file atomically, creating its directory if necessary.

    Args:
        path: the preferred path. If it cannot be overwritten, the first numbered path that can is used.
        content: bytes, a seekable binary stream, or text, which is encoded as UTF-8.
        durable: whether to fsync the file.

    Returns:
        The path that was written.
    """
    target, old_checksum_path = _select_target(path)
    if isinstance(content, str):
        content = content.encode(errors="replace")
    stream = io.BytesIO(content) if isinstance(content, bytes) else content
    start_offset = stream.tell()
    new_checksum_path = _get_checksum_path(target, stream)
    stream.seek(start_offset)
    with _replace_checksum(old_checksum_path, new_checksum_path), atomic_write(target, durable=durable) as file:
        shutil.copyfileobj(stream, file)
    return target


@contextmanager
def open_output(path: Path) -> Iterator[IO[bytes]]:
    """Open a stream that is passed to `write_output` when the block ends without an exception."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=path.parent) as temporary_file:
        yield temporary_file
        temporary_file.seek(0)
        write_output(path, temporary_file)


@contextmanager
def open_exact_output(path: Path) -> Iterator[IO[bytes]]:
    """Open an output whose path the user chose, which is never numbered and may be a pipe or a device.

    Raises:
        OutputError: if `path` is a file that cannot be overwritten.
    """
    is_stream = path.is_fifo() or path.is_char_device()
    if not is_stream:
        check_can_overwrite(path)
    with path.open("wb") if is_stream else open_output(path) as file:
        yield file


def back_up_user_file(path: Path) -> None:
    """Rename `path` to NAME.earlier.EXT if it cannot be overwritten."""
    if not can_overwrite(path):
        candidates = iter_numbered_paths(path.with_suffix(f".earlier{path.suffix}"))
        backup_path = next(candidate for candidate in candidates if not os.path.lexists(candidate))
        logger.warning(f"{path} has no matching checksum, so it is kept as {backup_path.name}")
        path.rename(backup_path)


def write_output_with_backup(path: Path, content: bytes) -> None:
    """Write `content` durably to exactly `path`, after `back_up_user_file`."""
    back_up_user_file(path)
    write_output(path, content, durable=True)


def move_output(source: Path, path: Path) -> None:
    """Move a file and its checksum marker to `path`, or to the first numbered path that can be overwritten."""
    target, old_checksum_path = _select_target(path)
    if not (source_checksum_path := _find_checksum(source)):
        remove_unmodified_output(target)
        source.replace(target)
        return
    if source.name == target.name:  # The marker's name does not depend on the directory.
        new_checksum_path = target.parent / STATE_DIRECTORY_NAME / source_checksum_path.name
    else:
        with source.open("rb", buffering=0) as file:
            new_checksum_path = _get_checksum_path(target, file)
    with _replace_checksum(old_checksum_path, new_checksum_path):
        source.replace(target)
    source_checksum_path.unlink(missing_ok=True)


@contextmanager
def convert_storage_errors(directory: Path) -> Iterator[None]:
    """Raise `OutputError` if the block fails because the output `directory` is full or read-only."""
    try:
        yield
    except OSError as error:
        if error.errno not in _STORAGE_REMEDIES:
            raise
        raise OutputError(
            f"cannot write to the output directory {directory} ({error.strerror}); "
            f"{_STORAGE_REMEDIES[error.errno]} and run the command again, or choose another --out"
        ) from error


def remove_empty_directories(root: Path) -> None:
    """Remove `root` and its subdirectories, as far as they hold nothing but KCPNet's state directories."""
    for directory, _, _ in os.walk(root, topdown=False):
        path = Path(directory)
        if path.name != STATE_DIRECTORY_NAME and {child.name for child in path.iterdir()} <= {STATE_DIRECTORY_NAME}:
            shutil.rmtree(path)


def write_figure(path: Path, figure: "Figure", dpi: int) -> Path:
    """Write a Matplotlib figure as PNG with `write_output`, and return the path that was written."""
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=dpi)
    return write_output(path, buffer.getvalue())
