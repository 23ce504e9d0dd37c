"""Serialization of a run's layers as a GeoPackage."""

import os
import sqlite3
import tempfile
from contextlib import ExitStack, closing, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import shapely
from platformdirs import user_cache_path

from ..errors import OutputError, wrap_errors
from ..imagery.acquisition_time import parse_time
from ..utils.files import is_unmodified_output, write_output
from .layers import Layer
from .schema import Column
from .source_keys import compute_digest

_VERSION = "1.2"  # GDAL before 3.7, and so an older QGIS, warns about the default version.
_GDAL_OPTIONS = {
    "OGR_CURRENT_DATE": "2000-01-01T00:00:00.000Z",  # A constant makes the files of equal runs identical.
    "OGR_SQLITE_SYNCHRONOUS": "OFF",  # The file is temporary, and fsync would take most of the time.
}
_GDAL_UTC_FLAG = 100
_TIME_COLUMN = "time"
_SQLITE_SIDECAR_SUFFIXES = ("-wal", "-shm", "-journal")


def has_sqlite_sidecar(path: Path) -> bool:
    """Return whether a program such as QGIS has the database open, or has left edits that are not in `path` yet.

    SQLite would apply such a journal to a new file of the same name, and corrupt it.
    """
    return any(os.path.lexists(f"{path}{suffix}") for suffix in _SQLITE_SIDECAR_SUFFIXES)


@lru_cache(maxsize=1)  # Consecutive detections have the same time.
def _to_datetime64(text: str) -> np.datetime64 | None:
    time = parse_time(text)
    return np.datetime64(time.replace(tzinfo=None), "ms") if time else None


def _to_array(column: Column, values: list[Any]) -> np.ndarray:
    """Convert a column's values to the dtype that selects its field type. None becomes a placeholder."""
    if column.name == _TIME_COLUMN:
        return np.array([_to_datetime64(str(value)) if value else None for value in values], "datetime64[ms]")
    if column.dtype is str:  # A filename that is not UTF-8 has surrogates.
        return np.array(
            ["" if value is None else str(value).encode(errors="replace").decode() for value in values], object
        )
    return np.array([value or 0 for value in values], column.dtype)


def encode_geopackage(layers: dict[str, Layer]) -> bytes:
    """Return a GeoPackage with one WGS84 MultiPolygon table per layer. Unknown values and geometries are NULL."""
    if any(geometry is not None for layer in layers.values() for geometry in layer.geometries):
        return _encode_with_gdal(layers)
    # Importing pyogrio takes longer than detection in a small image, and rows without geometries need only SQL.
    with tempfile.TemporaryDirectory() as directory:
        (path := Path(directory) / "run.gpkg").write_bytes(_load_template(layers))
        with wrap_errors(f"cannot write {path}", OutputError), closing(sqlite3.connect(path)) as connection, connection:
            connection.execute("PRAGMA synchronous = OFF")
            for name, layer in layers.items():
                names = ", ".join(f'"{column.name}"' for column in layer.columns)
                connection.executemany(
                    f'INSERT INTO "{name}" ({names}) VALUES ({", ".join("?" * len(layer.columns))})',
                    zip(*(_to_sql_values(column, layer) for column in layer.columns), strict=True),
                )
        return path.read_bytes()


def _to_sql_values(column: Column, layer: Layer) -> list[Any]:
    """Return a column's values as GDAL stores them."""
    values = [row.get(column.name) for row in layer.rows]
    array = _to_array(column, values)
    if column.name == _TIME_COLUMN:
        array = np.where(np.isnat(array), np.array(None), np.datetime_as_string(array, timezone="UTC"))
    return [None if value is None else item for value, item in zip(values, array.tolist(), strict=True)]


def _load_template(layers: dict[str, Layer]) -> bytes:
    """Return a GeoPackage that has `layers` without their rows. GDAL writes it once, into the user's cache."""
    empty_layers = {name: Layer(layer.columns, [], []) for name, layer in layers.items()}
    path = user_cache_path("kcpnet") / "templates" / f"{compute_digest([_VERSION, empty_layers])}.gpkg"
    with suppress(OSError):  # Another process may be replacing it.
        if is_unmodified_output(path):
            return path.read_bytes()
    # The triggers of a spatial index call functions that only GDAL defines.
    content = _encode_with_gdal(empty_layers, SPATIAL_INDEX="NO")
    with suppress(OSError):  # The cache is optional.
        path.unlink(missing_ok=True)
        write_output(path, content)
    return content


def _encode_with_gdal(layers: dict[str, Layer], **layer_options: str) -> bytes:
    import pyogrio.raw  # noqa: PLC0415 - It loads a second GDAL, which Dask workers and other commands do not need.

    # GDAL cannot append a layer to a file in memory.
    with tempfile.TemporaryDirectory() as directory, ExitStack() as cleanup:
        cleanup.callback(
            pyogrio.set_gdal_config_options, {key: pyogrio.get_gdal_config_option(key) for key in _GDAL_OPTIONS}
        )
        pyogrio.set_gdal_config_options(_GDAL_OPTIONS)
        path = Path(directory) / "run.gpkg"
        for name, layer in layers.items():
            values = [[row.get(column.name) for row in layer.rows] for column in layer.columns]
            with wrap_errors(f"cannot write the GeoPackage layer {name} in {directory}", OutputError):
                pyogrio.raw.write(
                    str(path),
                    shapely.to_wkb(np.array(layer.geometries, object)),
                    list(map(_to_array, layer.columns, values)),
                    [column.name for column in layer.columns],
                    field_mask=[np.array([value is None for value in each], bool) for each in values],
                    layer=name,
                    driver="GPKG",
                    geometry_type="MultiPolygon",
                    crs="EPSG:4326",
                    dataset_options={"VERSION": _VERSION},
                    layer_options=layer_options,
                    gdal_tz_offsets={_TIME_COLUMN: np.full(len(layer.rows), _GDAL_UTC_FLAG)},
                )
        return path.read_bytes()
