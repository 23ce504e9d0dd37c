"""Weighted sampling of images and objects from concatenated datasets."""

from collections.abc import Sequence

import numpy as np

from ..errors import ConfigError
from .dataset import Sample


def sample_index(cumulative_weights: np.ndarray, rng: np.random.Generator) -> int:
    """Draw an index with probability proportional to its weight, given the (N,) cumulative sums of the weights."""
    return int(cumulative_weights.searchsorted(rng.random() * cumulative_weights[-1]))


class WeightedDatasetSampler:
    """Draws a dataset by its weight, then one of its images or objects uniformly.

    Args:
        samples: the training samples, whose `dataset_index` identifies their dataset.
        weights: DATASETS.SHARES, one sampling weight per dataset. If empty, a dataset's weight is the square root of
            its image count, so that a small dataset is neither neglected nor overfitted.

    Attributes:
        is_single_dataset: whether there is only one dataset.

    Raises:
        ConfigError: if `weights` has the wrong length or a negative value, or is 0 for every dataset with objects.
    """

    def __init__(self, samples: list[Sample], weights: Sequence[float]) -> None:
        image_datasets = np.array([sample.dataset_index for sample in samples], dtype=np.int64)
        image_counts = np.bincount(image_datasets)
        if weights and (len(weights) != len(image_counts) or min(weights) < 0):
            raise ConfigError(
                f"DATASETS.SHARES needs {len(image_counts)} non-negative weights, one for each training dataset"
            )
        dataset_weights = np.array(weights or np.sqrt(image_counts), dtype=np.float64)

        def accumulate_weights(dataset_indices: np.ndarray) -> np.ndarray:
            return (dataset_weights[dataset_indices] / np.bincount(dataset_indices)[dataset_indices]).cumsum()

        self.is_single_dataset = len(image_counts) == 1
        self._objects = [
            (index, box_index) for index, sample in enumerate(samples) for box_index in range(len(sample.boxes))
        ]
        self._cumulative_image_weights = accumulate_weights(image_datasets)
        self._cumulative_object_weights = accumulate_weights(image_datasets[[index for index, _ in self._objects]])
        if self._objects and not self._cumulative_object_weights[-1]:
            raise ConfigError("DATASETS.SHARES is 0 for every dataset that has labeled objects")

    def sample_image(self, rng: np.random.Generator) -> int:
        """Draw an image, and return its index in `samples`."""
        return sample_index(self._cumulative_image_weights, rng)

    def sample_object(self, rng: np.random.Generator) -> tuple[int, int]:
        """Draw an object, and return its image's index in `samples` and its index in that image."""
        return self._objects[sample_index(self._cumulative_object_weights, rng)]
