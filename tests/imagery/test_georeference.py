"""Georeferencing from geotransforms, ground control points, RPC models and sidecar files."""

import numpy as np
import pytest
from PIL import Image
from rasterio import Affine
from rasterio.control import GroundControlPoint
from rasterio.rpc import RPC
from rasters import UTM, write_raster

from kcpnet.errors import ImageryError
from kcpnet.imagery.images import open_scene

IMAGE = np.random.default_rng(0).integers(1, 256, (40, 60), dtype=np.uint8)


def make_corner_gcps(x, y, step):
    return [GroundControlPoint(row, column, x + step * column, y - step * row) for row in (0, 40) for column in (0, 60)]


def make_linear_rpc():
    """Return an RPC model that is equivalent to `make_corner_gcps(3, 45, 1e-4)`."""
    denominator = [1] + [0] * 19
    return RPC(
        height_off=0,
        height_scale=1,
        lat_off=44.998,
        lat_scale=0.002,
        line_den_coeff=denominator,
        line_num_coeff=[0, 0, -1] + [0] * 17,
        line_off=19.5,
        line_scale=20,
        long_off=3.003,
        long_scale=0.003,
        samp_den_coeff=denominator,
        samp_num_coeff=[0, 1] + [0] * 18,
        samp_off=29.5,
        samp_scale=30,
    )


@pytest.mark.parametrize(
    ("crs", "transform", "longitude"),
    [
        ("EPSG:4326", Affine(1e-3, 0, 179.99, 0, -1e-3, 5), -179.98),
        ("EPSG:4326", Affine(1e-3, 0, 280, 0, -1e-3, 5), -79.97),
        ("EPSG:4326", Affine(1e-3, 0, -180.05, 0, -1e-3, 5), 179.98),
        ("EPSG:3857", Affine(100, 0, 20_037_508.34, 0, -100, 0), -179.97305),
    ],
)
def test_longitudes_wrap_at_antimeridian(tmp_path, crs, transform, longitude):
    with open_scene(write_raster(tmp_path / "a.tif", IMAGE, crs=crs, transform=transform)) as scene:
        lonlat = scene.georeference.to_map([30, 20])
        pixels = scene.georeference.to_pixels([lonlat, lonlat + np.array([360, 0])])
    assert lonlat[0] == pytest.approx(longitude, abs=1e-5)
    assert pixels == pytest.approx(np.array([[30, 20]] * 2))


def test_invalid_point_becomes_nan_without_affecting_others(tmp_path):
    with open_scene(write_raster(tmp_path / "a.tif", IMAGE, **UTM)) as scene:
        pixels = scene.georeference.to_pixels([scene.georeference.to_map([3, 4]), [15, 200], [np.nan, 0]])
    assert pixels[0] == pytest.approx([3, 4])
    assert np.isnan(pixels[1:]).all()


@pytest.mark.parametrize(
    "options", [{"gcps": make_corner_gcps(3, 45, 1e-4), "crs": "EPSG:4326"}, {"rpcs": make_linear_rpc()}]
)
def test_gcps_and_rpcs_georeference_raster(tmp_path, options):
    with open_scene(write_raster(tmp_path / "a.tif", IMAGE, **options)) as scene:
        assert scene.georeference.to_map([10, 30]) == pytest.approx([3.001, 44.997], abs=1e-6)
        assert scene.gsd == pytest.approx((7.88, 11.11), abs=0.01)


@pytest.mark.parametrize(
    "options",
    [
        {"crs": "EPSG:4326", "transform": UTM["transform"]},
        {"crs": UTM["crs"], "transform": Affine(1e-4, 0, 3, 0, -1e-4, 45)},
        {"crs": UTM["crs"], "transform": Affine(15, 0, 1e30, 0, -15, 0)},
        {"crs": UTM["crs"], "transform": Affine(15, 15, 0, 15, 15, 0)},
        {"crs": "+proj=longlat +R=3396190", "transform": Affine(1e-4, 0, 3, 0, -1e-4, 45)},
        {"crs": "EPSG:4326", "gcps": make_corner_gcps(5e5, 4e6, 15)},
        {"crs": "EPSG:4326", "gcps": make_corner_gcps(3, 45, 1e-4)[:2]},
    ],
)
def test_implausible_georeference_is_rejected(tmp_path, options):
    with pytest.raises(ImageryError, match=r"a\.tif: .*(invalid in \w+ CRS|degenerate|three control points)"):
        open_scene(write_raster(tmp_path / "a.tif", IMAGE, **options))


@pytest.mark.parametrize(
    ("name", "world_file_name"), [("a.tif", "a.tfw"), ("A.TIF", "A.TFW"), ("a.jp2", "a.j2w"), ("a.png", "a.pgw")]
)
def test_world_file_and_aux_xml_georeference_image(tmp_path, name, world_file_name):
    Image.fromarray(IMAGE).save(tmp_path / name)
    (tmp_path / world_file_name).write_text("15\n0\n0\n-15\n500007.5\n3999992.5\n")
    (tmp_path / f"{name}.aux.xml").write_text("<PAMDataset><SRS>EPSG:32633</SRS></PAMDataset>")
    with open_scene(tmp_path / name) as scene:
        assert scene.georeference.to_map([2, 0], UTM["crs"]) == pytest.approx([500_030, 4_000_000])
