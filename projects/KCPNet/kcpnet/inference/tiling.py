"""Splitting a scene into overlapping tiles of equal size, and merging the detections of those tiles."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise, product
from typing import NamedTuple

import numpy as np
import shapely

from ..structures import Detections, Window
from ..structures.iou import box_iou
from ..structures.rotated_boxes import get_axis_vectors

_BLOCK_SIZE = 4096  # Approximate pixels per side of the group of tiles that one read covers.
_DUPLICATE_IOU_THRESHOLD = 0.5
_MIN_BEAM_PIXELS = 2


class Tile(NamedTuple):
    """One network input.

    Attributes:
        window: the pixels that the network receives. It may extend into the padding of the scene.
        core: the part of `window` whose detections this tile reports. The cores partition the scene.
    """

    window: Window
    core: Window


class _Span(NamedTuple):
    """The extent of a tile and of its core along one axis."""

    start: int
    size: int
    core_start: int
    core_size: int


def round_up(length: float, multiple: int) -> int:
    """Return the smallest multiple of `multiple` that is at least `length`."""
    return multiple * math.ceil(length / multiple)


@dataclass(frozen=True)
class Tiling:
    """A tile grid that is aligned with the network's stride, so that tiles share the feature grid of the whole scene.

    Attributes:
        tile_size: the side of a tile in pixels. It is increased to three times the overlap if it is smaller.
        margin: the minimum distance in pixels between a tile's core and its interior edges.
        size_divisibility: tiles start and end at multiples of this, and the scene is padded to one.
        allow_smaller_tiles: use the smallest tiles that cover the scene without increasing their number.
    """

    tile_size: int
    margin: int
    size_divisibility: int
    allow_smaller_tiles: bool = True

    @property
    def core_tolerance(self) -> int:
        """The distance in pixels beyond its core within which a tile still reports detections.

        Without it, a ship is lost if each of two adjacent tiles locates its center just inside the other's core.
        """
        return self.margin // 4

    def _split_axis(self, length: int) -> list[_Span]:
        padded_length = round_up(length, self.size_divisibility)
        overlap = 2 * round_up(self.margin, self.size_divisibility)
        size = max(round_up(self.tile_size, self.size_divisibility), 3 * overlap)
        if padded_length <= size:
            return [_Span(0, padded_length, 0, length)]
        count = math.ceil((padded_length - overlap) / (size - overlap))
        if self.allow_smaller_tiles:
            size = round_up((padded_length - overlap) / count, self.size_divisibility) + overlap
        starts = [min(index * (size - overlap), padded_length - size) for index in range(count)]
        seams = [0, *((start + size + next_start) // 2 for start, next_start in pairwise(starts)), length]
        return [
            _Span(start, size, core_start, core_end - core_start)
            for start, (core_start, core_end) in zip(starts, pairwise(seams), strict=True)
        ]

    def _group_spans(self, length: int) -> list[list[_Span]]:
        spans = self._split_axis(length)
        group_size = max(_BLOCK_SIZE // spans[0].size, 1)
        return [spans[start : start + group_size] for start in range(0, len(spans), group_size)]

    def compute_blocks(self, width: int, height: int) -> list[list[Tile]]:
        """Return the tiles of a `width` × `height` scene in row-major order, grouped into blocks of one read each."""
        return [
            [
                Tile(
                    Window(column.start, row.start, column.size, row.size),
                    Window(column.core_start, row.core_start, column.core_size, row.core_size),
                )
                for row, column in product(rows, columns)
            ]
            for rows, columns in product(self._group_spans(height), self._group_spans(width))
        ]

    def select_core_detections(self, detections: Detections, tile: Tile) -> Detections:
        """Return the `detections`, given in scene coordinates, whose centers are in the core of `tile` or near it."""
        offsets = detections.centers - tile.core[:2]
        is_inside = (offsets > -self.core_tolerance) & (offsets < np.add(tile.core[2:], self.core_tolerance))
        return detections[is_inside.all(axis=1)]


def _are_side_by_side(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return whether pairs of (N, 5) rotated boxes are offset laterally by more than half a beam."""
    beams = first[:, 3]
    lateral_offsets = np.abs((get_axis_vectors(first)[:, 1] * (second[:, :2] - first[:, :2])).sum(axis=1)) / beams
    return lateral_offsets > np.maximum(beams, _MIN_BEAM_PIXELS) / 2


def merge_tile_detections(tile_detections: Sequence[Detections]) -> np.ndarray:
    """Remove the duplicates that arise where tiles overlap.

    Args:
        tile_detections: the detections of each tile, in scene coordinates.

    Returns:
        Indices into `Detections.cat(tile_detections)` of the detections to keep, sorted by descending score.
    """
    detections = Detections.cat(tile_detections)
    order = np.argsort(-detections.scores, kind="stable")
    counts = [len(part) for part in tile_detections]
    if np.count_nonzero(counts) < 2:
        return order

    tile_indices = np.repeat(np.arange(len(counts)), counts)
    polygons = shapely.box(*detections.boxes.T)
    pairs = shapely.STRtree(polygons).query(polygons).T
    is_cross_tile = tile_indices[pairs[:, 0]] < tile_indices[pairs[:, 1]]
    is_same_class = detections.classes[pairs[:, 0]] == detections.classes[pairs[:, 1]]
    pairs = pairs[is_cross_tile & is_same_class]
    # Diagonal ships that are moored side by side can have nearly the same axis-aligned box.
    pairs = pairs[~_are_side_by_side(*detections.rotated_boxes[pairs.T])]
    ious = box_iou(*detections.boxes[pairs.T])
    duplicate_pairs = pairs[np.argsort(-ious, kind="stable")[: np.count_nonzero(ious > _DUPLICATE_IOU_THRESHOLD)]]

    # Match greedily by IoU. A detection matches at most one detection per other tile, so it cannot suppress a neighbor.
    keep = np.ones(len(detections), dtype=bool)
    matched: set[tuple[int, int]] = set()  # Pairs of detection index and the other tile's index.
    for first, second in duplicate_pairs:
        matches = {(first, tile_indices[second]), (second, tile_indices[first])}
        if matched.isdisjoint(matches):
            matched |= matches
            keep[second if detections.scores[first] >= detections.scores[second] else first] = False
    return order[keep[order]]
