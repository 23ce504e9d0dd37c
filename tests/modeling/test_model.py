"""Tests for the assembled models and for their individual components."""

import numpy as np
import pytest
import torch
from detectron2.layers import ShapeSpec
from detectron2.structures import Boxes, Instances
from detectron2.utils.events import EventStorage
from tiny import assert_same_boxes, build_seeded_model, make_config, make_record, propose_all_anchors, run_training_step
from torch.nn import functional as F
from torchvision.ops import roi_align

from kcpnet.jobs.ablation import get_design_overrides, load_designs
from kcpnet.modeling import CANet, KnowledgeHead
from kcpnet.modeling.backbone.winograd import convert_to_winograd
from kcpnet.modeling.box_ops import IGNORE_LABEL, PaddedTargets
from kcpnet.modeling.ca_net import build_mask_targets
from kcpnet.modeling.poolers import GatherRoIAlign
from kcpnet.modeling.roi_heads import kernel_targets
from kcpnet.modeling.roi_heads.knowledge_head import ColumnStatistics
from kcpnet.ops import visual_features


@pytest.fixture
def kernel_calls(monkeypatch):
    """The positional arguments of each call that the model makes to `visual_features`."""
    calls = []

    def record_call(*args, **kwargs):
        calls.append(args)
        return visual_features(*args, **kwargs)

    monkeypatch.setattr(kernel_targets, "visual_features", record_call)
    return calls


def test_r101_matches_paper_architecture_and_has_nonzero_gradients():
    cfg = make_config("kcpnet_r101")
    model = build_seeded_model(cfg)
    assert model.backbone.output_shape() == {"bff": ShapeSpec(channels=1024, stride=8)}
    dilated_convs = [branch[-1] for branch in model.backbone.expansion[0].branches]
    conv_shapes = [(conv.dilation[0], conv.in_channels, conv.out_channels) for conv in dilated_convs]
    assert conv_shapes == [(2, 512, 256), (4, 128, 128), (8, 128, 128)]
    assert [conv.out_channels for conv in model.attention.tower] == [256] * 5
    assert [branch[-1].out_features for branch in model.roi_heads.knowledge_head.branches.values()] == [36, 48]
    assert model.roi_heads.box_predictor.cls_score.in_features == 2048 + 84
    assert not any(isinstance(module, torch.nn.BatchNorm2d) for module in model.modules())

    losses = run_training_step(model, [make_record(cfg)])
    suffixes = ("cls", "box_reg", "rpn_cls", "rpn_loc", "mask1", "mask2", "visual")
    assert set(losses) == {f"loss_{suffix}" for suffix in suffixes}
    for name, parameter in model.named_parameters():
        assert not parameter.requires_grad or parameter.grad.any(), name


@pytest.mark.parametrize("design", load_designs())
def test_ablation_design_trains_and_detects(design, kernel_calls):
    cfg = make_config("kcpnet_lite", *get_design_overrides(load_designs()[design]))
    uses_computed_features = design == "g14"
    model = build_seeded_model(cfg)
    losses = run_training_step(model, [make_record(cfg), make_record(cfg, 64, 80, boxes=())])
    assert ("loss_mask1" in losses) == cfg.MODEL.ATTENTION.ENABLED
    assert ("loss_visual" in losses) == (cfg.MODEL.KNOWLEDGE.ENABLED and not uses_computed_features)
    assert len(kernel_calls) == cfg.MODEL.KNOWLEDGE.ENABLED

    kernel_calls.clear()
    with torch.no_grad():
        instances = propose_all_anchors(model)([make_record(cfg, 32, 32)])[0]["instances"]
    assert len(instances) > 0
    assert instances.scores.isfinite().all()
    assert instances.pred_boxes.nonempty().all()
    assert len(kernel_calls) == uses_computed_features


@pytest.mark.parametrize("config_name", ["kcpnet_lite", "baseline_r18"])
def test_negative_images_train_in_mixed_precision(config_name):
    cfg = make_config(config_name)
    model = build_seeded_model(cfg)
    with torch.autocast("cpu", torch.bfloat16):
        assert run_training_step(model, [make_record(cfg, 32, 48, boxes=())])["loss_cls"] > 0


