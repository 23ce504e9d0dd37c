"""Evaluate a Sentinel-1 model against AIS ground truth, on the GRD chips of OpenSARShip (Huang et al. 2018)."""

import argparse
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
import rasterio
from lxml import etree
from tabulate import tabulate

from kcpnet import Detector
from kcpnet.ais.accuracy import Comparison, tabulate_accuracy
from kcpnet.structures.rotated_boxes import compute_angle_difference

_GSD_METERS = 10.0
_AIS_HEADING_UNAVAILABLE = 511
_MIN_MATCH_RADIUS_PIXELS = 5
_POLARIZATIONS = ("VH", "VV")  # The bands of a chip. One with a single band has VV.


class AisShip(NamedTuple):
    """A ship of OpenSARShip.

    Attributes:
        chip_path: a TIFF file of the product's digital numbers, centered on the ship.
        length: in meters, or 0 if AIS does not report it.
        beam: in meters, or NaN if AIS does not report it.
        angle: the heading as the angle of a rotated box in the chip, in degrees, or NaN if AIS does not report it.
    """

    chip_path: Path
    length: float
    beam: float
    angle: float


def iter_ships(scene_directory: Path) -> Iterator[AisShip]:
    """Yield the ships that the Ship.xml file of an OpenSARShip scene lists."""
    parser = etree.XMLParser(recover=True)  # Some ship names contain bytes that are invalid in XML.
    for element in etree.parse(scene_directory / "Ship.xml", parser).iterfind("ship"):
        fields = {child.tag: child.text for child in element.iter()}
        chip_path = next(scene_directory.glob(f"Patch/*_x{fields['Center_x']}_y{fields['Center_y']}.tif"))
        # A product is a mirror image of the map, so a direction from north and the same direction from the top of the
        # image have a constant sum.
        direction_sum = float(fields["North_Direction"]) + float(fields["Chip_Direction"])
        heading = float(fields["True_Head"])
        angle = np.nan if heading == _AIS_HEADING_UNAVAILABLE else 90 - (direction_sum - heading)
        yield AisShip(chip_path, float(fields["Length"]), float(fields["Width"]) or np.nan, angle)


def convert_to_geotiff(chip_path: Path, output_path: Path, polarization: str | None) -> bool:
    """Write a chip, or one polarization of it, like a subset that a user exports. Return whether it has any band."""
    with rasterio.open(chip_path) as source:
        digital_numbers = source.read().round().astype(np.uint16)
    names = _POLARIZATIONS[-len(digital_numbers) :]
    if not (indices := [index for index, name in enumerate(names) if polarization in (None, name)]):
        return False
    digital_numbers = digital_numbers[indices]
    band_count, height, width = digital_numbers.shape
    transform = rasterio.Affine(_GSD_METERS, 0, 500000, 0, -_GSD_METERS, 0)
    with rasterio.open(output_path, "w", "GTiff", width, height, band_count, "EPSG:32631", transform, "uint16") as file:
        file.write(digital_numbers)
        file.descriptions = [names[index] for index in indices]
    return True


def compare_ship(ship: AisShip, rotated_boxes: np.ndarray, chip_size: int) -> Comparison:
    """Compare a ship with the highest-scoring detection at the center of its chip.

    Args:
        ship: the ground truth.
        rotated_boxes: the (N, 5) detections in the chip, in order of decreasing score.
        chip_size: the chip's width and height, in pixels.
    """
    match_radius = max(ship.length / _GSD_METERS / 2, _MIN_MATCH_RADIUS_PIXELS)
    matches = rotated_boxes[np.linalg.norm(rotated_boxes[:, :2] - chip_size / 2, axis=1) < match_radius]
    if not len(matches):
        return Comparison(ship.length)
    _, _, length, beam, angle = matches[0]
    ratios = length * _GSD_METERS / ship.length, beam * _GSD_METERS / ship.beam
    return Comparison(ship.length, True, *ratios, float(compute_angle_difference(angle, ship.angle)))


def main() -> None:
    """Print the accuracy table of `kcpnet detect --ais` in Markdown."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenes", type=Path, nargs="+", help="directories that contain Ship.xml and Patch/")
    parser.add_argument("--weights", default="sentinel1", help="a model file or name (default: %(default)s)")
    parser.add_argument("--score-threshold", type=float, help="the minimum score (default: the model's)")
    parser.add_argument("--bands", choices=_POLARIZATIONS, help="use only this band, and skip the chips without it")
    parser.add_argument("--min-length", type=float, default=50, help="in meters, by AIS (default: %(default)s)")
    args = parser.parse_args()
    ships = [
        ship for directory in args.scenes for ship in iter_ships(directory) if ship.length >= max(args.min_length, 1)
    ]
    detector = Detector(args.weights, score_threshold=args.score_threshold)
    with TemporaryDirectory() as directory:
        paths = {ship: Path(directory, f"{index}.tif") for index, ship in enumerate(ships)}
        paths = {ship: path for ship, path in paths.items() if convert_to_geotiff(ship.chip_path, path, args.bands)}
        comparisons = [
            compare_ship(ship, instances.pred_hulls.tensor.numpy(), instances.image_size[0])
            for ship, instances in zip(paths, detector.each(list(paths.values())), strict=True)
        ]
    print(tabulate([row for row in tabulate_accuracy(comparisons).rows if row["vessel_count"]], "keys", "pipe"))


if __name__ == "__main__":
    main()
