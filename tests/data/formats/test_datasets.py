"""Tests for loading complete VOC, COCO and YOLO datasets, as labeling tools and exporters write them."""

import json
from functools import partial

import numpy as np
import pytest
from label_files import write_file, write_image
from PIL import ExifTags, Image

from kcpnet.cli import main
from kcpnet.data import load_dataset
from kcpnet.data.audit.leakage import exclude_leaked_images, find_split_leakage
from kcpnet.data.synthesis.demo_scenes import generate_scene
from kcpnet.errors import DatasetError

IMAGE_SIZE = (80, 60)
SPLIT_NAMES = ("train", "val", "test")
# The (class name, box) pairs of each (split, image stem).
OBJECTS = {
    ("train", "a"): [("货船", [10, 20, 30.5, 28]), ("tug", [0, 0, 8, 8])],
    ("train", "ö b.1"): [],
    ("val", "c"): [("tug", [50, 30, 80, 60])],
    ("test", "d"): [("货船", [1, 2, 3, 4])],
}
ROBOFLOW_CONFIG = "train: ../train/images\nval: ../val/images\ntest: ../test/images\nnames: [货船, tug]"
ULTRALYTICS_CONFIG = (
    "path: /home/me/ships\ntrain: images/train\nval: [images/val]\ntest: images/test\nnames: {0: 货船, 1: tug}"
)


def get_stems(split):
    return [stem for image_split, stem in OBJECTS if image_split == split]


def make_voc_annotation(objects, size=None):
    box_template = "<xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax> {} </ymax>"
    objects_xml = "".join(
        f"<object><name>{name}</name><bndbox>{box_template.format(*box)}</bndbox></object>\n" for name, box in objects
    )
    size_xml = "<size><width>{}</width><height>{}</height></size>".format(*size) if size else ""
    return f"<annotation><filename>stale.jpg</filename>{size_xml}{objects_xml}</annotation>"


def write_voc_dataset(root, encoding="utf-8"):
    declaration = f'<?xml version="1.0" encoding="{encoding.removesuffix("-sig")}"?>\r\n'
    for (_, stem), objects in OBJECTS.items():
        write_image(root / f"JPEGImages/{stem}.{'PNG' if objects else 'jpeg'}", IMAGE_SIZE)
        if objects:
            write_file(root / f"Annotations/{stem}.xml", declaration + make_voc_annotation(objects), encoding)
    write_file(root / "JPEGImages/._a.PNG", "resource fork")
    for split in SPLIT_NAMES:
        content = "".join(f"{stem} \r\n\r\n" for stem in get_stems(split))
        write_file(root / f"ImageSets/Main/{split}.txt", content, "utf-8-sig")


def write_roboflow_voc_dataset(root):
    for (split, stem), objects in OBJECTS.items():
        directory = root / split.replace("val", "valid")
        write_image(directory / f"{stem}.jpg", IMAGE_SIZE)
        write_file(directory / f"{stem}.xml", make_voc_annotation(objects, IMAGE_SIZE) if objects else "")


def write_coco_dataset(root, image_directory="{}2017", annotation_file="annotations/instances_{}2017.json"):
    category_ids = {"货船": 3, "unused": 0, "tug": 90}
    categories = [{"id": category_id, "name": name} for name, category_id in category_ids.items()]
    for split in SPLIT_NAMES:
        images, annotations = [], []
        for image_id, stem in enumerate(get_stems(split)):
            write_image(root / image_directory.format(split) / f"{stem}.png", IMAGE_SIZE)
            images.append({"id": image_id, "file_name": f"C:\\old\\{stem}.png", "width": 80, "height": 60})
            annotations += [
                {"image_id": image_id, "category_id": category_ids[name], "bbox": [x0, y0, x1 - x0, y1 - y0]}
                for name, (x0, y0, x1, y1) in reversed(OBJECTS[split, stem])
            ]
        content = {"images": images, "annotations": annotations, "categories": categories}
        write_file(root / annotation_file.format(split), json.dumps(content, ensure_ascii=False), "utf-8-sig")


