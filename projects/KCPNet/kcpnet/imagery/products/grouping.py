"""Grouping files into products by their names."""

import re
from collections import defaultdict
from collections.abc import Container, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import PurePath

import numpy as np

from ...errors import ImageryError, KCPNetError
from ..io.raster import Raster
from ..io.storage import StoredFile
from ..sensors import get_sensors
from .identification import identify_sensor
from .naming import (
    NO_MATCH,
    find_band_labels,
    get_band_directory,
    get_file_patterns,
    has_raster_suffix,
    has_word,
    is_band_file,
    is_quality_mask,
    is_rendering,
)
from .product import Band, Product

# Words that any provider or export tool uses for rasters other than bands.
_GENERIC_LAYER_REGEX = (
    r"ql|thumb|thumbnail|preview|overview|browse|quick-?look|visual|rgb|color"
    r"|masks?|map|dem|elevation|area|angles?|incidence|layover|looks|wind$"
)


@dataclass
class ProductFiles:
    """The files of one product.

    Attributes:
        path: represents the product. It is its root directory, its metadata file, or the name of its band files with
            `*` in place of the band label.
        files: the files that belong to the product.
        metadata: sidecar metadata files, which are not named after the product.
    """

    path: PurePath
    files: list[StoredFile] = field(default_factory=list)
    metadata: list[StoredFile] = field(default_factory=list)

    def to_product(self, name: str) -> Product:
        """Return these files as a product called `name`. No raster is opened."""
        # In path order, a band's finest resolution comes first.
        rasters = sorted((file for file in self.files if has_raster_suffix(file.path)), key=lambda file: file.path)
        bands = [
            Band(labels[-1][0], file)
            for file in rasters
            if (labels := find_band_labels(file.path))
            and not is_quality_mask(file.path)
            and not is_rendering(file.path)
        ]
        for sensor in get_sensors().values():
            bands = sensor.filter_band_files(bands, name)
        if not bands:
            raise ImageryError(f"{name}: the product contains no band files")
        metadata = [file for file in (*self.files, *self.metadata) if not has_raster_suffix(file.path)]
        layers = {file.path.stem: file for file in rasters if is_quality_mask(file.path)}
        return Product(name, bands, metadata, layers=layers)


_Grouping = tuple[list[ProductFiles], list[StoredFile]]  # The products, and the files that belong to none.


def group_files(files: Sequence[StoredFile]) -> _Grouping:
    """Group files into products.

    Args:
        files: files from any number of directories, or the members of an archive.

    Returns:
        The products, and the files that belong to no product.
    """
    products: list[ProductFiles] = []
    remaining = list(files)
    for group in (_group_by_directory, _group_by_prefix, _group_by_band_label):
        groups, remaining = group(remaining)
        products += groups
    return products, remaining


def has_same_footprint(first: Raster, second: Raster) -> bool:
    """Return whether the corners of two georeferenced rasters agree to within two pixels of the coarser raster."""
    assert first.georeference and second.georeference
    corners = np.array([[0, 0], [1, 0], [0, 1], [1, 1]])
    first_size, second_size = (np.array([raster.width, raster.height]) for raster in (first, second))
    projected = second.georeference.to_pixels(first.georeference.to_map(corners * first_size))
    return bool((np.abs(projected - corners * second_size) <= 2 * np.maximum(second_size / first_size, 1)).all())


def _get_layer_regex() -> str:
    """Return a regular expression for the words that denote masks, previews and other rasters that are not bands."""
    patterns = get_file_patterns()
    return f"{patterns.mask_layer}|{patterns.preview_layer}|{_GENERIC_LAYER_REGEX}"


def _group_by_directory(files: Sequence[StoredFile]) -> _Grouping:
    """Group the products that have their own directory tree, such as the SAFE format."""
    patterns = get_file_patterns()
    with_metadata = {
        file.path.parent for file in files if re.fullmatch(patterns.directory_metadata, file.path.name, re.I)
    }
    roots = {directory for directory in with_metadata if re.fullmatch(patterns.directory_suffix, directory.suffix)}
    parents = {file.path.parent for file in files}
    for directory in {ancestor for parent in parents for ancestor in (parent, *parent.parents)}:
        if re.fullmatch(patterns.data_directory, directory.name):
            root = directory.parent
            if root in with_metadata or re.fullmatch(patterns.directory_suffix, root.suffix):
                roots.add(root)
    if not roots:
        return [], list(files)
    groups = {root: ProductFiles(root) for root in sorted(roots)}
    remaining = []
    for file in files:
        group = next((groups[parent] for parent in file.path.parents if parent in groups), None)
        if group:
            group.files.append(file)
        else:
            remaining.append(file)
    return list(groups.values()), remaining


def _find_prefix_groups(files: Sequence[StoredFile]) -> dict[tuple[PurePath, str], ProductFiles]:
    """Return an empty group for each product whose files share a prefix, by directory and uppercase prefix."""
    groups: dict[tuple[PurePath, str], ProductFiles] = {}
    for sensor in get_sensors().values():
        patterns = sensor.file_patterns
        if patterns.metadata_suffix == NO_MATCH:
            continue
        # If the metadata comes in several formats, the text file represents the product.
        for file in sorted(files, key=lambda file: file.path.suffix.lower() != ".txt"):
            if match := re.search(f"(?:{patterns.metadata_suffix})$", file.path.name, re.I):
                prefix = f"{file.path.name[: match.start()]}_"
                groups.setdefault((file.path.parent, prefix.upper()), ProductFiles(file.path))
        for file in files:
            if (match := re.match(patterns.file_prefix, file.path.name, re.I)) and is_band_file(file.path):
                groups.setdefault(
                    (file.path.parent, match[0].upper()), ProductFiles(file.path.with_name(f"{match[0]}*"))
                )
    return groups


