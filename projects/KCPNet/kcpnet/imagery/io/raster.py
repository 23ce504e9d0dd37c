"""Reading TIFF and JPEG 2000 files through GDAL, which is prevented from following references to other files.

rasterio is imported inside functions because its import takes 0.1 s, which arrays, PNG and JPEG files do not need.
"""

import os
import re
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from contextvars import Context
from itertools import groupby, pairwise, product
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from ...errors import ImageryError
from ...structures import Window
from ..geo.georeference import WGS84, AffineGeoreference, GCPGeoreference, Georeference
from .orientation import (
    DEFAULT_ORIENTATION,
    TRANSPOSED_ORIENTATIONS,
    apply_orientation,
    read_tiff_orientation,
    to_stored_window,
)
from .range_reader import GDAL_FILE_NAME, RangeReader
from .storage import ArchivedFile, LocalFile, RemoteFile, ScratchDirectory, StoredFile, make_stored_file
from .tiff import find_truncated_tag

T = TypeVar("T")

# With an explicit driver, a file that is only named like a TIFF cannot direct GDAL to other files or hosts.
_GDAL_DRIVERS = {"tiff": "GTiff", "jpeg2000": "JP2OpenJPEG", "png": "PNG", "jpeg": "JPEG"}
_GDAL_OPTIONS = {
    # Holds the blocks under one row of tiles, so that none is decoded twice. GDAL's default is 5% of memory.
    "GDAL_CACHEMAX": 400 * 2**20,
}
_MAX_PAGE_COUNT = 512
_RPC_GRID_SIZE = 9  # Control points per side that approximate an RPC camera model.


