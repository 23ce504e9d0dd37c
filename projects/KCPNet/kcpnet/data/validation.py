"""Validate labels against their images.

A harmless defect is corrected and counted in a note. A defect that suggests a misread annotation file is an error.
"""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from ..imagery.io.orientation import TRANSPOSED_ORIENTATIONS
from ..structures import Annotations
from ..structures.iou import box_iou
from ..structures.rotated_boxes import fit_rotated_box, is_known, make_unknown_rotated_boxes, rotated_boxes_to_xyxy
from .class_names import get_class_key
from .formats.labels import ImageRecord, ParsedDataset
from .image_info import ImageInfo
from .label_orientation import get_orientation_matrix

_MIN_INSIDE_FRACTION = 0.25  # The fraction of a box that is inside the image when its center is on a corner.
# If a smaller fraction of the polygons is rotated, an axis-aligned polygon is a plain box with no known orientation.
_MIN_ROTATED_FRACTION = 0.1
_MIN_POLYGON_IOU = 0.1  # Between a label's box and the box that encloses its polygon.
_MAX_NORMALIZED_COORDINATE = 2
_MIN_BOX_SIZE_PIXELS = 0.02
_MIN_BEAM_PIXELS = 0.01


@dataclass
class _AnnotationBatch:
    """The N annotations of all images, which are validated together for speed. Its arrays are modified in place."""

    annotations: Annotations
    image_indices: np.ndarray  # (N,), ascending.
    is_crowd: np.ndarray  # (N,)

    def __getitem__(self, index: np.ndarray) -> "_AnnotationBatch":
        return _AnnotationBatch(self.annotations[index], self.image_indices[index], self.is_crowd[index])

    def transform_image(self, image_index: int, matrix: np.ndarray) -> None:
        """Apply `Annotations.transform` to the annotations of one image."""
        rows = slice(*self.image_indices.searchsorted([image_index, image_index + 1]))
        transformed = self.annotations[rows].transform(matrix)
        self.annotations.boxes[rows] = transformed.boxes
        self.annotations.rotated_boxes[rows] = transformed.rotated_boxes
        self.annotations.areas[rows] = transformed.areas

    def split_by_image(self, image_count: int) -> Iterator[Annotations]:
        """Yield the annotations of each image, with float32 coordinates."""
        rotated_boxes = self.annotations.rotated_boxes.astype(np.float32)
        rotated_boxes[rotated_boxes[:, 4] >= 90, 4] = -90  # Rounding to float32 can reach 90.
        boxes = self.annotations.boxes.astype(np.float32)
        annotations, empty = replace(self.annotations, boxes=boxes, rotated_boxes=rotated_boxes), Annotations.empty()
        for start, stop in pairwise(self.image_indices.searchsorted(np.arange(image_count + 1)).tolist()):
            yield annotations[start:stop] if stop > start else empty


def _compute_box_areas(boxes: np.ndarray) -> np.ndarray:
    return (boxes[:, 2:] - boxes[:, :2]).clip(min=0).prod(axis=1)


