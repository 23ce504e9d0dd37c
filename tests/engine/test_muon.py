"""Tests for the Muon optimizer against PyTorch's Muon and AdamW."""

import copy

import pytest
import torch
from torch import nn

from kcpnet.engine.muon import Muon


def flatten_parameters(model):
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()])


def run_optimizer(model, optimizer, step_count=3):
    """Step on seeded random gradients and return the flattened parameters."""
    for seed in range(step_count):
        torch.manual_seed(seed)
        for parameter in model.parameters():
            parameter.grad = torch.randn(parameter.numel()).view(parameter.shape)
        optimizer.step()
    return flatten_parameters(model)


def build_muon(model):
    return Muon([{"params": list(model.parameters())}], lr=0.01, weight_decay=0.1, dtype=torch.float32)


def test_batched_matrix_updates_match_pytorch_muon():
    model = nn.ModuleList(
        [nn.Conv2d(16, 24, 3, bias=False), nn.Linear(24, 60, bias=False), nn.Linear(40, 24, bias=False)]
    )
    reference_model = nn.ParameterList(weight.detach().flatten(1).clone() for weight in model.parameters())
    reference = torch.optim.Muon(reference_model.parameters(), 0.01, weight_decay=0.1, adjust_lr_fn="match_rms_adamw")
    initial_parameters = flatten_parameters(model)
    update = run_optimizer(model, build_muon(model)) - initial_parameters
    expected_update = run_optimizer(reference_model, reference) - initial_parameters
    assert (update - expected_update).norm() < 0.05 * expected_update.norm()  # PyTorch orthogonalizes in bfloat16.


@pytest.mark.parametrize("layer", [nn.Linear(30, 4), nn.Conv2d(32, 32, 3, groups=32), nn.BatchNorm2d(32)])
def test_other_parameter_updates_match_adamw(layer):
    reference_layer = copy.deepcopy(layer)
    expected = run_optimizer(reference_layer, torch.optim.AdamW(reference_layer.parameters(), 0.01, weight_decay=0.1))
    torch.testing.assert_close(run_optimizer(layer, build_muon(layer)), expected)
