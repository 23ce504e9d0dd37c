"""Hard example mining: finds the model's errors on its training images, so that later crops can oversample them."""

import logging
import random
import time
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate, takewhile

import torch
from detectron2.engine import HookBase
from detectron2.evaluation import inference_context
from detectron2.utils import comm
from torch import Tensor

from ..data import Sample
from ..imagery.preparation import PreprocessingConfig
from ..inference.dataset_inference import prefetch_samples
from ..inference.predictor import Predictor
from ..structures import Detections
from ..structures.iou import box_iou, compute_intersection_and_union
from ..utils.progress import create_progress_bar
from .trainer import Trainer

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class MiningPolicy:
    """The thresholds and budgets of hard example mining.

    Attributes:
        min_severity: the minimum severity of a hard example. The severity of a false positive is its score, so this
            is also the detector's score threshold.
        max_false_positive_iou: a detection is a false positive if its IoU with every ground-truth box is below this,
            and so is the fraction of its area that is inside each crowd region.
        min_match_iou: a detection of the correct class matches a ground-truth box from this IoU on.
        min_match_score: a ground-truth box is a hard example if no match has at least this score.
        miss_severity: the severity of a ground-truth box without a match. Half the best match's score is subtracted.
        weight_exponent: the sampling weight of a hard example is its severity raised to this power.
        max_examples_per_image: only the most severe examples of each image are kept.
        history_decay: each pass multiplies the weights of earlier hard examples by this, because training has
            been correcting them.
        pixel_fraction: the pixel budget of all passes, as a fraction of the pixels that the schedule trains on.
            Inference costs about a fifth as much per pixel as training, so this deterministic limit usually applies.
        time_fraction: the time budget of all passes, as a fraction of the projected training time, for when inference
            is slower. It is below a tenth to leave a margin for the images that are in progress at the deadline.
    """

    min_severity: float = 0.2
    max_false_positive_iou: float = 0.2
    min_match_iou: float = 0.5
    min_match_score: float = 0.5
    miss_severity: float = 0.7
    weight_exponent: int = 3
    max_examples_per_image: int = 12
    history_decay: float = 0.3
    pixel_fraction: float = 0.35
    time_fraction: float = 0.08


DEFAULT_POLICY = MiningPolicy()


def find_hard_examples(sample: Sample, detections: Detections, policy: MiningPolicy = DEFAULT_POLICY) -> Tensor:
    """Find the false positives and the missed or low-scoring ground-truth boxes of one image.

    Args:
        sample: the image's ground truth.
        detections: the model's detections in that image.
        policy: the thresholds.

    Returns:
        (N, 5) rows of (x0, y0, x1, y1, sampling weight), by decreasing weight.
    """
    gt_boxes = torch.from_numpy(sample.boxes)
    boxes, scores = torch.tensor(detections.boxes).float(), torch.tensor(detections.scores)
    iou = box_iou(gt_boxes[:, None], boxes)
    crowd_intersections, _ = compute_intersection_and_union(torch.from_numpy(sample.crowds.boxes)[:, None], boxes)
    overlaps = torch.cat([iou, crowd_intersections / (boxes[:, 2:] - boxes[:, :2]).prod(dim=1)])
    false_positive_severity = scores * (overlaps < policy.max_false_positive_iou).all(dim=0)

    is_same_class = torch.from_numpy(sample.classes[:, None] == detections.classes)
    match_scores = scores * (iou >= policy.min_match_iou) * is_same_class
    best_scores = torch.from_numpy(match_scores.numpy().max(axis=1, initial=0))
    miss_severity = torch.where(best_scores < policy.min_match_score, policy.miss_severity - best_scores / 2, 0)

    severity = torch.cat([false_positive_severity, miss_severity])
    keep = severity.argsort(descending=True, stable=True)[: policy.max_examples_per_image]
    keep = keep[severity[keep] >= policy.min_severity]
    return torch.column_stack([torch.cat([boxes, gt_boxes])[keep], severity[keep] ** policy.weight_exponent])


