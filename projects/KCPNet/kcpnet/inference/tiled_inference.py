"""The state of tiled inference on one scene: the tiles to run, and the detections collected from them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from ..errors import ImageryError, KCPNetError, wrap_errors
from ..imagery.preparation import PreprocessedScene
from ..imagery.radiometry.nodata import is_all_valid
from ..structures import Detections, Window
from .tiling import Tile, Tiling, merge_tile_detections


@dataclass(frozen=True, eq=False)
class TileInput:
    """The pixels of one tile.

    Attributes:
        inference: receives the tile's detections.
        tile: the position in the scene.
        pixels: uint8 (H, W, C), without padding.
        valid_mask: bool (H, W), False at nodata pixels.
    """

    inference: "TiledInference"
    tile: Tile
    pixels: np.ndarray
    valid_mask: np.ndarray


@dataclass(eq=False)
class TiledInference:
    """Supplies the tiles of one scene to `Predictor.run` and collects their detections.

    Attributes:
        scene: the preprocessed input. Windows and callback arguments are in its coordinates.
        name: the name of `scene` in error messages.
        window_filter: returns False for a window in which no detection center needs to be reported.
        on_progress: called with the number of finished tiles and the total number.
        on_detections: called with a tile and its detections, before the tiles are merged.
        error: the exception that interrupted reading `scene`, if any.
    """

    scene: PreprocessedScene
    name: str = "the image"
    window_filter: Callable[[Window], bool] | None = None
    on_progress: Callable[[int, int], None] | None = None
    on_detections: Callable[[TileInput, Detections], None] | None = None
    error: KCPNetError | None = None
    _tile_detections: list[Detections] = field(default_factory=list)
    _finished_tile_count: int = 0
    _total_tile_count: int = 0

    def _advance_progress(self) -> None:
        self._finished_tile_count += 1
        if self.on_progress:
            self.on_progress(self._finished_tile_count, self._total_tile_count)

    def read_tiles(self, tiling: Tiling) -> Iterator[TileInput]:
        """Yield the tiles to run, skipping those whose core is all nodata or is rejected by `window_filter`."""
        extent = self.scene.extent

        def expand_core(tile: Tile) -> Window:
            return tile.core.expand(tiling.core_tolerance, extent)

        blocks = tiling.compute_blocks(extent.width, extent.height)
        if self.window_filter:
            blocks = [[tile for tile in block if self.window_filter(expand_core(tile))] for block in blocks]
        self._total_tile_count = sum(map(len, blocks))
        for block in filter(None, blocks):
            block_window = Window.union([tile.window for tile in block]).expand(0, extent)
            with wrap_errors(self.name, ImageryError):
                pixels, valid_mask = self.scene.read(block_window)
            is_block_valid = is_all_valid(valid_mask)
            for tile in block:
                if is_block_valid or valid_mask[expand_core(tile).relative_to(block_window).slices].any():
                    slices = tile.window.expand(0, extent).relative_to(block_window).slices
                    yield TileInput(self, tile, pixels[slices], valid_mask[slices])
                else:
                    self._advance_progress()

    def add_tile_detections(self, tile_input: TileInput, detections: Detections, tiling: Tiling) -> None:
        """Store the detections of one tile, except those on nodata, in uniform regions or outside its core.

        Args:
            tile_input: a tile from `read_tiles`.
            detections: the network's output, in the coordinates of the tile.
            tiling: the argument of `read_tiles`.
        """
        if len(detections):
            tile = tile_input.tile
            height, width = tile_input.valid_mask.shape
            x, y = np.minimum(detections.centers, [width - 1, height - 1]).astype(int).T
            detections = detections[tile_input.valid_mask[y, x] & ~_are_uniform(tile_input.pixels, detections, x, y)]
            detections = tiling.select_core_detections(detections.translate(tile.window.x, tile.window.y), tile)
            self._tile_detections.append(detections)
            if self.on_detections:
                self.on_detections(tile_input, detections)
        self._advance_progress()

    @cached_property
    def keep_indices(self) -> np.ndarray:
        """The indices of the final detections among all that `on_detections` received. Read it after the last tile."""
        return merge_tile_detections(self._tile_detections)

    def get_detections(self) -> Detections:
        """Return the merged detections in the coordinates of `scene.source`, sorted by descending score.

        Raises:
            KCPNetError: `error`, if the scene could not be read completely.
        """
        if self.error:
            raise self.error
        source, inverse_scale = self.scene.source, 1 / self.scene.scale_factor
        detections = Detections.cat(self._tile_detections)[self.keep_indices]
        return detections.scale(inverse_scale, inverse_scale).clip(source.width, source.height)


def _are_uniform(pixels: np.ndarray, detections: Detections, center_x: np.ndarray, center_y: np.ndarray) -> np.ndarray:
    """Return whether each box, enlarged to twice its size, has a single color.

    The network can produce such false positives at the corners of a blank image.
    """
    boxes, margins = detections.boxes, detections.sizes / 2
    context_boxes = np.hstack([boxes[:, :2] - margins, boxes[:, 2:] + margins + 1]).clip(min=0).astype(int)
    # Comparing the center with one corner rules out nearly all boxes.
    is_uniform = (pixels[center_y, center_x] == pixels[context_boxes[:, 1], context_boxes[:, 0]]).all(axis=1)
    for index in np.flatnonzero(is_uniform):
        x0, y0, x1, y1 = context_boxes[index]
        is_uniform[index] = (pixels[y0:y1, x0:x1] == pixels[y0, x0]).all()
    return is_uniform
