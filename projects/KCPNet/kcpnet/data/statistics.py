"""Fit data-dependent config values to a training set."""

import math
from dataclasses import replace

import numpy as np
from detectron2.config import CfgNode

from ..errors import ConfigError, DatasetError
from ..imagery.images import convert_format
from ..imagery.preparation import PreprocessingConfig
from .dataset import Sample, concatenate_annotations
from .image_info import get_channel_count

_MAX_STATISTICS_IMAGES = 100
_THUMBNAIL_SIZE = 64  # Pixels, approximately.
_MAX_UPSCALE_FACTOR = 3
_MAX_GRAYSCALE_CHROMA = 2.0  # Gray levels. JPEG compression adds about this much color to a grayscale image.
_MIN_MOSAIC_TILE_SIZE = 80  # Pixels.


def fit_config(cfg: CfgNode, samples: list[Sample], max_scale: float = 1.0, anchor_count: int = 3) -> None:
    """Fill in the empty values among the image format, pixel statistics, input scale, mosaic tiles and anchor sizes.

    Args:
        cfg: modified in place. A value that is already set is kept.
        samples: the training samples.
        max_scale: the upper limit of the fitted INPUT.SCALE for overhead imagery, which has no INPUT.MIN_SIZE_TEST.
        anchor_count: the number of fitted anchor sizes.

    Raises:
        DatasetError: if `samples` have no boxes.
        ConfigError: if the pixel statistics do not match the images' channel count.
    """
    if not any(len(sample.boxes) for sample in samples):
        raise DatasetError("the training split has no boxes")
    if not (cfg.INPUT.FORMAT and cfg.MODEL.PIXEL_MEAN and cfg.MODEL.PIXEL_STD):
        _fit_pixel_statistics(cfg, samples)
    channel_count = convert_format(samples[0].read()[:1, :1].copy(), cfg.INPUT.FORMAT).shape[2]
    if not len(cfg.MODEL.PIXEL_MEAN) == len(cfg.MODEL.PIXEL_STD) == channel_count:
        raise ConfigError(
            f"the images have {channel_count} channel(s) as INPUT.FORMAT {cfg.INPUT.FORMAT}, but the model takes "
            f"{len(cfg.MODEL.PIXEL_MEAN)}: one for each of MODEL.PIXEL_MEAN and of MODEL.PIXEL_STD"
        )

    if not cfg.INPUT.LONGEST_BOX:
        longer_sides = concatenate_annotations(samples).sizes.max(axis=1)
        cfg.INPUT.LONGEST_BOX = round(float(np.percentile(longer_sides, 99.5)), 1)
    mosaic = cfg.INPUT.MOSAIC
    if not cfg.INPUT.SCALE:
        unscaled = replace(PreprocessingConfig.from_config(cfg), scale=1.0)
        cfg.INPUT.SCALE = _fit_scale(unscaled, samples, mosaic.SIZE, max_scale) if mosaic.SIZE else 1.0
    box_sizes = _compute_resized_box_sizes(PreprocessingConfig.from_config(cfg), samples)
    if mosaic.SIZE and not mosaic.TILES:
        tile_size = max(1.5 * np.percentile(box_sizes.max(axis=1), 95), _MIN_MOSAIC_TILE_SIZE)
        mosaic.TILES = max(int(mosaic.SIZE / tile_size), 1)
    if not cfg.MODEL.ANCHOR_GENERATOR.SIZES:
        anchor_sizes = np.percentile(np.sqrt(box_sizes.prod(axis=1)), np.linspace(10, 90, anchor_count))
        cfg.MODEL.ANCHOR_GENERATOR.SIZES = [[round(float(size), 1) for size in anchor_sizes]]


def _compute_resized_box_sizes(preprocessing: PreprocessingConfig, samples: list[Sample]) -> np.ndarray:
    """Return the (N, 2) sizes of all boxes, in pixels of the model's input."""
    return np.concatenate(
        [sample.annotations.sizes * preprocessing.get_resize_factor(sample.height, sample.width) for sample in samples]
    )


def _fit_scale(unscaled: PreprocessingConfig, samples: list[Sample], mosaic_size: int, max_scale: float) -> float:
    """Return the INPUT.SCALE at which 95% of the boxes fit into a mosaic. `unscaled` has a scale of 1."""
    longer_sides = _compute_resized_box_sizes(unscaled, samples).max(axis=1)
    fitting_scale = mosaic_size / float(np.percentile(longer_sides, 95))
    if not unscaled.min_size:  # In overhead imagery, half of the crop is reserved for context.
        return round(min(fitting_scale / 2, max_scale), 3)
    median_factor = np.median([unscaled.get_resize_factor(sample.height, sample.width) for sample in samples])
    scale = min(fitting_scale, max(1 / median_factor, 1), _MAX_UPSCALE_FACTOR)
    return round(2.0 ** (math.floor(2 * math.log2(scale)) / 2), 3)  # Rounded down to half an octave.


def _infer_thumbnail_format(thumbnails: list[np.ndarray]) -> str:
    if any(get_channel_count(image) not in (1, 3) for image in thumbnails):
        return "BANDS"
    rgb = np.concatenate([convert_format(image, "RGB").reshape(-1, 3) for image in thumbnails])
    return "RGB" if np.ptp(rgb, axis=1).mean() > _MAX_GRAYSCALE_CHROMA else "L"


def _read_thumbnail(sample: Sample) -> np.ndarray:
    stride = max(max(sample.height, sample.width) // _THUMBNAIL_SIZE, 1)
    return sample.read()[::stride, ::stride].copy()


def _read_thumbnails(samples: list[Sample]) -> list[np.ndarray]:
    return list(map(_read_thumbnail, samples[:: math.ceil(len(samples) / _MAX_STATISTICS_IMAGES)]))


def infer_image_format(samples: list[Sample]) -> str:
    """Return the INPUT.FORMAT of `samples`: "L", "RGB", or "BANDS" if they have neither one nor three channels."""
    return _infer_thumbnail_format(_read_thumbnails(samples))


def _fit_pixel_statistics(cfg: CfgNode, samples: list[Sample]) -> None:
    """Fill in those of INPUT.FORMAT, MODEL.PIXEL_MEAN and MODEL.PIXEL_STD that are empty."""
    thumbnails = _read_thumbnails(samples)
    cfg.INPUT.FORMAT = cfg.INPUT.FORMAT or _infer_thumbnail_format(thumbnails)
    pixels = np.concatenate([np.concatenate(convert_format(image, cfg.INPUT.FORMAT)) for image in thumbnails])
    cfg.MODEL.PIXEL_STD = cfg.MODEL.PIXEL_STD or pixels.std(axis=0).clip(min=1).round(2).tolist()
    cfg.MODEL.PIXEL_MEAN = cfg.MODEL.PIXEL_MEAN or pixels.mean(axis=0).round(2).tolist()
