"""Preprocessing, for training and inference alike: GSD resampling, channel conversion, resizing and dehazing."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from ..errors import ImageryError
from ..structures import Window
from .defogging import defog
from .holes import HoleFilledSource
from .images import convert_format
from .io.image_header import MAX_PIXELS
from .reading import Reading
from .resampling import ArrayPixelSource, PixelSource, ResampledScene, compute_gsd_scale
from .scene import Scene

if TYPE_CHECKING:  # Datasets load without Detectron2.
    from detectron2.config import CfgNode

_MAX_UPSAMPLING_FACTOR = 4  # Beyond this, a ship covers about one source pixel.
# Relative. A 40 m pixel of a polar stereographic grid covers up to 43 m of ground.
_MAX_PROJECTION_SCALE_ERROR = 0.1


def resample_to_gsd(scene: Scene, gsd: float | None) -> ResampledScene:
    """Return a lazy view of `scene` at another ground sample distance, with small nodata holes interpolated.

    Args:
        scene: the scene, which is not resampled if its own GSD is unknown.
        gsd: the target in meters per pixel. None or 0 disables resampling.

    Raises:
        ImageryError: if the scene would have to be upsampled more than 4×.
    """
    if not (scene.gsd and gsd):
        return ResampledScene(HoleFilledSource(scene), (1, 1))
    scale_factor = compute_gsd_scale(scene.gsd, gsd)
    if max(scale_factor) > _MAX_UPSAMPLING_FACTOR * (1 + _MAX_PROJECTION_SCALE_ERROR):
        raise ImageryError(
            f"{scene.name}: its GSD of {max(scene.gsd):.0f} m would need {max(scale_factor):.1f}× upsampling to the "
            f"model's {gsd:g} m. Beyond {_MAX_UPSAMPLING_FACTOR}×, a ship covers about one pixel. "
            "Set another target with --gsd, or with INPUT.GSD for a dataset."
        )
    return ResampledScene(HoleFilledSource(scene), scale_factor)


def resize_factor(height: int, width: int, scale: float, shortest_edge: int, longest_edge: int) -> float:
    """Return the factor by which an image is resized for a model.

    Args:
        height: the image's height in pixels.
        width: the image's width in pixels.
        scale: INPUT.SCALE, which multiplies the factor of Detectron2's `ResizeShortestEdge`.
        shortest_edge: the target length of the shorter side. If it is 0, the result is `scale`.
        longest_edge: the limit of the longer side.
    """
    if not shortest_edge:
        return scale
    return scale * min(shortest_edge / min(height, width), longest_edge / max(height, width))


@dataclass(frozen=True)
class PreprocessingConfig:
    """How imagery becomes a model's input. Every loader, predictor and exporter reads these values from this class.

    Attributes:
        bands: INPUT.BANDS, as names or 1-based indices. Empty selects the sensor's default bands.
        normalization: INPUT.TONES, the radiometric normalization mode.
        gsd: INPUT.GSD, the ground sample distance in meters per pixel, or None if it is unknown.
        image_format: INPUT.FORMAT, which is "L", "RGB", "BGR" or "BANDS".
        channel_count: the number of input channels.
        scale: INPUT.SCALE, the resize factor.
        min_size: INPUT.MIN_SIZE_TEST, the target length of the shorter side in pixels. 0 keeps each image's size.
        max_size: INPUT.MAX_SIZE_TEST, the limit of the longer side. It applies only with `min_size`.
        dehaze: INPUT.DEFOG.
        max_box_size: INPUT.LONGEST_BOX, the longest expected box side in pixels before resizing. It sets tile overlap.
    """

    bands: tuple[int | str, ...]
    normalization: str
    gsd: float | None
    image_format: str
    channel_count: int
    scale: float
    min_size: int
    max_size: int
    dehaze: bool
    max_box_size: float

    def __post_init__(self) -> None:
        object.__setattr__(self, "bands", tuple(self.bands))

    @classmethod
    def from_config(cls, cfg: "CfgNode") -> "PreprocessingConfig":
        """Read the inference-time values from a Detectron2 config."""
        return cls(
            bands=cfg.INPUT.BANDS,
            normalization=cfg.INPUT.TONES,
            gsd=cfg.INPUT.GSD or None,
            image_format=cfg.INPUT.FORMAT,
            channel_count=len(cfg.MODEL.PIXEL_MEAN),
            scale=cfg.INPUT.SCALE,
            min_size=cfg.INPUT.MIN_SIZE_TEST,
            max_size=cfg.INPUT.MAX_SIZE_TEST,
            dehaze=cfg.INPUT.DEFOG,
            max_box_size=cfg.INPUT.LONGEST_BOX,
        )

    def get_read_options(self, bands: Sequence[int | str] | None = None, sensor: str | None = None) -> Reading:
        """Return the options with which scenes are opened for this model.

        Args:
            bands: overrides `self.bands`. These bands are never substituted.
            sensor: the sensor of imagery whose metadata names none.
        """
        return Reading(bands or self.bands, self.normalization, sensor, allow_band_substitution=not bands)

    def get_resize_factor(self, height: int, width: int) -> float:
        """Return the factor by which an image of `height` × `width` pixels is resized."""
        return resize_factor(height, width, self.scale, self.min_size, self.max_size)


class _FormatConverter:
    """A `PixelSource` that applies `convert_format` and checks the channel count."""

    def __init__(self, source: PixelSource, image_format: str, channel_count: int) -> None:
        self.source, self.image_format, self.channel_count = source, image_format, channel_count
        self.width, self.height = source.width, source.height

    def read(self, window: Window) -> tuple[np.ndarray, np.ndarray]:
        image, valid = self.source.read(window)
        image = convert_format(image, self.image_format)
        if image.shape[2] != self.channel_count:
            raise ImageryError(
                f"the model takes {self.channel_count} bands, not {image.shape[2]}; select them with --bands"
            )
        return image, valid


class PreprocessedScene:
    """A lazy view of `source` as the model's uint8 (H, W, C) input. Pixel values do not depend on the window read.

    Args:
        config: the channel format, resizing and dehazing to apply.
        source: uint8 pixels that are at the model's GSD already; see `resample_to_gsd`.
        name: the name of `source` in error messages.

    Attributes:
        scale_factor: multiplies coordinates in `source` to give coordinates in this view.
    """

    def __init__(self, config: PreprocessingConfig, source: PixelSource, name: str = "the image") -> None:
        self.config, self.source = config, source
        factor = config.get_resize_factor(source.height, source.width)
        converted = _FormatConverter(source, config.image_format, config.channel_count)
        self._resized = ResampledScene(converted, (factor, factor))
        self.width, self.height = self._resized.width, self._resized.height
        self.scale_factor = float(self._resized.scale_factor[0])
        pixel_count = max(source.width * source.height, self.width * self.height)
        if (config.min_size or config.dehaze) and pixel_count > MAX_PIXELS:
            raise ImageryError(f"{name}: this model takes whole images, of at most {MAX_PIXELS:,} pixels")

    @property
    def extent(self) -> Window:
        """The window that covers the whole view."""
        return Window(0, 0, self.width, self.height)

    @cached_property
    def _dehazed(self) -> tuple[np.ndarray, np.ndarray]:
        """The whole view, because the airlight is estimated globally."""
        image, valid = self._resized.read(self.extent)
        return defog(image), valid

    def read(self, window: Window) -> tuple[np.ndarray, np.ndarray]:
        """Return the uint8 (H, W, C) pixels in `window` and their (H, W) validity mask."""
        if not self.config.dehaze:
            return self._resized.read(window)
        image, valid = self._dehazed
        return image[window.slices], valid[window.slices]


def preprocess_image(config: PreprocessingConfig, image: np.ndarray) -> tuple[np.ndarray, float]:
    """Apply `PreprocessedScene` to an image in memory.

    Args:
        config: the preprocessing to apply.
        image: uint8 (H, W) or (H, W, C), as `read_image` returns it.

    Returns:
        The contiguous uint8 (H', W', C') model input, and the factor from `image` coordinates to its coordinates.
    """
    scene = PreprocessedScene(config, ArrayPixelSource(image))
    return np.ascontiguousarray(scene.read(scene.extent)[0]), scene.scale_factor
