"""Tests of ship type recognition in fog: its configs, background classes, alternating training and test conditions."""

import json
import shutil
import subprocess
import sys
from itertools import pairwise

import cv2
import numpy as np
import onnxruntime
import pytest
import torch
from detectron2.structures import Boxes, Instances
from detectron2.utils.events import EventStorage
from PIL import Image
from tiny import (
    OFFLINE_OVERRIDES,
    assert_same_boxes,
    build_seeded_model,
    make_config,
    make_record,
    propose_all_anchors,
    run_training_step,
)

from kcpnet import Detector, load_config
from kcpnet.checkpoint.header import SHIPPED_MODELS
from kcpnet.checkpoint.training_checkpoint import load_checkpoint
from kcpnet.cli import main
from kcpnet.data import Sample, defog, load_dataset
from kcpnet.data.statistics import fit_config
from kcpnet.data.train_loader import TrainLoader
from kcpnet.engine import Trainer
from kcpnet.engine.solver import build_optimizer
from kcpnet.errors import DatasetError
from kcpnet.evaluation.conditions import apply_condition
from kcpnet.imagery.preparation import PreprocessedScene, PreprocessingConfig, resize_factor
from kcpnet.imagery.resampling import ArrayPixelSource, exact_zoom, resize
from kcpnet.model_file import ModelFile
from kcpnet.structures import Annotations

SIZE_OVERRIDES = ["INPUT.MIN_SIZE_TRAIN", "[96, 48]", "INPUT.MIN_SIZE_TEST", "96"]
SMALL_RUN_OVERRIDES = [
    *OFFLINE_OVERRIDES,
    *SIZE_OVERRIDES,
    *("MODEL.ROI_BOX_HEAD.FC_DIM", "32", "DATALOADER.NUM_WORKERS", "0", "DATASETS.TEST", "['val']"),
]
ZF_ARGS = [
    *("--config-file", "finegrained_zf", *SMALL_RUN_OVERRIDES),
    *("SOLVER.MAX_ITER", "10", "SOLVER.WARMUP_ITERS", "0", "MODEL.RPN.POST_NMS_TOPK_TEST", "10"),
]
LITE_ARGS = [
    "--config-file",
    "finegrained_lite",
    *SMALL_RUN_OVERRIDES,
    "SOLVER.MAX_ITER",
    "3",
    "INPUT.MOSAIC.SIZE",
    "96",
]
OBJECTNESS_BIAS = "proposal_generator.rpn_head.objectness_logits.bias"


@pytest.fixture(scope="module")
def dataset_directory(tmp_path_factory):
    """A YOLO dataset of red and blue ships in light fog, with the background classes fog and coast."""
    root, rng = tmp_path_factory.mktemp("ship_types"), np.random.default_rng(0)
    (root / "classes.txt").write_text("cargo\nyacht\n")
    for subdirectory in ("train", "val", "scenery/fog", "scenery/coast"):
        directory = root / subdirectory
        directory.mkdir(parents=True)
        for index in range(4):
            image = rng.integers(170, 200, (96, 96, 3), dtype=np.uint8)
            if subdirectory in ("train", "val"):
                image[30:60, 20:80] = [(160, 90, 90), (90, 90, 160)][index % 2]
                (directory / f"{index}.txt").write_text(f"{index % 2} {50 / 96} {45 / 96} {60 / 96} {30 / 96}")
            Image.fromarray(image).save(directory / f"{index}.png")
    return root


@pytest.fixture
def val_image(dataset_directory):
    """The first image of the validation split."""
    return load_dataset(dataset_directory).get_samples("val")[0].read()


def run_training(data, output_directory, *args):
    return main(["train", "--data", str(data), *map(str, args), "OUTPUT_DIR", str(output_directory)])


def find_changed_modules(before, after):
    """Return the names of the top-level modules whose tensors differ between two state dicts."""
    return {name.partition(".")[0] for name in before if not torch.equal(before[name], after[name])}


def test_zf_config_matches_paper():
    cfg = make_config("finegrained_zf", "MODEL.ROI_BOX_HEAD.FC_DIM", "8")
    model = build_seeded_model(cfg)
    assert model.stage_end_iters == [40_000, 80_000, 160_000, 200_000]
    assert model.proposal_generator.anchor_generator.num_anchors == [9]
    shapes = [tuple(layer.weight.shape) for layer in model.backbone.modules() if isinstance(layer, torch.nn.Conv2d)]
    assert shapes == [(96, 3, 7, 7), (256, 96, 5, 5), (384, 256, 3, 3), (384, 384, 3, 3), (256, 384, 3, 3)]
    assert cfg.INPUT.DEFOG and sorted(cfg.INPUT.MIN_SIZE_TRAIN) == [256, 512, 1024]


