"""Measure whether the 84 visual features improve the crop verifier as further inputs.

A finished detector finds candidates in augmented crops of `train` and of `val`. Verifiers are trained on the first,
without the features, with them, and with those of other candidates as a control. Each then rescores the second.
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode
from tabulate import tabulate
from torch import Tensor, nn

from kcpnet.data import Sample
from kcpnet.data.transforms.image_cache import TrainingImageCache
from kcpnet.engine.verifier_candidates import Candidates, cat_candidates, crop_candidates, iter_candidate_batches
from kcpnet.engine.verifier_training import VerifierSchedule, fit_network
from kcpnet.errors import DatasetError, KCPNetError
from kcpnet.jobs.request import RunRequest
from kcpnet.jobs.resolve import resolve_evaluation
from kcpnet.modeling.proposal_generator import BatchedProposals
from kcpnet.modeling.roi_heads import CropVerifier
from kcpnet.modeling.roi_heads.crop_verifier import VerifierNetwork, average_flips, stack_flips
from kcpnet.ops import FEATURE_NAMES

_INPUT_TYPES = ("none", "features", "shuffled")
_HIDDEN_DIM = 64
_MAX_STANDARD_SCORE = 5
_RECALL = 0.95
_INFERENCE_BATCH_SIZE = 512
_HEADERS = ["further inputs", "AP", "AP by seed", f"false positives at {_RECALL:.0%} recall", "by seed"]


class FeatureVerifierNetwork(nn.Module):
    """A `VerifierNetwork` with a hidden layer that can combine the crop's embedding with the visual features."""

    def __init__(self, channel_count: int, class_count: int) -> None:
        super().__init__()
        self.crop_network = VerifierNetwork(channel_count, class_count)
        self.feature_head = nn.Sequential(
            nn.Linear(self.crop_network.linear.in_features + len(FEATURE_NAMES), _HIDDEN_DIM),
            nn.ReLU(),
            nn.Linear(_HIDDEN_DIM, class_count),
        )

    def forward(self, crops: Tensor, features: Tensor) -> Tensor:
        """Return the (N, K) logits of (N, C + 1, H, W) crops with (N, 84) standardized features."""
        embeddings = self.crop_network.body(crops).flatten(1)
        return self.crop_network.linear(embeddings) + self.feature_head(torch.cat([embeddings, features], dim=1))


def collect_candidates(cfg: CfgNode, model: Any, samples: list[Sample], image_count: int) -> tuple[Candidates, Tensor]:
    """Return the candidates in `image_count` augmented images, and the signed logarithms of their (N, 84) features."""
    if not any(len(sample.boxes) for sample in samples):
        raise DatasetError("both train and val need labeled objects")
    parts, feature_parts = [], []
    image_cache = TrainingImageCache(cfg, samples)
    image_cache.preload()
    for batch in iter_candidate_batches(cfg, model, image_cache, image_count):
        images, detections = batch.images, batch.detections
        image_sizes = torch.full((len(images), 2), images.shape[2], device=images.device)
        proposals = BatchedProposals(detections.image_indices, detections.boxes, detections.scores)
        parts.append(crop_candidates(batch))
        feature_parts.append(
            model.roi_heads.kernel_targets.compute_features(images, image_sizes, proposals, cfg.MODEL.KNOWLEDGE.BETA)
        )
    candidates, features = cat_candidates(parts), torch.cat(feature_parts).nan_to_num()
    if candidates.is_positive.all() or not candidates.is_positive.any():
        raise DatasetError(f"the detector has no positive or no negative candidate in {image_count} images")
    return candidates, features.sign() * features.abs().log1p()


def measure_ranking(scores: Tensor, is_positive: Tensor) -> tuple[float, int]:
    """Return the average precision in percent, and the number of negatives that outrank 95% of the positives."""
    is_hit = is_positive[scores.argsort(descending=True)].cpu().numpy()
    hit_ranks = np.flatnonzero(is_hit)
    false_positive_counts = hit_ranks - np.arange(len(hit_ranks))
    average_precision = 100 * np.mean(1 - false_positive_counts / (hit_ranks + 1))
    return float(average_precision), int(false_positive_counts[int(np.ceil(_RECALL * len(hit_ranks))) - 1])


