"""Dehazing of single images, the synthetic haze augmentation and the `kcpnet defog` command."""

import os
from pathlib import Path

import cv2
import numpy as np
import pytest
import rasterio
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from rasterio.control import GroundControlPoint
from rasters import UTM
from skimage import data
from skimage.metrics import structural_similarity

from kcpnet import Detector
from kcpnet.cli import main
from kcpnet.data import defog, read_image
from kcpnet.data.transforms.augmentation import add_fog
from kcpnet.errors import ImageryError

CLEAR_IMAGE = data.astronaut()
HAZY_IMAGE = (CLEAR_IMAGE * 0.45 + 215 * 0.55).round().astype(np.uint8)


def make_seascape():
    """Return a clear image with a bright sky, an unusually bright sea and one dark ship."""
    image = np.empty((300, 400, 3), np.uint8)
    image[:150] = (205, 220, 240)
    image[150:] = (110, 140, 165)
    image[135:160, 150:250] = (12, 12, 16)
    return image


@pytest.fixture(scope="module")
def ihaze_images():
    """The hazy images and the ground-truth images of I-HAZE."""
    directory = Path(os.environ.get("KCPNET_IHAZE", "ihaze"))
    if not directory.is_dir():
        pytest.skip("needs I-HAZE: set KCPNET_IHAZE to the directory that contains hazy/ and GT/")
    return [list(map(read_image, sorted((directory / name).iterdir()))) for name in ("hazy", "GT")]


@pytest.mark.parametrize("convert", [np.copy, lambda image: cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)])
def test_defog_improves_psnr_without_modifying_input(convert):
    clear, hazy = convert(CLEAR_IMAGE), convert(HAZY_IMAGE)
    assert cv2.PSNR(defog(hazy), clear) > cv2.PSNR(hazy, clear) + 5
    assert np.array_equal(hazy, convert(HAZY_IMAGE))


@pytest.mark.parametrize("image", [CLEAR_IMAGE, make_seascape()])
def test_clear_image_is_unchanged(image):
    assert np.array_equal(defog(image), image)


def test_black_border_is_excluded_from_haze_estimate():
    result = defog(np.pad(HAZY_IMAGE, ((40, 40), (0, 0), (0, 0))))
    assert cv2.PSNR(result[40:-40], CLEAR_IMAGE) > cv2.PSNR(HAZY_IMAGE, CLEAR_IMAGE) + 5
    assert not result[:40].any()


def test_defog_is_invariant_to_channel_order_and_size():
    assert cv2.PSNR(defog(HAZY_IMAGE[..., ::-1])[..., ::-1].copy(), defog(HAZY_IMAGE)) > 50
    half_size = {"dsize": (256, 256), "interpolation": cv2.INTER_AREA}
    assert cv2.PSNR(defog(cv2.resize(HAZY_IMAGE, **half_size)), cv2.resize(defog(HAZY_IMAGE), **half_size)) > 35


@pytest.mark.filterwarnings("error", "ignore::ResourceWarning")  # The garbage of earlier tests may be collected here.
@given(
    height=st.integers(1, 400),
    width=st.integers(1, 9),
    channels=st.sampled_from([(), (1,), (3,)]),
    min_level=st.integers(0, 255),
    level_count=st.integers(1, 99),
)
def test_defog_preserves_shape_and_dtype(height, width, channels, min_level, level_count):
    shape = (height, width, *channels)
    image = np.random.default_rng(0).integers(min_level, min(min_level + level_count, 256), shape, dtype=np.uint8)
    result = defog(image)
    assert (result.shape, result.dtype) == (shape, np.uint8)


@pytest.mark.parametrize("image", [np.zeros((9, 9)), np.zeros((9, 9, 4), np.uint8), np.zeros((0, 9), np.uint8)])
def test_defog_rejects_invalid_array(image):
    with pytest.raises(ImageryError, match="uint8"):
        defog(image)


def test_detector_has_no_false_positives_on_ihaze(ihaze_images):
    hazy_images, _ = ihaze_images
    assert not any(map(len, Detector("ship_types").each(hazy_images)))


def test_defog_reaches_psnr_and_ssim_on_ihaze(ihaze_images):
    hazy_images, gt_images = ihaze_images
    pairs = list(zip(map(defog, hazy_images), gt_images, strict=True))
    assert np.mean([cv2.PSNR(*pair) for pair in pairs]) >= 17.5
    assert np.mean([structural_similarity(*pair, channel_axis=2) for pair in pairs]) >= 0.75


def test_synthetic_haze_is_nonuniform_and_reduces_contrast():
    hazy_images = [add_fog(np.zeros((128, 128, 3), np.uint8), np.random.default_rng(seed)) for seed in range(20)]
    assert np.median([cv2.blur(image[..., 0], (15, 15)).std() for image in hazy_images]) > 5
    assert np.ptp([image.mean() for image in hazy_images]) > 80
    assert add_fog(CLEAR_IMAGE, np.random.default_rng(0)).std() < 0.8 * CLEAR_IMAGE.std()


