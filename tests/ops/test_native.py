"""Runs the C++ and CUDA sources under sanitizers. The CUDA kernels run on the host through tests/native/cuda_shim.h."""

import os
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
from conftest import ROOT
from operator_cases import EDGE_CASES, assert_bitwise_equal, make_patterns

from kcpnet.benchmark.cases import assert_features_close, assert_rotated_boxes_close, make_case, make_random_rois
from kcpnet.ops.hull_reference import reference_hulls
from kcpnet.ops.native import CPU_PATHS, ROTATED_BOX_BETA
from kcpnet.ops.reference import reference_features

pytestmark = pytest.mark.skipif(sys.platform != "linux" or not shutil.which("g++"), reason="needs Linux and g++")

SOURCE_DIRECTORY = ROOT / "csrc"
DRIVER_DIRECTORY = ROOT / "tests" / "native"
COMPILE_COMMAND = ["g++", "-std=c++17", "-O1", "-g1", "-ffp-contract=off", "-Wall", "-Wextra", "-Wno-unknown-pragmas"]
KERNEL_COUNT = 6

# The location of each barrier and fence, as "<file name>:<line number>".
BARRIERS = [
    f"{path.name}:{line_number}"
    for path in sorted((SOURCE_DIRECTORY / "cuda").glob("*.cuh"))
    for line_number, line in enumerate(path.read_text().splitlines(), start=1)
    if re.search(r"(__syncthreads|__syncwarp|__threadfence|sync_team)\(\w*\);", line)
]
ROTATED_BOX_BARRIERS = [barrier for barrier in BARRIERS if barrier.startswith("rotated_box_kernel")]
FEATURE_BARRIERS = [barrier for barrier in BARRIERS if barrier not in ROTATED_BOX_BARRIERS]
# The number of RoIs in each case that are too large for one block, and are queued for `kcpnet_team_rois`.
QUEUE_LENGTHS = dict.fromkeys(EDGE_CASES, 0) | {"tall": 2, "wide": 1, "large_context": 5}


@pytest.fixture(scope="module")
def build_driver(tmp_path_factory):
    """A cached function that compiles tests/native/driver.cpp for "cpu" or "cuda", and returns the executable."""
    build_directory = tmp_path_factory.mktemp("native")

    @cache
    def compile_driver(device, sanitizers):
        executable = build_directory / f"{device}-{sanitizers}"
        if device == "cuda":
            shim_object = build_directory / "shim.o"
            subprocess.run([*COMPILE_COMMAND, "-c", DRIVER_DIRECTORY / "cuda_shim.cpp", "-o", shim_object], check=True)
            backend_arguments = ["-DWITH_CUDA_SHIM", shim_object]
        else:
            backend_arguments = ["-fopenmp", *(SOURCE_DIRECTORY / "cpu").glob("*.cpp")]
        flags = [f"-I{SOURCE_DIRECTORY}", f"-fsanitize={sanitizers}", "-fno-sanitize-recover=all"]
        command = [*COMPILE_COMMAND, *flags, DRIVER_DIRECTORY / "driver.cpp", *backend_arguments, "-o", executable]
        subprocess.run(command, check=True)
        return executable

    return compile_driver


@pytest.fixture(scope="module")
def barrier_case():
    """Three RoIs for the team kernel, of which the constant one skips labeling, and one for the block kernel."""
    images = make_patterns(("noise", "flat", "blobs"), 1000, 9, np.random.default_rng(0))
    return make_case(images, [[0, 0, 0, 9, 1000], [1, 0, 0, 3, 1000], [2, 1, 0, 9, 1000], [0, 0, 0, 9, 200]])


def serialize_case(case):
    """Return the driver's input."""
    image_sizes = case.image_sizes
    if image_sizes is None:
        image_sizes = torch.tensor([case.images.shape[1:]] * len(case.images))
    header = np.array([*case.images.shape, len(case.rois)])
    arrays = [header, np.array(case.beta), image_sizes.numpy(), case.rois.numpy(), case.images.numpy()]
    return b"".join(array.tobytes() for array in arrays)


def run_driver(executable, backend, case, operator="features", **environment):
    if operator == "rotated_boxes":
        case = replace(case, beta=ROTATED_BOX_BETA)
    # Older sanitizer runtimes cannot map their shadow memory with high-entropy ASLR.
    can_disable_aslr = subprocess.run(["setarch", "-R", "true"]).returncode == 0
    launcher = ["setarch", "-R"] if can_disable_aslr else []
    return subprocess.run(
        [*launcher, executable, operator, backend],
        input=serialize_case(case),
        capture_output=True,
        env=os.environ | {"TSAN_OPTIONS": "halt_on_error=1 atexit_sleep_ms=0"} | environment,
        timeout=120,
    )


def run_single_team(build_driver, case, **environment):
    """Limit the pool to one slot, so that all blocks form one team, which processes the queued RoIs sequentially."""
    return run_driver(build_driver("cuda", "thread"), "cuda", case, MAX_POOL_SIZE="0", **environment)


def parse_output(process, column_count=84):
    assert process.returncode == 0, process.stderr.decode()
    return torch.frombuffer(bytearray(process.stdout), dtype=torch.float32).view(-1, column_count)


