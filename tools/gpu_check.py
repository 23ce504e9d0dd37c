"""Build the extension, run the GPU tests and benchmarks, and write a Markdown report. It needs no network access.

The exit status is 0 only if every step passed. A skipped step does not count as passed.
The tests run concurrently. The benchmarks follow one at a time, so that each has the GPU to itself.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from enum import Enum
from functools import partial
from pathlib import Path
from xml.etree import ElementTree

import torch

ROOT = Path(__file__).resolve().parents[1]
TOTAL_TIMEOUT_SECONDS = 470
BUILD_TIMEOUT_SECONDS = 180
DEFAULT_TIMEOUT_SECONDS = 150
THREADS_PER_TEST_STEP = 2  # Concurrent steps with one thread per core each would slow each other down.
MAX_OUTPUT_CHARACTERS = 15_000
H100_TARGET_MILLISECONDS = {"ship": 0.1, "mixed": 0.25}

OPERATOR_TEST_FILE = "tests/gpu/test_gpu_operators.py"
SANITIZER_TEST = "test_edge_cases_match_cpu"
# Maps the name of each step to its test functions in OPERATOR_TEST_FILE.
OPERATOR_STEPS = {
    "parity with the CPU": [
        SANITIZER_TEST,
        "test_large_inputs_match_cpu",
        "test_workload_matches_cpu_at_each_bit_depth",
    ],
    "parity with the reference": ["test_features_match_reference", "test_rotated_boxes_match_reference"],
    "determinism": ["test_results_are_deterministic_in_any_roi_order"],
    "non-default stream": ["test_kernels_run_on_current_stream"],
    "CUDA graph capture": ["test_cuda_graph_replays_with_new_rois"],
    "no synchronization": ["test_call_does_not_synchronize"],
}
# Maps the name of each step that needs all dependencies to its test file.
MODEL_STEPS = {
    "fixed-shape and float16 detection": "tests/gpu/test_gpu_detection.py",
    "verifier training, fine-tuning and validation curve": "tests/gpu/test_gpu_training_runs.py",
    "CUDA graph training step": "tests/gpu/test_gpu_training_step.py",
}
PYTEST_COMMAND = [
    *(sys.executable, "-m", "pytest", "--verbose", "--tb=short", "--capture=no"),
    *("-p", "no:cacheprovider"),
    # The warning filters in pyproject.toml import rasterio, which may not be installed.
    *("-o", "filterwarnings="),
]
PYTEST_NO_TESTS_EXIT_CODE = 5


class Status(Enum):
    """The result of a step."""

    PASSED = "passed"
    FAILED = "FAILED"
    SKIPPED = "SKIPPED"


@dataclass
class StepResult:
    """The status, duration and combined stdout and stderr of one step."""

    name: str
    status: Status
    seconds: float
    output: str


def get_pytest_status(exit_code: int | None, junit_path: Path) -> Status:
    """Return the status of a pytest run. It passed only if at least one test ran and none was skipped.

    Args:
        exit_code: the exit code of the process, or None after a timeout.
        junit_path: the JUnit XML report of the run. It does not exist if pytest crashed.
    """
    # pytest exits with PYTEST_NO_TESTS_EXIT_CODE if a whole module is skipped.
    if exit_code not in (0, PYTEST_NO_TESTS_EXIT_CODE) or not junit_path.exists():
        return Status.FAILED
    if ElementTree.parse(junit_path).find(".//skipped") is not None:
        return Status.SKIPPED
    return Status.PASSED if exit_code == 0 else Status.FAILED


class StepRunner:
    """Runs each step in a separate process, so that a crash or a CUDA error cannot affect the other steps.

    The report is rewritten after each step, so it survives if the run is killed. All methods are thread-safe.

    Args:
        library_directory: the directory of the built package, which is prepended to PYTHONPATH.
        report_path: the Markdown file to write.
        machine_description: the line below the title of the report.
    """

    def __init__(self, library_directory: Path, report_path: Path, machine_description: str) -> None:
        self.results: list[StepResult] = []
        self._report_path = report_path
        self._machine_description = machine_description
        self._lock = threading.Lock()
        self._deadline = time.monotonic() + TOTAL_TIMEOUT_SECONDS
        python_path = [str(library_directory), os.environ.get("PYTHONPATH")]
        self._environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(filter(None, python_path)),
            "PYTHONUNBUFFERED": "1",  # Preserves the output of a step that times out.
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
            "HF_HUB_OFFLINE": "1",
        }

    def run_process(
        self, command: Sequence[object], timeout: float = DEFAULT_TIMEOUT_SECONDS, **environment: str
    ) -> tuple[int | None, str]:
        """Run a command in the repository's root directory, without recording a step.

        Args:
            command: the program and its arguments.
            timeout: in seconds. It is reduced to the remaining part of `TOTAL_TIMEOUT_SECONDS`.
            **environment: additional environment variables.

        Returns:
            The exit code, which is None after a timeout, and the combined stdout and stderr.
        """
        timeout = max(min(timeout, self._deadline - time.monotonic()), 0.1)
        try:
            process = subprocess.run(
                list(map(str, command)),
                cwd=ROOT,
                env=self._environment | environment,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                timeout=timeout,
            )
        except subprocess.TimeoutExpired as error:
            return None, f"{(error.stdout or b'').decode(errors='replace')}\nTimed out after {timeout:.0f} s."
        return process.returncode, process.stdout.decode(errors="replace")

    def run_command(
        self, name: str, command: Sequence[object], timeout: float = DEFAULT_TIMEOUT_SECONDS, **environment: str
    ) -> bool:
        """Run a command as the step `name`, and return whether it passed. See `run_process` for the arguments."""
        start = time.monotonic()
        exit_code, output = self.run_process(command, timeout, **environment)
        self.record_step(name, Status.PASSED if exit_code == 0 else Status.FAILED, output, time.monotonic() - start)
        return exit_code == 0

    def run_tests(
        self,
        name: str,
        test_ids: Sequence[str],
        launcher: Sequence[str] = (),
        timeout: float = DEFAULT_TIMEOUT_SECONDS,
        **environment: str,
    ) -> None:
        """Run pytest as the step `name`.

        Args:
            name: the name of the step.
            test_ids: test files or pytest node IDs.
            launcher: the command under which pytest runs, such as compute-sanitizer with its options.
            timeout: in seconds.
            **environment: additional environment variables.
        """
        start = time.monotonic()
        with tempfile.TemporaryDirectory() as temporary_directory:
            junit_path = Path(temporary_directory, "junit.xml")
            command = [*launcher, *PYTEST_COMMAND, f"--junitxml={junit_path}", *test_ids]
            exit_code, output = self.run_process(command, timeout, **environment)
            status = get_pytest_status(exit_code, junit_path)
        self.record_step(name, status, output, time.monotonic() - start)

    def record_step(self, name: str, status: Status, output: str, seconds: float = 0) -> None:
        """Store and print the result of a step, and update the report."""
        with self._lock:
            self.results.append(StepResult(name, status, seconds, output.strip()[-MAX_OUTPUT_CHARACTERS:]))
            print(f"{name}: {status.value} ({seconds:.0f} s)", flush=True)
            self._write_report("incomplete")

    def finalize_report(self) -> bool:
        """Write the overall result to the report, and return whether every step passed."""
        has_passed = all(result.status is Status.PASSED for result in self.results)
        self._write_report("passed" if has_passed else "NOT PASSED")
        return has_passed

    def _write_report(self, overall_result: str) -> None:
        lines = ["# GPU check", "", self._machine_description, "", f"Result: {overall_result}", ""]
        lines += ["| step | result | seconds |", "|---|---|---|"]
        lines += [f"| {result.name} | {result.status.value} | {result.seconds:.0f} |" for result in self.results]
        lines += [f"\n## {result.name}\n\n```\n{result.output}\n```" for result in self.results if result.output]
        self._report_path.write_text("\n".join(lines) + "\n", encoding="utf-8")


def run_concurrently(steps: Sequence[Callable[[], object]], worker_count: int) -> None:
    """Start the steps in order, at most `worker_count` at a time, and wait for all. Their exceptions propagate."""
    with ThreadPoolExecutor(worker_count) as executor:
        list(executor.map(lambda step: step(), steps))


def run_test_steps(runner: StepRunner, bench_command: list[object]) -> None:
    """Run all untimed steps. Those of the model start first, since they cover the code that changes most often."""
    environment = {"OMP_NUM_THREADS": str(THREADS_PER_TEST_STEP)}
    run_tests = partial(runner.run_tests, launcher=(), timeout=DEFAULT_TIMEOUT_SECONDS, **environment)
    run_command = partial(runner.run_command, timeout=DEFAULT_TIMEOUT_SECONDS, **environment)
    steps: list[Callable[[], object]] = [partial(run_tests, name, [path]) for name, path in MODEL_STEPS.items()]
    float16_overrides = ["SOLVER.AMP.DTYPE", "float16"]
    steps.append(partial(run_command, "trace in float16", [*bench_command, "--mode", "trace", *float16_overrides]))
    steps += [partial(run_sanitizer_step, runner, tool) for tool in ("racecheck", "memcheck")]
    for name, test_names in OPERATOR_STEPS.items():
        steps.append(partial(run_tests, name, [f"{OPERATOR_TEST_FILE}::{test_name}" for test_name in test_names]))
    run_concurrently(steps, os.cpu_count() or 1)


def run_operator_benchmark(runner: StepRunner, bench_command: list[object], output_directory: Path) -> None:
    """Time both operators on the standard workloads. This needs neither Detectron2 nor rasterio."""
    options = ["--sweep", "workload", "--sweep", "hulls", "--seconds", "0.05"]
    if not runner.run_command("operator benchmark", [*bench_command, *options]):
        return
    lines = []
    for row in json.loads((output_directory / "bench.json").read_text())["rows"]:
        if (row["sweep"], row["backend"]) == ("workload", "cuda"):
            milliseconds = row["us_per_roi"] * row["rois"] / 1000
            lines.append(f"{row['case']}: {milliseconds:.3f} ms (H100 target: {H100_TARGET_MILLISECONDS[row['case']]})")
    # The targets are informational. The step fails only if the benchmark did not run the CUDA backend.
    runner.record_step(
        "CUDA timing of 16 images × 256 RoIs", Status.PASSED if lines else Status.FAILED, "\n".join(lines)
    )


def run_model_benchmarks(runner: StepRunner, bench_command: list[object]) -> None:
    """Time detection and the training steps, or skip them if a dependency is missing."""
    _, import_output = runner.run_process([sys.executable, "-c", "import kcpnet.engine"])
    if "ModuleNotFoundError" in import_output:
        runner.record_step("training and detection benchmarks", Status.SKIPPED, import_output.splitlines()[-1])
        return
    runner.run_command("detection benchmark", [*bench_command, "--mode", "detect"])
    step_command = [*bench_command, "--mode", "step"]
    batch_overrides = ["SOLVER.AMP.ENABLED", "True", "SOLVER.IMS_PER_BATCH", "8"]
    runner.run_command(
        "training step benchmark of kcpnet_r50 with 8 images",
        [*step_command, "--config-file", "kcpnet_r50", "--steps", "20", *batch_overrides],
    )
    runner.run_command("training step benchmark", step_command)


def run_sanitizer_step(runner: StepRunner, tool: str) -> None:
    """Run the edge-case test under the compute-sanitizer tool `tool`."""
    cuda_home = os.environ.get("CUDA_HOME", "/usr/local/cuda")
    sanitizer = shutil.which("compute-sanitizer") or shutil.which(f"{cuda_home}/bin/compute-sanitizer")
    if sanitizer is None:
        runner.record_step(tool, Status.SKIPPED, "compute-sanitizer is neither on PATH nor under CUDA_HOME.")
        return
    runner.run_tests(
        tool,
        [f"{OPERATOR_TEST_FILE}::{SANITIZER_TEST}"],
        launcher=[sanitizer, "--tool", tool, "--error-exitcode", "1", "--kernel-name", "kns=kcpnet"],
        OMP_NUM_THREADS=str(THREADS_PER_TEST_STEP),
        # PyTorch's caching allocator would hide an out-of-bounds access inside one of its large blocks.
        PYTORCH_NO_CUDA_MEMORY_CACHING="1",
    )


def main() -> int:
    """Run all steps, and return the exit status."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="the dataset for the benchmarks (default: generated scenes)")
    parser.add_argument(
        "--out", type=Path, default=ROOT / "out" / "gpu-check", help="the output directory (default: %(default)s)"
    )
    args = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit(f"gpu-check needs a GPU, but CUDA is not available to PyTorch {torch.__version__} in {sys.executable}")

    output_directory = args.out.resolve()
    output_directory.mkdir(parents=True, exist_ok=True)
    report_path = output_directory / "report.md"
    library_directory = ROOT / "build" / "gpu-check"
    capability = "{}.{}".format(*torch.cuda.get_device_capability())
    machine_description = (
        f"{torch.cuda.get_device_name()}, compute capability {capability}, PyTorch {torch.__version__}"
    )
    runner = StepRunner(library_directory, report_path, machine_description)

    build_command = [sys.executable, "setup.py", "-q", "build", "--force", "--build-lib", library_directory]
    bench_command: list[object] = [sys.executable, "-m", "kcpnet", "bench", "--out", output_directory]
    if args.data:
        bench_command += ["--data", args.data.resolve()]
    if runner.run_command(
        "build", build_command, BUILD_TIMEOUT_SECONDS, KCPNET_CUDA="1", TORCH_CUDA_ARCH_LIST=capability
    ):
        run_test_steps(runner, bench_command)
        run_model_benchmarks(runner, bench_command)
        run_operator_benchmark(runner, bench_command, output_directory)

    has_passed = runner.finalize_report()
    print(f"Report: {report_path}")
    return 0 if has_passed else 1


if __name__ == "__main__":
    sys.exit(main())
