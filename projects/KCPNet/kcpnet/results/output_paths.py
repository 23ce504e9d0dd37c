"""Output paths for a batch of inputs that collide with no input, no user file and no other output."""

import logging
import os
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from itertools import count
from pathlib import Path
from typing import NamedTuple, TypeVar

from ..errors import ImageryError, KCPNetError, OutputError, wrap_errors
from ..imagery.discovery import get_scene_stem, is_video, scan_directory
from ..imagery.io.http import is_url, redact_url
from ..imagery.io.storage import list_files
from ..imagery.products.stac_collections import list_item_sources
from ..utils.export_formats import DATASET_FORMATS
from ..utils.files import STATE_DIRECTORY_NAME, atomic_write, can_overwrite, is_unmodified_output
from .source_keys import get_source_key

logger = logging.getLogger(__name__)

T = TypeVar("T")
Source = str | Path  # A URL, or the path of a file or product.
SourceT = TypeVar("SourceT", bound=Source)

_MAX_RUN_NAME_LENGTH = 100


def capture_error(source: Source, function: Callable[[], T]) -> T | KCPNetError:
    """Call `function` and return its result or its exception, so that one input does not abort a batch.

    An exception of another type than `KCPNetError` is wrapped in one that names `source`. An `OutputError` is raised,
    because the other inputs would fail too.
    """
    try:
        with wrap_errors(f"cannot process {redact_url(source)}"):
            return function()
    except OutputError:
        raise
    except KCPNetError as error:
        return error


class InputListing(NamedTuple):
    """The scenes and videos in a command's inputs.

    Attributes:
        scene_stems: the preferred path of each scene's outputs, without their suffixes. Several may be equal.
        video_stems: the same for each video.
        failures: the error of each input in which no scene could be listed.
        run_name: the preferred stem of the outputs that cover all scenes.
    """

    scene_stems: dict[Source, Path]
    video_stems: dict[Path, Path]
    failures: dict[Source, KCPNetError]
    run_name: str


def list_inputs(inputs: Sequence[Source], output_directory: Path, suffixes: tuple[str, ...]) -> InputListing:
    """List the scenes and videos in `inputs`. Their outputs mirror the subdirectories of an input directory.

    Args:
        inputs: files, products, directories or URLs.
        output_directory: the root of the outputs.
        suffixes: the suffixes of the command's outputs, by which those of an earlier run are skipped.
    """
    listing = InputListing({}, {}, {}, "")
    for source in inputs:
        stems = capture_error(source, partial(_list_preferred_stems, source, output_directory, suffixes))
        if isinstance(stems, KCPNetError):
            listing.failures[source] = stems
            continue
        for path, stem in stems.items():
            if isinstance(path, Path) and is_video(path) and not path.is_dir():
                listing.video_stems[path] = stem
            else:
                listing.scene_stems[path] = stem
    listed_inputs = [source for source in inputs if source not in listing.failures]
    return listing._replace(run_name=_make_run_name(listed_inputs))


def _list_preferred_stems(source: Source, output_directory: Path, suffixes: tuple[str, ...]) -> dict[Source, Path]:
    """Map each scene and video in `source` to its output stem, ignoring collisions."""
    if (item_sources := list_item_sources(source)) or is_url(source):
        return {scene: output_directory / get_scene_stem(scene) for scene in item_sources or [source]}
    root = Path(source)
    paths = [*scan_directory(root), *filter(is_video, list_files(root))] if root.is_dir() else [root]
    # In a directory, a file with a compound suffix such as .detections.jpg is the output of an earlier run.
    compound_suffixes = tuple(suffix for suffix in suffixes if suffix.count(".") > 1)
    stems: dict[Source, Path] = {}
    for path in paths:
        if path == root or not (path.name.endswith(compound_suffixes) or _is_exported_image(path, root)):
            subdirectory = path.parent.relative_to(root) if root in path.parents else Path()
            stems[path] = output_directory / subdirectory / get_scene_stem(path)
    if not stems:
        raise ImageryError(f"found no images in {root}")
    return stems


def _is_exported_image(path: Path, root: Path) -> bool:
    """Return whether `path` is in a dataset that `--export` wrote below the input directory `root`."""
    is_in_dataset = len(path.parts) > len(root.parts) + 2 and path.parts[-3].rpartition(".")[2] in DATASET_FORMATS
    return is_in_dataset and is_unmodified_output(path)


def _make_run_name(inputs: list[Source]) -> str:
    """Derive the name from the inputs, so that runs that share an output directory keep each other's reports."""
    first_name = get_scene_stem(inputs[0])[:_MAX_RUN_NAME_LENGTH] if inputs else "run"
    return f"{first_name}-and-{len(inputs) - 1}-more" if len(inputs) > 1 else first_name


