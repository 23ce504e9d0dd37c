"""Readers of public radar data: Sentinel-1 scenes, the SAR Ship Detection Dataset (SSDD) and its dual-polarized peer.

That is DSSDD (Hu et al. 2021), which has chips of Sentinel-1 scenes in linear power.
"""

import re
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import cv2
import numpy as np
import rasterio
from scipy.optimize import linear_sum_assignment

from ...errors import DatasetError
from ...imagery.images import read_image
from ...imagery.reading import Reading
from ...imagery.resampling import resize
from ...structures.iou import box_iou
from ...structures.rotated_boxes import (
    fit_rotated_box,
    make_unknown_rotated_boxes,
    normalize_rotated_boxes,
    rotated_boxes_to_xyxy,
)
from .labeled_image import LabeledImage
from .radar_ships import compute_echo_boxes

POLARIZATIONS = ("VH", "VV")
GSD_METERS = 10.0
DSSDD_GSD_METERS = 14.0

# SSDD's rotated boxes are about three pixels longer than a ship's echo, which is as much longer than the ship.
_SSDD_EXCESS_LENGTH_PIXELS = 6.0
# DSSDD's rotated boxes have a margin around the echo, and the echo grows with the ship.
_DSSDD_EXCESS_LENGTH_PIXELS = 3.0
_DSSDD_LENGTH_FACTOR = 0.94
_MIN_DUPLICATE_IOU = 0.1  # Low, because the two annotations of a ship were drawn independently.
_DSSDD_BAND_INDICES = (1, 4)  # VH and VV. The other two bands are their complex covariance.
# DSSDD's published splits share scenes, so whole scenes are held out, by the last field of their product names.
_DSSDD_HELD_OUT_SCENES = {
    "val": ("1C01", "37E3", "6335", "9CC6", "B260", "D01A", "F26D"),
    "test": ("15D3", "3762", "4946", "5102", "5E27", "7288", "7D4E", "8ACC", "915C", "ABCB", "BD1E", "D7B9", "F3C5"),
}
# An echo's width is mostly blur and side lobes, so a label's beam is limited to that of a typical merchant ship.
_MIN_ASPECT_RATIO = 6.3
_MIN_BEAM_PIXELS = 1.0


def write_geotiff(path: Path, power: dict[str, np.ndarray], gsd: float) -> None:
    """Write backscatter as a user would export it from a product. It is georeferenced to a location in open sea.

    Args:
        path: the output file.
        power: an (H, W) array of linear sigma naught for each polarization.
        gsd: in meters per pixel.
    """
    bands = np.array(list(power.values()), np.float32)
    band_count, height, width = bands.shape
    transform = rasterio.Affine(gsd, 0, 500000, 0, -gsd, 0)
    with rasterio.open(path, "w", "GTiff", width, height, band_count, "EPSG:32631", transform, "float32") as file:
        file.write(bands)
        file.descriptions = tuple(f"Sigma0_{polarization}" for polarization in power)


def read_polarizations(path: Path) -> dict[str, LabeledImage]:
    """Read a Sentinel-1 scene without ships as two grayscale negative images, "VV" and "VH"."""
    return {band: LabeledImage(read_image(path, Reading(bands=(band,))).squeeze()) for band in POLARIZATIONS}


def read_ssdd_splits(ssdd_root: Path) -> dict[str, list[str]]:
    """Return the image names of SSDD's published splits, with every eighth training image moved to `val`."""
    train, test = ((ssdd_root / f"ImageSets/Main/{split}.txt").read_text().split() for split in ("train", "test"))
    val = train[::8]
    return {"train": [name for name in train if name not in val], "val": val, "test": test}


def read_ssdd_image(ssdd_root: Path, yolo_label_directory: Path, name: str) -> LabeledImage:
    """Read an SSDD image, and match its axis-aligned boxes to its rotated boxes by center distance.

    Args:
        ssdd_root: the directory with JPEGImages/, and with the rotated boxes in Annotations/.
        yolo_label_directory: the directory with the axis-aligned boxes, as YOLO text files.
        name: the image's file stem.

    Raises:
        DatasetError: if the image cannot be read.
    """
    image_path = ssdd_root / f"JPEGImages/{name}.jpg"
    image = cv2.imread(str(image_path), cv2.IMREAD_GRAYSCALE)
    if image is None:
        raise DatasetError(f"cannot read the SSDD image {image_path}")
    candidates = np.array(
        [
            fit_rotated_box([[float(element.findtext(f"{axis}{corner}", "")) for axis in "xy"] for corner in "1234"])
            for element in ElementTree.parse(ssdd_root / f"Annotations/{name}.xml").iter("rotated_bndbox")
        ]
    )
    height, width = image.shape
    yolo_boxes = np.loadtxt(yolo_label_directory / f"{name}.txt", ndmin=2)[:, 1:]
    centers, sizes = np.hsplit(yolo_boxes * (width, height, width, height), 2)
    box_indices, candidate_indices = linear_sum_assignment(np.linalg.norm(centers[:, None] - candidates[:, :2], axis=2))
    rotated_boxes = np.full((len(centers), 5), np.nan)
    rotated_boxes[box_indices] = candidates[candidate_indices]
    return LabeledImage(image, np.hstack([centers - sizes / 2, centers + sizes / 2]), rotated_boxes)


