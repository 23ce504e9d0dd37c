"""Tests of locating and loading model files, including ones with invalid metadata."""

import json
import os

import pytest
import safetensors.torch
import torch
from detectron2.layers import ShapeSpec

from kcpnet.checkpoint.header import resolve_model_path
from kcpnet.checkpoint.training_checkpoint import find_last_checkpoint, load_weights
from kcpnet.config.loading import LOCAL_KEYS, load_stored_config
from kcpnet.config.nodes import merge_configs
from kcpnet.errors import ConfigError, ModelError
from kcpnet.model_file import SHIPPED_MODEL, ModelFile
from kcpnet.modeling import build_timm_backbone


def write_model_file(path, config_values, metadata_values):
    """Write the infrared model's metadata, with some config keys and top-level entries replaced."""
    metadata = ModelFile.load("infrared").to_metadata()
    metadata |= {"config": merge_configs(metadata["config"], config_values)} | metadata_values
    path.write_bytes(safetensors.torch.save({"weight": torch.zeros(1)}, {"kcpnet": json.dumps(metadata)}))
    return path


def test_load_ignores_stored_paths_and_device(tmp_path):
    path = write_model_file(
        tmp_path / "model", dict.fromkeys([*LOCAL_KEYS, "DATASETS.SCENERY", "_BASE_"], "elsewhere"), {}
    )
    assert "elsewhere" not in ModelFile.load(path).cfg.dump()


@pytest.mark.parametrize(("key", "value"), [("MODEL.TIMM.NAME", "local-dir:elsewhere"), ("INPUT.SCALE", 1e9)])
def test_load_rejects_invalid_config_value(tmp_path, key, value):
    with pytest.raises(ConfigError, match=f"edited.*{key}"):
        ModelFile.load(write_model_file(tmp_path / "edited", {key: value}, {}))


@pytest.mark.parametrize(
    ("metadata_values", "message"),
    [
        ({"class_names": []}, "damaged"),
        ({"score_threshold": 7}, "damaged"),
        ({"config": None}, "not a KCPNet model file"),
        ({"format_version": 99}, "newer KCPNet"),
    ],
)
def test_load_rejects_invalid_metadata(tmp_path, metadata_values, message):
    with pytest.raises(ModelError, match=f"edited.*{message}"):
        ModelFile.load(write_model_file(tmp_path / "edited", {}, metadata_values))


def test_load_weights_detects_format_by_content_and_resolves_shipped_names(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    misnamed_path = tmp_path / os.fsdecode(b"caf\xe9.pth")
    misnamed_path.write_bytes(SHIPPED_MODEL.read_bytes())
    assert load_weights(misnamed_path).class_names == load_weights("shipped").class_names == ["ship"]
    (tmp_path / "sentinel2").mkdir()  # A dataset directory may have the name of a shipped model.
    assert resolve_model_path("sentinel2") == SHIPPED_MODEL.with_name("sentinel2.safetensors")
    with pytest.raises(ModelError, match="infrared, sentinel2, true_color, sentinel1"):
        load_weights("sentinel3")


def test_last_checkpoint_cannot_point_outside_its_directory(tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "other.pth").touch()
    (tmp_path / "run/last_checkpoint").write_text("../other.pth")
    assert find_last_checkpoint(tmp_path / "run") is None


@pytest.mark.parametrize(("stored_values", "expected"), [({}, False), ({"BN_ACTIVATIONS": True}, True)])
def test_stored_frozen_bn_has_activations_only_if_recorded(stored_values, expected):
    timm_values = {"NAME": "regnety_002", "FROZEN_BN": True, "PRETRAINED": False} | stored_values
    cfg = load_stored_config({"MODEL": {"TIMM": timm_values}}, "a model file")
    backbone = build_timm_backbone(cfg, ShapeSpec(channels=3))
    assert bool(backbone.network.stem.bn.after) == expected