class Raster:
    """An open raster file. Close it after use, or use it as a context manager.

    Bands are indexed from 1 across all pages. The orientation tag is applied unless the file is georeferenced.

    Args:
        file: a stored file, a path or a URL.

    Attributes:
        width: the width in pixels.
        height: the height in pixels.
        band_count: the number of bands.
        dtypes: each band's data type.
        descriptions: each band's description, or "".
        scales: each band's (gain, offset) from stored to physical values, or None.
        nodata: each band's nodata value, or None.
        tags: the file's metadata tags.
        band_tags: each band's metadata tags.
        palette: the uint8 (N, 3) color table of the first band, or None.
        has_alpha_tag: whether the last band is tagged as alpha.
        georeference: converts between pixel and map coordinates, or None.

    Raises:
        ImageryError: if the file is damaged or unsupported.
    """

    def __init__(self, file: StoredFile | Path | str) -> None:
        self.file = file if isinstance(file, StoredFile) else make_stored_file(file)
        self.name = str(self.file)
        self._has_sidecars = False
        self._seekable_file = self.file  # Replaced if seeking in it would download or decompress it again.
        self._range_reader: RangeReader | None = None
        # rasterio registers an opener in context variables, which another thread would not see.
        self._context = Context()
        self._lock = threading.Lock()  # Neither a GDAL dataset nor a context can be used by two threads at once.
        self._resources = ExitStack()
        self._finalize = weakref.finalize(self, self._context.run, self._resources.close)
        with ExitStack() as on_failure:
            on_failure.callback(self.close)
            file_format = self.file.detect_format()
            if file_format not in _GDAL_DRIVERS:
                reason = "it is neither TIFF nor JPEG 2000" if self.file.read_head() else "it is empty"
                raise ImageryError(f"{self.name}: not a readable image ({reason})")
            gdal_path = self._call_gdal(self._make_gdal_path)
            # A separate call, because the GDAL options depend on `_has_sidecars`.
            self._call_gdal(lambda: self._read_properties(self._open_pages(gdal_path, _GDAL_DRIVERS[file_format])))
            self._orientation = DEFAULT_ORIENTATION
            if file_format == "tiff":
                self._call_gdal(self._read_tiff_header)
            self.width, self.height = self._stored_size
            if self._orientation in TRANSPOSED_ORIENTATIONS:
                self.width, self.height = self.height, self.width
            on_failure.pop_all()

    def read(self, bands: Sequence[int], window: Window) -> np.ndarray:
        """Return the (C, H, W) stored values in `window` of the bands with the given 1-based indices."""
        spans = self._to_rasterio_window(window)
        parts = [
            self._call_gdal(_read_page, page, [index for _, index in page_bands], spans)
            for page, page_bands in groupby((self._bands[band - 1] for band in bands), key=lambda entry: entry[0])
        ]
        values = parts[0] if len(parts) == 1 else np.concatenate(parts)
        if self._is_inverted:
            values = ~values
        return apply_orientation(values.transpose(1, 2, 0), self._orientation).transpose(2, 0, 1)

    def read_mask(self, window: Window) -> np.ndarray | None:
        """Return the (H, W) per-dataset validity mask, or None if there is none. Alpha and nodata are not included."""
        if self._mask_page is None:
            return None
        page, spans = self._mask_page, self._to_rasterio_window(window)
        mask = self._call_gdal(lambda: page.read_masks(1, window=spans)) > 0
        return apply_orientation(mask, self._orientation)

    def close(self) -> None:
        """Close the file and delete any temporary copy."""
        with self._lock:
            self._finalize()

    def __enter__(self) -> "Raster":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _call_gdal(self, function: Callable[..., T], *arguments: Any) -> T:
        """Call a function that uses GDAL. The error of a range request takes precedence over its result or error."""
        try:
            with self._lock, self._use_gdal():
                return self._context.run(function, *arguments)
        finally:
            if self._range_reader and (error := self._range_reader.error):
                if isinstance(error, OSError):
                    raise ImageryError(f"{self.name}: cannot be read ({error})") from error
                raise error

    @contextmanager
    def _use_gdal(self) -> Iterator[None]:
        """Apply the GDAL options, and convert GDAL's errors to `ImageryError`."""
        import rasterio  # noqa: PLC0415
        from rasterio._err import CPLE_BaseError  # noqa: PLC0415

        readdir = "FALSE" if self._has_sidecars else "EMPTY_DIR"
        try:
            with rasterio.Env(
                GDAL_DISABLE_READDIR_ON_OPEN=readdir, GDAL_PAM_ENABLED=self._has_sidecars, **_GDAL_OPTIONS
            ):
                yield
        except (CPLE_BaseError, LookupError, MemoryError, OSError, rasterio.errors.RasterioError, ValueError) as error:
            raise ImageryError(f"{self.name}: not a readable image ({error.__cause__ or error})") from error

    def _read_tiff_header(self) -> None:
        with self._seekable_file.open() as stream:
            tag = find_truncated_tag(stream)
        if tag:
            raise ImageryError(f"{self.name}: is truncated, and lacks the value of TIFF tag {tag}")
        # Map coordinates refer to the stored pixels, which is also how GIS software displays them.
        if not self.georeference:
            self._orientation = read_tiff_orientation(self._seekable_file)

    def _make_scratch_directory(self) -> Path:
        return self._resources.enter_context(closing(ScratchDirectory())).path

    def _make_gdal_path(self) -> str:
        """Return the path under which GDAL opens the file."""
        file = self.file
        if isinstance(file, LocalFile):
            return self._isolate_path(file.path, find_sidecars(file.path))
        if isinstance(file, RemoteFile) and (seekable_file := file.open_seekable()):
            # `rasterio.open(opener=...)` calls this, but cannot open the other pages of a TIFF.
            from rasterio._vsiopener import _opener_registration  # noqa: PLC0415

            self._seekable_file, self._range_reader = seekable_file, seekable_file.reader
            return self._resources.enter_context(_opener_registration(GDAL_FILE_NAME, seekable_file.reader.open))
        if isinstance(file, ArchivedFile) and (byte_range := file.get_byte_range()):
            offset, size = byte_range
            return f"/vsisubfile/{offset}_{size},{self._isolate_path(file.archive, {})}"
        # Windows need random access, which a compressed member or a server without range requests cannot provide.
        local_copy = self._make_scratch_directory() / "source.image"
        file.copy_to(local_copy)
        self._seekable_file = LocalFile(local_copy)
        return str(local_copy)

    def _isolate_path(self, path: Path, sidecars: dict[str, Path]) -> str:
        """Return `path`, or a symlink to it if GDAL would misparse the name or must see only the given sidecars."""
        target = str(path.resolve(strict=True))
        if not sidecars and target.isprintable() and not set(target) & set("{}\\"):
            return target
        directory = self._make_scratch_directory()
        for suffix, original in {".image": path, **sidecars}.items():
            (directory / f"source{suffix}").symlink_to(original.resolve())
        self._has_sidecars = bool(sidecars)
        return str(directory / "source.image")

    def _open_page(self, gdal_path: str, driver: str) -> Any:
        import rasterio  # noqa: PLC0415

        # A missing georeference is normal. `catch_warnings` is not thread-safe, so the filter is limited to this module
        # instead. Unlike `rasterio.open`, the constructor attributes the warning to its caller.
        warnings.filterwarnings("ignore", category=rasterio.errors.NotGeoreferencedWarning, module=re.escape(__name__))
        with rasterio.Env():  # As in `rasterio.open`. Otherwise a recoverable GDAL error is raised by a later call.
            page = rasterio.DatasetReader(gdal_path, driver=driver)
        self._resources.callback(page.close)
        # GDAL would open the referenced file, wherever it is, to look for a mask.
        if "OVERVIEWS" in map(str.upper, page.tag_namespaces()):
            raise ValueError("the file or its .aux.xml refers to an external overview file")
        return page

    def _open_pages(self, gdal_path: str, driver: str) -> list[Any]:
        """Open all full-size pages as rasterio datasets. Thumbnails are skipped."""
        first_page = self._open_page(gdal_path, driver)
        page_count = len(first_page.tags(ns="SUBDATASETS")) // 2 if driver == "GTiff" else 1
        if page_count > _MAX_PAGE_COUNT:
            raise ValueError(f"it has {page_count} pages, and the limit is {_MAX_PAGE_COUNT}")
        numbers = [int(name.split(":")[1]) for name in first_page.subdatasets[1:]] if page_count > 1 else []
        pages = [first_page, *(self._open_page(f"GTIFF_DIR:{number}:{gdal_path}", driver) for number in numbers)]
        largest = max(pages, key=lambda page: page.width * page.height)
        pages = [page for page in pages if page.width * page.height > largest.width * largest.height / 3]
        if any(page.shape != largest.shape for page in pages):
            raise ValueError("its pages differ in size; save each page as a separate file")
        return pages

    def _read_properties(self, pages: list[Any]) -> None:
        from rasterio.enums import ColorInterp, MaskFlags  # noqa: PLC0415

        first_page = pages[0]
        self._stored_size = (first_page.width, first_page.height)
        self._bands = [(page, index) for page in pages for index in page.indexes]
        self.band_count = len(self._bands)
        if any(dtype.startswith("complex") for page in pages for dtype in page.dtypes):
            raise ImageryError(f"{self.name}: contains complex values; convert them to amplitude")
        self.dtypes = [np.dtype(dtype) for page in pages for dtype in page.dtypes]
        self.descriptions = [description for page in pages for description in _read_descriptions(page)]
        self.tags: dict[str, str] = first_page.tags()
        self.band_tags: list[dict[str, str]] = [page.tags(index) for page, index in self._bands]
        scales = [scale for page in pages for scale in zip(page.scales, page.offsets, strict=True)]
        self.scales: list[tuple[float, float] | None] = [None if scale == (1, 0) else scale for scale in scales]
        self.nodata: list[float | None] = [value for page in pages for value in page.nodatavals]
        is_single_page = len(pages) == 1
        self.has_alpha_tag = is_single_page and self.band_count > 1 and first_page.colorinterp[-1] == ColorInterp.alpha
        self.palette = None
        if is_single_page and first_page.colorinterp[0] == ColorInterp.palette:
            self.palette = np.array([color[:3] for color in first_page.colormap(1).values()], dtype=np.uint8)
        is_min_white = first_page.tags(ns="IMAGE_STRUCTURE").get("MINISWHITE") == "YES"
        self._is_inverted = is_min_white and self.palette is None and all(dtype.kind == "u" for dtype in self.dtypes)
        self._mask_page = first_page if first_page.mask_flag_enums[0] == [MaskFlags.per_dataset] else None
        try:
            self.georeference = _read_georeference(first_page)
        except ValueError as error:
            raise ImageryError(f"{self.name}: {error}") from error

    def _to_rasterio_window(self, window: Window) -> tuple[tuple[int, int], ...]:
        stored_window = to_stored_window(window, self._orientation, *self._stored_size)
        return tuple((span.start, span.stop) for span in stored_window.slices)


