"""Assembling a runnable ONNX model from a cached graph and a model file, without PyTorch or Detectron2."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import safetensors.numpy

from ...config.renamed_keys import migrate_state_dict
from .onnx_cache import compute_cache_key, read_cache_entry, write_cache_entry

if TYPE_CHECKING:
    from onnx import ModelProto


@dataclass(frozen=True)
class Manifest:
    """The values besides the graph and the stored tensors that are needed to run a model file.

    Attributes:
        model_key: `compute_cache_key` of the model file's content.
        graph: the name of the cache entry that holds the graph.
        class_names: the names of the foreground classes.
        score_threshold: the model file's score threshold.
        preprocessing: the fields of `PreprocessingConfig`.
        has_rotated_boxes: whether the model predicts rotated boxes.
        size_divisibility: inputs are padded to a multiple of this.
        pad_value: the 8-bit value of the padding, per channel.
        derived: the graph's weights that are computed from the config, such as anchors, as nested lists by name.
    """

    model_key: str
    graph: str
    class_names: list[str]
    score_threshold: float
    preprocessing: dict[str, Any]
    has_rotated_boxes: bool
    size_divisibility: int
    pad_value: list[int]
    derived: dict[str, Any]

    @classmethod
    def from_bytes(cls, content: bytes) -> "Manifest":
        """Parse the output of `to_bytes`."""
        return cls(**json.loads(content))

    def to_bytes(self) -> bytes:
        """Serialize the manifest as JSON."""
        return json.dumps(asdict(self)).encode() + b"\n"


def read_cached_manifest(model_content: bytes) -> tuple[Manifest, bytes] | None:
    """Look up a model file in the cache.

    Args:
        model_content: the content of the model file.

    Returns:
        Its manifest and its serialized graph without weights, or None unless both are cached.
    """
    content = read_cache_entry(f"{compute_cache_key(model_content)}.json")
    if content is None:
        return None
    try:
        manifest = Manifest.from_bytes(content)
    except (TypeError, ValueError):  # A development version with other fields wrote it.
        return None
    graph = read_cache_entry(manifest.graph)
    return None if graph is None else (manifest, graph)


def write_cached_manifest(manifest: Manifest) -> None:
    """Store `manifest` for `read_cached_manifest`."""
    write_cache_entry(f"{manifest.model_key}.json", manifest.to_bytes())


def load_graph_weights(model_content: bytes) -> dict[str, np.ndarray]:
    """Return the tensors in the content of a model file, by their names in the graph."""
    state_dict = migrate_state_dict(safetensors.numpy.load(model_content))
    return {f"model.{name}": tensor for name, tensor in state_dict.items()}


def bind_graph_weights(graph: bytes, weights: Mapping[str, Any]) -> "ModelProto":
    """Convert the weight inputs of a graph to initializers.

    Args:
        graph: a serialized ONNX model from `export_without_weights`.
        weights: arrays or nested lists by input name. They are cast to the types of those inputs.

    Returns:
        An ONNX model with the inputs and outputs of `DetectionNetwork`.
    """
    import onnx  # noqa: PLC0415 - slow to import, and training and GPU inference do not need it

    model = onnx.load_from_string(graph)
    weight_inputs = [value for value in model.graph.input if value.name in weights]
    for value in weight_inputs:
        dtype = onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(weights[value.name], dtype), value.name))
        model.graph.input.remove(value)
    return model
