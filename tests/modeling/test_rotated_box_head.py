"""Tests for rotated boxes in the model: IoU, encoding, loss, NMS and training targets."""

import numpy as np
import pytest
import shapely
import torch
from detectron2.structures import RotatedBoxes
from tiny import build_seeded_model, make_config, make_record, propose_all_anchors, run_training_step

from kcpnet.checkpoint.initial_weights import build_initial_model
from kcpnet.model_file import ModelFile
from kcpnet.modeling.roi_heads import postprocessing
from kcpnet.modeling.roi_heads.postprocessing import IoUThresholds, ScoredProposals, postprocess_detections
from kcpnet.modeling.roi_heads.rotated_box_head import RotatedBoxHead, decode_rotated_boxes
from kcpnet.structures.iou import rotated_box_iou
from kcpnet.structures.rotated_boxes import get_axis_vectors, rotated_boxes_to_corners, rotated_boxes_to_xyxy


def make_random_rotated_boxes(count, seed):
    return np.random.default_rng(seed).uniform([40, 40, 15, 2, -90], [60, 60, 60, 14, 90], (count, 5))


def encode_with_numpy(rotated_boxes):
    """Compute the Gaussian encoding independently of the model's code, with a saturated logit for the diagonal."""
    axes = get_axis_vectors(rotated_boxes)
    moments = axes.transpose(0, 2, 1) @ axes
    extents = np.sqrt(moments[:, [0, 1], [0, 1]])
    correlation = moments[:, 0, 1] / extents.prod(axis=1)
    columns = [rotated_boxes[:, :2], extents, np.arctanh(abs(correlation)), 20 * np.sign(correlation)]
    return torch.tensor(np.column_stack(columns)).float()


def postprocess_rotated_boxes(rotated_boxes, scores, image_indices=None):
    rotated_boxes = np.array(rotated_boxes, float)
    proposals = ScoredProposals(
        torch.tensor(image_indices or [0] * len(rotated_boxes)),
        torch.tensor(rotated_boxes_to_xyxy(rotated_boxes)).float()[:, None],
        torch.tensor(scores)[:, None],
        encode_with_numpy(rotated_boxes),
    )
    iou_thresholds = IoUThresholds(nms=0.5, voting=0.5, rotated_nms=0.25)
    return postprocess_detections(proposals, torch.full((2, 2), 200), 0.5, iou_thresholds)


def test_rotated_box_iou_matches_shapely():
    boxes1, boxes2 = make_random_rotated_boxes(400, 0), make_random_rotated_boxes(400, 1)
    boxes2[:20] = boxes1[:20]  # Identical.
    boxes2[20:60, 4] = boxes1[20:60, 4] + np.repeat([0, 90], 20)  # Parallel and perpendicular.
    boxes1[60:80, 4] = boxes2[60:80, 4] = 0  # Axis-aligned.
    polygons1, polygons2 = (shapely.polygons(rotated_boxes_to_corners(boxes)) for boxes in (boxes1, boxes2))
    intersection = shapely.area(shapely.intersection(polygons1, polygons2))
    expected = intersection / (shapely.area(polygons1) + shapely.area(polygons2) - intersection)
    iou = rotated_box_iou(torch.tensor(boxes1).float(), torch.tensor(boxes2).float())
    np.testing.assert_allclose(iou, expected, atol=1e-4)


def test_encoding_round_trips_at_all_angles():
    rotated_boxes = make_random_rotated_boxes(200, 0)
    rotated_boxes[:5, 4] = [-90, -45, 0, 45, 89.9]
    np.testing.assert_allclose(decode_rotated_boxes(encode_with_numpy(rotated_boxes)), rotated_boxes, atol=2e-3)


def test_loss_is_minimal_at_ground_truth_and_ignores_nan_rows():
    head = RotatedBoxHead(in_features=4, fc_dim=4, loss_weight=1.0, nms_thresh=0.25)
    rotated_boxes = make_random_rotated_boxes(50, 0)
    encoded, gt_rotated_boxes = encode_with_numpy(rotated_boxes), torch.tensor(rotated_boxes).float()
    fg_mask = torch.ones(50, dtype=torch.bool)
    assert head.compute_loss(encoded, gt_rotated_boxes, fg_mask, 1) < 1e-3
    for column in range(5):
        assert head.compute_loss(encoded + torch.eye(6)[column], gt_rotated_boxes, fg_mask, 1) > 0.02
    gt_rotated_boxes[:10] = torch.nan
    encoded[:10] = encoded[10:20]
    assert head.compute_loss(encoded, gt_rotated_boxes, fg_mask, 1) < 1e-3


