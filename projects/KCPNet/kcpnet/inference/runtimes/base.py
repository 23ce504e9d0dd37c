"""The interface between `Predictor` and an inference runtime, and the batch conversions that all runtimes share."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Protocol

import numpy as np

from ...structures import Detections
from ..tiling import round_up

RUNTIME_NAMES = ("auto", "onnxruntime", "pytorch")
TILE_SIZE = 1024  # Pixels per side.

_SMALL_MODEL_TILES_PER_BATCH = 16
_LARGE_MODEL_TILES_PER_BATCH = 4
_MAX_SMALL_MODEL_PARAMETERS = 5_000_000
_MAX_BATCH_SIZE = 32  # For images that are smaller than a tile.

Task = Callable[[], list[Detections]]  # Runs one batch in any thread and returns the detections of each image.


class Runtime(Protocol):
    """Runs a `DetectionNetwork` on batches of images.

    Attributes:
        name: "onnxruntime" or "pytorch".
        worker_count: the number of tasks that may run concurrently.
        prefers_fixed_shapes: whether the first batch of each new input shape is slow.
        tile_size: the default maximum side of a tile, in pixels.
        size_divisibility: inputs are padded to a multiple of this.
        pad_value: the 8-bit value of the padding, per channel.
    """

    name: str
    worker_count: int
    prefers_fixed_shapes: bool
    tile_size: int
    size_divisibility: int
    pad_value: list[int]

    def get_batch_size(self, height: int, width: int) -> int:
        """Return the maximum number of images per batch at this padded size."""

    def warm_up(self) -> None:
        """Run one-time initialization. Call it in the thread that will run the tasks."""

    def create_task(self, images: Sequence[np.ndarray], score_threshold: float, is_single_batch: bool) -> Task:
        """Return the task that runs a batch. The batch may be assembled here, concurrently with earlier tasks.

        Args:
            images: uint8 (H, W, C) images that have the same size after padding.
            score_threshold: the score that a detection must exceed.
            is_single_batch: whether no other task runs before, during or after this one.
        """


@cache
def _create_thread_pool(worker_count: int, process_id: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(worker_count, "kcpnet")


def get_thread_pool(worker_count: int) -> ThreadPoolExecutor:
    """Return a pool that lives as long as the process, because cuDNN caches its plans per thread."""
    return _create_thread_pool(worker_count, os.getpid())  # Threads do not survive a fork.


def get_gpu_batch_size(parameter_count: int, height: int, width: int) -> int:
    """Return the number of `height` × `width` images in a full batch, for a model with `parameter_count` weights."""
    is_small = parameter_count <= _MAX_SMALL_MODEL_PARAMETERS
    tile_count = _SMALL_MODEL_TILES_PER_BATCH if is_small else _LARGE_MODEL_TILES_PER_BATCH
    return min(max(tile_count * TILE_SIZE**2 // (height * width), 1), _MAX_BATCH_SIZE)


def split_by_image(outputs: Sequence[np.ndarray], image_count: int) -> list[Detections]:
    """Convert the fields of a `BatchedDetections`, as arrays, to the detections of each image of the batch."""
    image_indices, boxes, scores, classes, rotated_boxes = outputs
    detections = Detections(boxes.astype(np.float64), scores, classes, rotated_boxes.astype(np.float64))
    return [detections[image_indices == index] for index in range(image_count)]


def pad_batch(
    images: Sequence[np.ndarray], size_divisibility: int, pad_value: list[int], out: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Pad images at the bottom and right, and stack them into the input of `DetectionNetwork`.

    Args:
        images: B uint8 (H, W, C) images that have the same size after padding.
        size_divisibility: the padded height and width are multiples of this.
        pad_value: the value of the padding, per channel.
        out: receives the batch, instead of a new array.

    Returns:
        The uint8 (B, H', W', C) batch, and the int64 (B, 2) height and width of each image before padding.
    """
    height, width, channel_count = images[0].shape
    shape = (len(images), round_up(height, size_divisibility), round_up(width, size_divisibility), channel_count)
    batch = np.empty(shape, np.uint8) if out is None else out
    for padded, image in zip(batch, images, strict=True):
        height, width, _ = image.shape
        padded[:height, :width] = image
        padded[height:] = padded[:, width:] = pad_value
    return batch, np.array([image.shape[:2] for image in images], dtype=np.int64)
