"""The user's images as inputs of an exported graph, and the comparison of its detections with those of `Detector`."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice, product
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx

from ..errors import ImageryError, wrap_errors
from ..imagery.images import open_scene
from ..imagery.preparation import PreprocessedScene, PreprocessingConfig, resample_to_gsd
from ..inference.loaded_model import LoadedModel
from ..inference.predictor import Predictor
from ..inference.runtimes.base import TILE_SIZE
from ..structures import Detections, Window
from ..structures.iou import box_iou
from .sessions import create_session

_MIN_MATCH_IOU = 0.5
_MAX_LISTED_DIFFERENCES = 20


class Sample(NamedTuple):
    """One input image: the name of its scene, its position at the model's GSD, and its uint8 pixels."""

    name: str
    window: Window
    pixels: np.ndarray


def read_samples(model: LoadedModel, paths: Sequence[Path], size: tuple[int, int] | None) -> Iterator[Sample]:
    """Read scenes as `Detector` does, and cut them into inputs. Windows that hold only nodata are skipped.

    Args:
        model: determines the bands, the normalization and the GSD.
        paths: the scenes.
        size: the (height, width) of every input, to which a smaller scene is padded. None gives inputs of up to a tile.
    """
    config = model.preprocessing
    # The graph reorders the channels. It also resizes, unless dehazing has to follow.
    reading = replace(config, image_format=config.image_format.replace("BGR", "RGB"))
    reading = reading if config.dehaze else replace(reading, scale=1, min_size=0)
    for path in paths:
        with wrap_errors(str(path), ImageryError), open_scene(path, model.read_options) as source:
            scene = PreprocessedScene(reading, resample_to_gsd(source, model.gsd), source.name)
            max_side = max(scene.height, scene.width) if config.min_size else int(TILE_SIZE / max(config.scale, 1))
            height, width = size or (min(scene.height, max_side), min(scene.width, max_side))
            for y, x in product(range(0, scene.height, height), range(0, scene.width, width)):
                window = Window(x, y, width, height).expand(0, scene.extent)
                pixels, valid_mask = scene.read(window)
                if not valid_mask.any():
                    continue
                if size:
                    pixels = np.pad(pixels, ((0, height - window.height), (0, width - window.width), (0, 0)), "median")
                yield Sample(str(path), window, pixels[..., 0] if config.image_format == "L" else pixels)


def batch_samples(samples: Iterable[Sample], batch_size: int | None) -> Iterator[tuple[list[Sample], np.ndarray]]:
    """Yield samples with their graph input. The last batch repeats samples, and None adds no batch dimension."""
    iterator = iter(samples)
    while batch := list(islice(iterator, batch_size or 1)):
        if batch_size is None:
            yield batch, batch[0].pixels
        else:
            yield batch, np.stack([batch[index % len(batch)].pixels for index in range(batch_size)])


@dataclass
class Comparison:
    """How a graph's detections differ from those of `Detector`. A match has the same class and an IoU of at least 0.5.

    Attributes:
        image_count: the number of inputs.
        expected_count: the number of detections of `Detector`.
        matched_count: the number of those that the graph has too.
        max_box_error: the largest difference in a coordinate of a match, in pixels.
        max_score_error: the largest difference in the score of a match.
        differences: a description of each missing or added detection, and of each input that overflows.
    """

    image_count: int = 0
    expected_count: int = 0
    matched_count: int = 0
    max_box_error: float = 0.0
    max_score_error: float = 0.0
    differences: list[str] = field(default_factory=list)

    @property
    def has_passed(self) -> bool:
        """Whether the graph gives the same detections, and there is at least one."""
        return self.expected_count > 0 and not self.differences

    def add_sample(self, sample: Sample, expected: Detections, actual: Detections | None) -> None:
        """Match the detections of one input greedily. `actual` is None if the graph's overflow flag is set."""
        self.image_count += 1
        self.expected_count += len(expected)
        if actual is None:
            position = f"({sample.window.x}, {sample.window.y})"
            self.differences.append(f"{sample.name}: has_overflow is set at {position}; raise --capacity-factor")
            return
        is_missing, is_added = np.ones(len(expected), bool), np.ones(len(actual), bool)
        for index in range(len(expected) if len(actual) else 0):
            ious = box_iou(expected.boxes[index], actual.boxes) * (
                is_added & (actual.classes == expected.classes[index])
            )
            match = ious.argmax()
            if ious[match] >= _MIN_MATCH_IOU:
                is_missing[index] = is_added[match] = False
                self.matched_count += 1
                self.max_box_error = max(self.max_box_error, abs(expected.boxes[index] - actual.boxes[match]).max())
                self.max_score_error = max(self.max_score_error, abs(expected.scores[index] - actual.scores[match]))
        for kind, detections in (("missing", expected[is_missing]), ("added", actual[is_added])):
            for (x, y), score in zip(detections.centers + sample.window[:2], detections.scores, strict=True):
                self.differences.append(f"{sample.name}: {kind} at ({x:.0f}, {y:.0f}), with score {score:.3f}")

    def format_report(self) -> str:
        """Return a summary line, followed by the first differences."""
        if not self.expected_count and not self.differences:
            return f"Detector finds no ship in the {self.image_count} inputs of --images, so they verify nothing"
        summary = (
            f"The file gives {self.matched_count} of Detector's {self.expected_count} detections in {self.image_count} "
            f"inputs, within {self.max_box_error:.2f} px and {self.max_score_error:.3f} in score. "
            f"Differences: {len(self.differences)}"
        )
        omitted_count = len(self.differences) - _MAX_LISTED_DIFFERENCES
        last_lines = [f"and {omitted_count} more"] if omitted_count > 0 else []
        return "\n  ".join([summary, *self.differences[:_MAX_LISTED_DIFFERENCES], *last_lines])


def compare_with_detector(
    graph: onnx.ModelProto,
    model: LoadedModel,
    config: PreprocessingConfig,
    batches: Iterable[tuple[list[Sample], np.ndarray]],
) -> Comparison:
    """Run a graph on the CPU, and the float32 predictor of `model` on the same inputs.

    Args:
        graph: a result of `build_image_graph` or `build_fixed_shape_graph`, in any precision.
        model: the exported model.
        config: the preprocessing that `graph` applies.
        batches: a result of `batch_samples`.
    """
    session, comparison = create_session(graph), Comparison()
    predictor = Predictor(model.predictor.runtime, config, model.score_threshold)
    output_names = [output.name for output in graph.graph.output]
    for samples, pixels in batches:
        outputs = dict(zip(output_names, session.run(None, {graph.graph.input[0].name: pixels}), strict=True))
        for index, expected in enumerate(predictor.predict_images(sample.pixels for sample in samples)):
            is_padded = "is_valid" in outputs
            rows = (index, outputs["is_valid"][index]) if is_padded else ...
            actual = Detections(*(outputs[name][rows] for name in ("boxes", "scores", "classes")))
            has_overflow = is_padded and outputs["has_overflow"][index]
            comparison.add_sample(samples[index], expected, None if has_overflow else actual)
    return comparison
