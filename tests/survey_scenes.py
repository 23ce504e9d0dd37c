"""Small georeferenced scenes for survey tests, and a network that detects their bright rectangles."""

import csv
import json

import cv2
import numpy as np
import shapely
from rasterio import warp
from rasterio.transform import from_origin
from rasters import write_raster

from kcpnet.inference.predictor import Predictor
from kcpnet.structures import Detections

CRS, GSD, EAST, NORTH = "EPSG:32633", 15, 500_000, 4_000_000
SIZE = 100
PIXEL_KM2 = (GSD / 0.9996) ** 2 / 1e6  # With UTM's scale factor on the central meridian.


def make_pixels(ships=((30, 30),)):
    pixels = np.random.default_rng(0).integers(20, 24, (SIZE, SIZE), np.uint8)
    for x, y in ships:
        pixels[y - 1 : y + 1, x - 6 : x + 6] = 250
    return pixels


def get_grid(left=0, gsd=GSD):
    return {"crs": CRS, "transform": from_origin(EAST + left * GSD, NORTH, gsd, gsd)}


def write_scene(path, ships=((30, 30),), left=0, **options):
    """Write a scene whose first column is at `left` on the common pixel grid."""
    return write_raster(path, make_pixels(ships), **get_grid(left), **options)


def to_lonlat_box(left, top, right, bottom):
    """Convert a box on the common pixel grid to a WGS84 polygon."""
    box = shapely.box(EAST + left * GSD, NORTH - bottom * GSD, EAST + right * GSD, NORTH - top * GSD)
    return shapely.geometry.shape(warp.transform_geom(CRS, "EPSG:4326", box))


def write_zones(path, boxes):
    features = [
        {"type": "Feature", "properties": {"Name": name}, "geometry": to_lonlat_box(*box).__geo_interface__}
        for name, box in boxes.items()
    ]
    path.write_text(json.dumps({"type": "FeatureCollection", "features": features}))
    return path


def read_table(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def stub_network(monkeypatch):
    """Replace the network, and return the list that receives the name of each scene that it searches."""
    searched_names = []

    def run(predictor, inferences):
        for inference in inferences:
            searched_names.append(inference.name)
            tiling = predictor._create_tiling(inference.scene)
            for tile_input in inference.read_tiles(tiling):
                is_bright = (tile_input.pixels.max(axis=2) > 200).view(np.uint8)
                x, y, width, height = cv2.connectedComponentsWithStats(is_bright)[2][1:, :4].T.astype(np.float32)
                boxes = np.column_stack([x, y, x + width, y + height])
                hulls = np.column_stack([x + width / 2, y + height / 2, width, height, 0 * x])
                detections = Detections(boxes, np.full(len(x), 0.99, np.float32), np.zeros(len(x), int), hulls)
                inference.add_tile_detections(tile_input, detections, tiling)
            yield inference

    monkeypatch.setattr(Predictor, "run", run)
    return searched_names
