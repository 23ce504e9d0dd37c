"""The output of a format reader: annotations that have not been validated against their images yet."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
import shapely

from ...errors import KCPNetError

DEFAULT_CLASS_NAME = "ship"  # For annotations without a class name.


class ObjectLabel(NamedTuple):
    """The annotation of one object or crowd region. At least one of `box` and `polygon` is set.

    Attributes:
        class_name: the class name as written in the label file.
        box: the axis-aligned box (x0, y0, x1, y1), if the label file has one.
        polygon: (K, 2) points. Their minimum-area rectangle is the rotated box.
        is_rotated: False if `polygon` only repeats the axis-aligned box.
        area: COCO's `area`, in square pixels.
        is_crowd: COCO's `iscrowd`.
        unparsed_field: the name of a field that may hold an orientation in an unsupported form.
    """

    class_name: str
    box: Sequence[float] | None
    polygon: np.ndarray | None = None
    is_rotated: bool = False
    area: float | None = None
    is_crowd: bool = False
    unparsed_field: str = ""

    @property
    def xyxy(self) -> Sequence[float]:
        """`box` if it is set, otherwise the bounding box of `polygon`."""
        if self.box is not None:
            return self.box
        assert self.polygon is not None
        return (*self.polygon.min(axis=0), *self.polygon.max(axis=0))


@dataclass(eq=False)
class ImageRecord:
    """An image and its annotations. Records are compared and hashed by identity.

    Attributes:
        path: the image file.
        label_file: the file that holds the annotations, if there is one.
        declared_size: the (width, height) in pixels that `label_file` declares.
        labels: the annotated objects.
        is_normalized: whether coordinates are fractions of the image size instead of pixels.
        image_id: COCO's image id.
        labeled_area: the part of the image that `labels` cover, in pixels. None is the whole image.
    """

    path: Path
    label_file: Path | None = None
    declared_size: tuple[float, float] | None = None
    labels: list[ObjectLabel] = field(default_factory=list)
    is_normalized: bool = False
    image_id: int | str | None = None
    labeled_area: shapely.Geometry | None = None

    def get_comparable_labels(self) -> list[tuple[str, list[float]]]:
        """Return the sorted (class name, rounded box) pairs, for comparing two annotations of one image."""
        return sorted((label.class_name, np.round(label.xyxy, 1).tolist()) for label in self.labels)


@dataclass
class ParsedDataset:
    """The images, splits and diagnostics that a format reader extracted from a directory.

    Attributes:
        images: all images, including those in no split.
        splits: the images of each declared split.
        errors: error messages. Loading fails if there are any.
        notes: informational messages. `get_notes` adds the counted ones.
        unreadable_files: the label files that could not be parsed.
        category_ids: COCO's category id for each class name.
        gsd: meters per pixel if the images are georeferenced scenes to be cut into chips, otherwise 0.
        split_file_ignored_by_0_2_0: the file that defines the splits, if release 0.2.0 did not read it.
    """

    images: list[ImageRecord] = field(default_factory=list)
    splits: dict[str, list[ImageRecord]] = field(default_factory=dict)
    errors: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    unreadable_files: set[Path] = field(default_factory=set)
    category_ids: dict[str, int | str] = field(default_factory=dict)
    gsd: float = 0.0
    split_file_ignored_by_0_2_0: Path | None = None
    _counted_notes: dict[str, tuple[int, object]] = field(default_factory=dict)

    def add_image(self, image: ImageRecord, split: str | None) -> None:
        """Append `image` to `images` and, if `split` is given, to that split."""
        self.images.append(image)
        if split:
            self.splits.setdefault(split, []).append(image)

    def count_note(self, description: str, example: object, count: int = 1) -> None:
        """Add occurrences to the note "{total count} {description}, such as {example}".

        Args:
            description: identifies the note, and starts with a plural noun.
            example: one occurrence. Only the first example of a note is kept.
            count: the number of occurrences to add. 0 has no effect.
        """
        if count:
            total_count, first_example = self._counted_notes.get(description, (0, example))
            self._counted_notes[description] = total_count + count, first_example

    def count_notes(self, description: str, examples: Sequence[object]) -> None:
        """Add one occurrence for each of `examples`. See `count_note`."""
        self.count_note(description, next(iter(examples), None), len(examples))

    def get_notes(self) -> list[str]:
        """Return `notes`, followed by the counted notes."""
        return self.notes + [
            f"{count} {description}, such as {example}" for description, (count, example) in self._counted_notes.items()
        ]

    @contextmanager
    def capture_errors(self, label_file: Path) -> Iterator[None]:
        """Record an exception from parsing `label_file` in `errors` instead of propagating it."""
        try:
            yield
        except (KCPNetError, OSError, ValueError) as error:
            self.add_error(label_file, str(error))
        except (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError) as error:
            cause = f"{error} is missing" if isinstance(error, KeyError) else error
            self.add_error(label_file, f"does not match its annotation format ({cause})")

    def add_error(self, label_file: Path, message: str) -> None:
        """Record an error in `label_file`, and mark that file as unreadable."""
        self.errors.append(f"{label_file}: {message}")
        self.unreadable_files.add(label_file)
