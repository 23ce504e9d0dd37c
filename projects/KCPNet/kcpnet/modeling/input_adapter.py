"""Adapts the inputs of Detectron2's data loaders and `DefaultPredictor` to KCPNet's components."""

import copy
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.structures import Boxes, Instances, PolygonMasks, RotatedBoxes

from ..data.formats.shapes import is_axis_aligned
from ..errors import ConfigError
from ..imagery.preparation import PreprocessingConfig, preprocess_image
from ..imagery.resampling import exact_zoom
from ..structures.rotated_boxes import fit_rotated_box, make_unknown_rotated_boxes

Record = dict[str, Any]  # One element of Detectron2's `batched_inputs`.


def check_data_dependent_keys(cfg: CfgNode) -> None:
    """Raise `ConfigError` if a key that is computed from the training data is still unset."""
    values = {
        "INPUT.FORMAT": cfg.INPUT.FORMAT,
        "MODEL.PIXEL_MEAN": cfg.MODEL.PIXEL_MEAN,
        "MODEL.PIXEL_STD": cfg.MODEL.PIXEL_STD,
        "MODEL.ANCHOR_GENERATOR.SIZES": cfg.MODEL.ANCHOR_GENERATOR.SIZES,
    }
    if unset_keys := [key for key, value in values.items() if not value]:
        raise ConfigError(
            f"this config computes {', '.join(unset_keys)} from the training data. Call "
            "kcpnet.model_zoo.fit_to_data(cfg) first, or use the config of a trained model, such as "
            "kcpnet.model_zoo.get_config('infrared')."
        )


class InputAdapter:
    """Applies INPUT.MODEL_FORMAT, INPUT.SCALE and INPUT.DEFOG, which Detectron2's data loaders ignore.

    Attributes:
        scale_factor: the size of the preprocessed image relative to the input.
    """

    def __init__(self, cfg: CfgNode) -> None:
        if cfg.INPUT.FORMAT not in ("RGB", "BGR"):
            raise ConfigError(f"INPUT.MODEL_FORMAT needs an INPUT.FORMAT of RGB or BGR, not {cfg.INPUT.FORMAT!r}")
        self.is_bgr = cfg.INPUT.FORMAT == "BGR"
        # Detectron2 applies INPUT.MIN_SIZE_TEST itself.
        self.preprocessing = replace(
            PreprocessingConfig.from_config(cfg), image_format=cfg.INPUT.MODEL_FORMAT, min_size=0
        )
        self.scale_factor = float(exact_zoom(cfg.INPUT.SCALE))

    def __call__(self, record: Record) -> Record:
        """Return a copy of `record` with its (3, H, W) image preprocessed and its ground truth rescaled to match."""
        image = record["image"].permute(1, 2, 0).float().round().clamp(0, 255).byte().cpu().numpy()
        rgb = np.ascontiguousarray(image[..., ::-1] if self.is_bgr else image)
        pixels, _ = preprocess_image(self.preprocessing, rgb)
        adapted = record | {"image": torch.from_numpy(pixels.copy()).permute(2, 0, 1)}
        if "instances" in record:
            fields = copy.deepcopy(record["instances"].get_fields())
            for name in fields.keys() & {"gt_boxes", "gt_rotated_boxes"}:
                fields[name].scale(self.scale_factor, self.scale_factor)
            adapted["instances"] = Instances(pixels.shape[:2], **fields)
        return adapted


def add_rotated_boxes_from_masks(record: Record) -> Record:
    """Replace a record's polygon `gt_masks` with the `gt_rotated_boxes` that enclose them.

    With MODEL.MASK_ON, Detectron2's `DatasetMapper` flips and resizes polygons, so they can carry rotated boxes
    through its augmentations. An axis-aligned rectangle has no orientation and yields a row of NaN.

    Args:
        record: a training input with "instances". It is not modified.

    Returns:
        The new record, or `record` if it already has rotated boxes or has no polygons.
    """
    fields = dict(record["instances"].get_fields())
    masks = fields.pop("gt_masks", None)
    if "gt_rotated_boxes" in fields or not isinstance(masks, PolygonMasks):
        return record
    rotated_boxes = make_unknown_rotated_boxes(len(masks))
    for index, polygons in enumerate(masks.polygons):
        points = np.concatenate(polygons).reshape(-1, 2)
        if not is_axis_aligned(points):
            rotated_boxes[index] = fit_rotated_box(points)
    fields["gt_rotated_boxes"] = RotatedBoxes(torch.from_numpy(rotated_boxes))
    return record | {"instances": Instances(record["instances"].image_size, **fields)}


def get_background_regions(record: Record) -> Instances:
    """Return the regions of an image that are labeled with a background class.

    Args:
        record: a training input. KCPNet's loader sets "background_regions". A record from `DatasetCatalog` may have
            "background_class_id", which labels the whole image.

    Returns:
        `gt_boxes`, and `gt_classes` as indices into MODEL.BACKGROUND_CLASSES.
    """
    if "background_regions" in record:
        return record["background_regions"]
    height, width = record["image"].shape[1:]
    class_ids = [record["background_class_id"]] if "background_class_id" in record else []
    boxes = torch.tensor([0.0, 0, width, height]).expand(len(class_ids), 4)
    return Instances((height, width), gt_boxes=Boxes(boxes), gt_classes=torch.tensor(class_ids, dtype=torch.int64))
