"""Projecting polygons to WGS84."""

import numpy as np
import pytest
import shapely

from kcpnet.imagery.geo.wgs84 import project_to_wgs84


def test_ring_stays_closed_if_rounding_depends_on_point_index():
    projected = project_to_wgs84(shapely.box(0, 0, 1, 1), lambda xy: xy + 1e-14 * np.arange(len(xy))[:, None])
    assert projected.area == pytest.approx(1)


def test_nan_first_vertex_is_dropped():
    polygon = shapely.Polygon([(-1, 0.5), (0, 0), (1, 0), (1, 1), (0, 1)])
    assert project_to_wgs84(polygon, lambda xy: np.where(xy < 0, np.nan, xy)).area == pytest.approx(1)
