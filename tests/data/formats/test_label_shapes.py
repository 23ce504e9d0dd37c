"""Tests for parsing and validating boxes, polygons and masks in each annotation format."""

import json

import cv2
import numpy as np
import pytest
from label_files import (
    BOUNDING_BOX,
    CORNERS,
    FLAT_CORNERS,
    IMAGE_HEIGHT,
    IMAGE_WIDTH,
    MASK_LABEL_FILES,
    ROTATED_BOX,
    ROTATED_LABEL_FILES,
    VOC_SHAPES,
    YOLO_ROW,
    make_attribute_xml,
    make_bndbox_xml,
    make_coco_json,
    make_labelme_json,
    make_mask,
    make_voc_xml,
    make_xml_tags,
    write_file,
    write_image,
)
from PIL import ExifTags, Image
from pycocotools import mask as coco_mask

from kcpnet.data import load_dataset
from kcpnet.data.audit.summary import plot_statistics
from kcpnet.data.formats.coco import parse_coco_annotation
from kcpnet.errors import DatasetError
from kcpnet.structures.rotated_boxes import fit_rotated_box

BOX = [10, 10, 30, 20]
BOX_XML = make_bndbox_xml(BOX)
BOX_XYWH = [10, 10, 20, 10]
BOX_LABELME_SHAPE = {"shape_type": "rectangle", "points": [[10, 10], [30, 20]]}


def load_label_file(directory, filename, content):
    """Write a.png and one label file, and return the loaded dataset and its only sample."""
    write_image(directory / "a.png")
    write_file(directory / filename, content)
    dataset = load_dataset(directory)
    return dataset, dataset.get_samples("train")[0]


@pytest.mark.parametrize("variant", ROTATED_LABEL_FILES)
def test_all_formats_load_identical_rotated_box(tmp_path, variant):
    dataset, sample = load_label_file(tmp_path, *ROTATED_LABEL_FILES[variant])
    assert dataset.class_names == ["ship"]
    assert sample.rotated_boxes.dtype == np.float32
    np.testing.assert_allclose(sample.rotated_boxes, [ROTATED_BOX], atol=0.01)
    np.testing.assert_allclose(sample.boxes, [BOUNDING_BOX], atol=0.01)


@pytest.mark.parametrize("variant", MASK_LABEL_FILES)
def test_mask_yields_box_and_rotated_box(tmp_path, variant):
    _, sample = load_label_file(tmp_path, *MASK_LABEL_FILES[variant])
    x, y, width, height = cv2.boundingRect(make_mask())
    assert sample.boxes.tolist() == [[x, y, x + width, y + height]]
    np.testing.assert_allclose(sample.rotated_boxes, [ROTATED_BOX], atol=1.4)  # The diagonal of a pixel.


def test_compressed_rle_matches_convex_hull_of_mask():
    rng = np.random.default_rng(0)
    for _ in range(100):
        mask = rng.random(rng.integers(2, 40, 2)) < rng.choice([0.05, 0.5, 0.97, 1])
        mask[0, 1] = True
        rle = coco_mask.encode(np.asfortranarray(mask, np.uint8))
        polygon = parse_coco_annotation({"segmentation": rle}, "ship").polygon
        pixel_corners = (np.argwhere(mask)[:, None, ::-1] + [[0, 0], [0, 1], [1, 0], [1, 1]]).reshape(-1, 2)
        expected_polygon = cv2.convexHull(pixel_corners.astype(np.float32))[:, 0]
        assert set(map(tuple, polygon)) == set(map(tuple, expected_polygon))


@pytest.mark.parametrize(
    ("filename", "content"),
    [
        ("x.json", make_coco_json(bbox=[45, 25, 50, 30], segmentation=[FLAT_CORNERS])),
        ("a.xml", make_voc_xml(make_bndbox_xml([45, 25, 95, 55]) + VOC_SHAPES["roLabelImg"])),
    ],
    ids=["COCO", "VOC"],
)
def test_explicit_box_and_rotated_box_are_both_preserved(tmp_path, filename, content):
    _, sample = load_label_file(tmp_path, filename, content)
    assert sample.boxes.tolist() == [[45, 25, 95, 55]]
    np.testing.assert_allclose(sample.rotated_boxes, [ROTATED_BOX], atol=0.01)