@pytest.mark.parametrize("window", ["0", "12"])
@torch.no_grad()
def test_detections_do_not_depend_on_other_images_in_batch(window):
    cfg = make_config("kcpnet_lite", "MODEL.BFF.ATTENTION_WINDOW", window, "TEST.DETECTIONS_PER_IMAGE", "9999")
    model = propose_all_anchors(build_seeded_model(cfg))
    batch = [make_record(cfg, *size, seed=seed) for seed, size in enumerate([(70, 90), (200, 150), (70, 90), (33, 17)])]
    for record, result in zip(batch, model(batch), strict=True):
        expected = model([record])[0]["instances"]
        assert len(expected) > 0
        assert_same_boxes(result["instances"].pred_boxes.tensor, expected.pred_boxes.tensor, 1e-3)
        torch.testing.assert_close(result["instances"].scores, expected.scores)


def test_kernel_receives_uint8_grayscale_image_and_sampled_proposals(kernel_calls):
    cfg = make_config()
    batch = [make_record(cfg), make_record(cfg, 64, 80, boxes=())]
    rgb = np.random.default_rng(0).integers(0, 256, (3, 96, 96), dtype=np.uint8)
    batch[0]["image"] = torch.from_numpy(rgb)
    run_training_step(build_seeded_model(cfg), batch)
    ((gray, rois, image_sizes),) = kernel_calls
    assert np.abs(gray[0].numpy() - np.tensordot([0.299, 0.587, 0.114], rgb, 1)).max() <= 0.5001
    assert torch.equal(gray[1, :64, :80], batch[1]["image"][0])
    assert image_sizes.tolist() == [[96, 96], [64, 80]]
    assert rois[:, 0].tolist() == [0] * 8 + [1] * 8


def test_mask_targets_cover_subcell_box_and_ignore_padding():
    instances = Instances((30, 41), gt_boxes=Boxes(torch.tensor([[13.0, 13, 17, 17], [24, 0, 40, 8]])))
    instances.gt_classes = torch.zeros(2, dtype=torch.int64)
    targets, image_sizes = PaddedTargets.from_instances([instances]), torch.tensor([[30, 41]])
    (labels,) = build_mask_targets(targets, image_sizes, box_scale=1.0, stride=8, feature_size=(6, 8))
    assert (labels == 1).nonzero().tolist() == [[0, 3], [0, 4], [1, 1]]
    assert (labels[4:] == IGNORE_LABEL).all()
    assert (labels[:, 6:] == IGNORE_LABEL).all()
    assert (labels[:4, :6] >= 0).all()
    assert (build_mask_targets(targets, image_sizes, box_scale=2.0, stride=8, feature_size=(6, 8)) == 1).sum() > 3


def test_attention_output_matches_formula():
    attention = CANet({"p": ShapeSpec(channels=4, stride=8)}, in_features=["p"], conv_dim=8)
    feature = torch.randn(2, 4, 5, 6)
    mask1, mask2 = (logits.softmax(dim=1)[:, 1:] for logits in attention.predict_mask_logits(feature))
    outputs, _ = attention({"p": feature})
    torch.testing.assert_close(outputs["p"], feature * (1 + 0.5 * mask1 + 0.5 * mask2))


