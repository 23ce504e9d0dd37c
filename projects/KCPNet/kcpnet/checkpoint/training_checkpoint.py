"""Crash-safe training checkpoints, with Detectron2's file names."""

import io
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ..config.renamed_keys import migrate_training_state
from ..errors import ModelError, TrainingError, wrap_errors
from ..model_file import ModelFile
from ..utils.files import (
    atomic_write,
    is_unmodified_output,
    remove_unmodified_output,
    write_output,
    write_output_with_backup,
)
from .header import resolve_model_path

LAST_CHECKPOINT_FILENAME = "last_checkpoint"
FINAL_CHECKPOINT_FILENAME = "model_final.pth"
# The optional suffix avoids a collision with an earlier run's checkpoint.
_PERIODIC_CHECKPOINT_PATTERN = re.compile(r"model_\d{7}(-\d+)?\.pth")
_MAX_PERIODIC_CHECKPOINTS = 3
# torch.save writes a zip archive.
_ZIP_SIGNATURE = b"PK\3\4"


@dataclass
class Checkpoint:
    """The state of a training run.

    Attributes:
        model: the model to evaluate. It has the EMA weights if EMA is enabled.
        training: the state that only resuming needs, from `Trainer.get_training_state`.
    """

    model: ModelFile
    training: dict[str, Any]


def list_periodic_checkpoints(directory: Path) -> list[Path]:
    """Return the periodic checkpoints in `directory`, sorted by step."""
    return sorted(path for path in directory.glob("model_*.pth") if _PERIODIC_CHECKPOINT_PATTERN.fullmatch(path.name))


def list_checkpoints(directory: Path) -> list[Path]:
    """Return the periodic checkpoints in `directory`, followed by the final checkpoint if it exists."""
    return [*list_periodic_checkpoints(directory), *directory.glob(FINAL_CHECKPOINT_FILENAME)]


def find_last_checkpoint(directory: Path) -> Path | None:
    """Return the checkpoint in `directory` that its last_checkpoint file names, or else the latest one, or None."""
    pointer_path = directory / LAST_CHECKPOINT_FILENAME
    name = pointer_path.read_text(encoding="utf-8-sig", errors="replace").strip() if pointer_path.is_file() else None
    named_paths = [path for path in directory.glob("*.pth") if path.name == name]
    # A run can be killed after it writes its first checkpoint and before it writes the pointer file.
    return max(named_paths or list_checkpoints(directory), default=None)


def check_finite_weights(model_file: ModelFile) -> None:
    """Raise `TrainingError` if a weight is NaN or infinite.

    An optimizer step can corrupt the weights before any loss shows it, and they must not replace a valid model.
    """
    if not model_file.is_finite:
        raise TrainingError(
            "training diverged: the weights are no longer finite.\n"
            "Lower SOLVER.BASE_LR or raise SOLVER.WARMUP_ITERS; --resume continues from the last checkpoint."
        )


def save_checkpoint(path: Path, checkpoint: Checkpoint) -> None:
    """Write `checkpoint` atomically, update last_checkpoint, and only then remove this run's oldest checkpoints."""
    check_finite_weights(checkpoint.model)
    # Serialize in memory, because torch.save reports a full disk as an uninformative RuntimeError.
    buffer = io.BytesIO()
    torch.save(
        {"model": checkpoint.model.state, "kcpnet": checkpoint.model.to_metadata(), "training": checkpoint.training},
        buffer,
    )
    if path.name == FINAL_CHECKPOINT_FILENAME:
        write_output_with_backup(path, buffer.getvalue())
    else:
        path = write_output(path, buffer.getvalue(), durable=True)
    with atomic_write(path.with_name(LAST_CHECKPOINT_FILENAME)) as file:
        file.write(path.name.encode())
    own_paths = [
        other for other in list_periodic_checkpoints(path.parent) if other <= path and is_unmodified_output(other)
    ]
    for old_path in own_paths[:-_MAX_PERIODIC_CHECKPOINTS]:
        remove_unmodified_output(old_path)


def load_checkpoint(path: Path) -> Checkpoint:
    """Load a checkpoint of any release. Only tensors and plain values are unpickled, so loading runs no code."""
    with wrap_errors(f"{path} is not a readable KCPNet checkpoint", ModelError), path.open("rb") as file:
        content = torch.load(file, map_location="cpu", weights_only=True)
        model_file = ModelFile.from_metadata(content["kcpnet"], content["model"], path)
        return Checkpoint(model_file, migrate_training_state(content["training"]))


def load_weights(weights: str | Path) -> ModelFile:
    """Load a shipped model by name, or a checkpoint or model file. The content decides the format, not the suffix."""
    path = resolve_model_path(weights)
    if path.is_file():
        with path.open("rb") as file:
            if file.read(len(_ZIP_SIGNATURE)) == _ZIP_SIGNATURE:
                return load_checkpoint(path).model
    return ModelFile.load(path)
