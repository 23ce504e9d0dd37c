"""The output directory of a training run.

A run that replaces an earlier one writes to a subdirectory pending-run-N/, so the two never share a file. When it has
finished, the earlier run's files are removed and its own are moved up. A phase file records the progress of that
replacement, and the next run completes it if the process is killed in between.
"""

import json
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from ..checkpoint.header import MODEL_FILENAME
from ..checkpoint.training_checkpoint import (
    LAST_CHECKPOINT_FILENAME,
    check_finite_weights,
    find_last_checkpoint,
    list_checkpoints,
)
from ..engine.trainer import METRICS_FILENAME, TENSORBOARD_SUFFIX
from ..errors import OutputError
from ..model_file import ModelFile
from ..utils.files import (
    STATE_DIRECTORY_NAME,
    atomic_write,
    back_up_user_file,
    can_overwrite,
    move_output,
    record_checksum,
    remove_checksum,
    remove_empty_directories,
    remove_unmodified_output,
    write_output_with_backup,
)
from ..utils.locking import lock_directory

logger = logging.getLogger(__name__)

EVALUATION_DIRECTORY = "eval"
CONFIG_FILENAME = "config.yaml"
SPLIT_FILENAME = "split.json"
_TENSORBOARD_PATTERN = "events.out.tfevents.*"
_PENDING_PREFIX = "pending-run-"
_PHASE_PATH = Path(STATE_DIRECTORY_NAME, "phase")
# The phases of a pending run, in order.
_TRAINING, _REMOVING, _MOVING = "training", "removing", "moving"


def list_model_files(directory: Path) -> list[Path]:
    """Return the checkpoints in `directory`, followed by its model file if it has one."""
    return [*list_checkpoints(directory), *directory.glob(MODEL_FILENAME)]


@dataclass(frozen=True)
class Workspace:
    """Where a training run writes.

    Attributes:
        directory: OUTPUT_DIR, or a subdirectory of it while the run is replacing an earlier one.
        checkpoint_path: the checkpoint in `directory` to resume from, if any.
    """

    directory: Path
    checkpoint_path: Path | None

    @contextmanager
    def track_event_logs(self) -> Iterator[None]:
        """Start new event logs unless the run resumes, and record their checksums on exit."""
        if not self.checkpoint_path:
            _remove_event_logs(self.directory)
        user_files = {path for path in _list_event_logs(self.directory) if not can_overwrite(path)}
        try:
            yield
        finally:
            with suppress(OSError):  # On a full disk, do not mask the exception that is propagating.
                for path in set(_list_event_logs(self.directory)) - user_files:
                    record_checksum(path)

    def save_model(self, model_file: ModelFile) -> Path:
        """Write the model file and return its path."""
        check_finite_weights(model_file)
        write_output_with_backup(self.directory / MODEL_FILENAME, model_file.to_bytes())
        return self.directory / MODEL_FILENAME


def select_workspace(output_directory: Path, *, resume: bool, overwrite: bool) -> Workspace:
    """Decide where a run writes and what it resumes from. Nothing is modified.

    Args:
        output_directory: the run's OUTPUT_DIR.
        resume: whether to continue the most recently started run, if it has a checkpoint.
        overwrite: whether the run may replace an earlier run.

    Raises:
        OutputError: if `output_directory` holds files that the run must not replace, or its name is not UTF-8.
    """
    if os.fsencode(output_directory).decode(errors="replace") != str(output_directory):
        raise OutputError(
            f"TensorBoard cannot write to {output_directory}, whose name is not UTF-8; choose another OUTPUT_DIR"
        )
    metrics_path = output_directory / METRICS_FILENAME
    if not (can_overwrite(metrics_path) or _is_metrics_log(metrics_path)):
        raise OutputError(f"{metrics_path} is not a training log and would be modified; choose another OUTPUT_DIR")

    pending_directories = _list_pending_directories(output_directory)
    last_directory = pending_directories[-1] if pending_directories else output_directory
    if resume and (checkpoint_path := find_last_checkpoint(last_directory)):
        return Workspace(last_directory, checkpoint_path)
    previous_models = list_model_files(output_directory)
    if not previous_models and not pending_directories:
        return Workspace(output_directory, None)
    if overwrite:
        return Workspace(_get_next_pending_directory(output_directory), None)
    if pending_directories:
        problem = "stopped before its first checkpoint" if resume else "has not finished. Continue it with --resume"
        raise OutputError(
            f"the --overwrite run in {last_directory} {problem}. "
            "Start it again with --overwrite, or delete that directory to return to the earlier run."
        )
    raise OutputError(
        f"{output_directory} holds an earlier run's {previous_models[-1].name}. "
        "Continue it with --resume, choose another OUTPUT_DIR, or replace it with --overwrite."
    )


