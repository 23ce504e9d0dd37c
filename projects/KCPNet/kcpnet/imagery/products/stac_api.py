"""Requests to a STAC API. Import this module only on use, because pystac-client is slow to import."""

import json
import os
from collections.abc import Iterator
from typing import Any
from urllib.parse import urlencode, urljoin, urlsplit

from pystac import Link
from pystac_client.stac_api_io import StacApiIO

from ...errors import ImageryError, wrap_errors
from ..io.http import fetch_document, redact_url
from ..io.storage import MAX_METADATA_BYTES

MAX_RESULT_COUNT = 50_000  # An unrestricted search would page through millions of items.


class StacConnection(StacApiIO):
    """Sends pystac-client's requests under the policy in `http`, and only to the server of `url`.

    The base class would open a link that is not a URL as a local file, and quote queries in its errors.
    """

    def __init__(self, url: str) -> None:
        super().__init__()
        self._url = url
        self._sent_requests: set[tuple[str, bytes | None, str]] = set()

    def read_text(self, source: Any, *args: Any, **kwargs: Any) -> str:
        """Return the response for a `Link` or a URL."""
        if isinstance(source, Link):
            return super().read_text(source, *args, **kwargs)
        return self.request(os.fspath(source), *args, **kwargs)

    def request(
        self,
        href: str,
        method: str | None = None,
        headers: dict[str, str] | None = None,
        parameters: dict[str, Any] | None = None,
    ) -> str:
        """Return the response's text. `href` may be relative to the previous request."""
        base, target = urlsplit(self._url), urlsplit(urljoin(self._url, href))
        if target.scheme not in ("http", "https") or target.netloc.lower() != base.netloc.lower():
            raise OSError(f"a link to another server is not followed: {redact_url(target.geturl())}")
        target, body = target._replace(scheme=base.scheme), None  # A server behind a TLS proxy may link to http.
        if method == "POST":
            body = json.dumps(parameters).encode()
        elif parameters:
            target = target._replace(query="&".join(filter(None, [target.query, urlencode(parameters)])))
        self._url = target.geturl()
        if (request := (self._url, body, str(headers))) in self._sent_requests:
            raise OSError("the link to the next page repeats an earlier request")
        self._sent_requests.add(request)
        return fetch_document(self._url, MAX_METADATA_BYTES, headers, body).decode("utf-8-sig")

    def read_json(self, source: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Return a page. pystac-client would take any other JSON, such as an error message, for the last page."""
        page = super().read_json(source, *args, **kwargs)
        if not isinstance(page, dict) or not isinstance(page.get("features", page.get("collections")), list):
            raise OSError("the response is not a list of STAC items or collections")
        return page


def iter_page_entries(pages: Iterator[dict[str, Any]], url: str) -> Iterator[dict[str, Any]]:
    """Yield the items or collections on the `pages` of a request to `url`.

    Raises:
        ImageryError: if a page fails or the pages end early, because a partial list would pass for a complete one.
    """
    entry_count = matched_count = 0
    while True:
        with wrap_errors(f"{redact_url(url)}: the request failed after {entry_count} results", ImageryError):
            if (page := next(pages, None)) is None:
                break
            matched_count = int(page.get("numberMatched") or (page.get("context") or {}).get("matched") or 0)
            entries = [dict(entry) for entry in page.get("features") or page["collections"]]
        entry_count += len(entries)
        if max(entry_count, matched_count) > MAX_RESULT_COUNT:
            raise ImageryError(f"{redact_url(url)}: has more than {MAX_RESULT_COUNT} results; narrow the search")
        yield from entries
    if entry_count < matched_count:
        raise ImageryError(f"{redact_url(url)}: its pages end after {entry_count} of {matched_count} results")
