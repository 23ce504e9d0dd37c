"""Tests of automatic split assignment, split records, and loading from image headers."""

import json
import random
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from label_files import YOLO_ROW, make_coco_json, write_file, write_image
from PIL import Image

from kcpnet.data import Dataset, Sample, image_info, load_dataset
from kcpnet.data.split_record import SplitRecord, compute_fingerprint
from kcpnet.data.splits import complete_splits, exclude_training_images
from kcpnet.errors import DatasetError
from kcpnet.structures import Annotations

SPLITS = ("train", "val", "test")


def assign_splits(stems, record=None, classes_by_stem=None):
    """Return the split of each file stem, in a dataset that declares none."""
    samples = []
    for stem in stems:
        classes = np.array((classes_by_stem or {}).get(stem, []), np.int64)
        samples.append(Sample(Path(f"{stem}.png"), 1, 1, Annotations(np.zeros((len(classes), 4)), classes), None))
    dataset = Dataset(Path(), [], {"train": samples})
    complete_splits(dataset, ("test", "val"), record)
    return {
        sample.path.with_suffix("").as_posix(): split for split in SPLITS for sample in dataset.splits.get(split, [])
    }


def write_labeled_images(directory, stems, gray_level=30):
    for stem in stems:
        write_image(directory / f"{stem}.png", level=gray_level)
        write_file(directory / f"{stem}.txt", YOLO_ROW)


def get_stems(dataset, split):
    return {sample.path.stem for sample in dataset.splits[split]}


def test_split_assignment_is_independent_of_other_images():
    stems = [f"img{index}" for index in range(2000)]
    assignments = assign_splits(stems)
    split_sizes = Counter(assignments.values())
    assert [split_sizes["test"], split_sizes["val"]] == pytest.approx([300, 300], abs=45)
    for seed in range(10):
        assert assign_splits(random.Random(seed).sample(stems, 100)).items() <= assignments.items()


@pytest.mark.parametrize("seed", range(30))
def test_small_dataset_fills_all_splits_and_grows_without_leakage(seed):
    stems = [f"{seed}-{index}" for index in range(12)]
    assert sorted(assign_splits(stems[:2]).values()) == ["train", "val"]
    for count in range(3, len(stems)):
        before, after = assign_splits(stems[:count]), assign_splits(stems[: count + 1])
        assert set(before.values()) == set(SPLITS)
        train_stems = [stem for stem, split in before.items() if split == "train"]
        # A single training image may have been assigned only because train would otherwise be empty.
        assert len(train_stems) == 1 or all(after[stem] == "train" for stem in train_stems)


@pytest.mark.parametrize(
    "pattern", ["P{}__1024__{}___0", "P{}_0_800_{}_8000", "bay{}_{}_512", "s{}_x{}_y0", "{}_jpg.rf.{:032x}", "{}-r{}c1"]
)
def test_chips_of_one_scene_are_in_one_split(pattern):
    def make_chip_stems(scene, count):
        return [pattern.format(scene, 200 * index) for index in range(count)]

    assignments = assign_splits([stem for scene in range(20) for stem in make_chip_stems(scene, 6)])
    for scene in range(20):
        assert len({assignments[stem] for stem in make_chip_stems(scene, 6)}) == 1
    assert len(set(assignments.values())) == 3
    # A dataset that consists of a single scene is split by file.
    assert len(set(assign_splits(make_chip_stems(0, 40)).values())) == 3


@pytest.mark.parametrize(
    "pattern",
    [
        "bay{}_frame_{:06}",
        "Bay {}-Frame{}",
        "bay{}frame{}",
        "bay{0}_frame{1}_t{1}.5s",
        "MVI_14{}_VIS_frame{}",
        "frame{1}_bay{0}",
        "bay{0}_mp4-{1}_jpg.rf.{1:032x}",
        "IMG_{0}_MOV-{1:04}_jpg.rf.{1:032x}",
        "bay{}.mp4#t={}.5",
        "bay{}.avi_{:05}",
        "clip{}_{:04}",
        "vid_{}_{}",
        "bay{}/obj_train_data/frame_{:06}",
        "seq{}/img1/{:06}",
    ],
)
def test_frames_of_one_video_are_in_one_split(pattern):
    videos = [[pattern.format(video, 5 * index) for index in range(12)] for video in range(20)]
    assignments = assign_splits([stem for stems in videos for stem in stems])
    assert all(len({assignments[stem] for stem in stems}) == 1 for stems in videos)
    assert set(assignments.values()) == set(SPLITS)


