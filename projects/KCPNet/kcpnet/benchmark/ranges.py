"""Named ranges around the parts of a training step, for `torch.profiler` and NVTX.

They are installed on one trainer for the duration of a benchmark, so that training and export run without them.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from operator import attrgetter
from typing import Any
from unittest.mock import patch

import torch

from ..engine import Trainer

STEP_RANGE = "training step"
# Maps the name of each range to the methods that it covers, as attribute paths from the trainer. A model may lack some.
# All ranges are directly inside STEP_RANGE, except that "backbone" contains "BFF-Net".
RANGE_METHODS = {
    STEP_RANGE: ["run_step"],
    "data": ["_get_next_batch"],
    "backbone": ["raw_model.backbone.forward"],
    "BFF-Net": [f"raw_model.backbone.{name}.forward" for name in ("fusion", "expansion", "fine_path")],
    "CA-Net": ["raw_model.attention.forward"],
    "RPN": ["raw_model.proposal_generator.forward"],
    "RoI sampling": ["raw_model.roi_heads.label_and_sample_proposals"],
    "RoI pooling": ["raw_model.roi_heads.pooler.forward"],
    "box head": ["raw_model.roi_heads.box_head.forward"],
    "knowledge head": ["raw_model.roi_heads.knowledge_head.forward"],
    "hull head": [f"raw_model.roi_heads.rotated_box_head.{name}" for name in ("forward", "compute_loss")],
    "output layers": [f"raw_model.roi_heads.box_predictor.{name}" for name in ("forward", "losses")],
    "native kernels": [
        f"raw_model.roi_heads.kernel_targets.{name}" for name in ("compute_features", "fill_rotated_boxes")
    ],
    "teacher": ["step.teacher.compute_losses"],
    "backward": ["step.run_backward"],
    "optimizer": ["step.update_parameters"],
    "EMA": ["ema.update"],
}


def _wrap_in_range(name: str, function: Callable[..., Any], use_nvtx: bool) -> Callable[..., Any]:
    def call_in_range(*args: Any, **kwargs: Any) -> Any:
        with torch.profiler.record_function(name), torch.cuda.nvtx.range(name) if use_nvtx else nullcontext():
            return function(*args, **kwargs)

    return call_in_range


@contextmanager
def annotate_ranges(trainer: Trainer) -> Iterator[None]:
    """Wrap the methods in `RANGE_METHODS` in named ranges, and restore them on exit."""
    use_nvtx = trainer.step.device.type == "cuda"
    with ExitStack() as stack:
        for name, paths in RANGE_METHODS.items():
            for path in paths:
                owner_path, _, method_name = path.rpartition(".")
                with suppress(AttributeError):
                    owner = attrgetter(owner_path)(trainer) if owner_path else trainer
                    wrapper = _wrap_in_range(name, getattr(owner, method_name), use_nvtx)
                    stack.enter_context(patch.object(owner, method_name, wrapper))
        yield
