"""YOLO and Darknet: one text file per image, with boxes, polygons, rotated boxes or poses in normalized coordinates."""

import re
from collections import Counter
from collections.abc import Callable
from functools import cache
from pathlib import Path

import numpy as np

from .dota import is_dota_file
from .file_index import IMAGE_DIRECTORY_NAMES, FileIndex, infer_split, select_best_paths
from .labels import ImageRecord, ObjectLabel, ParsedDataset
from .pairing import add_images, pair_label_files
from .path_resolver import CaseInsensitiveResolver
from .shapes import make_polygon_label
from .text import read_file_head, read_label_lines
from .yolo_config import (
    ClassNames,
    YoloConfig,
    find_yolo_config,
    make_default_class_names,
    read_class_names,
    read_yolo_config,
)

_CLASS_LIST_FILENAMES = ("classes.txt", "labels.txt", "predefined_classes.txt", "_darknet.labels")
_ROW_PATTERN = re.compile(rb"^[ \t]*[\d.]+([ \t,;]+[-+\d.eE]+){3,}[ \t]*\r?$", re.M)
_MAX_KEYPOINT_OFFSET = 0.6  # From the box center, as a fraction of the box size.
# The root is indexed only if the images are at most this many levels below it. Otherwise it may be a home directory,
# which is slow to list.
_MAX_IMAGE_DEPTH = 4

ClassNamesGetter = Callable[[Path], ClassNames | None]  # Returns the class names for a label file, if it has any.


def _is_yolo_file(path: Path) -> bool:
    return bool(_ROW_PATTERN.search(read_file_head(path).replace(b"\r", b"\n"))) and not is_dota_file(path)


def _find_label_files(file_index: FileIndex) -> list[Path]:
    text_files = file_index.find_format_files(".txt", _is_yolo_file)
    return [path for path in text_files if path.name.lower() not in _CLASS_LIST_FILENAMES]


def _is_pose_row(values: list[float]) -> bool:
    """Return whether `values` look like a box followed by keypoints inside it, rather than like a polygon."""
    center_x, center_y, width, height, *keypoint_values = values

    def is_inside_box(x: float, y: float) -> bool:
        return abs(x - center_x) <= _MAX_KEYPOINT_OFFSET * width and abs(y - center_y) <= _MAX_KEYPOINT_OFFSET * height

    visibilities = keypoint_values[2::3]
    has_visibilities = len(keypoint_values) % 3 == 0 and set(visibilities) <= {0, 1, 2} and any(visibilities)
    stride = 3 if has_visibilities else 2
    keypoints = zip(keypoint_values[::stride], keypoint_values[1::stride], strict=False)
    visible_keypoints = [point for point in keypoints if any(point)]
    if not visible_keypoints:
        return True
    # In a polygon, (width, height) is the second vertex, and therefore close to the other vertices.
    has_box_size = has_visibilities or not is_inside_box(width, height)
    return has_box_size and all(is_inside_box(*point) for point in visible_keypoints)


class _YoloLabelParser:
    """Parses the label files of one dataset, and collects statistics to detect undeclared pose labels."""

    def __init__(self, get_class_names: ClassNamesGetter, keypoint_value_count: int | None) -> None:
        self._get_class_names = get_class_names
        self._keypoint_value_count = keypoint_value_count
        self._polygon_count = 0
        self._pose_locations: list[str] = []  # The file and line of each polygon that looks like a pose.

    def parse_label_file(self, image: ImageRecord, parsed: ParsedDataset) -> None:
        """Fill in `image.labels`. Without class names, the class index is the name until `finalize_dataset`."""
        assert image.label_file
        image.is_normalized = True
        class_names = self._get_class_names(image.label_file)
        for line_number, line in read_label_lines(image.label_file):
            if line.startswith("#") and not _ROW_PATTERN.match(line[1:].encode()):
                continue
            try:
                class_index, *values = map(float, line.split())
            except ValueError:
                raise ValueError(f"line {line_number} is not space-separated numbers: {line!r:.120}") from None
            if class_names and class_index in class_names:
                class_name = class_names[int(class_index)]
            elif not class_names and class_index.is_integer() and class_index >= 0:
                class_name = f"{class_index:.0f}"
            else:
                expected = f"one of the {len(class_names)} named classes" if class_names else "a non-negative integer"
                raise ValueError(f"line {line_number} has the class {class_index:g}, which is not {expected}")
            image.labels.append(self._parse_row(class_name, values, image.label_file, line_number))

    def _parse_row(self, class_name: str, values: list[float], label_file: Path, line_number: int) -> ObjectLabel:
        if len(values) in (4, 4 + (self._keypoint_value_count or 0)):
            x, y, width, height = values[:4]
            return ObjectLabel(class_name, (x - width / 2, y - height / 2, x + width / 2, y + height / 2))
        if self._keypoint_value_count:
            raise ValueError(
                f"line {line_number} is not a box followed by the {self._keypoint_value_count} values of kpt_shape"
            )
        if len(values) < 6 or len(values) % 2:
            raise ValueError(
                f"line {line_number} has {len(values) + 1} values, so it is neither `class x y width height` nor a "
                "polygon. Remove any score or angle; for keypoints, set kpt_shape in the YAML file"
            )
        self._polygon_count += 1
        if _is_pose_row(values):
            self._pose_locations.append(f"{label_file}: line {line_number}")
        return make_polygon_label(class_name, np.array(values))

    def finalize_dataset(self, parsed: ParsedDataset) -> None:
        """Report pose labels and name the unnamed classes, after all files have been parsed."""
        if 2 * len(self._pose_locations) > self._polygon_count:
            parsed.errors.append(
                f"{self._pose_locations[0]} looks like a box with keypoints, as do most polygon rows; "
                "set kpt_shape in the YAML file"
            )
        if self._keypoint_value_count:
            parsed.notes.append("the labels are poses; their boxes are used and their keypoints are ignored")
        label_files = {image.label_file for image in parsed.images if image.label_file and image.labels}
        if unnamed_files := {path for path in label_files if not self._get_class_names(path)}:
            _assign_default_class_names([image for image in parsed.images if image.label_file in unnamed_files], parsed)


