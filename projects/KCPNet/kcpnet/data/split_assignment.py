"""Assign files to train, val and test deterministically, keeping each scene and each video in one split."""

import hashlib
import random
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from .dataset import Dataset
from .formats.text import normalize_filename
from .video_frames import VideoFrame, find_video_frames

_HOLDOUT_FRACTION = 0.15  # For each of val and test.
# A scene with a larger fraction of the files is split by file, because holding it out would leave no training data.
_MAX_SCENE_FRACTION = 0.9
_MIN_TRAINING_OBJECT_FRACTION = 0.25  # Of each class's objects. The hashes give train fewer only in a tiny dataset.
_TRAINING_HASH = 0.5  # The center of train's range of hashes.
_MIN_GROUP_COUNTS = {"test": 3, "val": 2}  # The number of groups that a dataset needs to hold out each split.
_ROBOFLOW_COPY_SUFFIX = re.compile(r"(_(jpe?g|png|bmp|tiff?|webp))?\.rf\.[0-9a-f]+$")
# The chip offsets that DOTA's tools, HRSID, SAHI and GDAL append, or named offsets such as _x512_y1024.
_CHIP_SUFFIX = re.compile(
    r"(?<=.)(__[\d.]+__\d+___\d+|(_\d{1,5}){4}|(_\d{1,5}){2}|([_-]?(?<![a-z])(x|y|r|c|row|col)_?\d+){2})$"
)


class _Group(NamedTuple):
    """Identifies files that are never divided between splits. `hash_value`, in [0, 1), determines their split."""

    name: str
    hash_value: float


def _get_original_name(path: Path) -> str:
    """Return the file's normalized stem without the suffix that marks an augmented copy."""
    return _ROBOFLOW_COPY_SUFFIX.sub("", normalize_filename(path.stem))


def _get_scene_name(path: Path) -> str:
    """Return the file's stem without the suffixes that mark chips and augmented copies of one scene."""
    return _CHIP_SUFFIX.sub("", _get_original_name(path))


def _hash_to_unit_interval(name: str) -> float:
    """Map `name` to [0, 1), identically on every machine."""
    return int.from_bytes(hashlib.sha256(name.encode(errors="surrogateescape")).digest()[:8], "big") / 2**64


def _group_by_scene(paths: list[Path], file_count: int, notes: list[str]) -> dict[Path, _Group]:
    """Return the group of each of `paths`, which are among the `file_count` files to split."""
    names = {path: _get_scene_name(path) for path in paths}
    scene_sizes = Counter(names.values())
    for name, size in scene_sizes.most_common(1):
        if size > max(_MAX_SCENE_FRACTION * file_count, 1):
            notes.append(
                f"{size} files are named like chips of one scene; if they overlap, data leakage inflates the metrics"
            )
            names |= {path: normalize_filename(path.stem) for path in paths if names[path] == name}
        elif sizes := [size for size in scene_sizes.values() if size > 1]:
            notes.append(
                f"{sum(sizes)} files are named like chips or copies of {len(sizes)} scenes, which stay together"
            )
    return {path: _Group(name, _hash_to_unit_interval(name)) for path, name in names.items()}


def _group_by_video(frames: dict[Path, VideoFrame], file_count: int, notes: list[str]) -> dict[Path, _Group]:
    """Return the group of each of `frames`, which are among the `file_count` files to split."""
    indices_by_video: dict[str, dict[Path, float]] = defaultdict(dict)
    for path, frame in frames.items():
        indices_by_video[frame.video_name][path] = frame.frame_index
    groups: dict[Path, _Group] = {}
    whole_video_sizes = []
    for name, frame_indices in indices_by_video.items():
        size = len(frame_indices)
        if size > max(_MAX_SCENE_FRACTION * file_count, 1):
            notes.append(f"{size} files are frames of one video, so only its start and its end are held out")
            ranks = {index: rank for rank, index in enumerate(sorted(set(frame_indices.values())))}
            groups |= {path: _Group(name, (ranks[index] + 0.5) / len(ranks)) for path, index in frame_indices.items()}
        else:
            # Holding out a video that has most of the files would leave little to train on.
            hash_value = _TRAINING_HASH if 2 * size > file_count else _hash_to_unit_interval(name)
            groups |= dict.fromkeys(frame_indices, _Group(name, hash_value))
            whole_video_sizes.append(size)
    if sizes := [size for size in whole_video_sizes if size > 1]:
        notes.append(f"{sum(sizes)} files are frames of {len(sizes)} videos, which stay together")
    return groups


def _group_files(dataset: Dataset) -> dict[Path, _Group]:
    """Return the group of each file in train, and add notes about them to `dataset`."""
    samples = {sample.path: sample for sample in dataset.splits["train"]}
    image_names = {path: _get_original_name(path) for path, sample in samples.items() if not sample.parent_scene}
    chip_paths = {path for path, name in image_names.items() if _CHIP_SUFFIX.search(name)}
    frames = find_video_frames(image_names, dataset.root, chip_paths)
    groups = _group_by_scene([path for path in samples if path not in frames], len(samples), dataset.notes)
    return groups | _group_by_video(frames, len(samples), dataset.notes)


