"""Tests of the batched, fixed-shape, float16 and int8 exports, and of their metadata, against `Detector`."""

import json
from functools import cache

import numpy as np
import onnx
import pytest
import torch
from PIL import Image
from rasters import make_utm_grid, write_raster
from tensorrt_support import list_tensorrt_violations
from tiny import assert_same_boxes, make_sea_image

from kcpnet import Detector
from kcpnet.cli import main
from kcpnet.errors import ModelError
from kcpnet.export import onnx_export
from kcpnet.export.comparison import Comparison, Sample
from kcpnet.export.graph_builder import GraphBuilder
from kcpnet.export.graph_forms import _find_nonuniform_padded_boxes
from kcpnet.export.onnx_export import ExportOptions, export_onnx
from kcpnet.export.sessions import create_session
from kcpnet.imagery.resampling import resize
from kcpnet.model_file import ModelFile
from kcpnet.modeling.roi_heads.crop_verifier import VERIFIER_STATE_PREFIX, CropVerifier
from kcpnet.structures import Detections, Window

SIZE = (130, 180)
SHIP_CENTERS = ([(40, 40), (130, 90)], [(90, 60)])
FORMULA_FUNCTIONS = {name: getattr(np, name) for name in ("clip", "floor", "sqrt", "log")}
FORMULA_FUNCTIONS |= {"min": np.minimum, "max": np.maximum, "__builtins__": {}}
# (box in pixels, score). A float16 weight has 11 significant bits, and an int8 activation 7 or 8.
TOLERANCES = {"float32": (0.1, 1e-3), "float16": (0.5, 0.02), "int8": (4.0, 0.2)}


def make_images(is_color):
    images = np.stack([make_sea_image(*SIZE, centers, 30, 160) for centers in SHIP_CENTERS])
    return (images[..., None] * [1.0, 0.9, 0.8] + [0, 10, 25]).astype(np.uint8) if is_color else images


def write_images(directory, images):
    paths = [directory / f"{index}.png" for index in range(len(images))]
    for path, image in zip(paths, images, strict=True):
        Image.fromarray(image).save(path)
    return paths


def run_file(path, pixels):
    session = create_session(onnx.load(path))
    outputs = session.run(None, {session.get_inputs()[0].name: pixels})
    return {value.name: output for value, output in zip(session.get_outputs(), outputs, strict=True)}


def assert_matches_detector(outputs, rows, expected, precision):
    box_tolerance, score_tolerance = TOLERANCES[precision]
    assert_same_boxes(outputs["boxes"][rows], expected.pred_boxes.tensor, box_tolerance)
    assert_same_boxes(outputs["hulls"][rows][:, :4], expected.pred_hulls.tensor[:, :4], 2 * box_tolerance)
    np.testing.assert_allclose(outputs["scores"][rows], expected.scores, atol=score_tolerance)
    np.testing.assert_array_equal(outputs["classes"][rows], expected.pred_classes)


def assert_has_precision(path, precision):
    """Assert that at least 20 convolution kernels have the type, in the graph or in its loop."""
    graph = onnx.load(path).graph
    graphs = [graph, *(attribute.g for node in graph.node for attribute in node.attribute)]
    kernels = [tensor for each in graphs for tensor in each.initializer if len(tensor.dims) == 4]
    assert sum(onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type) == precision for tensor in kernels) >= 20


@pytest.mark.parametrize("precision", TOLERANCES)
def test_dynamic_batch_matches_detector(tmp_path, capsys, precision):
    images, path = make_images(is_color=False), tmp_path / "model.onnx"
    write_images(tmp_path, images)
    arguments = ["--batch-size", "dynamic", "--precision", precision, "--images", str(tmp_path), "--out", str(path)]
    assert main(["export", *arguments]) == 0
    assert "3 of Detector's 3 detections in 2 inputs" in capsys.readouterr().out
    onnx.checker.check_model(path, full_check=True)
    assert_has_precision(path, precision)

    batch = np.stack([images[0], np.full(SIZE, 15, np.uint8), images[1]])
    outputs = run_file(path, batch)
    assert outputs["image_indices"].tolist() == [0, 0, 2]
    for index, expected in enumerate(Detector().each(batch)):
        assert_matches_detector(outputs, outputs["image_indices"] == index, expected, precision)


