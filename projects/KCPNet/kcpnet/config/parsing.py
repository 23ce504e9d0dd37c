"""Parsing of YAML config files and of command-line values, which is more lenient than yacs' and runs no code."""

import ast
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from ..errors import ConfigError
from .nodes import flatten_config

_BASE_KEY = "_BASE_"


def read_yaml_with_bases(path: Path, descendants: Sequence[Path] = ()) -> Iterator[tuple[Path, dict[str, Any]]]:
    """Read a config file and its `_BASE_` files. Unlike Detectron2, this accepts only local files and safe YAML.

    Args:
        path: the YAML file.
        descendants: the resolved paths of the files that inherit from `path`, to detect a cycle.

    Yields:
        Each file's path and its unparsed values by dotted key, in merge order: `path` comes last.
    """
    if path.resolve() in descendants:
        raise ConfigError(f"{path} is its own {_BASE_KEY}")
    try:
        with path.open("rb") as file:
            document = yaml.safe_load(file)
        if not isinstance(document, dict):
            raise ConfigError("expected a mapping with KEY: VALUE lines")
        raw_values = flatten_config(document)
    except (ConfigError, OSError, RecursionError, ValueError, yaml.YAMLError) as error:
        raise ConfigError(f"{path} is not a readable config: {error}") from error
    bases = raw_values.pop(_BASE_KEY, [])
    for base in bases if isinstance(bases, list) else [bases]:
        base_path = path.parent / Path(str(base)).expanduser()
        if not base_path.is_file():
            raise ConfigError(f"{path}: its {_BASE_KEY} {base!r} is not a local file")
        yield from read_yaml_with_bases(base_path, [*descendants, path.resolve()])
    yield path, raw_values


def _parse_literal(text: str) -> Any:
    """Parse a Python literal, as Detectron2 does, or else a YAML value such as `[val]` or `true`."""
    for parse in (ast.literal_eval, yaml.safe_load):
        with suppress(MemoryError, RecursionError, SyntaxError, TypeError, ValueError, yaml.YAMLError):
            return parse(text)
    return text


def _parse_floats(value: Any) -> Any:
    """Convert the numeric strings in a nested list, because YAML parses `1e-3` as a string."""
    if isinstance(value, list | tuple):
        return type(value)(map(_parse_floats, value))
    with suppress(ValueError):
        return float(value) if isinstance(value, str) else value
    return value


def coerce_value(value: Any, default: Any) -> Any:
    """Convert `value` to the type of `default` if that is lossless. Validation rejects what remains mismatched."""
    expected_type = type(default)
    if isinstance(value, str) and (expected_type is not str or value.startswith(("'", '"'))):
        value = _parse_literal(value)
    if expected_type in (list, tuple) and isinstance(value, list | tuple):
        is_numeric = default and not isinstance(default[0], str)
        return expected_type(_parse_floats(value) if is_numeric else value)
    if type(value) is int and expected_type in (float, str):
        return expected_type(value)
    if type(value) is float and expected_type is int and value.is_integer():
        return int(value)
    return value
