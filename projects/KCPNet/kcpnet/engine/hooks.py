"""The checkpoint hook, and the assembly of the default trainer."""

from collections.abc import Sequence
from pathlib import Path

from detectron2.config import CfgNode
from detectron2.engine import HookBase
from detectron2.utils import comm
from torch import nn

from ..checkpoint.training_checkpoint import FINAL_CHECKPOINT_FILENAME, Checkpoint, save_checkpoint
from ..data import Sample
from ..data.split_record import SplitRecord
from ..data.train_loader import TrainLoader
from ..model_file import ModelFile
from .mining import HardExampleMiningHook
from .trainer import Trainer
from .validation import ValidationCurveHook
from .verifier_training import VerifierHook


class CheckpointHook(HookBase):
    """Saves a checkpoint every SOLVER.CHECKPOINT_PERIOD iterations and after the last one."""

    trainer: Trainer

    def __init__(self, class_names: list[str], split: SplitRecord) -> None:
        self.class_names = class_names
        self.split = split

    def after_step(self) -> None:
        """Save a checkpoint in OUTPUT_DIR if one is due."""
        trainer, cfg = self.trainer, self.trainer.cfg
        next_iter, period = trainer.iter + 1, cfg.SOLVER.CHECKPOINT_PERIOD
        is_final = next_iter == trainer.max_iter
        if not is_final and not (period and next_iter % period == 0):
            return
        trainer.log_losses()  # Raises on divergence, so that diverged weights never replace a valid checkpoint.
        if comm.is_main_process():
            filename = FINAL_CHECKPOINT_FILENAME if is_final else f"model_{trainer.iter:07d}.pth"
            model_file = ModelFile(cfg, self.class_names, trainer.final_model.state_dict(), split=self.split)
            save_checkpoint(Path(cfg.OUTPUT_DIR) / filename, Checkpoint(model_file, trainer.get_training_state()))


def build_trainer(
    cfg: CfgNode,
    model: nn.Module,
    samples: list[Sample],
    class_names: list[str],
    checkpoint: Checkpoint | None = None,
    split: SplitRecord | None = None,
    validation_samples: Sequence[Sample] = (),
) -> Trainer:
    """Build the trainer of `kcpnet train`, with hard example mining, the verifier, checkpoints and validation.

    Args:
        cfg: the resolved config.
        model: the model to train.
        samples: the training set.
        class_names: the foreground classes, which are stored in each checkpoint.
        checkpoint: the checkpoint to resume from.
        split: the assignment of images to splits, which is stored in each checkpoint.
        validation_samples: the images for the validation curve. Without any, none is logged.
    """
    hooks = [
        HardExampleMiningHook(samples),
        VerifierHook(),
        CheckpointHook(class_names, split or SplitRecord()),
        ValidationCurveHook(validation_samples, class_names),
    ]
    return Trainer(cfg, model, TrainLoader(cfg, samples), hooks, checkpoint)
