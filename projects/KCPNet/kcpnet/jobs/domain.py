"""Whether a dataset is in a trained model's domain: its own sensor, or imagery on which it already works."""

import math
from contextlib import suppress
from dataclasses import dataclass, replace

import torch

from ..data import Sample
from ..errors import KCPNetError
from ..imagery.images import open_scene
from ..imagery.reading import Reading
from ..imagery.scene import RasterScene
from ..inference.predictor import Predictor
from ..model_file import ModelFile
from ..structures.iou import box_iou
from .sources import DataSource, find_first_scene

_TRUE_COLOR_BANDS = ["B04", "B03", "B02"]  # Any color image has these, so they do not tie a model to its sensor.
_MAX_GSD_RATIO = 2.5  # The infrared model runs at 15 m on Landsat's 30 m.
_MAX_PROBED_IMAGES = 16
_PROBE_SCORE_THRESHOLD = 0.2
_PROBE_IOU = 0.5
_MIN_RECALL = 0.5


@dataclass(frozen=True)
class ImagerySummary:
    """The properties of a dataset's first scene.

    Attributes:
        sensor: one of `SENSOR_NAMES`, or None if the sensor is unknown.
        gsd: the ground sample distance in meters per pixel, or 0 if it is unknown.
        band_count: the number of bands without alpha in a raster of no known sensor, and otherwise 0.
    """

    sensor: str | None = None
    gsd: float = 0.0
    band_count: int = 0

    @classmethod
    def read(cls, data: DataSource, sensor: str | None) -> "ImagerySummary":
        """Inspect the first scene of `data`. If there is none or it is unreadable, every property is unknown."""
        for bands in ((), (1,)):  # A raster with neither one nor three bands has no default bands.
            with (
                suppress(IndexError, KCPNetError),
                open_scene(find_first_scene(data), Reading(bands, sensor=sensor)) as scene,
            ):
                band_count = 0
                if isinstance(scene, RasterScene) and not scene.sensor and bands:
                    band_count = scene.raster.band_count - scene.raster.has_alpha_tag
                return cls(scene.sensor, min(scene.gsd or [0.0]), band_count)
        return cls()


def match_sensor(imagery: ImagerySummary, weights: ModelFile) -> bool | None:
    """Return whether `imagery` is from the sensor of `weights`, or None if the metadata does not determine it."""
    model_input, model_sensor = weights.cfg.INPUT, weights.cfg.INPUT.SENSOR
    if model_sensor and imagery.sensor:
        return model_sensor == imagery.sensor
    if imagery.gsd and model_input.GSD and abs(math.log(imagery.gsd / model_input.GSD)) > math.log(_MAX_GSD_RATIO):
        return False
    if imagery.gsd and not imagery.sensor and model_sensor and model_input.BANDS not in ([], _TRUE_COLOR_BANDS):
        return False
    return None


def build_on_device(weights: ModelFile, device: str) -> tuple[ModelFile, torch.nn.Module]:
    """Return a copy of `weights` whose MODEL.DEVICE is `device`, and its model in evaluation mode."""
    weights = replace(weights, cfg=weights.cfg.clone())
    weights.cfg["MODEL"]["DEVICE"] = device
    return weights, weights.build()


def detects_most_objects(weights: ModelFile, samples: list[Sample]) -> bool:
    """Return whether the model localizes at least half of the objects in a subset of `samples`, in any class.

    It runs on the CPU, so that every machine of a job reaches the same result before CUDA is initialized.
    """
    samples = [sample for sample in samples if len(sample.boxes)]
    if not samples:
        return True
    samples = samples[:: math.ceil(len(samples) / _MAX_PROBED_IMAGES)]
    weights, model = build_on_device(weights, "cpu")
    predictor = Predictor.from_model(weights.cfg, model, _PROBE_SCORE_THRESHOLD, runtime=None)
    is_detected = [
        (box_iou(torch.from_numpy(sample.boxes)[:, None], torch.tensor(detections.boxes).float()) >= _PROBE_IOU).any(1)
        for sample, detections in zip(
            samples, predictor.predict_images(sample.read() for sample in samples), strict=True
        )
    ]
    return bool(torch.cat(is_detected).float().mean() >= _MIN_RECALL)
