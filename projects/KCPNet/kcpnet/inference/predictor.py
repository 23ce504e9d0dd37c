"""Tiled, batched inference on preprocessed scenes. Detection, evaluation and hard example mining all use it."""

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain, islice, repeat
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ..errors import KCPNetError
from ..imagery.preparation import PreprocessedScene, PreprocessingConfig
from ..imagery.resampling import ArrayPixelSource, PixelSource
from ..structures import Detections
from .runtimes.base import Runtime, Task, get_thread_pool
from .tiled_inference import TiledInference, TileInput
from .tiling import Tiling

if TYPE_CHECKING:
    from detectron2.config import CfgNode
    from torch import nn

_CONTEXT_PIXELS = 24  # Added to half the longest box side to give the tile margin.
_MIN_MARGIN_PIXELS = 96  # At 64, context beyond the margin still changes some scores by 0.05.
_MAX_PREFETCH_PIXELS = 20_000_000  # Reading runs ahead of the network by one or two blocks of a large scene.
_MAX_PREFETCH_SCENES = 64  # The corresponding limit for small images.

_Batch = list[TileInput]


class _SubmittedBatch(NamedTuple):
    batch: _Batch
    future: Future[list[Detections]]


class Predictor:
    """Runs a model in evaluation mode on scenes of any size. It modifies neither the model nor its config.

    Args:
        runtime: runs the network.
        preprocessing: the model's preprocessing.
        score_threshold: the score that a detection must exceed.
        tile_size: the maximum side of a tile, in pixels. Defaults to `runtime.tile_size`.
    """

    def __init__(
        self, runtime: Runtime, preprocessing: PreprocessingConfig, score_threshold: float, tile_size: int | None = None
    ) -> None:
        self.runtime = runtime
        self.preprocessing = preprocessing
        self.score_threshold = score_threshold
        self.tile_size = tile_size or runtime.tile_size

    @classmethod
    def from_model(
        cls,
        cfg: "CfgNode",
        model: "nn.Module",
        score_threshold: float | None = None,
        runtime: str | None = "auto",
        tile_size: int | None = None,
    ) -> "Predictor":
        """Create a predictor for a PyTorch model.

        Args:
            cfg: the config that `model` was built from.
            model: an R-CNN in evaluation mode.
            score_threshold: defaults to MODEL.ROI_HEADS.SCORE_THRESH_TEST.
            runtime: the runtime name; see `build_runtime`.
            tile_size: the maximum side of a tile, in pixels. Defaults to that of the runtime.
        """
        from .runtimes.torch_runtime import build_runtime  # noqa: PLC0415 - keeps PyTorch out of start-up

        if score_threshold is None:
            score_threshold = cfg.MODEL.ROI_HEADS.SCORE_THRESH_TEST
        return cls(build_runtime(cfg, model, runtime), PreprocessingConfig.from_config(cfg), score_threshold, tile_size)

    def predict_images(
        self, images: Iterable[np.ndarray | PixelSource], names: Iterable[str] = ()
    ) -> Iterator[Detections]:
        """Preprocess images that are at the model's GSD, and run the model on them.

        Args:
            images: uint8 (H, W) or (H, W, C) arrays as `read_image` returns them, or lazily read scenes.
            names: the names of `images` in error messages.

        Returns:
            An iterator over the detections of each image, in that image's pixel coordinates.
        """
        sources = (ArrayPixelSource(image) if isinstance(image, np.ndarray) else image for image in images)
        inferences = (
            TiledInference(PreprocessedScene(self.preprocessing, source, name), name)
            for source, name in zip(sources, chain(names, repeat("the image")), strict=False)
        )
        return map(TiledInference.get_detections, self.run(inferences))

    def predict_scene(self, scene: PreprocessedScene) -> Detections:
        """Return the detections of one preprocessed scene, in the coordinates of `scene.source`."""
        (inference,) = self.run([TiledInference(scene)])
        return inference.get_detections()

    def warm_up(self) -> None:
        """Run the one-time GPU initialization that would otherwise delay the first scene."""
        if self.runtime.prefers_fixed_shapes and not self.preprocessing.min_size:
            self._thread_pool.submit(self.runtime.warm_up).result()

    def run(self, inferences: Iterable[TiledInference]) -> Iterator[TiledInference]:
        """Run all tiles of each scene. The calling thread reads and preprocesses while workers run the network.

        Yields:
            Each of `inferences` in order, after its last tile has finished or its `error` has been set.
        """
        items = self._batch_tiles(inferences)
        first_items = list(islice(items, 3))
        is_single_batch = len(first_items) < 3 and sum(isinstance(item, list) for item in first_items) == 1
        if not is_single_batch or self.runtime.prefers_fixed_shapes:
            yield from self._run_in_thread_pool(chain(first_items, items), is_single_batch)
            return
        for item in first_items:
            if isinstance(item, TiledInference):
                yield item
            else:
                task = self._create_task(item, is_single_batch)
                self._store_results(item, task())

    @property
    def _thread_pool(self) -> ThreadPoolExecutor:
        return get_thread_pool(self.runtime.worker_count)

    def _create_tiling(self, scene: PreprocessedScene) -> Tiling:
        # A model that resizes whole images to a fixed size can detect ships as large as the image, so it is not tiled.
        tile_size = max(scene.width, scene.height) if scene.config.min_size else self.tile_size
        margin = max(round(scene.config.max_box_size * scene.scale_factor / 2) + _CONTEXT_PIXELS, _MIN_MARGIN_PIXELS)
        allow_smaller_tiles = not self.runtime.prefers_fixed_shapes
        return Tiling(tile_size, margin, self.runtime.size_divisibility, allow_smaller_tiles)

    def _create_task(self, batch: _Batch, is_single_batch: bool) -> Task:
        images = [tile_input.pixels for tile_input in batch]
        return self.runtime.create_task(images, self.score_threshold, is_single_batch)

    def _store_results(self, batch: _Batch, results: list[Detections]) -> None:
        for tile_input, detections in zip(batch, results, strict=True):
            inference = tile_input.inference
            inference.add_tile_detections(tile_input, detections, self._create_tiling(inference.scene))

    def _batch_tiles(self, inferences: Iterable[TiledInference]) -> Iterator[_Batch | TiledInference]:
        """Yield batches of equally sized tiles, and each inference after the batch that contains its last tile."""
        batch: _Batch = []
        exhausted: list[TiledInference] = []

        def flush_batch() -> Iterator[_Batch | TiledInference]:
            if batch:
                yield batch.copy()
            yield from exhausted
            batch.clear()
            exhausted.clear()

        for inference in inferences:
            try:
                for tile_input in inference.read_tiles(self._create_tiling(inference.scene)):
                    width, height = tile_input.tile.window[2:]
                    if batch and batch[0].tile.window[2:] != (width, height):
                        yield from flush_batch()
                    batch.append(tile_input)
                    if len(batch) == self.runtime.get_batch_size(height, width):
                        yield from flush_batch()
            except KCPNetError as error:
                inference.error = error
            exhausted.append(inference)
            if not batch or len(exhausted) >= _MAX_PREFETCH_SCENES:
                yield from flush_batch()
        yield from flush_batch()

    def _run_in_thread_pool(
        self, items: Iterable[_Batch | TiledInference], is_single_batch: bool
    ) -> Iterator[TiledInference]:
        """Submit the batches from `_batch_tiles` to the workers, and store their results in order."""
        queue: deque[_SubmittedBatch | TiledInference] = deque()

        def is_queue_full() -> bool:
            batches = [item.batch for item in queue if isinstance(item, _SubmittedBatch)]
            prefetched = batches[2 * self.runtime.worker_count :]  # Two batches per worker are always allowed.
            if not prefetched:
                return False
            pixel_count = sum(tile_input.tile.window.area for batch in prefetched for tile_input in batch)
            return pixel_count > _MAX_PREFETCH_PIXELS or len(queue) > 2 * _MAX_PREFETCH_SCENES

        def drain_queue(wait: bool) -> Iterator[TiledInference]:
            while queue:
                head = queue[0]
                if isinstance(head, TiledInference):
                    queue.popleft()
                    yield head
                elif wait or head.future.done() or is_queue_full():
                    self._store_results(head.batch, head.future.result())
                    queue.popleft()
                else:
                    break

        try:
            for item in items:
                if isinstance(item, TiledInference):
                    queue.append(item)
                else:
                    task = self._create_task(item, is_single_batch)
                    queue.append(_SubmittedBatch(item, self._thread_pool.submit(task)))
                yield from drain_queue(wait=False)
            yield from drain_queue(wait=True)
        finally:
            # The caller may modify the model as soon as this returns, so wait for the tasks that cannot be canceled.
            futures = [item.future for item in queue if isinstance(item, _SubmittedBatch)]
            running = [future for future in futures if not future.cancel()]
            for future in running:
                future.exception()
