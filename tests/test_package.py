"""The command line with dependencies missing."""

import subprocess
import sys

from PIL import Image


def run_cli_without_modules(modules, *arguments):
    script = f"import sys; sys.modules.update(dict.fromkeys({modules})); from kcpnet.cli import main; sys.exit(main())"
    return subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True)


def test_help_imports_neither_pytorch_nor_numpy():
    assert "detect" in run_cli_without_modules(["torch", "numpy"], "--help").stdout


def test_defog_does_not_import_pytorch(tmp_path):
    Image.new("RGB", (40, 30), "gray").save(tmp_path / "a.png")
    assert run_cli_without_modules(["torch"], "defog", tmp_path / "a.png", "--out", tmp_path).returncode == 0


def test_missing_detectron2_is_reported_in_one_line(tmp_path):
    process = run_cli_without_modules(["detectron2"], "detect", "a.png", "--runtime", "pytorch", "--out", tmp_path)
    assert process.returncode == 1 and len(process.stderr.splitlines()) == 1 and "conda install" in process.stderr


def test_env_describes_broken_installation():
    components = dict(
        line.split(maxsplit=1) for line in run_cli_without_modules(["detectron2"], "env").stdout.splitlines()
    )
    assert (
        components["detectron2"].startswith("unavailable")
        and "portable" in components["kernel"]
        and "2." in components["torch"]
    )
