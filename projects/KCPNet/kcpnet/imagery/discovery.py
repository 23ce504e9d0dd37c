"""Finding the scenes in a directory or a list of files."""

import logging
import re
from collections.abc import Sequence
from pathlib import Path, PurePath

from PIL import Image

from ..errors import KCPNetError
from .io.storage import LocalFile, StoredFile, list_archive, list_files, make_stored_file
from .products.grouping import ProductFiles, group_files
from .products.naming import (
    DIMAP_SUFFIX,
    check_not_dimap,
    find_band_labels,
    get_band_directory,
    get_file_patterns,
    is_band_file,
    is_never_scene,
    is_product_metadata,
    is_rendering,
)
from .products.stac import list_asset_files, load_stac_item, stac_item_to_product
from .products.stac_collections import split_item_source
from .sensors import get_sensors

logger = logging.getLogger(__name__)

IMAGE_SUFFIXES = frozenset(Image.registered_extensions()) & {
    f".{name}"
    for name in "avif bmp gif j2k jfif jp2 jpe jpeg jpg pgm png pnm ppm tif tiff webp".split()  # noqa: SIM905
}
_VIDEO_SUFFIX_REGEX = r"\.(3gp|asf|avi|flv|m2ts|m4v|mkv|mov|mp4|mpe?g|mts|ogv|ts|webm|wmv)$"
_ARCHIVE_SUFFIX_REGEX = r"\.(zip|tar|tar\.gz|tgz)$"
# Formats of satellite data that cannot be read. SNAP's BEAM-DIMAP is a scene, so that it is reported as an error.
_UNSUPPORTED_SUFFIX_REGEX = r"\.(nc4?|hdf[45]?|he?5|ntf|nitf|img|vrt|ecw|sid|7z|rar)$"
# The end of a stem that makes a file a layer of the image that has the rest of the stem.
_LAYER_SUFFIX_REGEX = (
    r"[_.-]((cloud|land|water|valid)?_?mask|angle|wind|qa|scl|thumb(nail)?|preview|quick-?look|browse)$"
)
_MAX_LOGGED_NAMES = 3
# Annotation files, which need not be opened, and sidecars, backups and partial downloads, which may contain an image.
_IGNORED_SUFFIX_REGEX = r"\.(txt|xml|csv|ya?ml|geojson|ovr|msk|rrd|aux|bak|orig|part|tmp|crdownload)$|~$"


def list_images(directory: Path) -> list[Path]:
    """Recursively list the files in `directory` that have an image suffix, in path order."""
    return [path for path in list_files(directory) if path.suffix.lower() in IMAGE_SUFFIXES]


def is_video(path: PurePath) -> bool:
    """Return whether `path` has a video suffix. The content is ignored, so a damaged video is reported, not skipped."""
    return bool(re.search(_VIDEO_SUFFIX_REGEX, path.name, re.I))


def list_scenes(path: Path) -> list[Path]:
    """Apply `find_scenes` to a directory tree, which may itself be a product. Any other path is one scene."""
    return find_scenes(list_files(path)) if path.is_dir() else [path]


def scan_directory(directory: Path) -> list[Path]:
    """Return the same paths as `list_scenes`, and log how many images and archives are skipped."""
    check_not_dimap(directory)
    files = [LocalFile(path) for path in list_files(directory)]
    scenes = group_scene_files(files)
    used_paths = set()
    for scene in scenes:
        if isinstance(scene, ProductFiles):
            # The masks and previews that a product's metadata describes are parts of that scene.
            has_metadata = "*" not in scene.path.name
            used_paths |= {file.path for file in scene.files if has_metadata or is_band_file(file.path)}
        else:
            used_paths.add(scene.path)
    assets = set().union(*_find_stac_items([scene for scene in scenes if isinstance(scene, StoredFile)]).values())
    unused_paths = [
        file.path
        for file in files
        if file.path not in used_paths
        and file.path.resolve() not in assets
        and Path(str(file.path.parent).removesuffix(".data") + DIMAP_SUFFIX) not in used_paths
    ]
    layers = [path for path in unused_paths if path.suffix.lower() in IMAGE_SUFFIXES]
    _log_skipped_files(directory, layers, "masks, previews or other ancillary layers")
    unsupported_regex = f"{_UNSUPPORTED_SUFFIX_REGEX}|{_ARCHIVE_SUFFIX_REGEX}"
    unsupported = [path for path in unused_paths if re.search(unsupported_regex, path.name, re.I)]
    reason = "convert unsupported formats to GeoTIFF, and extract archives in which no product can be listed"
    _log_skipped_files(directory, unsupported, reason)
    return sorted(Path(scene.path) for scene in scenes)


