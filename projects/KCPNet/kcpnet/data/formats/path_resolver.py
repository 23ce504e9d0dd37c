"""Resolve paths that were written on another machine or for a case-insensitive file system."""

import os
from collections.abc import Iterator
from pathlib import Path

from .file_index import split_path
from .text import normalize_filename


class CaseInsensitiveResolver:
    """Resolves paths case-insensitively, preferring an exact match. Each directory is listed once and cached."""

    def __init__(self) -> None:
        self._entries_by_directory: dict[Path, dict[str, str]] = {}

    def _list_directory(self, directory: Path) -> dict[str, str]:
        """Map both the exact and the normalized name of each entry to its exact name."""
        if directory not in self._entries_by_directory:
            names = sorted(os.listdir(directory)) if os.path.isdir(directory) else []  # noqa: PTH112, PTH208
            entries = {normalize_filename(name): name for name in names} | {name: name for name in names}
            self._entries_by_directory[directory] = entries
        return self._entries_by_directory[directory]

    def resolve_child(self, directory: Path, name: str) -> Path | None:
        """Return the entry `name` of `directory`, or None if it does not exist."""
        entries = self._list_directory(directory)
        exact_name = entries.get(name) or entries.get(normalize_filename(name))
        return directory / exact_name if exact_name else None

    def resolve_parts(self, directory: Path, parts: list[str]) -> Path | None:
        """Return the path with the components `parts` relative to `directory`, or None if it does not exist."""
        path = directory
        for part in parts:
            child = Path(os.path.normpath(path / part)) if part == ".." else self.resolve_child(path, part)
            if child is None:
                return None
            path = child
        return path

    def resolve_candidates(self, reference: str, base_directories: list[Path], min_parts: int = 1) -> Iterator[Path]:
        """Find the existing paths that a reference may denote.

        Args:
            reference: a POSIX or Windows path. It often comes from another machine, so its trailing components are
                tried on their own too.
            base_directories: the directories that `reference` may be relative to, best first.
            min_parts: the minimum number of trailing components to try.

        Yields:
            Existing paths, best match first.
        """
        if Path(reference).is_absolute() and os.path.exists(reference):  # noqa: PTH110
            yield Path(reference)
        parts = split_path(reference)
        # Try without `..` first: Roboflow's paths have one too many, which could lead into another dataset.
        child_parts = [part for part in parts if part != ".."]
        trailing_parts = [child_parts[start:] for start in range(1, len(child_parts) - min_parts + 1)]
        for candidate_parts in (child_parts, parts, *trailing_parts):
            for directory in base_directories:
                if path := self.resolve_parts(directory, candidate_parts):
                    yield path
