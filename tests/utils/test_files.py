"""Atomic writes, checksum markers and directory locks."""

import os
import shutil
import threading

import pytest

from kcpnet.errors import OutputError
from kcpnet.utils import files
from kcpnet.utils.files import (
    atomic_write,
    open_exact_output,
    remove_unmodified_output,
    write_output,
    write_output_with_backup,
)
from kcpnet.utils.locking import lock_directory


def write_exact_output(path, content):
    with open_exact_output(path) as file:
        file.write(content)


def test_unmodified_output_is_overwritten_and_has_one_checksum_marker(tmp_path):
    for text in ("first", "second", "second"):
        assert write_output(tmp_path / "new/a.txt", text).read_text() == text
    assert [path.name for path in tmp_path.glob("new/[!.]*")] == ["a.txt"]
    assert len(list(tmp_path.glob("new/.kcpnet/*"))) == 1


def test_output_directory_can_be_moved(tmp_path):
    write_output(tmp_path / "here/a.txt", "first")
    shutil.move(tmp_path / "here", tmp_path / "there")
    assert write_output(tmp_path / "there/a.txt", "second").name == "a.txt"


def modify_preserving_size_and_mtime(path):
    file_status = write_output(path, "ours").stat()
    path.write_text("mine")
    os.utime(path, ns=(file_status.st_atime_ns, file_status.st_mtime_ns))


USER_FILE_FACTORIES = {
    "created": lambda path: path.write_text("mine"),
    "modified": modify_preserving_size_and_mtime,
    "renamed": lambda path: write_output(path.with_name("b.txt"), "mine").rename(path),
    "symlink": lambda path: path.symlink_to(write_output(path.parent / "other/a.txt", "mine")),
}


@pytest.mark.parametrize("make_user_file", USER_FILE_FACTORIES.values(), ids=USER_FILE_FACTORIES)
def test_user_file_is_preserved_and_output_is_numbered(tmp_path, caplog, make_user_file):
    path = tmp_path / "a.txt"
    make_user_file(path)
    assert [write_output(path, text).name for text in ("one", "two")] == ["a-2.txt"] * 2
    remove_unmodified_output(path)
    with pytest.raises(OutputError, match="choose another name"):
        write_exact_output(path, b"three")
    assert path.read_text() == "mine" and "a-2.txt" in caplog.text


def test_directories_and_broken_symlinks_are_preserved_but_empty_files_are_not(tmp_path):
    (tmp_path / "a.txt").mkdir()
    (tmp_path / "a-2.txt").symlink_to(tmp_path / "gone")
    (tmp_path / "a-3.txt").touch()
    assert write_output(tmp_path / "a.txt", "result").name == "a-3.txt"


def test_write_with_backup_keeps_user_files(tmp_path):
    for text in ("mine", "mine too"):
        (tmp_path / "model.pth").write_text(text)
        write_output_with_backup(tmp_path / "model.pth", b"new")
    contents = {path.name: path.read_text() for path in tmp_path.glob("model*")}
    assert contents == {"model.pth": "new", "model.earlier.pth": "mine", "model.earlier-2.pth": "mine too"}


def test_exact_output_writes_to_named_pipe(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=write_exact_output, args=(pipe, b"rows"), daemon=True).start()
    assert pipe.read_bytes() == b"rows" and pipe.is_fifo()


def test_failed_atomic_write_preserves_existing_file(tmp_path):
    (tmp_path / "a").write_text("earlier")
    with pytest.raises(OSError, match=r"No space left: '.*/a'"), atomic_write(tmp_path / "a") as file:
        file.write(b"half")
        raise OSError(28, "No space left")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"a": "earlier"}


def test_directory_lock_is_exclusive_and_released(tmp_path):
    for _ in range(2):
        with lock_directory(tmp_path), pytest.raises(OutputError, match="another run"), lock_directory(tmp_path):
            pass


def test_moving_and_removing_hash_each_file_once(tmp_path, monkeypatch):
    source, target = write_output(tmp_path / "new/a.txt", "new"), write_output(tmp_path / "a.txt", "old")
    hashed_paths, get_checksum_path = [], files._get_checksum_path
    monkeypatch.setattr(files, "_get_checksum_path", lambda path: hashed_paths.append(path) or get_checksum_path(path))
    files.move_output(source, target)
    assert target.read_text() == "new" and sorted(hashed_paths) == [target, source]
    remove_unmodified_output(target)
    assert len(hashed_paths) == 3 and not [path for path in tmp_path.rglob("*") if path.is_file()]
