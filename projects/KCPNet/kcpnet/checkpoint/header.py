"""Path resolution and header parsing for model files. This module imports neither PyTorch nor Detectron2."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from ..errors import ModelError

MODEL_FILENAME = "model.safetensors"
WEIGHTS_DIR = Path(__file__).parents[1] / "weights"
SHIPPED_MODELS = {
    name: WEIGHTS_DIR / f"{name}.safetensors"
    for name in ("infrared", "sentinel2", "true_color", "sentinel1", "ship_types")
}
METADATA_KEY = "kcpnet"
# The limit of the safetensors format. The header grows by 8 bytes per image of the recorded split.
_MAX_HEADER_BYTES = 100_000_000


def resolve_model_path(weights: str | Path) -> Path:
    """Return `weights` as a path, or the shipped model with that name if no such file exists.

    The name "shipped" is an alias of "infrared".
    """
    paths_by_name = SHIPPED_MODELS | {"shipped": SHIPPED_MODELS["infrared"]}
    if str(weights) in paths_by_name and not Path(weights).is_file():
        return paths_by_name[str(weights)]
    return Path(weights)


@contextmanager
def wrap_model_read_errors(path: Path) -> Iterator[None]:
    """Raise `ModelError` if the model file `path` is missing, or if the block fails to read or parse it."""
    if not path.is_file():
        raise ModelError(f"there is no model file {path}; the shipped models are {', '.join(SHIPPED_MODELS)}")
    try:
        yield
    except OSError as error:
        raise ModelError(f"cannot read the model file {path}: {error}") from error
    except (AttributeError, KeyError, RecursionError, SafetensorError, TypeError, ValueError) as error:
        raise ModelError(
            f"{path} is not a KCPNet model file, such as a training run's {MODEL_FILENAME} "
            f"({type(error).__name__}: {error})"
        ) from error


def read_model_metadata(path: Path) -> dict[str, Any]:
    """Read the result of `ModelFile.to_metadata` from a model file's header, without migrating it."""
    # `safetensors.safe_open` accepts only UTF-8 paths, and `safetensors.deserialize` omits the metadata.
    with wrap_model_read_errors(path), path.open("rb") as file:
        header_size = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(min(header_size, _MAX_HEADER_BYTES)))
        return json.loads(header["__metadata__"][METADATA_KEY])
