"""Pretrained timm networks as a Detectron2 backbone and as a box head."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import timm
import torch
from detectron2.config import CfgNode, configurable
from detectron2.layers import FrozenBatchNorm2d, ShapeSpec
from detectron2.modeling import BACKBONE_REGISTRY, FPN, ROI_BOX_HEAD_REGISTRY, Backbone
from timm.layers import BatchNormAct2d
from torch import Tensor, nn
from torch.nn import functional as F

from ...errors import ConfigError, ModelError, format_error, wrap_errors
from ..input_adapter import check_data_dependent_keys
from ..layers import make_conv
from .depthwise import convert_to_float_depthwise
from .pruning import prune_hidden_layers
from .winograd import convert_to_winograd


class FrozenBatchNormAct2d(FrozenBatchNorm2d):
    """A frozen copy of a BatchNorm layer, including the activation that timm's `BatchNormAct2d` contains."""

    def __init__(self, batch_norm: nn.BatchNorm2d, keep_activation: bool) -> None:
        super().__init__(batch_norm.num_features, batch_norm.eps)
        for name, buffer in self.named_buffers():
            buffer.copy_(getattr(batch_norm, name).detach())
        self.after = nn.Sequential()
        if keep_activation and isinstance(batch_norm, BatchNormAct2d):
            self.after.extend([batch_norm.drop, batch_norm.act])

    def forward(self, x: Tensor) -> Tensor:
        """Normalize `x`, then apply the dropout and the activation, if any."""
        # For an input that requires a gradient, the base class launches nine kernels instead of this call.
        x = F.batch_norm(x, self.running_mean, self.running_var, self.weight, self.bias, training=False, eps=self.eps)
        return self.after(x)


@contextmanager
def _suppress_unexpected_keys_warning() -> Iterator[None]:
    """Hide timm's warning about the classifier weights in a checkpoint, which a backbone does not use."""

    def should_log(record: logging.LogRecord) -> bool:
        return not record.getMessage().startswith("Unexpected keys")

    logger = logging.getLogger("timm.models._builder")
    logger.addFilter(should_log)
    try:
        yield
    finally:
        logger.removeFilter(should_log)


def _create_from_weights_file(create_model: Callable[..., nn.Module], weights_path: str) -> nn.Module:
    """Create a network from local weights, and raise if they leave a layer uninitialized."""
    # Some timm architectures load non-strictly. A weight that equals its same-seed initialization was not loaded.
    with torch.random.fork_rng(devices=[]):
        initial_state = create_model(pretrained=False).state_dict()
    network = create_model(pretrained=True, pretrained_cfg_overlay={"file": weights_path})
    for name, weight in network.named_parameters():
        if weight.ndim > 1 and weight.any() and torch.equal(weight, initial_state[name]):
            raise ModelError(f"the file has no weights for {name}")
    return network


def _freeze_batch_norm(network: nn.Module, keep_activations: bool) -> None:
    for name, module in list(network.named_modules()):
        if isinstance(module, nn.BatchNorm2d):
            # timm initializes the last scale of a residual branch to zero. Frozen at zero, the branch cannot train.
            if not module.weight.any():
                nn.init.constant_(module.weight, 0.2)
            network.set_submodule(name, FrozenBatchNormAct2d(module, keep_activations))


def _create_feature_extractor(timm_cfg: CfgNode, out_indices: list[int], in_channels: int) -> Any:
    create_model = partial(
        timm.create_model, timm_cfg.NAME, features_only=True, out_indices=out_indices, in_chans=in_channels
    )
    weights_path = timm_cfg.WEIGHTS if timm_cfg.PRETRAINED else ""
    try:
        with _suppress_unexpected_keys_warning():
            if weights_path:
                network = _create_from_weights_file(create_model, weights_path)
            else:
                network = create_model(pretrained=timm_cfg.PRETRAINED)
    except Exception as error:  # timm has no single exception type for an invalid name or file.
        source = f" from {weights_path}" if weights_path else ""
        raise ModelError(
            f"cannot load the backbone {timm_cfg.NAME!r}{source}: {format_error(error):.300}\n"
            "Check MODEL.TIMM.NAME and the connection to huggingface.co, set MODEL.TIMM.WEIGHTS to a local copy of "
            "the weights, or start from random weights with MODEL.TIMM.PRETRAINED False."
        ) from error
    if timm_cfg.FROZEN_BN:
        _freeze_batch_norm(network, timm_cfg.BN_ACTIVATIONS)
    return network


