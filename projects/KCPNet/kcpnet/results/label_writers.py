"""Writers of COCO, YOLO and DOTA datasets, whose labels are a model's detections."""

import json
import re
from collections.abc import Iterable
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import shapely
import yaml

from ..data.formats.dota import CLASS_NAMES_FILENAME
from ..data.formats.labels import DEFAULT_CLASS_NAME
from ..utils.files import write_output
from .label_images import Label, LabelImage
from .schema import DETECTION_COLUMNS, Row

# COCO's own keys replace these. Readers would also take a heading for the angle of the box.
_NON_ATTRIBUTE_PATTERN = re.compile(r"image|class|score|[xy][01]|hull_.*|.*heading.*")
_ATTRIBUTE_NAMES = [column.name for column in DETECTION_COLUMNS if not _NON_ATTRIBUTE_PATTERN.fullmatch(column.name)]


def allocate_name(preferred_name: str, used_names: set[str]) -> str:
    """Return the first of NAME, NAME-2, ... that is not in the case-folded `used_names`, and add it to them."""
    names = (f"{preferred_name}-{number}" if number > 1 else preferred_name for number in count(1))
    name = next(name for name in names if name.casefold() not in used_names)
    used_names.add(name.casefold())
    return name


def get_class_name(row: Row) -> str:
    """Return the class of a detection. One that the user has added to a result may have none."""
    return str(row.get("class") or DEFAULT_CLASS_NAME)


def _format_numbers(values: np.ndarray, decimals: int) -> str:
    return " ".join(f"{value:.{decimals}f}" for value in values.ravel())


class DatasetWriter:
    """Writes images and their labels into the empty `directory`. Each label's class must be in `class_names`."""

    def __init__(self, directory: Path, class_names: list[str]) -> None:
        self.directory, self._class_names = directory, class_names

    def add_image(self, stem: str, image: LabelImage) -> None:
        """Write an image, and write or collect its labels."""
        write_output(self.directory / "images" / f"{stem}{image.suffix}", image.content)
        self._add_labels(stem, image)

    def finish(self) -> None:
        """Write the files that cover all images."""
        raise NotImplementedError

    def _add_labels(self, stem: str, image: LabelImage) -> None:
        raise NotImplementedError

    def _get_class_index(self, label: Label) -> int:
        return self._class_names.index(get_class_name(label.row))

    def _write_lines(self, relative_path: str, lines: Iterable[str]) -> None:
        write_output(self.directory / relative_path, "".join(f"{line}\n" for line in lines))


class CocoWriter(DatasetWriter):
    """`annotations.json`, in which a rotated box is a `segmentation` with four corners."""

    def __init__(self, directory: Path, class_names: list[str]) -> None:
        super().__init__(directory, class_names)
        self._images: list[dict[str, Any]] = []
        self._annotations: list[dict[str, Any]] = []

    def _add_labels(self, stem: str, image: LabelImage) -> None:
        image_id, (_, _, width, height) = len(self._images) + 1, image.window
        self._images.append({"id": image_id, "file_name": f"{stem}{image.suffix}", "width": width, "height": height})
        for label in image.labels:
            annotation = {
                "id": len(self._annotations) + 1,
                "image_id": image_id,
                "category_id": self._get_class_index(label) + 1,
                "bbox": np.append(label.box[:2], label.box[2:] - label.box[:2]).round(2).tolist(),
                "segmentation": [label.corners.ravel().round(2).tolist()] if "hull_x" in label.row else [],
                "area": round(shapely.Polygon(label.corners).area, 2),
                "iscrowd": 0,
                "score": label.row["score"],
                "attributes": {name: label.row[name] for name in _ATTRIBUTE_NAMES if name in label.row},
            }
            self._annotations.append(annotation)

    def finish(self) -> None:
        """Write `annotations.json`."""
        document = {
            "info": {"description": "Model-labeled by KCPNet"},
            "licenses": [],
            "categories": [{"id": index, "name": name} for index, name in enumerate(self._class_names, 1)],
            "images": self._images,
            "annotations": self._annotations,
        }
        self._write_lines("annotations.json", [json.dumps(document)])


class YoloWriter(DatasetWriter):
    """`data.yaml`, and `labels/STEM.txt` with axis-aligned boxes."""

    def _add_labels(self, stem: str, image: LabelImage) -> None:
        lines = []
        for label in image.labels:
            # Ultralytics rejects an image that has a coordinate outside [0, 1].
            values = (self._get_values(label) / image.window[2:]).clip(0, 1)
            lines.append(f"{self._get_class_index(label)} {_format_numbers(values, 6)}")
        self._write_lines(f"labels/{stem}.txt", lines)

    def _get_values(self, label: Label) -> np.ndarray:
        """Return the (K, 2) horizontal and vertical values of a row, in pixels."""
        start, end = label.box.reshape(2, 2)
        return np.array([(start + end) / 2, end - start])

    def finish(self) -> None:
        """Write `data.yaml`."""
        config = {"train": "images", "names": dict(enumerate(self._class_names))}
        write_output(self.directory / "data.yaml", yaml.safe_dump(config, allow_unicode=True, sort_keys=False))


class YoloObbWriter(YoloWriter):
    """`data.yaml`, and `labels/STEM.txt` with the corners of rotated boxes."""

    def _get_values(self, label: Label) -> np.ndarray:
        return label.corners


class DotaWriter(DatasetWriter):
    """`labelTxt/STEM.txt`, in which a class is one token, and a file that maps each token to its class name."""

    def __init__(self, directory: Path, class_names: list[str]) -> None:
        super().__init__(directory, class_names)
        tokens = (re.sub(r"[\s,\x00-\x1f]+", "-", name) for name in class_names)
        used_tokens: set[str] = set()
        # A token that starts like a number could be read as a score.
        self._tokens = [allocate_name(each if each[:1].isalpha() else f"class-{each}", used_tokens) for each in tokens]

    def _add_labels(self, stem: str, image: LabelImage) -> None:
        lines = (
            f"{_format_numbers(each.corners, 2)} {self._tokens[self._get_class_index(each)]} 0" for each in image.labels
        )
        self._write_lines(f"labelTxt/{stem}.txt", lines)

    def finish(self) -> None:
        """Write the class name of each token."""
        self._write_lines(CLASS_NAMES_FILENAME, [json.dumps(dict(zip(self._tokens, self._class_names, strict=True)))])


DATASET_WRITERS = {"coco": CocoWriter, "yolo": YoloWriter, "yolo-obb": YoloObbWriter, "dota": DotaWriter}
