"""Tests for the directory structures of public datasets, which often contain images or labels more than once."""

import pytest
from dataset_directories import (
    SPLITS,
    VOC_XML,
    count_ships,
    get_stems_by_split,
    write_images_and_labels,
    write_split_lists,
)
from label_files import (
    MASK_LABEL_FILES,
    ROTATED_LABEL_FILES,
    make_bndbox_xml,
    make_coco_json,
    make_voc_xml,
    make_xml_tags,
    write_file,
    write_image,
)

from kcpnet.data import load_dataset
from kcpnet.errors import DatasetError

DOTA_TEXT = ROTATED_LABEL_FILES["DOTA"][1]


def test_dior_defaults_to_rotated_boxes(tmp_path):
    contents = {"Horizontal": VOC_XML, "Oriented": ROTATED_LABEL_FILES["VOC: DIOR-R"][1]}
    for box_type, content in contents.items():
        label_template = f"Annotations/{box_type} Bounding Boxes/{{}}.xml"
        write_images_and_labels(tmp_path, "JPEGImages-trainval/{}.png", label_template, content)
    assert load_dataset(tmp_path).has_rotated_boxes
    assert not load_dataset(tmp_path, annotation_format="voc:horizontal bounding boxes").has_rotated_boxes
    with pytest.raises(DatasetError, match="directory named 'level'"):
        load_dataset(tmp_path, annotation_format="voc:level")


def test_dota_ignores_meta_and_hbb_directories_and_requires_one_version(tmp_path):
    contents = {"v1.5": DOTA_TEXT, "v1.5_hbb": "9 10 40 10 40 22 9 22 ship 0", "meta": "imagesource:GF\ngsd:0.8"}
    for directory, content in contents.items():
        write_images_and_labels(tmp_path, "train/images/{}.png", f"train/{directory}/{{}}.txt", content)
    dataset = load_dataset(tmp_path)
    assert dataset.has_rotated_boxes
    assert count_ships(dataset) == 4

    write_images_and_labels(tmp_path, "train/images/{}.png", "train/v2.0/{}.txt", DOTA_TEXT + "1 1 9 2 9 5 1 4 ship 0")
    with pytest.raises(DatasetError, match=r"v2\.0/a\.txt: .*v1\.5/a\.txt .*--format dota:DIRECTORY"):
        load_dataset(tmp_path)
    assert count_ships(load_dataset(tmp_path, annotation_format="dota:v2.0")) == 8


def test_ls_ssdd_loads_listed_chips_instead_of_whole_scenes(tmp_path):
    write_images_and_labels(tmp_path, "JPEGImages/{}.png", "Annotations/{}.xml", VOC_XML, "xyz")
    write_images_and_labels(tmp_path, "JPEGImages_sub/{}.png", "Annotations_sub/{}.xml", VOC_XML)
    write_split_lists(tmp_path, "ImageSets/Main/{}.txt", "{}")
    dataset = load_dataset(tmp_path)
    assert get_stems_by_split(dataset) == SPLITS
    assert count_ships(dataset) == 4


def test_ssdd_rejects_identical_images_with_different_labels(tmp_path):
    stems = [f"{index:06}" for index in range(20)]
    for directory, content in {"BBox": VOC_XML, "RBox": ROTATED_LABEL_FILES["VOC: SSDD corners"][1]}.items():
        write_images_and_labels(tmp_path / directory, "JPEGImages/{}.png", "Annotations/{}.xml", content, stems)
    with pytest.raises(DatasetError, match=r"BBox/.* and .*RBox/.* two sets of labels"):
        load_dataset(tmp_path)
    for stem in stems:  # Different images with the same names are valid, as in the parts of FAIR1M.
        write_image(tmp_path / f"RBox/JPEGImages/{stem}.png", level=90)
    assert count_ships(load_dataset(tmp_path)) == 40


def test_hrsid_uses_split_files_instead_of_their_union(tmp_path):
    for stem in "abcd":
        write_image(tmp_path / f"images/{stem}.png")
    write_image(tmp_path / "inshore_offshore/inshore_images/d.png")
    stems_by_file = {
        "annotations/train2017.json": "abc",
        "annotations/test2017.json": "d",
        "annotations/train_test2017.json": "abcd",
        "inshore_offshore/inshore.json": "d",
    }
    for path, stems in stems_by_file.items():
        write_file(tmp_path / path, make_coco_json([f"{stem}.png" for stem in stems]))
    dataset = load_dataset(tmp_path)
    assert [sample.path for sample in dataset.splits["test"]] == [tmp_path / "images/d.png"]
    assert sorted(sample.path.stem for sample in dataset.get_samples("trainval")) == ["a", "b", "c"]
    assert count_ships(dataset) == 4
    assert len(load_dataset(tmp_path / "annotations/train_test2017.json").splits["train"]) == 2


