"""An exponential moving average (EMA) of a model's weights."""

import copy

import torch
from torch import Tensor, nn


def _split_state(model: nn.Module) -> tuple[list[Tensor], list[Tensor]]:
    """Return the floating-point tensors of the state dict, and all others."""
    tensors = model.state_dict().values()
    floats = [tensor for tensor in tensors if tensor.is_floating_point()]
    integers = [tensor for tensor in tensors if not tensor.is_floating_point()]
    return floats, integers


class ModelEMA:
    """Averages a model's parameters and floating-point buffers, and copies its integer buffers.

    timm's `ModelEmaV3` and PyTorch's `AveragedModel` traverse the model in every update, which takes as long as a
    training step on a GPU. This class collects the tensors once, so they must only be modified in place afterwards.

    Attributes:
        module: a copy of the model that holds the average.
        decay: the maximum decay. Update n uses min(decay, n / (n + 10)), so early weights are discounted faster.
        num_updates: the number of updates so far.
    """

    def __init__(self, model: nn.Module, decay: float) -> None:
        self.module = copy.deepcopy(model)
        self.decay = decay
        self.num_updates = 0
        self._ema_floats, self._ema_integers = _split_state(self.module)
        self._model_floats, self._model_integers = _split_state(model)

    def update(self) -> None:
        """Move the average toward the model's current weights."""
        decay = min(self.decay, self.num_updates / (self.num_updates + 10))
        torch._foreach_lerp_(self._ema_floats, self._model_floats, 1 - decay)
        if self._ema_integers:
            torch._foreach_copy_(self._ema_integers, self._model_integers)
        self.num_updates += 1
