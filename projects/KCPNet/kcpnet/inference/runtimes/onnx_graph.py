"""Export of a `DetectionNetwork` to ONNX. An export takes seconds, so the graph of each architecture is cached."""

import json
import logging
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from detectron2.config import CfgNode, get_cfg
from torch import Tensor, nn

from ...errors import ConfigError, ModelError
from ...imagery.preparation import PreprocessingConfig
from ...model_file import ModelFile, diff_config
from ...modeling.meta_arch.detection_network import DetectionNetwork
from ...modeling.meta_arch.fixed_shape_network import Capacities, FixedShapeNetwork, get_fixed_shape_unsupported_reason
from ...modeling.roi_heads.padded_postprocessing import PaddedDetections
from ...modeling.roi_heads.postprocessing import BatchedDetections
from ..tiling import round_up
from .onnx_cache import compute_cache_key, read_cache_entry, write_cache_entry
from .onnx_manifest import Manifest, bind_graph_weights, load_graph_weights

if TYPE_CHECKING:
    from onnx import GraphProto, ModelProto

_OPSET_VERSION = 18  # ONNX Runtime's NCHWc format has no kernel for the AveragePool of later opsets.
_MAX_TOP_K = 3839  # The limit of TensorRT. The anchors have the largest capacity.


def get_onnx_unsupported_reason(cfg: CfgNode) -> str | None:
    """Return the reason why a model with this config cannot be exported, or None if it can."""
    if cfg.MODEL.ROI_HEADS.NAME != "KnowledgeROIHeads":
        return f"{cfg.MODEL.ROI_HEADS.NAME} does not support a dynamic number of proposals in an ONNX graph"
    if cfg.MODEL.KNOWLEDGE.ENABLED and not cfg.MODEL.KNOWLEDGE.REGRESS:
        return "MODEL.KNOWLEDGE.REGRESS is False, so the model needs the native feature operator"
    if cfg.MODEL.CROPS.NAME:
        return "the crop classifier (MODEL.CROPS.NAME) runs only in PyTorch"
    return None


def get_graph_key(cfg: CfgNode, network: DetectionNetwork) -> str:
    """Return the cache entry name of a network's graph: a hash of its MODEL keys and the shapes of its weights."""
    model_config = diff_config(cfg, get_cfg())["MODEL"]
    # These keys determine only the values of graph inputs, so models that differ in them share a graph.
    model_config.pop("PIXEL_MEAN", None)
    model_config.pop("PIXEL_STD", None)
    if not cfg.MODEL.VERIFIER.ENABLED:
        del model_config["VERIFIER"]
    for section, key in (("ANCHOR_GENERATOR", "SIZES"), ("ROI_HEADS", "SCORE_THRESH_TEST"), ("TIMM", "PRETRAINED")):
        model_config.get(section, {}).pop(key, None)
    shapes = {name: tensor.shape for name, tensor in _get_weights(network).items()}
    return compute_cache_key(json.dumps([model_config, shapes], sort_keys=True).encode()) + ".onnx"


def is_graph_cached(cfg: CfgNode, network: DetectionNetwork) -> bool:
    """Return whether `get_network_graph` can skip the export."""
    return read_cache_entry(get_graph_key(cfg, network)) is not None


def get_network_graph(cfg: CfgNode, network: DetectionNetwork) -> "ModelProto":
    """Return `network` as an ONNX model for a batch size of 1, exporting its graph unless it is cached.

    Args:
        cfg: the config that `network` was built from.
        network: a network on the CPU.

    Raises:
        ModelError: if the export fails.
    """
    key = get_graph_key(cfg, network)
    graph = read_cache_entry(key)
    if graph is None:
        print("Exporting the network for ONNX Runtime. The graph is cached for later runs.", file=sys.stderr)
        graph = export_without_weights(network)
        write_cache_entry(key, graph)
    return bind_graph_weights(graph, _get_weight_arrays(network))


def export_without_weights(network: DetectionNetwork) -> bytes:
    """Export `network` with its parameters and buffers as graph inputs, which constant folding leaves intact.

    Returns:
        The serialized ONNX model, for `bind_graph_weights`.

    Raises:
        ModelError: if the export fails.
    """
    with _suppress_exporter_warnings():
        program = _trace_network(network)
        graph = program.model.graph
        for name in sorted(_get_weights(network).keys() & graph.initializers.keys()):
            value = graph.initializers.pop(name)
            value.const_value = None
            graph.inputs.append(value)
        program.optimize()
    model = program.model_proto
    _strip_metadata(model.graph)
    return model.SerializeToString()


