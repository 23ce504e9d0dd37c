"""Inference on the CPU with ONNX Runtime."""

import os
import sys
from collections.abc import Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import cv2
import numpy as np

from ...structures import Detections
from .base import Task, pad_batch, split_by_image

if TYPE_CHECKING:
    from onnx import ModelProto

_MAX_WORKER_COUNT = 8
_LOG_SEVERITY_ERROR = 3


def _get_thread_count() -> int:
    """Return the number of threads that PyTorch uses or would use, without importing it."""
    if torch := sys.modules.get("torch"):
        return torch.get_num_threads()
    limit = os.environ.get("OMP_NUM_THREADS", "")
    if limit.isdecimal() and int(limit) > 0:
        return int(limit)
    return cv2.getNumberOfCPUs()


class OnnxRuntime:
    """A `Runtime` that runs one image per task.

    A single image uses all cores. Multiple tiles use one core each, which spends less time on synchronization.

    Args:
        graph: an ONNX model with the inputs and outputs of `DetectionNetwork`.
        size_divisibility: inputs are padded to a multiple of this.
        pad_value: the 8-bit value of the padding, per channel.
    """

    name = "onnxruntime"
    prefers_fixed_shapes = False
    tile_size = 1024

    def __init__(self, graph: "ModelProto", size_divisibility: int, pad_value: list[int]) -> None:
        self.size_divisibility = size_divisibility
        self.pad_value = pad_value
        self._serialized_graph = graph.SerializeToString()
        self._thread_count = _get_thread_count()
        self.worker_count = min(self._thread_count, _MAX_WORKER_COUNT)

    def get_batch_size(self, height: int, width: int) -> int:
        """Return 1, the batch size that graphs are exported with."""
        return 1

    def warm_up(self) -> None:
        """Do nothing, because the first batch determines which session is needed."""

    def create_task(self, images: Sequence[np.ndarray], score_threshold: float, is_single_batch: bool) -> Task:
        """See `Runtime.create_task`."""
        pixels, image_sizes = pad_batch(images, self.size_divisibility, self.pad_value)
        return partial(self._run_batch, pixels, image_sizes, score_threshold, is_single_batch)

    def _run_batch(
        self, pixels: np.ndarray, image_sizes: np.ndarray, score_threshold: float, is_single_batch: bool
    ) -> list[Detections]:
        session = self._latency_session if is_single_batch else self._throughput_session
        inputs = {"pixels": pixels, "sizes": image_sizes, "threshold": np.array(score_threshold, np.float32)}
        return split_by_image(session.run(None, inputs), len(pixels))

    @cached_property
    def _latency_session(self) -> Any:
        return self._create_session(self._thread_count)

    @cached_property
    def _throughput_session(self) -> Any:
        # The intra-op thread count includes the calling thread, and each worker is one.
        return self._create_session(self._thread_count - self.worker_count + 1)

    def _create_session(self, thread_count: int) -> Any:
        import onnxruntime  # noqa: PLC0415 - slow to import, and training and GPU inference do not need it

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = thread_count
        options.log_severity_level = _LOG_SEVERITY_ERROR
        options.enable_mem_pattern = False  # It would cache a memory plan for every image size.
        options.add_session_config_entry("session.force_spinning_stop", "1")  # Idle threads must not busy-wait.
        return onnxruntime.InferenceSession(self._serialized_graph, options, providers=["CPUExecutionProvider"])