def test_command_preserves_inputs_and_reports_unreadable_file(tmp_path, capsys):
    Image.fromarray(HAZY_IMAGE).save(tmp_path / "a.png")
    Image.fromarray(HAZY_IMAGE[..., 0]).save(tmp_path / "a.tif")
    (tmp_path / "broken.jpg").write_text("not an image")
    for _ in range(2):
        assert main(["defog", str(tmp_path), "--out", str(tmp_path)]) == 1
        assert "broken.jpg" in capsys.readouterr().err
        assert len(list(tmp_path.glob("[!.]*"))) == 5
    assert np.array_equal(read_image(tmp_path / "a.png"), HAZY_IMAGE)
    assert np.array_equal(read_image(tmp_path / "a.defogged.png"), defog(HAZY_IMAGE))
    assert np.array_equal(read_image(tmp_path / "a-2.defogged.png"), defog(HAZY_IMAGE[..., 0]))


def test_later_command_keeps_output_of_another_input_with_same_stem(tmp_path):
    images = {"a.png": HAZY_IMAGE, "a.tif": HAZY_IMAGE[..., 0]}
    for name in (*images, *images):
        Image.fromarray(images[name]).save(tmp_path / name)
        assert main(["defog", str(tmp_path / name), "--out", str(tmp_path / "out")]) == 0
    shapes = {path.name: read_image(path).ndim for path in tmp_path.glob("out/*.png")}
    assert shapes == {"a.defogged.png": 3, "a-2.defogged.png": 2}


def test_command_gives_same_result_for_8_bit_and_16_bit_input(tmp_path):
    hazy = cv2.GaussianBlur(np.random.default_rng(0).integers(90, 250, (80, 120, 3), np.uint8), (0, 0), 2)
    cv2.imwrite(tmp_path / "uint8.png", hazy)
    cv2.imwrite(tmp_path / "uint16.png", hazy.astype(np.uint16) * 257)
    assert main(["defog", str(tmp_path), "--out", str(tmp_path / "out")]) == 0
    np.testing.assert_array_equal(*(read_image(tmp_path / f"out/{name}.defogged.png") for name in ("uint16", "uint8")))


def defog_geotiff(directory, planes, mask=None, **profile):
    """Run the command on a GeoTIFF of (C, H, W) `planes`, and open its output."""
    count, height, width = planes.shape
    with rasterio.open(directory / "a.tif", "w", "GTiff", width, height, count, dtype=planes.dtype, **profile) as file:
        file.write(planes)
        if mask is not None:
            file.write_mask(mask)
    assert main(["defog", str(directory / "a.tif"), "--out", str(directory)]) == 0
    return rasterio.open(directory / "a.defogged.tif")


@pytest.mark.parametrize("planes", [HAZY_IMAGE.transpose(2, 0, 1), HAZY_IMAGE[None, ..., 0]], ids=["rgb", "gray"])
def test_geotransform_is_preserved(tmp_path, planes):
    transform = UTM["transform"] * rasterio.Affine.rotation(20)
    with defog_geotiff(tmp_path, planes, crs=UTM["crs"], transform=transform) as output:
        assert (output.crs, output.transform, output.nodata) == (UTM["crs"], transform, None)
        np.testing.assert_array_equal(output.read().transpose(1, 2, 0), defog(planes.transpose(1, 2, 0)))


def test_control_points_are_preserved(tmp_path):
    points = [(y, x, 4 + x / 1e4, 52 - y / 1e4, 7.0) for x in (0, 256, 512) for y in (0, 512)]
    gcps = [GroundControlPoint(*point) for point in points]
    with defog_geotiff(tmp_path, HAZY_IMAGE.transpose(2, 0, 1), crs="EPSG:4326", gcps=gcps) as output:
        assert output.gcps[1] == "EPSG:4326"
        np.testing.assert_allclose([(gcp.row, gcp.col, gcp.x, gcp.y, gcp.z) for gcp in output.gcps[0]], points)


@pytest.mark.parametrize(
    ("dtype", "nodata", "expected_nodata"),
    [("uint8", 0, 0), ("uint8", 255, 255), ("uint8", None, None), ("uint16", 65535, 0), ("float32", np.nan, 0)],
)
def test_nodata_is_preserved(tmp_path, dtype, nodata, expected_nodata):
    planes, valid = HAZY_IMAGE.transpose(2, 0, 1).astype(dtype), np.ones(HAZY_IMAGE.shape[:2], bool)
    valid[:, :100] = valid[300, 300] = False
    planes[:, ~valid] = nodata or 0
    with defog_geotiff(tmp_path, planes, valid if nodata is None else None, nodata=nodata, **UTM) as output:
        assert output.nodata == expected_nodata
        np.testing.assert_array_equal(output.dataset_mask() > 0, valid)
        if dtype == "uint8":
            assert output.read()[:, valid].std() > 1.3 * planes[:, valid].std()
