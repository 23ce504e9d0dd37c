"""The client's side of a search on a Dask cluster. Workers return encoded results, and only the client writes files."""

import logging
import os
import pickle
import queue
import secrets
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from importlib import import_module
from pathlib import Path
from time import monotonic
from typing import Any, NamedTuple

from distributed import Client, Future, KilledWorker, get_worker
from distributed.utils import silence_logging_cmgr

from ..errors import ClusterError, KCPNetError, format_error
from ..imagery.io.http import is_url, redact_url
from ..results.output_paths import capture_error
from ..results.source_keys import get_source_key
from .cluster_worker import SceneRequest, WorkerReply, WorkerSetup
from .fingerprint import SourceVersion, get_package_version
from .search import SceneTask, SearchOptions, SearchOutcome, commit_result

logger = logging.getLogger(__name__)

_TASKS_PER_WORKER = 3  # One runs, one is queued behind it, and one result is in transit.
_POLL_INTERVAL_SECONDS = 1.0  # How often the workers are counted.


class _WorkerFailure(NamedTuple):
    """A task whose workers died more often than the scheduler's `allowed-failures`."""

    death_count: int


def _create_task_function() -> Callable[..., Any]:
    """Return the function that Dask runs.

    It is nested, so that it is pickled by value, and its arguments are bytes. The scheduler therefore needs no KCPNet,
    and a worker with another version returns its address and version instead of failing to unpickle the task.
    """
    expected_version = get_package_version()

    def search_scene(run_id: str, setup: bytes, request: bytes) -> bytes | str:
        try:
            version = import_module("kcpnet.survey.fingerprint").get_package_version()
            if version == expected_version:
                return import_module("kcpnet.survey.cluster_worker").handle_request(run_id, setup, request)
            problem = f"has KCPNet {version}"
        except ImportError as error:
            problem = f"has an earlier or incomplete KCPNet, or none ({error})"
        return f"the Dask worker {get_worker().address} {problem}; install the client's version, {expected_version}"

    return search_scene


