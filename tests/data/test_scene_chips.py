"""Tests of georeferenced scenes as training chips, and of concatenated datasets."""

import json
import pickle

import numpy as np
import pytest
import rasterio
from PIL import Image
from rasterio import warp
from rasterio.transform import from_origin
from rasters import write_raster

from kcpnet.cli import main
from kcpnet.config.loading import load_config
from kcpnet.data import load_dataset
from kcpnet.data.concatenation import load_datasets
from kcpnet.data.transforms.image_cache import TrainingImageCache
from kcpnet.data.transforms.mapper import TrainingMapper
from kcpnet.errors import ConfigError, DatasetError
from kcpnet.imagery.images import open_scene
from kcpnet.imagery.reading import Reading
from kcpnet.imagery.resampling import ResampledScene
from kcpnet.structures import Window

BANDS = ("B02", "B03", "B04", "B08", "B11")


def write_scene(path, boxes=None, size=(90, 60), gsd=10, crs="EPSG:32633", origin=(500_000, 4_000_000)):
    """Write a Sentinel-2 GeoTIFF and, unless `boxes` is None, its GeoJSON labels. `gsd` is in the unit of `crs`."""
    width, height = size
    values = np.random.default_rng(0).integers(100, 400, (height, width, len(BANDS)), dtype=np.uint16)
    transform, features = from_origin(*origin, gsd, gsd), []
    for x0, y0, x1, y1 in boxes or []:
        values[y0:y1, x0:x1] = 5000
        x, y = transform * np.array([[x0, x1, x1, x0, x0], [y0, y0, y1, y1, y0]])
        ring = np.transpose(warp.transform(crs, "EPSG:4326", x, y))
        ring[:, 0] = (ring[:, 0] + 180) % 360 - 180
        features.append({"type": "Feature", "geometry": {"type": "Polygon", "coordinates": [ring.tolist()]}})
    write_raster(path, values, crs=crs, transform=transform)
    with rasterio.open(path, "r+") as raster:
        raster.descriptions = BANDS
    if boxes is not None:
        path.with_suffix(".geojson").write_text(json.dumps({"type": "FeatureCollection", "features": features}))
    return path


def write_yolo_dataset(directory, class_names, gray_level, image_count=4):
    """Write train and val splits of uniform images, each with one label of every class."""
    for split in ("train", "val"):
        for subdirectory in ("images", "labels"):
            (directory / subdirectory / split).mkdir(parents=True)
        for index in range(image_count):
            Image.new("L", (64, 64), gray_level).save(directory / f"images/{split}/{index}.png")
            rows = [f"{class_index} {0.2 + 0.3 * class_index} 0.5 0.2 0.2\n" for class_index in range(len(class_names))]
            (directory / f"labels/{split}/{index}.txt").write_text("".join(rows))
    (directory / "data.yaml").write_text(f"train: images/train\nval: images/val\nnames: {json.dumps(class_names)}\n")
    return directory


def build_mapper(cfg, samples):
    return TrainingMapper(cfg, TrainingImageCache(cfg, samples), None, False)


def test_data_command_reports_leakage_between_resampled_scenes(tmp_path):
    for split, gsd in {"train": 10, "val": 9.66, "test": 10}.items():
        (tmp_path / split).mkdir()
        write_scene(tmp_path / split / "port.tif", [(20, 20, 40, 26)], (470, 395), gsd)
    assert main(["data", str(tmp_path), "--out", str(tmp_path / "out")]) == 0
    assert "test port.tif and train port.tif: 100%" in (tmp_path / "out/report.txt").read_text()


@pytest.mark.parametrize("normalization", ["calibrated", "noise"])
def test_pickled_chips_match_resampled_scene(tmp_path, normalization):
    path = write_scene(tmp_path / "train/a.tif", [(900, 30, 930, 42)], size=(1001, 100))
    read_options = Reading((), normalization)
    left, right = pickle.loads(pickle.dumps(load_dataset(tmp_path, read_options, 15))).get_samples("train")
    with open_scene(path, read_options) as scene:
        view = ResampledScene(scene, (2 / 3, 2 / 3))
        expected, _ = view.read(Window(0, 0, view.width, view.height))
    offset = view.width - right.width
    assert np.array_equal(left.read(), expected[:, : left.width])
    assert np.array_equal(right.read(), expected[:, offset:])
    assert not len(left.boxes)
    np.testing.assert_allclose(right.boxes, [[600 - offset, 20, 620 - offset, 28]], atol=0.02)


def test_labels_project_onto_scene_across_antimeridian(tmp_path):
    write_scene(tmp_path / "a.tif", [(60, 20, 70, 24)], gsd=1e-4, crs="EPSG:4326", origin=(179.997, 0.003))
    (sample,) = load_dataset(tmp_path).get_samples("train")
    np.testing.assert_allclose(sample.boxes, [[60, 20, 70, 24]], atol=0.02)


