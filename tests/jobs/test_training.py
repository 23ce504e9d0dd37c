"""End-to-end tests of training, evaluation and ablation through the command line."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from conftest import ROOT
from rasters import write_raster
from tiny import OFFLINE_OVERRIDES, SHORT_RUN_OVERRIDES

from kcpnet import Detector
from kcpnet.checkpoint.training_checkpoint import load_checkpoint
from kcpnet.cli import main
from kcpnet.data.synthesis.demo_scenes import write_demo_dataset
from kcpnet.data.transforms.mapper import TrainingMapper
from kcpnet.engine import Trainer
from kcpnet.engine.mining import MiningPolicy
from kcpnet.model_file import ModelFile
from kcpnet.modeling.roi_heads.crop_verifier import VERIFIER_STATE_PREFIX

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("few_rehearsal_scenes")]

TRAIN_NET_COMMAND = [sys.executable, ROOT / "projects/KCPNet/train_net.py"]
CONFIG_FILE = str(ROOT / "projects/KCPNet/kcpnet/configs/kcpnet_nano.yaml")


def run_training(data, output_directory, *args):
    overrides = [*SHORT_RUN_OVERRIDES, "OUTPUT_DIR", str(output_directory)]
    return main(["train", "--data", str(data), *overrides, *map(str, args)])


def run_evaluation(data, weights, output_directory, *args):
    return main(["eval", "--data", str(data), "--weights", str(weights), "--out", str(output_directory), *args])


def read_metrics(output_directory, split="val"):
    return json.loads((output_directory / "eval" / split / "metrics.json").read_text())


@pytest.fixture(scope="module")
def run_directory(scenes, tmp_path_factory):
    """The output directory of a run from random weights that is long enough to learn."""
    directory = tmp_path_factory.mktemp("run")
    overrides = [
        *SHORT_RUN_OVERRIDES,
        *("SOLVER.MAX_ITER", "400", "SOLVER.WARMUP_ITERS", "10", "SOLVER.IMS_PER_BATCH", "4"),
        *("SOLVER.BASE_LR", "0.002", "TEST.EVAL_PERIOD", "200", "OUTPUT_DIR", directory),
    ]
    command = [*TRAIN_NET_COMMAND, "--config-file", CONFIG_FILE, "--data", scenes, *overrides]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 0 and "Traceback" not in process.stderr, process.stderr
    return directory


@pytest.fixture
def model_path(run_directory):
    """The model file in `run_directory`."""
    return run_directory / "model.safetensors"


def test_trained_model_generalizes_to_unseen_images(model_path, tmp_path):
    # The run's own validation split has four ships, too few for a stable AP.
    write_demo_dataset(tmp_path / "unseen", {"test": 80}, size=128, seed=1)
    assert run_evaluation(tmp_path / "unseen", model_path, tmp_path, "--split", "test") == 0
    assert read_metrics(tmp_path, "test")["AP50"] > 50


def test_every_loss_is_logged_to_every_writer(run_directory):
    log = (run_directory / "log.txt").read_text()
    records = [json.loads(line) for line in (run_directory / "metrics.json").read_text().splitlines()]
    events = next(run_directory.glob("events.out.tfevents.*")).read_bytes()
    for name in ("loss_cls", "loss_rpn_cls", "loss_mask1", "loss_mask2", "loss_visual", "loss_visual_unweighted"):
        assert f"{name}:" in log and name in records[0] and name.encode() in events
    assert "eta:" in log and "eta_seconds" in records[0] and b"eta_seconds" in events
    assert records[-1]["test/bbox/AP50"] == read_metrics(run_directory, "test")["AP50"]


@pytest.mark.parametrize("filename", ["model.safetensors", "model_final.pth"])
def test_evaluation_reproduces_training_metrics(run_directory, scenes, tmp_path, filename):
    assert run_evaluation(scenes, run_directory / filename, tmp_path, "--features") == 0
    assert read_metrics(tmp_path, "test")["AP"] == pytest.approx(read_metrics(run_directory, "test")["AP"], abs=0.01)
    assert set(read_metrics(tmp_path)["feature_errors"]) == {"geometry", "hog", "glcm", "contrast"}
    assert (tmp_path / "eval/val/precision_recall.png").exists()


def test_eval_only_uses_model_in_output_directory(run_directory, model_path, scenes, tmp_path):
    shutil.copy(model_path, tmp_path)
    assert run_training(scenes, tmp_path, "--config-file", CONFIG_FILE, "--eval-only") == 0
    assert read_metrics(tmp_path)["F1"] == pytest.approx(read_metrics(run_directory)["F1"])


def test_model_file_is_self_contained(run_directory, model_path):
    assert ModelFile.load(model_path).class_names == ["ship"]
    assert Detector(model_path).score_threshold == read_metrics(run_directory)["score_threshold"] != 0.5
    assert str(run_directory).encode() not in model_path.read_bytes()


def test_seed_determines_trained_weights(scenes, tmp_path):
    def train_state_dict(name, seed):
        # Mining is disabled because its budget depends on the wall time.
        overrides = ["SEED", seed, "INPUT.MINING.AT", "[]", "DATALOADER.NUM_WORKERS", 2, "DATASETS.TEST", "[]"]
        assert run_training(scenes, tmp_path / name, *overrides) == 0
        return ModelFile.load(tmp_path / name / "model.safetensors").state

    first, repeated, reseeded = train_state_dict("a", 5), train_state_dict("b", 5), train_state_dict("c", 6)
    torch.testing.assert_close(repeated, first, rtol=0, atol=0)
    assert not all(torch.equal(reseeded[name], first[name]) for name in first)


def test_resume_restores_complete_training_state(scenes, tmp_path, monkeypatch):
    snapshots, original_run_step = [], Trainer.run_step

    def take_snapshot(trainer):
        optimizer_state = trainer.optimizer.state_dict()["state"]
        moments = {index: state["exp_avg"].clone() for index, state in optimizer_state.items()}
        weights = [
            {name: tensor.clone() for name, tensor in model.state_dict().items()}
            for model in (trainer.raw_model, trainer.ema.module)
        ]
        return [trainer.iter, trainer.get_learning_rates(), moments, weights, trainer.hard_examples]

    def interrupt_once_at_step_three(trainer):
        if trainer.iter == 3:
            snapshots.append(take_snapshot(trainer))
            if len(snapshots) == 1:
                raise KeyboardInterrupt
        original_run_step(trainer)

    monkeypatch.setattr(Trainer, "run_step", interrupt_once_at_step_three)
    with pytest.raises(KeyboardInterrupt):
        run_training(scenes, tmp_path, "SOLVER.CHECKPOINT_PERIOD", 3)
    assert run_training(scenes, tmp_path, "--resume") == 0
    torch.testing.assert_close(snapshots[1], snapshots[0], rtol=0, atol=0)
    assert load_checkpoint(tmp_path / "model_final.pth").training["step"] == 4


def test_mapper_follows_mining_and_geometric_augmentation_schedules(scenes, tmp_path, monkeypatch):
    mapper_states, original_mosaic = [], TrainingMapper.make_mosaic

    def record_state(mapper, rng):
        mapper_states.append((mapper.hard_examples is not None, mapper.disable_geometric_augmentation))
        return original_mosaic(mapper, rng)

    monkeypatch.setattr(TrainingMapper, "make_mosaic", record_state)
    monkeypatch.setattr("kcpnet.engine.mining.DEFAULT_POLICY", MiningPolicy(time_fraction=100, pixel_fraction=100))
    overrides = ["INPUT.MINING.IMAGES", 8, "DATALOADER.NUM_WORKERS", 0, "DATASETS.TEST", "[]"]
    assert run_training(scenes, tmp_path, *overrides) == 0
    assert mapper_states[::2] == [(False, False), (False, False), (True, False), (True, True)]


def test_existing_model_is_replaced_only_with_overwrite(model_path, scenes, tmp_path, capsys):
    shutil.copy(model_path, tmp_path)
    for flags in ([], ["--resume"]):
        assert run_training(scenes, tmp_path, *flags) == 1
        assert "--overwrite" in capsys.readouterr().err
    assert run_training(scenes, tmp_path, "--overwrite", "MODEL.TIMM.NAME", "no_such_net") == 1
    assert (tmp_path / "model.safetensors").read_bytes() == model_path.read_bytes()
    assert run_training(scenes, tmp_path, "--overwrite") == 0
    assert (tmp_path / "model.safetensors").read_bytes() != model_path.read_bytes()


@pytest.mark.parametrize("has_new_class", [False, True])
def test_fine_tuning_replaces_class_layers_only_for_new_classes(model_path, scenes, tmp_path, has_new_class):
    data = shutil.copytree(scenes, tmp_path / "data")
    if has_new_class:
        for path in sorted((data / "Annotations").glob("*.xml"))[::2]:
            path.write_text(path.read_text().replace(">ship<", ">tanker<"))
    assert run_training(data, tmp_path / "out", "--init", model_path, "SOLVER.BASE_LR", 1e-30) == 0
    before, after = ModelFile.load(model_path), ModelFile.load(tmp_path / "out/model.safetensors")
    assert after.class_names == (["ship", "tanker"] if has_new_class else ["ship"])
    assert ("New classes: ['tanker']" in (tmp_path / "out/log.txt").read_text()) == has_new_class
    changed_names = [
        name for name, tensor in after.state.items() if tensor.ndim > 1 and not torch.equal(tensor, before.state[name])
    ]
    # The verifier has one output per class, so a new class replaces all of its layers.
    verifier_names = [name for name in after.state if VERIFIER_STATE_PREFIX in name and after.state[name].ndim > 1]
    class_layer_names = {"roi_heads.box_predictor.cls_score.weight", *verifier_names}
    assert set(changed_names) == (class_layer_names if has_new_class else set())


def test_training_combines_several_multi_band_datasets(tmp_path):
    box_xml = "<bndbox><xmin>40</xmin><ymin>44</ymin><xmax>60</xmax><ymax>52</ymax></bndbox>"
    image = np.random.default_rng(0).integers(20, 40, (96, 96, 5), np.uint8)
    image[44:52, 40:60] += 150
    for name in ("tanker/a", "tanker/b", "mixed/c", "mixed/d", "empty/e"):
        write_raster(tmp_path / f"{name}.tif", image)
    for name, class_name in {"tanker/a": "tanker", "tanker/b": "tanker", "mixed/c": "tug", "mixed/d": "ferry"}.items():
        annotation_xml = f"<annotation><object><name>{class_name}</name>{box_xml}</object></annotation>"
        (tmp_path / f"{name}.xml").write_text(annotation_xml)
    args = ["--data", tmp_path / "mixed", "--ship-free", tmp_path / "empty", "--bands", "1,2,3,5"]
    assert run_training(tmp_path / "tanker", tmp_path / "out", *args) == 0
    model_file = ModelFile.load(tmp_path / "out/model.safetensors")
    assert model_file.class_names == ["ferry", "tanker", "tug"]
    assert read_metrics(tmp_path / "out")["images"] == 2
    assert (model_file.cfg.INPUT.FORMAT, len(model_file.cfg.MODEL.PIXEL_MEAN)) == ("BANDS", 4)
    assert "3 train" in (tmp_path / "out/log.txt").read_text()
    assert str(tmp_path).encode() not in (tmp_path / "out/model.safetensors").read_bytes()


def test_distributed_run_reports_same_metrics_as_single_process_evaluation(model_path, scenes, tmp_path):
    output_directory = tmp_path / "distributed"
    args = ["--data", scenes, "--init", model_path, "--num-gpus", "2", *SHORT_RUN_OVERRIDES]
    subprocess.run([*TRAIN_NET_COMMAND, *args, "OUTPUT_DIR", output_directory], check=True, timeout=300)
    assert run_evaluation(scenes, output_directory / "model.safetensors", tmp_path) == 0
    assert read_metrics(output_directory)["AP"] == pytest.approx(read_metrics(tmp_path)["AP"], abs=0.01)
    assert read_metrics(tmp_path)["AP"] > 0


def test_paper_config_trains_on_whole_images(scenes, tmp_path):
    overrides = [
        *OFFLINE_OVERRIDES,
        *("MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE", "8", "MODEL.RPN.POST_NMS_TOPK_TEST", "4"),
        *("DATALOADER.NUM_WORKERS", "1", "DATASETS.TEST", "[]", "SOLVER.MAX_ITER", "2", "OUTPUT_DIR", str(tmp_path)),
    ]
    assert main(["train", "--config-file", "kcpnet_r50", "--data", str(scenes), *overrides]) == 0
    assert load_checkpoint(tmp_path / "model_final.pth").training["step"] == 2


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["SOLVER.NO_SUCH_KEY", 1], "NO_SUCH_KEY"),
        (["--config-file", "missing.yaml"], "kcpnet_lite"),
        (["DATASETS.TRAIN", "['other']"], "no images in a split 'other'"),
        (["MODEL.TIMM.NAME", "no_such_net"], "MODEL.TIMM.WEIGHTS"),
        (["SOLVER.BASE_LR", 1e30], "diverged"),
        (["SOLVER.LR_SCHEDULER_NAME", "no_such_schedule"], "cannot start"),
        (["OUTPUT_DIR", os.fsdecode(b"caf\xe9")], "not UTF-8"),
        (["--init", CONFIG_FILE], "not a KCPNet model file"),
    ],
)
def test_error_message_names_cause(scenes, tmp_path, capsys, monkeypatch, args, message):
    monkeypatch.chdir(tmp_path)
    sys.stderr.reconfigure(errors="backslashreplace")  # The error handler of the real stderr.
    assert run_training(scenes, tmp_path, *args) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "model.safetensors").exists()


def test_init_rejects_partially_matching_weights(model_path, scenes, tmp_path, capsys):
    assert run_training(scenes, tmp_path, "--init", model_path, "MODEL.ATTENTION.ENABLED", False) == 1
    assert "is unexpected" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--init"], "not a readable KCPNet checkpoint"),
        (["MODEL.TIMM.PRETRAINED", True, "MODEL.TIMM.WEIGHTS"], "cannot load the backbone"),
    ],
)
def test_loading_weights_does_not_execute_pickled_code(scenes, tmp_path, capsys, args, message):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "executed"),)

    torch.save({"model": Payload()}, tmp_path / "payload.pth")
    assert run_training(scenes, tmp_path / "out", *args, tmp_path / "payload.pth") == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "executed").exists()


def test_ablation_skips_finished_runs_and_rejects_other_settings(scenes, tmp_path, capsys):
    args = ["ablate", "--data", str(scenes), "--out", str(tmp_path), "--designs", "net1", "--jobs", "2"]
    args += SHORT_RUN_OVERRIDES
    path = tmp_path / "net1/seed1/model.safetensors"
    assert main([*args, "--seeds", "2"]) == 0
    table, modification_time = capsys.readouterr().out, path.stat().st_mtime_ns
    assert "±" in table and "84.53" in table
    assert main([*args, "--seeds", "2"]) == 0
    assert capsys.readouterr().out == table
    assert path.stat().st_mtime_ns == modification_time
    assert main([*args, "SOLVER.MAX_ITER", "5", "--seeds", "1"]) == 1
    assert "other data or settings" in capsys.readouterr().err