def write_yolo_dataset(root, image_directory="{}/images", config=ROBOFLOW_CONFIG):
    write_file(root / "data.yaml", config, "utf-8-sig")
    label_directory = image_directory.replace("images", "labels")
    for (split, stem), objects in OBJECTS.items():
        write_image(root / image_directory.format(split) / f"{stem}.JPG", IMAGE_SIZE)
        rows = [
            f"{int(name == 'tug')} {(x0 + x1) / 160:.6f}\t{(y0 + y1) / 120:.6f} "
            f"{(x1 - x0) / 80:.6f} {(y1 - y0) / 60:.6f}\r\n\r\n"
            for name, (x0, y0, x1, y1) in objects
        ]
        write_file(root / label_directory.format(split) / f"{stem}.txt", "".join(rows), "utf-8-sig")


DATASET_WRITERS = {
    "voc": write_voc_dataset,
    "voc with BOM": partial(write_voc_dataset, encoding="utf-8-sig"),
    "voc in GBK": partial(write_voc_dataset, encoding="gbk"),
    "voc in UTF-16": partial(write_voc_dataset, encoding="utf-16"),
    "roboflow voc": write_roboflow_voc_dataset,
    "coco": write_coco_dataset,
    "roboflow coco": partial(write_coco_dataset, image_directory="{}", annotation_file="{}/_annotations.coco.json"),
    "roboflow yolo": write_yolo_dataset,
    "ultralytics yolo": partial(write_yolo_dataset, image_directory="images/{}", config=ULTRALYTICS_CONFIG),
    "yolo with relative path": partial(
        write_yolo_dataset, image_directory="sea/images/{}", config=ULTRALYTICS_CONFIG.replace("/home/me/ships", "sea")
    ),
}


@pytest.mark.parametrize("variant", DATASET_WRITERS)
def test_all_formats_load_identical_boxes(tmp_path, variant):
    root = tmp_path / "my test set é"
    DATASET_WRITERS[variant](root)
    dataset = load_dataset(root)
    assert dataset.class_names == ["tug", "货船"]
    loaded_objects = {
        (split, sample.path.stem): [
            (dataset.class_names[index], box) for index, box in zip(sample.classes, sample.boxes.tolist(), strict=True)
        ]
        for split in SPLIT_NAMES
        for sample in dataset.splits[split]
    }
    assert loaded_objects == {key: sorted(objects) for key, objects in OBJECTS.items()}


def test_load_reports_all_errors_together(tmp_path):
    write_voc_dataset(tmp_path)
    truncated_image = tmp_path / "JPEGImages/a.PNG"
    truncated_image.write_bytes(truncated_image.read_bytes()[:50])
    invalid_objects = [("tug", [30, 5, 10, 9]), ("tug", [200, 5, 210, 9])]
    write_file(tmp_path / "Annotations/c.xml", make_voc_annotation(invalid_objects, (500, 500)))
    write_file(tmp_path / "Annotations/d.xml", "<annotation><object>")
    write_file(tmp_path / "Annotations/orphan.xml", make_voc_annotation([]))
    write_file(tmp_path / "ImageSets/Main/val.txt", "c\nmissing_image\n")
    with pytest.raises(DatasetError) as exception_info:
        load_dataset(tmp_path)
    lines = str(exception_info.value).splitlines()
    expected_errors = [
        ("a.PNG", "not a readable"),
        ("c.xml", "500×500"),
        ("c.xml", "reversed"),
        ("c.xml", "outside"),
        ("d.xml", "not valid XML"),
        ("orphan.xml", "no images"),
        ("val.txt", "missing_image"),
    ]
    for filename, message in expected_errors:
        assert any(filename in line and message in line for line in lines), (filename, message)


@pytest.mark.parametrize(
    ("line", "message"), [("5 .5 .5 .1 .1", "class 5"), ("0 .5 .5 .1", "line 1"), ("0 40 30 9 9", "outside")]
)
def test_load_rejects_invalid_yolo_row(tmp_path, line, message):
    write_yolo_dataset(tmp_path)
    write_file(tmp_path / "val/labels/c.txt", line)
    with pytest.raises(DatasetError, match=rf"c\.txt.*{message}"):
        load_dataset(tmp_path)


