"""Tests of the readers of real radar data, of the chip scene generator, and of the radar tools."""

import runpy
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
import rasterio
from conftest import ROOT

from kcpnet.data.synthesis import radar_chips, radar_sources
from kcpnet.data.synthesis.coco_io import generate_sample, read_split
from kcpnet.errors import DatasetError

radar_sets = SimpleNamespace(**runpy.run_path(str(ROOT / "tools/radar_sets.py")))
radar_check = SimpleNamespace(**runpy.run_path(str(ROOT / "tools/radar_check.py")))

PRODUCT_PREFIX = "S1B_IW_SLC__1SDV_20210408T034434_20210408T034455_026370_0325D7_"


def write_dssdd_chip(root, stem, source_name):
    """Write a chip with one ship in both annotations, and one that has only an axis-aligned box."""
    rotated = "<robndbox><cx>30</cx><cy>20</cy><w>8</w><h>23</h><angle>0.5236</angle></robndbox>"
    axis_aligned = "".join(
        f"<bndbox><xmin>{x0}</xmin><ymin>{y0}</ymin><xmax>{x1}</xmax><ymax>{y1}</ymax></bndbox>"
        for x0, y0, x1, y1 in [(21, 8, 39, 32), (50, 50, 60, 60)]
    )
    for name, objects in (("RotatableBox", rotated), ("HorizontalBox", axis_aligned)):
        path = root / f"annotations/{name}/train/{stem}.xml"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"<annotation><filename>{source_name}</filename>{objects}</annotation>")
    (root / "originalTIF/train").mkdir(parents=True, exist_ok=True)
    power = np.random.default_rng(0).gamma(20, 1 / 20, (4, 80, 80)) * np.reshape([0.0025, 0, 0, 0.0625], (4, 1, 1))
    transform = rasterio.Affine.scale(2)
    with rasterio.open(
        root / f"originalTIF/train/{stem}.tif", "w", "GTiff", 80, 80, 4, None, transform, "float32"
    ) as file:
        file.write(power)


def make_chip(row_slice=slice(0), column_slice=slice(0)):
    chip = np.ones((30, 30), np.float32)
    chip[row_slice, column_slice] = 12
    return chip


def test_dssdd_is_split_by_scene_and_omits_chips_without_a_scene(tmp_path):
    for stem, source_name in {
        "a": f"{PRODUCT_PREFIX}A36C_5_3",
        "b": f"{PRODUCT_PREFIX}15D3_5_3",
        "c": "000054",
    }.items():
        write_dssdd_chip(tmp_path, stem, source_name)
    paths = [radar_sources.list_dssdd_annotations(tmp_path, split) for split in ("train", "val", "test")]
    assert [[path.stem for path in split_paths] for split_paths in paths] == [["a"], [], ["b"]]


def test_dssdd_set_has_detection_radiometry_and_trimmed_boxes(tmp_path):
    for stem in "ab":
        write_dssdd_chip(tmp_path, stem, f"{PRODUCT_PREFIX}A36C_5_3")
    for split in ("train", "val"):
        (tmp_path / "land" / split).mkdir(parents=True)
        power = np.random.default_rng(0).gamma(4, 0.01, (64, 64))
        radar_sources.write_geotiff(tmp_path / f"land/{split}/field.tif", {"VH": power, "VV": power}, 10)
    radar_sets.extract_sources(SimpleNamespace(dssdd=tmp_path, land=tmp_path / "land", out=tmp_path / "sources"))
    radar_sets.build_dssdd(SimpleNamespace(sources=tmp_path / "sources", out=tmp_path / "set"))
    samples = read_split(tmp_path / "set/train")
    levels = {name: sample.image.mean() for name, sample in samples.items()}
    assert levels == pytest.approx({"a_VH": 25.5, "b_VH": 25.5, "b_VV": 51}, abs=1)
    sample = samples["b_VV"]
    assert sample.image.shape == (112, 112)
    np.testing.assert_allclose(sample.rotated_boxes, [[42, 28, 26.32, 26.32 / 6.3, 60], [np.nan] * 5], atol=0.05)
    np.testing.assert_allclose(sample.boxes[1], [70, 70, 84, 84])


def test_chips_are_split_by_location_and_normalized_by_median(tmp_path):
    for name in ("windmills", "boats", "ocean", "land"):
        (tmp_path / name).mkdir()
        for stem, level in (("2_8-51_65", 20), ("6_8-53_95", 10)):
            image = (make_chip(slice(14, 17), slice(8, 22)) * level).astype(np.uint8)
            image[0, 0] = 0 if level == 10 else level
            cv2.imwrite(str(tmp_path / name / f"{stem}.png"), image)
    (train_chip,), (test_chip,) = (radar_chips.read_chips(tmp_path, split).turbines for split in ("train", "test"))
    assert (train_chip.min(), train_chip.max(), test_chip.min(), test_chip.max()) == (1, 12, 0, 12)
    with pytest.raises(DatasetError, match="windmills has no PNG chips in the val split"):
        radar_chips.read_chips(tmp_path, "val")


def test_chip_scenes_label_boats_on_their_echoes_and_leave_turbines_unlabeled(monkeypatch):
    monkeypatch.setattr(radar_chips, "sample_offshore_ships", lambda *_: [])
    turbine, boat = make_chip(slice(10, 20), slice(13, 16)), make_chip(slice(6, 9), slice(5, 21))
    generator = radar_chips.ChipSceneGenerator(radar_chips.Chips([turbine], [boat], [make_chip()], [make_chip()]))
    boat_count = unlabeled_echo_count = 0
    for index in range(8):
        scene = generate_sample(generator, 0, index)
        is_echo = scene.image > min(6 * np.median(scene.image), 254)
        for (x, y, length, _, angle), box in zip(scene.rotated_boxes, scene.boxes.round().astype(int), strict=True):
            assert scene.image[int(y), int(x)] > 2.5 * np.median(scene.image)
            assert 12 < length < 18
            assert abs(angle) < 35
            is_echo[box[1] : box[3], box[0] : box[2]] = False
        boat_count += len(scene.boxes)
        unlabeled_echo_count += cv2.connectedComponents(is_echo.view(np.uint8))[0] - 1
    assert boat_count >= 10
    assert unlabeled_echo_count >= boat_count


def test_radar_check_counts_a_duplicate_as_a_false_positive():
    case = radar_check.Case(None, np.array([[0, 0, 10, 10], [50, 50, 60, 60]]))
    group = radar_check.Group([case], [np.array([[0, 0, 9, 9, 0.9], [1, 1, 9, 9, 0.8], [50, 50, 60, 60, 0.2]])])
    assert group.count_matches(0.5) == (2, 1, 1)
    assert group.count_matches(0.1) == (2, 2, 1)
    assert radar_check.select_threshold({"ships": group}) == 0.1


def test_radar_check_fusion_averages_the_scores_of_both_polarizations():
    vh_rows = np.array([[0, 0, 9, 9, 0.9], [20, 20, 29, 29, 0.6]])
    vv_rows = np.array([[40, 40, 49, 49, 0.4], [1, 1, 9, 9, 0.7]])
    np.testing.assert_allclose(radar_check.fuse_detections(vh_rows, vv_rows)[:, 4], [0.8, 0.3, 0.2])
