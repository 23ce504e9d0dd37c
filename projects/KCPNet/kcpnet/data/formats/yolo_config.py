"""YOLO dataset configs: Ultralytics YAML files, Darknet .data files, and the class and image lists they refer to."""

import os
import re
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any

import yaml

from ...imagery.discovery import list_images
from .file_index import FileIndex, infer_split, select_best_paths, split_path
from .labels import DEFAULT_CLASS_NAME, ParsedDataset
from .path_resolver import CaseInsensitiveResolver
from .text import normalize_filename, read_file_head, read_label_lines, read_label_text

CONFIG_SUFFIXES = (".yaml", ".yml", ".data")
_CONFIG_KEY_PATTERN = re.compile(rb"(?:^|[{,\r])[ \t\"']*(\w+)[\"' \t]*[:=]", re.M)
_MAX_PROBED_BYTES = 1 << 20
_SPLIT_KEYS = ("train", "val", "valid", "validation", "trainval", "test")
_NULL_VALUES: tuple[object, ...] = ("", "null", "~", "None", [], None)
_MAX_CLASS_COUNT = 100_000

ClassNames = dict[int, str]  # By class index.


@dataclass
class YoloConfig:
    """A parsed YOLO dataset config.

    Attributes:
        root: the dataset directory.
        class_names: the name of each class index, or None if the config has neither names nor a class count.
        keypoint_value_count: the number of values after the box in each row of a pose dataset.
        splits: the image paths of each split.
        notes: informational messages.
    """

    root: Path
    class_names: ClassNames | None = None
    keypoint_value_count: int | None = None
    splits: dict[str, list[Path]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def read_class_names(path: Path) -> ClassNames:
    """Read one class name per line.

    Raises:
        ValueError: if a blank line separates two names, since only some tools count it as a class.
    """
    lines = read_label_lines(path)
    for (line_number, _), (next_line_number, name) in pairwise(lines):
        if next_line_number > line_number + 1:
            raise ValueError(
                f"line {line_number + 1} is blank, so the class index of {name!r} is ambiguous; "
                "delete the line or add a name"
            )
    return dict(enumerate(name for _, name in lines))


def make_default_class_names(class_count: int) -> ClassNames:
    """Return "ship" for a single class, otherwise "class_0", "class_1" and so on."""
    if not 0 < class_count <= _MAX_CLASS_COUNT:
        raise ValueError(f"the class count must be between 1 and {_MAX_CLASS_COUNT:,}, got {class_count}")
    if class_count == 1:
        return {0: DEFAULT_CLASS_NAME}
    return {index: f"class_{index}" for index in range(class_count)}


def _is_dataset_config(path: Path) -> bool:
    content = read_file_head(path, _MAX_PROBED_BYTES)
    if not content:
        # An empty data.yaml is a failed export. Ignoring it would silently discard the splits.
        return path.stem.lower() == "data"
    keys = set(_CONFIG_KEY_PATTERN.findall(content.lower()))
    return (
        b"names" in keys
        or (b"nc" in keys and b"backbone" not in keys)  # A model config has `nc` too.
        or (b"train" in keys and bool(keys & {b"classes", b"val"}))
    )


def find_yolo_config(file_index: FileIndex, parsed: ParsedDataset) -> Path | None:
    """Find the dataset config, preferring the stem `data`, then YAML, then the shallowest path.

    Args:
        file_index: the files of the dataset.
        parsed: receives an error if the choice is ambiguous, or a note if other configs are ignored.
    """
    candidates = list(filter(_is_dataset_config, file_index.get_files(*CONFIG_SUFFIXES)))
    if not candidates:
        return None
    config_file, *tied_files = select_best_paths(
        candidates, key=lambda path: (path.stem.lower() == "data", path.suffix != ".data", -len(path.parts))
    )
    if tied_files:
        parsed.add_error(config_file, f"{tied_files[0]} is also a dataset config; pass one of them as the dataset")
    elif len(candidates) > 1:
        ignored_files = ", ".join(str(path) for path in candidates if path != config_file)
        parsed.notes.append(f"reading {config_file}, not {ignored_files}; pass a config as the dataset to select it")
    return config_file


def _read_settings(path: Path) -> dict[str, Any]:
    """Read a config file into a dict with lowercase keys and string scalars."""
    if path.suffix.lower() == ".data":
        assignments = (line.partition("=") for _, line in read_label_lines(path) if not line.startswith(("#", ";")))
        return {key.strip().lower(): value.strip() for key, _, value in assignments}
    try:
        # BaseLoader keeps all scalars as strings, which preserves class names such as `no` and `007`.
        settings = yaml.load(read_label_text(path), yaml.BaseLoader)
    except yaml.YAMLError as error:
        raise ValueError(f"not valid YAML: {' '.join(str(error).split())}") from None
    if not isinstance(settings, dict):
        raise ValueError("must define `names` or `nc`, and the splits")
    return {key.lower(): value for key, value in settings.items() if value not in _NULL_VALUES}


def _parse_class_names(
    settings: dict[str, Any], base_directories: list[Path], resolver: CaseInsensitiveResolver
) -> ClassNames | None:
    names = settings.get("names")
    if names is None:
        class_count = settings.get("nc") or settings.get("classes")
        return make_default_class_names(int(class_count)) if class_count else None
    if isinstance(names, str):
        if names_file := next(filter(Path.is_file, resolver.resolve_candidates(names, base_directories)), None):
            try:
                return read_class_names(names_file)
            except ValueError as error:
                raise ValueError(f"{names_file}: {error}") from None
        if Path(names).suffix or "," in names:
            raise ValueError(f"`names` must be a list or an existing file, got {names!r}")
        names = [names]
    indexed_names = names.items() if isinstance(names, dict) else enumerate(names)
    return {int(index): name.strip() for index, name in indexed_names}


def _read_image_list(
    list_file: Path, base_directories: list[Path], file_index: FileIndex | None, resolver: CaseInsensitiveResolver
) -> list[Path]:
    """Read one image path per line. A path is relative to the list if it starts with ./, otherwise to the dataset."""
    image_paths = []
    directories_by_parent: dict[str, list[Path]] = {}
    for line_number, line in read_label_lines(list_file):
        parent, _, filename = line.strip('"').replace("\\", "/").rpartition("/")
        if parent not in directories_by_parent:
            if parent.partition("/")[0] == ".":
                search_order = [list_file.parent, *base_directories]
            else:
                search_order = [*base_directories, list_file.parent]
            directories_by_parent[parent] = list(resolver.resolve_candidates(parent, search_order, min_parts=0))
        candidates = (resolver.resolve_child(directory, filename) for directory in directories_by_parent[parent])
        if path := next(filter(None, candidates), None):
            image_paths.append(path)
        elif not line.startswith("#"):
            if file_index is None:
                raise ValueError(f"line {line_number}: cannot find {line!r}")
            try:
                image_paths.append(file_index.resolve_image(line, list_file, infer_split(list_file.stem)))
            except (FileNotFoundError, ValueError) as error:
                raise ValueError(f"line {line_number}: {error}") from None
    return image_paths


def _resolve_split_entry(entry: str, base_directories: list[Path], resolver: CaseInsensitiveResolver) -> Path | None:
    # The trailing component `images` alone would match every split.
    min_parts = 2 if normalize_filename("".join(split_path(entry)[-1:])) == "images" else 1
    return next(resolver.resolve_candidates(entry, base_directories, min_parts), None)


def _list_split_images(
    entry: str, base_directories: list[Path], file_index: FileIndex | None, resolver: CaseInsensitiveResolver
) -> list[Path]:
    """Return the images of a split entry, which is a directory or an image list."""
    path = _resolve_split_entry(entry, base_directories, resolver)
    if path is None:
        raise FileNotFoundError(f"cannot find {entry!r}")
    if path.is_dir():
        indexed_images = file_index.get_images_under(path) if file_index else []
        return indexed_images or FileIndex(path, list_images(path)).images
    try:
        return _read_image_list(path, base_directories, file_index, resolver)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def _find_root_candidates(config_file: Path, declared_root: str, resolver: CaseInsensitiveResolver) -> list[Path]:
    """Return the possible dataset directories for the config's `path` value `declared_root`, best first."""
    config_directory = config_file.parent
    # YOLOv5 and Darknet store their configs one level below the working directory.
    parent_directory = Path(os.path.normpath(config_directory / ".."))
    relative_matches = []
    if not Path(declared_root).is_absolute():
        relative_matches = [
            resolver.resolve_parts(directory, split_path(declared_root))
            for directory in (config_directory, parent_directory, Path())
        ]
    partial_matches = resolver.resolve_candidates(declared_root, [config_directory]) if declared_root else ()
    candidates = [*relative_matches[:1], *partial_matches, config_directory, *relative_matches[1:]]
    return list(dict.fromkeys(filter(None, candidates)))


def read_yolo_config(path: Path, file_index: FileIndex | None, resolver: CaseInsensitiveResolver) -> YoloConfig:
    """Read a dataset config and list the images of its splits.

    Args:
        path: a YAML or .data file.
        file_index: if given, it is searched for listed images that are not at their listed path.
        resolver: resolves the paths in the config.

    Raises:
        ValueError: if the config or a file that it refers to is invalid.
        OSError: if a file cannot be read, or a split other than `test` does not exist.
    """
    settings = _read_settings(path)
    split_entries = []
    for key in filter(settings.get, _SPLIT_KEYS):
        entries = settings[key] if isinstance(settings[key], list) else [settings[key]]
        split_entries += [(infer_split(key) or key, entry) for entry in entries]

    root_candidates = _find_root_candidates(path, settings.get("path", ""), resolver)
    root = root_candidates[0]
    if split_entries:
        # The first entry determines the root, so that a missing split is never resolved in another dataset.
        _, first_entry = split_entries[0]
        matches = (
            candidate for candidate in root_candidates if _resolve_split_entry(first_entry, [candidate], resolver)
        )
        root = next(matches, root)
    base_directories = [root, path.parent]

    config = YoloConfig(root, _parse_class_names(settings, base_directories, resolver))
    if config.class_names and "nc" in settings and settings["nc"] != str(len(config.class_names)):
        config.notes.append(f"{path} has nc: {settings['nc']}, but {len(config.class_names)} class names")
    if keypoint_shape := settings.get("kpt_shape"):
        config.keypoint_value_count = int(keypoint_shape[0]) * int(keypoint_shape[1])
    for split, entry in split_entries:
        image_paths = config.splits.setdefault(split, [])
        try:
            image_paths += _list_split_images(entry, base_directories, file_index, resolver)
        except FileNotFoundError as error:
            if split != "test":  # Exporters declare a test directory even if they do not create it.
                raise
            config.notes.append(f"{path}: {error}, so it is ignored")
    for split, image_paths in config.splits.items():
        if not image_paths and split != "test":
            config.notes.append(f"{path}: {split} has no images")
    return config
