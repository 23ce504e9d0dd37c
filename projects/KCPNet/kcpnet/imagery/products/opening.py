"""Resolving a path or URL to a product or a plain image file."""

import os
import re
from pathlib import Path

from ...errors import ImageryError
from ..discovery import group_scene_files
from ..io.raster import Raster
from ..io.snap import read_snap_band_names
from ..io.storage import ArchivedFile, LocalFile, StoredFile, list_archive, list_files, make_stored_file
from ..sensors.base import warn_once
from .directory_index import get_directory_index
from .grouping import ProductFiles, group_files
from .naming import (
    check_not_dimap,
    find_band_labels,
    get_band_directory,
    get_file_patterns,
    has_raster_suffix,
    is_band_file,
    is_band_label,
    is_never_scene,
    is_product_metadata,
    is_rendering,
)
from .product import Band, Product
from .stac import load_stac_item, stac_item_to_product
from .stac_collections import open_collection_item, split_item_source
from .stac_source import ItemSource

_MAX_DATA_DEPTH = 4  # The number of directory levels from a band file up to its product's data directory.


def open_source(source: str | os.PathLike) -> Product | StoredFile:
    """Open a source by its content.

    Args:
        source: a file, an archive, a product's directory, a wildcard path from `list_scenes`, or an HTTP(S) URL.

    Returns:
        A product, which the caller must close, or a file that only `decode_image` may be able to read.

    Raises:
        ImageryError: if the source is unreadable or does not hold exactly one scene.
    """
    file = make_stored_file(source)
    try:
        if isinstance(source, ItemSource):
            return source.open_product()
        if (item_source := split_item_source(source)) and (product := open_collection_item(*item_source)):
            return product
        if isinstance(file, LocalFile) and file.path.is_dir():
            check_not_dimap(file.path)
            return _open_single_scene([LocalFile(path) for path in list_files(file.path)], str(file))
        if isinstance(file, LocalFile) and "*" in file.path.name and not file.path.exists():
            for group in _find_nearby_products(file.path):
                if group.path == file.path:
                    return group.to_product(str(file))
        return _open_file(file)
    except OSError as error:
        raise ImageryError(f"{file}: cannot be read ({error.strerror or error})") from error


def _open_file(file: StoredFile) -> Product | StoredFile:
    check_not_dimap(file.path)
    file_format = file.detect_format()
    if file_format in ("tiff", "jpeg2000", "png", "jpeg") and is_never_scene(file.path):
        raise ImageryError(
            f"{file}: is named like a quality mask, a preview or an ancillary layer, which is not a scene; "
            "pass the product's directory, or rename the file"
        )
    if file_format in ("tiff", "jpeg2000"):
        return _open_raster(file)
    if file_format in ("zip", "tar"):
        if not isinstance(file, LocalFile):
            raise ImageryError(f"{file}: only local archives are supported; save it to disk first")
        return _open_single_scene(list_archive(file.path), str(file))
    if isinstance(file, LocalFile) and is_product_metadata(file.path):
        for group in _find_nearby_products(file.path):
            if file in group.files or file in group.metadata:
                return group.to_product(str(file))
        raise ImageryError(f"{file}: the product's band files are missing")
    if file_format == "json":
        item = load_stac_item(file)
        product = stac_item_to_product(item, file) if item else open_collection_item(file)
        if product is None:
            raise ImageryError(f"{file}: not a readable image (it is JSON, but not a STAC item)")
        return product
    return file


def _open_single_scene(files: list[StoredFile], name: str) -> Product | StoredFile:
    """Open the only product among `files` or, if there is no product, the only image."""
    scenes = group_scene_files(files)
    products = [scene for scene in scenes if isinstance(scene, ProductFiles)]
    is_archive = any(isinstance(file, ArchivedFile) for file in files)
    remedy = "; extract the archive and pass its directory" if is_archive else ""
    if len(products or scenes) != 1:
        contents = f"{len(products)} products" if products else f"{len(scenes)} images"
        raise ImageryError(f"{name}: must contain one product or one image, but contains {contents}{remedy}")
    (scene,) = products or scenes
    if is_archive and len(scenes) > 1:
        warn_once(f"{name}: skipping {len(scenes) - 1} of its images, which are not part of its product{remedy}")
    if not isinstance(scene, ProductFiles):
        return _open_file(scene)
    # A partial download of a product may hold only its true-color image.
    renderings = [file for file in scene.files if is_rendering(file.path) and has_raster_suffix(file.path)]
    if renderings and not any(is_band_file(file.path) for file in scene.files):
        return _open_file(renderings[0])
    return scene.to_product(name)


def _open_raster(file: StoredFile) -> Product:
    """Open a raster file as a product. Band labels come from the band descriptions, or else from the file name."""
    raster = Raster(file)
    labels = [
        description or tags.get("BANDNAME") or tags.get("POLARIZATION") or tags.get("DESCRIPTION") or ""
        for description, tags in zip(raster.descriptions, raster.band_tags, strict=True)
    ]
    if isinstance(file, LocalFile) and not any(labels):
        snap_names = read_snap_band_names(file)
        labels = snap_names if len(snap_names) == len(labels) else labels
    metadata: list[StoredFile] = []
    words = [match[0] for match in find_band_labels(file.path)]
    if len(words) == raster.band_count:
        labels = [label if is_band_label(label) else word for word, label in zip(words, labels, strict=True)]
        if isinstance(file, LocalFile) and raster.band_count == 1:
            metadata = find_band_metadata(file)
    bands = [Band(label, file, index) for index, label in enumerate(labels, 1)]
    return Product(str(file), bands, metadata, raster.tags, rasters={file: raster})


def find_band_metadata(file: LocalFile) -> list[StoredFile]:
    """Return the metadata files of the product that a band file belongs to, if any."""
    path = file.path.absolute()
    for group in _find_nearby_products(path):
        if LocalFile(path) in group.files:
            return group.to_product(str(file)).metadata
    return []


def _find_nearby_products(path: Path) -> list[ProductFiles]:
    """Return the products that may contain `path`, which is a band file, a metadata file or a wildcard path."""
    return group_files([LocalFile(each) for each in _list_related_files(path)])[0]


def _list_related_files(path: Path) -> list[Path]:
    """List the files that may belong to the same product as `path`."""
    patterns = get_file_patterns()
    for ancestor in path.absolute().parents[:_MAX_DATA_DEPTH]:
        if re.fullmatch(patterns.data_directory, ancestor.name):
            return list_files(ancestor.parent)
    directory = Path(get_band_directory(path))
    if re.fullmatch(patterns.directory_metadata, path.name, re.I):
        return list_files(directory)
    root_index, prefix = get_directory_index(directory), _get_product_prefix(path)
    indices = [root_index, *map(get_directory_index, root_index.resolution_directories)]
    related = {candidate for index in indices for candidate in (*index.find_prefixed(prefix), *index.shared_metadata)}
    return [candidate for candidate in sorted(related) if candidate.is_file()]


def _get_product_prefix(path: Path) -> str:
    """Return the start of `path.name` that all files of its product share."""
    patterns = get_file_patterns()
    labels = find_band_labels(path)
    prefix = path.name[: labels[0].start()] if labels and "*" not in path.name else path.name.partition("*")[0]
    return re.sub(f"(?i:{patterns.metadata_suffix})$|{patterns.band_prefix}$", "", prefix)