def test_each_stage_updates_only_its_modules_across_resumes(dataset_directory, tmp_path, monkeypatch):
    state_dicts, learning_rates, pending_interrupts, original_run_step = {}, {}, {1, 3, 5, 9}, Trainer.run_step

    def record_and_run_step(trainer):
        state_dict = {name: tensor.clone() for name, tensor in trainer.raw_model.state_dict().items()}
        torch.testing.assert_close(state_dict, state_dicts.setdefault(trainer.iter, state_dict), rtol=0, atol=0)
        learning_rates[trainer.iter] = trainer.get_learning_rates()[0]
        if trainer.iter in pending_interrupts:
            pending_interrupts.remove(trainer.iter)
            raise KeyboardInterrupt
        original_run_step(trainer)

    monkeypatch.setattr(Trainer, "run_step", record_and_run_step)
    args = [*ZF_ARGS, "--resume", "SOLVER.CHECKPOINT_PERIOD", 1]
    for _ in range(4):
        with pytest.raises(KeyboardInterrupt):
            run_training(dataset_directory, tmp_path, *args)
    assert run_training(dataset_directory, tmp_path, *args) == 0
    state_dicts[10] = load_checkpoint(tmp_path / "model_final.pth").model.state

    assert [
        find_changed_modules(state_dicts[start], state_dicts[end]) for start, end in pairwise([0, 2, 4, 8, 10])
    ] == [
        {"proposal_backbone", "proposal_generator"},
        {"backbone", "roi_heads"},
        {"proposal_generator"},
        {"roi_heads"},
    ]
    assert [learning_rates[step] for step in (0, 2, 4, 8)] == pytest.approx([0.001] * 4)
    assert learning_rates[7] < 0.0002


def test_alternating_training_runs_on_two_processes(dataset_directory, tmp_path):
    args = ["--data", dataset_directory, *ZF_ARGS, "--num-gpus", "2", "OUTPUT_DIR", tmp_path]
    subprocess.run([sys.executable, "-m", "kcpnet", "train", *args], check=True, timeout=300)
    assert Detector(tmp_path / "model.safetensors", runtime="pytorch").class_names == ["cargo", "yacht"]


def test_background_classes_train_only_classifier_and_are_not_reported():
    cfg = make_config("finegrained_lite", "MODEL.BACKGROUND_CLASSES", "['fog', 'coast']", "INPUT.MIN_SIZE_TEST", "96")
    model, record = build_seeded_model(cfg), make_record(cfg, boxes=np.empty((0, 4)))
    record["background_regions"] = Instances(
        (96, 96), gt_boxes=Boxes(torch.tensor([[0.0, 0, 96, 96]])), gt_classes=torch.tensor([1])
    )
    assert run_training_step(model, [record])["loss_rpn_loc"] == 0
    classifier = model.roi_heads.box_predictor.cls_score
    assert (classifier.bias.grad < 0).tolist() == [False, False, False, True]  # Ship, background, fog, coast.
    with torch.no_grad():
        assert len(propose_all_anchors(model)([record])[0]["instances"])
        classifier.bias[3] = 50
        assert not len(model([record])[0]["instances"])


@pytest.mark.parametrize("mosaic_size", ["0", "96"])
def test_loader_yields_every_scale_and_background_regions(dataset_directory, mosaic_size):
    dataset = load_dataset(dataset_directory)
    assert (len(dataset.splits["train"]), list(dataset.background_samples)) == (4, ["coast", "fog"])
    overrides = [
        *SMALL_RUN_OVERRIDES,
        *("INPUT.ZOOM_JITTER", "1.0", "INPUT.MOSAIC.SIZE", mosaic_size),
        *("MODEL.BACKGROUND_CLASSES", "['coast', 'fog']", "SOLVER.MAX_ITER", "15"),
    ]
    cfg = load_config("finegrained_lite", overrides)
    samples = dataset.get_samples("train") + dataset.background_samples["fog"]
    fit_config(cfg, samples)
    examples = [example for batch in TrainLoader(cfg, samples).iter_batches() for example in batch]
    boxes = np.concatenate([example.annotations.boxes for example in examples])
    assert set((boxes[:, 3] - boxes[:, 1]).round().tolist()) == {15, 30}
    assert set(np.concatenate([example.background_regions.classes for example in examples]).tolist()) == {1}


