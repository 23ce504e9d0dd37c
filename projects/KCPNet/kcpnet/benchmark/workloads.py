"""The inputs of the operator benchmarks."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from ..data.synthesis.demo_scenes import generate_scene
from .cases import OperatorCase, make_case, make_pattern, make_random_rois

ROIS_PER_IMAGE = 256
# The bounds of the RoI sides in pixels, in the "ship" and the "mixed" workload.
_MIN_ROI_SIDE = 8
_MAX_SHIP_ROI_SIDE = 40
_MAX_MIXED_ROI_SIDE = 160
_JITTER_STD_PIXELS = 1.5

_NamedCases = Iterator[tuple[str, OperatorCase]]


@dataclass(frozen=True)
class SceneBatch:
    """Grayscale images with their ground truth.

    Attributes:
        images: uint8 array of shape (B, H, W), zero-padded.
        image_sizes: (B, 2) heights and widths without padding.
        gt_boxes: for each image, an (N, 4) array of x0, y0, x1, y1 in pixels.
    """

    images: np.ndarray
    image_sizes: np.ndarray
    gt_boxes: list[np.ndarray]


def load_scenes(directory: str | Path | None, count: int = 16, bands: Sequence[int] = ()) -> SceneBatch:
    """Load a seeded random sample of a dataset's training images.

    Args:
        directory: the dataset directory. If it is None, the scenes are generated.
        count: the number of images.
        bands: the bands to read from multi-band images.
    """
    rng = np.random.default_rng(0)
    if directory is None:
        scenes = [generate_scene(rng, 500) for _ in range(count)]
    else:
        # These need rasterio, which is optional for the operator benchmarks.
        from ..data.loading import load_dataset  # noqa: PLC0415
        from ..imagery.images import convert_format  # noqa: PLC0415

        samples = load_dataset(directory, bands).get_samples("train")
        samples = [samples[index] for index in rng.choice(len(samples), count, replace=len(samples) < count)]
        scenes = [(convert_format(sample.read(), "L")[..., 0], sample.boxes) for sample in samples]
    image_sizes = np.array([image.shape for image, _ in scenes])
    images = np.zeros((count, *image_sizes.max(axis=0)), np.uint8)
    for padded, (image, _) in zip(images, scenes, strict=True):
        padded[: image.shape[0], : image.shape[1]] = image
    return SceneBatch(images, image_sizes, [boxes for _, boxes in scenes])


def _sample_rois(
    scenes: SceneBatch, roi_count: int, min_side: float, max_side: float, gt_fraction: float
) -> OperatorCase:
    """Create a case in which `gt_fraction` of the RoIs are jittered ground-truth boxes, and the others are random."""
    rng = np.random.default_rng(0)
    image_count = min(math.ceil(roi_count / ROIS_PER_IMAGE), len(scenes.images))
    rois = np.empty((roi_count, 5))
    for index in range(image_count):
        image_rois = rois[index::image_count]
        image_rois[:] = make_random_rois(len(image_rois), (1, *scenes.image_sizes[index]), min_side, max_side, rng)
        image_rois[:, 0] = index
        if len(scenes.gt_boxes[index]):
            gt_count = int(len(image_rois) * gt_fraction)
            gt_boxes = rng.choice(scenes.gt_boxes[index], gt_count)
            image_rois[:gt_count, 1:] = gt_boxes + rng.normal(0, _JITTER_STD_PIXELS, (gt_count, 4))
    return make_case(scenes.images[:image_count], rng.permutation(rois), scenes.image_sizes[:image_count])


def make_workload(scenes: SceneBatch, roi_count: int, max_side: float = _MAX_SHIP_ROI_SIDE) -> OperatorCase:
    """Create a case that resembles the RoIs of a training step.

    Args:
        scenes: the images and their ground truth.
        roi_count: the number of RoIs. A quarter are jittered ground-truth boxes, and the others are random.
        max_side: the maximum side of a random RoI in pixels.
    """
    return _sample_rois(scenes, roi_count, _MIN_ROI_SIDE, max_side, gt_fraction=0.25)


def _get_default_roi_count(scenes: SceneBatch) -> int:
    return len(scenes.images) * ROIS_PER_IMAGE


def _tile_first_image(scenes: SceneBatch, side: int) -> np.ndarray:
    """Repeat the first image to fill an array of shape (1, side, side)."""
    height, width = scenes.image_sizes[0]
    tiled = np.tile(scenes.images[0, :height, :width], (math.ceil(side / height), math.ceil(side / width)))
    return np.ascontiguousarray(tiled[None, :side, :side])


def _make_large_roi_case(scenes: SceneBatch) -> OperatorCase:
    return make_case(_tile_first_image(scenes, 3000), [[0, 400, 400, 2448, 2448]])


def _iter_workload_cases(scenes: SceneBatch) -> _NamedCases:
    yield "ship", make_workload(scenes, _get_default_roi_count(scenes))
    yield "mixed", make_workload(scenes, _get_default_roi_count(scenes), _MAX_MIXED_ROI_SIDE)


def _iter_roi_count_cases(scenes: SceneBatch) -> _NamedCases:
    for roi_count in (1, 10, 100, 1000, 10_000, 100_000):
        yield str(roi_count), make_workload(scenes, roi_count)


def _iter_roi_size_cases(scenes: SceneBatch) -> _NamedCases:
    for side in (1, 4, 16, 64, 256):
        roi_count = _get_default_roi_count(scenes) if side < 256 else 64
        yield f"{side} px", _sample_rois(scenes, roi_count, side, side, gt_fraction=0)
    yield "2048 px", _make_large_roi_case(scenes)


def _iter_image_size_cases(scenes: SceneBatch) -> _NamedCases:
    """Yield the same ten crops at each image size, by translating the RoIs by multiples of the tile size."""
    rng = np.random.default_rng(0)
    height, width = scenes.image_sizes[0]
    tile_size = np.array([width, height])
    rois = make_random_rois(10, (1, height, width), _MIN_ROI_SIDE, _MAX_SHIP_ROI_SIDE, rng)
    for side in (500, 2000, 10_000):
        offsets = rng.integers(0, np.maximum(side // tile_size, 1), (len(rois), 2)) * tile_size
        translated = rois.copy()
        translated[:, 1:] += np.tile(offsets, 2)
        yield f"{side} px", make_case(_tile_first_image(scenes, side), translated)


def _iter_content_cases(_scenes: SceneBatch) -> _NamedCases:
    rng = np.random.default_rng(0)
    for name in ("noise", "flat", "checkerboard", "comb"):
        images = make_pattern(name, 1024, 1024, rng)[None]
        rois = make_random_rois(ROIS_PER_IMAGE, (1, 500, 500), _MIN_ROI_SIDE, _MAX_MIXED_ROI_SIDE, rng)
        yield name, make_case(images[:, :500, :500].copy(), rois)
        yield f"{name}, 1024 px", make_case(images, [[0, 0, 0, 1024, 1024]])


def _iter_rotated_box_cases(scenes: SceneBatch) -> _NamedCases:
    yield "256 ships", _sample_rois(scenes, ROIS_PER_IMAGE, _MIN_ROI_SIDE, _MAX_SHIP_ROI_SIDE, gt_fraction=1)
    yield from _iter_workload_cases(scenes)
    yield "2048 px", _make_large_roi_case(scenes)


def _iter_bit_depth_cases(scenes: SceneBatch) -> _NamedCases:
    """Yield uint8 cases, and copies in other dtypes whose values are 257 times the gray levels."""
    rois = make_random_rois(10, (1, 5000, 5000), _MIN_ROI_SIDE, _MAX_SHIP_ROI_SIDE, np.random.default_rng(0))
    cases = {
        "ship": make_workload(scenes, _get_default_roi_count(scenes)),
        "5000 px": make_case(_tile_first_image(scenes, 5000), rois),
    }
    for name, case in cases.items():
        yield f"{name}, uint8", case
        for dtype_name in ("uint16", "float32"):
            images = (case.images.float() * 257).to(getattr(torch, dtype_name))
            yield f"{name}, {dtype_name}", replace(case, images=images, value_range=(0, 65535))


# Maps each value of `kcpnet bench --sweep` to the generator of its named cases.
SWEEPS: dict[str, Callable[[SceneBatch], _NamedCases]] = {
    "workload": _iter_workload_cases,
    "threads": _iter_workload_cases,
    "roi_count": _iter_roi_count_cases,
    "roi_size": _iter_roi_size_cases,
    "image_size": _iter_image_size_cases,
    "content": _iter_content_cases,
    "hulls": _iter_rotated_box_cases,
    "depth": _iter_bit_depth_cases,
}
