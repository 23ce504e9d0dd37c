"""Finding the scenes of an area and a date range in a STAC API."""

import json
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote, urljoin, urlsplit

import numpy as np
import shapely

from ..errors import ConfigError, ImageryError, wrap_errors
from ..imagery.acquisition_time import parse_time
from ..imagery.io.http import fetch_document, fetch_version, redact_url
from ..imagery.io.providers import COPERNICUS_VARIABLES
from ..imagery.io.storage import MAX_METADATA_BYTES, RemoteFile
from ..imagery.products.stac_source import ItemSource, encode_item_id
from ..imagery.regions import read_aoi
from ..imagery.sensors import get_sensors
from ..results.output_paths import Source
from ..results.schema import SceneStatus
from ..results.source_keys import compute_digest
from .catalog_items import CatalogScene, select_newest_processings

_PAGE_SIZE = 100
_MAX_SEARCH_BOX_COUNT = 8
_MIN_BOX_MARGIN_DEGREES = 0.5  # Polygons that are closer than twice this share most scenes, and so one request.
_MAX_ACCESS_PROBE_COUNT = 3  # A single forbidden scene does not show that credentials are missing.
_MAX_LISTED_COLLECTION_COUNT = 20
_DATETIME_REGEX = r"\d{4}(-\d\d(-\d\d(T\d\d:\d\d:\d\d(\.\d+)?(Z|[+-]\d\d:\d\d)?)?)?)?|\.\.|"
_COMMON_COLLECTIONS = {"sentinel1": "sentinel-1-grd", "sentinel2": "sentinel-2-l2a", "landsat": "landsat-c2-l2"}


@dataclass(frozen=True)
class Catalog:
    """A STAC API.

    Attributes:
        name: its name in messages and file names.
        url: its landing page.
        collections: the default collection ID by sensor.
        access_notes: what reading the assets requires, by the ID of each collection that is not public.
    """

    name: str
    url: str
    collections: dict[str, str] = field(default_factory=dict)
    access_notes: dict[str, str] = field(default_factory=dict)


_REQUESTER_PAYS_NOTE = (
    "Earth Search lists these files in a requester-pays S3 bucket, for which KCPNet sends no AWS credentials; "
    "--catalog planetary-computer has the same scenes without an account"
)
_COPERNICUS_NOTE = f"Copernicus Data Space serves files only to an account: set {' and '.join(COPERNICUS_VARIABLES)}"
_COPERNICUS_COLLECTIONS = _COMMON_COLLECTIONS | {"landsat": "landsat-c2-l1-oli-tirs"}
CATALOGS = (
    Catalog(
        "earth-search",
        "https://earth-search.aws.element84.com/v1",
        _COMMON_COLLECTIONS,
        dict.fromkeys(["sentinel-1-grd", "landsat-c2-l2"], _REQUESTER_PAYS_NOTE),
    ),
    Catalog("planetary-computer", "https://planetarycomputer.microsoft.com/api/stac/v1", _COMMON_COLLECTIONS),
    Catalog(
        "copernicus",
        "https://stac.dataspace.copernicus.eu/v1",
        _COPERNICUS_COLLECTIONS,
        dict.fromkeys([*_COPERNICUS_COLLECTIONS.values(), "sentinel-2-l1c"], _COPERNICUS_NOTE),
    ),
)
_NAME_ALIASES = {"cdse": "copernicus", "copernicusdataspace": "copernicus"}


