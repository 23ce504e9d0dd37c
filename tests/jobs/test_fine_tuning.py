"""Tests of the defaults of `--init`, and of training on the results of `kcpnet detect`."""

import json
import shutil

import cv2
import numpy as np
import pytest
import rasterio
import shapely
import torch
from tiny import make_sea_image

from kcpnet.checkpoint.initial_weights import build_initial_model
from kcpnet.cli import main
from kcpnet.data.loading import load_dataset
from kcpnet.errors import DatasetError
from kcpnet.imagery.geo.georeference import WGS84
from kcpnet.imagery.geo.polygons import PolygonSet
from kcpnet.imagery.images import open_scene
from kcpnet.imagery.land import open_water_mask
from kcpnet.jobs.request import RunRequest
from kcpnet.jobs.resolve import resolve_training
from kcpnet.model_file import ModelFile
from kcpnet.survey.search_region import compute_search_region

SCENE_SIZE = 200
SHIP_CENTERS = [(40, 40), (50, 150), (150, 50), (160, 160)]
SHORT_RUN_ARGUMENTS = ["SOLVER.MAX_ITER", "2", "INPUT.MOSAIC.SIZE", "96", "DATALOADER.NUM_WORKERS", "0"]


def write_scene(path, gsd=30, band_count=1, ship_length=14):
    """Write a GeoTIFF with a ship at each of `SHIP_CENTERS`."""
    image = make_sea_image(SCENE_SIZE, SCENE_SIZE, SHIP_CENTERS, ship_length)
    path.parent.mkdir(parents=True, exist_ok=True)
    profile = {
        "crs": "EPSG:32633",
        "transform": rasterio.Affine(gsd, 0, 5e5, 0, -gsd, 4e6),
        "photometric": "minisblack",
    }
    with rasterio.open(path, "w", "GTiff", SCENE_SIZE, SCENE_SIZE, band_count, dtype="uint8", **profile) as file:
        file.write(np.stack([image + 10 * band for band in range(band_count)]))
    return path


def to_lonlat(scene_path, points):
    with open_scene(scene_path, [1]) as scene:
        return scene.georeference.to_map(np.array(points, float), WGS84).tolist()


def write_labeled_scenes(directory, prefix, *, scene_count=1, class_name="ship", ship_length=14, **scene_options):
    corners = np.array([[-1, -1], [1, -1], [1, 1], [-1, 1], [-1, -1]]) * [ship_length / 2, ship_length / 3]
    for index in range(scene_count):
        path = write_scene(directory / f"{prefix}_{'abc'[index]}.tif", ship_length=ship_length, **scene_options)
        geometries = [{"type": "Polygon", "coordinates": [to_lonlat(path, corners + xy)]} for xy in SHIP_CENTERS]
        features = [{"type": "Feature", "geometry": each, "properties": {"class": class_name}} for each in geometries]
        path.with_suffix(".geojson").write_text(json.dumps({"type": "FeatureCollection", "features": features}))
    return directory


def resolve_fine_tuning(data, init, *overrides):
    return resolve_training(data, RunRequest.read(None, overrides), init)


@pytest.mark.parametrize("prefix", ["LC08", "unidentified"])
def test_own_sensor_keeps_geometry_and_trains_on_every_scene(tmp_path, prefix):
    run = resolve_fine_tuning(write_labeled_scenes(tmp_path, prefix, scene_count=3), "infrared")
    cfg, initial_cfg = run.cfg, run.weights.cfg
    assert (cfg.INPUT.GSD, cfg.INPUT.SCALE, cfg.INPUT.LONGEST_BOX) == (15, 1, initial_cfg.INPUT.LONGEST_BOX)
    assert cfg.MODEL.ANCHOR_GENERATOR.SIZES == initial_cfg.MODEL.ANCHOR_GENERATOR.SIZES
    assert cfg.SOLVER.FINE_TUNING.FREEZE_BN_STATISTICS
    assert cfg.SOLVER.WARMUP_ITERS < cfg.SOLVER.MAX_ITER < initial_cfg.SOLVER.MAX_ITER
    assert (len(run.dataset.splits["train"]), cfg.DATASETS.TEST) == (3, ())


