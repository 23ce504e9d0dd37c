"""Calls into the compiled extension. All memory is allocated by PyTorch."""

import importlib.machinery
import importlib.metadata
import importlib.util
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .columns import FEATURE_FAMILIES, FEATURE_NAMES, HULL_NAMES


def _load_extension() -> Any:
    """Import `kcpnet._C` from this package or, if a source checkout shadows an installed copy, from that copy."""
    if importlib.util.find_spec("kcpnet._C"):
        return importlib.import_module("kcpnet._C")
    distributions = importlib.metadata.distributions(name="kcpnet")
    directories = [str(distribution.locate_file("kcpnet")) for distribution in distributions]
    spec = importlib.machinery.PathFinder.find_spec("kcpnet._C", directories)
    if spec is None or spec.loader is None:
        raise ImportError(
            f"kcpnet's native extension is not built for this Python version in {Path(__file__).parents[1]}. "
            "Run `pip install -e .` in the repository's root directory."
        )
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


_C = _load_extension()
MAX_SIDE: int = _C.MAX_SIDE  # The maximum image height and width in pixels.
CPU_PATHS: tuple[str, ...] = tuple(_C.get_cpu_paths())  # The code paths that this CPU supports, fastest first.
CUDA_ARCHITECTURES: tuple[str, ...] = tuple(_C.CUDA_ARCHITECTURES.split())  # Empty in a build without CUDA.
ROTATED_BOX_BETA = 1.5  # The ratio of the context's sides to the RoI's in the rotated box operator.


def run_feature_kernel(
    images: Tensor,
    rois: Tensor,
    image_sizes: Tensor | None,
    beta: float,
    *,
    cpu_path: str = CPU_PATHS[0],
    families: Collection[str] = FEATURE_FAMILIES,
) -> Tensor:
    """Compute the features of each RoI. The caller must have validated the arguments.

    Args:
        images: uint8 tensor of shape (B, H, W).
        rois: float32 tensor of shape (N, 5), as for `visual_features`.
        image_sizes: integer tensor of shape (B, 2) with the heights and widths without padding, or None.
        beta: the ratio of the context's sides to the RoI's.
        cpu_path: the code path for CPU tensors, one of `CPU_PATHS`.
        families: the keys of `FEATURE_FAMILIES` to compute. The columns of the other families are undefined.

    Returns:
        A float32 tensor of shape (N, 84) on the device of `images`.
    """
    features = torch.empty((rois.shape[0], len(FEATURE_NAMES)), dtype=torch.float32, device=images.device)
    if not rois.shape[0]:
        return features
    inputs = _make_contiguous(images, rois, image_sizes)
    family_mask = sum(1 << bit for bit, name in enumerate(FEATURE_FAMILIES) if name in families)
    batch = _make_batch(*inputs, beta, family_mask, features)
    if images.is_cuda:
        with _use_cuda_device(images.device, "kcpnet::visual_features") as stream:
            workspace = torch.empty(_C.get_cuda_workspace_size(batch), dtype=torch.int32, device=images.device)
            _C.compute_features_cuda(batch, workspace.data_ptr(), images.device.index, stream)
    else:
        _C.compute_features_cpu(batch, torch.get_num_threads(), cpu_path)
    return features


def run_rotated_box_kernel(images: Tensor, rois: Tensor, image_sizes: Tensor | None) -> Tensor:
    """Estimate the rotated box of each RoI. The arguments are those of `run_feature_kernel`.

    Returns:
        A float32 tensor of shape (N, 5) on the device of `images`.
    """
    rotated_boxes = torch.empty((rois.shape[0], len(HULL_NAMES)), dtype=torch.float32, device=images.device)
    if not rois.shape[0]:
        return rotated_boxes
    inputs = _make_contiguous(images, rois, image_sizes)
    batch = _make_batch(*inputs, beta=ROTATED_BOX_BETA, family_mask=0, output=rotated_boxes)
    if images.is_cuda:
        with _use_cuda_device(images.device, "kcpnet::measure_hulls") as stream:
            _C.estimate_rotated_boxes_cuda(batch, images.device.index, stream)
    else:
        _C.estimate_rotated_boxes_cpu(batch, torch.get_num_threads())
    return rotated_boxes


def _make_contiguous(images: Tensor, rois: Tensor, image_sizes: Tensor | None) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return the tensors in the memory format that the extension reads. `images` needs only contiguous rows."""
    if images.stride(2) != 1:
        images = images.contiguous()
    if image_sizes is not None:
        image_sizes = image_sizes.long().contiguous()
    return images, rois.contiguous(), image_sizes


def _make_batch(
    images: Tensor, rois: Tensor, image_sizes: Tensor | None, beta: float, family_mask: int, output: Tensor
) -> Any:
    """Create a `_C.Batch`. It stores raw pointers, so the caller must keep the tensors alive while it is in use."""
    return _C.Batch(
        images.data_ptr(),
        *images.shape,
        *images.stride()[:2],
        0 if image_sizes is None else image_sizes.data_ptr(),
        rois.data_ptr(),
        rois.shape[0],
        beta,
        family_mask,
        output.data_ptr(),
    )


@contextmanager
def _use_cuda_device(device: torch.device, range_name: str) -> Iterator[int]:
    """Select `device`, open an NVTX range, and yield the handle of the current stream."""
    if not CUDA_ARCHITECTURES:
        raise RuntimeError(
            "kcpnet was built without CUDA, so it does not support CUDA tensors. Add nvcc to PATH or set CUDA_HOME, "
            "then run `KCPNET_CUDA=1 pip install -e .` in the repository's root directory."
        )
    with torch.cuda.device(device), torch.cuda.nvtx.range(range_name):
        yield torch.cuda.current_stream().cuda_stream
