"""RoI heads, their training targets and their postprocessing."""

from .crop_classifier import CropClassifier
from .crop_verifier import CropVerifier
from .knowledge_head import KnowledgeHead
from .output_layers import OutputLayers, QualityOutputLayers
from .postprocessing import BatchedDetections
from .roi_heads import KnowledgeROIHeads
from .rotated_box_head import RotatedBoxHead

__all__ = [
    "BatchedDetections",
    "CropClassifier",
    "CropVerifier",
    "KnowledgeHead",
    "KnowledgeROIHeads",
    "OutputLayers",
    "QualityOutputLayers",
    "RotatedBoxHead",
]
