"""Tests for georeferenced scenes with GeoJSON labels."""

import numpy as np
import pytest
from label_files import BOUNDING_BOX, CORNERS, ROTATED_BOX, write_file
from rasterio import warp
from rasters import UTM, write_raster

from kcpnet.data import load_dataset
from kcpnet.errors import DatasetError


def make_lonlat_ring(points):
    """Convert pixel coordinates to a closed ring of (longitude, latitude)."""
    x, y = UTM["transform"] * np.transpose([*points, points[0]])
    return np.transpose(warp.transform(UTM["crs"], "EPSG:4326", x, y)).tolist()


def make_feature(points, **properties):
    geometry = {"type": "Polygon", "coordinates": [make_lonlat_ring(points)]}
    return {"type": "Feature", "properties": properties, "geometry": geometry}


def load_scene_dataset(directory, features, size=(200, 200), **options):
    """Write a scene with a GSD of 15 m and its GeoJSON file, and load them."""
    write_raster(directory / "Port.TIF", np.full(size[::-1], 40, np.uint8), **UTM)
    write_file(directory / "port.GeoJSON", {"type": "FeatureCollection", "features": features})
    return load_dataset(directory, **options)


@pytest.mark.parametrize("gsd", [15, 10, 30])
def test_rotated_boxes_follow_resampling_and_chipping(tmp_path, gsd):
    features = [make_feature(np.add(CORNERS, [1400, 0]))]
    chips = load_scene_dataset(tmp_path, features, (1600, 100), gsd=gsd).get_samples("train")
    last_chip, scale_factor = chips[-1], 15 / gsd
    expected_box = np.array([ROTATED_BOX[0] + 1400, *ROTATED_BOX[1:]], np.float64)
    expected_box[:4] *= scale_factor
    np.testing.assert_allclose(last_chip.parent_scene.rotated_boxes, [expected_box], atol=0.02)
    expected_box[0] -= last_chip.parent_scene.width - last_chip.width
    np.testing.assert_allclose(last_chip.rotated_boxes, [expected_box], atol=0.02)
    assert last_chip.scale_factors == (scale_factor, scale_factor)
    assert chips[0].rotated_boxes.shape == (0, 5)


def test_north_up_box_has_no_rotated_box(tmp_path):
    (west, north), (east, south) = make_lonlat_ring([[20, 20], [80, 24]])[:2]
    ring = [[west, north], [east, north], [east, south], [west, south], [west, north]]
    features = [{"type": "Feature", "geometry": {"type": "Polygon", "coordinates": [ring]}}]
    assert np.isnan(load_scene_dataset(tmp_path, features).get_samples("train")[0].rotated_boxes).all()


def test_multipolygon_is_split_and_empty_features_are_counted(tmp_path):
    polygons = [[make_lonlat_ring(CORNERS)], [make_lonlat_ring(CORNERS + 80)]]
    geometries = [
        {"type": "GeometryCollection", "geometries": [{"type": "MultiPolygon", "coordinates": polygons}]},
        None,
        {"type": "Polygon", "coordinates": []},
    ]
    features = [{"type": "Feature", "properties": None, "geometry": geometry} for geometry in geometries]
    dataset = load_scene_dataset(tmp_path, [*features, make_feature(CORNERS + 900)])
    expected_boxes = [BOUNDING_BOX, np.add(BOUNDING_BOX, 80)]
    np.testing.assert_allclose(dataset.get_samples("train")[0].boxes, expected_boxes, atol=0.02)
    notes = " ".join(dataset.notes)
    assert "2 features have no geometry" in notes
    assert "1 boxes lie wholly" in notes


def test_load_rejects_swapped_longitude_and_latitude(tmp_path):
    feature = make_feature(CORNERS)
    feature["geometry"]["coordinates"] = np.flip(feature["geometry"]["coordinates"], 2).tolist()
    with pytest.raises(DatasetError, match=r"port\.GeoJSON: .*coordinate system"):
        load_scene_dataset(tmp_path, [feature])


@pytest.mark.parametrize("key", ["class", "Class_Name", "LABEL", "shipType", "vessel class", "category_name"])
def test_class_property_is_detected_by_name(tmp_path, key):
    features = [
        make_feature(CORNERS + index, class_id=index, name=f"MV {class_name}", **{key: class_name})
        for index, class_name in enumerate(["tug", "rig"])
    ]
    assert load_scene_dataset(tmp_path, features).class_names == ["rig", "tug"]


def test_unknown_categorical_property_requires_format_option(tmp_path):
    features = [make_feature(CORNERS + index, Schiffsart=name) for index, name in enumerate(["tug", "rig", "tug"])]
    with pytest.raises(DatasetError, match="--format geojson:Schiffsart"):
        load_scene_dataset(tmp_path, features)
    assert load_dataset(tmp_path, annotation_format="geojson:schiffsart").class_names == ["rig", "tug"]
    assert load_dataset(tmp_path, annotation_format="geojson:none").class_names == ["ship"]
