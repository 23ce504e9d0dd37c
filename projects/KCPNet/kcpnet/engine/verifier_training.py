"""Training of the crop verifier, which follows the last step of the detector."""

import copy
import logging
import math
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from detectron2.engine import HookBase
from detectron2.utils import comm
from torch import Tensor, nn
from torch.nn import functional as F

from ..modeling.roi_heads import CropVerifier
from .muon import Muon
from .trainer import Trainer
from .verifier_candidates import Candidates, cat_candidates, crop_candidates, gather_candidates, iter_candidate_batches

logger = logging.getLogger(__name__)

# The detector's schedule in images, below which a verifier is not trained, or an existing one is not fine-tuned.
_MIN_IMAGES_FOR_TRAINING = 2000
_MIN_IMAGES_FOR_FINE_TUNING = 100
# The required numbers of positives and of negatives. With fewer, a new network memorizes them.
_MIN_CANDIDATES_FOR_TRAINING = 200
_MIN_CANDIDATES_FOR_CORRECTION = 5
# On a GPU, kernel launches determine the time of a step, so a longer schedule gets larger batches.
_MAX_STEPS = 1500
_BATCH_SIZE_RANGE = (32, 1024)
_LEARNING_RATE = 0.004
_CORRECTION_LEARNING_RATE = 0.0003
_WARMUP_FRACTION = 0.05
_WEIGHT_DECAY = 0.1
_LABEL_SMOOTHING = 0.01  # Bounds the logits at about ±4.6.
_INTENSITY_JITTER = 0.15  # The standard deviation of the log gain, and of the offset in normalized units.
_INFERENCE_BATCH_SIZE = 1024


class VerifierSchedule(NamedTuple):
    """The optimization settings of the verifier."""

    step_count: int
    batch_size: int
    learning_rate: float = _LEARNING_RATE

    @classmethod
    def from_crop_count(cls, crop_count: int) -> "VerifierSchedule":
        """Divide `crop_count` training crops into batches."""
        min_size, max_size = _BATCH_SIZE_RANGE
        batch_size = min(max(math.ceil(crop_count / _MAX_STEPS), min_size), max_size)
        return cls(min(math.ceil(crop_count / batch_size), _MAX_STEPS), batch_size)


def _sample_batches(candidates: Candidates, schedule: VerifierSchedule) -> Tensor:
    """Draw (steps, batch size) indices: half are positives, and half negatives by the square root of their score."""
    is_positive = candidates.is_positive.cpu()
    negative_weights = candidates.scores.cpu().sqrt() * ~is_positive
    weights = is_positive / is_positive.sum() + negative_weights / negative_weights.sum()
    indices = torch.multinomial(weights, schedule.step_count * schedule.batch_size, replacement=True)
    return indices.view(schedule.step_count, schedule.batch_size).to(candidates.crops.device)


def _augment_crops(crops: Tensor, step: int) -> Tensor:
    """Apply one of the eight symmetries of a square to the batch, and a random gain and offset to each crop."""
    crops = crops.flip([axis for axis, bit in ((2, 1), (3, 2)) if step & bit]).float()
    if step & 4:
        crops = crops.transpose(2, 3)
    log_gains, offsets = _INTENSITY_JITTER * torch.randn((2, len(crops), 1, 1, 1), device=crops.device)
    crops[:, :-1].mul_(log_gains.exp()).add_(offsets)
    return crops.contiguous(memory_format=torch.channels_last)


def fit_network(
    network: nn.Module, candidates: Candidates, schedule: VerifierSchedule, extra_inputs: Sequence[Tensor] = ()
) -> float:
    """Train a `VerifierNetwork` in float32, with no synchronization between the steps.

    Args:
        network: modified in place. In evaluation mode, it keeps its BatchNorm statistics.
        candidates: at least one positive and one negative, on the device of `network`.
        schedule: the optimization settings. The learning rate has a linear warm-up and a linear decay.
        extra_inputs: further arguments of `network`, with one row per candidate.

    Returns:
        The mean loss of the last tenth of the steps.
    """
    parameters = list(network.requires_grad_(True).parameters())
    optimizer = Muon([{"params": parameters}], schedule.learning_rate, _WEIGHT_DECAY, torch.float32)
    targets = _LABEL_SMOOTHING + (1 - 2 * _LABEL_SMOOTHING) * candidates.targets
    losses = []
    for step, indices in enumerate(_sample_batches(candidates, schedule)):
        progress = (step + 0.5) / schedule.step_count
        for group in optimizer.param_groups:
            group["lr"] = schedule.learning_rate * min(progress / _WARMUP_FRACTION, 1 - progress)
        logits = network(_augment_crops(candidates.crops[indices], step), *(rows[indices] for rows in extra_inputs))
        class_logits = logits.gather(1, candidates.classes[indices, None])[:, 0]
        loss = F.binary_cross_entropy_with_logits(class_logits, targets[indices])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return torch.stack(losses[-math.ceil(len(losses) / 10) :]).mean().item()


