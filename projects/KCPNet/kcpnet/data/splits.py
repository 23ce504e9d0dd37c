"""Resolve the splits that a dataset declares, and hold out the missing ones deterministically."""

import json
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import combinations
from pathlib import Path

from .dataset import MAIN_SPLITS, Dataset, Sample
from .formats.file_index import infer_split
from .formats.labels import ParsedDataset
from .split_assignment import assign_splits, assign_splits_0_2_0
from .split_record import SplitRecord

_TRAINING_SPLITS = ("train", "trainval")


def _restore_0_2_0_splits(parsed: ParsedDataset, root: Path, *, is_resumed: bool) -> None:
    """Ignore a split file that release 0.2.0 did not read if its run is resumed. Otherwise, only warn."""
    split_file = parsed.split_file_ignored_by_0_2_0
    if not split_file:
        return
    if not is_resumed:
        parsed.notes.append(
            f"KCPNet 0.2.0 did not read {split_file}; if it trained on this dataset, data leakage inflates the metrics"
        )
        return
    parsed.notes.append(f"{split_file} is not used, since KCPNet 0.2.0 began this run without it")
    parsed.splits = {}
    for image in parsed.images:
        if split := infer_split(*image.path.parts[len(root.parts) : -1]):
            parsed.splits.setdefault(split, []).append(image)


def resolve_declared_splits(parsed: ParsedDataset, root: Path, record: SplitRecord | None = None) -> tuple[str, ...]:
    """Derive train and val from the declared splits, and remove the empty and the unlabeled test splits.

    Args:
        parsed: its `splits` and notes are modified in place.
        root: the dataset's directory.
        record: the split record of an earlier run. Only one of release 0.2.0 has an effect.

    Returns:
        The names of the splits that `complete_splits` must hold out of train.
    """
    is_resumed_0_2_0_run = False
    if record and record.is_from_0_2_0:
        is_resumed_0_2_0_run = record.is_resumed
        _restore_0_2_0_splits(parsed, root, is_resumed=record.is_resumed)
    splits = parsed.splits = {name: images for name, images in parsed.splits.items() if images}
    required_splits = ("val",) if splits else ("test", "val")
    held_out = {image for name, images in splits.items() if name not in _TRAINING_SPLITS for image in images}
    if "train" not in splits:
        splits["train"] = [image for image in splits.get("trainval", parsed.images) if image not in held_out]
    elif "trainval" in splits and "val" not in splits and not is_resumed_0_2_0_run:
        assigned = held_out.union(splits["train"])
        if remaining := [image for image in splits["trainval"] if image not in assigned]:
            splits["val"] = remaining

    used = set().union(*splits.values())
    unused_paths = [image.path for image in parsed.images if image not in used]
    parsed.count_notes("images are in no split and are not used", unused_paths)
    # Challenges withhold their test labels. Evaluating such a split would count every detection as a false positive.
    for name in list(splits):
        if name.startswith("test") and not any(image.label_file for image in splits[name]):
            parsed.notes.append(f"the {len(splits[name])} images of {name} have no label files and are not used")
            del splits[name]
    used = set().union(*splits.values())
    unlabeled_paths = [image.path for image in parsed.images if image.label_file is None and image in used]
    parsed.count_notes("images have no labels and are used as negative images", unlabeled_paths)
    return tuple(name for name in required_splits if name not in splits)


def _hold_out_splits(dataset: Dataset, holdout_splits: Sequence[str], record: SplitRecord | None) -> None:
    """Move whole files out of train, so that all chips of a scene are in one split."""
    train_samples = dataset.splits["train"]
    paths = list(dict.fromkeys(sample.path for sample in train_samples))
    if record and record.is_from_0_2_0:
        assignments = assign_splits_0_2_0(paths, holdout_splits)
        method = "as KCPNet 0.2.0 did for this model"
    else:
        recorded_splits = record.get_splits(paths, ("train", *holdout_splits)) if record else {}
        assignments = assign_splits(dataset, holdout_splits, recorded_splits)
        method = "as the model's run did" if recorded_splits else "by their names"
    splits: dict[str, list[Sample]] = {name: [] for name in ("train", *holdout_splits)}
    for sample in train_samples:
        splits[assignments[sample.path]].append(sample)
    dataset.splits |= {name: samples for name, samples in splits.items() if samples}
    file_counts = Counter(assignments.values())
    dataset.notes += [
        f"no {name} split: holding out {file_counts[name]} of {len(paths)} files as {name}, {method}"
        for name in holdout_splits
        if file_counts[name]
    ]


def complete_splits(dataset: Dataset, missing_splits: Sequence[str], record: SplitRecord | None = None) -> None:
    """Hold the missing splits out of train, add trainval, and add a note for splits that share images.

    Args:
        dataset: modified in place.
        missing_splits: "val", "test", both or neither.
        record: the split record of an earlier run, whose images keep their splits.
    """
    splits = dataset.splits
    if missing_splits and splits["train"]:
        _hold_out_splits(dataset, missing_splits, record)
    splits.setdefault("trainval", list(dict.fromkeys(splits["train"] + splits.get("val", []))))
    for first, second in (*combinations(MAIN_SPLITS, 2), ("trainval", "test")):
        if shared := set(splits.get(first, [])) & set(splits.get(second, [])):
            dataset.notes.append(
                f"{len(shared)} images are in both {first} and {second}; data leakage inflates the metrics"
            )


def exclude_training_images(
    dataset: Dataset, split_names: Iterable[str], record: SplitRecord
) -> tuple[Dataset, list[str]]:
    """Remove a model's training images from the evaluation splits.

    Args:
        dataset: is not modified.
        split_names: the splits to filter. Train and trainval are skipped, since their names imply training images.
        record: the model's split record.

    Returns:
        The filtered dataset, and the names of the splits that have only training images. Those are not filtered.
    """
    splits, notes, fully_trained_splits = dict(dataset.splits), list(dataset.notes), []
    for name in dict.fromkeys(split_names):
        if name in _TRAINING_SPLITS:
            continue
        trained_paths = record.find_trained_paths(splits.get(name, ()))
        if not trained_paths:
            continue
        if unseen_samples := [sample for sample in splits[name] if sample.path not in trained_paths]:
            splits[name] = unseen_samples
            notes.append(
                f"excluding {len(trained_paths)} images of {name} that the model is trained on, "
                f"such as {min(trained_paths)}"
            )
        else:
            fully_trained_splits.append(name)
            notes.append(f"the model is trained on every image of {name}, so its metrics do not measure generalization")
    return replace(dataset, splits=splits, notes=notes), fully_trained_splits


def format_split_json(dataset: Dataset) -> str:
    """Return a JSON object that lists the image files of each split."""
    paths_by_split = {
        name: list(dict.fromkeys(str(sample.path) for sample in samples)) for name, samples in dataset.splits.items()
    }
    return json.dumps(paths_by_split, indent=1) + "\n"