def trim_ssdd_boxes(sample: LabeledImage) -> LabeledImage:
    """Return a copy of an SSDD image whose rotated boxes are reduced to the ships' true length and beam."""
    rotated_boxes = sample.rotated_boxes.copy()
    rotated_boxes[:, 2] = np.maximum(rotated_boxes[:, 2] - _SSDD_EXCESS_LENGTH_PIXELS, 0.7 * rotated_boxes[:, 2])
    return replace(sample, rotated_boxes=limit_beams(rotated_boxes))


def limit_beams(rotated_boxes: np.ndarray) -> np.ndarray:
    """Return a copy of (N, 5) rotated boxes in which no beam is wider than a ship of that length typically is."""
    limited = rotated_boxes.copy()
    limited[:, 3] = np.minimum(limited[:, 3], np.maximum(limited[:, 2] / _MIN_ASPECT_RATIO, _MIN_BEAM_PIXELS))
    return limited


def list_dssdd_annotations(dssdd_root: Path, split: str) -> list[Path]:
    """Return the rotated-box annotation files of a split. Chips that name no scene are in none, as they could leak."""
    paths = []
    for path in sorted(dssdd_root.glob("annotations/RotatableBox/*/*.xml")):
        if match := re.match(r"S1\w{60}_(\w{4})", ElementTree.parse(path).findtext("filename", "")):
            scene_split = next((name for name, ids in _DSSDD_HELD_OUT_SCENES.items() if match[1] in ids), "train")
            if scene_split == split:
                paths.append(path)
    return paths


def convert_dssdd_chip(annotation_path: Path, output_path: Path) -> None:
    """Write the chip of a file from `list_dssdd_annotations` as a GeoTIFF that is recognized as Sentinel-1."""
    chip_path = annotation_path.parents[3] / "originalTIF" / annotation_path.parent.name / f"{annotation_path.stem}.tif"
    with rasterio.open(chip_path) as chip:
        power = dict(zip(POLARIZATIONS, chip.read(_DSSDD_BAND_INDICES), strict=True))
    write_geotiff(output_path, power, DSSDD_GSD_METERS)


def read_dssdd_boxes(annotation_path: Path) -> tuple[np.ndarray, np.ndarray]:
    """Return the (M, 4) axis-aligned and the (N, 5) rotated boxes of a DSSDD chip. Each list lacks some ships."""

    def read_rows(path: Path, tag: str, keys: tuple[str, ...]) -> np.ndarray:
        rows = [[float(element.findtext(key, "")) for key in keys] for element in ElementTree.parse(path).iter(tag)]
        return np.reshape(rows, (-1, len(keys)))

    axis_aligned_path = annotation_path.parents[2].joinpath("HorizontalBox", *annotation_path.parts[-2:])
    boxes = read_rows(axis_aligned_path, "bndbox", ("xmin", "ymin", "xmax", "ymax"))
    rotated_boxes = read_rows(annotation_path, "robndbox", ("cx", "cy", "w", "h", "angle"))  # Clockwise radians.
    return boxes, normalize_rotated_boxes(rotated_boxes * (1, 1, 1, 1, -180 / np.pi))


def resample_dssdd_chip(image: np.ndarray, boxes: np.ndarray, rotated_boxes: np.ndarray) -> LabeledImage:
    """Resample a DSSDD chip to `GSD_METERS` as detection does, and trim its boxes to the ships' size.

    Args:
        image: uint8 (H, W).
        boxes: the (M, 4) published axis-aligned boxes. They are used only for ships without a rotated box.
        rotated_boxes: the (N, 5) published rotated boxes.
    """
    scale_factor = DSSDD_GSD_METERS / GSD_METERS
    is_duplicate = (box_iou(boxes[:, None], rotated_boxes_to_xyxy(rotated_boxes)) > _MIN_DUPLICATE_IOU).any(axis=1)
    extra_boxes = boxes[~is_duplicate] * scale_factor
    trimmed = rotated_boxes.copy()
    trimmed[:, 2] = (trimmed[:, 2] - _DSSDD_EXCESS_LENGTH_PIXELS) * _DSSDD_LENGTH_FACTOR
    trimmed[:, :4] *= scale_factor
    trimmed = limit_beams(trimmed)
    resampled = resize(image, scale_factor)
    return LabeledImage(
        resampled,
        np.vstack([compute_echo_boxes(trimmed), extra_boxes]).clip(0, resampled.shape[::-1] * 2),
        np.vstack([trimmed, make_unknown_rotated_boxes(len(extra_boxes))]),
    )
