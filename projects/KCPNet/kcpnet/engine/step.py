"""One training iteration: the forward pass, the backward pass and the optimizer step."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from detectron2.config import CfgNode
from detectron2.structures import Boxes, Instances, RotatedBoxes
from detectron2.utils import comm
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ..data.transforms.mapper import TrainingExample
from ..modeling import KnowledgeHead
from ..modeling.input_adapter import Record
from ..structures.annotations import Annotations
from .distillation import InitialModelTeacher, Teacher
from .solver import clip_gradients, get_autocast_dtype

UNWEIGHTED_VISUAL_LOSS_KEY = "loss_visual_unweighted"  # Logged, but not part of the total loss.


class StepLosses(NamedTuple):
    """The losses of one iteration.

    Attributes:
        names: the K loss names.
        values: (K,) detached values. They stay on the device to avoid a synchronization.
    """

    names: list[str]
    values: Tensor


def _to_instances(annotations: Annotations, image_size: Sequence[int]) -> Instances:
    return Instances(
        tuple(image_size),
        gt_boxes=Boxes(torch.tensor(annotations.boxes, dtype=torch.float32)),
        gt_classes=torch.tensor(annotations.classes),
        gt_rotated_boxes=RotatedBoxes(torch.tensor(annotations.rotated_boxes, dtype=torch.float32)),
    )


def to_record(example: TrainingExample, with_background_regions: bool) -> Record:
    """Convert a training example to Detectron2's input format, optionally with "background_regions"."""
    image_size = example.image.shape[:2]
    record = {
        "image": torch.from_numpy(example.image.copy()).permute(2, 0, 1),
        "instances": _to_instances(example.annotations, image_size),
    }
    if with_background_regions:
        record["background_regions"] = _to_instances(example.background_regions, image_size)
    return record


class TrainStep:
    """Runs training iterations eagerly, for any model on any device.

    Attributes:
        raw_model: the model to train.
        model: `raw_model`, wrapped in `DistributedDataParallel` if there are several processes.
        dtype: the autocast dtype, or None for float32.
    """

    def __init__(self, cfg: CfgNode, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        self.cfg = cfg
        self.raw_model = self.model = model
        self.optimizer = optimizer
        self.parameters = list(model.parameters())
        self.device = torch.device(cfg.MODEL.DEVICE)
        self.dtype = get_autocast_dtype(cfg)
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=self.dtype is torch.float16)
        self.knowledge_head = next((module for module in model.modules() if isinstance(module, KnowledgeHead)), None)
        self.teacher: Teacher | InitialModelTeacher | None = Teacher(cfg, model) if cfg.SOLVER.TEACHER.WEIGHTS else None
        if comm.get_world_size() > 1:
            self.model = DistributedDataParallel(
                model,
                device_ids=[comm.get_local_rank()] if self.device.type == "cuda" else None,
                broadcast_buffers=False,
                find_unused_parameters=len(cfg.SOLVER.STAGES) > 1,
            )

    def set_learning_rates(self, learning_rates: Sequence[float]) -> None:
        """Set the learning rate of each parameter group."""
        for group, learning_rate in zip(self.optimizer.param_groups, learning_rates, strict=True):
            group["lr"] = learning_rate

    def __call__(self, examples: list[TrainingExample]) -> StepLosses:
        """Train on one batch from `TrainLoader`."""
        return self.run_batch([to_record(example, bool(self.cfg.MODEL.BACKGROUND_CLASSES)) for example in examples])

    def run_batch(self, batched_inputs: list[Record]) -> StepLosses:
        """Train on one batch in Detectron2's input format."""
        self.optimizer.zero_grad()
        with torch.autocast(self.device.type, self.dtype, enabled=self.dtype is not None, cache_enabled=False):
            losses = self.model(batched_inputs)
            if self.teacher:
                losses = self.teacher.compute_losses(batched_inputs, losses)
        values = torch.stack([loss.float() for loss in losses.values()])
        self.run_backward(values.sum())
        self.update_parameters()

        names, values = list(losses), values.detach()
        if "loss_visual" in losses and self.knowledge_head and self.knowledge_head.unweighted_loss is not None:
            names.append(UNWEIGHTED_VISUAL_LOSS_KEY)
            values = torch.cat([values, self.knowledge_head.unweighted_loss[None]])
        return StepLosses(names, values)

    def run_backward(self, loss: Tensor) -> None:
        """Compute the gradients of the scalar `loss`."""
        self.scaler.scale(loss).backward()

    def update_parameters(self) -> None:
        """Clip the gradients and run the optimizer."""
        if self.cfg.SOLVER.CLIP_GRADIENTS.ENABLED:
            self.scaler.unscale_(self.optimizer)
            clip_gradients(self.cfg.SOLVER.CLIP_GRADIENTS, self.parameters)
        self.scaler.step(self.optimizer)
        self.scaler.update()
