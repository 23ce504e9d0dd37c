"""Host-to-device copies, warm-up and graph capture, for training and for inference."""

import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

T = TypeVar("T")


class CudaGraphCapturer:
    """Runs and captures functions on a side stream of `device`."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.stream = torch.cuda.Stream(device)
        # The warm-up runs a capturable optimizer eagerly, which PyTorch warns about.
        warnings.filterwarnings("ignore", "This instance was constructed with capturable=True")

    def upload(self, array: np.ndarray, buffer: Tensor) -> None:
        """Copy `array` into the device tensor `buffer` asynchronously."""
        pinned = torch.empty(array.shape, dtype=buffer.dtype, pin_memory=True)
        # NumPy does this copy, because PyTorch's thread pool would compete with the data loader workers.
        pinned.numpy()[:] = array
        buffer.copy_(pinned, non_blocking=True)

    def run(self, function: Callable[[], T]) -> T:
        """Call `function` eagerly on the capture stream, and wait for it to finish."""
        self.stream.wait_stream(torch.cuda.current_stream(self.device))
        with torch.cuda.stream(self.stream):
            result = function()
        self.stream.synchronize()
        return result

    def capture(self, function: Callable[[], T], pool: Any = None) -> Callable[[], T]:
        """Capture the kernels of `function` in a CUDA graph, without executing them.

        Args:
            function: it must not synchronize or copy from the host.
            pool: a `torch.cuda.graph_pool_handle()` to share with other graphs, whose replays then overwrite the
                outputs of this one. By default, the graph has its own memory pool.

        Returns:
            A function that replays the graph. Every call returns the same output tensors, overwritten in place.

        Raises:
            RuntimeError: if the capture fails.
        """
        graph = torch.cuda.CUDAGraph()
        generator = torch.cuda.default_generators[self.stream.device_index]
        rng_state = generator.clone_state()
        # A failed capture leaves its stream current and the generator unusable. The outer context and the handler
        # restore them.
        try:
            with (
                torch.cuda.stream(self.stream),
                torch.cuda.graph(graph, pool=pool, stream=self.stream, capture_error_mode="thread_local"),
            ):
                result = function()
        except RuntimeError:
            generator.graphsafe_set_state(rng_state)
            raise

        def replay() -> T:
            with torch.cuda.device(self.device):
                graph.replay()
            return result

        return replay