def test_load_reports_path_of_truncated_coco_file(tmp_path):
    write_coco_dataset(tmp_path)
    write_file(tmp_path / "annotations/instances_val2017.json", '{"images": [')
    with pytest.raises(DatasetError, match=r"instances_val2017\.json: not valid"):
        load_dataset(tmp_path)


def test_load_notes_clipping_and_generates_deterministic_splits(tmp_path):
    for index in range(20):
        write_image(tmp_path / f"JPEGImages/{index}.png", IMAGE_SIZE)
        write_file(tmp_path / f"Annotations/{index}.xml", make_voc_annotation([("ship", [-1, 5, 20, 61])]))

    def get_paths_by_split(dataset):
        return {split: [sample.path for sample in samples] for split, samples in dataset.splits.items()}

    dataset = load_dataset(tmp_path)
    paths = get_paths_by_split(dataset)
    assert get_paths_by_split(load_dataset(tmp_path)) == paths
    assert len({*paths["train"], *paths["val"], *paths["test"]}) == 20
    assert len(paths["trainval"] + paths["test"]) == 20
    assert dataset.splits["train"][0].boxes.tolist() == [[0, 5, 20, 60]]
    notes = " ".join(dataset.notes)
    assert "holding out" in notes
    assert "clipped" in notes


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
def test_exif_orientation_is_applied_to_boxes(tmp_path, orientation):
    image, exif = Image.new("L", (80, 60)), Image.Exif()
    image.paste(255, (8, 16, 32, 24))
    exif[ExifTags.Base.Orientation] = orientation
    image.save(tmp_path / "a.jpg", exif=exif, quality=100)
    write_file(tmp_path / "a.xml", make_voc_annotation([("ship", [8, 16, 32, 24])], (80, 60)))
    (sample,) = load_dataset(tmp_path).get_samples("train")
    rows, columns = np.nonzero(sample.read() > 128)
    assert (sample.width, sample.height) == (60, 80)
    assert sample.boxes.tolist() == [[columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]]


def test_with_classes_remaps_indices_by_name(tmp_path):
    write_voc_dataset(tmp_path)
    dataset = load_dataset(tmp_path)
    assert dataset.with_classes(["货船", "yacht", "tug"]).splits["val"][0].classes.tolist() == [2]
    with pytest.raises(DatasetError, match="tug"):
        dataset.with_classes(["货船", "yacht"])


def test_leakage_check_finds_copies_and_shifted_crops(tmp_path, capsys):
    scenes = [generate_scene(np.random.default_rng(seed), 320)[0] for seed in range(6)]
    images = {f"train/{index}": scene[:256, :256] for index, scene in enumerate(scenes[:4])}
    images |= {
        "val/copy": scenes[0][:256, :256],
        "test/shifted": scenes[1][51:307, 30:286] + 3,
        "test/new": scenes[4],
        "val/other": scenes[5],
    }
    root = tmp_path / "data"
    for name, image in images.items():
        write_file(root / f"{name}.xml", make_voc_annotation([("ship", [5, 5, 20, 10])]))
        Image.fromarray(image).save(root / f"{name}.png")
    leaked_pairs = [
        (pair.first.path.stem, pair.second.path.stem, round(pair.overlap_fraction, 2))
        for pair in find_split_leakage(load_dataset(root))
    ]
    assert leaked_pairs == [("0", "copy", 1.0), ("1", "shifted", 0.71)]
    filtered_dataset = exclude_leaked_images(load_dataset(root))
    assert [sample.path.stem for sample in filtered_dataset.get_samples("val", "test")] == ["other", "new"]
    assert main(["data", str(root), "--out", str(tmp_path)]) == 0
    assert "test shifted.png and train 1.png" in capsys.readouterr().out
    assert (tmp_path / "statistics.png").exists()


def test_isdd_matches_published_statistics(isdd):
    dataset = load_dataset(isdd)
    assert [len(dataset.splits[split]) for split in SPLIT_NAMES] == [765, 134, 385]
    boxes = np.concatenate([sample.boxes for sample in dataset.get_samples(*SPLIT_NAMES)])
    assert len(boxes) == 3061
    assert (boxes[:, 3] - boxes[:, 1]).mean() == pytest.approx(19.59, abs=0.01)