@dataclass(frozen=True)
class CatalogResult:
    """The outcome of `search_catalog`.

    Attributes:
        catalog: the catalog.
        collection: the collection's ID.
        sensor: the sensor's name, or None.
        max_cloud: the maximum cloud cover in percent, or None.
        digest: identifies the catalog, the collection, the area and the date range.
        scenes: the scenes to search, by time.
        excluded_scenes: those whose cloud cover exceeds `max_cloud`.
        superseded_count: the number of items that were dropped for a newer processing.
    """

    catalog: Catalog
    collection: str
    sensor: str | None
    max_cloud: float | None
    digest: str
    scenes: list[CatalogScene]
    excluded_scenes: list[CatalogScene]
    superseded_count: int

    @property
    def run_name(self) -> str:
        """The preferred stem of the files that cover the whole run."""
        return re.sub(r"[^\w.-]", "-", f"{self.catalog.name}-{self.collection}")[:100]

    @property
    def access_note(self) -> str | None:
        """What reading the assets requires, or None if they are public or the catalog is unknown."""
        return self.catalog.access_notes.get(self.collection)

    def format_summary(self) -> str:
        """Return one line with the numbers of scenes."""
        parts = [f"{self.catalog.name} has {len(self.scenes)} scenes to search in {self.collection}"]
        if self.max_cloud is not None:
            parts.append(f"{len(self.excluded_scenes)} more are excluded by --max-cloud {self.max_cloud:g}")
            if unknown_count := sum(scene.cloud_percent is None for scene in self.scenes):
                parts.append(f"{unknown_count} declare no cloud cover and are kept")
        if self.superseded_count:
            parts.append(f"{self.superseded_count} older processings are skipped")
        return "; ".join(parts)

    def get_sources(self) -> list[Source]:
        """Return the sources of `scenes`, or raise an `ImageryError` if all scenes are excluded."""
        if not self.scenes:
            lowest_percent = min(scene.cloud_percent or 0 for scene in self.excluded_scenes)
            raise ImageryError(
                f"--max-cloud {self.max_cloud:g} excludes all {len(self.excluded_scenes)} scenes, so nothing was "
                f"searched; the lowest cloud cover is {lowest_percent:g}%"
            )
        return [scene.source for scene in self.scenes]

    def describe_scenes(self) -> dict[Source, dict[str, Any]]:
        """Return the `RunScene.fields` that each scene has without a result, by its source."""
        fields: dict[Source, dict[str, Any]] = {
            scene.source: {"time": scene.time and scene.time.isoformat(), "sensor": self.sensor}
            for scene in (*self.scenes, *self.excluded_scenes)
        }
        for scene in self.excluded_scenes:
            assert scene.cloud_percent is not None
            fields[scene.source] |= {
                "status": SceneStatus.EXCLUDED.value,
                "cloud_fraction": round(scene.cloud_percent / 100, 4),
                "cloud_source": "metadata",
                "warning": f"its cloud cover of {scene.cloud_percent:g}% exceeds --max-cloud {self.max_cloud:g}",
            }
        return fields

    def check_access(self, sources: Sequence[Source]) -> None:
        """Request one byte of the first few `sources`, and raise an `ImageryError` if the server denies them all."""
        denials = []
        for file in _iter_probe_files(sources[:_MAX_ACCESS_PROBE_COUNT]):
            try:
                fetch_version(file.url)
                return
            except PermissionError as error:
                denials.append(f"{file}: {error}")
            except OSError:  # The scene's search reports the cause.
                return
        if denials:
            message = f"{self.catalog.name} denies access to the files of {self.collection} ({denials[0]})"
            raise ImageryError(f"{message}. {self.access_note}" if self.access_note else message)


def _iter_probe_files(sources: Sequence[Source]) -> Iterator[RemoteFile]:
    """Yield a band file for each host of each source. An item may list both public and private copies of a band."""
    for source in sources:
        with suppress(ImageryError):
            bands = source.open_product().bands if isinstance(source, ItemSource) else []
            files = [band.file for band in bands if isinstance(band.file, RemoteFile)]
            yield from {urlsplit(file.url).netloc: file for file in files}.values()


