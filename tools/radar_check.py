"""Evaluate a Sentinel-1 model on held-out ships, wind turbines, sea and land.

`val` sweeps the score threshold and selects one. `test` reports the figures at the model's own threshold.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
from scipy.optimize import linear_sum_assignment
from tabulate import tabulate

from kcpnet import Detector
from kcpnet.data.synthesis import radar_chips, radar_sources
from kcpnet.data.synthesis.radar import SCENE_SIZE
from kcpnet.data.synthesis.radar_ships import compute_echo_boxes
from kcpnet.imagery.discovery import list_scenes
from kcpnet.imagery.images import open_scene
from kcpnet.structures.iou import box_iou
from kcpnet.structures.rotated_boxes import transform_rotated_boxes

_MIN_IOU = 0.1  # Low, because the labels are loose. It only has to identify the ship.
_THRESHOLDS = np.arange(2, 20) / 20
_F1_TOLERANCE = 0.005  # Small boats are unlabeled, so the lowest threshold that is this close to the best is selected.
_SEA_AMPLITUDE, _LAND_AMPLITUDE = 0.2, 0.3  # −14 dB and −10.5 dB, which are typical in VV.
_CHIP_AREA_KM2 = 0.133
_NO_BOXES = np.empty((0, 4))
_FUSED_GROUP = "DSSDD, mean score of VH and VV"
_HEADERS = ["imagery", "images", "km²", "ships", "detected", "false positives", "per 1,000 km²", "F1"]


class Case(NamedTuple):
    """A scene file and the (N, 4) boxes of its ships."""

    path: Path
    boxes: np.ndarray = _NO_BOXES


class Group(NamedTuple):
    """The detections in the scenes of one table row.

    Attributes:
        cases: the scenes.
        detections: for each scene, (D, 5) rows of (x0, y0, x1, y1, score).
    """

    cases: list[Case]
    detections: list[np.ndarray]

    def count_matches(self, threshold: float) -> tuple[int, int, int]:
        """Return the numbers of ships, of true positives and of false positives that score above `threshold`."""
        true_positive_count = detection_count = 0
        for case, rows in zip(self.cases, self.detections, strict=True):
            boxes = rows[rows[:, 4] > threshold, :4]
            true_positive_count += len(match_boxes(boxes, case.boxes)[0])
            detection_count += len(boxes)
        return sum(len(case.boxes) for case in self.cases), true_positive_count, detection_count - true_positive_count


def match_boxes(boxes1: np.ndarray, boxes2: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of the largest one-to-one matching between (M, 4) and (N, 4) boxes that overlap."""
    overlaps = box_iou(boxes1[:, None], boxes2) > _MIN_IOU
    indices1, indices2 = linear_sum_assignment(overlaps, maximize=True)
    keep = overlaps[indices1, indices2]
    return indices1[keep], indices2[keep]


def fuse_detections(rows1: np.ndarray, rows2: np.ndarray) -> np.ndarray:
    """Average the scores of two polarizations' (D, 5) detections. A detection that one lacks scores 0 in it."""
    indices1, indices2 = match_boxes(rows1[:, :4], rows2[:, :4])
    fused = np.vstack([rows1, np.delete(rows2, indices2, axis=0)])
    fused[indices1, 4] += rows2[indices2, 4]
    return fused * (1, 1, 1, 1, 0.5)


def compute_f1(ship_count: int, true_positive_count: int, false_positive_count: int) -> float | None:
    """Return the F1 score, or None if there are no ships."""
    return 2 * true_positive_count / (ship_count + true_positive_count + false_positive_count) if ship_count else None


def write_dssdd_cases(dssdd_root: Path, split: str, directory: Path) -> list[Case]:
    """Write the DSSDD chips of a split to `directory`."""
    cases = []
    for annotation_path in radar_sources.list_dssdd_annotations(dssdd_root, split):
        path = directory / f"{annotation_path.stem}.tif"
        radar_sources.convert_dssdd_chip(annotation_path, path)
        cases.append(Case(path, radar_sources.read_dssdd_boxes(annotation_path)[0]))
    return cases


