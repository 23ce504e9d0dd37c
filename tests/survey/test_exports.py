"""The GeoPackage of a run and the formats of `--export`, most of which are loaded back as datasets."""

import json
import sqlite3
import zipfile
from contextlib import closing
from datetime import datetime

import cv2
import numpy as np
import pyogrio
import pytest
import shapely
import yaml
from lxml import etree, html
from PIL import ExifTags, Image
from product_files import write_sentinel1, write_sentinel2
from rasterio.transform import from_origin
from rasters import write_raster
from survey_scenes import get_grid, make_pixels, read_table, stub_network, write_scene, write_zones

from kcpnet.cli import main
from kcpnet.data import load_dataset
from kcpnet.errors import ConfigError, DatasetError
from kcpnet.imagery.images import open_scene, read_image
from kcpnet.results import geopackage, label_images
from kcpnet.results.layers import build_layers
from kcpnet.results.schema import DETECTION_COLUMNS
from kcpnet.structures.rotated_boxes import rotated_boxes_to_corners, rotated_boxes_to_xyxy
from kcpnet.survey import build_report, run_survey
from kcpnet.utils.export_formats import DATASET_FORMATS

MARKUP = '=<b>"R&D"</b> $[name] ]]> Ø\'; --'
CLASS_NAMES = ["0.5", "bulk carrier", "bulk-carrier", "no", "oil, gas: <&> #1"]
HULLS = np.array([[15 + 17 * index, 40, 20, 6, 30 * index - 70] for index in range(len(CLASS_NAMES))], float)


@pytest.fixture(autouse=True)
def _stub_network(monkeypatch):
    stub_network(monkeypatch)


def replace_detections(run):
    """Give each searched scene one rotated box of each class."""
    for scene in run.scenes:
        if scene.is_searched:
            rows = zip(rotated_boxes_to_xyxy(HULLS).tolist(), HULLS.tolist(), CLASS_NAMES, strict=True)
            records = [{"box": box, "hull": hull, "class": name, "score": 0.9} for box, hull, name in rows]
            path = run.directory / f"{scene.name}.json"
            path.write_text(json.dumps(json.loads(path.read_text()) | {"detections": records}))


def load_samples(path):
    dataset = load_dataset(path)
    samples = {sample.parent_scene or sample for samples in dataset.splits.values() for sample in samples}
    return dataset, {sample.path.name: sample for sample in samples}


def query_rows(path, statement):
    with closing(sqlite3.connect(path)) as connection:
        return connection.execute(statement).fetchall()


def read_geometries(path, layer):
    return shapely.from_wkb(pyogrio.raw.read(path, layer)[2])


def test_geopackage_has_typed_columns_nulls_and_every_input(tmp_path):
    write_scene(tmp_path / "in/a.tif")
    cv2.imwrite(tmp_path / "in/b.png", make_pixels())
    (tmp_path / "in/c.tif").write_text("damaged")

    def add_mmsi(run):
        run.scenes[0].detections[0] |= {"mmsi": 244_000_001, "ais_name": MARKUP}

    path = run_survey(tmp_path / "in", tmp_path / "out", time=datetime(2024, 1, 2, 3), stages=[add_mmsi]).paths[".gpkg"]
    types = dict(query_rows(path, "SELECT name, type FROM pragma_table_info('ships')")[2:])
    assert list(types) == [column.name for column in DETECTION_COLUMNS]
    assert [types[name] for name in ("mmsi", "score", "zone", "time")] == ["INTEGER", "REAL", "TEXT", "DATETIME"]
    assert query_rows(path, "SELECT mmsi, ais_name, zone, time, longitude IS NULL, geom IS NULL FROM ships") == [
        (244_000_001, MARKUP, None, "2024-01-02T03:00:00.000Z", 0, 0),
        (None, None, None, "2024-01-02T03:00:00.000Z", 1, 1),
    ]
    expected_rows = [("ok", 1, 0), ("ok", 1, 1), ("failed", None, 1)]
    assert query_rows(path, "SELECT status, ship_count, geom IS NULL FROM footprints") == expected_rows


def test_empty_run_has_every_layer_and_export(tmp_path):
    run = run_survey(tmp_path / "missing.tif", tmp_path / "out", export=["kmz", "geojson", *DATASET_FORMATS])
    assert pyogrio.list_layers(run.paths[".gpkg"])[:, 0].tolist() == ["ships", "footprints", "searched_areas"]
    assert pyogrio.read_info(run.paths[".gpkg"], "ships")["features"] == 0
    assert json.loads((run.paths[".coco"] / "annotations.json").read_text())["images"] == []