def test_single_video_is_split_into_contiguous_segments():
    stems = [f"youtube-{index}_jpg.rf.{copy:032x}" for index in range(20) for copy in range(2)]
    assignments = assign_splits(sorted(stems))
    assert [assignments[stem] for stem in stems] == ["test"] * 6 + ["train"] * 28 + ["val"] * 6


@pytest.mark.parametrize("seed", range(10))
def test_video_with_most_files_is_in_train(seed):
    frames = [f"bay{seed}_frame_{index}" for index in range(30)]
    assignments = assign_splits([*frames, *"abcdefghij"])
    assert {assignments[stem] for stem in frames} == {"train"}


@pytest.mark.parametrize("pattern", ["IMG_{:04}", "{:06}", "DSC{:05}", "boat ({})", "timeframes_a{}", "avid_x_{}"])
def test_numbered_photos_are_split_individually(pattern):
    stems = [pattern.format(index) for index in range(60)]
    assignments = assign_splits([*stems, *(f"other{index}" for index in range(60))])
    assert {assignments[stem] for stem in stems} == set(SPLITS)


def test_numbered_images_are_grouped_only_if_consecutive_ones_are_similar(tmp_path):
    rng = np.random.default_rng(0)

    def write_view(stem, texture, offset):
        pixels = texture.repeat(16, axis=0).repeat(16, axis=1)[:, offset : offset + 96]
        pixels[:30] += 150  # All images have the same sky.
        Image.fromarray(pixels).save(tmp_path / f"{stem}.jpg")
        write_file(tmp_path / f"{stem}.txt", YOLO_ROW)

    for video_name in "abcdefgh":
        texture = rng.integers(0, 100, (6, 8), np.uint8)
        for index in range(8):
            write_view(f"{video_name}_{index:04}", texture, 2 * index)
    for index in range(30):
        write_view(f"IMG_{index:04}", rng.integers(0, 100, (6, 8), np.uint8), 0)
    dataset = load_dataset(tmp_path)
    split_counts = Counter(name for split in SPLITS for name in {stem[:-5] for stem in get_stems(dataset, split)})
    assert split_counts == dict.fromkeys("abcdefgh", 1) | {"IMG": 3}


def test_recorded_splits_take_precedence_over_videos():
    stems = [f"bay{video}_frame_{index}" for video in range(4) for index in range(9)]
    recorded = {stem: SPLITS[index % 3] for index, stem in enumerate(stems)}
    fingerprints = {
        split: frozenset(compute_fingerprint(Path(f"{stem}.png")) for stem in stems if recorded[stem] == split)
        for split in SPLITS
    }
    assert assign_splits([*stems, "bay0_frame_9"], SplitRecord(fingerprints)) == recorded | {"bay0_frame_9": "train"}


@pytest.mark.parametrize("file_count", [2, 3, 4, 8])
@pytest.mark.parametrize("other_classes", [[], [0]])
def test_tiny_dataset_trains_on_image_with_most_ships(file_count, other_classes):
    for seed in range(20):
        stems = [f"{seed}-{letter}" for letter in "abcdefgh"[:file_count]]
        assignments = assign_splits(stems, classes_by_stem={stems[0]: [0] * 20, stems[1]: other_classes})
        assert assignments[stems[0]] == "train"
        assert set(assignments.values()) == set(SPLITS[:file_count])


def test_tiny_dataset_trains_on_each_class_and_keeps_val():
    for seed in range(20):
        stems = [f"{seed}-{letter}" for letter in "abc"]
        classes_by_stem = {stems[0]: [0], stems[1]: [1]}
        assert assign_splits(stems, None, classes_by_stem) == dict(zip(stems, ["train", "train", "val"], strict=True))
        assert set(assign_splits(stems[:2], None, classes_by_stem).values()) == {"train", "val"}


