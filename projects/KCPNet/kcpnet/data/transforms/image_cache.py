"""An in-memory cache of preprocessed training images and of the values that are derived from them."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import torch
from detectron2.config import CfgNode

from ...imagery.preparation import PreprocessingConfig, preprocess_image
from ...imagery.resampling import exact_zoom, resize
from ...ops import measure_hulls
from ...ops.grayscale import to_grayscale
from ...structures.annotations import Annotations, estimate_box_tightness
from ...structures.rotated_boxes import is_known
from ..dataset import Sample, concatenate_annotations
from ..samplers import WeightedDatasetSampler
from .crops import compute_clutter_map

_MAX_CACHE_BYTES = 1 << 30


class TrainingImageCache:
    """Preprocesses each training image once. Images that do not fit into 1 GiB are preprocessed on every access.

    Every method takes `index`, an index into `samples`.

    Args:
        cfg: the config, after `fit_config`.
        samples: the training samples.

    Attributes:
        samples: the training samples.
        min_sizes: INPUT.MIN_SIZE_TRAIN, the target lengths of the shorter side. [0] keeps each image's size.
        preprocessing: the model's preprocessing, with the largest training size in place of the test size.
        sampler: draws from `samples` by DATASETS.SHARES.
    """

    def __init__(self, cfg: CfgNode, samples: list[Sample]) -> None:
        self.samples = samples
        self.min_sizes: list[int] = list(cfg.INPUT.MIN_SIZE_TRAIN) or [0]
        self.preprocessing = replace(
            PreprocessingConfig.from_config(cfg), min_size=max(self.min_sizes), max_size=cfg.INPUT.MAX_SIZE_TRAIN
        )
        self.sampler = WeightedDatasetSampler(samples, cfg.DATASETS.SHARES)
        self._images: dict[int, tuple[np.ndarray, float]] = {}
        self._cached_bytes = 0
        self._clutter_maps: dict[int, np.ndarray] = {}
        self._rotated_annotations: dict[int, Annotations] = {}
        self._tightness_by_dataset: dict[int, float] = {}

    def _get_largest_image(self, index: int) -> tuple[np.ndarray, float]:
        """Return the image at the largest of `min_sizes`, and its scale factor."""
        if index in self._images:
            return self._images[index]
        # `TrainingMapper` dehazes, because that must follow its fog augmentation.
        image, scale_factor = preprocess_image(replace(self.preprocessing, dehaze=False), self.samples[index].read())
        if self._cached_bytes + image.nbytes <= _MAX_CACHE_BYTES:
            self._images[index] = image, scale_factor
            self._cached_bytes += image.nbytes
        return image, scale_factor

    def get_image(self, index: int, min_size: int) -> tuple[np.ndarray, float]:
        """Return a preprocessed image, without dehazing.

        Args:
            index: the sample's index.
            min_size: the target length of the shorter side, at most the largest of `min_sizes`.

        Returns:
            The uint8 (H, W, C) image, and the factor from the sample's coordinates to its coordinates.
        """
        image, scale_factor = self._get_largest_image(index)
        if min_size == self.preprocessing.min_size:
            return image, scale_factor
        sample = self.samples[index]
        target_factor = replace(self.preprocessing, min_size=min_size).get_resize_factor(sample.height, sample.width)
        relative_factor = float(exact_zoom(target_factor / scale_factor))
        return resize(image, relative_factor), scale_factor * relative_factor

    def get_clutter_map(self, index: int) -> np.ndarray:
        """Return the `compute_clutter_map` of an image."""
        if index not in self._clutter_maps:
            image, _ = self._get_largest_image(index)
            self._clutter_maps[index] = compute_clutter_map(image)
        return self._clutter_maps[index]

    def get_rotated_annotations(self, index: int) -> Annotations:
        """Return a sample's annotations, with each unknown rotated box estimated from the pixels by `measure_hulls`."""
        annotations = self.samples[index].annotations
        if is_known(annotations.rotated_boxes).all():
            return annotations
        if index not in self._rotated_annotations:
            image, scale = self._get_largest_image(index)
            batch = torch.tensor(image).permute(2, 0, 1)[None].float()
            gray = to_grayscale(batch, self.preprocessing.image_format).round().byte()
            rois = torch.tensor(np.insert(annotations.boxes * scale, 0, 0, axis=1), dtype=torch.float32)
            estimated = measure_hulls(gray, rois).numpy() / (scale, scale, scale, scale, 1)
            rotated_boxes = np.where(np.isnan(annotations.rotated_boxes), estimated, annotations.rotated_boxes)
            self._rotated_annotations[index] = replace(annotations, rotated_boxes=rotated_boxes)
        return self._rotated_annotations[index]

    def get_box_tightness(self, index: int) -> float:
        """Return the `estimate_box_tightness` of the dataset that a sample belongs to."""
        dataset_index = self.samples[index].dataset_index
        if dataset_index not in self._tightness_by_dataset:
            samples = [sample for sample in self.samples if sample.dataset_index == dataset_index]
            self._tightness_by_dataset[dataset_index] = estimate_box_tightness(concatenate_annotations(samples))
        return self._tightness_by_dataset[dataset_index]

    def preload(self) -> None:
        """Fill the cache before the worker processes start, so that they share it and do not each read every image."""

        def load_image(index: int) -> None:
            if self._cached_bytes < 0.9 * _MAX_CACHE_BYTES:
                self.get_clutter_map(index)

        with ThreadPoolExecutor() as pool:
            list(pool.map(load_image, range(len(self.samples))))