def iter_chip_cases(chips: radar_chips.Chips, directory: Path) -> Iterator[tuple[str, list[Case]]]:
    """Write VV scenes to `directory`: each turbine and boat in real sea, and mosaics of about the chips' total area."""
    rng = np.random.default_rng(0)

    def write_case(name: str, amplitude: np.ndarray, boxes: np.ndarray = _NO_BOXES) -> Case:
        radar_sources.write_geotiff(directory / f"{name}.tif", {"VV": amplitude**2}, radar_sources.GSD_METERS)
        return Case(directory / f"{name}.tif", boxes)

    size = radar_chips.PATCH_SIZE
    for name, targets, scale_factors in (
        ("turbines", chips.turbines, radar_chips.CHIP_SCALE_FACTORS),
        ("turbines, not resampled", chips.turbines, (1, 1)),
        ("boats", chips.boats, radar_chips.CHIP_SCALE_FACTORS),
    ):
        cases = []
        for index, chip in enumerate(targets):
            amplitude = radar_chips.sample_chip_mosaic(rng, chips.sea, 3 * size) * _SEA_AMPLITUDE
            transform = radar_chips.blend_chip(amplitude[size:-size, size:-size], chip, np.diag(scale_factors))
            boats = np.reshape([radar_chips.fit_boat_box(chip)] if name == "boats" else [], (-1, 5))
            boxes = compute_echo_boxes(transform_rotated_boxes(boats, transform)) + size
            cases.append(write_case(f"{name}_{index}", amplitude, boxes))
        yield name, cases
    for name, backgrounds, level in (("sea", chips.sea, _SEA_AMPLITUDE), ("farmland", chips.land, _LAND_AMPLITUDE)):
        count = round(len(backgrounds) * _CHIP_AREA_KM2 / (SCENE_SIZE * radar_sources.GSD_METERS / 1000) ** 2)
        mosaics = [radar_chips.sample_chip_mosaic(rng, backgrounds, SCENE_SIZE) * level for _ in range(count)]
        yield f"{name} mosaics", [write_case(f"{name}_{index}", mosaic) for index, mosaic in enumerate(mosaics)]


def detect_ships(detector: Detector, cases: list[Case]) -> Group:
    """Run the detector on each case."""
    results = detector.each(case.path for case in cases)
    return Group(cases, [np.column_stack([result.pred_boxes.tensor, result.scores]) for result in results])


def compute_area_km2(path: Path) -> float:
    """Return the area of a georeferenced scene."""
    with open_scene(path) as scene:
        return scene.width * scene.height * float(np.prod(scene.gsd or np.nan)) / 1e6


def select_threshold(groups: dict[str, Group]) -> float:
    """Print the F1 score or the false positives of each group at each threshold, and select one by the pooled F1."""
    rows, pooled_scores = [], []
    for threshold in _THRESHOLDS:
        counts = {name: group.count_matches(threshold) for name, group in groups.items()}
        pooled_scores.append(compute_f1(*np.sum([counts[name] for name in groups if name != _FUSED_GROUP], axis=0)))
        cells = [compute_f1(*row) if row[0] else row[2] for row in counts.values()]
        rows.append([threshold, pooled_scores[-1], *cells])
    print(tabulate(rows, ["threshold", "pooled F1", *groups], tablefmt="pipe", floatfmt=".3g"), end="\n\n")
    f1_scores = np.array(pooled_scores)
    return float(_THRESHOLDS[np.argmax(f1_scores >= f1_scores.max() - _F1_TOLERANCE)])


def print_summary(groups: dict[str, Group], threshold: float) -> None:
    """Print a Markdown table with one row per group."""
    rows = []
    for name, group in groups.items():
        area_km2 = sum(compute_area_km2(case.path) for case in group.cases)
        counts = group.count_matches(threshold)
        rows.append([name, len(group.cases), round(area_km2), *counts, counts[2] / area_km2 * 1e3, compute_f1(*counts)])
    print(tabulate(rows, _HEADERS, tablefmt="pipe", floatfmt=".3g"))
    print(f"\nScore threshold: {threshold:g}")


def main() -> None:
    """Parse the command line, and print the tables of the selected split."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("split", choices=("val", "test"))
    parser.add_argument("dssdd", type=Path, help="the root directory of DSSDD")
    parser.add_argument("chips", type=Path, help="the examples/ directory of cs-windmill")
    parser.add_argument("land", type=Path, help="a directory with val/ and test/ of ship-free VV and VH scenes")
    parser.add_argument("--weights", default="sentinel1", help="a model file or name (default: %(default)s)")
    args = parser.parse_args()
    min_score = float(_THRESHOLDS[0]) if args.split == "val" else None
    detectors = {band: Detector(args.weights, min_score, bands=[band]) for band in radar_sources.POLARIZATIONS}
    with TemporaryDirectory() as directory:
        dual_polarized_cases = {
            "DSSDD": write_dssdd_cases(args.dssdd, args.split, Path(directory)),
            "land": [Case(path) for path in list_scenes(args.land / args.split)],
        }
        groups = {
            f"{name}, {band}": detect_ships(detector, cases)
            for name, cases in dual_polarized_cases.items()
            for band, detector in detectors.items()
        }
        for name, cases in iter_chip_cases(radar_chips.read_chips(args.chips, args.split), Path(directory)):
            groups[name] = detect_ships(detectors["VV"], cases)
        if args.split == "test":
            print_summary(groups, detectors["VH"].score_threshold)
            return
        fused = map(fuse_detections, groups["DSSDD, VH"].detections, groups["DSSDD, VV"].detections)
        groups[_FUSED_GROUP] = Group(dual_polarized_cases["DSSDD"], list(fused))
        print_summary(groups, select_threshold(groups))


if __name__ == "__main__":
    main()
