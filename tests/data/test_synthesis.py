"""Tests of the Sentinel scene generators, whose labels must match the rendered ships, and of tools/count_hits.py."""

import json
import runpy
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
import rasterio
from conftest import ROOT
from rasters import UTM, write_raster

from kcpnet.data import load_dataset
from kcpnet.data.synthesis import marida, radar_ships
from kcpnet.data.synthesis.coco_io import generate_sample, write_generated_dataset
from kcpnet.data.synthesis.geometry import Rectangle, to_rotated_boxes
from kcpnet.data.synthesis.labeled_image import LabeledImage
from kcpnet.data.synthesis.optical import OpticalSceneGenerator
from kcpnet.data.synthesis.optical_clutter import add_ponds, add_sheds
from kcpnet.data.synthesis.optical_rendering import (
    drop_invisible_boats,
    render_infrared_bands,
    render_tci,
    render_true_color,
)
from kcpnet.data.synthesis.optical_sources import normalize_reflectance, read_geojson_labels, refine_labels
from kcpnet.data.synthesis.placement import sample_stern_moored_row
from kcpnet.data.synthesis.radar import RadarSceneGenerator
from kcpnet.errors import DatasetError
from kcpnet.imagery.images import open_scene, read_image
from kcpnet.structures.rotated_boxes import fit_rotated_box

count_hits = SimpleNamespace(**runpy.run_path(str(ROOT / "tools/count_hits.py")))


def get_center_pixels(image, boxes):
    return np.array([image[int(y), int(x)] for x, y in (boxes[:, :2] + boxes[:, 2:]) / 2])


def get_sorted_lengths(samples):
    return np.sort(np.concatenate([sample.rotated_boxes[:, 2] for sample in samples]))


@pytest.fixture
def port():
    """A refined image with land on the left, a ship and a boat with oversized labels, and an unlabeled boat."""
    image = np.full((500, 500, 5), 20, np.uint8)
    image[:, :170] = np.random.default_rng(0).integers(100, 180, (500, 170, 1))
    image[50:54, 200:224] = image[400:403, 300:308] = image[200:205, 300:302] = 200
    return refine_labels(image, np.array([[212, 52, 25.5, 7, 0], [302, 202, 11, 9, 0]]))


def test_refine_labels_tightens_boxes_and_erases_unlabeled_boats(port):
    np.testing.assert_allclose(port.rotated_boxes[:, [0, 1, 2, 4]], [[212, 52, 24, 0], [301, 202.5, 5, -90]], atol=0.51)
    assert port.image[52, 212, 1] == 200
    assert port.image[401, 304, 1] == 20


def test_geojson_labels_are_converted_to_pixels_and_require_georeference(tmp_path):
    image = np.random.default_rng(0).integers(0, 255, (64, 64), np.uint8)
    path = tmp_path / "scene.tif"
    transform = rasterio.Affine(1e-4, 0, 5, 0, -1e-4, 0)
    with rasterio.open(path, "w", "GTiff", 64, 64, 1, "EPSG:4326", transform, "uint8") as file:
        file.write(image, 1)
    ring = [transform * corner for corner in [(10, 20), (30, 20), (30, 24), (10, 24), (10, 20)]]
    with open_scene(path) as scene:
        assert read_geojson_labels(path, scene).shape == (0, 5)
        path.with_suffix(".geojson").write_text(json.dumps({"type": "Polygon", "coordinates": [ring]}))
        np.testing.assert_allclose(read_geojson_labels(path, scene), [[20, 22, 20, 4, 0]], atol=0.01)

    png_path = path.with_suffix(".png")
    cv2.imwrite(str(png_path), image)
    with open_scene(png_path) as scene, pytest.raises(DatasetError, match="is not georeferenced"):
        read_geojson_labels(png_path, scene)


def test_optical_boxes_are_centered_on_bright_pixels(port):
    sea = np.random.default_rng(1).integers(25, 40, (256, 256, 5), np.uint8)
    generator = OpticalSceneGenerator([port], [LabeledImage(sea)], render_infrared_bands)
    contrasts = []
    for index in range(40):
        scene = generate_sample(generator, 0, index)
        near_infrared = scene.image[..., 1]
        contrasts.extend(get_center_pixels(near_infrared, scene.boxes) - np.percentile(near_infrared, 5))
    assert np.percentile(contrasts, 10) > 15


@pytest.mark.parametrize("heading", [0.1, 0.7, 2.0])
def test_radar_echo_matches_rotated_box(heading):
    ship = Rectangle(70.3, 61.6, 24, 3.5, heading)
    bright_counts = np.zeros((128, 128))
    for seed in range(20):
        power = np.zeros((128, 128), np.float32)
        radar_ships.add_ship(np.random.default_rng(seed), power, ship, background_amplitude=20)
        bright_counts += power > 200**2
    measured = fit_rotated_box(np.argwhere(bright_counts > 10)[:, ::-1] + 0.5)
    expected = to_rotated_boxes([ship])[0]
    assert (np.abs(measured - expected) < [1.5, 1.5, 3, 3, 6]).all()


