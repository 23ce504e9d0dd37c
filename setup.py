"""Declares the dependencies and builds the native extension. All other metadata is in pyproject.toml.

The CUDA backend is built if nvcc is available. KCPNET_CUDA=1 requires it, and KCPNET_CUDA=0 disables it.
"""

import importlib.util
import os
import re
import shutil
import site
import subprocess
import sys
from importlib.machinery import PathFinder
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

# Detectron2 is not on PyPI, so it is installed first; see docs/install.md.
DEPENDENCIES = [
    "av>=17",
    "duckdb>=1.5",
    "filelock",
    "jinja2",
    "lxml",
    "matplotlib",
    "numpy",
    "onnx",
    "onnxruntime",
    "onnxscript",
    "pillow>=10.1",
    "platformdirs",
    "pyais>=3",
    "pycocotools",
    "pyogrio",
    "pystac-client>=0.9",
    "pyyaml",
    "rasterio>=1.4",
    "safetensors",
    "scikit-image",
    "scipy",
    "shapely>=2",
    "tabulate",
    "tensorboard",
    "timm>=1.0.27",  # Reads MODEL.TIMM.WEIGHTS with `weights_only`.
    "torch>=2.10",  # Before it, a crafted checkpoint could get past `weights_only` (CVE-2026-24747).
    "torchvision",
    "tqdm",
    "urllib3>=2.2",
    "zstandard",
]
# Compute capabilities from Turing to Blackwell. Those that nvcc does not support are omitted.
DEFAULT_ARCHITECTURES = {75, 80, 86, 89, 90, 100, 120}
# The architecture names that TORCH_CUDA_ARCH_LIST may contain.
NAMED_ARCHITECTURES = {
    "Volta": "7.0",
    "Turing": "7.5",
    "Ampere": "8.0 8.6",
    "Ada": "8.9",
    "Hopper": "9.0",
    "Blackwell": "10.0 12.0",
}
# Apple's compiler does not support OpenMP, so the CPU backend is single-threaded on macOS.
OPENMP_FLAGS = [] if sys.platform == "darwin" else ["-fopenmp"]
# Both compilers disable fused multiply-add contraction, so that all backends round identically.
CXX_FLAGS = ["-std=c++17", "-O3", "-g0", "-fvisibility=hidden", "-ffp-contract=off", "-fno-math-errno", "-fno-wrapv"]
NVCC_FLAGS = ["-std=c++17", "-O3", "--fmad=false", "-lineinfo", "--threads=0", "-Xcompiler=-fPIC,-fvisibility=hidden"]


def get_opencv_requirements() -> list[str]:
    """Return a requirement for OpenCV only if the target environment is known not to have it.

    The four OpenCV distributions overwrite each other's files, so a second one must not be installed. Only a build by
    pip can inspect the target environment. A wheel built by another tool does not require OpenCV.
    """
    can_inspect_target = "PIP_BUILD_TRACKER" in os.environ and "pip-build-env" not in sys.prefix
    directories = site.getsitepackages() + ([site.getusersitepackages()] if site.ENABLE_USER_SITE else [])
    is_installed = PathFinder.find_spec("cv2", directories) is not None
    return ["opencv-python-headless"] if can_inspect_target and not is_installed else []


def find_pybind11_include_directory() -> str:
    """Return the directory of the pybind11 headers. An offline build without pybind11 uses the copy in PyTorch."""
    spec = importlib.util.find_spec("pybind11") or importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        sys.exit("Building kcpnet requires pybind11: pip install pybind11")
    return str(Path(spec.origin).parent / "include")


def find_nvcc() -> str | None:
    """Return the path of nvcc, or None if the CUDA backend is not to be built."""
    if os.environ.get("KCPNET_CUDA") == "0":
        return None
    candidates = ["nvcc", "/usr/local/cuda/bin/nvcc"]
    if cuda_home := os.environ.get("CUDA_HOME"):
        candidates.insert(0, f"{cuda_home}/bin/nvcc")
    for candidate in candidates:
        if nvcc := shutil.which(candidate):
            return nvcc
    if os.environ.get("KCPNET_CUDA") == "1":
        sys.exit("KCPNET_CUDA=1, but nvcc is neither on PATH nor under CUDA_HOME")
    return None


