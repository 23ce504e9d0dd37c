"""Tuning of glibc's allocator for tensor workloads. With another C library, these functions do nothing."""

import ctypes
import platform

# Parameters of mallopt, from malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3


def disable_malloc_trimming() -> None:
    """Keep freed memory in the process, so that each training step does not page-fault its activations in again.

    This affects the whole process, so only the command line and its worker processes may call it.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 1 << 30)


def trim_heap() -> None:
    """Return the heap's free memory to the operating system."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
