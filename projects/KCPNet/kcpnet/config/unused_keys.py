"""Detection of config keys that would have no effect on a run, so that they are rejected instead of ignored."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from detectron2.config import CfgNode

from ..errors import ConfigError
from .nodes import flatten_config, get_value
from .validation import matches_any

_NO_MASKS_REASON = "only axis-aligned and rotated boxes are trained"
_NO_PROPOSALS_REASON = "proposals come from the model"
_CROP_REASON = "training crops by INPUT.MOSAIC.SIZE, and only Detectron2's DefaultTrainer reads INPUT.CROP"
_TTA_REASON = "evaluation runs the same inference as `kcpnet detect`; use Detectron2's GeneralizedRCNNWithTTA"
_PRECISE_BN_REASON = (
    "SOLVER.AVERAGE_DECAY averages the BN statistics with the weights, and only Detectron2's DefaultTrainer "
    "recomputes them"
)
_SAMPLER_REASON = (
    "images are sampled by DATASETS.SHARES and INPUT.MOSAIC, and only Detectron2's DefaultTrainer has other samplers"
)

# Detectron2 features that `kcpnet train` and `kcpnet eval` lack: each key's only supported value, and the reason.
UNSUPPORTED_KEYS: dict[str, tuple[object, str]] = {
    "VERSION": (2, "only configs of version 2 are supported"),
    "MODEL.LOAD_PROPOSALS": (False, _NO_PROPOSALS_REASON),
    "MODEL.MASK_ON": (False, _NO_MASKS_REASON),
    "MODEL.KEYPOINT_ON": (False, _NO_MASKS_REASON),
    "INPUT.CROP.ENABLED": (False, _CROP_REASON),
    "DATALOADER.SAMPLER_TRAIN": ("TrainingSampler", _SAMPLER_REASON),
    "TEST.AUG.ENABLED": (False, _TTA_REASON),
    "TEST.PRECISE_BN.ENABLED": (False, _PRECISE_BN_REASON),
    "TEST.EXPECTED_RESULTS": ([], "the metrics are written to eval/SPLIT/metrics.json and not compared"),
}
_UNSUPPORTED_COMPONENTS = {
    "MODEL.META_ARCHITECTURE": ("RetinaNet", "PanopticFPN", "SemanticSegmentor", "ProposalNetwork"),
    "MODEL.PROPOSAL_GENERATOR.NAME": ("RRPN", "PrecomputedProposals"),
    "MODEL.ANCHOR_GENERATOR.NAME": ("RotatedAnchorGenerator",),
    "MODEL.ROI_HEADS.NAME": ("RROIHeads",),
}
# Keys that no run reads, and the reason. Like all patterns here, these are whitespace-separated globs.
_ALWAYS_UNUSED_PATTERNS = {
    "DATASETS.PROPOSAL_FILES_* DATASETS.PRECOMPUTED_*": _NO_PROPOSALS_REASON,
    "*.ROI_MASK_HEAD.* *.ROI_KEYPOINT_HEAD.* *.SEM_SEG_HEAD.* *.PANOPTIC_FPN.*": _NO_MASKS_REASON,
    "INPUT.MASK_FORMAT TEST.KEYPOINT_OKS_SIGMAS *.TRAIN_ON_PRED_BOXES": _NO_MASKS_REASON,
    "MODEL.RETINANET.* *.ANCHOR_GENERATOR.ANGLES": "the model is an R-CNN with axis-aligned anchors",
    "INPUT.CROP.*": _CROP_REASON,
    "TEST.AUG.*": _TTA_REASON,
    "TEST.PRECISE_BN.*": _PRECISE_BN_REASON,
    "DATALOADER.REPEAT_* DATALOADER.ASPECT_RATIO_GROUPING": _SAMPLER_REASON,
    "TEST.DETECTIONS_PER_IMAGE": "only Detectron2's own tools limit the number of detections",
    "FLOAT32_PRECISION": "SOLVER.AMP sets the precision",
    "GLOBAL.HACK": "nothing reads it",
}
# For these keys, False, 0 or [] disables a feature. Such a value is always accepted, because it is honored.
_FEATURE_FLAG_PATTERNS = """
    *.ENABLED *.ASPECT_RATIO_GROUPING *.PRETRAINED *.FREEZE_AT *.NESTEROV SOLVER.STEPS *.MINING.AT *.PROPOSAL_FILES_*
    *.TRAIN_ON_PRED_BOXES *.USE_* *_PROB *.MOSAIC.SIZE *.ROTATE_90 *.SENSOR_JITTER *.AVERAGE_DECAY *.CUDA_GRAPH"""
# Keys that KCPNet's data loader and trainer read, and Detectron2's do not.
_KCPNET_TRAINER_PATTERNS = """
    INPUT.MOSAIC.* INPUT.MINING.* INPUT.*_PROB INPUT.*_JITTER INPUT.ROTATE_90 INPUT.GEOMETRIC_AUG_END_FRACTION
    DATASETS.FORMATS DATASETS.BACKGROUND_DIR DATASETS.SHIP_FREE DATASETS.SHARES SOLVER.PRETRAINED_LR_FACTOR
    SOLVER.AVERAGE_DECAY SOLVER.CUDA_GRAPH SOLVER.AMP.DTYPE SOLVER.TEACHER.* SOLVER.FINE_TUNING.*
    SOLVER.VERIFIER.* DATASETS.CLASS_ORDER"""

# Only Detectron2's RPN reads these. Configs of release 0.2.0 set them for DenseRPN too, and scripts increase them so
# that no ship is dropped, so there they get a warning and not an error.
PROPOSAL_LIMIT_KEYS = ("MODEL.RPN.PRE_NMS_TOPK_TEST", "MODEL.RPN.POST_NMS_TOPK_TEST")

_TIMM_BACKBONES = {"build_timm_backbone", "build_timm_fpn_backbone"}
_RESNET_BACKBONES = {"build_resnet_backbone", "build_resnet_fpn_backbone", "build_retinanet_resnet_fpn_backbone"}
_KCPNET_BACKBONES = {*_TIMM_BACKBONES, "build_bff_backbone", "ZFNet"}
_DETECTRON2_ROI_HEADS = ("StandardROIHeads", "CascadeROIHeads", "Res5ROIHeads")


class _Unused(NamedTuple):
    """A group of keys that has no effect under the current config."""

    patterns: str
    reason: str
    # A user who sets this key along with the group disables the component on purpose, as in an ablation.
    disabling_key: str = ""


def _iter_unused_backbone_keys(cfg: CfgNode) -> Iterator[_Unused]:
    model = cfg.MODEL
    has_bff = model.BACKBONE.NAME == "build_bff_backbone"
    backbones = {model.BACKBONE.NAME, model.BFF.BOTTOM_UP} if has_bff else {model.BACKBONE.NAME}
    reason = f"the backbone is {' on '.join(sorted(backbones))}"
    if backbones <= _KCPNET_BACKBONES and model.ROI_HEADS.NAME != "Res5ROIHeads":
        yield _Unused("MODEL.RESNETS.*", f"{reason}; see MODEL.TIMM.NAME")
    if "ZFNet" in backbones:
        yield _Unused("MODEL.BACKBONE.FREEZE_AT", reason)
    if backbones <= _KCPNET_BACKBONES | _RESNET_BACKBONES:  # A third-party backbone may read any key.
        if not any("fpn" in name for name in backbones):
            yield _Unused("MODEL.FPN.*", reason)
        if not has_bff:
            yield _Unused("MODEL.BFF.*", reason, "MODEL.BACKBONE.NAME")
        if not backbones & _TIMM_BACKBONES:
            yield _Unused("SOLVER.PRETRAINED_LR_FACTOR", reason)
            if model.ROI_BOX_HEAD.NAME != "TimmRes5Head":
                yield _Unused("MODEL.TIMM.*", reason)
    if model.BFF.EXPANSION == "none":
        yield _Unused("MODEL.BFF.DILATIONS MODEL.BFF.WIDTHS", "MODEL.BFF.EXPANSION is none", "MODEL.BFF.EXPANSION")
    if not model.TIMM.PRETRAINED:
        yield _Unused("MODEL.TIMM.WEIGHTS", "MODEL.TIMM.PRETRAINED is False")
    if not any(model.RESNETS.DEFORM_ON_PER_STAGE):
        yield _Unused("*.DEFORM_MODULATED *.DEFORM_NUM_GROUPS", "no stage is deformable")


def _iter_unused_head_keys(cfg: CfgNode) -> Iterator[_Unused]:
    model, box_head = cfg.MODEL, cfg.MODEL.ROI_BOX_HEAD
    if model.PROPOSAL_GENERATOR.NAME == "DenseRPN":
        yield _Unused(
            """*.RPN.IOU_* *.RPN.BATCH_SIZE_PER_IMAGE *.RPN.POSITIVE_FRACTION *.RPN.BOUNDARY_THRESH
            *.RPN.BBOX_REG_LOSS_TYPE *.RPN.SMOOTH_L1_BETA""",
            "DenseRPN assigns every anchor by distance and uses the GIoU loss",
        )
        yield _Unused("*_NMS_TOPK_TEST", "DenseRPN keeps every proposal that reaches MODEL.RPN.LEAST_OBJECTNESS")
    elif model.PROPOSAL_GENERATOR.NAME in ("RPN", "StaticRPN"):
        yield _Unused("*.LEAST_OBJECTNESS", "only DenseRPN reads it")
    for section in ("RPN", "ROI_BOX_HEAD"):
        if (loss_type := model[section].BBOX_REG_LOSS_TYPE) != "smooth_l1":
            yield _Unused(f"MODEL.{section}.SMOOTH_L1_BETA", f"the loss is {loss_type}")

    roi_heads = model.ROI_HEADS.NAME
    reason = f"the RoI heads are {roi_heads}"
    if roi_heads == "CascadeROIHeads":
        yield _Unused("*_BOX_HEAD.BBOX_REG_WEIGHTS", "the cascade uses MODEL.ROI_BOX_CASCADE_HEAD.BBOX_REG_WEIGHTS")
    elif roi_heads in ("KnowledgeROIHeads", *_DETECTRON2_ROI_HEADS):
        yield _Unused("*.ROI_BOX_CASCADE_HEAD.*", reason)
    if roi_heads in _DETECTRON2_ROI_HEADS:
        yield _Unused("MODEL.KNOWLEDGE.* MODEL.QUALITY.* MODEL.HULL.* MODEL.CROPS.* *.VERIFIER*", reason)
    if not model.KNOWLEDGE.REGRESS:
        yield _Unused(
            "*.KNOWLEDGE.NUM_CONV *.KNOWLEDGE.CONV_DIM *.KNOWLEDGE.LEVELS *.DETACH_AFTER *.LOSS_WEIGHTS",
            "MODEL.KNOWLEDGE.REGRESS is False",
            "MODEL.KNOWLEDGE.REGRESS",
        )
    if roi_heads == "KnowledgeROIHeads":
        yield _Unused("*.USE_SIGMOID_CE *.USE_FED_LOSS *.FED_LOSS_*", reason)
        if model.QUALITY.ENABLED:
            yield _Unused(
                "*_BOX_HEAD.BBOX_REG_LOSS_TYPE *_BOX_HEAD.SMOOTH_L1_BETA",
                "with MODEL.QUALITY.ENABLED, the box loss is GIoU plus MODEL.QUALITY.L1_WEIGHT times L1",
            )

    conv_patterns = "*_BOX_HEAD.CONV_DIM *_BOX_HEAD.NORM"
    layer_patterns = f"{conv_patterns} *_BOX_HEAD.NUM_* *_BOX_HEAD.FC_DIM"
    if roi_heads == "Res5ROIHeads":
        yield _Unused(f"{layer_patterns} *_BOX_HEAD.NAME", reason)
    if box_head.NAME == "TimmRes5Head":
        yield _Unused(layer_patterns, "the box head is TimmRes5Head")
    if box_head.NAME == "FastRCNNConvFCHead" and not box_head.NUM_CONV:
        yield _Unused(conv_patterns, "MODEL.ROI_BOX_HEAD.NUM_CONV is 0")
    if box_head.NAME == "FastRCNNConvFCHead" and not box_head.NUM_FC:
        yield _Unused("*_BOX_HEAD.FC_DIM", "MODEL.ROI_BOX_HEAD.NUM_FC is 0")
    if box_head.POOLER_TYPE == "ROIPool":
        yield _Unused("*_BOX_HEAD.POOLER_SAMPLING_RATIO", "the pooler is ROIPool")
    if model.META_ARCHITECTURE == "GeneralizedRCNN":
        yield _Unused("MODEL.ATTENTION.*", "GeneralizedRCNN has no attention; use MODEL.META_ARCHITECTURE KCPNet")


def _iter_unused_training_keys(cfg: CfgNode) -> Iterator[_Unused]:
    solver = cfg.SOLVER
    if solver.OPTIMIZER != "SGD":
        yield _Unused("SOLVER.MOMENTUM SOLVER.NESTEROV", f"SOLVER.OPTIMIZER is {solver.OPTIMIZER}")
    patterns_by_scheduler = {
        "WarmupCosineLR": "SOLVER.STEPS SOLVER.GAMMA SOLVER.NUM_DECAYS",
        "WarmupStepWithFixedGammaLR": "SOLVER.STEPS SOLVER.BASE_LR_END",
        "WarmupMultiStepLR": "SOLVER.BASE_LR_END SOLVER.NUM_DECAYS",
    }
    scheduler = solver.LR_SCHEDULER_NAME
    yield _Unused(patterns_by_scheduler.get(scheduler, ""), f"the learning rate scheduler is {scheduler}")
    if max(solver.STEPS, default=0) >= solver.MAX_ITER:
        yield _Unused("SOLVER.STEPS", "each step must be below SOLVER.MAX_ITER")
    if max(start for start, _ in cfg.MODEL.KNOWLEDGE.LOSS_WEIGHTS) >= solver.MAX_ITER:
        yield _Unused("MODEL.KNOWLEDGE.LOSS_WEIGHTS", "each start must be below SOLVER.MAX_ITER")
    if not solver.WARMUP_ITERS:
        yield _Unused("SOLVER.WARMUP_FACTOR SOLVER.WARMUP_METHOD", "SOLVER.WARMUP_ITERS is 0")
    if solver.CLIP_GRADIENTS.CLIP_TYPE == "value":
        yield _Unused("*.NORM_TYPE", "gradients are clipped by value")
    if not solver.TEACHER.WEIGHTS:
        yield _Unused("SOLVER.TEACHER.*_WEIGHT", "SOLVER.TEACHER.WEIGHTS is empty", "SOLVER.TEACHER.WEIGHTS")
    if not cfg.MODEL.VERIFIER.ENABLED:
        yield _Unused("SOLVER.VERIFIER.*", "MODEL.VERIFIER.ENABLED is False", "MODEL.VERIFIER.ENABLED")
    if not any(cfg.INPUT.MIN_SIZE_TRAIN):
        reason = "without INPUT.MIN_SIZE_TRAIN, images are not resized"
        yield _Unused("INPUT.MAX_SIZE_TRAIN INPUT.MIN_SIZE_TRAIN_SAMPLING", reason)
    if not cfg.INPUT.MIN_SIZE_TEST:
        yield _Unused("INPUT.MAX_SIZE_TEST", "without INPUT.MIN_SIZE_TEST, images are not resized")
    if not cfg.INPUT.MOSAIC.SIZE:
        patterns = "INPUT.MOSAIC.TILES INPUT.MOSAIC.*_FRACTION INPUT.MINING.* INPUT.TURN_PROB"
        yield _Unused(patterns, "INPUT.MOSAIC.SIZE is 0", "INPUT.MOSAIC.SIZE")
    if not cfg.INPUT.MINING.AT:
        yield _Unused("INPUT.MINING.*", "INPUT.MINING.AT is empty", "INPUT.MINING.AT")
    if {0, 1} & set(cfg.INPUT.MINING.AT):
        yield _Unused("INPUT.MINING.AT", "each fraction must be above 0 and below 1")


def _iter_disabled_sections(cfg: CfgNode, prefix: str = "") -> Iterator[_Unused]:
    for key, value in flatten_config(cfg).items():
        if key.startswith(prefix) and key.endswith(".ENABLED") and not value:
            yield _Unused(key.replace("ENABLED", "*"), f"{key} is False", key)


def _match_user_keys(groups: Iterable[_Unused], user_cfg: CfgNode) -> dict[str, str]:
    """Map each key of `user_cfg` to the reason of the first group that contains it."""
    user_values = flatten_config(user_cfg)
    groups = [group for group in groups if group.disabling_key not in user_values]
    reasons = {}
    for key, value in user_values.items():
        is_disabled_flag = not value and matches_any(key, _FEATURE_FLAG_PATTERNS)
        reason = next((group.reason for group in groups if matches_any(key, group.patterns)), None)
        if reason and not is_disabled_flag:
            reasons[key] = reason
    return reasons


def find_unused_keys(cfg: CfgNode, user_cfg: CfgNode) -> dict[str, str]:
    """Find the keys that would have no effect on `kcpnet train`.

    Args:
        cfg: the complete config of the run.
        user_cfg: the partial config that the user wrote.

    Returns:
        The reason for each unused key of `user_cfg`, by dotted key.
    """
    groups = [
        *(_Unused(patterns, reason) for patterns, reason in _ALWAYS_UNUSED_PATTERNS.items()),
        *_iter_unused_backbone_keys(cfg),
        *_iter_unused_head_keys(cfg),
        *_iter_unused_training_keys(cfg),
        *_iter_disabled_sections(cfg),
    ]
    return _match_user_keys(groups, user_cfg)


def find_keys_unused_by_detectron2(cfg: CfgNode, user_cfg: CfgNode) -> dict[str, str]:
    """Like `find_unused_keys`, but for Detectron2's `DefaultTrainer` and `DefaultPredictor`."""
    patterns = _KCPNET_TRAINER_PATTERNS + ("" if cfg.SOLVER.OPTIMIZER == "SGD" else " SOLVER.OPTIMIZER")
    groups = [
        _Unused(patterns, "only `kcpnet train` reads it"),
        *_iter_unused_backbone_keys(cfg),
        *_iter_unused_head_keys(cfg),
        *_iter_disabled_sections(cfg, "MODEL."),
    ]
    return _match_user_keys(groups, user_cfg)


def format_unused_key_errors(reasons: dict[str, str]) -> list[str]:
    """Return one error message per entry in the result of `find_unused_keys`."""
    return [f"{key} would have no effect: {reason}" for key, reason in reasons.items()]


def check_supported(cfg: CfgNode) -> None:
    """Raise `ConfigError` if the complete config `cfg` enables a feature that KCPNet's commands lack."""
    for key, (supported_value, reason) in UNSUPPORTED_KEYS.items():
        if get_value(cfg, key) != supported_value:
            raise ConfigError(f"{key} must be {supported_value!r}: {reason}")
    for key, names in _UNSUPPORTED_COMPONENTS.items():
        if (name := get_value(cfg, key)) in names:
            raise ConfigError(f"{key} cannot be {name}: the model must be an R-CNN with axis-aligned boxes")
