"""Evaluate a model on a split, log its metrics, and write the report files."""

import json
import logging
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode
from detectron2.evaluation import inference_context
from detectron2.utils import comm
from matplotlib.figure import Figure
from tabulate import tabulate
from torch import nn

from ..data import Dataset
from ..inference.dataset_inference import predict_samples
from ..inference.predictor import Predictor
from ..utils.files import write_figure, write_output
from .coco import build_coco_results
from .gallery import write_gallery
from .metrics import EvaluationResult, Summary

logger = logging.getLogger(__name__)


def evaluate_split(
    cfg: CfgNode, model: nn.Module, dataset: Dataset, split: str, runtime: str | None = None
) -> EvaluationResult:
    """Evaluate a model with the predictor that `kcpnet detect` uses. Every process must call this.

    Args:
        cfg: the model's config. Detections down to MODEL.ROI_HEADS.SCORE_THRESH_TEST are evaluated.
        model: the model.
        dataset: its class indices must match the model's.
        split: the name of the split. Scenes are evaluated whole, not as chips.
        runtime: the inference runtime; see `Predictor.from_model`.
    """
    samples = dataset.get_scenes(split)
    with inference_context(model):
        predictor = Predictor.from_model(cfg, model, runtime=runtime)
        start_time = time.perf_counter()
        detections = predict_samples(predictor, samples)
    milliseconds = 1000 * (time.perf_counter() - start_time) / len(samples)
    logger.info(f"Image loading and inference took {milliseconds:.0f} ms per image")
    return EvaluationResult(samples, detections, dataset.class_names, dataset.category_ids)


def _plot_precision_recall(result: EvaluationResult, summary: dict[str, Any], path: Path) -> None:
    figure = Figure(figsize=(6, 5), layout="constrained")
    axes = figure.add_subplot(xlabel="recall", ylabel="precision", xlim=(0, 1), ylim=(0, 1.02))
    lines, labels = [], []
    for class_index, class_name in enumerate(result.class_names):
        for iou_threshold, line_style in ((0.5, "-"), (0.75, ":")):
            if (precision := result.get_precision_curve(class_index, iou_threshold)) is not None:
                lines += axes.plot(result.recall_thresholds, precision, line_style, color=f"C{class_index}")
                labels.append(f"{class_name}, IoU {iou_threshold}")
    if summary["precision"] is not None and summary["recall"] is not None:
        lines += axes.plot(summary["recall"] / 100, summary["precision"] / 100, "ko")
        labels.append("the score threshold")
    for text in axes.legend(lines, labels, loc="lower left").get_texts():
        text.set_parse_math(False)  # Class names can contain "$".
    axes.grid(alpha=0.3)
    write_figure(path, figure, 110)


def _summarize_and_log(
    title: str, summarize: Callable[[int | None], Summary], class_names: list[str]
) -> tuple[Summary, dict[str, Summary]]:
    """Return the overall and per-class results of `summarize`, and log them as a table unless they are empty."""
    overall = summarize(None)
    by_class = {name: summarize(index) for index, name in enumerate(class_names)}
    if overall:
        rows = [["all", *overall.values()]]
        if len(by_class) > 1:
            rows += [[name, *summary.values()] for name, summary in by_class.items()]
        table = tabulate(rows, ["class", *overall], tablefmt="pipe", floatfmt=".2f", missingval="-")
        logger.info(f"{title}:\n{table}")
    return overall, by_class


def _log_confusion_matrix(matrix: list[list[int]], class_names: list[str]) -> None:
    rows = [[name, *counts] for name, counts in zip([*class_names, "(no ship)"], matrix, strict=True)]
    table = tabulate(rows, ["true class", *class_names, "(missed)"], tablefmt="pipe")
    logger.info(f"Confusion matrix, with one column for each predicted class:\n{table}")


def _log_feature_errors(feature_errors: dict[str, dict[str, float]], split: str) -> None:
    rows = [{"family": family, **errors} for family, errors in feature_errors.items()]
    table = tabulate(rows, "keys", tablefmt="pipe", floatfmt=".3f")
    logger.info(f"The knowledge head's feature error on {split}, relative to the best constant predictor:\n{table}")


def write_report(
    result: EvaluationResult,
    split: str,
    score_threshold: float,
    output_directory: Path | None,
    feature_errors: dict[str, dict[str, float]] | None = None,
) -> dict[str, Any]:
    """Log the metrics of a split, and optionally write its report files. Only the main process does either.

    Args:
        result: the result of `evaluate_split`.
        split: the name of the split.
        score_threshold: the minimum score for precision, recall, the counts and the gallery.
        output_directory: receives metrics.json, coco_instances_results.json, precision_recall.png and gallery.html.
            None writes no files.
        feature_errors: the result of `compute_feature_errors`, to include in the report.

    Returns:
        `{split: {"bbox": metrics}}`, as Detectron2's evaluators return it, without undefined metrics. It is empty in
        other processes.
    """
    if not comm.is_main_process():
        return {}
    overall, by_class = _summarize_and_log(
        f"COCO metrics on {split}, and counts at the score threshold {score_threshold:.3f}",
        partial(result.summarize, score_threshold),
        result.class_names,
    )
    rotated_overall, rotated_by_class = _summarize_and_log(
        f"Rotated boxes on {split}: AP by rotated IoU, and the median errors of the true positives",
        partial(result.summarize_rotated_boxes, score_threshold),
        result.class_names,
    )
    overall |= rotated_overall
    metrics: dict[str, Any] = {
        "images": len(result.samples),
        "score_threshold": score_threshold,
        **overall,
        "classes": {name: summary | rotated_by_class[name] for name, summary in by_class.items()},
        "confusion": result.compute_confusion_matrix(score_threshold).tolist(),
    }
    if len(by_class) > 1:
        _log_confusion_matrix(metrics["confusion"], list(by_class))
    if feature_errors:
        metrics["feature_errors"] = feature_errors
        _log_feature_errors(feature_errors, split)
    if output_directory:
        write_output(output_directory / "metrics.json", json.dumps(metrics, indent=2))
        coco_results = build_coco_results(result.samples, result.detections, result.class_names, result.category_ids)
        write_output(output_directory / "coco_instances_results.json", json.dumps(coco_results))
        _plot_precision_recall(result, overall, output_directory / "precision_recall.png")
        write_gallery(result, score_threshold, output_directory / "gallery.html")
        logger.info(
            "Wrote metrics.json, coco_instances_results.json, precision_recall.png and gallery.html "
            f"to {output_directory}"
        )
    return {split: {"bbox": {name: value for name, value in overall.items() if value is not None}}}
