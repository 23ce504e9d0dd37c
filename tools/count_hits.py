"""Count the true positives (hits) and false positives of `kcpnet detect`, and measure its length and heading errors.

The ground truth of a scene is the GeoJSON file with the same stem; a scene without one is a negative image. A split
that training_sets.py wrote has its own annotation file, and a GSD of 10 m. Scenes that optical_scenes.py wrote can
also be scored by surface type.
"""

import argparse
import json
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image
from tabulate import tabulate

from kcpnet.data.synthesis.coco_io import ANNOTATION_FILENAME, read_split
from kcpnet.data.synthesis.optical_sources import SURFACE_TYPES, read_geojson_labels
from kcpnet.imagery.discovery import get_scene_stem, list_scenes
from kcpnet.imagery.images import open_scene
from kcpnet.structures.iou import box_iou
from kcpnet.structures.rotated_boxes import compute_angle_difference, rotated_boxes_to_xyxy

_MIN_IOU = 0.1  # Low, because the labels of small ships are imprecise. It only has to identify the ship.
_SPLIT_PIXELS_PER_KM2 = 1e4
_HEADERS = [
    *("scenes", "score", "km²", "ships", "hits", "false positives", "per 1,000 km²"),
    *("F1", "length error, %", "heading error, °"),
]


class GroundTruth(NamedTuple):
    """The N ships of one image.

    Attributes:
        name: the file stem of the image and of its result file.
        area_km2: the area that the image covers. It is NaN if the GSD is unknown.
        boxes: (N, 4) axis-aligned boxes, in pixels.
        rotated_boxes: (N, 5) rotated boxes, in pixels.
    """

    name: str
    area_km2: float
    boxes: np.ndarray
    rotated_boxes: np.ndarray


def iter_ground_truth(path: Path) -> Iterator[GroundTruth]:
    """Yield the ground truth of each image at `path`, which is a split, a scene or a directory of scenes."""
    if (path / ANNOTATION_FILENAME).exists():
        for name, sample in read_split(path).items():
            area_km2 = float(np.prod(sample.image.shape[:2])) / _SPLIT_PIXELS_PER_KM2
            yield GroundTruth(name, area_km2, sample.boxes, sample.rotated_boxes)
        return
    for scene_path in list_scenes(path):
        with open_scene(scene_path) as scene:
            area_km2 = scene.width * scene.height * float(np.prod(scene.gsd or np.nan)) / 1e6
            rotated_boxes = read_geojson_labels(scene_path, scene)
        yield GroundTruth(get_scene_stem(scene_path), area_km2, rotated_boxes_to_xyxy(rotated_boxes), rotated_boxes)


def match_detections(detections: list[dict[str, Any]], ground_truth: GroundTruth) -> np.ndarray:
    """Match detections greedily to the ground truth, at most one to each ship.

    Args:
        detections: the D entries of a JSON result file, in order of decreasing score.
        ground_truth: the ships of the same image.

    Returns:
        (D, 4) as (score, 1 for a true positive or else 0, length error in percent, heading error in degrees). The
        errors are NaN for a false positive, or if either rotated box is unknown.
    """
    matches = np.reshape([[detection["score"], 0, np.nan, np.nan] for detection in detections], (-1, 4))
    ious = box_iou(np.reshape([detection["box"] for detection in detections], (-1, 1, 4)), ground_truth.boxes)
    for index, detection in enumerate(detections):
        if (ious[index] > _MIN_IOU).any():
            gt_index = ious[index].argmax()
            _, _, length, _, angle = detection.get("hull", [np.nan] * 5)
            _, _, gt_length, _, gt_angle = ground_truth.rotated_boxes[gt_index]
            matches[index, 1:] = 1, abs(length / gt_length - 1) * 100, compute_angle_difference(angle, gt_angle)
            ious[:, gt_index] = 0
    return matches


