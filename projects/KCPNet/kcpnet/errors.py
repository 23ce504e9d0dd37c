"""The exceptions that KCPNet raises for invalid input, configuration or environment."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager


class KCPNetError(Exception):
    """The base class of all KCPNet exceptions. The command line prints them without a traceback."""


class ConfigError(KCPNetError):
    """A config key, a command-line option or an argument is unknown, out of range or without effect."""


class ImageryError(KCPNetError):
    """An image, a satellite product, a video or a vector file cannot be read or is not supported."""


class AisError(KCPNetError):
    """An AIS file cannot be read, or has no column for a required field."""


class DatasetError(KCPNetError):
    """A dataset's annotations, classes or splits are missing or invalid."""


class ModelError(KCPNetError):
    """A model file or checkpoint cannot be loaded, does not match its config, or cannot be exported."""


class OutputError(KCPNetError):
    """An output path is locked, or holds a file that must not be overwritten."""


class ClusterError(KCPNetError):
    """A Dask scheduler is unreachable, or a worker is incompatible or has died."""


class TrainingError(KCPNetError):
    """Training diverged, or a worker process failed."""


def format_error(error: BaseException) -> str:
    """Return a message for `error` that a user can read without the traceback."""
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return f"{error}\nFree some disk space or choose another output directory. Training continues with --resume."
    return str(error) if isinstance(error, KCPNetError | OSError) else f"{type(error).__name__}: {error}"


@contextmanager
def wrap_errors(message: str, error_type: type[KCPNetError] = KCPNetError) -> Iterator[None]:
    """Convert the exceptions of a library that has no single exception type for invalid input.

    Args:
        message: names the input. The original exception's message is appended in parentheses.
        error_type: the exception to raise. A `KCPNetError` from the block propagates unchanged.
    """
    try:
        yield
    except KCPNetError:
        raise
    except Exception as error:
        raise error_type(f"{message} ({format_error(error)})") from error
