"""The training run behind `kcpnet train` and train_net.py."""

import copy
import logging
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.utils import comm

from ..checkpoint.initial_weights import build_initial_model
from ..checkpoint.training_checkpoint import Checkpoint
from ..config.nodes import flatten_config
from ..data import Dataset, Sample
from ..data.split_record import SplitRecord
from ..data.splits import exclude_training_images, format_split_json
from ..engine.distillation import InitialModelTeacher, supports_distillation
from ..engine.hooks import build_trainer
from ..engine.launch import Cluster, launch
from ..engine.retention import add_rehearsal_samples, freeze_batch_norm_statistics, mine_all_samples
from ..engine.trainer import Trainer
from ..engine.verifier_training import train_verifier
from ..errors import ConfigError, wrap_errors
from ..evaluation.metrics import EvaluationResult
from ..evaluation.report import evaluate_split, write_report
from ..model_file import ModelFile, diff_config
from ..utils.files import write_output
from .comparison import log_config_changes, log_model_comparison, log_verifier_effect
from .process import setup_process
from .request import RunRequest
from .resolve import ResolvedRun, resolve_training
from .sources import DataSource
from .workspace import (
    CONFIG_FILENAME,
    EVALUATION_DIRECTORY,
    SPLIT_FILENAME,
    Workspace,
    open_workspace,
    select_workspace,
)

logger = logging.getLogger(__name__)

_MIN_OBJECTS_FOR_THRESHOLD = 30  # With fewer, a single detection moves the best F1 threshold by a large step.


def train(
    data: DataSource,
    config_file: str | None = None,
    overrides: Sequence[str] = (),
    *,
    sensor: str | None = None,
    resume: bool = False,
    init: str | Path | None = None,
    overwrite: bool = False,
    cluster: Cluster | None = None,
) -> dict[str, Any] | None:
    """Train a model, write `OUTPUT_DIR`/model.safetensors, and evaluate it on `DATASETS.TEST`.

    Args:
        data: one or more dataset directories, or None for the datasets in `DatasetCatalog` that the config names.
        config_file: a YAML file or the name of a packaged config. The default is the config of the checkpoint or of
            the initial model, or else kcpnet_nano.
        overrides: `[KEY, VALUE, ...]` strings.
        sensor: the sensor to assume for imagery whose metadata names none.
        resume: whether to continue from the last checkpoint in `OUTPUT_DIR`, if there is one.
        init: a weights file or the name of a shipped model to fine-tune.
        overwrite: whether to replace an earlier run in `OUTPUT_DIR`.
        cluster: the processes and machines to train on. The default is the calling process.

    Returns:
        The metrics as `{split: {"bbox": {name: value}}}`, or None if the run took place in other processes.
    """
    cluster = cluster or Cluster()
    request = RunRequest.read(config_file, overrides, sensor)
    workspace_context: AbstractContextManager[Workspace]
    if cluster.machine_rank == 0:
        workspace_context = open_workspace(request.output_directory, resume=resume, overwrite=overwrite)
    else:  # The machines may share the directory, and only the first one writes models.
        workspace_context = nullcontext(select_workspace(request.output_directory, resume=resume, overwrite=True))
    with workspace_context as workspace:
        run = resolve_training(data, request, init, workspace.checkpoint_path, cluster.world_size)
        _check_resumed_config(run, request)
        return launch(partial(_run_training, run, workspace), cluster, run.cfg.MODEL.DEVICE)


def _check_resumed_config(run: ResolvedRun, request: RunRequest) -> None:
    """Reject new training settings for a run with no steps left, whose weights would be saved under them."""
    if not run.checkpoint or run.checkpoint.training["step"] < run.cfg.SOLVER.MAX_ITER:
        return
    changed_keys = flatten_config(diff_config(run.cfg, run.checkpoint.model.cfg)).keys() - {"SOLVER.MAX_ITER"}
    user_keys = flatten_config(request.override_cfg)
    if keys := [key for key in user_keys if key in changed_keys and key.startswith(("SEED", "SOLVER."))]:
        raise ConfigError(
            f"{', '.join(keys)} would have no effect: the run in {request.output_directory} has no steps left. "
            "Extend it with a larger SOLVER.MAX_ITER, or start a new run with --overwrite."
        )


def _discard_stale_hard_examples(checkpoint: Checkpoint, split_record: SplitRecord, sample_count: int) -> None:
    """Hard examples store sample indices; discard them if the split changed or an index is out of range."""
    previous_record, hard_examples = checkpoint.model.split, checkpoint.training["hard_examples"]
    is_same_split = previous_record.is_from_0_2_0 or previous_record.encode() == split_record.encode()
    valid_index_count = sample_count if is_same_split else 0
    checkpoint.training["hard_examples"] = hard_examples[hard_examples[:, 0] < valid_index_count]