def search_catalog(
    catalog: str,
    *,
    aoi: str | os.PathLike | None,
    datetime: str | None,
    sensor: str | None = None,
    collection: str | None = None,
    max_cloud: float | None = None,
) -> CatalogResult:
    """List the scenes of an area and a date range, as `kcpnet detect --dry-run` does. No asset is read.

    Args:
        catalog: "earth-search", "planetary-computer", "copernicus", or the URL of a STAC API's landing page.
        aoi: see `run_survey`.
        datetime: a year, month, day or RFC 3339 time, or an inclusive range "START/END" in which ".." is an open end.
        sensor: "sentinel1", "sentinel2" or "landsat", which selects the collection.
        collection: the ID of another collection.
        max_cloud: the maximum cloud cover of a whole scene in percent. A scene that declares none is kept.

    Raises:
        ConfigError: if an argument is missing or invalid.
        ImageryError: if a request fails, or the catalog has no scene for the area and the date range.
    """
    if aoi is None or not datetime or not (sensor or collection):
        raise ConfigError("--catalog requires --aoi, --datetime, and --sensor or --collection")
    if sensor and sensor not in get_sensors():
        raise ConfigError(f"--sensor {sensor} is not one of {', '.join(get_sensors())}")
    if max_cloud is not None and not 0 <= max_cloud <= 100:
        raise ConfigError(f"--max-cloud {max_cloud:g} is not a percentage from 0 to 100")
    api, interval = _resolve_catalog(catalog), _parse_interval(datetime)
    polygons = shapely.get_parts([geometry for _, geometry in read_aoi(os.fspath(aoi)).to_wgs84()])
    if not len(polygons):
        raise ConfigError("--aoi contains no polygon with an area")
    boxes, aoi_index = _compute_search_boxes(polygons), shapely.STRtree(polygons)
    links = _fetch_links(api)
    collection = collection or api.collections.get(str(sensor)) or _discover_collection(api, links, str(sensor))
    scenes_by_id = {
        scene.id: scene for box in boxes for scene in _search_box(api, links, collection, box, interval)
    }  # Boxes and pages may overlap.
    scenes = [scene for scene in scenes_by_id.values() if scene.may_intersect(aoi_index)]
    if not scenes:
        raise ImageryError(
            f"{api.name} has no scenes in the collection {collection} for the AOI and {interval}, so nothing was "
            "searched; check --aoi (longitude first), --datetime and --collection"
        )
    newest_scenes = select_newest_processings(scenes, aoi_index)
    cloud_limit = 100 if max_cloud is None else max_cloud
    return CatalogResult(
        api,
        collection,
        sensor or next((name for name, each in get_sensors().items() if each.matches_name(collection)), None),
        max_cloud,
        compute_digest([redact_url(api.url), collection, boxes, interval]),
        [scene for scene in newest_scenes if (scene.cloud_percent or 0) <= cloud_limit],
        [scene for scene in newest_scenes if (scene.cloud_percent or 0) > cloud_limit],
        len(scenes) - len(newest_scenes),
    )


def resolve_inputs(
    inputs: Sequence[Source], catalog: str | None, aoi: str | None, sensor: str | None, **query: Any
) -> Sequence[Source] | CatalogResult:
    """Return `inputs`, or the result of searching `catalog` with the other arguments of `search_catalog`."""
    if catalog is not None:
        if inputs:
            raise ConfigError(f"--catalog cannot be combined with an input, such as {redact_url(inputs[0])}")
        return search_catalog(catalog, aoi=aoi, sensor=sensor, **query)
    if names := [name for name, value in query.items() if value is not None]:
        raise ConfigError(f"--{names[0].replace('_', '-')} requires --catalog")
    if not inputs:
        raise ConfigError("an input or --catalog is required")
    return inputs


def _resolve_catalog(text: str) -> Catalog:
    """Return the catalog for a URL, or for a name in any case and with any separators."""
    text = text.strip()
    name = re.sub(r"[\W_]", "", text.lower())
    for catalog in CATALOGS:
        if _NAME_ALIASES.get(name, name) == catalog.name.replace("-", "") or text.rstrip("/") == catalog.url:
            return catalog
    with suppress(ValueError):
        if (parts := urlsplit(text)).scheme in ("http", "https") and parts.hostname:
            return Catalog(parts.hostname, text)
    names = ", ".join(catalog.name for catalog in CATALOGS)
    raise ConfigError(f"--catalog {redact_url(text)} is neither an HTTP(S) URL nor one of {names}")


def _parse_interval(text: str) -> str:
    """Expand --datetime to RFC 3339 times."""
    from pystac_client import ItemSearch  # noqa: PLC0415 - It is slow to import.

    message = f"--datetime {text} is not a date or a range START/END, such as 2026-06-15 or 2026-06/2026-08"
    ends = [end.strip() for end in text.upper().split("/")]
    if not all(re.fullmatch(_DATETIME_REGEX, end) for end in ends) or set(ends) <= {"", ".."}:
        raise ConfigError(message)
    with wrap_errors(message, ConfigError):
        interval = ItemSearch("", datetime="/".join(ends)).get_parameters()["datetime"]
    start, end = map(parse_time, interval.partition("/")[::2])
    if start and end and start > end:
        raise ConfigError(f"--datetime {text} ends before it starts")
    return interval


