"""Tests of the crop verifier's crops and scores, and of loading weights with and without it."""

from dataclasses import replace

import pytest
import torch
from tiny import build_seeded_model, make_config, make_random_verifier, propose_all_anchors
from torch.utils.flop_counter import FlopCounterMode

from kcpnet.checkpoint.initial_weights import build_initial_model
from kcpnet.errors import ConfigError
from kcpnet.model_file import ModelFile, remove_verifier
from kcpnet.modeling.meta_arch import DetectionNetwork
from kcpnet.modeling.roi_heads import BatchedDetections, CropVerifier
from kcpnet.modeling.roi_heads.crop_verifier import extract_crops

BOXES = torch.tensor([[60.3, 50, 64.3, 54], [30, 40.5, 130, 62], [2, 3, 20, 11], [70, 80, 90, 110]])
ZERO_INDICES = torch.zeros(4, dtype=torch.int64)
SCORES = torch.tensor([0.3, 0.5, 0.7, 0.9])


@pytest.fixture(scope="module")
def cfg():
    return make_config("kcpnet_nano")


@pytest.fixture(scope="module")
def model_file(cfg):
    """A detector with random weights, whose verifier changes scores."""
    model = propose_all_anchors(build_seeded_model(cfg))
    model.roi_heads.verifier = make_random_verifier(cfg)
    return ModelFile(cfg, ["ship"], model.state_dict())


def test_mask_channel_covers_box():
    crops = extract_crops(torch.ones(1, 3, 160, 160), ZERO_INDICES, BOXES)
    sizes = BOXES[:, 2:] - BOXES[:, :2]
    expected_sizes = sizes * 48 / (sizes.amax(dim=1, keepdim=True) + 40)
    torch.testing.assert_close(crops[:, 3, 24].sum(dim=1), expected_sizes[:, 0])
    torch.testing.assert_close(crops[:, 3, :, 24].sum(dim=1), expected_sizes[:, 1])


@pytest.mark.parametrize("logit", [-6.0, 0.0, 6.0])
def test_blended_score_is_continuous_and_increasing(cfg, logit):
    scores = torch.linspace(0, 1, 100_001, dtype=torch.float64)
    blended = make_random_verifier(cfg).blend_scores(scores, torch.full_like(scores, logit))
    assert blended.diff().min() > 0 and blended.diff().max() < 0.06
    is_outside = (scores <= 0.2) | (scores >= 0.99)
    assert torch.equal(blended[is_outside], scores[is_outside])
    assert blended[59_500] == pytest.approx(0.2 + 0.79 * torch.tensor(min(logit, 2) / 2).sigmoid().item())


@torch.no_grad()
def test_score_is_independent_of_flips_tiling_and_batch(cfg):
    verifier, images = make_random_verifier(cfg), torch.randn(1, 3, 160, 160)
    expected = verifier.rescore(images, ZERO_INDICES, BOXES, SCORES, ZERO_INDICES)
    assert ((expected - SCORES).abs() > 0.001).all()
    for axis, corners in ((3, [0, 2]), (2, [1, 3])):
        boxes = BOXES.clone()
        boxes[:, corners] = 160 - BOXES[:, corners[::-1]]
        actual = verifier.rescore(images.flip(axis), ZERO_INDICES, boxes, SCORES, ZERO_INDICES)
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
    tiles = torch.cat([torch.randn(1, 3, 120, 120), images[..., 20:140, 20:140]])
    actual = verifier.rescore(tiles, torch.tensor([1]), BOXES[:1] - 20, SCORES[:1], ZERO_INDICES[:1])
    torch.testing.assert_close(actual, expected[:1], atol=1e-4, rtol=0)


@pytest.mark.parametrize(("is_trained", "expected_count"), [(True, 2), (False, 0)])
def test_only_uncertain_detections_are_cropped(cfg, is_trained, expected_count):
    verifier = make_random_verifier(cfg) if is_trained else CropVerifier(cfg).eval()
    scores = torch.tensor([0.995, 0.8, 0.4, 0.1])
    detections = BatchedDetections.from_axis_aligned(ZERO_INDICES, BOXES, scores, ZERO_INDICES)
    with FlopCounterMode(display=False) as counter:
        rescored = verifier(torch.randn(1, 3, 160, 160), detections, 0.0)
    assert counter.get_total_flops() == pytest.approx((expected_count + 1) * 30.6e6, rel=0.01)  # One row is padding.
    assert (rescored.scores != scores).sum() == expected_count
    assert (rescored.scores.diff() <= 0).all()


@torch.no_grad()
def test_threshold_applies_to_new_scores(model_file):
    network = DetectionNetwork(model_file.build())
    heads = network.model.roi_heads
    heads.box_predictor.cls_score.bias.zero_()  # The detector's scores are near 0.5.
    heads.verifier.network.linear.bias.fill_(4)
    pixels, image_sizes = torch.randint(255, (1, 32, 32, 3), dtype=torch.uint8), torch.tensor([[32, 32]])
    all_detections = network(pixels, image_sizes, 0.0)
    expected = all_detections.select(all_detections.scores > 0.7)
    assert len(expected.scores)
    for score_threshold in (0.7, torch.tensor(0.7)):
        torch.testing.assert_close(network(pixels, image_sizes, score_threshold), expected)
    heads.verifier = None
    assert not len(network(pixels, image_sizes, 0.7).scores)


def test_weights_load_with_and_without_verifier(model_file):
    assert model_file.build().roi_heads.verifier.trained_steps == 1
    disabled_cfg = make_config("kcpnet_nano", "MODEL.VERIFIER.ENABLED", "False")
    assert replace(model_file, cfg=disabled_cfg).build().roi_heads.verifier is None
    assert replace(model_file, state=remove_verifier(model_file.state)).build().roi_heads.verifier.trained_steps == 0


@pytest.mark.parametrize(
    ("class_names", "overrides", "expected_steps"),
    [
        (["boat"], [], 1),
        (["ship", "buoy"], ["MODEL.ROI_HEADS.NUM_CLASSES", "2"], 0),
        (["ship"], ["INPUT.FORMAT", "L", "MODEL.PIXEL_MEAN", "[40.0]", "MODEL.PIXEL_STD", "[30.0]"], 0),
    ],
)
def test_fine_tuning_keeps_verifier_unless_classes_or_channels_change(
    model_file, class_names, overrides, expected_steps
):
    model = build_initial_model(make_config("kcpnet_nano", *overrides), model_file, class_names)
    assert model.roi_heads.verifier.trained_steps == expected_steps


@pytest.mark.parametrize("score_range", ["[0.5]", "[0.5, 0.5]", "[0.2, 1.5]"])
def test_invalid_score_range_is_rejected(score_range):
    with pytest.raises(ConfigError, match="SCORE_RANGE must be"):
        make_config("kcpnet_nano", "MODEL.VERIFIER.SCORE_RANGE", score_range)
