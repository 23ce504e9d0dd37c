"""Logs that compare a fine-tuned model with its initial model, and a model with and without its verifier."""

import logging
from collections.abc import Mapping
from typing import Any

from detectron2.config import CfgNode
from tabulate import tabulate

from ..config.nodes import flatten_config, get_value
from ..data import Dataset
from ..engine.verifier_candidates import disable_verifier
from ..errors import KCPNetError
from ..evaluation.metrics import EvaluationResult
from ..evaluation.report import evaluate_split
from ..model_file import ModelFile, diff_config
from .domain import build_on_device

logger = logging.getLogger(__name__)

_COMPARED_METRICS = ("AP50", "AP", "precision", "recall", "hits", "misses", "false_alarms")


def _format_metrics(rows: list[list[Any]], key_headers: list[str]) -> str:
    headers = [*key_headers, "threshold", *_COMPARED_METRICS]
    return tabulate(rows, headers, tablefmt="pipe", floatfmt=".2f", missingval="-")


def log_config_changes(cfg: CfgNode, initial_cfg: CfgNode) -> None:
    """Log each value of `cfg` that differs from the initial model's."""
    changes = flatten_config(diff_config(cfg, initial_cfg))
    rows = [[key, repr(get_value(initial_cfg, key)), repr(value)] for key, value in sorted(changes.items())]
    if rows:
        table = tabulate(rows, ["key", "initial model", "this run"], tablefmt="pipe", disable_numparse=True)
        logger.info(f"Fine-tuning changes these config values:\n{table}")


def log_verifier_effect(cfg: CfgNode, model: Any, dataset: Dataset, result: EvaluationResult) -> None:
    """Log the metrics on `val` with and without a trained verifier. Every process must call this.

    Args:
        cfg: the config of `model`.
        model: the trained R-CNN.
        dataset: the run's dataset.
        result: the result of `model` on `val`.
    """
    verifier = getattr(model.roi_heads, "verifier", None)
    if verifier is None or not verifier.trained_steps:
        return
    with disable_verifier(model):
        detector_result = evaluate_split(cfg, model, dataset, "val")
    rows = []
    for name, each in (("without", detector_result), ("with", result)):
        score_threshold = each.find_best_threshold() or ModelFile.score_threshold
        rows.append([name, score_threshold, *map(each.summarize(score_threshold).get, _COMPARED_METRICS)])
    logger.info(f"The verifier's effect on val, at the best thresholds:\n{_format_metrics(rows, ['verifier'])}")


def log_model_comparison(
    initial: ModelFile, final: ModelFile, dataset: Dataset, final_results: Mapping[str, EvaluationResult]
) -> None:
    """Evaluate the initial model, and log its metrics beside the final model's. Every process must call this.

    Args:
        initial: the model that training started from.
        final: the trained model.
        dataset: the run's dataset, at the GSD of `final`.
        final_results: the results of `final` by split.
    """
    if not final_results:
        return
    initial, model = build_on_device(initial, final.cfg.MODEL.DEVICE)
    initial_input = initial.cfg["INPUT"]
    if initial_input.GSD and final.cfg.INPUT.GSD:  # Resample as `kcpnet detect` would for the initial model.
        gsd_ratio = final.cfg.INPUT.GSD / initial_input.GSD
        initial_input.update(SCALE=initial_input.SCALE * gsd_ratio, LONGEST_BOX=initial_input.LONGEST_BOX / gsd_ratio)
    try:
        dataset = dataset.with_classes(initial.class_names)
        initial_results = {split: evaluate_split(initial.cfg, model, dataset, split) for split in final_results}
    except KCPNetError as error:
        logger.info(f"The initial model cannot be evaluated on this dataset: {error}")
        return
    rows = []
    for split in final_results:
        for name, model_file, results in (("initial", initial, initial_results), ("fine-tuned", final, final_results)):
            summary = results[split].summarize(model_file.score_threshold)
            rows.append([split, name, model_file.score_threshold, *map(summary.get, _COMPARED_METRICS)])
    logger.info(f"The initial model and the fine-tuned model:\n{_format_metrics(rows, ['split', 'model'])}")
