"""Exclusive locks on output directories."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from ..errors import OutputError
from .files import STATE_DIRECTORY_NAME, TEMPORARY_FILENAME


@contextmanager
def lock_directory(directory: Path, log_pattern: str | None = None) -> Iterator[None]:
    """Create and lock `directory`, and delete the temporary files that a killed run left in it.

    The operating system releases the lock when the process ends, also if it is killed. If the block raises
    before it has written anything, the directories that this call created are removed.

    Args:
        directory: the output directory.
        log_pattern: a glob pattern for log files, which do not count as written output.

    Raises:
        OutputError: if another run holds the lock.
    """
    created_directories = [path for path in (directory, *directory.parents) if not path.exists()]
    (directory / STATE_DIRECTORY_NAME).mkdir(parents=True, exist_ok=True)
    lock = FileLock(directory / STATE_DIRECTORY_NAME / "lock")
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise OutputError(
            f"another run is using {directory}; wait for it, or choose another output directory"
        ) from None
    try:
        for temporary_path in directory.glob(TEMPORARY_FILENAME.format("*")):
            temporary_path.unlink(missing_ok=True)
        yield
    except Exception:
        with suppress(OSError):  # Another run may be using a parent directory.
            _remove_unused_directories(created_directories, log_pattern)
        raise
    finally:
        lock.release()


def _remove_unused_directories(created_directories: list[Path], log_pattern: str | None) -> None:
    """Remove an output directory that holds only logs, and then the empty parents that follow it in the list."""
    if not created_directories:
        return
    directory, *parents = created_directories
    log_paths = directory.glob(log_pattern) if log_pattern else ()
    if set(directory.iterdir()) <= {directory / STATE_DIRECTORY_NAME, *log_paths}:
        shutil.rmtree(directory)
        for parent in parents:
            parent.rmdir()
