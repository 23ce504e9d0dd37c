"""Water masks and areas of interest."""

import json
import time
import zipfile
from functools import partial

import numpy as np
import pyogrio
import pytest
import shapely
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from rasterio import Affine, warp
from rasterio.transform import from_origin
from rasters import UTM, write_raster

from kcpnet.errors import ConfigError, ImageryError
from kcpnet.imagery.images import open_scene
from kcpnet.imagery.land import open_water_mask
from kcpnet.imagery.regions import SceneRegion, read_aoi
from kcpnet.structures import Detections, Window

SCENE_SIZE = 600
# In scene pixels: the left half of the scene, except for an island.
WATER_POLYGON = shapely.box(-50, -50, 300, 650) - shapely.box(100, 400, 200, 500)
# At sea, at a quay, inland, and on the island.
SHIP_BOXES = [[50, 50, 70, 60], [290, 200, 330, 210], [400, 200, 420, 210], [140, 440, 160, 450]]
EXPECTED_KEEP_MASK = [True, True, False, False]


def make_detections(boxes):
    return Detections(np.array(boxes, float), np.ones(len(boxes), np.float32), np.zeros(len(boxes), np.int64))


def make_scene(directory, **grid):
    """Return a closed scene, of which only the size and the georeference can be used."""
    path = write_raster(directory / "scene.tif", np.ones((SCENE_SIZE, SCENE_SIZE), np.uint8), **grid)
    with open_scene(path) as scene:
        return scene


def apply_water_mask(scene, mask_path, boxes=SHIP_BOXES):
    with open_water_mask(str(mask_path)) as water:
        return SceneRegion(scene, None, water).compute_keep_mask(make_detections(boxes)).tolist()


def project_geometry(geometry, crs):
    """Convert a geometry from the pixels of a `UTM` scene to `crs`."""

    def project_points(points):
        return np.transpose(warp.transform(UTM["crs"], crs, *(UTM["transform"] * points.T)))

    return shapely.transform(geometry, project_points)


def write_geotiff_mask(path, crs="EPSG:4326", resolution=3e-4, nodata=None):
    polygon = project_geometry(WATER_POLYGON, crs)
    west, _, _, north = polygon.bounds
    transform = from_origin(west, north, resolution, resolution)
    x, y = transform * np.meshgrid(np.arange(500) + 0.5, np.arange(500) + 0.5)
    water = shapely.contains_xy(polygon, x, y).astype(np.uint8)
    write_raster(path, water, crs=crs, transform=transform, nodata=nodata)


def write_png_mask(path):
    pixel_centers = np.arange(SCENE_SIZE) + 0.5
    Image.fromarray(shapely.contains_xy(WATER_POLYGON, *np.meshgrid(pixel_centers, pixel_centers))).save(path, "PNG")


def write_geojson_mask(path, crs="EPSG:4326", encoding="utf-8"):
    geometries = [None, shapely.Point(0, 0).__geo_interface__, project_geometry(WATER_POLYGON, crs).__geo_interface__]
    features = [{"type": "Feature", "geometry": geometry} for geometry in geometries]
    content = {"type": "FeatureCollection", "features": features}
    if crs != "EPSG:4326":
        content["crs"] = {"type": "name", "properties": {"name": f"urn:ogc:def:crs:{crs.replace(':', '::')}"}}
    path.write_text(json.dumps(content), encoding=encoding)


def write_layer_mask(path, crs="EPSG:3857"):
    geometries = shapely.to_wkb([shapely.box(0, 0, 1, 1), project_geometry(WATER_POLYGON, crs)])
    driver = "KML" if path.suffix == ".kml" else None
    pyogrio.raw.write(str(path), geometries, [], [], geometry_type="Polygon", crs=crs, driver=driver)


def write_zipped_mask(path, member_name):
    directory = path.with_name("members")
    directory.mkdir()
    write_layer_mask(directory / member_name, "EPSG:4326")
    with zipfile.ZipFile(path, "w") as archive:
        for member in directory.iterdir():
            archive.write(member, f"layers/{member.name}")


MASK_WRITERS = {
    "wgs84.tif": write_geotiff_mask,
    "zero_is_nodata.tif": partial(write_geotiff_mask, crs="EPSG:3857", resolution=40, nodata=0),
    "same_size.png": write_png_mask,
    "wgs84.geojson": write_geojson_mask,
    "utf8_bom.txt": partial(write_geojson_mask, encoding="utf-8-sig"),
    "utm.json": partial(write_geojson_mask, crs=UTM["crs"]),
    "layer.shp": write_layer_mask,
    "layer.gpkg": write_layer_mask,
    "layer.fgb": write_layer_mask,
    "layer.kml": partial(write_layer_mask, crs="EPSG:4326"),
    "layer.zip": partial(write_zipped_mask, member_name="water.shp"),
    "layer.kmz": partial(write_zipped_mask, member_name="doc.kml"),
}


