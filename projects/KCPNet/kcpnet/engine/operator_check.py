"""A comparison of the native operators' CUDA results with the CPU's, before training relies on them as targets."""

import numpy as np
import torch

from ..errors import TrainingError
from ..ops import measure_hulls, visual_features

_ROI_COUNTS = (64, 1024)  # The CUDA backend selects its kernels by the number of RoIs.
_MIN_ROI_SIDE = 4
_TOLERANCE = 1e-4


def check_operators(image: np.ndarray, device: torch.device) -> None:
    """Run both operators on seeded RoIs of all sizes in a uint8 (H, W, C) image, on `device` and on the CPU.

    Raises:
        TrainingError: if the results differ.
    """
    images = torch.tensor(image[None, ..., 0])
    image_size = np.array(image.shape[1::-1])
    rng = np.random.default_rng(0)
    for roi_count in _ROI_COUNTS:
        sizes = _MIN_ROI_SIDE * (image_size / _MIN_ROI_SIDE) ** rng.random((roi_count, 1))
        origins = (image_size - sizes) * rng.random((roi_count, 2))
        rois = torch.tensor(np.column_stack([np.zeros(roi_count), origins, origins + sizes]), dtype=torch.float32)
        for name, operator in (("visual_features", visual_features), ("measure_hulls", measure_hulls)):
            actual, expected = operator(images.to(device), rois.to(device)).cpu(), operator(images, rois)
            is_equal = torch.isclose(actual, expected, _TOLERANCE, _TOLERANCE, equal_nan=True).all(dim=1)
            if not is_equal.all():
                raise TrainingError(
                    f"{name} on {device} differs from the CPU for {int((~is_equal).sum())} of {roi_count} RoIs. "
                    "Rebuild the extension and run `make gpu-check`, or train with MODEL.DEVICE cpu."
                )
