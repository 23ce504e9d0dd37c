"""A source that carries a STAC item from a server's response, so that the search is not repeated to open it."""

import json
import zlib
from contextlib import suppress
from typing import Any
from urllib.parse import quote, urljoin, urlsplit

from ...errors import ImageryError
from ..io.http import redact_url
from ..io.providers import get_sas_request
from ..io.storage import RemoteFile
from .product import Product
from .stac import load_stac_item, stac_item_to_product


def encode_item_id(item: dict[str, Any]) -> str:
    """Return the item's ID, percent-encoded for use in a URL or a file name."""
    return quote(str(item.get("id") or "item"), safe="", errors="replace")


class ItemSource(str):
    """The URL that identifies a remote item, with the item attached. It can be pickled, but `str` drops the item.

    Attributes:
        key: the stem of its outputs.
        file: the location against which relative hrefs are resolved. It is remote, so no asset can be a local file.
    """

    key: str
    file: RemoteFile
    _compressed_item: bytes  # A parsed item takes about 100 kB, and a survey may have thousands.

    @classmethod
    def from_item(cls, url: str, key: str, item: dict[str, Any], file: RemoteFile) -> "ItemSource":
        """Attach `item` to `url`."""
        source = cls(url)
        source.key, source.file, source._compressed_item = key, file, zlib.compress(json.dumps(item).encode(), 1)
        return source

    def open_product(self) -> Product:
        """Convert the item to a product. Presigned hrefs are requested again, because they may have expired."""
        item = json.loads(zlib.decompress(self._compressed_item))
        product = stac_item_to_product(item, self.file, redact_url(self))
        urls = [band.file.url for band in product.bands if isinstance(band.file, RemoteFile)]
        if any(urlsplit(url).query and not get_sas_request(url) for url in urls):
            # After a failure the listed hrefs are used, and their errors report an expired signature.
            with suppress(AttributeError, ImageryError, KeyError, TypeError, ValueError):
                return stac_item_to_product(item | {"assets": self._fetch_assets(item)}, self.file, product.name)
        return product

    def _fetch_assets(self, item: dict[str, Any]) -> dict[str, Any]:
        """Return the current assets from the item's `self` link on the same server, or else from `file`."""
        links = (urljoin(self.file.url, link["href"]) for link in item.get("links", ()) if link.get("rel") == "self")
        url = next((url for url in links if urlsplit(url)[:2] == urlsplit(self.file.url)[:2]), self.file.url)
        current_item = load_stac_item(RemoteFile(url))
        return (current_item if current_item and current_item.get("id") == item.get("id") else item)["assets"]
