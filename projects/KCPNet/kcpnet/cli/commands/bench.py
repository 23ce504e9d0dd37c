"""`kcpnet bench`.

The kernel mode needs only PyTorch, so the other modes import Detectron2 and the imagery readers when they run.
"""

import json
import tempfile
from argparse import Namespace
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path

from ...benchmark import report
from ...benchmark.comparison import format_comparison
from ...benchmark.sweeps import has_reference, run_sweeps
from ...benchmark.workloads import SWEEPS, load_scenes
from ...data.synthesis.demo_scenes import write_demo_dataset
from ...errors import ConfigError
from ...utils.files import write_output
from ..options import get_config_overrides


def _benchmark_kernel(args: Namespace) -> None:
    if unknown_sweeps := set(args.sweep or ()) - set(SWEEPS):
        raise ConfigError(f"unknown sweep {unknown_sweeps.pop()}; expected one of {', '.join(SWEEPS)}")
    if args.opts or not args.seconds > 0:
        raise ConfigError("--mode kernel takes a positive --seconds and no KEY VALUE overrides")
    scenes, machine = load_scenes(args.data, bands=args.bands or ()), report.describe_machine()
    print(", ".join(f"{name}: {value}" for name, value in machine.items()))
    if not has_reference():
        print("scikit-image, SciPy or OpenCV is missing, so the backends are checked only against the portable one.")
    print(report.TABLE_HEADER)
    rows = []
    for row in run_sweeps(args.sweep or SWEEPS, scenes, args.seconds):
        print(report.format_row(row), flush=True)
        rows.append(row)
    results = {"machine": machine, "data": str(args.data or "generated"), "rows": [asdict(row) for row in rows]}
    write_output(args.out / "bench.json", json.dumps(results, indent=1))
    if find_spec("matplotlib"):
        report.plot_results(rows, args.out / "bench.png")


def _benchmark_training(args: Namespace) -> None:
    from ...benchmark.training_step import time_steps, write_trace  # noqa: PLC0415
    from ...jobs.request import RunRequest  # noqa: PLC0415
    from ...jobs.resolve import resolve_training  # noqa: PLC0415

    request = RunRequest.read(args.config_file, get_config_overrides(args))
    with tempfile.TemporaryDirectory() as generated_directory:
        if args.data is None:
            write_demo_dataset(Path(generated_directory), {"train": 32, "val": 1}, size=500)
        run = resolve_training(args.data or generated_directory, request)
        if args.mode == "trace":
            rows = write_trace(run, args.steps or 3, args.out / "trace.json")
            print(report.format_profile(rows))
            results = {"machine": report.describe_machine(), "config": args.config_file, "device": run.cfg.MODEL.DEVICE}
            write_output(args.out / "profile.json", json.dumps(results | {"rows": list(map(asdict, rows))}, indent=1))
            return
        timings = time_steps(run, args.steps or (30 if run.cfg.MODEL.DEVICE == "cpu" else 300))
    print(
        "{device}, {precision}{graph}: a step takes {step_ms:.1f} ms, of which {data_ms:.1f} ms is data loading. "
        "The kernel takes {kernel_ms:.3f} ms, or {kernel_percent:.2f}%, for its {rois_per_step} RoIs.".format(
            graph=", as a CUDA graph" if timings["cuda_graph"] else "", **timings
        )
    )
    results = {"machine": report.describe_machine(), "config": args.config_file, **timings}
    write_output(args.out / "step.json", json.dumps(results, indent=1))


def _benchmark_detection(args: Namespace) -> None:
    from ...benchmark.detection import load_images, time_detection  # noqa: PLC0415
    from ...config.devices import select_device  # noqa: PLC0415

    if args.opts or not 512 <= args.side <= 13_000:
        raise ConfigError("--mode detect takes a --side from 512 to 13,000, and no KEY VALUE overrides")
    if not find_spec("ultralytics"):
        print("Ultralytics is not installed, so Detector is timed without a baseline.")
    device, rows = select_device(args.device), []
    print(f"{'case':<29}{'method':<45}{'ms':>9}{'Mpx/s':>9}{'×baseline':>11}")
    for row in time_detection(args.weights, device, load_images(args.data, args.bands or ()), args.side):
        ratio = f"{row.vs_baseline:>11.2f}" if row.vs_baseline else ""
        speed = f"{row.milliseconds:>9.1f}{row.megapixels_a_second:>9.1f}"
        print(f"{row.case:<29}{row.contestant:<45}{speed}{ratio}", flush=True)
        rows.append(asdict(row))
    results = {
        "machine": report.describe_machine(),
        "device": device,
        "data": str(args.data or "generated"),
        "rows": rows,
    }
    write_output(args.out / "detect.json", json.dumps(results, indent=1))


def run_command(args: Namespace) -> None:
    """Run the benchmark that --mode selects, or compare two saved runs."""
    if args.compare:
        print(format_comparison(*args.compare))
        return
    benchmarks = {
        "kernel": _benchmark_kernel,
        "step": _benchmark_training,
        "trace": _benchmark_training,
        "detect": _benchmark_detection,
    }
    benchmarks[args.mode](args)
    print(f"Results are in {args.out}")
