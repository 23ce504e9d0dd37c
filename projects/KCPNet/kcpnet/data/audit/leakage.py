"""Detect data leakage: images in different splits that are duplicates or overlap on the ground.

Duplicates are detected by hashing. For overlaps, matching keypoint descriptors propose an offset between two images,
and the correlation of their texture at that offset verifies it.
"""

import hashlib
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import combinations

import cv2
import numpy as np
from scipy.spatial import KDTree

from ...imagery.images import convert_format
from ..dataset import MAIN_SPLITS, Dataset, Sample

_MAX_KEYPOINTS = 40  # Per image.
_DESCRIPTOR_RADIUS_PIXELS = 12
_DESCRIPTOR_GRID_SIZE = 6
_MAX_DESCRIPTOR_DISTANCE = 0.35
_MAX_VERIFIED_OFFSETS = 3  # Per image pair.
_MIN_CORRELATION = 0.8
_MIN_OVERLAP_FRACTION = 0.02

_Pair = tuple[int, int]  # Two image indices, ascending.


@dataclass(frozen=True)
class LeakedPair:
    """Two overlapping samples in different splits.

    Attributes:
        first, second: the samples, in the order train, val, test.
        splits: the names of their splits.
        overlap_fraction: the fraction of the smaller image's area that they have in common.
    """

    first: Sample
    second: Sample
    splits: tuple[str, str]
    overlap_fraction: float


def _compute_texture(image: np.ndarray) -> np.ndarray:
    """Apply a difference of Gaussians, compressed so that the water's texture weighs as much as one bright ship."""
    gray = convert_format(image, "L")[..., 0].astype(np.float32)
    return np.arcsinh(cv2.GaussianBlur(gray, (0, 0), 1.5) - cv2.GaussianBlur(gray, (0, 0), 4))


def _detect_keypoints(texture: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the (K, 2) strongest local maxima as (y, x), and their (K, D) unit-length descriptors."""
    radius = _DESCRIPTOR_RADIUS_PIXELS
    is_peak = (texture == cv2.dilate(texture, np.ones((15, 15)))) & (texture > 0.1)
    points = np.argwhere(is_peak[radius:-radius, radius:-radius]) + radius
    points = points[np.argsort(-texture[tuple(points.T)], kind="stable")[:_MAX_KEYPOINTS]]
    grid = np.linspace(-radius, radius, _DESCRIPTOR_GRID_SIZE).round().astype(int)
    patches = texture[points[:, 0, None, None] + grid[:, None], points[:, 1, None, None] + grid]
    descriptors = patches.reshape(-1, _DESCRIPTOR_GRID_SIZE**2)
    return points, descriptors / (np.linalg.norm(descriptors, axis=1, keepdims=True) + 1e-6)


def _propose_offsets(
    keypoints: list[tuple[np.ndarray, np.ndarray]], image_splits: list[str]
) -> dict[_Pair, list[tuple[float, int, int]]]:
    """Match descriptors between splits, and return each image pair's matches as (descriptor distance, dy, dx)."""
    image_indices = np.repeat(np.arange(len(keypoints)), [len(points) for points, _ in keypoints])
    points, descriptors = map(np.concatenate, zip(*keypoints, strict=True))
    keypoint_splits = np.array(image_splits)[image_indices]
    offsets = defaultdict(list)
    for first_split, second_split in combinations(dict.fromkeys(keypoint_splits), 2):
        references = np.flatnonzero(keypoint_splits == first_split)
        queries = np.flatnonzero(keypoint_splits == second_split)
        distances, neighbors = KDTree(descriptors[references]).query(
            descriptors[queries], k=3, eps=1, distance_upper_bound=_MAX_DESCRIPTOR_DISTANCE
        )
        for row, column in np.argwhere(np.isfinite(distances)):
            first, second = references[neighbors[row, column]], queries[row]
            dy, dx = points[first] - points[second]
            offsets[image_indices[first], image_indices[second]].append((distances[row, column], dy, dx))
    return offsets


def _verify_overlap(first: np.ndarray, second: np.ndarray, dy: int, dx: int) -> float:
    """Return the overlap fraction with the texture `second` at (`dy`, `dx`) in `first`, or 0 if they differ there."""
    first_part, second_part = first[max(dy, 0) :, max(dx, 0) :], second[max(-dy, 0) :, max(-dx, 0) :]
    height, width = np.minimum(first_part.shape, second_part.shape)
    a, b = (part[:height, :width].clip(-0.3, 0.3).ravel() for part in (first_part, second_part))
    is_correlated = a @ b > _MIN_CORRELATION * np.sqrt((a @ a) * (b @ b))
    return a.size / min(first.size, second.size) if is_correlated else 0.0


def find_split_leakage(dataset: Dataset) -> list[LeakedPair]:
    """Find duplicates, and translated crops at the same scale, between the train, val and test splits.

    Returns:
        The pairs, by descending overlap.
    """
    samples = [sample for split in MAIN_SPLITS for sample in dataset.splits.get(split, [])]
    splits = [split for split in MAIN_SPLITS for _ in dataset.splits.get(split, [])]
    indices_by_content, keypoints = defaultdict(list), []
    for index, sample in enumerate(samples):
        image = sample.read()
        indices_by_content[image.shape, hashlib.sha256(image.tobytes()).digest()].append(index)
        keypoints.append(_detect_keypoints(_compute_texture(image)))

    overlaps: dict[_Pair, float] = {}
    for duplicates in indices_by_content.values():
        # Pair each only with the first duplicate in each earlier split, because there can be thousands of blank images.
        first_by_split = {splits[index]: index for index in reversed(duplicates)}
        overlaps |= {(first, index): 1.0 for index in duplicates for first in first_by_split.values() if first < index}

    @lru_cache(maxsize=32)
    def load_texture(index: int) -> np.ndarray:
        return _compute_texture(samples[index].read())

    for (first, second), offsets in sorted(_propose_offsets(keypoints, splits).items()):
        for _, dy, dx in sorted(offsets)[:_MAX_VERIFIED_OFFSETS]:
            overlap = _verify_overlap(load_texture(first), load_texture(second), dy, dx)
            if overlap >= _MIN_OVERLAP_FRACTION:
                overlaps.setdefault((first, second), overlap)
                break
    return [
        LeakedPair(samples[first], samples[second], (splits[first], splits[second]), overlap)
        for (first, second), overlap in sorted(overlaps.items(), key=lambda item: -item[1])
        if splits[first] != splits[second]
    ]


def exclude_leaked_images(dataset: Dataset) -> Dataset:
    """Return a copy of `dataset` without the val and test images that overlap a training image.

    If one chip of a scene overlaps, the whole scene is removed.
    """
    leaked = {
        pair.second.parent_scene or pair.second for pair in find_split_leakage(dataset) if pair.splits[0] == "train"
    }
    filtered_splits = {
        name: [sample for sample in dataset.splits[name] if (sample.parent_scene or sample) not in leaked]
        for name in ("val", "test")
        if name in dataset.splits
    }
    note = f"excluding {len(leaked)} val and test images that overlap a training image"
    return replace(dataset, splits=dataset.splits | filtered_splits, notes=[*dataset.notes, note])