def _assign_groups(
    groups: Sequence[_Group], holdout_splits: Sequence[str], fixed_splits: dict[_Group, str], filled_splits: set[str]
) -> dict[_Group, str]:
    """Assign each group by its hash: test takes the lowest hashes, and val the highest.

    Args:
        groups: the distinct groups.
        holdout_splits: "val", "test" or both.
        fixed_splits: the splits of the groups whose hashes do not apply.
        filled_splits: the splits that have files from a split record.
    """
    assignments = dict.fromkeys(groups, "train")
    for group in groups:
        if "test" in holdout_splits and group.hash_value < _HOLDOUT_FRACTION:
            assignments[group] = "test"
        elif "val" in holdout_splits and group.hash_value >= 1 - _HOLDOUT_FRACTION:
            assignments[group] = "val"
    assignments |= fixed_splits

    # With few groups a split can be empty. It then takes the group whose hash is nearest to its range. Adding files
    # cannot make another existing group the nearest, so a file that was trained on is still never held out later.
    for split, target_hash in (("train", _TRAINING_HASH), ("test", 0.0), ("val", 1.0)):
        split_sizes = Counter(assignments.values())
        is_required = split == "train" or (split in holdout_splits and len(groups) >= _MIN_GROUP_COUNTS[split])
        if split_sizes[split] or split in filled_splits or not is_required:
            continue
        candidates = [
            group
            for group in groups
            if group not in fixed_splits and (split == "train" or split_sizes[assignments[group]] > 1)
        ]
        if candidates:
            assignments[min(candidates, key=lambda group: abs(group.hash_value - target_hash))] = split
    if "val" in holdout_splits and "val" not in assignments.values() and not filled_splits:
        # Only one group can be held out, and the score threshold is chosen on val.
        assignments = {group: "val" if split == "test" else split for group, split in assignments.items()}
    return assignments


def _find_group_to_train_on(
    assignments: dict[_Group, str], fixed_splits: dict[_Group, str], object_counts: dict[int, Counter[_Group]]
) -> _Group | None:
    """Return the held-out group with the most objects of a class that train lacks, unless no group would be left."""
    if len(assignments) - list(fixed_splits.values()).count("train") < 2:
        return None
    for counts in sorted(object_counts.values(), key=Counter.total, reverse=True):
        held_out = Counter({group: count for group, count in counts.items() if assignments[group] != "train"})
        candidates = [group for group in held_out if group not in fixed_splits]
        if candidates and counts.total() - held_out.total() < _MIN_TRAINING_OBJECT_FRACTION * counts.total():
            return max(candidates, key=counts.__getitem__)
    return None


def assign_splits(dataset: Dataset, holdout_splits: Sequence[str], recorded_splits: dict[Path, str]) -> dict[Path, str]:
    """Assign each file in train to its recorded split or its group's, such that train has objects of each class."""
    groups = _group_files(dataset)
    object_counts: dict[int, Counter[_Group]] = defaultdict(Counter)  # By class index.
    for sample in dict.fromkeys(sample.parent_scene or sample for sample in dataset.splits["train"]):
        for class_index in sample.classes.tolist():
            object_counts[class_index][groups[sample.path]] += 1

    # An earlier run may have divided a group. Its new files are then not held out, as they resemble training images.
    fixed_splits = {groups[path]: split for path, split in recorded_splits.items()}
    fixed_splits |= {groups[path]: split for path, split in recorded_splits.items() if split == "train"}
    distinct_groups, filled_splits = list(dict.fromkeys(groups.values())), set(recorded_splits.values())
    while True:
        assignments = _assign_groups(distinct_groups, holdout_splits, fixed_splits, filled_splits)
        group_to_train_on = _find_group_to_train_on(assignments, fixed_splits, object_counts)
        if group_to_train_on is None:
            return {path: assignments[group] for path, group in groups.items()} | recorded_splits
        fixed_splits[group_to_train_on] = "train"


def assign_splits_0_2_0(paths: list[Path], holdout_splits: Sequence[str]) -> dict[Path, str]:
    """Assign each file by the seeded sampling of release 0.2.0, in which its split depends on all other files."""
    assignments = dict.fromkeys(paths, "train")
    for split in holdout_splits:
        remaining = [path for path in paths if assignments[path] == "train"]
        if len(remaining) >= _MIN_GROUP_COUNTS[split]:
            count = max(round(_HOLDOUT_FRACTION * len(remaining)), 1)
            assignments |= dict.fromkeys(random.Random(0).sample(remaining, count), split)
    return assignments
