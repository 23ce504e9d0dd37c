"""Tests of training that is killed, runs out of disk space, or is distributed over several processes."""

import errno
import os
import shutil
import signal
import subprocess
import sys
from dataclasses import replace
from functools import partial

import pytest
import torch
from detectron2.modeling import build_model
from detectron2.utils import comm
from tiny import SHORT_RUN_OVERRIDES

from kcpnet import load_config
from kcpnet.checkpoint.training_checkpoint import find_last_checkpoint, load_checkpoint
from kcpnet.cli import main
from kcpnet.data import load_dataset
from kcpnet.data.statistics import fit_config
from kcpnet.engine import Cluster, build_trainer
from kcpnet.engine.launch import launch
from kcpnet.structures import Annotations

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")]

KILL_DURING_CHECKPOINT_SCRIPT = """
import os, signal, sys
from kcpnet.cli import main

def truncate_and_kill(descriptor, original_fsync=os.fsync):
    directory = os.path.dirname(os.readlink(f"/proc/self/fd/{descriptor}"))
    if os.path.exists(f"{directory}/model_0000001.pth") and os.fstat(descriptor).st_size > 100_000:
        os.ftruncate(descriptor, os.fstat(descriptor).st_size // 2)
        os.kill(os.getpid(), signal.SIGKILL)
    original_fsync(descriptor)

os.fsync = truncate_and_kill
main(sys.argv[1:])
"""


def make_train_args(data, output_directory, *args):
    overrides = [*SHORT_RUN_OVERRIDES, "SOLVER.CHECKPOINT_PERIOD", "1", "OUTPUT_DIR", str(output_directory)]
    return ["train", "--data", str(data), *overrides, *args]


def assert_resumes_from_step_two(data, output_directory):
    assert load_checkpoint(find_last_checkpoint(output_directory)).training["step"] == 2
    assert main(make_train_args(data, output_directory, "--resume")) == 0
    assert "Resuming after step 2" in (output_directory / "log.txt").read_text()
    state = load_checkpoint(output_directory / "model_final.pth").training
    assert state["step"] == state["ema_steps"] == state["optimizer"][0]["step"] == 4
    assert not list(output_directory.glob("*.partial"))


def test_resume_after_kill_during_checkpoint_write(scenes, tmp_path):
    command = [sys.executable, "-c", KILL_DURING_CHECKPOINT_SCRIPT, *make_train_args(scenes, tmp_path)]
    assert subprocess.run(command, capture_output=True).returncode == -signal.SIGKILL
    assert_resumes_from_step_two(scenes, tmp_path)


def test_resume_after_full_disk(scenes, tmp_path, capsys, monkeypatch):
    def raise_disk_full(descriptor):
        if (tmp_path / "model_0000001.pth").exists() and os.fstat(descriptor).st_size > 100_000:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", raise_disk_full)
        assert main(make_train_args(scenes, tmp_path)) == 1
    stderr = capsys.readouterr().err
    assert "No space left" in stderr and "model_0000002.pth" in stderr and "--resume" in stderr
    assert_resumes_from_step_two(scenes, tmp_path)


def test_metrics_are_recomputed_after_annotations_change(scenes, tmp_path):
    data = shutil.copytree(scenes, tmp_path / "data")
    metrics = []
    for _ in range(2):
        assert main(["eval", "--data", str(data), "--split", "val", "--out", str(tmp_path)]) == 0
        metrics.append((tmp_path / "eval/val/metrics.json").read_text())
        for path in sorted((data / "Annotations").iterdir())[::2]:
            path.write_text("")
    assert metrics[0] != metrics[1]


def train_with_ships_only_on_rank_zero(data, output_directory):
    rank, samples = comm.get_rank(), load_dataset(data).get_samples("train")
    overrides = [*SHORT_RUN_OVERRIDES, "INPUT.MINING.AT", "[]", "MODEL.ROI_HEADS.NUM_CLASSES", "1"]
    cfg = load_config("kcpnet_lite", overrides)
    cfg.OUTPUT_DIR = str(output_directory)
    fit_config(cfg, samples)
    if rank:
        cfg.INPUT.MOSAIC.SHIP_FRACTION = 0.0
        samples = [replace(sample, annotations=Annotations(sample.boxes[:0], sample.classes[:0])) for sample in samples]
    torch.manual_seed(rank)
    trainer = build_trainer(cfg, build_model(cfg), samples, ["ship"])
    initial_weight = trainer.raw_model.roi_heads.box_predictor.bbox_pred.weight.detach().clone()
    trainer.fit(dict, dict)
    assert not torch.equal(trainer.raw_model.roi_heads.box_predictor.bbox_pred.weight, initial_weight)
    state = {"raw": dict(trainer.raw_model.named_parameters()), "final": trainer.get_synchronized_model().state_dict()}
    torch.save(state, output_directory / f"rank{rank}.pt")


def test_ranks_stay_synchronized_when_one_has_no_ships(scenes, tmp_path):
    launch(partial(train_with_ships_only_on_rank_zero, scenes, tmp_path), Cluster(2), "cpu")
    torch.testing.assert_close(*(torch.load(tmp_path / f"rank{rank}.pt") for rank in (0, 1)), rtol=0, atol=0)


def test_worker_error_is_reported_without_traceback(scenes, tmp_path, capfd):
    assert main(make_train_args(scenes, tmp_path, "--num-gpus", "2", "MODEL.TIMM.NAME", "no_such_net")) == 1
    stderr = capfd.readouterr().err
    assert "MODEL.TIMM.WEIGHTS" in stderr and "Traceback" not in stderr
