"""Tests of KCPNet under Detectron2's own predictor, checkpointer, trainer and configs."""

import re
import shlex
import subprocess
import sys

import numpy as np
import pytest
import torch
from conftest import ROOT
from detectron2 import model_zoo as detectron2_zoo
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.config import LazyConfig, get_cfg, instantiate
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.engine import DefaultPredictor, DefaultTrainer
from detectron2.modeling import build_model
from detectron2.structures import PolygonMasks
from tiny import (
    OFFLINE_OVERRIDES,
    assert_same_boxes,
    build_seeded_model,
    make_config,
    make_record,
    make_sea_image,
    propose_all_anchors,
    run_training_step,
)

from kcpnet import Detector, add_kcpnet_config, load_config, model_zoo, register_dataset
from kcpnet.checkpoint.header import SHIPPED_MODELS
from kcpnet.checkpoint.initial_weights import build_initial_model
from kcpnet.config.loading import CONFIG_DIR
from kcpnet.errors import ConfigError, ModelError
from kcpnet.jobs.request import RunRequest
from kcpnet.jobs.resolve import resolve_evaluation, resolve_training
from kcpnet.model_file import SHIPPED_MODEL, ModelFile
from kcpnet.modeling.input_adapter import add_rotated_boxes_from_masks

SHIP_CENTERS = [(40, 50), (120, 90), (190, 30)]
GRAYSCALE_OVERRIDES = ["INPUT.FORMAT", "L", "MODEL.PIXEL_MEAN", "[40]", "MODEL.PIXEL_STD", "[30]"]
TRAINING_OVERRIDES = [
    *OFFLINE_OVERRIDES,
    *("DATASETS.TRAIN", "['scenes_train']", "SOLVER.MAX_ITER", "2"),
    *("MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE", "4", "DATALOADER.NUM_WORKERS", "0"),
    # The tests assert that the last step's losses are positive, which needs a ship in whichever batch is sampled.
    *("DATALOADER.FILTER_EMPTY_ANNOTATIONS", "True"),
]


@pytest.fixture(scope="module")
def registered_splits(scenes):
    """The names of the generated dataset's splits in `DatasetCatalog`."""
    names = register_dataset("scenes", scenes)
    yield names
    for name in names:
        DatasetCatalog.remove(name)
        MetadataCatalog.remove(name)


def run_default_trainer(cfg, output_directory):
    """Train with `DefaultTrainer`, and return the scalars of the last step."""
    cfg.OUTPUT_DIR = str(output_directory)
    trainer = DefaultTrainer(cfg)
    trainer.resume_or_load(resume=False)
    trainer.train()
    return {name: value for name, (value, _) in trainer.storage.latest().items()}


def read_documented_overrides():
    """Return the overrides that docs/model.md lists for each component, by the component's name."""
    page = (ROOT / "docs/model.md").read_text()
    section = page.partition("## Using one component in another model")[2].partition("\n## ")[0]
    return {name: shlex.split(text) for name, text in re.findall(r"^\| ([^|`]+) \| `([^`]+)` \|", section, re.M)}


def test_default_predictor_detects_ships_in_bgr_image():
    gray = make_sea_image(144, 240, SHIP_CENTERS)
    detections = DefaultPredictor(model_zoo.get_config("infrared"))(np.dstack([gray] * 3))["instances"].to("cpu")
    assert_same_boxes(detections.pred_boxes.get_centers(), SHIP_CENTERS, 2)
    expected = Detector("infrared", runtime="pytorch")(gray)
    assert_same_boxes(detections.pred_boxes.tensor, expected.pred_boxes.tensor.cpu(), 0.1)


