"""Tests that every key of the installed Detectron2 either takes effect in `kcpnet train` or is rejected."""

import logging
import shutil
import sys
from contextlib import suppress
from functools import reduce
from operator import getitem
from pathlib import Path

import pytest
import torch
from detectron2 import model_zoo
from detectron2.config import CfgNode, get_cfg
from detectron2.utils.events import EventStorage
from tiny import OFFLINE_OVERRIDES, build_seeded_model, make_config, make_record

from kcpnet import KCPNetError, load_config
from kcpnet.cli import main
from kcpnet.config.loading import CONFIG_DIR
from kcpnet.config.nodes import flatten_config, get_value, merge_configs
from kcpnet.config.unused_keys import UNSUPPORTED_KEYS, check_supported, find_unused_keys
from kcpnet.errors import ConfigError
from kcpnet.jobs import resolve
from kcpnet.jobs.request import RunRequest
from kcpnet.jobs.resolve import resolve_evaluation, resolve_training
from kcpnet.modeling.meta_arch.detection_network import DetectionNetwork

V0_2_CONFIG_PATH = Path(__file__).parents[1] / "fixtures/release_0_2_0/config.yaml"
BASE_LINE = f"_BASE_: {CONFIG_DIR / 'kcpnet_nano.yaml'}\n"
DETECTRON2_KEYS = list(flatten_config(get_cfg()))
SMALL_MODEL_OVERRIDES = {
    "kcpnet_nano": ["MODEL.TIMM.NAME", "test_resnet", "MODEL.ROI_BOX_HEAD.FC_DIM", "16"],
    "baseline_r18": [
        "MODEL.TIMM.NAME",
        "test_resnet",
        "MODEL.ROI_BOX_HEAD.FC_DIM",
        "16",
        "MODEL.FPN.OUT_CHANNELS",
        "16",
    ],
    "kcpnet_r50": [
        *("MODEL.TIMM.NAME", "test_resnet", "MODEL.BFF.WIDTHS", "[8, 8, 8]", "MODEL.BFF.OUT_CHANNELS", "16"),
        *("MODEL.RPN.CONV_DIMS", "[8]", "MODEL.ATTENTION.CONV_DIM", "8", "MODEL.KNOWLEDGE.CONV_DIM", "8"),
        *("MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE", "96", "MODEL.RPN.POST_NMS_TOPK_TRAIN", "90"),
    ],
}
# For keys that are not numbers, or where halving the number would have no visible effect on one small image.
PERTURBED_VALUES = {
    "META_ARCHITECTURE": "RetinaNet",
    "NAME": "NoSuchComponent",
    "HEAD_NAME": "NoSuchComponent",
    "IN_FEATURES": ["no_such_feature"],
    "FUSE_TYPE": "avg",
    "BBOX_REG_LOSS_TYPE": "giou",
    "POOLER_TYPE": "ROIAlign",
    "FREEZE_AT": 4,
    "MIN_SIZE": 20,
    "BOUNDARY_THRESH": 0,
    "CONV_DIMS": [4],
    "POSITIVE_FRACTION": 0.0,
    "SCORE_THRESH_TEST": 0.99,
    "NMS_THRESH": 0.01,
    "NMS_THRESH_TEST": 0.01,
    "NUM_CLASSES": 3,
    **dict.fromkeys(["PRE_NMS_TOPK_TRAIN", "PRE_NMS_TOPK_TEST", "POST_NMS_TOPK_TRAIN", "POST_NMS_TOPK_TEST"], 2),
}


def perturb_value(key, value):
    """Return a value for `key` that differs from `value` enough to change the model's behavior."""
    name = key.rpartition(".")[2]
    if name in PERTURBED_VALUES:
        return PERTURBED_VALUES[name]
    if name == "IOU_LABELS":
        return value[::-1]
    if name == "NORM":
        return "" if value else "BN"
    if isinstance(value, list | tuple):
        return [perturb_value(key, item) for item in value]
    if isinstance(value, bool):
        return not value
    return type(value)(value / 2) or type(value)(value + 2)


def is_rejected(cfg, key):
    """Return whether `kcpnet train` rejects a change to `key` under `cfg`."""
    return key in UNSUPPORTED_KEYS or key in find_unused_keys(cfg, merge_configs({key: "anything"}))


