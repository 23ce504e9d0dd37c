"""Inference on the samples of a dataset split, distributed over the processes of a job."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from typing import TypeVar

from detectron2.utils import comm
from tqdm import tqdm

from ..data import Sample
from ..data.reader import SceneReader
from ..imagery.resampling import ArrayPixelSource, PixelSource
from ..structures import Detections, Window
from .predictor import Predictor
from .prefetch import MAX_PREFETCH_IMAGE_PIXELS

T = TypeVar("T")

_READER_THREAD_COUNT = 8


def open_sample(sample: Sample) -> AbstractContextManager[PixelSource]:
    """Open the pixels of `sample`. A file is read window by window with its nodata mask, as in `kcpnet detect`."""
    if isinstance(sample.read, SceneReader):
        return sample.read.open()
    return nullcontext(ArrayPixelSource(sample.read()))


def _read_into_memory(sample: Sample) -> PixelSource:
    with open_sample(sample) as source:
        return ArrayPixelSource(*source.read(Window(0, 0, source.width, source.height)))


def prefetch_samples(samples: Iterable[Sample]) -> Iterator[PixelSource]:
    """Decode small images ahead of time in a thread pool, so that a GPU does not wait for them.

    Yields:
        The pixels of each sample, in order. A large image is opened lazily and stays open until the next iteration.
    """
    pending: deque[Future[PixelSource]] = deque()
    with ThreadPoolExecutor(_READER_THREAD_COUNT) as pool:
        for sample in samples:
            is_small = sample.width * sample.height <= MAX_PREFETCH_IMAGE_PIXELS
            if is_small:
                pending.append(pool.submit(_read_into_memory, sample))
            while len(pending) > (_READER_THREAD_COUNT if is_small else 0):
                yield pending.popleft().result()
            if not is_small:
                with open_sample(sample) as source:
                    yield source
        while pending:
            yield pending.popleft().result()


def map_distributed(
    samples: list[Sample], process_shard: Callable[[list[Sample]], Iterable[T]], description: str
) -> list[T]:
    """Shard `samples` over all processes and gather the results. Every process must call this function.

    Args:
        samples: the same list in every process.
        process_shard: takes the samples of one process and returns one result per sample.
        description: the label of the progress bar.

    Returns:
        The results for all `samples`, in order, in every process.
    """
    world_size = comm.get_world_size()
    shard = samples[comm.get_rank() :: world_size]
    disable = None if comm.is_main_process() else True
    results = list(tqdm(process_shard(shard), description, len(shard), leave=False, disable=disable))
    results_by_rank = comm.all_gather(results)
    return [results_by_rank[index % world_size][index // world_size] for index in range(len(samples))]


def predict_samples(predictor: Predictor, samples: list[Sample]) -> list[Detections]:
    """Return the detections of each sample in its own pixel coordinates. Every process must call this function."""

    def predict_shard(shard: list[Sample]) -> Iterator[Detections]:
        return predictor.predict_images(prefetch_samples(shard), (str(sample.path) for sample in shard))

    return map_distributed(samples, predict_shard, "Evaluating")
