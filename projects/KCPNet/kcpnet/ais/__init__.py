"""Matching detections with AIS tracks, and flagging fixed infrastructure. Both are stages of a run."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ..errors import ConfigError
from ..results.run import Stage
from .infrastructure import InfrastructureStage

Paths = str | os.PathLike | Sequence[str | os.PathLike]


def create_ais_stages(
    ais: Paths = (), ais_columns: Mapping[str, str] | None = None, infrastructure: Paths = ()
) -> list[Stage]:
    """Check the input files, and return the stages that use them.

    Args:
        ais: AIS files, or directories of them.
        ais_columns: their column names by field, if they are not recognized.
        infrastructure: vector files of fixed structures. Recurring targets are flagged without any.

    Raises:
        KCPNetError: if a file is unreadable, or an argument is invalid.
    """
    stages: list[Stage] = []
    if ais_paths := _list_paths(ais):
        from .stage import AisStage  # noqa: PLC0415 - DuckDB and SciPy take a second to import.

        stages.append(AisStage(ais_paths, ais_columns or {}))
    elif ais_columns:
        raise ConfigError("--ais-columns has no effect without --ais")
    return [*stages, InfrastructureStage(_list_paths(infrastructure))]


def serialize_ais_arguments(
    ais: Paths | None, ais_columns: Mapping[str, str] | None, infrastructure: Paths | None
) -> dict[str, Any]:
    """Return the arguments of `create_ais_stages` that are not None, by name, as JSON values with absolute paths."""
    arguments: dict[str, Any] = {
        name: [str(path.absolute()) for path in _list_paths(paths)]
        for name, paths in (("ais", ais), ("infrastructure", infrastructure))
        if paths is not None
    }
    if ais is not None or ais_columns is not None:  # An earlier mapping does not apply to other files.
        arguments["ais_columns"] = dict(ais_columns or {})
    return arguments


def _list_paths(paths: Paths) -> list[Path]:
    return list(dict.fromkeys(map(Path, [paths] if isinstance(paths, str | os.PathLike) else paths)))
