"""The training step as a CUDA graph. In each iteration, the host only uploads the batch and launches the graph."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.structures import Boxes, Instances, RotatedBoxes
from detectron2.utils import comm
from detectron2.utils.events import get_event_storage
from torch import Tensor, nn

from ..data.transforms.mapper import TrainingExample
from ..modeling.box_ops import IGNORE_LABEL
from ..modeling.input_adapter import Record
from ..modeling.proposal_generator import uses_static_sampling
from ..utils.cuda_graph import CudaGraphCapturer
from .solver import get_autocast_dtype
from .step import StepLosses, TrainStep

logger = logging.getLogger(__name__)

# Relative tolerances between a replayed and an eager step. Gradients are summed with atomics, and the optimizers
# amplify the rounding error of those that are nearly zero.
_LOSS_RTOL = 0.02
_UPDATE_RTOL = 0.25
_WARMUP_STEPS = 3  # Eager steps before the first capture, in which cuDNN plans and the optimizer allocates its state.
_INITIAL_MAX_BOXES = 32
_TARGET_COLUMNS = 10


def has_static_shapes(cfg: CfgNode) -> bool:
    """Return whether a training step has data-independent shapes and no host-device synchronization."""
    # `DenseRPN` caches the anchors of one image size only, so it needs crops of a fixed size.
    is_dense_rpn = cfg.MODEL.PROPOSAL_GENERATOR.NAME == "DenseRPN"
    has_dense_sampling = is_dense_rpn and cfg.MODEL.QUALITY.ENABLED and cfg.INPUT.MOSAIC.SIZE
    return bool(
        cfg.MODEL.META_ARCHITECTURE == "KCPNet"
        and (has_dense_sampling or uses_static_sampling(cfg))
        and cfg.MODEL.ROI_HEADS.NAME == "KnowledgeROIHeads"
        and cfg.MODEL.ATTENTION.NAME == "CANet"
        and len(cfg.MODEL.ROI_HEADS.IN_FEATURES) == 1
        and not (cfg.MODEL.BACKGROUND_CLASSES or cfg.VIS_PERIOD)
        and get_autocast_dtype(cfg) is not torch.float16
    )


def can_use_cuda_graph(cfg: CfgNode) -> bool:
    """Return whether SOLVER.CUDA_GRAPH is set, training uses a single GPU, and the step has static shapes."""
    is_single_gpu = torch.device(cfg.MODEL.DEVICE).type == "cuda" and comm.get_world_size() == 1
    return cfg.SOLVER.CUDA_GRAPH and is_single_gpu and has_static_shapes(cfg)


def build_padded_targets(examples: list[TrainingExample], max_boxes: int) -> np.ndarray:
    """Pack the annotations of a batch into one array.

    Args:
        examples: the batch.
        max_boxes: the number of rows per image, at least the largest number of objects.

    Returns:
        float32 (B, max_boxes, 10) rows of box (4), class (1) and rotated box (5). Padding has class `IGNORE_LABEL`.
    """
    targets = np.zeros((len(examples), max_boxes, _TARGET_COLUMNS), np.float32)
    targets[..., 4] = IGNORE_LABEL
    for rows, example in zip(targets, examples, strict=True):
        annotations = example.annotations
        rows[: len(annotations)] = np.column_stack([annotations.boxes, annotations.classes, annotations.rotated_boxes])
    return targets


def build_static_batch(images: Tensor, padded_targets: Tensor) -> list[Record]:
    """Build Detectron2's `batched_inputs` from device tensors.

    Args:
        images: uint8 (B, H, W, C) images.
        padded_targets: (B, M, 10) targets in the format of `build_padded_targets`.
    """
    image_size = tuple(images.shape[1:3])
    batched_inputs = []
    for image, rows, classes in zip(images, padded_targets, padded_targets[..., 4].long(), strict=True):
        instances = Instances(
            image_size, gt_boxes=Boxes(rows[:, :4]), gt_classes=classes, gt_rotated_boxes=RotatedBoxes(rows[:, 5:])
        )
        batched_inputs.append({"image": image.permute(2, 0, 1), "instances": instances})
    return batched_inputs


class CudaGraphTrainStep(TrainStep):
    """A `TrainStep` that captures the forward pass, the backward pass and the optimizer in one CUDA graph.

    The graph is captured again when the target buffer grows or the knowledge head's loss schedule changes. The first
    replay of each graph is compared with an eager step from the same state. If they differ, training continues eagerly.
    The graph is for the image size of the first batch whose images have one size. Other batches run eagerly.

    Attributes:
        images: the static uint8 (B, H, W, C) input buffer. It is empty until the first such batch.
        padded_targets: the static (B, M, 10) target buffer; see `build_padded_targets`.
        use_graph: whether steps use the graph. It becomes False after a failed capture.
    """

    def __init__(self, cfg: CfgNode, model: nn.Module, optimizer: torch.optim.Optimizer, capturer: Any = None) -> None:
        """Allocate the static buffers and make the optimizer capturable.

        Args:
            cfg: a config for which `has_static_shapes` is true.
            model: the model to train.
            optimizer: its optimizer, whose learning rates are replaced with device tensors.
            capturer: replaces the default `CudaGraphCapturer`.
        """
        super().__init__(cfg, model, optimizer)
        self.capturer = capturer or CudaGraphCapturer(self.device)
        for group in optimizer.param_groups:
            group["lr"] = torch.tensor(float(group["lr"]), device=self.device)
            group["capturable"] = True
            if isinstance(optimizer, torch.optim.SGD):  # Its other implementations read the learning rate on the host.
                group["fused"] = True
        self.images = torch.empty(0, dtype=torch.uint8, device=self.device)
        shape = (cfg.SOLVER.IMS_PER_BATCH, _INITIAL_MAX_BOXES, _TARGET_COLUMNS)
        self.padded_targets = torch.empty(shape, device=self.device)
        self.use_graph = True
        self._step_count = 0
        self._graph_key: object = None
        self._replay_graph: Callable[[], StepLosses] | None = None

    def set_learning_rates(self, learning_rates: Sequence[float]) -> None:
        """Set the learning rate of each parameter group in place, so that the graph reads the new value."""
        for group, learning_rate in zip(self.optimizer.param_groups, learning_rates, strict=True):
            group["lr"].fill_(learning_rate)

    def __call__(self, examples: list[TrainingExample]) -> StepLosses:
        """Upload a batch and train on it."""
        image_shapes = {example.image.shape for example in examples}
        if len(image_shapes) == 1 and not self.images.numel():
            self.images = self.images.new_empty((len(examples), *examples[0].image.shape))
        if image_shapes != {tuple(self.images.shape[1:])}:
            return self.capturer.run(partial(super().__call__, examples))
        max_boxes = max(len(example.annotations.boxes) for example in examples)
        if max_boxes > self.padded_targets.shape[1]:
            self.padded_targets = self.padded_targets.new_empty(
                (len(examples), 1 << max_boxes.bit_length(), _TARGET_COLUMNS)
            )
        self.capturer.upload(np.stack([example.image for example in examples]), self.images)
        self.capturer.upload(build_padded_targets(examples, self.padded_targets.shape[1]), self.padded_targets)
        self._step_count += 1
        if self._step_count <= _WARMUP_STEPS or not self.use_graph:
            return self.capturer.run(self._run_static_batch)

        loss_schedule = self.knowledge_head and self.knowledge_head.get_loss_schedule(get_event_storage().iter)
        graph_key = (self.padded_targets.shape, loss_schedule)
        if self._replay_graph is None or graph_key != self._graph_key:
            self._graph_key, self._replay_graph = graph_key, None
            return self._capture_and_verify()
        names, values = self._replay_graph()
        return StepLosses(names, values.clone())

    def _run_static_batch(self) -> StepLosses:
        return self.run_batch(build_static_batch(self.images, self.padded_targets))

    def _flatten_parameters(self) -> Tensor:
        return torch.cat([parameter.detach().flatten() for parameter in self.parameters])

    def _capture_and_verify(self) -> StepLosses:
        """Capture a new graph. The net effect is exactly one training step, whether or not the capture succeeds."""
        optimizer_state = [tensor for state in self.optimizer.state.values() for tensor in state.values()]
        teacher_state = self.teacher.projections.values() if self.teacher else ()
        state = [*self.raw_model.state_dict().values(), *optimizer_state, *teacher_state]
        saved_state = [tensor.clone() for tensor in state]
        initial_parameters = self._flatten_parameters()

        def restore_state() -> None:
            for tensor, saved in zip(state, saved_state, strict=True):
                tensor.copy_(saved)

        with torch.random.fork_rng([self.images.device] if self.images.is_cuda else []):
            _, expected_losses = self.capturer.run(self._run_static_batch)
        expected_update = self._flatten_parameters() - initial_parameters
        restore_state()
        try:
            replay_graph = self.capturer.capture(self._run_static_batch)
            names, values = replay_graph()
            update_error = (self._flatten_parameters() - initial_parameters - expected_update).norm()
            is_same_update = update_error <= _UPDATE_RTOL * expected_update.norm()
            if is_same_update and torch.allclose(values, expected_losses, rtol=_LOSS_RTOL, atol=1e-3):
                self._replay_graph = replay_graph
                return StepLosses(names, values.clone())
            reason = "the replayed step differs from an eager step"
        except RuntimeError as error:
            reason = str(error).partition("\n")[0]
        logger.warning(f"Training without the CUDA graph, which is slower: {reason}")
        self.use_graph = False
        restore_state()
        return self.capturer.run(self._run_static_batch)
