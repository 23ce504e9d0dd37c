"""Tests of the step logic of tools/gpu_check.py. They do not need a GPU."""

import importlib.util
import re
import subprocess
import sys
import threading

import pytest
import torch
from conftest import ROOT

SCRIPT_PATH = ROOT / "tools" / "gpu_check.py"
spec = importlib.util.spec_from_file_location("gpu_check", SCRIPT_PATH)
gpu_check = importlib.util.module_from_spec(spec)
spec.loader.exec_module(gpu_check)
Status = gpu_check.Status

PASSING_TEST = "def test_passing(): pass\n"
FAILING_TEST = "def test_failing(): assert False\n"
SKIPPED_TEST = "def test_skipped(): pytest.skip()\n"


@pytest.fixture
def report_path(tmp_path):
    return tmp_path / "report.md"


@pytest.fixture
def runner(tmp_path, report_path):
    """A `StepRunner` whose library directory is `tmp_path`."""
    return gpu_check.StepRunner(tmp_path, report_path, "test machine")


def get_statuses(runner):
    return [result.status for result in runner.results]


@pytest.mark.parametrize(
    ("source", "expected_status"),
    [
        pytest.param(PASSING_TEST, Status.PASSED, id="passed"),
        pytest.param(PASSING_TEST + SKIPPED_TEST, Status.SKIPPED, id="test_skipped"),
        pytest.param("pytest.importorskip('missing_module')\n" + PASSING_TEST, Status.SKIPPED, id="module_skipped"),
        pytest.param(FAILING_TEST + SKIPPED_TEST, Status.FAILED, id="failed_and_skipped"),
        pytest.param("import missing_module\n", Status.FAILED, id="collection_error"),
        pytest.param("", Status.FAILED, id="no_tests"),
        pytest.param("def test_exit(): os._exit(0)\n", Status.FAILED, id="no_junit_report"),
    ],
)
def test_pytest_step_passes_only_if_all_tests_pass(runner, tmp_path, source, expected_status):
    test_path = tmp_path / "test_example.py"
    test_path.write_text(f"import os, pytest\n{source}")
    runner.run_tests("example", [str(test_path)])
    assert get_statuses(runner) == [expected_status]
    assert runner.finalize_report() == (expected_status is Status.PASSED)


def test_launcher_error_fails_step_with_passing_tests(runner, tmp_path):
    test_path = tmp_path / "test_example.py"
    test_path.write_text(PASSING_TEST)
    runner.run_tests("memcheck", [str(test_path)], launcher=["sh", "-c", '"$@"; exit 1', "sh"])
    assert "1 passed" in runner.results[0].output
    assert get_statuses(runner) == [Status.FAILED]


def test_report_is_written_after_each_step(runner, report_path):
    assert runner.run_command("first", [sys.executable, "-c", "print('first output')"])
    report = report_path.read_text()
    assert "Result: incomplete" in report
    assert "| first | passed |" in report
    assert "first output" in report

    assert not runner.run_command("second", [sys.executable, "-c", "raise SystemExit(3)"])
    assert "| second | FAILED |" in report_path.read_text()

    assert not runner.finalize_report()
    assert "Result: NOT PASSED" in report_path.read_text()


def test_timeout_fails_step_and_keeps_output(runner):
    assert not runner.run_command("slow", ["sh", "-c", "echo started; exec sleep 60"], timeout=1)
    assert runner.results[0].output.split() == ["started", "Timed", "out", "after", "1", "s."]


def test_missing_sanitizer_does_not_pass(runner, report_path, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    gpu_check.run_sanitizer_step(runner, "memcheck")
    assert get_statuses(runner) == [Status.SKIPPED]
    assert not runner.finalize_report()
    assert "| memcheck | SKIPPED |" in report_path.read_text()


def test_missing_model_dependency_does_not_pass(runner, tmp_path):
    (tmp_path / "kcpnet").mkdir()
    (tmp_path / "kcpnet" / "__init__.py").write_text("import missing_module\n")
    gpu_check.run_model_benchmarks(runner, bench_command=[])
    assert get_statuses(runner) == [Status.SKIPPED]
    assert "missing_module" in runner.results[0].output
    assert not runner.finalize_report()


def test_untimed_steps_run_concurrently_and_are_all_reported(runner, report_path, monkeypatch):
    step_count = len(gpu_check.MODEL_STEPS) + len(gpu_check.OPERATOR_STEPS) + 3  # The trace and both sanitizers.
    barrier = threading.Barrier(step_count, timeout=30)

    def run_process(*args, **kwargs):
        barrier.wait()
        return 1, "output"

    monkeypatch.setattr(runner, "run_process", run_process)
    monkeypatch.setattr(gpu_check.os, "cpu_count", lambda: step_count)
    monkeypatch.setattr(gpu_check.shutil, "which", lambda name: name)
    gpu_check.run_test_steps(runner, bench_command=[])
    assert report_path.read_text().count("| FAILED |") == step_count


def test_steps_cover_all_gpu_tests():
    test_files = {ROOT / path for path in (gpu_check.OPERATOR_TEST_FILE, *gpu_check.MODEL_STEPS.values())}
    assert test_files == set((ROOT / "tests" / "gpu").glob("test_*.py"))
    test_names = re.findall(r"^def (test_\w+)", (ROOT / gpu_check.OPERATOR_TEST_FILE).read_text(), re.MULTILINE)
    assert {name for names in gpu_check.OPERATOR_STEPS.values() for name in names} == set(test_names)


def test_gpu_tests_are_collected_without_detectron2_and_rasterio(runner, tmp_path):
    # This directory is first on PYTHONPATH, so these modules shadow the installed packages.
    for name in ("detectron2", "rasterio"):
        (tmp_path / f"{name}.py").write_text(f"raise ModuleNotFoundError('not installed', name='{name}')\n")
    exit_code, output = runner.run_process([*gpu_check.PYTEST_COMMAND, "--collect-only", "tests/gpu"])
    assert exit_code == 0, output
    assert gpu_check.SANITIZER_TEST in output


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_script_exits_with_error_without_gpu():
    process = subprocess.run([sys.executable, SCRIPT_PATH], capture_output=True, text=True)
    assert process.returncode == 1
    assert "needs a GPU" in process.stderr
