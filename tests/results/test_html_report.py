"""Tests of the HTML report's embedded data."""

import base64
import io
import json
import re
from pathlib import Path

import numpy as np
import pytest
from georeferenced_scenes import (
    SCENE_SIZE,
    make_case_georeference,
    make_rotated_detections,
    make_scene,
    reproject_points,
)
from PIL import Image

from kcpnet.imagery.geo.georeference import WGS84
from kcpnet.inference.measurements import Measurements
from kcpnet.inference.thumbnails import crop_thumbnails
from kcpnet.results.report import build_scene_preview, page_data, render_report
from kcpnet.results.report.preview import limit_overview_url
from kcpnet.results.run import Run, RunScene
from kcpnet.structures import Detections

EQUATOR_LENGTH_METERS = 40_075_016.69


def compute_bright_centroid(data_url):
    """Return the centroid of the bright pixels as fractions of the image's width and height."""
    image = np.asarray(Image.open(io.BytesIO(base64.b64decode(data_url.partition(",")[2]))).convert("L"))
    return (np.argwhere(image > 128).mean(axis=0)[::-1] + 0.5) / image.shape[::-1]


@pytest.mark.parametrize("case_name", ["radar", "degrees at antimeridian", "UTM far from central meridian"])
def test_overview_and_thumbnail_are_aligned_with_map_and_names_are_escaped(case_name):
    scene, markup = make_scene(make_case_georeference(case_name)), "</script><b>$x"
    pixels = np.zeros((SCENE_SIZE, SCENE_SIZE, 3), np.uint8)
    pixels[297:303, 64:70] = 255  # Marks one end of the ship.
    measurements = Measurements(make_rotated_detections([[60, 300, 20, 6, 0]]), scene)
    preview = build_scene_preview(measurements, crop_thumbnails(pixels, (0, 0), measurements.detections), pixels, 2048)
    fields, records = {"image": markup, "status": "ok"}, measurements.to_records([markup])
    report = render_report(Run(markup, Path(), [RunScene(markup, fields, records, read_preview=lambda: preview)]))
    assert "<b>" not in report
    assert not re.search(r"(src|href)=\"(?!data:)", report)
    content = json.loads(re.search(r'type="application/json">(.*?)</script>', report)[1])
    (scene_data,), (detection,) = content["scenes"], content["ships"]
    assert scene_data["name"] == detection["row"]["class"] == markup

    ((x, y),) = reproject_points(scene.georeference.to_map([[67, 300]]), WGS84, "EPSG:3857")
    top_left, extent = np.min(scene_data["footprint"], axis=0), np.ptp(scene_data["footprint"], axis=0)
    overview_position = top_left + compute_bright_centroid(scene_data["overview_url"]) * extent
    crop_matrix = np.reshape(detection["frame"], (3, 2))
    thumbnail_position = detection["at"] + [*compute_bright_centroid(detection["crop"]), 1] @ crop_matrix
    for position in (overview_position, thumbnail_position):
        wrapped_error = (position - [x, -y] + 2e7) % EQUATOR_LENGTH_METERS - 2e7
        assert np.abs(wrapped_error).max() < extent.max() / SCENE_SIZE


def test_detections_beyond_limit_are_kept_as_omitted_boxes(monkeypatch):
    monkeypatch.setattr(page_data, "MAX_REPORT_DETECTIONS", 1)
    records = [{"box": [0, 0, 4, 4], "score": 0.9}, {"box": [10, 10, 14, 14], "score": 0.8}]
    data = page_data.build_page_data(Run("run", Path(), [RunScene("a", {"image": "a", "status": "ok"}, records)]))
    assert [ship["row"]["score"] for ship in data["ships"]] == [0.9]
    assert data["scenes"][0]["omitted_boxes"] == [{"x0": 10, "y0": 10, "x1": 14, "y1": 14}]


def test_overview_of_smaller_run_is_downsampled():
    pixels = np.random.default_rng(0).integers(0, 256, (SCENE_SIZE, SCENE_SIZE, 3), np.uint8)
    preview = build_scene_preview(Measurements(Detections.empty(), make_scene()), [], pixels, SCENE_SIZE)
    url = preview["scene"]["overview_url"]
    assert limit_overview_url(url, SCENE_SIZE) == url
    assert Image.open(io.BytesIO(base64.b64decode(limit_overview_url(url, 96).partition(",")[2]))).size == (96, 96)