@pytest.fixture(scope="module")
def export_fixed_shapes(tmp_path_factory):
    """A function that exports a color model with a verifier, and its `Detector`. All exports share one trace."""
    directory = tmp_path_factory.mktemp("fixed")
    model_file = ModelFile.load("sentinel2")
    model_file.cfg.MODEL.VERIFIER.update(ENABLED=True, SCORE_RANGE=[0.2, 0.9999], LOGIT_FRACTION=0.5)
    verifier = CropVerifier(model_file.cfg)
    verifier.trained_steps += 1
    torch.nn.init.normal_(verifier.network.linear.weight, std=0.3)
    torch.nn.init.ones_(verifier.network.linear.bias)
    model_file.state |= verifier.state_dict(prefix=VERIFIER_STATE_PREFIX)
    model_file.save(directory / "model.safetensors")
    detector = Detector(directory / "model.safetensors", 0.6, "cpu", runtime="pytorch")
    paths = write_images(directory, make_images(is_color=True))
    build_graph = cache(onnx_export.build_fixed_shape_graph)

    def export_file(path, precision="float32", images=paths):
        with pytest.MonkeyPatch.context() as monkeypatch:
            monkeypatch.setattr(onnx_export, "build_fixed_shape_graph", build_graph)
            return export_onnx(detector.model, path, ExportOptions(SIZE, 2, 0.25, precision, images))

    return export_file, detector


@pytest.mark.slow
@pytest.mark.parametrize("precision", TOLERANCES)
def test_fixed_shapes_match_detector_with_tensorrt_operators(tmp_path, export_fixed_shapes, precision):
    export_file, detector = export_fixed_shapes
    path, comparison = export_file(tmp_path / "model.onnx", precision)
    assert comparison.matched_count == comparison.expected_count >= 2
    assert list_tensorrt_violations(onnx.load(path)) == []
    assert_has_precision(path, precision)
    assert b"site-packages" not in path.read_bytes()

    images = make_images(is_color=True)
    outputs = run_file(path, images)
    assert not outputs["has_overflow"].any()
    assert (outputs["classes"][~outputs["is_valid"]] == -1).all()
    for index, expected in enumerate(detector.each(images)):
        assert detector.model.network.roi_heads.verifier.is_uncertain(expected.scores).all()
        assert_matches_detector(outputs, (index, outputs["is_valid"][index]), expected, precision)


def test_crowd_sets_overflow_flag_and_fails_comparison(tmp_path, export_fixed_shapes):
    export_file, _ = export_fixed_shapes
    centers = [(x, y) for x in range(20, 170, 28) for y in range(15, 120, 24)]
    images = make_images(is_color=True)
    images[1] = make_sea_image(*SIZE, centers, 20, 160)[..., None]
    path, _ = export_file(tmp_path / "model.onnx", images=[])
    assert run_file(path, images)["has_overflow"].tolist() == [False, True]
    with pytest.raises(ModelError, match=r"1\.png: has_overflow is set"):
        export_file(tmp_path / "crowd.onnx", images=write_images(tmp_path, images))
    assert not (tmp_path / "crowd.onnx").exists()


def test_fixed_shape_filter_finds_single_differing_pixel():
    op = GraphBuilder()
    images = op.add_input("images", onnx.TensorProto.FLOAT, [1, 20, 30, 2])
    boxes = op.add_constant(np.array([[[10, 8, 14, 10], [26, 17, 30, 20]]], np.float32))
    op.add_output("mask", _find_nonuniform_padded_boxes(op, images, (20, 30), boxes), onnx.TensorProto.BOOL, [1, 2])
    template = onnx.helper.make_model(
        onnx.GraphProto(), opset_imports=[onnx.helper.make_opsetid("", 18)], ir_version=10
    )
    session = create_session(op.build_model(template))
    for y, x in np.ndindex(20, 30):
        pixels = np.full((1, 20, 30, 2), 50, np.float32)
        pixels[0, y, x, 1] += 1
        expected = [7 <= y < 12 and 8 <= x < 17, y >= 15 and x >= 24]
        assert session.run(None, {"images": pixels})[0][0].tolist() == expected


