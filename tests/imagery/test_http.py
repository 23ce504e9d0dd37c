"""The HTTP policy and each provider's authentication, tested against loopback servers."""

import itertools
import json
import logging
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import datetime, timedelta, timezone
from urllib.parse import urlsplit

import numpy as np
import pytest
from loopback import NO_RANGE_PREFIX, get_requests, serve_directory
from PIL import ExifTags, Image
from product_files import write_text
from rasters import write_raster

from kcpnet.errors import ImageryError
from kcpnet.imagery.images import read_image
from kcpnet.imagery.io import http
from kcpnet.imagery.io.raster import Raster
from kcpnet.structures import Window

PIXELS = np.random.default_rng(0).integers(1, 255, (512, 512), dtype=np.uint8)
BLOB_PATH = "sentinel2l2a01.blob.core.windows.net/sentinel2-l2/scene.tif"
SAS_PATH = "planetarycomputer.microsoft.com/api/sas/v1/token/sentinel2l2a01/sentinel2-l2"


@pytest.fixture(autouse=True)
def isolate_http_state(monkeypatch):
    monkeypatch.setattr(http, "BACKOFF_SECONDS", (0.001,) * len(http.BACKOFF_SECONDS))
    monkeypatch.setattr(http, "_sas_tokens", {})
    for name in "KCPNET_HTTP_TOKEN PC_SDK_SAS_URL PC_SDK_SUBSCRIPTION_KEY AWS_ENDPOINT_URL AWS_ENDPOINT_URL_S3".split():  # noqa: SIM905
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def serve_hosts(tmp_path, monkeypatch):
    """Return a context manager in which every request for SCHEME://HOST/PATH goes to HOST/PATH on a loopback server."""

    @contextmanager
    def start_server(intercept_request=lambda request: False):
        send_request = http._send_request
        with serve_directory(tmp_path, intercept_request) as base_url:
            monkeypatch.setattr(
                http,
                "_send_request",
                lambda url, *arguments: send_request(f"{base_url}/{url.split('://')[1]}", *arguments),
            )
            yield

    return start_server


def write_scene(path):
    return write_raster(path, PIXELS, tiled=True, compress="deflate")


def drop_connection(request):
    request.close_connection = True
    return True


def drop_body(request):
    status, headers, content = request.make_reply()
    request.send_reply(status, headers | {"Content-Length": len(content)}, content[:20])
    return drop_connection(request)


def is_pixel_request(request):
    return not request.headers.get("Range", "bytes=0-").startswith("bytes=0-")