def test_hrsc2016_loads_each_annotated_image_once(tmp_path):
    content = ROTATED_LABEL_FILES["HRSC2016"][1]
    for directory, stems in {"FullDataSet": "abcd", "Train": "abc", "Test": "d"}.items():
        write_images_and_labels(tmp_path / directory, "AllImages/{}.bmp", "Annotations/{}.xml", content, stems)
    unannotated_xml = make_xml_tags(HRSC_Image=make_xml_tags(Annotated=0))
    write_images_and_labels(tmp_path / "FullDataSet", "AllImages/{}.bmp", "Annotations/{}.xml", unannotated_xml, "e")
    write_image(tmp_path / "FullDataSet/Segmentations/a.png")
    write_file(tmp_path / "FullDataSet/sysdata.xml", "<HRSC_SysData/>")
    write_split_lists(tmp_path, "ImageSets/{}.txt", "{}")
    write_file(tmp_path / "ImageSets/trainval.txt", "a\nb\nc")
    dataset = load_dataset(tmp_path)
    assert get_stems_by_split(dataset) == SPLITS
    assert count_ships(dataset) == 4
    assert len(dataset.get_samples("train", "val", "trainval")) == 3
    assert load_dataset(tmp_path, annotation_format="hrsc:types").class_names == ["100000007"]


def test_dota_ignores_unlabeled_test_split(tmp_path):
    write_images_and_labels(tmp_path, "train/images/{}.png", "train/labelTxt/{}.txt", DOTA_TEXT, "ab")
    write_images_and_labels(tmp_path, "val/images/{}.png", "val/labelTxt/{}.txt", DOTA_TEXT, "c")
    write_file(tmp_path / "data.yaml", "train: train/images\nval: val/images\nnames: [ship]")
    write_image(tmp_path / "test/images/d.png")
    assert get_stems_by_split(load_dataset(tmp_path)) == {"train": ["a", "b"], "val": ["c"]}


def test_airbus_ignores_sample_submission_and_missing_images(tmp_path):
    for path in ("test_v2/d.png", "train_v2/a.png", "train_v2/#b.png"):
        write_image(tmp_path / path)
    content = MASK_LABEL_FILES["Airbus"][1] + "#b.png,\nmissing.png,1 2\n"
    write_file(tmp_path / "train_ship_segmentations_v2.csv", content)
    write_file(tmp_path / "sample_submission_v2.csv", "ImageId,EncodedPixels\nd.png,1 2\n")
    dataset = load_dataset(tmp_path)
    assert "test" not in dataset.splits
    assert len(dataset.get_samples("trainval")) == 2
    assert count_ships(dataset) == 1


def test_coco_subset_becomes_split_and_predictions_are_ignored(tmp_path):
    for name, stems in {"train": "ab", "train_more": "e", "test": "cd", "test_inshore": "d"}.items():
        filenames = [write_image(tmp_path / f"images/{stem}.png").name for stem in stems]
        write_file(tmp_path / f"annotations/{name}.json", make_coco_json(filenames))
    write_file(tmp_path / "test_predictions.json", make_coco_json(["c.png"], "boat", bbox=[1, 1, 5, 5], score=0.3))
    dataset = load_dataset(tmp_path)
    split_sizes = {split: len(dataset.splits[split]) for split in ("trainval", "test", "test_inshore")}
    assert split_sizes == {"trainval": 3, "test": 2, "test_inshore": 1}
    assert dataset.class_names == ["ship"]


def test_backup_copy_of_label_file_is_ignored(tmp_path):
    write_images_and_labels(tmp_path, "images/{}.png", "Annotations/{}.xml", VOC_XML)
    write_file(tmp_path / "Annotations/a - Copy.xml", make_voc_xml(make_bndbox_xml([1, 1, 9, 9]), name="boat"))
    dataset = load_dataset(tmp_path)
    assert dataset.class_names == ["ship"]
    assert "1 label files are backups" in " ".join(dataset.notes)
