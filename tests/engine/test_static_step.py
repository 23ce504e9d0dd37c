"""Tests, on a CPU, that the default training step can be captured in a CUDA graph, and that captures are verified."""

import numpy as np
import pytest
import torch
from detectron2.utils.events import EventStorage
from tiny import build_seeded_model, make_config, make_training_examples
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from kcpnet.engine.graph_step import CudaGraphTrainStep, build_padded_targets, build_static_batch, has_static_shapes
from kcpnet.engine.solver import build_optimizer
from kcpnet.engine.step import TrainStep, to_record


class ForbidHostToDeviceCopies(TorchDispatchMode):
    """Fails on operators that mix devices. Device-to-host reads already fail, because meta tensors have no data."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        tensors = [leaf for leaf in tree_leaves((args, kwargs, result)) if torch.is_tensor(leaf) and leaf.ndim]
        assert len({tensor.device.type for tensor in tensors}) <= 1, f"{function} mixes host and device tensors"
        return result


class FakeCapturer:
    """A `CudaGraphCapturer` for CPUs whose replay calls the function again. `failure` simulates a faulty capture."""

    def __init__(self, failure):
        self.failure = failure
        self.capture_count = 0

    def upload(self, array, buffer):
        buffer.copy_(torch.from_numpy(array))

    def run(self, function):
        self.last_result = function()
        return self.last_result

    def capture(self, function):
        self.capture_count += 1
        if self.failure == "capture error":
            raise RuntimeError("operation not permitted when stream is capturing")
        if self.failure == "no update":
            return lambda: self.last_result
        if self.failure == "two updates":
            return lambda: (function(), function())[0]
        return function


def make_float32_config(*overrides):
    return make_config("kcpnet_nano", "INPUT.MOSAIC.SIZE", "96", "SOLVER.AMP.ENABLED", "False", *overrides)


def run_step_on_meta_device(cfg):
    """Run a training step on meta tensors and return the loss names."""
    model = build_seeded_model(cfg).to("meta").train()
    optimizer = build_optimizer(cfg, model)
    for group in optimizer.param_groups:
        group["fused"] = False  # There is no fused kernel for meta tensors.
    images = torch.empty((2, 96, 96, 3), dtype=torch.uint8, device="meta")
    padded_targets = torch.empty(2, 32, 10, device="meta")
    step = TrainStep(cfg, model, optimizer)
    with EventStorage():
        step.run_batch(build_static_batch(images, padded_targets))  # The warm-up that precedes a capture.
        with ForbidHostToDeviceCopies():
            names, values = step.run_batch(build_static_batch(images, padded_targets))
    assert values.is_meta
    assert all(parameter.grad is not None for parameter in model.parameters() if parameter.requires_grad)
    return names


def test_default_step_runs_on_meta_tensors():
    cfg = make_float32_config()
    assert has_static_shapes(cfg)
    assert {"loss_visual", "loss_mask1", "loss_rpn_cls", "loss_iou"} <= set(run_step_on_meta_device(cfg))


def make_paper_config(config_name="kcpnet_r50"):
    """Return the paper's network or its baseline, with few parameters and proposals."""
    return make_config(
        config_name,
        *("MODEL.TIMM.NAME", "resnet10t", "MODEL.RPN.CONV_DIMS", "[16]", "MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE", "4"),
        *("MODEL.BFF.OUT_CHANNELS", "32", "MODEL.ATTENTION.NUM_CONV", "1", "MODEL.KNOWLEDGE.NUM_CONV", "1"),
        *("SOLVER.IMS_PER_BATCH", "2", "INPUT.MOSAIC.SIZE", "64", "MODEL.KNOWLEDGE.CONV_DIM", "8"),
    )


@pytest.mark.parametrize("config_name", ["kcpnet_r50", "baseline_r50"])
def test_paper_step_runs_on_meta_tensors(config_name):
    cfg = make_paper_config(config_name)
    assert has_static_shapes(cfg)
    names = set(run_step_on_meta_device(cfg))
    assert {"loss_cls", "loss_box_reg", "loss_rpn_cls", "loss_rpn_loc"} <= names
    assert ("loss_visual" in names) == (config_name == "kcpnet_r50")


