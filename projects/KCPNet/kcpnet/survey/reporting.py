"""The one path from stored results to a run's tables and HTML report."""

import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, count
from pathlib import Path
from typing import Any, NamedTuple

from ..ais import Paths, create_ais_stages, serialize_ais_arguments
from ..errors import ConfigError
from ..results.geopackage import encode_geopackage, has_sqlite_sidecar
from ..results.layers import build_layers, format_geojson
from ..results.report import render_report
from ..results.run import Run, RunScene, Stage
from ..results.schema import DETECTION_COLUMNS, RUN_LEVEL_DETECTION_KEYS, RUN_LEVEL_SCENE_KEYS, SCENE_COLUMNS
from ..results.writers import format_table
from ..utils.export_formats import DATASET_FORMATS, parse_export_formats
from ..utils.files import (
    can_overwrite,
    convert_storage_errors,
    is_unmodified_output,
    remove_unmodified_output,
    write_output,
)
from .duplicates import mark_duplicates
from .loading import COMBINED_RUN_NAME, load_run, select_manifest
from .manifest import Manifest, get_manifest_path, read_manifests
from .store import update_result_files
from .zones import add_zone_table, assign_zones

logger = logging.getLogger(__name__)

# A report that does not write one of these deletes it, because it would appear to describe the new tables.
_OPTIONAL_SUFFIXES = (".zones.csv", ".zones.png", ".undetected.csv", ".ais_accuracy.csv")


class _Annotations(NamedTuple):
    """The run-level keys of a scene and of each of its detections."""

    fields: dict[str, Any]
    records: list[dict[str, Any]]


def build_report(
    directory: str | os.PathLike,
    run_name: str | None = None,
    stages: Sequence[Stage] = (),
    *,
    ais: Paths | None = None,
    ais_columns: Mapping[str, str] | None = None,
    infrastructure: Paths | None = None,
    export: str | Sequence[str] = (),
) -> Run:
    """Write the tables and the HTML report of stored results again, as `kcpnet report` does.

    Args:
        directory: the output directory of `run_survey` or `kcpnet detect`, of any release.
        run_name: the run to report. By default, it is the latest result of every scene in `directory`.
        stages: see `run_survey`, as for the next three.
        ais: AIS files. None selects those of the run's latest command, and an empty sequence none.
        ais_columns: their column names by field.
        infrastructure: files of fixed structures, with the same default as `ais`.
        export: see `run_survey`. Scenes are opened only for the formats that have images.

    Returns:
        The run, with the `paths` that were written.

    Raises:
        OutputError: if `directory` holds no such results, or is full or read-only.
        ConfigError: if one of the run's earlier AIS or infrastructure files is needed and missing.
    """
    directory, export_formats = Path(directory), parse_export_formats(export)
    manifest = select_manifest(directory, run_name)
    new_arguments = serialize_ais_arguments(ais, ais_columns, infrastructure)
    reused_paths = {
        name: paths
        for name in ("ais", "infrastructure")
        if name not in new_arguments and (paths := manifest.ais_arguments.get(name))
    }
    for name, paths in reused_paths.items():
        if missing_path := next((path for path in paths if not Path(path).exists()), None):
            raise ConfigError(
                f"the run's --{name} file {missing_path} is missing; "
                f"pass its new path with --{name}, or --no-{name} to report without it"
            )
    ais_stages = create_ais_stages(**manifest.ais_arguments | new_arguments)
    run = report_run(directory, manifest, [*ais_stages, *stages], export_formats)
    run.summary += [f"Used the run's earlier --{name} files again" for name in reused_paths]
    if new_arguments:
        _store_ais_arguments(directory, manifest.name, new_arguments)
    return run


def _store_ais_arguments(directory: Path, run_name: str, arguments: dict[str, Any]) -> None:
    """Update `Manifest.ais_arguments` of each run that the report `run_name` covers."""
    with convert_storage_errors(directory):
        for manifest in read_manifests(directory):
            if run_name in (manifest.name, COMBINED_RUN_NAME):
                manifest.ais_arguments |= arguments
                manifest.write(directory)


def report_run(directory: Path, manifest: Manifest, stages: Sequence[Stage], export_formats: Sequence[str] = ()) -> Run:
    """Load the run that `manifest` lists, apply the built-in stages and `stages`, and write its files."""
    run = load_run(directory, manifest)
    stored_annotations = list(map(_get_annotations, run.scenes))
    for scene in run.scenes:
        _set_annotations(scene.fields, scene.detections, _Annotations({}, [{}] * len(scene.detections)))
    for stage in (mark_duplicates, assign_zones, *stages, add_zone_table):
        stage(run)
    _log_removed_annotations(run, stored_annotations)
    with convert_storage_errors(directory):
        write_run(run, export_formats)
        for scene, stored in zip(run.scenes, stored_annotations, strict=True):
            if scene.has_result and (annotations := _get_annotations(scene)) != stored:
                _write_annotations(directory / scene.name, annotations)
    if run.scenes and (dataset_formats := [name for name in export_formats if name in DATASET_FORMATS]):
        from .datasets import write_datasets  # noqa: PLC0415 - Other runs do not need its imports.

        write_datasets(run, dataset_formats)
    return run