@pytest.mark.parametrize(
    "overrides",
    [["INPUT.SCALE", "1.5"], ["INPUT.DEFOG", "True"], GRAYSCALE_OVERRIDES],
    ids=lambda overrides: overrides[0],
)
def test_default_predictor_preprocesses_like_detector(tmp_path, overrides):
    cfg, path = make_config("kcpnet_nano", *overrides), tmp_path / "model.safetensors"
    ModelFile(cfg, ["ship"], propose_all_anchors(build_seeded_model(cfg)).state_dict(), 0.0).save(path)
    rgb = np.random.default_rng(0).integers(0, 256, (64, 64, 3), dtype=np.uint8) // np.uint8([1, 2, 4])
    actual = DefaultPredictor(model_zoo.get_config(path, ["MODEL.DEVICE", "cpu"]))(rgb[..., ::-1].copy())["instances"]
    expected = Detector(path, device="cpu", runtime="pytorch")(rgb)
    assert len(expected) and actual.image_size == (64, 64)
    assert_same_boxes(actual.pred_boxes.tensor, expected.pred_boxes.tensor, 0.01)
    assert_same_boxes(actual.pred_hulls.tensor[:, :4], expected.pred_hulls.tensor[:, :4], 0.01)


def test_checkpointer_loads_model_file_and_rejects_unrelated_model():
    model = build_model(model_zoo.get_config("infrared", ["MODEL.DEVICE", "cpu"]))
    DetectionCheckpointer(model).load(str(SHIPPED_MODEL))
    torch.testing.assert_close(model.state_dict(), ModelFile.load("infrared").state, check_dtype=False)
    with pytest.raises(ModelError, match="no tensor"):
        DetectionCheckpointer(torch.nn.Linear(1, 1)).load(str(SHIPPED_MODEL))


def test_registering_and_loading_dataset_prints_nothing(scenes):
    script = "import kcpnet, sys; from detectron2.data import DatasetCatalog; sys.setswitchinterval(1e-6); "
    script += "list(map(DatasetCatalog.get, kcpnet.register_dataset('ships', sys.argv[1])))"
    process = subprocess.run([sys.executable, "-c", script, scenes], capture_output=True, text=True)
    assert (process.returncode, process.stdout, process.stderr) == (0, "", "")


@pytest.mark.slow
@pytest.mark.parametrize("config_name", ["kcpnet_r50", "kcpnet_r101"])
def test_paper_config_trains_unmodified_under_default_trainer(registered_splits, tmp_path, config_name):
    cfg = get_cfg()
    add_kcpnet_config(cfg)
    cfg.merge_from_file(model_zoo.get_config_file(config_name))
    cfg.merge_from_list([*TRAINING_OVERRIDES, "DATASETS.TEST", "()"])
    scalars = run_default_trainer(cfg, tmp_path)
    assert scalars["loss_visual"] > 0 and scalars["loss_mask1"] > 0


@pytest.mark.slow
def test_default_trainer_checkpoint_can_be_evaluated_and_fine_tuned(registered_splits, scenes, tmp_path):
    cfg = model_zoo.get_config("kcpnet_nano", TRAINING_OVERRIDES)
    assert (cfg.INPUT.FORMAT, cfg.INPUT.MODEL_FORMAT, cfg.MODEL.ROI_HEADS.NUM_CLASSES) == ("BGR", "L", 1)
    assert run_default_trainer(cfg, tmp_path)["loss_hull"] > 0
    config_path = tmp_path / "config.yaml"
    config_path.write_text(cfg.dump())
    weights = ["MODEL.WEIGHTS", str(tmp_path / "model_final.pth")]
    expected = torch.load(tmp_path / "model_final.pth")["model"]

    run = resolve_evaluation(None, RunRequest.read(config_path, [*weights, "DATASETS.TEST", "[scenes_val]"]))
    assert run.cfg.INPUT.FORMAT == "L"
    torch.testing.assert_close(run.weights.build().state_dict(), expected)
    run = resolve_training(scenes, RunRequest.read("kcpnet_nano", [*OFFLINE_OVERRIDES, *weights]))
    torch.testing.assert_close(build_initial_model(run.cfg, run.weights, ["ship"]).state_dict(), expected)

    narrower_head = ["MODEL.HULL.FC_DIM", "8", "DATASETS.TEST", "[val]"]
    with pytest.raises(ModelError, match="does not fit the configured model"):
        resolve_evaluation(scenes, RunRequest.read(config_path, [*weights, *narrower_head]))
    with pytest.raises(ModelError, match="config that it was trained with"):
        resolve_evaluation(scenes, RunRequest.read("baseline_r18", [*weights, *GRAYSCALE_OVERRIDES]))


