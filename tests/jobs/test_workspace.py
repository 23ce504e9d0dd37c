"""Tests of a run's output directory: which files a second run replaces, and when."""

import ctypes
import json
import shutil

import pytest
from tiny import SHORT_RUN_OVERRIDES

from kcpnet.checkpoint.training_checkpoint import load_checkpoint
from kcpnet.cli import main
from kcpnet.model_file import ModelFile
from kcpnet.utils.locking import lock_directory
from kcpnet.utils.memory import disable_malloc_trimming

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("few_rehearsal_scenes")]

OVERRIDES = [
    *SHORT_RUN_OVERRIDES,
    *("DATALOADER.NUM_WORKERS", "0", "SOLVER.CHECKPOINT_PERIOD", "1"),
    *("INPUT.MINING.AT", "[]", "DATASETS.TEST", "['val']"),
]


def run_training(data, output_directory, *args):
    return main(["train", "--data", str(data), *OVERRIDES, "OUTPUT_DIR", str(output_directory), *map(str, args)])


def read_model_files(directory):
    return {path.name: path.read_bytes() for path in directory.glob("model*")}


@pytest.fixture(scope="module")
def finished_run(scenes, tmp_path_factory):
    """The output directory of a finished run. Tests must not modify it."""
    directory = tmp_path_factory.mktemp("finished")
    assert run_training(scenes, directory, "DATASETS.TEST", "['val', 'test']", "SOLVER.MAX_ITER", 5) == 0
    return directory


@pytest.fixture
def directory(finished_run, tmp_path):
    """A copy of `finished_run`."""
    return shutil.copytree(finished_run, tmp_path / "run")


def test_overwrite_removes_only_previous_run_files(scenes, directory):
    periodic_names = [f"model_000000{step}.pth" for step in (1, 2, 3)]
    assert sorted(read_model_files(directory)) == ["model.safetensors", *periodic_names, "model_final.pth"]
    names = "config.yaml eval/val/metrics.json eval/test/notes.txt eval/user/a.xml model_best.pth events.out.tfevents.1"
    user_paths = [directory / name for name in names.split()]
    for path in user_paths:
        path.parent.mkdir(exist_ok=True)
        path.write_text("user")
    previous_models = read_model_files(directory)
    (previous_events_path,) = set(directory.glob("events*")) - set(user_paths)
    previous_events = previous_events_path.read_bytes()

    assert run_training(scenes, directory, "--overwrite", "SEED", 1, "SOLVER.MAX_ITER", 2) == 0
    assert all(path.read_text() == "user" for path in user_paths)
    models = read_model_files(directory)
    assert set(models.values()) & set(previous_models.values()) == {b"user"}
    assert len(models) == 4
    assert [path.name for path in directory.glob("eval/test/[!.]*")] == ["notes.txt"]
    assert previous_events not in [path.read_bytes() for path in directory.glob("events*")]
    assert max(json.loads(line)["iteration"] for line in (directory / "metrics.json").read_text().splitlines()) <= 2
    assert "SEED: 1" in (directory / "config-2.yaml").read_text()
    assert (directory / "eval/val/metrics-2.json").exists()


def test_failed_overwrite_keeps_previous_models_and_resumes_new_run(scenes, directory, monkeypatch):
    def raise_io_error(path, content):
        raise OSError("the disk is unavailable")

    previous_models = read_model_files(directory)
    with monkeypatch.context() as patch:
        patch.setattr("kcpnet.checkpoint.training_checkpoint.write_output_with_backup", raise_io_error)
        args = ["--overwrite", "--init", directory / "model_0000001.pth", "SOLVER.MAX_ITER", 7]
        assert run_training(scenes, directory, *args) == 1
    assert previous_models.items() <= read_model_files(directory).items()
    assert run_training(scenes, directory, "--resume", "SOLVER.MAX_ITER", 7) == 0
    assert load_checkpoint(directory / "model_final.pth").training["step"] == 7
    assert read_model_files(directory)["model.safetensors"] != previous_models["model.safetensors"]


@pytest.mark.parametrize(
    ("killed_function", "can_resume"),
    [
        ("kcpnet.jobs.training.resolve_training", False),
        ("kcpnet.engine.hooks.save_checkpoint", False),
        ("kcpnet.jobs.workspace.Workspace.save_model", True),
        ("kcpnet.jobs.training.write_report", True),
        ("kcpnet.jobs.workspace.move_output", True),
    ],
)
def test_resume_after_interrupted_overwrite_never_returns_earlier_weights(
    scenes, directory, monkeypatch, killed_function, can_resume
):
    def interrupt(*_):
        raise KeyboardInterrupt

    names = ["model.safetensors", "config.yaml", "metrics.json", *(path.name for path in directory.glob("events*"))]
    previous_files = {name: (directory / name).read_bytes() for name in names}
    args = ["SEED", 7, "SOLVER.MAX_ITER", 2]
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setenv("KCPNET_TRACEBACK", "1")
        patch.setattr(killed_function, interrupt)
        run_training(scenes, directory, "--overwrite", *args)
    assert (run_training(scenes, directory, "--resume", *args) == 0) == can_resume
    if can_resume:
        assert ModelFile.load(directory / "model.safetensors").cfg.SEED == 7
        assert load_checkpoint(directory / "model_final.pth").training["step"] == 2
        assert "SEED: 7" in (directory / "config.yaml").read_text()
        assert not (directory / names[-1]).exists()
    else:
        assert {name: (directory / name).read_bytes() for name in names} == previous_files


