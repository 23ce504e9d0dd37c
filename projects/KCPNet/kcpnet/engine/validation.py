"""A validation curve and sample predictions for TensorBoard, within a fixed fraction of the training time."""

import math
import random
import time
from collections.abc import Sequence

import numpy as np
from detectron2.engine import HookBase
from detectron2.evaluation import inference_context
from detectron2.utils import comm

from ..data import Sample
from ..evaluation.metrics import EvaluationResult
from ..inference.dataset_inference import open_sample
from ..inference.overview import to_display_image
from ..inference.predictor import Predictor
from ..results.drawing import draw_detections, make_contact_sheet
from ..structures import Detections
from .trainer import Trainer

_MAX_POINTS = 10
_MIN_INTERVAL_SECONDS = 10.0  # A shorter interval pays for too few images.
# Fractions of the training time. The first sizes the subset, and leaves room for the metrics and the drawing.
_INFERENCE_TIME_FRACTION = 0.03
_MAX_TIME_FRACTION = 0.045
_MAX_IMAGE_PIXELS = 2048**2
_DRAWN_IMAGE_COUNT = 4
_MIN_DRAWN_SCORE = 0.3


class ValidationCurveHook(HookBase):
    """Logs `val_subset/AP50`, `val_subset/AP` and `val_subset/predictions` up to ten times in a run.

    The subset is as many validation images as the first interval's time budget covers. It then stays fixed, so that
    the points are comparable. Only the main process runs inference, and training is not affected.

    Args:
        samples: the validation images.
        class_names: the model's foreground classes.
    """

    trainer: Trainer

    def __init__(self, samples: Sequence[Sample], class_names: list[str]) -> None:
        self.class_names = class_names
        self.samples = [sample for sample in samples if sample.width * sample.height <= _MAX_IMAGE_PIXELS]
        random.Random(0).shuffle(self.samples)
        # AP is undefined without ships, so the subset starts with an image that has one.
        first_positive = next((sample for sample in self.samples if len(sample.boxes)), None)
        self.samples.sort(key=lambda sample: sample is not first_positive)
        self._train_start_time = self._last_point_time = 0.0
        self._point_seconds = self._total_seconds = 0.0

    def before_train(self) -> None:
        """Start the clock for the time budget."""
        self._train_start_time = self._last_point_time = time.perf_counter()

    def after_step(self) -> None:
        """Log a point if one is due and the time budget allows it."""
        trainer, start_time = self.trainer, time.perf_counter()
        remaining_iters = trainer.max_iter - trainer.iter - 1
        is_due = remaining_iters % math.ceil(trainer.max_iter / _MAX_POINTS) == 0
        if not (is_due and self.samples and comm.is_main_process()):
            return
        elapsed_seconds = start_time - self._train_start_time
        completed_fraction = (trainer.iter + 1 - trainer.start_iter) / (trainer.max_iter - trainer.start_iter)
        budget_seconds = _MAX_TIME_FRACTION * elapsed_seconds / completed_fraction
        is_too_early = start_time - self._last_point_time < _MIN_INTERVAL_SECONDS
        if is_too_early or self._total_seconds + self._point_seconds > budget_seconds:
            return
        point_start_time, deadline = start_time, math.inf
        if not self._total_seconds:
            # Warm up on one image. The first inference is many times slower, so it must not size the subset.
            self._predict(deadline=-math.inf)
            point_start_time = time.perf_counter()
            deadline = point_start_time + _INFERENCE_TIME_FRACTION * elapsed_seconds
        detections = self._predict(deadline)
        del self.samples[len(detections) :]
        self._log_point(detections)
        self._last_point_time = time.perf_counter()
        self._point_seconds = self._last_point_time - point_start_time
        self._total_seconds += self._last_point_time - start_time

    def _predict(self, deadline: float) -> list[Detections]:
        """Return the detections of the first samples: all that finish by `deadline`, and at least one."""
        model = self.trainer.final_model
        detections: list[Detections] = []
        with inference_context(model):
            predictor = Predictor.from_model(self.trainer.cfg, model, runtime=None)
            for sample in self.samples:
                with open_sample(sample) as source:
                    detections += predictor.predict_images([source])
                if time.perf_counter() > deadline:
                    break
        return detections

    def _log_point(self, detections: list[Detections]) -> None:
        storage = self.trainer.storage
        summary = EvaluationResult(self.samples, detections, self.class_names).summarize(_MIN_DRAWN_SCORE)
        scalars = {"AP": summary["AP"], "AP50": summary["AP50"], "images": len(detections)}
        for name, value in scalars.items():
            if value is not None:
                storage.put_scalar(f"val_subset/{name}", value, smoothing_hint=False)
        images = [
            draw_detections(to_display_image(sample.read()), each[each.scores > _MIN_DRAWN_SCORE], self.class_names)
            for sample, each in zip(self.samples[:_DRAWN_IMAGE_COUNT], detections, strict=False)
        ]
        sheet = make_contact_sheet({f"detections with scores above {_MIN_DRAWN_SCORE}": images})
        storage.put_image("val_subset/predictions", np.asarray(sheet).transpose(2, 0, 1))
