"""Tests that the file from `kcpnet export` reproduces the detections of `Detector`."""

import json

import numpy as np
import onnx
import onnxruntime
import pytest
from tiny import assert_same_boxes, build_seeded_model, make_config, make_sea_image

from kcpnet import Detector
from kcpnet.cli import main
from kcpnet.data.synthesis.demo_scenes import generate_scene
from kcpnet.export.graph_builder import GraphBuilder
from kcpnet.export.graph_forms import resample_rows
from kcpnet.imagery.defogging import defog
from kcpnet.imagery.preparation import resize_factor
from kcpnet.imagery.resampling import exact_zoom, resize
from kcpnet.model_file import ModelFile


def save_untrained_model(directory, config_name, *overrides, class_names=("ship",)):
    cfg = make_config(config_name, "MODEL.ROI_HEADS.NUM_CLASSES", str(len(class_names)), *overrides)
    ModelFile(cfg, list(class_names), build_seeded_model(cfg).state_dict(), 0.0).save(directory / "model.safetensors")
    return directory / "model.safetensors"


def run_export(model_path, onnx_path):
    return main(["export", "--weights", str(model_path), "--out", str(onnx_path)])


def export_shipped_model(directory, name, detect_all_anchors=False, **input_overrides):
    """Export a shipped model with modified INPUT keys, and return its inference session and its `Detector`."""
    model_path, onnx_path = directory / "model.safetensors", directory / "model.onnx"
    model_file = ModelFile.load(name)
    model_file.cfg.INPUT.update(input_overrides)
    if detect_all_anchors:
        model_file.state["proposal_generator.rpn_head.objectness_logits.bias"] += 20
        model_file.score_threshold = 0.0
    model_file.save(model_path)
    assert run_export(model_path, onnx_path) == 0
    assert b"site-packages" not in onnx_path.read_bytes()
    onnx.checker.check_model(onnx_path, full_check=True)
    return onnxruntime.InferenceSession(onnx_path), Detector(model_path)


def check_parity(session, detector, image):
    """Assert that `session` and `detector` agree on `image`, and return the number of detections."""
    boxes, scores, classes, *optional_outputs = session.run(None, {"image": image})
    expected = detector(image)
    assert boxes.shape == (len(expected), 4)
    assert len(optional_outputs) == expected.has("pred_hulls")
    np.testing.assert_allclose(boxes, expected.pred_boxes.tensor, atol=0.1, rtol=0)
    np.testing.assert_allclose(scores, expected.scores, atol=1e-3)
    np.testing.assert_array_equal(classes, expected.pred_classes)
    for rotated_boxes in optional_outputs:
        np.testing.assert_allclose(rotated_boxes, expected.pred_hulls.tensor, atol=0.1, rtol=0)
    return len(expected)


@pytest.mark.parametrize("overrides", [{}, {"SCALE": 2 / 3}, {"MIN_SIZE_TEST": 100, "MAX_SIZE_TEST": 700}], ids=str)
def test_export_matches_detector_at_any_image_size(tmp_path, overrides):
    session, detector = export_shipped_model(tmp_path, "infrared", **overrides)
    sizes = [(500, 500), (333, 611), (128, 97), (600, 420), (1, 1)]
    images = [
        generate_scene(np.random.default_rng(seed), 640)[0][:height, :width]
        for seed, (height, width) in enumerate(sizes)
    ]
    images.append(make_sea_image(150, 233, [(50, 40), (170, 40), (50, 110), (170, 110)], 40))
    assert sum(check_parity(session, detector, image) for image in images) >= 3
    assert check_parity(session, detector, np.full((300, 300), 15, np.uint8)) == 0


@pytest.mark.parametrize(("name", "color"), [("infrared", 20), ("sentinel2", (20, 60, 40))])
def test_export_drops_boxes_in_uniform_regions(tmp_path, name, color):
    session, detector = export_shipped_model(tmp_path, name, detect_all_anchors=True, SCALE=1.0)
    image = np.full((90, 150, *np.shape(color)), color, np.uint8)
    assert check_parity(session, detector, image) == 0
    np.atleast_3d(image)[20, 110, -1] += 1
    assert check_parity(session, detector, image) > 0