@pytest.mark.parametrize("size", [64, 96, 150])
def test_training_and_inference_dehaze_identically(dataset_directory, size):
    overrides = [
        *SMALL_RUN_OVERRIDES,
        *("INPUT.ZOOM_JITTER", "1.0", "INPUT.CONTRAST_JITTER", "1.0", "INPUT.FOG_PROB", "0.0"),
        *("INPUT.RANDOM_FLIP", "none", "INPUT.MOSAIC.SIZE", "0"),
        *("INPUT.MIN_SIZE_TRAIN", f"[{size}]", "INPUT.MIN_SIZE_TEST", str(size)),
    ]
    cfg, sample = load_config("finegrained_lite", overrides), load_dataset(dataset_directory).get_samples("train")[0]
    fit_config(cfg, [sample])
    training_image = next(TrainLoader(cfg, [sample]).iter_batches())[0].image
    scene = PreprocessedScene(PreprocessingConfig.from_config(cfg), ArrayPixelSource(sample.read()))
    np.testing.assert_array_equal(training_image, scene.read(scene.extent)[0])
    resized = resize(sample.read(), size / 96)
    assert training_image.shape == (size, size, 3) and not np.array_equal(training_image, resized)
    np.testing.assert_array_equal(training_image, defog(resized))


@pytest.mark.usefixtures("pytorch_runtime", "few_rehearsal_scenes")
def test_lite_config_trains_fine_tunes_detects_and_evaluates(dataset_directory, val_image, tmp_path):
    assert run_training(dataset_directory, tmp_path, *LITE_ARGS) == 0
    model_file = ModelFile.load(tmp_path / "model.safetensors")
    assert (model_file.class_names, model_file.cfg.MODEL.BACKGROUND_CLASSES) == (["cargo", "yacht"], ["coast", "fog"])

    args = ["--init", tmp_path / "model.safetensors", "DATASETS.TEST", "[]", "SOLVER.MAX_ITER", 3]
    assert run_training(dataset_directory, tmp_path / "tuned", *args) == 0
    assert ModelFile.load(tmp_path / "tuned/model.safetensors").cfg.INPUT == model_file.cfg.INPUT

    model_file.state[OBJECTNESS_BIAS].zero_()
    model_file.save(tmp_path / "dehazing.safetensors")
    model_file.cfg.INPUT.DEFOG = False
    model_file.save(tmp_path / "plain.safetensors")
    dehazing_detector = Detector(tmp_path / "dehazing.safetensors", 0.01, runtime="pytorch")
    plain_detector = Detector(tmp_path / "plain.safetensors", 0.01, runtime="pytorch")
    assert torch.equal(dehazing_detector(val_image).scores, plain_detector(defog(val_image)).scores)
    assert not torch.equal(dehazing_detector(val_image).scores, plain_detector(val_image).scores)

    args = ["--data", str(dataset_directory), "--config-file", "finegrained_lite", *SMALL_RUN_OVERRIDES]
    assert main(["eval", *args, "--out", str(tmp_path), "--condition", "fog", "--condition", "shrunk"]) == 0
    for name in ("val-fog", "val-shrunk"):
        metrics = json.loads((tmp_path / "eval" / name / "metrics.json").read_text())
        assert list(metrics["classes"]) == ["cargo", "yacht"]
        assert np.sum(metrics["confusion"][:2]) == 4


@pytest.mark.parametrize(
    ("image_size", "ship_length", "expected_scale"),
    [((640, 640), 600, 1), ((1920, 1080), 1500, 0.707), ((1920, 1080), 200, 2.828), ((300, 300), 30, 1)],
)
def test_input_scale_is_derived_from_ship_length(image_size, ship_length, expected_scale):
    cfg, image = load_config("finegrained_lite", OFFLINE_OVERRIDES), np.zeros((8, 8, 3), np.uint8)
    annotations = Annotations(np.array([[0.0, 0, ship_length, 20]]), np.array([0]))
    fit_config(cfg, [Sample("a.png", *image_size, annotations, lambda: image)])
    assert expected_scale == cfg.INPUT.SCALE


def test_missing_background_directory_is_named_in_error(dataset_directory, tmp_path, capsys):
    assert run_training(dataset_directory, tmp_path, *LITE_ARGS, "--scenery", tmp_path / "nonexistent") == 1
    assert "nonexistent" in capsys.readouterr().err


def test_annotated_image_in_background_directory_is_rejected(dataset_directory, tmp_path):
    root = shutil.copytree(dataset_directory, tmp_path / "data")
    shutil.copy(root / "train/0.txt", root / "scenery/fog")
    (root / "data.yaml").write_text("train: [train, scenery/fog]\nval: val\nnames: [cargo, yacht]")
    with pytest.raises(DatasetError, match="is in the directory of a background class"):
        load_dataset(root)


