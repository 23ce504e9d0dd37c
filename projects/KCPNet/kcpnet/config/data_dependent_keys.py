"""The config keys that are derived from the training data, and therefore belong to trained weights."""

from detectron2.config import CfgNode

from .nodes import get_value, merge_configs

_DATA_DEPENDENT_KEYS = (
    "INPUT.BANDS",
    "INPUT.TONES",
    "INPUT.GSD",
    "INPUT.LONGEST_BOX",
    "INPUT.FORMAT",
    "INPUT.SCALE",
    "INPUT.MOSAIC.TILES",
    "MODEL.BACKGROUND_CLASSES",
    "MODEL.PIXEL_MEAN",
    "MODEL.PIXEL_STD",
    "MODEL.ANCHOR_GENERATOR.SIZES",
    "MODEL.TIMM.BN_ACTIVATIONS",
)


def inherit_data_dependent_keys(partial_cfg: CfgNode, weights_cfg: CfgNode) -> CfgNode:
    """Return `partial_cfg` with each data-dependent key that it omits or leaves empty taken from `weights_cfg`."""
    inherited = {key: get_value(weights_cfg, key) for key in _DATA_DEPENDENT_KEYS if not get_value(partial_cfg, key)}
    return merge_configs(partial_cfg, inherited)
