"""Drawing detections on images, and arranging images in a contact sheet."""

from functools import cache

import cv2
import numpy as np
from PIL import Image, ImageColor, ImageDraw, ImageFont, ImageOps

from ..structures import Detections
from ..structures.rotated_boxes import fill_unknown_rotated_boxes, is_known, rotated_boxes_to_corners

_CLASS_COLORS = ("#ffd60a", "#00e5ff", "#ff5cf0", "#7cff4f", "#ff7a45", "#b39dff")
_OUTLINE_GAP_PIXELS = 2  # Keeps the outline from covering a small ship.
_SUBPIXEL_BITS = 4  # The fractional bits of OpenCV's fixed-point coordinates.
_MIN_BOLD_BOX_PIXELS = 60  # Boxes this large occur in photographs and videos, which need thicker lines and labels.

_load_font = cache(ImageFont.load_default)


def draw_detections(image: np.ndarray, detections: Detections, class_names: list[str]) -> Image.Image:
    """Draw each detection's rotated box, or its axis-aligned box if it has none, and its score.

    Args:
        image: uint8 (H, W) or (H, W, 3) RGB. It is not modified.
        detections: detections in the pixel coordinates of `image`.
        class_names: the labels include the class name if there are several.

    Returns:
        An RGB image.
    """
    canvas = np.array(Image.fromarray(image).convert("RGB"))
    colors = [ImageColor.getrgb(_CLASS_COLORS[index % len(_CLASS_COLORS)]) for index in detections.classes]
    # OpenCV's integer coordinates are pixel centers.
    adjustment = np.array([-0.5, -0.5, 2 * _OUTLINE_GAP_PIXELS, 2 * _OUTLINE_GAP_PIXELS, 0])
    rotated_boxes = fill_unknown_rotated_boxes(detections.boxes, detections.rotated_boxes)
    outlines = rotated_boxes_to_corners(rotated_boxes + adjustment)
    is_bold = ~is_known(detections.rotated_boxes) & (detections.sizes.max(axis=1) >= _MIN_BOLD_BOX_PIXELS)
    line_widths = np.where(is_bold, 1 + max(canvas.shape[:2]) // 800, 1).tolist()
    for outline, color, line_width in zip(outlines, colors, line_widths, strict=True):
        points = (outline * 2**_SUBPIXEL_BITS).round().astype(np.int32)
        cv2.polylines(canvas, [points], True, color, line_width, cv2.LINE_AA, _SUBPIXEL_BITS)

    output = Image.fromarray(canvas)
    draw = ImageDraw.Draw(output)
    for index, outline in enumerate(outlines):
        label = f"{detections.scores[index]:.2f}"
        if len(class_names) > 1:
            label = f"{class_names[detections.classes[index]]} {label}"
        font, label_height = _load_font(10 * line_widths[index]), 12 * line_widths[index]
        (left, top), bottom = outline.min(axis=0).round(), outline[:, 1].max().round()
        x = max(left, 0)
        y = top - label_height if top >= label_height else min(bottom + 1, output.height - label_height)
        if is_bold[index]:  # Colored text is illegible against fog and sky.
            draw.rectangle([x, y, x + font.getlength(label), y + label_height], fill=colors[index])
        draw.text((x, y), label, fill="black" if is_bold[index] else colors[index], font=font)
    return output


def make_contact_sheet(rows: dict[str, list[Image.Image]], cell_size: int = 384) -> Image.Image:
    """Arrange images in a grid.

    Args:
        rows: the images of each row, by the row's title.
        cell_size: each image is resized to fit a square with this side, in pixels.
    """
    column_width, title_height = cell_size + 4, 24
    row_height = column_width + title_height
    sheet = Image.new("RGB", (column_width * max(map(len, rows.values())), row_height * len(rows)), "white")
    for row, (title, images) in enumerate(rows.items()):
        top = row * row_height
        ImageDraw.Draw(sheet).text((4, top + 3), title, fill="black", font_size=15)
        for column, image in enumerate(images):
            position = (column * column_width + 2, top + title_height)
            sheet.paste(ImageOps.contain(image, (cell_size, cell_size)), position)
    return sheet