@pytest.fixture(scope="module", params=["wgs84.tif", "wgs84.geojson"])
def region(request, tmp_path_factory):
    """A region with a circular AOI and a water mask."""
    directory = tmp_path_factory.mktemp("region")
    MASK_WRITERS[request.param](directory / request.param)
    aoi = read_aoi(project_geometry(shapely.Point(250, 300).buffer(280), "EPSG:4326").wkt)
    with open_water_mask(str(directory / request.param)) as water:
        yield SceneRegion(make_scene(directory, **UTM), aoi, water)


@pytest.mark.parametrize("name", MASK_WRITERS)
def test_every_mask_format_keeps_same_detections(tmp_path, name):
    MASK_WRITERS[name](tmp_path / name)
    assert apply_water_mask(make_scene(tmp_path, **UTM), tmp_path / name) == EXPECTED_KEEP_MASK


@settings(max_examples=10)
@given(seed=st.integers(0, 10_000))
def test_may_contain_is_true_for_every_kept_detection(region, seed):
    rng = np.random.default_rng(seed)
    centers, half_sizes = rng.uniform(0, SCENE_SIZE, (30, 2)), np.exp(rng.uniform(0, 5.5, (30, 2)))
    detections = make_detections(np.hstack([centers - half_sizes, centers + half_sizes])).clip(SCENE_SIZE, SCENE_SIZE)
    kept = detections[region.compute_keep_mask(detections)]
    assert 0 < len(kept) < len(detections)
    assert all(region.may_contain(Window(x, y, 1, 1)) for x, y in kept.centers.astype(int).tolist())


def test_may_contain_is_false_on_land_and_outside_aoi(region):
    assert region.may_contain(Window(200, 200, 50, 50))
    assert not region.may_contain(Window(400, 200, 100, 100))
    assert not region.may_contain(Window(0, 0, 20, 20))


@pytest.mark.parametrize("mask_west", [-180, 0])
@pytest.mark.parametrize("scene_west", [179.97, -180.03, -0.03, 359.97])
def test_global_mask_wraps_for_any_longitude_convention(tmp_path, mask_west, scene_west):
    scene = make_scene(tmp_path, crs="EPSG:4326", transform=from_origin(scene_west, 10.5, 1e-4, 1e-4))
    water = np.ones((180, 360), np.uint8)
    water[79, [0, 179, 180, 359]] = 0  # Land on both sides of 0° and 180°, with water elsewhere at that latitude.
    boxes = [[100, 10, 120, 20], [290, 10, 310, 20], [500, 10, 520, 20]]
    grid = {"crs": "EPSG:4326", "transform": Affine(1, 0, mask_west, 0, -1, 90)}
    assert apply_water_mask(scene, write_raster(tmp_path / "land.tif", water, **grid), boxes) == [False] * 3
    assert apply_water_mask(scene, write_raster(tmp_path / "sea.tif", 1 - water, **grid), boxes) == [True] * 3


def test_area_outside_raster_mask_counts_as_water(tmp_path):
    mask_path = write_raster(tmp_path / "corner.tif", np.zeros((100, 100), np.uint8), **UTM)
    assert apply_water_mask(make_scene(tmp_path, **UTM), mask_path) == [False, True, True, True]


@pytest.mark.parametrize("text", ["179.99,10,-179.99,11", "179.99 10 180.01 11", "[-180.01, 10, -179.99, 11]"])
def test_aoi_bounding_box_may_cross_antimeridian(tmp_path, text):
    scene = make_scene(tmp_path, crs="EPSG:4326", transform=from_origin(179.97, 10.5, 1e-4, 1e-4))
    detections = make_detections([[x - 30, 10, x + 30, 20] for x in (190, 210, 300, 390, 410)])
    keep = SceneRegion(scene, read_aoi(text), None).compute_keep_mask(detections)
    assert keep.tolist() == [False, True, True, True, False]


