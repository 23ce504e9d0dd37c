"""Compares the static-shape Faster R-CNN training components with Detectron2's."""

import pytest
import torch
from detectron2.layers import ShapeSpec
from detectron2.modeling.proposal_generator import RPN
from detectron2.structures import Boxes, ImageList, Instances
from detectron2.utils.events import EventStorage
from tiny import make_config

from kcpnet.modeling import OutputLayers, StaticRPN
from kcpnet.modeling.box_ops import IGNORE_LABEL
from kcpnet.modeling.matching import sample_labels
from kcpnet.modeling.roi_heads.static_output_layers import StaticOutputLayers


def make_boxes(count, extent=90):
    corners = torch.rand(count, 2) * extent
    return Boxes(torch.cat([corners, corners + 4 + 30 * torch.rand(count, 2)], dim=1))


@pytest.mark.parametrize("loss_type", ["smooth_l1", "giou"])
def test_rpn_matches_detectron2(loss_type):
    # Every anchor is sampled, so the losses do not depend on random draws.
    cfg = make_config(
        *("kcpnet_r50", "MODEL.RPN.BATCH_SIZE_PER_IMAGE", "5000", "MODEL.RPN.CONV_DIMS", "[64]"),
        *("MODEL.RPN.PRE_NMS_TOPK_TRAIN", "1000", "MODEL.RPN.BBOX_REG_LOSS_TYPE", loss_type),
    )
    torch.manual_seed(0)
    input_shape = {"bff": ShapeSpec(channels=4, stride=8)}
    rpn, expected_rpn = StaticRPN(cfg, input_shape), RPN(cfg, input_shape)
    for parameter in rpn.parameters():
        torch.nn.init.normal_(parameter, std=0.05)
    expected_rpn.load_state_dict(rpn.state_dict())
    images = ImageList(torch.zeros(3, 3, 128, 128), [(128, 128), (125, 126), (100, 128)])
    features = {"bff": torch.randn(3, 4, 16, 16)}
    targets = [
        Instances(size, gt_boxes=make_boxes(count), gt_classes=torch.zeros(count, dtype=torch.int64))
        for size, count in zip(images.image_sizes, [5, 2, 0], strict=True)
    ]
    with EventStorage():
        proposals, losses = rpn(images, features, targets)
        expected_proposals, expected_losses = expected_rpn(images, features, targets)
    torch.testing.assert_close(losses, expected_losses)
    for actual, expected in zip(proposals, expected_proposals, strict=True):
        assert len(actual) == (1000 if loss_type == "smooth_l1" else len(expected))
        assert len(expected) < 1000
        torch.testing.assert_close(actual.proposal_boxes.tensor[: len(expected)], expected.proposal_boxes.tensor)
        assert not actual.proposal_boxes.tensor[len(expected) :].any()


@pytest.mark.parametrize("is_class_agnostic", ["True", "False"])
def test_output_losses_match_detectron2_and_ignore_padding(is_class_agnostic):
    cfg = make_config(
        "kcpnet_r50", "MODEL.ROI_HEADS.NUM_CLASSES", "3", "MODEL.ROI_BOX_HEAD.CLS_AGNOSTIC_BBOX_REG", is_class_agnostic
    )
    torch.manual_seed(0)
    layers, expected_layers = (cls(cfg, ShapeSpec(channels=8)) for cls in (StaticOutputLayers, OutputLayers))
    classes = torch.tensor([0, 1, 2, 3, 3, 2, IGNORE_LABEL])
    proposals = Instances((128, 128), proposal_boxes=make_boxes(7), gt_boxes=make_boxes(7), gt_classes=classes)
    proposals.proposal_boxes.tensor[-1] = proposals.gt_boxes.tensor[-1] = 0
    predictions = layers(1000 * torch.randn(7, 8))
    with EventStorage():
        expected = expected_layers.losses([output[:-1] for output in predictions], [proposals[:-1]])
    torch.testing.assert_close(layers.losses(predictions, [proposals]), expected)


def test_sample_has_at_most_the_positive_fraction():
    labels = torch.tensor([[1] * 10 + [0] * 10, [1] * 10 + [0] + [IGNORE_LABEL] * 9])
    _, sampled_labels = sample_labels(labels, num_samples=8, positive_fraction=0.25)
    assert sampled_labels.tolist() == [[1] * 2 + [0] * 6, [1] * 2 + [0] + [IGNORE_LABEL] * 5]
