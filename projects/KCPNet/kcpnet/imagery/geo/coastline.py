"""The global shoreline of seas and lakes, which is decoded tile by tile on demand.

The data is GSHHG (Wessel and Smith 1996, LGPL 3 or later), simplified by tools/build_coastline.py. Each tile holds
closed rings that are clipped to it. A point is on land if it is inside an odd number of them.
"""

import zlib
from collections.abc import Sequence
from functools import cache, lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from .local_frame import EARTH_RADIUS_METERS, lonlat_to_geocentric

COASTLINE_PATH = Path(__file__).with_name("coastline.npz")
UNITS_PER_DEGREE = 1000  # The grid of the vertices has a spacing of at most 111 m.
TILE_UNITS = 2 * UNITS_PER_DEGREE
GRID_SHAPE = (90, 180)  # Rows from 90° S and columns from 180° W.

_ORIGIN = np.array([-180, -90])
_TILE_RADIUS_METERS = 158_000.0  # From the center to a corner, at the equator.
_EARTH_DIAMETER_METERS = 2 * EARTH_RADIUS_METERS
_CACHED_TILE_COUNT = 128


class _Index(NamedTuple):
    data: np.ndarray  # The encoded tiles, concatenated.
    offsets: np.ndarray  # Of each tile in `data`, and of the end.
    shore_tiles: np.ndarray  # The (T,) indices of the tiles that have a shore.
    shore_tile_centers: np.ndarray  # (T, 3) geocentric meters.


def is_on_land(lonlat: np.ndarray) -> np.ndarray:
    """Return whether each of (N, 2) WGS84 positions is on land. A position that is not finite is not."""
    result = np.zeros(len(lonlat), bool)
    for index in np.flatnonzero(np.isfinite(lonlat).all(axis=1)):
        longitude, latitude = lonlat[index] - _ORIGIN
        column, x = divmod(longitude * UNITS_PER_DEGREE, TILE_UNITS)
        row, y = divmod(min(max(latitude, 0), 180 - 1e-9) * UNITS_PER_DEGREE, TILE_UNITS)
        edges = _load_edges(int(row) * GRID_SHAPE[1] + int(column) % GRID_SHAPE[1])
        x0, y0, x1, y1 = edges[:, (edges[1] > y) != (edges[3] > y)]
        result[index] = np.count_nonzero(x0 + (y - y0) / (y1 - y0) * (x1 - x0) > x) % 2
    return result


def compute_shore_distances(lonlat: np.ndarray) -> np.ndarray:
    """Return the (N,) distances in meters from (N, 2) WGS84 positions to the nearest shore, negative on land.

    The distance of a position that is not finite is NaN.
    """
    chords = np.array([_compute_shore_chord(point) for point in lonlat_to_geocentric(lonlat)])
    return np.where(is_on_land(lonlat), -1, 1) * _EARTH_DIAMETER_METERS * np.arcsin(chords / _EARTH_DIAMETER_METERS)


def encode_tile(rings: Sequence[np.ndarray]) -> tuple[bytes, bool]:
    """Return the encoding of closed (K, 2) rings in a tile's units, and whether they include a shore.

    It is the ring count, the ring sizes and the differences between vertices, as int16 whose sign is moved to the
    lowest bit. The low bytes precede the high bytes, which compresses better.
    """
    if not rings:
        return b"", False
    differences = np.diff(np.vstack(rings), axis=0, prepend=0)
    values = np.concatenate([[len(rings)], list(map(len, rings)), differences.ravel()]).astype(np.int32)
    codes = (values << 1) ^ (values >> 31)
    if codes.max() > np.iinfo(np.uint16).max:
        raise ValueError(f"a ring has {values.max()} vertices, which exceeds int16")
    blob = zlib.compress(codes.astype("<u2").view(np.uint8).reshape(-1, 2).T.tobytes(), 9)
    return blob, bool(_select_shore_edges(_decode_tile(blob)).size)


def _decode_tile(blob: bytes) -> np.ndarray:
    """Return the (4, E) x0, y0, x1 and y1 of the edges of an encoded tile."""
    if not blob:
        return np.empty((4, 0), np.int32)
    low, high = np.frombuffer(zlib.decompress(blob), np.uint8).reshape(2, -1).astype(np.int32)
    codes = high << 8 | low
    values = (codes >> 1) ^ -(codes & 1)
    ring_sizes, differences = np.split(values[1:], [values[0]])
    vertices = differences.reshape(-1, 2).cumsum(axis=0, dtype=np.int32).T
    return np.delete(np.vstack([vertices[:, :-1], vertices[:, 1:]]), ring_sizes.cumsum()[:-1] - 1, axis=1)


def _select_shore_edges(edges: np.ndarray) -> np.ndarray:
    """Drop those of (4, E) edges that clipping has added along the tile's border."""
    return edges[:, ~((edges[:2] == edges[2:]) & (edges[:2] % TILE_UNITS == 0)).any(axis=0)]


def _to_geocentric(tile_indices: np.ndarray | int, points: np.ndarray) -> np.ndarray:
    """Convert (N, 2) points in the units of their tiles to (N, 3) geocentric meters."""
    rows, columns = np.divmod(tile_indices, GRID_SHAPE[1])
    return lonlat_to_geocentric((np.column_stack([columns, rows]) * TILE_UNITS + points) / UNITS_PER_DEGREE + _ORIGIN)


@cache
def _load_index() -> _Index:
    with np.load(COASTLINE_PATH) as file:
        shore_tiles = np.flatnonzero(file["has_shore"])
        centers = _to_geocentric(shore_tiles, np.full((1, 2), TILE_UNITS / 2))
        return _Index(file["data"], file["offsets"], shore_tiles, centers)


@lru_cache(_CACHED_TILE_COUNT)
def _load_edges(tile_index: int) -> np.ndarray:
    data, offsets, *_ = _load_index()
    return np.ascontiguousarray(_decode_tile(data[offsets[tile_index] : offsets[tile_index + 1]].tobytes()))


@lru_cache(_CACHED_TILE_COUNT)
def _load_shore(tile_index: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the (S, 3) geocentric starts, (S, 3) unit directions and (S,) lengths of a tile's shore segments."""
    edges = _select_shore_edges(_load_edges(tile_index))
    starts = _to_geocentric(tile_index, edges[:2].T)
    vectors = _to_geocentric(tile_index, edges[2:].T) - starts
    lengths = np.linalg.norm(vectors, axis=1)
    return starts, vectors / np.maximum(lengths, 1e-9)[:, None], lengths


def _compute_shore_chord(point: np.ndarray) -> float:
    """Return the straight-line distance from a geocentric (3,) point to the shore, searching the nearest tiles."""
    if not np.isfinite(point).all():
        return np.nan
    index = _load_index()
    offsets = index.shore_tile_centers - point
    lower_bounds = np.sqrt(np.einsum("ij,ij->i", offsets, offsets)) - _TILE_RADIUS_METERS
    chord = np.inf
    while lower_bounds[nearest := lower_bounds.argmin()] < chord:
        lower_bounds[nearest] = np.inf
        starts, directions, lengths = _load_shore(int(index.shore_tiles[nearest]))
        offsets = point - starts
        along = np.einsum("ij,ij->i", offsets, directions)
        clipped = along.clip(0, lengths)
        squares = np.einsum("ij,ij->i", offsets, offsets) - clipped * (2 * along - clipped)
        chord = min(chord, max(squares.min(), 0) ** 0.5)
    return chord
