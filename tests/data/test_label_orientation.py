"""Tests of labels for images with an EXIF orientation, in stored or in displayed pixels."""

import numpy as np
import pytest
from label_files import make_bndbox_xml, make_xml_tags, write_file
from PIL import ExifTags, Image, ImageOps

from kcpnet.data import load_dataset
from kcpnet.structures.rotated_boxes import rotated_boxes_to_xyxy

SHIP_BOX = (8, 12, 32, 20)  # In stored pixels. It is inside the image in every orientation.


def find_ship(image):
    rows, columns = np.nonzero(np.asarray(image) > 128)
    return [int(value) for value in (columns.min(), rows.min(), columns.max() + 1, rows.max() + 1)]


def write_photo(path, orientation, size=(80, 60), box=SHIP_BOX, ship_level=255):
    """Return the ship's box and the image size in "stored" and in "displayed" pixels."""
    image, exif = Image.new("L", size, 30), Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    image.paste(ship_level, box)
    image.save(path, exif=exif)
    image.paste(255, box)
    image.info["exif"] = exif.tobytes()
    displayed = ImageOps.exif_transpose(image)
    return {"stored": (box, size), "displayed": (find_ship(displayed), displayed.size)}


def write_label(path, annotation_format, box, size, declared_size):
    x0, y0, x1, y1 = np.divide(box, [*size, *size]) if annotation_format.startswith("yolo") else box
    corners = f"{x0} {y0} {x1} {y0} {x1} {y1} {x0} {y1}"
    if annotation_format == "voc":
        size_xml = make_xml_tags(width=declared_size[0], height=declared_size[1])
        object_xml = f"<object><name>ship</name>{make_bndbox_xml(box)}</object>"
        write_file(path.with_suffix(".xml"), f"<annotation><size>{size_xml}</size>{object_xml}</annotation>")
    elif annotation_format == "dota":
        write_file(path.with_suffix(".txt"), f"{corners} ship 0")
    else:
        write_file(path.with_suffix(".txt"), f"0 {(x0 + x1) / 2} {(y0 + y1) / 2} {x1 - x0} {y1 - y0}")


def load_boxes(directory):
    dataset = load_dataset(directory)
    samples = {sample for split in dataset.splits.values() for sample in split}
    return {sample.path.stem: sample.boxes[0].tolist() for sample in samples}, " ".join(dataset.notes)


@pytest.mark.parametrize("labeled_pixels", ["stored", "displayed"])
@pytest.mark.parametrize("annotation_format", ["voc", "yolo", "dota"])
@pytest.mark.parametrize(("suffix", "size"), [("jpg", (80, 60)), ("png", (70, 70)), ("tif", (80, 60))])
def test_boxes_are_on_ships_in_every_orientation(tmp_path, labeled_pixels, annotation_format, suffix, size):
    expected = {}
    for orientation in range(1, 9):
        path = tmp_path / f"{orientation}.{suffix}"
        labels = write_photo(path, orientation, size)
        write_label(path, annotation_format, *labels[labeled_pixels], declared_size=size)
        expected[path.stem] = labels["displayed"][0]
    boxes, notes = load_boxes(tmp_path)
    assert boxes == expected
    assert ("EXIF" in notes) == (labeled_pixels == "stored")
    assert "ambiguous" not in notes


def test_images_without_contrast_follow_image_that_fits_only_one_way(tmp_path):
    expected = {}
    for stem, box in {"a": SHIP_BOX, "b": (4, 4, 16, 12)}.items():
        labels = write_photo(tmp_path / f"{stem}.jpg", 8, box=box, ship_level=30)
        write_label(tmp_path / f"{stem}.jpg", "voc", *labels["displayed"], declared_size=(80, 60))
        expected[stem] = labels["displayed"][0]
    boxes, notes = load_boxes(tmp_path)
    assert boxes == expected
    assert "ambiguous" not in notes


def test_labels_of_two_tools_are_resolved_per_image(tmp_path):
    expected = {}
    for index in range(40):
        labels = write_photo(tmp_path / f"{index:02}.jpg", 3)
        write_label(tmp_path / f"{index:02}.jpg", "yolo", *labels["stored" if index < 20 else "displayed"], None)
        expected[f"{index:02}"] = labels["displayed"][0]
    assert load_boxes(tmp_path)[0] == expected


@pytest.mark.parametrize(("annotation_format", "assumed_pixels"), [("voc", "stored"), ("yolo", "displayed")])
def test_assumption_without_evidence_is_reported(tmp_path, annotation_format, assumed_pixels):
    labels = write_photo(tmp_path / "a.jpg", 6, ship_level=30)
    write_label(tmp_path / "a.jpg", annotation_format, *labels[assumed_pixels], declared_size=(80, 60))
    boxes, notes = load_boxes(tmp_path)
    assert boxes == {"a": labels["displayed"][0]}
    assert f"ambiguous EXIF orientation; their labels are assumed to be in {assumed_pixels} pixels" in notes


def test_normalized_rotated_box_in_stored_pixels_keeps_its_shape(tmp_path):
    write_photo(tmp_path / "a.jpg", 6, box=(8, 8, 28, 28))
    corners = np.array([[12, 8], [28, 24], [24, 28], [8, 12]]) / [80, 60]
    write_file(tmp_path / "a.txt", " ".join(map(str, [0, *corners.ravel()])))
    (sample,) = load_dataset(tmp_path).get_samples("train")
    np.testing.assert_allclose(sample.rotated_boxes[0, 2:4], np.array([16, 4]) * 2**0.5, atol=0.01)
    np.testing.assert_allclose(rotated_boxes_to_xyxy(sample.rotated_boxes), [find_ship(sample.read())], atol=0.01)
