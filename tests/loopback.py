"""An HTTP server on the loopback interface that logs its requests and can replay faults."""

import re
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

_REQUEST_LOG = ".requests"
NO_RANGE_PREFIX = "no-range/"  # URL paths with this prefix are served without support for range requests.


class _RequestHandler(BaseHTTPRequestHandler):
    """Serves a directory. If `NAME.redirect` exists, `NAME` redirects to the URL that it contains."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def do_GET(self):
        self.file_name = unquote(urlsplit(self.path).path)[1:]
        with (self.server.directory / _REQUEST_LOG).open("a") as log:
            log.write(f"{self.file_name}\n")
        if not self.server.intercept_request(self):
            self.send_reply(*self.make_reply())

    do_HEAD = do_POST = do_GET

    def make_reply(self):
        """Return the (status, headers, content) of the regular response."""
        redirect_path = self.server.directory / f"{self.file_name}.redirect"
        if redirect_path.is_file():
            return 302, {"Location": redirect_path.read_text()}, b""
        path = self.server.directory / self.file_name.removeprefix(NO_RANGE_PREFIX)
        content = path.read_bytes() if path.is_file() else b""
        byte_range = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if content and byte_range and not self.file_name.startswith(NO_RANGE_PREFIX):
            first, last = int(byte_range[1]), min(int(byte_range[2]), len(content) - 1)
            return 206, {"Content-Range": f"bytes {first}-{last}/{len(content)}"}, content[first : last + 1]
        return 200 if content else 404, {}, content

    def send_reply(self, status, headers=None, content=b""):
        """Send a response and return True. `headers` may override Content-Length."""
        self.send_response(status)
        for key, value in ({"Content-Length": len(content)} | (headers or {})).items():
            self.send_header(key, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else content)
        return True

    def log_message(self, *arguments):
        pass


@contextmanager
def serve_directory(directory, intercept_request=lambda request: False):
    """Serve `directory` and yield its base URL. `intercept_request` returns True if it has answered a request."""
    (directory / _REQUEST_LOG).touch()
    with ThreadingHTTPServer(("127.0.0.1", 0), _RequestHandler) as server:
        server.directory, server.intercept_request = directory, intercept_request
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def get_requests(directory):
    """Return the set of URL paths, without the leading slash, that were requested from the server of `directory`."""
    return set((directory / _REQUEST_LOG).read_text().splitlines())
