"""Tests of the replacement of one run's files by another's, with a process that stops at every file operation."""

import os
from itertools import count

import pytest

from kcpnet.errors import OutputError
from kcpnet.jobs.workspace import open_workspace, select_workspace
from kcpnet.utils.files import write_output

RUN_FILES = ["model.safetensors", "model_final.pth", "config.yaml", "eval/val/metrics.json", "metrics.json"]


class Killed(BaseException):
    """Stands for SIGKILL, in that no `except Exception` handler runs."""


def write_run(output_directory, label, extra_names=(), *, overwrite=False, finish=True):
    with open_workspace(output_directory, resume=False, overwrite=overwrite) as workspace:
        for name in (*RUN_FILES, *extra_names):
            write_output(workspace.directory / name, label)
        if not finish:
            raise Killed


def read_files(directory):
    paths = (path for path in directory.rglob("*") if path.is_file() and ".kcpnet" not in path.parts)
    return {path.relative_to(directory).as_posix(): path.read_text() for path in paths}


def kill_at_operation(monkeypatch, operation_index):
    """Make every deletion and rename raise `Killed`, from the one with `operation_index` on."""
    indices = count()

    def wrap_operation(operation):
        def run_operation(*args, **kwargs):
            if next(indices) >= operation_index:
                raise Killed
            return operation(*args, **kwargs)

        return run_operation

    for name in ("unlink", "replace", "rename", "rmdir"):
        monkeypatch.setattr(os, name, wrap_operation(getattr(os, name)))


def test_replacement_completes_after_kill_at_any_operation(tmp_path, monkeypatch):
    for operation_index in count():
        directory = tmp_path / str(operation_index)
        write_run(directory, "old", ["model_0000009.pth", "eval/test/metrics.json", "events.out.tfevents.1.kcpnet"])
        with pytest.raises(Killed):
            write_run(directory, "abandoned", ["model_0000005.pth"], overwrite=True, finish=False)
        with pytest.raises(Killed):
            write_run(directory, "new", overwrite=True, finish=False)
        try:
            with monkeypatch.context() as patch, open_workspace(directory, resume=True, overwrite=False):
                kill_at_operation(patch, operation_index)
        except Killed:
            with open_workspace(directory, resume=True, overwrite=False) as workspace:
                assert workspace.checkpoint_path.read_text() == "new"
            assert read_files(directory) == dict.fromkeys(RUN_FILES, "new")
        else:
            break
    assert operation_index > 20
    assert read_files(directory) == dict.fromkeys(RUN_FILES, "new")
    assert not list(directory.glob("pending*"))


def test_unfinished_replacement_leaves_earlier_run_unchanged(tmp_path):
    write_run(tmp_path, "old")
    with pytest.raises(Killed):
        write_run(tmp_path, "new", overwrite=True, finish=False)
    assert dict.fromkeys(RUN_FILES, "old").items() <= read_files(tmp_path).items()
    with pytest.raises(OutputError, match="pending-run-1 has not finished"):
        select_workspace(tmp_path, resume=False, overwrite=False)


def test_resume_rejects_replacement_without_checkpoint(tmp_path):
    write_run(tmp_path, "old")
    with pytest.raises(Killed), open_workspace(tmp_path, resume=False, overwrite=True):
        raise Killed
    with pytest.raises(OutputError, match="before its first checkpoint"):
        select_workspace(tmp_path, resume=True, overwrite=False)
    assert select_workspace(tmp_path, resume=True, overwrite=True).checkpoint_path is None


def test_rejected_replacement_does_not_block_resume(tmp_path):
    write_run(tmp_path, "old")
    with pytest.raises(ValueError, match="invalid"), open_workspace(tmp_path, resume=False, overwrite=True):
        raise ValueError("invalid config")
    assert select_workspace(tmp_path, resume=True, overwrite=False).checkpoint_path == tmp_path / "model_final.pth"


def test_user_directory_with_pending_name_is_not_used(tmp_path):
    write_run(tmp_path, "old")
    (tmp_path / "pending-run-1").mkdir()
    (tmp_path / "pending-run-1/model_final.pth").write_text("user")
    write_run(tmp_path, "new", overwrite=True)
    assert read_files(tmp_path) == dict.fromkeys(RUN_FILES, "new") | {"pending-run-1/model_final.pth": "user"}
