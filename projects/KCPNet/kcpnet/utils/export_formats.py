"""The names that a run's exports share with their readers. `kcpnet --help` imports this, so it avoids NumPy."""

from collections.abc import Sequence

from ..errors import ConfigError

DATASET_FORMATS = ("coco", "yolo", "yolo-obb", "dota")  # Each is written to the directory RUN.FORMAT.
EXPORT_FORMATS = ("kmz", "geojson", *DATASET_FORMATS)

SHIPS_LAYER = "ships"
SEARCHED_AREAS_LAYER = "searched_areas"
RUN_GEOJSON_MARKER = "kcpnet --export geojson"  # The `generator` of a file that has the ships of a whole run.


def parse_export_formats(formats: str | Sequence[str]) -> list[str]:
    """Return the distinct `EXPORT_FORMATS` in one or more comma-separated strings, or raise ConfigError."""
    text = formats if isinstance(formats, str) else ",".join(formats)
    names = list(dict.fromkeys(text.lower().replace(",", " ").split()))
    if unknown_names := [name for name in names if name not in EXPORT_FORMATS]:
        raise ConfigError(f"--export takes {', '.join(EXPORT_FORMATS)}, not {unknown_names[0]!r}")
    return names
