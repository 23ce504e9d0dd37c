"""`kcpnet env`.

Each library is imported where it is described, so that the command also works in a broken installation.
"""

import platform
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from importlib import import_module, metadata
from pathlib import Path

_LIBRARIES = ("torch", "torchvision", "detectron2", "timm", "numpy", "cv2", "PIL", "rasterio", "onnxruntime")


def _get_version(module_name: str) -> str:
    return str(import_module(module_name).__version__)


def _describe_extension() -> str:
    native = import_module("kcpnet.ops.native")
    return f"CPU {' '.join(native.CPU_PATHS)}; CUDA {' '.join(native.CUDA_ARCHITECTURES) or 'not built'}"


def _describe_cpu() -> str:
    torch = import_module("torch")
    return f"{platform.machine()}, {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"


def _describe_gpus() -> str:
    torch = import_module("torch")
    devices = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    names = ", ".join(f"{device.name} (sm_{device.major}{device.minor})" for device in devices)
    return f"{names or 'none'}; PyTorch's CUDA is {torch.version.cuda or 'not built'}"


def run_command(args: Namespace) -> None:
    """Print one line for each component of the environment."""
    components: dict[str, Callable[[], str]] = {
        "kcpnet": lambda: f"{metadata.version('kcpnet')} in {Path(__file__).parents[2]}",
        "python": lambda: f"{platform.python_version()} on {platform.platform()}",
        **{name: partial(_get_version, name) for name in _LIBRARIES},
        "kernel": _describe_extension,
        "cpu": _describe_cpu,
        "gpus": _describe_gpus,
    }
    for name, describe in components.items():
        try:
            description = describe()
        except Exception as error:
            description = f"unavailable: {error}"
        print(f"{name:<13}{description}")
