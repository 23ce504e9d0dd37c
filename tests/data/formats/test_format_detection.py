"""Tests for the format registry, for automatic format detection, and for pairing label files with images."""

import shutil

import pytest
from dataset_directories import VOC_XML, count_ships, get_stems_by_split, write_images_and_labels
from label_files import (
    ROTATED_LABEL_FILES,
    YOLO_ROW,
    make_bndbox_xml,
    make_coco_json,
    make_voc_xml,
    write_file,
    write_image,
)
from PIL import Image

from kcpnet.cli import main
from kcpnet.data import load_dataset
from kcpnet.data.formats.labels import ImageRecord, ObjectLabel, ParsedDataset
from kcpnet.data.formats.registry import ANNOTATION_FORMATS, AnnotationFormat, parse_format_option
from kcpnet.errors import ConfigError, DatasetError

IMAGE_FILENAMES = [f"{stem}.png" for stem in "abcd"]
# Each function writes the same boxes.
LABEL_WRITERS = {
    "voc": lambda root: write_images_and_labels(root, "images/{}.png", "xml/{}.xml", VOC_XML),
    "yolo": lambda root: write_images_and_labels(root, "images/{}.png", "labels/{}.txt", YOLO_ROW),
    "coco": lambda root: write_file(root / "labels.json", make_coco_json(IMAGE_FILENAMES, bbox=[48, 40.5, 24, 9])),
}
UNRELATED_FILES = {
    "sample.json": make_coco_json(["a.png"], "unrelated"),
    "elsewhere.json": make_coco_json(["z.png"], "unrelated"),
    "backup/labels.json": make_coco_json(IMAGE_FILENAMES, "unrelated"),
    "labels (old).json": make_coco_json(["b.png"], "unrelated"),
    "xml_old/a.xml": make_voc_xml(make_bndbox_xml([1, 1, 9, 9]), name="unrelated"),
    "labels - Copy/a.txt": "3 0.1 0.1 0.1 0.1",
    "runs/detect/labels/a.txt": "3 0.1 0.1 0.1 0.1 0.9",
    "results.json": [{"image_id": 1, "bbox": [1, 1, 2, 2]}],
    "metrics.json": '{"loss": 1}\n{"loss": 2}',
    "area.geojson": {"type": "FeatureCollection", "features": []},
    "yolov5s.yaml": "nc: 80\nbackbone: []",
    "pom.xml": "<project/>",
}


def test_one_registry_entry_adds_format(tmp_path, monkeypatch):
    def read_custom_format(inputs):
        label = ObjectLabel(inputs.option or "ship", (1, 1, 9, 9))
        (label_file,) = inputs.file_index.get_files(".custom")
        return ParsedDataset([ImageRecord(path, label_file, labels=[label]) for path in inputs.file_index.images])

    entry = AnnotationFormat("A custom format", read_custom_format, option="CLASS", aliases=("other",))
    monkeypatch.setitem(ANNOTATION_FORMATS, "custom", entry)
    write_images_and_labels(tmp_path, "{}.png", "labels.custom", "")
    assert count_ships(load_dataset(tmp_path)) == 4
    assert load_dataset(tmp_path, annotation_format="other:tug").class_names == ["tug"]
    with pytest.raises(DatasetError, match="A custom format"):
        load_dataset(tmp_path, annotation_format="voc")
    with pytest.raises(ConfigError, match="custom:CLASS"):
        parse_format_option("unknown")


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("", ("auto", "")),
        ("Darknet", ("yolo", "")),
        ("hrsc2016:types", ("hrsc", "types")),
        ("geojson:Kind", ("geojson", "Kind")),
    ],
)
def test_parse_format_option_resolves_aliases_and_options(value, expected):
    assert parse_format_option(value) == expected


@pytest.mark.parametrize("value", ["unknown", "coco:train", "hrsc:other", "auto:train"])
def test_parse_format_option_rejects_invalid_value(value):
    with pytest.raises(ConfigError, match=f"--format must be .*'{value}'"):
        parse_format_option(value)


