"""Asynchronous execution of `FixedShapeNetwork`, with a CUDA graph for each input shape that recurs."""

import logging
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...errors import format_error
from ...modeling.meta_arch.detection_network import DetectionNetwork
from ...modeling.meta_arch.fixed_shape_network import Capacities, FixedShapeNetwork
from ...utils.cuda_graph import CudaGraphCapturer

logger = logging.getLogger(__name__)

# The graphs share one memory pool, so each adds only its inputs and outputs. Further shapes run eagerly. No graph is
# evicted, because a directory with many image sizes would then spend its time on captures.
MAX_GRAPH_COUNT = 32


class Device:
    """The operations that only a GPU supports. This base class runs synchronously on the CPU."""

    def allocate_host(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Return an uninitialized host tensor for asynchronous copies."""
        return torch.empty(shape, dtype=dtype)

    def capture(self, function: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """Return a function that repeats the kernels of `function`. Its output is valid until the next replay."""
        return function

    def record_event(self) -> Callable[[], None]:
        """Return a function that waits, in any thread, for the work that has been queued so far."""
        return lambda: None


class CudaDevice(Device):
    """A GPU. Copies and replays use the current stream, so freeing a pinned tensor cannot disturb a capture."""

    def __init__(self, device: torch.device) -> None:
        self._capturer = CudaGraphCapturer(device)
        self._pool = torch.cuda.graph_pool_handle()

    def allocate_host(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Return pinned memory, which PyTorch caches and reuses only after its copies have finished."""
        return torch.empty(shape, dtype=dtype, pin_memory=True)

    def capture(self, function: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """See `Device.capture`."""
        with torch.cuda.device(self._capturer.device):
            self._capturer.run(function)  # Creates the cuDNN plans and the cuBLAS workspace of the capture stream.
            return self._capturer.capture(function, self._pool)

    def record_event(self) -> Callable[[], None]:
        """See `Device.record_event`."""
        return torch.cuda.current_stream(self._capturer.device).record_event().synchronize


class BatchShape(NamedTuple):
    """Determines the shapes of all tensors in a forward pass."""

    batch_size: int
    height: int
    width: int
    capacities: Capacities


class _Program:
    """A network and its input buffers, which must live as long as the graph that reads them."""

    def __init__(self, network: DetectionNetwork, shape: BatchShape) -> None:
        device = network.model.device
        pixel_shape = (shape.batch_size, shape.height, shape.width, len(network.pad_value))
        self.pixels = pixels = torch.zeros(pixel_shape, dtype=torch.uint8, device=device)
        self.image_sizes = image_sizes = torch.zeros((shape.batch_size, 2), dtype=torch.int64, device=device)
        self.score_threshold = score_threshold = torch.ones((), device=device)
        self.network = fixed_network = FixedShapeNetwork(network, shape.height, shape.width, shape.capacities)
        # A reference to `self` would be a cycle, and the garbage collector could then destroy a graph during a capture.
        self.run: Callable[[], Tensor] = lambda: fixed_network(pixels, image_sizes, score_threshold).pack()


class GraphCache:
    """Runs a shape eagerly the first time, and captures it the second time. Use it from one thread.

    Args:
        network: the argument of `FixedShapeNetwork`.
        device: the operations of the device that `network` is on.

    Attributes:
        programs: the captured programs, at most `MAX_GRAPH_COUNT`.
    """

    def __init__(self, network: DetectionNetwork, device: Device) -> None:
        self.network, self.device = network, device
        self.programs: dict[BatchShape, _Program] = {}
        self._seen_shapes: set[BatchShape] = set()
        self._can_capture = True

    @torch.no_grad()
    def capture(self, shape: BatchShape) -> None:
        """Capture `shape`, unless it is cached, the cache is full or a capture has failed."""
        if shape in self.programs or len(self.programs) >= MAX_GRAPH_COUNT or not self._can_capture:
            return
        program = _Program(self.network, shape)
        try:
            program.run = self.device.capture(program.run)
        except RuntimeError as error:
            logger.warning("Detection runs without CUDA graphs, which is slower: %s", format_error(error))
            self._can_capture = False
            self.programs.clear()  # They share their memory pool and their stream with the failed capture.
        else:
            self.programs[shape] = program

    @torch.no_grad()
    def launch(
        self, shape: BatchShape, pixels: Tensor, image_sizes: Tensor, score_threshold: float
    ) -> Callable[[], np.ndarray]:
        """Queue the upload, the forward pass and the download of one batch.

        Args:
            shape: the shape to run.
            pixels: uint8 (N, H, W, C) from `allocate_host`, with N up to `shape.batch_size`.
            image_sizes: int64 (`shape.batch_size`, 2) from `allocate_host`, with rows of zeros after the first N.
            score_threshold: the score that a detection must exceed.

        Returns:
            A function that waits for the batch, in any thread, and returns `PaddedDetections.pack` of the N images.
        """
        if shape in self._seen_shapes:
            self.capture(shape)
        self._seen_shapes.add(shape)
        program = self.programs.get(shape) or _Program(self.network, shape)
        image_count = len(pixels)
        program.pixels[:image_count].copy_(pixels, non_blocking=True)
        program.image_sizes.copy_(image_sizes, non_blocking=True)
        program.score_threshold.fill_(score_threshold)
        device_rows = program.run()[:image_count]
        rows = self.device.allocate_host(device_rows.shape, device_rows.dtype).copy_(device_rows, non_blocking=True)
        synchronize = self.device.record_event()

        def wait_for_rows() -> np.ndarray:
            synchronize()
            return rows.numpy()

        return wait_for_rows
