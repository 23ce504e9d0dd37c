"""A self-contained HTML page with thumbnails of a split's false negatives, false positives and true positives."""

import base64
import io
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import jinja2
import numpy as np
from PIL import Image, ImageDraw, ImageOps

from ..imagery.resampling import PixelSource
from ..inference.dataset_inference import open_sample
from ..inference.overview import to_display_image
from ..structures import Annotations, Detections, Window
from ..structures.rotated_boxes import fill_unknown_rotated_boxes, make_unknown_rotated_boxes, rotated_boxes_to_corners
from ..utils.files import write_output
from .metrics import EvaluationResult

_MAX_SECTION_ENTRIES = 300
_THUMBNAIL_PIXELS = 144
_MIN_CROP_PIXELS = 64


@dataclass
class _Entry:
    image_index: int
    box: np.ndarray
    caption: str
    thumbnail: str = ""  # A Base64 JPEG file.


def _collect_sections(result: EvaluationResult, score_threshold: float) -> dict[str, list[_Entry]]:
    """Return the entries of each section by its title, worst first."""
    matches, class_names = result.matches, result.class_names
    detections, ground_truth = matches.detections, matches.ground_truth

    def make_detection_entry(index: int) -> _Entry:
        caption = f"{class_names[detections.classes[index]]} {detections.scores[index]:.2f}"
        return _Entry(matches.image_indices[index], detections.boxes[index], caption)

    def make_gt_entry(index: int) -> _Entry:
        score = matches.gt_scores[index]
        outcome = f"scored {score:.2f}" if score >= 0 else "not found"
        caption = f"{class_names[ground_truth.classes[index]]}, {outcome}"
        return _Entry(matches.gt_image_indices[index], ground_truth.boxes[index], caption)

    gt_order, order = np.argsort(matches.gt_scores), np.argsort(detections.scores)
    false_negatives = gt_order[matches.gt_scores[gt_order] < score_threshold]
    accepted = order[detections.scores[order] >= score_threshold]
    is_true_positive = matches.is_true_positive[accepted]
    return {
        "Misses": list(map(make_gt_entry, false_negatives)),
        "False alarms": list(map(make_detection_entry, accepted[~is_true_positive][::-1])),
        "Hits": list(map(make_detection_entry, accepted[is_true_positive])),
    }


def _compute_corners(objects: Annotations | Detections, use_rotated_boxes: bool) -> np.ndarray:
    """Return the (N, 4, 2) corners to draw. An unknown rotated box falls back to the axis-aligned box."""
    rotated_boxes = objects.rotated_boxes if use_rotated_boxes else make_unknown_rotated_boxes(len(objects))
    return rotated_boxes_to_corners(fill_unknown_rotated_boxes(objects.boxes, rotated_boxes))


def _render_thumbnail(source: PixelSource, box: np.ndarray, corners_by_color: dict[str, np.ndarray]) -> str:
    """Crop a square around `box`, draw the (N, 4, 2) polygons of each color, and return a Base64 JPEG file."""
    side = max(round(2 * float((box[2:] - box[:2]).max())), _MIN_CROP_PIXELS)
    max_origin = np.maximum(np.array([source.width, source.height]) - side, 0)
    origin = ((box[:2] + box[2:] - side) / 2).round().clip(0, max_origin)
    window = Window(int(origin[0]), int(origin[1]), side, side).expand(0, Window(0, 0, source.width, source.height))
    pixels, _ = source.read(window)
    crop = ImageOps.autocontrast(Image.fromarray(to_display_image(pixels)).crop((0, 0, side, side)), preserve_tone=True)
    thumbnail = crop.resize((_THUMBNAIL_PIXELS, _THUMBNAIL_PIXELS), Image.Resampling.BILINEAR).convert("RGB")
    draw = ImageDraw.Draw(thumbnail)
    for color, corners in corners_by_color.items():
        polygons = (corners - origin) * _THUMBNAIL_PIXELS / side
        is_visible = ((polygons.max(axis=1) > 0) & (polygons.min(axis=1) < _THUMBNAIL_PIXELS)).all(axis=1)
        for polygon in polygons[is_visible]:
            draw.polygon(polygon.ravel().tolist(), outline=color)
    buffer = io.BytesIO()
    thumbnail.save(buffer, "JPEG", quality=85, subsampling=0)
    return base64.b64encode(buffer.getvalue()).decode()


def _add_thumbnails(entries: list[_Entry], result: EvaluationResult, score_threshold: float) -> None:
    """Set the `thumbnail` of each entry, opening each image once."""
    entries_by_image = defaultdict(list)
    for entry in entries:
        entries_by_image[entry.image_index].append(entry)
    matches = result.matches
    is_accepted, use_rotated_boxes = matches.detections.scores >= score_threshold, matches.has_rotated_boxes
    for image_index, image_entries in entries_by_image.items():
        ground_truth = matches.ground_truth[matches.gt_image_indices == image_index]
        detections = matches.detections[is_accepted & (matches.image_indices == image_index)]
        corners_by_color = {
            "lime": _compute_corners(ground_truth, use_rotated_boxes),
            "red": _compute_corners(detections, use_rotated_boxes),
        }
        with open_sample(result.samples[image_index]) as source:
            for entry in image_entries:
                entry.thumbnail = _render_thumbnail(source, entry.box, corners_by_color)


def write_gallery(result: EvaluationResult, score_threshold: float, path: Path) -> None:
    """Write the gallery page. Each section shows its 300 worst cases, in order.

    Args:
        result: the evaluated split.
        score_threshold: the minimum score of an accepted detection.
        path: the HTML file to write.
    """
    sections = _collect_sections(result, score_threshold)
    displayed = [entry for entries in sections.values() for entry in entries[:_MAX_SECTION_ENTRIES]]
    _add_thumbnails(displayed, result, score_threshold)
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__), autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined
    )
    page = environment.get_template("gallery.html").render(
        sections=sections,
        samples=result.samples,
        score_threshold=score_threshold,
        max_entries=_MAX_SECTION_ENTRIES,
        thumbnail_size=_THUMBNAIL_PIXELS,
    )
    write_output(path, page.encode(errors="replace"))  # File names can contain surrogate escapes.
