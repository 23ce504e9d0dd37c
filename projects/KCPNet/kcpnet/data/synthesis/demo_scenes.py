"""Synthetic infrared sea scenes, so that the demo, the tests and the benchmarks need no dataset."""

from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import torch
from torch.nn import functional as F

_UPSAMPLING_FACTOR = 2  # As in ISDD, the sensor has half the resolution of the stored image.


def _resize_bicubic(array: np.ndarray, size: int) -> np.ndarray:
    return F.interpolate(torch.from_numpy(array)[None, None], (size, size), mode="bicubic")[0, 0].numpy()


def _generate_fractal_noise(rng: np.random.Generator, size: int, feature_size: int, persistence: float) -> np.ndarray:
    """Return (size, size) noise of zero mean and unit variance, with features of up to `feature_size` pixels."""
    octaves = []
    for octave in range(max(int(np.log2(feature_size)), 1)):
        grid_size = size * 2**octave // feature_size + 2
        octaves.append(persistence**octave * _resize_bicubic(rng.normal(size=(grid_size, grid_size)), size))
    noise = np.sum(octaves, axis=0)
    return (noise - np.mean(noise)) / np.std(noise)


def _add_ship(scene: np.ndarray, center: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Draw a ship into `scene`, with a wake half of the time, and return its (4,) axis-aligned box."""
    length, heading = rng.uniform(6, 18), rng.uniform(0, 2 * np.pi)
    beam = max(length / rng.uniform(4, 6), 1.8)
    intensity = np.exp(rng.uniform(np.log(25), np.log(170)))
    cos, sin = np.cos(heading), np.sin(heading)
    y, x = np.indices(scene.shape) + 0.5 - center[::-1, None, None]
    along, across = x * cos + y * sin, y * cos - x * sin
    half_beam = beam / 2 * np.clip((length / 2 - along) / beam, 0.35, 1)
    alpha = np.clip(length / 2 - abs(along) + 0.5, 0, 1) * np.clip(half_beam - abs(across) + 0.5, 0, 1)
    scene += intensity * alpha * rng.uniform(0.75, 1.1, scene.shape)
    if rng.random() < 0.5:
        astern = np.maximum(-along - length / 2, 0)
        wake_profile = np.exp(-((across / (beam / 2 + 0.05 * astern)) ** 2))
        scene += intensity * rng.uniform(0.1, 0.35) * (astern > 0) * np.exp(-astern / (1.5 * length)) * wake_profile
    half_size = np.abs([[cos, sin], [sin, cos]]) @ [length / 2, beam / 2]
    return np.concatenate([center - half_size - 0.5, center + half_size + 0.5])


def generate_scene(rng: np.random.Generator, size: int = 256) -> tuple[np.ndarray, np.ndarray]:
    """Generate a grayscale sea scene with up to six ships, and at random with wakes, clouds and a coast.

    Args:
        rng: the source of all randomness.
        size: the image's width and height, in pixels.

    Returns:
        The uint8 (size, size) image, and the ships' (N, 4) boxes as (x0, y0, x1, y1).
    """
    sensor_size = size // _UPSAMPLING_FACTOR
    shape = (sensor_size, sensor_size)
    scene = rng.uniform(10, 70) + 2 * _generate_fractal_noise(rng, sensor_size, 64, 0.6)
    scene += rng.normal(0, rng.uniform(0.4, 2.5), shape)
    is_occupied = np.zeros(shape, dtype=bool)
    if rng.random() < 0.35:
        land = np.clip(12 * (_generate_fractal_noise(rng, sensor_size, 128, 0.5) - rng.uniform(0.5, 1.2)), 0, 1)
        scene += land * (rng.uniform(40, 110) + 22 * _generate_fractal_noise(rng, sensor_size, 16, 0.9))
        is_occupied |= land > 0
    if rng.random() < 0.4:
        cloud = np.maximum(_generate_fractal_noise(rng, sensor_size, 32, 0.65) - rng.uniform(0.8, 1.8), 0)
        scene += rng.uniform(60, 160) * cloud
        is_occupied |= cloud > 0.15
    boxes = []
    for center in rng.uniform(11, sensor_size - 11, (rng.integers(0, 7), 2)):
        x, y = center.astype(int)
        window = np.s_[y - 10 : y + 10, x - 10 : x + 10]
        if not is_occupied[window].any():
            is_occupied[window] = True
            boxes.append(_add_ship(scene, center, rng))
    image = _resize_bicubic(scene, size).round().clip(0, 255).astype(np.uint8)
    return image, (np.reshape(boxes, (-1, 4)) * size / sensor_size).round().clip(0, size)


def _write_voc_annotation(path: Path, boxes: np.ndarray) -> None:
    root = ElementTree.Element("annotation")
    for box in boxes:
        object_element = ElementTree.SubElement(root, "object")
        ElementTree.SubElement(object_element, "name").text = "ship"
        box_element = ElementTree.SubElement(object_element, "bndbox")
        for tag, value in zip(("xmin", "ymin", "xmax", "ymax"), box, strict=True):
            ElementTree.SubElement(box_element, tag).text = f"{value:g}"
    ElementTree.ElementTree(root).write(path)


def write_demo_dataset(directory: Path, image_counts: dict[str, int], size: int = 256, seed: int = 0) -> None:
    """Write scenes from `generate_scene` as a Pascal VOC dataset.

    Args:
        directory: the dataset's root, which is created if necessary.
        image_counts: the number of images in each split, by split name.
        size: the images' width and height, in pixels.
        seed: the random seed.
    """
    # The operator benchmark imports this module where only PyTorch and NumPy are installed.
    from PIL import Image  # noqa: PLC0415

    for subdirectory in ("JPEGImages", "Annotations", "ImageSets/Main"):
        (directory / subdirectory).mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(seed)
    for split, image_count in image_counts.items():
        names = [f"{split}_{index:04d}" for index in range(image_count)]
        (directory / "ImageSets" / "Main" / f"{split}.txt").write_text("".join(f"{name}\n" for name in names))
        for name in names:
            image, boxes = generate_scene(rng, size)
            Image.fromarray(image).save(directory / "JPEGImages" / f"{name}.png", compress_level=1)
            _write_voc_annotation(directory / "Annotations" / f"{name}.xml", boxes)
