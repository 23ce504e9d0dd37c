"""Fixtures and settings that all tests share."""

import gc
import os
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import settings

from kcpnet.data.synthesis.demo_scenes import write_demo_dataset

ROOT = Path(__file__).parents[1]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


def seed_global_generators():
    """Seed Python, NumPy (which Detectron2's `TrainingSampler` and augmentations use) and PyTorch."""
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)


def pytest_collection_modifyitems(items):
    """Start with the files that have a slow test, so that the workers of `make test` finish at about the same time."""
    slow_paths = {item.path for item in items if item.get_closest_marker("slow")}
    items.sort(key=lambda item: item.path not in slow_paths)


def pytest_collection_finish():
    """Exclude the imported modules from garbage collection, which would traverse all their objects on every pass."""
    gc.freeze()


def pytest_runtest_setup():
    """Seed before fixtures of any scope are set up."""
    seed_global_generators()


def pytest_runtest_call():
    """Seed again, so that a test does not depend on whether it was the first to use a shared fixture."""
    seed_global_generators()


@pytest.fixture(scope="session")
def isdd():
    """The directory of the ISDD dataset."""
    directory = Path(os.environ.get("KCPNET_ISDD", "isdd"))
    if not directory.is_dir():
        pytest.skip("needs ISDD: set KCPNET_ISDD to its directory")
    return directory


@pytest.fixture(scope="session")
def scenes(tmp_path_factory):
    """The directory of a small VOC dataset of generated scenes."""
    directory = tmp_path_factory.mktemp("scenes")
    write_demo_dataset(directory, {"train": 16, "val": 5, "test": 4}, size=128)
    return directory


@pytest.fixture
def pytorch_runtime(monkeypatch):
    """Make the runtime "auto" select PyTorch, because an ONNX export of a new architecture takes 20 to 60 s."""
    monkeypatch.setattr(
        "kcpnet.inference.runtimes.torch_runtime.get_onnx_unsupported_reason", lambda cfg: "the test disables it"
    )


@pytest.fixture
def few_rehearsal_scenes(monkeypatch):
    """Make fine-tuning generate and pseudo-label 3 rehearsal scenes. The default number takes seconds per run."""
    monkeypatch.setattr("kcpnet.engine.retention._REHEARSAL_SCENE_COUNT", 3)


@pytest.fixture
def threads():
    """A function that sets PyTorch's thread count until the test ends."""
    original_count = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(original_count)