class ClusterSearcher:
    """Like `SceneSearcher`, but searches on the workers of a Dask cluster. Close it after use.

    Args:
        options: the options of each search. One worker validates them before the constructor returns.
        scheduler: the scheduler's address, or a client, which stays open.

    Raises:
        ClusterError: if the scheduler is unreachable, or the worker is incompatible.
    """

    def __init__(self, options: SearchOptions, scheduler: str | Client) -> None:
        self._options, self._run_id, self._task_function = options, secrets.token_hex(8), _create_task_function()
        self._worker_count: int | None = None
        self._next_poll_time = 0.0
        self._has_warned_about_copies = False
        setup = pickle.dumps(WorkerSetup.from_options(options))
        with ExitStack() as resources:
            self._client = resources.enter_context(_connect(scheduler)) if isinstance(scheduler, str) else scheduler
            # Unlike scattered data, a task's result is restored after its workers have died.
            self._setup = self._client.submit(bytes, setup, key=f"kcpnet-setup-{self._run_id}")
            resources.callback(self._setup.release)
            ((_, reply),) = self._run_requests([None], max_task_count=1)
            if isinstance(reply, _WorkerFailure):
                raise ClusterError(f"{reply.death_count} Dask workers died while loading the model; see their logs")
            self._resources = resources.pop_all()

    def close(self) -> None:
        """Release the cluster's copy of the options, and close the client unless it is the caller's."""
        self._resources.close()

    def search(self, tasks: Sequence[SceneTask]) -> Generator[SearchOutcome, None, None]:
        """Like `SceneSearcher.search`, but yield the tasks in the order in which they finish.

        Raises:
            ClusterError: if the connection to the scheduler is lost, or a worker is incompatible.
        """
        # Dask counts a worker's death against all tasks that were queued on it, so these are retried one at a time.
        retry_tasks = []
        with closing(self._run_requests(tasks)) as replies:
            for task, reply in replies:
                if isinstance(reply, _WorkerFailure):
                    retry_tasks.append(task)
                else:
                    yield task, self._commit_reply(task, reply)
        with closing(self._run_requests(retry_tasks, max_task_count=1)) as replies:
            for task, reply in replies:
                yield task, self._commit_reply(task, reply)

    def _run_requests(
        self, tasks: Sequence[SceneTask | None], max_task_count: int | None = None
    ) -> Generator[tuple[Any, WorkerReply | _WorkerFailure], None, None]:
        """Yield each task with its reply as it finishes, and cancel the others when the generator is closed.

        Args:
            tasks: the scenes. None only loads the model.
            max_task_count: the limit of submitted, unfinished tasks. By default it follows the number of workers.
        """
        unsubmitted_tasks = deque(tasks)
        submitted_tasks: dict[Future, SceneTask | None] = {}
        finished_futures: queue.SimpleQueue[Future] = queue.SimpleQueue()
        try:
            while unsubmitted_tasks or submitted_tasks:
                worker_count = self._count_workers()
                limit = max_task_count or _TASKS_PER_WORKER * max(worker_count, 1)
                while unsubmitted_tasks and len(submitted_tasks) < limit:
                    task = unsubmitted_tasks.popleft()
                    future = self._submit_task(task)
                    submitted_tasks[future] = task
                    future.add_done_callback(finished_futures.put)
                try:
                    future = finished_futures.get(timeout=_POLL_INTERVAL_SECONDS)
                except queue.Empty:
                    continue
                reply = self._receive_reply(future)
                future.release()
                yield submitted_tasks.pop(future), reply
        finally:
            for future in submitted_tasks:
                future.release()

    def _count_workers(self) -> int:
        """Return a recent number of workers, and warn when it becomes zero."""
        if self._worker_count is None or monotonic() >= self._next_poll_time:
            with self._convert_connection_errors():
                worker_count = len(self._client.nthreads())
            if not worker_count and self._worker_count != 0:
                logger.warning("The Dask scheduler has no workers. Waiting for one to connect")
            self._worker_count, self._next_poll_time = worker_count, monotonic() + _POLL_INTERVAL_SECONDS
        return self._worker_count

    def _submit_task(self, task: SceneTask | None) -> Future:
        request = pickle.dumps(task and SceneRequest(task, Path.cwd(), os.path.lexists(task.source)))
        with self._convert_connection_errors():
            return self._client.submit(self._task_function, self._run_id, self._setup, request, pure=False)

    def _receive_reply(self, future: Future) -> WorkerReply | _WorkerFailure:
        """Fetch the result of a finished future, and log the worker's warnings."""
        with self._convert_connection_errors():
            try:
                content = future.result()
            except KilledWorker as error:
                return _WorkerFailure(error.allowed_failures + 1)
        if isinstance(content, str):
            raise ClusterError(content)
        reply = pickle.loads(content)
        if isinstance(reply, KCPNetError):
            raise reply
        for message in reply.warnings:
            logger.warning("%s", message)
        return reply

    @contextmanager
    def _convert_connection_errors(self) -> Iterator[None]:
        """Raise `ClusterError` if the client is disconnected, or if Dask cancels the block's task."""
        if self._client.status != "running":
            raise ClusterError(f"lost the connection to the Dask scheduler (the client is {self._client.status})")
        try:
            yield
        except (CancelledError, OSError) as error:
            raise ClusterError(
                f"lost the connection to the Dask scheduler, or a task was canceled ({error})"
            ) from error

    def _commit_reply(self, task: SceneTask, reply: WorkerReply | _WorkerFailure) -> KCPNetError | None:
        """Write the result in `reply`, or return its error."""
        if isinstance(reply, _WorkerFailure):
            return ClusterError(
                f"cannot process {redact_url(task.source)}: {reply.death_count} Dask workers in a row died while "
                "searching it; see their logs, and check their --memory-limit"
            )
        if isinstance(result := reply.result, KCPNetError):
            return result
        assert result is not None
        self._warn_if_source_differs(task, result.state.source_digest)
        state = replace(result.state, source=get_source_key(task.source), options_digest=self._options.digest)
        return capture_error(task.source, partial(commit_result, task, result._replace(state=state)))

    def _warn_if_source_differs(self, task: SceneTask, worker_digest: str | None) -> None:
        if self._has_warned_about_copies or is_url(task.source) or SourceVersion(task.source).digest == worker_digest:
            return
        self._has_warned_about_copies = True
        logger.warning(
            f"{task.source} has another size or time on the Dask worker, so it is a copy or has changed. "
            "The next run searches such scenes again; use a shared file system"
        )


@contextmanager
def _connect(address: str) -> Iterator[Client]:
    """Connect within Dask's `distributed.comm.timeouts.connect`."""
    try:
        client = Client(address, set_as_default=False)
    except (OSError, RuntimeError, TypeError, ValueError) as error:
        raise ClusterError(
            f"cannot connect to the Dask scheduler {address!r} ({format_error(error)}); "
            "pass the address that `dask scheduler` prints, such as tcp://10.0.0.5:8786"
        ) from error
    try:
        yield client
    finally:
        with silence_logging_cmgr(logging.CRITICAL):  # Dask logs a traceback if the client is still reconnecting.
            client.close()