def test_finished_run_rejects_new_training_settings(scenes, directory, capsys):
    previous_models = read_model_files(directory)
    assert run_training(scenes, directory, "--resume", "SOLVER.MAX_ITER", 5, "SOLVER.BASE_LR", 0.5) == 1
    assert "SOLVER.BASE_LR would have no effect" in capsys.readouterr().err
    assert read_model_files(directory) == previous_models


@pytest.mark.parametrize("override", [("DATASETS.TRAIN", "['missing']"), ("MODEL.TIMM.NAME", "no_such_net")])
def test_rejected_run_leaves_no_directory(scenes, tmp_path, override):
    assert run_training(scenes, tmp_path / "new/run", *override) == 1
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("max_iter", [1, 8])
def test_divergence_keeps_previous_models(scenes, directory, capfd, max_iter):
    previous_models = read_model_files(directory)
    overrides = ["SOLVER.BASE_LR", 1e45, "SOLVER.WARMUP_ITERS", 0, "SOLVER.MAX_ITER", max_iter]
    assert run_training(scenes, directory, "--overwrite", "--init", directory / "model.safetensors", *overrides) == 1
    assert read_model_files(directory) == previous_models
    output = "".join(capfd.readouterr())
    assert "SOLVER.BASE_LR" in output and "Traceback" not in output


def test_model_is_saved_before_evaluation(scenes, tmp_path, monkeypatch):
    def raise_memory_error(*_):
        raise MemoryError

    monkeypatch.setattr("kcpnet.jobs.training.evaluate_split", raise_memory_error)
    monkeypatch.delenv("KCPNET_TRACEBACK", raising=False)
    assert run_training(scenes, tmp_path, "SOLVER.MAX_ITER", 1) == 1
    assert ModelFile.load(tmp_path / "model.safetensors").class_names == ["ship"]


def test_training_does_not_append_to_user_files(scenes, tmp_path, capsys):
    for name in ("log.txt", "metrics.json"):
        (tmp_path / name).write_text('{"user": 1}')
    assert run_training(scenes, tmp_path) == 1
    assert "metrics.json is not a training log" in capsys.readouterr().err
    (tmp_path / "metrics.json").unlink()
    assert run_training(scenes, tmp_path, "SOLVER.MAX_ITER", 1) == 0
    assert (tmp_path / "log.txt").read_text() == '{"user": 1}'
    assert "Wrote" in (tmp_path / "log-2.txt").read_text()


@pytest.mark.parametrize(
    "command", ["train --overwrite OUTPUT_DIR", "train --resume OUTPUT_DIR", "ablate --out", "demo --out"]
)
def test_locked_directory_is_rejected(scenes, tmp_path, capsys, command):
    with lock_directory(tmp_path):
        assert main([*command.split(), str(tmp_path), "--data", str(scenes)]) == 1
    assert "another run is using" in capsys.readouterr().err
    assert not list(tmp_path.glob("[!.]*"))


def test_demo_does_not_overwrite_user_run(scenes, finished_run, tmp_path):
    previous_models = read_model_files(shutil.copytree(finished_run, tmp_path / "demo-run"))
    (tmp_path / "detections.png").write_text("user")
    args = ["demo", "--data", str(scenes), "--out", str(tmp_path), *SHORT_RUN_OVERRIDES, "SOLVER.MAX_ITER", "1"]
    for _ in range(2):
        assert main(args) == 0
    names = sorted(path.name for path in tmp_path.glob("de*"))
    assert names == ["demo-run", "demo-run-2", "detections-2.png", "detections.png"]
    assert read_model_files(tmp_path / "demo-run") == previous_models
    assert (tmp_path / "detections.png").read_text() == "user"


def test_in_process_run_does_not_configure_malloc(scenes, tmp_path, monkeypatch):
    symbols = []

    class RecordingLibrary(ctypes.CDLL):
        def __getitem__(self, name):
            symbols.append(name)
            return super().__getitem__(name)

    monkeypatch.setattr(ctypes, "CDLL", RecordingLibrary)
    assert run_training(scenes, tmp_path, "SOLVER.MAX_ITER", 1) == 0
    assert "mallopt" not in symbols
    disable_malloc_trimming()
    assert "mallopt" in symbols
