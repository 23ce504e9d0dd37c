"""The global coastline, against known positions and an exhaustive search."""

import numpy as np
import pytest

from kcpnet.imagery.geo import coastline
from kcpnet.imagery.geo.coastline import compute_shore_distances, is_on_land
from kcpnet.imagery.geo.local_frame import lonlat_to_geocentric


@pytest.mark.parametrize(
    ("lonlat", "min_km", "max_km"),
    [
        pytest.param((-123.3933, -48.8767), 2670, 2700, id="Point Nemo, 2,688 km from land"),
        pytest.param((0, 90), 690, 720, id="North Pole, about 700 km from Greenland"),
        pytest.param((0, -90), -1400, -1200, id="South Pole"),
        pytest.param((1.5, 51), 13, 17, id="Strait of Dover, 33 km wide"),
        pytest.param((-87.3, 47.6), 20, 100, id="Lake Superior"),
        pytest.param((-88.9, 48), -8, -1, id="Isle Royale in Lake Superior"),
        pytest.param((2.35, 48.86), -160, -20, id="Paris"),
        pytest.param((0, 26), -1200, -300, id="a corner of four tiles in the Sahara"),
    ],
)
def test_distance_of_known_positions(lonlat, min_km, max_km):
    assert min_km < compute_shore_distances(np.array([lonlat], float))[0] / 1000 < max_km


@pytest.mark.parametrize(("latitude", "is_land"), [(67, True), (71.2, True), (-85, True), (0, False), (64, False)])
def test_antimeridian_is_not_a_shore(latitude, is_land):
    distances = compute_shore_distances(np.array([[lon, latitude] for lon in (179.9999, 180, -180, -179.9999)]))
    assert np.ptp(distances) < 30
    assert (distances < -5000).all() if is_land else (distances > 5000).all()


def test_distance_matches_an_exhaustive_search_of_vertices():
    rng = np.random.default_rng(0)
    lonlat = rng.uniform([-180, -90], [180, 90], (12, 2))
    points, nearest = lonlat_to_geocentric(lonlat), np.full(12, np.inf)
    for tile_index in coastline._load_index().shore_tiles.tolist():
        edges = coastline._select_shore_edges(coastline._load_edges(tile_index))
        vertices = coastline._to_geocentric(tile_index, edges[:2].T)
        nearest = np.minimum(nearest, np.arccos((vertices @ points.T).max(axis=0) / 6_371_000**2) * 6_371_000)
    np.testing.assert_allclose(np.abs(compute_shore_distances(lonlat)), nearest, atol=300)


def test_empty_and_invalid_positions():
    assert compute_shore_distances(np.empty((0, 2))).shape == (0,)
    assert np.isnan(compute_shore_distances(np.array([[np.nan, 0]]))).all()
    assert not is_on_land(np.array([[np.inf, 0]])).any()