def test_polygon_is_estimated_if_the_scene_geojson_is_missing(tmp_path):
    path = run_survey(write_scene(tmp_path / "a.tif"), tmp_path / "out").paths[".gpkg"]
    (expected,) = read_geometries(path, "ships")
    (tmp_path / "out/a.geojson").unlink()
    (polygon,) = read_geometries(build_report(tmp_path / "out").paths[".gpkg"], "ships")
    assert (polygon & expected).area / (polygon | expected).area > 0.98


def test_open_or_edited_geopackage_is_kept(tmp_path):
    path = run_survey(write_scene(tmp_path / "a.tif"), tmp_path / "out").paths[".gpkg"]
    assert build_report(tmp_path / "out").paths[".gpkg"] == path
    with closing(sqlite3.connect(path)) as connection:
        connection.execute("DELETE FROM ships")  # Until the commit, only the journal exists.
        assert build_report(tmp_path / "out").paths[".gpkg"].name == "a-2.gpkg"
        connection.commit()
    assert build_report(tmp_path / "out").paths[".gpkg"].name == "a-2.gpkg"
    assert query_rows(path, "SELECT * FROM ships") == []


@pytest.mark.parametrize("suffix", [".gpkg", ".kmz", ".ships.geojson"])
def test_layers_load_back_across_the_antimeridian(tmp_path, suffix):
    grid = {"crs": "EPSG:32660", "transform": from_origin(833_978.6 - 30 * 15, 1500, 15, 15)}
    write_raster(tmp_path / "in/a/x.tif", make_pixels(), **grid)
    write_scene(tmp_path / "in/b/empty.tif", ships=())
    (tmp_path / "in/b/x.tif").write_text("damaged")
    run = run_survey(tmp_path / "in", tmp_path / "out", export="kmz,geojson")
    (ship,) = read_geometries(run.paths[suffix], "ships" if suffix != ".ships.geojson" else None)
    assert ship.bounds[::2] == (-180, 180) and ship.area < 1e-6
    dataset, samples = load_samples(run.paths[suffix])
    assert dataset.class_names == ["ship"] and samples.keys() == {"x.tif", "empty.tif"}
    assert not len(samples["empty.tif"].boxes)
    np.testing.assert_allclose(samples["x.tif"].boxes, [[24, 29, 36, 31]], atol=0.1)
    assert load_samples(tmp_path / "out")[1].keys() == samples.keys()


def test_rotated_boxes_and_classes_load_back_from_layers(tmp_path):
    run = run_survey(write_scene(tmp_path / "a.tif"), tmp_path / "out")
    records = [
        {"box": [0, 0, 1, 1], "score": 0.9, "class": name, "length_m": 300, "beam_m": 90} for name in CLASS_NAMES
    ]
    with open_scene(tmp_path / "a.tif") as scene:
        positions = scene.georeference.to_map(HULLS[:, :2]).tolist()
    for record, (longitude, latitude), angle in zip(records, positions, HULLS[:, 4], strict=True):
        record |= {"longitude": longitude, "latitude": latitude, "heading_deg": 90 - angle}
    path = tmp_path / "out/a.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"detections": records}))
    run = build_report(run.directory, export="kmz,geojson")
    for suffix in (".gpkg", ".kmz", ".ships.geojson"):
        dataset, samples = load_samples(run.paths[suffix])
        assert [dataset.class_names[index] for index in samples["a.tif"].classes] == CLASS_NAMES
        np.testing.assert_allclose(samples["a.tif"].rotated_boxes, HULLS, atol=0.2)


def test_ship_that_was_drawn_in_a_gis_belongs_to_the_scene_around_it(tmp_path):
    write_scene(tmp_path / "in/a.tif")
    write_scene(tmp_path / "in/b.tif", ships=(), left=200)
    path = run_survey(tmp_path / "in", tmp_path / "out", export="geojson").paths[".ships.geojson"]
    document = json.loads(path.read_text())
    document["features"][0]["properties"] = {}
    path.write_text(json.dumps(document))
    assert {name: len(sample.boxes) for name, sample in load_samples(path)[1].items()} == {"a.tif": 1, "b.tif": 0}
    document["searched_areas"][1]["geometry"] = document["searched_areas"][0]["geometry"]
    path.write_text(json.dumps(document))
    with pytest.raises(DatasetError, match="ship 1 is in 2 searched areas"):
        load_dataset(path)


