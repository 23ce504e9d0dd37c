"""Measure how `kcpnet detect` scales with the number of scenes, and how long a rerun and `kcpnet report` take.

The scenes are GeoTIFFs with two ships each: 100 adjacent tiles for each date.

With --cluster, it compares a Dask cluster of one single-threaded worker with one of two instead.

Usage: python tools/survey_benchmark.py [--scenes 1000 10000]
       python tools/survey_benchmark.py --cluster [--scenes 40] [--scene-size 2048]
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from datetime import date, timedelta
from pathlib import Path

import cv2
import numpy as np
import rasterio
from tabulate import tabulate

GSD_METERS = 15
TILES_PER_SIDE = 10
MIN_SPEEDUP = 1.8  # Of two workers over one.


def write_scenes(directory: Path, scene_count: int, scene_size: int) -> None:
    """Write `scene_count` scenes of `scene_size` pixels per side, whose names give their acquisition times."""
    directory.mkdir()
    rng = np.random.default_rng(0)
    for index in range(scene_count):
        day, tile = divmod(index, TILES_PER_SIDE**2)
        pixels = rng.normal(20, 0.6, (scene_size, scene_size)).round().astype(np.uint8)
        for x in (scene_size // 4, 3 * scene_size // 4):
            center = x, int(rng.integers(20, scene_size - 20))
            cv2.ellipse(pixels, center, (9, 2), int(rng.integers(180)), 0, 360, (180,), -1)
        north, east = np.multiply(divmod(tile, TILES_PER_SIDE), scene_size * GSD_METERS)
        transform = rasterio.Affine(GSD_METERS, 0, 500_000 + east, 0, -GSD_METERS, 4_000_000 + north)
        path = directory / f"{date(2024, 1, 1) + timedelta(day):%Y%m%d}T100000_{tile:02}.tif"
        with rasterio.open(path, "w", "GTiff", scene_size, scene_size, 1, "EPSG:32631", transform, "uint8") as file:
            file.write(cv2.GaussianBlur(pixels, (0, 0), 0.9), 1)


def measure_command(arguments: list[str]) -> tuple[float, float, float]:
    """Run `kcpnet` in a new process, and return its wall and CPU time in seconds and its peak memory in MB."""
    start_time = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", "kcpnet", *arguments], stdout=subprocess.DEVNULL)
    _, exit_status, usage = os.wait4(process.pid, 0)
    if exit_status:
        raise SystemExit(f"kcpnet {' '.join(arguments)} failed")
    return time.perf_counter() - start_time, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def compare_worker_counts(scene_count: int, scene_size: int) -> None:
    """Print the throughput of whole commands on one and on two workers, and exit with an error below `MIN_SPEEDUP`."""
    from distributed import LocalCluster  # noqa: PLC0415 - Dask is optional.

    rows = []
    with tempfile.TemporaryDirectory() as directory:
        write_scenes(Path(directory, "scenes"), scene_count, scene_size)
        write_scenes(Path(directory, "warm-up"), 6, 200)
        for worker_count in (1, 2):
            with LocalCluster(
                n_workers=worker_count,
                threads_per_worker=1,
                host="127.0.0.1",
                dashboard_address=None,
                scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
            ) as cluster:
                options = ["--weights", "infrared", "--device", "cpu", "--scheduler", cluster.scheduler_address]
                for name in ("warm-up", "scenes"):  # The workers import KCPNet in the first command.
                    arguments = ["detect", f"{directory}/{name}", "--out", f"{directory}/{name}-{worker_count}"]
                    wall_seconds, cpu_seconds, _ = measure_command(arguments + options)
            rows.append([worker_count, wall_seconds, cpu_seconds, scene_count / wall_seconds])
    print(tabulate(rows, ["workers", "wall s", "client CPU s", "scenes per s"], "github", floatfmt=".2f"))
    speedup = rows[1][-1] / rows[0][-1]
    print(f"{scene_count} scenes of {scene_size} px on {os.cpu_count()} cores: the speedup is {speedup:.2f}")
    if speedup < MIN_SPEEDUP:
        raise SystemExit(f"the speedup is below {MIN_SPEEDUP}")


def compare_scene_counts(scene_counts: list[int], scene_size: int) -> None:
    """Print one row for each scene count and command."""
    rows = []
    for scene_count in scene_counts:
        with tempfile.TemporaryDirectory() as directory:
            write_scenes(Path(directory, "scenes"), scene_count, scene_size)
            detect = ["detect", f"{directory}/scenes", "--weights", "infrared", "--out", f"{directory}/out"]
            for name, arguments in {"first run": detect, "rerun": detect, "report": ["report", detect[-1]]}.items():
                wall_seconds, cpu_seconds, peak_mb = measure_command(arguments)
                rows.append([scene_count, name, wall_seconds, cpu_seconds, 1000 * wall_seconds / scene_count, peak_mb])
    print(tabulate(rows, ["scenes", "command", "wall s", "CPU s", "ms per scene", "peak MB"], "github", floatfmt=".1f"))


def main() -> None:
    """Run the comparison that the arguments select."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cluster", action="store_true", help="compare one Dask worker with two")
    parser.add_argument("--scenes", type=int, nargs="+", help="the scene counts")
    parser.add_argument("--scene-size", type=int, help="the side of a scene, in pixels")
    args = parser.parse_args()
    if args.cluster:
        for scene_count in args.scenes or [40]:
            compare_worker_counts(scene_count, args.scene_size or 2048)
    else:
        compare_scene_counts(args.scenes or [1000, 10_000], args.scene_size or 200)


if __name__ == "__main__":
    main()