def _log_removed_annotations(run: Run, stored_annotations: Sequence[_Annotations]) -> None:
    """Warn if the command lacks an option whose keys the stored results have."""

    def has_listed_structure(records: Iterable[dict[str, Any]]) -> bool:
        return any(record.get("infrastructure") == "listed" for record in records)

    had_ais_table = is_unmodified_output(run.directory / f"{run.name}.undetected.csv")  # It outlasts a new search.
    if "undetected" not in run.tables and (had_ais_table or any("ais" in each.fields for each in stored_annotations)):
        logger.warning("Removing the earlier AIS statuses; `kcpnet report DIR --ais FILE` computes them again")
    had_listed_structure = any(has_listed_structure(stored.records) for stored in stored_annotations)
    if had_listed_structure and not any(has_listed_structure(scene.detections) for scene in run.scenes):
        logger.warning("Removing the earlier --infrastructure flags, because no file of this command lists them")


def write_run(run: Run, export_formats: Sequence[str] = ()) -> None:
    """Write the files that cover the whole run, and set `run.paths`."""
    layers = build_layers(run)
    contents: dict[str, str | bytes] = {
        ".csv": format_table(DETECTION_COLUMNS, run.iter_detection_rows()),
        ".scenes.csv": format_table(SCENE_COLUMNS, chain((scene.to_row() for scene in run.scenes), run.video_rows)),
        **{f".{key}.csv": format_table(*table) for key, table in run.tables.items()},
        ".html": render_report(run),
        ".gpkg": encode_geopackage(layers),
    }
    if "geojson" in export_formats or _has_export(run, ".ships.geojson"):
        contents[".ships.geojson"] = format_geojson(layers)
    if "kmz" in export_formats or _has_export(run, ".kmz"):
        from ..results.kmz import encode_kmz  # noqa: PLC0415 - Other runs do not need its imports.

        contents[".kmz"] = encode_kmz(layers, run.name)
    if "zones" in run.tables:
        from .zone_chart import render_zone_chart  # noqa: PLC0415 - Matplotlib takes 0.3 s to import.

        if chart := render_zone_chart(run.tables["zones"].rows):
            contents[".zones.png"] = chart
    if run.video_rows and not run.scenes:  # The other files would be empty, as if the videos showed no ships.
        contents = {".scenes.csv": contents[".scenes.csv"]}
    for suffix in set(_OPTIONAL_SUFFIXES) - contents.keys():
        if _is_replaceable(path := run.directory / f"{run.name}{suffix}"):
            remove_unmodified_output(path)
    run.paths = {suffix: write_output(_select_path(run, suffix), content) for suffix, content in contents.items()}


def _has_export(run: Run, suffix: str) -> bool:
    """Return whether an earlier command wrote RUN`suffix`, which would be out of date unless it is written again."""
    path = run.directory / f"{run.name}{suffix}"
    return is_unmodified_output(path) and _is_replaceable(path)


def _is_replaceable(path: Path) -> bool:
    """Return whether `path` is neither the user's file, nor an open database, nor the GeoJSON file of a scene."""
    is_scene_file = path.suffix == ".geojson" and path.with_suffix(".json").exists()
    return can_overwrite(path) and not has_sqlite_sidecar(path) and not is_scene_file


def _select_path(run: Run, suffix: str) -> Path:
    """Return RUN`suffix`, or if that is the user's file, the first numbered path that is neither that nor a run's."""
    preferred_path = run.directory / f"{run.name}{suffix}"
    if _is_replaceable(preferred_path):
        return preferred_path
    names = (f"{run.name}-{number}" for number in count(2))
    paths = (run.directory / f"{name}{suffix}" for name in names if not get_manifest_path(run.directory, name).exists())
    path = next(filter(_is_replaceable, paths))
    logger.warning(f"Keeping {preferred_path}, which KCPNet may not overwrite; writing {path.name} instead")
    return path


def _get_annotations(scene: RunScene) -> _Annotations:
    return _Annotations(
        {key: scene.fields[key] for key in sorted(scene.fields.keys() & RUN_LEVEL_SCENE_KEYS)},
        [{key: record[key] for key in sorted(record.keys() & RUN_LEVEL_DETECTION_KEYS)} for record in scene.detections],
    )


def _set_annotations(fields: dict[str, Any], records: list[dict[str, Any]], annotations: _Annotations) -> None:
    """Replace the run-level keys of a scene's `fields` and `records`."""
    for key in RUN_LEVEL_SCENE_KEYS:
        fields.pop(key, None)
    fields |= annotations.fields
    for record, values in zip(records, annotations.records, strict=True):
        for key in record.keys() & RUN_LEVEL_DETECTION_KEYS:
            del record[key]
        record |= values


def _write_annotations(stem: Path, annotations: _Annotations) -> None:
    """Replace the run-level keys in a scene's JSON and GeoJSON files."""

    def update_document(document: dict[str, Any]) -> None:
        records = document.get("detections") or [each["properties"] for each in document.get("features", ())]
        _set_annotations(document, records, annotations)

    update_result_files(stem, update_document)