@pytest.mark.parametrize("annotation_format", LABEL_WRITERS)
def test_unrelated_files_do_not_affect_dataset(tmp_path, annotation_format):
    for filename in IMAGE_FILENAMES:
        write_image(tmp_path / "images" / filename)
    LABEL_WRITERS[annotation_format](tmp_path)
    expected_stems = get_stems_by_split(load_dataset(tmp_path))

    assert main(["data", str(tmp_path), "--out", str(tmp_path / "out")]) == 0
    assert Image.open(tmp_path / "out/samples.png").width > 1000
    shutil.copytree(tmp_path / "images", tmp_path / "backup/images")
    for mask_path in ("masks/z.png", "images/a_mask.png"):
        write_image(tmp_path / mask_path)
    for path, content in UNRELATED_FILES.items():
        write_file(tmp_path / path, content)

    dataset = load_dataset(tmp_path)
    assert get_stems_by_split(dataset) == expected_stems
    assert dataset.class_names == ["ship"]
    assert count_ships(dataset) == 4


def test_conflicting_formats_require_format_option(tmp_path, capsys):
    for write_labels in LABEL_WRITERS.values():
        write_labels(tmp_path)
    assert "agree" in " ".join(load_dataset(tmp_path).notes)

    write_file(tmp_path / "labels/b.txt", YOLO_ROW + "0 0.2 0.2 0.1 0.1")
    with pytest.raises(DatasetError, match=r"(?s)a\.xml.*a\.txt.*--format voc or --format coco or --format yolo"):
        load_dataset(tmp_path)
    assert count_ships(load_dataset(tmp_path, annotation_format="VOC")) == 4
    assert count_ships(load_dataset(tmp_path, annotation_format="yolo")) == 5
    assert main(["data", str(tmp_path), "--format", "dota"]) != 0
    assert "no dota labels" in capsys.readouterr().err


def test_image_labeled_in_second_format_is_not_used_as_negative(tmp_path):
    write_images_and_labels(tmp_path, "{}.png", "{}.xml", VOC_XML, "abcde")
    write_images_and_labels(tmp_path, "{}.png", "{}.txt", YOLO_ROW, "f")
    with pytest.raises(DatasetError, match="several annotation formats"):
        load_dataset(tmp_path)


def test_unknown_format_error_lists_files_and_supported_formats(tmp_path):
    write_images_and_labels(tmp_path, "{}.png", "{}.mat", "?")
    with pytest.raises(DatasetError, match=r"(?s)4 \.mat, such as a\.mat.*DOTA.*Airbus"):
        load_dataset(tmp_path)


@pytest.mark.parametrize("variant", ["VOC: FAIR1M", "LabelMe polygon", "DOTA with commas"])
def test_label_file_outside_standard_directory_is_parsed(tmp_path, variant):
    filename, content = ROTATED_LABEL_FILES[variant]
    suffix = filename.removeprefix("a")
    write_images_and_labels(tmp_path, "images/{}.png", "annotations/{}" + suffix, content)
    write_images_and_labels(tmp_path, "extra/{}.png", "extra/{}" + suffix, content, "e")
    assert count_ships(load_dataset(tmp_path)) == 5
    write_file(tmp_path / f"extra/e{suffix}", "invalid content")
    with pytest.raises(DatasetError, match=r"extra/e\."):
        load_dataset(tmp_path)


def test_labelme_falls_back_to_image_path(tmp_path):
    write_image(tmp_path / "photos/old.png")
    write_file(tmp_path / "labels/first.json", ROTATED_LABEL_FILES["LabelMe polygon"][1])
    assert count_ships(load_dataset(tmp_path)) == 1


def test_load_rejects_misnamed_yolo_label_files(tmp_path):
    write_images_and_labels(tmp_path, "images/{}.png", "labels/{}.txt", YOLO_ROW, "a")
    write_images_and_labels(tmp_path, "images/{}.png", "labels/{}_boxes.txt", YOLO_ROW, "bcd")
    with pytest.raises(DatasetError, match=r"b_boxes\.txt: no images match"):
        load_dataset(tmp_path)