def _assign_default_class_names(images: list[ImageRecord], parsed: ParsedDataset) -> None:
    """Replace the class indices in the labels of `images` with default names."""
    with parsed.capture_errors(images[0].label_file or Path()):
        max_index = max(int(label.class_name) for image in images for label in image.labels)
        class_names = make_default_class_names(max_index + 1)
        for image in images:
            image.labels = [label._replace(class_name=class_names[int(label.class_name)]) for label in image.labels]
        parsed.notes.append("no data.yaml, classes.txt or .names file defines the class names")


def _make_class_list_getter(file_index: FileIndex, parsed: ParsedDataset) -> ClassNamesGetter:
    """Return a getter that reads the class list nearest to a label file, since the order can differ by directory."""
    class_lists = [
        path for path in file_index.get_files(".txt", ".labels") if path.name.lower() in _CLASS_LIST_FILENAMES
    ]
    class_lists += file_index.get_files(".names")

    @cache
    def get_directory_class_names(directory_parts: tuple[str, ...]) -> ClassNames | None:
        label_file = Path(*directory_parts, "label.txt")  # Only its directory affects the score.
        nearest_lists = select_best_paths(
            class_lists, key=lambda path: file_index.score_path_match(path, label_file, None).proximity
        )
        candidates = []
        for path in nearest_lists:
            with parsed.capture_errors(path):
                candidates.append(read_class_names(path))
        if any(class_names != candidates[0] for class_names in candidates):
            message = f"{nearest_lists[1]} has different class names; move one out of the dataset"
            parsed.add_error(nearest_lists[0], message)
        return candidates[0] if candidates else None

    return lambda label_file: get_directory_class_names(label_file.parts[:-1])


def _find_label_directories(image_directory: Path, resolver: CaseInsensitiveResolver) -> list[Path]:
    """Return the standard label directories: the path with `labels` substituted for `images`, then the path itself."""
    parts = (image_directory.absolute() if image_directory.name in ("", "..") else image_directory).parts
    substituted_paths = [
        resolver.resolve_parts(Path(*parts[:index]), ["labels", *parts[index + 1 :]])
        for index in reversed(range(len(parts)))
        if parts[index].lower() in IMAGE_DIRECTORY_NAMES
    ]
    return [*filter(None, substituted_paths), image_directory]


