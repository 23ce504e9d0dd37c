"""The head that predicts a rotated box (oriented bounding box) for each RoI.

RoI pooling resizes every box to a square, which distorts angles. The head therefore predicts a Gaussian encoding,
whose terms are either scaled or unchanged by that resizing. Unlike angles, encodings can be averaged. For the matrix
[[xx, xy], [xy, yy]] with eigenvalues length² and beam², and the correlation r = xy / sqrt(xx · yy), the columns are:

    0, 1: the center x and y
    2, 3: the extents sqrt(xx) and sqrt(yy)
    4: the elongation atanh(|r|)
    5: a logit for the sign of r, which selects the diagonal that the box lies on

Rotated boxes are (center x, center y, length, beam, angle), with the angle in degrees as in Detectron2.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ...structures.iou import project_onto_box_axes
from ..box_ops import get_box_centers, get_box_sizes
from ..layers import make_output_linear

_RADIANS_PER_DEGREE = math.pi / 180
_MAX_LOG_SCALE = 2.0  # Bounds the predicted extents relative to the proposal's size.
_MAX_ELONGATION = 4.0


def encode_rotated_boxes(rotated_boxes: Tensor) -> Tensor:
    """Convert (N, 5) rotated boxes to (N, 6) encodings. The last column is the correlation r, in [-1, 1]."""
    x, y, length, beam, angle = rotated_boxes.unbind(dim=1)
    cos, sin = (angle * _RADIANS_PER_DEGREE).cos(), (angle * _RADIANS_PER_DEGREE).sin()
    extent_x, extent_y = torch.hypot(length * cos, beam * sin), torch.hypot(length * sin, beam * cos)
    xy = (beam.square() - length.square()) * cos * sin
    elongation = (xy.abs() / (length * beam)).asinh()
    return torch.stack([x, y, extent_x, extent_y, elongation, xy / (extent_x * extent_y)], dim=1)


def decode_rotated_boxes(encoded: Tensor) -> Tensor:
    """Convert (N, 6) encodings to (N, 5) rotated boxes."""
    extent_x, extent_y = encoded[:, 2], encoded[:, 3]
    elongation = encoded[:, 4].clamp(0.0, _MAX_ELONGATION)
    area = 2 * extent_x * extent_y / (elongation.exp() + (-elongation).exp())
    xx, yy = extent_x.square(), extent_y.square()
    xy = (2.0 * (encoded[:, 5] > 0) - 1) * elongation.tanh() * extent_x * extent_y
    half_difference = (xx - yy) / 2
    radius = (half_difference.square() + xy.square()).sqrt()  # Half the difference of the eigenvalues.
    length = ((xx + yy) / 2 + radius).sqrt().clamp(min=1e-6)
    # The half-angle tangent formula, in whichever of its two forms avoids catastrophic cancellation.
    axis_angle = (-xy / (radius + half_difference.abs()).clamp(min=1e-12)).atan() / _RADIANS_PER_DEGREE
    angle = axis_angle.where(half_difference >= 0, (180 - axis_angle) % 180 - 90)
    return torch.stack([encoded[:, 0], encoded[:, 1], length, area / length, angle], dim=1)


class RotatedBoxHead(nn.Module):
    """A two-layer MLP that predicts an encoded rotated box relative to each proposal."""

    def __init__(self, in_features: int, fc_dim: int, loss_weight: float, nms_thresh: float) -> None:
        """Build the layers.

        Args:
            in_features: the size of the per-RoI input, which the output layers share.
            fc_dim: the size of the hidden layer.
            loss_weight: the weight of the loss.
            nms_thresh: the IoU threshold of rotated NMS.
        """
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(in_features, fc_dim), nn.ReLU(), make_output_linear(fc_dim, 6))
        self.loss_weight = loss_weight
        self.nms_thresh = nms_thresh

    def forward(self, features: Tensor, proposal_boxes: Tensor) -> Tensor:
        """Return float32 (N, 6) encodings in image pixels, for (N, in_features) features and (N, 4) proposals."""
        deltas = self.layers(features).float()
        box_sizes = get_box_sizes(proposal_boxes).clamp(min=1)
        centers = get_box_centers(proposal_boxes) + box_sizes * deltas[:, :2] / 4
        extents = box_sizes * (deltas[:, 2:4] / 2).clamp(-_MAX_LOG_SCALE, _MAX_LOG_SCALE).exp()
        return torch.cat([centers, extents, 1 + deltas[:, 4:5], 2 * deltas[:, 5:]], dim=1)

    def compute_loss(self, encoded: Tensor, gt_rotated_boxes: Tensor, fg_mask: Tensor, min_normalizer: int) -> Tensor:
        """Compute the mean loss of the foreground proposals, with errors relative to the ground-truth size.

        The diagonal has a separate classification loss, so that a label on the wrong diagonal does not widen the box.

        Args:
            encoded: the (N, 6) result of `forward`.
            gt_rotated_boxes: (N, 5) ground truth. Rows of NaN are ignored.
            fg_mask: bool (N,) mask of the foreground proposals.
            min_normalizer: a lower bound on the count by which the summed loss is divided.
        """
        is_valid = fg_mask & ~gt_rotated_boxes[:, 0].isnan()
        gt = gt_rotated_boxes.nan_to_num()
        gt = torch.cat([gt[:, :2], gt[:, 2:4].clamp(min=1), gt[:, 4:]], dim=1)
        gt_encoded = encode_rotated_boxes(gt)
        offset_along, offset_across = project_onto_box_axes(gt, encoded[:, 0] - gt[:, 0], encoded[:, 1] - gt[:, 1])
        gt_diagonal = (gt_encoded[:, 5] > 0).float()
        diagonal_loss = F.binary_cross_entropy_with_logits(encoded[:, 5], gt_diagonal, reduction="none")
        loss = (
            offset_along.abs() / gt[:, 2]
            + (offset_across.abs() / (gt[:, 3] + 1)).log1p()
            + (encoded[:, 2:4] / gt_encoded[:, 2:4]).log().abs().sum(dim=1)
            + (encoded[:, 4] - gt_encoded[:, 4]).abs() / 2
            + diagonal_loss * gt_encoded[:, 5].abs() / 2
        )
        return self.loss_weight * (loss * is_valid).sum() / is_valid.sum().clamp(min=min_normalizer)
