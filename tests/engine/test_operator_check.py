"""The comparison of the operators' results on two devices."""

import itertools

import numpy as np
import pytest
import torch

from kcpnet.engine import operator_check
from kcpnet.errors import TrainingError

IMAGE = np.random.default_rng(0).integers(0, 256, (60, 90, 3), np.uint8)


@pytest.mark.parametrize("name", ["visual_features", "measure_hulls"])
def test_one_differing_row_is_reported(name, monkeypatch):
    operator_check.check_operators(IMAGE, torch.device("cpu"))
    operator, is_device_call = getattr(operator_check, name), itertools.cycle([True, False])

    def run_faulty_operator(images, rois):
        results = operator(images, rois)
        if next(is_device_call) and len(rois) == 1024:
            results[7] = results[7].nan_to_num() + 1
        return results

    monkeypatch.setattr(operator_check, name, run_faulty_operator)
    with pytest.raises(TrainingError, match=f"{name} on cpu differs from the CPU for 1 of 1024 RoIs"):
        operator_check.check_operators(IMAGE, torch.device("cpu"))
