"""Locating the files that a STAC item's assets refer to."""

import re
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import unquote, urljoin, urlsplit

from ..io.http import is_url
from ..io.providers import is_s3_url
from ..io.storage import LocalFile, RemoteFile, StoredFile
from .naming import get_file_patterns

_METADATA_SUFFIXES = (".xml", ".txt", ".json", ".safe")
_MAX_SAVED_DEPTH = 4  # The number of an href's last path components that a download may have kept.


class AssetLocator:
    """Resolves the hrefs of one item.

    Args:
        item: the parsed item.
        item_file: the file that contains the item, against which relative hrefs are resolved.
        has_siblings: whether `item_file` contains other items too.
    """

    def __init__(self, item: dict[str, Any], item_file: StoredFile, has_siblings: bool = False) -> None:
        self._item_id, self._item_file = str(item.get("id") or ""), item_file
        self._is_only_item: bool | None = False if has_siblings else None

    def resolve_asset(self, asset: dict[str, Any]) -> StoredFile | None:
        """Return the asset's file if it is at a URL, or if both it and the item are local."""
        hrefs = [asset["href"], *(alternate.get("href", "") for alternate in asset.get("alternate", {}).values())]
        # A catalog that offers both usually has a private or requester-pays bucket.
        files = (self._resolve_href(href) for href in sorted(filter(None, hrefs), key=is_s3_url))
        return next(filter(None, files), None)

    def list_metadata(self, assets: list[dict[str, Any]], band_files: list[StoredFile]) -> list[StoredFile]:
        """Return the metadata files among `assets`.

        A file that the item's fields can replace is listed only if it was saved, or is on the server of the bands.
        Otherwise it could require a network or a login that the bands do not.
        """
        is_saved = any(isinstance(file, LocalFile) for file in band_files)
        band_hosts = {urlsplit(file.url).netloc for file in band_files if isinstance(file, RemoteFile)}
        metadata = []
        for asset in assets:
            path = PurePosixPath(urlsplit(asset["href"]).path)
            if path.suffix.lower() not in _METADATA_SUFFIXES:
                continue
            # Some catalogs list Sentinel-1's interference report in place of the annotation, which is beside it.
            href = re.sub(r"(?<=annotation/)rfi/rfi-", "", asset["href"])
            file = self.resolve_asset(asset if href == asset["href"] else {"href": href})
            if isinstance(file, RemoteFile):
                is_available = not is_saved and urlsplit(file.url).netloc in band_hosts
            else:
                is_available = isinstance(file, LocalFile) and file.path.is_file()
            is_required = any(re.fullmatch(get_file_patterns().metadata_directory, part) for part in path.parts)
            if file and (is_available or is_required):
                metadata.append(file)
        return metadata

    def _resolve_href(self, href: str) -> StoredFile | None:
        parts = urlsplit(href)
        if isinstance(self._item_file, RemoteFile) and not parts.scheme:
            scheme, _, location = self._item_file.url.partition(":")
            href = scheme + urljoin(f"http:{location}", href).removeprefix("http")  # `urljoin` ignores an s3 base.
        elif isinstance(self._item_file, LocalFile):
            directory, path = self._item_file.path.parent, unquote(parts.path)
            if parts.scheme in ("", "file"):
                return LocalFile(directory / href if (directory / href).is_file() else directory / path)
            if saved_path := self._find_saved_copy(directory, PurePosixPath(path)):
                return LocalFile(saved_path)
        return RemoteFile(href) if is_url(href) else None

    def _find_saved_copy(self, directory: Path, path: PurePosixPath) -> Path | None:
        """Return the copy of the remote `path` in `directory`, unless it could belong to another item."""
        parts = [part for part in path.parts[1:] if part != ".."][-_MAX_SAVED_DEPTH:]
        tails = [PurePosixPath(*parts[index:]) for index in range(len(parts))]
        if self._item_id and PurePosixPath(self._item_id).name == self._item_id != "..":
            tails += [self._item_id / tail for tail in tails]
        for tail in tails:
            if (directory / tail).is_file() and (self._identifies_item(tail) or self._is_only_item_in(directory)):
                return directory / tail
        return None

    def _identifies_item(self, path: PurePosixPath) -> bool:
        """Return whether `path` contains the item's ID or a provider's name of an acquisition, unlike B04.tif."""
        has_id = self._item_id and re.search(rf"(^|/){re.escape(self._item_id)}[/_.]", str(path))
        return bool(has_id or re.search(get_file_patterns().file_prefix, path.name, re.I))

    def _is_only_item_in(self, directory: Path) -> bool:
        if self._is_only_item is None:
            other_paths = (path for path in directory.glob("*.json") if path != self._item_file.path)
            self._is_only_item = not any(b'"assets"' in LocalFile(path).read_bytes() for path in other_paths)
        return self._is_only_item