@pytest.mark.parametrize(
    ("prefix", "gsd", "expected_sensor"), [("LC08", 30, "landsat"), ("S2A", 10, "sentinel2"), ("planet", 3, "")]
)
def test_fine_tuned_model_stores_sensor_of_its_data(tmp_path, prefix, gsd, expected_sensor):
    weights = ModelFile.load("infrared")
    weights.cfg.INPUT["SENSOR"] = "landsat"
    weights.save(tmp_path / "model.safetensors")
    data = write_labeled_scenes(tmp_path / "data", prefix, scene_count=3, gsd=gsd)
    assert expected_sensor == resolve_fine_tuning(data, tmp_path / "model.safetensors").cfg.INPUT.SENSOR


def test_overrides_take_precedence_over_derived_defaults(tmp_path):
    overrides = "SOLVER.BASE_LR 0.5 SOLVER.MAX_ITER 7 INPUT.SCALE 2.0 SOLVER.FINE_TUNING.FREEZE_BN_STATISTICS False"
    cfg = resolve_fine_tuning(write_labeled_scenes(tmp_path, "LC08"), "infrared", *overrides.split()).cfg
    assert (cfg.SOLVER.BASE_LR, cfg.SOLVER.MAX_ITER, cfg.INPUT.SCALE) == (0.5, 7, 2)
    assert not cfg.SOLVER.FINE_TUNING.FREEZE_BN_STATISTICS


@pytest.mark.parametrize(
    ("init", "band_count", "image_format", "bands"),
    [("sentinel2", 3, "RGB", []), ("sentinel2", 5, "BANDS", [1, 2, 3, 4, 5]), ("infrared", 3, "RGB", [])],
)
def test_new_sensor_gets_its_own_bands_scale_and_anchors(tmp_path, init, band_count, image_format, bands):
    write_labeled_scenes(tmp_path, "planet", scene_count=3, gsd=3, band_count=band_count, ship_length=60)
    run = resolve_fine_tuning(tmp_path, init)
    cfg = run.cfg
    assert (round(cfg.INPUT.GSD), cfg.INPUT.SCALE, cfg.INPUT.FORMAT, cfg.INPUT.BANDS) == (3, 0.5, image_format, bands)
    assert cfg.MODEL.ANCHOR_GENERATOR.SIZES[0] == pytest.approx([np.sqrt(30 * 20)] * 3, abs=0.5)
    assert not cfg.SOLVER.FINE_TUNING.FREEZE_BN_STATISTICS
    stem_name = next(name for name in run.weights.state if name.endswith("conv_stem.weight"))
    stem = build_initial_model(cfg, run.weights, run.dataset.class_names).state_dict()[stem_name]
    assert stem.shape[1] == band_count
    torch.testing.assert_close(stem.sum(dim=1), run.weights.state[stem_name].float().sum(dim=1))


@pytest.mark.parametrize(("init", "class_name", "row"), [("ship_types", "TANKER", 3), ("infrared", "vessel", 0)])
def test_class_names_match_as_in_datasets(tmp_path, init, class_name, row):
    run = resolve_fine_tuning(write_labeled_scenes(tmp_path, "x", scene_count=2, class_name=class_name), init)
    key = "roi_heads.box_predictor.cls_score.weight"
    weight = build_initial_model(run.cfg, run.weights, run.dataset.class_names).state_dict()[key]
    assert torch.equal(weight, run.weights.state[key][[row, -1]].float())


def test_user_pixel_std_is_kept_with_derived_mean(scenes):
    cfg = resolve_training(scenes, RunRequest.read(None, ["MODEL.PIXEL_STD", "[7.0]"])).cfg
    assert (cfg.MODEL.PIXEL_STD, len(cfg.MODEL.PIXEL_MEAN)) == ([7], 1)


