"""Formats benchmark results as tables and plots."""

import math
import platform
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from ..utils.files import write_figure
from .sweeps import SweepResult

_ROW_FORMAT = "{:<11}{:<23}{:<12}{:>7}{:>8}{:>12}{:>10}{:>11}{:>12}{:>11}{:>9}  {}"
TABLE_HEADER = _ROW_FORMAT.format(
    "sweep",
    "case",
    "backend",
    "threads",
    "RoIs",
    "µs/RoI",
    "ms/call",
    "×reference",
    "×portable",
    "×1 thread",
    "peak MB",
    "time by family",
)
_MAX_PLOT_COLUMNS = 3
_PLOT_DPI = 110


@dataclass(frozen=True)
class ProfileRow:
    """The mean time per training step of a range or an operator. The field names are the keys in profile.json.

    Attributes:
        kind: "range", whose times include everything that it calls, or "operator", whose times are self times.
        name: the name in the trace.
        calls: the number of calls.
        host_ms: the time on the host.
        device_ms: the time of the kernels that it launches on a GPU.
    """

    kind: str
    name: str
    calls: float
    host_ms: float
    device_ms: float


def describe_machine() -> dict[str, str | int | None]:
    """Return the CPU model, PyTorch's thread count, the GPU model or None, and the PyTorch version."""
    cpuinfo = Path("/proc/cpuinfo")
    cpu_models = re.findall(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else []
    return {
        "cpu": cpu_models[0] if cpu_models else platform.machine(),
        "threads": torch.get_num_threads(),
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else None,
        "torch": str(torch.__version__),
    }


def _format_number(value: float | None, decimals: int) -> str:
    return "" if value is None else f"{value:.{decimals}f}"


def format_row(result: SweepResult) -> str:
    """Format a result as a line of the table whose first line is `TABLE_HEADER`."""
    peak_megabytes = None if result.peak_bytes is None else result.peak_bytes / 1e6
    return _ROW_FORMAT.format(
        result.sweep,
        result.case,
        result.backend,
        result.threads,
        result.rois,
        _format_number(result.us_per_roi, 3),
        _format_number(result.us_per_roi * result.rois / 1000, 3),
        _format_number(result.vs_reference, 1),
        _format_number(result.vs_portable, 2),
        _format_number(result.vs_one_thread, 2),
        _format_number(peak_megabytes, 1),
        " ".join(f"{family} {fraction:.0%}" for family, fraction in result.family_shares.items()),
    ).rstrip()


def format_profile(rows: Sequence[ProfileRow]) -> str:
    """Format a table of the ranges and one of the operators. The first row is the whole step."""
    step, lines = rows[0], []
    for kind, title in (("range", "range"), ("operator", "operator, by self time")):
        device_header = f"{'GPU ms':>10}{'%':>7}" if step.device_ms else ""
        lines += ["", f"{title:<48}{'calls':>7}{'host ms':>10}{'%':>7}{device_header}"]
        for row in (row for row in rows if row.kind == kind):
            line = f"{row.name:<48.47}{row.calls:>7.0f}{row.host_ms:>10.2f}{100 * row.host_ms / step.host_ms:>7.1f}"
            if step.device_ms:
                line += f"{row.device_ms:>10.2f}{100 * row.device_ms / step.device_ms:>7.1f}"
            lines.append(line)
    return "\n".join(lines[1:])


def plot_results(results: Sequence[SweepResult], path: Path) -> None:
    """Plot the time per RoI of each backend, with one subplot per sweep, and save the figure to `path`."""
    from matplotlib.figure import Figure  # noqa: PLC0415 (optional for the operator benchmarks)

    sweeps = list(dict.fromkeys(result.sweep for result in results))
    backends = list(dict.fromkeys(result.backend for result in results))
    column_count = min(len(sweeps), _MAX_PLOT_COLUMNS)
    row_count = math.ceil(len(sweeps) / column_count)
    figure = Figure(figsize=(4.5 * column_count, 4 * row_count), layout="constrained")
    lines_by_backend = {}
    for subplot_index, sweep in enumerate(sweeps, start=1):
        axes = figure.add_subplot(row_count, column_count, subplot_index)
        line_format = "o-" if sweep.endswith(("count", "size")) else "o"
        for color_index, backend in enumerate(backends):
            series = [result for result in results if (result.sweep, result.backend) == (sweep, backend)]
            if not series:
                continue
            labels = [f"{result.case} ×{result.threads}" if sweep == "threads" else result.case for result in series]
            timings = [result.us_per_roi for result in series]
            (lines_by_backend[backend],) = axes.semilogy(labels, timings, line_format, color=f"C{color_index}")
        axes.set(title=sweep.replace("_", " "), ylabel="µs per RoI")
        axes.set_xlim(-0.5, len(axes.get_xticks()) - 0.5)
        for label in axes.get_xticklabels():
            label.set(rotation=30, horizontalalignment="right", rotation_mode="anchor")
        axes.grid(alpha=0.3)
    figure.legend(lines_by_backend.values(), lines_by_backend, loc="outside upper center", ncols=3 * column_count)
    write_figure(path, figure, _PLOT_DPI)