def _build_run_trainer(
    run: ResolvedRun, dataset: Dataset, samples: list[Sample], split_record: SplitRecord, directory: Path
) -> Trainer:
    """Build the model and its trainer, which writes to `directory`, and apply SOLVER.FINE_TUNING."""
    cfg, fine_tuning_cfg = run.cfg.clone(), run.cfg.SOLVER.FINE_TUNING
    cfg["OUTPUT_DIR"] = str(directory)
    model = build_initial_model(run.cfg, run.weights, dataset.class_names)
    hard_examples = mine_all_samples(cfg, model, samples) if fine_tuning_cfg.MINE_FIRST and not run.checkpoint else None
    if fine_tuning_cfg.REHEARSAL_FRACTION:
        samples, cfg["DATASETS"]["SHARES"] = add_rehearsal_samples(cfg, model, samples)
    if run.checkpoint:
        logger.info(f"Resuming after step {run.checkpoint.training['step']}")
        _discard_stale_hard_examples(run.checkpoint, split_record, len(samples))
    if fine_tuning_cfg.DISTILL and (cfg.SOLVER.TEACHER.WEIGHTS or not supports_distillation(model)):
        raise ConfigError("SOLVER.FINE_TUNING.DISTILL needs a KCPNet with MODEL.QUALITY.ENABLED, and no other teacher")
    initial_model = copy.deepcopy(model) if fine_tuning_cfg.DISTILL else None
    validation_samples = dataset.splits.get("val", [])
    with wrap_errors("training cannot start with this config", ConfigError):
        trainer = build_trainer(
            cfg, model, samples, dataset.class_names, run.checkpoint, split_record, validation_samples
        )
    if initial_model:
        trainer.step.teacher = InitialModelTeacher(cfg, initial_model, model)
    if hard_examples is not None:
        trainer.set_hard_examples(hard_examples)
    if fine_tuning_cfg.FREEZE_BN_STATISTICS:
        freeze_batch_norm_statistics(model)
    return trainer


def _select_score_threshold(cfg: CfgNode, result: EvaluationResult) -> float | None:
    """Return the threshold with the best F1, or None if a fine-tuned model's `result` has too few objects."""
    object_count = len(result.matches.ground_truth)
    if cfg.SOLVER.FINE_TUNING.SCORE_THRESH and object_count < _MIN_OBJECTS_FOR_THRESHOLD:
        logger.info(f"Keeping the score threshold: {object_count} objects are too few to select one")
        return None
    return result.find_best_threshold()


def _run_training(run: ResolvedRun, workspace: Workspace) -> dict[str, Any]:
    """Train and evaluate in one worker process."""
    cfg = run.cfg
    samples = run.dataset.get_samples(*cfg.DATASETS.TRAIN)
    split_record = SplitRecord.from_run(run.dataset, samples, run.weights.split if run.weights else None)
    dataset, _ = exclude_training_images(run.dataset, ("val", *cfg.DATASETS.TEST), split_record)
    setup_process(cfg, dataset)
    torch.backends.cudnn.benchmark = cfg.CUDNN_BENCHMARK
    if cfg.DATALOADER.FILTER_EMPTY_ANNOTATIONS:
        samples = [sample for sample in samples if len(sample.boxes)]
    samples += chain(*dataset.background_samples.values())
    initial_weights = None if run.checkpoint else run.weights
    if initial_weights:
        log_config_changes(cfg, initial_weights.cfg)
    trainer = _build_run_trainer(run, dataset, samples, split_record, workspace.directory)
    default_threshold = cfg.SOLVER.FINE_TUNING.SCORE_THRESH or ModelFile.score_threshold
    metrics: dict[str, Any] = {}

    def evaluate_current_model() -> dict[str, Any]:
        split = "val" if "val" in dataset.splits else cfg.DATASETS.TEST[0]
        result = evaluate_split(cfg, trainer.get_synchronized_model(), dataset, split)
        return write_report(result, split, _select_score_threshold(cfg, result) or default_threshold, None)

    def save_model(model_file: ModelFile) -> None:
        if comm.is_main_process():
            path = workspace.save_model(model_file)
            logger.info(f"Wrote {path}, with the score threshold {model_file.score_threshold:.3f}")

    def save_and_evaluate_final_model() -> dict[str, Any]:
        model_file = ModelFile(
            cfg, dataset.class_names, trainer.final_model.state_dict(), default_threshold, split_record
        )
        save_model(model_file)  # Save first, so that an error during evaluation cannot lose the model.
        get_result = cache(partial(evaluate_split, cfg, trainer.get_synchronized_model(), dataset))
        if "val" in dataset.splits:
            model_file.score_threshold = _select_score_threshold(cfg, get_result("val")) or default_threshold
            save_model(model_file)
            log_verifier_effect(cfg, trainer.final_model, dataset, get_result("val"))
        for split in cfg.DATASETS.TEST:
            report_directory = workspace.directory / EVALUATION_DIRECTORY / split
            metrics.update(write_report(get_result(split), split, model_file.score_threshold, report_directory))
        if initial_weights:
            # A dataset that is too small for a holdout split shows at least whether its errors were corrected.
            splits = cfg.DATASETS.TEST or (() if "val" in dataset.splits else cfg.DATASETS.TRAIN)
            log_model_comparison(initial_weights, model_file, dataset, {split: get_result(split) for split in splits})
        return metrics

    with workspace.track_event_logs() if comm.is_main_process() else nullcontext():
        if comm.is_main_process():
            write_output(workspace.directory / CONFIG_FILENAME, cfg.dump())
            write_output(workspace.directory / SPLIT_FILENAME, format_split_json(run.dataset))
        if cfg.SOLVER.FINE_TUNING.VERIFIER_ONLY:
            train_verifier(trainer)
            save_and_evaluate_final_model()
        else:
            trainer.fit(evaluate_current_model, save_and_evaluate_final_model)
    return metrics
