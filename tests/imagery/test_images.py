"""`read_image`: band selection, radiometric normalization and nodata handling for imagery of no known sensor."""

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from rasters import write_raster

from kcpnet.data import read_image
from kcpnet.data.synthesis.demo_scenes import generate_scene
from kcpnet.errors import ConfigError, ImageryError
from kcpnet.imagery.images import convert_format, open_scene
from kcpnet.imagery.radiometry.normalization import DARK_LEVEL
from kcpnet.imagery.reading import Reading

GRAY_IMAGE = generate_scene(np.random.default_rng(3), 192)[0]
SEA_WITH_SHIP = np.random.default_rng(0).normal(1000, 12, (128, 128)).round()
SEA_WITH_SHIP[60:66, 40:70] += 900


def make_sea(seed=0, size=256):
    """Return uint16 digital numbers of water with a noise standard deviation of 12."""
    return np.random.default_rng(seed).normal(7000, 12, (size, size)).round().astype(np.uint16)


@pytest.mark.parametrize("mode", ["L", "LA", "RGB", "RGBA", "P"])
@pytest.mark.parametrize("suffix", [".png", ".TIF"])
def test_every_8_bit_mode_gives_same_grayscale(tmp_path, mode, suffix):
    Image.fromarray(GRAY_IMAGE).convert(mode).save(tmp_path / f"a{suffix}")
    np.testing.assert_array_equal(convert_format(read_image(tmp_path / f"a{suffix}"), "L")[..., 0], GRAY_IMAGE)


def test_high_bit_depth_file_matches_array(tmp_path):
    gray, color = make_sea(), np.dstack([make_sea(seed) for seed in range(3)])
    cv2.imwrite(tmp_path / "gray.png", gray)
    cv2.imwrite(tmp_path / "color.png", color[..., ::-1])
    for path in (tmp_path / "gray.png", write_raster(tmp_path / "float.tif", gray.astype(np.float32))):
        np.testing.assert_array_equal(read_image(path), read_image(gray))
    np.testing.assert_array_equal(read_image(tmp_path / "color.png"), read_image(color))


@given(gain=st.floats(1e-4, 1e4), offset=st.floats(-1e3, 1e3))
def test_stretch_is_invariant_to_gain_and_offset(gain, offset):
    expected = read_image(GRAY_IMAGE.astype(np.uint16) + 1).astype(int)
    assert np.abs(read_image((GRAY_IMAGE + offset + 0.123) * gain) - expected).max() <= 1


def test_cloud_neither_reduces_sea_contrast_nor_overflows():
    clear = make_sea()
    clear[100:104, 20:40] += 600
    cloudy = clear.copy()
    cloudy[:, 96:] = np.random.default_rng(0).integers(30000, 65536, (256, 160))
    cloudy[:64, 160:] = 65535
    clear_image, cloudy_image = read_image(clear), read_image(cloudy)
    assert (cloudy_image[:, 96:] > 200).all()
    assert cloudy_image[100:104, 20:40].mean() - cloudy_image[:90, :90].mean() > 40
    assert np.abs(cloudy_image[:, :96].astype(int) - clear_image[:, :96]).max() <= 4


def test_land_does_not_reduce_contrast_of_small_sea_area():
    coast = np.random.default_rng(1).normal(12000, 900, (256, 256)).astype(np.uint16)
    coast[216:] = make_sea()[216:]
    coast[240:244, 20:40] += 600
    image = read_image(coast)
    assert image[240:244, 20:40].mean() - image[248:].mean() > 40


def test_highlights_are_compressed_except_in_noise_mode():
    harbor = make_sea()
    harbor[:, 128:] = np.random.default_rng(1).normal(15_000, 900, (256, 128))
    harbor[100:130, 120:128] = 11_000  # A ship at the quay.
    compressed, linear = read_image(harbor), read_image(harbor, Reading(tones="noise"))
    assert (linear[100:130, 120:] == 255).all()
    assert (compressed == 255).mean() < 0.01
    assert compressed[:, 128:].std() > 4
    assert compressed[:, 128:].mean() - compressed[100:130, 120:128].mean() > 30
    np.testing.assert_array_equal(compressed[:, :120], linear[:, :120])


