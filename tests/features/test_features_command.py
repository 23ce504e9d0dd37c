"""Tests for `kcpnet features` on box files, datasets and detection results."""

import csv
import io
import json
import shutil
import tracemalloc

import numpy as np
import pytest
import rasterio
import torch
from PIL import Image
from rasterio.transform import from_origin

from kcpnet.benchmark.cases import make_pattern, make_random_rois
from kcpnet.cli import main
from kcpnet.data import load_dataset
from kcpnet.data.synthesis.demo_scenes import generate_scene
from kcpnet.features import box_features
from kcpnet.imagery.images import open_scene
from kcpnet.ops import FEATURE_NAMES, measure_hulls, visual_features

IMAGE = generate_scene(np.random.default_rng(1), 256)[0]
BOX = [10, 20, 40.5, 44]


def run_cli(*arguments):
    return main(list(map(str, arguments)))


@pytest.fixture
def features_command(capsys):
    """A function that runs `kcpnet features`, checks its exit code and returns the CSV rows as dicts."""

    def run_command(*arguments, exit_code=0):
        capsys.readouterr()
        assert run_cli("features", *arguments) == exit_code
        return list(csv.DictReader(io.StringIO(capsys.readouterr().out, newline="")))

    return run_command


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    """A temporary working directory that contains `IMAGE` as sea.png."""
    monkeypatch.chdir(tmp_path)
    Image.fromarray(IMAGE).save("sea.png")


@pytest.fixture
def detections(tmp_path):
    """The detections in scenes/a.tif, after running `kcpnet detect scenes --out results` on two scenes."""
    (tmp_path / "scenes").mkdir()
    for stem in ("a", "=b"):
        write_geotiff(f"scenes/{stem}.tif", IMAGE)
    assert run_cli("detect", "scenes", "--out", "results", "--score-threshold", 0.05) == 0
    result = json.loads((tmp_path / "results/a.json").read_text())
    assert result["detections"]
    return result["detections"]


def write_geotiff(path, pixels, gsd=30):
    georeference = {"crs": "EPSG:32631", "transform": from_origin(500_000, 5_700_000, gsd, gsd)}
    with rasterio.open(path, "w", "GTiff", *pixels.shape[::-1], 1, dtype=pixels.dtype, **georeference) as raster:
        raster.write(pixels, 1)


def get_columns(rows, column_names):
    return np.array([[row[name] for name in column_names] for row in rows], float)


def get_boxes(rows):
    return get_columns(rows, ["x0", "y0", "x1", "y1"])


def make_rois(boxes):
    return torch.tensor(np.pad(boxes, ((0, 0), (1, 0))), dtype=torch.float32)


def assert_features_match(rows, pixels, boxes, **options):
    """Assert that the features in `rows` equal those that `visual_features` computes on the whole image."""
    expected = visual_features(torch.from_numpy(pixels)[None], make_rois(boxes), **options)
    np.testing.assert_allclose(get_columns(rows, FEATURE_NAMES), expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("filename", "text", "class_name"),
    [
        ("a.csv", "10,20,40.5,44\n", ""),
        ("a.csv", '\ufeffClass;Y_min;X_min;Y_max;X_max\r\n\r\n"a;b";20;10;44;40,5\r\n;;;;\r\n', "a;b"),
        ("a.csv", "image,x0,y0,x1,y1,label\nx/bay.png,1,1,5,5,tug\nx/sea.png,10,20,40.5,44,=1+1\n", "'=1+1"),
        ("a.tsv", "10.000\t20.000\t40.500\t44.000\n", ""),
        ("a.txt", "# ships\n 10  20 40.5 44 \n", ""),
        ("a.json", "[[10, 20, 40.5, 44]]", ""),
        ("a.json", '{"detections": [{"box": [10, 20, 40.5, 44], "class": "a,\\"b\\"\\nc"}]}', 'a,"b"\nc'),
    ],
)
def test_features_of_image_and_box_file(features_command, tmp_path, filename, text, class_name):
    (tmp_path / filename).write_bytes(text.encode())
    rows = features_command("sea.png", filename)
    assert tuple(rows[0]) == FEATURE_NAMES
    assert_features_match(rows, IMAGE, [BOX])

    rows = features_command("sea.png", filename, "--names")
    assert_features_match(rows, IMAGE, [BOX])
    assert (rows[0]["image"], rows[0]["class"]) == ("sea.png", class_name)
    assert get_boxes(rows).tolist() == [BOX]


