"""The training loop, built on Detectron2's `TrainerBase` and hooks."""

import logging
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.engine import EvalHook, HookBase, IterationTimer, PeriodicWriter, TrainerBase
from detectron2.utils import comm
from detectron2.utils.events import CommonMetricPrinter, EventStorage, EventWriter, JSONWriter, TensorboardXWriter
from torch import Tensor, distributed, nn

from ..checkpoint.training_checkpoint import Checkpoint
from ..data.train_loader import TrainLoader
from ..data.transforms.mapper import HardExamples, TrainingExample
from ..errors import TrainingError
from ..model_file import load_state_dict_strict
from .ema import ModelEMA
from .graph_step import CudaGraphTrainStep, can_use_cuda_graph
from .operator_check import check_operators
from .solver import build_optimizer, build_scheduler
from .step import UNWEIGHTED_VISUAL_LOSS_KEY, StepLosses, TrainStep

logger = logging.getLogger(__name__)

METRICS_FILENAME = "metrics.json"
TENSORBOARD_SUFFIX = (
    ".kcpnet"  # Identifies the event files of a run that was killed before it recorded their checksums.
)
_LOG_PERIOD_ITERS = 20
# A replayed step takes milliseconds, so writing a log line every 20 iterations would dominate the host's time.
_CUDA_GRAPH_WRITE_PERIOD_ITERS = 200


def _make_divergence_error(iteration: int) -> TrainingError:
    return TrainingError(
        f"training diverged at iteration {iteration}: the loss is not finite.\n"
        "Lower SOLVER.BASE_LR or raise SOLVER.WARMUP_ITERS; --resume continues from the last checkpoint."
    )


