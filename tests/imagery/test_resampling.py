"""Resampling is independent of the window and preserves geometry."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from tiny import make_sea_image

from kcpnet.imagery import resampling
from kcpnet.imagery.resampling import ArrayPixelSource, ResampledScene, resize
from kcpnet.structures import Window

SCALE_FACTORS = st.sampled_from([0.02, 0.25, 0.4, 2 / 3, 0.707, 1, 1.5, 2, 3.3])


@given(
    scale_factor=st.tuples(SCALE_FACTORS, SCALE_FACTORS),
    channel_count=st.sampled_from([1, 3, 5]),
    seed=st.integers(0, 1000),
)
def test_window_matches_full_read(scale_factor, channel_count, seed):
    rng = np.random.default_rng(seed)
    image = rng.integers(0, 256, (*rng.integers(1, 300, 2), channel_count), dtype=np.uint8)
    view = ResampledScene(ArrayPixelSource(image, image[..., 0] > 3), scale_factor)
    full_image, full_valid = view.read(Window(0, 0, view.width, view.height))
    assert full_image.shape == (view.height, view.width, channel_count)
    x, y = int(rng.integers(view.width)), int(rng.integers(view.height))
    window = Window(x, y, int(rng.integers(view.width - x)) + 1, int(rng.integers(view.height - y)) + 1)
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(resampling, "_MAX_CHUNK_SIZE", 150)
        crop, crop_valid = view.read(window)
    # OpenCV's weights are floats, so a value exactly between two levels may round either way.
    assert np.abs(crop.astype(int) - full_image[window.slices]).max() <= 1
    assert (crop != full_image[window.slices]).mean() <= 0.02
    assert (crop_valid != full_valid[window.slices]).mean() <= 0.02
    if scale_factor[0] == scale_factor[1]:
        np.testing.assert_array_equal(full_image, resize(image, scale_factor[0]))


@pytest.mark.parametrize("scale_factor", [0.25, 2 / 3, 0.8, 2, 3.3])
def test_resize_scales_centroid(scale_factor):
    def compute_centroid(image):
        return np.array(ndimage.center_of_mass(np.maximum(image, 25) - 25)) + 0.5

    image = make_sea_image(203, 241, [(200, 170)])
    expected = compute_centroid(image) * scale_factor
    assert compute_centroid(resize(image, scale_factor)) == pytest.approx(expected, abs=0.15)


def test_downsampling_averages_areas():
    stripes = np.tile(np.array([0, 90, 0], np.uint8), (3, 4))
    assert (resize(stripes, 2 / 3) == 30).all()
