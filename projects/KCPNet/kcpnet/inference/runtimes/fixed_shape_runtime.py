"""Inference on a GPU with a few launches and one synchronization per batch."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch

from ...modeling.folding import copy_for_inference
from ...modeling.meta_arch.detection_network import DetectionNetwork
from ...modeling.meta_arch.fixed_shape_network import Capacities
from ...structures import Detections
from ..tiling import round_up
from .base import TILE_SIZE, Task, get_gpu_batch_size, get_thread_pool, pad_batch, split_by_image
from .graph_cache import BatchShape, Device, GraphCache

T = TypeVar("T")

_PARTIAL_BATCH_SIZES = (1, 4)  # A batch is padded to one of these or to the full size, which keeps shapes few.
_CROWD_CAPACITY_FACTOR = 4


def _run_in_device_thread(function: Callable[..., T], *args: Any) -> T:
    """Serialize the launches and captures of all runtimes in the one thread that holds the cuDNN plans."""
    return get_thread_pool(1).submit(function, *args).result()


def _unpack_rows(rows: np.ndarray) -> Detections | None:
    """Convert one image's (D, 13) rows of `PaddedDetections.pack`. Return None if its overflow flag is set."""
    if rows[0, 12]:
        return None
    rows = rows[rows[:, 11] > 0]
    boxes = rows[:, :9].astype(np.float64)
    return Detections(boxes[:, :4], rows[:, 9].copy(), rows[:, 10].astype(np.int64), boxes[:, 4:])


class FixedShapeRuntime:
    """A `Runtime` for `FixedShapeNetwork`. It runs a copy of the weights, with BatchNorm folded.

    An image that overflows runs again alone with larger capacities, and then in `network` with no limit in float32.

    Args:
        network: the network, on the device to run on.
        device: the operations of that device.
        dtype: the type in which convolutions run.

    Attributes:
        rerun_counts: the number of images that ran again, by "larger capacities" and "dynamic shapes".
    """

    name = "pytorch"
    prefers_fixed_shapes = True
    tile_size = TILE_SIZE  # Tiles have a fixed size, so larger ones overlap more at the edges of a scene.
    worker_count = 3  # While one batch runs, the next is queued on the device and a third is copied to pinned memory.

    def __init__(self, network: DetectionNetwork, device: Device, dtype: torch.dtype = torch.float16) -> None:
        self.network = network
        self.size_divisibility = network.size_divisibility
        self.pad_value = network.pad_value
        self.graphs = GraphCache(DetectionNetwork(copy_for_inference(network.model, dtype)), device)
        self.rerun_counts: Counter[str] = Counter()
        self._parameter_count = sum(parameter.numel() for parameter in network.parameters())

    def get_batch_size(self, height: int, width: int) -> int:
        """See `Runtime.get_batch_size`."""
        return get_gpu_batch_size(self._parameter_count, height, width)

    def warm_up(self) -> None:
        """Capture the graphs for the tiles of a scene, and fill PyTorch's cache of pinned memory."""
        size = round_up(self.tile_size, self.size_divisibility)
        batch_size = self.get_batch_size(size, size)
        # The largest graph comes first, so that the others fit into its memory.
        shapes = [self._get_shape(count, size, size) for count in (batch_size, *_PARTIAL_BATCH_SIZES)]
        for shape in (*shapes, self._get_shape(1, size, size, _CROWD_CAPACITY_FACTOR)):
            _run_in_device_thread(self.graphs.capture, shape)
        tiles = [np.zeros((size, size, len(self.pad_value)), np.uint8)] * batch_size
        for wait_for_rows in [self._launch(tiles, 1.0) for _ in range(self.worker_count)]:
            wait_for_rows()

    def create_task(self, images: Sequence[np.ndarray], score_threshold: float, is_single_batch: bool) -> Task:
        """See `Runtime.create_task`. The task assembles the batch, so that several are copied concurrently."""
        return partial(self._run_batch, images, score_threshold)

    def _get_shape(self, image_count: int, height: int, width: int, capacity_factor: int = 1) -> BatchShape:
        full_size = self.get_batch_size(height, width)
        batch_size = min(size for size in (*_PARTIAL_BATCH_SIZES, full_size) if size >= image_count)
        return BatchShape(batch_size, height, width, Capacities.for_image_size(height, width).scale(capacity_factor))

    def _launch(
        self, images: Sequence[np.ndarray], score_threshold: float, capacity_factor: int = 1
    ) -> Callable[[], np.ndarray]:
        height, width = (round_up(length, self.size_divisibility) for length in images[0].shape[:2])
        shape = self._get_shape(len(images), height, width, capacity_factor)
        pixels = self.graphs.device.allocate_host((len(images), height, width, len(self.pad_value)), torch.uint8)
        image_sizes = self.graphs.device.allocate_host((shape.batch_size, 2), torch.int64)
        _, sizes = pad_batch(images, self.size_divisibility, self.pad_value, out=pixels.numpy())
        image_sizes.numpy()[: len(images)], image_sizes.numpy()[len(images) :] = sizes, 0
        return _run_in_device_thread(self.graphs.launch, shape, pixels, image_sizes, score_threshold)

    def _run_batch(self, images: Sequence[np.ndarray], score_threshold: float) -> list[Detections]:
        results = map(_unpack_rows, self._launch(images, score_threshold)())
        return [
            self._rerun_image(image, score_threshold) if detections is None else detections
            for image, detections in zip(images, results, strict=True)
        ]

    def _rerun_image(self, image: np.ndarray, score_threshold: float) -> Detections:
        self.rerun_counts["larger capacities"] += 1
        detections = _unpack_rows(self._launch([image], score_threshold, _CROWD_CAPACITY_FACTOR)()[0])
        return _run_in_device_thread(self._run_dynamic, image, score_threshold) if detections is None else detections

    @torch.no_grad()
    def _run_dynamic(self, image: np.ndarray, score_threshold: float) -> Detections:
        self.rerun_counts["dynamic shapes"] += 1
        arrays = pad_batch([image], self.size_divisibility, self.pad_value)
        outputs = self.network(
            *(torch.from_numpy(array).to(self.network.model.device) for array in arrays), score_threshold
        )
        return split_by_image([output.cpu().numpy() for output in outputs], 1)[0]