@pytest.mark.parametrize("max_pairs", [1, 1000])
def test_adjacent_parallel_ships_are_unchanged_by_nms_and_voting(monkeypatch, max_pairs):
    monkeypatch.setattr(postprocessing, "_MAX_PAIRS_PER_CHUNK", max_pairs)
    rotated_boxes = [[60 + 4.3 * index, 60 + 4.3 * index, 48, 6, 45] for index in range(8)]
    detections = postprocess_rotated_boxes(rotated_boxes, np.linspace(0.9, 0.6, 8).tolist())
    np.testing.assert_allclose(detections.rotated_boxes, rotated_boxes, atol=1e-3)


def test_nms_removes_shifted_and_crossing_duplicates_per_image():
    ship, shifted, crossing = [60, 60, 48, 6, 45], [70, 50, 48, 6, 45], [60, 60, 40, 6, -45]
    detections = postprocess_rotated_boxes([ship, shifted, crossing, ship], [0.9, 0.8, 0.7, 0.6], [0, 0, 0, 1])
    assert detections.scores.tolist() == pytest.approx([0.9, 0.6])
    assert detections.rotated_boxes[0, 4] == pytest.approx(45, abs=0.1)


def test_nms_removes_duplicates_created_by_voting():
    offset_boxes = [[60, 60 + offset, 18, 3.6, 10] for offset in (-1.2, 1.2)]
    middle_box = [60, 60, 18, 3.6, 10]
    assert len(postprocess_rotated_boxes(offset_boxes, [0.9, 0.8]).scores) == 2
    assert len(postprocess_rotated_boxes([*offset_boxes, middle_box], [0.9, 0.8, 0.7]).scores) == 1


def test_suppressed_detection_does_not_suppress_others():
    overlapping_chain = [[40 + 20 * index, 60, 40, 6, 0] for index in range(5)]
    detections = postprocess_rotated_boxes(overlapping_chain, [0.95, 0.9, 0.8, 0.7, 0.6])
    assert detections.scores.tolist() == pytest.approx([0.95, 0.8, 0.6])


def test_kernel_estimates_only_unannotated_rotated_boxes():
    cfg = make_config("kcpnet_nano")
    model = build_seeded_model(cfg)
    record = make_record(cfg, boxes=((20, 20, 60, 60), (70, 70, 90, 80)))
    record["image"] = 255 * torch.eye(96).flip(0).roll(-16, 1).expand(3, -1, -1).byte()  # A line at 45 degrees.
    annotated_box = [80.0, 75, 20, 4, 10]
    record["instances"].gt_rotated_boxes = RotatedBoxes(torch.tensor([[torch.nan] * 5, annotated_box]))
    proposals = []
    model.roi_heads.register_forward_hook(lambda module, inputs, outputs: proposals.extend(outputs[0]))
    assert run_training_step(model, [record])["loss_hull"] > 0

    foreground = proposals[0][proposals[0].gt_classes == 0]
    is_estimated = foreground.gt_boxes.tensor[:, 0] == 20
    assert is_estimated.any() and (~is_estimated).any()
    assert (foreground.gt_rotated_boxes.tensor[is_estimated, 4] - 45).abs().max() < 2
    assert (foreground.gt_rotated_boxes.tensor[~is_estimated] == torch.tensor(annotated_box)).all()


@pytest.mark.parametrize("enabled", [True, False])
def test_results_have_rotated_boxes_only_if_head_is_enabled(enabled):
    cfg = make_config("kcpnet_nano", "MODEL.HULL.ENABLED", str(enabled))
    with torch.no_grad():
        (result,) = propose_all_anchors(build_seeded_model(cfg))([make_record(cfg)])
    assert len(result["instances"]) > 0
    assert result["instances"].has("pred_hulls") == enabled


@pytest.mark.parametrize(("source_has_head", "target_has_head"), [(False, True), (True, False), (True, True)])
def test_fine_tuning_adds_or_removes_head_and_keeps_other_weights(source_has_head, target_has_head):
    source_cfg = make_config("kcpnet_nano", "MODEL.HULL.ENABLED", str(source_has_head))
    target_cfg = make_config("kcpnet_nano", "MODEL.HULL.ENABLED", str(target_has_head))
    source = ModelFile(source_cfg, ["ship"], propose_all_anchors(build_seeded_model(source_cfg)).state_dict())
    state = build_initial_model(target_cfg, source, ["ship"]).state_dict()
    assert any("rotated_box_head" in name for name in state) == target_has_head
    assert all(torch.equal(state[name], source.state[name]) for name in state.keys() & source.state.keys())
