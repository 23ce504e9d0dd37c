"""The store of exported graphs and manifests, which let a model run without importing PyTorch or Detectron2.

There are two kinds of entry: the ONNX graph of an architecture, without weights, and the `Manifest` of a model file.
The entries of the shipped models are packaged as weights/NAME.onnx and weights/NAME.json. All others are written to
the user's cache, in one directory per release and with a checksum. A missing or corrupt entry is a cache miss.
"""

import hashlib
import json
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path

from platformdirs import user_cache_path

from ...checkpoint.header import WEIGHTS_DIR
from ...utils.files import atomic_write

# Part of every cache key. Increment it when a change in `kcpnet.modeling` alters the exported graph or the manifest,
# then run `python tools/pack_model.py graphs`.
GRAPH_VERSION = 3

_CHECKSUM_BYTES = 32


def compute_cache_key(content: bytes) -> str:
    """Return the key of the graph or manifest that is derived from `content` under the current `GRAPH_VERSION`."""
    return hashlib.sha256(b"%d/" % GRAPH_VERSION + content).hexdigest()[:24]


def read_cache_entry(name: str) -> bytes | None:
    """Return the packaged or cached entry `name`, or None if it is missing, unreadable or corrupt."""
    try:
        if packaged_path := _index_packaged_entries().get(name):
            return packaged_path.read_bytes()
        stored = _get_entry_path(name).read_bytes()
    except OSError:
        return None
    checksum, content = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
    return content if checksum == _compute_checksum(name, content) else None


def write_cache_entry(name: str, content: bytes) -> None:
    """Store an entry in the user's cache. Write errors are ignored, because the entry can be recomputed."""
    path = _get_entry_path(name)
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(path) as file:
            file.write(_compute_checksum(name, content) + content)


@cache
def _index_packaged_entries() -> dict[str, Path]:
    """Map entry names to the packaged files, which are named after their models."""
    entries: dict[str, Path] = {}
    for path in WEIGHTS_DIR.glob("*.json"):
        manifest = json.loads(path.read_bytes())
        entries |= {f"{manifest['model_key']}.json": path, manifest["graph"]: path.with_suffix(".onnx")}
    return entries


@cache
def _get_release() -> str:
    try:
        return metadata.version("kcpnet")
    except metadata.PackageNotFoundError:  # The package is imported from a source tree.
        return "source"


def _get_entry_path(name: str) -> Path:
    return user_cache_path("kcpnet") / _get_release() / f"{name}.entry"


def _compute_checksum(name: str, content: bytes) -> bytes:
    return hashlib.sha256(f"{name}/".encode() + content).digest()
