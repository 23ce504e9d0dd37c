"""The Muon optimizer (Jordan et al., 2024), which updates each weight matrix with its orthogonalized momentum.

`torch.optim.Muon` supports neither convolutions nor a learning rate on the device, which a CUDA graph needs.
"""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

_MOMENTUM = 0.95
_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.775, 2.0315)
_NEWTON_SCHULZ_ITERATIONS = 5
# The typical RMS of AdamW's update at a learning rate of 1. Matching it lets both algorithms share a learning rate.
_ADAMW_UPDATE_RMS = 0.2
_MIN_MATRIX_DIM = 16  # Smaller weights belong to output layers, depthwise convolutions or the first layer.


def _is_matrix(parameter: Tensor) -> bool:
    return parameter.ndim > 1 and min(parameter.shape[:2]) >= _MIN_MATRIX_DIM


def orthogonalize(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """Approximately orthogonalize matrices with a quintic Newton–Schulz iteration.

    Args:
        matrices: (B, M, N) matrices with M <= N.
        dtype: the precision of the iteration.

    Returns:
        Matrices of the same shape and dtype, whose singular values are between about 0.7 and 1.2.
    """
    linear, cubic, quintic = _NEWTON_SCHULZ_COEFFICIENTS
    x = (matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-7)).to(dtype)
    for _ in range(_NEWTON_SCHULZ_ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic), x, beta=linear)
    return x.to(matrices.dtype)


class Muon(torch.optim.AdamW):
    """Muon for the weights of convolutions and linear layers, and AdamW for all other parameters."""

    def __init__(self, param_groups: list[dict[str, Any]], lr: float, weight_decay: float, dtype: torch.dtype) -> None:
        """Split each parameter group into an AdamW group and a Muon group.

        Args:
            param_groups: as for any `torch.optim.Optimizer`.
            lr: the default learning rate.
            weight_decay: the default decoupled weight decay.
            dtype: the precision of the orthogonalization.
        """
        split_groups = []
        for use_muon in (False, True):
            for group in param_groups:
                if parameters := [parameter for parameter in group["params"] if _is_matrix(parameter) == use_muon]:
                    split_groups.append(group | {"params": parameters, "use_muon": use_muon})
        super().__init__(split_groups, lr, weight_decay=weight_decay, fused=True)
        self.dtype = dtype
        # Only fused AdamW unscales gradients internally, so a GradScaler must unscale them before the step.
        self._step_supports_amp_scaling = False

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        """Update all parameters that have a gradient. Closures are not supported."""
        all_groups = self.param_groups
        self.param_groups = [group for group in all_groups if not group["use_muon"]]
        try:
            super().step()
        finally:
            self.param_groups = all_groups
        for group in all_groups:
            if group["use_muon"] and (weights := [weight for weight in group["params"] if weight.grad is not None]):
                self._update_matrices(weights, group["lr"], group["weight_decay"])

    def _update_momentum(self, weights: list[Tensor]) -> tuple[Tensor, ...]:
        """Update the momentum buffers and return the Nesterov directions."""
        for weight in weights:
            if not self.state[weight]:  # AdamW's `load_state_dict` requires a "step" in every state.
                self.state[weight] = {"step": torch.zeros(()), "exp_avg": torch.zeros_like(weight)}
        gradients: list[Any] = [weight.grad for weight in weights]
        momentum_buffers = [self.state[weight]["exp_avg"] for weight in weights]
        torch._foreach_lerp_(momentum_buffers, gradients, 1 - _MOMENTUM)
        return torch._foreach_lerp(gradients, momentum_buffers, _MOMENTUM)

    def _update_matrices(self, weights: list[Tensor], lr: float | Tensor, weight_decay: float) -> None:
        # Zero columns do not affect the orthogonalization, so matrices with the same smaller dimension share a batch.
        batches = defaultdict(list)
        for weight, direction in zip(weights, self._update_momentum(weights), strict=True):
            matrix = direction.flatten(1)
            is_transposed = matrix.shape[0] > matrix.shape[1]
            batches[min(matrix.shape)].append((weight, matrix.T if is_transposed else matrix, is_transposed))
        torch._foreach_mul_(weights, 1 - lr * weight_decay)
        for batch in batches.values():
            max_columns = max(matrix.shape[1] for _, matrix, _ in batch)
            padded = torch.stack([F.pad(matrix, (0, max_columns - matrix.shape[1])) for _, matrix, _ in batch])
            updates = orthogonalize(padded, self.dtype) * lr
            for (weight, matrix, is_transposed), padded_update in zip(batch, updates, strict=True):
                column_count = matrix.shape[1]
                update = padded_update[:, :column_count]
                update = update.T if is_transposed else update
                weight.sub_(update.view(weight.shape), alpha=_ADAMW_UPDATE_RMS * column_count**0.5)
