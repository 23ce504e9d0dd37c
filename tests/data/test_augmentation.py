"""Tests of training augmentation, the training loader and the data-dependent config values."""

from functools import partial
from itertools import chain, islice

import cv2
import numpy as np
import pytest
import torch
from PIL import Image
from tiny import OFFLINE_OVERRIDES

from kcpnet import load_config
from kcpnet.data import Sample, read_image
from kcpnet.data.statistics import fit_config
from kcpnet.data.train_loader import TrainLoader
from kcpnet.data.transforms.image_cache import TrainingImageCache
from kcpnet.data.transforms.mapper import HardExamples
from kcpnet.structures import Annotations
from kcpnet.structures.rotated_boxes import fit_rotated_box, is_known, rotated_boxes_to_corners, rotated_boxes_to_xyxy

# Disables photometric augmentation, and rotation by arbitrary angles.
NO_JITTER_OVERRIDES = [
    *("INPUT.CONTRAST_JITTER", "1.0"),
    *("INPUT.INVERT_PROB", "0.0"),
    *("INPUT.HOT_PIXEL_PROB", "0.0"),
    *("INPUT.SENSOR_JITTER", "False"),
    *("INPUT.TURN_PROB", "0.0"),
]
ROTATED_BOXES = np.array([[140.0, 100, 60, 16, 25]], np.float32)


def make_box_sample(path, box, size=(300, 220), color="white", mode="L"):
    """Write a black image with one filled, labeled box."""
    image = Image.new(mode, size)
    image.paste(color, box)
    image.save(path)
    return Sample(path, *size, Annotations(np.array([box], np.float32), np.array([0])), partial(read_image, path))


def make_rotated_sample(path, has_rotated_label):
    """Write `ROTATED_BOXES` as a rectangle with a rotated label, or as an ellipse with a tight axis-aligned label."""
    image = np.zeros((220, 300), np.uint8)
    if has_rotated_label:
        cv2.fillConvexPoly(image, np.int32((rotated_boxes_to_corners(ROTATED_BOXES)[0] - 0.5) * 16), 255, shift=4)
        annotations = Annotations(np.float32(rotated_boxes_to_xyxy(ROTATED_BOXES)), np.array([0]), ROTATED_BOXES)
    else:
        cv2.ellipse(image, ((139.5, 99.5), (60, 16), -25), 255, -1)
        x, y, width, height = cv2.boundingRect(image)
        annotations = Annotations(np.float32([[x, y, x + width, y + height]]), np.array([0]))
    cv2.imwrite(str(path), image)
    return Sample(path, 300, 220, annotations, partial(read_image, path))


def load_fitted_config(samples, *overrides, name="kcpnet_lite"):
    cfg = load_config(name, [*OFFLINE_OVERRIDES, *overrides])
    fit_config(cfg, samples)
    return cfg


def load_examples(cfg, samples, batch_count, start_step=0):
    return list(chain.from_iterable(islice(TrainLoader(cfg, samples).iter_batches(start_step), batch_count)))


@pytest.mark.parametrize("mosaic_size", ["0", "192"])
def test_augmented_boxes_cover_their_objects(tmp_path, mosaic_size):
    samples = [
        make_box_sample(tmp_path / "a.png", (100, 80, 130, 92)),
        make_box_sample(tmp_path / "b.png", (5, 9, 21, 40), (50, 60)),
    ]
    cfg = load_fitted_config(samples, *NO_JITTER_OVERRIDES, "INPUT.MOSAIC.SIZE", mosaic_size, "INPUT.SCALE", "0.8")
    torch.manual_seed(0)
    coverages = []
    for example in load_examples(cfg, samples, 20):
        image = example.image[..., 0] / 255
        for x0, y0, x1, y1 in example.annotations.boxes.round().astype(int):
            coverages.append(image[y0:y1, x0:x1].mean())
    assert len(coverages) >= 40
    assert min(coverages) > 0.8
    assert np.mean(coverages) > 0.93


@pytest.mark.parametrize(("has_rotated_label", "rotation_prob"), [(True, "0.0"), (True, "1.0"), (False, "1.0")])
def test_boxes_match_pixels_after_flips_and_rotation(tmp_path, monkeypatch, has_rotated_label, rotation_prob):
    monkeypatch.setattr("kcpnet.data.transforms.image_cache.measure_hulls", lambda *_: torch.tensor(ROTATED_BOXES))
    samples = [make_rotated_sample(tmp_path / "a.png", has_rotated_label)]
    single_tile = ["INPUT.MOSAIC.SIZE", "128", "INPUT.MOSAIC.TILES", "1", "INPUT.MOSAIC.SHIP_FRACTION", "1.0"]
    cfg = load_fitted_config(samples, *NO_JITTER_OVERRIDES, *single_tile, "INPUT.TURN_PROB", rotation_prob)
    torch.manual_seed(0)
    angles = set()
    for image, annotations, _ in load_examples(cfg, samples, 15):
        points = np.argwhere(image[..., 0] > 127)[:, ::-1] + 0.5
        (box,), (rotated_box,) = annotations.boxes, annotations.rotated_boxes
        expected = fit_rotated_box(points)
        assert is_known(annotations.rotated_boxes).all()
        np.testing.assert_allclose(box, [*(points.min(axis=0) - 0.5), *(points.max(axis=0) + 0.5)], atol=2.5)
        np.testing.assert_allclose(rotated_box[:4], expected[:4], atol=3)
        assert abs((rotated_box[4] - expected[4] + 90) % 180 - 90) < 5
        angles.add(round(rotated_box[4]))
    if rotation_prob == "0.0":
        assert angles == {-65, -25, 25, 65}
    else:
        assert len(angles) > 20