@pytest.mark.parametrize(
    ("filename", "text", "message"),
    [
        ("boxes.csv", "1,2,3", "line 1"),
        ("boxes.csv", "30,30,10,10", "reversed"),
        ("boxes.csv", "1;1;1.200;50", "thousands"),
        ("boxes.csv", "1.200\t1.300\t1.240\t1.330", "thousands"),
        ("boxes.csv", "900,0,910,9", "outside"),
        ("boxes.csv", "image,x0,y0,x1,y1\na.png,1,1,5,5\nb.png,1,1,5,5", "2 images"),
        ("boxes.json", '{"width": 99, "height": 256, "detections": []}', "99×256"),
        ("boxes.geojson", '{"features": []}', "not georeferenced"),
    ],
)
def test_invalid_box_file_fails_without_output(tmp_path, capsys, filename, text, message):
    (tmp_path / filename).write_text(text)
    assert run_cli("features", "sea.png", filename, "--out", "out.csv") == 1
    stderr = capsys.readouterr().err
    assert filename in stderr
    assert message in stderr
    assert not (tmp_path / "out.csv").exists()


@pytest.mark.parametrize("beta", [1, 3.3])
def test_windowed_reads_match_whole_image(features_command, monkeypatch, beta):
    monkeypatch.setattr(box_features, "_TILE_SIZE", 64)
    rng = np.random.default_rng(0)
    pixels = make_pattern("blobs", 300, 400, rng).astype(np.uint16) * 30 + 1000
    boxes = (make_random_rois(150, (1, 300, 400), 3, 120, rng)[:, 1:] + rng.normal(0, 0.3, (150, 4))).round(2)
    write_geotiff("uint16.tif", pixels)
    np.savetxt("boxes.csv", boxes, delimiter=",")
    rows = features_command("uint16.tif", "boxes.csv", "--value-range", "2000,7000", "--beta", beta, "--hulls")
    assert_features_match(rows, pixels, boxes, beta=beta, value_range=(2000, 7000))
    expected_rotated_boxes = measure_hulls(torch.from_numpy(pixels)[None], make_rois(boxes), value_range=(2000, 7000))
    np.testing.assert_allclose(get_columns(rows, list(rows[0])[84:]), expected_rotated_boxes, rtol=1e-6, atol=1e-4)


def test_large_scene_uses_bounded_memory(features_command, tmp_path, capsys):
    size = 60_000
    profile = {"tiled": True, "sparse_ok": True, "crs": "EPSG:32631", "transform": from_origin(0, 6e6, 10, 10)}
    with rasterio.open("large.tif", "w", "GTiff", size, size, 1, dtype="uint8", **profile) as raster:
        for offset in (0, 59_000):
            raster.write(IMAGE, 1, window=((offset, offset + 256),) * 2)
    box = [50, 60, 80.5, 84]
    np.savetxt("boxes.csv", [np.add(box, 59_000), box], delimiter=",")
    tracemalloc.start()
    try:
        rows = features_command("large.tif", "boxes.csv")
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 50e6
    assert_features_match(rows, IMAGE, [box, box])

    (tmp_path / "boxes.csv").write_text("0,0,50000,50000")
    assert run_cli("features", "large.tif", "boxes.csv") == 1
    assert "32,767" in capsys.readouterr().err


def test_dataset_yields_one_row_per_box(features_command, scenes):
    rows, dataset = features_command(scenes), load_dataset(scenes)
    samples = [sample for sample in dataset.get_samples("train", "val", "test") if len(sample.boxes)]
    assert len(rows) == sum(len(sample.boxes) for sample in samples)
    for sample in samples:
        sample_rows = [row for row in rows if row["image"] == str(sample.path)]
        np.testing.assert_allclose(get_boxes(sample_rows), sample.boxes, atol=1e-3)
        assert sample in dataset.splits[sample_rows[0]["split"]]
        assert sample_rows[0]["class"] == dataset.class_names[sample.classes[0]]
        assert_features_match(sample_rows, sample.read(), sample.boxes)


