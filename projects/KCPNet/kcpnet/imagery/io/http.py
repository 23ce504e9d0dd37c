"""The policy for every HTTP request: retries, timeouts, redirects and credentials.

Failures raise `OSError`, whose message never contains a URL's query. urllib3 is imported inside functions because local
files do not need it. Its own retries are disabled because they log the query and do not cover a streamed body.
"""

import io
import json
import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from functools import cache
from http import HTTPStatus
from typing import IO, Any, TypeVar
from urllib.parse import unquote, urljoin, urlsplit

from .providers import get_access_hint, get_authorization, get_login_request, get_sas_request, is_s3_url, resolve_s3_url

T = TypeVar("T")

# A stalled server costs at most one timeout, the retry period and another timeout, which is under two minutes.
TIMEOUT_SECONDS = 25.0
RETRY_PERIOD_SECONDS = 60.0
BACKOFF_SECONDS = (0.5, 1.0, 2.0, 4.0, 8.0)  # The delay before each retry, unless Retry-After asks for more.

_MIN_BYTES_PER_TIMEOUT = 2**14  # A slower response counts as stalled.
_MAX_REDIRECT_COUNT = 10
_SAS_RENEWAL_SECONDS = 60  # A signature is renewed this long before it expires.
_MAX_SAS_RESPONSE_BYTES = 2**16
_RETRIED_STATUSES = {HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS, *range(500, 600)}
_DENIED_STATUSES = {HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN}

_sas_tokens: dict[str, tuple[str, float]] = {}  # The (token, expiry as a POSIX time) by the URL that issued it.
_access_tokens: dict[tuple[str, bytes], tuple[str, float]] = {}  # The same by the login request.


class _TransientError(OSError):
    """A failure after which the request is retried, no sooner than `retry_after` seconds later."""

    def __init__(self, message: str, retry_after: float = 0) -> None:
        super().__init__(message)
        self.retry_after = retry_after


@dataclass(frozen=True)
class RangeResponse:
    """The response to a range request.

    Attributes:
        content: the requested bytes, up to the end of the file. Empty if the server ignored a nonzero offset.
        file_size: the size of the whole file in bytes, or None if the server does not support range requests.
        etag: the server's identifier of the file's version, or None.
    """

    content: bytes
    file_size: int | None = None
    etag: str | None = None


def is_url(source: object) -> bool:
    """Return whether `source` is an HTTP(S) or S3 URL."""
    return isinstance(source, str) and source.lower().startswith(("http://", "https://", "s3://"))


def redact_url(source: str | os.PathLike) -> str:
    """Return `source` as a string. A URL loses its query and user information, which may contain credentials."""
    return re.sub(r"(?<=://)[^/?#]*@|\?[^#]*", "", str(source)) if is_url(source) else str(source)


def fetch_range(url: str, offset: int, size: int) -> RangeResponse:
    """Request `size` bytes of the file at `url`, starting at `offset`."""

    def read_response(response: Any) -> RangeResponse:
        if response.status == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
            return RangeResponse(b"", 0)
        content = io.BytesIO()
        content_range = re.fullmatch(r"bytes (\d+)-\d+/(\d+)", response.headers.get("Content-Range", ""))
        if response.status != HTTPStatus.PARTIAL_CONTENT or not content_range or "Content-Encoding" in response.headers:
            if not offset:
                _copy_body(response, content, size)
            return RangeResponse(content.getvalue()[:size])
        _copy_body(response, content, size)
        first_byte, file_size = map(int, content_range.groups())
        expected_size = min(size, file_size - offset)
        if (first_byte, content.tell()) != (offset, expected_size):
            raise _TransientError(
                f"received {content.tell()} bytes at offset {first_byte} instead of {expected_size} at {offset}"
            )
        return RangeResponse(content.getvalue(), file_size, response.headers.get("ETag"))

    return _request_with_retries(url, {"Range": f"bytes={offset}-{offset + size - 1}"}, read_response)


def fetch_version(url: str) -> str | None:
    """Return the ETag or else the modification time of the file at `url`, or None if the server sends neither."""

    def read_response(response: Any) -> str | None:
        return response.headers.get("ETag") or response.headers.get("Last-Modified")

    return _request_with_retries(url, {"Range": "bytes=0-0"}, read_response)  # A signature may not allow HEAD.


def download_file(url: str, target: IO[bytes], max_bytes: int, headers: dict[str, str] | None = None) -> None:
    """Write the file at `url` to the seekable `target`. Stop as soon as more than `max_bytes` are written."""
    _request_with_retries(url, headers or {}, lambda response: _copy_body(response, target, max_bytes))