def _is_derived_raster(path: PurePath) -> bool:
    """Return whether a file that is named after a product is a user's own raster, such as a crop or a band stack."""
    layer_regex = f"{_get_layer_regex()}|{get_file_patterns().ancillary_layer}"
    return has_raster_suffix(path) and not is_band_file(path) and not has_word(path.stem, layer_regex)


def _group_by_prefix(files: Sequence[StoredFile]) -> _Grouping:
    """Group the products whose file names start with the product's name."""
    groups = _find_prefix_groups(files)
    remaining = []
    for file in files:
        # The product's name is followed by a dot in the browse image's name, and by an underscore in all others.
        name = file.path.name.upper()
        keys = [(file.path.parent, f"{name[: separator.start()]}_") for separator in re.finditer("[_.]", name)]
        group = next((groups[key] for key in reversed(keys) if key in groups), None)
        if group and not _is_derived_raster(file.path):
            group.files.append(file)
        else:
            remaining.append(file)
    return list(groups.values()), remaining


def _get_wildcard_path(path: PurePath) -> PurePath:
    """Return the path of a band file with `*` in place of the parts that differ between bands."""
    (label,) = find_band_labels(path)
    suffix = re.sub(get_file_patterns().band_suffix, "", path.stem[label.end() :])
    return get_band_directory(path) / f"{path.stem[: label.start()]}*{suffix}"


def _is_single_acquisition(group: ProductFiles) -> bool:
    """Return whether band files are one product, since `plot_B1.tif` and `plot_B2.tif` may be unrelated images."""
    if re.match(get_file_patterns().file_prefix, group.files[0].path.name, re.I):
        return True
    with closing(group.to_product(str(group.path))) as product:
        try:
            rasters = [product.get_raster(band) for band in product.bands]
            if any(raster.band_count > 1 for raster in rasters):
                return False
            if all(raster.georeference for raster in rasters):
                return all(has_same_footprint(rasters[0], raster) for raster in rasters)
            return all(raster.dtypes[0] != "uint8" for raster in rasters) and identify_sensor(product) is not None
        except KCPNetError:
            return False


def _is_ancillary_file(path: PurePath, prefixes: Container[str]) -> bool:
    """Return whether `path` is a mask or a preview of band files whose label follows one of `prefixes`."""
    layer_regex = _get_layer_regex()
    if "" in prefixes:
        # Without a common prefix, the name must consist of layer names only, so harbor_map.tif remains a scene.
        stem = re.sub(get_file_patterns().layer_affix, "", path.stem, flags=re.I)
        if re.fullmatch(f"({layer_regex})(_({layer_regex}))*", stem, re.I):
            return True
    is_browse_image = not has_raster_suffix(path) and any(path.stem + separator in prefixes for separator in "_.-")
    lengths = (length for length in range(1, len(path.stem)) if path.stem[:length] in prefixes)
    return is_browse_image or any(has_word(path.stem[length:], layer_regex) for length in lengths)


def _group_by_band_label(files: Sequence[StoredFile]) -> _Grouping:
    """Group the band files whose names differ only in the band label."""
    patterns = get_file_patterns()
    candidates: dict[PurePath, list[StoredFile]] = defaultdict(list)
    for file in files:
        if is_band_file(file.path):
            candidates[_get_wildcard_path(file.path)].append(file)
    groups = [ProductFiles(path, members) for path, members in candidates.items() if len(members) > 1]
    groups = [group for group in groups if _is_single_acquisition(group)]
    grouped_files = {file for group in groups for file in group.files}
    groups_by_directory: dict[PurePath, list[ProductFiles]] = defaultdict(list)
    for group in groups:
        groups_by_directory[group.path.parent].append(group)
    # A product with one band, such as a single polarization, has ancillary layers too.
    single_bands = {
        file
        for file, *others in candidates.values()
        if not others and re.match(patterns.band_code, find_band_labels(file.path)[0][0], re.I)
    }
    prefixes: dict[PurePath, set[str]] = defaultdict(set)
    for path, (file, *_) in candidates.items():
        if file in single_bands or file in grouped_files:
            prefixes[path.parent].add(path.name.partition("*")[0])

    metadata_regex = f"{patterns.directory_metadata}|{patterns.sidecar_metadata}"
    remaining = []
    for file in files:
        directory = get_band_directory(file.path)
        if re.fullmatch(patterns.mask_directory, directory.name):
            directory = directory.parent
        neighbors = groups_by_directory.get(directory, [])
        if len(neighbors) == 1 and re.fullmatch(metadata_regex, file.path.name):
            neighbors[0].metadata.append(file)
        is_layer = directory in prefixes and _is_ancillary_file(file.path, prefixes[directory])
        if file in single_bands or not (is_layer or file in grouped_files):
            remaining.append(file)
    return groups, remaining