def test_comparison_lists_missing_added_and_relabeled_detections():
    def make_detections(lefts, classes):
        boxes = np.array([[left, 0, left + 10, 10] for left in lefts], float)
        return Detections(boxes, np.full(len(lefts), 0.75, np.float32), np.array(classes))

    comparison, sample = Comparison(), Sample("a.png", Window(100, 200, 90, 90), np.empty(0))
    comparison.add_sample(sample, make_detections([0, 1, 40], [0, 0, 0]), make_detections([0.5, 40], [0, 1]))
    assert (comparison.matched_count, comparison.max_box_error, comparison.has_passed) == (1, 0.5, False)
    changes = ["missing at (106, 205)", "missing at (145, 205)", "added at (145, 205)"]
    assert comparison.differences == [f"a.png: {change}, with score 0.750" for change in changes]


def test_images_without_ships_need_allow_differences(tmp_path, capsys):
    (image_path,) = write_images(tmp_path, [np.full(SIZE, 15, np.uint8)])
    arguments = ["export", "--images", str(image_path), "--out", str(tmp_path / "model.onnx")]
    assert main(arguments) == 1
    assert "finds no ship" in capsys.readouterr().err
    assert not (tmp_path / "model.onnx").exists()
    assert main([*arguments, "--allow-differences"]) == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--precision int8", "needs --images"),
        ("--size 64 --batch-size dynamic", "must be a number"),
        ("--capacity-factor 2", "needs --size"),
        ("--size 1024x1024 --capacity-factor 4", "must be between"),
        ("--images missing.png", "missing.png does not exist"),
    ],
)
def test_invalid_options_are_rejected(tmp_path, capsys, arguments, message):
    assert main(["export", *arguments.split(), "--out", str(tmp_path / "model.onnx")]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "sensor", "gains", "options"),
    [
        ("sentinel2", "sentinel2", {"B04": 0.5, "B08": 0.8, "B11": 1.0, "B02": 0.2}, []),
        ("infrared", "landsat", {"B4": 0.6, "B5": 0.9, "B7": 1.0}, []),
        ("sentinel1", "sentinel1", {"VV": 4.0, "VH": 2.5}, []),
        ("sentinel1", "sentinel1", {"VV": 6.0}, ["--bands", "vv"]),
    ],
)
def test_metadata_alone_converts_sensor_values_to_detections(tmp_path, name, sensor, gains, options):
    path = tmp_path / "model.onnx"
    assert main(["export", "--weights", name, "--sensor", sensor, "--out", str(path), *options]) == 0
    metadata = {entry.key: json.loads(entry.value) for entry in onnx.load(path).metadata_props}
    is_radar = "backscatter" in metadata["normalization"]["quantity"]
    values = make_sea_image(*SIZE, SHIP_CENTERS[0], 22, 200) / 1000
    if is_radar:
        values *= np.sqrt(np.random.default_rng(0).gamma(4.4, 1 / 4.4, SIZE))
    bands = {band: (values * gain).astype(np.float32) for band, gain in gains.items()}
    stored = np.dstack(list(bands.values()))
    gsd = 20
    raster = write_raster(
        tmp_path / "a.tif", 20 * np.log10(stored) if is_radar else stored, list(bands), **make_utm_grid(gsd)
    )
    expected = Detector(name, sensor=sensor)(raster)

    variables = {band: bands[band] for band in metadata["bands"]}
    channels = [eval(formula, FORMULA_FUNCTIONS, variables) for formula in metadata["normalization"]["channels"]]
    factor = gsd / metadata["gsd"]
    outputs = run_file(path, resize(np.dstack(channels).astype(np.uint8).squeeze(), factor))
    assert len(expected) > 0
    assert_same_boxes(outputs["boxes"] / factor, expected.pred_boxes.tensor, 0.1)
    np.testing.assert_allclose(outputs["scores"], expected.scores, atol=1e-3)