def _get_stage(network: Any, name: str) -> nn.Module:
    """For some architectures, timm flattens the outer `Sequential`, so that "stages.0" becomes "stages_0"."""
    is_flattened = not hasattr(network, name.partition(".")[0])
    return network.get_submodule(name.replace(".", "_", 1) if is_flattened else name)


def _freeze_stages(network: Any, max_stride: int) -> None:
    """Freeze all parameters up to the end of the last stage whose stride is at most `max_stride`."""
    stage_names = [stage["module"] for stage in network.feature_info.info if stage["reduction"] <= max_stride]
    if not stage_names:
        return
    *_, last_module = _get_stage(network, stage_names[-1]).modules()
    for module in network.modules():
        for parameter in module.parameters(recurse=False):
            parameter.requires_grad = False
        if module is last_module:
            return


def _truncate_stages(network: Any, block_counts: list[int]) -> None:
    """Keep `block_counts[i]` blocks of stage i and drop later stages, which timm's MobileNets would still run."""
    min_stage_count = max((stage.get("stage", 0) for stage in network.feature_info.get_dicts()), default=0)
    is_valid_length = hasattr(network, "blocks") and min_stage_count <= len(block_counts) <= len(network.blocks)
    if not is_valid_length or min(block_counts) < 1:
        raise ConfigError(f"MODEL.TIMM.BLOCKS {block_counts} does not fit this backbone's stages; [] keeps all blocks")
    stages = [stage[:count] for stage, count in zip(network.blocks, block_counts, strict=False)]
    network.blocks = nn.Sequential(*stages)


class TimmBackbone(Backbone):
    """A timm feature extractor. As in Detectron2's ResNet, the output of stride 2**k is named "res{k}"."""

    def __init__(self, network: Any) -> None:
        """Wrap `network`, a result of `timm.create_model(..., features_only=True)`."""
        super().__init__()
        self.network = network
        strides = network.feature_info.reduction()
        self._out_features = [f"res{stride.bit_length() - 1}" for stride in strides]
        self._out_feature_strides = dict(zip(self._out_features, strides, strict=True))
        self._out_feature_channels = dict(zip(self._out_features, network.feature_info.channels(), strict=True))
        self.train()

    def train(self, mode: bool = True) -> "TimmBackbone":
        """Set the training mode. As in Detectron2's ResNet, frozen stages keep their BatchNorm statistics."""
        super().train(mode)
        for module in self.modules():
            if isinstance(module, nn.BatchNorm2d) and module.affine and not module.weight.requires_grad:
                module.eval()
        return self

    @property
    def size_divisibility(self) -> int:
        """The multiple to which the input height and width are padded."""
        return max(self._out_feature_strides.values())

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        """Return the feature maps of normalized (B, C, H, W) images by name."""
        images = images.contiguous(memory_format=torch.channels_last)
        return dict(zip(self._out_features, self.network(images), strict=True))


