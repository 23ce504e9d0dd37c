"""Meta-architectures, and the inference wrapper that the runtimes share."""

from .alternating_rcnn import AlternatingRCNN
from .detection_network import DetectionNetwork
from .rcnn import KCPNet

__all__ = ["AlternatingRCNN", "DetectionNetwork", "KCPNet"]