def fetch_document(url: str, max_bytes: int, headers: dict[str, str] | None = None, body: bytes | None = None) -> bytes:
    """Return the response to a GET request, or to a repeatable POST request with `body`, by default JSON."""
    content, headers = io.BytesIO(), ({"Content-Type": "application/json"} if body else {}) | (headers or {})
    _request_with_retries(url, headers, lambda response: _copy_body(response, content, max_bytes), body)
    if content.tell() > max_bytes:
        raise OSError(f"the response exceeds {max_bytes} bytes")
    return content.getvalue()


def _copy_body(response: Any, target: IO[bytes], max_bytes: int) -> None:
    target.seek(0)
    target.truncate()
    checkpoint_time, checkpoint_size = time.monotonic(), 0
    while target.tell() <= max_bytes and (chunk := response.read1(2**20, decode_content=True)):
        target.write(chunk)
        if target.tell() >= checkpoint_size + _MIN_BYTES_PER_TIMEOUT:
            checkpoint_time, checkpoint_size = time.monotonic(), target.tell()
        elif time.monotonic() > checkpoint_time + TIMEOUT_SECONDS:
            raise OSError(f"the server sent less than {_MIN_BYTES_PER_TIMEOUT} bytes in {TIMEOUT_SECONDS:g} s")


def _request_with_retries(
    url: str, headers: dict[str, str], read_response: Callable[[Any], T], body: bytes | None = None
) -> T:
    """Send a request and return the result of `read_response`. Both are repeated after a transient failure."""
    deadline, attempt_count = None, 0
    while True:
        attempt_count += 1
        try:
            with _convert_urllib3_errors(), _open_response(url.partition("#")[0], headers, body) as response:
                return read_response(response)
        except _TransientError as error:
            deadline = deadline or time.monotonic() + RETRY_PERIOD_SECONDS
            if attempt_count > len(BACKOFF_SECONDS):
                raise OSError(f"{error}, after {attempt_count} attempts") from None
            delay = max(BACKOFF_SECONDS[attempt_count - 1], error.retry_after)
            if error.retry_after > RETRY_PERIOD_SECONDS:
                raise OSError(f"{error}; the server asks to retry after {delay:.0f} s") from None
            if time.monotonic() + delay > deadline + 1:
                raise OSError(f"{error}, after {attempt_count} attempts") from None
            time.sleep(delay)


@contextmanager
def _convert_urllib3_errors() -> Iterator[None]:
    """Replace urllib3's exceptions, whose messages may contain the query."""
    from urllib3 import exceptions  # noqa: PLC0415

    try:
        yield
    except exceptions.NameResolutionError:
        raise OSError("the host name cannot be resolved") from None
    except exceptions.NewConnectionError as error:
        raise _TransientError(f"cannot connect: {error.__cause__}") from None
    except exceptions.TimeoutError:
        raise _TransientError(f"the server sent nothing for {TIMEOUT_SECONDS:g} s") from None
    except exceptions.ProtocolError:
        raise _TransientError("the connection was dropped") from None
    except exceptions.SSLError as error:
        raise (OSError if "CERTIFICATE" in str(error).upper() else _TransientError)(f"TLS error: {error}") from None
    except exceptions.HTTPError as error:
        raise OSError(f"the request failed with {type(error).__name__}") from None


@contextmanager
def _open_response(url: str, headers: dict[str, str], body: bytes | None) -> Iterator[Any]:
    """Yield the successful response to a request, after signing it and following redirects."""
    location = resolve_s3_url(url) if is_s3_url(url) else _sign_url(url)
    is_renewed = False
    for _ in range(_MAX_REDIRECT_COUNT):
        authorization = _authorize_request(location)
        response = _send_request(location, headers | authorization, body)
        try:
            is_empty_range = response.status == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE and "Range" in headers
            if response.status in (HTTPStatus.OK, HTTPStatus.PARTIAL_CONTENT) or is_empty_range:
                yield response
                return
            region = response.headers.get("x-amz-bucket-region") if is_s3_url(url) else None
            if region and response.status <= HTTPStatus.BAD_REQUEST:
                location = resolve_s3_url(url, region)
            elif target := response.get_redirect_location():
                location = _check_redirect(url, location, urljoin(location, target))
            elif response.status in _DENIED_STATUSES and get_sas_request(url) and not is_renewed:
                location, is_renewed = _sign_url(url, renew=True), True
            else:
                raise _make_status_error(url, response)
        finally:
            response.close()  # A connection whose response was read completely is already back in the pool.
            response.release_conn()
    raise OSError(f"more than {_MAX_REDIRECT_COUNT} redirects")


