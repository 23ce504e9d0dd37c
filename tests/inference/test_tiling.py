"""Tests that detections do not depend on the image size, the tile grid or the density of ships."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest
import torch
from georeferenced_scenes import make_rotated_detections
from hypothesis import given, settings
from hypothesis import strategies as st
from rasters import UTM, write_raster
from tiny import assert_same_boxes, build_seeded_model, make_config, make_sea_image, propose_all_anchors
from torchvision.ops import box_iou

from kcpnet import Detector
from kcpnet.inference.predictor import Predictor
from kcpnet.inference.tiling import Tiling, merge_tile_detections
from kcpnet.structures import Detections, Window


@pytest.fixture(scope="module")
def model():
    return Detector().model


def predict_untiled_and_tiled(model, image, score_threshold, **preprocessing_changes):
    preprocessing = replace(model.preprocessing, **preprocessing_changes)
    return [
        next(Predictor(model.predictor.runtime, preprocessing, score_threshold, tile_size).predict_images([image]))
        for tile_size in (1024, 384)
    ]


@given(
    size=st.tuples(st.integers(1, 9000), st.integers(1, 9000)),
    margin=st.integers(64, 200),
    allow_smaller_tiles=st.booleans(),
)
def test_tile_cores_partition_scene_and_keep_margin(size, margin, allow_smaller_tiles):
    tiles = [tile for block in Tiling(1024, margin, 32, allow_smaller_tiles).compute_blocks(*size) for tile in block]
    extent = Window(0, 0, *size)
    padded_extent = Window(0, 0, *(32 * -(-side // 32) for side in size))
    assert sum(tile.core.area for tile in tiles) == extent.area
    assert Window.union([tile.core for tile in tiles]) == extent
    assert Window.union([tile.window for tile in tiles]) == padded_extent
    assert len({tile.window[2:] for tile in tiles}) == 1
    for window, core in tiles:
        assert window.x % 32 == window.y % 32 == 0
        assert Window.union([window, core.expand(margin, extent)]) == window


@settings(max_examples=25)
@given(
    seed=st.integers(0, 10_000),
    contrast=st.sampled_from([5, 7, 12, 40, 200]),
    length=st.integers(6, 60),
    spacing=st.sampled_from([1.5, 2, 6]),
)
def test_tiled_inference_matches_untiled_inference(model, seed, contrast, length, spacing):
    rng = np.random.default_rng(seed)
    height, width = rng.integers(400, 800, 2)
    step = max(round(length * spacing), 24)
    grid = np.array(list(product(range(rng.integers(step), width, step), range(rng.integers(step), height, step))))
    image = make_sea_image(height, width, grid + rng.integers(-3, 4, grid.shape), length, contrast)
    untiled, tiled = predict_untiled_and_tiled(model, image, 0.2)
    iou_matrix = box_iou(torch.tensor(untiled.boxes), torch.tensor(tiled.boxes)).numpy()
    # Context beyond the margin can move a score across the threshold, so only confident detections need a match.
    for first, second, iou_rows in ((untiled, tiled, iou_matrix), (tiled, untiled, iou_matrix.T)):
        for score, ious in zip(first.scores, iou_rows, strict=True):
            if score > 0.5:
                assert ious.max() > 0.9
                assert abs(second.scores[ious.argmax()] - score) < 0.05


@pytest.mark.parametrize("max_box_size", [7.0, 60.0])
def test_tiling_keeps_crowded_and_low_contrast_ships(model, max_box_size):
    crowded_centers = list(product(range(14, 500, 28), repeat=2))
    low_contrast_centers = list(product((100, 250, 400), repeat=2))
    cases = [
        (crowded_centers, make_sea_image(504, 504, crowded_centers, 18), model.score_threshold),
        (low_contrast_centers, make_sea_image(500, 720, low_contrast_centers, 28, 7), 0.3),
    ]
    for centers, image, score_threshold in cases:
        for detections in predict_untiled_and_tiled(model, image, score_threshold, max_box_size=max_box_size):
            assert len(detections) == len(centers)
            assert np.abs(detections.centers[:, None] - centers).max(axis=2).min(axis=0).max() < 4


def test_standard_rpn_exceeds_topk_for_high_objectness():
    cfg = make_config("baseline_r18", "MODEL.ROI_HEADS.SCORE_THRESH_TEST", "0.0")
    network, image = propose_all_anchors(build_seeded_model(cfg)), make_sea_image(96, 96, [(40, 40)])

    def count_detections():
        return len(next(Predictor.from_model(cfg, network, runtime="pytorch").predict_images([image])))

    assert 0 < count_detections() <= cfg.MODEL.RPN.POST_NMS_TOPK_TEST
    network.proposal_generator.rpn_head.objectness_logits.bias.data += 5
    assert count_detections() > 3 * cfg.MODEL.RPN.POST_NMS_TOPK_TEST


def test_merge_removes_duplicates_and_keeps_overlapping_neighbor():
    # Three tiles each detect two diagonally moored ships whose axis-aligned boxes have an IoU of 0.6.
    boxes = np.array([[0.0, 0, 40, 40], [10, 0, 50, 40]])
    tile_detections = [
        Detections(boxes, np.array([0.9 - offset, 0.7 + offset], np.float32), np.zeros(2, np.int64))
        for offset in (0, 0.01, 0.02)
    ]
    merged = Detections.cat(tile_detections)[merge_tile_detections(tile_detections)]
    assert merged.boxes[:, 0].tolist() == [0, 10]
    assert merged.scores.tolist() == pytest.approx([0.9, 0.72])


def test_merge_keeps_side_by_side_rotated_boxes():
    detection, duplicate, neighbor = (
        make_rotated_detections([[x, y, 60, 8, 45]]) for x, y in ((100, 100), (100.5, 100), (106, 106))
    )
    assert len(merge_tile_detections([detection, duplicate])) == 1
    assert len(merge_tile_detections([detection, neighbor])) == 2


def test_tiles_on_nodata_or_outside_region_are_skipped(tmp_path, monkeypatch):
    pixels = make_sea_image(1000, 6000, [(300, 300), (1500, 600), (5500, 500)]).astype(np.uint16) * 40 + 5000
    pixels[:, 2000:5000] = 0
    scene_path = write_raster(tmp_path / "scene.tif", pixels, **UTM)
    tile_offsets, create_task = [], Predictor._create_task

    def record_tiles(predictor, batch, is_single_batch):
        tile_offsets.extend(tile_input.tile.window.x for tile_input in batch)
        return create_task(predictor, batch, is_single_batch)

    class WesternRegion:
        def may_contain(self, window):
            return window.x < 1000

        def compute_keep_mask(self, detections):
            return detections.centers[:, 0] < 1000

    monkeypatch.setattr(Predictor, "_create_task", record_tiles)
    detector = Detector()
    assert len(detector(scene_path)) == 3
    assert not any(2100 < x < 3900 for x in tile_offsets)

    tile_offsets.clear()
    (result,) = detector.scan_each([scene_path], lambda _: WesternRegion())
    assert_same_boxes(result.detections.centers, [(300, 300)], 3)
    assert max(tile_offsets) < 1000
