"""STAC items and URLs, tested against a loopback server."""

import json

import numpy as np
import pytest
from loopback import NO_RANGE_PREFIX, get_requests, serve_directory
from product_files import make_sentinel2_band, write_sentinel2, write_text
from rasters import write_raster

from kcpnet.errors import ImageryError
from kcpnet.imagery.discovery import get_scene_stem, list_scenes
from kcpnet.imagery.images import identify_source_sensor, open_scene, read_image
from kcpnet.imagery.io.storage import LocalFile
from kcpnet.imagery.products.stac import stac_item_to_product
from kcpnet.results.output_paths import StemAllocator, list_inputs

BAND_BY_ASSET_KEY = {"blue": "B02", "red": "B04", "nir": "B08", "swir16": "B11"}
SCALE_FIELDS = {"raster:bands": [{"scale": 1e-4, "offset": -0.1}]}


def write_item(directory, href_prefix="", offset=1000, asset_fields=SCALE_FIELDS, **properties):
    """Write Sentinel-2 band files and their STAC item, and return the item's path."""
    assets = {
        "visual": {"href": f"{href_prefix}TCI.tif", "roles": ["visual"]},
        "scl": {"href": f"{href_prefix}SCL.tif"},
    }
    for key, band in BAND_BY_ASSET_KEY.items():
        values, grid = make_sentinel2_band(band, offset)
        write_raster(directory / f"{band}.tif", values, tiled=True, compress="deflate", **grid)
        assets[key] = {"href": f"{href_prefix}{band}.tif", "type": "image/tiff; application=geotiff"} | asset_fields
    properties = {"platform": "sentinel-2b", "datetime": "2023-08-21T12:20:45+02:00"} | properties
    item = {"type": "Feature", "properties": properties, "assets": assets}
    return write_text(directory / "item.json", json.dumps(item))


@pytest.fixture(scope="module")
def expected_image(tmp_path_factory):
    return read_image(write_sentinel2(tmp_path_factory.mktemp("safe")))


@pytest.mark.parametrize("route", ["", NO_RANGE_PREFIX])
def test_remote_item_fetches_only_selected_bands(tmp_path, expected_image, route):
    write_item(tmp_path)
    with serve_directory(tmp_path) as base_url:
        url = f"{base_url}/{route}item.json?token=1"
        with open_scene(url) as scene:
            np.testing.assert_array_equal(scene.read()[0], expected_image)
            assert (identify_source_sensor(url), get_scene_stem(url)) == ("sentinel2", "item")
            assert scene.time.isoformat() == "2023-08-21T10:20:45+00:00"
            assert "token" not in scene.name
    assert get_requests(tmp_path) == {route + name for name in ("item.json", "B04.tif", "B08.tif", "B11.tif")}


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"offset": 0, "earthsearch:boa_offset_applied": True},
        {"offset": 0, "earthsearch:boa_offset_applied": False},
        {"earthsearch:boa_offset_applied": False},
        {"asset_fields": {}, "s2:processing_baseline": "05.09"},
        {"asset_fields": {}, "offset": 0, "s2:processing_baseline": "02.12"},
    ],
)
def test_offset_is_resolved_for_each_catalog_convention(tmp_path, expected_image, options):
    item_path = write_item(tmp_path, **options)
    write_text(tmp_path / "labels.json", '{"images": []}')
    assert list_scenes(tmp_path) == [item_path]
    assert np.abs(read_image(item_path).astype(int) - expected_image).max() <= 1


def test_local_item_prefers_downloaded_assets_to_urls(tmp_path, expected_image):
    with serve_directory(tmp_path) as base_url:
        item_path = write_item(tmp_path, f"{base_url}/")
        np.testing.assert_array_equal(read_image(item_path), expected_image)
        assert not get_requests(tmp_path)
        item_without_assets = write_text(tmp_path / "saved/a.json", item_path.read_text())
        np.testing.assert_array_equal(read_image(item_without_assets), expected_image)
        assert "B08.tif" in get_requests(tmp_path)


def test_url_cannot_reference_local_file_or_redirect_to_other_server(tmp_path):
    other_directory = tmp_path / "other"
    write_item(other_directory)
    write_item(tmp_path, other_directory.as_uri() + "/")
    with serve_directory(tmp_path) as base_url, serve_directory(other_directory) as other_url:
        write_text(tmp_path / "external.tif.redirect", f"{other_url}/B08.tif")
        write_text(tmp_path / "internal.tif.redirect", "/B08.tif")
        assert read_image(f"{base_url}/internal.tif").shape == (120, 180)
        messages = {"item.json": "not HTTP", "external.tif": "another server", "missing.tif": "Not Found"}
        for name, message in messages.items():
            with pytest.raises(ImageryError, match=f"{name}.*{message}"):
                read_image(f"{base_url}/{name}")
    assert not get_requests(other_directory)


def test_unlabeled_assets_are_listed_as_separate_scenes(tmp_path):
    paths = [write_raster(tmp_path / name, np.ones((9, 9), np.uint8)) for name in ("a.tif", "b.tif")]
    assets = {path.stem: {"href": path.name} for path in paths}
    write_text(tmp_path / "item.json", json.dumps({"type": "Feature", "assets": assets}))
    assert list_scenes(tmp_path) == paths