def summarize_matches(ground_truths: list[GroundTruth], matches: np.ndarray) -> list[float | None]:
    """Compute one row of the table.

    Args:
        ground_truths: one entry per image.
        matches: (D, 4), the concatenated results of `match_detections` for those images.

    Returns:
        The area in km², the numbers of ships, true positives and false positives, the latter per 1,000 km², F1, and the
        median length and heading errors. An undefined value is None.
    """
    area_km2 = sum(ground_truth.area_km2 for ground_truth in ground_truths)
    ship_count = sum(len(ground_truth.boxes) for ground_truth in ground_truths)
    true_positive_count = int(matches[:, 1].sum())
    f1 = 2 * true_positive_count / (ship_count + len(matches)) if ship_count else None
    errors = matches[~np.isnan(matches[:, 2]), 2:]
    median_errors = np.median(errors, axis=0).tolist() if len(errors) else [None, None]
    false_positive_count = len(matches) - true_positive_count
    area = round(area_km2) if area_km2 > 0 else None
    density = 1000 * false_positive_count / area_km2 if area_km2 > 0 else None
    return [area, ship_count, true_positive_count, false_positive_count, density, f1, *median_errors]


def select_surface(
    ground_truth: GroundTruth, detections: list[dict[str, Any]], matches: np.ndarray, mask: np.ndarray
) -> tuple[GroundTruth, np.ndarray]:
    """Keep the area, the ships and the rows of `matches` whose centers are in the boolean (H, W) `mask`."""

    def is_in_mask(boxes: np.ndarray) -> np.ndarray:
        x, y = ((boxes[:, :2] + boxes[:, 2:]) / 2).clip(0, np.subtract(mask.shape[::-1], 1)).astype(int).T
        return mask[y, x]

    name, area_km2, boxes, rotated_boxes = ground_truth
    keep = is_in_mask(boxes)
    detection_boxes = np.reshape([detection["box"] for detection in detections], (-1, 4))
    selected = GroundTruth(name, area_km2 * mask.mean(), boxes[keep], rotated_boxes[keep])
    return selected, matches[is_in_mask(detection_boxes)]


def main() -> None:
    """Print a Markdown table with one row per input and score threshold."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenes", type=Path, nargs="+", help="scenes, directories of scenes or splits, one per row")
    parser.add_argument("--results", type=Path, required=True, help="the output directory of `kcpnet detect`")
    parser.add_argument("--scores", type=float, nargs="+", default=[None], help="score thresholds, one per row")
    parser.add_argument("--surfaces", action="store_true", help="add a row for each surface type")
    args = parser.parse_args()
    result_paths = {path.stem: path for path in args.results.rglob("*.json")}
    groups: dict[str, list[tuple[GroundTruth, np.ndarray]]] = {str(path): [] for path in args.scenes}
    surface_groups: dict[str, list[tuple[GroundTruth, np.ndarray]]] = defaultdict(list)
    for path in args.scenes:
        for ground_truth in iter_ground_truth(path):
            detections = json.loads(result_paths[ground_truth.name].read_bytes())["detections"]
            matches = match_detections(detections, ground_truth)
            groups[str(path)].append((ground_truth, matches))
            if args.surfaces:
                surfaces = np.array(
                    Image.open(path.parent / "surfaces" / f"{ground_truth.name.removesuffix('_TCI')}.png")
                )
                for index, surface in enumerate(SURFACE_TYPES):
                    surface_groups[surface].append(select_surface(ground_truth, detections, matches, surfaces == index))
    if len(groups) > 1:
        groups["all"] = [image for group in groups.values() for image in group]
    rows = []
    for name, group in (groups | surface_groups).items():
        ground_truths, matches = [image[0] for image in group], np.vstack([image[1] for image in group])
        for threshold in args.scores:
            keep = matches[:, 0] >= (threshold or 0)
            rows.append([name, threshold, *summarize_matches(ground_truths, matches[keep])])
    print(tabulate(rows, _HEADERS, tablefmt="pipe", floatfmt=".3g"))


if __name__ == "__main__":
    main()
