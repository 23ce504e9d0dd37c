"""Derive additional training and test sets from labeled side views of ships. The output is deterministic."""

import argparse
from collections.abc import Iterator
from pathlib import Path

import cv2
import numpy as np
import yaml
from PIL import Image

from kcpnet.data import Dataset, Sample, load_dataset
from kcpnet.data.transforms.augmentation import add_fog
from kcpnet.evaluation.conditions import apply_condition
from kcpnet.imagery.images import convert_format
from kcpnet.imagery.resampling import resample

IMAGE_SIZE = 384  # All images below are uint8 (IMAGE_SIZE, IMAGE_SIZE, 3) RGB.
_BOX_MARGIN_PIXELS = 6
_MIN_REMAINING_FRACTION = 0.3  # The fraction of an image's rows or columns that a negative image must keep.
_MAX_CLUTTER_IMAGE_COUNT = 600  # Bounds the run time, of which clutter takes the most.
# Some sources are equalized and letterboxed. Applying both to every class keeps either from predicting the class.
_EQUALIZATION_PROBABILITY = 0.35
_BLACK_PADDING_PROBABILITY = 0.3


def read_resized_sample(sample: Sample) -> tuple[np.ndarray, np.ndarray]:
    """Return the sample's image and (N, 4) boxes, resized to `IMAGE_SIZE` × `IMAGE_SIZE`."""
    image = resample(convert_format(sample.read(), "RGB"), IMAGE_SIZE, IMAGE_SIZE)
    return image, sample.boxes * np.tile([IMAGE_SIZE / sample.width, IMAGE_SIZE / sample.height], 2)