def select_cuda_architectures(nvcc: str) -> list[int]:
    """Return the sorted compute capabilities to build, such as 86 for sm_86.

    They are those in TORCH_CUDA_ARCH_LIST if it is set, or else the defaults and the newest that `nvcc` supports.
    """
    if requested := os.environ.get("TORCH_CUDA_ARCH_LIST"):
        for name, versions in NAMED_ARCHITECTURES.items():
            requested = requested.replace(name, versions)
        architectures = {int(major + minor) for major, minor in re.findall(r"(\d+)\.(\d)", requested)}
        if not architectures:
            sys.exit(f'TORCH_CUDA_ARCH_LIST must have the form "8.0;9.0+PTX", not "{requested}"')
        return sorted(architectures)
    supported = set(map(int, re.findall(r"\d+", subprocess.check_output([nvcc, "--list-gpu-arch"], text=True))))
    return sorted(supported & {*DEFAULT_ARCHITECTURES, max(supported)})


def find_cuda_library_directories(nvcc: str) -> list[str]:
    """Parse the library directories from a dry run, since `nvcc` may be a wrapper script outside the toolkit."""
    commands = subprocess.run([nvcc, "--dryrun", "probe.cu"], capture_output=True, text=True, check=True).stderr
    directories = dict.fromkeys(re.findall(r'"-L([^"]+)"', commands))
    return [directory for directory in directories if not directory.endswith("stubs")]


class BuildExtension(build_ext):
    """Builds the extension without linking PyTorch, with the CUDA backend if nvcc is available."""

    def build_extension(self, extension: Extension) -> None:
        """Compile and link `extension`."""
        self.force = True  # The result depends on environment variables, which a timestamp check does not cover.
        extension.include_dirs.append(find_pybind11_include_directory())
        if nvcc := find_nvcc():
            self._add_cuda_backend(extension, nvcc)
        super().build_extension(extension)

    def _add_cuda_backend(self, extension: Extension, nvcc: str) -> None:
        """Compile the CUDA source, and add its object file and the static CUDA runtime to `extension`."""
        architectures = select_cuda_architectures(nvcc)
        gencode_flags = [f"-gencode=arch=compute_{number},code=sm_{number}" for number in architectures]
        # PTX for the newest architecture lets the driver compile the kernels for later GPUs.
        gencode_flags.append(f"-gencode=arch=compute_{architectures[-1]},code=compute_{architectures[-1]}")
        object_path = Path(self.build_temp, "cuda_operators.o")
        object_path.parent.mkdir(parents=True, exist_ok=True)
        command = [nvcc, *NVCC_FLAGS, *gencode_flags, "-c", "csrc/cuda/operators.cu", "-o", str(object_path)]
        subprocess.run(command, check=True)
        extension.extra_objects.append(str(object_path))
        extension.library_dirs += find_cuda_library_directories(nvcc)
        extension.libraries += ["cudart_static", "dl", "rt", "pthread"]
        architecture_names = " ".join(f"sm_{number}" for number in architectures)
        extension.define_macros.append(("KCPNET_CUDA_ARCHITECTURES", f'"{architecture_names}"'))


setup(
    install_requires=[*DEPENDENCIES, *get_opencv_requirements()],
    ext_modules=[
        Extension(
            "kcpnet._C",
            ["csrc/binding.cpp", "csrc/cpu/rotated_boxes.cpp", "csrc/cpu/visual_features.cpp"],
            language="c++",
            extra_compile_args=[*CXX_FLAGS, *OPENMP_FLAGS],
            extra_link_args=OPENMP_FLAGS,
        )
    ],
    cmdclass={"build_ext": BuildExtension},
)
