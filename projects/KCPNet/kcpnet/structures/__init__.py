"""Data structures and box geometry that all layers share. They need NumPy and OpenCV, but not PyTorch."""

from .annotations import Annotations
from .detections import Detections
from .window import Window

__all__ = ["Annotations", "Detections", "Window"]