@pytest.mark.slow
@pytest.mark.parametrize("name", SHIPPED_MODELS)
def test_shipped_model_fine_tunes_under_default_trainer(registered_splits, tmp_path, name):
    cfg = model_zoo.get_config(name, [*TRAINING_OVERRIDES, "SOLVER.IMS_PER_BATCH", "2"])
    assert run_default_trainer(cfg, tmp_path)["loss_cls"] > 0


def test_shipped_model_takes_classes_of_training_data(registered_splits, tmp_path):
    records = DatasetCatalog.get("scenes_train")
    for record in records:
        for annotation in record["annotations"]:
            annotation["category_id"] = 2
    DatasetCatalog.register("types", lambda: records)
    MetadataCatalog.get("types").thing_classes = ["ferry", "tanker", "tug"]
    overrides = [*TRAINING_OVERRIDES, "DATASETS.TRAIN", "['types']", "SOLVER.IMS_PER_BATCH", "2"]
    try:
        assert run_default_trainer(model_zoo.get_config("infrared", overrides), tmp_path)["loss_cls"] > 0
    finally:
        DatasetCatalog.remove("types")
        MetadataCatalog.remove("types")


@pytest.mark.parametrize("weights", ["infrared", SHIPPED_MODEL])
def test_config_inherits_data_dependent_keys_from_weights(weights):
    cfg = model_zoo.get_config("infrared", ["MODEL.WEIGHTS", weights], trained=False)
    detections = DefaultPredictor(cfg)(np.dstack([make_sea_image(144, 240, SHIP_CENTERS)] * 3))["instances"].to("cpu")
    assert_same_boxes(detections[detections.scores > 0.5].pred_boxes.get_centers(), SHIP_CENTERS, 2)


@pytest.mark.parametrize("override", ["SOLVER.OPTIMIZER AdamW", "INPUT.MOSAIC.SIZE 256", "MODEL.RESNETS.DEPTH 101"])
def test_get_config_rejects_key_that_detectron2_ignores(override):
    with pytest.raises(ConfigError, match=f"{override.split()[0]} would have no effect"):
        model_zoo.get_config("kcpnet_r50", override.split())


def test_keys_specific_to_default_trainer_are_supported(registered_splits, tmp_path):
    overrides = [
        *TRAINING_OVERRIDES,
        *("INPUT.CROP.ENABLED", "True", "VIS_PERIOD", "1", "SOLVER.MOMENTUM", "0.8"),
        *("TEST.PRECISE_BN.ENABLED", "True", "TEST.PRECISE_BN.NUM_ITER", "1"),
        *("DATALOADER.SAMPLER_TRAIN", "RepeatFactorTrainingSampler", "INPUT.MOSAIC.SIZE", "0"),
    ]
    assert run_default_trainer(model_zoo.get_config("kcpnet_nano", overrides), tmp_path)["loss_cls"] > 0


def test_weight_decay_is_adapted_to_sgd_unless_overridden():
    assert model_zoo.get_config("infrared").SOLVER.WEIGHT_DECAY == get_cfg().SOLVER.WEIGHT_DECAY
    assert model_zoo.get_config("infrared", ["SOLVER.WEIGHT_DECAY", "0.05"]).SOLVER.WEIGHT_DECAY == 0.05


def test_polygon_masks_become_rotated_box_targets():
    record = make_record(make_config())
    record["instances"].gt_masks = PolygonMasks(
        [[[20, 40, 23, 44, 31, 38, 28, 34]], [[60, 50, 64, 50, 64, 54, 60, 54]]]
    )
    rotated, axis_aligned = add_rotated_boxes_from_masks(record)["instances"].gt_rotated_boxes.tensor
    assert rotated.tolist() == pytest.approx([25.5, 39, 10, 5, 36.87], abs=0.01)
    assert axis_aligned.isnan().all()