def test_batches_of_another_image_size_run_eagerly():
    cfg = make_paper_config("baseline_r50")
    model, rng, capturer = build_seeded_model(cfg), np.random.default_rng(0), FakeCapturer(None)
    step = CudaGraphTrainStep(cfg, model, build_optimizer(cfg, model), capturer)
    for heights in [(64, 48), *[(64, 64)] * 4, (48, 48), (48, 64), (64, 64)]:
        examples = make_training_examples(cfg, [1, 0], rng)
        examples = [
            example._replace(image=example.image[:height]) for example, height in zip(examples, heights, strict=True)
        ]
        with EventStorage():
            assert step(examples).values.isfinite().all()
    assert (step.images.shape, step.use_graph, capturer.capture_count) == ((2, 64, 64, 3), True, 1)


@pytest.mark.parametrize("override", [("MODEL.PROPOSAL_GENERATOR.NAME", "RPN"), ("MODEL.QUALITY.ENABLED", "False")])
def test_data_dependent_step_is_not_reported_as_static(override):
    cfg = make_float32_config(*override)
    assert not has_static_shapes(cfg)
    with pytest.raises((RuntimeError, NotImplementedError, AssertionError), match=r"meta|mixes"):
        run_step_on_meta_device(cfg)


def test_target_padding_does_not_change_losses():
    # The sample is larger than the number of proposals, so all are sampled and no loss depends on random draws.
    cfg = make_float32_config(
        *("MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE", "40", "MODEL.ROI_HEADS.POSITIVE_FRACTION", "1.0"),
        *("MODEL.ROI_BOX_HEAD.NORM", "GN", "MODEL.RPN.POST_NMS_TOPK_TRAIN", "20"),
    )
    examples = make_training_examples(cfg, [3, 0], np.random.default_rng(0))
    images = torch.from_numpy(np.stack([example.image for example in examples]))
    padded_batch = build_static_batch(images, torch.from_numpy(build_padded_targets(examples, 8)))
    with EventStorage():
        expected = build_seeded_model(cfg)([to_record(example, with_background_regions=False) for example in examples])
        losses = build_seeded_model(cfg)(padded_batch)
    # The padding rows are sampled too, and they affect the knowledge head, as they would a BatchNorm layer.
    for name in expected.keys() - {"loss_visual"}:
        assert losses[name].item() == pytest.approx(expected[name].item(), rel=1e-4), name


@pytest.mark.parametrize("failure", [None, "capture error", "no update", "two updates"])
def test_capture_is_verified_and_training_matches_eager_mode(failure):
    cfg = make_float32_config("SOLVER.IMS_PER_BATCH", "2", "MODEL.KNOWLEDGE.LOSS_WEIGHTS", "[[0, 1.0], [6, 0.1]]")
    # The 40 ships enlarge the target buffer and iteration 6 changes the loss weight. Each causes a new capture.
    ship_counts = [2, 0, 3, 1, 2, 40, 1] if failure is None else [2, 0, 3, 1]
    capturer, states = FakeCapturer(failure), []
    for use_graph in (False, True):
        model, rng = build_seeded_model(cfg), np.random.default_rng(0)
        step = CudaGraphTrainStep(cfg, model, build_optimizer(cfg, model), capturer)
        step.use_graph = use_graph
        for iteration, ship_count in enumerate(ship_counts):
            with EventStorage(iteration):
                step(make_training_examples(cfg, [ship_count, 1], rng))
        states.append(model.state_dict())
    eager_state, graph_state = states
    assert (step.use_graph, capturer.capture_count) == ((True, 3) if failure is None else (False, 1))
    if failure != "two updates":  # That replay consumes random numbers, so later steps sample other proposals.
        torch.testing.assert_close(graph_state, eager_state, rtol=0, atol=0)
    assert graph_state["roi_heads.knowledge_head.statistics.batches"] == len(ship_counts)
