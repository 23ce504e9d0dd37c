"""Measure the time and the peak memory of matching a scene with a day's file of Danish AIS.

The scene is as large as a Sentinel-1 product, and has a detection for each of the simulated vessels in it.
"""

import argparse
import multiprocessing
import resource
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import duckdb
import shapely

from kcpnet.ais import create_ais_stages
from kcpnet.results.run import Run, RunScene

_VESSEL_COUNT = 4000
_SCENE_BOX = (9.0, 55.0, 13.0, 56.6)
_SCENE_SECONDS = 5.5 * 3600
# Vessels drift northeast at 3 kn, in a grid that covers Danish waters.
_LONGITUDE_SQL = "round(7 + vessel % 80 * 0.1 + second * 1.76e-5, 6)"
_LATITUDE_SQL = "round(54 + vessel // 80 * 0.07 + second * 0.98e-5, 6)"


def write_day_file(path: Path, row_count: int) -> None:
    """Write a file with all 26 columns, in time order."""
    duckdb.execute("SET enable_progress_bar = false")
    duckdb.execute(f"""COPY (
        SELECT strftime(TIMESTAMP '2026-10-14' + to_seconds(second), '%d/%m/%Y %H:%M:%S') AS "# Timestamp",
            'Class A' AS "Type of mobile", 219000000 + vessel AS MMSI,
            {_LATITUDE_SQL} AS Latitude, {_LONGITUDE_SQL} AS Longitude,
            'Under way using engine' AS "Navigational status", 0.0 AS ROT, 3.0 AS SOG, 45.0 AS COG, 45 AS Heading,
            9000000 + vessel AS IMO, 'OXAB2' AS Callsign, 'SIMULATED SHIP ' || vessel AS Name, 'Cargo' AS "Ship type",
            NULL AS "Cargo type", 30 AS Width, 180 AS Length, 'GPS' AS "Type of position fixing device",
            9.5 AS Draught, 'DKSKA' AS Destination, '14/10/2026 20:00:00' AS ETA, 'AIS' AS "Data source type",
            150 AS A, 30 AS B, 15 AS C, 15 AS D
        FROM (SELECT range % {_VESSEL_COUNT} AS vessel, range * 86400 // {row_count} AS second FROM range({row_count}))
    ) TO '{path}'""")


def create_scene() -> RunScene:
    """Return the scene."""
    area = shapely.box(*_SCENE_BOX)
    positions = duckdb.execute(
        f"SELECT {_LONGITUDE_SQL}, {_LATITUDE_SQL} "
        f"FROM (SELECT range AS vessel, {_SCENE_SECONDS}::DOUBLE AS second FROM range({_VESSEL_COUNT}))"
    ).fetchall()
    records = [
        {"id": str(index), "longitude": longitude, "latitude": latitude, "length_m": 180.0, "heading_deg": 45.0}
        for index, (longitude, latitude) in enumerate(positions)
        if shapely.contains_xy(area, longitude, latitude)
    ]
    return RunScene("scene", {"image": "scene", "status": "ok", "time": "2026-10-14T05:30:00Z"}, records, area, area)


def main() -> None:
    """Print the measurements, and the run's summary."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=20_000_000, help="at 200 bytes each (default: %(default)s)")
    args = parser.parse_args()
    with TemporaryDirectory() as directory:
        path = Path(directory, "aisdk-2026-10-14.csv")
        # Another process writes the file, so that its memory is not counted.
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            pool.apply(write_day_file, (path, args.rows))
        run = Run("benchmark", Path(directory), [create_scene()])
        start_time, start_cpu_time = time.perf_counter(), time.process_time()
        for stage in create_ais_stages(path):
            stage(run)
        seconds, cpu_seconds = time.perf_counter() - start_time, time.process_time() - start_cpu_time
        print(f"{args.rows:,} rows, {path.stat().st_size / 1e9:.1f} GB: {seconds:.1f} s, {cpu_seconds:.1f} s of CPU")
    print(f"Peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:.0f} MiB", *run.summary, sep="\n")


if __name__ == "__main__":
    main()