@pytest.mark.parametrize("config_name", ["kcpnet_nano", "baseline_r18", "finegrained_zf"])
def test_unfitted_config_error_names_fit_to_data(registered_splits, config_name):
    cfg = load_config(config_name, [*OFFLINE_OVERRIDES, "MODEL.ROI_BOX_HEAD.FC_DIM", "8"])
    with pytest.raises(ConfigError, match=r"kcpnet\.model_zoo\.fit_to_data"):
        build_model(cfg)
    cfg.DATASETS.TRAIN = ("scenes_train",)
    model_zoo.fit_to_data(cfg)
    assert build_model(cfg).roi_heads.num_classes == 1


@pytest.mark.parametrize("component", ["BFF-Net", "CA-Net", "knowledge head"])
def test_documented_component_works_in_detectron2_r50_fpn(component):
    documented_overrides = read_documented_overrides()
    assert len(documented_overrides) == 3
    cfg = detectron2_zoo.get_config("COCO-Detection/faster_rcnn_R_50_FPN_1x.yaml")
    add_kcpnet_config(cfg)
    cfg.merge_from_list(documented_overrides[component])
    cfg.merge_from_list(["MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE", "4", "MODEL.RPN.POST_NMS_TOPK_TEST", "4"])
    # Without its pretrained weights, a ResNet with frozen BN diverges on inputs of the usual scale.
    cfg.merge_from_list(["MODEL.DEVICE", "cpu", "MODEL.PIXEL_STD", "[5e3, 5e3, 5e3]"])
    model = build_seeded_model(cfg)
    losses = run_training_step(model, [make_record(cfg, 64, 64, [(20, 30, 44, 42)])])
    assert ("loss_mask1" in losses) == (component == "CA-Net")
    assert ("loss_visual" in losses) == (component == "knowledge head")
    assert ("bff" in model.backbone.output_shape()) == (component == "BFF-Net")
    with torch.no_grad():
        assert model.eval()([make_record(cfg, 64, 64)])[0]["instances"].has("pred_boxes")


def test_lazy_config_trains_and_detects(registered_splits):
    cfg = LazyConfig.load(str(CONFIG_DIR / "lazy/kcpnet_r50.py"))
    overrides = [
        "model.roi_heads.batch_size_per_image=4",
        "model.pixel_std=[5e3,5e3,5e3]",
        "dataloader.train.dataset.names=scenes_train",
        "dataloader.train.total_batch_size=1",
        "dataloader.train.num_workers=0",
    ]
    LazyConfig.apply_overrides(cfg, overrides)
    cfg.model.proposal_generator.post_nms_topk = (8, 8)
    model, batch = instantiate(cfg.model), next(iter(instantiate(cfg.dataloader.train)))
    assert {"loss_visual", "loss_mask1"} < set(run_training_step(model, batch))
    cfg.optimizer.params.model = model
    instantiate(cfg.optimizer).step()
    assert instantiate(cfg.lr_multiplier)(0.1) > 0.9
    with torch.no_grad():
        assert model.eval()(batch)[0]["instances"].has("pred_boxes")


def test_get_builds_model_with_or_without_trained_weights():
    name = "roi_heads.box_predictor.cls_score.weight"
    expected = ModelFile.load("infrared").state[name].float()
    assert torch.equal(model_zoo.get("infrared", trained=True, device="cpu").state_dict()[name], expected)
    assert not torch.equal(model_zoo.get("infrared", device="cpu").state_dict()[name], expected)
    with pytest.raises(ModelError, match="no trained weights"):
        model_zoo.get("kcpnet_r50", trained=True)
    with pytest.raises(ConfigError, match="fit_to_data"):
        model_zoo.get("kcpnet_nano")
