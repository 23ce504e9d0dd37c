"""Loading of weights that Detectron2 wrote: the model zoo's .pkl files and `DefaultTrainer`'s .pth files.

Both formats are pickles, so they are loaded with restricted unpicklers that create only arrays and plain values.
"""

import codecs
import pickle
from collections import OrderedDict
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.utils.file_io import PathManager
from torch import nn

from ..errors import ModelError, wrap_errors
from ..model_file import remove_verifier
from ..modeling.detectron2_patches import check_backbone_loaded


class _DtypeProxy:
    """Replaces `np.dtype` while unpickling. A pickle could set a real dtype's flags so that bytes become pointers."""

    def __init__(self, name: str, *_: object) -> None:
        self.dtype = np.dtype(name)
        if self.dtype.kind not in "biuf":
            raise pickle.UnpicklingError(f"it holds an array of {self.dtype}")

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


class _ArrayProxy:
    """Replaces `np.ndarray` while unpickling, so that only a `_DtypeProxy` can describe its data."""

    def __init__(self, *_: object) -> None:
        self.values = np.empty(0)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        *_, shape, dtype_proxy, is_fortran, buffer = state
        self.values = _decode_array(buffer, dtype_proxy, shape, "F" if is_fortran else "C").values


def _decode_array(buffer: bytes | str, dtype_proxy: _DtypeProxy, shape: tuple[int, ...], order: Any) -> _ArrayProxy:
    if isinstance(buffer, str):  # Python 2 pickled bytes as str.
        buffer = buffer.encode("latin1")
    array, dtype = _ArrayProxy(), dtype_proxy.dtype
    array.values = np.frombuffer(buffer, dtype).reshape(shape, order=order).astype(dtype.newbyteorder("="))
    return array


_ALLOWED_GLOBALS: dict[tuple[str, str], Any] = {
    ("collections", "OrderedDict"): OrderedDict,
    ("_codecs", "encode"): lambda text, _: codecs.encode(text, "latin1"),
    ("numpy", "dtype"): _DtypeProxy,
    ("numpy", "ndarray"): _ArrayProxy,
    ("numpy.core.multiarray", "_reconstruct"): _ArrayProxy,
    ("numpy.core.multiarray", "scalar"): lambda dtype_proxy, buffer: _decode_array(buffer, dtype_proxy, (), "C"),
    ("numpy.core.numeric", "_frombuffer"): _decode_array,
}


class _RestrictedUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        allowed = _ALLOWED_GLOBALS.get((module.replace("numpy._core", "numpy.core"), name))
        if allowed is None:
            raise pickle.UnpicklingError(f"it would call {module}.{name}, and only arrays and plain values are allowed")
        return allowed


class _RestrictedCheckpointer(DetectionCheckpointer):
    """Keeps Detectron2's matching of parameter names, and replaces its unrestricted unpickling."""

    def _load_file(self, filename: str) -> dict[str, Any]:
        if not filename.endswith(".pkl"):
            checkpoint = torch.load(filename, "cpu", weights_only=True)
            return {"model": checkpoint.get("model", checkpoint)}
        with Path(filename).open("rb") as file:
            checkpoint = _RestrictedUnpickler(file, encoding="latin1").load()
        is_detectron2_format = "model" in checkpoint and "__author__" in checkpoint
        entries = checkpoint["model"] if is_detectron2_format else checkpoint.get("blobs", checkpoint)
        arrays = {
            name: entry.values
            for name, entry in entries.items()
            if isinstance(entry, _ArrayProxy) and not name.endswith("_momentum")
        }
        if not arrays:
            raise ModelError(f"{filename} holds no weights")
        if is_detectron2_format:
            return checkpoint | {"model": arrays}
        return {"model": arrays, "__author__": "Caffe2", "matching_heuristics": True}


def is_detectron2_file(weights: str) -> bool:
    """Return whether `weights` is a URL or a file that Detectron2 wrote. Such weights include no config."""
    if weights.endswith(".pkl") or "://" in weights:
        return True
    with suppress(Exception):  # If the file is unreadable, loading it as a KCPNet checkpoint reports why.
        return weights.endswith(".pth") and "kcpnet" not in torch.load(weights, "cpu", weights_only=True)
    return False


def load_detectron2_weights(model: nn.Module, weights: str, *, strict: bool = False) -> None:
    """Load the tensors whose names and shapes match `model`.

    Args:
        model: modified in place.
        weights: a .pkl or .pth file, or a URL such as detectron2://ImageNetPretrained/MSRA/R-50.pkl.
        strict: whether every parameter must be loaded. Otherwise, at least one of the backbone's must be.

    Raises:
        ModelError: if the file is unreadable or lacks the required parameters.
    """
    checkpointer = _RestrictedCheckpointer(model)
    with wrap_errors(f"cannot load MODEL.WEIGHTS {weights}", ModelError):
        checkpointer.load(PathManager.get_local_path(weights))
    required_names = remove_verifier(dict(model.named_parameters()))
    missing_names = [name for name in required_names if name in checkpointer.missing_keys]
    if strict and missing_names:
        raise ModelError(
            f"MODEL.WEIGHTS {weights} does not fit the configured model: {missing_names[0]} is missing "
            f"({len(missing_names)} in total). Use the config and classes that it was trained with."
        )
    check_backbone_loaded(model, checkpointer.missing_keys, weights)
