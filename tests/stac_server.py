"""A STAC API on the loopback interface, whose assets are files that it serves with range requests."""

import json
from collections import Counter
from contextlib import contextmanager
from urllib.parse import parse_qsl, urlencode, urlsplit

import shapely
from loopback import serve_directory

PAGE_SIZE = 2


class StacServer:
    """Implements the landing page, /collections, /search and items. Tests modify its attributes."""

    def __init__(self):
        self.url, self.items, self.collections = "", [], ["sentinel-2-l1c", "sentinel-2-l2a"]
        self.methods = ["GET", "POST"]
        self.searches, self.sent_bytes = [], Counter()
        self.signature = None  # If it is set, items have signed hrefs, and assets require it.
        self.transform_page = lambda page, offset: (200, page)

    def handle_request(self, request):
        name, parameters = request.file_name, dict(parse_qsl(urlsplit(request.path).query))
        if name == "search":
            if request.command == "POST":
                parameters = json.loads(request.rfile.read(int(request.headers["Content-Length"])))
            status, document = self._search(parameters, request.command)
        elif not name:
            links = [{"rel": "search", "href": f"{self.url}/search", "method": method} for method in self.methods]
            status, document = 200, {"type": "Catalog", "links": links}
        elif name == "collections":
            status, document = 200, {"collections": [{"id": identifier} for identifier in self.collections]}
        elif name.startswith("collections/"):
            status, document = 200, next(self._sign(item) for item in self.items if name.endswith(f"/{item['id']}"))
        elif parameters.get("sig") != self.signature:
            status, document = 403, {}
        else:
            reply = request.make_reply()
            self.sent_bytes[name] += len(reply[2])
            return request.send_reply(*reply)
        return request.send_reply(status, {}, json.dumps(document).encode())

    def _sign(self, item):
        query = f"?sig={self.signature}" if self.signature else ""
        return item | {"assets": {key: each | {"href": each["href"] + query} for key, each in item["assets"].items()}}

    def _search(self, parameters, method):
        if method not in self.methods:
            return 405, {}
        self.searches.append(parameters)
        bounds, offset = parameters.get("bbox", "-180,-90,180,90"), int(parameters.get("offset", 0))
        box = shapely.box(*map(float, bounds.split(",") if method == "GET" else bounds))
        start, end = parameters.get("datetime", "0/9").split("/")
        items = [
            self._sign(item)
            for item in self.items
            if start <= item["properties"]["datetime"] <= end
            and box.intersects(shapely.geometry.shape(item["geometry"]))
        ]
        page = {"type": "FeatureCollection", "features": items[offset:][:PAGE_SIZE], "numberMatched": len(items)}
        if offset + PAGE_SIZE < len(items):
            body = {"offset": offset + PAGE_SIZE}
            link = {"href": f"{self.url}/search", "method": "POST", "body": body, "merge": True}
            if method == "GET":
                link = {"href": f"search?{urlencode(parameters | body)}"}
            page["links"] = [link | {"rel": "next"}]
        return self.transform_page(page, offset)


@contextmanager
def serve_catalog(directory):
    server = StacServer()
    with serve_directory(directory, server.handle_request) as server.url:
        yield server