class AnnotationValidator:
    """Converts the parsed labels of I images to validated `Annotations`.

    Args:
        image_infos: the images with their labels, and their actual dimensions.
        unoriented_images: the images whose labels refer to the stored pixels, before the EXIF orientation is applied.
        parsed: receives the errors and notes.
    """

    def __init__(
        self,
        image_infos: Mapping[ImageRecord, ImageInfo],
        unoriented_images: Collection[ImageRecord],
        parsed: ParsedDataset,
    ) -> None:
        self._images = images = list(image_infos)
        self._image_infos = list(image_infos.values())
        self._image_sizes = np.array([(info.width, info.height) for info in self._image_infos])
        self._is_unoriented = np.array([image in unoriented_images for image in images])
        self._parsed = parsed
        self._is_normalized = np.array([image.is_normalized for image in images])

    def validate(self, class_names: list[str], scale_factors: np.ndarray) -> list[tuple[Annotations, Annotations]]:
        """Run all checks.

        Args:
            class_names: the name of each class index. Labels of other classes are dropped.
            scale_factors: (I, 2) factors from each file's pixel coordinates to the output's.

        Returns:
            The objects and the crowd regions of each image: clipped, rounded to 0.01 pixels, sorted and deduplicated.
        """
        with np.errstate(invalid="ignore", over="ignore"):  # Non-finite boxes are removed by the last of these steps.
            batch = self._collect_labels(class_names)
            self._check_declared_sizes()
            for image_index in np.flatnonzero(self._is_unoriented).tolist():
                info = self._image_infos[image_index]
                batch.transform_image(image_index, get_orientation_matrix(info.orientation, info.width, info.height))
            batch = self._filter_valid_boxes(batch)
        self._clear_invalid_rotated_boxes(batch)
        batch = self._clip_to_images(batch)
        for image_index in np.flatnonzero((scale_factors != 1).any(axis=1)).tolist():
            batch.transform_image(image_index, np.column_stack([np.diag(scale_factors[image_index]), [0, 0]]))
        batch = self._remove_duplicates(batch)
        objects = batch[~batch.is_crowd].split_by_image(len(self._images))
        crowds = batch[batch.is_crowd].split_by_image(len(self._images))
        return list(zip(objects, crowds, strict=True))

    def _add_errors(self, batch: _AnnotationBatch, mask: np.ndarray, reason: str) -> None:
        """Add one error for each image that has a label in `mask`."""
        rows = np.flatnonzero(mask)
        image_indices, first_rows = np.unique(batch.image_indices[rows], return_index=True)
        for image_index, row in zip(image_indices, rows[first_rows], strict=True):
            image, (width, height) = self._images[image_index], self._image_sizes[image_index]
            box = batch.annotations.boxes[row].round(2).tolist()
            self._parsed.errors.append(
                f"{image.label_file}: the box {box} of {image.path.name} ({width}×{height}) {reason}"
            )

    def _add_note(self, batch: _AnnotationBatch, mask: np.ndarray, message: str) -> None:
        """Count the labels in `mask` in one note, with the first as its example."""
        if mask.any():
            image = self._images[batch.image_indices[mask.argmax()]]
            self._parsed.count_note(message, f"one of {image.path.name} in {image.label_file}", int(mask.sum()))

    def _collect_labels(self, class_names: list[str]) -> _AnnotationBatch:
        """Convert all labels to pixel coordinates, and fit rotated boxes to their polygons."""
        class_indices = {get_class_key(name): index for index, name in enumerate(class_names)}
        labels, label_image_indices = [], []
        for image_index, image in enumerate(self._images):
            for label in image.labels:
                if get_class_key(label.class_name) not in class_indices:  # A class that has only crowd regions.
                    continue
                labels.append(label)
                label_image_indices.append(image_index)
                if label.unparsed_field:
                    self._parsed.count_note(
                        f"labels have `{label.unparsed_field}`, which is not read, so only their axis-aligned boxes "
                        "are used",
                        f"one in {image.label_file}",
                    )
        image_indices = np.array(label_image_indices, dtype=np.int64)
        is_transposed = self._is_unoriented & [
            info.orientation in TRANSPOSED_ORIENTATIONS for info in self._image_infos
        ]
        labeled_sizes = np.where(is_transposed[:, None], self._image_sizes[:, ::-1], self._image_sizes)
        pixels_per_unit = np.where(self._is_normalized[:, None], labeled_sizes, 1)[image_indices]

        is_rotated = [label.is_rotated for label in labels if label.polygon is not None]
        fit_all_polygons = any(is_rotated) and np.mean(is_rotated) >= _MIN_ROTATED_FRACTION
        rotated_boxes = make_unknown_rotated_boxes(len(labels))
        for row, label in enumerate(labels):
            if label.polygon is not None and (label.is_rotated or fit_all_polygons):
                rotated_boxes[row] = fit_rotated_box(label.polygon * pixels_per_unit[row])

        boxes = np.array([label.xyxy for label in labels], dtype=np.float64).reshape(-1, 4)
        annotations = Annotations(
            boxes * np.tile(pixels_per_unit, 2),
            np.array([class_indices[get_class_key(label.class_name)] for label in labels], dtype=np.int64),
            rotated_boxes,
            np.array([label.area for label in labels], dtype=np.float64),
        )
        return _AnnotationBatch(annotations, image_indices, np.array([label.is_crowd for label in labels], dtype=bool))

    def _check_declared_sizes(self) -> None:
        """Report each declared size that is neither the image's displayed size nor its stored size."""
        for image, info in zip(self._images, self._image_infos, strict=True):
            size = (info.width, info.height)
            stored_size = size[::-1] if info.orientation in TRANSPOSED_ORIENTATIONS else size
            if image.declared_size is not None and image.declared_size not in (size, stored_size):
                declared_size = "{:g}×{:g}".format(*image.declared_size)
                self._parsed.errors.append(
                    f"{image.label_file}: says {declared_size}, but {image.path.name} is {info.width}×{info.height}"
                )

    def _filter_valid_boxes(self, batch: _AnnotationBatch) -> _AnnotationBatch:
        """Report and remove the boxes that are reversed, not finite or in the wrong unit."""
        boxes, limits = batch.annotations.boxes, np.tile(self._image_sizes[batch.image_indices], 2)
        is_normalized = self._is_normalized[batch.image_indices]
        is_malformed = ~(np.isfinite(boxes).all(axis=1) & (boxes[:, 2:] >= boxes[:, :2]).all(axis=1))
        is_too_large = (np.abs(boxes) > _MAX_NORMALIZED_COORDINATE * limits).any(axis=1)
        is_fractional = ((boxes >= 0) & (boxes <= 1)).all(axis=1) & (boxes[:, :2] % 1 > 0).any(axis=1)
        is_in_pixels = is_normalized & ~is_malformed & is_too_large
        is_in_fractions = ~is_normalized & is_fractional
        self._add_errors(batch, is_malformed, "is reversed or not finite")
        self._add_errors(
            batch, is_in_pixels, "lies far outside it; coordinates must be fractions of the image, not pixels"
        )
        self._add_errors(batch, is_in_fractions, "is in fractions of the image; coordinates must be pixels")
        return batch[~(is_malformed | is_in_pixels | is_in_fractions)]

    def _clear_invalid_rotated_boxes(self, batch: _AnnotationBatch) -> None:
        """Set the rotated boxes to NaN that have no area or do not overlap their axis-aligned box."""
        boxes, rotated_boxes = batch.annotations.boxes, batch.annotations.rotated_boxes
        rotated_boxes[rotated_boxes[:, 3] < _MIN_BEAM_PIXELS] = np.nan
        known = is_known(rotated_boxes)
        is_mismatched = known & (box_iou(boxes, rotated_boxes_to_xyxy(rotated_boxes)) < _MIN_POLYGON_IOU)
        if 2 * is_mismatched.sum() > known.sum():
            reason = "does not match its polygon, like most of the labels; both must be in the same coordinates"
            self._add_errors(batch, is_mismatched, reason)
        self._add_note(batch, is_mismatched, "polygons do not match their boxes and are ignored")
        rotated_boxes[is_mismatched] = np.nan

    def _clip_to_images(self, batch: _AnnotationBatch) -> _AnnotationBatch:
        """Clip the boxes, and remove those that are empty or mostly outside their image."""
        boxes, limits = batch.annotations.boxes, np.tile(self._image_sizes[batch.image_indices], 2)
        clipped = boxes.clip(0, limits)
        clipped_areas, overhangs = _compute_box_areas(clipped), np.abs(boxes - clipped)
        is_empty = (batch.annotations.sizes < _MIN_BOX_SIZE_PIXELS).any(axis=1)
        is_mostly_outside = ~is_empty & (clipped_areas < _MIN_INSIDE_FRACTION * _compute_box_areas(boxes) * (1 - 1e-6))
        is_outside = is_mostly_outside & (clipped_areas == 0)
        is_far_outside = is_outside & (overhangs > limits).any(axis=1)

        def count_per_image(mask: np.ndarray) -> np.ndarray:
            return np.bincount(batch.image_indices, mask, len(self._images))[batch.image_indices]

        # A few labels outside an image are common. Most of a dataset's or an image's indicate wrong coordinates.
        if 2 * is_mostly_outside.sum() > len(boxes):
            is_error = is_mostly_outside
        else:
            outside_counts = count_per_image(is_outside)
            is_majority = 2 * outside_counts > count_per_image(~is_empty)
            is_error = is_outside & is_majority & ((outside_counts > 2) | (count_per_image(is_far_outside) > 0))
        reason = "lies outside it, like most of the labels. Are they of this image, and in its coordinate system?"
        self._add_errors(batch, is_error, reason)
        if 2 * is_empty.sum() > len(boxes):
            self._add_errors(batch, is_empty, "is empty, like most of the labels")

        keep = ~(is_empty | is_mostly_outside)
        self._add_note(batch, is_empty, "boxes have no width or no height and are dropped")
        self._add_note(batch, is_mostly_outside, "boxes lie wholly or mostly outside their image and are dropped")
        self._add_note(batch, keep & (overhangs > 0.01).any(axis=1), "boxes are clipped to their image")
        self._add_note(batch, keep & batch.is_crowd, "crowd regions are ignored in training and evaluation")
        boxes[:] = clipped
        return batch[keep]

    def _remove_duplicates(self, batch: _AnnotationBatch) -> _AnnotationBatch:
        """Round, sort and deduplicate, so that the same labels give equal arrays in every annotation format."""
        annotations = batch.annotations
        annotations.boxes[:] = annotations.boxes.round(2) + 0.0  # Adding 0.0 turns -0.0 into 0.0.
        rotated_boxes = np.nan_to_num(annotations.rotated_boxes.round(1))
        keys = np.column_stack(
            [batch.image_indices, batch.is_crowd, annotations.boxes, annotations.classes, rotated_boxes]
        )
        order = np.lexsort(keys.T[::-1])
        batch, keys = batch[order], keys[order]
        is_duplicate = np.zeros(len(order), dtype=bool)
        is_duplicate[1:] = (keys[1:] == keys[:-1]).all(axis=1)
        self._add_note(batch, is_duplicate, "duplicate labels are dropped")
        return batch[~is_duplicate]
