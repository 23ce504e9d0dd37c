"""Export of a run's detections and imagery as datasets, for correction in a labeling tool."""

import logging
import re
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import count
from pathlib import Path

from ..data.formats.labels import DEFAULT_CLASS_NAME
from ..errors import ImageryError, KCPNetError
from ..imagery.images import open_scene
from ..imagery.io.http import is_url
from ..imagery.reading import RADAR_UNITS, Reading
from ..imagery.scene import Scene
from ..results.label_images import iter_label_images
from ..results.label_writers import DATASET_WRITERS, DatasetWriter, allocate_name, get_class_name
from ..results.output_paths import capture_error
from ..results.run import Run, RunScene
from ..utils.files import STATE_DIRECTORY_NAME, convert_storage_errors, is_unmodified_output, write_output
from ..utils.progress import create_progress_bar
from ..utils.tables import format_csv
from .fingerprint import SourceVersion
from .manifest import get_manifest_path
from .planning import lock_names
from .store import read_state

logger = logging.getLogger(__name__)

_MAX_STEM_BYTES = 200  # Leaves room for a tile's offset within the usual limit of 255.
_RESERVED_STEMS = ("classes", "labels", "predefined_classes")  # Readers take labels/STEM.txt for a list of classes.
_INDEX_HEADER = ("file", "image", "name", "x", "y", "width", "height")


def write_datasets(run: Run, formats: Sequence[str]) -> None:
    """Write the directory RUN.FORMAT for each of `formats`, and add it to `run.paths`. Each scene is read once.

    A scene that was not searched, or cannot be read again, is left out, so that it does not become a negative.
    """
    class_names = sorted({get_class_name(record) for scene in run.scenes for record in scene.detections})
    results = [scene for scene in run.scenes if scene.is_searched]
    index_rows: list[Sequence[object]] = [_INDEX_HEADER]
    used_stems, exported_count = set(_RESERVED_STEMS), 0
    with (
        convert_storage_errors(run.directory),
        tempfile.TemporaryDirectory(prefix=".kcpnet-", suffix=".partial", dir=run.directory) as staging_directory,
        create_progress_bar("Labels", total=len(results), unit="scene") as progress_bar,
    ):
        writers = {
            name: DATASET_WRITERS[name](Path(staging_directory, name), class_names or [DEFAULT_CLASS_NAME])
            for name in formats
        }
        for result in results:
            export_scene = partial(_export_scene, run.directory, result, list(writers.values()), used_stems, index_rows)
            if error := capture_error(result.fields["image"], export_scene):
                logger.warning(f"The labels are incomplete for {result.fields['image']}: {error}")
            else:
                exported_count += 1
            progress_bar.update()
        for name, writer in writers.items():
            writer.finish()
            write_output(writer.directory / "index.csv", format_csv(index_rows))
            with lock_names(run.directory):
                path = run.paths[f".{name}"] = _select_directory(run, name)
                if path.exists():
                    path.rename(Path(staging_directory, f"replaced-{name}"))
                writer.directory.rename(path)
    paths = " and ".join(str(run.paths[f".{name}"]) for name in formats)
    run.summary.append(
        f"{len(index_rows) - 1} labeled images of {exported_count} of {len(run.scenes)} inputs are in {paths}"
    )


def _export_scene(
    directory: Path,
    result: RunScene,
    writers: list[DatasetWriter],
    used_stems: set[str],
    index_rows: list[Sequence[object]],
) -> None:
    """Pass the images of one scene to `writers`, and append their rows to `index_rows`."""
    # One flat directory suits every tool. A dot would be taken for the start of the suffix.
    scene_stem = re.sub(r"[^\w-]", "_", result.name).encode()[:_MAX_STEM_BYTES].decode(errors="ignore")
    with _open_searched_scene(directory, result) as scene:
        for image in iter_label_images(result, scene):
            offset = "" if image.window == scene.extent else f"_x{image.window.x}_y{image.window.y}"
            stem = allocate_name(scene_stem + offset, used_stems)
            with convert_storage_errors(directory):
                for writer in writers:
                    writer.add_image(stem, image)
            index_rows.append((stem + image.suffix, result.fields["image"], result.name, *image.window))


def _open_searched_scene(directory: Path, result: RunScene) -> Scene:
    """Open a result's scene with the bands and the calibration that the model received."""
    fields, state = result.fields, read_state(directory / result.name)
    source = fields["image"]
    if state and not is_url(source):
        source = state.source  # It is absolute.
        if SourceVersion(Path(source)).digest != state.source_digest:
            raise ImageryError(f"{source} is missing or has changed since its search; run `kcpnet detect` again")
    create_options = partial(Reading, sensor=fields.get("sensor"))
    if override := next((each for each in fields.get("calibration", ()) if each["source"] == "option"), None):
        unit = override["unit"] if override["unit"] in RADAR_UNITS else None
        create_options = partial(create_options, scale=override["scale"], offset=override["offset"], unit=unit)
    with suppress(KCPNetError):  # Explicit bands would disable an image's palette and transparency.
        scene = open_scene(source, create_options())
        if scene.provenance.bands == fields.get("bands"):
            return _check_size(scene, result)
        scene.close()
    return _check_size(open_scene(source, create_options(fields.get("bands"))), result)


def _check_size(scene: Scene, result: RunScene) -> Scene:
    """Return `scene`, or close it and raise ImageryError if it does not have the pixel grid of `result`."""
    width, height = result.fields.get("width"), result.fields.get("height")
    if (scene.width, scene.height) != (width, height):
        scene.close()
        raise ImageryError(f"it has {scene.width}×{scene.height} pixels, but its result has {width}×{height}")
    return scene


def _iter_dataset_files(directory: Path) -> Iterator[Path]:
    return (path for path in directory.rglob("*") if not path.is_dir() and path.parent.name != STATE_DIRECTORY_NAME)


def _select_directory(run: Run, format_name: str) -> Path:
    """Return the first of RUN.FORMAT, RUN-2.FORMAT, ... that is missing, or is an export with no edited or new file."""
    for number in count(1):
        name = f"{run.name}-{number}" if number > 1 else run.name
        path = run.directory / f"{name}.{format_name}"
        if path.is_symlink() or (number > 1 and get_manifest_path(run.directory, name).exists()):
            continue
        if not path.exists() or (
            is_unmodified_output(path / "index.csv") and all(map(is_unmodified_output, _iter_dataset_files(path)))
        ):
            break
    if number > 1:
        logger.warning(f"Keeping {run.name}.{format_name}, which KCPNet may not overwrite; writing {path.name} instead")
    return path
