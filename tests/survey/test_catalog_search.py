"""Catalog searches, tested against a loopback STAC API."""

import json
import pickle
import time
from dataclasses import replace
from pathlib import Path
from urllib.parse import parse_qs

import numpy as np
import pytest
import shapely
from loopback import serve_directory
from product_files import write_landsat, write_sentinel1
from rasters import make_utm_grid, write_raster
from stac_server import serve_catalog
from survey_scenes import get_grid, read_table, stub_network, to_lonlat_box, write_zones

from kcpnet.cli import main
from kcpnet.errors import ConfigError, ImageryError
from kcpnet.imagery.io import http, providers
from kcpnet.imagery.products.stac_collections import list_item_sources
from kcpnet.survey import build_report, catalog, run_survey, search_catalog

FOOTPRINT = to_lonlat_box(0, 0, 100, 100)  # 150 × 150 pixels of 10 m.
AOI = ",".join(map(str, FOOTPRINT.bounds))
QUERY = {"aoi": AOI, "datetime": "2026-06/2026-08", "sensor": "sentinel2"}
RUN_NAME = "127.0.0.1-sentinel-2-l2a"
BAND_FIELDS = {"raster:bands": [{"scale": 1e-4, "offset": -0.1}]}
BAND_KEYS = ("blue", "green", "red", "nir", "swir16")


