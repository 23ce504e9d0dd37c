"""`Detector`, the Python interface to a trained model.

Modules that need PyTorch or Detectron2 are imported inside functions, because `kcpnet detect` starts without them.
"""

import ctypes
import logging
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import replace
from itertools import groupby
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, cast

import numpy as np

from ..errors import ConfigError, ImageryError, KCPNetError, wrap_errors
from ..imagery.images import describe_unidentified_raster, open_scene_by_sensor
from ..imagery.products.product import Product
from ..imagery.reading import SENSOR_NAMES, Reading
from ..imagery.scene import Scene
from .loaded_model import InferenceOptions, LoadedModel
from .model_selection import DEFAULT_MODEL, is_color_image, select_shipped_model
from .prefetch import prefetch_images
from .scene_job import RegionFactory, SceneJob, SceneResult
from .tiled_inference import TiledInference

if TYPE_CHECKING:
    from detectron2.config import CfgNode
    from detectron2.structures import Instances

logger = logging.getLogger(__name__)

Source = str | Path | np.ndarray

_MAX_WARNINGS_PER_KIND = 3  # A directory can hold thousands of similar files.
_CUDA_DRIVER_LIBRARIES = ("libcuda.so.1", "nvcuda.dll")
_ROCM_DEVICE_PATH = Path("/dev/kfd")


