"""Measure how accurately `measure_hulls` and two OpenCV baselines recover rotated boxes from axis-aligned boxes."""

import argparse
from pathlib import Path

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment

from kcpnet.benchmark.rotated_box_baselines import BASELINES
from kcpnet.cli import options
from kcpnet.data import load_dataset
from kcpnet.data.dataset import Sample
from kcpnet.errors import DatasetError
from kcpnet.imagery.images import convert_format
from kcpnet.ops import measure_hulls
from kcpnet.structures.iou import box_iou, rotated_box_iou
from kcpnet.structures.rotated_boxes import compute_angle_difference, is_known

METHODS = {"measure_hulls": measure_hulls, "moments": BASELINES["moments"], "minAreaRect": BASELINES["minAreaRect"]}


def load_box_pairs(sample: Sample, box_directory: Path | None) -> tuple[np.ndarray, np.ndarray]:
    """Pair the ground-truth rotated boxes of an image with axis-aligned input boxes.

    Args:
        sample: the image and its annotations.
        box_directory: a directory with one YOLO label file of tight axis-aligned boxes per image, which are matched to
            the annotations by IoU. If it is None, the axis-aligned boxes of the annotations are used.

    Returns:
        The (N, 4) axis-aligned boxes and their (N, 5) ground-truth rotated boxes, in pixels and degrees.

    Raises:
        DatasetError: the image has annotations, but none of them has a rotated box.
    """
    has_rotated_box = is_known(sample.rotated_boxes)
    if len(sample.boxes) and not has_rotated_box.any():
        raise DatasetError(f"the annotations of {sample.path} have no rotated boxes")
    boxes, gt_rotated_boxes = sample.boxes[has_rotated_box], sample.rotated_boxes[has_rotated_box]
    if box_directory is None:
        return boxes, gt_rotated_boxes
    rows = np.loadtxt(box_directory / f"{sample.path.stem}.txt", ndmin=2)
    centers, sizes = rows[:, 1:3] * [sample.width, sample.height], rows[:, 3:] * [sample.width, sample.height]
    tight_boxes = np.hstack([centers - sizes / 2, centers + sizes / 2])
    tight_indices, gt_indices = linear_sum_assignment(box_iou(tight_boxes[:, None], boxes), maximize=True)
    return tight_boxes[tight_indices], gt_rotated_boxes[gt_indices]


def compute_metrics(rotated_boxes: np.ndarray, gt_rotated_boxes: np.ndarray) -> np.ndarray:
    """Compare two (N, 5) arrays of rotated boxes row by row.

    Returns:
        An (N, 4) array of the rotated IoU, the heading error in degrees, and the length and beam errors in percent.
    """
    ious = rotated_box_iou(rotated_boxes, gt_rotated_boxes)
    heading_errors = compute_angle_difference(rotated_boxes[:, 4], gt_rotated_boxes[:, 4])
    size_errors = 100 * np.abs(rotated_boxes[:, 2:4] / gt_rotated_boxes[:, 2:4] - 1)
    return np.column_stack([ious, heading_errors, size_errors])


def main() -> None:
    """Print a Markdown table with the mean IoU and the median errors of each method."""
    parser = argparse.ArgumentParser(description=__doc__)
    options.add_data(parser, required=True)
    parser.add_argument("--split", nargs="+", default=["test"], help="the splits to evaluate (default: test)")
    parser.add_argument(
        "--boxes",
        type=Path,
        help="a directory of tight axis-aligned boxes in YOLO format (default: the bounds of the rotated boxes)",
    )
    args = parser.parse_args()

    dataset = load_dataset(args.data, options.get_read_options(args))
    metrics_by_method: dict[str, list[np.ndarray]] = {name: [] for name in METHODS}
    for sample in dict.fromkeys(sample for split in args.split for sample in dataset.get_scenes(split)):
        boxes, gt_rotated_boxes = load_box_pairs(sample, args.boxes)
        images = torch.tensor(convert_format(sample.read(), "L")[None, ..., 0])
        rois = torch.tensor(np.pad(boxes, ((0, 0), (1, 0))), dtype=torch.float32)
        for name, method in METHODS.items():
            metrics_by_method[name].append(compute_metrics(method(images, rois).double().numpy(), gt_rotated_boxes))

    print("| method | ships | IoU over 0.5 | mean IoU | heading error | length error | beam error |")
    print("|---" * 7 + "|")
    for name, image_metrics in metrics_by_method.items():
        metrics = np.concatenate(image_metrics)
        ious = metrics[:, 0]
        heading_error, length_error, beam_error = np.median(metrics[:, 1:], axis=0)
        print(
            f"| {name} | {len(metrics)} | {(ious > 0.5).mean():.1%} | {ious.mean():.2f} "
            f"| {heading_error:.1f}° | {length_error:.1f}% | {beam_error:.0f}% |"
        )


if __name__ == "__main__":
    main()
