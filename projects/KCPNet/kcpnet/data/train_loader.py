"""The training data loader. A batch depends only on the seed, the rank, the step and the hard examples."""

import math
import os
from collections.abc import Iterator
from functools import lru_cache

import cv2
import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.utils import comm
from torch.utils.data import DataLoader, Dataset

from .dataset import Sample
from .transforms.image_cache import TrainingImageCache
from .transforms.mapper import HardExamples, TrainingExample, TrainingMapper

_BatchKey = tuple[int, HardExamples | None]  # The step, and the hard examples from which its crops are sampled.
_MAX_STEPS_WITHOUT_PRELOAD = 50  # Such a short run would spend more time reading all images than training.


@lru_cache(maxsize=2)
def _get_permutation(count: int, seed: tuple[int, ...]) -> np.ndarray:
    return np.random.default_rng(seed).permutation(count)


class _BatchDataset(Dataset[list[TrainingExample]]):
    """Maps a `_BatchKey` to a whole batch."""

    def __init__(self, cfg: CfgNode, image_cache: TrainingImageCache, batch_size: int) -> None:
        self.cfg = cfg
        self.image_cache = image_cache
        self.batch_size = batch_size
        self.seed = (torch.initial_seed(), comm.get_rank())

    def __getitem__(self, key: _BatchKey) -> list[TrainingExample]:
        step, hard_examples = key
        geometric_end_step = round(self.cfg.INPUT.GEOMETRIC_AUG_END_FRACTION * self.cfg.SOLVER.MAX_ITER)
        mapper = TrainingMapper(self.cfg, self.image_cache, hard_examples, step >= geometric_end_step)
        rng = np.random.default_rng([*self.seed, step])
        if self.cfg.INPUT.MOSAIC.SIZE:
            return [mapper.make_mosaic(rng) for _ in range(self.batch_size)]
        sample_count = len(self.image_cache.samples)
        batch = []
        for position in range(step * self.batch_size, (step + 1) * self.batch_size):
            epoch, offset = divmod(position, sample_count)
            index = _get_permutation(sample_count, (epoch, *self.seed))[offset]
            batch.append(mapper.augment_image(index, rng))
        return batch


class _StepSampler:
    """Yields each step's `_BatchKey`. It runs in the main process, so persistent workers see changes to it."""

    def __init__(self, end_step: int) -> None:
        self.start_step = 0
        self.end_step = end_step
        self.hard_examples: HardExamples | None = None

    def __iter__(self) -> Iterator[_BatchKey]:
        return ((step, self.hard_examples) for step in range(self.start_step, self.end_step))


def _disable_opencv_threads(_worker_id: int) -> None:
    cv2.setNumThreads(0)


def _get_worker_count(cfg: CfgNode) -> int:
    """Return DATALOADER.NUM_WORKERS, limited to the number of CPU cores that training leaves idle."""
    training_threads = torch.get_num_threads() if cfg.MODEL.DEVICE == "cpu" else 1
    core_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(min(cfg.DATALOADER.NUM_WORKERS, core_count // comm.get_local_size() - training_threads), 0)


class TrainLoader:
    """Produces this process's part of each training batch. It is seeded by `torch.initial_seed()` and the rank.

    Args:
        cfg: the config, after `fit_config`.
        samples: the training samples.
        image_cache: the cache of another loader with the same samples and preprocessing, to share.

    Attributes:
        image_cache: the preprocessed samples.
        batch_size: the number of examples per step in this process.
    """

    def __init__(self, cfg: CfgNode, samples: list[Sample], image_cache: TrainingImageCache | None = None) -> None:
        self.batch_size = math.ceil(cfg.SOLVER.IMS_PER_BATCH / comm.get_world_size())
        self.image_cache, worker_count = image_cache or TrainingImageCache(cfg, samples), _get_worker_count(cfg)
        if worker_count and cfg.INPUT.MOSAIC.SIZE and cfg.SOLVER.MAX_ITER > _MAX_STEPS_WITHOUT_PRELOAD:
            self.image_cache.preload()
        self._sampler = _StepSampler(cfg.SOLVER.MAX_ITER)
        self._loader = DataLoader(
            _BatchDataset(cfg, self.image_cache, self.batch_size),
            batch_size=None,
            sampler=self._sampler,
            num_workers=worker_count,
            collate_fn=list,  # Small arrays transfer faster through a pipe than tensors do through shared memory.
            worker_init_fn=_disable_opencv_threads,
            persistent_workers=worker_count > 0,
            generator=torch.Generator(),  # Otherwise each new iterator would advance the model's global generator.
        )

    def iter_batches(
        self, start_step: int = 0, hard_examples: HardExamples | None = None
    ) -> Iterator[list[TrainingExample]]:
        """Iterate over the batches up to SOLVER.MAX_ITER. Calling this again invalidates the previous iterator.

        Args:
            start_step: the step of the first batch.
            hard_examples: the regions from which INPUT.MINING.FRACTION of the mosaic tiles are sampled.
        """
        self._sampler.start_step, self._sampler.hard_examples = start_step, hard_examples
        return iter(self._loader)