@pytest.fixture(scope="module")
def detection_directory(tmp_path_factory):
    """A directory with scenes/ and with results/ for an area of interest that covers the left half of the scene."""
    directory = tmp_path_factory.mktemp("detection")
    path = write_scene(directory / "scenes/LC08_a.tif")
    ring = to_lonlat(path, [(-5, -5), (100, -5), (100, 205), (-5, 205), (-5, -5)])
    aoi = f"POLYGON (({', '.join(f'{x} {y}' for x, y in ring)}))"
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.chdir(directory)
        assert main(["detect", "scenes/LC08_a.tif", "--aoi", aoi, "--out", "results"]) == 0
    return directory


@pytest.mark.parametrize("gis_drops_keys", [False, True])
def test_results_label_only_the_searched_area(detection_directory, tmp_path, gis_drops_keys):
    results = shutil.copytree(detection_directory, tmp_path / "moved") / "results"
    if gis_drops_keys:
        features = json.loads((results / "LC08_a.geojson").read_text())["features"]
        (results / "LC08_a.geojson").write_text(json.dumps({"type": "FeatureCollection", "features": features}))
    (chip,) = load_dataset(results).splits["train"]
    assert len(chip.boxes) == 2
    for image in (chip.read(), chip.parent_scene.read()):
        assert image[:, :95].all()
        assert not image[:, 101:].any()


def test_result_without_its_scene_is_rejected(detection_directory, tmp_path):
    with pytest.raises(DatasetError, match=r"its scene scenes/LC08_a\.tif is not a local file"):
        load_dataset(shutil.copytree(detection_directory / "results", tmp_path / "results"))


def test_stray_results_beside_other_labels_are_ignored(detection_directory, tmp_path):
    shutil.copytree(detection_directory / "results", tmp_path / "results")
    samples = load_dataset(write_labeled_scenes(tmp_path, "port")).splits["train"]
    assert [sample.path.name for sample in samples] == ["port_a.tif"]


def test_searched_area_is_intersection_of_aoi_and_water_mask(tmp_path):
    path = write_scene(tmp_path / "scene.tif")
    water = np.ones((SCENE_SIZE, SCENE_SIZE), np.uint8)
    water[50:100, 50:100] = 0
    cv2.imwrite(str(tmp_path / "water.png"), water)
    aoi = PolygonSet.from_geometries("aoi", [shapely.Polygon(to_lonlat(path, [(0, 0), (250, 0), (0, 250)]))])
    with open_scene(path) as scene, open_water_mask(str(tmp_path / "water.png")) as water_mask:
        actual = compute_search_region(scene, [aoi, water_mask])
    expected = shapely.Polygon([(0, 0), (200, 0), (200, 50), (50, 200), (0, 200)]) - shapely.box(50, 50, 100, 100)
    assert expected.buffer(1).contains(actual)
    assert actual.buffer(0.1).contains(expected.buffer(-7))


@pytest.mark.usefixtures("few_rehearsal_scenes")
@pytest.mark.parametrize("has_ships", [True, False])
def test_fine_tuning_on_results_keeps_statistics_and_threshold(detection_directory, tmp_path, has_ships):
    results = shutil.copytree(detection_directory, tmp_path / "data") / "results"
    if not has_ships:
        path = results / "LC08_a.geojson"
        path.write_text(json.dumps(json.loads(path.read_text()) | {"features": []}))
    arguments = ["train", "--data", str(results), *SHORT_RUN_ARGUMENTS, "OUTPUT_DIR", str(tmp_path / "out")]
    assert main([*arguments, "--init", "infrared"]) == 0
    log = (tmp_path / "out/log.txt").read_text()
    assert all(text in log for text in ("| SOLVER.BASE_LR", "| initial ", "| fine-tuned "))
    assert main([*arguments, "SOLVER.MAX_ITER", "3", "--resume"]) == 0
    initial, tuned = ModelFile.load("infrared"), ModelFile.load(tmp_path / "out/model.safetensors")
    assert (tuned.score_threshold, tuned.class_names) == (initial.score_threshold, ["ship"])
    for name in initial.state:
        if "running_" in name:
            torch.testing.assert_close(tuned.state[name], initial.state[name])
