"""The threads and the GPU of one of several worker processes on a machine."""

import getpass
import os
import sys
import tempfile
from functools import cache
from itertools import count
from pathlib import Path

import cv2
from filelock import FileLock, Timeout

from ..inference.detector import resolve_device
from ..results.source_keys import compute_digest


def compute_thread_count(worker_thread_count: int, host_thread_count: int, core_count: int) -> int:
    """Return a worker's share of the cores.

    Args:
        worker_thread_count: the worker's `--nthreads`, which Dask sets to all cores by default.
        host_thread_count: its sum over all workers of the machine.
        core_count: the machine's cores.
    """
    return max(1, min(worker_thread_count, core_count * worker_thread_count // host_thread_count))


def set_thread_count(thread_count: int) -> None:
    """Set the thread count of ONNX Runtime, OpenCV and PyTorch in this process, without importing PyTorch."""
    os.environ.update(OMP_NUM_THREADS=str(thread_count), MKL_NUM_THREADS=str(thread_count))
    cv2.setNumThreads(thread_count)
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(thread_count)


def select_worker_device(name: str | None) -> str:
    """Resolve a `Detector`'s device. Workers that see the same GPUs get different ones, unless `name` has an index."""
    device = resolve_device(name)
    if device != "cuda":
        return device
    import torch  # noqa: PLC0415 - A CPU worker does not need it.

    index, _ = _acquire_process_index()
    return f"cuda:{index % torch.cuda.device_count()}"


@cache
def _acquire_process_index() -> tuple[int, FileLock]:
    """Return the lowest index that no other process with the same visible GPUs holds, and the lock that holds it.

    The cache keeps the lock until the process ends, so a restarted worker gets the index of the one that died.
    """
    user = os.getuid() if hasattr(os, "getuid") else getpass.getuser()
    group = compute_digest([user, os.environ.get("CUDA_VISIBLE_DEVICES")])
    for index in count():
        lock = FileLock(Path(tempfile.gettempdir(), f"kcpnet-gpu-{group}-{index}.lock"), thread_local=False)
        try:
            lock.acquire(blocking=False)
        except Timeout:
            continue
        break
    return index, lock