def test_scene_dataset_uses_native_resolution(features_command, tmp_path):
    (tmp_path / "set").mkdir()
    pixels = np.tile(IMAGE, (3, 3))
    for stem, gsd in (("a", 10), ("b", 10), ("c", 20)):
        write_geotiff(f"set/{stem}.tif", pixels, gsd)
        with open_scene(f"set/{stem}.tif") as scene:
            ring = scene.georeference.to_map([[400.5, 300.5], [430.5, 300.5], [430.5, 320.5], [400.5, 320.5]])
        feature = {"type": "Feature", "geometry": {"type": "Polygon", "coordinates": [ring[[0, 1, 2, 3, 0]].tolist()]}}
        (tmp_path / f"set/{stem}.geojson").write_text(json.dumps({"type": "FeatureCollection", "features": [feature]}))
    rows = features_command("--data", "set")
    assert sorted(row["image"] for row in rows) == ["set/a.tif", "set/b.tif", "set/c.tif"]
    assert_features_match(rows, pixels, [[400.5, 300.5, 430.5, 320.5]] * 3)


def test_all_result_formats_yield_identical_rows(features_command, detections, tmp_path):
    rows = features_command("results/a.json")
    assert_features_match(rows, IMAGE, [detection["box"] for detection in detections])
    assert [(row["image"], row["class"], float(row["score"])) for row in rows] == [
        ("scenes/a.tif", detection["class"], detection["score"]) for detection in detections
    ]
    assert features_command("results/a.geojson") == rows
    assert features_command("scenes/a.tif", "results/a.geojson", "--names") == rows
    directory_rows = features_command("results")
    assert directory_rows[len(rows) :] == rows
    assert features_command(tmp_path / "results/scenes.csv") == directory_rows


def test_moved_geojson_polygon_overrides_box_property(features_command, detections, tmp_path):
    original_rows = features_command("results/a.json")
    path = tmp_path / "results/a.geojson"
    collection = json.loads(path.read_text())
    for point in collection["features"][0]["geometry"]["coordinates"][0]:
        point[1] -= 0.001  # 3.7 pixels south.
    path.write_text(json.dumps(collection))
    rows = features_command("results/a.geojson")
    assert rows[1:] == original_rows[1:]
    assert (get_boxes(rows) - get_boxes(original_rows))[0, [1, 3]].mean() == pytest.approx(3.7, abs=1.5)


def test_result_images_are_resolved_from_other_directory(features_command, detections, tmp_path, monkeypatch, capsys):
    (tmp_path / "other").mkdir()
    monkeypatch.chdir("other")
    assert len(features_command("../results")) == 2 * len(detections)

    shutil.copytree("../scenes", "scenes")
    assert run_cli("features", "../results/a.json") == 1
    assert "could be" in capsys.readouterr().err
    assert features_command("../results/a.json", "--images", "scenes")[0]["image"] == "scenes/a.tif"

    shutil.rmtree("scenes")
    (tmp_path / "scenes/a.tif").unlink()
    assert len(features_command("../results", exit_code=1)) == len(detections)


def test_url_in_result_file_is_not_opened(tmp_path, capsys, monkeypatch):
    opened_sources = []
    monkeypatch.setattr(
        "kcpnet.cli.commands.features.open_scene", lambda source, read_options: opened_sources.append(source)
    )
    result = {"detector": "kcpnet", "image": "https://example.invalid/item.json", "detections": [{"box": BOX}]}
    (tmp_path / "a.json").write_text(json.dumps(result))
    assert run_cli("features", "a.json") == 1
    assert "not fetched automatically" in capsys.readouterr().err
    assert not opened_sources


def test_out_overwrites_previous_output_but_not_inputs(features_command, tmp_path):
    (tmp_path / "boxes.csv").write_text("10,20,40.5,44")
    for output_path, exit_code in (("out.csv", 0), ("out.csv", 0), ("boxes.csv", 1), ("sea.png", 1)):
        assert run_cli("features", "sea.png", "boxes.csv", "--out", output_path) == exit_code
    written_rows = list(csv.DictReader((tmp_path / "out.csv").read_text().splitlines()))
    assert written_rows == features_command("sea.png", "boxes.csv")
