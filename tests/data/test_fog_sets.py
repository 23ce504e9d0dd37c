"""Tests of the image transforms in tools/fog_sets.py."""

import runpy
from types import SimpleNamespace

import numpy as np
import pytest
from conftest import ROOT

fog_sets = SimpleNamespace(**runpy.run_path(str(ROOT / "tools/fog_sets.py")))
BOXES = np.array([[30.0, 150, 130, 200], [110, 180, 200, 260]])


@pytest.fixture
def image():
    """A black image that is white inside `BOXES`."""
    image = np.zeros((fog_sets.IMAGE_SIZE, fog_sets.IMAGE_SIZE, 3), np.uint8)
    for x0, y0, x1, y1 in BOXES.astype(int):
        image[y0:y1, x0:x1] = 255
    return image


def test_negative_images_contain_no_ship_pixels(image):
    negatives = list(fog_sets.iter_negative_images(image, BOXES))
    assert [negative.shape for negative in negatives] == [image.shape] * 2
    assert not np.any(negatives)


def test_negative_images_are_skipped_if_box_covers_most_of_image(image):
    assert not list(fog_sets.iter_negative_images(image, np.array([[10.0, 10, 370, 370]])))


@pytest.mark.parametrize("seed", range(5))
def test_restore_aspect_ratio_transforms_boxes_with_image(image, seed):
    resized_image, boxes = fog_sets.restore_aspect_ratio(image, BOXES, np.random.default_rng(seed))
    rows, columns = np.nonzero(resized_image[..., 0] > 127)
    pixel_bounds = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
    np.testing.assert_allclose(pixel_bounds, [*boxes[0, :2], *boxes[1, 2:]], atol=1)
    assert boxes[0, 3] - boxes[0, 1] < 50 / 1.25


def test_equalize_contrast_amplifies_texture_and_keeps_gray_neutral():
    image = np.repeat(np.random.default_rng(0).integers(120, 136, (128, 128, 1), np.uint8), 3, axis=2)
    equalized = fog_sets.equalize_contrast(image, clip_limit=8)
    assert equalized.std() > 3 * image.std()
    assert not np.ptp(equalized, axis=2).any()