@pytest.mark.parametrize(
    ("text", "error_type", "message"),
    [
        ("1,2,3", ConfigError, "WEST,SOUTH,EAST,NORTH"),
        ("1,5,2,4", ConfigError, "WEST,SOUTH,EAST,NORTH"),
        ("10,1,9,2", ConfigError, "WEST is greater than EAST"),
        ("POLYGON((1 2, 3))", ConfigError, "neither a bounding box nor a polygon"),
        ("35,129,36,130", ImageryError, "longitudes and latitudes"),
        ("500000,4000000,510000,4010000", ImageryError, "longitudes and latitudes"),
        ("missing.geojson", ImageryError, "missing.geojson"),
    ],
)
def test_invalid_aoi_is_rejected(text, error_type, message):
    with pytest.raises(error_type, match=message):
        read_aoi(text)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"type": "Point", "coordinates": [1, 2]}', "contains no polygons"),
        ('{"type": "Polygon", "coordinates": [[[1', "not a readable vector file"),
        ('{"type": "Feature", "crs": {"type": "link", "properties": {"href": "other"}}}', "not a readable vector file"),
        ("<OGRVRTDataSource></OGRVRTDataSource>", "is not GeoJSON"),
    ],
)
def test_invalid_vector_file_is_rejected(tmp_path, content, message):
    (tmp_path / "mask.shp").write_text(content)
    with pytest.raises(ImageryError, match=rf"mask\.shp.*{message}"):
        apply_water_mask(None, tmp_path / "mask.shp")


def test_mask_is_rejected_if_it_or_scene_lacks_crs(tmp_path):
    write_layer_mask(tmp_path / "no_crs.shp")
    (tmp_path / "no_crs.prj").unlink()
    write_geojson_mask(tmp_path / "water.geojson")
    write_geotiff_mask(tmp_path / "water.tif")
    messages = {"no_crs.shp": r"\.prj", "water.geojson": "not georeferenced", "water.tif": "same size"}
    for name, message in messages.items():
        with pytest.raises(ImageryError, match=message):
            apply_water_mask(make_scene(tmp_path), tmp_path / name)


def test_coastline_mask_keeps_berths_and_discards_inland_detections(tmp_path):
    locations = {
        "the open Pacific, at 180°": (179.9999, 0, True),
        "a container quay in Busan": (129.075, 35.107, True),
        "the inner harbor of Los Angeles": (-118.275, 33.758, True),
        "the estuary port of Santos": (-46.365, -23.922, True),
        "Madrid": (-3.7, 40.4, False),
        "Chukotka, at 180°": (179.9999, 67, False),
    }
    with open_water_mask("coast") as water:
        for name, (longitude, latitude, expected) in locations.items():
            scene = make_scene(tmp_path, crs="EPSG:4326", transform=from_origin(longitude, latitude, 1e-4, 1e-4))
            keep = SceneRegion(scene, None, water).compute_keep_mask(make_detections([[0, 0, 5, 5]]))
            assert keep.tolist() == [expected], name


def format_kml(polygon, prolog=""):
    coordinates = " ".join(f"{x:.7f},{y:.7f}" for x, y in shapely.get_coordinates(polygon))
    ring = f"<outerBoundaryIs><LinearRing><coordinates>{coordinates}</coordinates></LinearRing></outerBoundaryIs>"
    return f'{prolog}<kml xmlns="http://www.opengis.net/kml/2.2"><Placemark><Polygon>{ring}</Polygon></Placemark></kml>'


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_kml_after_a_long_comment_is_read(tmp_path, encoding):
    polygon = project_geometry(shapely.box(0, 0, 350, 300), "EPSG:4326")
    prolog = f'<?xml version="1.0"?>\n<!-- {"License text. " * 10_000} -->\n'
    (tmp_path / "a.kml").write_text(format_kml(polygon, prolog), encoding)
    assert apply_water_mask(make_scene(tmp_path, **UTM), tmp_path / "a.kml") == [True, True, False, False]


@pytest.mark.parametrize("format_polygon", [shapely.to_geojson, format_kml])
def test_large_self_intersecting_polygon_is_applied_in_seconds(tmp_path, format_polygon):
    # Random vertices give billions of self-intersections.
    polygon = shapely.Polygon(np.random.default_rng(0).uniform(0, [350, 300], (200_000, 2)))
    path, scene = tmp_path / "area", make_scene(tmp_path, **UTM)
    path.write_text(format_polygon(project_geometry(polygon, "EPSG:4326")))
    start_time = time.process_time()
    assert apply_water_mask(scene, path) == [True, True, False, False]
    keep_mask = SceneRegion(scene, read_aoi(str(path)), None).compute_keep_mask(make_detections(SHIP_BOXES))
    assert not keep_mask[2:].any()
    assert time.process_time() - start_time < 20


@pytest.mark.parametrize("segment_length", [1000, 1])
def test_bow_tie_covers_both_lobes_at_any_vertex_count(tmp_path, segment_length):
    bow_tie = shapely.Polygon(shapely.LinearRing([(0, 0), (600, 600), (600, 0), (0, 600)]).segmentize(segment_length))
    aoi = read_aoi(project_geometry(bow_tie, "EPSG:4326").wkt)
    boxes = np.tile([[100, 300], [500, 300], [300, 100], [300, 500]], 2) + np.array([-5, -5, 5, 5])
    assert aoi.intersects(make_scene(tmp_path, **UTM), boxes).tolist() == [True, True, False, False]