@pytest.mark.parametrize("assets", ["{}", '{"red": 3}', '{"red": {"href": 3}}', '{"red": {"href": "http://["}}', "{"])
def test_malformed_item_error_names_file(tmp_path, assets):
    with pytest.raises(ImageryError, match=r"item\.json"):
        read_image(write_text(tmp_path / "item.json", f'{{"type": "Feature", "assets": {assets}}}'))


def make_item(identifier, hrefs, **properties):
    assets = {key: {"href": href} for key, href in hrefs.items()}
    return {"type": "Feature", "id": identifier, "properties": properties, "assets": assets}


def write_collection(path, items, **fields):
    return write_text(path, json.dumps({"type": "FeatureCollection", "features": items} | fields))


@pytest.mark.parametrize("is_remote", [False, True])
def test_each_item_of_collection_is_scene(tmp_path, caplog, is_remote):
    items = []
    for value, identifier in enumerate(["a", "a", "../b:1", "."], 1):
        write_raster(tmp_path / f"{value}.tif", np.full((9, 9), value, np.uint8))
        items.append(make_item(identifier, {"image": f"{value}.tif"}))
    write_collection(tmp_path / "page2", [])
    links = [{"rel": "next", "href": "page2"}]
    path = write_collection(tmp_path / "search", [*items, {"id": "invalid"}], links=links)
    with serve_directory(tmp_path) as base_url:
        source = f"{base_url}/search?token=SECRET" if is_remote else path
        with pytest.raises(ImageryError, match=r"5 STAC items.*#a"):
            read_image(source)
        listing = list_inputs([source], tmp_path / "out", (".json",))
        allocator = StemAllocator(listing)
        stems = {scene: allocator.allocate_stem(stem, (".json",)) for scene, stem in listing.scene_stems.items()}
        if is_remote:
            path.unlink()  # The search must not be repeated.
        *sources, invalid_source = stems
        assert [read_image(source)[0, 0] for source in sources] == [1, 2, 3, 4]
        with pytest.raises(ImageryError, match="search#invalid: is not a valid STAC item"):
            read_image(invalid_source)
    assert list(stems.values()) == [tmp_path / "out" / name for name in ("a", "a-2", "%2Fb%3A1", "item", "invalid")]
    assert ("next page" in caplog.text) != is_remote
    assert "SECRET" not in caplog.text


def test_empty_collection_is_error(tmp_path):
    (error,) = list_inputs([write_collection(tmp_path / "search.json", [])], tmp_path, (".json",)).failures.values()
    assert "no STAC items" in str(error)


@pytest.mark.parametrize("other_hrefs", [{}, {"red": "a.tif", "nir": "b.tif"}, {"raw": "a.tif", "pan": "b.tif"}])
def test_visual_asset_is_read_if_no_known_sensor_has_bands(tmp_path, other_hrefs):
    write_raster(tmp_path / "rgb.tif", np.full((9, 9), 7, np.uint8))
    item = make_item("a", {"visual": "rgb.tif", "thumbnail": "small.tif"} | other_hrefs, platform="WV03")
    assert (read_image(write_collection(tmp_path / "search.json", [item])) == 7).all()


@pytest.mark.parametrize(
    ("remote_name", "saved_name", "is_used"),
    [
        ("B04.tif", "B04.tif", False),
        ("B04.tif", "scene/B04.tif", True),
        ("scene_B04.tif", "scene_B04.tif", True),
        ("scene2_B04.tif", "scene2_B04.tif", False),
        ("T33SUB_20230821T101559_B04.jp2", "T33SUB_20230821T101559_B04.jp2", True),
    ],
)
def test_saved_file_beside_other_items_must_identify_its_item(tmp_path, remote_name, saved_name, is_used):
    write_text(tmp_path / saved_name, "")
    write_text(tmp_path / "other.json", json.dumps(make_item("other", {})))
    item = make_item("scene", {"red": f"https://data.test/{remote_name}"})
    (band,) = stac_item_to_product(item, LocalFile(tmp_path / "item.json")).bands
    assert isinstance(band.file, LocalFile) == is_used


def test_metadata_assets_are_listed_if_stored_like_bands(tmp_path):
    names = ["measurement/vv.tiff", "annotation/rfi/rfi-vv.xml", "annotation/calibration/table.xml", "manifest.safe"]
    hrefs = {name: f"https://data.test/{name}" for name in names} | {"info": "s3://requester-pays/info.json"}

    def list_metadata():
        return list(map(str, stac_item_to_product(make_item("a", hrefs), LocalFile(tmp_path / "a.json")).metadata))

    annotation_url = "https://data.test/annotation/vv.xml"
    assert list_metadata() == [annotation_url, hrefs[names[2]], hrefs[names[3]]]
    write_text(tmp_path / names[0], "")
    table_path = write_text(tmp_path / "table.xml", "")
    assert list_metadata() == [annotation_url, str(table_path)]


def test_https_alternate_is_preferred_to_s3(tmp_path):
    item = make_item("a", {"red": "s3://private/B04.tif"})
    item["assets"]["red"]["alternate"] = {"https": {"href": "https://data.test/B04.tif"}}
    assert str(stac_item_to_product(item, LocalFile(tmp_path / "a.json")).bands[0].file) == "https://data.test/B04.tif"
