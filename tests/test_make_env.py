"""The commands of `make env`, with a mock nvidia-smi."""

import os
import shutil
import subprocess

import pytest
from conftest import ROOT

pytestmark = pytest.mark.skipif(not shutil.which("make"), reason="needs make")


def dry_run_make_env(directory, driver, *make_arguments):
    """Return the commands that make would run, followed by its warnings."""
    nvidia_smi_script = (
        f"echo '| NVIDIA-SMI 550.54   Driver Version: 550.54   CUDA Version: {driver}  |'" if driver else "exit 9"
    )
    for name, script in {"nvidia-smi": nvidia_smi_script, "micromamba": "exit 1"}.items():
        (directory / name).write_text(f"#!/bin/sh\n{script}\n")
        (directory / name).chmod(0o755)
    environment = {"PATH": f"{directory}:{os.environ['PATH']}"}
    command = ["make", "--dry-run", "env", f"VENV={directory / 'venv'}", *make_arguments]
    process = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, check=True)
    return process.stdout + process.stderr


@pytest.mark.parametrize(("driver", "toolkit"), [("12.0", "12.0"), ("12.4", "12.4"), ("13.2", "13.0")])
def test_cuda_driver_selects_cuda_pytorch_and_compatible_toolkit(tmp_path, driver, toolkit):
    commands = dry_run_make_env(tmp_path, driver)
    assert "environment-cuda.yml" in commands and f"cuda-version<={toolkit}" in commands and "KCPNET_CUDA=1" in commands


@pytest.mark.parametrize(("driver", "make_arguments"), [(None, []), ("11.8", []), ("12.4", ["KCPNET_CUDA=0"])])
def test_cpu_environment_is_selected_without_usable_driver(tmp_path, driver, make_arguments):
    commands = dry_run_make_env(tmp_path, driver, *make_arguments)
    assert "environment.yml" in commands and "cuda-nvcc" not in commands
    assert ("Upgrade the driver" in commands) == (driver == "11.8")


def test_onnxruntime_can_be_imported_before_opencv():
    if not (ROOT / ".venv/.created").exists():
        pytest.skip("needs the CPU environment of `make env`")
    subprocess.run([ROOT / ".venv/bin/python", "-c", "import onnxruntime, cv2"], check=True)
