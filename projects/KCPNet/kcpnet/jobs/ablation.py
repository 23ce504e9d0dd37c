"""Ablation studies: train several designs with several seeds, and compare them on the validation split."""

import json
import os
import statistics
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
import yaml
from tabulate import tabulate
from tqdm import tqdm

from ..config.loading import CONFIG_DIR, load_config
from ..errors import ConfigError, OutputError, TrainingError, wrap_errors
from ..model_file import diff_config
from ..utils.files import write_output
from ..utils.locking import lock_directory
from .workspace import EVALUATION_DIRECTORY

_METRICS = ("AP50", "AP", "F1")
_MAX_STDERR_CHARACTERS = 2000


def load_designs() -> dict[str, dict[str, Any]]:
    """Return the designs of configs/ablation/designs.yaml by name."""
    return yaml.safe_load((CONFIG_DIR / "ablation" / "designs.yaml").read_text(encoding="utf-8"))


def get_design_overrides(design: dict[str, Any]) -> list[str]:
    """Return a design's config values as `[KEY, VALUE, ...]` strings."""
    return [item for key, value in design["set"].items() for item in (key, repr(value))]


def _complete_run(command: list[str], directory: Path, settings: dict[str, Any], thread_count: int) -> dict[str, float]:
    """Return the validation metrics of the run in `directory`, after running `command` if it has none yet."""
    settings_path = directory / "settings.json"
    settings_json = json.dumps(settings, indent=1, sort_keys=True)
    if not settings_path.exists():
        write_output(settings_path, settings_json)
    elif settings_path.read_bytes() != settings_json.encode():
        raise OutputError(f"{directory} holds a run with other data or settings; choose another --out")

    metrics_path = directory / EVALUATION_DIRECTORY / "val" / "metrics.json"
    if not metrics_path.exists():
        process = subprocess.run(
            [*command, "OUTPUT_DIR", repr(str(directory))],
            env=os.environ | {"OMP_NUM_THREADS": str(thread_count), "MKL_NUM_THREADS": str(thread_count)},
            capture_output=True,
            text=True,
            errors="replace",
        )
        if process.returncode:
            raise TrainingError(f"the run in {directory} failed:\n{process.stderr[-_MAX_STDERR_CHARACTERS:]}")
    with wrap_errors(f"{metrics_path} is not a valid metrics file; remove it to evaluate the run again", OutputError):
        metrics = json.loads(metrics_path.read_bytes())
        return {name: float(metrics[name] or 0) for name in _METRICS}


def _format_mean_and_std(values: list[float]) -> str:
    mean = f"{statistics.mean(values):.1f}"
    return f"{mean} ± {statistics.stdev(values):.1f}" if len(values) > 1 else mean


def run_ablation(
    data: Sequence[Path],
    config_file: str,
    overrides: Sequence[str],
    design_names: Sequence[str],
    seed_count: int,
    job_count: int,
    output_directory: Path,
    sensor: str | None = None,
) -> str:
    """Train each design with each seed in a subprocess. Finished runs are skipped, and interrupted runs are resumed.

    Args:
        data: the dataset directories.
        config_file: the config that all designs are based on.
        overrides: `[KEY, VALUE, ...]` strings for all runs. A design's own values take precedence.
        design_names: keys of `load_designs()`.
        seed_count: the number of runs per design, with the seeds 0, 1 and so on.
        job_count: the number of concurrent runs, which divide the CPU threads between them.
        output_directory: receives DESIGN/seedN/ for each run, and results.md.
        sensor: the sensor to assume for imagery whose metadata names none.

    Returns:
        A Markdown table with the mean and standard deviation of each design's validation metrics.
    """
    designs = load_designs()
    if unknown_names := [name for name in design_names if name not in designs]:
        raise ConfigError(f"no design is named {unknown_names[0]}; the designs are {', '.join(designs)}")
    command = [sys.executable, "-m", "kcpnet", "train", "--resume", "--config-file", config_file]
    command += [f"--data={directory}" for directory in data]
    data_settings = {"data": ", ".join(str(directory.resolve()) for directory in data)}
    if sensor:
        command.append(f"--sensor={sensor}")
        data_settings["sensor"] = sensor
    thread_count = max(torch.get_num_threads() // job_count, 1)
    runs = []
    for seed in range(seed_count):
        for name in design_names:
            run_overrides = [*overrides, *get_design_overrides(designs[name])]
            run_overrides += ["SEED", str(seed), "DATASETS.TEST", "['val']"]
            settings = {**data_settings, "config": diff_config(load_config(config_file, run_overrides), {})}
            runs.append(([*command, *run_overrides], output_directory / name / f"seed{seed}", settings, thread_count))
    with lock_directory(output_directory), ThreadPoolExecutor(job_count) as pool:
        results = list(tqdm(pool.map(lambda run: _complete_run(*run), runs), "Runs", len(runs)))

    rows = []
    for index, name in enumerate(design_names):
        design_results = results[index :: len(design_names)]
        cells = [_format_mean_and_std([result[metric] for result in design_results]) for metric in _METRICS]
        rows.append([name, designs[name]["about"], *cells, designs[name].get("paper")])
    headers = ["design", "", "val AP50", "val AP50:95", "val F1", "paper's test AP50"]
    table = tabulate(rows, headers, "pipe", missingval="", disable_numparse=True)
    write_output(output_directory / "results.md", table + "\n")
    return table
