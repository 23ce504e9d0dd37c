"""Tests that a model's recorded split determines the held-out images when it is resumed or evaluated."""

import json
import shutil
from pathlib import Path

import pytest
from tiny import SHORT_RUN_OVERRIDES

from kcpnet.cli import main
from kcpnet.data import load_dataset
from kcpnet.data.split_record import SplitRecord
from kcpnet.data.synthesis.demo_scenes import write_demo_dataset
from kcpnet.jobs import evaluation
from kcpnet.model_file import ModelFile

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("pytorch_runtime")]

V0_2_RUN_DIR = Path(__file__).parents[1] / "fixtures/release_0_2_0"


def get_filenames(samples):
    return [sample.path.name for sample in samples]


@pytest.fixture
def evaluated_filenames(monkeypatch):
    """The names of the images that `kcpnet eval` has evaluated, by split."""
    filenames, original_evaluate_split = {}, evaluation.evaluate_split

    def record_and_evaluate(cfg, model, dataset, split, **kwargs):
        filenames[split] = get_filenames(dataset.splits[split])
        return original_evaluate_split(cfg, model, dataset, split, **kwargs)

    monkeypatch.setattr(evaluation, "evaluate_split", record_and_evaluate)
    return filenames


def test_v0_2_run_keeps_its_split_and_records_it_on_resume(tmp_path, evaluated_filenames):
    data, run_directory = tmp_path / "data", shutil.copytree(V0_2_RUN_DIR, tmp_path / "run")
    write_demo_dataset(data, {"a": 14}, size=128)
    v0_2_dataset = load_dataset(data, record=SplitRecord.decode(None))
    expected = {split: get_filenames(v0_2_dataset.splits[split]) for split in ("val", "test")}
    assert expected != {split: get_filenames(load_dataset(data).splits[split]) for split in expected}
    assert main(["eval", "--data", str(data), "--out", str(run_directory)]) == 0
    assert evaluated_filenames == expected

    overrides = ["SOLVER.MAX_ITER", "401", "SEED", "0", "OUTPUT_DIR", str(run_directory)]
    assert main(["train", "--resume", "--data", str(data), *overrides]) == 0
    recorded_paths = json.loads((run_directory / "split.json").read_text())
    assert [Path(path).name for path in recorded_paths["train"]] == get_filenames(v0_2_dataset.splits["train"])

    write_demo_dataset(data, {"b": 6}, size=128, seed=1)
    moved_data = shutil.move(data, tmp_path / "moved")
    model_path = shutil.copy(run_directory / "model.safetensors", tmp_path)
    assert main(["eval", "--data", str(moved_data), "--weights", model_path, "--out", str(tmp_path / "out")]) == 0
    assert expected == {
        split: [name for name in names if name.startswith("a")] for split, names in evaluated_filenames.items()
    }


def test_training_split_is_evaluated_only_on_request(scenes, tmp_path, evaluated_filenames, capsys):
    data_args = ["--data", str(scenes), "--format", "voc"]
    overrides = [*SHORT_RUN_OVERRIDES, "DATASETS.TRAIN", "['trainval']", "DATASETS.TEST", "[]"]
    assert main(["train", *data_args, *overrides, "OUTPUT_DIR", str(tmp_path)]) == 0
    assert len(ModelFile.load(tmp_path / "model.safetensors").split.trained) == 21
    assert main(["eval", *data_args, "--out", str(tmp_path)]) == 0
    assert list(evaluated_filenames) == ["test"]
    capsys.readouterr()
    assert main(["eval", *data_args, "--out", str(tmp_path), "--split", "val"]) == 0
    assert "val" in evaluated_filenames
    assert "trained on every image of val" in capsys.readouterr().out
    assert main(["eval", "--data", str(scenes), "--format", "coco", "--out", str(tmp_path)]) != 0