def export_fixed_shape_network(
    model: nn.Module, batch_size: int, height: int, width: int, capacity_factor: float
) -> tuple["ModelProto", DetectionNetwork]:
    """Export `FixedShapeNetwork` with its weights and without optimization. The graph is not cached.

    Args:
        model: an R-CNN on the CPU, in evaluation mode.
        batch_size: the number of images.
        height: the height of the network's input before padding.
        width: the width of the network's input before padding.
        capacity_factor: multiplies the default `Capacities`.

    Returns:
        The ONNX model, and the network whose attributes describe the padding. `pixels` is float32, because TensorRT
        allows uint8 only for the inputs and outputs of a whole graph.

    Raises:
        ConfigError: if `capacity_factor` is out of range.
        ModelError: if the model has no fixed-shape form, or the export fails.
    """
    from .onnx_translations import FIXED_SHAPE_TRANSLATIONS  # noqa: PLC0415 - onnxscript is slow to import

    if unsupported_reason := get_fixed_shape_unsupported_reason(model):
        raise ModelError(f"cannot export this model with --size: {unsupported_reason}")
    network = DetectionNetwork(model)
    height, width = (round_up(length, network.size_divisibility) for length in (height, width))
    capacities = Capacities.for_image_size(height, width)
    min_factor, max_factor = 1 / min(capacities), _MAX_TOP_K / max(capacities)
    if not min_factor <= capacity_factor <= max_factor:
        raise ConfigError(
            f"--capacity-factor must be between {min_factor:.3f} and {max_factor:.3f} at this size, "
            f"not {capacity_factor:g}. For larger crowds, use a smaller --size or none"
        )
    inputs = {
        "pixels": torch.zeros((batch_size, height, width, len(network.pad_value))),
        "sizes": torch.tensor([[height, width]] * batch_size),
        "threshold": torch.tensor(0.5),
    }
    fixed_shape_network = FixedShapeNetwork(network, height, width, capacities.scale(capacity_factor))
    with _suppress_exporter_warnings():
        graph = _run_exporter(
            fixed_shape_network, inputs, PaddedDetections._fields, FIXED_SHAPE_TRANSLATIONS
        ).model_proto
    _strip_metadata(graph.graph)
    return graph, network


def build_manifest(model_file: ModelFile, model_content: bytes, model: nn.Module) -> Manifest:
    """Collect the values that are needed to run a model file without PyTorch.

    Args:
        model_file: the parsed `model_content`.
        model_content: the content of the model file.
        model: the result of `model_file.build()`.
    """
    cfg, network = model_file.cfg, DetectionNetwork(model)
    stored_weights = load_graph_weights(model_content)
    derived_weights = {
        name: array.tolist()
        for name, array in _get_weight_arrays(network).items()
        if name not in stored_weights or not np.array_equal(stored_weights[name], array, equal_nan=True)
    }
    preprocessing = PreprocessingConfig.from_config(cfg)
    return Manifest(
        model_key=compute_cache_key(model_content),
        graph=get_graph_key(cfg, network),
        class_names=model_file.class_names,
        score_threshold=model_file.score_threshold,
        preprocessing=asdict(preprocessing) | {"bands": list(preprocessing.bands)},  # JSON has no tuples.
        has_rotated_boxes=cfg.MODEL.HULL.ENABLED,
        size_divisibility=network.size_divisibility,
        pad_value=network.pad_value,
        derived=derived_weights,
    )


def _strip_metadata(graph: "GraphProto") -> None:
    """Remove the inferred shapes and the stack traces, which contain local file paths, also from subgraphs."""
    for proto in (graph, *graph.node, *graph.input, *graph.output, *graph.initializer):
        del proto.metadata_props[:]
    del graph.value_info[:]
    for attribute in (attribute for node in graph.node for attribute in node.attribute if attribute.HasField("g")):
        _strip_metadata(attribute.g)


def _get_weights(network: nn.Module) -> dict[str, Tensor]:
    return dict(network.named_parameters(remove_duplicate=False)) | dict(network.named_buffers(remove_duplicate=False))


def _get_weight_arrays(network: nn.Module) -> dict[str, np.ndarray]:
    return {name: tensor.detach().cpu().numpy() for name, tensor in _get_weights(network).items()}


@contextmanager
def _suppress_exporter_warnings() -> Iterator[None]:
    """Hide the exporter's warnings and log messages, which a user cannot act on."""
    previous_level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(previous_level)


def _trace_network(network: DetectionNetwork) -> "torch.onnx.ONNXProgram":
    """Return the unoptimized ONNX program of `network`, with a dynamic image height and width."""
    from .onnx_translations import ONNX_TRANSLATIONS  # noqa: PLC0415 - onnxscript is slow to import

    stride = network.size_divisibility
    height, width = 7 * stride, 9 * stride
    inputs = {
        "pixels": torch.zeros((1, height, width, len(network.pad_value)), dtype=torch.uint8),
        "sizes": torch.tensor([[height, width]]),
        "threshold": torch.tensor(0.5),
    }
    dynamic_axes = {1: stride * torch.export.Dim("rows", min=4), 2: stride * torch.export.Dim("columns", min=4)}
    return _run_exporter(network, inputs, BatchedDetections._fields, ONNX_TRANSLATIONS, [dynamic_axes, None, None])


@torch.no_grad()
def _run_exporter(
    network: nn.Module,
    inputs: dict[str, Tensor],
    output_names: Sequence[str],
    translations: dict[Callable[..., Any], Any],
    dynamic_shapes: list[Any] | None = None,
) -> "torch.onnx.ONNXProgram":
    try:
        program = torch.onnx.export(
            network.eval(),
            tuple(inputs.values()),
            input_names=list(inputs),
            output_names=list(output_names),
            dynamic_shapes=dynamic_shapes,
            opset_version=_OPSET_VERSION,
            custom_translation_table=translations,
            dynamo=True,
            optimize=False,
            verbose=False,
        )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().splitlines()[0]
        raise ModelError(f"PyTorch cannot export this model to ONNX: {cause}") from error
    assert program is not None
    return program
