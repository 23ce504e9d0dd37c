"""What `kcpnet detect` and `kcpnet report` print about a run."""

from collections import Counter

from ..results.run import Run
from ..results.schema import SceneStatus, is_counted_ship

_STATUS_DESCRIPTIONS = {
    SceneStatus.CLOUDY: "cloudy",
    SceneStatus.NODATA: "without data",
    SceneStatus.OUTSIDE: "outside the AOI or the water mask",
    SceneStatus.EXCLUDED: "excluded by --max-cloud and not searched",
    SceneStatus.FAILED: "failed",
    SceneStatus.PENDING: "not searched yet",
}


def print_run_summary(run: Run) -> None:
    """Print the totals, the scenes whose count says little about the sea, and the files to open."""
    records = [record for scene in run.scenes for record in scene.detections]
    result_count = sum(scene.has_result for scene in run.scenes)
    print(f"{len(records)} detections in {result_count} images, written to {run.directory}")
    if (ship_count := sum(map(is_counted_ship, records))) < len(records):
        duplicate_count = sum("duplicate_of" in record for record in records)
        print(
            f"{ship_count} are ships, {duplicate_count} are duplicates from overlapping scenes, "
            f"and {len(records) - ship_count - duplicate_count} are fixed infrastructure"
        )
    status_counts = Counter(scene.status for scene in run.scenes)
    if counts := [f"{status_counts[key]} {text}" for key, text in _STATUS_DESCRIPTIONS.items() if status_counts[key]]:
        print(f"Of {len(run.scenes)} inputs: {', '.join(counts)}; see {run.paths['.scenes.csv']}")
    for line in run.summary:
        print(line)
    if "undetected" in run.tables:
        print(f"The undetected AIS vessels are in {run.paths['.undetected.csv']}")
    if zone_paths := [str(path) for suffix, path in run.paths.items() if suffix.startswith(".zones.")]:
        print(f"The ships per zone and date are in {' and '.join(zone_paths)}")
    if result_count and any(scene.footprint for scene in run.scenes):
        print(f"The layers for a GIS are in {run.paths['.gpkg']}")
    if exported_paths := [str(run.paths[suffix]) for suffix in (".kmz", ".ships.geojson") if suffix in run.paths]:
        print(f"The ships are exported to {' and '.join(exported_paths)}")
    if result_count:
        print(f"All are listed in {run.paths['.csv']}, and shown in {run.paths['.html']}")
