"""STAC ItemCollections, as a STAC API search returns them. Each item is a scene, with the source FILE#ITEM_ID."""

import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

from ...errors import ImageryError
from ..io.http import is_url
from ..io.providers import is_s3_url
from ..io.storage import RemoteFile, StoredFile, make_stored_file
from ..sensors.base import warn_once
from .naming import has_raster_suffix
from .product import Product
from .stac import load_json_object, stac_item_to_product
from .stac_source import ItemSource, encode_item_id


def list_item_sources(source: str | Path) -> list[str | Path]:
    """Return one source per item if `source` is an ItemCollection, or else an empty list.

    Raises:
        ImageryError: if `source` is an unreadable URL, invalid JSON or an empty ItemCollection.
    """
    file = make_stored_file(source)
    is_readable = isinstance(file, RemoteFile) or os.path.isfile(source)  # noqa: PTH113 - Accepts too long a name.
    if not is_readable or split_item_source(source) or has_raster_suffix(file.path) or file.detect_format() != "json":
        return []
    if isinstance(file, RemoteFile):
        return [ItemSource.from_item(f"{source}#{key}", key, item, file) for key, item in _iter_items(file)]
    return [Path(f"{source}#{key}") for key, _ in _iter_items(file)]


def split_item_source(source: str | os.PathLike) -> tuple[StoredFile, str] | None:
    """Return the (collection file, percent-encoded item ID) of a source of the form FILE#ITEM_ID, or else None."""
    if isinstance(source, ItemSource):
        return source.file, source.key
    location, _, key = os.fspath(source).rpartition("#")
    if not location or not key:
        return None
    file = make_stored_file(location if is_url(source) else Path(location))
    is_file = is_url(source) or (os.path.isfile(location) and not os.path.lexists(source))  # noqa: PTH113
    return (file, quote(unquote(key), safe="")) if is_file and not has_raster_suffix(file.path) else None


def open_collection_item(file: StoredFile, key: str | None = None) -> Product | None:
    """Open the item whose ID is `key`, or the only item. Return None if `file` is not an ItemCollection."""
    items = dict(_iter_items(file)) if file.detect_format() == "json" else {}
    if not items:
        return None
    first_key = next(iter(items))
    if key is None and len(items) > 1:
        raise ImageryError(f"{file}: contains {len(items)} STAC items; select one by appending its ID: #{first_key}")
    key = key or first_key
    if key not in items:
        raise ImageryError(f"{file}: contains no STAC item with the ID {key}")
    return stac_item_to_product(items[key], file, f"{file}#{key}", has_siblings=len(items) > 1)


def _has_next_page(collection: dict[str, Any]) -> bool:
    links, context = collection.get("links"), collection.get("context")
    # Some servers link to a next page even from the last one.
    matched_count = context.get("matched") if isinstance(context, dict) else collection.get("numberMatched")
    has_link = isinstance(links, list) and any(
        isinstance(link, dict) and link.get("rel") == "next" and link.get("href") for link in links
    )
    return has_link and matched_count != len(collection["features"])


def _iter_items(file: StoredFile) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the unique percent-encoded ID and the content of each item, or nothing for another kind of JSON."""
    collection = load_json_object(file, b'"FeatureCollection"')
    features: Any = collection.get("features")
    if collection.get("type") != "FeatureCollection" or not isinstance(features, list):
        return
    if not features:
        raise ImageryError(f"{file}: contains no STAC items")
    if not all(isinstance(item, dict) for item in features) or not any("assets" in item for item in features):
        return
    if _has_next_page(collection):
        if isinstance(file, RemoteFile) and not is_s3_url(file.url):
            from .stac_api import StacConnection, iter_page_entries  # noqa: PLC0415

            features = iter_page_entries(StacConnection(file.url).get_pages(file.url), file.url)
        else:
            warn_once(f"{file}: only these {len(features)} items are read, not the next page; pass the search's URL")
    keys: set[str] = set()
    key_counts: Counter[str] = Counter()  # A search may span STAC collections, in which IDs can repeat.
    for item in features:
        key = unique_key = encode_item_id(item)
        while unique_key in keys:
            key_counts[key] += 1
            unique_key = f"{key}-{key_counts[key] + 1}"
        keys.add(unique_key)
        yield unique_key, item