def test_axis_aligned_polygon_is_rotated_box_only_if_dataset_has_rotated_polygons(tmp_path):
    shapes = [
        {"points": [[5, 5], [25, 5], [25, 9], [5, 9]]},
        {"shape_type": "rectangle", "points": [[9, 80], [1, 70]]},
    ]
    _, sample = load_label_file(tmp_path, "a.json", make_labelme_json(*shapes))
    assert np.isnan(sample.rotated_boxes).all()
    _, sample = load_label_file(tmp_path, "a.json", make_labelme_json(*shapes, {"points": CORNERS.tolist()}))
    assert sample.boxes[0].tolist() == [1, 70, 9, 80]
    np.testing.assert_allclose(sample.rotated_boxes, [[np.nan] * 5, [15, 7, 20, 4, 0], ROTATED_BOX], atol=0.01)


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
def test_exif_orientation_is_applied_to_rotated_boxes(tmp_path, orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    content = make_labelme_json({"points": CORNERS.tolist()}) | {"imageWidth": IMAGE_WIDTH, "imageHeight": IMAGE_HEIGHT}
    for stem in (
        "train_a",
        "train_b",
    ):  # The first image is decoded on loading. Of the second, only the header is read.
        Image.fromarray(make_mask() * 255).save(tmp_path / f"{stem}.jpg", exif=exif, quality=100)
        write_file(tmp_path / f"{stem}.json", content)
    for sample in load_dataset(tmp_path).get_samples("trainval"):
        image = sample.read()
        assert image.shape == (sample.height, sample.width) == (IMAGE_WIDTH, IMAGE_HEIGHT)
        expected_box = fit_rotated_box(np.argwhere(image > 128)[:, ::-1] + 0.5)
        np.testing.assert_allclose(sample.rotated_boxes, [expected_box], atol=0.6)


def test_coco_crowds_areas_and_ids_are_preserved(tmp_path):
    content = make_coco_json(bbox=BOX_XYWH, area=150)
    content["annotations"].append({"image_id": 100, "category_id": 7, "bbox": [50, 50, 30, 20], "iscrowd": 1})
    dataset, _ = load_label_file(tmp_path, "x.json", content)
    dataset = dataset.with_classes(["barge", "Ship"])
    (sample,) = dataset.get_samples("train")
    assert dataset.category_ids == {"Ship": 7}
    assert sample.image_id == 100
    assert sample.annotations.areas.tolist() == [150]
    assert sample.crowds.boxes.tolist() == [[50, 50, 80, 70]]
    assert sample.crowds.classes.tolist() == [1]


@pytest.mark.parametrize(
    ("keypoint_shape", "keypoints"), [("[2, 2]", "0.78 0.78 0.82 0.82"), ("[2, 3]", "0.78 0.78 2 0 0 0")]
)
def test_yolo_pose_requires_kpt_shape(tmp_path, keypoint_shape, keypoints):
    with pytest.raises(DatasetError, match=r"a\.txt: line 1 .*kpt_shape"):
        load_label_file(tmp_path, "a.txt", f"0 0.8 0.8 0.1 0.1 {keypoints}")
    _, sample = load_label_file(tmp_path, "data.yaml", f"names: [ship]\nkpt_shape: {keypoint_shape}")
    assert sample.boxes.tolist() == [[90, 67.5, 102, 76.5]]
    assert np.isnan(sample.rotated_boxes).all()


def test_small_yolo_polygon_is_not_classified_as_pose(tmp_path):
    centers = np.random.default_rng(0).uniform(0.05, 0.95, (40, 2))
    for index, center in enumerate(centers):
        corners = center + (CORNERS - CORNERS.mean(axis=0)) / 800
        _, sample = load_label_file(tmp_path / str(index), "a.txt", "0 " + " ".join(map(str, corners.ravel())))
        assert sample.rotated_boxes is not None


@pytest.mark.parametrize(
    ("extra_box", "expected_extra_boxes", "note"),
    [
        (BOX, [], "1 duplicate labels"),
        ([50, 50, 50, 50], [], "1 boxes have no width"),
        ([50, 50, 51, 51], [[50, 50, 51, 51]], ""),
        ([110, 85, 130, 95], [[110, 85, 120, 90]], "1 boxes are clipped"),
        ([118, 5, 140, 15], [], "1 boxes lie wholly or mostly outside"),
        ([130, 5, 140, 15], [], "1 boxes lie wholly or mostly outside"),
    ],
)
def test_dropped_and_clipped_boxes_are_counted(tmp_path, extra_box, expected_extra_boxes, note):
    dataset, sample = load_label_file(tmp_path, "a.xml", make_voc_xml(BOX_XML, make_bndbox_xml(extra_box)))
    assert sample.boxes.tolist() == [BOX, *expected_extra_boxes]
    assert note in " ".join(dataset.notes)


def test_plot_statistics_accepts_boxes_of_equal_size(tmp_path):
    shapes = [make_bndbox_xml([x, 10, x + 20.4, 18]) for x in (9.8, 39.8, 99.3)]
    dataset, _ = load_label_file(tmp_path, "a.xml", make_voc_xml(*shapes))
    assert plot_statistics(dataset, tmp_path / "statistics.png").exists()


def test_class_names_are_merged_ignoring_case_and_whitespace(tmp_path):
    class_names = ["Tug", "TUG", "Tug\u200b\xa0", "barge"]
    shapes = [{"label": name, "points": (CORNERS + offset).tolist()} for offset, name in enumerate(class_names)]
    dataset, sample = load_label_file(tmp_path, "a.json", make_labelme_json(*shapes))
    assert dataset.class_names == ["Tug", "barge"]
    assert sample.classes.tolist() == [0, 0, 0, 1]


@pytest.mark.parametrize(
    ("filename", "content", "message"),
    [
        ("a.xml", make_voc_xml(make_bndbox_xml([500, 500, 520, 510])), "outside"),
        ("a.xml", make_voc_xml(make_bndbox_xml([0.1, 0.1, 0.3, 0.2])), "fractions"),
        ("a.xml", make_voc_xml(make_bndbox_xml([1, 1, 9, 9]) + make_bndbox_xml([20, 20, 30, 30])), "two shapes"),
        ("a.xml", make_voc_xml(BOX_XML + make_xml_tags(angle=30)), "direction of <angle>"),
        ("a.xml", make_voc_xml(BOX_XML.replace("<bndbox>", '<bndbox rotation="30">')), "direction of <rotation>"),
        ("a.xml", make_voc_xml(make_xml_tags(robndbox=make_xml_tags(cx=50, cy=50, w=20, h=5, angle=30))), "radians"),
        ("a.txt", YOLO_ROW + "0 40 30 9 9", "not pixels"),
        ("a.txt", "0 0.5 0.5 0.2 0.1 0.9", "score or angle"),
        ("a.txt", "0 0,5 0,5 0,2 0,1", "line 1"),
        ("a.txt", "0 0.5 0.5 0.2 0.1 0 0 0 0 0 0", "kpt_shape"),
        ("a.txt", "1 1 9 1 9 5 1 5 ship 0\n1 1 9 1 9 5 ship 0", "line 2"),
        ("a.json", make_labelme_json({"shape_type": "point", "points": [[5, 5]]}), "point"),
        ("x.json", make_coco_json(bbox=[50, 50, 20, 5, 30]), "bbox"),
        ("x.json", make_coco_json(bbox=[1, 1, 5, 5], segmentation=[FLAT_CORNERS]), "does not match its polygon"),
        ("x.json", make_coco_json(bbox=[50, 50, 20, 5], angle=30), "direction of 'angle'"),
        ("x.json", make_coco_json(bbox=[50, 50, 20, 5], bbox_mode=4), "bbox_mode"),
        ("x.json", make_coco_json(bbox=BOUNDING_BOX, segmentation=[FLAT_CORNERS]), "x0, y0, x1, y1"),
        ("x.json", make_coco_json(segmentation={"size": [45, 60], "counts": [100, 5, 2595]}), "60×45"),
        ("x.json", make_coco_json(category=None), "no name"),
        ("x.csv", "ImageId,EncodedPixels\na.png,1 2 3", "line 2"),
        ("x.csv", "ImageId,EncodedPixels\na.png,500000 5", "end of the image"),
    ],
)
def test_load_rejects_invalid_or_ambiguous_label(tmp_path, filename, content, message):
    with pytest.raises(DatasetError, match=rf"{filename}: .*{message}"):
        load_label_file(tmp_path, filename, content)


def test_load_rejects_coco_file_with_xyxy_boxes(tmp_path):
    content = make_coco_json()
    content["images"][0] |= {"width": IMAGE_WIDTH, "height": IMAGE_HEIGHT}
    annotation = content["annotations"][0]
    content["annotations"] = [annotation | {"bbox": [x, 10, 9, 5]} for x in range(0, 120, 10)]
    _, sample = load_label_file(tmp_path, "x.json", content)
    assert len(sample.boxes) == 12
    content["annotations"] = [annotation | {"bbox": [x, 10, x + 9, 15]} for x in range(0, 120, 10)]
    with pytest.raises(DatasetError, match=r"x\.json: the boxes appear to be x0, y0, x1, y1"):
        load_label_file(tmp_path, "x.json", content)


@pytest.mark.parametrize(
    ("filename", "content", "expected_fields"),
    [
        ("x.json", make_coco_json(bbox=BOX_XYWH, rbbox=[20, 15, 20, 4, 0.3]), ["rbbox"]),
        ("x.json", make_coco_json(bbox=BOX_XYWH, attributes={"heading": 30}), ["heading"]),
        ("x.json", make_coco_json(bbox=BOX_XYWH, segmentation=[], attributes={"occluded": False}), []),
        ("a.xml", make_voc_xml(BOX_XML + make_xml_tags(rbox=make_xml_tags(cx=20, a=0.3))), ["rbox"]),
        ("a.xml", make_voc_xml(BOX_XML + make_attribute_xml("angle", 3)), ["angle"]),
        ("a.xml", make_voc_xml(BOX_XML + make_xml_tags(type="bndbox", angle=0)), []),
        ("a.json", make_labelme_json(BOX_LABELME_SHAPE | {"rotation": 30}), ["rotation"]),
        ("a.json", make_labelme_json(BOX_LABELME_SHAPE | {"direction": 0}), []),
    ],
)
def test_unsupported_orientation_field_is_noted(tmp_path, filename, content, expected_fields):
    dataset, sample = load_label_file(tmp_path, filename, content)
    assert sample.boxes.tolist() == [BOX]
    assert np.isnan(sample.rotated_boxes).all()
    assert [note.split("`")[1] for note in dataset.notes if "labels have `" in note] == expected_fields


def test_coco_annotation_without_geometry_is_counted(tmp_path):
    content = make_coco_json(["a.png"] * 3)
    content["annotations"][0] |= {"bbox": [], "segmentation": []}
    dataset, _ = load_label_file(tmp_path, "x.json", content)
    assert "1 boxes have no width" in " ".join(dataset.notes)


def test_empty_xml_file_is_counted(tmp_path):
    write_image(tmp_path / "b.png")
    write_file(tmp_path / "b.xml", "")
    dataset, _ = load_label_file(tmp_path, *ROTATED_LABEL_FILES["VOC: FAIR1M"])
    assert "1 XML files are empty" in " ".join(dataset.notes)


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "cp1252"])
@pytest.mark.parametrize("variant", ["DOTA", "COCO polygon", "LabelMe polygon", "Airbus", "names", "yaml", "XML"])
def test_load_rejects_non_utf8_encoding(tmp_path, variant, encoding):
    label_files = ROTATED_LABEL_FILES | {
        "names": ("ships.names", "ship"),
        "yaml": ("data.yaml", "names: [ship]"),
        "Airbus": ("x.csv", MASK_LABEL_FILES["Airbus"][1] + "ship.png,"),
        "XML": ROTATED_LABEL_FILES["VOC: FAIR1M"],
    }
    filename, content = label_files[variant]
    write_image(tmp_path / "a.png")
    if variant in ("names", "yaml"):
        write_file(tmp_path / "a.txt", YOLO_ROW)
    text = (content if isinstance(content, str) else json.dumps(content)).replace("ship", "pétrolier")
    path = write_file(tmp_path / filename, text, encoding)
    if (variant, encoding) == ("XML", "utf-16"):  # The XML standard allows UTF-16 with a BOM.
        assert load_dataset(tmp_path).class_names == ["pétrolier"]
        return
    with pytest.raises(DatasetError, match=rf"{path.name}: is not UTF-8 text; save it again"):
        load_dataset(tmp_path)
