"""A run in memory: the stored results of its scenes, which stages annotate and writers read."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import shapely

from ..imagery.acquisition_time import parse_time
from ..inference.measurements import DetectionRecord
from .schema import SCENE_COLUMNS, Column, Row, SceneStatus, is_counted_ship, to_detection_row

GEOMETRY_KEYS = ("footprint", "searched_area", "clear_area")
# Adjacent Landsat rows and Sentinel-1 slices are 25 s apart, and the next pass of a sensor ten minutes or more.
MAX_PASS_GAP_SECONDS = 120


class Table(NamedTuple):
    """Rows, and the columns in which to write them."""

    columns: Sequence[Column]
    rows: Sequence[Row]


@dataclass(eq=False)
class RunScene:
    """One input of a run, with its stored result if it has one.

    Geometries are valid, in WGS84 degrees and cut at the antimeridian. They are None if they are unknown.

    Attributes:
        name: the path of its files relative to the output directory, without their suffixes.
        fields: the top-level keys of NAME.json, except for `detections` and `GEOMETRY_KEYS`. Only `image` and `status`
            are always present. A failed input has `error`.
        detections: its records, by descending score. Each has an `id`.
        footprint: the outline of the scene.
        searched_area: the part of `footprint` that is in the AOI and the water mask, and is not nodata.
        clear_area: the part of `searched_area` that the product's mask shows to be free of cloud.
        read_preview: returns the stored images and view coordinates for the HTML report, or None if there are none.
    """

    name: str
    fields: dict[str, Any]
    detections: list[DetectionRecord] = field(default_factory=list)
    footprint: shapely.Geometry | None = None
    searched_area: shapely.Geometry | None = None
    clear_area: shapely.Geometry | None = None
    read_preview: Callable[[], dict[str, Any] | None] = lambda: None

    @property
    def status(self) -> SceneStatus:
        """The outcome for this input."""
        return SceneStatus(self.fields["status"])

    @property
    def has_result(self) -> bool:
        """Whether NAME.json holds this input's result."""
        return self.status not in (SceneStatus.EXCLUDED, SceneStatus.FAILED, SceneStatus.PENDING)

    @property
    def is_searched(self) -> bool:
        """Whether the model ran on pixels that could show a ship."""
        return self.status in (SceneStatus.OK, SceneStatus.CLOUDY)

    @cached_property
    def time(self) -> datetime | None:
        """The acquisition time in UTC."""
        return parse_time(self.fields.get("time"))

    def to_row(self) -> Row:
        """Return the values of `SCENE_COLUMNS`. The counts are None unless the scene was searched."""
        row = {column.name: self.fields.get(column.name) for column in SCENE_COLUMNS}
        row |= {"name": self.name, "message": self.fields.get("error") or self.fields.get("warning")}
        if self.is_searched:
            row |= {"ship_count": sum(map(is_counted_ship, self.detections)), "detection_count": len(self.detections)}
        return row


@dataclass(eq=False)
class Run:
    """The results of one `detect` command, or all results in a directory.

    Attributes:
        name: the stem of the files that cover the whole run.
        directory: the output directory.
        scenes: one for each input, in order, including those that failed or were not reached.
        aoi: the area of interest in WGS84 degrees, or None.
        zones: the named polygons of `aoi`, by name.
        tables: the tables that stages add, each of which is written as RUN.KEY.csv.
        summary: the lines that stages add to the command's output.
        paths: the files that have been written for the whole run, by suffix, such as ".scenes.csv".
        video_rows: the values of `SCENE_COLUMNS` for each video, which is not in `scenes`.
    """

    name: str
    directory: Path
    scenes: list[RunScene]
    aoi: shapely.Geometry | None = None
    zones: dict[str, shapely.Geometry] = field(default_factory=dict)
    tables: dict[str, Table] = field(default_factory=dict)
    summary: list[str] = field(default_factory=list)
    paths: dict[str, Path] = field(default_factory=dict)
    video_rows: list[Row] = field(default_factory=list)

    def iter_detection_rows(self) -> Iterator[Row]:
        """Yield the values of `DETECTION_COLUMNS` for each detection, in the order of the scenes."""
        for scene in self.scenes:
            for record in scene.detections:
                yield to_detection_row(scene.fields["image"], record)


Stage = Callable[[Run], None]  # Adds run-level keys to the records and fields, and may add tables and summary lines.


def group_passes(scenes: Iterable[RunScene]) -> list[list[RunScene]]:
    """Group the scenes that have a time by sensor and pass. The passes are in time order, and their scenes as given."""
    timed_scenes = [(scene.time.timestamp(), index, scene) for index, scene in enumerate(scenes) if scene.time]
    passes: list[list[tuple[int, RunScene]]] = []
    latest_passes: dict[str | None, tuple[float, list[tuple[int, RunScene]]]] = {}
    for timestamp, index, scene in sorted(timed_scenes):
        sensor = scene.fields.get("sensor")
        latest_timestamp, members = latest_passes.get(sensor, (-math.inf, []))
        if timestamp - latest_timestamp > MAX_PASS_GAP_SECONDS:
            passes.append(members := [])
        members.append((index, scene))
        latest_passes[sensor] = timestamp, members
    return [[scene for _, scene in sorted(members)] for members in passes]
