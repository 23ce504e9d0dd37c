"""Read a sample's pixels exactly as `kcpnet detect` reads its file."""

import atexit
import os
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import shapely
from rasterio import Affine
from rasterio.features import geometry_mask

from ..imagery.images import open_scene, read_full_image
from ..imagery.preparation import resample_to_gsd
from ..imagery.radiometry.normalization import RadiometricNormalization
from ..imagery.reading import Reading
from ..imagery.resampling import PixelSource
from ..imagery.scene import Scene
from ..structures import Window

_thread_cache = threading.local()
# A raster that is freed during interpreter shutdown prints an empty error message, even if it is closed.
atexit.register(lambda: vars(_thread_cache).clear())


class _MaskedSource:
    """A `PixelSource` whose pixels outside `area` are nodata."""

    def __init__(self, source: PixelSource, area: shapely.Geometry) -> None:
        self.source, self.area = source, area
        self.width, self.height = source.width, source.height

    def read(self, window: Window) -> tuple[np.ndarray, np.ndarray]:
        x, y, width, height = window
        visible_area = shapely.clip_by_rect(self.area, x, y, x + width, y + height)
        if visible_area.is_empty:  # One pixel gives the channel count, without decoding the window.
            channel_shape = self.source.read(Window(0, 0, 1, 1))[0].shape[2:]
            return np.zeros((height, width, *channel_shape), np.uint8), np.zeros((height, width), bool)
        pixels, valid = self.source.read(window)
        is_outside = geometry_mask([visible_area], (height, width), Affine.translation(x, y))
        pixels = pixels.copy()
        pixels[is_outside] = 0
        return pixels, valid & ~is_outside


@dataclass(frozen=True, eq=False)
class SceneReader:
    """A picklable reader of one image file or product.

    Attributes:
        path: the file or product.
        read_options: the options with which it is opened.
        gsd: the target ground sample distance in meters per pixel. The scene is resampled only if both this and its
            own GSD are known.
        normalization: a fitted radiometric normalization to reuse, or None to fit one each time the scene is opened.
        labeled_area: the polygons, in the file's pixel coordinates, outside which every pixel is read as nodata.
            None reads the whole scene.
    """

    path: Path
    read_options: Reading
    gsd: float | None
    normalization: RadiometricNormalization | None = None
    labeled_area: shapely.Geometry | None = None

    def _open_scene(self) -> Scene:
        scene = open_scene(self.path, self.read_options)
        if self.normalization is not None:
            scene.normalization = self.normalization
        return scene

    def _create_view(self, scene: Scene) -> PixelSource:
        view = resample_to_gsd(scene, self.gsd)
        if self.labeled_area is None:
            return view
        return _MaskedSource(view, shapely.transform(self.labeled_area, lambda points: points * view.scale_factor))

    @contextmanager
    def open(self) -> Iterator[PixelSource]:
        """Open the scene, and yield a lazy view of it at `gsd`."""
        with self._open_scene() as scene:
            yield self._create_view(scene)

    def __call__(self) -> np.ndarray:
        """Return the uint8 (H, W) or (H, W, C) pixels of the whole scene at `gsd`."""
        with self._open_scene() as scene:
            return read_full_image(scene, self._create_view(scene))

    def read_window(self, window: Window) -> np.ndarray:
        """Return the uint8 pixels of `window`, whose coordinates are at `gsd`.

        Each thread keeps its most recent scene open, so that adjacent windows reuse its decoded blocks.
        """
        key = (self, os.getpid())  # A forked worker must reopen the file, or it shares the parent's file offset.
        if getattr(_thread_cache, "key", None) != key:
            scene = self._open_scene()
            _thread_cache.view, _thread_cache.key = self._create_view(scene), key
            weakref.finalize(_thread_cache.view, scene.close)  # Runs when the next scene replaces this one.
        return _thread_cache.view.read(window)[0]