def test_attention_gradients_do_not_depend_on_hashes_of_feature_names():
    """String hashes differ between processes, so iterating over a set of names would break seeded training."""

    def compute_gradient(names):
        torch.manual_seed(0)
        shapes = {name: ShapeSpec(channels=4, stride=stride) for name, stride in zip(names, (8, 4, 16), strict=True)}
        attention = CANet(shapes, in_features=names[:1], conv_dim=8)
        features = {name: torch.randn(2, 4, 64 // shape.stride, 64 // shape.stride) for name, shape in shapes.items()}
        outputs, _ = attention(features)
        sum(output.square().sum() for output in outputs.values()).backward()
        return attention.predictor.weight.grad

    expected = compute_gradient(["bff", "fine", "coarse"])
    for index in range(20):
        assert torch.equal(compute_gradient(["bff", f"fine{index}", f"coarse{index}"]), expected)


def test_visual_loss_matches_formula_and_schedule():
    head = KnowledgeHead(ShapeSpec(channels=4), conv_dim=8, detach_iter=20000)
    roi_features, targets = torch.randn(6, 4, 7, 7, requires_grad=True), torch.rand(6, 84)
    for iteration, loss_weight in [(0, 0.1), (15000, 0.01), (20000, 0.01)]:
        with EventStorage(iteration):
            encoded, losses = head({"target": roi_features, "context": roi_features}, targets)
        expected = F.smooth_l1_loss(5 * head.decode(encoded), 5 * targets[:, head.columns]).item()
        assert head.unweighted_loss.item() == pytest.approx(expected, rel=1e-5)
        assert losses["loss_visual"].item() == pytest.approx(loss_weight * expected, rel=1e-5)
        (gradient,) = torch.autograd.grad(losses["loss_visual"], roi_features, allow_unused=True)
        assert (gradient is None) == (iteration == 20000)


@pytest.mark.parametrize("normalize", ["labels", "none"])
def test_feature_encoding_round_trips(normalize):
    head = KnowledgeHead(
        ShapeSpec(channels=4), families=["glcm", "contrast"], log_contrast=True, normalize=normalize, regress=False
    )
    features = torch.rand(9, 84) * 130
    encoded, _ = head({}, features)
    assert encoded[:, -3:].abs().max() < 7
    torch.testing.assert_close(head.decode(encoded), features[:, 57:], rtol=1e-4, atol=1e-4)


def test_column_statistics_freeze_after_warmup():
    statistics = ColumnStatistics(3, warmup_batches=2)
    batches = torch.rand(3, 50, 3) * torch.tensor([1, 10, 130])
    for batch in batches:
        statistics.update(batch)
    torch.testing.assert_close(statistics.mean, batches[:2].mean(dim=(0, 1)))
    torch.testing.assert_close(statistics.std, batches[:2].std(dim=(0, 1), correction=0))


@pytest.mark.parametrize("sampling_ratio", [1, 2])
def test_gather_roi_align_matches_torchvision(sampling_ratio):
    torch.manual_seed(0)
    feature = torch.randn(2, 5, 9, 12, requires_grad=True)
    corners = torch.rand(40, 2) * 70 - 15
    rois = torch.cat([torch.randint(2, (40, 1)), corners, corners + torch.rand(40, 2) * 30], dim=1)
    output = GatherRoIAlign(7, 4, sampling_ratio)(feature, rois)
    expected = roi_align(feature, rois, 7, 1 / 4, sampling_ratio, aligned=True)
    torch.testing.assert_close(output, expected)
    grad_output = torch.rand_like(expected)
    (gradient,) = torch.autograd.grad(output, feature, grad_output)
    (expected_gradient,) = torch.autograd.grad(expected, feature, grad_output)
    torch.testing.assert_close(gradient, expected_gradient, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("cpu_capability", "uses_winograd"), [("AVX2", True), ("AVX512", False)])
def test_winograd_matches_direct_convolution_and_runs_only_on_avx2(monkeypatch, cpu_capability, uses_winograd):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: cpu_capability)
    torch.manual_seed(0)
    conv = torch.nn.Conv2d(64, 24, 3, padding=1, bias=False)
    convert_to_winograd(conv)
    x, grad_output = torch.randn(2, 64, 8, 12, requires_grad=True), torch.randn(2, 24, 8, 12)
    output, expected_output = conv(x), F.conv2d(x, conv.weight, padding=1)
    assert ("Winograd" in type(output.grad_fn).__name__) == uses_winograd
    gradients = torch.autograd.grad(output, (x, conv.weight), grad_output)
    expected_gradients = torch.autograd.grad(expected_output, (x, conv.weight), grad_output)
    for actual, expected in zip((output, *gradients), (expected_output, *expected_gradients), strict=True):
        assert (actual - expected).abs().max() < 1e-4 * expected.std()


def test_bff_net_fuses_four_stages_with_configured_channels():
    stages = ["MODEL.TIMM.OUT_INDICES", "[1, 2, 3, 4]", "MODEL.BFF.IN_FEATURES", "['res2', 'res3', 'res4', 'res5']"]
    cfg = make_config("kcpnet_lite", *stages, "MODEL.BFF.FUSED_CHANNELS", "48")
    model = build_seeded_model(cfg)
    run_training_step(model, [make_record(cfg)])
    assert model.backbone.fusion.project_deeper[0].weight.grad.any()
    assert model.backbone.fusion.project_c3.weight.shape[:2] == (48, 128)
