"""Tests of config parsing and validation: lenient input, clear errors, and no access to remote files."""

import json

import pytest
from detectron2.config import get_cfg

from kcpnet import add_kcpnet_config, load_config, model_zoo
from kcpnet.checkpoint.header import SHIPPED_MODELS
from kcpnet.config.devices import select_device
from kcpnet.config.loading import CONFIG_DIR, get_default_config, get_default_values, validate_config
from kcpnet.config.nodes import get_value, merge_configs
from kcpnet.errors import ConfigError

BASE_LINE = f"_BASE_: {CONFIG_DIR / 'kcpnet_lite.yaml'}\n"
PACKAGED_CONFIGS = [*CONFIG_DIR.glob("*.yaml"), *CONFIG_DIR.glob("fog/*.yaml")]


@pytest.mark.parametrize(
    ("key", "text", "expected"),
    [
        ("SOLVER.BASE_LR", "1", 1.0),
        ("SOLVER.BASE_LR", "1e-4", 1e-4),
        ("SOLVER.MAX_ITER", "2e3", 2000),
        ("SOLVER.STEPS", "(100,)", (100,)),
        ("SOLVER.AMP.ENABLED", "false", False),
        ("DATASETS.TEST", "[val]", ("val",)),
        ("DATASETS.TEST", "['val']", ("val",)),
        ("MODEL.QUALITY.SCORE_POWERS", "[1, 0, 1e-1]", [1, 0, 0.1]),
        ("INPUT.BANDS", "[B11, 4]", ["B11", 4]),
        ("OUTPUT_DIR", "2024", "2024"),
        ("MODEL.TIMM.NAME", "hf-hub:timm/resnet18.a1_in1k", "resnet18.a1_in1k"),
    ],
)
def test_file_and_command_line_parse_values_identically(tmp_path, key, text, expected):
    lines = "\r\n".join(f"{'  ' * depth}{name}:" for depth, name in enumerate(key.split(".")))
    (tmp_path / "user.yaml").write_text(f"{BASE_LINE}# Größe\r\n{lines} {text}\r\n", encoding="utf-8-sig")
    for cfg in (load_config(tmp_path / "user.yaml"), load_config("kcpnet_lite", [key, text])):
        value = get_value(cfg, key)
        assert (value, type(value)) == (expected, type(expected))


@pytest.mark.parametrize(
    "override",
    [
        "SOLVER.MAX_ITER 0",
        "SOLVER.MAX_ITER 1.5",
        "SOLVER.MAX_ITER",
        "SOLVER.IMS_PER_BATCH -2",
        "SOLVER.BASE_LR .nan",
        "SOLVER.BASE_LR fast",
        "SOLVER.WARMUP_ITERS -1",
        "SOLVER.AMP None",
        "INPUT.FOG_PROB 50",
        "INPUT.MINING.AT [2]",
        "INPUT.MINING.AT 0.5",
        "INPUT.BANDS [0]",
        "MODEL.PIXEL_STD [0]",
        "MODEL.BFF.WIDTHS [8,eight,8]",
        "MODEL.RPN.POST_NMS_TOPK_TEST 0",
        "MODEL.TIMM.NAME hf-hub:someone/network",
        "MODEL.TIMM.NAME local-dir:elsewhere",
        "MODEL.QUALITY.SCORE_POWERS [1]",
        "MODEL.KNOWLEDGE.LOSS_WEIGHTS [1]",
        "MODEL.ANCHOR_GENERATOR.SIZES [[]]",
        "SOLVER.WEIGHT_DECAY_BIAS some",
        "DATASETS.TRAIN []",
        "DATASETS.TEST val",
        "SEED 99999999999",
    ],
)
def test_invalid_override_error_names_key(override):
    with pytest.raises(ConfigError, match=override.split()[0]):
        load_config("kcpnet_lite", override.split())