@contextmanager
def open_workspace(output_directory: Path, *, resume: bool, overwrite: bool) -> Iterator[Workspace]:
    """Lock `output_directory` for a run. If the block succeeds, the run replaces the earlier one.

    The arguments and exceptions are those of `select_workspace`.
    """
    with lock_directory(output_directory, log_pattern="log.txt*"):
        _complete_replacement(output_directory)
        workspace = select_workspace(output_directory, resume=resume, overwrite=overwrite)
        if workspace.directory == output_directory:
            yield workspace
            return
        # Recorded before any data is read, so that --resume cannot mistake the earlier run for this one.
        _write_phase(workspace.directory, _TRAINING)
        try:
            with lock_directory(workspace.directory):
                yield workspace
        except Exception:
            remove_empty_directories(workspace.directory)  # The run was rejected before it wrote anything.
            raise
        _write_phase(workspace.directory, _REMOVING)
        _complete_replacement(output_directory)


def _is_metrics_log(path: Path) -> bool:
    """Return whether `path` is empty or was written by Detectron2's `JSONWriter`."""
    with suppress(OSError, TypeError, ValueError), path.open("rb") as file:
        first_line = file.readline()
        return not first_line or "iteration" in json.loads(first_line)
    return False


def _list_event_logs(directory: Path) -> list[Path]:
    return [*directory.glob(METRICS_FILENAME), *directory.glob(_TENSORBOARD_PATTERN)]


def _remove_event_logs(directory: Path) -> None:
    """Remove a run's event logs. Those of a killed run have no checksums, so its metrics are kept as a backup."""
    for path in _list_event_logs(directory):
        if path.name.endswith(TENSORBOARD_SUFFIX):
            record_checksum(path)
        remove_unmodified_output(path)
    back_up_user_file(directory / METRICS_FILENAME)


def _remove_run(directory: Path) -> None:
    """Remove a run's models, event logs and unmodified reports."""
    for path in list_model_files(directory):
        remove_checksum(path)
        path.unlink()
    (directory / LAST_CHECKPOINT_FILENAME).unlink(missing_ok=True)
    _remove_event_logs(directory)
    for path in (
        directory / CONFIG_FILENAME,
        directory / SPLIT_FILENAME,
        *directory.glob(f"{EVALUATION_DIRECTORY}/*/*"),
    ):
        remove_unmodified_output(path)


def _write_phase(pending_directory: Path, phase: str) -> None:
    (pending_directory / _PHASE_PATH).parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(pending_directory / _PHASE_PATH) as file:
        file.write(phase.encode())


def _get_run_number(pending_directory: Path) -> int:
    return int(pending_directory.name.removeprefix(_PENDING_PREFIX))


def _list_pending_directories(output_directory: Path) -> list[Path]:
    """Return the directories of the unfinished replacing runs, in the order in which they started."""
    directories = [path.parents[1] for path in output_directory.glob(f"{_PENDING_PREFIX}*/{_PHASE_PATH}")]
    # The user may have made a copy, such as pending-run-1.backup.
    directories = [path for path in directories if path.name.removeprefix(_PENDING_PREFIX).isdecimal()]
    return sorted(directories, key=_get_run_number)


def _get_next_pending_directory(output_directory: Path) -> Path:
    last_number = max(map(_get_run_number, _list_pending_directories(output_directory)), default=0)
    candidates = (output_directory / f"{_PENDING_PREFIX}{number}" for number in count(last_number + 1))
    return next(path for path in candidates if not os.path.lexists(path))


def _complete_replacement(output_directory: Path) -> None:
    """If the last pending run has finished, replace all earlier runs with it. Each phase can be repeated."""
    if not (directories := _list_pending_directories(output_directory)):
        return
    *abandoned_directories, directory = directories
    phase = (directory / _PHASE_PATH).read_text()
    if phase == _TRAINING:
        return
    if phase == _REMOVING:
        for abandoned_directory in abandoned_directories:
            (abandoned_directory / METRICS_FILENAME).unlink(missing_ok=True)
            _remove_run(abandoned_directory)
            (abandoned_directory / _PHASE_PATH).unlink()
            remove_empty_directories(abandoned_directory)
        _remove_run(output_directory)
        _write_phase(directory, _MOVING)
    for path in sorted(directory.rglob("[!.]*")):
        relative_path = path.relative_to(directory)
        if path.is_file() and STATE_DIRECTORY_NAME not in relative_path.parts:
            move_output(path, output_directory / relative_path)
    (directory / _PHASE_PATH).unlink()
    remove_empty_directories(directory)
    logger.info(f"Replaced the earlier run in {output_directory} with the files of {directory.name}/")
