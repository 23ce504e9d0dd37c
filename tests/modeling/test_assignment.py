"""Tests for anchor assignment, proposal sampling, the box loss and box voting."""

import pytest
import torch
from detectron2.modeling.matcher import Matcher
from torchvision.ops import generalized_box_iou_loss

from kcpnet.modeling.box_ops import (
    IGNORE_LABEL,
    PaddedTargets,
    compute_iou_and_giou_loss,
    get_box_centers,
    get_box_sizes,
)
from kcpnet.modeling.proposal_generator.dense_rpn import assign_anchors
from kcpnet.modeling.roi_heads import postprocessing
from kcpnet.modeling.roi_heads.postprocessing import IoUThresholds, ScoredProposals, postprocess_detections
from kcpnet.modeling.roi_heads.sampling import sample_rois

CELL_CENTERS = torch.cartesian_prod(torch.arange(4.0, 96, 8), torch.arange(4.0, 96, 8))
ANCHORS = torch.cat([torch.cat([CELL_CENTERS - size / 2, CELL_CENTERS + size / 2], dim=1) for size in (12, 40)])


def make_targets(*boxes, classes=None):
    return PaddedTargets(torch.tensor([boxes], dtype=torch.float32), torch.tensor([classes or [0] * len(boxes)]))


def get_positive_anchors(targets):
    """Return the positive anchors and their ground-truth boxes."""
    is_positive, gt_boxes = assign_anchors(ANCHORS, torch.full((len(ANCHORS), 1), 8.0), targets)
    return ANCHORS[is_positive[0]], gt_boxes[0, is_positive[0]]


@pytest.mark.parametrize(("box_size", "expected_anchor_size"), [(2, 12), (13, 12), (32, 40)])
def test_box_matches_four_nearest_anchors_of_closest_size(box_size, expected_anchor_size):
    radius = box_size / 2
    anchors, _ = get_positive_anchors(make_targets([41 - radius, 42 - radius, 41 + radius, 42 + radius]))
    assert sorted(get_box_centers(anchors).tolist()) == [[36, 36], [36, 44], [44, 36], [44, 44]]
    assert (get_box_sizes(anchors) == expected_anchor_size).all()


def test_anchor_matches_nearest_box_and_never_padding():
    left, right, padding = [32, 36, 44, 48], [41, 36, 53, 48], [70, 70, 82, 82]
    anchors, gt_boxes = get_positive_anchors(make_targets(left, right, padding, classes=[0, 0, IGNORE_LABEL]))
    box_by_anchor_x = dict(zip(get_box_centers(anchors)[:, 0].tolist(), gt_boxes.tolist(), strict=True))
    assert box_by_anchor_x == {36: left, 44: right, 52: right}


@pytest.mark.parametrize(
    ("positive_count", "negative_count", "expected_classes"),
    [(10, 10, [1] * 2 + [2] * 6), (1, 10, [1] + [2] * 7), (10, 3, [IGNORE_LABEL] * 3 + [1] * 2 + [2] * 3)],
)
def test_sampling_limits_positives_and_pads_with_ignore_label(positive_count, negative_count, expected_classes):
    positive, negative, empty = [10.0, 10, 30, 30], [60.0, 60, 80, 80], [0.0, 0, 0, 0]
    targets = make_targets(positive, negative, classes=[1, IGNORE_LABEL])
    boxes = torch.tensor([[positive] * positive_count + [negative] * negative_count + [empty] * 8])
    indices, classes, matched_indices = sample_rois(boxes, targets, Matcher([0.5], [0, 1]), 8, 0.25, background_label=2)
    assert (indices[classes == 1] < positive_count).all()
    assert (matched_indices[classes == 1] == 0).all()
    assert sorted(classes[0].tolist()) == expected_classes


def test_giou_loss_matches_torchvision():
    corners = torch.rand(2, 50, 2, generator=torch.Generator().manual_seed(0)) * 20
    boxes1, boxes2 = torch.cat([corners, corners + corners.flip(1) + 1], dim=2)
    _, loss = compute_iou_and_giou_loss(boxes1, boxes2)
    torch.testing.assert_close(loss, generalized_box_iou_loss(boxes1, boxes2))


@pytest.mark.parametrize("max_pairs", [1, 1000])
def test_box_voting_weights_by_squared_score_within_each_image(monkeypatch, max_pairs):
    monkeypatch.setattr(postprocessing, "_MAX_PAIRS_PER_CHUNK", max_pairs)
    boxes = torch.tensor([[10.0, 10, 30, 30], [12, 10, 32, 30], [25, 10, 45, 30], [11, 11, 31, 31], [99.5, 0, 120, 20]])
    scores = torch.tensor([[0.9], [0.3], [0.6], [0.8], [0.95]])
    proposals = ScoredProposals(torch.tensor([0, 0, 0, 1, 1]), boxes[:, None], scores)
    detections = postprocess_detections(proposals, torch.full((2, 2), 100), 0.5, IoUThresholds(nms=0.5, voting=0.5))
    # Box 1 is below the score threshold but votes, box 2 overlaps too little to vote, and box 4 is clipped to 0.5 px.
    assert detections.image_indices.tolist() == [0, 1, 0]
    assert detections.scores.tolist() == pytest.approx([0.9, 0.8, 0.6])
    torch.testing.assert_close(detections.boxes, torch.stack([0.9 * boxes[0] + 0.1 * boxes[1], boxes[3], boxes[2]]))
