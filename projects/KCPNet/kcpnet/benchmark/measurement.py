"""Measurement of the run time and the peak memory of a function call."""

import re
from collections.abc import Callable
from pathlib import Path

import torch
from torch.utils.benchmark import Timer

from ..utils.memory import trim_heap


def measure_call_seconds(function: Callable[[], object], thread_count: int, min_run_seconds: float) -> float:
    """Measure the median run time of a function, after a warm-up and with GPU synchronization.

    Args:
        function: the function to time.
        thread_count: PyTorch's thread count during the measurement.
        min_run_seconds: `function` is called repeatedly for at least this long.

    Returns:
        The seconds per call.
    """
    timer = Timer("function()", globals={"function": function}, num_threads=thread_count)
    return timer.blocked_autorange(min_run_time=min_run_seconds).median


def _read_peak_rss_bytes() -> int:
    return 1024 * int(re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def measure_peak_bytes(function: Callable[[], object], device: str) -> int | None:
    """Measure the peak increase in memory usage during one call, including its result.

    Args:
        function: the function to call.
        device: "cuda" measures PyTorch's allocations on the GPU, and "cpu" the resident set size (RSS).

    Returns:
        The increase in bytes, or None if the system does not report the peak RSS.
    """
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        initial_bytes = torch.cuda.memory_allocated()
        function()
        return torch.cuda.max_memory_allocated() - initial_bytes
    try:
        trim_heap()  # Otherwise the call would reuse memory that is already resident.
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak RSS.
        initial_bytes = _read_peak_rss_bytes()
    except (IndexError, OSError):
        return None
    _result = function()
    return max(_read_peak_rss_bytes() - initial_bytes, 0)
