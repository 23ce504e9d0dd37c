"""Tests for the ablation controls of the knowledge head."""

import pytest
import torch
from tiny import build_seeded_model, make_config, make_record, propose_all_anchors, run_training_step

from kcpnet.modeling.proposal_generator import BatchedProposals
from kcpnet.modeling.roi_heads.kernel_targets import KernelTargetGenerator


def compute_targets(target_type):
    """Return the targets of 30 boxes, ordered left to right, on an image whose gray value is the x coordinate."""
    torch.manual_seed(0)
    images = torch.arange(200.0).expand(1, 1, 40, -1)
    offsets = torch.arange(30.0)[:, None] * 5
    boxes = offsets * torch.tensor([1, 0, 1.1, 0]) + torch.tensor([2, 5, 26, 19])
    proposals = BatchedProposals(torch.zeros(30, dtype=torch.int64), boxes, torch.zeros(30))
    generator = KernelTargetGenerator([0.0], [1.0], "L")
    return generator.compute_features(images, torch.tensor([[40, 200]]), proposals, 2.0, target_type)


def test_shuffled_targets_are_a_permutation_of_the_features():
    features, shuffled = compute_targets("features"), compute_targets("shuffled")
    assert sorted(features.tolist()) == sorted(shuffled.tolist())
    assert (features != shuffled).any(dim=1).sum() > 25


def test_pixel_targets_are_resampled_gray_values():
    torch.testing.assert_close(compute_targets("pixels")[0].view(7, 12), (2.5 + 2 * torch.arange(12)).expand(7, -1))


@pytest.mark.parametrize("concat_to_classifier", [True, False])
def test_knowledge_head_always_trains_but_runs_at_inference_only_if_concatenated(concat_to_classifier):
    cfg = make_config("kcpnet_nano", "MODEL.KNOWLEDGE.CONCAT_TO_CLASSIFIER", str(concat_to_classifier))
    model = build_seeded_model(cfg)
    assert run_training_step(model, [make_record(cfg)])["loss_visual"] > 0
    calls = []
    model.roi_heads.knowledge_head.register_forward_hook(lambda *args: calls.append(args))
    with torch.no_grad():
        propose_all_anchors(model)([make_record(cfg)])
    assert bool(calls) == concat_to_classifier
