"""Tests of the values that `kcpnet explain` plots."""

from unittest.mock import Mock

import numpy as np
import torch
from detector_inputs import IMAGE, write_image
from tiny import assert_same_boxes

from kcpnet import Detector
from kcpnet.cli import main
from kcpnet.ops import FEATURE_FAMILIES, visual_features
from kcpnet.results import explain


def compute_texture_error(predicted, target):
    columns = list(FEATURE_FAMILIES["glcm"])
    return (predicted[:, columns].abs().log1p() - target[:, columns].abs().log1p()).abs().mean()


def test_explain_plots_features_and_masks_of_detections(tmp_path, monkeypatch):
    plot_features, plot_heatmaps = Mock(wraps=explain._plot_features), Mock(wraps=explain._plot_heatmaps)
    monkeypatch.setattr(explain, "_plot_features", plot_features)
    monkeypatch.setattr(explain, "_plot_heatmaps", plot_heatmaps)
    image_path, output_directory = write_image(tmp_path), tmp_path / "out"
    assert main(["explain", str(image_path), "--out", str(output_directory)]) == 0
    assert sorted(path.name for path in output_directory.glob("[!.]*")) == ["sea.attention.png", "sea.features-1.png"]

    _, boxes, _, predicted, computed = plot_features.call_args.args
    assert_same_boxes(boxes, Detector()(image_path).pred_boxes.tensor, 0.01)
    images, rois = torch.from_numpy(IMAGE)[None], torch.from_numpy(np.pad(boxes, ((0, 0), (1, 0)))).float()
    torch.testing.assert_close(computed, visual_features(images, rois))
    adjacent_water_features = visual_features(images, rois + torch.tensor([0, 0, 40, 0, 40]))
    assert compute_texture_error(predicted, computed) < compute_texture_error(predicted, adjacent_water_features)

    heatmaps, _, stride = plot_heatmaps.call_args.args
    mask = heatmaps["mask of boxes ×2"].values
    x, y = ((boxes[:, :2] + boxes[:, 2:]) / 2 // stride).astype(int).T
    assert mask[y, x].min() > 0.3
    assert mask.median() < 0.05
