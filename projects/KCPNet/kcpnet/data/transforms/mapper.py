"""Map training samples to augmented examples."""

from itertools import pairwise, product
from typing import NamedTuple

import numpy as np
from detectron2.config import CfgNode

from ...imagery.defogging import defog
from ...imagery.resampling import exact_zoom, resize
from ...structures import Annotations
from ...structures.rotated_boxes import is_known
from ..samplers import sample_index
from .augmentation import (
    add_fog,
    add_hot_pixels,
    flip_and_transpose,
    jitter_contrast,
    jitter_sensor,
    sample_log_uniform,
)
from .crops import cut_crop, cut_rotated_crop, sample_clutter_point
from .image_cache import TrainingImageCache

_NO_ANNOTATIONS = Annotations.empty()
_CLUTTER_CANDIDATE_COUNT = 4  # Clutter is sampled from this many random images, to avoid reading the whole dataset.


class TrainingExample(NamedTuple):
    """One augmented model input and its targets.

    Attributes:
        image: uint8 (H, W, C) image.
        annotations: the objects in `image`.
        background_regions: the regions that come from a background class's images. Their `classes` are indices into
            MODEL.BACKGROUND_CLASSES.
    """

    image: np.ndarray
    annotations: Annotations
    background_regions: Annotations


class HardExamples(NamedTuple):
    """N false positives and false negatives in the training images, around which crops are sampled.

    Attributes:
        sample_indices: (N,) indices into the training samples.
        boxes: (N, 4) boxes as (x0, y0, x1, y1), in the coordinates of those samples.
        weights: (N,) sampling weights.
    """

    sample_indices: np.ndarray
    boxes: np.ndarray
    weights: np.ndarray