class Detector:
    """Detects ships in images and in scenes of any size.

    `score_threshold` and `cfg` can be changed after construction. Assigning any other attribute raises AttributeError.

    Args:
        weights: a model file, such as a training run's model.safetensors, or the name of a shipped model. By default,
            a Sentinel product uses the shipped model of its sensor, 8-bit color imagery uses "true_color", and every
            other source uses "infrared".
        score_threshold: the score that a detection must exceed. Defaults to each model's own threshold, which training
            selects for the best F1 score.
        device: a PyTorch device name. Defaults to the GPU if there is one.
        bands: the bands to read from a multi-band image, as names or 1-based indices. Defaults to each model's own.
        gsd: the ground sample distance, in meters per pixel, to which georeferenced scenes are resampled. Defaults to
            each model's own.
        sensor: "landsat", "sentinel1" or "sentinel2", for files whose metadata names no sensor.
        runtime: "onnxruntime", "pytorch", or "auto" for ONNX Runtime on a CPU and PyTorch on a GPU.
        scale: overrides the factor in `value = stored value × scale + offset`, which gives a known sensor's reflectance
            or backscatter. It also sets the default `offset` to 0.
        offset: overrides the offset in that formula.
        unit: overrides the unit of a radar's values in that formula: "amplitude", "power" or "decibels".
        land_filter: whether to drop the candidates of a georeferenced scene that are inland and have no adjacent water.

    Raises:
        ConfigError: if an argument is invalid.
        ModelError: if `weights` cannot be loaded.
    """

    __slots__ = (
        "__weakref__",
        "_applied_cfg",
        "_base_cfg",
        "_cfg",
        "_model",
        "_selects_by_sensor",
        "_sensor_models",
        "_warning_counts",
    )

    def __init__(
        self,
        weights: str | Path | None = None,
        score_threshold: float | None = None,
        device: str | None = None,
        *,
        bands: Sequence[int | str] | None = None,
        gsd: float | None = None,
        sensor: str | None = None,
        runtime: str = "auto",
        scale: float | None = None,
        offset: float | None = None,
        unit: str | None = None,
        land_filter: bool = True,
    ) -> None:
        options = InferenceOptions(
            resolve_device(device), runtime, score_threshold, bands, gsd, sensor, scale, offset, unit, land_filter
        )
        self._model = LoadedModel.load(DEFAULT_MODEL if weights is None else weights, options)
        self._selects_by_sensor = weights is None
        self._sensor_models: dict[str, LoadedModel] = {}
        self._warning_counts: Counter[str] = Counter()
        # These are None until `cfg` is first used.
        self._cfg: CfgNode | None = None  # The config that the caller edits.
        self._base_cfg: CfgNode | None = None  # Its state before any edit.
        self._applied_cfg: CfgNode | None = None  # The state that `_model` reflects.

    @property
    def model(self) -> LoadedModel:
        """The immutable model for sources without a sensor-specific one. Reading it applies pending `cfg` edits."""
        if self._cfg != self._applied_cfg:
            self._apply_config_edits()
        return self._model

    @property
    def class_names(self) -> list[str]:
        """The class names of `model`, indexed by `pred_classes`."""
        return self._model.class_names

    @property
    def score_threshold(self) -> float:
        """The score threshold of `model`, which equals `cfg.MODEL.ROI_HEADS.SCORE_THRESH_TEST`.

        Assigning a value from 0 to 1 sets the threshold of every model, including those that are selected by sensor.
        Assigning None restores each model's own. Any other value raises ConfigError.
        """
        return self.model.score_threshold

    @score_threshold.setter
    def score_threshold(self, score_threshold: float | None) -> None:
        self._model = self._model.with_options(replace(self._model.options, score_threshold=score_threshold))
        for cfg in (self._cfg, self._applied_cfg):
            if cfg is not None:
                cfg.MODEL.ROI_HEADS["SCORE_THRESH_TEST"] = self._model.score_threshold  # Also works if it is frozen.

    @property
    def cfg(self) -> "CfgNode":
        """The config of `model`, including the constructor's arguments. It can be edited in place or replaced.

        Edits take effect at the next call, which validates them and rebuilds the network if necessary. That call
        raises ConfigError for an invalid value or a key that inference does not read, and ModelError if the weights do
        not fit. It keeps raising until the edit is corrected.

        Each key that differs from its initial value overrides that key in every model, including those that are
        selected by sensor. Those keep their own values for all other keys. If such a model cannot take an override,
        each source that needs the model fails with that error.
        """
        if self._cfg is None:
            self._base_cfg, self._applied_cfg, self._cfg = self._model.cfg, self._model.cfg, self._model.cfg
            self._cfg.defrost()
        return self._cfg

    @cfg.setter
    def cfg(self, cfg: "CfgNode") -> None:
        from detectron2.config import CfgNode  # noqa: PLC0415

        if not isinstance(cfg, CfgNode):
            raise ConfigError(f"cfg must be a CfgNode, not {type(cfg).__name__}")
        if self._cfg is None:
            self._base_cfg, self._applied_cfg = self._model.cfg, self._model.cfg
        self._cfg = cfg

    def __call__(self, image: Source) -> "Instances":
        """Detect ships in one image.

        Args:
            image: the path of an image or a satellite product, the URL of a STAC item, or an (H, W) grayscale or
                (H, W, 3) RGB array.

        Returns:
            N detections on the CPU, sorted by descending score, in the pixel coordinates of `image`. The fields are:

            * `pred_boxes` (N, 4), `scores` (N,) and `pred_classes` (N,).
            * `pred_hulls`, if the model predicts rotated boxes: `RotatedBoxes` (N, 5) of center x, center y, length,
              beam and angle.
            * float64 (N,) `longitude`, `latitude` and `distance_to_shore_m`, if the scene is georeferenced. With
              rotated boxes, also `length_m`, `beam_m` and `heading_deg`.

        Raises:
            ImageryError: if `image` cannot be read.
        """
        (instances,) = self.each([image])
        return instances

    def each(self, images: Iterable[Source]) -> Iterator["Instances"]:
        """Yield the result of `__call__` for each image, in order. Prefetching and batching make this faster."""
        for result in self.scan_each(images):
            if isinstance(result, KCPNetError):
                raise result
            yield result.to_instances()

    def scan_each(
        self,
        sources: Iterable[Source],
        create_region: RegionFactory = lambda _: None,
        *,
        with_previews: bool = False,
        show_progress: bool = False,
        log_blank_scenes: bool = True,
    ) -> Iterator[SceneResult | KCPNetError]:
        """Detect ships in each source, continuing after sources that fail.

        All sources use the `cfg` and `score_threshold` that are set when the iteration starts.

        Args:
            sources: see `image` of `__call__`.
            create_region: takes an open scene and returns the region to process, or None for the whole scene.
            with_previews: whether the results include an overview and thumbnails.
            show_progress: whether to show a progress bar for scenes with several tiles.
            log_blank_scenes: whether to log the `warning` of a result whose pixels are all nodata or constant.

        Yields:
            For each source in order, its result or the error that prevented one.
        """
        default_model = self.model

        def create_jobs() -> Iterator[SceneJob | KCPNetError]:
            """Each scene stays open until the next job is requested."""
            for source, product in prefetch_images(sources, default_model.options.device != "cpu"):
                name = str(source) if isinstance(source, str | PathLike) else "the array"
                try:
                    with (
                        wrap_errors(name, ImageryError),
                        self._open_source(source, default_model, product) as (scene, model),
                    ):
                        yield SceneJob(scene, model, create_region(scene), with_previews, show_progress)
                except KCPNetError as error:
                    yield error

        for model, group in groupby(create_jobs(), lambda job: job.model if isinstance(job, SceneJob) else None):
            if model is None:
                yield from cast(Iterator[KCPNetError], group)
                continue
            for result in _run_jobs(model, cast(Iterator[SceneJob], group)):
                if log_blank_scenes and isinstance(result, SceneResult) and result.warning:
                    self._log_warning("blank scenes", f"{result.scene.name}: {result.warning}")
                if isinstance(result, SceneResult) and result.inland_count:
                    logger.info("%s: dropped %d inland candidates", result.scene.name, result.inland_count)
                yield result

    def open(self, source: Source) -> AbstractContextManager[tuple[Scene, LoadedModel]]:
        """Return a context manager that yields `source`, opened with its model's read options, and that model."""
        return self._open_source(source, self.model)

    @contextmanager
    def _open_source(
        self, source: Source, default_model: LoadedModel, product: Product | None = None
    ) -> Iterator[tuple[Scene, LoadedModel]]:
        model = default_model

        def select_read_options(image: Product | np.ndarray, sensor: str | None) -> Reading:
            nonlocal model
            options = default_model.options
            if self._selects_by_sensor:
                bands = Reading(options.config_overrides.get("INPUT.BANDS", options.bands)).bands
                name = select_shipped_model(image, sensor, bands)
                model = default_model if name == DEFAULT_MODEL else self._get_sensor_model(name, options)
            return model.read_options

        with open_scene_by_sensor(source, default_model.options.sensor, select_read_options, product) as scene:
            if self._selects_by_sensor and isinstance(source, str | PathLike):
                self._warn_if_unidentified(scene, model)
            yield scene, model

    def _warn_if_unidentified(self, scene: Scene, model: LoadedModel) -> None:
        reason = describe_unidentified_raster(scene)
        if not reason and not scene.sensor and scene.product and is_color_image(scene.product):
            reason = "is a color picture"
        if reason:
            model_gsd = f"a GSD of {model.gsd:g} m" if model.gsd else "the GSD of its training images"
            scene_gsd = f"{max(scene.gsd):.3g} m" if scene.gsd else "unknown"
            self._log_warning(
                "rasters of no known sensor",
                f"{scene.name}: {reason}, but its sensor is unknown, so the {model.name} model is used, which expects "
                f"{model_gsd} (the scene's is {scene_gsd}). Pass --sensor ({', '.join(SENSOR_NAMES)}) or --weights",
            )

    def _log_warning(self, kind: str, message: str) -> None:
        """Log `message`, unless `_MAX_WARNINGS_PER_KIND` warnings about `kind` have been logged."""
        self._warning_counts[kind] += 1
        if self._warning_counts[kind] <= _MAX_WARNINGS_PER_KIND:
            logger.warning("%s", message)
        elif self._warning_counts[kind] == _MAX_WARNINGS_PER_KIND + 1:
            logger.warning("Further warnings about %s are omitted", kind)

    def _get_sensor_model(self, name: str, options: InferenceOptions) -> LoadedModel:
        model = self._sensor_models.get(name)
        if model is None:
            model = LoadedModel.load(name, options)
        elif model.options is not options:
            model = model.with_options(options)
        self._sensor_models[name] = model
        return model

    def _apply_config_edits(self) -> None:
        """Replace `_model` with one that reflects `cfg`. No state changes if this raises."""
        from .config_overrides import find_overrides  # noqa: PLC0415

        cfg = self.cfg.clone()
        overrides = find_overrides(cfg, self._base_cfg)
        options = replace(self._model.options, device=resolve_device(cfg.MODEL.DEVICE), config_overrides=overrides)
        score_threshold = cfg.MODEL.ROI_HEADS.SCORE_THRESH_TEST
        if score_threshold != self._model.score_threshold:
            options = replace(options, score_threshold=score_threshold)
        self._model = self._model.with_options(options)
        self._applied_cfg = cfg


def _run_jobs(model: LoadedModel, jobs: Iterable[SceneJob]) -> Iterator[SceneResult | KCPNetError]:
    """Yield the result of each job in order. The predictor reads ahead, so several jobs can be in progress."""
    started_jobs: deque[SceneJob] = deque()

    def start_jobs() -> Iterator[TiledInference]:
        for job in jobs:
            started_jobs.append(job)
            yield job.inference

    for _ in model.predictor.run(start_jobs()):
        yield started_jobs.popleft().finish()


def _has_gpu_driver() -> bool:
    """Check for a GPU driver directly, because importing PyTorch takes longer than running an image on the CPU."""
    for library in _CUDA_DRIVER_LIBRARIES:
        with suppress(OSError):
            return bool(ctypes.CDLL(library))
    return _ROCM_DEVICE_PATH.exists()


def resolve_device(name: str | None) -> str:
    """Like `select_device`, but PyTorch is not imported if the result is the CPU."""
    if name == "cpu" or (name is None and not _has_gpu_driver()):
        return "cpu"
    from ..config.devices import select_device  # noqa: PLC0415

    return select_device(name)