def test_user_text_stays_text(tmp_path):
    source = write_scene(tmp_path / "<i>&\x01.tif")
    aoi = write_zones(tmp_path / "zones.geojson", {MARKUP: (-9, -9, 109, 109)})
    run = run_survey(source, tmp_path / "out", aoi=aoi, export="kmz,geojson,coco")
    with zipfile.ZipFile(run.paths[".kmz"]) as archive:
        placemark = etree.fromstring(archive.read("doc.kml")).find(".//{*}Placemark")
    assert placemark.findtext(".//{*}Data[@name='zone']/{*}value") == MARKUP
    description = placemark.findtext("{*}description")
    balloon = html.fromstring(description)
    assert {element.tag for element in balloon.iter()} == {"table", "tr", "th", "td"} and "$[" not in description
    assert MARKUP in [cell.text for cell in balloon.iter("td")]
    assert json.loads(run.paths[".ships.geojson"].read_text())["features"][0]["properties"]["zone"] == MARKUP
    (annotation,) = json.loads((run.paths[".coco"] / "annotations.json").read_text())["annotations"]
    assert annotation["attributes"]["zone"] == MARKUP


def test_later_command_updates_earlier_exports(tmp_path):
    write_scene(tmp_path / "in/a.tif")
    paths = run_survey(tmp_path / "in", tmp_path / "out", export="kmz,geojson,coco").paths
    write_scene(tmp_path / "in/b.tif", left=200)
    run_survey(tmp_path / "in", tmp_path / "out")
    assert all(load_samples(paths[suffix])[1].keys() == {"a.tif", "b.tif"} for suffix in (".kmz", ".ships.geojson"))
    paths[".kmz"].unlink()
    assert ".kmz" not in build_report(tmp_path / "out").paths and paths[".coco"].exists()


def test_geopackage_without_geometries_equals_gdal_output_and_reuses_template(tmp_path, monkeypatch):
    monkeypatch.setattr(geopackage, "user_cache_path", lambda name: tmp_path / name)
    write_raster(tmp_path / "in/a.tif", make_pixels())
    (tmp_path / "in/b.tif").write_text("damaged")
    run = run_survey(tmp_path / "in", tmp_path / "out", time=datetime(2024, 1, 2, 3))
    path, expected_path = run.paths[".gpkg"], tmp_path / "expected.gpkg"
    expected_path.write_bytes(geopackage._encode_with_gdal(build_layers(run)))
    for table in ("ships", "footprints", "searched_areas", "gpkg_ogr_contents", "gpkg_geometry_columns"):
        assert query_rows(path, f"SELECT * FROM {table}") == query_rows(expected_path, f"SELECT * FROM {table}")
    assert pyogrio.read_info(path, "ships")["features"] == 1

    expected = path.read_bytes()
    (template_path,) = tmp_path.glob("kcpnet/templates/*.gpkg")
    template_path.write_text("damaged")
    assert geopackage.encode_geopackage(build_layers(run)) == expected
    monkeypatch.delattr(geopackage, "_encode_with_gdal")
    assert geopackage.encode_geopackage(build_layers(run)) == expected


