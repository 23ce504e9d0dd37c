"""Measure accuracy against the number of labeled images: with the knowledge head, without it, and with two controls."""

import argparse
import json
import random
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from detectron2.utils.env import seed_all_rng
from tabulate import tabulate

from kcpnet import load_config
from kcpnet.checkpoint.initial_weights import build_initial_model
from kcpnet.data import Dataset
from kcpnet.data.concatenation import load_datasets
from kcpnet.data.statistics import fit_config
from kcpnet.engine.hooks import build_trainer
from kcpnet.evaluation.report import evaluate_split
from kcpnet.imagery.preparation import PreprocessingConfig
from kcpnet.jobs.resolve import DEFAULT_CONFIG
from kcpnet.utils.memory import disable_malloc_trimming

DESIGN_OVERRIDES = {
    "none": ["MODEL.KNOWLEDGE.ENABLED", "False"],
    "features": [],
    "shuffled": ["MODEL.KNOWLEDGE.TARGETS", "shuffled"],
    "pixels": ["MODEL.KNOWLEDGE.TARGETS", "pixels"],
}
METRICS = ("AP50", "AP")


def hold_out_scenes(dataset: Dataset, scene_names: Sequence[str]) -> Dataset:
    """Return `dataset` with the scenes in `scene_names` as the test split, and all others as the train split."""
    known_names = {scene.path.stem for split in dataset.splits for scene in dataset.get_scenes(split)}
    if unknown_names := set(scene_names) - known_names:
        raise SystemExit(f"--hold-out names scenes that are not in the dataset: {', '.join(sorted(unknown_names))}")
    splits = defaultdict(list)
    for sample in dataset.get_samples(*dataset.splits):
        splits["test" if (sample.parent_scene or sample).path.stem in scene_names else "train"].append(sample)
    return replace(dataset, splits=dict(splits))


def train_and_evaluate(
    dataset: Dataset, split: str, scene_count: int, seed: int, overrides: Sequence[str]
) -> dict[str, float]:
    """Train on a random subset of the training scenes, and return the `METRICS`.

    Args:
        dataset: a single-class dataset.
        split: the split to evaluate on.
        scene_count: the size of the subset. For one seed, a smaller subset is contained in a larger one.
        seed: seeds both the subset and the training.
        overrides: `[KEY, VALUE, ...]` strings for the default config.
    """
    scenes = dataset.get_scenes("train")
    if scene_count > len(scenes):
        raise SystemExit(f"--labelled {scene_count} exceeds the {len(scenes)} images or scenes of the train split")
    subset = set(random.Random(seed).sample(scenes, len(scenes))[:scene_count])
    samples = [sample for sample in dataset.get_samples("train") if (sample.parent_scene or sample) in subset]
    with TemporaryDirectory() as directory:
        cfg = load_config(DEFAULT_CONFIG, [*overrides, "OUTPUT_DIR", directory, "MODEL.ROI_HEADS.NUM_CLASSES", "1"])
        fit_config(cfg, samples)
        seed_all_rng(seed)
        trainer = build_trainer(cfg, build_initial_model(cfg, None, dataset.class_names), samples, dataset.class_names)
        trainer.fit(dict, dict)  # The evaluation callbacks return no metrics.
    metrics = evaluate_split(cfg, trainer.final_model, dataset, split, "pytorch").summarize(0.5, None)
    return {name: metrics[name] or 0.0 for name in METRICS}


def read_results(path: Path, required_fields: dict[str, Any]) -> list[dict[str, Any]]:
    """Return the records of a JSON Lines file that contain all of `required_fields`."""
    records = map(json.loads, path.read_bytes().splitlines() if path.exists() else [])
    return [record for record in records if required_fields.items() <= record.items()]


def format_table(results: list[dict[str, Any]]) -> str:
    """Return a Markdown table with the mean and standard deviation of each metric over the seeds."""
    groups = defaultdict(list)
    for result in results:
        groups[result["labelled"], result["design"]].append(result)
    rows = []
    for (scene_count, design), runs in sorted(groups.items()):
        row = [scene_count, design, len(runs)]
        for metric in METRICS:
            values = [run[metric] for run in runs]
            std = statistics.stdev(values) if len(values) > 1 else 0
            row.append(f"{statistics.mean(values):.1f} ± {std:.1f}")
        rows.append(row)
    return tabulate(rows, ["labelled", "design", "seeds", "AP50", "AP50:95"], "pipe")


def main() -> None:
    """Run the experiments that --out does not contain yet, and print the table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="a single-class dataset")
    parser.add_argument("--labelled", type=int, nargs="+", required=True, help="numbers of training images or scenes")
    parser.add_argument("--designs", nargs="+", choices=DESIGN_OVERRIDES, default=list(DESIGN_OVERRIDES))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--split", default="test", help="the split to evaluate on; tune hyperparameters on val")
    parser.add_argument(
        "--hold-out", nargs="+", metavar="SCENE", help="use these scenes as the test split, and train on all others"
    )
    parser.add_argument("--out", type=Path, required=True, help="a JSON Lines file; runs that it contains are skipped")
    parser.add_argument("overrides", nargs="*", metavar="KEY VALUE")
    args = parser.parse_args()
    disable_malloc_trimming()

    cfg = load_config(DEFAULT_CONFIG, args.overrides)
    dataset = load_datasets([args.data], PreprocessingConfig.from_config(cfg).get_read_options(), cfg.INPUT.GSD)
    if args.hold_out:
        dataset = hold_out_scenes(dataset, args.hold_out)

    study = {"data": args.data.name, "split": args.split, "held_out": args.hold_out, "overrides": args.overrides}
    for scene_count, seed, design in product(args.labelled, args.seeds, args.designs):
        run = study | {"labelled": scene_count, "seed": seed, "design": design}
        if not read_results(args.out, run):
            overrides = [*args.overrides, *DESIGN_OVERRIDES[design]]
            metrics = train_and_evaluate(dataset, args.split, scene_count, seed, overrides)
            with args.out.open("a", encoding="utf-8") as file:
                print(json.dumps(run | metrics), file=file)
    print(format_table(read_results(args.out, study)))


if __name__ == "__main__":
    main()