def test_radar_dataset_round_trips_images_and_rotated_boxes(tmp_path):
    generator = RadarSceneGenerator([LabeledImage(np.full((300, 300), 60, np.uint8))])
    write_generated_dataset(generator, tmp_path / "dataset", 24, seed=3)
    samples = load_dataset(tmp_path / "dataset").get_samples("val", "train")
    scenes = [generate_sample(generator, 3, index) for index in range(24)]
    assert np.array_equal(samples[7].read(), scenes[7].image)
    assert [len(sample.boxes) for sample in samples] == [len(scene.boxes) for scene in scenes]
    lengths, expected = get_sorted_lengths(samples), get_sorted_lengths(scenes)
    # The loader ignores a rotated box with under a tenth of its axis-aligned box's area, which only a boat can have.
    np.testing.assert_allclose(lengths[lengths > 8], expected[expected > 8], atol=0.05)
    signal_to_clutter_ratios = [
        get_center_pixels(cv2.blur(scene.image, (3, 3)), scene.boxes) / np.percentile(scene.image, 25)
        for scene in scenes
    ]
    assert np.percentile(np.concatenate(signal_to_clutter_ratios), 10) > 2


def test_true_color_rendering_matches_reader_output_for_tci(tmp_path):
    reflectance = np.random.default_rng(0).uniform(0, 0.4, (32, 32, 5)).astype(np.float32)
    path = write_raster(tmp_path / "scene_TCI.tif", render_tci(reflectance), **UTM)
    expected = read_image(path, ("B04", "B03", "B02")).astype(int)
    renderings = [render_true_color(np.random.default_rng(seed), reflectance) for seed in range(40)]
    match_count = sum(np.abs(rendering - expected).max() <= 1 for rendering in renderings)
    assert 3 <= match_count <= 20


def test_boat_that_contrasts_only_in_infrared_is_unlabeled_in_true_color():
    reflectance = np.full((32, 32, 5), 0.03)
    reflectance[4:6, 4:9, :2] = reflectance[20:22, 20:25] = 0.2
    image, boxes = normalize_reflectance(reflectance), np.array([[3, 3, 10, 7], [19, 19, 26, 23]])
    assert len(drop_invisible_boats(LabeledImage(image[..., :3], boxes, np.ones((2, 5)))).boxes) == 2
    assert drop_invisible_boats(LabeledImage(image[..., 2:], boxes, np.ones((2, 5)))).boxes.tolist() == [
        [19, 19, 26, 23]
    ]


def test_stern_moored_ships_are_perpendicular_to_quay_and_separate():
    water_mask = np.zeros((128, 128), bool)
    water_mask[:, 40:] = True
    rows = [sample_stern_moored_row(np.random.default_rng(seed), water_mask, water_mask.copy()) for seed in range(10)]
    assert max(map(len, rows)) >= 4
    for ships in rows:
        assert all(abs(ship.heading) < 0.6 and abs(ship.x - ship.length / 2 - 40) < 3 for ship in ships)
        assert (np.diff([ship.y for ship in ships]) > 1.2).all()


@pytest.mark.parametrize("add_clutter", [add_ponds, add_sheds])
def test_land_clutter_is_not_drawn_on_water(add_clutter):
    image, land_mask = np.zeros((128, 128, 5), np.float32), np.zeros((128, 128), bool)
    land_mask[:, :64] = True
    for seed in range(10):
        add_clutter(np.random.default_rng(seed), image, land_mask, 0.5)
    assert image[:, :64].any()
    assert not image[:, 69:].any()


def test_marida_training_split_omits_patches_that_overlap_held_out_tiles(tmp_path):
    for name, left in {"16PEC_0": 500_000, "16PDC_0": 500_040, "16PDC_1": 400_000, "18QYF_0": 300_000}.items():
        transform = rasterio.Affine(10, 0, left, 0, -10, 1_800_000)
        for suffix in ("", "_cl"):
            path = tmp_path / f"S2_1-1-20_{name}{suffix}.tif"
            write_raster(path, np.ones((8, 8), np.uint8), crs="EPSG:32616", transform=transform)
    splits = {split: [path.stem[-7:] for path in paths] for split, paths in marida.list_patches(tmp_path).items()}
    assert splits == {"train": ["16PDC_1"], "val": ["18QYF_0"], "test": ["16PEC_0"]}


def test_count_hits_splits_area_and_false_positives_by_surface():
    ground_truth = count_hits.GroundTruth("scene", 4.0, np.array([[0, 0, 4, 20]]), np.array([[2, 10, 20, 4, -88]]))
    detections = [{"score": 0.9, "box": box} for box in ([0, 2, 4, 20], [30, 0, 40, 4])]
    matches = count_hits.match_detections(detections, ground_truth)
    is_sea = np.tile(np.arange(40) < 30, (20, 1))
    for mask, expected in ((is_sea, [3, 1, 1, 0, 0]), (~is_sea, [1, 0, 0, 1, 1000])):
        selected, selected_matches = count_hits.select_surface(ground_truth, detections, matches, mask)
        assert count_hits.summarize_matches([selected], selected_matches)[:5] == expected


def test_count_hits_counts_duplicate_detection_as_false_positive():
    ground_truth = count_hits.GroundTruth("scene", 1.0, np.array([[0, 0, 4, 20]]), np.array([[2, 10, 20, 4, -88]]))
    detections = [{"score": score, "box": [0, 2, 4, 20], "hull": [2, 11, 18, 4, 89]} for score in (0.9, 0.8)]
    matches = count_hits.match_detections(detections, ground_truth)
    assert count_hits.summarize_matches([ground_truth], matches) == pytest.approx([1, 1, 1, 1, 1000, 2 / 3, 10, 3])
