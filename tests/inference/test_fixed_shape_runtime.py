"""Tests the GPU runtimes on the CPU, which runs everything except graph capture, pinned memory and streams."""

import copy
import threading
from collections import Counter

import numpy as np
import pytest
import torch
from tiny import assert_same_boxes, build_seeded_model, make_config, make_sea_image
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from kcpnet import Detector
from kcpnet.inference.predictor import Predictor
from kcpnet.inference.runtimes import fixed_shape_runtime, graph_cache
from kcpnet.inference.runtimes.fixed_shape_runtime import FixedShapeRuntime
from kcpnet.inference.runtimes.torch_runtime import TorchRuntime
from kcpnet.modeling.folding import copy_for_inference
from kcpnet.modeling.meta_arch.detection_network import DetectionNetwork
from kcpnet.modeling.meta_arch.fixed_shape_network import (
    Capacities,
    FixedShapeNetwork,
    get_fixed_shape_unsupported_reason,
)
from kcpnet.modeling.padded_ops import padded_nms
from kcpnet.modeling.roi_heads.crop_verifier import CropVerifier
from kcpnet.modeling.roi_heads.padded_postprocessing import postprocess_padded
from kcpnet.modeling.roi_heads.postprocessing import IoUThresholds, ScoredProposals, postprocess_detections
from kcpnet.modeling.roi_heads.rotated_box_head import encode_rotated_boxes

SCORE_THRESHOLD = 0.1
CAPACITIES = Capacities(anchors=160, proposals=96, detections=48)
# On a GPU, these operators synchronize or copy from the host.
SYNCHRONIZING_OPERATORS = {"_local_scalar_dense", "nonzero", "masked_select", "equal", "nms", "lift_fresh", "_unique2"}


class ReplayingDevice(graph_cache.Device):
    """Counts captures, replays and synchronizations. As in a CUDA graph, each replay overwrites one output tensor."""

    def __init__(self):
        self.counts = Counter()

    def capture(self, function):
        self.counts["capture"] += 1
        outputs = []

        def replay():
            self.counts["replay"] += 1
            with _disable_current_modes():
                rows = function()
                outputs[:] = [outputs[0].copy_(rows) if outputs else rows]
            return outputs[0]

        return replay

    def record_event(self):
        return lambda: self.counts.update(["synchronize"])


