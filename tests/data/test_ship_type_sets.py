"""Tests of tools/ship_type_sets.py."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import cv2
import numpy as np
from conftest import ROOT
from PIL import Image

from kcpnet.data import Dataset, Sample, load_dataset
from kcpnet.structures import Annotations

ship_type_sets = SimpleNamespace(**runpy.run_path(str(ROOT / "tools/ship_type_sets.py")))


def make_image(seed):
    """Return a uint8 (96, 128, 3) random texture without dark pixels."""
    return cv2.resize(np.random.default_rng(seed).integers(80, 256, (24, 32, 3), np.uint8), (128, 96))


def test_source_classes_are_mapped_and_unlabeled_images_are_skipped():
    def make_sample(classes):
        boxes = np.float32([[index, 0, 10, 10] for index in classes]).reshape(-1, 4)
        return Sample(Path("a.jpg"), 16, 16, Annotations(boxes, np.array(classes, np.int64)), read=None)

    splits = {"train": [make_sample([0, 1, 2])], "val": [make_sample([])], "test": [make_sample([1])]}
    ships, buoy = ship_type_sets.iter_types_of_ships(Dataset(Path(), ["bulk_carrier", "buoy", "tug"], splits))
    assert (ships.class_names, ships.boxes[:, 0].tolist()) == (["Cargo", "Other"], [0, 2])
    assert (buoy.split, buoy.class_names, len(buoy.boxes)) == ("test", [], 0)


def test_write_dataset_crops_letterbox_and_removes_flipped_duplicate(tmp_path):
    def write_photograph(source, split, image, is_equalized=False):
        path = tmp_path / f"{source}-{split}.jpg"
        Image.fromarray(image).save(path, quality=95)
        return ship_type_sets.Photograph(source, split, path, np.array([[32.0, 40, 96, 88]]), ["Yacht"], is_equalized)

    photographs = [
        write_photograph("letterboxed", "train", np.pad(make_image(0), ((16, 16), (0, 0), (0, 0))), is_equalized=True),
        write_photograph("duplicate", "train", make_image(1)[:, ::-1]),
        write_photograph("ships5", "test", make_image(1)),
        write_photograph("ships5", "val", make_image(2)),
        write_photograph("untyped", "test", make_image(3)),
    ]
    ship_type_sets.write_dataset(photographs, tmp_path / "out")
    dataset = load_dataset(tmp_path / "out")
    (train_sample,), (test_sample,) = dataset.get_samples("train"), dataset.get_samples("test")
    assert dataset.class_names == ["Yacht"]
    assert (train_sample.path.name, test_sample.path.name) == ("letterboxed-0000.jpg", "untyped-0004.jpg")
    np.testing.assert_allclose(train_sample.boxes / ship_type_sets.IMAGE_SIZE, [[0.25, 0.25, 0.75, 0.75]], atol=1e-4)
    np.testing.assert_allclose(test_sample.boxes, [[32, 40, 96, 88]], atol=1e-3)
