"""The hidden list of a run's inputs, `.kcpnet/RUN.run`, from which its tables can be built again."""

import json
import logging
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..utils.files import STATE_DIRECTORY_NAME, atomic_write

logger = logging.getLogger(__name__)

_SUFFIX = ".run"
_ENTRY_KEYS = ("entries", "videos")


@dataclass
class ManifestEntry:
    """One input of a run.

    Attributes:
        image: the input as it was given, without credentials.
        source: its `get_source_key`.
        name: see `RunScene.name`. It is empty if the input could not be listed, or is excluded.
        min_run_start_ns: a stored result is stale if a run that started before this time wrote it.
        error: why the input failed, or None.
        video_fields: the values of a processed video in RUN.scenes.csv, by column.
        fields: the `RunScene.fields` that a catalog declares, which apply while there is no result.
    """

    image: str
    source: str
    name: str = ""
    min_run_start_ns: int = 0
    error: str | None = None
    video_fields: dict[str, Any] | None = None
    fields: dict[str, Any] = field(default_factory=dict)


@dataclass
class Manifest:
    """The inputs of a run.

    Attributes:
        name: see `Run.name`.
        inputs_digest: identifies the command's input arguments.
        start_ns: the POSIX time at which the run started, in nanoseconds.
        entries: one for each scene or failed input.
        polygons: the name, or None, and the hexadecimal WGS84 WKB of each polygon of the AOI.
        videos: one for each video.
        ais_arguments: the `serialize_ais_arguments` of the run's latest command, which a later report repeats.
    """

    name: str
    inputs_digest: str = ""
    start_ns: int = 0
    entries: list[ManifestEntry] = field(default_factory=list)
    polygons: list[tuple[str | None, str]] = field(default_factory=list)
    videos: list[ManifestEntry] = field(default_factory=list)
    ais_arguments: dict[str, Any] = field(default_factory=dict)

    def write(self, directory: Path) -> None:
        """Write the manifest atomically into the output `directory`."""
        content = vars(self) | {key: list(map(vars, getattr(self, key))) for key in _ENTRY_KEYS}
        with atomic_write(get_manifest_path(directory, self.name), durable=False) as file:
            file.write(json.dumps(content).encode())


def get_manifest_path(directory: Path, name: str) -> Path:
    """Return the path of the manifest of the run `name`."""
    return directory / STATE_DIRECTORY_NAME / f"{name}{_SUFFIX}"


def read_manifest(path: Path) -> Manifest | None:
    """Return a manifest, or None if it is missing or damaged."""
    try:
        content = json.loads(path.read_bytes())
        return Manifest(**content | {key: [ManifestEntry(**entry) for entry in content[key]] for key in _ENTRY_KEYS})
    except FileNotFoundError:
        return None
    except (KeyError, TypeError, ValueError) as error:
        logger.warning(f"Ignoring the damaged list of inputs {path} ({error})")
        return None


def read_manifests(directory: Path) -> list[Manifest]:
    """Return the manifests of all runs in `directory`, oldest first."""
    manifests = map(read_manifest, (directory / STATE_DIRECTORY_NAME).glob(f"*{_SUFFIX}"))
    return sorted(filter(None, manifests), key=lambda manifest: manifest.start_ns)