def test_pretrained_lr_factor_applies_only_to_timm_backbone():
    cfg = make_config("finegrained_lite", "SOLVER.BASE_LR", "1.0", "SOLVER.PRETRAINED_LR_FACTOR", "0.25")
    model = build_seeded_model(cfg)
    groups = build_optimizer(cfg, model).param_groups
    learning_rates = {parameter: group["lr"] for group in groups for parameter in group["params"]}
    for name, parameter in model.named_parameters():
        assert learning_rates[parameter] == (0.25 if ".bottom_up." in name else 1)


@pytest.mark.parametrize("is_enabled", [False, True])
def test_pooled_backbone_feature_passes_class_gradient_to_backbone(is_enabled):
    cfg = make_config("finegrained_lite", "MODEL.BFF.GIST", str(is_enabled), "MODEL.ATTENTION.ENABLED", "False")
    model = build_seeded_model(cfg)
    model.backbone.expansion.register_forward_hook(lambda _module, _inputs, output: output.detach())
    with EventStorage():
        model.train()([make_record(cfg)])["loss_cls"].backward()
    assert any(weight.grad is not None and weight.grad.any() for weight in model.backbone.parameters()) == is_enabled


def test_fog_and_shrunk_conditions_match_their_definitions(dataset_directory):
    dataset = load_dataset(dataset_directory)
    clear, fogged, shrunk = (
        apply_condition(dataset, name).get_samples("val")[2] for name in ("clear", "fog", "shrunk")
    )
    rng = np.random.default_rng(2)
    transmission, airlight = cv2.resize(rng.uniform(0.15, 0.6, (4, 4)), (96, 96))[..., None], rng.uniform(180, 250)
    noise = fogged.read() - (clear.read() * transmission + airlight * (1 - transmission))
    assert abs(noise.mean()) < 0.1 and noise.std() == pytest.approx(3, abs=0.1)
    assert shrunk.read().shape == clear.read().shape
    np.testing.assert_allclose(shrunk.boxes, [[41, 43.5, 56, 51]])
    assert (shrunk.read()[44:51, 41:56] == (160, 90, 90)).all() and (shrunk.read()[:36] == 128).all()


def assert_onnx_export_matches_pytorch(model_path, images):
    """Compare the exported graph, after the preprocessing that docs/fog.md describes, with the PyTorch runtime."""
    onnx_path = model_path.with_suffix(".onnx")
    assert main(["export", "--weights", str(model_path), "--out", str(onnx_path)]) == 0
    session, detector = onnxruntime.InferenceSession(onnx_path), Detector(model_path, runtime="pytorch")
    preprocessing = json.loads(session.get_modelmeta().custom_metadata_map["preparation"])
    resize_args = [preprocessing[key] for key in ("scale", "shortest_edge", "longest_edge")]
    for image in images:
        scale_factor = float(exact_zoom(resize_factor(*image.shape[:2], *resize_args)))
        boxes, scores, classes = session.run(None, {"image": defog(resize(image, scale_factor))})
        expected = detector(image)
        assert len(expected)
        expected_rows = np.c_[expected.pred_boxes.tensor, expected.pred_classes]
        assert_same_boxes(np.c_[boxes / scale_factor, classes], expected_rows, 0.1)
        np.testing.assert_allclose(scores, expected.scores, atol=1e-3)


@pytest.mark.slow
def test_zf_model_exports_to_onnx(val_image, tmp_path):
    # The MODEL keys equal those in test_onnx_export.py, so that both tests share one cached graph.
    overrides = [*SIZE_OVERRIDES, "MODEL.ROI_HEADS.NUM_CLASSES", "3", "MODEL.ROI_HEADS.NMS_THRESH_TEST", "1.0"]
    cfg, class_names = make_config("fog/zf", *overrides), ["cargo", "tanker", "tug"]
    ModelFile(cfg, class_names, build_seeded_model(cfg).state_dict(), 0.0).save(tmp_path / "zf.safetensors")
    assert_onnx_export_matches_pytorch(tmp_path / "zf.safetensors", [val_image, resize(val_image, 2)[:128]])


def test_shipped_model_is_under_8_mb_and_exports_to_onnx(val_image, tmp_path):
    assert SHIPPED_MODELS["ship_types"].stat().st_size <= 8_000_000
    model_file = ModelFile.load("ship_types")
    assert model_file.class_names == ["Cargo", "Carrier", "Cruise", "Tanker", "Warship"]
    # The image shows no real ship, so lower the thresholds until there are detections to compare.
    model_file.score_threshold = 0.002
    model_file.state[OBJECTNESS_BIAS].add_(3)
    model_file.save(tmp_path / "model.safetensors")
    assert_onnx_export_matches_pytorch(tmp_path / "model.safetensors", [val_image, resize(val_image, 8)[:432]])