class OperatorRecorder(TorchDispatchMode):
    """Records the name of each operator that launches a kernel or a copy."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name = operator.overloadpacket.__name__
        if name.startswith("index") and isinstance(args[1], list | tuple):
            is_masked = any(index is not None and index.dtype == torch.bool for index in args[1])
            name = "nonzero" if is_masked else name
        if name == "lift_fresh" or not (operator.is_view or name == "empty"):
            self.names.append(name)
        return operator(*args, **kwargs or {})


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr("kcpnet.inference.runtimes.base._MAX_BATCH_SIZE", 6)
    monkeypatch.setattr(Capacities, "for_image_size", lambda *_: CAPACITIES)


@pytest.fixture(scope="module")
def model():
    return Detector(device="cpu", runtime="pytorch").model


@pytest.fixture
def network(model):
    return DetectionNetwork(model.network)


@pytest.fixture(scope="module")
def verified_network(model):
    """The network with a random crop verifier that rescores every detection."""
    cfg, network = model.cfg.clone(), copy.deepcopy(model.network)
    cfg.MODEL.VERIFIER["SCORE_RANGE"] = (0.05, 1.0)
    verifier = network.roi_heads.verifier = CropVerifier(cfg).eval()
    verifier.trained_steps += 1
    torch.nn.init.normal_(verifier.network.linear.weight)
    return DetectionNetwork(network)


def make_image(ship_count, height=120, width=150):
    centers = [(20 + 36 * (index % 4), 20 + 30 * (index // 4)) for index in range(ship_count)]
    return make_sea_image(height, width, centers, length=20)[..., None]


def run_images(runtime, images):
    return runtime.create_task(images, SCORE_THRESHOLD, is_single_batch=False)()


def assert_equals_dynamic(results, network, images):
    expected_results = [run_images(TorchRuntime(network), [image])[0] for image in images]
    assert sum(map(len, expected_results)) > 0
    for detections, expected in zip(results, expected_results, strict=True):
        np.testing.assert_allclose(detections.scores, expected.scores, atol=1e-4)
        assert_same_boxes(detections.boxes, expected.boxes, 0.01)
        assert_same_boxes(detections.rotated_boxes[:, :4], expected.rotated_boxes[:, :4], 0.01)
        assert detections.classes.tolist() == expected.classes.tolist()


def test_padded_batches_equal_dynamic_shapes(network):
    runtime = FixedShapeRuntime(network, ReplayingDevice(), torch.float32)
    images = [make_image(2), make_image(0), make_image(1, 100, 131), make_image(1)]
    # The third batch replays the graph with the second's pixels left in its padding.
    batches = [images[:2], images, images[2:]]
    results = [detections for batch in batches for detections in run_images(runtime, batch)]
    assert_equals_dynamic(results, network, [image for batch in batches for image in batch])
    assert [shape.batch_size for shape in runtime.graphs.programs] == [4]
    assert not runtime.rerun_counts


@pytest.mark.parametrize("stage", Capacities._fields[:3])
def test_crowd_runs_again_with_all_ships(network, monkeypatch, stage):
    capacities = Capacities(anchors=960, proposals=128, detections=64)._replace(**{stage: 2})
    monkeypatch.setattr(Capacities, "for_image_size", lambda *_: capacities)
    runtime = FixedShapeRuntime(network, ReplayingDevice(), torch.float32)
    images = [make_image(12)]
    assert_equals_dynamic(run_images(runtime, images), network, images)
    assert runtime.rerun_counts == {"larger capacities": 1, "dynamic shapes": 1}


@pytest.mark.parametrize(("crop_capacity", "rerun_count"), [(32, 0), (1, 1)])
def test_crop_verifier_equals_dynamic_shapes(verified_network, monkeypatch, crop_capacity, rerun_count):
    monkeypatch.setattr(Capacities, "for_image_size", lambda *_: CAPACITIES.scale(2)._replace(crops=crop_capacity))
    runtime = FixedShapeRuntime(verified_network, ReplayingDevice(), torch.float32)
    images = [make_image(4), make_image(0)]
    assert_equals_dynamic(run_images(runtime, images), verified_network, images)
    assert runtime.rerun_counts["larger capacities"] == rerun_count


def test_larger_capacities_avoid_dynamic_shapes(network, monkeypatch):
    monkeypatch.setattr(Capacities, "for_image_size", lambda *_: Capacities(anchors=10, proposals=4, detections=2))
    monkeypatch.setattr(fixed_shape_runtime, "_CROWD_CAPACITY_FACTOR", 64)
    runtime = FixedShapeRuntime(network, ReplayingDevice(), torch.float32)
    images = [make_image(0), make_image(8)]
    assert_equals_dynamic(run_images(runtime, images), network, images)
    assert runtime.rerun_counts == {"larger capacities": 1}


@pytest.mark.parametrize(
    ("class_count", "has_rotated_boxes", "voting"), [(1, True, 0.5), (3, True, 0.5), (3, False, None)]
)
def test_padded_postprocessing_equals_dynamic(class_count, has_rotated_boxes, voting):
    count = 3 * 60
    centers, sizes = 200 * torch.rand(20, 2).repeat(9, 1) + 3 * torch.randn(count, 2), 25 + 5 * torch.rand(count, 2)
    boxes = torch.cat([centers - sizes / 2, centers + sizes / 2], dim=1)[:, None]
    encoded = encode_rotated_boxes(torch.cat([centers, sizes * torch.tensor([1, 0.2]), 40 * torch.rand(count, 1)], 1))
    if not has_rotated_boxes:
        boxes, encoded = boxes + torch.randn(count, class_count, 4), None
    proposals = ScoredProposals(torch.arange(count) // 60, boxes, torch.rand(count, class_count), encoded)
    arguments = (proposals, torch.tensor([[200, 200], [90, 150], [0, 0]]), 0.75, IoUThresholds(0.5, voting, 0.25))

    padded, expected = postprocess_padded(*arguments, capacity=60), postprocess_detections(*arguments)
    expected = expected.select(expected.image_indices.argsort(stable=True))
    assert not padded.has_overflow.any()
    for name in ("boxes", "scores", "classes", "rotated_boxes"):
        actual = getattr(padded, name)[padded.is_valid]
        torch.testing.assert_close(actual, getattr(expected, name), atol=1e-3, rtol=0, equal_nan=True)


@pytest.mark.parametrize(("chain_length", "has_overflow"), [(7, False), (30, True)])
def test_unresolved_chain_of_duplicates_sets_overflow_flag(chain_length, has_overflow):
    boxes = torch.tensor([0.0, 0, 10, 10]) + torch.arange(chain_length)[:, None] * torch.tensor([2, 0, 2, 0])
    is_valid = torch.ones((1, chain_length), dtype=torch.bool)
    keep, flags = padded_nms(boxes[None], is_valid.long(), is_valid, 0.5)
    assert flags.tolist() == [has_overflow]
    assert torch.equal(keep[0], torch.arange(chain_length) % 2 == 0) != has_overflow


@pytest.mark.parametrize("runtime_name", ["fixed", "dynamic"])
def test_float16_overflow_runs_again_in_float32(network, runtime_name):
    def create_runtime():
        is_fixed = runtime_name == "fixed"
        return FixedShapeRuntime(network, ReplayingDevice()) if is_fixed else TorchRuntime(network, is_batched=True)

    images = [make_image(1, 64, 64)]
    (expected,), (detections,) = run_images(TorchRuntime(network), images), run_images(create_runtime(), images)
    assert_same_boxes(detections.boxes, expected.boxes, 0.5)
    assert detections.scores[0] != expected.scores[0]

    # The scale factors cancel in float32, but the normalized pixels exceed the range of float16.
    network = DetectionNetwork(copy.deepcopy(network.model))
    network.model.pixel_std /= 2**20
    network.model.backbone.bottom_up.network.conv_stem.weight.data /= 2**20
    assert_equals_dynamic(run_images(create_runtime(), images), network, images)


def test_dynamic_runtime_ignores_batch_padding(network, monkeypatch):
    runtime, images = TorchRuntime(network, is_batched=True), [make_image(2), make_image(1, 100, 131)]
    monkeypatch.setattr(runtime, "_autocast", lambda enabled=True: torch.autocast("cpu", enabled=False))
    assert_equals_dynamic(run_images(runtime, images), network, images)


def test_forward_pass_has_no_synchronization_and_bounded_kernel_count(verified_network):
    fixed_network = FixedShapeNetwork(
        DetectionNetwork(copy_for_inference(verified_network.model, torch.float32)), 64, 64
    )
    inputs = (torch.zeros((2, 64, 64, 1), dtype=torch.uint8), torch.full((2, 2), 64), torch.tensor(0.5))
    with torch.no_grad(), OperatorRecorder() as recorder:
        fixed_network(*inputs).pack()
    # On the CPU, RoIAlign is a gather of about 55 operators. On a GPU it is one kernel.
    assert len(recorder.names) <= 1300
    assert not SYNCHRONIZING_OPERATORS.intersection(recorder.names)
    assert not [name for name in recorder.names if "batch_norm" in name]


def test_replayed_batch_has_five_launches_and_one_synchronization(network, monkeypatch):
    monkeypatch.setattr(fixed_shape_runtime, "_run_in_device_thread", lambda function, *args: function(*args))
    device, images = ReplayingDevice(), [make_image(1, 64, 64)] * 3
    runtime = FixedShapeRuntime(network, device, torch.float32)
    for _ in range(2):
        run_images(runtime, images)
    device.counts.clear()
    with OperatorRecorder() as recorder:
        run_images(runtime, images)
    assert recorder.names == ["copy_", "copy_", "fill_", "copy_"]
    assert device.counts == {"replay": 1, "synchronize": 1}


def test_next_batch_is_launched_before_first_finishes(model, network):
    barrier, device = threading.Barrier(2, timeout=60), ReplayingDevice()
    device.record_event = lambda: barrier.wait
    predictor = Predictor(FixedShapeRuntime(network, device, torch.float32), model.preprocessing, SCORE_THRESHOLD)
    images = [make_image(1, 64, 64), make_image(2, 64, 96)]
    assert_equals_dynamic(list(predictor.predict_images(images)), network, images)


def test_warm_up_captures_every_tile_shape_and_cache_is_bounded(network, monkeypatch):
    monkeypatch.setattr(FixedShapeRuntime, "tile_size", 64)
    monkeypatch.setattr(graph_cache, "MAX_GRAPH_COUNT", 4)
    device = ReplayingDevice()
    runtime = FixedShapeRuntime(network, device, torch.float32)
    runtime.warm_up()
    for image_count in (1, 2, 5):
        run_images(runtime, [make_image(0, 64, 64)] * image_count)
    assert (device.counts["capture"], device.counts["replay"]) == (4, device.counts["synchronize"])

    for _ in range(2):
        run_images(runtime, [make_image(0, 64, 96)])
    assert [shape.width for shape in runtime.graphs.programs] == [64] * 4


def test_failed_capture_warns_once_and_runs_eagerly(network, caplog):
    def fail_capture(function):
        raise RuntimeError("operation not permitted when stream is capturing")

    device, images = ReplayingDevice(), [make_image(1, 64, 64)]
    device.capture = fail_capture
    runtime = FixedShapeRuntime(network, device, torch.float32)
    assert_equals_dynamic([run_images(runtime, images)[0] for _ in range(3)], network, images * 3)
    assert caplog.text.count("without CUDA graphs") == 1


def test_folding_preserves_resnet_features():
    model = build_seeded_model(make_config("kcpnet_lite")).eval()
    assert get_fixed_shape_unsupported_reason(model) is None
    for name, tensor in model.state_dict().items():
        if name.endswith(("running_mean", "running_var")):
            tensor.uniform_(0.5, 1.5)
    images = torch.randn(1, 3, 64, 64)
    with torch.no_grad():
        folded_features = DetectionNetwork(copy_for_inference(model, torch.float32)).extract_features(images)
        expected_features = DetectionNetwork(model).extract_features(images)
    torch.testing.assert_close(folded_features, expected_features, atol=1e-4, rtol=1e-4)


def test_crop_verifier_is_supported_and_other_rpn_is_not(verified_network):
    assert get_fixed_shape_unsupported_reason(verified_network.model) is None
    model = build_seeded_model(make_config("kcpnet_nano", "MODEL.PROPOSAL_GENERATOR.NAME", "RPN"))
    assert "DenseRPN" in get_fixed_shape_unsupported_reason(model)