def _compute_search_boxes(polygons: np.ndarray) -> list[list[float]]:
    """Return a few WEST, SOUTH, EAST, NORTH boxes that cover `polygons`, which are cut at the antimeridian.

    Unlike the polygons themselves, boxes never exceed a server's limits on the request size.
    """
    bounds, margin = shapely.bounds(polygons), _MIN_BOX_MARGIN_DEGREES * np.array([-1, -1, 1, 1])
    while (
        len(groups := shapely.get_parts(shapely.union_all(shapely.box(*(bounds + margin).T)))) > _MAX_SEARCH_BOX_COUNT
    ):
        margin *= 2
    return sorted((shapely.bounds(groups) - margin).round(7).tolist())


def _fetch_links(catalog: Catalog) -> list[dict[str, Any]]:
    """Return the links of the landing page, with absolute hrefs that keep the query of the catalog's URL."""
    name, query = redact_url(catalog.url), urlsplit(catalog.url).query
    with wrap_errors(f"{name}: cannot be read as the landing page of a STAC API", ImageryError):
        links = json.loads(fetch_document(catalog.url, MAX_METADATA_BYTES))["links"]
        links = [link for link in links if link.get("rel") in ("search", "data")]
        for link in links:
            parts = urlsplit(urljoin(_make_url(catalog, ""), link["href"]))
            link["href"] = parts._replace(query=parts.query or query).geturl()
    if not any(link["rel"] == "search" for link in links):
        raise ImageryError(f"{name}: has no search link; --catalog requires the landing page of a STAC API")
    return links


def _make_url(catalog: Catalog, path: str) -> str:
    """Return the URL of `path` under the landing page."""
    parts = urlsplit(catalog.url)
    return parts._replace(path=f"{parts.path.rstrip('/')}/{path}", fragment="").geturl()


def _discover_collection(catalog: Catalog, links: list[dict[str, Any]], sensor: str) -> str:
    """Return the collection that has the usual ID for `sensor`, or else the only one that is named after it."""
    from ..imagery.products.stac_api import StacConnection, iter_page_entries  # noqa: PLC0415

    url = next((link["href"] for link in links if link["rel"] == "data"), _make_url(catalog, "collections"))
    try:
        entries = iter_page_entries(StacConnection(catalog.url).get_pages(url), url)
        identifiers = sorted({str(entry.get("id")) for entry in entries})
    except ImageryError as error:
        raise ImageryError(f"{error}; pass --collection") from error
    matches = list(filter(get_sensors()[sensor].matches_name, identifiers))
    if _COMMON_COLLECTIONS.get(sensor) in matches:
        return _COMMON_COLLECTIONS[sensor]
    if len(matches) != 1:
        choices = ", ".join((matches or identifiers)[:_MAX_LISTED_COLLECTION_COUNT]) or "none"
        raise ConfigError(f"{catalog.name} has {len(matches)} collections for {sensor}; pass --collection: {choices}")
    return matches[0]


def _search_box(
    catalog: Catalog, links: list[dict[str, Any]], collection: str, box: list[float], interval: str
) -> list[CatalogScene]:
    """Return the scenes on all pages. The server does not filter by cloud, so that excluded scenes can be reported."""
    from pystac_client import ItemSearch  # noqa: PLC0415

    from ..imagery.products.stac_api import StacConnection, iter_page_entries  # noqa: PLC0415

    def iter_scenes(url: str, method: str) -> Iterator[CatalogScene]:
        search = ItemSearch(
            url,
            method=method,
            stac_io=StacConnection(catalog.url),
            collections=[collection],
            bbox=box,
            datetime=interval,
            limit=_PAGE_SIZE,
        )
        for item in iter_page_entries(search.pages_as_dicts(), url):
            key = encode_item_id(item)
            file = RemoteFile(_make_url(catalog, f"collections/{quote(collection, safe='')}/items/{key}"))
            yield CatalogScene.from_item(item, ItemSource.from_item(str(file), key, item, file))

    urls = {link.get("method"): link["href"] for link in links if link["rel"] == "search"}
    if "POST" in urls:
        return list(iter_scenes(urls["POST"], "POST"))
    if None in urls:  # Such a server may implement either method.
        with suppress(ImageryError):
            return list(iter_scenes(urls[None], "POST"))
    return list(iter_scenes(next(iter(urls.values())), "GET"))
