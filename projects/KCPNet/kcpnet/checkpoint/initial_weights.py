"""Construction of the model that a training run starts from."""

import logging
from collections.abc import Sequence

from detectron2.config import CfgNode
from torch import Tensor, nn

from ..data.class_names import get_class_key
from ..model_file import (
    ModelFile,
    build_model_checked,
    build_model_without_weights,
    load_state_dict_strict,
    remove_verifier,
)
from .detectron2_weights import load_detectron2_weights

logger = logging.getLogger(__name__)

_CLS_SCORE_LAYER = "roi_heads.box_predictor.cls_score"
_BBOX_PRED_LAYER = "roi_heads.box_predictor.bbox_pred"
_ROTATED_BOX_HEAD_PREFIX = "roi_heads.rotated_box_head."


def match_class_names(
    class_names: list[str], model_class_names: list[str], *, is_background: bool = False
) -> list[str]:
    """Return `class_names` with each class that the model knows in the model's spelling.

    Names match as in `Dataset.with_classes`: by `get_class_key`, or always if each side has one foreground class.
    """
    if len(class_names) == len(model_class_names) == 1 and not is_background:
        return list(model_class_names)
    spellings = {get_class_key(name): name for name in model_class_names}
    return [name if name in model_class_names else spellings.get(get_class_key(name), name) for name in class_names]


def list_logit_classes(class_names: list[str], cfg: CfgNode, weights: ModelFile) -> list[str | None]:
    """Return the class of each classifier output as `weights` spells it, with None for the generic background."""
    known_backgrounds = weights.cfg.MODEL.BACKGROUND_CLASSES
    backgrounds = match_class_names(cfg.MODEL.BACKGROUND_CLASSES, known_backgrounds, is_background=True)
    return [*match_class_names(class_names, weights.class_names), None, *backgrounds]


def _adapt_input_channels(
    state_dict: dict[str, Tensor], random_state_dict: dict[str, Tensor], old_count: int, new_count: int
) -> dict[str, Tensor]:
    """Spread the stem's weights evenly over `new_count` channels, which keeps its response to a grayscale image."""
    state_dict = dict(state_dict)
    for name, random_weight in random_state_dict.items():
        weight = state_dict.get(name, random_weight)
        if weight.ndim == 4 and (weight.shape[1], random_weight.shape[1]) == (old_count, new_count):
            state_dict[name] = weight.float().sum(dim=1, keepdim=True).repeat(1, new_count, 1, 1) / new_count
    return state_dict


def _remap_class_layers(
    weights: ModelFile, random_state_dict: dict[str, Tensor], class_names: list[str], cfg: CfgNode
) -> dict[str, Tensor]:
    """Return the state dict of `weights` for new classes. Known classes keep their rows, and new ones start random."""
    old_logit_classes = list_logit_classes(weights.class_names, weights.cfg, weights)
    new_logit_classes = list_logit_classes(class_names, cfg, weights)
    added_classes = [name for name in new_logit_classes if name not in old_logit_classes]
    logger.warning(
        f"The model's classes are {weights.all_class_names} and the data's are {class_names}. "
        f"New classes: {added_classes}"
    )
    layers: dict[str, tuple[Sequence[str | None], Sequence[str | None]]] = {
        _CLS_SCORE_LAYER: (old_logit_classes, new_logit_classes)
    }
    if not weights.cfg.MODEL.ROI_BOX_HEAD.CLS_AGNOSTIC_BBOX_REG:
        layers[_BBOX_PRED_LAYER] = (weights.class_names, new_logit_classes[: len(class_names)])
    state_dict = dict(weights.state)
    for layer, (old_classes, new_classes) in layers.items():
        for key in (f"{layer}.weight", f"{layer}.bias"):
            state_dict[key] = random_state_dict[key].clone()
            old_rows = weights.state[key].unflatten(0, (len(old_classes), -1))
            new_rows = state_dict[key].unflatten(0, (len(new_classes), -1))
            # Different shapes mean different architectures, which load_state_dict_strict reports.
            if old_rows.shape[1:] == new_rows.shape[1:]:
                for name in set(old_classes) & set(new_classes):
                    new_rows[new_classes.index(name)] = old_rows[old_classes.index(name)]
    return state_dict


def build_initial_model(cfg: CfgNode, weights: ModelFile | None, class_names: list[str]) -> nn.Module:
    """Build a model and initialize it for training.

    Args:
        cfg: the complete config.
        weights: the model to fine-tune. If None, the backbone starts from timm's weights, and a Detectron2 weights
            file in `MODEL.WEIGHTS` is loaded on top.
        class_names: the foreground classes of the training data, which may differ from those of `weights`.
    """
    if weights is None:
        model = build_model_checked(cfg)
        if cfg.MODEL.WEIGHTS:
            load_detectron2_weights(model, cfg.MODEL.WEIGHTS)
        return model
    model = build_model_without_weights(cfg)
    state_dict, random_state_dict = weights.state, model.state_dict()
    if list_logit_classes(weights.class_names, weights.cfg, weights) != list_logit_classes(class_names, cfg, weights):
        state_dict = _remap_class_layers(weights, random_state_dict, class_names, cfg)
    old_channel_count, channel_count = len(weights.cfg.MODEL.PIXEL_MEAN), len(cfg.MODEL.PIXEL_MEAN)
    if old_channel_count != channel_count:
        state_dict = _adapt_input_channels(
            remove_verifier(state_dict), random_state_dict, old_channel_count, channel_count
        )
    if match_class_names(class_names, weights.class_names) != weights.class_names:
        state_dict = remove_verifier(state_dict)  # It has one output per class, so a new one is trained.
    if cfg.MODEL.HULL.ENABLED != weights.cfg.MODEL.HULL.ENABLED:
        # No other module depends on the rotated box head, so fine-tuning can add or remove it.
        prefix = _ROTATED_BOX_HEAD_PREFIX
        state_dict = {name: tensor for name, tensor in state_dict.items() if not name.startswith(prefix)}
        state_dict |= {name: tensor for name, tensor in random_state_dict.items() if name.startswith(prefix)}
    load_state_dict_strict(model, state_dict, "the initial model")
    return model
