"""`kcpnet features`."""

import math
import sys
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...data.box_lists import BoxRecord
from ...data.loading import load_dataset
from ...errors import ConfigError, DatasetError, ImageryError, KCPNetError, OutputError, wrap_errors
from ...features.box_features import compute_box_features, set_value_range
from ...features.box_sources import ImageBoxes, find_box_files, iter_dataset_boxes, load_box_file, load_image_boxes
from ...imagery.images import open_scene
from ...imagery.io.http import redact_url
from ...ops import FEATURE_NAMES, HULL_NAMES
from ...utils.files import open_exact_output
from ...utils.tables import format_csv
from .. import options
from ..batch import iter_successful_results

_METADATA_COLUMNS = ("image", "split", "class", "score", "x0", "y0", "x1", "y1")
_READER_THREAD_COUNT = 2
_MAX_PREFETCHED_IMAGES = 16


class _FeatureTable(NamedTuple):
    source: ImageBoxes
    boxes: list[BoxRecord]
    values: np.ndarray  # (N, 84), or (N, 89) with the rotated boxes.


def _find_sources(args: Namespace) -> list[ImageBoxes | KCPNetError]:
    """Return each image with its boxes, and an error for each result file that cannot be read."""
    if args.boxes:
        return [load_image_boxes(args.source, args.boxes)]
    path = args.data or Path(args.source)
    box_files = [] if args.data else find_box_files(path)
    if not box_files:
        dataset = load_dataset(path, options.get_read_options(args), annotation_format=args.format)
        for note in dataset.notes:
            print(f"Note: {note}", file=sys.stderr)
        return list(iter_dataset_boxes(dataset))
    sources: list[ImageBoxes | KCPNetError] = []
    for box_file in box_files:
        try:
            with wrap_errors(f"{box_file} is not a result of `kcpnet detect`", DatasetError):
                sources += load_box_file(box_file, args.images)
        except KCPNetError as error:
            sources.append(error)
    return sources


def _compute_table(args: Namespace, source: ImageBoxes | KCPNetError) -> _FeatureTable | KCPNetError:
    if isinstance(source, KCPNetError):
        return source
    try:
        with (
            wrap_errors(f"{source.image} cannot be read", ImageryError),
            open_scene(source.image, options.get_read_options(args)) as scene,
        ):
            if args.value_range:
                set_value_range(scene, *args.value_range)
            boxes = source.load_boxes(scene)
            xyxy = np.reshape([box.corners for box in boxes], (-1, 4))
            return _FeatureTable(source, boxes, compute_box_features(scene, xyxy, args.beta, args.hulls))
    except KCPNetError as error:
        return error if str(source.box_file) in str(error) else type(error)(f"{source.box_file}: {error}")


def _iter_tables(args: Namespace, sources: list[ImageBoxes | KCPNetError]) -> Iterator[_FeatureTable | KCPNetError]:
    with ThreadPoolExecutor(_READER_THREAD_COUNT) as pool:
        for start in range(0, len(sources), _MAX_PREFETCHED_IMAGES):
            yield from pool.map(partial(_compute_table, args), sources[start : start + _MAX_PREFETCHED_IMAGES])


def _format_rows(table: _FeatureTable, with_metadata: bool) -> Iterator[str]:
    image, row_format = redact_url(table.source.image), ",".join(["%.7g"] * table.values.shape[1]) + "\n"
    for box, values in zip(table.boxes, table.values, strict=True):
        metadata = (image, table.source.split, box.class_name, box.score, *box.corners, "")
        prefix = format_csv([metadata]).removesuffix("\r\n") if with_metadata else ""
        yield prefix + row_format % tuple(values.tolist())


@contextmanager
def _open_text_writer(path: Path | None) -> Iterator[Callable[[str], object]]:
    """Yield a function that writes to `path`, or to standard output if it is None."""
    if path is None:
        yield sys.stdout.write
        return
    with open_exact_output(path) as file:
        yield lambda text: file.write(text.encode(errors="backslashreplace"))


def _check_output_is_not_input(output_path: Path | None, sources: list[ImageBoxes | KCPNetError]) -> None:
    if not (output_path and output_path.is_file()):
        return
    input_paths = (
        Path(path) for source in sources if isinstance(source, ImageBoxes) for path in (source.image, source.box_file)
    )
    if any(path.exists() and output_path.samefile(path) for path in input_paths):
        raise OutputError(f"--out {output_path} is one of the inputs")


def run_command(args: Namespace) -> int:
    """Write one CSV row for each box. The exit status is 1 if any image failed."""
    if (args.source is None) == (args.data is None):
        raise ConfigError("give exactly one of: a dataset, detection results, or an image and a box file")
    if not 1 <= args.beta < math.inf:
        raise ConfigError(f"--beta must be a finite number of at least 1, not {args.beta}")
    sources, with_metadata = _find_sources(args), args.names or not args.boxes
    _check_output_is_not_input(args.out, sources)

    header = [*(_METADATA_COLUMNS if with_metadata else ()), *FEATURE_NAMES]
    if args.hulls:
        header += [f"hull_{name}" for name in HULL_NAMES]
    success_count = 0
    with _open_text_writer(args.out) as write:
        results: Iterable[_FeatureTable | KCPNetError] = _iter_tables(args, sources)
        if len(sources) == 1:  # A single image fails before the header is written.
            results = list(results)
            if isinstance(results[0], KCPNetError):
                raise results[0]
        write(",".join(header) + "\n")
        for table in iter_successful_results("features", results, len(sources)):
            success_count += 1
            for row in _format_rows(table, with_metadata):
                write(row)
        if sources and not success_count:
            raise ImageryError("no image could be read")
    return int(success_count < len(sources))
