"""Merge three Roboflow exports into the YOLO dataset of the ship_types model. The output is deterministic.

Training images are resized to squares, as ships5's are. Validation and test images are copied unchanged. Each file
name starts with the name of its source. ships5's `test` is omitted, because it is evaluated separately.
"""

import argparse
import shutil
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
import yaml
from PIL import Image

from kcpnet.data import Dataset, load_dataset, read_image

CLASS_NAMES = ["Cargo", "Carrier", "Cruise", "Tanker", "Warship", "Yacht", "Other"]
SPLITS = ("train", "val", "test")
IMAGE_SIZE = 352  # The side of a training image. The ship_types config downscales it to 320 px.
_JPEG_QUALITY = 75
# The classes of typesofships. Buoys become background, and each class that is not listed becomes "Other".
_CLASS_BY_SOURCE_CLASS = {
    "bulk_carrier": "Cargo",
    "container": "Cargo",
    "combat_vessel": "Warship",
    "yacht": "Yacht",
    "buoy": None,
}
_MODEL_LABELS_PATH = Path(__file__).with_name("ship_type_labels.yaml")
_TEST_INTERVAL = 4  # One in this many model-labelled photographs of each class is held out.
_MAX_LETTERBOX_LEVEL = 40  # Equalization and JPEG ringing raise the black bars above 0.
_DUPLICATE_CORRELATION = 0.4  # Consecutive photographs of one ship exceed this. Unrelated ones stay below 0.35.


@dataclass(frozen=True)
class Photograph:
    """A labeled image file.

    Attributes:
        source: the name of its dataset.
        split: one of `SPLITS`.
        path: the image file.
        boxes: (N, 4) as (x0, y0, x1, y1), in pixels.
        class_names: N elements of `CLASS_NAMES`.
        is_equalized: whether the export letterboxed the image and applied adaptive histogram equalization.
    """

    source: str
    split: str
    path: Path
    boxes: np.ndarray
    class_names: list[str]
    is_equalized: bool = False


def iter_ships5(dataset: Dataset) -> Iterator[Photograph]:
    """Yield every photograph of ships5."""
    for split in SPLITS:
        for sample in dataset.get_samples(split):
            names = [dataset.class_names[index] for index in sample.classes]
            yield Photograph("ships5", split, sample.path, sample.boxes, names)


def iter_types_of_ships(dataset: Dataset) -> Iterator[Photograph]:
    """Yield the photographs of typesofships, except those with an empty label file, which show unlabeled ships."""
    for split in SPLITS:
        for sample in dataset.get_samples(split):
            if names := [_CLASS_BY_SOURCE_CLASS.get(dataset.class_names[index], "Other") for index in sample.classes]:
                boxes = sample.boxes[[name is not None for name in names]]
                yield Photograph("typesofships", split, sample.path, boxes, list(filter(None, names)), True)


def iter_model_labelled(dataset: Dataset) -> Iterator[Photograph]:
    """Yield the photographs that ship_type_labels.yaml lists."""
    samples = {sample.path.name.partition("_jpg")[0]: sample for sample in dataset.get_samples(*dataset.splits)}
    for class_name, stems in yaml.safe_load(_MODEL_LABELS_PATH.read_text()).items():
        for number, stem in enumerate(stems.split(), 1):
            split = "train" if number % _TEST_INTERVAL else "test"
            yield Photograph("untyped", split, samples[stem].path, samples[stem].boxes, [class_name])


