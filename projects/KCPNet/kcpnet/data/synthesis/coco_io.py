"""Storage of labeled images as COCO datasets. A split is a directory of PNG files with one annotation file."""

import json
from collections.abc import Callable, Iterable
from functools import partial
from multiprocessing import Pool
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from numpy.random import Generator
from PIL import Image

from ...structures.rotated_boxes import fit_rotated_box, is_known, make_unknown_rotated_boxes, rotated_boxes_to_corners
from .labeled_image import LabeledImage

ANNOTATION_FILENAME = "labels.json"
# Every Nth generated scene goes to `val`. The split exists only so that training does not hold out a larger one.
_VAL_INTERVAL = 200

SceneGenerator = Callable[[Generator], LabeledImage]
_worker_generator: SceneGenerator  # Set once per worker process, so that it is not pickled with every task.


def write_split(directory: Path, named_images: Iterable[tuple[str, LabeledImage]]) -> None:
    """Write one split. Rotated boxes are stored as `segmentation` polygons.

    Args:
        directory: a new directory, named after the split.
        named_images: (file stem, image) pairs.
    """
    directory.mkdir(parents=True)
    _write_annotations(directory, [_write_image(directory, name, sample) for name, sample in named_images])


def read_split(directory: Path) -> dict[str, LabeledImage]:
    """Read a split that `write_split` wrote, and return its images by file stem."""
    coco = json.loads((directory / ANNOTATION_FILENAME).read_bytes())
    samples = {}
    for record in coco["images"]:
        path = directory / record["file_name"]
        annotations = [annotation for annotation in coco["annotations"] if annotation["image_id"] == record["id"]]
        top_left, sizes = np.hsplit(np.reshape([annotation["bbox"] for annotation in annotations], (-1, 4)), 2)
        rotated_boxes = make_unknown_rotated_boxes(len(annotations))
        for index, annotation in enumerate(annotations):
            if annotation["segmentation"]:
                rotated_boxes[index] = fit_rotated_box(annotation["segmentation"])
        boxes = np.hstack([top_left, top_left + sizes])
        samples[path.stem] = LabeledImage(np.array(Image.open(path)), boxes, rotated_boxes)
    return samples


def generate_sample(generator: SceneGenerator, seed: int, index: int) -> LabeledImage:
    """Generate the scene that `seed` and `index` determine, with its boxes clipped to the image."""
    sample = generator(np.random.default_rng([seed, index]))
    height, width = sample.image.shape[:2]
    return sample.crop(0, 0, width, height)


def write_generated_dataset(
    generator: SceneGenerator, directory: Path, scene_count: int, seed: int, process_count: int | None = None
) -> None:
    """Generate scenes in parallel, and write them as a `train` split and a small `val` split.

    Args:
        generator: returns one scene per call.
        directory: the dataset's root.
        scene_count: the number of scenes in both splits together.
        seed: the random seed.
        process_count: the number of worker processes, by default one per core. It does not affect the output.
    """
    split_indices = {
        "train": [index for index in range(scene_count) if index % _VAL_INTERVAL],
        "val": list(range(0, scene_count, _VAL_INTERVAL)),
    }
    with Pool(process_count, initializer=_init_worker, initargs=(generator,)) as pool:
        for split, indices in split_indices.items():
            (directory / split).mkdir(parents=True)
            records = pool.map(partial(_write_generated_image, directory / split, seed), indices, chunksize=50)
            _write_annotations(directory / split, records)


def _init_worker(generator: SceneGenerator) -> None:
    global _worker_generator
    _worker_generator = generator
    cv2.setNumThreads(0)


def _write_generated_image(directory: Path, seed: int, index: int) -> dict[str, Any]:
    return _write_image(directory, f"{index:05}", generate_sample(_worker_generator, seed, index))


def _write_image(directory: Path, name: str, sample: LabeledImage) -> dict[str, Any]:
    """Write the PNG file, and return its COCO image record with an additional "annotations" key."""
    image = sample.image
    cv2.imwrite(str(directory / f"{name}.png"), image[..., ::-1] if image.ndim == 3 else image)
    xywh_boxes = np.hstack([sample.boxes[:, :2], sample.boxes[:, 2:] - sample.boxes[:, :2]]).round(2).tolist()
    polygons = rotated_boxes_to_corners(sample.rotated_boxes).reshape(-1, 1, 8).round(2).tolist()
    annotations = [
        {"bbox": box, "category_id": 1, "segmentation": polygon if has_polygon else []}
        for box, polygon, has_polygon in zip(xywh_boxes, polygons, is_known(sample.rotated_boxes), strict=True)
    ]
    return {"file_name": f"{name}.png", "height": image.shape[0], "width": image.shape[1], "annotations": annotations}


def _write_annotations(directory: Path, records: list[dict[str, Any]]) -> None:
    """Assign IDs to the records from `_write_image`, and write the split's annotation file."""
    annotations: list[dict[str, Any]] = []
    for image_id, record in enumerate(records, 1):
        record["id"] = image_id
        for annotation in record.pop("annotations"):
            annotations.append(annotation | {"image_id": image_id, "id": len(annotations) + 1})
    coco = {"images": records, "annotations": annotations, "categories": [{"id": 1, "name": "ship"}]}
    (directory / ANNOTATION_FILENAME).write_text(json.dumps(coco))