def test_0_2_0_record_reproduces_0_2_0_splits():
    assignments = assign_splits([f"{index:02d}" for index in range(20)], record=SplitRecord.decode(None))
    # The output of `load_dataset` in release 0.2.0.
    expected = {"01": "test", "12": "test", "13": "test", "00": "val", "15": "val", "16": "val"}
    assert {stem: split for stem, split in assignments.items() if split != "train"} == expected


def test_resumed_0_2_0_run_ignores_split_files_that_it_did_not_read(tmp_path):
    stems = [f"{index:02d}" for index in range(20)]
    write_file(tmp_path / "all.json", make_coco_json([write_image(tmp_path / f"{stem}.png").name for stem in stems]))
    write_file(tmp_path / "train.txt", "\n".join(stems[:18]))
    write_file(tmp_path / "test.txt", "\n".join(stems[18:]))
    resumed = load_dataset(tmp_path, record=SplitRecord(is_from_0_2_0=True, is_resumed=True))
    assert [sample.path.stem for sample in resumed.splits["test"]] == ["01", "12", "13"]
    evaluated = load_dataset(tmp_path, record=SplitRecord(is_from_0_2_0=True))
    assert [sample.path.stem for sample in evaluated.splits["test"]] == ["18", "19"]
    assert "0.2.0 did not read" in " ".join(evaluated.notes)


def test_record_matches_moved_files_but_not_other_files_of_same_name(tmp_path):
    write_labeled_images(tmp_path / "original", map(str, range(20)))
    original = load_dataset(tmp_path / "original", record=SplitRecord.decode(None))
    record = SplitRecord.from_run(original, original.get_samples("train"), None)
    record = SplitRecord.decode(json.loads(json.dumps(record.encode())))
    moved_directory = shutil.move(tmp_path / "original", tmp_path / "moved")
    write_labeled_images(moved_directory, "abcdefgh")
    extended = load_dataset(moved_directory, record=record)
    assert all(get_stems(original, split) <= get_stems(extended, split) for split in SPLITS)
    assert not get_stems(original, "test") <= get_stems(load_dataset(moved_directory), "test")
    write_labeled_images(tmp_path / "other", map(str, range(20)), gray_level=90)
    assert not record.find_trained_paths(load_dataset(tmp_path / "other").get_samples("train"))


def test_exclude_training_images_includes_those_of_initial_model(tmp_path):
    for split, stems in {"train": "ab", "val": "cd", "test": "ef"}.items():
        write_labeled_images(tmp_path / split, stems)
    original = load_dataset(tmp_path)
    initial_record = SplitRecord.from_run(original, original.get_samples("trainval"), None)
    record = SplitRecord.decode(SplitRecord.from_run(original, original.get_samples("train"), initial_record).encode())
    write_labeled_images(tmp_path / "test", "a")
    dataset, fully_trained_splits = exclude_training_images(load_dataset(tmp_path), SPLITS, record)
    assert fully_trained_splits == ["val"]
    assert get_stems(dataset, "test") == {"e", "f"}
    assert get_stems(dataset, "train") == {"a", "b"}


@pytest.mark.parametrize("suffix", ["png", "jpg", "bmp", "tif"])
def test_load_decodes_one_image_per_encoding_and_detects_truncation(tmp_path, monkeypatch, suffix):
    decoded_names, read_full_image = [], image_info.read_full_image

    def record_and_read(scene):
        decoded_names.append(scene.name)
        return read_full_image(scene)

    monkeypatch.setattr(image_info, "read_full_image", record_and_read)
    rng = np.random.default_rng(0)
    for index in range(8):
        shape = (40 + index, 50, 3) if index % 2 else (40 + index, 50)
        Image.fromarray(rng.integers(0, 255, shape, np.uint8)).save(tmp_path / f"{index}.{suffix}")
        write_file(tmp_path / f"{index}.txt", YOLO_ROW)
    samples = load_dataset(tmp_path).get_samples("trainval", "test")
    assert len(decoded_names) == 2
    assert all(sample.read().shape[:2] == (sample.height, sample.width) for sample in samples)

    truncated_path = tmp_path / f"7.{suffix}"
    truncated_path.write_bytes(truncated_path.read_bytes()[:-600])
    with pytest.raises(DatasetError, match=rf"7\.{suffix}: not a readable image"):
        load_dataset(tmp_path)
