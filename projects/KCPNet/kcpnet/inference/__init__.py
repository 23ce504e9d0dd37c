"""Inference with a trained model.

`Detector` is imported on first use, so that importing another module of this package stays cheap.
"""

from typing import TYPE_CHECKING

from ..utils.lazy import make_lazy_getattr

if TYPE_CHECKING:
    from .detector import Detector

__all__ = ["Detector"]

__getattr__ = make_lazy_getattr(__name__, {"Detector": ".detector"})