class StemAllocator:
    """Assigns output stems whose files collide with none of the inputs in `listing`."""

    def __init__(self, listing: InputListing) -> None:
        self._user_files: list[Path] = []  # Those that forced a number because they are not unmodified outputs.
        self._resolve_directory = cache(os.path.realpath)
        inputs = (*listing.scene_stems, *listing.video_stems)
        self._reserved_paths = {self._normalize_path(source) for source in inputs if isinstance(source, Path)}
        self._attempt_counts: Counter[tuple[Path, tuple[str, ...]]] = Counter()

    def reserve_stem(self, stem: Path, suffixes: tuple[str, ...]) -> bool:
        """Reserve `stem` with all `suffixes`, whatever files exist. Return False if any is already reserved."""
        normalized_stem = self._normalize_path(stem)
        paths = {normalized_stem + suffix for suffix in suffixes}
        is_available = self._reserved_paths.isdisjoint(paths)
        if is_available:
            self._reserved_paths |= paths
        return is_available

    def allocate_stem(
        self, preferred_stem: Path, suffixes: tuple[str, ...], claim_stem: Callable[[Path], bool] = lambda _: True
    ) -> Path:
        """Reserve and return the first of STEM, STEM-2, STEM-3, ... that is available with all `suffixes`.

        Args:
            preferred_stem: STEM.
            suffixes: the suffixes of the files that will be written.
            claim_stem: is called with a stem that is otherwise available, and returns False to reject it.
        """
        while True:
            self._attempt_counts[preferred_stem, suffixes] += 1
            number = self._attempt_counts[preferred_stem, suffixes]
            stem = Path(f"{preferred_stem}-{number}") if number > 1 else preferred_stem
            paths = {self._normalize_path(stem) + suffix for suffix in suffixes}
            if not self._reserved_paths.isdisjoint(paths):
                continue
            user_files = [path for suffix in suffixes if not can_overwrite(path := Path(f"{stem}{suffix}"))]
            self._user_files += user_files
            if not user_files and claim_stem(stem):
                self._reserved_paths |= paths
                return stem

    def log_user_files(self) -> None:
        """Warn once about all existing files that forced a number."""
        if files := self._user_files:
            others = f" and {len(files) - 1} more" if len(files) > 1 else ""
            logger.warning(f"Keeping {files[0]}{others}, which KCPNet may not overwrite; the new outputs are numbered")

    def _normalize_path(self, path: Path) -> str:
        directory, name = os.path.split(path)
        return f"{self._resolve_directory(directory)}/{name}".casefold()  # Many file systems are case-insensitive.


@dataclass(frozen=True)
class StemOwnership:
    """Keeps a command from replacing the outputs that an earlier one wrote for another input with the same stem.

    Attributes:
        suffixes: the suffixes of the files that are written for an input.
        owner_suffix: that of the hidden file in `.kcpnet/` that holds the `get_source_key` of a stem's input.
    """

    suffixes: tuple[str, ...]
    owner_suffix: str

    def assign_stems(self, preferred_stems: Mapping[SourceT, Path], allocator: StemAllocator) -> dict[SourceT, Path]:
        """Give each input the stem of its earlier outputs, or else claim one that holds no other input's outputs."""
        # Earlier outputs come first, so that the order of the inputs does not change any name.
        earlier_stems = {
            source: self._reserve_earlier_stem(source, stem, allocator) for source, stem in preferred_stems.items()
        }
        return {
            source: earlier_stems[source]
            or allocator.allocate_stem(stem, self.suffixes, partial(self._claim_stem, source))
            for source, stem in preferred_stems.items()
        }

    def release_unused_claims(self, stems: Iterable[Path]) -> None:
        """Free the stems of the inputs that failed or were not reached."""
        for stem in stems:
            if not self.has_outputs(stem):
                with suppress(OSError):
                    self._get_owner_path(stem).unlink()

    def has_outputs(self, stem: Path) -> bool:
        """Return whether `stem` exists with any of `suffixes`."""
        return any(os.path.lexists(f"{stem}{suffix}") for suffix in self.suffixes)

    def _get_owner_path(self, stem: Path) -> Path:
        return stem.parent / STATE_DIRECTORY_NAME / f"{stem.name}{self.owner_suffix}"

    def _read_owner(self, stem: Path) -> str | None:
        with suppress(OSError):
            return os.fsdecode(self._get_owner_path(stem).read_bytes())
        return None

    def _reserve_earlier_stem(self, source: Source, preferred_stem: Path, allocator: StemAllocator) -> Path | None:
        """Reserve the first of STEM, STEM-2, STEM-3, ... that `source` owns and may overwrite."""
        for number in count(1):
            stem = Path(f"{preferred_stem}-{number}") if number > 1 else preferred_stem
            owner = self._read_owner(stem)
            if owner is None and not self.has_outputs(stem):
                break
            paths = (Path(f"{stem}{suffix}") for suffix in self.suffixes)
            is_usable = owner == get_source_key(source) and all(map(can_overwrite, paths))
            if is_usable and allocator.reserve_stem(stem, self.suffixes):
                return stem
        return None

    def _claim_stem(self, source: Source, stem: Path) -> bool:
        """Record that `source` owns `stem`, unless another input does. Outputs without an owner may be any input's."""
        owner, key = self._read_owner(stem), get_source_key(source)
        if owner is not None or self.has_outputs(stem):
            return owner == key
        with suppress(OSError):  # The outputs then cannot be written either, and their error names the cause.
            self._get_owner_path(stem).parent.mkdir(parents=True, exist_ok=True)
            with atomic_write(self._get_owner_path(stem), durable=False) as file:
                file.write(os.fsencode(key))
        return True
