"""Tests of DATASETS.CLASS_ORDER, and of evaluating a model that has more classes than the dataset."""

import numpy as np
import pytest
from PIL import Image

from kcpnet.jobs.request import RunRequest
from kcpnet.jobs.resolve import resolve_evaluation, resolve_training


@pytest.fixture
def dataset_directory(tmp_path):
    """A YOLO dataset with one image per split, whose boxes are a Tanker, a Cargo and a Warship."""
    for seed, split in enumerate(("train", "val")):
        directory = tmp_path / "data" / split
        for name in ("images", "labels"):
            (directory / name).mkdir(parents=True)
        image = np.random.default_rng(seed).integers(0, 256, (96, 96, 3), np.uint8)
        Image.fromarray(image).save(directory / "images" / f"{split}.png")
        rows = [f"{index} 0.5 {0.2 + 0.3 * index:.1f} 0.5 0.2\n" for index in range(3)]
        (directory / "labels" / f"{split}.txt").write_text("".join(rows))
    (tmp_path / "data/data.yaml").write_text("train: train/images\nval: val/images\nnames: [Tanker, Cargo, Warship]")
    return tmp_path / "data"


def test_class_order_skips_absent_classes_and_appends_unlisted_ones(dataset_directory):
    request = RunRequest.read("fog/slim", ["DATASETS.CLASS_ORDER", "['Yacht', 'Warship']"])
    dataset = resolve_training(dataset_directory, request).dataset
    assert dataset.class_names == ["Warship", "Cargo", "Tanker"]
    assert dataset.get_samples("train")[0].classes.tolist() == [2, 1, 0]


def test_evaluation_maps_subset_of_classes_to_model_indices(dataset_directory):
    run = resolve_evaluation(dataset_directory, RunRequest.read(None, ["MODEL.WEIGHTS", "ship_types"]))
    assert run.dataset.class_names == run.weights.class_names
    assert run.dataset.get_samples("val")[0].classes.tolist() == [3, 0, 4]