def test_unknown_rotated_box_stays_nan_in_every_column(tmp_path):
    samples = [make_rotated_sample(tmp_path / "a.png", has_rotated_label=False)]
    examples = load_examples(load_fitted_config(samples), samples, 5)
    rotated_boxes = np.vstack([example.annotations.rotated_boxes for example in examples])
    assert len(rotated_boxes)
    assert np.isnan(rotated_boxes).all()


def test_estimated_rotated_box_is_in_sample_coordinates(tmp_path):
    samples = [make_rotated_sample(tmp_path / "a.png", has_rotated_label=False)]
    cfg = load_fitted_config(samples, "INPUT.SCALE", "1.5")
    rotated_boxes = TrainingImageCache(cfg, samples).get_rotated_annotations(0).rotated_boxes
    np.testing.assert_allclose(rotated_boxes[:, [0, 1, 2, 4]], ROTATED_BOXES[:, [0, 1, 2, 4]], atol=3)


def test_final_steps_have_no_flips_or_rotations(tmp_path):
    samples = [make_box_sample(tmp_path / "a.png", (10, 10, 50, 20))]
    cfg = load_fitted_config(samples, "INPUT.MOSAIC.SIZE", "0", "INPUT.ZOOM_JITTER", "1.0")

    def collect_boxes(start_step):
        return {tuple(example.annotations.boxes[0].tolist()) for example in load_examples(cfg, samples, 40, start_step)}

    assert len(collect_boxes(0)) == 8
    assert collect_boxes(cfg.SOLVER.MAX_ITER - 40) == {(10, 10, 50, 20)}


def test_crops_are_sampled_around_hard_examples(tmp_path):
    sample = make_box_sample(tmp_path / "a.png", (10, 10, 30, 20), (900, 900))
    image = Image.open(sample.path)
    image.paste(100, (700, 600, 720, 620))
    image.save(sample.path)
    cfg = load_fitted_config([sample], *NO_JITTER_OVERRIDES, "INPUT.MINING.FRACTION", "1.0")
    hard_examples = HardExamples(np.array([0]), np.array([[700.0, 600, 720, 620]]), np.array([1.0]))
    batch = next(TrainLoader(cfg, [sample]).iter_batches(0, hard_examples))
    assert all(example.image.max() == 100 and len(example.annotations) == 0 for example in batch)


def test_batch_is_independent_of_worker_count_and_start_step(tmp_path, monkeypatch):
    samples = [make_box_sample(tmp_path / "a.png", (100, 80, 130, 92))]
    cfg = load_fitted_config(samples, "INPUT.MOSAIC.SIZE", "96", "SOLVER.MAX_ITER", "4", name="kcpnet_nano")

    def load_images(worker_count, start_step):
        monkeypatch.setattr("kcpnet.data.train_loader._get_worker_count", lambda _: worker_count)
        return np.array([batch[0].image for batch in TrainLoader(cfg, samples).iter_batches(start_step)])

    expected = load_images(worker_count=0, start_step=0)
    assert len(expected) == 4
    assert not np.array_equal(expected[0], expected[1])
    np.testing.assert_array_equal(load_images(worker_count=2, start_step=1), expected[1:])


def test_fit_config_adapts_to_box_size_and_color(tmp_path):
    small_gray = load_fitted_config([make_box_sample(tmp_path / "a.png", (0, 0, 12, 12))])
    large_red = load_fitted_config([make_box_sample(tmp_path / "b.png", (0, 0, 256, 200), color="red", mode="RGB")])
    assert (small_gray.INPUT.FORMAT, len(small_gray.MODEL.PIXEL_MEAN), large_red.INPUT.FORMAT) == ("L", 1, "RGB")
    assert large_red.MODEL.PIXEL_MEAN[0] > 150
    assert large_red.MODEL.PIXEL_MEAN[1] == 0
    assert large_red.INPUT.MOSAIC.TILES == 1 < small_gray.INPUT.MOSAIC.TILES
    assert 256 * large_red.INPUT.SCALE < large_red.INPUT.MOSAIC.SIZE
    expected_anchor_size = (256 * 200) ** 0.5 * large_red.INPUT.SCALE
    assert large_red.MODEL.ANCHOR_GENERATOR.SIZES[0][1] == pytest.approx(expected_anchor_size, abs=0.1)
