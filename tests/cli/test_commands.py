"""The commands' output files, overwrite protection and error reporting."""

import base64
import csv
import io
import json
import os
import re
import subprocess
import sys

import cv2
import numpy as np
import pytest
from loopback import serve_directory
from PIL import Image
from rasterio import warp
from rasterio.transform import from_origin
from rasters import UTM, write_raster

from kcpnet import Detector
from kcpnet.cli import main
from kcpnet.imagery.io.raster import Raster

SHIP_CENTERS = [(60, 60), (180, 130)]


def make_sea_image(height=200, width=260, ships=SHIP_CENTERS):
    image = np.random.default_rng(0).normal(20, 0.6, (height, width)).round().astype(np.uint8)
    for center in ships:
        cv2.ellipse(image, center, (13, 2), 30, 0, 360, 140, -1)
    return cv2.GaussianBlur(image, (0, 0), 1)


def run_cli(*arguments):
    return main([str(word) for word in arguments])


def read_output_files(directory):
    return {
        path: path.read_bytes() for path in directory.rglob("*") if path.is_file() and path.parent.name != ".kcpnet"
    }


def read_box_centers(path):
    boxes = np.reshape([detection["box"] for detection in json.loads(path.read_text())["detections"]], (-1, 4))
    return sorted(((boxes[:, :2] + boxes[:, 2:]) / 2).tolist())


