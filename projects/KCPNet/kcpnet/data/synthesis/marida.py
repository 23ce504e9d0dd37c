"""The splits of MARIDA. Whole MGRS tiles are held out, so that no location is in two splits."""

import json
from pathlib import Path

import rasterio
import shapely
from rasterio.warp import transform_bounds

_HELD_OUT_TILES = {
    "val": ("18QWF", "18QYF", "18QYG", "19QDA", "50LLR"),
    "test": ("16PEC", "16QED", "48PZC", "51PTS"),
}


def get_tile_name(path: Path) -> str:
    """Return the MGRS tile of a patch that is named like S2_1-12-19_48MYU_3.tif."""
    return path.stem.split("_")[2]


def list_patches(root: Path) -> dict[str, list[Path]]:
    """Return the patch files of "train", "val" and "test".

    Adjacent tiles overlap, so a patch that intersects a held-out patch is omitted from "train".
    """
    paths = [path.with_stem(path.stem.removesuffix("_cl")) for path in sorted(root.rglob("*_cl.tif"))]
    splits = {
        split: [path for path in paths if get_tile_name(path) in tiles] for split, tiles in _HELD_OUT_TILES.items()
    }
    held_out = shapely.union_all([_read_footprint(path) for split_paths in splits.values() for path in split_paths])
    return {"train": [path for path in paths if not held_out.intersects(_read_footprint(path))], **splits}


def read_unlabeled_ships(path: Path | None) -> dict[str, list[list[int]]]:
    """Read a JSON object that maps patch names to the (x, y) of unlabeled ships, and key it by file stem."""
    positions = json.loads(path.read_bytes()) if path else {}
    return {f"S2_{name.removeprefix('S2_')}": points for name, points in positions.items()}


def _read_footprint(path: Path) -> shapely.Polygon:
    with rasterio.open(path) as file:
        return shapely.box(*transform_bounds(file.crs, "EPSG:4326", *file.bounds))
