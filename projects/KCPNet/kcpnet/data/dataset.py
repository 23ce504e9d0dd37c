"""The in-memory form of a labeled dataset, independent of its annotation format."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

import numpy as np

from ..errors import DatasetError
from ..structures import Annotations
from ..structures.rotated_boxes import is_known
from .class_names import get_class_key

MAIN_SPLITS = ("train", "val", "test")


@dataclass(frozen=True, eq=False)
class Sample:
    """A labeled image, or a chip of a labeled scene. Samples compare and hash by identity.

    Attributes:
        path: the image file or product.
        width, height: the size of the image that `read` returns, in pixels.
        annotations: the objects, with float32 boxes in the coordinates of that image.
        read: returns the uint8 (H, W) or (H, W, C) pixels, as `read_image` does.
        background_class: the background class index, if this is a negative image that shows one.
        dataset_index: the index of the source dataset, if several were concatenated.
        parent_scene: the whole scene, if this is a chip.
        crowds: COCO crowd regions, which are not training targets.
        scale_factors: the (x, y) factors from the file's pixel coordinates to this sample's.
        image_id: the image's ID in its COCO file, if any.
    """

    path: Path
    width: int
    height: int
    annotations: Annotations
    read: Callable[[], np.ndarray]
    background_class: int | None = None
    dataset_index: int = 0
    parent_scene: "Sample | None" = None
    crowds: Annotations = field(default_factory=Annotations.empty)
    scale_factors: tuple[float, float] = (1, 1)
    image_id: int | str | None = None

    @property
    def boxes(self) -> np.ndarray:
        """The (N, 4) axis-aligned boxes of `annotations`."""
        return self.annotations.boxes

    @property
    def classes(self) -> np.ndarray:
        """The (N,) class indices of `annotations`."""
        return self.annotations.classes

    @property
    def rotated_boxes(self) -> np.ndarray:
        """The (N, 5) rotated boxes of `annotations`."""
        return self.annotations.rotated_boxes


def concatenate_annotations(samples: Sequence[Sample]) -> Annotations:
    """Return the objects of one or more samples, in order."""
    return Annotations.cat([sample.annotations for sample in samples])


@dataclass
class Dataset:
    """Validated samples, grouped into splits.

    Attributes:
        root: the dataset's directory.
        class_names: the name of each class index.
        splits: the samples by split name. Splits such as "train" and "trainval" share `Sample` objects.
        notes: messages for the user about what loading assumed or adjusted.
        gsd: the ground sample distance in meters per pixel, or 0 if the imagery is not georeferenced.
        background_samples: the negative training images of each background class, by class name.
        category_ids: the COCO category ID of each class name. Empty for other annotation formats.
    """

    root: Path
    class_names: list[str]
    splits: dict[str, list[Sample]]
    notes: list[str] = field(default_factory=list)
    gsd: float = 0.0
    background_samples: dict[str, list[Sample]] = field(default_factory=dict)
    category_ids: dict[str, int | str] = field(default_factory=dict)

    @property
    def has_rotated_boxes(self) -> bool:
        """Whether any annotation has a known rotated box."""
        return any(is_known(sample.rotated_boxes).any() for samples in self.splits.values() for sample in samples)

    def get_samples(self, *splits: str) -> list[Sample]:
        """Return the samples of `splits` in order, without duplicates.

        Raises:
            DatasetError: if one of `splits` is missing or empty.
        """
        for split in splits:
            if not self.splits.get(split):
                raise DatasetError(f"{self.root} has no images in a split {split!r}; it has {', '.join(self.splits)}")
        return list(dict.fromkeys(sample for split in splits for sample in self.splits[split]))

    def get_scenes(self, split: str) -> list[Sample]:
        """Return the samples to evaluate for `split`, in which chips are replaced by their whole scenes."""
        return list(dict.fromkeys(sample.parent_scene or sample for sample in self.get_samples(split)))

    def with_classes(self, class_names: list[str]) -> "Dataset":
        """Return a copy whose class indices refer to `class_names`.

        Args:
            class_names: a model's classes. Names match by `get_class_key`. If the model and the dataset each have a
                single class, its names need not match.

        Raises:
            DatasetError: if the dataset has a class that is not in `class_names`.
        """
        if len(class_names) == 1 and len(self.class_names) <= 1:
            category_ids = dict(zip(class_names, self.category_ids.values(), strict=False))
            return replace(self, class_names=class_names, category_ids=category_ids)
        model_indices = {get_class_key(name): index for index, name in enumerate(class_names)}
        model_indices |= {name: index for index, name in enumerate(class_names)}  # An exact match takes precedence.
        if unknown_names := [name for name in self.class_names if get_class_key(name) not in model_indices]:
            raise DatasetError(f"{self.root} has the classes {unknown_names}, but the model knows only {class_names}")
        new_indices = {name: model_indices.get(name, model_indices[get_class_key(name)]) for name in self.class_names}
        index_map = np.array(list(new_indices.values()), dtype=np.int64)

        @cache  # Samples that are shared between splits or chips stay shared.
        def remap_classes(sample: Sample) -> Sample:
            return replace(
                sample,
                annotations=replace(sample.annotations, classes=index_map[sample.classes]),
                crowds=replace(sample.crowds, classes=index_map[sample.crowds.classes]),
                parent_scene=sample.parent_scene and remap_classes(sample.parent_scene),
            )

        splits = {name: list(map(remap_classes, samples)) for name, samples in self.splits.items()}
        category_ids = {
            class_names[new_indices[name]]: category_id
            for name, category_id in self.category_ids.items()
            if name in new_indices
        }
        return replace(self, class_names=class_names, splits=splits, category_ids=category_ids)