def test_noise_in_empty_sea_is_not_amplified():
    assert np.ptp(read_image(make_sea())) < 20


@pytest.mark.parametrize(
    ("white_value", "dtype"), [(65535, np.uint16), (4095, np.uint16), (1, np.float32), (255, np.float32)]
)
def test_photograph_mode_scales_by_bit_depth(white_value, dtype):
    expected = np.random.default_rng(0).integers(1, 230, (40, 60, 3))
    values = (expected * (white_value / 255)).astype(dtype)
    np.testing.assert_array_equal(read_image(values, Reading(tones="photograph")), expected)


@pytest.mark.parametrize("nodata", [0, np.nan, -9999])
def test_nodata_and_hot_pixels_do_not_affect_stretch(tmp_path, nodata):
    clean = make_sea().astype(np.float32)
    corrupted = clean.copy()
    corrupted[:, :150] = nodata
    corrupted[5::40, 155::40] = 65535
    image = read_image(write_raster(tmp_path / "a.tif", corrupted, nodata=-9999))
    assert (image[:, :150] == DARK_LEVEL).all()
    assert np.abs(image.astype(int) - read_image(clean))[corrupted == clean].max() <= 1


@pytest.mark.parametrize(
    ("dtype", "fill_value"),
    [
        (np.int16, -32768),
        (np.int16, 32767),
        (np.int16, -1),
        (np.uint16, 65535),
        (np.uint16, 1),
        (np.int32, -(2**31)),
        (np.float32, -9999),
        (np.float32, -3.4e38),
        (np.float32, 1e20),
        (np.float32, -999.9),
        (np.float64, np.inf),
    ],
)
@pytest.mark.parametrize("shape", [(128, 131), (128, 400), (1700, 1700)])
def test_undeclared_fill_is_masked_at_any_area_fraction(dtype, fill_value, shape):
    values = np.full(shape, fill_value, dtype)
    data_slices = np.s_[:128, -128:] if shape[0] == 128 else np.s_[600:728, 700:828]
    values[data_slices] = SEA_WITH_SHIP
    with open_scene(values) as scene:
        image, valid = scene.read()
    assert valid.sum() == SEA_WITH_SHIP.size
    assert (image[~valid] == DARK_LEVEL).all()
    assert np.abs(image[data_slices].astype(int) - read_image(SEA_WITH_SHIP)).max() <= 8  # The ship is at about 85.


def test_saturation_clipping_and_uniform_background_are_not_fill():
    saturated, synthetic = SEA_WITH_SHIP.copy(), np.full((128, 128), 500.0)
    saturated[:8, :50] = synthetic[50:70, 30:90] = 65535
    clipped = np.maximum(SEA_WITH_SHIP + np.linspace(-150, 150, 128), 1000)
    for values in (saturated, synthetic, clipped):
        with open_scene(values.astype(np.uint16)) as scene:
            assert scene.read()[1].all()


@pytest.mark.parametrize("bands", [[0], [-1], [1.5], [""], "1,,2", [None]])
def test_read_options_reject_invalid_bands(bands):
    with pytest.raises(ConfigError, match="--bands"):
        Reading(bands)


def test_multi_band_raster_requires_valid_band_indices(tmp_path):
    stack = np.dstack([make_sea(seed) for seed in range(5)])
    path = write_raster(tmp_path / "stack.tif", stack)
    np.testing.assert_array_equal(read_image(path, [5, 1, 2]), read_image(stack[..., [4, 0, 1]]))
    for bands in ([], [6], ["B08"]):
        with pytest.raises(ImageryError, match=r"stack\.tif.*(--bands|no bands named)"):
            read_image(path, bands)


def test_convert_format_checks_channel_count():
    assert convert_format(np.zeros((4, 5, 6), np.uint8), "BANDS").shape == (4, 5, 6)
    with pytest.raises(ConfigError, match="one band or three"):
        convert_format(np.zeros((4, 5, 2), np.uint8), "RGB")


@pytest.mark.parametrize("name", ["a.png", "a.jpg", "a.tif"])
def test_truncated_file_error_names_file(tmp_path, name):
    Image.fromarray(GRAY_IMAGE).save(tmp_path / name)
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:900])
    with pytest.raises(ImageryError, match=name):
        read_image(tmp_path / name)
