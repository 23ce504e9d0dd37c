"""Sets the saved results of two benchmark runs side by side."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import ConfigError, wrap_errors

_Timings = Iterator[tuple[str, float]]  # (label, milliseconds) pairs.


def _iter_sweep_timings(results: dict[str, Any]) -> _Timings:
    for row in results["rows"]:
        label = "{sweep}: {case}, {backend}, threads={threads}, RoIs={rois}".format(**row)
        yield label, row["us_per_roi"] * row["rois"] / 1000


def _iter_step_timings(results: dict[str, Any]) -> _Timings:
    for name in ("step", "data", "kernel"):
        yield f"step: {name}", results[f"{name}_ms"]


def _iter_profile_timings(results: dict[str, Any]) -> _Timings:
    for row in results["rows"]:
        yield f"trace: {row['name']}, host", row["host_ms"]
        if row["device_ms"]:
            yield f"trace: {row['name']}, GPU", row["device_ms"]


def _iter_detection_timings(results: dict[str, Any]) -> _Timings:
    for row in results["rows"]:
        yield "detect: {case}, {contestant}".format(**row), row["milliseconds"]


# Maps the name of each mode's result file to its parser.
_PARSERS: dict[str, Callable[[dict[str, Any]], _Timings]] = {
    "bench.json": _iter_sweep_timings,
    "step.json": _iter_step_timings,
    "profile.json": _iter_profile_timings,
    "detect.json": _iter_detection_timings,
}
_SETTING_KEYS = ("data", "config", "device", "precision", "cuda_graph")


class _SavedRun(NamedTuple):
    descriptions: list[str]  # The machine and the settings of each file.
    milliseconds: dict[str, float]


def _select_parser(results: dict[str, Any]) -> Callable[[dict[str, Any]], _Timings]:
    """Identify the mode by the contents of a file, which the user may have renamed."""
    keys = results["rows"][0] if "rows" in results else results
    file_names = {"sweep": "bench.json", "host_ms": "profile.json", "contestant": "detect.json"}
    return _PARSERS[next((name for key, name in file_names.items() if key in keys), "step.json")]


def _read_run(path: Path) -> _SavedRun:
    """Read one result file, or all those in an output directory."""
    paths = [path / name for name in _PARSERS if (path / name).is_file()] if path.is_dir() else [path]
    if not paths:
        raise ConfigError(f"--compare: {path} contains none of {', '.join(_PARSERS)}")
    run = _SavedRun([], {})
    for file_path in paths:
        with wrap_errors(f"--compare: cannot read {file_path} as a result of `kcpnet bench`", ConfigError):
            results = json.loads(file_path.read_bytes())
            run.milliseconds.update((label, float(value)) for label, value in _select_parser(results)(results))
            settings = results["machine"] | {key: results.get(key) for key in _SETTING_KEYS}
        values = ", ".join(f"{key}: {value}" for key, value in settings.items() if value is not None)
        run.descriptions.append(f"{file_path} ({values})")
    return run


def format_comparison(first_path: Path, second_path: Path) -> str:
    """Format the timings of two runs as a table. A timing that only one run has is listed without a speedup.

    Args:
        first_path: a result file or an output directory of `kcpnet bench`.
        second_path: the same for the other run. A speedup above 1 means that this run is faster.

    Raises:
        ConfigError: a path has no readable results, or the runs have no timing in common.
    """
    first, second = _read_run(first_path), _read_run(second_path)
    if first.milliseconds.keys().isdisjoint(second.milliseconds):
        raise ConfigError(f"--compare: {first_path} and {second_path} have no timing in common")
    labels = first.milliseconds | second.milliseconds
    width = max(map(len, labels))
    lines = [f"{name}: {text}" for name, run in (("A", first), ("B", second)) for text in run.descriptions]
    lines.append(f"{'':<{width}}{'A, ms':>12}{'B, ms':>12}{'B speedup':>12}")
    for label in labels:
        first_ms, second_ms = first.milliseconds.get(label), second.milliseconds.get(label)
        cells = ["-" if value is None else f"{value:.3f}" for value in (first_ms, second_ms)]
        cells.append(f"{first_ms / second_ms:.2f}×" if first_ms and second_ms else "-")
        lines.append(f"{label:<{width}}" + "".join(f"{cell:>12}" for cell in cells))
    return "\n".join(lines)
