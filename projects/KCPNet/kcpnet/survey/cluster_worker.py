"""A Dask worker's side of a search on a cluster, and the messages that it exchanges with the client."""

import logging
import logging.handlers
import os
import pickle
import queue
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from distributed import get_worker
from distributed.utils import sync

from ..errors import ClusterError, KCPNetError, wrap_errors
from ..imagery.io.http import is_url, redact_url
from .fingerprint import MAX_HASHED_BYTES, list_option_files
from .search import EncodedResult, SceneSearcher, SceneTask, SearchOptions
from .worker_resources import compute_thread_count, select_worker_device, set_thread_count

_MAX_CACHED_RUNS = 2  # Two clients can share a worker without reloading their models for each scene.

_search_lock = threading.Lock()  # A worker searches one scene at a time, with all of its threads.


def _get_file_options(options: SearchOptions) -> dict[str, Any]:
    """Return the options that may name a file."""
    return {"weights": options.detector_arguments.get("weights"), "aoi": options.aoi, "water_mask": options.water_mask}


@dataclass(frozen=True)
class WorkerSetup:
    """What each worker receives once per run.

    Attributes:
        options: the client's options.
        options_digest: their digest on the client.
        sent_files: by option, the content of its file and then of its sidecars, by filename.
        shared_paths: by option, the absolute path of a file that is too large to send.
    """

    options: SearchOptions
    options_digest: str
    sent_files: dict[str, dict[str, bytes]]
    shared_paths: dict[str, str]

    @classmethod
    def from_options(cls, options: SearchOptions) -> "WorkerSetup":
        """Read the files that `options` names. The client calls this."""
        setup = cls(options, options.digest, {}, {})
        for key, value in _get_file_options(options).items():
            paths = [] if value is None else list_option_files(value)
            if paths and all(path.stat().st_size <= MAX_HASHED_BYTES for path in paths):
                setup.sent_files[key] = {path.name: path.read_bytes() for path in paths}
            elif paths:
                setup.shared_paths[key] = str(paths[0].absolute())
        return setup

    def unpack_options(self, directory: Path) -> SearchOptions:
        """Write `sent_files` into `directory`, and return options that name the worker's files.

        Raises:
            ClusterError: if a shared file or a shipped model differs from the client's.
        """
        values: dict[str, Any] = _get_file_options(self.options) | self.shared_paths
        for key, contents in self.sent_files.items():
            (directory / key).mkdir()
            for name, content in contents.items():
                (directory / key / name).write_bytes(content)
            values[key] = str(directory / key / next(iter(contents)))
        arguments = self.options.detector_arguments | {"weights": values.pop("weights")}
        options = replace(self.options, detector_arguments=arguments, **values)
        if options.digest != self.options_digest:
            candidates = " or ".join([*self.shared_paths.values(), "a shipped model"])
            raise ClusterError(f"{candidates} is missing, or differs from the client's")
        return options


class SceneRequest(NamedTuple):
    """A task, the client's working directory, to which its source may be relative, and whether that path exists."""

    task: SceneTask
    working_directory: Path
    exists_on_client: bool


class WorkerReply(NamedTuple):
    """A scene's result or error, which is None if no scene was requested, and the warnings that were logged."""

    result: EncodedResult | KCPNetError | None
    warnings: list[str]


class _RunSearcher:
    """A worker's `SceneSearcher` for one run."""

    def __init__(self, setup: WorkerSetup) -> None:
        worker = get_worker()
        workers = sync(worker.loop, worker.scheduler.identity, n_workers=-1)["workers"]
        host = workers[worker.address]["host"]
        host_thread_count = sum(each["nthreads"] for each in workers.values() if each["host"] == host)
        set_thread_count(compute_thread_count(worker.state.nthreads, host_thread_count, os.cpu_count() or 1))
        with ExitStack() as resources:
            directory = resources.enter_context(tempfile.TemporaryDirectory(dir=worker.local_directory))
            options = setup.unpack_options(Path(directory))
            arguments = options.detector_arguments
            arguments = arguments | {"device": select_worker_device(arguments.get("device"))}
            searcher = SceneSearcher(replace(options, detector_arguments=arguments))
            self._searcher = resources.enter_context(closing(searcher))
            self._resources = resources.pop_all()
        weights = setup.options.detector_arguments.get("weights")
        self._field_overrides = {} if options.detector_arguments["weights"] == weights else {"model": str(weights)}

    def close(self) -> None:
        self._resources.close()

    def search(self, request: SceneRequest) -> EncodedResult | KCPNetError:
        """Return a result that names the scene and the model as the client does."""
        source = request.task.source
        task = request.task if is_url(source) else replace(request.task, source=request.working_directory / source)
        if request.exists_on_client and not os.path.lexists(task.source):
            return ClusterError(
                f"{task.source} does not exist on the Dask worker {get_worker().address}; "
                "each worker must have the inputs at the same absolute paths as the client"
            )
        result = self._searcher.search_in_memory(task, self._field_overrides | {"image": redact_url(source)})
        if isinstance(result, KCPNetError):
            return type(result)(str(result).replace(str(task.source), str(source)))
        return result


_searchers: dict[str, _RunSearcher] = {}  # By run ID, the least recently used first.


def _get_searcher(run_id: str, setup: bytes) -> _RunSearcher:
    searcher = _searchers.pop(run_id, None)
    if searcher is None:
        if len(_searchers) == _MAX_CACHED_RUNS:
            _searchers.pop(next(iter(_searchers))).close()
        searcher = _RunSearcher(pickle.loads(setup))
    _searchers[run_id] = searcher
    return searcher


@contextmanager
def _collect_warnings() -> Iterator[list[str]]:
    """Yield a list that has the messages of KCPNet's warnings when the block ends."""
    records: queue.SimpleQueue[logging.LogRecord] = queue.SimpleQueue()
    handler, package_logger = logging.handlers.QueueHandler(records), logging.getLogger("kcpnet")
    handler.setLevel(logging.WARNING)
    package_logger.addHandler(handler)
    messages: list[str] = []
    try:
        yield messages
    finally:
        package_logger.removeHandler(handler)
    messages += [records.get().getMessage() for _ in range(records.qsize())]


def handle_request(run_id: str, setup: bytes, request: bytes) -> bytes:
    """Search one scene in a Dask task. The first request of a run loads the model.

    Args:
        run_id: identifies `setup`.
        setup: a pickled `WorkerSetup`.
        request: a pickled `SceneRequest`, or a pickled None, which only loads the model.

    Returns:
        A pickled `WorkerReply`, or a pickled `KCPNetError` if this worker cannot search any scene of the run.
    """
    with _search_lock, _collect_warnings() as warnings:
        try:
            with wrap_errors("cannot load the model", ClusterError):
                searcher = _get_searcher(run_id, setup)
        except KCPNetError as error:
            return pickle.dumps(type(error)(f"on the Dask worker {get_worker().address}: {error}"))
        scene_request = pickle.loads(request)
        result = scene_request and searcher.search(scene_request)
    return pickle.dumps(WorkerReply(result, warnings))