FAULTS = {
    "HTTP 429": lambda request: request.send_reply(429),
    "HTTP 503": lambda request: request.send_reply(503, {"Retry-After": "invalid"}),
    "HTTP 520": lambda request: request.send_reply(520),
    "connection was dropped": drop_connection,
    "was dropped": drop_body,
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("name", ["item.json", f"{NO_RANGE_PREFIX}item.json", "scene.png"])
def test_every_request_is_retried(tmp_path, fault, name):
    write_scene(tmp_path / "scene.tif")
    Image.fromarray(PIXELS).save(tmp_path / "scene.png")
    write_text(tmp_path / "item.json", json.dumps({"type": "Feature", "assets": {"image": {"href": "scene.tif"}}}))
    should_fail = itertools.cycle([True, True, False])
    with serve_directory(tmp_path, lambda request: next(should_fail) and FAULTS[fault](request)) as base_url:
        np.testing.assert_array_equal(read_image(f"{base_url}/{name}"), PIXELS)


PERSISTENT_FAULTS = FAULTS | {
    "HTTP 403": lambda request: request.send_reply(403),
    "retry after 3600 s": lambda request: request.send_reply(429, {"Retry-After": 3600}),
    "instead of": lambda request: request.send_reply(*request.make_reply()[:2], b"short"),
    "stopped supporting": lambda request: request.send_reply(200, {}, b"<html>"),
    "changed": lambda request: request.send_reply(206, request.make_reply()[1] | {"ETag": 2}, request.make_reply()[2]),
}


@pytest.mark.parametrize("fault", PERSISTENT_FAULTS)
@pytest.mark.parametrize("name", ["scene.tif", "scene.jp2"])
def test_failed_range_request_reports_cause_without_credentials(tmp_path, caplog, capfd, fault, name):
    write_scene(tmp_path / "scene.tif")
    write_raster(tmp_path / "scene.jp2", PIXELS, driver="JP2OpenJPEG", quality=100, blockxsize=128, blockysize=128)
    caplog.set_level(logging.INFO)
    with serve_directory(
        tmp_path, lambda request: is_pixel_request(request) and PERSISTENT_FAULTS[fault](request)
    ) as base_url:
        url = f"{base_url.replace('//', '//user:SECRET@')}/{name}?token=SECRET"
        with pytest.raises(ImageryError, match=f"{name}: cannot be read .*{fault}") as error:
            read_image(url)
    assert "SECRET" not in "".join([*traceback.format_exception(error.value), caplog.text, *capfd.readouterr()])


def test_retry_waits_for_retry_after(tmp_path):
    write_scene(tmp_path / "scene.tif")
    statuses, start_time = [429], time.monotonic()
    with serve_directory(
        tmp_path, lambda request: statuses and request.send_reply(statuses.pop(), {"Retry-After": 1})
    ) as base_url:
        read_image(f"{base_url}/scene.tif")
    assert time.monotonic() - start_time >= 1


@pytest.mark.parametrize("is_trickling", [False, True])
def test_stalled_server_times_out(tmp_path, monkeypatch, is_trickling):
    assert 2 * http.TIMEOUT_SECONDS + http.RETRY_PERIOD_SECONDS < 115
    monkeypatch.setattr(http, "TIMEOUT_SECONDS", 0.5)
    monkeypatch.setattr(http, "RETRY_PERIOD_SECONDS", 0)

    def stall_response(request):
        request.send_reply(200, {"Content-Length": 1000})
        for _ in range(100):
            time.sleep(0.05)
            request.wfile.write(b" " * is_trickling)
        return drop_connection(request)

    with serve_directory(tmp_path, stall_response) as base_url, pytest.raises(ImageryError, match=r"sent .* 0\.5 s"):
        read_image(f"{base_url}/scene.tif")


def test_remote_raster_is_usable_from_other_threads(tmp_path):
    Image.fromarray(PIXELS).save(tmp_path / "pages.tif", save_all=True, append_images=[Image.fromarray(~PIXELS)])
    with (
        serve_directory(tmp_path) as base_url,
        ThreadPoolExecutor(2) as executor,
        executor.submit(Raster, f"{base_url}/pages.tif").result() as raster,
    ):
        pages = executor.map(lambda band: raster.read([band], Window(0, 0, 512, 512))[0], [1, 2])
        np.testing.assert_array_equal(list(pages), [PIXELS, ~PIXELS])
    assert get_requests(tmp_path) == {"pages.tif"}


@pytest.mark.parametrize("route", ["", NO_RANGE_PREFIX])
def test_remote_tiff_orientation_is_applied(tmp_path, route):
    Image.fromarray(PIXELS).save(tmp_path / "scene.tif", tiffinfo={ExifTags.Base.Orientation: 3})
    with serve_directory(tmp_path) as base_url:
        np.testing.assert_array_equal(read_image(f"{base_url}/{route}scene.tif"), PIXELS[::-1, ::-1])


def test_window_downloads_small_part_of_file(tmp_path):
    path = write_raster(tmp_path / "scene.tif", np.tile(PIXELS, (4, 4)), tiled=True)
    sizes = []
    with (
        serve_directory(tmp_path, lambda request: sizes.append(len(request.make_reply()[2]))) as base_url,
        Raster(f"{base_url}/scene.tif") as raster,
    ):
        np.testing.assert_array_equal(raster.read([1], Window(512, 512, 512, 512))[0], PIXELS)
    assert sum(sizes) < path.stat().st_size / 4


def test_bearer_token_is_sent_only_to_its_host(tmp_path, monkeypatch, serve_hosts):
    monkeypatch.setenv("KCPNET_HTTP_TOKEN", "SECRET\n")
    monkeypatch.setenv("KCPNET_HTTP_TOKEN_HOST", "data.test")
    other_hosts = ["storage.test", "data.test:8443", "data.test.other.test", "sub.data.test"]
    for host in other_hosts:
        write_scene(tmp_path / host / "scene.tif")
    write_text(tmp_path / "data.test/scene.tif.redirect", "https://storage.test/scene.tif?signature=1")
    write_text(tmp_path / "data.test/plain.tif.redirect", "http://storage.test/scene.tif")
    received = set()
    with serve_hosts(lambda request: received.add((request.path.split("/")[1], request.headers["Authorization"]))):
        for host in ["data.test", *other_hosts]:
            np.testing.assert_array_equal(read_image(f"https://{host}/scene.tif"), PIXELS)
        with pytest.raises(ImageryError, match="unencrypted"):
            read_image("http://data.test/scene.tif")
        with pytest.raises(ImageryError, match="from https to http"):
            read_image("https://data.test/plain.tif")
        monkeypatch.delenv("KCPNET_HTTP_TOKEN_HOST")
        with pytest.raises(ImageryError, match="KCPNET_HTTP_TOKEN_HOST must name"):
            read_image("https://data.test/scene.tif")
    assert received == {("data.test", "Bearer SECRET")} | {(host, None) for host in other_hosts}


def test_proxy_variable_is_honored(tmp_path, monkeypatch):
    write_scene(tmp_path / "scene.tif")
    with serve_directory(tmp_path) as proxy_url, serve_directory(tmp_path, FAULTS["HTTP 503"]) as base_url:
        monkeypatch.setenv("http_proxy", proxy_url)
        monkeypatch.setenv("no_proxy", "other.test")
        np.testing.assert_array_equal(read_image(f"{base_url}/scene.tif"), PIXELS)


@pytest.mark.parametrize(
    ("bucket", "directory"),
    [("cogs", "cogs.s3.us-west-2.amazonaws.com"), ("open.cogs", "s3.us-west-2.amazonaws.com/open.cogs")],
)
def test_public_s3_object_is_read_from_its_region(tmp_path, serve_hosts, bucket, directory):
    write_scene(tmp_path / directory / "a b/scene.tif")
    item = {"type": "Feature", "assets": {"image": {"href": "scene.tif"}}}
    write_text(tmp_path / directory / "a b/item.json", json.dumps(item))

    def replay_s3(request):
        if "us-west-2" not in request.path:  # A PermanentRedirect has no Location.
            return request.send_reply(301, {"x-amz-bucket-region": "us-west-2"})
        return "private" in request.path and request.send_reply(403)

    with serve_hosts(replay_s3):
        np.testing.assert_array_equal(read_image(f"s3://{bucket}/a b/item.json"), PIXELS)
        with pytest.raises(ImageryError, match=r"HTTP 403.*requester-pays"):
            read_image(f"s3://{bucket}/private.tif")


@pytest.mark.parametrize(
    ("query", "lifetime_seconds", "is_revoked", "token_counts"),
    [("", 3600, False, [1]), ("?sig=old", 3600, False, [1]), ("", 3600, True, [2]), ("", 30, False, range(3, 99))],
)
def test_planetary_computer_signature_is_renewed(
    tmp_path, monkeypatch, serve_hosts, query, lifetime_seconds, is_revoked, token_counts
):
    monkeypatch.setenv("PC_SDK_SUBSCRIPTION_KEY", "KEY")
    write_scene(tmp_path / BLOB_PATH)
    tokens, key_recipients = [], set()

    def replay_planetary_computer(request):
        if request.headers["Ocp-Apim-Subscription-Key"]:
            key_recipients.add(request.file_name)
        if request.file_name == SAS_PATH:
            tokens.append(f"sp=rl&sig={len(tokens)}%3D")
            expiry = datetime.now(timezone.utc) + timedelta(seconds=lifetime_seconds)
            reply = {"msft:expiry": f"{expiry:%Y-%m-%dT%H:%M:%SZ}", "token": tokens[-1]}
            return request.send_reply(200, {}, json.dumps(reply).encode())
        valid_tokens = tokens[1:] if is_revoked and is_pixel_request(request) else tokens
        return urlsplit(request.path).query not in valid_tokens and request.send_reply(403)

    with serve_hosts(replay_planetary_computer):
        np.testing.assert_array_equal(read_image(f"https://{BLOB_PATH}{query}"), PIXELS)
    assert len(tokens) in token_counts
    assert key_recipients == {SAS_PATH}


def test_only_planetary_computer_accounts_are_signed(tmp_path, serve_hosts):
    paths = ["company.blob.core.windows.net/a/scene.tif", "sentinel2l2a01.blob.core.windows.net.test/a/scene.tif"]
    with serve_hosts():
        for path in paths:
            write_scene(tmp_path / path)
            read_image(f"https://{path}")
        assert get_requests(tmp_path) == set(paths)
        with pytest.raises(ImageryError, match="issued no access token: HTTP 404"):
            read_image(f"https://{BLOB_PATH}")