@torch.no_grad()
def compute_model_signature(cfg):
    """Return the parameters' shapes and `requires_grad` flags, and the losses and detected boxes on one image."""
    model, record = build_seeded_model(cfg), make_record(cfg, 64, 64, [(20, 30, 44, 42), (2, 2, 14, 14)])
    torch.nn.init.zeros_(model.proposal_generator.rpn_head.objectness_logits.bias)
    with EventStorage():
        losses = [loss.item() for loss in model.train()([record]).values()]
    images, score_threshold = record["image"].permute(1, 2, 0)[None], cfg.MODEL.ROI_HEADS.SCORE_THRESH_TEST
    detections = DetectionNetwork(model.eval())(images[:, :32, :32], torch.tensor([[32, 32]]), score_threshold)
    parameters = [(parameter.shape, parameter.requires_grad) for parameter in model.parameters()]
    return parameters, losses, detections.boxes.tolist()


@pytest.mark.parametrize("config_name", SMALL_MODEL_OVERRIDES)
def test_each_model_key_changes_model_or_is_rejected(config_name):
    cfg = make_config(config_name, *SMALL_MODEL_OVERRIDES[config_name], "MODEL.ROI_HEADS.NUM_CLASSES", "2")
    signature = compute_model_signature(cfg)
    assert compute_model_signature(cfg) == signature
    ignored_keys = []
    for key in DETECTRON2_KEYS:
        if not key.startswith("MODEL.") or key in ("MODEL.DEVICE", "MODEL.WEIGHTS") or is_rejected(cfg, key):
            continue
        perturbed_cfg = merge_configs(cfg, {key: perturb_value(key, get_value(cfg, key))})
        with suppress(KCPNetError, KeyError):  # The model rejects the value, or has no such component or feature.
            check_supported(perturbed_cfg)
            if compute_model_signature(perturbed_cfg) == signature:
                ignored_keys.append(key)
    assert ignored_keys == []


@pytest.mark.slow
@pytest.mark.parametrize("config_name", ["kcpnet_nano", "kcpnet_r50"])
def test_training_reads_every_key_that_it_accepts(config_name, scenes, tmp_path, monkeypatch):
    accesses, original_getattr = set(), CfgNode.__getattr__

    def record_access(node, name):
        # The config package reads keys to validate them, which does not give them an effect.
        if not sys._getframe(1).f_globals["__name__"].startswith("kcpnet.config."):
            accesses.add((frozenset(node), name))  # A section is identified by its keys.
        return original_getattr(node, name)

    def was_read(cfg, key):
        *sections, name = key.split(".")
        return (frozenset(reduce(getitem, sections, cfg)), name) in accesses

    monkeypatch.setattr(CfgNode, "__getattr__", record_access)
    overrides = [*OFFLINE_OVERRIDES, *SMALL_MODEL_OVERRIDES[config_name], "OUTPUT_DIR", str(tmp_path)]
    overrides += ["SOLVER.MAX_ITER", "3", "DATALOADER.NUM_WORKERS", "0", "DATASETS.TEST", "[val]"]
    if config_name == "kcpnet_nano":
        overrides += ["INPUT.MOSAIC.SIZE", "96"]
    assert main(["train", "--config-file", config_name, "--data", str(scenes), *overrides]) == 0
    cfg = load_config(tmp_path / "config.yaml")
    assert [key for key in DETECTRON2_KEYS if not was_read(cfg, key) and not is_rejected(cfg, key)] == []


@pytest.mark.parametrize(
    "override",
    [
        "INPUT.CROP.ENABLED True",
        "INPUT.CROP.SIZE [0.5,0.5]",
        "TEST.AUG.ENABLED True",
        "TEST.PRECISE_BN.ENABLED True",
        "DATALOADER.SAMPLER_TRAIN RepeatFactorTrainingSampler",
        "MODEL.RESNETS.DEPTH 50",
        "MODEL.META_ARCHITECTURE RetinaNet",
        "MODEL.ROI_HEADS.NUM_CLASSES 3",
        "MODEL.RPN.BOUNDARY_THRESH 9",
        "SOLVER.MOMENTUM 0.5",
        "SOLVER.STEPS [10]",
        "MODEL.KNOWLEDGE.LOSS_WEIGHTS [[0,0.1],[150000,0.01]]",
        "INPUT.MINING.AT [0.5,1.0]",
    ],
)
def test_unused_key_is_rejected_on_command_line_and_in_file(scenes, tmp_path, override):
    key, value = override.split()
    lines = "\n".join(f"{'  ' * depth}{name}:" for depth, name in enumerate(key.split(".")))
    (tmp_path / "user.yaml").write_text(f"{BASE_LINE}{lines} {value}\n")
    for request in (RunRequest.read(None, [key, value]), RunRequest.read(tmp_path / "user.yaml", [])):
        with pytest.raises(ConfigError, match=key):
            resolve_training(scenes, request)
    with pytest.raises(ConfigError, match=key):
        resolve_evaluation(scenes, RunRequest.read(None, [key, value]))