def _check_redirect(url: str, location: str, target: str) -> str:
    """Return `target` if the request for `url` may follow a redirect from `location` to it."""
    old, new = urlsplit(location), urlsplit(target)
    if new.scheme not in ("https", old.scheme):
        raise OSError(f"a redirect from {old.scheme} to {new.scheme} is not followed")
    # Servers that take a token, such as NASA Earthdata's, redirect to a signed URL on a storage host.
    if new.netloc != old.netloc and not (get_authorization(url) or get_login_request(url)):
        raise OSError(f"redirects to another server are not followed: {redact_url(target)}")
    return target


def _make_status_error(url: str, response: Any) -> OSError:
    from urllib3 import Retry, exceptions  # noqa: PLC0415

    message = f"HTTP {response.status}"
    with suppress(ValueError):  # The server's own reason phrase could repeat the query.
        message += f" {HTTPStatus(response.status).phrase}"
    if response.status in _DENIED_STATUSES:
        return PermissionError(f"{message}; {get_access_hint(url)}")
    if response.status not in _RETRIED_STATUSES:
        return OSError(message)
    with suppress(exceptions.InvalidHeader):
        return _TransientError(message, Retry().get_retry_after(response) or 0)
    return _TransientError(message)


def _authorize_request(url: str) -> dict[str, str]:
    """Return the Authorization header for `url`, if any. A Copernicus access token is renewed before it expires."""
    authorization, request = get_authorization(url), get_login_request(url)
    if authorization or request is None:
        return authorization
    if _access_tokens.get(request, ("", 0))[1] < time.time() + _SAS_RENEWAL_SECONDS:
        headers = {"Content-Type": "application/x-www-form-urlencoded"}
        try:
            reply = json.loads(fetch_document(request[0], _MAX_SAS_RESPONSE_BYTES, headers, request[1]))
            _access_tokens[request] = reply["access_token"], time.time() + reply["expires_in"]
        except (KeyError, OSError, TypeError, ValueError) as error:
            raise PermissionError(f"Copernicus Data Space issued no access token: {error}") from None
    return {"Authorization": f"Bearer {_access_tokens[request][0]}"}


def _sign_url(url: str, renew: bool = False) -> str:
    """Return a Planetary Computer URL with a valid signature, and any other URL unchanged."""
    request = get_sas_request(url)
    if request is None:
        return url
    token_url, headers = request
    if not renew and token_url not in _sas_tokens and "sig=" in urlsplit(url).query:
        return url
    if renew or _sas_tokens.get(token_url, ("", 0))[1] < time.time() + _SAS_RENEWAL_SECONDS:
        content = io.BytesIO()
        try:
            download_file(token_url, content, _MAX_SAS_RESPONSE_BYTES, headers)
            reply = json.loads(content.getvalue())
            expiry = datetime.fromisoformat(f"{reply['msft:expiry'][:19]}+00:00")
            _sas_tokens[token_url] = reply["token"], expiry.timestamp()
        except (KeyError, OSError, TypeError, ValueError) as error:
            raise OSError(f"Planetary Computer issued no access token: {error}") from None
    return f"{url.partition('?')[0]}?{_sas_tokens[token_url][0]}"


def _send_request(url: str, headers: dict[str, str], body: bytes | None) -> Any:
    from urllib.request import getproxies, proxy_bypass  # noqa: PLC0415

    from urllib3 import Timeout  # noqa: PLC0415

    parts = urlsplit(url)
    proxy_url = None if proxy_bypass(parts.netloc) else getproxies().get(parts.scheme)
    timeout = Timeout(total=TIMEOUT_SECONDS)
    return _get_pool(proxy_url, os.getpid()).request(
        "POST" if body else "GET",
        url,
        body=body,
        headers=headers,
        timeout=timeout,
        retries=False,
        redirect=False,
        preload_content=False,
    )


@cache
def _get_pool(proxy_url: str | None, _process_id: int) -> Any:
    """Return a connection pool. It is cached by process, because a forked child must not share its parent's sockets."""
    import urllib3  # noqa: PLC0415

    options: dict[str, Any] = {"maxsize": 8}  # urllib3 logs a warning if more threads than this use one host.
    if not proxy_url:
        return urllib3.PoolManager(**options)
    proxy_url = proxy_url if "://" in proxy_url else f"http://{proxy_url}"
    credentials = unquote(urllib3.util.parse_url(proxy_url).auth or "") or None
    return urllib3.ProxyManager(proxy_url, proxy_headers=urllib3.make_headers(proxy_basic_auth=credentials), **options)
