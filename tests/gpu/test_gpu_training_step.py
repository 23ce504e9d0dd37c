"""Compares the CUDA graph training step with the eager step on a GPU."""

import copy

import numpy as np
import pytest
import torch
from conftest import needs_gpu

pytest.importorskip("detectron2")
pytest.importorskip("rasterio")

from detectron2.modeling import build_model
from detectron2.utils.events import EventStorage
from tiny import make_config, make_training_examples

from kcpnet import load_config
from kcpnet.engine.graph_step import CudaGraphTrainStep, build_static_batch
from kcpnet.engine.solver import build_optimizer
from kcpnet.engine.step import TrainStep

pytestmark = needs_gpu

OVERRIDES = [
    *("MODEL.TIMM.PRETRAINED", "False"),
    *("MODEL.ROI_HEADS.NUM_CLASSES", "1"),
    *("MODEL.ANCHOR_GENERATOR.SIZES", "[[12,20,34]]"),
    *("MODEL.KNOWLEDGE.LOSS_WEIGHTS", "[[0,1.0],[7,0.1]]"),
    *("MODEL.PIXEL_MEAN", "[40.0]"),
    *("MODEL.PIXEL_STD", "[30.0]"),
    *("INPUT.FORMAT", "L"),
    *("SOLVER.IMS_PER_BATCH", "2"),
    *("SOLVER.AMP.ENABLED", "False"),
]


def flatten_gradients(model):
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters()])


def test_cuda_graph_step_matches_eager_step():
    """Both steps start from the same weights, while the learning rate, box count and knowledge loss weight vary."""
    cfg = load_config("kcpnet_nano", OVERRIDES)
    rng = np.random.default_rng(0)
    graph_model = build_model(cfg).to(memory_format=torch.channels_last).train()
    eager_model = copy.deepcopy(graph_model)
    graph_step = CudaGraphTrainStep(cfg, graph_model, build_optimizer(cfg, graph_model))
    eager_step = TrainStep(cfg, eager_model, build_optimizer(cfg, eager_model))

    for iteration, box_count in enumerate([5, 0, 9, 4, 12, 50, 3, 8, 0, 20]):
        eager_model.load_state_dict(graph_model.state_dict())
        with EventStorage(iteration):
            for step in (graph_step, eager_step):
                step.set_learning_rates([1e-4 * (1 + iteration % 3)] * len(step.optimizer.param_groups))
            torch.manual_seed(iteration)
            _, losses = graph_step(make_training_examples(cfg, [box_count, 2], rng))
            torch.manual_seed(iteration)
            _, expected_losses = eager_step.run_batch(build_static_batch(graph_step.images, graph_step.padded_targets))
        torch.testing.assert_close(losses, expected_losses, rtol=1e-3, atol=1e-5)
        # Compare gradients instead of weights, because the optimizers amplify rounding errors in near-zero gradients.
        # `CudaGraphTrainStep` itself verifies the weight update after each capture.
        gradients, expected_gradients = flatten_gradients(graph_model), flatten_gradients(eager_model)
        error = (gradients - expected_gradients).norm()
        assert error < 0.05 * expected_gradients.norm(), f"the gradients differ at iteration {iteration}"
    assert graph_step.use_graph


@pytest.mark.parametrize("config_name", ["kcpnet_r50", "baseline_r50"])
def test_paper_step_is_captured_in_mixed_precision(config_name):
    """`CudaGraphTrainStep` keeps its graph only if the first replay matches an eager step."""
    overrides = ["SOLVER.AMP.ENABLED", "True", "SOLVER.IMS_PER_BATCH", "2", "INPUT.MOSAIC.SIZE", "256"]
    cfg = make_config(config_name, "MODEL.DEVICE", "cuda", *overrides)
    rng, model = np.random.default_rng(0), build_model(cfg).to(memory_format=torch.channels_last).train()
    step = CudaGraphTrainStep(cfg, model, build_optimizer(cfg, model))
    with EventStorage():
        for box_count in range(6):
            assert step(make_training_examples(cfg, [box_count, 2], rng)).values.isfinite().all()
    assert step.use_graph
