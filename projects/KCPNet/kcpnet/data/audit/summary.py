"""Dataset statistics, as a table and as histograms."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from tabulate import tabulate

from ...utils.files import write_figure
from ..dataset import MAIN_SPLITS, Dataset, Sample, concatenate_annotations

_BIN_COUNT = 40


def _get_main_splits(dataset: Dataset) -> dict[str, list[Sample]]:
    return {name: dataset.splits[name] for name in MAIN_SPLITS if dataset.splits.get(name)}


def format_summary_table(dataset: Dataset) -> str:
    """Return a Markdown table of each split's image counts, object counts by class, and mean box size in pixels."""
    splits = _get_main_splits(dataset)
    rows = []
    for name, samples in (splits | {"all": dataset.get_samples(*splits)}).items():
        annotations = concatenate_annotations(samples)
        negative_count = sum(not len(sample.boxes) for sample in samples)
        class_counts = np.bincount(annotations.classes, minlength=len(dataset.class_names))
        mean_size = annotations.sizes.mean(axis=0) if len(annotations) else [None, None]
        rows.append([name, len(samples), negative_count, *class_counts, *mean_size])
    headers = ["split", "images", "negative images", *dataset.class_names, "mean width", "mean height"]
    return tabulate(rows, headers, tablefmt="pipe", floatfmt=".2f")


def _compute_distributions(samples: list[Sample]) -> dict[str, np.ndarray]:
    """Return the values of each histogram, by its axis label."""
    box_sizes = concatenate_annotations(samples).sizes
    box_counts = np.array([len(sample.boxes) for sample in samples])
    image_areas = np.repeat([sample.width * sample.height for sample in samples], box_counts)
    return {
        "box height, pixels": box_sizes[:, 1],
        "box area, % of the image": 100 * box_sizes.prod(axis=1) / image_areas,
        "aspect ratio, long ÷ short side": box_sizes.max(axis=1) / box_sizes.min(axis=1),
        "ships per image": box_counts,
    }


def plot_statistics(dataset: Dataset, path: Path) -> Path:
    """Write a PNG file with histograms of box height, box area, aspect ratio and ships per image, stacked by split.

    Returns:
        The path that `write_figure` wrote to.
    """
    splits = _get_main_splits(dataset)
    distributions = list(map(_compute_distributions, splits.values()))
    figure = Figure(figsize=(11, 7.5), layout="constrained")
    for axes, label in zip(figure.subplots(2, 2).flat, distributions[0], strict=True):
        series = [distribution[label] for distribution in distributions]
        is_count = series[0].dtype.kind == "i"
        bins = (np.arange(np.concatenate(series).max() + 2) - 0.5).tolist() if is_count else _BIN_COUNT
        # Boxes of equal size can differ in their last bit, and such a range is too narrow to divide into bins.
        axes.hist([values.astype(np.float64).round(4) for values in series], bins, stacked=True, label=list(splits))
        axes.set(xlabel=label, ylabel="images" if is_count else "ships")
    figure.axes[0].legend()
    return write_figure(path, figure, 110)