def test_changing_backbone_resets_block_counts():
    timm = load_config("kcpnet_nano").MODEL.TIMM
    assert load_config("kcpnet_nano", ["MODEL.TIMM.NAME", timm.NAME]).MODEL.TIMM.BLOCKS == timm.BLOCKS != []
    assert load_config("kcpnet_nano", ["MODEL.TIMM.NAME", "resnet34"]).MODEL.TIMM.BLOCKS == []


def test_unknown_key_error_suggests_similar_key():
    with pytest.raises(ConfigError, match=r"did you mean SOLVER\.MAX_ITER"):
        load_config("kcpnet_lite", ["solver.max_iters", "5"])


def test_empty_value_is_rejected_for_non_string_keys():
    for key, default in get_default_values().items():
        if default is not None and not isinstance(default, str):
            with pytest.raises(ConfigError, match=f"{key} has no value"):
                load_config("base", [key, ""])


@pytest.mark.parametrize("name", ["gpu", "0", "", "cuda:99", "cuda:x", "meta", "xla"])
def test_select_device_rejects_unavailable_device(name):
    with pytest.raises(ConfigError, match="device"):
        select_device(name)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "KEY: VALUE"),
        ("- a list", "KEY: VALUE"),
        ("OUTPUT_DIR:", "OUTPUT_DIR has no value"),
        ("SOLVER:", "SOLVER is a section"),
        ("SOLVER:\n\tMAX_ITER: 5", "line 2"),
        ("_BASE_: user.yaml", "its own _BASE_"),
        ("_BASE_: missing.yaml", "not a local file"),
        ("_BASE_: detectron2://base.yaml", "not a local file"),
        ("MODEL: &loop\n  AGAIN: *loop", "not a readable config"),
        ("MODEL:\n  WEIGHTS: other://host/weights.pkl", "set it on the command line"),
        ("SEED: !!python/object/apply:os.mkdir [executed]", "not a readable config"),
    ],
)
def test_invalid_file_error_names_path_and_cause(tmp_path, monkeypatch, text, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "user.yaml").write_text(text)
    with pytest.raises(ConfigError, match=rf"(?s)user\.yaml.*{message}"):
        load_config("user.yaml")
    assert not (tmp_path / "executed").exists()


def test_packaged_configs_round_trip_through_dump(tmp_path):
    for path in PACKAGED_CONFIGS:
        cfg = load_config(path)
        (tmp_path / "config.yaml").write_text(cfg.dump())
        assert json.dumps(load_config(tmp_path / "config.yaml")) == json.dumps(cfg)


def test_add_kcpnet_config_is_idempotent():
    cfg = get_cfg()
    add_kcpnet_config(cfg)
    add_kcpnet_config(cfg)
    assert cfg == get_default_config()


def test_validate_config_accepts_default_packaged_and_shipped_configs():
    for cfg in (get_default_config(), *map(load_config, PACKAGED_CONFIGS), *map(model_zoo.get_config, SHIPPED_MODELS)):
        validate_config(cfg)


def test_validate_config_accepts_int_for_float_and_list_for_tuple():
    cfg = load_config("kcpnet_nano")
    cfg.INPUT.SCALE = 2
    cfg.DATASETS.TEST = ["val"]
    validate_config(cfg)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("INPUT.SCALES", 2.0, "did you mean INPUT.SCALE"),
        ("INPUT.SCALE", "2.0", "INPUT.SCALE must be a number"),
        ("INPUT.SCALE", 99.0, "INPUT.SCALE must be from 0 to 16"),
        ("INPUT.DEFOG", 0, "INPUT.DEFOG must be True or False"),
        ("INPUT.BANDS", "B11", "INPUT.BANDS must be a list"),
        ("MODEL.HULL.FC_DIM", 8.0, "MODEL.HULL.FC_DIM must be an integer"),
    ],
)
def test_validate_config_rejects_invalid_edit(key, value, message):
    with pytest.raises(ConfigError, match=message):
        validate_config(merge_configs(load_config("kcpnet_nano"), {key: value}))
