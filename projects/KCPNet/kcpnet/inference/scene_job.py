"""Inference on one scene at its native resolution: GSD resampling, region filtering, progress and preview images."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

import numpy as np
from tqdm import tqdm

from ..errors import KCPNetError
from ..imagery.preparation import PreprocessedScene, resample_to_gsd
from ..imagery.provenance import Provenance
from ..imagery.scene import Scene
from ..structures import Detections, Window
from ..utils.progress import create_progress_bar
from .content_monitor import ContentMonitor
from .land_filter import find_inland_detections
from .loaded_model import LoadedModel
from .measurements import Measurements
from .overview import OverviewRecorder
from .thumbnails import Thumbnail, crop_thumbnails
from .tiled_inference import TiledInference, TileInput

if TYPE_CHECKING:
    from detectron2.structures import Instances


class Region(Protocol):
    """The part of a scene in which detections are reported. Arguments are in the scene's pixel coordinates."""

    def may_contain(self, window: Window) -> bool:
        """Return False only if `compute_keep_mask` rejects every detection whose center is in `window`."""

    def compute_keep_mask(self, detections: Detections) -> np.ndarray:
        """Return a bool (N,) mask of the detections to report."""


RegionFactory = Callable[[Scene], Region | None]  # None selects the whole scene.


@dataclass(frozen=True)
class SceneResult:
    """The result of inference on one scene.

    Attributes:
        scene: the scene. It is closed, but its size, sensor, acquisition time and georeference remain available.
        model: the model that was run.
        detections: the detections in the scene's pixel coordinates, sorted by descending score.
        overview: uint8 (H, W, 3) RGB image of the scene at the model's GSD, downsampled if it is large. None unless
            previews were requested.
        thumbnails: one thumbnail per detection. None unless previews were requested.
        provenance: the bands and the calibration that were used. It is empty if the region excluded the whole scene.
        warning: why the absence of detections does not show that there are no ships, or None.
        valid_mask: bool (H, W) mask of the pixels of `overview` that were read and are not nodata, or None as it is.
        inland_count: the number of candidates that the land filter dropped, or None if it did not apply.
    """

    scene: Scene
    model: LoadedModel
    detections: Detections
    overview: np.ndarray | None = None
    thumbnails: list[Thumbnail] | None = None
    provenance: Provenance = field(default_factory=Provenance)
    warning: str | None = None
    valid_mask: np.ndarray | None = None
    inland_count: int | None = None

    def to_instances(self) -> "Instances":
        """Return the detections and their measurements in the format of `Detector.__call__`."""
        import torch  # noqa: PLC0415 - keeps PyTorch out of start-up

        has_rotated_boxes = self.model.has_rotated_boxes
        instances = self.detections.to_instances(self.scene.height, self.scene.width, has_rotated_boxes)
        if self.scene.gsd:
            for key, values in Measurements(self.detections, self.scene).get_columns(has_rotated_boxes).items():
                instances.set(key, torch.tensor(values))
        return instances


class SceneJob:
    """Sets up the `TiledInference` of one scene, and converts its output to a `SceneResult`.

    Args:
        scene: an open scene.
        model: the model to run.
        region: restricts inference to a part of `scene`.
        with_previews: whether to record an overview and thumbnails.
        show_progress: whether to show a progress bar if the scene has several tiles.

    Attributes:
        inference: the input for `model.predictor.run`.
    """

    def __init__(
        self, scene: Scene, model: LoadedModel, region: Region | None, with_previews: bool, show_progress: bool
    ) -> None:
        self.scene, self.model, self.region = scene, model, region
        resampled = resample_to_gsd(scene, model.gsd)
        self._monitor = ContentMonitor(resampled)
        self._overview_recorder = OverviewRecorder(self._monitor) if with_previews else None
        preprocessed = PreprocessedScene(model.preprocessing, self._overview_recorder or self._monitor, scene.name)
        self._gsd_scale_factor = resampled.scale_factor
        self._total_scale_factor = resampled.scale_factor * preprocessed.scale_factor
        self._thumbnails: list[Thumbnail] = []
        self._filters_land = bool(model.options.land_filter and scene.georeference and scene.gsd)
        self._is_inland: list[bool] = []  # For each detection of each tile.
        self._progress_bar: tqdm | None = None
        self.inference = TiledInference(
            preprocessed,
            scene.name,
            window_filter=self._may_intersect_region if region else None,
            on_progress=self._update_progress if show_progress else None,
            on_detections=self._inspect_tile,
        )

    def finish(self) -> SceneResult | KCPNetError:
        """Return the result after `inference` has run, or the error that interrupted it."""
        # The callbacks form a reference cycle, which would keep the images until the garbage collector runs.
        self.inference.window_filter = self.inference.on_progress = self.inference.on_detections = None
        if self._progress_bar is not None:
            self._progress_bar.close()
        if self.inference.error:
            return self.inference.error
        scale_x, scale_y = 1 / self._gsd_scale_factor
        detections = self.inference.get_detections().scale(scale_x, scale_y).clip(self.scene.width, self.scene.height)
        keep = self.region.compute_keep_mask(detections) if self.region else np.ones(len(detections), bool)
        inland_count = None
        if self._filters_land:
            is_inland = keep & np.array(self._is_inland, bool)[self.inference.keep_indices]
            keep, inland_count = keep & ~is_inland, int(is_inland.sum())
        provenance = self.scene.provenance if self._monitor.has_read else Provenance()
        cause = self._monitor.describe_missing_content()
        warning = cause and f"{cause}, so no ship could have been detected"
        result = SceneResult(
            self.scene, self.model, detections[keep], provenance=provenance, warning=warning, inland_count=inland_count
        )
        if not self._overview_recorder:
            return result
        box_scale = np.tile(self._total_scale_factor, 2)
        kept_thumbnails = (self._thumbnails[index] for index in self.inference.keep_indices[keep])
        thumbnails = [Thumbnail(jpeg, box / box_scale) for jpeg, box in kept_thumbnails]
        recorder = self._overview_recorder
        return replace(result, overview=recorder.image, thumbnails=thumbnails, valid_mask=recorder.valid_mask)

    def _may_intersect_region(self, window: Window) -> bool:
        assert self.region
        left, top = np.floor(window[:2] / self._total_scale_factor).astype(int).tolist()
        right, bottom = np.ceil(np.add(window[:2], window[2:]) / self._total_scale_factor).astype(int).tolist()
        return self.region.may_contain(Window(left, top, right - left, bottom - top).expand(0, self.scene.extent))

    def _update_progress(self, finished_count: int, total_count: int) -> None:
        if total_count > 1 and self._progress_bar is None:
            self._progress_bar = create_progress_bar(Path(self.scene.name).name, total=total_count, unit="tile")
        if self._progress_bar is not None:
            self._progress_bar.update(finished_count - self._progress_bar.n)

    def _inspect_tile(self, tile_input: TileInput, detections: Detections) -> None:
        if self.model.preprocessing.image_format == "BGR":
            tile_input = replace(tile_input, pixels=tile_input.pixels[..., ::-1])
        if self._overview_recorder:
            self._thumbnails += crop_thumbnails(tile_input.pixels, tile_input.tile.window[:2], detections)
        if self._filters_land and len(detections):
            self._is_inland.extend(find_inland_detections(self.scene, tile_input, detections, self._total_scale_factor))