def test_datasets_load_back(tmp_path):
    pixels = make_pixels()[:80]
    write_raster(tmp_path / "in/a/x.tif", pixels, **get_grid())
    (tmp_path / "in/b").mkdir()
    Image.fromarray(pixels).save(tmp_path / "in/b/x.jpg")
    Image.fromarray(pixels).save(tmp_path / "in/a_x.png")
    Image.fromarray(pixels).save(tmp_path / "in/classes.png")
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(np.rot90(pixels)).save(tmp_path / "in/rotated.jpg", exif=exif, quality=100)
    (tmp_path / "in/damaged.jpg").write_text("damaged")
    products = [write_sentinel2(tmp_path / "in"), write_sentinel1(tmp_path / "in")]
    replace_detections(run_survey(tmp_path / "in", tmp_path / "out"))
    run = build_report(tmp_path / "out", export=DATASET_FORMATS)
    expected_names = {"a_x.png", "a_x-2.png", "b_x.jpg", "classes-2.png", "rotated.png"}
    expected_names |= {f"{product.stem}.png" for product in products}
    for format_name in DATASET_FORMATS:
        dataset, samples = load_samples(run.paths[f".{format_name}"])
        assert samples.keys() == expected_names and dataset.class_names == CLASS_NAMES
        np.testing.assert_allclose(samples["rotated.png"].read(), pixels, atol=3)
        for sample in samples.values():
            assert sample.classes.tolist() == list(range(len(CLASS_NAMES)))
            np.testing.assert_allclose(sample.boxes, rotated_boxes_to_xyxy(HULLS), atol=0.02)
            if format_name != "yolo":
                corners = rotated_boxes_to_corners(sample.rotated_boxes)
                np.testing.assert_allclose(corners, rotated_boxes_to_corners(HULLS), atol=0.05)
    directory = run.paths[".yolo"]
    assert (directory / "images/b_x.jpg").read_bytes() == (tmp_path / "in/b/x.jpg").read_bytes()
    assert list(yaml.safe_load((directory / "data.yaml").read_text())["names"].values()) == CLASS_NAMES
    assert {len(line.split()) for line in (run.paths[".dota"] / "labelTxt/a_x.txt").read_text().splitlines()} == {10}


def test_tiles_cut_no_ship_and_hide_unsearched_pixels(tmp_path, monkeypatch):
    monkeypatch.setattr(label_images, "MAX_IMAGE_SIZE", 60)
    monkeypatch.setattr(label_images, "TILE_SIZE", 60)
    source = write_scene(tmp_path / "a.tif", ships=[(50, 20), (20, 50), (85, 85)])
    aoi = write_zones(tmp_path / "zones.geojson", {"north": (-9, -9, 109, 30), "west": (-9, -9, 35, 109)})
    directory = run_survey(source, tmp_path / "out", aoi=aoi, export="coco").paths[".coco"]
    samples, mosaic, boxes = load_samples(directory)[1], np.zeros((100, 100), np.uint8), []
    for row in read_table(directory / "index.csv"):
        sample, x, y = samples[row["file"]], int(row["x"]), int(row["y"])
        assert max(sample.width, sample.height) <= 60
        mosaic[y : y + sample.height, x : x + sample.width] += sample.read()
        boxes += np.add(sample.boxes, [x, y, x, y]).tolist()
    np.testing.assert_allclose(sorted(boxes), [[14, 49, 26, 51], [44, 19, 56, 21]], atol=0.1)
    expected = read_image(source)
    expected[30:, 35:] = 0
    np.testing.assert_array_equal(mosaic, expected)


def test_changed_scene_and_unknown_searched_area_are_left_out(tmp_path, caplog):
    cv2.imwrite(tmp_path / "mask.png", np.tri(100, dtype=np.uint8))
    cv2.imwrite(tmp_path / "masked.png", make_pixels())
    run_survey(tmp_path / "masked.png", tmp_path / "out", water_mask=tmp_path / "mask.png")
    run_survey([write_scene(tmp_path / "a.tif"), write_scene(tmp_path / "b.tif")], tmp_path / "out")
    write_scene(tmp_path / "b.tif", ships=[(60, 60)])
    run = build_report(tmp_path / "out", export="dota")
    assert load_samples(run.paths[".dota"])[1].keys() == {"a.png"}
    assert "has changed" in caplog.text and "which pixels were searched" in caplog.text


def test_corrected_dataset_is_kept_and_exported_images_are_not_inputs(tmp_path):
    write_scene(tmp_path / "in/a.tif")
    arguments = ["detect", str(tmp_path / "in"), "--out", str(tmp_path / "in/out"), "--export", "YOLO"]
    main(arguments)
    main(arguments)
    assert len(read_table(tmp_path / "in/out/in.scenes.csv")) == 1 and not (tmp_path / "in/out/in-2.yolo").exists()
    label_file = tmp_path / "in/out/in.yolo/labels/a.txt"
    label_file.write_text("")
    main(["report", str(tmp_path / "in/out"), "--export", "yolo"])
    assert not label_file.read_text() and (tmp_path / "in/out/in-2.yolo/labels/a.txt").read_text()


def test_unknown_format_fails_before_the_search(tmp_path):
    with pytest.raises(ConfigError, match="not 'shp'"):
        run_survey(write_scene(tmp_path / "a.tif"), tmp_path / "out", export="kmz,shp")
    assert not (tmp_path / "out").exists()
