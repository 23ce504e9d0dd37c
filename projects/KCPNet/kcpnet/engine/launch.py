"""Launches distributed jobs, with Detectron2 on GPUs and with Gloo on CPUs, which Detectron2 0.6 rejects."""

import socket
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import torch
from detectron2 import engine
from detectron2.utils import comm
from torch import distributed, multiprocessing

from ..errors import ConfigError, TrainingError, format_error
from ..utils.memory import disable_malloc_trimming

T = TypeVar("T")


@dataclass(frozen=True)
class Cluster:
    """The processes of a distributed job, as in Detectron2's `launch`.

    Attributes:
        num_processes_per_machine: one per GPU, or the number of CPU processes.
        num_machines: the total number of machines.
        machine_rank: the index of this machine.
        dist_url: the rendezvous URL, such as "tcp://HOST:PORT". "auto" selects a free port on localhost.
    """

    num_processes_per_machine: int = 1
    num_machines: int = 1
    machine_rank: int = 0
    dist_url: str = "auto"

    def __post_init__(self) -> None:
        if self.num_processes_per_machine < 1 or not 0 <= self.machine_rank < self.num_machines:
            raise ConfigError(
                "--num-gpus must not be negative, and --machine-rank must be from 0 to --num-machines − 1"
            )
        if self.num_machines > 1 and self.dist_url == "auto":
            raise ConfigError("--num-machines needs --dist-url tcp://FIRST_MACHINE:PORT")

    @property
    def world_size(self) -> int:
        """The total number of processes."""
        return self.num_processes_per_machine * self.num_machines


def _run_cpu_worker(local_rank: int, cluster: Cluster, dist_url: str, main_func: Callable[[], object]) -> None:
    local_size = cluster.num_processes_per_machine
    torch.set_num_threads(max(torch.get_num_threads() // local_size, 1))
    rank = cluster.machine_rank * local_size + local_rank
    distributed.init_process_group("gloo", dist_url, world_size=cluster.world_size, rank=rank)
    comm._LOCAL_PROCESS_GROUP, _ = distributed.new_subgroups(local_size)
    main_func()
    distributed.barrier()
    distributed.destroy_process_group()


def _run_and_report_errors(main_func: Callable[[], object]) -> None:
    """Call `main_func` in a worker, and exit with a message instead of a traceback if it raises."""
    disable_malloc_trimming()  # This process-wide setting is safe here, because the worker runs nothing else.
    try:
        main_func()
    except Exception as error:
        sys.exit(f"process {comm.get_rank()}: error: {format_error(error)}")


def _spawn_workers(main_func: Callable[[], object], cluster: Cluster, device: str) -> None:
    local_size, dist_url = cluster.num_processes_per_machine, cluster.dist_url
    if device.startswith("cuda"):
        if local_size > torch.cuda.device_count():
            raise ConfigError(f"--num-gpus is {local_size}, but this machine has {torch.cuda.device_count()}")
        engine.launch(main_func, local_size, cluster.num_machines, cluster.machine_rank, dist_url)
        return
    if dist_url == "auto":
        with socket.create_server(("127.0.0.1", 0)) as server:
            dist_url = f"tcp://127.0.0.1:{server.getsockname()[1]}"
    multiprocessing.spawn(_run_cpu_worker, (cluster, dist_url, main_func), local_size)


def launch(main_func: Callable[[], T], cluster: Cluster, device: str) -> T | None:
    """Call a function in each of this machine's processes.

    Args:
        main_func: the function, which must be picklable if there are several processes.
        cluster: the processes. With a world size of 1, `main_func` runs in the calling process.
        device: MODEL.DEVICE, which selects the backend.

    Returns:
        The result of `main_func` if it ran in the calling process, otherwise None.

    Raises:
        ConfigError: if the machine has too few GPUs.
        TrainingError: if a worker fails, or the process group cannot be initialized.
    """
    if cluster.world_size == 1:
        return main_func()
    try:
        _spawn_workers(partial(_run_and_report_errors, main_func), cluster, device)
    except multiprocessing.ProcessExitedException as error:
        raise TrainingError(f"a worker failed: {error}") from error
    except multiprocessing.ProcessRaisedException as error:
        cause = str(error).strip().splitlines()[-1]
        raise TrainingError(f"cannot initialize the process group at --dist-url {cluster.dist_url}: {cause}") from error
    return None
