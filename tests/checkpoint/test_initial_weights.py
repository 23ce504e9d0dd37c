"""Tests of fine-tuning a model on other classes than it was trained on."""

import pytest
import torch
from tiny import build_seeded_model, make_config

from kcpnet.checkpoint.initial_weights import build_initial_model
from kcpnet.errors import ModelError
from kcpnet.model_file import ModelFile

CLS_SCORE = "roi_heads.box_predictor.cls_score"
BBOX_PRED = "roi_heads.box_predictor.bbox_pred"


def make_class_config(config_name, class_names, *overrides):
    return make_config(config_name, "MODEL.ROI_HEADS.NUM_CLASSES", str(len(class_names)), *overrides)


def make_model_file(config_name, class_names, *overrides):
    """Return a model whose class layers have weights of at least 1, which random initialization never reaches."""
    cfg = make_class_config(config_name, class_names, *overrides)
    state_dict = build_seeded_model(cfg).state_dict()
    for name, tensor in state_dict.items():
        if name.startswith((CLS_SCORE, BBOX_PRED)):
            tensor.uniform_(1, 2)
    return ModelFile(cfg, class_names, state_dict)


@pytest.mark.parametrize(
    ("class_names", "background_classes", "source_indices"),
    [
        (["tug", "cargo"], ["coast"], [1, 0, 2, 3]),
        (["cargo", "ferry", "tug"], [], [0, None, 1, 2]),
        (["cargo", "tug"], ["cloud", "coast"], [0, 1, 2, None, 3]),
        (["yacht"], [], [None, 2]),
    ],
)
def test_known_classes_and_background_keep_classifier_rows(class_names, background_classes, source_indices):
    weights = make_model_file("kcpnet_nano", ["cargo", "tug"], "MODEL.BACKGROUND_CLASSES", "['coast']")
    cfg = make_class_config("kcpnet_nano", class_names, "MODEL.BACKGROUND_CLASSES", str(background_classes))
    state_dict = build_initial_model(cfg, weights, class_names).state_dict()
    for name in (f"{CLS_SCORE}.weight", f"{CLS_SCORE}.bias"):
        for row, source_index in zip(state_dict[name], source_indices, strict=True):
            if source_index is None:
                assert row.max() < 1
            else:
                assert torch.equal(row, weights.state[name][source_index])
    assert torch.equal(state_dict[f"{BBOX_PRED}.weight"], weights.state[f"{BBOX_PRED}.weight"])


def test_known_classes_keep_class_specific_box_regressors():
    overrides = ["MODEL.ROI_BOX_HEAD.CLS_AGNOSTIC_BBOX_REG", "False"]
    weights = make_model_file("baseline_r18", ["cargo", "tug"], *overrides)
    class_names = ["tug", "yacht", "cargo"]
    model = build_initial_model(make_class_config("baseline_r18", class_names, *overrides), weights, class_names)
    tug, yacht, cargo = model.state_dict()[f"{BBOX_PRED}.weight"].split(4)
    assert torch.equal(torch.cat([cargo, tug]), weights.state[f"{BBOX_PRED}.weight"])
    assert yacht.max() < 1


def test_different_fc_dim_is_rejected_with_new_classes():
    cfg = make_class_config("kcpnet_nano", ["ship", "tug"], "MODEL.ROI_BOX_HEAD.FC_DIM", "24")
    with pytest.raises(ModelError, match="does not fit"):
        build_initial_model(cfg, make_model_file("kcpnet_nano", ["ship"]), ["ship", "tug"])
