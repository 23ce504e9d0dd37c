"""A scene's stored result: NAME.json and its sibling files, and a hidden state file that commits them.

The state file, `.kcpnet/NAME.scene`, has a `SceneState` on its first line and the HTML report's preview on its second.
While a scene is being searched, it has only the `source` that claims NAME.
"""

import json
import zlib
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from ..errors import OutputError, wrap_errors
from ..imagery.geo.wgs84 import from_geojson_multipolygon
from ..inference.measurements import DetectionRecord
from ..results.run import GEOMETRY_KEYS, RunScene
from ..results.schema import DETECTION_COLUMNS, SceneStatus
from ..results.source_keys import compute_digest
from ..results.writers import SCENE_SUFFIXES, format_result
from ..utils.files import STATE_DIRECTORY_NAME, atomic_write, is_unmodified_output, write_output

STATE_SUFFIX = ".scene"

_ID_DIGITS = 15  # A million detections have two equal IDs with a probability of 4e-7.
_NUMBER_KEYS = frozenset(column.name for column in DETECTION_COLUMNS if column.dtype is not str)


@dataclass(frozen=True)
class SceneState:
    """What a stored result was computed from.

    Attributes:
        source: the `get_source_key` of the scene that owns the result's name.
        options_digest: `SearchOptions.digest`, or None if the result has not been committed.
        source_digest: `SourceVersion.digest`.
        remote_versions: the validator of each remote file that was read.
        run_start_ns: the `Manifest.start_ns` of the run that searched the scene.
        has_geojson: whether NAME.geojson was written.
        preview_crc: the CRC-32 of the state file's second line.
    """

    source: str
    options_digest: str | None = None
    source_digest: str | None = None
    remote_versions: dict[str, str | None] = field(default_factory=dict)
    run_start_ns: int = 0
    has_geojson: bool = False
    preview_crc: int | None = None

    @property
    def is_committed(self) -> bool:
        """Whether all files of the result were written."""
        return self.options_digest is not None


def get_state_path(stem: Path) -> Path:
    """Return the state file of the result whose files start with `stem`."""
    return stem.parent / STATE_DIRECTORY_NAME / f"{stem.name}{STATE_SUFFIX}"


def read_state(stem: Path) -> SceneState | None:
    """Return a result's state, or None if it is missing or damaged."""
    with suppress(OSError, TypeError, ValueError), get_state_path(stem).open("rb") as file:
        return SceneState(**json.loads(file.readline()))
    return None


def write_state(stem: Path, state: SceneState, preview: dict[str, Any] | None = None) -> None:
    """Replace a result's state file atomically."""
    path, preview_line = get_state_path(stem), json.dumps(preview, separators=(",", ":")).encode()
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path, durable=False) as file:
        file.write(json.dumps(asdict(replace(state, preview_crc=zlib.crc32(preview_line)))).encode() + b"\n")
        file.write(preview_line)


def _read_preview_line(stem: Path, state: SceneState) -> bytes | None:
    with suppress(OSError):
        line = get_state_path(stem).read_bytes().partition(b"\n")[2]
        return line if zlib.crc32(line) == state.preview_crc else None
    return None


def _read_preview(stem: Path, state: SceneState | None) -> dict[str, Any] | None:
    """The preview has one entry per detection, so it does not apply to a JSON file that the user has edited."""
    line = _read_preview_line(stem, state) if state and is_unmodified_output(Path(f"{stem}.json")) else None
    return json.loads(line) if line else None


def update_result_files(stem: Path, update_document: Callable[[dict[str, Any]], None]) -> None:
    """Change a scene's GeoJSON and JSON files, unless the user has edited them or an earlier release wrote them."""
    json_path = Path(f"{stem}.json")
    if not is_unmodified_output(json_path):
        return
    for path in filter(is_unmodified_output, (Path(f"{stem}.geojson"), json_path)):
        document = json.loads(path.read_bytes())
        if "status" in document:
            update_document(document)
            write_output(path, format_result(document))


def transfer_result(stem: Path, state: SceneState, image: str, source_key: str) -> SceneState:
    """Record that a result's scene now has the path `image` and `source_key`, and return the new state."""
    update_result_files(stem, lambda document: document.update(image=image))
    state, preview_line = replace(state, source=source_key), _read_preview_line(stem, state)
    write_state(stem, state if preview_line else SceneState(source_key), json.loads(preview_line or "null"))
    return state


def is_result_intact(stem: Path, state: SceneState) -> bool:
    """Return whether no file of a result is missing or damaged. The user may have corrected its GeoJSON file."""
    json_path, geojson_path, image_path = (Path(f"{stem}{suffix}") for suffix in SCENE_SUFFIXES)
    if not (is_unmodified_output(json_path) and is_unmodified_output(image_path) and _read_preview_line(stem, state)):
        return False
    if not state.has_geojson or is_unmodified_output(geojson_path):
        return True
    with suppress(OSError, TypeError, ValueError):
        return "features" in json.loads(geojson_path.read_bytes())
    return False


def assign_ids(name: str, time: str | None, records: list[DetectionRecord]) -> None:
    """Give each record that has no `id` one that depends only on the scene's `name` and `time`, and on its pixel."""
    pixel_counts: Counter[tuple[int, int]] = Counter()
    for record in records:
        x0, y0, x1, y1 = record["box"]
        pixel = int((x0 + x1) / 2), int((y0 + y1) / 2)
        pixel_counts[pixel] += 1
        if "id" not in record:
            # The letter keeps a spreadsheet from reading it as a number.
            record["id"] = "d" + compute_digest([name, time, pixel, pixel_counts[pixel]])[:_ID_DIGITS]


def load_scene(directory: Path, name: str, state: SceneState | None) -> RunScene:
    """Read the result `directory`/`name`.json, which any release may have written and the user may have edited.

    Raises:
        OutputError: if it is unreadable or not a result.
    """
    stem = directory / name
    with wrap_errors(f"{stem}.json is not a valid result", OutputError):
        fields = json.loads(Path(f"{stem}.json").read_bytes())
        records = fields.pop("detections")
        if "status" not in fields and not records:
            fields["warning"] = "an earlier release wrote this result, and did not record what was searched"
        fields |= {"image": str(fields["image"]), "status": SceneStatus(fields.get("status", "ok")).value}
        for record in records:
            if not all(isinstance(record[key], int | float) for key in (record.keys() & _NUMBER_KEYS) | {"score"}):
                raise ValueError(f"a detection has a value that is not a number: {record}")
        assign_ids(name, fields.get("time"), records)
        geometries = {key: from_geojson_multipolygon(fields.pop(key)) for key in GEOMETRY_KEYS if fields.get(key)}
        return RunScene(name, fields, records, read_preview=partial(_read_preview, stem, state), **geometries)