class HardExampleMiningHook(HookBase):
    """Runs a mining pass at each fraction of the schedule in INPUT.MINING.AT.

    With the default policy, all passes together take at most a tenth of the training time.
    """

    trainer: Trainer

    def __init__(self, samples: list[Sample], policy: MiningPolicy | None = None) -> None:
        """Create the hook.

        Args:
            samples: the training set, in the order of the trainer's data loader.
            policy: replaces `DEFAULT_POLICY`.
        """
        self.samples = samples
        self.policy = policy or DEFAULT_POLICY
        self._train_start_time = 0.0
        self._mining_seconds = 0.0

    def before_train(self) -> None:
        """Start the clock for the time budget."""
        self._train_start_time = time.perf_counter()

    def before_step(self) -> None:
        """If a pass is due, run inference on part of the training set and update the trainer's hard examples."""
        trainer, cfg = self.trainer, self.trainer.cfg
        mining_iters = sorted({round(fraction * cfg.SOLVER.MAX_ITER) for fraction in cfg.INPUT.MINING.AT})
        if trainer.iter not in mining_iters or not cfg.INPUT.MOSAIC.SIZE:
            return
        trainer.log_losses()  # Synchronizes with the device, so that pending steps do not count as mining time.
        start_time = time.perf_counter()
        sample_indices = self._select_sample_indices(mining_iters.index(trainer.iter), len(mining_iters))
        local_indices = sample_indices[comm.get_rank() :: comm.get_world_size()]
        deadline = start_time + self._get_time_budget(start_time, mining_iters)
        model = trainer.get_synchronized_model()
        with inference_context(model):
            predictor = Predictor.from_model(cfg, model, self.policy.min_severity, runtime=None)
            local_results = list(self._mine_samples(predictor, local_indices, deadline))
        results = [rows for rank_results in comm.all_gather(local_results) for rows in rank_results]

        decay_factor = self.policy.history_decay if results else 1
        earlier_examples = trainer.hard_examples * torch.tensor([1, 1, 1, 1, 1, decay_factor])
        trainer.set_hard_examples(torch.cat([earlier_examples, *results]))
        seconds = time.perf_counter() - start_time
        self._mining_seconds += seconds
        logger.info(f"Mined {sum(map(len, results))} hard examples from {len(results)} images in {seconds:.1f} s")

    def _get_time_budget(self, now: float, mining_iters: list[int]) -> float:
        """Return the seconds for this pass: the remaining budget, divided equally among the remaining passes."""
        trainer = self.trainer
        if trainer.iter == trainer.start_iter:
            return 0.0
        training_seconds = now - self._train_start_time - self._mining_seconds
        iter_times = trainer.storage.histories().get("time")
        iter_seconds = iter_times.median(200) if iter_times else training_seconds / (trainer.iter - trainer.start_iter)
        projected_seconds = training_seconds + iter_seconds * (trainer.max_iter - trainer.iter)
        remaining_passes = sum(iteration >= trainer.iter for iteration in mining_iters)
        return (self.policy.time_fraction * projected_seconds - self._mining_seconds) / remaining_passes

    def _select_sample_indices(self, pass_index: int, pass_count: int) -> list[int]:
        """Return consecutive slices of one fixed permutation, so that successive passes cover different images."""
        cfg = self.trainer.cfg
        preprocessing = PreprocessingConfig.from_config(cfg)
        permutation = random.Random(0).sample(range(len(self.samples)), len(self.samples))

        def count_pixels(index: int) -> float:
            height, width = self.samples[index].height, self.samples[index].width
            return height * width * preprocessing.get_resize_factor(height, width) ** 2

        mining_images = self.policy.pixel_fraction * cfg.SOLVER.MAX_ITER * cfg.SOLVER.IMS_PER_BATCH
        pixel_budget = mining_images * cfg.INPUT.MOSAIC.SIZE**2 / pass_count
        count_within_budget = sum(total <= pixel_budget for total in accumulate(map(count_pixels, permutation)))
        count = min(cfg.INPUT.MINING.IMAGES, count_within_budget)
        return [permutation[(pass_index * count + offset) % len(permutation)] for offset in range(count)]

    def _mine_samples(self, predictor: Predictor, indices: list[int], deadline: float) -> Iterator[Tensor]:
        """Yield (N, 6) rows of (sample index, x0, y0, x1, y1, weight) for each image, until the deadline."""
        samples = takewhile(lambda _: time.perf_counter() < deadline, (self.samples[index] for index in indices))
        progress_bar = create_progress_bar("Mining", iterable=indices, disable=not comm.is_main_process())
        for detections, index in zip(predictor.predict_images(prefetch_samples(samples)), progress_bar, strict=False):
            rows = find_hard_examples(self.samples[index], detections, self.policy)
            yield torch.column_stack([torch.full((len(rows),), index), rows])
            if time.perf_counter() >= deadline:
                break
        progress_bar.close()