class ArrayRaster(Raster):
    """Adapts an (H, W, C) array to the `Raster` interface, so that a sensor can calibrate it like a file."""

    def __init__(self, array: np.ndarray, name: str) -> None:
        self.file, self.name, self._array = LocalFile(Path(name)), name, array
        self.height, self.width, self.band_count = array.shape
        self.dtypes = [array.dtype] * self.band_count
        self.band_tags = [{}] * self.band_count
        self.scales = [None] * self.band_count
        self.nodata = [None] * self.band_count
        self.georeference = self.palette = None

    def close(self) -> None:
        """Do nothing, because an array holds no resources."""

    def read(self, bands: Sequence[int], window: Window) -> np.ndarray:
        """See `Raster.read`."""
        return np.asarray(self._array[window.slices]).transpose(2, 0, 1)[np.subtract(bands, 1)]

    def read_mask(self, window: Window) -> np.ndarray | None:
        """Return the (H, W) validity mask of a masked array, or None if no value in `window` is masked."""
        crop = self._array[window.slices]
        return ~np.ma.getmaskarray(crop).any(axis=2) if np.ma.is_masked(crop) else None


def _read_page(page: Any, indices: list[int], spans: tuple[tuple[int, int], ...]) -> np.ndarray:
    """Return the (C, H, W) values of the bands at `indices`, within the (start, stop) spans of rows and columns."""
    if page.driver != _GDAL_DRIVERS["jpeg2000"]:
        return page.read(indices, window=spans)
    # GDAL decodes a request for several tiles in worker threads and discards their errors. A request for one tile
    # reports its errors, and OpenJPEG still decodes it on all cores.
    (top, bottom), (left, right) = spans
    values = np.empty((len(indices), bottom - top, right - left), page.dtypes[indices[0] - 1])
    tile_spans = [
        pairwise([start, *range((start // size + 1) * size, stop, size), stop])
        for (start, stop), size in zip(spans, page.block_shapes[0], strict=True)
    ]
    for rows, columns in product(*tile_spans):
        tile = page.read(indices, window=(rows, columns))
        values[:, rows[0] - top : rows[1] - top, columns[0] - left : columns[1] - left] = tile
    return values


def find_sidecars(path: Path) -> dict[str, Path]:
    """Return the sidecar files that GDAL may safely read, by the suffix under which `_isolate_path` links them."""
    stem, suffix = str(path).removesuffix(path.suffix), path.suffix
    candidate_suffixes = {
        ".wld": [f".{suffix[1:2]}{suffix[-1:]}w", f"{suffix}w", ".tfw", ".j2w", ".wld"],
        ".tab": [".tab"],
        ".image.aux.xml": [f"{suffix}.aux.xml"],
        ".image.msk": [f"{suffix}.msk"],
    }
    sidecars = {}
    for link_suffix, candidates in candidate_suffixes.items():
        names = dict.fromkeys(stem + variant for each in candidates for variant in (each, each.lower(), each.upper()))
        # Unlike `Path.is_file`, `os.path.isfile` returns False for a name that is too long.
        if existing := next(filter(os.path.isfile, names), None):
            sidecars[link_suffix] = Path(existing)
    # GDAL opens a mask file with any driver, and some drivers follow references.
    if ".image.msk" in sidecars and LocalFile(sidecars[".image.msk"]).detect_format() != "tiff":
        del sidecars[".image.msk"]
    return sidecars


def _is_earth_crs(crs: Any) -> bool:
    return bool(crs) and (crs.is_geographic or crs.is_projected)


def _read_georeference(dataset: Any) -> Georeference | None:
    """Return the georeference from a dataset's geotransform, its ground control points or its RPC model."""
    size = (dataset.width, dataset.height)
    if _is_earth_crs(dataset.crs) and not dataset.transform.is_identity:
        return AffineGeoreference(dataset.crs, dataset.transform, *size)
    gcps, crs = dataset.gcps
    if gcps and _is_earth_crs(crs):
        table = np.array([[gcp.col, gcp.row, gcp.x, gcp.y, gcp.z or 0] for gcp in gcps])
        return GCPGeoreference(table[:, :2], table[:, 2:], crs, *size)
    if dataset.tags(ns="RPC"):
        from rasterio.transform import RPCTransformer  # noqa: PLC0415

        pixels = np.reshape(np.meshgrid(*(np.linspace(0, length, _RPC_GRID_SIZE) for length in size)), (2, -1)).T
        with RPCTransformer(dataset.rpcs) as transformer:
            sea_level_lonlat = transformer.xy(pixels[:, 1], pixels[:, 0], zs=np.zeros(len(pixels)), offset="ul")
        return GCPGeoreference(pixels, np.transpose(sea_level_lonlat), WGS84, *size)
    return None


def _read_descriptions(dataset: Any) -> list[str]:
    try:
        return [description or "" for description in dataset.descriptions]
    except UnicodeDecodeError:  # Older software wrote descriptions in a legacy code page.
        return [""] * dataset.count
