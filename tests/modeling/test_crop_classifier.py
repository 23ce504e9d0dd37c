"""Tests for the crop classifier and for tools/add_crop_classifier.py."""

import runpy

import numpy as np
import pytest
import torch
from conftest import ROOT
from PIL import Image
from tiny import build_seeded_model, make_config, propose_all_anchors

from kcpnet import Detector
from kcpnet.cli import main
from kcpnet.data import load_dataset
from kcpnet.errors import ModelError
from kcpnet.model_file import ModelFile
from kcpnet.modeling.meta_arch import DetectionNetwork
from kcpnet.modeling.roi_heads import BatchedDetections, CropClassifier

TWO_CLASS_OVERRIDES = ["MODEL.ROI_HEADS.NUM_CLASSES", "2", "INPUT.MIN_SIZE_TEST", "96", "INPUT.FOG_PROB", "0.0"]
BOX = [20.0, 30, 80, 60]


def make_image(class_index, seed):
    """Return a noisy gray image in which `BOX` is red for class 0 and blue for class 1."""
    image = np.random.default_rng(seed).integers(100, 130, (96, 96, 3), dtype=np.uint8)
    image[30:60, 20:80] = [(220, 30, 30), (30, 30, 220)][class_index]
    return image


def make_normalized_batch(classes, first_seed):
    images = np.stack([make_image(class_index, seed) for seed, class_index in enumerate(classes, first_seed)])
    return (torch.tensor(images).permute(0, 3, 1, 2) - 115.0) / 60


def write_yolo_dataset(directory):
    directory.mkdir()
    (directory / "classes.txt").write_text("red\nblue\n")
    for index in range(8):
        split_directory = directory / ("train" if index < 6 else "val")
        split_directory.mkdir(exist_ok=True)
        Image.fromarray(make_image(index % 2, index)).save(split_directory / f"{index}.png")
        (split_directory / f"{index}.txt").write_text(f"{index % 2} {50 / 96} {45 / 96} {60 / 96} {30 / 96}")
    return directory


def test_classifier_rescores_detections_with_one_crop_per_object():
    torch.manual_seed(0)
    classifier = CropClassifier(make_config("ship_types", *TWO_CLASS_OVERRIDES, "MODEL.CROPS.NAME", "test_vit")).eval()
    gt_classes = [0, 1] * 10
    rois = torch.tensor([[index, *BOX] for index in range(len(gt_classes))])
    classifier.fit(classifier.extract_features(make_normalized_batch(gt_classes, 0), rois), torch.tensor(gt_classes))
    crop_counts = []
    classifier.network.register_forward_hook(lambda module, inputs, output: crop_counts.append(len(inputs[0])))

    images = make_normalized_batch([0, 1], 50)
    detections = BatchedDetections.from_axis_aligned(
        image_indices=torch.tensor([0, 1, 0, 1, 1]),
        boxes=torch.tensor([BOX] * 4 + [[0, 0, 9, 9]]),
        scores=torch.tensor([0.8, 0.8, 0.6, 0.6, 0.2]),
        classes=torch.tensor([1, 0, 0, 1, 0]),
    )
    rescored = classifier(images, detections, 0.5)
    assert sorted(zip(rescored.image_indices.tolist(), rescored.classes.tolist(), strict=True)) == [(0, 0), (1, 1)]
    assert crop_counts == [2]
    all_scores = classifier(images, detections, 0.0).scores
    assert len(all_scores) == 5
    assert (all_scores.diff() <= 0).all()
    assert len(classifier(images, detections.select(slice(0)), 0.5).boxes) == 0


def test_tool_output_detects_and_cannot_be_fine_tuned(tmp_path, capsys):
    add_crop_classifier = runpy.run_path(str(ROOT / "tools/add_crop_classifier.py"))["add_crop_classifier"]
    data_directory, model_path = write_yolo_dataset(tmp_path / "data"), tmp_path / "model.safetensors"
    cfg = make_config("ship_types", *TWO_CLASS_OVERRIDES)
    original = ModelFile(cfg, ["blue", "red"], propose_all_anchors(build_seeded_model(cfg)).state_dict())
    extended = add_crop_classifier(original, load_dataset(data_directory), "test_vit")
    torch.testing.assert_close({name: extended.state[name] for name in original.state}, dict(original.state))
    extended.save(model_path, half=True)

    assert len(Detector(model_path, 0.01)(make_image(0, 9))) > 0
    network = DetectionNetwork(ModelFile.load(model_path).build())
    images = network.normalize(torch.tensor(np.stack([make_image(0, 9), make_image(1, 9)])))
    classifier = network.model.roi_heads.crop_classifier
    logits = classifier.linear(classifier.extract_features(images, torch.tensor([[0, *BOX], [1, *BOX]])))
    assert [extended.class_names[index] for index in logits.argmax(dim=1)] == ["red", "blue"]

    with pytest.raises(ModelError, match="no crop classifier yet"):
        add_crop_classifier(extended, load_dataset(data_directory), "test_vit")
    arguments = ["train", "--data", str(data_directory), "--init", str(model_path), "OUTPUT_DIR", str(tmp_path / "out")]
    assert main(arguments) == 1
    assert "add_crop_classifier" in capsys.readouterr().err
