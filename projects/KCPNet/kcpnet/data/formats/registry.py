"""The table of supported annotation formats, and detection of the format of a dataset directory."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from ...errors import ConfigError, DatasetError
from ...imagery.reading import Reading
from ...utils.files import is_unmodified_output
from .airbus import ImageSizeGetter, read_airbus
from .coco import read_coco
from .cvat import read_cvat
from .dota import read_dota
from .file_index import FileIndex
from .geojson import read_geojson
from .hrsc import read_hrsc
from .labelme import read_labelme
from .labels import ParsedDataset
from .review import read_reviews
from .voc import read_voc
from .yolo import read_yolo

AUTO_FORMAT = "auto"
_MAX_LISTED_SUFFIXES = 8


@dataclass(frozen=True)
class ReaderInput:
    """The inputs available to a format reader.

    Attributes:
        file_index: the files of the dataset.
        option: the text after the colon in `--format NAME:OPTION`, or an empty string.
        read_options: how to open images.
        gsd: the meters per pixel to resample georeferenced scenes to, or 0 for the default.
        get_image_size: returns the (width, height) of an image.
    """

    file_index: FileIndex
    option: str
    read_options: Reading
    gsd: float
    get_image_size: ImageSizeGetter


@dataclass(frozen=True)
class AnnotationFormat:
    """An entry of `ANNOTATION_FORMATS`.

    Attributes:
        description: one line that describes the format's files, for error messages.
        read: parses a dataset, or returns None if it has no files in this format.
        option: the OPTION of `--format NAME:OPTION`, if the format has one. An uppercase word is a placeholder for any
            value, and a lowercase word is the only valid value.
        aliases: other names that `--format` accepts.
    """

    description: str
    read: Callable[[ReaderInput], ParsedDataset | None]
    option: str = ""
    aliases: tuple[str, ...] = ()

    def is_valid_option(self, option: str) -> bool:
        """Return whether the format accepts `option`. An empty string is always valid."""
        return option in ("", self.option) or self.option.isupper()


# The keys are the names for `--format`. Automatic detection runs every reader, in this order.
ANNOTATION_FORMATS = {
    "voc": AnnotationFormat(
        "Pascal VOC: one XML file per image, with axis-aligned or rotated boxes",
        lambda inputs: read_voc(inputs.file_index, inputs.option),
        option="DIRECTORY",
    ),
    "coco": AnnotationFormat(
        "COCO: JSON files with images, annotations and categories",
        lambda inputs: read_coco(inputs.file_index),
    ),
    "yolo": AnnotationFormat(
        "YOLO and Darknet: one text file per image, with `class x y width height` or a polygon per line",
        lambda inputs: read_yolo(inputs.file_index),
        aliases=("darknet", "yolo-obb"),
    ),
    "dota": AnnotationFormat(
        "DOTA: one text file per image, with `x1 y1 x2 y2 x3 y3 x4 y4 class` per line",
        lambda inputs: read_dota(inputs.file_index, inputs.option),
        option="DIRECTORY",
    ),
    "hrsc": AnnotationFormat(
        "HRSC2016: one <HRSC_Image> XML file per image",
        lambda inputs: read_hrsc(inputs.file_index, use_class_ids=bool(inputs.option)),
        option="types",
        aliases=("hrsc2016",),
    ),
    "labelme": AnnotationFormat(
        "LabelMe: one JSON file per image, with shapes",
        lambda inputs: read_labelme(inputs.file_index, inputs.option),
        option="DIRECTORY",
    ),
    "cvat": AnnotationFormat(
        "CVAT for images: an XML file with the root element <annotations>",
        lambda inputs: read_cvat(inputs.file_index),
    ),
    "airbus": AnnotationFormat(
        "Airbus: a CSV file with the columns ImageId and EncodedPixels",
        lambda inputs: read_airbus(inputs.file_index, inputs.get_image_size),
    ),
    "geojson": AnnotationFormat(
        "GeoJSON: NAME.geojson for each georeferenced scene NAME",
        lambda inputs: read_geojson(inputs.file_index, inputs.read_options, inputs.gsd, inputs.option or None),
        option="PROPERTY",
    ),
    "review": AnnotationFormat(
        "Review: a CSV or GeoJSON file that was downloaded from the HTML report",
        lambda inputs: read_reviews(inputs.file_index.files, inputs.read_options, inputs.gsd),
    ),
}


def parse_format_option(annotation_format: str) -> tuple[str, str]:
    """Parse a `--format` value such as `geojson:kind`.

    Returns:
        The key in `ANNOTATION_FORMATS` or `AUTO_FORMAT`, and the option, which can be empty.

    Raises:
        ConfigError: if the format is unknown or does not accept the option.
    """
    requested_name, _, option = annotation_format.partition(":")
    requested_name = requested_name.lower() or AUTO_FORMAT
    if requested_name == AUTO_FORMAT and not option:
        return AUTO_FORMAT, ""
    for name, entry in ANNOTATION_FORMATS.items():
        if requested_name in (name, *entry.aliases) and entry.is_valid_option(option):
            return name, option
    choices = list(ANNOTATION_FORMATS)
    choices += [f"{name}:{entry.option}" for name, entry in ANNOTATION_FORMATS.items() if entry.option]
    raise ConfigError(f"--format must be one of {', '.join(choices)}; got {annotation_format!r}")


def _format_no_labels_message(file_index: FileIndex, format_name: str) -> str:
    """Summarize the files in the dataset directory, and list the supported formats."""
    suffixes = [path.suffix.lower() for path in file_index.files]
    file_lines = []
    for suffix, count in Counter(suffixes).most_common(_MAX_LISTED_SUFFIXES):
        example = file_index.files[suffixes.index(suffix)].relative_to(file_index.root)
        file_lines.append(f"  {count} {suffix or 'without a suffix'}, such as {example}")
    if backup_files := file_index.backup_files:
        file_lines.append(f"  {len(backup_files)} in ignored backup directories, such as {backup_files[0]}")
    problem = "no labels in a supported format" if format_name == AUTO_FORMAT else f"no {format_name} labels"
    lines = [f"{file_index.root} has {problem}. Its files are:", *(file_lines or ["  none"])]
    lines.append("The supported annotation formats are:")
    lines += [f"  {name:8} {entry.description}" for name, entry in ANNOTATION_FORMATS.items()]
    return "\n".join(lines)


def get_first_label_file(parsed: ParsedDataset) -> Path | None:
    """Return a label file that has objects or could not be parsed, as an example for messages."""
    label_file = next((image.label_file for image in parsed.images if image.labels), None)
    return label_file or min(parsed.unreadable_files, default=None)


def _estimate_positive_image_count(parsed: ParsedDataset) -> int:
    """Estimate the number of images with objects, assuming that unreadable label files contain some."""
    unreadable_files = parsed.unreadable_files
    positive_count = sum(bool(image.labels) and image.label_file not in unreadable_files for image in parsed.images)
    unreadable_count = sum(image.label_file in unreadable_files for image in parsed.images)
    return positive_count + max(len(unreadable_files), unreadable_count)


def _is_secondary(parsed: ParsedDataset, primary: ParsedDataset) -> bool:
    """Return whether `parsed` appears to be a sample or model predictions, stored next to the `primary` labels."""
    unlabeled_paths = {image.path for image in primary.images if not image.label_file}
    if any(image.labels and image.path in unlabeled_paths for image in parsed.images):
        return False  # Ignoring these labels would make images with objects negatives.
    return 2 * _estimate_positive_image_count(parsed) <= _estimate_positive_image_count(primary)


def _exclude_secondary_formats(datasets: dict[str, ParsedDataset]) -> dict[str, ParsedDataset]:
    """Keep the format with the most labeled images and those of similar size. Add a note for each other format."""
    example_files = {name: path for name, parsed in datasets.items() if (path := get_first_label_file(parsed))}
    if "review" in datasets and (images := datasets["review"].images) and images[0].label_file:
        example_files.setdefault("review", images[0].label_file)  # It counts even if it rejects every detection.
    # The output of `kcpnet detect` counts as labels only if it was edited or there are no other labels.
    candidates = {name: datasets[name] for name, path in example_files.items() if not is_unmodified_output(path)}
    candidates = candidates or datasets

    def score_dataset(parsed: ParsedDataset) -> tuple[int, int]:
        return _estimate_positive_image_count(parsed), sum(bool(image.label_file) for image in parsed.images)

    primary = max(candidates.values(), key=score_dataset)
    selected = {
        name: parsed for name, parsed in candidates.items() if parsed is primary or not _is_secondary(parsed, primary)
    }
    for parsed in selected.values():
        parsed.notes += [
            f"{path} and all other {name} labels are ignored; --format {name} reads them instead"
            for name, path in example_files.items()
            if name not in selected
        ]
    return selected


def parse_matching_formats(
    file_index: FileIndex, annotation_format: str, read_options: Reading, gsd: float, get_image_size: ImageSizeGetter
) -> dict[str, ParsedDataset]:
    """Parse a dataset directory in the requested format, or in each format that labels a large part of it.

    Args:
        file_index: the files of the dataset.
        annotation_format: the value of `--format`.
        read_options: how to open images.
        gsd: the meters per pixel to resample georeferenced scenes to, or 0 for the default.
        get_image_size: returns the (width, height) of an image.

    Returns:
        At least one parsed dataset, by format name.

    Raises:
        ConfigError: if `annotation_format` is invalid.
        DatasetError: if the directory has no matching labels.
    """
    requested_name, option = parse_format_option(annotation_format)
    inputs = ReaderInput(file_index, option, read_options, gsd, get_image_size)
    datasets = {}
    for name, entry in ANNOTATION_FORMATS.items():
        if requested_name in (AUTO_FORMAT, name) and (parsed := entry.read(inputs)):
            datasets[name] = parsed
    if not datasets:
        raise DatasetError(_format_no_labels_message(file_index, requested_name))
    return datasets if len(datasets) == 1 else _exclude_secondary_formats(datasets)
