"""Labeled datasets: loading, validation, splits and training batches."""

from typing import TYPE_CHECKING

from ..utils.lazy import make_lazy_getattr

if TYPE_CHECKING:
    from ..imagery.defogging import defog
    from ..imagery.images import read_image
    from .dataset import Dataset, Sample
    from .loading import load_dataset

__all__ = ["Dataset", "Sample", "defog", "load_dataset", "read_image"]

# Lazy, because the benchmark imports `synthesis.demo_scenes` where only PyTorch and NumPy are installed.
__getattr__ = make_lazy_getattr(
    __name__,
    {
        "Dataset": ".dataset",
        "Sample": ".dataset",
        "defog": "..imagery.defogging",
        "load_dataset": ".loading",
        "read_image": "..imagery.images",
    },
)