def find_scenes(files: Sequence[Path]) -> list[Path]:
    """Return one path per scene in `files`, sorted. `open_scene` accepts each; see `ProductFiles.path` for products."""
    return sorted(Path(scene.path) for scene in group_scene_files([LocalFile(path) for path in files]))


def group_scene_files(files: Sequence[StoredFile]) -> list[ProductFiles | StoredFile]:
    """Group files into scenes, and drop the files that are not imagery.

    Args:
        files: local files, or the members of an archive.

    Returns:
        The multi-file products, followed by the STAC items, product archives and images.
    """
    stac_items = _find_stac_items(files)
    assets = {asset for item_assets in stac_items.values() for asset in item_assets}
    if assets:
        files = [
            file
            for file in files
            if not (isinstance(file, LocalFile) and file.path.resolve() in assets and file not in stac_items)
        ]
    products, remaining = group_files(files)
    scenes = [file for file in remaining if file in stac_items or _is_product_archive(file) or _is_image(file)]
    redundant_files = _find_redundant_renderings(scenes, files) | _find_image_layers(scenes)
    return [*products, *(file for file in scenes if file not in redundant_files)]


def get_scene_stem(source: str | PurePath) -> str:
    """Return the file name stem of the result and annotation files for the scene at a path or URL."""
    if item_source := split_item_source(source):
        return item_source[1].lstrip(".") or "item"
    patterns = get_file_patterns()
    path = make_stored_file(source).path
    is_local = isinstance(path, Path)
    if isinstance(path, Path) and path.name in ("", ".."):
        path = path.resolve()
    suffix_regex = f"{patterns.metadata_suffix}$|{patterns.directory_suffix}?{_ARCHIVE_SUFFIX_REGEX}"
    if suffix := re.search(suffix_regex, path.name, re.I):
        return path.name[: suffix.start()] or path.stem
    is_wildcard = "*" in path.name and not (is_local and Path(path).exists())
    if is_wildcard or is_product_metadata(path):
        common_name = re.sub(r"[_.-]\*|\*[_.-]?", "", path.name) if is_wildcard else ""
        if re.fullmatch(patterns.generic_name, common_name, re.I):
            common_name = ""
        return common_name or get_scene_stem(get_band_directory(Path(path).absolute()) if is_local else path.parent)
    keep_suffix = is_local and Path(path).is_dir() and not re.fullmatch(patterns.directory_suffix, path.suffix)
    return (path.name if keep_suffix else path.stem) or "scene"


def _log_skipped_files(directory: Path, paths: list[Path], reason: str) -> None:
    if paths:
        names = [path.name for path in paths[:_MAX_LOGGED_NAMES]] + ["..."] * (len(paths) > _MAX_LOGGED_NAMES)
        count = f"{len(paths)} file{'s' * (len(paths) > 1)}"
        logger.warning("Skipping %s in %s (%s): %s", count, directory, ", ".join(names), reason)


def _find_image_layers(scenes: list[StoredFile]) -> set[StoredFile]:
    """Return the files among `scenes` that are named as a layer of another, such as port_mask.tif next to port.tif."""
    matches = {file: match for file in scenes if (match := re.search(_LAYER_SUFFIX_REGEX, file.path.stem, re.I))}
    stems = {(file.path.parent, file.path.stem) for file in scenes} if matches else set()
    return {file for file, match in matches.items() if (file.path.parent, file.path.stem[: match.start()]) in stems}


