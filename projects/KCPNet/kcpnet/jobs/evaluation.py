"""The evaluation run behind `kcpnet eval`."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from ..config.nodes import get_value
from ..data.audit.leakage import exclude_leaked_images
from ..data.splits import exclude_training_images
from ..engine.launch import Cluster, launch
from ..errors import DatasetError
from ..evaluation.conditions import apply_condition
from ..evaluation.feature_errors import compute_feature_errors
from ..evaluation.report import evaluate_split, write_report
from ..model_file import diff_config
from .process import setup_process
from .request import RunRequest
from .resolve import ResolvedRun, resolve_evaluation
from .sources import DataSource
from .workspace import EVALUATION_DIRECTORY

logger = logging.getLogger(__name__)


def evaluate(
    data: DataSource,
    config_file: str | None = None,
    overrides: Sequence[str] = (),
    *,
    sensor: str | None = None,
    features: bool = False,
    skip_overlaps: bool = False,
    conditions: Sequence[str] = (),
    cluster: Cluster | None = None,
) -> None:
    """Evaluate a model on `DATASETS.TEST`, and write one report per split under `OUTPUT_DIR`/eval.

    The model is `MODEL.WEIGHTS`, or else the run in `OUTPUT_DIR`, or else, if there is no config file, a shipped model.
    Its training images are excluded. A split that has no other images is evaluated only if the user names it.

    Args:
        data: one or more dataset directories, or None for the datasets in `DatasetCatalog` that the config names.
        config_file: a YAML file or the name of a packaged config. The default is the model's own config.
        overrides: `[KEY, VALUE, ...]` strings.
        sensor: the sensor to assume for imagery whose metadata names none.
        features: whether to report the errors of the knowledge head's predictions too.
        skip_overlaps: whether to exclude images that overlap a training image (data leakage).
        conditions: test conditions such as "fog". The score threshold is tuned on `val` under each condition.
        cluster: the processes and machines to evaluate on. The default is the calling process.
    """
    request = RunRequest.read(config_file, overrides, sensor)
    run = resolve_evaluation(data, request)
    assert run.weights
    dataset, trained_splits = exclude_training_images(run.dataset, run.cfg.DATASETS.TEST, run.weights.split)
    has_explicit_splits = not data or get_value(request.override_cfg, "DATASETS.TEST") is not None
    splits = [split for split in run.cfg.DATASETS.TEST if has_explicit_splits or split not in trained_splits]
    if trained_splits and not splits:
        raise DatasetError(
            f"the model is trained on every image of {' and '.join(trained_splits)} in {dataset.root}. "
            f"To evaluate it on them anyway, pass --split {trained_splits[0]}"
        )
    run = replace(run, dataset=exclude_leaked_images(dataset) if skip_overlaps else dataset)
    launch(partial(_run_evaluation, run, splits, features, conditions), cluster or Cluster(), run.cfg.MODEL.DEVICE)


def _run_evaluation(run: ResolvedRun, splits: Sequence[str], features: bool, conditions: Sequence[str]) -> None:
    """Evaluate in one worker process."""
    cfg, model_file = run.cfg, run.weights
    assert model_file
    setup_process(cfg, run.dataset)
    logger.info(f"Evaluating {cfg.MODEL.WEIGHTS}")
    difference = diff_config(cfg, model_file.cfg)
    if changes := {section: difference[section] for section in ("MODEL", "INPUT") if section in difference}:
        logger.warning(f"These config values differ from those that the weights were trained with: {changes}")
    model = replace(model_file, cfg=cfg).build()
    for condition in conditions or [""]:
        dataset = apply_condition(run.dataset, condition) if condition else run.dataset
        get_result = cache(partial(evaluate_split, cfg, model, dataset, runtime="auto"))
        tuned_threshold = get_result("val").find_best_threshold() if condition else None
        score_threshold = tuned_threshold or model_file.score_threshold
        for split in splits:
            name = f"{split}-{condition}" if condition else split
            feature_errors = compute_feature_errors(cfg, model, dataset.get_samples(split)) if features else None
            report_directory = Path(cfg.OUTPUT_DIR) / EVALUATION_DIRECTORY / name
            write_report(get_result(split), name, score_threshold, report_directory, feature_errors)