class Trainer(TrainerBase):
    """A trainer for CPUs and GPUs, with mixed precision, EMA and CUDA graphs.

    Attributes:
        raw_model: the model that the optimizer updates.
        ema: its moving average, or None if SOLVER.AVERAGE_DECAY is 0.
        step: runs one iteration.
        hard_examples: (N, 6) rows of (sample index, x0, y0, x1, y1, sampling weight).
    """

    def __init__(
        self,
        cfg: CfgNode,
        model: nn.Module,
        loader: TrainLoader,
        hooks: Sequence[HookBase] = (),
        checkpoint: Checkpoint | None = None,
    ) -> None:
        """Build the optimizer and the scheduler.

        Args:
            cfg: the resolved config.
            model: the model to train. It is converted to the channels-last memory format in place.
            loader: provides this process's batches.
            hooks: additional hooks, which run before the evaluation hook.
            checkpoint: the checkpoint to resume from.
        """
        super().__init__()
        self.cfg = cfg
        self.loader = loader
        self.raw_model = model.to(memory_format=torch.channels_last).train()  # type: ignore[call-overload]
        self.ema = ModelEMA(model, cfg.SOLVER.AVERAGE_DECAY) if cfg.SOLVER.AVERAGE_DECAY else None
        self.optimizer = build_optimizer(cfg, model)
        self.scheduler = build_scheduler(cfg, self.optimizer)
        self.start_iter = self.iter = checkpoint.training["step"] if checkpoint else 0
        self.max_iter = cfg.SOLVER.MAX_ITER
        self.hard_examples = torch.empty(0, 6)
        if checkpoint:
            self._load_checkpoint(checkpoint)
        step_class = CudaGraphTrainStep if can_use_cuda_graph(cfg) else TrainStep
        self.step = step_class(cfg, model, self.optimizer)
        if checkpoint and checkpoint.training["scaler"] and self.step.scaler.is_enabled():
            self.step.scaler.load_state_dict(checkpoint.training["scaler"])
        self._batch_iterator: Iterator[list[TrainingExample]] | None = None
        self._pending_losses: list[StepLosses] = []
        self._extra_hooks = list(hooks)

    @property
    def final_model(self) -> nn.Module:
        """The model to evaluate and save: the EMA if enabled, otherwise `raw_model`."""
        return self.ema.module if self.ema else self.raw_model

    def get_synchronized_model(self) -> nn.Module:
        """Return `final_model` with the buffers of rank 0, which are the saved ones. All processes must call this."""
        if comm.get_world_size() > 1:
            for buffer in self.final_model.buffers():
                distributed.broadcast(buffer, src=0)
        return self.final_model

    def get_hard_examples(self) -> HardExamples | None:
        """Return `hard_examples` in the data loader's format, or None if there are none."""
        rows = self.hard_examples.double().numpy()
        return HardExamples(rows[:, 0].astype(int), rows[:, 1:5], rows[:, 5]) if len(rows) else None

    def set_hard_examples(self, hard_examples: Tensor) -> None:
        """Replace `hard_examples` and restart the data loader, so that the next batch samples from them."""
        self.hard_examples = hard_examples
        self._batch_iterator = None

    def get_training_state(self) -> dict[str, Any]:
        """Return the state for resuming after the current iteration, as stored in `Checkpoint.training`."""
        return {
            "step": self.iter + 1,
            # Without EMA these are the tensors of `final_model`, and `torch.save` stores them only once.
            "raw_model": self.raw_model.state_dict(),
            "ema_steps": self.ema.num_updates if self.ema else 0,
            "optimizer": self.optimizer.state_dict()["state"],
            "scaler": self.step.scaler.state_dict(),
            "hard_examples": self.hard_examples,
        }

    def get_learning_rates(self) -> list[float]:
        """Return the learning rate of each parameter group at the current iteration."""
        self.scheduler.last_epoch = self.iter
        return self.scheduler.get_lr()

    def run_step(self) -> None:
        """Train on the next batch and update the EMA."""
        start_time = time.perf_counter()
        batch = self._get_next_batch()
        self.storage.put_scalar("data_time", time.perf_counter() - start_time)
        uses_operators = self.cfg.MODEL.KNOWLEDGE.ENABLED or self.cfg.MODEL.HULL.ENABLED
        if self.iter == self.start_iter and self.step.device.type == "cuda" and uses_operators:
            check_operators(batch[0].image, self.step.device)
        learning_rates = self.get_learning_rates()
        self.storage.put_scalar("lr", max(learning_rates), smoothing_hint=False)
        self.step.set_learning_rates(learning_rates)
        try:
            self._pending_losses.append(self.step(batch))
        except FloatingPointError as error:  # Detectron2's RPN raises it for non-finite proposals.
            raise _make_divergence_error(self.iter) from error
        if self.ema:
            self.ema.update()
        # Reading a loss synchronizes with the GPU, so the losses of several iterations are read together.
        next_iter = self.iter + 1
        if self.step.device.type == "cpu" or next_iter % _LOG_PERIOD_ITERS == 0 or next_iter == self.max_iter:
            self.log_losses()

    def log_losses(self) -> None:
        """Average the pending losses over all processes and put them in the storage. All processes must call this.

        Raises:
            TrainingError: if the total loss of a pending iteration is not finite.
        """
        pending, self._pending_losses = self._pending_losses, []
        if not pending:
            return
        values = torch.cat([step_losses.values for step_losses in pending])
        if comm.get_world_size() > 1:
            distributed.all_reduce(values)
        mean_values = iter((values / comm.get_world_size()).tolist())
        for iteration, step_losses in enumerate(pending, self.iter + 1 - len(pending)):
            losses = {name: next(mean_values) for name in step_losses.names}
            total_loss = sum(loss for name, loss in losses.items() if name != UNWEIGHTED_VISUAL_LOSS_KEY)
            if not math.isfinite(total_loss):
                raise _make_divergence_error(iteration)
            self.storage.put_scalars(total_loss=total_loss, **losses)

    def fit(self, validate: Callable[[], dict[str, Any]], finish: Callable[[], dict[str, Any]]) -> None:
        """Train until SOLVER.MAX_ITER.

        Args:
            validate: called every TEST.EVAL_PERIOD iterations. It returns metrics to log, as for `EvalHook`.
            finish: called instead of `validate` after the last iteration, or at once if no iteration remains.

        Raises:
            TrainingError: if training diverges.
        """
        if self.start_iter >= self.max_iter:
            finish()
            return
        uses_cuda_graph = isinstance(self.step, CudaGraphTrainStep)
        logger.info(
            f"Training on {self.cfg.MODEL.DEVICE} in {self.step.dtype or torch.float32} with batch size "
            f"{self.loader.batch_size * comm.get_world_size()}{', as a CUDA graph' if uses_cuda_graph else ''}"
        )
        eval_hook = EvalHook(self.cfg.TEST.EVAL_PERIOD, lambda: finish() if self.iter == self.max_iter else validate())
        self.register_hooks([IterationTimer(), *self._extra_hooks, eval_hook])
        writers = self._build_writers() if comm.is_main_process() else []
        period = _CUDA_GRAPH_WRITE_PERIOD_ITERS if uses_cuda_graph else _LOG_PERIOD_ITERS
        self.register_hooks([PeriodicWriter(writers, period)])
        # `TrainerBase.train` is not used, because after any exception it logs a traceback and calls `after_train`.
        with EventStorage(self.start_iter) as self.storage, ExitStack() as resources:
            for writer in writers:
                resources.callback(writer.close)
            self.before_train()
            for iteration in range(self.start_iter, self.max_iter):
                self.iter = iteration
                self.before_step()
                self.run_step()
                self.after_step()
            self.iter = self.max_iter
            self.after_train()

    def _build_writers(self) -> list[EventWriter]:
        directory = Path(self.cfg.OUTPUT_DIR)
        directory.mkdir(parents=True, exist_ok=True)
        return [
            CommonMetricPrinter(self.max_iter),
            JSONWriter(str(directory / METRICS_FILENAME)),
            TensorboardXWriter(str(directory), filename_suffix=TENSORBOARD_SUFFIX),
        ]

    def _load_checkpoint(self, checkpoint: Checkpoint) -> None:
        load_state_dict_strict(self.raw_model, checkpoint.training["raw_model"], "the checkpoint")
        if self.ema:
            load_state_dict_strict(self.ema.module, checkpoint.model.state, "the checkpoint")
            self.ema.num_updates = checkpoint.training["ema_steps"]
        # Only the per-parameter state is restored, so that a resumed run can use other hyperparameters.
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": checkpoint.training["optimizer"]})
        self.hard_examples = checkpoint.training["hard_examples"]

    def _get_next_batch(self) -> list[TrainingExample]:
        if self._batch_iterator is None:
            self._batch_iterator = self.loader.iter_batches(self.iter, self.get_hard_examples())
        return next(self._batch_iterator)
