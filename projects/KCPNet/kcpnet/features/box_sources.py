"""Collect images and their boxes from a dataset, from detection results, or from an image and a box file."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path, PurePath
from typing import NamedTuple

import numpy as np

from ..data.box_lists import BoxList, BoxRecord, is_geojson_file, read_box_list, read_geojson_boxes
from ..data.dataset import Dataset
from ..data.formats import yolo_config
from ..data.formats.file_index import count_common_prefix
from ..data.formats.text import read_file_head, read_label_json
from ..errors import DatasetError
from ..imagery.io.http import is_url
from ..imagery.io.storage import list_files
from ..imagery.scene import Scene

_RESULT_MARKER_PATTERN = re.compile(rb'"detector":\s*"kcpnet"')
_SPLIT_ORDER = {"train": 0, "val": 1, "test": 2}  # All other splits follow these.


class ImageBoxes(NamedTuple):
    """An image and a loader for its boxes.

    Attributes:
        image: the path or URL of the image.
        box_file: the box file or dataset directory that the boxes come from.
        load_boxes: returns the boxes in pixels. It takes the open scene, which is needed to convert map coordinates.
        split: the dataset split that contains the image.
    """

    image: str
    box_file: Path
    load_boxes: Callable[[Scene], list[BoxRecord]]
    split: str = ""


def _get_scene_boxes(box_list: BoxList, scene: Scene) -> list[BoxRecord]:
    """Return the boxes, after checking that they belong to an image of the size of `scene`."""
    if box_list.image_size and box_list.image_size != (scene.width, scene.height):
        width, height = box_list.image_size
        raise DatasetError(
            f"the boxes are for an image of size {width}×{height}, but {scene.name} is {scene.width}×{scene.height}"
        )
    return box_list.boxes


def _group_by_image(box_list: BoxList) -> dict[str, BoxList]:
    boxes_by_image = defaultdict(list)
    for box in box_list.boxes:
        boxes_by_image[box.image].append(box)
    return {image: box_list._replace(boxes=boxes) for image, boxes in boxes_by_image.items()}


def _get_path_parts(path: str) -> tuple[str, ...]:
    return PurePath(path.replace("\\", "/")).parts


def load_image_boxes(image: str, box_file: Path) -> ImageBoxes:
    """Load the boxes of one image.

    Args:
        image: the path or URL of the image.
        box_file: a box file. If it covers several images, the one whose path has the most trailing components in
            common with `image` is selected.

    Raises:
        DatasetError: if `box_file` is invalid, or covers several images and not exactly one of them matches.
    """
    if is_geojson_file(box_file):
        return ImageBoxes(image, box_file, partial(read_geojson_boxes, box_file, image))
    box_list = read_box_list(box_file)
    box_lists = _group_by_image(box_list)
    if len(box_lists) > 1:
        image_parts = _get_path_parts(image if is_url(image) else str(Path(image).absolute()))
        scores = {name: count_common_prefix(_get_path_parts(name)[::-1], image_parts[::-1]) for name in box_lists}
        best_score = max(1, *scores.values())
        matches = [name for name, score in scores.items() if score == best_score]
        if len(matches) != 1:
            raise DatasetError(
                f"{box_file} has boxes for {len(box_lists)} images, of which {len(matches)} match {image}"
            )
        box_list = box_lists[matches[0]]
    return ImageBoxes(image, box_file, partial(_get_scene_boxes, box_list))


def _resolve_image(name: str, box_file: Path, image_directory: Path | None) -> str:
    """Resolve an image path in `box_file`. It is relative to the working directory of `detect`, usually a parent."""
    hint = f"pass the image explicitly, as in `kcpnet features IMAGE {box_file} --names`"
    if not name:
        raise DatasetError(f"{box_file} has no image path; {hint}")
    if is_url(name):  # An untrusted file must not trigger a download.
        raise DatasetError(f"{box_file} refers to an image URL, which is not fetched automatically; {hint}")
    if image_directory is None:
        candidates = [Path(name), *(parent / name for parent in box_file.resolve().parents)]
    else:
        parts = _get_path_parts(name)
        first_index = 1 if PurePath(name).is_absolute() else 0
        candidates = [image_directory.joinpath(*parts[index:]) for index in range(first_index, len(parts))]
    # The path can be a glob pattern for the bands of a product.
    matches = [path for path in candidates if (path.parent if "*" in path.name else path).exists()]
    hint = "pass the image directory with --images"
    if not matches:
        raise DatasetError(f"{box_file}: cannot find the image {name}; {hint}")
    distinct_matches = list(dict.fromkeys(path.resolve() for path in matches))
    if image_directory is None and len(distinct_matches) > 1:
        raise DatasetError(f"{box_file}: the image could be {distinct_matches[0]} or {distinct_matches[1]}; {hint}")
    return str(matches[0])


def find_box_files(source: Path) -> list[Path]:
    """Find the box files that a command-line argument refers to.

    Args:
        source: a box file, a directory of detection results, or a dataset.

    Returns:
        `source` itself, or one result file per image (JSON in preference to GeoJSON). Empty for a dataset.

    Raises:
        DatasetError: if `source` does not exist or has an unsupported suffix.
    """
    if source.is_dir():
        json_files = [path for path in list_files(source) if path.suffix in (".json", ".geojson")]
        results = {path for path in json_files if _RESULT_MARKER_PATTERN.search(read_file_head(path))}
        return sorted(path for path in results if path.suffix == ".json" or path.with_suffix(".json") not in results)
    if not source.exists():
        raise DatasetError(f"{source} does not exist")
    suffix = source.suffix.lower()
    if suffix in (".csv", ".tsv", ".txt", ".xml") or is_geojson_file(source):
        return [source]
    if suffix == ".json":  # A JSON file that is not a detection result may be a COCO dataset.
        return [source] if b'"detect' in read_file_head(source) else []
    if suffix not in yolo_config.CONFIG_SUFFIXES:
        raise DatasetError(
            f"{source} is neither a dataset nor a detection result; if it is an image, pass a box file after it"
        )
    return []


def load_box_file(box_file: Path, image_directory: Path | None = None) -> list[ImageBoxes]:
    """Load the boxes of all images that a box file refers to.

    Args:
        box_file: a detection result, or a table with an image column.
        image_directory: where to search for the images. By default, the working directory and the parents of
            `box_file` are searched.

    Raises:
        DatasetError: if `box_file` is invalid, or an image is missing, ambiguous or a URL.
    """
    if is_geojson_file(box_file):
        image = _resolve_image(read_label_json(box_file).get("image", ""), box_file, image_directory)
        return [load_image_boxes(image, box_file)]
    return [
        ImageBoxes(_resolve_image(name, box_file, image_directory), box_file, partial(_get_scene_boxes, box_list))
        for name, box_list in _group_by_image(read_box_list(box_file)).items()
    ]


def iter_dataset_boxes(dataset: Dataset) -> Iterator[ImageBoxes]:
    """Yield each image file that has objects once, with its boxes in the file's pixel coordinates before resampling."""
    seen_paths = set()
    for split in sorted(dataset.splits, key=lambda name: _SPLIT_ORDER.get(name, len(_SPLIT_ORDER))):
        for sample in dataset.splits[split]:
            sample = sample.parent_scene or sample
            if sample.path in seen_paths or not len(sample.boxes):
                continue
            seen_paths.add(sample.path)
            all_corners = (sample.boxes / np.tile(sample.scale_factors, 2)).round(2).tolist()
            boxes = [
                BoxRecord(corners, dataset.class_names[class_index])
                for corners, class_index in zip(all_corners, sample.classes, strict=True)
            ]
            yield ImageBoxes(str(sample.path), dataset.root, partial(_get_scene_boxes, BoxList(boxes)), split)
