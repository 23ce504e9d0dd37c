"""Verifies and times each backend of the operators, and compares it with the reference implementation."""

import importlib.util
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from ..errors import KCPNetError
from ..ops import FEATURE_FAMILIES, measure_hulls, visual_features
from ..ops.hull_reference import reference_hulls
from ..ops.native import CPU_PATHS, CUDA_ARCHITECTURES, run_feature_kernel
from .cases import OperatorCase, assert_features_close, assert_rotated_boxes_close
from .measurement import measure_call_seconds, measure_peak_bytes
from .workloads import SWEEPS, SceneBatch

# Except in the "workload" sweep, the references and baselines run on at most this many RoIs.
_MAX_REFERENCE_ROIS = 256
_MIN_REFERENCE_RUN_SECONDS = 0.2


@dataclass
class SweepResult:
    """The timing of one backend on one case. The field names are the keys of a row in bench.json.

    Attributes:
        sweep: the key in `SWEEPS`.
        case: the name of the case.
        backend: the name of a CPU code path, a device or a baseline, or "reference".
        threads: the number of CPU threads.
        rois: the number of RoIs per call.
        us_per_roi: the run time in microseconds per RoI.
        vs_reference: the speedup over the reference implementation.
        vs_portable: the speedup over the portable code path on one thread.
        vs_one_thread: the speedup over the same backend on one thread.
        peak_bytes: the peak increase in memory usage during a call.
        family_shares: each feature family's fraction of the run time.
    """

    sweep: str
    case: str
    backend: str
    threads: int
    rois: int
    us_per_roi: float
    vs_reference: float | None = None
    vs_portable: float | None = None
    vs_one_thread: float | None = None
    peak_bytes: int | None = None
    family_shares: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class _FeatureBackend:
    name: str
    device: str
    implementation: Callable[..., Tensor]
    cpu_path: str = CPU_PATHS[0]


def _get_devices() -> list[str]:
    return ["cpu", "cuda"] if CUDA_ARCHITECTURES and torch.cuda.is_available() else ["cpu"]


def _get_feature_backends() -> list[_FeatureBackend]:
    """Return the backends, portable first. The fastest CPU code path and CUDA run through the public operator."""
    fastest_path, *slower_paths = CPU_PATHS
    backends = [
        _FeatureBackend(path, "cpu", partial(run_feature_kernel, cpu_path=path), path)
        for path in reversed(slower_paths)
    ]
    backends.append(_FeatureBackend(fastest_path, "cpu", visual_features))
    if "cuda" in _get_devices():
        backends.append(_FeatureBackend("cuda", "cuda", visual_features))
    return backends


def has_reference() -> bool:
    """Return whether the optional libraries of the feature reference and the baselines are installed."""
    return all(importlib.util.find_spec(name) for name in ("cv2", "scipy", "skimage"))


def _time_python_implementation(function: Callable[[OperatorCase], Tensor], case: OperatorCase) -> tuple[Tensor, float]:
    """Return the result and the seconds per RoI, on one thread like the backends that it is compared with."""
    import cv2  # noqa: PLC0415 (optional dependency)

    cv2.setNumThreads(1)
    function(OperatorCase(case.images, torch.tensor([[0.0, 0, 0, 9, 9]])))  # Warm-up.
    durations: list[float] = []
    while sum(durations) < _MIN_REFERENCE_RUN_SECONDS:
        start = time.perf_counter()
        result = function(case)
        durations.append(time.perf_counter() - start)
    return result, min(durations) / len(case.rois)


@contextmanager
def _report_mismatch(backend_name: str, sweep: str, case_name: str) -> Iterator[None]:
    try:
        yield
    except AssertionError as error:
        raise KCPNetError(
            f"the {backend_name} backend gives incorrect results on {sweep}/{case_name}: {error}"
        ) from error


def _measure_family_fractions(backend: _FeatureBackend, case: OperatorCase, run_seconds: float) -> dict[str, float]:
    """Time each family separately. Families have steps in common, so the fractions are relative to the sum."""
    durations = {}
    for family in FEATURE_FAMILIES:
        implementation = partial(run_feature_kernel, cpu_path=backend.cpu_path, families=[family])
        durations[family] = measure_call_seconds(partial(case.compute_features, implementation), 1, run_seconds / 2)
    return {family: seconds / sum(durations.values()) for family, seconds in durations.items()}


def _get_thread_counts() -> list[int]:
    """Return PyTorch's thread count and the powers of two below it."""
    max_count = torch.get_num_threads()
    return sorted({*(2**exponent for exponent in range(max_count.bit_length())), max_count})


