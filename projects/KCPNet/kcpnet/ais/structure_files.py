"""Reading the positions of fixed structures."""

import csv
import io
import re
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import shapely

from ..errors import ImageryError, wrap_errors
from ..imagery.geo.vector_files import read_polygons
from . import files
from .columns import match_columns


def read_structures(path: Path) -> np.ndarray:
    """Return the WGS84 points and polygons of a file of `read_polygons`, or the points of a CSV file.

    A file that is not a Shapefile may be compressed.

    Raises:
        ImageryError: if the file is unreadable or has none.
    """
    with wrap_errors(f"{path} is not a readable file of structures", ImageryError), path.open("rb") as file:
        stream = files.decompress(file)
        head = stream.read(files.HEAD_BYTES)
        first_line = head.decode(files.detect_encoding(head), "replace").lstrip().partition("\n")[0]
        if re.match(r"[^{<\0]+$", first_line):
            return _parse_csv(path, head + stream.read())
        if stream is file:
            return read_polygons(path, with_points=True).load_wgs84_geometries()
        with TemporaryDirectory() as directory:
            (copy_path := Path(directory, path.stem)).write_bytes(head + stream.read())
            return read_polygons(copy_path, with_points=True).load_wgs84_geometries()


def _parse_csv(path: Path, content: bytes) -> np.ndarray:
    header, delimiter = files.parse_header(content[: files.HEAD_BYTES])
    indices = match_columns(header, {})
    if indices.get("longitude") is None or indices.get("latitude") in (None, indices["longitude"]):
        raise ImageryError(f"{path} is neither a vector file nor a CSV file with the columns longitude and latitude")
    text = io.StringIO(content.decode(files.detect_encoding(content), "replace"), newline="")
    rows = [row for row in csv.reader(text, delimiter=delimiter) if any(row)][1:]
    lonlat = np.array(
        [[float(row[indices[key]].replace(",", ".")) for key in ("longitude", "latitude")] for row in rows]
    )
    if not (rows and (np.abs(lonlat) <= [360, 90]).all()):
        raise ImageryError(f"{path} must have at least one row, and longitudes and latitudes in degrees")
    return shapely.points(lonlat)
