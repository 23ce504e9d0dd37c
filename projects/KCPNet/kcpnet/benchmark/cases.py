"""Inputs of the native operators, generators of synthetic inputs, and the tolerances of their results."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from ..ops import measure_hulls, visual_features


@dataclass(frozen=True)
class OperatorCase:
    """The arguments of one operator call. The fields are the parameters of `visual_features`."""

    images: Tensor
    rois: Tensor
    image_sizes: Tensor | None = None
    beta: float = 2.0
    value_range: tuple[float, float] | None = None

    def compute_features(self, implementation: Callable[..., Tensor] = visual_features) -> Tensor:
        """Return the (N, 84) features from a function with the signature of `visual_features`."""
        return self._call(partial(implementation, beta=self.beta))

    def estimate_rotated_boxes(self, implementation: Callable[..., Tensor] = measure_hulls) -> Tensor:
        """Return the (N, 5) rotated boxes from a function with the signature of `measure_hulls`."""
        return self._call(implementation)

    def to(self, device: str) -> "OperatorCase":
        """Return the case with all tensors on `device`."""
        image_sizes = None if self.image_sizes is None else self.image_sizes.to(device)
        return replace(self, images=self.images.to(device), rois=self.rois.to(device), image_sizes=image_sizes)

    def limit_rois(self, max_count: int) -> "OperatorCase":
        """Return the case with only its first `max_count` RoIs."""
        return replace(self, rois=self.rois[:max_count])

    def _call(self, implementation: Callable[..., Tensor]) -> Tensor:
        if self.value_range is None:  # The references and baselines do not have this parameter.
            return implementation(self.images, self.rois, self.image_sizes)
        return implementation(self.images, self.rois, self.image_sizes, value_range=self.value_range)


def make_case(
    images: ArrayLike, rois: ArrayLike, image_sizes: ArrayLike | None = None, beta: float = 2.0
) -> OperatorCase:
    """Create a case on the CPU, converting the (B, H, W) `images` to uint8 and the (N, 5) `rois` to float32."""
    return OperatorCase(
        torch.from_numpy(np.asarray(images, np.uint8)),
        torch.from_numpy(np.asarray(rois, np.float32)),
        None if image_sizes is None else torch.tensor(image_sizes),
        beta,
    )


def assert_features_close(actual: Tensor, expected: Tensor) -> None:
    """Assert that two (N, 84) feature tensors are equal within the documented tolerance."""
    torch.testing.assert_close(actual.cpu(), expected.cpu(), rtol=1e-4, atol=1e-4)


def assert_rotated_boxes_close(actual: Tensor, expected: Tensor) -> None:
    """Assert that two (N, 5) rotated box tensors are equal within the documented tolerance."""
    torch.testing.assert_close(actual.cpu(), expected.cpu(), rtol=1e-6, atol=1e-5, equal_nan=True)


def make_pattern(name: str, height: int, width: int, rng: np.random.Generator) -> np.ndarray:
    """Generate a synthetic test pattern.

    Args:
        name: "noise", "faint_noise", "blobs", "flat", "checkerboard", "rings", "diagonals", "comb", "ramp" or "specks".
        height: the image height in pixels.
        width: the image width in pixels.
        rng: the generator for the random patterns.

    Returns:
        A uint8 array of shape (height, width).
    """
    y, x = np.indices((height, width), dtype=np.int32)
    generators = {
        "noise": lambda: rng.integers(0, 256, (height, width)),
        "faint_noise": lambda: rng.integers(0, rng.choice([2, 5, 30, 60]), (height, width)) + rng.integers(190),
        "blobs": lambda: rng.integers(0, 256, (height // 5 + 1, width // 3 + 1))[y // 5, x // 3],
        "flat": lambda: np.full((height, width), rng.choice([0, 77, 255])),
        "checkerboard": lambda: (x + y) % 2 * 255,
        "rings": lambda: np.hypot(x - width / 2, y - height / 2) // 3 % 2 * 200,
        "diagonals": lambda: ((x - y) % 7 == 0) * 180,
        "comb": lambda: ((x % 2 == 0) | (y % 19 == 18)) * 90,
        "ramp": lambda: (x + y) % 256,
        "specks": lambda: (rng.random((height, width)) < 0.004) * 255,
    }
    return generators[name]().astype(np.uint8)


def make_random_rois(
    count: int, shape: tuple[int, ...], min_side: float, max_side: float, rng: np.random.Generator
) -> np.ndarray:
    """Generate RoIs at uniformly random positions, assigned to the images round-robin.

    Args:
        count: the number of RoIs.
        shape: the shape (B, H, W) of the images.
        min_side: the lower bound of the log-uniform widths and heights, in pixels.
        max_side: the upper bound. Widths and heights are also limited to the image size.
        rng: the random generator.

    Returns:
        A float64 array of shape (count, 5) with rows (image index, x0, y0, x1, y1).
    """
    image_count, height, width = shape
    image_size = np.array([width, height])
    sizes = np.minimum(np.exp(rng.uniform(math.log(min_side), math.log(max_side), (count, 2))), image_size)
    top_left = rng.random((count, 2)) * (image_size - sizes)
    return np.column_stack([np.arange(count) % image_count, top_left, top_left + sizes])
