"""Tests for the exponential moving average of model weights."""

import torch
from timm.utils import ModelEmaV3
from torch import nn

from kcpnet.engine.ema import ModelEMA


def test_ema_matches_timm_during_and_after_warmup():
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4))
    ema = ModelEMA(model, decay=0.5)
    reference = ModelEmaV3(model, decay=0.5, use_warmup=True, warmup_gamma=10, warmup_power=1)
    for step in range(1, 20):
        model(torch.randn(8, 3))  # Updates the BatchNorm statistics and the integer batch count.
        nn.init.normal_(model[0].weight)
        ema.update()
        reference.update(model, step)
        torch.testing.assert_close(ema.module.state_dict(), reference.module.state_dict())
