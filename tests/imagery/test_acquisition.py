"""Tests of each pixel's acquisition time, the radar geometry and the geoid."""

from datetime import timedelta

import numpy as np
import pytest
from product_files import get_radar_lonlat, write_sentinel1, write_sentinel2

from kcpnet.imagery.acquisition import Acquisition, describe_acquisition, estimate_acquisition, get_timing
from kcpnet.imagery.acquisition_time import parse_time
from kcpnet.imagery.geo.local_frame import LocalFrame
from kcpnet.imagery.geo.sea_level import compute_geoid_heights
from kcpnet.imagery.images import open_scene
from kcpnet.imagery.products.product import Product


def test_geoid_has_the_published_extremes():
    south_of_india, new_guinea, antimeridian, wrapped = compute_geoid_heights(
        np.array([[78.75, 4.75], [147.25, -8.25], [180, 10], [-180, 10]])
    )
    assert (south_of_india, new_guinea) == (pytest.approx(-107, abs=2), pytest.approx(85, abs=6))
    assert antimeridian == wrapped


def test_geolocation_grid_gives_time_of_each_row(tmp_path):
    root, start_time = write_sentinel1(tmp_path, ["vh"]), parse_time("2022-06-12T17:33:29.384150")
    (annotation_path,) = root.glob("annotation/*.xml")
    text = annotation_path.read_text()
    for row in (0, 120, 239):
        time = start_time + timedelta(seconds=row / 10)
        fields = f"<azimuthTime>{time}</azimuthTime><slantRangeTime>6e-3</slantRangeTime>"
        text = text.replace(f"<line>{row}</line>", f"<line>{row}</line>{fields}")
    annotation_path.write_text(text)
    with open_scene(root) as scene:
        acquisition = Acquisition.from_dict(describe_acquisition(scene))
    points = LocalFrame(acquisition.origin).project(np.array([get_radar_lonlat(150, 200)]))
    assert acquisition.compute_times(points) - start_time.timestamp() == pytest.approx([20], abs=0.1)
    assert acquisition.time_error_s == (-1, 1)
    assert acquisition.shift_factor_s == pytest.approx(899_377 * np.sin(np.pi / 4) / 7590, abs=0.1)


@pytest.mark.parametrize(
    ("time", "origin", "heading"),
    [("2026-10-14T05:32", (11.23, 55.22), 190.4), ("2021-08-09T17:40", (1.68, 45.44), 348.9)],
)
def test_nominal_radar_heading_is_that_of_real_products(time, origin, heading):
    assert estimate_acquisition(parse_time(time), origin, "sentinel1").track_heading_deg == pytest.approx(
        heading, abs=2
    )


def test_radar_at_noon_has_unknown_geometry():
    acquisition = estimate_acquisition(parse_time("2026-10-14T12:00"), (0, 50), "sentinel1")
    assert acquisition.shift_factor_s == 0 < acquisition.shift_factor_error_s


def test_sentinel2_time_error_depends_on_its_source(tmp_path):
    root = write_sentinel2(tmp_path)
    with open_scene(root) as scene:
        assert describe_acquisition(scene)["time_error_s"] == (-15, 15)
    next(root.rglob("MTD_TL.xml")).unlink()
    with open_scene(root) as scene:
        assert describe_acquisition(scene)["time_error_s"] == (-60, 2280)
    scene.time += timedelta(minutes=5)
    assert describe_acquisition(scene).items() >= {"time": scene.time.isoformat(), "time_error_s": (-60, 60)}.items()
    scene.time = None
    assert describe_acquisition(scene) is None


@pytest.mark.parametrize(("time", "expected"), [("2023-08-21T22:19:41.024", False), ("2023-08-21T22:20:45", True)])
def test_stac_time_is_compared_with_datatake_start(time, expected):
    product = Product("item", [], properties={"s2:datatake_id": "GS2A_20230821T221941_042640_N05.09"})
    assert get_timing(product, parse_time(time)).is_tile_time == expected
