"""The version of a search's inputs, which decides whether a stored result is still valid."""

import hashlib
import os
from collections.abc import Iterable
from contextlib import closing, suppress
from functools import cache
from importlib import metadata as package_metadata
from pathlib import Path
from typing import Any

from ..errors import KCPNetError
from ..imagery.clouds import find_cloud_mask
from ..imagery.io.http import fetch_version
from ..imagery.io.raster import find_sidecars
from ..imagery.io.storage import ArchivedFile, LocalFile, RemoteFile, StoredFile, make_stored_file
from ..imagery.products.naming import find_band_labels, has_raster_suffix, is_product_metadata
from ..imagery.products.opening import find_band_metadata, open_source
from ..imagery.products.product import Band, Product
from ..results.output_paths import Source
from ..results.source_keys import compute_digest, get_source_key
from ..utils.files import is_unmodified_output

_METADATA_SUFFIXES = (".xml", ".txt", ".json", ".safe")
_SHAPEFILE_SUFFIXES = (".shx", ".dbf", ".prj", ".cpg")
MAX_HASHED_BYTES = 64 * 2**20  # A larger mask is compared by its size and times, as imagery is.


@cache
def get_package_version() -> str | None:
    """Return KCPNet's version, or None for a source tree that is on the path without being installed."""
    with suppress(package_metadata.PackageNotFoundError):
        return package_metadata.version("kcpnet")
    return None


def _get_file_status(path: Path) -> tuple[str, int, int, int]:
    """The status change time reveals a replacement that preserved the size and the modification time."""
    status = path.stat()
    return path.name, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def list_option_files(value: str | Path) -> list[Path]:
    """Return a model, AOI or mask file followed by its sidecars, or an empty list if `value` names no file."""
    if not os.path.isfile(value):  # noqa: PTH113 - Accepts a WKT string that is too long for a name.
        return []
    path = Path(value)
    suffixes = [variant for suffix in _SHAPEFILE_SUFFIXES for variant in (suffix, suffix.upper())]
    return [path, *find_sidecars(path).values(), *filter(Path.is_file, map(path.with_suffix, suffixes))]


def describe_option_file(value: str | Path) -> Any:
    """Describe the content of the `list_option_files` of `value`. Any other value describes itself."""
    return [
        hashlib.sha256(path.read_bytes()).hexdigest()
        if path.stat().st_size <= MAX_HASHED_BYTES
        else _get_file_status(path)
        for path in list_option_files(value)
    ] or str(value)


def _resolve_source(source: Source) -> Product | StoredFile:
    """Like `open_source`, but return a raster or an archive without opening it, which would take most of a rerun."""
    file = make_stored_file(source)
    if not isinstance(file, LocalFile):
        return file if has_raster_suffix(file.path) else open_source(source)
    if not file.path.is_file() or file.path.suffix.lower() == ".json" or is_product_metadata(file.path):
        return open_source(source)
    return Product(str(file), [Band("", file)], find_band_metadata(file)) if find_band_labels(file.path) else file


def _list_source_files(source: Source) -> tuple[list[StoredFile], Any]:
    """Return the files that a scene may read, and the values that its STAC item declares."""
    opened = _resolve_source(source)
    if not isinstance(opened, Product):
        return [opened], None
    with closing(opened) as product:
        # Outputs are excluded because --out may be the product's directory.
        metadata = [
            file
            for file in product.metadata
            if file.path.suffix.lower() in _METADATA_SUFFIXES
            and not (isinstance(file, LocalFile) and is_unmodified_output(file.path))
        ]
        mask = find_cloud_mask(product)
        files = [*(band.file for band in product.bands), *metadata, *([mask.file] if mask else [])]
        bands = [(band.label, band.index, band.calibration) for band in product.bands]
        return list(dict.fromkeys(files)), [bands, product.time, product.tags, product.properties]


def _describe_file(file: StoredFile) -> Any:
    if isinstance(file, RemoteFile):
        return get_source_key(file.url)
    path = file.archive if isinstance(file, ArchivedFile) else Path(file.path)
    # An item may list bands that were not downloaded.
    return [_get_file_status(each) for each in (path, *find_sidecars(path).values())] if path.exists() else None


class SourceVersion:
    """The current state of a source's files. No pixels are read.

    Attributes:
        digest: covers the local files and the addresses of the remote ones. None if the source cannot be opened.
    """

    def __init__(self, source: Source) -> None:
        self.digest: str | None = None
        self._urls: dict[str, str] = {}
        try:
            files, declared_values = _list_source_files(source)
            self._urls = {get_source_key(file.url): file.url for file in files if isinstance(file, RemoteFile)}
            self.digest = compute_digest([list(map(_describe_file, files)), declared_values])
        except (KCPNetError, OSError, ValueError):  # The search reports the cause.
            return

    def fetch_remote_versions(self, keys: Iterable[str]) -> dict[str, str | None]:
        """Request the validator of each remote file by its `get_source_key`. It is None if there is none."""
        versions: dict[str, str | None] = {}
        for key in keys:
            try:
                versions[key] = fetch_version(self._urls[key])
            except (KeyError, OSError):
                versions[key] = None
        return versions


def list_remote_keys(product: Product) -> list[str]:
    """Return the `get_source_key` of each remote raster that the search of `product` has read."""
    mask = find_cloud_mask(product) if product.layers else None
    files = [*product.rasters, *([mask.file] if mask else [])]
    return [get_source_key(file.url) for file in files if isinstance(file, RemoteFile)]
