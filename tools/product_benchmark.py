"""Time reading and `kcpnet detect` on a full-size Sentinel product built from real metadata and a tiled real image."""

import argparse
import os
import shutil
import subprocess
import sys
import time
import zipfile
from itertools import product
from pathlib import Path

import cv2
import numpy as np
import rasterio
from lxml import etree

from kcpnet.imagery.images import open_scene
from kcpnet.imagery.scene import compute_overlapping_spans
from kcpnet.imagery.sensors.sentinel2 import Sentinel2
from kcpnet.structures import Window

_WINDOW_SIZE = 4096
_WINDOW_OVERLAP = 256
_SENTINEL2_TILE_METERS = 109_800


def tile_image(image: np.ndarray, height: int, width: int) -> np.ndarray:
    """Extend an (H, W) image to `height` × `width` by mirroring, which leaves no seams that resemble ships."""
    return np.pad(image, ((0, height - image.shape[0]), (0, width - image.shape[1])), mode="symmetric")


def write_sentinel2_bands(root: Path, sample_path: Path) -> None:
    """Write the default bands of the product at `root` as ESA does: lossless JPEG 2000 in 1,024 px tiles."""
    metadata = etree.parse(next(root.glob("MTD_MSIL*.xml")))
    tile_metadata = etree.parse(next(root.rglob("MTD_TL.xml")))
    offset = -int(metadata.findtext(".//BOA_ADD_OFFSET") or metadata.findtext(".//RADIO_ADD_OFFSET") or 0)
    left, top = (float(tile_metadata.findtext(f".//{key}")) for key in ("ULX", "ULY"))
    for band in Sentinel2.default_bands:
        with rasterio.open(sample_path) as file:
            values = tile_image(file.read(file.descriptions.index(band) + 1), 10_980, 10_980)
        gsd = 20 if band == "B11" else 10
        size = _SENTINEL2_TILE_METERS // gsd
        values = cv2.resize(values, (size, size), interpolation=cv2.INTER_AREA) + offset
        # The sample may be quantized more coarsely than a real product, and would then decode unrealistically fast.
        values += np.random.default_rng(0).integers(0, 8, values.shape, dtype=np.uint16)
        path = root / next(f"{name.text}.jp2" for name in metadata.iter("IMAGE_FILE") if f"_{band}" in name.text)
        path.parent.mkdir(parents=True, exist_ok=True)
        grid = {
            "crs": tile_metadata.findtext(".//HORIZONTAL_CS_CODE"),
            "transform": rasterio.Affine(gsd, 0, left, 0, -gsd, top),
        }
        encoding = {"reversible": True, "quality": 100, "blockxsize": 1024, "blockysize": 1024}
        with rasterio.open(path, "w", "JP2OpenJPEG", size, size, 1, dtype="uint16", **grid, **encoding) as file:
            file.write(values, 1)


def write_sentinel1_bands(root: Path, sample_path: Path) -> None:
    """Write the measurements of the product at `root` as uncompressed TIFFs with one row per strip."""
    with rasterio.open(sample_path) as file:
        image = file.read(1)
    for annotation in root.glob("annotation/*.xml"):
        width, height = (int(etree.parse(annotation).findtext(f".//numberOf{key}")) for key in ("Samples", "Lines"))
        path = root / "measurement" / f"{annotation.stem}.tiff"
        path.unlink(missing_ok=True)
        with rasterio.open(path, "w", "GTiff", width, height, 1, dtype="uint16", blockysize=1) as file:
            file.write(tile_image(image, height, width), 1)


def build_product(metadata_directory: Path, sample_path: Path, root: Path) -> None:
    """Copy a SAFE directory to `root`, and generate its band files from the image at `sample_path`."""
    shutil.copytree(metadata_directory, root, copy_function=shutil.copyfile)
    if any(root.glob("MTD_MSIL*.xml")):
        write_sentinel2_bands(root, sample_path)
    else:
        write_sentinel1_bands(root, sample_path)


def zip_product(root: Path) -> Path:
    """Return the path of a compressed archive of `root`, creating it if necessary."""
    path = root.with_suffix(".zip")
    if not path.exists():
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
            for file in root.rglob("*"):
                archive.write(file, file.relative_to(root.parent))
    return path


def read_all_windows(path: Path) -> None:
    """Read the whole scene in overlapping windows."""
    with open_scene(path) as scene:
        spans = (compute_overlapping_spans(size, _WINDOW_SIZE, _WINDOW_OVERLAP) for size in (scene.height, scene.width))
        for (y, height), (x, width) in product(*spans):
            scene.read(Window(x, y, width, height))
        print(f"{scene.width}×{scene.height} px of {scene.sensor}")


def measure_process(label: str, *arguments: str | Path) -> None:
    """Run Python with `arguments`, and print its wall time, CPU time and peak memory after `label`."""
    start_time = time.perf_counter()
    with subprocess.Popen([sys.executable, *arguments]) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{label} failed")
    wall_seconds, cpu_seconds = time.perf_counter() - start_time, usage.ru_utime + usage.ru_stime
    peak_gigabytes = usage.ru_maxrss * 1024 / 1e9
    print(f"{label}: {wall_seconds:.1f} s, {cpu_seconds:.1f} s of CPU, {peak_gigabytes:.2f} GB", flush=True)


def main() -> None:
    """Run the benchmark."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("metadata", type=Path, help="a .SAFE directory, which needs no band files")
    parser.add_argument("sample", type=Path, help="a GeoTIFF with Sentinel-2 band names or Sentinel-1 digital numbers")
    parser.add_argument("--out", type=Path, default=Path("out/products"), help="caches the product between runs")
    parser.add_argument("--zip", action="store_true", help="read the product from a compressed archive")
    parser.add_argument("--weights", help="the model to use instead of the sensor's default")
    parser.add_argument("--step", choices=["build", "read"], help="run only this step, in the current process")
    args = parser.parse_args()
    root = args.out / args.metadata.name
    if args.step == "build":
        build_product(args.metadata, args.sample, root)
        return
    # A child process inherits its parent's peak memory, so the product is built in a subprocess too.
    if not root.exists():
        subprocess.run([sys.executable, *sys.argv, "--step", "build"], check=True)
    path = zip_product(root) if args.zip else root
    if args.step == "read":
        read_all_windows(path)
        return
    measure_process("read only", *sys.argv, "--step", "read")
    weights = ["--weights", args.weights] if args.weights else []
    measure_process("kcpnet detect", "-m", "kcpnet", "detect", path, "--out", args.out / "detections", *weights)


if __name__ == "__main__":
    main()
