"""The KCPNet meta-architecture."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from detectron2.config import CfgNode, configurable
from detectron2.modeling import META_ARCH_REGISTRY, GeneralizedRCNN
from detectron2.modeling.postprocessing import detector_postprocess
from detectron2.structures import ImageList, Instances
from detectron2.utils.events import get_event_storage
from torch import Tensor, nn

from ...errors import ConfigError
from ..ca_net import ATTENTION_REGISTRY
from ..input_adapter import (
    InputAdapter,
    Record,
    add_rotated_boxes_from_masks,
    check_data_dependent_keys,
    get_background_regions,
)
from ..roi_heads import KnowledgeROIHeads


@META_ARCH_REGISTRY.register()
class KCPNet(GeneralizedRCNN):
    """A `GeneralizedRCNN` with an attention module between the backbone and the RPN.

    The detections in an image do not depend on the other images in its batch.
    """

    @configurable
    def __init__(
        self,
        *,
        attention: nn.Module | None = None,
        input_adapter: InputAdapter | None = None,
        has_background_classes: bool = False,
        **kwargs: Any,
    ) -> None:
        """Assemble the model.

        Args:
            attention: a module with the interface of `ATTENTION_REGISTRY`.
            input_adapter: preprocesses each input, for data loaders that do not apply KCPNet's preprocessing.
            has_background_classes: whether the RoI heads are trained on MODEL.BACKGROUND_CLASSES.
            **kwargs: the arguments of `GeneralizedRCNN`.
        """
        super().__init__(**kwargs)
        if has_background_classes and not isinstance(self.roi_heads, KnowledgeROIHeads):
            raise ConfigError("background classes need MODEL.ROI_HEADS.NAME KnowledgeROIHeads")
        self.attention = attention
        self.input_adapter = input_adapter
        self.has_background_classes = has_background_classes

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        """Return the constructor arguments for `cfg`."""
        check_data_dependent_keys(cfg)
        kwargs: dict[str, Any] = {"has_background_classes": bool(cfg.MODEL.BACKGROUND_CLASSES)}
        if cfg.INPUT.MODEL_FORMAT:
            kwargs["input_adapter"] = InputAdapter(cfg)
            cfg = cfg.clone()
            cfg.defrost()
            cfg.INPUT.FORMAT = cfg.INPUT.MODEL_FORMAT  # The components receive the adapter's output.
        kwargs |= super().from_config(cfg)
        if cfg.MODEL.ATTENTION.ENABLED:
            build_attention = ATTENTION_REGISTRY.get(cfg.MODEL.ATTENTION.NAME)
            kwargs["attention"] = build_attention(cfg, kwargs["backbone"].output_shape())
        return kwargs

    def extract_features(
        self, images: ImageList, targets: list[Instances] | None = None
    ) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """Run the backbone and the attention module.

        Args:
            images: the normalized batch.
            targets: the ground truth of each image, in training.

        Returns:
            The feature maps for the RPN and the RoI heads, and the attention losses (empty without `targets`).
        """
        features = self.backbone(images.tensor)
        return (features, {}) if self.attention is None else self.attention(features, targets)

    def forward(self, batched_inputs: list[Record]) -> Any:
        """Run training or inference, as `GeneralizedRCNN.forward` does.

        Args:
            batched_inputs: one dict per image with "image", a (C, H, W) tensor. In training it also has "instances",
                and optionally the keys that `get_background_regions` reads.

        Returns:
            In training, a dict of losses. Otherwise, the result of `inference`.
        """
        if not self.training:
            return self.inference(batched_inputs)
        if isinstance(self.roi_heads, KnowledgeROIHeads):
            batched_inputs = [add_rotated_boxes_from_masks(record) for record in batched_inputs]
        batched_inputs = self._adapt_inputs(batched_inputs)
        images = self.preprocess_image(batched_inputs)
        targets = [record["instances"].to(self.device) for record in batched_inputs]
        roi_heads_kwargs = {}
        if self.has_background_classes:
            regions = [get_background_regions(record).to(self.device) for record in batched_inputs]
            roi_heads_kwargs["background_regions"] = regions
        proposals, losses = self.compute_losses(images, targets, **roi_heads_kwargs)
        if self.vis_period > 0 and get_event_storage().iter % self.vis_period == 0:
            self.visualize_training(batched_inputs, proposals)
        return losses

    def compute_losses(
        self, images: ImageList, targets: list[Instances], **roi_heads_kwargs: Any
    ) -> tuple[list[Instances], dict[str, Tensor]]:
        """Run the training forward pass.

        Args:
            images: the normalized batch.
            targets: the ground truth of each image.
            **roi_heads_kwargs: additional arguments of the RoI heads.

        Returns:
            The proposals of each image, and a dict of losses.
        """
        features, attention_losses = self.extract_features(images, targets)
        proposals, proposal_losses = self.proposal_generator(images, features, targets)
        _, detector_losses = self.roi_heads(images, features, proposals, targets, **roi_heads_kwargs)
        return proposals, detector_losses | proposal_losses | attention_losses

    def inference(
        self,
        batched_inputs: list[Record],
        detected_instances: list[Instances] | None = None,
        do_postprocess: bool = True,
    ) -> list[Any]:
        """Run inference, as `GeneralizedRCNN.inference` does.

        Args:
            batched_inputs: as in `forward`, optionally with the output resolution as "height" and "width".
            detected_instances: known `pred_boxes` and `pred_classes` for each image. If given, box detection is
                skipped and only the other per-RoI outputs are predicted.
            do_postprocess: whether to rescale the results to the output resolution.

        Returns:
            One {"instances": Instances} per image. Without `do_postprocess`, one `Instances` per image, in the
            coordinates of its "image".
        """
        input_sizes = [tuple(record["image"].shape[1:]) for record in batched_inputs]
        batched_inputs = self._adapt_inputs(batched_inputs)
        scale_factor = self.input_adapter.scale_factor if self.input_adapter else 1.0
        # Padding an image to the size of a larger one changes its features, so only equal sizes share a batch.
        indices_by_size = defaultdict(list)
        for index, input_size in enumerate(input_sizes):
            indices_by_size[input_size].append(index)

        results: list[Any] = [None] * len(batched_inputs)
        for input_size, indices in indices_by_size.items():
            images = self.preprocess_image([batched_inputs[index] for index in indices])
            features, _ = self.extract_features(images)
            if detected_instances is None:
                proposals, _ = self.proposal_generator(images, features, None)
                predictions, _ = self.roi_heads(images, features, proposals, None)
            else:
                given_instances = [detected_instances[index].to(self.device) for index in indices]
                for instances in given_instances:
                    _scale_box_fields(instances, scale_factor, scale_factor)
                predictions = self.roi_heads.forward_with_given_boxes(features, given_instances)
            for index, instances in zip(indices, predictions, strict=True):
                if self.input_adapter:
                    instances = Instances(input_size, **instances.get_fields())
                    _scale_box_fields(instances, 1 / scale_factor, 1 / scale_factor)
                results[index] = _rescale_to_output(instances, batched_inputs[index]) if do_postprocess else instances
        return results

    def _adapt_inputs(self, batched_inputs: list[Record]) -> list[Record]:
        return list(map(self.input_adapter, batched_inputs)) if self.input_adapter else batched_inputs


def _rescale_to_output(instances: Instances, record: Record) -> dict[str, Instances]:
    """Apply Detectron2's `detector_postprocess`, and also scale the rotated boxes, which it ignores."""
    input_height, input_width = instances.image_size
    height, width = record.get("height", input_height), record.get("width", input_width)
    _scale_box_fields(instances, width / input_width, height / input_height, ["pred_hulls"])
    return {"instances": detector_postprocess(instances, height, width)}


def _scale_box_fields(
    instances: Instances, scale_x: float, scale_y: float, fields: Sequence[str] = ("pred_boxes", "pred_hulls")
) -> None:
    """Replace each of `fields` that `instances` has with a scaled copy."""
    for name in filter(instances.has, fields):
        instances.set(name, instances.get(name).clone())
        instances.get(name).scale(scale_x, scale_y)
