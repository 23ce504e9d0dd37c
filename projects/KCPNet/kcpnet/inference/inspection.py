"""Access to the network's intermediate values, for `kcpnet explain` and for evaluating the knowledge head."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..imagery.preparation import PreprocessedScene
from ..modeling.meta_arch.detection_network import DetectionNetwork
from ..modeling.proposal_generator.proposal_utils import BatchedProposals
from ..structures import Window
from .runtimes.base import pad_batch


class NetworkInspector:
    """The feature maps of one forward pass. All boxes are in the pixel coordinates of the network's input.

    Args:
        model: an R-CNN in evaluation mode.
        scene: the preprocessed input.
        window: the part of `scene` to run on. Defaults to all of it.

    Attributes:
        images: the normalized and padded float32 (1, C, H, W) input.
        image_sizes: int64 (1, 2), the height and width before padding.
        features: the feature maps after attention, by name.
    """

    @torch.no_grad()
    def __init__(self, model: Any, scene: PreprocessedScene, window: Window | None = None) -> None:
        self.network = DetectionNetwork(model)
        image, _ = scene.read(window or scene.extent)
        pixels, image_sizes = pad_batch([image], self.network.size_divisibility, self.network.pad_value)
        self.images = self.network.normalize(torch.from_numpy(pixels).to(model.device))
        self.image_sizes = torch.from_numpy(image_sizes).to(model.device)
        self.features = self.network.extract_features(self.images)

    @torch.no_grad()
    def generate_proposals(self) -> np.ndarray:
        """Return the (N, 4) XYXY proposal boxes, sorted by descending objectness."""
        return self.network.generate_proposals(self.images, self.image_sizes, self.features).boxes.cpu().numpy()

    @torch.no_grad()
    def compare_features(self, boxes: np.ndarray) -> tuple[Tensor, Tensor]:
        """Return the visual features of `boxes` from the knowledge head and from the native operator.

        Args:
            boxes: (N, 4) XYXY boxes.

        Returns:
            The predicted and the computed features, each (N, 84) on the CPU.
        """
        roi_heads = self.network.model.roi_heads
        box_tensor = self.images.new_tensor(boxes)
        image_indices, logits = self.image_sizes.new_zeros(len(boxes)), box_tensor.new_zeros(len(boxes))
        proposals = BatchedProposals(image_indices, box_tensor, logits)
        predicted = roi_heads.predict_features(self.images, self.image_sizes, self.features, proposals)
        computed = roi_heads.compute_features(self.images, self.image_sizes, proposals)
        return predicted.cpu(), computed.cpu()
