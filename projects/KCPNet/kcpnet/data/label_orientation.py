"""Determine whether the labels of an image with an EXIF orientation refer to its stored or its displayed pixels.

Annotation tools differ in this, and no format records it. The declared size does not settle it: Label Studio declares
the stored size for labels in displayed pixels, YOLO declares none, and a flip or a rotation by 180° does not change it.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from ..errors import KCPNetError
from ..imagery.io.orientation import DEFAULT_ORIENTATION, TRANSPOSED_ORIENTATIONS, apply_orientation
from .formats.labels import ImageRecord, ParsedDataset
from .image_info import ImageInfo

# A vote for the pixels that labels refer to. 0 is an abstention.
_STORED, _DISPLAYED = 1, -1
# The image bounds decide if a box is less than this far inside one candidate, and all are this far inside the other.
_OUTSIDE_FRACTION, _INSIDE_FRACTION = 0.5, 0.95
# On ISDD, 89% of the images reach this and none votes wrongly. On side views of ships, 26% do and 0.7% vote wrongly.
_MIN_CONTRAST_DIFFERENCE = 0.2
_MIN_MAJORITY_FRACTION = 0.8  # Of the votes, for all images to follow the majority.
_SAMPLED_IMAGE_COUNT = 16  # Bounds the number of images that are decoded if their votes agree.
_MAX_CROP_SIZE = 64  # Larger boxes are subsampled to about this many pixels per side.
_HISTOGRAM_BIN_COUNT = 16


class _OrientedImage(NamedTuple):
    """A labeled image whose orientation is not the default."""

    record: ImageRecord
    info: ImageInfo
    read: Callable[[], np.ndarray]

    def get_candidate_boxes(self) -> list[np.ndarray]:
        """Return the (N, 4) boxes in fractions of the displayed image, if they refer to stored and displayed pixels."""
        boxes = np.nan_to_num(np.array([label.xyxy for label in self.record.labels], np.float64)).reshape(-1, 2, 2)
        size = np.array([self.info.width, self.info.height])
        stored_size = size[::-1] if self.info.orientation in TRANSPOSED_ORIENTATIONS else size
        stored, displayed = (boxes, boxes) if self.record.is_normalized else (boxes / stored_size, boxes / size)
        matrix = get_orientation_matrix(self.info.orientation, 1, 1)
        stored = np.sort(stored @ matrix[:, :2].T + matrix[:, 2], axis=1)
        return [corners.reshape(-1, 4).clip(-1, 2) for corners in (stored, displayed)]


def get_orientation_matrix(orientation: int, width: float, height: float) -> np.ndarray:
    """Return the (2, 3) affine matrix from stored to displayed coordinates, for a displayed `width` and `height`."""
    stored_points = apply_orientation(np.array([[[0, 0], [1, 0]], [[0, 1], [1, 1]]]), orientation)
    linear = np.array([stored_points[0, 1], stored_points[1, 0]]) - stored_points[0, 0]
    return np.column_stack([linear, (linear.sum(axis=1) < 0) * np.array([width, height])])


def _vote_by_bounds(image: _OrientedImage) -> int:
    """Vote for the only candidate whose boxes are inside the image."""
    inside_fractions = []
    for boxes in image.get_candidate_boxes():
        areas, clipped_areas = ((xyxy[:, 2:] - xyxy[:, :2]).prod(axis=1) for xyxy in (boxes, boxes.clip(0, 1)))
        fractions = clipped_areas[areas > 0] / areas[areas > 0]
        inside_fractions.append(fractions.min(initial=1))
    stored, displayed = inside_fractions
    if min(stored, displayed) < _OUTSIDE_FRACTION and max(stored, displayed) >= _INSIDE_FRACTION:
        return _STORED if stored > displayed else _DISPLAYED
    return 0


def _measure_contrast(pixels: np.ndarray, box: np.ndarray) -> float:
    """Return the total variation distance, from 0 to 1, between the histograms of a box and of its surroundings.

    Args:
        pixels: uint8 (H, W, C) image.
        box: (x0, y0, x1, y1) in fractions of the image size.
    """
    x0, y0, x1, y1 = (box.clip(0, 1) * np.tile(pixels.shape[1::-1], 2)).round().astype(int).tolist()
    step = max(min(x1 - x0, y1 - y0) // _MAX_CROP_SIZE, 1)
    margin = max(min(x1 - x0, y1 - y0) // 2, 2)
    rows = np.arange(max(y0 - margin, 0), min(y1 + margin, pixels.shape[0]), step)[:, None]
    columns = np.arange(max(x0 - margin, 0), min(x1 + margin, pixels.shape[1]), step)
    is_inside = (rows >= y0) & (rows < y1) & (columns >= x0) & (columns < x1)
    if is_inside.all() or not is_inside.any():
        return 0.0
    bins = (pixels[rows, columns].mean(axis=2) * _HISTOGRAM_BIN_COUNT / 256).astype(int)
    inside, outside = (
        np.bincount(bins[mask], minlength=_HISTOGRAM_BIN_COUNT) / mask.sum() for mask in (is_inside, ~is_inside)
    )
    return np.abs(inside - outside).sum() / 2


def _vote_by_contrast(image: _OrientedImage) -> int:
    """Vote for the candidate whose boxes differ clearly more from their surroundings."""
    try:
        pixels = np.atleast_3d(image.read())
    except KCPNetError:  # Corrupt pixel data is reported where the image is used.
        return 0
    stored, displayed = (
        np.mean([_measure_contrast(pixels, box) for box in boxes]) for boxes in image.get_candidate_boxes()
    )
    if abs(stored - displayed) < _MIN_CONTRAST_DIFFERENCE:
        return 0
    return _STORED if stored > displayed else _DISPLAYED


def _vote_in_group(images: list[_OrientedImage]) -> list[int]:
    """Return the vote of each of `images`, which were probably labeled with one tool."""
    bounds_votes = list(map(_vote_by_bounds, images))
    votes = list(bounds_votes)
    # If the sampled images disagree, all images vote. If those disagree too, several tools were used.
    for step in dict.fromkeys([math.ceil(len(images) / _SAMPLED_IMAGE_COUNT), 1]):
        votes[::step] = [
            vote or _vote_by_contrast(image) for vote, image in zip(votes[::step], images[::step], strict=True)
        ]
        majority = int(np.sign(sum(votes)))
        if not any(votes) or (majority and votes.count(majority) >= _MIN_MAJORITY_FRACTION * np.count_nonzero(votes)):
            return [vote or majority for vote in bounds_votes]
    return votes


def find_unoriented_images(
    images: Mapping[ImageRecord, tuple[ImageInfo, Callable[[], np.ndarray]]], parsed: ParsedDataset
) -> set[ImageRecord]:
    """Find the images whose labels refer to their stored pixels, from the image bounds and the boxes' contrast.

    Without evidence, labels refer to the stored pixels only if they declare the stored size and not the displayed one.

    Args:
        images: the dimensions of each image, and a function that reads its displayed pixels.
        parsed: receives the notes.

    Returns:
        The images to whose labels the EXIF orientation must be applied.
    """
    unoriented_images = []
    groups: dict[int, list[_OrientedImage]] = defaultdict(list)  # By the vote that applies without evidence.
    for record, (info, read) in images.items():
        if info.orientation == DEFAULT_ORIENTATION or not record.labels:
            continue
        image = _OrientedImage(record, info, read)
        is_size_changed = info.orientation in TRANSPOSED_ORIENTATIONS and info.width != info.height
        if not (is_size_changed and record.declared_size):
            groups[_DISPLAYED].append(image)
        elif record.declared_size != (info.width, info.height):
            groups[_STORED].append(image)
        elif _vote_by_bounds(image) == _STORED:  # Otherwise, the displayed size shows that the tool applies the tag.
            unoriented_images.append(record)

    for default_vote, group in groups.items():
        for (record, *_), vote in zip(group, _vote_in_group(group), strict=True):
            if (vote or default_vote) == _STORED:
                unoriented_images.append(record)
            if not vote:
                assumption = "stored" if default_vote == _STORED else "displayed"
                parsed.count_note(
                    f"images have an ambiguous EXIF orientation; their labels are assumed to be in {assumption} pixels "
                    "(check them with `kcpnet data`)",
                    record.path,
                )
    parsed.count_notes(
        "images have labels in stored pixels, to which their EXIF orientation is applied",
        [record.path for record in unoriented_images],
    )
    return set(unoriented_images)
