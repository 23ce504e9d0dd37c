"""Measure the fraction of detections that survive when a GeoTIFF is flipped, or shifted by one pixel."""

import argparse
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import rasterio
from rasterio import Affine

from kcpnet import Detector
from kcpnet.imagery.discovery import list_scenes
from kcpnet.structures.iou import box_iou

_MIN_IOU = 0.1  # As in count_hits.py.


def iter_perturbations(values: np.ndarray) -> Iterator[tuple[np.ndarray, Affine]]:
    """Yield perturbed copies of (C, H, W) `values`, each with the transform from its pixels to the original's."""
    _, height, width = values.shape
    yield values[:, :, ::-1], Affine(-1, 0, width, 0, 1, 0)
    yield values[:, ::-1], Affine(1, 0, 0, 0, -1, height)
    yield np.pad(values[:, 1:, 1:], [(0, 0), (0, 1), (0, 1)], "edge"), Affine.translation(1, 1)


def find_survivors(detector: Detector, path: Path) -> list[bool]:
    """Return, for each perturbation of a scene and each detection in the original, whether it is detected again."""
    boxes = detector(path).pred_boxes.tensor.numpy()
    survivors = []
    with rasterio.open(path) as file, tempfile.TemporaryDirectory() as directory:
        for values, transform in iter_perturbations(file.read()):
            copy_path = shutil.copyfile(path, Path(directory) / path.name)
            with rasterio.open(copy_path, "r+") as copy:
                copy.write(values)
                copy.transform = file.transform * transform  # Each pixel keeps its location.
            points = detector(copy_path).pred_boxes.tensor.numpy().reshape(-1, 2)
            corners = np.column_stack(transform * points.T).reshape(-1, 2, 2)
            new_boxes = np.sort(corners, axis=1).reshape(-1, 4)
            survivors += (box_iou(boxes[:, None], new_boxes) > _MIN_IOU).any(axis=1).tolist()
    return survivors


def main() -> None:
    """Print the fraction over all scenes."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenes", type=Path, help="a directory of GeoTIFF files")
    parser.add_argument("--weights", help="as in `kcpnet detect`")
    parser.add_argument("--score-threshold", type=float, help="as in `kcpnet detect`")
    args = parser.parse_args()
    detector = Detector(args.weights, args.score_threshold)
    survivors = [value for path in list_scenes(args.scenes) for value in find_survivors(detector, path)]
    print(f"{sum(survivors)} of {len(survivors)} detections survive ({np.mean(survivors):.1%})")


if __name__ == "__main__":
    main()
