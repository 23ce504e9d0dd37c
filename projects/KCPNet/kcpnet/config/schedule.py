"""Rescaling of the config keys that count iterations."""

from detectron2.config import CfgNode

from .nodes import merge_configs


def rescale_schedule(cfg: CfgNode, max_iter: int) -> CfgNode:
    """Move the warm-up, the learning rate drops and the knowledge loss weights to the same fractions of `max_iter`.

    Args:
        cfg: a complete config, which is not modified.
        max_iter: the new `SOLVER.MAX_ITER`.

    Returns:
        A partial config with `SOLVER.MAX_ITER` and the rescaled keys.
    """

    def rescale(step: float) -> int:
        return round(step * max_iter / cfg.SOLVER.MAX_ITER)

    # If two weights land on one step, the later one applies. A start below 1 is already a fraction of the schedule.
    loss_weights = {
        max(rescale(start), 1) if start >= 1 else start: weight
        for start, weight in sorted(map(tuple, cfg.MODEL.KNOWLEDGE.LOSS_WEIGHTS))
    }
    rescaled = merge_configs({"MODEL.KNOWLEDGE.LOSS_WEIGHTS": [list(pair) for pair in loss_weights.items()]})
    rescaled.SOLVER = CfgNode({"MAX_ITER": max_iter})
    rescaled.SOLVER.WARMUP_ITERS = min(rescale(cfg.SOLVER.WARMUP_ITERS), max_iter - 1)
    if cfg.SOLVER.LR_SCHEDULER_NAME != "WarmupCosineLR":
        steps = {rescale(step) for step in cfg.SOLVER.STEPS}
        rescaled.SOLVER.STEPS = tuple(sorted(step for step in steps if 0 < step < max_iter))
    return rescaled
