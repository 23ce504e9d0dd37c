"""Convert public Sentinel-2 data to scenes for `kcpnet detect` and count_hits.py.

The output directory gets bands/NAME.tif and true_color/NAME_TCI.tif, each with its ships in a GeoJSON sidecar file, and
surfaces/NAME.png, which holds the index of each pixel's surface type.
"""

import argparse
import json
import re
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import pycocotools.mask
import rasterio
from rasterio.warp import transform_geom

from kcpnet.data.synthesis import marida, optical_sources
from kcpnet.data.synthesis.optical_rendering import render_tci
from kcpnet.data.synthesis.optical_sources import BANDS, GSD_METERS, to_reflectance
from kcpnet.imagery.sensors.sentinel2 import Sentinel2
from kcpnet.structures.rotated_boxes import rotated_boxes_to_corners

_QUANTIFICATION_VALUE = 10_000
# The land chips have lost their locations, so their mosaics are placed in Hungary, 400 km from the sea.
_LAND_GRID = {"crs": "EPSG:32634", "transform": rasterio.Affine(GSD_METERS, 0, 450_000, 0, -GSD_METERS, 5_230_000)}


def _write_raster(path: Path, image: np.ndarray, grid: dict[str, Any], polygons: np.ndarray, bands: list[str]) -> None:
    """Write an (H, W, C) image with named `bands`, if any, and (N, 4, 2) `polygons` in pixels as its sidecar file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    height, width, count = image.shape
    with rasterio.open(path, "w", "GTiff", width, height, count, dtype=image.dtype, **grid) as file:
        file.write(image.transpose(2, 0, 1))
        if bands:
            file.descriptions, file.scales = bands, [1 / _QUANTIFICATION_VALUE] * count
    rings = [[grid["transform"] * tuple(point) for point in [*polygon, polygon[0]]] for polygon in polygons]
    geometries = [
        transform_geom(grid["crs"], "EPSG:4326", {"type": "Polygon", "coordinates": [ring]}) for ring in rings
    ]
    features = [{"type": "Feature", "geometry": geometry, "properties": {"class": "ship"}} for geometry in geometries]
    if features:
        path.with_suffix(".geojson").write_text(json.dumps({"type": "FeatureCollection", "features": features}))


def write_scene(
    directory: Path, name: str, reflectance: np.ndarray, grid: dict[str, Any], polygons: np.ndarray
) -> None:
    """Write the files of one scene.

    Args:
        directory: the output directory.
        name: the scene's name.
        reflectance: (H, W, 5) in `BANDS`.
        grid: the "crs" and the "transform".
        polygons: (N, 4, 2), the corners of the ships in pixels.
    """
    digital_numbers = (reflectance * _QUANTIFICATION_VALUE).round().clip(1).astype(np.uint16)
    _write_raster(directory / "bands" / f"{name}.tif", digital_numbers, grid, polygons, list(BANDS))
    _write_raster(directory / "true_color" / f"{name}_TCI.tif", render_tci(reflectance), grid, polygons, [])
    (directory / "surfaces").mkdir(exist_ok=True)
    cv2.imwrite(str(directory / "surfaces" / f"{name}.png"), optical_sources.classify_surfaces(reflectance))


def convert_ports(args: argparse.Namespace) -> None:
    """Convert ports of sen2ships. Each label is the minimum-area rectangle of a published mask.

    The band with the nearest wavelength replaces one that a port's directory lacks.
    """
    for directory in args.ports:
        paths = {re.findall(r"B\d\d", path.name)[0]: path for path in directory.glob("*_(Raw).tiff")}
        wavelengths, bands = Sentinel2.band_positions, []
        for band in BANDS:
            _, path = min((abs(wavelengths[name] - wavelengths[band]), path) for name, path in paths.items())
            with rasterio.open(path) as file:
                bands.append(file.read([1])[0] / np.iinfo(np.uint16).max)
                grid = {"crs": file.crs, "transform": file.transform}
        polygons = []
        for annotation in json.loads(next(directory.rglob("*coco.json")).read_bytes())["annotations"]:
            segmentation = annotation["segmentation"]
            mask = pycocotools.mask.decode(pycocotools.mask.frPyObjects(segmentation, *segmentation["size"]))
            corners = np.argwhere(mask)[:, None, ::-1] + np.array([[0, 0], [0, 1], [1, 0], [1, 1]])
            polygons.append(cv2.boxPoints(cv2.minAreaRect(corners.reshape(-1, 2).astype(np.float32))))
        write_scene(args.out, directory.name, np.dstack(bands), grid, np.array(polygons, float))


def convert_marida(args: argparse.Namespace) -> None:
    """Convert the MARIDA patches of a split, except those with unlabeled ships."""
    unlabeled_ships = marida.read_unlabeled_ships(args.unlabeled_ships)
    for path in marida.list_patches(args.marida)[args.split]:
        if path.stem not in unlabeled_ships:
            sample = optical_sources.read_marida_patch(path)
            with rasterio.open(path) as file:
                grid = {"crs": file.crs, "transform": file.transform}
            polygons = rotated_boxes_to_corners(sample.rotated_boxes + optical_sources.LABEL_MARGIN)
            write_scene(args.out, path.stem, to_reflectance(sample.image), grid, polygons)


def convert_land(args: argparse.Namespace) -> None:
    """Convert the land chips of a split to mosaics."""
    paths = optical_sources.list_land_chips(args.chips)[args.split]
    for index, sample in enumerate(optical_sources.iter_chip_mosaics(paths)):
        write_scene(args.out, f"land_{index}", to_reflectance(sample.image), _LAND_GRID, np.empty((0, 4, 2)))


def main() -> None:
    """Parse the command line, and run the selected command."""
    parser = argparse.ArgumentParser(description=__doc__)
    subparsers = parser.add_subparsers(required=True)
    commands = {}
    for name, handler in (("ports", convert_ports), ("marida", convert_marida), ("land", convert_land)):
        commands[name] = subparsers.add_parser(name, help=handler.__doc__, description=handler.__doc__)
        commands[name].add_argument("--out", type=Path, required=True, help="the output directory")
        commands[name].set_defaults(handler=handler)
    commands["ports"].add_argument("ports", type=Path, nargs="+", help="port directories of sen2ships")
    commands["marida"].add_argument("marida", type=Path, help="the root directory of MARIDA")
    commands["marida"].add_argument("--unlabeled-ships", type=Path, help="a JSON file, as {patch: [[x, y]]}")
    commands["land"].add_argument("chips", type=Path, help="a directory of land chips, as .npy files")
    for name in ("marida", "land"):
        commands[name].add_argument("--split", choices=("val", "test"), required=True)
    args = parser.parse_args()
    args.handler(args)


if __name__ == "__main__":
    main()
