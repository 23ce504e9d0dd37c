"""Tests of the user's cache of ONNX graphs and manifests."""

import json
import shutil

import pytest
import torch
from detector_inputs import IMAGE
from tiny import assert_same_boxes

from kcpnet import Detector
from kcpnet.inference.runtimes import onnx_cache, onnx_graph
from kcpnet.inference.runtimes.onnx_manifest import read_cached_manifest
from kcpnet.model_file import SHIPPED_MODEL, ModelFile


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(onnx_cache, "user_cache_path", lambda _: tmp_path / "cache")
    return tmp_path / "cache"


@pytest.fixture
def exports(monkeypatch):
    """The list of exported networks. Each export returns the packaged graph, which takes no time."""
    networks = []

    def export_without_weights(network):
        networks.append(network)
        return SHIPPED_MODEL.with_suffix(".onnx").read_bytes()

    monkeypatch.setattr(onnx_graph, "export_without_weights", export_without_weights)
    return networks


@pytest.fixture
def model_path(tmp_path, exports):
    """A copy of the default model whose graph is not packaged."""
    model_file = ModelFile.load(SHIPPED_MODEL)
    model_file.cfg.MODEL.HULL.LOSS_WEIGHT += 1  # Changes the graph's key but not the graph.
    model_file.save(tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


def detect_scores(weights):
    return Detector(weights, device="cpu")(IMAGE).scores


def flip_middle_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def replace_with_directory(path):
    path.unlink()
    path.mkdir()


CORRUPTIONS = {
    "empty": lambda path: path.write_bytes(b""),
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:-100]),
    "flipped bit": flip_middle_bit,
    "directory": replace_with_directory,
}


def test_packaged_graph_is_reused_for_other_weights(tmp_path, exports, monkeypatch):
    path, model_file = tmp_path / "other.safetensors", ModelFile.load(SHIPPED_MODEL)
    model_file.state["roi_heads.box_predictor.bbox_pred.bias"] += 1
    model_file.cfg.MODEL.PIXEL_MEAN[0] += 5
    model_file.cfg.MODEL.ANCHOR_GENERATOR.SIZES[0][0] += 2
    model_file.cfg.MODEL.ROI_HEADS.SCORE_THRESH_TEST = 0.3
    model_file.save(path)
    actual, expected = Detector(path, device="cpu")(IMAGE), Detector(path, device="cpu", runtime="pytorch")(IMAGE)
    assert not exports
    assert_same_boxes(actual.pred_boxes.tensor, expected.pred_boxes.tensor, 0.01)
    shipped_boxes = Detector()(IMAGE).pred_boxes.tensor
    assert (actual.pred_boxes.tensor[0] - shipped_boxes).abs().amax(dim=1).min() > 1

    monkeypatch.setattr(ModelFile, "build", lambda _: pytest.fail("the manifest was not cached"))
    assert torch.equal(detect_scores(path), actual.scores)


@pytest.mark.parametrize("corruption", CORRUPTIONS)
@pytest.mark.parametrize("entry_type", ["json", "onnx"])
def test_corrupt_entry_is_recomputed(cache_directory, model_path, entry_type, corruption):
    expected = detect_scores(model_path)
    (entry_path,) = cache_directory.rglob(f"*.{entry_type}.entry")
    CORRUPTIONS[corruption](entry_path)
    assert read_cached_manifest(model_path.read_bytes()) is None
    assert torch.equal(detect_scores(model_path), expected)
    is_repaired = read_cached_manifest(model_path.read_bytes()) is not None
    assert is_repaired == (corruption != "directory")


def test_edited_manifest_is_ignored(cache_directory, model_path):
    expected = detect_scores(model_path)
    (entry_path,) = cache_directory.rglob("*.json.entry")
    content = entry_path.read_bytes()
    assert b'"scale": 1.0' in content
    entry_path.write_bytes(content.replace(b'"scale": 1.0', b'"scale": 0.1'))
    assert torch.equal(detect_scores(model_path), expected)


def test_manifest_with_other_fields_is_ignored(model_path):
    name = f"{onnx_cache.compute_cache_key(model_path.read_bytes())}.json"
    onnx_cache.write_cache_entry(name, json.dumps({"alignment": 32}).encode())
    assert torch.equal(detect_scores(model_path), detect_scores(SHIPPED_MODEL))


def test_entry_under_another_name_is_ignored(cache_directory):
    onnx_cache.write_cache_entry("a.onnx", b"graph")
    (entry_path,) = cache_directory.rglob("*.entry")
    shutil.copy(entry_path, entry_path.with_name("b.onnx.entry"))
    assert [onnx_cache.read_cache_entry(name) for name in ("a.onnx", "b.onnx")] == [b"graph", None]


@pytest.mark.parametrize(("name", "value"), [("GRAPH_VERSION", -1), ("_get_release", lambda: "0.0.1")])
def test_entries_of_another_version_are_ignored(model_path, exports, monkeypatch, name, value):
    with monkeypatch.context() as patch:
        patch.setattr(onnx_cache, name, value)
        detect_scores(model_path)
    for _ in range(2):
        detect_scores(model_path)
        assert len(exports) == 2


def test_cache_can_be_deleted_after_loading(cache_directory, model_path):
    expected = detect_scores(model_path)
    detector = Detector(model_path, device="cpu")
    shutil.rmtree(cache_directory)
    assert torch.equal(detector(IMAGE).scores, expected)


def test_unwritable_cache_does_not_affect_detection(cache_directory, model_path):
    cache_directory.write_text("not a directory")
    assert torch.equal(detect_scores(model_path), detect_scores(SHIPPED_MODEL))