class TrainingMapper:
    """Creates training examples, either from whole images or as mosaics of crops from several images.

    Ships cover about 0.2% of a typical image, so a mosaic trains on many more of them for the same computation.

    Args:
        cfg: provides the augmentation settings in INPUT.
        image_cache: provides the samples, their pixels and the preprocessing settings.
        hard_examples: the hard examples around which INPUT.MINING.FRACTION of the mosaic tiles are cropped, if any.
        disable_geometric_augmentation: disables flips and rotations.
    """

    def __init__(
        self,
        cfg: CfgNode,
        image_cache: TrainingImageCache,
        hard_examples: HardExamples | None,
        disable_geometric_augmentation: bool,
    ) -> None:
        self.hard_examples = hard_examples
        self.disable_geometric_augmentation = disable_geometric_augmentation
        self._input_cfg = cfg.INPUT
        self._image_cache = image_cache
        self._samples = image_cache.samples
        self._sampler = image_cache.sampler

    def augment_image(self, index: int, rng: np.random.Generator) -> TrainingExample:
        """Create an example from a whole image.

        Args:
            index: the sample's index. Concatenated datasets have no common epoch, so for them it is ignored and a
                sample is drawn by DATASETS.SHARES.
            rng: the random generator.
        """
        if not self._sampler.is_single_dataset:
            index = self._sampler.sample_image(rng)
        scale_jitter = float(exact_zoom(sample_log_uniform(rng, self._input_cfg.ZOOM_JITTER)))
        image, scale_factor = self._load_image(index, self._sample_min_size(rng), rng)
        annotations = self._samples[index].annotations.scale_and_translate(scale_factor * scale_jitter)
        image, annotations = flip_and_transpose(resize(image, scale_jitter), annotations, **self._sample_flips(rng))
        return self._make_example(index, self._jitter_colors(image, rng), annotations)

    def make_mosaic(self, rng: np.random.Generator) -> TrainingExample:
        """Create a square example of INPUT.MOSAIC.SIZE pixels, from an irregular grid of independent crops."""
        size, min_size = self._input_cfg.MOSAIC.SIZE, self._sample_min_size(rng)
        # The grid is finer for smaller images, so that the crops fill the mosaic at every scale.
        size_ratio = max(self._image_cache.min_sizes) / min_size if min_size else 1
        grid_size = round(self._input_cfg.MOSAIC.TILES * size_ratio)
        boundaries = (np.arange(1, grid_size) + rng.uniform(-0.2, 0.2, (2, grid_size - 1))) * size / grid_size
        columns, rows = (pairwise([0, *axis.round().astype(int).tolist(), size]) for axis in boundaries)

        image = np.empty((size, size, self._image_cache.preprocessing.channel_count), dtype=np.uint8)
        annotations, background_regions = [], []
        for (left, right), (top, bottom) in product(columns, rows):
            tile = self._make_tile(right - left, bottom - top, min_size, rng)
            image[top:bottom, left:right] = tile.image
            annotations.append(tile.annotations.scale_and_translate(1, left, top))
            background_regions.append(tile.background_regions.scale_and_translate(1, left, top))
        return TrainingExample(image, Annotations.cat(annotations), Annotations.cat(background_regions))

    def _make_tile(self, width: int, height: int, min_size: int, rng: np.random.Generator) -> TrainingExample:
        index, target_box = self._sample_target(rng)
        image, scale_factor = self._load_image(index, min_size, rng)
        scale_jitter = sample_log_uniform(rng, self._input_cfg.ZOOM_JITTER)
        flips = self._sample_flips(rng)
        size = (height, width) if flips["transpose"] else (width, height)
        rotate = not self.disable_geometric_augmentation and rng.random() < self._input_cfg.TURN_PROB

        annotations = self._image_cache.get_rotated_annotations(index) if rotate else self._samples[index].annotations
        annotations, target_box = annotations.scale_and_translate(scale_factor), target_box * scale_factor
        if rotate and is_known(annotations.rotated_boxes).all():
            tightness = self._image_cache.get_box_tightness(index)
            crop, annotations = cut_rotated_crop(image, annotations, target_box, size, scale_jitter, tightness, rng)
        else:
            crop, annotations = cut_crop(image, annotations, target_box, size, scale_jitter, rng)
        crop, annotations = flip_and_transpose(crop, annotations, **flips)
        return self._make_example(index, self._jitter_colors(crop, rng), annotations)

    def _make_example(self, index: int, image: np.ndarray, annotations: Annotations) -> TrainingExample:
        """The image of a background class becomes one background region."""
        background_class = self._samples[index].background_class
        if background_class is None:
            return TrainingExample(image, annotations, _NO_ANNOTATIONS)
        height, width = image.shape[:2]
        region = Annotations(np.array([[0, 0, width, height]]), np.array([background_class]))
        return TrainingExample(image, _NO_ANNOTATIONS, region)

    def _load_image(self, index: int, min_size: int, rng: np.random.Generator) -> tuple[np.ndarray, float]:
        """Return a whole image and its scale factor. Dehazing precedes cropping, to match inference."""
        image, scale_factor = self._image_cache.get_image(index, min_size)
        if self._input_cfg.FOG_PROB and rng.random() < self._input_cfg.FOG_PROB:
            image = add_fog(image, rng)
        if self._image_cache.preprocessing.dehaze:
            image = defog(image)
        return image, scale_factor

    def _jitter_colors(self, image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        if self._input_cfg.SENSOR_JITTER:
            image = jitter_sensor(image, rng)
        image = jitter_contrast(image, rng, self._input_cfg.CONTRAST_JITTER, self._input_cfg.INVERT_PROB)
        if rng.random() < self._input_cfg.HOT_PIXEL_PROB:
            image = add_hot_pixels(image, rng)
        return image

    def _sample_min_size(self, rng: np.random.Generator) -> int:
        min_sizes = self._image_cache.min_sizes
        if self._input_cfg.MIN_SIZE_TRAIN_SAMPLING == "range":
            return int(rng.integers(min_sizes[0], min_sizes[-1] + 1))
        return min_sizes[rng.integers(len(min_sizes))]

    def _sample_flips(self, rng: np.random.Generator) -> dict[str, bool]:
        """Draw the keyword arguments of `flip_and_transpose`."""
        flip_x, flip_y, transpose = (rng.random(3) < 0.5).tolist()
        flip_mode = self._input_cfg.RANDOM_FLIP
        if self.disable_geometric_augmentation:
            flip_x = flip_y = transpose = False
        elif not self._input_cfg.ROTATE_90:
            flip_x, flip_y, transpose = flip_x and flip_mode == "horizontal", flip_y and flip_mode == "vertical", False
        elif flip_mode == "none":
            transpose = flip_x != flip_y  # An even number of reflections is a pure rotation.
        return {"flip_x": flip_x, "flip_y": flip_y, "transpose": transpose}

    def _sample_target(self, rng: np.random.Generator) -> tuple[int, np.ndarray]:
        """Draw a sample's index and the box to crop around: a hard example, an object, clutter or a random point."""
        mosaic_cfg, target_type = self._input_cfg.MOSAIC, rng.random()
        if self.hard_examples is not None and rng.random() < self._input_cfg.MINING.FRACTION:
            row = sample_index(self.hard_examples.weights.cumsum(), rng)
            return int(self.hard_examples.sample_indices[row]), self.hard_examples.boxes[row]
        if target_type < mosaic_cfg.SHIP_FRACTION:
            index, box_index = self._sampler.sample_object(rng)
            return index, self._samples[index].boxes[box_index]
        if target_type < mosaic_cfg.SHIP_FRACTION + mosaic_cfg.CLUTTER_FRACTION:
            candidates = [self._sampler.sample_image(rng) for _ in range(_CLUTTER_CANDIDATE_COUNT)]
            clutter_maps = [self._image_cache.get_clutter_map(candidate) for candidate in candidates]
            mean_clutter = [clutter_map[-1, -1] / clutter_map.size for clutter_map in clutter_maps]
            choice = sample_index(np.sqrt(mean_clutter).cumsum(), rng)
            index, point = candidates[choice], sample_clutter_point(clutter_maps[choice], rng)
        else:
            index, point = self._sampler.sample_image(rng), rng.random(2)
        x, y = point * [self._samples[index].width, self._samples[index].height]
        return index, np.array([x, y, x, y])