def _pair_images(
    image_paths: list[Path],
    label_files: list[Path],
    file_index: FileIndex,
    resolver: CaseInsensitiveResolver,
    parsed: ParsedDataset,
) -> dict[Path, Path]:
    """Map each image to the label file at its standard path. Directories without such a pair are paired by name."""
    get_label_directories = cache(lambda directory_parts: _find_label_directories(Path(*directory_parts), resolver))
    pairs = {}
    for image_path in image_paths:
        filename = f"{image_path.stem}.txt"
        for directory in get_label_directories(image_path.parts[:-1]):
            if label_file := resolver.resolve_child(directory, filename):
                pairs[image_path] = label_file
                break
    paired_directories = {path.parts[:-1] for pair in pairs.items() for path in pair}
    if remaining_files := [path for path in label_files if path.parts[:-1] not in paired_directories]:
        name_pairs, _ = pair_label_files(file_index, remaining_files, parsed)
        for image_path, label_file in name_pairs.items():
            if image_path.parts[:-1] not in paired_directories:
                pairs[image_path] = label_file

    used_files = set(pairs.values())
    if len(used_files) < len(pairs):
        ambiguous_file, _ = Counter(pairs.values()).most_common(1)[0]
        first, second, *_ = (image_path for image_path, path in pairs.items() if path == ambiguous_file)
        parsed.add_error(ambiguous_file, f"matches both {first.name} and {second.name}; move one out of the dataset")
    unused_files = [path for path in label_files if path not in used_files and not infer_split(path.stem)]
    parsed.count_notes("label files match no image in the dataset and are ignored", unused_files)
    orphan_files = [path for path in unused_files if not file_index.find_images(path.stem)]
    if min(len(orphan_files), len(image_paths) - len(pairs)) > len(pairs):
        parsed.add_error(orphan_files[0], "no images match this label file's name, and most images have no label file")
    return pairs


def _parse_dataset(
    config: YoloConfig,
    file_index: FileIndex,
    label_files: list[Path],
    resolver: CaseInsensitiveResolver,
    parsed: ParsedDataset,
) -> None:
    """Add the images in the splits of `config` to `parsed`, or all indexed images if `config` has no splits."""
    if config.class_names:
        parser = _YoloLabelParser(lambda _: config.class_names, config.keypoint_value_count)
    else:
        parser = _YoloLabelParser(_make_class_list_getter(file_index, parsed), config.keypoint_value_count)
    parsed.notes += config.notes
    if config.splits:
        images = {path: ImageRecord(path) for paths in config.splits.values() for path in paths}
        pairs = _pair_images(list(images), label_files, file_index, resolver, parsed)
        for path, image in images.items():
            if label_file := pairs.get(path):
                image.label_file = label_file
                with parsed.capture_errors(label_file):
                    parser.parse_label_file(image, parsed)
        parsed.images = list(images.values())
        parsed.splits = {split: [images[path] for path in paths] for split, paths in config.splits.items()}
        unlisted_images = [path for path in file_index.images if path not in images]
        parsed.count_notes("images are in no split and are ignored", unlisted_images)
    else:
        pairs = _pair_images(file_index.images, label_files, file_index, resolver, parsed)
        add_images(file_index, pairs, parser.parse_label_file, parsed)
    parser.finalize_dataset(parsed)


def read_yolo(file_index: FileIndex) -> ParsedDataset | None:
    """Read a YOLO dataset, using the dataset config in `file_index` if there is one."""
    parsed, resolver = ParsedDataset(), CaseInsensitiveResolver()
    label_files = _find_label_files(file_index)
    config_file = find_yolo_config(file_index, parsed)
    # Roboflow also writes a data.yaml for its DOTA exports.
    if not label_files and (not config_file or file_index.find_format_files(".txt", is_dota_file)):
        return None
    config = YoloConfig(file_index.root)
    if config_file:
        with parsed.capture_errors(config_file):
            config = read_yolo_config(config_file, file_index, resolver)
    if parsed.errors:
        parsed.unreadable_files = set(label_files)
        return parsed
    if config_file and config_file.suffix.lower() == ".data":
        parsed.split_file_ignored_by_0_2_0 = config_file
    _parse_dataset(config, file_index, label_files, resolver, parsed)
    return parsed


def read_yolo_from_config(
    config_file: Path, build_file_index: Callable[[Path], FileIndex]
) -> tuple[Path, ParsedDataset]:
    """Read the YOLO dataset that a config file defines.

    Args:
        config_file: a YAML or .data file, which can be outside the dataset directory.
        build_file_index: returns the index of a directory.

    Returns:
        The dataset directory and the dataset.
    """
    parsed, resolver = ParsedDataset(), CaseInsensitiveResolver()
    with parsed.capture_errors(config_file):
        config = read_yolo_config(config_file, None, resolver)
    if parsed.errors:
        return config_file.parent, parsed
    first_images = [paths[0] for paths in config.splits.values() if paths]
    is_root_near_images = all(config.root in path.parents[:_MAX_IMAGE_DEPTH] for path in first_images)
    file_index = build_file_index(config.root) if is_root_near_images else FileIndex(config.root, [])
    _parse_dataset(config, file_index, _find_label_files(file_index), resolver, parsed)
    if parsed.images and not any(image.label_file for image in parsed.images):
        parsed.add_error(config_file, "no image has a YOLO label file; for another format, pass the dataset directory")
    return config.root, parsed
