"""The output files of one scene (JSON, GeoJSON and an annotated image), and the CSV tables of a run."""

import io
import json
from collections.abc import Iterable, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..inference.measurements import DetectionRecord, Measurements
from ..inference.scene_job import SceneResult
from ..utils.files import remove_unmodified_output, write_output
from ..utils.tables import format_csv
from .drawing import draw_detections
from .geojson import to_geojson_features
from .schema import Column, Row

SCENE_SUFFIXES = (".json", ".geojson", ".detections.jpg")
VIDEO_SUFFIXES = (".jsonl", ".detections.mp4")


def format_table(columns: Sequence[Column], rows: Iterable[Row]) -> str:
    """Return CSV text with a header. Unknown values are empty cells."""
    names = [column.name for column in columns]
    return format_csv(chain([names], (list(map(row.get, names)) for row in rows)))


class SceneFiles(NamedTuple):
    """The content of a scene's files, in the order of `SCENE_SUFFIXES`. Only a georeferenced scene has `geojson`."""

    document: str
    geojson: str | None
    image: bytes


def encode_scene_files(
    result: SceneResult, measurements: Measurements, records: list[DetectionRecord], fields: dict[str, Any]
) -> SceneFiles:
    """Serialize a scene's result, and draw its annotated image.

    Args:
        result: a result with previews.
        measurements: the measurements of `result.detections`.
        records: one record per detection.
        fields: the top-level keys of the JSON and GeoJSON files.
    """
    assert result.overview is not None
    document, geojson = format_result(fields | {"detections": records}), None
    if result.scene.georeference:
        features = to_geojson_features(measurements, records)
        geojson = format_result({"type": "FeatureCollection", **fields, "features": features})
    return SceneFiles(
        document, geojson, _encode_annotated_image(measurements, result.overview, result.model.class_names)
    )


def write_scene_files(stem: Path, files: SceneFiles) -> None:
    """Write `files` to `stem` with their `SCENE_SUFFIXES`, the JSON file last."""
    json_path, geojson_path, image_path = (Path(f"{stem}{suffix}") for suffix in SCENE_SUFFIXES)
    write_output(image_path, files.image)
    if files.geojson is None:
        remove_unmodified_output(geojson_path)  # The file of an earlier run would appear to describe this scene.
    else:
        write_output(geojson_path, files.geojson)
    write_output(json_path, files.document)


def format_result(document: dict[str, Any]) -> str:
    """Serialize the content of a scene's JSON or GeoJSON file."""
    return json.dumps({"detector": "kcpnet"} | document, allow_nan=False) + "\n"


def _encode_annotated_image(measurements: Measurements, overview: np.ndarray, class_names: list[str]) -> bytes:
    scene, (height, width) = measurements.scene, overview.shape[:2]
    detections = measurements.detections.scale(width / scene.width, height / scene.height)
    buffer = io.BytesIO()
    draw_detections(overview, detections, class_names).save(buffer, "JPEG", quality=92, subsampling=0)
    return buffer.getvalue()
