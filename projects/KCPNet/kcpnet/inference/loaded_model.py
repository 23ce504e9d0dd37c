"""A model file combined with inference options.

The config modules are imported inside the methods that need them, because they import PyTorch and Detectron2.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..errors import ConfigError, KCPNetError
from ..imagery.preparation import PreprocessingConfig
from ..imagery.reading import Reading
from .network_loader import NetworkLoader
from .predictor import Predictor
from .runtimes.onnx_manifest import Manifest

if TYPE_CHECKING:
    from detectron2.config import CfgNode
    from onnx import ModelProto


@dataclass(frozen=True)
class InferenceOptions:
    """The validated arguments of `Detector`, and the edits of its config. None selects each model's own value.

    Attributes:
        config_overrides: config values by dotted key. INPUT.BANDS and INPUT.GSD take precedence over `bands` and `gsd`.
    """

    device: str
    runtime: str
    score_threshold: float | None
    bands: Sequence[int | str] | None
    gsd: float | None
    sensor: str | None
    scale: float | None = None
    offset: float | None = None
    unit: str | None = None
    land_filter: bool = True
    config_overrides: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.score_threshold is not None:
            try:
                score_threshold = float(self.score_threshold)
            except (TypeError, ValueError):
                score_threshold = math.nan
            if not 0 <= score_threshold <= 1:
                raise ConfigError(f"the score threshold must be from 0 to 1, not {self.score_threshold!r}")
            object.__setattr__(self, "score_threshold", score_threshold)
        if self.gsd is not None and not 0 < self.gsd < math.inf:
            raise ConfigError(f"gsd must be a positive number of meters per pixel, not {self.gsd}")


@dataclass(frozen=True, eq=False)
class LoadedModel:
    """An immutable model that is ready for inference. Create it with `load`.

    A shipped model, or a model file that has run in ONNX Runtime before, runs from the ONNX cache. PyTorch and
    Detectron2 are then imported only if `cfg` or `network` is read.

    Attributes:
        name: the path of the model file, or the name of the shipped model.
        class_names: the names of the foreground classes.
        options: the options from which the following attributes were resolved.
        score_threshold: the score that a detection must exceed.
        preprocessing: converts a scene to the network's input.
        read_options: selects and normalizes the bands of a scene.
        has_rotated_boxes: whether the model predicts rotated boxes.
    """

    name: str
    class_names: list[str]
    options: InferenceOptions
    score_threshold: float
    preprocessing: PreprocessingConfig
    read_options: Reading
    has_rotated_boxes: bool
    _loader: NetworkLoader

    @classmethod
    def load(cls, weights: str | Path, options: InferenceOptions) -> "LoadedModel":
        """Load a model file, or a shipped model by name.

        Raises:
            ModelError: if the file is invalid, or its weights do not fit the config.
            ConfigError: if `options` are invalid for this model.
        """
        loader = NetworkLoader.from_file(weights, options.device, options.runtime)
        class_names = (loader.manifest or loader.stored_model_file).class_names
        model = cls._resolve_options(str(weights), list(class_names), loader, options)
        model._initialize_network()
        return model

    def with_options(self, options: InferenceOptions) -> "LoadedModel":
        """Return this model with other options. The network is rebuilt only if they affect it. Raises as `load`."""
        model = self._resolve_options(self.name, self.class_names, self._loader, options)
        if model._loader is not self._loader:
            model._initialize_network()
        return model

    @classmethod
    def _resolve_options(
        cls, name: str, class_names: list[str], loader: NetworkLoader, options: InferenceOptions
    ) -> "LoadedModel":
        overrides, network_overrides = options.config_overrides, {}
        if loader.manifest and not overrides:
            preprocessing = PreprocessingConfig(**loader.manifest.preprocessing)
            has_rotated_boxes = loader.manifest.has_rotated_boxes
        else:
            from ..config.nodes import merge_configs  # noqa: PLC0415
            from .config_overrides import select_network_overrides  # noqa: PLC0415

            stored_cfg = loader.stored_model_file.cfg
            network_overrides = select_network_overrides(stored_cfg, overrides, name)
            cfg = merge_configs(stored_cfg, overrides)
            preprocessing, has_rotated_boxes = PreprocessingConfig.from_config(cfg), cfg.MODEL.HULL.ENABLED

        if options.gsd and "INPUT.GSD" not in overrides:
            preprocessing = replace(preprocessing, gsd=options.gsd)
        read_options = preprocessing.get_read_options(overrides.get("INPUT.BANDS", options.bands), options.sensor)
        read_options = replace(read_options, scale=options.scale, offset=options.offset, unit=options.unit)
        score_threshold = options.score_threshold
        if score_threshold is None:
            score_threshold = (loader.manifest or loader.stored_model_file).score_threshold
        if (loader.device, loader.config_overrides) != (options.device, network_overrides):
            loader = replace(loader, device=options.device, config_overrides=network_overrides)
        return cls(name, class_names, options, score_threshold, preprocessing, read_options, has_rotated_boxes, loader)

    def _initialize_network(self) -> None:
        """Build the network and an explicitly selected runtime, so that their errors precede the first image."""
        if not self._loader.manifest:
            try:
                self._loader.network  # noqa: B018
            except KCPNetError as error:
                if not self._loader.config_overrides:
                    raise
                keys = ", ".join(self._loader.config_overrides)
                raise type(error)(f"cannot apply {keys} to the model {self.name}: {error}") from error
        if self.options.device != "cpu" or self.options.runtime != "auto":
            self.predictor.warm_up()

    @property
    def gsd(self) -> float | None:
        """The GSD in meters per pixel to which scenes are resampled, or None if they are not resampled."""
        return self.preprocessing.gsd

    @property
    def training_sensor(self) -> str | None:
        """INPUT.SENSOR, the sensor of the training images, or None if the model file names none."""
        return self._loader.metadata["config"].get("INPUT", {}).get("SENSOR") or None

    @property
    def cfg(self) -> "CfgNode":
        """A frozen copy of the config with `options` applied. To change it, edit `Detector.cfg`."""
        from ..config.nodes import merge_configs  # noqa: PLC0415

        resolved_values = {
            "MODEL.DEVICE": self.options.device,
            "MODEL.ROI_HEADS.SCORE_THRESH_TEST": self.score_threshold,
            "INPUT.BANDS": list(self.read_options.bands),
            "INPUT.GSD": float(self.gsd or 0),
        }
        cfg = merge_configs(self._loader.stored_model_file.cfg, self.options.config_overrides, resolved_values).clone()
        cfg.freeze()
        return cfg

    @property
    def network(self) -> Any:
        """The PyTorch model in evaluation mode, for inspection. ONNX Runtime runs its own copy of the weights."""
        return self._loader.network

    @cached_property
    def predictor(self) -> Predictor:
        """The predictor that runs this model."""
        return Predictor(self._loader.runtime, self.preprocessing, self.score_threshold)

    def get_onnx_graph(self) -> tuple["ModelProto", Manifest]:
        """See `NetworkLoader.get_onnx_graph`."""
        return self._loader.get_onnx_graph()