@pytest.mark.parametrize("bands", [BANDS[:2], BANDS])
def test_mosaic_supports_any_band_count(tmp_path, bands):
    write_scene(tmp_path / "a.tif", [(30, 20, 50, 30)])
    overrides = "INPUT.FORMAT BANDS INPUT.SCALE 1.5 INPUT.MOSAIC.SIZE 256 INPUT.MOSAIC.TILES 2 INPUT.INVERT_PROB 0.0"
    cfg = load_config("kcpnet_lite", [*overrides.split(), "MODEL.PIXEL_MEAN", str([0.0] * len(bands))])
    mapper = build_mapper(cfg, load_dataset(tmp_path, bands).get_samples("train"))
    for seed in range(8):
        image, annotations, _ = mapper.make_mosaic(np.random.default_rng(seed))
        assert image.shape == (256, 256, len(bands))
        assert len(annotations)
        x, y = annotations.boxes[0].reshape(2, 2).mean(axis=0).astype(int)
        assert (image[y, x] > 130).all()
        assert (np.median(image, axis=(0, 1)) < 110).all()


def test_load_rejects_grayscale_image_for_five_bands(tmp_path):
    with pytest.raises(DatasetError, match=r"0\.png: has 1 band\(s\), but 5 are selected"):
        load_dataset(write_yolo_dataset(tmp_path, ["ship"], 30), BANDS)


def test_concatenation_merges_splits_and_remaps_classes(tmp_path):
    paths = [write_yolo_dataset(tmp_path / "a", ["tug"], 30), write_yolo_dataset(tmp_path / "b", ["tug", "barge"], 90)]
    dataset = load_datasets(paths, Reading())
    assert dataset.class_names == ["barge", "tug"]
    assert len(dataset.get_samples("train", "trainval")) == 16
    samples = dataset.get_samples("val")[3:5]
    assert [(sample.dataset_index, sample.classes.tolist()) for sample in samples] == [(0, [1]), (1, [1, 0])]
    with pytest.raises(ConfigError, match="given twice"):
        load_datasets([paths[0], paths[0]], Reading())


def test_concatenation_merges_single_classes_and_uses_first_gsd(tmp_path):
    write_yolo_dataset(tmp_path / "yolo", ["boat"], 30, image_count=1)
    write_scene(tmp_path / "fine/a.tif", [(30, 20, 50, 30)])
    write_scene(tmp_path / "coarse/a.tif", [(30, 20, 50, 30)], gsd=20)
    write_scene(tmp_path / "negatives/a.tif", gsd=5)
    paths = [tmp_path / "yolo", tmp_path / "fine", tmp_path / "coarse"]
    dataset = load_datasets(paths, Reading(), negative_directories=[tmp_path / "negatives"])
    assert dataset.class_names == ["boat"]
    assert dataset.gsd == pytest.approx(10, abs=0.01)
    shapes_and_counts = [(sample.read().shape[:2], len(sample.boxes)) for sample in dataset.get_samples("train")]
    assert shapes_and_counts == [((64, 64), 1), ((60, 90), 1), ((120, 180), 1), ((30, 45), 0)]
    assert len(dataset.get_samples("val")) == 1


def test_labeled_image_is_rejected_as_negative(tmp_path):
    directory = write_yolo_dataset(tmp_path, ["ship"], 30)
    with pytest.raises(DatasetError, match="has labeled objects, but is given as a negative image"):
        load_datasets([directory], Reading(), negative_directories=[directory / "images/val"])


@pytest.mark.parametrize("mosaic_size", [0, 32])
@pytest.mark.parametrize(("weights", "expected_fraction"), [([], 0.2), ([3, 1], 0.75), ([1, 0], 1)])
def test_datasets_are_sampled_by_weight(tmp_path, mosaic_size, weights, expected_fraction):
    dark = write_yolo_dataset(tmp_path / "dark", ["ship"], 30, image_count=1)
    bright = write_yolo_dataset(tmp_path / "bright", ["ship"], 200, image_count=16)
    samples = load_datasets([dark, bright], Reading()).get_samples("train")
    overrides = "INPUT.FORMAT L INPUT.SCALE 1.0 INPUT.MOSAIC.TILES 1 INPUT.INVERT_PROB 0.0 MODEL.PIXEL_MEAN [0.0]"
    cfg = load_config(
        "kcpnet_lite", [*overrides.split(), "INPUT.MOSAIC.SIZE", str(mosaic_size), "DATASETS.SHARES", str(weights)]
    )
    mapper, rng = build_mapper(cfg, samples), np.random.default_rng(0)
    examples = [
        mapper.make_mosaic(rng) if mosaic_size else mapper.augment_image(step % len(samples), rng)
        for step in range(500)
    ]
    dark_fraction = np.mean([example.image.mean() < 100 for example in examples])
    assert dark_fraction == pytest.approx(expected_fraction, abs=0.06)
    with pytest.raises(ConfigError, match="SHARES"):
        TrainingImageCache(load_config("kcpnet_lite", ["DATASETS.SHARES", "[1]"]), samples)
