"""Timing and profiling of the training step."""

import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from detectron2.utils.events import EventStorage
from torch.autograd import DeviceType

from ..checkpoint.initial_weights import build_initial_model
from ..engine import Trainer, build_trainer
from ..engine.graph_step import CudaGraphTrainStep
from ..errors import ConfigError
from ..jobs.resolve import ResolvedRun
from ..utils.files import write_output
from .measurement import measure_call_seconds
from .ranges import RANGE_METHODS, annotate_ranges
from .report import ProfileRow

_WARMUP_STEPS = 8
_KERNEL_RUN_SECONDS = 0.2
_TOP_OPERATOR_COUNT = 10


def _run_steps(trainer: Trainer, step_count: int) -> None:
    for _ in range(step_count):
        trainer.run_step()
        trainer.iter += 1
    trainer.log_losses()  # Synchronizes with the device.


@contextmanager
def _create_trainer(run: ResolvedRun, step_count: int, use_cuda_graph: bool) -> Iterator[Trainer]:
    """Yield a trainer with an event storage and named ranges, whose schedule covers the warm-up and `step_count`."""
    cfg, dataset = run.cfg.clone(), run.dataset
    cfg.defrost()
    cfg.SOLVER.MAX_ITER = max(cfg.SOLVER.MAX_ITER, _WARMUP_STEPS + step_count)
    cfg.SOLVER.CUDA_GRAPH = use_cuda_graph
    # The time of a step hardly depends on the weights, so none are downloaded.
    cfg.MODEL.TIMM.PRETRAINED = cfg.MODEL.TIMM.PRETRAINED and bool(cfg.MODEL.TIMM.WEIGHTS)
    model = build_initial_model(cfg, run.weights, dataset.class_names)
    trainer = build_trainer(cfg, model, dataset.get_samples(*cfg.DATASETS.TRAIN), dataset.class_names)
    with EventStorage() as trainer.storage, annotate_ranges(trainer):
        yield trainer


def _record_kernel_arguments(trainer: Trainer, target_generator: Any) -> tuple[Any, ...]:
    """Run one step, and return the arguments of its first call of `target_generator.compute_features`."""
    compute_features = target_generator.compute_features
    calls = []

    def record_call(*arguments: Any) -> torch.Tensor:
        calls.append(arguments)
        return compute_features(*arguments)

    target_generator.compute_features = record_call
    _run_steps(trainer, 1)
    target_generator.compute_features = compute_features
    return calls[0]


def time_steps(run: ResolvedRun, step_count: int) -> dict[str, Any]:
    """Time the training step and, separately, the computation of its feature targets.

    Args:
        run: the config, dataset and initial weights.
        step_count: the number of timed steps after the warm-up.

    Returns:
        The entries of step.json. "step_ms" is the mean time of a step, including "data_ms" of waiting for data.
        "kernel_ms" is the time of the grayscale conversion and the feature kernel for the RoIs of one step.

    Raises:
        ConfigError: the config has no knowledge head.
    """
    if not run.cfg.MODEL.KNOWLEDGE.ENABLED:
        raise ConfigError("MODEL.KNOWLEDGE.ENABLED is False, so the training step does not run the feature kernel")
    with _create_trainer(run, step_count, run.cfg.SOLVER.CUDA_GRAPH) as trainer:
        target_generator: Any = trainer.raw_model.roi_heads.kernel_targets
        arguments = _record_kernel_arguments(trainer, target_generator)
        _run_steps(trainer, _WARMUP_STEPS - 1)
        start = time.perf_counter()
        _run_steps(trainer, step_count)
        step_seconds = (time.perf_counter() - start) / step_count
        data_seconds = trainer.storage.history("data_time").avg(step_count)
    kernel_seconds = measure_call_seconds(
        lambda: target_generator.compute_features(*arguments), torch.get_num_threads(), _KERNEL_RUN_SECONDS
    )
    proposals = arguments[2]
    return {
        "device": run.cfg.MODEL.DEVICE,
        "precision": str(trainer.step.dtype or torch.float32),
        "cuda_graph": isinstance(trainer.step, CudaGraphTrainStep) and trainer.step.use_graph,
        "rois_per_step": len(proposals.boxes),
        "step_ms": 1000 * step_seconds,
        "data_ms": 1000 * float(data_seconds),
        "kernel_ms": 1000 * kernel_seconds,
        "kernel_percent": 100 * kernel_seconds / step_seconds,
    }


def _summarize_profile(profile: torch.profiler.profile, step_count: int) -> list[ProfileRow]:
    """Return the named ranges in the order of a step, followed by the operators with the highest self time."""
    # A range also has an event on the device's timeline, which includes idle time.
    events = {event.key: event for event in profile.key_averages() if event.device_type == DeviceType.CPU}

    def make_row(kind: str, event: Any, host_us: float, device_us: float) -> ProfileRow:
        host_ms, device_ms = (time_us / 1000 / step_count for time_us in (host_us, device_us))
        return ProfileRow(kind, event.key, event.count / step_count, host_ms, device_ms)

    ranges = [events[name] for name in RANGE_METHODS if name in events]
    operators = [event for event in events.values() if event.key.startswith(("aten::", "kcpnet::", "torchvision::"))]
    operators.sort(key=lambda event: (event.self_device_time_total, event.self_cpu_time_total), reverse=True)
    return [make_row("range", event, event.cpu_time_total, event.device_time_total) for event in ranges] + [
        make_row("operator", event, event.self_cpu_time_total, event.self_device_time_total)
        for event in operators[:_TOP_OPERATOR_COUNT]
    ]


def write_trace(run: ResolvedRun, step_count: int, path: Path) -> list[ProfileRow]:
    """Profile training steps with `torch.profiler`, and write a Chrome trace.

    The steps run eagerly, because the replay of a CUDA graph has neither ranges nor operators.

    Args:
        run: the config, dataset and initial weights.
        step_count: the number of profiled steps after the warm-up.
        path: the JSON file to write.

    Returns:
        The times of the named ranges and of the slowest operators.
    """
    # Otherwise autograd would launch the GPU's kernels from another thread, outside the "backward" range.
    single_threaded_autograd = torch.autograd.set_multithreading_enabled(False)
    with single_threaded_autograd, _create_trainer(run, step_count, use_cuda_graph=False) as trainer:
        _run_steps(trainer, _WARMUP_STEPS)
        with torch.profiler.profile(acc_events=True) as profile:
            _run_steps(trainer, step_count)
    with tempfile.TemporaryDirectory() as temporary_directory:
        temporary_path = Path(temporary_directory, "trace.json")
        profile.export_chrome_trace(str(temporary_path))
        write_output(path, temporary_path.read_bytes())
    return _summarize_profile(profile, step_count)