@torch.no_grad()
def _distill_targets(network: nn.Module, candidates: Candidates) -> Candidates:
    """Replace each target with the probability that `network` predicts, unless the label contradicts it."""
    logits = torch.cat([network(crops.float()) for crops in candidates.crops.split(_INFERENCE_BATCH_SIZE)])
    probabilities = logits.gather(1, candidates.classes[:, None])[:, 0].sigmoid()
    is_consistent = (probabilities > 0.5) == candidates.is_positive
    return candidates._replace(targets=probabilities.where(is_consistent, candidates.targets))


def _collect_candidates(trainer: Trainer, image_count: int) -> Candidates:
    """Return the candidates that all processes find in `image_count` augmented images."""
    start_time = time.perf_counter()
    model, image_cache = trainer.get_synchronized_model(), trainer.loader.image_cache
    batches = iter_candidate_batches(trainer.cfg, model, image_cache, image_count, trainer.get_hard_examples())
    candidates = gather_candidates(cat_candidates(map(crop_candidates, batches)))
    logger.info(
        f"Found {candidates.is_positive.sum()} positive and {(~candidates.is_positive).sum()} negative candidates for "
        f"the verifier in {image_count} images in {time.perf_counter() - start_time:.1f} s"
    )
    return candidates


def _fit_verifier(verifier: CropVerifier, candidates: Candidates, crop_count: int, *, is_correction: bool) -> None:
    """Train `verifier` in place on `crop_count` crops. See `train_verifier` for `is_correction`."""
    start_time = time.perf_counter()
    schedule = VerifierSchedule.from_crop_count(crop_count)
    verifier.train(not is_correction)
    if is_correction:
        candidates = _distill_targets(verifier.network, candidates)
        schedule = schedule._replace(learning_rate=_CORRECTION_LEARNING_RATE)
    loss = fit_network(verifier.network, candidates, schedule)
    verifier.trained_steps += schedule.step_count
    logger.info(
        f"Trained the verifier for {schedule.step_count} steps of {schedule.batch_size} crops in "
        f"{time.perf_counter() - start_time:.1f} s, to a loss of {loss:.3f}"
    )


def train_verifier(trainer: Trainer) -> None:
    """Train the verifier of a trainer's final model, if it has one. Every process must call this.

    With SOLVER.FINE_TUNING.FREEZE_BN_STATISTICS, an existing verifier is only corrected: it keeps its statistics,
    learns slowly, and keeps its outputs wherever the labels agree with them. A run that is too short leaves the
    verifier unchanged. With too few candidates a correction does so too, and any other run deactivates it.
    """
    solver_cfg = trainer.cfg.SOLVER
    models: list[Any] = [trainer.final_model, trainer.raw_model]
    verifier = copy.deepcopy(getattr(models[0].roi_heads, "verifier", None))
    if verifier is None:
        return
    is_trained = bool(verifier.trained_steps)
    image_count = solver_cfg.MAX_ITER * solver_cfg.IMS_PER_BATCH
    min_image_count = _MIN_IMAGES_FOR_FINE_TUNING if is_trained else _MIN_IMAGES_FOR_TRAINING
    if image_count < min_image_count:
        outcome = "is not fine-tuned" if is_trained else "is not trained and changes no score"
        logger.info(f"The verifier {outcome}: SOLVER.MAX_ITER × SOLVER.IMS_PER_BATCH is below {min_image_count}")
        return

    candidates = _collect_candidates(trainer, min(image_count, solver_cfg.VERIFIER.MAX_IMAGES))
    is_correction = is_trained and solver_cfg.FINE_TUNING.FREEZE_BN_STATISTICS
    min_count = _MIN_CANDIDATES_FOR_CORRECTION if is_correction else _MIN_CANDIDATES_FOR_TRAINING
    if min(int(candidates.is_positive.sum()), int((~candidates.is_positive).sum())) >= min_count:
        crop_count = solver_cfg.VERIFIER.CROPS_PER_IMAGE * image_count
        _fit_verifier(verifier, candidates, crop_count, is_correction=is_correction)
    else:
        outcome = "is not fine-tuned" if is_correction else "is not trained and changes no score"
        logger.warning(f"The verifier {outcome}: it needs {min_count} positive and {min_count} negative candidates")
        if not is_correction:
            verifier.trained_steps.zero_()  # It would reject the objects that only the new data has.
    # Every process has trained on all candidates, and takes the weights of the first one.
    state_dict = comm.all_gather({name: tensor.cpu() for name, tensor in verifier.state_dict().items()})[0]
    for model in models:
        model.roi_heads.verifier.load_state_dict(state_dict)


class VerifierHook(HookBase):
    """Trains the verifier after the last iteration. It precedes `CheckpointHook`, so the final checkpoint has it."""

    trainer: Trainer

    def after_step(self) -> None:
        """Train the verifier if this was the last iteration."""
        if self.trainer.iter + 1 == self.trainer.max_iter:
            train_verifier(self.trainer)