def _find_redundant_renderings(scenes: list[StoredFile], files: Sequence[StoredFile]) -> set[StoredFile]:
    """Return the renderings among `scenes` whose acquisition also has band files or the same rendering in `files`."""
    renderings = [file for file in scenes if is_rendering(file.path)]
    if not renderings:
        return set()
    patterns = get_file_patterns()

    def get_acquisition(path: PurePath) -> tuple[PurePath, str]:
        prefix = re.match(patterns.file_prefix, path.name, re.I)
        return get_band_directory(path), prefix[0].upper() if prefix else ""

    with_bands = {get_acquisition(file.path) for file in files if is_band_file(file.path)}
    # Of the grayscale renderings of single bands, one represents the acquisition as its band files would.
    ranks = {file: rank for file in renderings if (rank := _rank_band_rendering(file.path)) is not None}
    best_renderings = {get_acquisition(file.path): file for file in sorted(ranks, key=ranks.__getitem__, reverse=True)}
    first_renderings: dict[PurePath, StoredFile] = {}  # In path order, the finest resolution comes first.
    for file in renderings:
        directory, prefix = get_acquisition(file.path)
        # Without a provider's prefix, only a bare layer name such as TCI.tif refers to the bands next to it.
        name = re.sub(patterns.layer_affix, "", file.path.stem, flags=re.I)
        is_named_after_product = prefix or re.fullmatch(patterns.preview_layer, name, re.I)
        is_superseded = (directory, prefix) in with_bands or best_renderings.get((directory, prefix), file) != file
        if not (is_named_after_product and is_superseded):
            first_renderings.setdefault(directory / f"{name}{file.path.suffix}", file)
    return set(renderings) - set(first_renderings.values())


def _rank_band_rendering(path: PurePath) -> float | None:
    """Return how far a rendering's polarization is from its sensor's default band, or None if it names none."""
    labels = find_band_labels(path)
    for sensor in get_sensors().values():
        if sensor.has_interchangeable_bands and len(labels) == 1 and (name := sensor.parse_band_label(labels[0][0])):
            return abs(sensor.band_positions[name] - sensor.band_positions[sensor.default_bands[0]])
    return None


def _is_image(file: StoredFile) -> bool:
    """Test the suffix first, so that a damaged image is reported rather than skipped, and then the content."""
    if is_never_scene(file.path) or re.search(_IGNORED_SUFFIX_REGEX, file.path.name, re.I):
        return False
    if file.path.suffix.lower() in (*IMAGE_SUFFIXES, DIMAP_SUFFIX):
        return True
    try:
        return file.detect_format() in ("tiff", "jpeg2000", "png", "jpeg", "other_image")
    except KCPNetError:
        return False


def _is_product_archive(file: StoredFile) -> bool:
    if not isinstance(file, LocalFile) or not re.search(_ARCHIVE_SUFFIX_REGEX, file.path.name, re.I):
        return False
    if re.match(get_file_patterns().product_prefix, file.path.name):
        return True
    try:
        members = list_archive(file.path)
        products, _ = group_files(members)
    except KCPNetError:
        return False
    # A download of one layer is not a multi-file product, but it has its provider's name.
    return bool(products) or any(re.match(get_file_patterns().file_prefix, each.path.name, re.I) for each in members)


def _find_stac_items(files: Sequence[StoredFile]) -> dict[StoredFile, set[Path]]:
    """Map each STAC item to its local assets. Items next to a product's own metadata file are ignored."""
    product_directories = {file.path.parent for file in files if is_product_metadata(file.path)}
    stac_items: dict[StoredFile, set[Path]] = {}
    for file in files:
        is_local_json = isinstance(file, LocalFile) and file.path.suffix.lower() == ".json"
        if is_local_json and file.path.parent not in product_directories:
            assets = _find_local_assets(file)
            if assets is not None:
                stac_items[file] = assets
    return stac_items


def _find_local_assets(file: StoredFile) -> set[Path] | None:
    """Return the local assets of a STAC item that is a scene, or None for other JSON files, such as annotations."""
    assets: set[Path] = set()
    item = None
    try:
        if item := load_stac_item(file):
            assets = {asset.path.resolve() for asset in list_asset_files(item, file) if isinstance(asset, LocalFile)}
            stac_item_to_product(item, file)
    except KCPNetError:
        if any(path.suffix.lower() in IMAGE_SUFFIXES for path in assets):
            return None  # The item is not a product, so each of its images is a scene.
    return assets if item else None
