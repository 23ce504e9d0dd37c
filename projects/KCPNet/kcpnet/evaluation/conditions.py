"""Deterministic image corruptions for robustness evaluation. Training uses a different fog model, `add_fog`."""

from dataclasses import replace
from functools import partial

import cv2
import numpy as np

from ..data import Dataset, Sample
from ..errors import ConfigError
from ..imagery.resampling import resample
from ..structures import Annotations, Window

_SHRINK_FACTOR = 4
_PADDING_GRAY_LEVEL = 128


def _read_foggy_image(sample: Sample, seed: int) -> np.ndarray:
    image, rng = sample.read(), np.random.default_rng(seed)
    transmission = cv2.resize(rng.uniform(0.15, 0.6, (4, 4)), (sample.width, sample.height))
    if image.ndim == 3:
        transmission = transmission[..., None]
    airlight = rng.uniform(180, 250)
    foggy = image * transmission + airlight * (1 - transmission) + rng.normal(0, 3, image.shape)
    return foggy.round().clip(0, 255).astype(np.uint8)


def _read_shrunk_image(sample: Sample, window: Window) -> np.ndarray:
    image = sample.read()
    padded = np.full_like(image, _PADDING_GRAY_LEVEL)
    padded[window.slices] = resample(image, window.width, window.height)
    return padded


def _shrink_sample(sample: Sample) -> Sample:
    width, height = max(sample.width // _SHRINK_FACTOR, 1), max(sample.height // _SHRINK_FACTOR, 1)
    window = Window((sample.width - width) // 2, (sample.height - height) // 2, width, height)
    matrix = np.array([[width / sample.width, 0, window.x], [0, height / sample.height, window.y]])

    def shrink_annotations(annotations: Annotations) -> Annotations:
        transformed = annotations.transform(matrix)
        return replace(transformed, boxes=transformed.boxes.astype(np.float32))

    return replace(
        sample,
        annotations=shrink_annotations(sample.annotations),
        crowds=shrink_annotations(sample.crowds),
        read=partial(_read_shrunk_image, sample, window),
    )


def apply_condition(dataset: Dataset, condition: str) -> Dataset:
    """Return a version of `dataset` whose images are corrupted when they are read.

    Args:
        dataset: is not modified.
        condition: "clear" changes nothing. "shrunk" downscales each image and its annotations by 4, and pads it with
            gray to its original size. "fog" adds synthetic fog that is seeded by the image's index in its split.

    Raises:
        ConfigError: if `condition` is unknown.
    """
    if condition == "clear":
        return dataset
    if condition not in ("shrunk", "fog"):
        raise ConfigError(f"the condition must be clear, shrunk or fog, not {condition!r}")

    def corrupt_sample(sample: Sample, index: int) -> Sample:
        sample = replace(sample, parent_scene=None)  # Each chip is corrupted separately, so chips are evaluated.
        if condition == "shrunk":
            return _shrink_sample(sample)
        return replace(sample, read=partial(_read_foggy_image, sample, index))

    splits = {
        name: [corrupt_sample(sample, index) for index, sample in enumerate(samples)]
        for name, samples in dataset.splits.items()
    }
    return replace(dataset, splits=splits)
