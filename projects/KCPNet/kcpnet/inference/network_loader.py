"""Lazy construction of the network and the runtime of a model file.

PyTorch and Detectron2 are imported inside the methods that need them, because a cached model runs without either.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..checkpoint.header import read_model_metadata, resolve_model_path, wrap_model_read_errors
from ..errors import ModelError, wrap_errors
from .runtimes.base import Runtime
from .runtimes.onnx_manifest import (
    Manifest,
    bind_graph_weights,
    load_graph_weights,
    read_cached_manifest,
    write_cached_manifest,
)
from .runtimes.onnx_runtime import OnnxRuntime

if TYPE_CHECKING:
    from onnx import ModelProto

    from ..model_file import ModelFile


@dataclass(frozen=True, eq=False)
class NetworkLoader:
    """Builds the network and the runtime of a model file on first use, from the ONNX cache if possible.

    Attributes:
        path: the model file. It is read only once, so it may be replaced or deleted afterwards.
        metadata: the metadata in its header.
        content: its content.
        device: a valid PyTorch device name.
        runtime_name: one of `RUNTIME_NAMES`.
        config_overrides: values by dotted key that replace those of the stored config.
    """

    path: Path
    metadata: dict[str, Any] = field(repr=False)
    content: bytes = field(repr=False)
    device: str
    runtime_name: str
    config_overrides: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def from_file(cls, weights: str | Path, device: str, runtime_name: str) -> "NetworkLoader":
        """Read the model file or shipped model `weights`."""
        path = resolve_model_path(weights)
        with wrap_model_read_errors(path):
            return cls(path, read_model_metadata(path), path.read_bytes(), device, runtime_name)

    @cached_property
    def _cached_export(self) -> tuple[Manifest, bytes] | None:
        if self.device != "cpu" or self.runtime_name not in ("auto", "onnxruntime") or self.config_overrides:
            return None
        return read_cached_manifest(self.content)

    @property
    def manifest(self) -> Manifest | None:
        """The cached manifest, or None if the network has to be built in PyTorch."""
        return self._cached_export[0] if self._cached_export else None

    @cached_property
    def stored_model_file(self) -> "ModelFile":
        """The parsed model file, without `device` and `config_overrides` applied."""
        import safetensors.torch  # noqa: PLC0415

        from ..model_file import ModelFile  # noqa: PLC0415

        with wrap_errors(f"{self.path} is not a KCPNet model file", ModelError):
            return ModelFile.from_metadata(self.metadata, safetensors.torch.load(self.content), self.path)

    @cached_property
    def _model_file(self) -> "ModelFile":
        from ..config.nodes import merge_configs  # noqa: PLC0415

        cfg = merge_configs(self.stored_model_file.cfg, self.config_overrides, {"MODEL.DEVICE": self.device})
        return replace(self.stored_model_file, cfg=cfg)

    @cached_property
    def network(self) -> Any:
        """The PyTorch model, in evaluation mode."""
        return self._model_file.build()

    @cached_property
    def runtime(self) -> Runtime:
        """The runtime that `runtime_name` selects."""
        if self.manifest:
            graph, manifest = self.get_onnx_graph()
            return OnnxRuntime(graph, manifest.size_divisibility, manifest.pad_value)
        from .runtimes.torch_runtime import build_runtime  # noqa: PLC0415

        runtime = build_runtime(self._model_file.cfg, self.network, self.runtime_name)
        if isinstance(runtime, OnnxRuntime):
            self._build_and_cache_manifest()
        return runtime

    def get_onnx_graph(self) -> tuple["ModelProto", Manifest]:
        """Return the network as an ONNX model, exporting it if necessary, and its manifest.

        Raises:
            ModelError: if the network cannot be exported.
        """
        if self._cached_export:
            manifest, graph = self._cached_export
            return bind_graph_weights(graph, load_graph_weights(self.content) | manifest.derived), manifest
        from ..modeling.meta_arch.detection_network import DetectionNetwork  # noqa: PLC0415
        from .runtimes.onnx_graph import get_network_graph, get_onnx_unsupported_reason  # noqa: PLC0415

        cfg = self._model_file.cfg
        if unsupported_reason := get_onnx_unsupported_reason(cfg):
            raise ModelError(f"cannot export to ONNX: {unsupported_reason}")
        return get_network_graph(cfg, DetectionNetwork(self.network)), self._build_and_cache_manifest()

    def _build_and_cache_manifest(self) -> Manifest:
        from .runtimes.onnx_graph import build_manifest  # noqa: PLC0415

        manifest = build_manifest(self._model_file, self.content, self.network)
        if not self.config_overrides:  # The cache key covers only the file's content.
            write_cached_manifest(manifest)
        return manifest
