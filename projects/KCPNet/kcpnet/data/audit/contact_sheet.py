"""A contact sheet of labeled objects, for checking visually that the annotations were parsed correctly."""

import math
from itertools import chain, zip_longest
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties, findfont, get_font

from ...structures.rotated_boxes import is_known, rotated_boxes_to_corners
from ...utils.files import write_figure
from ..dataset import MAIN_SPLITS, Dataset, Sample

_COLUMN_COUNT = 6
_MAX_ROW_COUNT = 4
_MIN_CROP_PIXELS = 96
_MAX_DISPLAY_PIXELS = 1024  # A larger crop is subsampled.
_CONTEXT_FACTOR = 4  # The crop's side, as a multiple of the box's longer side.
_MAX_CLASS_LABELS = 6  # Per crop.
_MAX_TITLE_LENGTH = 30
_BOX_COLOR = "#ffd400"
_ROTATED_BOX_COLOR = "#00e5ff"
_CROWD_COLOR = "#ff5cf0"


class _Object(NamedTuple):
    split: str
    sample: Sample
    box_index: int


def _select_objects(dataset: Dataset) -> list[_Object]:
    """Select random objects, round-robin over the classes and splits."""
    rng = np.random.default_rng(0)
    groups: list[tuple[int, list[_Object]]] = []
    for split in MAIN_SPLITS:
        samples = dataset.splits.get(split, [])
        objects_by_class: dict[int, list[_Object]] = {}
        for index in rng.permutation(len(samples)):
            sample = samples[index]
            for class_index, box_index in zip(*np.unique(sample.classes, return_index=True), strict=True):
                objects_by_class.setdefault(int(class_index), []).append(_Object(split, sample, box_index))
        groups += objects_by_class.items()
    groups.sort(key=lambda group: group[0])
    interleaved = chain.from_iterable(zip_longest(*(objects for _, objects in groups)))
    return list(filter(None, interleaved))[: _COLUMN_COUNT * _MAX_ROW_COUNT]


def _replace_missing_glyphs(text: str) -> str:
    """Replace each character that the default font lacks with "?"."""
    font = get_font(findfont(FontProperties()))
    return "".join(character if font.get_char_index(ord(character)) else "?" for character in text)


def _draw_polygons(axes: Axes, corners: np.ndarray, color: str) -> None:
    axes.add_collection(PolyCollection(list(corners), facecolors="none", edgecolors=color, linewidths=0.9))


def _draw_crop(axes: Axes, sample: Sample, box_index: int, class_names: list[str]) -> None:
    """Draw the enlarged image around one object, with all annotations."""
    box, image_size = sample.boxes[box_index], np.array([sample.width, sample.height])
    side = max(_MIN_CROP_PIXELS, round(_CONTEXT_FACTOR * float(max(box[2:] - box[:2]))))
    crop_size = np.minimum(side, image_size)
    x0, y0 = np.clip((box[:2] + box[2:] - crop_size) / 2, 0, image_size - crop_size).astype(int)
    x1, y1 = x0 + crop_size[0], y0 + crop_size[1]
    stride = int(max(crop_size)) // _MAX_DISPLAY_PIXELS + 1
    pixels = np.atleast_3d(sample.read())[y0:y1:stride, x0:x1:stride]
    pixels = pixels[..., :3] if pixels.shape[2] >= 3 else pixels[..., 0]
    axes.imshow(pixels, "gray", vmin=0, vmax=255, extent=(x0, x1, y1, y0))

    for boxes, color in ((sample.boxes, _BOX_COLOR), (sample.crowds.boxes, _CROWD_COLOR)):
        _draw_polygons(axes, boxes[:, [[0, 1], [2, 1], [2, 3], [0, 3]]], color)
    rotated_boxes = sample.rotated_boxes[is_known(sample.rotated_boxes)]
    _draw_polygons(axes, rotated_boxes_to_corners(rotated_boxes), _ROTATED_BOX_COLOR)

    if len(class_names) > 1:
        nearest = sample.annotations[np.argsort(np.abs(sample.boxes - box).sum(axis=1))[:_MAX_CLASS_LABELS]]
        for (x, y, _, _), class_index in zip(nearest.boxes, nearest.classes, strict=True):
            if x0 <= x < x1 and y0 <= y < y1:
                axes.text(
                    x,
                    y,
                    class_names[class_index],
                    color=_BOX_COLOR,
                    size=8,
                    va="bottom" if y - y0 > crop_size[1] / 10 else "top",
                    bbox={"facecolor": "black", "alpha": 0.6, "pad": 1, "linewidth": 0},
                    parse_math=False,
                )
    axes.set(xlim=(x0, x1), ylim=(y1, y0))


def write_contact_sheet(dataset: Dataset, path: Path) -> Path:
    """Write a PNG file with crops around up to 24 labeled objects.

    Returns:
        The path that `write_figure` wrote to.
    """
    objects = _select_objects(dataset)
    class_names = [
        name if _replace_missing_glyphs(name) == name else f"class {number}"
        for number, name in enumerate(dataset.class_names, 1)
    ]
    row_count = max(math.ceil(len(objects) / _COLUMN_COUNT), 1)
    figure = Figure(figsize=(2.5 * _COLUMN_COUNT, 2.7 * row_count + 0.4))
    top = 1 - 0.6 / figure.get_figheight()
    figure.subplots_adjust(left=0.005, bottom=0.005, right=0.995, top=top, wspace=0.03, hspace=0.1)
    for subplot_index, (split, sample, box_index) in enumerate(objects, 1):
        axes = figure.add_subplot(row_count, _COLUMN_COUNT, subplot_index)
        axes.set_axis_off()
        _draw_crop(axes, sample, box_index, class_names)
        file_name = _replace_missing_glyphs(sample.path.name)
        if len(file_name) > _MAX_TITLE_LENGTH:
            file_name = f"{file_name[: _MAX_TITLE_LENGTH - 1]}…"
        axes.set_title(f"{split}: {file_name}", size=8, pad=3, parse_math=False)
    legend = "Boxes are yellow, rotated boxes blue and crowd regions pink" if objects else "No image has a label"
    figure.suptitle(legend, y=1 - 0.1 / figure.get_figheight(), size=11)
    return write_figure(path, figure, 100)