def test_exported_file_loads_without_warnings(tmp_path, capfd):
    export_shipped_model(tmp_path, "infrared")
    assert "W:onnxruntime" not in capfd.readouterr().err


def test_dehazing_model_describes_its_preprocessing_in_metadata(tmp_path):
    overrides = {"DEFOG": True, "FORMAT": "BGR", "SCALE": 1.0, "MIN_SIZE_TEST": 200}
    session, detector = export_shipped_model(tmp_path, "sentinel2", **overrides)
    gray_image = make_sea_image(300, 450, [(80, 90), (300, 220)], 40, 200)
    image = (np.dstack([gray_image] * 3) * [0.9, 0.8, 0.6] + 20).astype(np.uint8)
    preprocessing = json.loads(session.get_modelmeta().custom_metadata_map["preparation"])
    assert preprocessing.pop("defog")
    scale_factor = resize_factor(*image.shape[:2], **preprocessing)
    assert scale_factor == pytest.approx(2 / 3)

    boxes, scores, *_ = session.run(None, {"image": defog(resize(image, scale_factor))})
    expected = detector(image)
    assert len(expected) >= 2
    assert_same_boxes(boxes / scale_factor, expected.pred_boxes.tensor, 0.1)
    np.testing.assert_allclose(scores, expected.scores, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("config_name", ["kcpnet_r50", "fog/zf"])
def test_paper_architectures_export_with_multiple_classes(tmp_path, config_name):
    overrides = ["INPUT.DEFOG", "False", "INPUT.MIN_SIZE_TEST", "0", "MODEL.ROI_HEADS.NMS_THRESH_TEST", "1.0"]
    model_path = save_untrained_model(tmp_path, config_name, *overrides, class_names=["cargo", "tanker", "tug"])
    assert run_export(model_path, tmp_path / "model.onnx") == 0
    image = np.random.default_rng(0).integers(0, 256, (90, 70, 3), dtype=np.uint8)
    boxes, *_ = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"image": image})
    assert len(boxes) > 0
    assert_same_boxes(boxes, Detector(model_path, runtime="pytorch")(image).pred_boxes.tensor, 0.1)


@pytest.mark.parametrize("scale_factor", [0.25, 0.4, 2 / 3, 1, 1.5, 2.828])
def test_resample_rows_matches_resize(scale_factor):
    op = GraphBuilder()
    graph_input = op.add_input("image", onnx.TensorProto.FLOAT, ["H", "W", "C"])
    row_count = op.add_input("row_count", onnx.TensorProto.INT64, [])
    graph_output = resample_rows(op, graph_input, op.add_constant(float(exact_zoom(scale_factor))), row_count)
    op.add_output("resampled", graph_output, onnx.TensorProto.FLOAT, ["N", "W", "C"])
    opset = onnx.helper.make_opsetid("", 18)
    model = onnx.helper.make_model(op.build_graph("resample_rows"), opset_imports=[opset], ir_version=10)
    session = onnxruntime.InferenceSession(model.SerializeToString())

    image = np.random.default_rng(0).integers(0, 256, (53, 41, 3), dtype=np.uint8)
    actual, expected = image.astype(np.float32), resize(image, scale_factor)
    for size in expected.shape[:2]:
        actual = session.run(None, {"image": actual, "row_count": np.array(size)})[0].transpose(1, 0, 2)
    # OpenCV rounds its output, and upsamples in fixed-point arithmetic.
    assert np.abs(actual - expected).max() <= (1 if scale_factor > 1 else 0.501)


def test_export_rejects_model_that_needs_native_operator(tmp_path, capsys):
    model_path = save_untrained_model(tmp_path, "kcpnet_lite", "MODEL.KNOWLEDGE.REGRESS", "False")
    assert run_export(model_path, tmp_path / "model.onnx") == 1
    assert "MODEL.KNOWLEDGE.REGRESS" in capsys.readouterr().err
    assert main(["export", "--weights", str(model_path), "--size", "64", "--out", str(tmp_path / "model.onnx")]) == 1
    assert "cannot export this model with --size" in capsys.readouterr().err
    assert not (tmp_path / "model.onnx").exists()
