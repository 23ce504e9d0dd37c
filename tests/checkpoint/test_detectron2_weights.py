"""Tests of loading the .pkl files of Detectron2's model zoo."""

import os
import pickle
import re
from collections import OrderedDict

import numpy as np
import pytest
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.engine import DefaultPredictor
from tiny import build_seeded_model, make_config
from torch import nn

from kcpnet.checkpoint.detectron2_weights import load_detectron2_weights
from kcpnet.errors import ModelError


@pytest.mark.parametrize("protocol", [0, 2, 4, 5])
@pytest.mark.parametrize("file_format", ["detectron2", "caffe2"])
def test_load_supports_both_formats_and_all_protocols(tmp_path, protocol, file_format):
    weight = np.asfortranarray(np.arange(6, dtype=">f4").reshape(2, 3))
    if file_format == "detectron2":
        checkpoint = {"model": OrderedDict({"head.weight": weight}), "__author__": "someone", "lr": np.float32(0.1)}
    else:
        checkpoint = {"blobs": {"head_w": weight, "head_w_momentum": weight + 1}}
    (tmp_path / "zoo.pkl").write_bytes(pickle.dumps(checkpoint, protocol))
    model = nn.ModuleDict({"head": nn.Linear(3, 2, bias=False)})
    load_detectron2_weights(model, str(tmp_path / "zoo.pkl"))
    assert model["head"].weight.tolist() == [[0, 1, 2], [3, 4, 5]]


@pytest.mark.parametrize("is_in_array", [False, True])
def test_load_does_not_execute_pickled_code(tmp_path, is_in_array):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "executed"),)

    entry = np.array([Payload()]) if is_in_array else Payload()
    (tmp_path / "zoo.pkl").write_bytes(pickle.dumps({"model": {"weight": entry}, "__author__": "someone"}))
    with pytest.raises(ModelError, match=re.escape("array of object" if is_in_array else "posix.mkdir")):
        load_detectron2_weights(nn.Linear(1, 1), str(tmp_path / "zoo.pkl"))
    assert not (tmp_path / "executed").exists()


@pytest.mark.parametrize("head_weights", [{}, {"proposal_generator.rpn_head.objectness_logits.bias": np.zeros(3, "f")}])
def test_load_rejects_weights_that_match_no_backbone_parameter(tmp_path, head_weights):
    state_dict = {"backbone.bottom_up.stem.conv1.weight": np.ones((64, 3, 7, 7), "f")} | head_weights
    path = tmp_path / "zoo.pkl"
    path.write_bytes(pickle.dumps({"model": state_dict, "__author__": "someone"}))
    with pytest.raises(ModelError, match=r"no tensor of MODEL\.WEIGHTS .* fits"):
        load_detectron2_weights(build_seeded_model(make_config("kcpnet_nano")), str(path))
    with pytest.raises(ModelError, match=r"no tensor of MODEL\.WEIGHTS .* fits"):
        DefaultPredictor(make_config("kcpnet_nano", "MODEL.WEIGHTS", str(path)))
    DetectionCheckpointer(nn.Linear(1, 1)).load(str(path))  # A model without KCPNet components is not checked.