@pytest.mark.parametrize("sanitizers", ["thread", "address,undefined"])
@pytest.mark.parametrize("case_name", EDGE_CASES)
def test_cuda_features_match_reference(build_driver, case_name, sanitizers):
    case = EDGE_CASES[case_name]
    # Without this variable, so few RoIs would skip `kcpnet_small_rois`, as they do in `run_single_team`.
    process = run_driver(build_driver("cuda", sanitizers), "cuda", case, MIN_SMALL_KERNEL_ROIS="0")
    features = parse_output(process)
    assert_features_close(features, case.compute_features(reference_features))
    assert torch.equal(features, case.compute_features())
    assert re.findall(r"queue_length=(\d+)", process.stderr.decode()) == [str(QUEUE_LENGTHS[case_name])]


@pytest.mark.parametrize(
    ("device", "sanitizers"), [("cuda", "thread"), ("cuda", "address,undefined"), ("cpu", "address,undefined")]
)
def test_rotated_boxes_match_reference(build_driver, device, sanitizers):
    for case in EDGE_CASES.values():
        process = run_driver(build_driver(device, sanitizers), device, case, "rotated_boxes")
        rotated_boxes = parse_output(process, column_count=5)
        assert_rotated_boxes_close(rotated_boxes, case.estimate_rotated_boxes(reference_hulls))
        assert_bitwise_equal(rotated_boxes, case.estimate_rotated_boxes())


@pytest.mark.parametrize("sanitizers", ["thread", "address,undefined"])
@pytest.mark.parametrize("small_roi_count", [0, 128], ids=["large_blocks", "small_blocks"])
def test_large_rotated_boxes_match_cpu(build_driver, sanitizers, small_roi_count):
    images = make_patterns(("noise",), 701, 613, np.random.default_rng(0))
    rois = [[0, 0, 0, 613, 701], [0, 90, 70, 480, 500], *[[0, 5, 5, 9, 9]] * small_roi_count]
    case = make_case(images, rois, [[690, 600]])
    process = run_driver(build_driver("cuda", sanitizers), "cuda", case, "rotated_boxes")
    assert_bitwise_equal(parse_output(process, column_count=5), case.estimate_rotated_boxes())


def test_team_reuses_workspace_slot(build_driver, barrier_case):
    process = run_single_team(build_driver, barrier_case)
    assert torch.equal(parse_output(process), barrier_case.compute_features())
    assert "queue_length=3\n" in process.stderr.decode()


@pytest.mark.parametrize("barrier", ROTATED_BOX_BARRIERS)
def test_skipped_rotated_box_barrier_is_detected(build_driver, barrier):
    case = EDGE_CASES["small"]
    process = run_driver(build_driver("cuda", "thread"), "cuda", case, "rotated_boxes", SKIP_BARRIER=barrier)
    if process.returncode:
        assert "WARNING: ThreadSanitizer" in process.stderr.decode()
    else:  # GCC does not instrument the store of a struct that a function returns directly into its destination.
        assert not torch.equal(parse_output(process, column_count=5), case.estimate_rotated_boxes())


@pytest.mark.parametrize("barrier", FEATURE_BARRIERS)
def test_skipped_feature_barrier_is_detected(build_driver, barrier_case, barrier):
    process = run_single_team(build_driver, barrier_case, SKIP_BARRIER=barrier)
    if process.returncode:
        assert re.search("(WARNING|ERROR): ThreadSanitizer|deadlock", process.stderr.decode())
    else:  # A missing barrier between two phases of atomics is not a data race, but it changes the result.
        assert not torch.equal(parse_output(process), barrier_case.compute_features())


@pytest.mark.parametrize("cpu_path", CPU_PATHS)
def test_cpu_features_pass_asan_and_ubsan(build_driver, cpu_path):
    rng = np.random.default_rng(0)
    images = make_patterns(("noise", "faint_noise", "checkerboard"), 90, 130, rng)
    dense_case = make_case(images, make_random_rois(3000, images.shape, 0.5, 130, rng), [[90, 130], [80, 97], [33, 64]])
    for case in [*EDGE_CASES.values(), dense_case]:
        process = run_driver(build_driver("cpu", "address,undefined"), cpu_path, case)
        assert torch.equal(parse_output(process), case.compute_features())


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_kernels_do_not_spill_registers(tmp_path):
    supported = set(map(int, re.findall(r"\d+", subprocess.check_output(["nvcc", "--list-gpu-arch"], text=True))))
    architectures = sorted({75, 80, 86, 89, 90, max(supported)} & supported)
    flags = ["-std=c++17", "-O3", "--fmad=false", "--threads=0", "-Xptxas=-v"]
    flags += [f"-gencode=arch=compute_{number},code=sm_{number}" for number in architectures]
    command = ["nvcc", *flags, "-c", SOURCE_DIRECTORY / "cuda" / "operators.cu", "-o", tmp_path / "operators.o"]
    ptxas_log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    spilled_bytes = re.findall(r"(\d+) bytes spill stores, (\d+) bytes spill loads", ptxas_log)
    assert spilled_bytes == [("0", "0")] * (KERNEL_COUNT * len(architectures)), ptxas_log