def _benchmark_features(sweep: str, case_name: str, case: OperatorCase, run_seconds: float) -> Iterator[SweepResult]:
    backends, roi_count = _get_feature_backends(), len(case.rois)
    portable_features = case.compute_features(backends[0].implementation)
    expected, reference_seconds = portable_features, None
    if has_reference():
        from ..ops.reference import reference_features  # noqa: PLC0415 (optional dependencies)

        reference_case = case if sweep == "workload" else case.limit_rois(_MAX_REFERENCE_ROIS)
        function = partial(OperatorCase.compute_features, implementation=reference_features)
        expected, reference_seconds = _time_python_implementation(function, reference_case)
    for backend in backends:
        features = case.to(backend.device).compute_features(backend.implementation)
        with _report_mismatch(backend.name, sweep, case_name):
            assert_features_close(features[: len(expected)], expected)
            assert_features_close(features, portable_features)
    if reference_seconds and sweep != "threads":
        yield SweepResult(sweep, case_name, "reference", 1, len(expected), 1e6 * reference_seconds, vs_reference=1.0)

    single_thread_seconds = {}
    for backend in backends:
        device_case = case.to(backend.device)
        call = partial(device_case.compute_features, backend.implementation)
        thread_counts = _get_thread_counts() if sweep == "threads" and backend.device == "cpu" else [1]
        for thread_count in thread_counts:
            seconds = measure_call_seconds(call, thread_count, run_seconds) / roi_count
            result = SweepResult(sweep, case_name, backend.name, thread_count, roi_count, 1e6 * seconds)
            if thread_count == 1:
                single_thread_seconds[backend.name] = seconds
            else:
                result.vs_one_thread = single_thread_seconds[backend.name] / seconds
            result.vs_reference = reference_seconds / seconds if reference_seconds else None
            result.vs_portable = single_thread_seconds["portable"] / seconds
            result.peak_bytes = measure_peak_bytes(call, backend.device)
            if sweep == "workload":
                result.family_shares = _measure_family_fractions(backend, device_case, run_seconds)
            yield result


def _benchmark_rotated_boxes(
    sweep: str, case_name: str, case: OperatorCase, run_seconds: float
) -> Iterator[SweepResult]:
    """Time the operator, its reference and the baselines. The baselines use other methods, so they are not verified."""
    expected, reference_seconds = case.estimate_rotated_boxes(measure_hulls), None
    if has_reference():
        from .rotated_box_baselines import BASELINES  # noqa: PLC0415 (optional dependencies)

        reference_case = case.limit_rois(_MAX_REFERENCE_ROIS)
        timings = {}
        for name, implementation in {"reference": reference_hulls, **BASELINES}.items():
            function = partial(OperatorCase.estimate_rotated_boxes, implementation=implementation)
            timings[name] = _time_python_implementation(function, reference_case)
        expected, reference_seconds = timings["reference"]
        for name, (_, seconds) in timings.items():
            yield SweepResult(sweep, case_name, name, 1, len(expected), 1e6 * seconds, reference_seconds / seconds)
    roi_count = len(case.rois)
    for device in _get_devices():
        call = partial(case.to(device).estimate_rotated_boxes, measure_hulls)
        with _report_mismatch(device, sweep, case_name):
            assert_rotated_boxes_close(call()[: len(expected)], expected)
        seconds = measure_call_seconds(call, 1, run_seconds) / roi_count
        speedup = reference_seconds / seconds if reference_seconds else None
        peak_bytes = measure_peak_bytes(call, device)
        yield SweepResult(sweep, case_name, device, 1, roi_count, 1e6 * seconds, speedup, peak_bytes=peak_bytes)


def _benchmark_bit_depth(sweep: str, case_name: str, case: OperatorCase, run_seconds: float) -> Iterator[SweepResult]:
    """Time the features of images that are uint8, or whose values are 257 times their gray levels."""
    uint8_images = case.images if case.value_range is None else (case.images.float() / 257).byte()
    expected = visual_features(uint8_images, case.rois, case.image_sizes)
    roi_count = len(case.rois)
    for device in _get_devices():
        call = partial(case.to(device).compute_features, visual_features)
        with _report_mismatch(device, sweep, case_name):
            assert_features_close(call(), expected)
        seconds = measure_call_seconds(call, 1, run_seconds) / roi_count
        peak_bytes = measure_peak_bytes(call, device)
        yield SweepResult(sweep, case_name, device, 1, roi_count, 1e6 * seconds, peak_bytes=peak_bytes)


def run_sweeps(sweeps: Iterable[str], scenes: SceneBatch, run_seconds: float) -> Iterator[SweepResult]:
    """Verify and then time every available backend on the cases of each sweep.

    Args:
        sweeps: keys of `SWEEPS`.
        scenes: the images from which the cases are created.
        run_seconds: the minimum duration of each measurement.

    Yields:
        One result per case, backend and thread count.

    Raises:
        KCPNetError: the output of a backend does not match the expected output.
    """
    benchmarks = {"hulls": _benchmark_rotated_boxes, "depth": _benchmark_bit_depth}
    for sweep in sweeps:
        benchmark = benchmarks.get(sweep, _benchmark_features)
        for case_name, case in SWEEPS[sweep](scenes):
            yield from benchmark(sweep, case_name, case, run_seconds)
