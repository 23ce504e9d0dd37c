"""What `kcpnet detect` records and warns about how each scene was read."""

import csv
import json

import cv2
import numpy as np
import pytest
from rasters import make_utm_grid, write_raster
from scene_invariance import make_scene_power, make_scene_reflectance

from kcpnet import Detector
from kcpnet.cli import main

NOISE = np.random.default_rng(0).integers(20, 30, (64, 64), np.uint8)


def run_detect(directory, *arguments):
    assert main(["detect", "--device", "cpu", "--out", str(directory / "out"), *map(str, arguments)]) == 0


def test_outputs_record_overrides(tmp_path):
    values = np.dstack([make_scene_reflectance(0, wavelength, 10) + 0.5 for wavelength in (1610, 842, 665)])
    path = write_raster(tmp_path / "S2B_20200101T000000.tif", values, ("B11", "B8A", "B04"), **make_utm_grid(10))
    run_detect(tmp_path, path, "--scale", 1, "--offset", -0.5, "--time", "2023-08-21T00:15+0200")
    expected_time = "2023-08-20T22:15:00+00:00"
    for suffix in (".json", ".geojson"):
        result = json.loads((tmp_path / "out" / f"{path.stem}{suffix}").read_text())
        assert (result["sensor"], result["unit"], result["time"]) == ("sentinel2", "reflectance", expected_time)
        assert (result["bands"], result["substitutions"]) == (["B11", "B8A", "B04"], {"B08": "B8A"})
        expected_record = {"band": "B11", "unit": "reflectance", "scale": 1, "offset": -0.5, "source": "option"}
        assert result["calibration"][0] == expected_record
    assert [feature["properties"]["time"] for feature in result["features"]] == [expected_time] * 4
    csv_path = tmp_path / "out" / f"{path.stem}.csv"
    assert [row["time"] for row in csv.DictReader(csv_path.read_text().splitlines())] == [expected_time] * 4


@pytest.mark.parametrize("text", ["2023-08-21", "2023-08-21 10:15 PM", "2023-08-21T10:15 CEST", "2023-13-01T10:15Z"])
def test_ambiguous_time_is_rejected(capsys, text):
    with pytest.raises(SystemExit):
        main(["detect", "scene.tif", "--time", text])
    assert "ISO 8601" in capsys.readouterr().err


def test_detector_takes_calibration_overrides():
    detector = Detector(device="cpu", sensor="sentinel1", bands=["VH"], scale=1e-6, unit="power")
    (result,) = detector.scan_each([make_scene_power(0, "VH") * 1e6])
    assert (len(result.detections), result.provenance.unit) == (4, "power")


def test_unknown_sensor_warnings_are_limited(tmp_path, caplog):
    for index in range(6):
        write_raster(tmp_path / "scenes" / f"scene{index}.tif", NOISE, **make_utm_grid(15))
    run_detect(tmp_path, tmp_path / "scenes")
    assert len(caplog.messages) == 4
    assert all(text in caplog.messages[0] for text in ("scene0.tif", "infrared", "GSD of", "--sensor"))
    assert "omitted" in caplog.messages[-1]


def test_photograph_or_explicit_model_has_no_warning(tmp_path, caplog):
    cv2.imwrite(str(tmp_path / "photo.png"), NOISE)
    run_detect(tmp_path, tmp_path / "photo.png")
    run_detect(tmp_path, write_raster(tmp_path / "scene.tif", NOISE, **make_utm_grid(15)), "--weights", "infrared")
    assert not caplog.messages


@pytest.mark.parametrize(
    ("values", "descriptions", "cause"),
    [
        (np.full((64, 64), 30, np.uint8), None, "constant"),
        (np.full((64, 64), 3000, np.uint16), None, "constant"),
        (np.full((64, 64), np.nan, np.float32), None, "nodata"),
        (np.zeros((64, 64, 3), np.uint16), ("B11", "B08", "B04"), "nodata"),
    ],
)
def test_blank_scene_is_reported(tmp_path, caplog, values, descriptions, cause):
    run_detect(tmp_path, write_raster(tmp_path / "blank.tif", values, descriptions))
    warning = json.loads((tmp_path / "out" / "blank.json").read_text())["warning"]
    assert cause in warning
    assert warning in caplog.text
