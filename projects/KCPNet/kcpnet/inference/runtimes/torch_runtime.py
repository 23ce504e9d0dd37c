"""Inference with PyTorch, and the choice of a runtime for a PyTorch model."""

import logging
from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from detectron2.config import CfgNode

from ...errors import ConfigError, ModelError
from ...modeling.meta_arch.detection_network import DetectionNetwork
from ...modeling.meta_arch.fixed_shape_network import get_fixed_shape_unsupported_reason
from ...modeling.proposal_generator.proposal_utils import BatchedProposals
from ...modeling.roi_heads.roi_heads import MAX_ROIS_PER_BATCH, ROI_BATCH_MULTIPLE, KnowledgeROIHeads
from ...structures import Detections
from .base import RUNTIME_NAMES, TILE_SIZE, Runtime, Task, get_gpu_batch_size, pad_batch, split_by_image
from .fixed_shape_runtime import FixedShapeRuntime
from .graph_cache import CudaDevice
from .onnx_graph import get_network_graph, get_onnx_unsupported_reason, is_graph_cached
from .onnx_runtime import OnnxRuntime

logger = logging.getLogger(__name__)


class TorchRuntime:
    """A `Runtime` for any model, with dynamic shapes. It runs single images in float32, or batches in float16.

    Args:
        network: the network, on the device to run on.
        is_batched: whether to run batches in float16, which suits a GPU. That is the default there.
    """

    name = "pytorch"
    worker_count = 1
    tile_size = TILE_SIZE

    def __init__(self, network: DetectionNetwork, is_batched: bool | None = None) -> None:
        self.network = network
        self.size_divisibility = network.size_divisibility
        self.pad_value = network.pad_value
        self.device: torch.device = network.model.device
        self._is_batched = self.device.type == "cuda" if is_batched is None else is_batched
        self.prefers_fixed_shapes = self._is_batched  # cuDNN creates a plan for each shape.
        self._parameter_count = sum(parameter.numel() for parameter in network.parameters())

    def get_batch_size(self, height: int, width: int) -> int:
        """See `Runtime.get_batch_size`."""
        return get_gpu_batch_size(self._parameter_count, height, width) if self._is_batched else 1

    @torch.no_grad()
    def warm_up(self) -> None:
        """Make cuDNN create its plans for a full batch of tiles and for every RoI batch size."""
        batch_size = self.get_batch_size(TILE_SIZE, TILE_SIZE)
        pixels = np.zeros((batch_size, TILE_SIZE, TILE_SIZE, len(self.pad_value)), np.uint8)
        self._run_batch(pixels, np.full((batch_size, 2), TILE_SIZE), 1.0, is_single_batch=False)
        roi_heads = self.network.model.roi_heads
        if not isinstance(roi_heads, KnowledgeROIHeads):
            return
        images = self.network.normalize(torch.from_numpy(pixels).to(self.device))
        image_sizes = torch.full((batch_size, 2), TILE_SIZE, device=self.device)
        box = images.new_tensor([0, 0, 20, 20])
        with self._autocast():
            features = self.network.extract_features(images)
            for count in range(ROI_BATCH_MULTIPLE, MAX_ROIS_PER_BATCH + 1, ROI_BATCH_MULTIPLE):
                proposals = BatchedProposals(image_sizes.new_zeros(count), box.expand(count, 4), box.new_zeros(count))
                roi_heads.detect(images, image_sizes, features, proposals, 0.0)

    def create_task(self, images: Sequence[np.ndarray], score_threshold: float, is_single_batch: bool) -> Task:
        """See `Runtime.create_task`."""
        pixels, image_sizes = pad_batch(images, self.size_divisibility, self.pad_value)
        return partial(self._run_batch, pixels, image_sizes, score_threshold, is_single_batch)

    def _autocast(self, enabled: bool = True) -> torch.autocast:
        return torch.autocast(self.device.type, torch.float16, enabled=enabled and self._is_batched)

    @torch.no_grad()
    def _run_batch(
        self, pixels: np.ndarray, image_sizes: np.ndarray, score_threshold: float, is_single_batch: bool
    ) -> list[Detections]:
        image_count = len(pixels)
        inputs = [torch.from_numpy(array).to(self.device) for array in (pixels, image_sizes)]
        if self.prefers_fixed_shapes and not is_single_batch:
            # Filling the batch with images of size zero is cheaper than creating plans for another shape.
            padding_count = self.get_batch_size(*pixels.shape[1:3]) - image_count
            inputs = [torch.cat([tensor, tensor.new_zeros((padding_count, *tensor.shape[1:]))]) for tensor in inputs]
        images, sizes = self.network.normalize(inputs[0]), inputs[1]
        with self._autocast():
            features = self.network.extract_features(images)
        has_overflow = self._is_batched and not all(
            feature.sum(dtype=torch.float32).isfinite() for feature in features.values()
        )
        with self._autocast(enabled=not has_overflow):
            if has_overflow:
                features = self.network.extract_features(images)
            outputs = self.network.detect(images, sizes, features, score_threshold)
        return split_by_image([output.cpu().numpy() for output in outputs], image_count)


def build_runtime(cfg: CfgNode, model: torch.nn.Module, name: str | None) -> Runtime:
    """Create the runtime for a PyTorch model.

    Args:
        cfg: the config that `model` was built from.
        model: an R-CNN in evaluation mode.
        name: one of `RUNTIME_NAMES`, or None. "auto" selects ONNX Runtime if the model is on the CPU and can be
            exported. None also requires a cached graph, which suits jobs that are too short to amortize an export.
            On a GPU, every name except None selects CUDA graphs if the model has a fixed-shape form.

    Raises:
        ConfigError: if `name` is unknown, or is "onnxruntime" and the model or its device is not supported.
        ModelError: if `name` is "onnxruntime" and the export fails.
    """
    if name is not None and name not in RUNTIME_NAMES:
        raise ConfigError(f"runtime must be one of {', '.join(RUNTIME_NAMES)}, not {name!r}")
    network = DetectionNetwork(model)
    is_cpu = network.model.device.type == "cpu"
    unsupported_reason = get_onnx_unsupported_reason(cfg) if is_cpu else "it is supported only on the CPU"
    if name == "onnxruntime" and unsupported_reason:
        raise ConfigError(f"cannot use ONNX Runtime: {unsupported_reason}")
    if network.model.device.type == "cuda" and name is not None and not get_fixed_shape_unsupported_reason(model):
        return FixedShapeRuntime(network, CudaDevice(network.model.device))
    if name == "pytorch" or unsupported_reason or (name is None and not is_graph_cached(cfg, network)):
        return TorchRuntime(network)
    try:
        return OnnxRuntime(get_network_graph(cfg, network), network.size_divisibility, network.pad_value)
    except ModelError as error:
        if name == "onnxruntime":
            raise
        logger.warning(f"Falling back to PyTorch, which is slower: {error}")
        return TorchRuntime(network)