def _select_inputs(features: Tensor, input_type: str) -> Tensor:
    if input_type == "shuffled":
        return features[torch.randperm(len(features), device=features.device)]
    return features if input_type == "features" else torch.zeros_like(features)


@torch.no_grad()
def _predict_logits(network: nn.Module, candidates: Candidates, features: Tensor) -> Tensor:
    batches = zip(candidates.crops.split(_INFERENCE_BATCH_SIZE), features.split(_INFERENCE_BATCH_SIZE), strict=True)
    logits = [average_flips(network(stack_flips(crops.float()), rows.repeat(4, 1))) for crops, rows in batches]
    return torch.cat(logits).gather(1, candidates.classes[:, None])[:, 0]


def run_study(args: argparse.Namespace) -> str:
    """Train one verifier per input type and seed, and return the table of their results on `val`."""
    run = resolve_evaluation(args.data, RunRequest.read(None, ["MODEL.WEIGHTS", repr(args.model), *args.opts]))
    assert run.weights
    cfg = run.cfg
    model = run.weights.build().to(cfg.MODEL.DEVICE)
    val_cfg = cfg.clone()
    val_cfg["DATASETS"]["SHARES"] = []
    torch.manual_seed(0)
    train, train_features = collect_candidates(cfg, model, run.dataset.get_samples("train"), args.images)
    val, val_features = collect_candidates(val_cfg, model, run.dataset.get_samples("val"), args.images // 2)
    std, mean = torch.std_mean(train_features, dim=0)
    train_features, val_features = (
        ((features - mean) / std.clamp(min=1e-6)).clamp(-_MAX_STANDARD_SCORE, _MAX_STANDARD_SCORE)
        for features in (train_features, val_features)
    )
    is_detection = val.scores < 1  # The others are ground-truth boxes.
    val, val_features = Candidates(*(field[is_detection] for field in val)), val_features[is_detection]
    print(f"Training on {len(train.scores)} candidates; val has {len(val.scores)}, {val.is_positive.sum()} positive")

    verifier = CropVerifier(cfg).to(cfg.MODEL.DEVICE)
    verifier.trained_steps += args.steps
    results = {"no verifier": [measure_ranking(val.scores, val.is_positive)]}
    for input_type in _INPUT_TYPES:
        results[input_type] = []
        for seed in range(args.seeds):
            torch.manual_seed(seed)
            network = FeatureVerifierNetwork(len(cfg.MODEL.PIXEL_MEAN), cfg.MODEL.ROI_HEADS.NUM_CLASSES)
            network.to(cfg.MODEL.DEVICE)
            schedule = VerifierSchedule(args.steps, args.batch_size)
            fit_network(network, train, schedule, [_select_inputs(train_features, input_type)])
            logits = _predict_logits(network.eval(), val, _select_inputs(val_features, input_type))
            results[input_type].append(measure_ranking(verifier.blend_scores(val.scores, logits), val.is_positive))
    rows = []
    for name, measurements in results.items():
        precisions, counts = zip(*measurements, strict=True)
        seed_precisions, seed_counts = ", ".join(f"{value:.2f}" for value in precisions), ", ".join(map(str, counts))
        rows.append([name, f"{np.mean(precisions):.2f}", seed_precisions, f"{np.mean(counts):.0f}", seed_counts])
    return tabulate(rows, _HEADERS, tablefmt="pipe", disable_numparse=True)


def main() -> None:
    """Parse the command line and print the results."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a model file or the name of a shipped model; its own verifier is ignored")
    parser.add_argument("opts", nargs="*", metavar="KEY VALUE", help="config overrides")
    parser.add_argument("--data", type=Path, action="append", required=True, help="a dataset with train or val images")
    parser.add_argument("--images", type=int, default=8000, help="images to search in train (default: %(default)s)")
    parser.add_argument("--steps", type=int, default=500, help="training steps per verifier (default: %(default)s)")
    parser.add_argument("--batch-size", type=int, default=512, help="crops per step (default: %(default)s)")
    parser.add_argument("--seeds", type=int, default=3, help="seeds per input type (default: %(default)s)")
    args = parser.parse_intermixed_args()
    try:
        print(run_study(args))
    except KCPNetError as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