def crop_letterbox(image: np.ndarray, boxes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Remove the black bars of a uint8 (H, W, 3) image, and return it with its translated (N, 4) boxes."""
    is_content = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY) > _MAX_LETTERBOX_LEVEL
    x, y, width, height = cv2.boundingRect(is_content.astype(np.uint8))
    return image[y : y + height, x : x + width], np.clip(boxes - [x, y, x, y], 0, [width, height, width, height])


def reduce_local_contrast(image: np.ndarray) -> np.ndarray:
    """Approximately invert adaptive equalization, which amplifies the texture of sky and water and darkens the image.

    Only typesofships has many yachts and tugs, so the model could otherwise classify them by that texture.
    """
    smoothed = cv2.addWeighted(image, 0.35, cv2.bilateralFilter(image, 7, 70, 3), 0.65, 0)
    background = cv2.resize(cv2.resize(image, (6, 6), interpolation=cv2.INTER_AREA), image.shape[1::-1])
    return cv2.addWeighted(smoothed, 0.8, background, 0.2, 12)


def read_square(photograph: Photograph) -> tuple[np.ndarray, np.ndarray]:
    """Return the uint8 (IMAGE_SIZE, IMAGE_SIZE, 3) training image, and its (N, 4) boxes as fractions of its side."""
    image, boxes = read_image(photograph.path), photograph.boxes
    if image.ndim == 2:
        image = cv2.cvtColor(image, cv2.COLOR_GRAY2RGB)
    if photograph.is_equalized:
        image, boxes = crop_letterbox(image, boxes)
    square = cv2.resize(image, (IMAGE_SIZE, IMAGE_SIZE), interpolation=cv2.INTER_AREA)
    return reduce_local_contrast(square) if photograph.is_equalized else square, boxes / np.tile(image.shape[1::-1], 2)


def compute_correlations(images: list[np.ndarray]) -> np.ndarray:
    """Return the (N, N) correlations of high-pass thumbnails of N RGB images, with or without a horizontal flip."""
    thumbnails = []
    for image in images:
        gray = cv2.resize(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY), (48, 48), interpolation=cv2.INTER_AREA)
        gray = gray.astype(np.float32)
        detail = np.tanh((gray - cv2.GaussianBlur(gray, (0, 0), 2)) / 8)
        detail -= detail.mean(axis=1, keepdims=True)  # Unrelated photographs share a horizon.
        thumbnails.append(detail / max(np.linalg.norm(detail), 1e-6))
    vectors, flipped_vectors = (np.array(thumbnails)[..., ::step].reshape(len(images), -1) for step in (1, -1))
    return np.maximum(vectors @ vectors.T, vectors @ flipped_vectors.T)


def find_leaked_images(images: list[np.ndarray], splits: list[str]) -> np.ndarray:
    """Return the (N,) mask of the `train` images that duplicate an image of another split."""
    is_train = np.array(splits) == "train"
    return is_train & (compute_correlations(images)[:, ~is_train] > _DUPLICATE_CORRELATION).any(axis=1)


def write_dataset(photographs: list[Photograph], output_directory: Path) -> None:
    """Write `photographs` in YOLO format, without leaked training images, and print each split's image counts."""
    squares = [read_square(photograph) for photograph in photographs]
    is_leaked = find_leaked_images([image for image, _ in squares], [photograph.split for photograph in photographs])
    image_counts: Counter[str] = Counter()
    for index, (photograph, (image, boxes)) in enumerate(zip(photographs, squares, strict=True)):
        source, split = photograph.source, photograph.split
        if (source, split) == ("ships5", "test"):
            continue
        image_counts[f"{source}, {'removed as duplicates' if is_leaked[index] else split}"] += 1
        if is_leaked[index]:
            continue
        image_path = output_directory / "images" / split / f"{source}-{index:04d}.jpg"
        label_path = output_directory / "labels" / split / f"{image_path.stem}.txt"
        for path in (image_path, label_path):
            path.parent.mkdir(parents=True, exist_ok=True)
        if split == "train":
            Image.fromarray(image).save(image_path, quality=_JPEG_QUALITY, optimize=True)
        else:
            shutil.copyfile(photograph.path, image_path)
            with Image.open(image_path) as original:
                boxes = photograph.boxes / np.tile(original.size, 2)
        classes = [CLASS_NAMES.index(name) for name in photograph.class_names]
        centers, sizes = (boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]
        np.savetxt(label_path, np.column_stack([classes, centers, sizes]), "%g")
    description = {split: f"images/{split}" for split in SPLITS} | {"names": CLASS_NAMES}
    (output_directory / "data.yaml").write_text(yaml.safe_dump(description))
    for name, count in sorted(image_counts.items()):
        print(f"{name}: {count}")


def main() -> None:
    """Parse the command line, and write the dataset."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ships5", type=Path, help="the Roboflow export convert-g59qi/yolov5-1kjvs, version 1")
    parser.add_argument("typesofships", type=Path, help="the Roboflow export some1/typesofships, version 6")
    parser.add_argument("untyped", type=Path, help="the Roboflow export gun-ukhnc/ship-f5j8l, version 1")
    parser.add_argument("--out", type=Path, required=True, help="a new directory")
    args = parser.parse_args()
    if args.out.exists():
        parser.error(f"--out: {args.out} already exists")
    photographs = [
        *iter_ships5(load_dataset(args.ships5)),
        *iter_types_of_ships(load_dataset(args.typesofships)),
        *iter_model_labelled(load_dataset(args.untyped)),
    ]
    write_dataset(photographs, args.out)


if __name__ == "__main__":
    main()
