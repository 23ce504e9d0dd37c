"""The opt-outs that importing the package sets for its dependencies."""

import os
import subprocess
import sys

import pytest

from kcpnet.utils.telemetry import disable_telemetry


def test_import_disables_telemetry_before_loading_dependencies():
    names = ["ORT_DISABLE_TELEMETRY", "HF_HUB_DISABLE_TELEMETRY", "HF_XET_TELEMETRY_ENABLED"]
    script = (
        "import os, sys, kcpnet\n"
        "assert not {'onnxruntime', 'huggingface_hub', 'rasterio'} & set(sys.modules)\n"
        f"assert [os.environ[name] for name in {names}] == ['1', '1', '0']"
    )
    environment = {name: value for name, value in os.environ.items() if name not in names}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)


@pytest.mark.parametrize(
    ("environment", "name", "expected"),
    [
        ({"ORT_DISABLE_TELEMETRY": "0"}, "ORT_DISABLE_TELEMETRY", "0"),
        ({"ORT_DISABLE_TELEMETRY": ""}, "ORT_DISABLE_TELEMETRY", "1"),
        ({"PROJ_NETWORK": "ON"}, "PROJ_NETWORK", "ON"),
        ({"PROJ_NETWORK": "ON", "CONDA_PREFIX": "env"}, "PROJ_NETWORK", "OFF"),
        ({"PROJ_NETWORK": "YES", "CONDA_PREFIX": "env"}, "PROJ_NETWORK", "YES"),
    ],
)
def test_only_values_that_the_user_set_are_kept(monkeypatch, environment, name, expected):
    with monkeypatch.context() as context:
        context.setattr(os, "environ", dict(environment))
        disable_telemetry()
        assert os.environ[name] == expected