@pytest.mark.parametrize(
    ("disabling_yaml", "key", "value"),
    [
        ("MODEL: {BFF: {EXPANSION: none}}", "MODEL.BFF.DILATIONS", "[1, 2, 3]"),
        ("MODEL: {KNOWLEDGE: {REGRESS: false}}", "MODEL.KNOWLEDGE.NUM_CONV", "3"),
        ("MODEL: {BFF: {BOTTOM_UP: build_resnet_backbone}}", "SOLVER.PRETRAINED_LR_FACTOR", "0.1"),
        ("INPUT: {MINING: {AT: []}}", "INPUT.MINING.IMAGES", "5"),
        ("MODEL: {WEIGHTS: infrared}", "MODEL.TIMM.WEIGHTS", "backbone.pth"),
    ],
)
def test_override_of_component_disabled_in_file_is_rejected(scenes, tmp_path, disabling_yaml, key, value):
    (tmp_path / "user.yaml").write_text(f"{BASE_LINE}{disabling_yaml}\n")
    with pytest.raises(ConfigError, match=f"{key} would have no effect"):
        resolve_training(scenes, RunRequest.read(tmp_path / "user.yaml", [key, value]))


def test_warmup_as_long_as_schedule_is_rejected(scenes):
    with pytest.raises(ConfigError, match="WARMUP_ITERS is 100"):
        resolve_training(scenes, RunRequest.read(None, ["SOLVER.MAX_ITER", "100", "SOLVER.WARMUP_ITERS", "100"]))


def test_disabling_feature_or_component_is_accepted(scenes):
    overrides = ["TEST.AUG.ENABLED", "False", "MODEL.KNOWLEDGE.BETA", "3", "MODEL.KNOWLEDGE.ENABLED", "False"]
    assert not resolve_training(scenes, RunRequest.read(None, overrides)).cfg.MODEL.KNOWLEDGE.ENABLED


def test_detectron2_zoo_config_is_accepted_and_unused_base_keys_are_logged(scenes, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("kcpnet"), "propagate", True)
    path = model_zoo.get_config_file("COCO-Detection/faster_rcnn_R_50_FPN_1x.yaml")
    overrides = ["DATASETS.TRAIN", "[train]", "DATASETS.TEST", "[val]"]
    assert resolve_training(scenes, RunRequest.read(path, overrides)).cfg.MODEL.ROI_HEADS.NUM_CLASSES == 1
    assert "MODEL.ROI_MASK_HEAD.NUM_CONV" in caplog.text


def test_unsupported_key_is_ignored_only_in_v0_2_dump(scenes, tmp_path):
    def enable_crop(dump):
        assert "CROP:\n    ENABLED: false" in dump
        return dump.replace("CROP:\n    ENABLED: false", "CROP:\n    ENABLED: true")

    (tmp_path / "old.yaml").write_text(enable_crop(V0_2_CONFIG_PATH.read_text()))
    cfg = resolve_training(scenes, RunRequest.read(tmp_path / "old.yaml", [])).cfg
    assert not cfg.INPUT.CROP.ENABLED
    (tmp_path / "new.yaml").write_text(enable_crop(cfg.dump()))
    with pytest.raises(ConfigError, match=r"INPUT\.CROP\.ENABLED"):
        resolve_training(scenes, RunRequest.read(tmp_path / "new.yaml", []))


def test_gpu_training_without_cuda_backend_fails_before_loading_data(monkeypatch):
    monkeypatch.setattr(resolve, "CUDA_ARCHITECTURES", ())
    monkeypatch.setattr("kcpnet.config.loading.select_device", lambda _: "cuda")
    with pytest.raises(ConfigError, match=r"(?s)built without CUDA.*make env"):
        resolve_training("nonexistent", RunRequest.read(None, []))


@pytest.mark.parametrize("name", ["kcpnet_lite", "finegrained_lite"])
def test_copy_of_packaged_config_is_accepted_with_proposal_limit(name, tmp_path):
    """Release 0.2.0's copies of these files set the same limit, which DenseRPN then applied."""
    path = shutil.copytree(CONFIG_DIR, tmp_path / "configs") / f"{name}.yaml"
    assert "POST_NMS_TOPK_TEST" in path.read_text()
    RunRequest.read(path, []).check_unused_keys(load_config(path))
    with pytest.raises(ConfigError, match="POST_NMS_TOPK_TEST would have no effect"):
        RunRequest.read(path, ["MODEL.RPN.POST_NMS_TOPK_TEST", "5"]).check_unused_keys(load_config(path))