@pytest.fixture(autouse=True)
def working_directory_with_scene(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_raster(tmp_path / "sea.tif", make_sea_image(), **UTM)
    (tmp_path / "boxes.csv").write_text("40,50,80,70\n")


def test_detect_writes_json_geojson_and_image(tmp_path, capsys):
    assert run_cli("detect", "sea.tif", "--out", "out") == 0
    assert "the model is infrared" in capsys.readouterr().out
    result = json.loads((tmp_path / "out/sea.json").read_text())
    assert (result["image"], result["model"], result["width"], result["height"]) == ("sea.tif", "infrared", 260, 200)
    boxes = [detection["box"] for detection in result["detections"]]
    np.testing.assert_allclose(boxes, Detector()("sea.tif").pred_boxes.tensor, atol=0.01)

    features = json.loads((tmp_path / "out/sea.geojson").read_text())["features"]
    rings = np.array([feature["geometry"]["coordinates"][0] for feature in features])
    assert (rings[:, 0] == rings[:, -1]).all()
    assert all(cv2.contourArea((ring - ring[0]).astype(np.float32), oriented=True) > 0 for ring in rings)
    centers = np.transpose(warp.transform("EPSG:4326", UTM["crs"], *rings[:, :4].mean(axis=1).T))
    np.testing.assert_allclose(
        sorted(centers.tolist()), [UTM["transform"] * ship for ship in SHIP_CENTERS], atol=45, rtol=0
    )
    assert all(300 < feature["properties"]["width_m"] < 500 for feature in features)

    is_colored = np.ptp(np.asarray(Image.open(tmp_path / "out/sea.detections.jpg")), axis=2) > 100
    assert is_colored.shape == (200, 260) and not is_colored[150:, :100].any()
    assert all(is_colored[y - 15 : y + 15, x - 20 : x + 20].any() for x, y in SHIP_CENTERS)


def test_detect_reads_stac_url_and_redacts_query(tmp_path, capsys):
    write_raster(tmp_path / "B08.tif", make_sea_image().astype(np.uint16) * 30, **UTM)
    properties = {"platform": "sentinel-2b", "datetime": "2021-08-21T10:20:45Z"}
    item = {"type": "Feature", "properties": properties, "assets": {"nir": {"href": "B08.tif"}}}
    (tmp_path / "harbour.json").write_text(json.dumps(item))
    with serve_directory(tmp_path) as url:
        assert run_cli("detect", f"{url}/harbour.json?token=1", "--weights", "infrared", "--out", "out") == 0
    assert "Sentinel-2 imagery: the model is infrared" in capsys.readouterr().out
    result = json.loads((tmp_path / "out/harbour.json").read_text())
    assert (result["image"], result["time"]) == (f"{url}/harbour.json", "2021-08-21T10:20:45+00:00")
    np.testing.assert_allclose(read_box_centers(tmp_path / "out/harbour.json"), SHIP_CENTERS, atol=3)


def test_csv_and_report_cover_all_scenes_with_matching_thumbnails(tmp_path):
    ships = [(x, 100) for x in range(60, 2400, 110)]
    wide_image = make_sea_image(200, 2400, ships)
    for x, _ in ships:
        wide_image[:, x - 55 : x + 55] += x // 50  # The background level identifies each ship.
    write_raster(tmp_path / "wide.tif", wide_image, **UTM)
    assert run_cli("detect", "wide.tif", "sea.tif", "--out", "out") == run_cli("detect", "sea.tif", "--out", "out") == 0
    rows = list(csv.DictReader((tmp_path / "out/wide-and-1-more.csv").read_text().splitlines()))
    results = [json.loads((tmp_path / f"out/{name}.json").read_text()) for name in ("wide", "sea")]
    assert [(row["image"], float(row["x0"]), float(row["latitude"])) for row in rows] == [
        (result["image"], ship["box"][0], ship["latitude"]) for result in results for ship in result["detections"]
    ]
    assert len((tmp_path / "out/sea.csv").read_text().splitlines()) == 1 + len(SHIP_CENTERS)

    report = (tmp_path / "out/wide-and-1-more.html").read_text()
    report_rows = [
        ship for ship in json.loads(re.search(r'json">(.*?)</script>', report)[1])["ships"] if not ship["scene"]
    ]
    assert len(report_rows) == len(results[0]["detections"]) >= len(ships) - 2
    for ship, row in zip(report_rows, rows, strict=False):
        thumbnail = np.asarray(Image.open(io.BytesIO(base64.b64decode(ship["crop"].partition(",")[2]))))
        x, y = (round((float(row[f"{axis}0"]) + float(row[f"{axis}1"])) / 2) for axis in "xy")
        assert int(thumbnail[len(thumbnail) // 2 - 13, thumbnail.shape[1] // 2]) == pytest.approx(
            int(wide_image[y - 13, x]), abs=2
        )


@pytest.mark.parametrize("flag", ["--water-mask", "--aoi"])
def test_detect_skips_tiles_outside_water_mask_or_aoi(tmp_path, monkeypatch, flag):
    georeference = {"crs": "EPSG:4326", "transform": from_origin(-5, 0, 15 / 111_000, 15 / 111_000)}
    write_raster(
        tmp_path / "long.tif", make_sea_image(200, 6000, [*SHIP_CENTERS, (420, 100), (5500, 100)]), **georeference
    )
    water = np.tile(np.arange(600) < 30, (20, 1)).astype(np.uint8)
    write_raster(tmp_path / "water.tif", water, crs="EPSG:4326", transform=from_origin(-5, 0, *[150 / 111_000] * 2))
    right_edges, original_read = [], Raster.read

    def record_read(raster, bands, window):
        right_edges.append((window.x + window.width) * (raster.width == 6000 and window.area > 200 * 200))
        return original_read(raster, bands, window)

    monkeypatch.setattr(Raster, "read", record_read)
    assert run_cli("detect", "long.tif", flag, "-5,-1,-4.96,1" if flag == "--aoi" else "water.tif", "--out", "out") == 0
    np.testing.assert_allclose(read_box_centers(tmp_path / "out/long.json"), SHIP_CENTERS, atol=3)
    assert 300 < max(right_edges) < 2000


COMMANDS = {
    "detect": "detect sea.tif --out out",
    "defog": "defog sea.tif --out out",
    "explain": "explain sea.tif --out out",
    "data": "data {scenes} --out out",
    "eval": "eval --data {scenes} --split val --out out",
    "bench": "bench --sweep content --seconds 0.001 --out out",
}


@pytest.mark.parametrize("command", COMMANDS)
def test_command_overwrites_only_unmodified_outputs(scenes, tmp_path, command):
    arguments, output_directory = COMMANDS[command].format(scenes=scenes).split(), tmp_path / "out"
    assert run_cli(*arguments) == 0
    names = read_output_files(output_directory).keys()
    assert run_cli(*arguments) == 0
    assert read_output_files(output_directory).keys() == names
    for path in names:
        path.write_bytes(b" " + path.read_bytes())
    edited = read_output_files(output_directory)
    assert run_cli(*arguments) == 0
    assert (
        edited.items() <= read_output_files(output_directory).items()
        and len(read_output_files(output_directory)) == 2 * len(edited) > 0
    )


@pytest.mark.parametrize("arguments", ["features sea.tif boxes.csv --out result.csv", "export --out result.onnx"])
def test_explicit_output_path_is_rejected_if_modified(tmp_path, capsys, arguments):
    assert run_cli(*arguments.split()) == run_cli(*arguments.split()) == 0
    (path,) = tmp_path.glob("result*")
    path.write_text("mine")
    assert run_cli(*arguments.split()) == 1
    assert path.read_text() == "mine" and path.name in capsys.readouterr().err


def test_outputs_mirror_input_directories_with_unique_names(tmp_path):
    for name in ("in/a.png", "in/a.jpg", "in/A.bmp", "in/deep/a.png"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        Image.fromarray(make_sea_image()).save(tmp_path / name)
    (tmp_path / "in/deep/a.json").write_text('{"my": "labels"}')
    for _ in range(2):
        assert run_cli("detect", "in", "--out", "in") == 0
    results = {path.relative_to(tmp_path).as_posix(): json.loads(path.read_text()) for path in tmp_path.rglob("*.json")}
    assert {name: result.get("image") for name, result in results.items()} == {
        "in/A.json": "in/A.bmp",
        "in/a-2.json": "in/a.jpg",
        "in/a-3.json": "in/a.png",
        "in/deep/a.json": None,
        "in/deep/a-2.json": "in/deep/a.png",
    }


@pytest.mark.slow
@pytest.mark.parametrize("command", ["detect", "defog"])
def test_invalid_files_and_filenames_do_not_stop_batch(tmp_path, command):
    (tmp_path / "in").mkdir()
    (tmp_path / "empty").mkdir()
    valid_stems, overlong_stem = [os.fsdecode(b"caf\xe9"), "a b%d{}[x]$\n", "z"], "n" * 251
    for stem in (*valid_stems, overlong_stem):
        Image.fromarray(make_sea_image()).save(tmp_path / f"in/{stem}.png")
    (tmp_path / os.fsdecode(b"in/bad\xff.jpg")).write_text("not an image")
    (tmp_path / "in/cut.tif").write_bytes((tmp_path / "sea.tif").read_bytes()[:9000])
    (tmp_path / "in/loop.png").symlink_to("loop.png")
    write_raster(tmp_path / "in/meters.tif", make_sea_image(), crs="EPSG:4326", transform=UTM["transform"])
    output_directory = os.fsdecode(b"r\xe9sultats")
    process = subprocess.run(
        [sys.executable, "-m", "kcpnet", command, "gone.png", "empty", "in", "--out", output_directory],
        capture_output=True,
        text=True,
        env=os.environ | {"PYTHONIOENCODING": "utf-8:strict"},
    )
    assert process.returncode == 1 and "Traceback" not in process.stderr and "3 images" in process.stdout
    assert all(
        name in process.stderr for name in ("gone.png", "empty", "bad", "cut.tif", "loop", "meters", overlong_stem)
    )
    stems = {path.name.partition(".")[0] for path in (tmp_path / output_directory).glob("[!.]*")}
    assert stems - {"gone-and-1-more"} == set(valid_stems)


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ("detect sea.tif --out out --device gpu", "cpu, cuda or cuda:N"),
        ("detect sea.tif --out out --score-threshold nan", "threshold"),
        ("detect sea.tif --out out --gsd -1", "positive"),
        ("detect sea.tif --out out --bands 7", "--bands"),
        ("detect sea.tif --out out --weights sea.tif", "not a KCPNet model file"),
        ("detect sea.tif --out out --water-mask gone.tif", "gone.tif"),
        ("detect sea.tif --out sea.tif", "sea.tif"),
        ("features sea.tif boxes.csv --out boxes.csv", "one of the inputs"),
        ("features sea.tif boxes.csv --beta -1", "beta"),
        ("train --data . --machine-rank 3", "--machine-rank"),
        ("train --data . --num-gpus -1", "--num-gpus"),
        ("train --data . OUTPUT_DIR sea.tif", "sea.tif"),
        ("eval --data {scenes} --split other", "no images in a split 'other'"),
        ("eval --data {scenes} MODEL.BACKBONE.NAME other", "'other'"),
        ("ablate --data {scenes} --out out --designs net99", "net99"),
    ],
)
def test_invalid_argument_is_reported_without_traceback(scenes, capsys, arguments, expected_message):
    assert run_cli(*arguments.format(scenes=scenes).split()) == 1
    error = capsys.readouterr().err
    assert expected_message in error and "KCPNET_TRACEBACK" not in error


def test_unexpected_exception_has_traceback_only_on_request(monkeypatch, capsys):
    monkeypatch.setattr("kcpnet.cli.commands.env.run_command", lambda _: 1 / 0)
    monkeypatch.delenv("KCPNET_TRACEBACK", raising=False)
    assert run_cli("env") == 1 and "ZeroDivisionError" in capsys.readouterr().err
    monkeypatch.setenv("KCPNET_TRACEBACK", "1")
    with pytest.raises(ZeroDivisionError):
        run_cli("env")