@BACKBONE_REGISTRY.register()
def build_timm_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> TimmBackbone:
    """Build the timm network MODEL.TIMM.NAME, up to the last of MODEL.TIMM.OUT_INDICES.

    Raises:
        ConfigError: if a data-dependent key is unset, or the MODEL.TIMM keys do not match the network.
        ModelError: if timm cannot create the network or load its weights.
    """
    check_data_dependent_keys(cfg)
    network = _create_feature_extractor(cfg.MODEL.TIMM, cfg.MODEL.TIMM.OUT_INDICES, input_shape.channels)
    if cfg.MODEL.TIMM.BLOCKS:
        _truncate_stages(network, cfg.MODEL.TIMM.BLOCKS)
    if cfg.MODEL.TIMM.HIDDEN_CHANNELS:
        prune_hidden_layers(network, cfg.MODEL.TIMM.HIDDEN_CHANNELS)
    _freeze_stages(network, max_stride=2**cfg.MODEL.BACKBONE.FREEZE_AT)
    convert_to_winograd(network)
    convert_to_float_depthwise(network)
    return TimmBackbone(network)


@BACKBONE_REGISTRY.register()
def build_timm_fpn_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> FPN:
    """Build Detectron2's FPN on the result of `build_timm_backbone`."""
    fpn_cfg = cfg.MODEL.FPN
    bottom_up = build_timm_backbone(cfg, input_shape)
    fpn = FPN(bottom_up, fpn_cfg.IN_FEATURES, fpn_cfg.OUT_CHANNELS, fpn_cfg.NORM, fuse_type=fpn_cfg.FUSE_TYPE)
    # The convolution of an unused output would cost time, and its parameters would get no gradient.
    used_features = {*cfg.MODEL.RPN.IN_FEATURES, *cfg.MODEL.ROI_HEADS.IN_FEATURES}
    for index, name in enumerate(reversed(list(fpn.output_shape()))):
        if name not in used_features:
            fpn.output_convs[index] = nn.Identity()
            delattr(fpn, f"fpn_output{name[1:]}")
    return fpn


@ROI_BOX_HEAD_REGISTRY.register()
class TimmRes5Head(nn.Module):
    """A box head made of the backbone's fifth stage and global average pooling, as in Detectron2's `Res5ROIHeads`."""

    @configurable
    def __init__(self, input_shape: ShapeSpec, *, block: nn.Module, block_channels: tuple[int, int]) -> None:
        """Wrap the stage, after a 1×1 convolution if the input has another number of channels.

        Args:
            input_shape: the shape of the pooled RoI features.
            block: the fifth stage.
            block_channels: its numbers of input and output channels.
        """
        super().__init__()
        in_channels, self.out_channels = block_channels
        needs_adapter = input_shape.channels != in_channels
        self.adapter = make_conv(input_shape.channels, in_channels, 1) if needs_adapter else nn.Identity()
        self.block = block

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: ShapeSpec) -> dict[str, Any]:
        """Return the constructor arguments, with the stage that follows the last of MODEL.TIMM.OUT_INDICES."""
        last_index = cfg.MODEL.TIMM.OUT_INDICES[-1]
        network = _create_feature_extractor(cfg.MODEL.TIMM, [last_index, last_index + 1], in_channels=3)
        block = _get_stage(network, network.feature_info.module_name()[-1])
        channels = network.feature_info.channels()
        message = (
            f"TimmRes5Head cannot use the fifth stage of {cfg.MODEL.TIMM.NAME}; "
            "use MODEL.ROI_BOX_HEAD.NAME FastRCNNConvFCHead and MODEL.ROI_BOX_HEAD.NUM_FC 2"
        )
        with wrap_errors(message, ConfigError), torch.no_grad():  # Check the input and output shapes of the stage.
            block.eval()(torch.zeros(1, channels[0], 4, 4)).mean(dim=(2, 3)).view(channels[1])
        return {"input_shape": input_shape, "block": block.train(), "block_channels": channels}

    @property
    def output_shape(self) -> ShapeSpec:
        """The shape of the output for one RoI."""
        return ShapeSpec(channels=self.out_channels)

    def forward(self, roi_features: Tensor) -> Tensor:
        """Map (N, C, S, S) pooled features to (N, out_channels)."""
        return self.block(self.adapter(roi_features)).mean(dim=(2, 3))
