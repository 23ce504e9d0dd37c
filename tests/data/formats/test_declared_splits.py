"""Tests for the splits and class names that split lists and YOLO configs declare."""

import pytest
from dataset_directories import (
    SPLITS,
    VOC_XML,
    count_ships,
    get_stems_by_split,
    write_images_and_labels,
    write_split_lists,
)
from label_files import YOLO_ROW, write_file

from kcpnet.data import load_dataset
from kcpnet.errors import DatasetError

TRAIN_AND_VAL_STEMS = {"train": ["a", "b"], "val": ["c"]}


@pytest.mark.parametrize(
    ("path_template", "line_template"),
    [
        ("ImageSets/Main/{}.txt", "{}"),
        ("ImageSets/Main/ship_{}.txt", "{}  1"),
        ("ImageSets/{}.TXT", "{}.PNG"),
        ("{}_list.txt", "./JPEGImages/{0}.png ./Annotations/{0}.xml"),
        ("2007_{}.txt", "D:\\ships\\JPEGImages\\{}.jpg"),
    ],
)
def test_split_lists_define_splits(tmp_path, path_template, line_template):
    write_images_and_labels(tmp_path, "JPEGImages/{}.png", "Annotations/{}.xml", VOC_XML)
    write_split_lists(tmp_path, path_template, line_template)
    write_file(tmp_path / "train_log.txt", "epoch 1\n")
    assert get_stems_by_split(load_dataset(tmp_path)) == SPLITS


def test_subset_list_becomes_additional_split(tmp_path):
    write_images_and_labels(tmp_path, "JPEGImages/{}.png", "Annotations/{}.xml", VOC_XML)
    contents = {"train": "a\nb", "trainval": "a\nb\nc", "test": "d", "test_inshore": "d", "tug_val": "a -1"}
    for name, content in contents.items():
        write_file(tmp_path / f"ImageSets/Main/{name}.txt", content)
    write_file(tmp_path / "ImageSets/Segmentation/val.txt", "a")
    dataset = load_dataset(tmp_path)
    assert get_stems_by_split(dataset) == SPLITS
    assert dataset.splits["test_inshore"] == dataset.splits["test"]


@pytest.mark.parametrize(
    ("path_template", "line_template"),
    [
        ("images/autosplit_{}.txt", "./all/{}.png"),
        ("lists/{}.txt", "images/all/{}.png"),
        ("lists/{}.txt", "./../images/all/{}.png"),
        ("{}.txt", "/content/drive/ships/Images/all/{}.PNG"),
        ("{}.txt", "data\\images\\all\\{}.png"),
    ],
)
@pytest.mark.parametrize("is_config_explicit", [False, True])
def test_yolo_image_lists_define_splits(tmp_path, path_template, line_template, is_config_explicit):
    write_images_and_labels(tmp_path, "images/all/{}.png", "labels/all/{}.txt", YOLO_ROW)
    write_split_lists(tmp_path, path_template, line_template)
    split_entries = "".join(f"{split}: {path_template.format(split)}\n" for split in SPLITS)
    config_file = write_file(tmp_path / "ships.yml", split_entries + "nc: 1")
    dataset = load_dataset(config_file if is_config_explicit else tmp_path)
    assert get_stems_by_split(dataset) == SPLITS
    assert count_ships(dataset) == 4


@pytest.mark.parametrize(
    ("config_path", "split_entries"),
    [
        ("set/fold.yaml", "train: one/images\nval: two/images"),
        ("set/configs/fold.yaml", "train: ../one/images\nval: ../two/images"),
        ("code/fold.yaml", "path: ../set\ntrain: one/images\nval: [two/images]"),
        ("code/data/fold.yaml", "path: ../set\ntrain: one/images\nval: two/images"),
        ("code/fold.yaml", "path: ROOT/set\ntrain: one/images\nval: two/images"),
        ("code/fold.yaml", "train: ROOT/set/one/images\nval: ROOT/set/two/images\ntest:"),
    ],
)
def test_explicit_yolo_config_loads_from_any_directory(tmp_path, monkeypatch, config_path, split_entries):
    write_images_and_labels(
        tmp_path, "set/one/images/{}.png", "set/one/labels/{}.txt", YOLO_ROW + "1 0.2 0.2 0.1 0.1", "ab"
    )
    write_images_and_labels(tmp_path, "set/two/images/{}.png", "set/two/labels/{}.txt", YOLO_ROW, "c")
    write_file(tmp_path / "set/data.yaml", "train: two/images\nval: one/images\nnames: [tug, rig]")
    config_file = write_file(tmp_path / config_path, split_entries.replace("ROOT", str(tmp_path)) + "\nnc: 2")
    monkeypatch.chdir(config_file.parent)
    for dataset in map(load_dataset, (config_file, config_file.name)):
        assert get_stems_by_split(dataset) == TRAIN_AND_VAL_STEMS
        assert count_ships(dataset) == 5
        assert dataset.class_names == ["class_0", "class_1"]


def test_missing_split_is_not_resolved_in_working_directory(tmp_path, monkeypatch):
    for directory, stems in {"a/set/train": "ab", "a/set/valid": "c", "test": "d"}.items():
        write_images_and_labels(tmp_path / directory, "images/{}.png", "labels/{}.txt", YOLO_ROW, stems)
    config = "train: ../train/images\nval: ../valid/images\ntest: ../test/images\nnc: 1"
    write_file(tmp_path / "a/set/data.yaml", config)
    monkeypatch.chdir(tmp_path)
    assert get_stems_by_split(load_dataset("a/set")) == TRAIN_AND_VAL_STEMS


def test_darknet_config_selects_splits_and_class_list(tmp_path):
    write_images_and_labels(tmp_path, "obj_train_data/{}.png", "obj_train_data/{}.txt", YOLO_ROW.replace("0", "1", 1))
    write_split_lists(tmp_path, "{}.txt", "data/obj_train_data/{}.png")
    write_file(tmp_path / "coco.names", "person\nbicycle")
    write_file(tmp_path / "vessels.names", "tug\nrig")
    config = "classes = 2\ntrain = data/train.txt\nvalid=data/val.txt\nnames = data/vessels.names"
    config_file = write_file(tmp_path / "obj.data", config)
    for dataset in map(load_dataset, (tmp_path, config_file)):
        assert get_stems_by_split(dataset) == TRAIN_AND_VAL_STEMS
        assert dataset.class_names == ["rig"]
    config_file.unlink()
    with pytest.raises(DatasetError, match=r"coco\.names: .*vessels\.names"):
        load_dataset(tmp_path)


def test_yolo_uses_nearest_class_list(tmp_path):
    for split, class_list in {"train": "tug\nrig", "val": "rig\ntug"}.items():
        write_images_and_labels(tmp_path / split, "{}.png", "{}.txt", YOLO_ROW, "a")
        write_file(tmp_path / split / "classes.txt", class_list)
    assert [sample.classes.tolist() for sample in load_dataset(tmp_path).get_samples("train", "val")] == [[1], [0]]


@pytest.mark.parametrize(
    ("filename", "content", "message"),
    [("classes.txt", "cargo\n\ntug\n", "line 2 is blank"), ("data.yaml", "", "must define")],
)
def test_load_rejects_ambiguous_class_list_and_empty_config(tmp_path, filename, content, message):
    write_images_and_labels(tmp_path, "images/{}.png", "labels/{}.txt", YOLO_ROW)
    write_file(tmp_path / filename, content)
    with pytest.raises(DatasetError, match=f"{filename}: {message}"):
        load_dataset(tmp_path)