def write_assets(directory, size=150):
    """Write one band with a ship, and a mask in which the 30 rows at the top are cloud."""
    values = np.random.default_rng(0).integers(1100, 1200, (size, size), np.uint16)
    values[74:78, 60:80] = 9000
    for key in BAND_KEYS:
        (directory / f"{key}.tif").unlink(missing_ok=True)
        (directory / f"{key}.tif").symlink_to("band.tif")
    write_raster(directory / "band.tif", values, tiled=True, **get_grid(gsd=10))
    classes = np.full((size // 2, size // 2), 6, np.uint8)
    classes[:15] = 9
    write_raster(directory / "SCL.tif", classes, tiled=True, **get_grid(gsd=20))


def make_item(date, cloud=0, tile="33SVA", sequence=0, footprint=FOOTPRINT, **properties):
    assets = {key: {"href": f"/{key}.tif"} | BAND_FIELDS for key in BAND_KEYS} | {"scl": {"href": "/SCL.tif"}}
    defaults = {"platform": "sentinel-2b", "datetime": f"2026-{date}T10:00:00Z", "eo:cloud_cover": cloud}
    return {
        "type": "Feature",
        "id": f"S2B_{tile}_2026{date.replace('-', '')}_{sequence}_L2A",
        "geometry": footprint.__geo_interface__,
        "properties": defaults | properties,
        "assets": assets,
    }


def list_ids(server, **arguments):
    return [scene.id for scene in search_catalog(server.url, **QUERY | arguments).scenes]


def run_detect(server, output_directory, *options):
    query = [word for key, value in QUERY.items() for word in (f"--{key}", value)]
    return main(["detect", "--catalog", server.url, *query, "--out", str(output_directory), *options])


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setattr(http, "BACKOFF_SECONDS", (0, 0))
    write_assets(tmp_path)
    with serve_catalog(tmp_path) as server:
        server.items = [make_item(f"06-0{day}") for day in range(1, 6)]
        yield server


@pytest.fixture
def searched_names(monkeypatch):
    return stub_network(monkeypatch)


def test_survey_reports_excluded_scenes_and_resumes(server, searched_names, tmp_path, capsys):
    server.items = [make_item("06-01"), make_item("07-01", 80), make_item("08-31", None), make_item("09-01")]
    output_directory = tmp_path / "out"
    options = ["--max-cloud", "30", "--aoi", str(write_zones(tmp_path / "zones.geojson", {"port": (0, 0, 100, 100)}))]
    assert run_detect(server, output_directory, *options) == 0
    assert "1 more are excluded by --max-cloud 30; 1 declare no cloud cover" in capsys.readouterr().out
    excluded_row, *rows = read_table(output_directory / f"{RUN_NAME}.scenes.csv")
    assert [excluded_row[key] for key in ("status", "cloud_fraction", "ship_count")] == ["excluded", "0.8", ""]
    assert [(row["status"], row["cloud_source"], row["ship_count"]) for row in rows] == [("ok", "mask", "1")] * 2
    assert float(rows[0]["cloud_fraction"]) == pytest.approx(0.2, abs=0.01)
    zone_rows = read_table(output_directory / f"{RUN_NAME}.zones.csv")
    assert [(row["date"][5:], row["ship_count"]) for row in zone_rows] == [
        ("06-01", "1"),
        ("07-01", ""),
        ("08-31", "1"),
    ]

    searched_names.clear()
    assert run_detect(server, output_directory, *options, "--datetime", "2026-06/2026-09") == 0
    assert [name.rpartition("/")[2] for name in searched_names] == [server.items[-1]["id"]]
    run = build_report(output_directory)
    assert (run.name, [scene.status for scene in run.scenes]) == (RUN_NAME, ["excluded", "ok", "ok", "ok"])


@pytest.mark.parametrize(
    "properties", [{}, {"earthsearch:boa_offset_applied": False, "s2:processing_baseline": "03.01"}]
)
def test_only_blocks_near_aoi_are_downloaded(server, searched_names, tmp_path, properties):
    write_assets(tmp_path, 5120)
    server.items = [make_item("06-01", **properties)]
    (scene,) = run_survey(catalog=server.url, output_directory=tmp_path / "out", **QUERY).scenes
    assert (scene.status, len(scene.detections), scene.fields["cloud_source"]) == ("ok", 1, "mask")
    fractions = {name: count / (tmp_path / name).stat().st_size for name, count in server.sent_bytes.items()}
    assert "SCL.tif" in fractions
    assert max(fractions.values()) < 0.15


@pytest.mark.parametrize(("sensor", "cloud_source"), [("sentinel1", None), ("landsat", "mask")])
def test_other_sensors_are_searched(server, searched_names, tmp_path, sensor, cloud_source):
    directory, footprint = tmp_path / "product", shapely.box(-20, 20, 40, 70)
    if sensor == "sentinel1":
        write_sentinel1(directory)
    else:
        write_raster(
            directory / f"{write_landsat(directory, level=2)}_QA_PIXEL.TIF",
            np.full((120, 180), 64, np.uint16),
            **make_utm_grid(30),
        )
    keys = {"SR_B7": "swir22", "SR_B5": "nir08", "SR_B4": "red", "QA_PIXEL": "qa_pixel", "-vv-": "vv", "-vh-": "vh"}
    assets = {}
    for path in filter(Path.is_file, directory.rglob("*")):
        key = next((keys[word] for word in keys if word in path.name and ".tif" in path.name.lower()), path.name)
        assets[key] = {"href": f"/{path.relative_to(tmp_path)}"}
    item = make_item("06-01", None, footprint=footprint, platform=sensor)
    server.items, server.collections = [item | {"id": "scene", "assets": assets}], ["sentinel-1-grd", "landsat-c2-l2"]
    query = QUERY | {"sensor": sensor, "aoi": footprint.wkt, "max_cloud": 30}
    (scene,) = run_survey(catalog=server.url, output_directory=tmp_path / "out", **query).scenes
    assert (scene.status, scene.fields["sensor"], scene.fields["cloud_source"]) == ("ok", sensor, cloud_source)


def test_dry_run_lists_scenes_and_writes_nothing(server, tmp_path, capsys):
    server.items.append(make_item("07-01", 80))
    assert run_detect(server, tmp_path / "out", "--dry-run", "--max-cloud", "30") == 0
    output = capsys.readouterr().out
    assert all(item["id"] in output for item in server.items)
    assert f"80.0%  {server.items[-1]['id']}  excluded" in output
    assert main(["detect", str(tmp_path / "band.tif"), "--dry-run", "--out", str(tmp_path / "out")]) == 0
    assert not (tmp_path / "out").exists()
    assert not server.sent_bytes


@pytest.mark.parametrize(
    ("options", "message"), [(["--datetime", "2020"], "has no scenes"), (["--max-cloud", "5"], "excludes all 1 scenes")]
)
def test_search_without_scenes_is_error(server, tmp_path, capsys, options, message):
    server.items = [make_item("06-01", 80)]
    assert run_detect(server, tmp_path / "out", *options) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("method", ["GET", "POST"])
def test_all_pages_are_read_despite_transient_error(server, method):
    statuses = iter([200, 503, 200, 200])
    server.methods, server.transform_page = [method], lambda page, _: (next(statuses), page)
    assert list_ids(server) == [item["id"] for item in server.items]


def test_search_url_is_read_to_its_last_page(server):
    sources = pickle.loads(pickle.dumps(list_item_sources(f"{server.url}/search")))
    assert [source.key for source in sources] == [item["id"] for item in server.items]
    assert sources[-1].open_product().time.day == 5


@pytest.mark.parametrize(
    ("status", "fields", "message"),
    [
        (500, {}, "after 2 results.*HTTP 500"),
        (200, {"features": None}, "not a list of STAC items"),
        (200, {"links": []}, "end after 4 of 5"),
        (200, {"numberMatched": 10**7}, "narrow the search"),
        (200, {"links": [{"rel": "next", "href": "search?offset=2"}]}, "repeats an earlier request"),
        (200, {"links": [{"rel": "next", "href": "file:///missing/page.json"}]}, "is not followed"),
    ],
)
def test_incomplete_paging_is_error(server, status, fields, message):
    server.transform_page = lambda page, offset: (status, page | fields) if offset else (200, page)
    with pytest.raises(ImageryError, match=message):
        list_ids(server)


def test_stalled_search_times_out(server, monkeypatch):
    monkeypatch.setattr(http, "TIMEOUT_SECONDS", 0.2)
    server.transform_page = lambda page, _: time.sleep(2) or (200, page)
    with pytest.raises(ImageryError, match="sent nothing"):
        list_ids(server)


def test_only_newest_processing_of_each_tile_is_kept(server):
    west, east = shapely.box(14.8, 36, 15.002, 36.3), shapely.box(15.002, 36, 15.2, 36.3)
    expected_items = [
        make_item("06-01", **{"s2:processing_baseline": "05.10"}),
        make_item("06-01", tile="33SWA"),
        make_item("06-02", **{"s2:generation_time": "2026-09-01T00:00:00Z"}),
        make_item("06-03", sequence=10),
        make_item("06-04", footprint=west),  # Two datastrips.
        make_item("06-04", sequence=1, footprint=east),
    ]
    server.items = [
        make_item("06-01", sequence=1, **{"s2:processing_baseline": "05.09"}),
        make_item("06-02", sequence=1, **{"s2:generation_time": "2026-06-02T15:00:00Z"}),
        *expected_items,
        make_item("06-03", sequence=9),
    ]
    assert list_ids(server, aoi="14.9,36.1,15.1,36.2") == [item["id"] for item in expected_items]


def test_radar_slices_are_kept_under_max_cloud(server):
    slices = [("00", "2026-06-01"), ("00", "2026-07-01"), ("25", "2026-06-01")]
    server.collections = ["Sentinel1_GRD"]
    server.items = [
        make_item("06-01", None, datetime=f"2026-06-01T10:00:{second}Z", created=f"{date}T12:00:00Z")
        | {"id": f"S1A_IW_GRDH_{index}"}
        for index, (second, date) in enumerate(slices)
    ]
    assert list_ids(server, sensor="sentinel1", max_cloud=0) == ["S1A_IW_GRDH_1", "S1A_IW_GRDH_2"]
    assert server.searches[0]["collections"] == ["Sentinel1_GRD"]


def test_aoi_across_antimeridian_finds_both_sides(server):
    lefts = {"01KAA": -180, "31KAA": 0, "60KAA": 179}
    server.items = [make_item("06-01", tile=key, footprint=shapely.box(x, -17, x + 1, -16)) for key, x in lefts.items()]
    assert [name[4:9] for name in list_ids(server, aoi="179.5,-17,-179.5,-16")] == ["01KAA", "60KAA"]
    assert [search["bbox"] for search in server.searches] == [[-180, -17, -179.5, -16], [179.5, -17, 180, -16]]


def test_detailed_aoi_is_sent_as_box_and_applied_exactly(server):
    aoi = shapely.Point(15, 36).buffer(1, quad_segs=2000)
    server.items = [make_item("06-01"), make_item("06-02", footprint=shapely.box(15.9, 36.9, 16, 37))]
    assert list_ids(server, aoi=aoi.wkt) == [server.items[0]["id"]]
    assert len(json.dumps(server.searches)) < 300


def test_expired_signatures_are_renewed_and_never_written(server, searched_names, tmp_path, caplog):
    def rotate_signature(page, _):
        server.signature += "X"
        return 200, page

    server.items, server.signature, server.transform_page = server.items[:2], "SECRET", rotate_signature
    for _ in range(2):
        run = run_survey(catalog=f"{server.url}?key=SECRET", output_directory=tmp_path / "out", **QUERY)
        assert ([scene.status for scene in run.scenes], len(searched_names)) == (["ok", "ok"], 2)
    assert not [path for path in run.directory.rglob("*") if path.is_file() and b"SECRET" in path.read_bytes()]
    assert "SECRET" not in caplog.text


def test_denied_assets_stop_run_before_any_scene(server, searched_names, tmp_path, monkeypatch):
    monkeypatch.setattr(catalog, "CATALOGS", [replace(each, url=server.url) for each in catalog.CATALOGS])
    server.signature, server._sign = "required", lambda item: item
    with pytest.raises(ImageryError, match=r"HTTP 403.*serves files only to an account"):
        run_survey(catalog="Copernicus Data Space", output_directory=tmp_path / "out", **QUERY)
    assert not searched_names


def test_copernicus_token_is_renewed_and_sent_only_to_its_hosts(tmp_path, monkeypatch):
    lifetimes, forms, authorizations = iter([0, 600]), [], []

    def handle_request(request):
        if request.command == "GET":
            authorizations.append(request.headers["Authorization"])
            return request.send_reply(200)
        forms.append(parse_qs(request.rfile.read(int(request.headers["Content-Length"])).decode()))
        reply = {"access_token": f"token{len(forms)}", "expires_in": next(lifetimes)}
        return request.send_reply(200, {}, json.dumps(reply).encode())

    with serve_directory(tmp_path, handle_request) as url:
        monkeypatch.setattr(providers, "_COPERNICUS_TOKEN_URL", f"{url}/token")
        monkeypatch.setattr(providers, "_COPERNICUS_URL_PREFIXES", (f"{url}/odata/",))
        monkeypatch.setenv("CDSE_USERNAME", "user")
        monkeypatch.setenv("CDSE_PASSWORD", "a&b ü")
        for path in ("odata/a", "odata/a", "odata/a", "other/a"):
            http.fetch_version(f"{url}/{path}")
    assert authorizations == ["Bearer token1", "Bearer token2", "Bearer token2", None]
    assert forms[0]["password"] == ["a&b ü"]


def test_copernicus_asset_layout_is_read(server, searched_names, tmp_path):
    item, names = make_item("06-01"), {"B02_10m": "band", "B03_10m": "band", "B04_10m": "band", "SCL_20m": "SCL"}
    item["assets"], server.items = {}, [item]
    for key, name in (names | {"B08_10m": "band", "B11_20m": "band"}).items():
        filename = f"T33SVA_20260601T100000_{key}.jp2"
        path = tmp_path / f"Products(1)/Nodes(IMG_DATA)/Nodes({filename})/$value"
        path.parent.mkdir(parents=True)
        path.symlink_to(tmp_path / f"{name}.tif")
        alternate = {"https": {"href": f"{server.url}/{path.relative_to(tmp_path)}"}}
        item["assets"][key] = {"href": f"s3://eodata/IMG_DATA/{filename}", "alternate": alternate, "roles": ["data"]}
        item["assets"][key] |= {"raster:scale": 1e-4, "raster:offset": -0.1}
    (scene,) = run_survey(catalog=server.url, output_directory=tmp_path / "out", **QUERY).scenes
    assert (scene.status, len(scene.detections), scene.fields["cloud_source"]) == ("ok", 1, "mask")


@pytest.mark.parametrize("prefix", ["file://", ""])
def test_item_cannot_reference_local_files(server, searched_names, tmp_path, prefix):
    server.items = server.items[:1]
    for key in BAND_KEYS:
        server.items[0]["assets"][key]["href"] = f"{prefix}{tmp_path}/{key}.tif"
    server.items[0]["id"] = "../scene"
    (scene,) = run_survey(catalog=server.url, output_directory=tmp_path / "out", **QUERY).scenes
    assert (scene.status, scene.name, scene.time.day, searched_names) == ("failed", "%2Fscene", 1, [])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"datetime": "2026-6"}, "not a date"),
        ({"datetime": "2026-13"}, "not a date"),
        ({"datetime": "2026-08/2026-06"}, "ends before it starts"),
        ({"aoi": None}, "requires --aoi"),
        ({"max_cloud": 101}, "not a percentage"),
        ({"sensor": "landsat"}, "pass --collection: sentinel-2-l1c, sentinel-2-l2a"),
        ({"catalog": "catalog.json"}, "one of earth-search"),
        ({"inputs": ["a.tif"]}, "cannot be combined"),
        ({"catalog": None, "inputs": ["a.tif"]}, "--datetime requires --catalog"),
    ],
)
def test_invalid_argument_is_named(server, tmp_path, arguments, message):
    with pytest.raises(ConfigError, match=message):
        run_survey(**{"catalog": server.url, "output_directory": tmp_path / "out"} | QUERY | arguments)