def restore_aspect_ratio(
    image: np.ndarray, boxes: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Resize a photograph that was stretched to a square to a camera's aspect ratio, and pad it to a square again.

    Args:
        image: the stretched photograph. The padding is black, or replicates its top and bottom rows.
        boxes: (N, 4) as (x0, y0, x1, y1).
        rng: the source of the aspect ratio, the vertical offset and the padding mode.

    Returns:
        The new image and its (N, 4) boxes.
    """
    height = round(IMAGE_SIZE / rng.uniform(1.3, 1.8))
    top = int(rng.integers(IMAGE_SIZE - height + 1))
    bottom = IMAGE_SIZE - height - top
    border_type = cv2.BORDER_CONSTANT if rng.random() < _BLACK_PADDING_PROBABILITY else cv2.BORDER_REPLICATE
    padded = cv2.copyMakeBorder(resample(image, IMAGE_SIZE, height), top, bottom, 0, 0, border_type)
    return padded, boxes * np.tile([1, height / IMAGE_SIZE], 2) + np.tile([0, top], 2)


def equalize_contrast(image: np.ndarray, clip_limit: float) -> np.ndarray:
    """Apply contrast-limited adaptive histogram equalization (CLAHE) to the HSV value of `image`."""
    hsv = cv2.cvtColor(image, cv2.COLOR_RGB2HSV)
    hsv[..., 2] = cv2.createCLAHE(clip_limit).apply(hsv[..., 2])
    return cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB)


def iter_negative_images(image: np.ndarray, boxes: np.ndarray) -> Iterator[np.ndarray]:
    """Yield `image` without the rows that intersect the (N, 4) `boxes`, then without the columns that do.

    Each result is restored to the original size, or skipped if too little of the image remains.
    """
    indices = np.arange(IMAGE_SIZE)[:, None, None]
    # (IMAGE_SIZE, N, 2), whether each index is within each box's x range and y range.
    is_in_box = (indices > boxes[:, :2] - _BOX_MARGIN_PIXELS) & (indices < boxes[:, 2:] + _BOX_MARGIN_PIXELS)
    keep_columns, keep_rows = ~is_in_box.any(axis=1).T
    if keep_rows.mean() >= _MIN_REMAINING_FRACTION:
        yield resample(image[keep_rows], IMAGE_SIZE, IMAGE_SIZE)
    if keep_columns.mean() >= _MIN_REMAINING_FRACTION:
        yield np.pad(image[:, keep_columns], ((0, 0), (0, IMAGE_SIZE - keep_columns.sum()), (0, 0)), "symmetric")


def _sample_shape_mask(rng: np.random.Generator) -> np.ndarray:
    """Return the uint8 mask of an ellipse, a quadrilateral or a rectangle."""
    mask = np.zeros((IMAGE_SIZE, IMAGE_SIZE), np.uint8)
    center = rng.uniform(0, IMAGE_SIZE, 2)
    size = IMAGE_SIZE * 0.7 * 0.04 ** rng.random(2)
    random_value = rng.random()
    angle = rng.normal(0, 2) if rng.random() < 0.7 else rng.uniform(0, 180)
    rotated_box = (center.tolist(), size.tolist(), angle)
    if random_value < 0.2:
        return cv2.ellipse(mask, rotated_box, 1, -1)
    corners, jitter = cv2.boxPoints(rotated_box), rng.normal(0, 0.15, (4, 2)) * size
    if random_value < 0.5:
        corners = corners + jitter
    return cv2.fillPoly(mask, [corners.astype(np.int32)], 1)


def generate_clutter(photographs: list[np.ndarray], rng: np.random.Generator) -> np.ndarray:
    """Generate a negative image: overlapping plain and textured shapes, or a photograph rotated by 90° steps."""

    def sample_rotated_photograph() -> np.ndarray:
        return np.ascontiguousarray(np.rot90(photographs[rng.integers(len(photographs))], rng.integers(1, 4)))

    def sample_texture(photograph_probability: float) -> np.ndarray:
        if rng.random() < photograph_probability:
            return sample_rotated_photograph()
        color = rng.uniform(0, 255) + rng.normal(0, rng.choice([8, 60]), 3)
        color_grid = (color + rng.normal(0, 14, (3, 3, 1))).clip(0, 255).astype(np.uint8)
        return cv2.resize(color_grid, (IMAGE_SIZE, IMAGE_SIZE))

    if rng.random() < 0.3:
        return sample_rotated_photograph()
    image = sample_texture(photograph_probability=0.3)
    for _ in range(rng.integers(8, 50)):
        cv2.copyTo(sample_texture(photograph_probability=0.2), _sample_shape_mask(rng), image)
    return cv2.GaussianBlur(image, (0, 0), rng.uniform(0.4, 1.0))


def _save_image(image: np.ndarray, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(image).save(path, compress_level=1, quality=95)


def write_background_classes(samples: list[Sample], directory: Path, rng: np.random.Generator) -> None:
    """Write negative images derived from `samples`, in one subdirectory of `directory` per background class."""
    resized_samples = [read_resized_sample(sample) for sample in samples]
    photographs = [image for image, _ in resized_samples]
    negatives = [negative for image, boxes in resized_samples for negative in iter_negative_images(image, boxes)]
    clutter_count = min(len(samples) * 2 // 3, _MAX_CLUTTER_IMAGE_COUNT)
    images_by_class = {
        "clutter": [generate_clutter(photographs, rng) for _ in range(clutter_count)],
        "coast": [image for index, image in enumerate(negatives) if index % 4],
        "fog": [add_fog(image, rng) for image in negatives[::4]],
    }
    for class_name, images in images_by_class.items():
        for index, image in enumerate(images):
            _save_image(image, directory / class_name / f"{index:04d}.jpg")


def write_wide_dataset(dataset: Dataset, directory: Path, rng: np.random.Generator) -> None:
    """Write a YOLO copy of `dataset` with restored aspect ratios, in which some images are equalized.

    It has its own `val` split. Otherwise training would hold out copies of training images, which is data leakage.
    """
    image_directories = {split: f"images/{split}" for split in ("train", "val")}
    for split, image_directory in image_directories.items():
        label_directory = directory / "labels" / split
        label_directory.mkdir(parents=True)
        for index, sample in enumerate(dataset.get_samples(split)):
            image, boxes = read_resized_sample(sample)
            if rng.random() < _EQUALIZATION_PROBABILITY:
                image = equalize_contrast(image, clip_limit=rng.uniform(2, 8))
            image, boxes = restore_aspect_ratio(image, boxes, rng)
            _save_image(image, directory / image_directory / f"{index:04d}.jpg")
            yolo_boxes = np.column_stack([(boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]]) / IMAGE_SIZE
            np.savetxt(label_directory / f"{index:04d}.txt", np.column_stack([sample.classes, yolo_boxes]), "%g")
    (directory / "data.yaml").write_text(yaml.safe_dump(image_directories | {"names": dataset.class_names}))


def write_test_negatives(dataset: Dataset, directory: Path) -> None:
    """Write negative images derived from the `test` split under the "fog" condition, for counting false positives."""
    samples = apply_condition(dataset, "fog").get_samples("test")
    negatives = (image for sample in samples for image in iter_negative_images(*read_resized_sample(sample)))
    for index, image in enumerate(negatives):
        _save_image(image, directory / f"{index:04d}.png")


def main() -> None:
    """Parse the command line, and write the three sets."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a dataset with train and val splits, and test for empty/")
    parser.add_argument("--out", type=Path, required=True, help="a new directory, for scenery/, wide/ and empty/")
    args = parser.parse_args()
    if args.out.exists():
        parser.error(f"--out: {args.out} already exists")
    dataset = load_dataset(args.data)
    write_background_classes(dataset.get_samples("train"), args.out / "scenery", np.random.default_rng(0))
    write_wide_dataset(dataset, args.out / "wide", np.random.default_rng(1))
    if "test" in dataset.splits:
        write_test_negatives(dataset, args.out / "empty")


if __name__ == "__main__":
    main()
