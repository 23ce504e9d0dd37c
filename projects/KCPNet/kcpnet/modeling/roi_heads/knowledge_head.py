"""The knowledge head, which predicts the handcrafted visual features of each RoI from its deep features."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from detectron2.utils import comm
from detectron2.utils.events import get_event_storage
from torch import Tensor, distributed, nn
from torch.nn import functional as F

from ...errors import ConfigError
from ...ops import CONTEXT_COLUMNS, FEATURE_FAMILIES
from ..layers import make_conv_tower, make_output_linear

_LOSS_INPUT_SCALE = 5.0  # Multiplies predictions and targets before the smooth L1 loss, as in the authors' code.
_MAX_LEVEL_STDS = 2.5  # The quantization levels lie within this many standard deviations of the mean.
_MIN_STD = 1e-2
_LOG_CONTRAST_SCALE = 0.25  # About the median contrast. Below it, the logarithmic transform is nearly linear.


class ColumnStatistics(nn.Module):
    """The per-column mean and variance over the first `warmup_batches` training batches, and constant afterwards.

    Attributes:
        mean: (D,) means.
        variance: (D,) population variances.
        rows: the number of rows accumulated, over all processes.
        batches: the number of batches accumulated.
    """

    mean: Tensor
    variance: Tensor
    rows: Tensor
    batches: Tensor

    def __init__(self, num_columns: int, warmup_batches: int) -> None:
        super().__init__()
        self.warmup_batches = warmup_batches
        self.register_buffer("mean", torch.zeros(num_columns))
        self.register_buffer("variance", torch.ones(num_columns))
        self.register_buffer("rows", torch.tensor(0))
        self.register_buffer("batches", torch.tensor(0))

    @torch.no_grad()
    def update(self, values: Tensor) -> None:
        """Accumulate an (N, D) batch, unless the warm-up is over. All processes must call this method."""
        # The update is masked instead of skipped, because a branch would synchronize with the device.
        is_warming_up = self.batches < self.warmup_batches
        values = values.double()
        sums = torch.stack([torch.ones_like(values), values, values.square()]).sum(dim=1)
        if comm.get_world_size() > 1:
            distributed.all_reduce(sums)
        mean = self.mean.double()
        sums += self.rows * torch.stack([torch.ones_like(mean), mean, self.variance + mean.square()])
        row_count = sums[0, 0]
        mean, mean_square = sums[1:] / row_count.clamp(min=1)
        for buffer, value in ((self.rows, row_count), (self.mean, mean), (self.variance, mean_square - mean.square())):
            buffer.copy_(value.to(buffer.dtype).where(is_warming_up, buffer))
        self.batches += is_warming_up

    @property
    def std(self) -> Tensor:
        """The (D,) standard deviations, bounded away from zero."""
        return self.variance.clamp(min=_MIN_STD**2).sqrt()

    def standardize(self, values: Tensor) -> Tensor:
        """Map (N, D) values to zero mean and unit variance."""
        return (values - self.mean) / self.std

    def unstandardize(self, values: Tensor) -> Tensor:
        """Invert `standardize`."""
        return values * self.std + self.mean


class KnowledgeHead(nn.Module):
    """Predicts visual features with two convolutional branches: "target" for the RoI and "context" for its context.

    Attributes:
        columns: for each of the D outputs, its index among the 84 visual features.
        unweighted_loss: the loss of the last training batch before weighting, for logging.
    """

    level_values: Tensor  # (num_levels,) the standardized value of each quantization level.
    logged: Tensor  # (D,) mask of the log-transformed columns.
    column_index: Tensor  # `columns` on the device.

    @configurable
    def __init__(
        self,
        input_shape: ShapeSpec,
        *,
        families: Sequence[str] = tuple(FEATURE_FAMILIES),
        beta: float = 2.0,
        num_convs: int = 5,
        conv_dim: int = 256,
        normalize: str = "predictions",
        log_contrast: bool = False,
        regress: bool = True,
        concat_to_classifier: bool = True,
        target_type: str = "features",
        num_levels: int = 0,
        detach_iter: float = math.inf,
        loss_weights: Sequence[tuple[float, float]] = ((0, 0.1), (15000, 0.01)),
        statistics_iters: int = 100,
    ) -> None:
        """Build the branches.

        Args:
            input_shape: the shape of the pooled RoI features.
            families: the keys of `FEATURE_FAMILIES` to predict.
            beta: the size of the context region relative to the RoI.
            num_convs: the number of 3×3 convolutions in each branch.
            conv_dim: their number of output channels.
            normalize: "predictions" standardizes the classifier's input and computes the loss in the features' own
                units. "labels" standardizes both, and "none" neither.
            log_contrast: whether to log-transform the contrast features.
            regress: if False, the head has no branches and encodes the computed features, also at inference.
            concat_to_classifier: whether the output is concatenated to the classifier's input.
            target_type: see `KernelTargetGenerator.compute_features`.
            num_levels: if positive, each feature is classified into this many levels instead of regressed.
            detach_iter: from this iteration on, the branches pass no gradient to the feature maps.
            loss_weights: (start iteration, weight) pairs of a piecewise constant schedule.
            statistics_iters: the number of initial iterations from which the standardization is estimated.
        """
        super().__init__()
        if not families or set(families) - set(FEATURE_FAMILIES):
            raise ConfigError(
                f"MODEL.KNOWLEDGE.FAMILIES must be a non-empty subset of {list(FEATURE_FAMILIES)}, not {families}"
            )
        if normalize not in ("predictions", "labels", "none"):
            raise ConfigError(f"MODEL.KNOWLEDGE.NORMALIZE must be predictions, labels or none, not {normalize!r}")
        if num_levels and (num_levels < 2 or normalize == "none"):
            raise ConfigError("MODEL.KNOWLEDGE.LEVELS must be at least 2, and needs a NORMALIZE other than none")
        if target_type not in ("features", "shuffled", "pixels"):
            raise ConfigError(f"MODEL.KNOWLEDGE.TARGETS must be features, shuffled or pixels, not {target_type!r}")
        if not regress and (not concat_to_classifier or target_type != "features"):
            raise ConfigError("MODEL.KNOWLEDGE.REGRESS False needs CONCAT_TO_CLASSIFIER True and TARGETS features")
        self.beta = beta
        self.concat_to_classifier = concat_to_classifier
        self.target_type = target_type
        self.normalize = normalize
        self.regress = regress
        self.num_levels = num_levels
        self.detach_iter = detach_iter
        self.loss_weights = sorted(loss_weights)
        self.unweighted_loss: Tensor | None = None

        selected_columns = sorted({column for family in families for column in FEATURE_FAMILIES[family]})
        columns_by_region = {
            "target": [column for column in selected_columns if column not in CONTEXT_COLUMNS],
            "context": [column for column in selected_columns if column in CONTEXT_COLUMNS],
        }
        self.columns = columns_by_region["target"] + columns_by_region["context"]
        self.register_buffer("column_index", torch.tensor(self.columns), persistent=False)
        self.statistics = ColumnStatistics(len(self.columns), statistics_iters)
        level_values = torch.linspace(-_MAX_LEVEL_STDS, _MAX_LEVEL_STDS, num_levels)
        self.register_buffer("level_values", level_values, persistent=False)
        is_log_scaled = [log_contrast and column in FEATURE_FAMILIES["contrast"] for column in self.columns]
        self.register_buffer("logged", torch.tensor(is_log_scaled), persistent=False)

        self.branches = nn.ModuleDict()
        for region, columns in columns_by_region.items():
            if columns and regress:
                linear = make_output_linear(conv_dim, len(columns) * max(num_levels, 1))
                tower = make_conv_tower(input_shape.channels, conv_dim, num_convs)
                self.branches[region] = nn.Sequential(tower, nn.AdaptiveAvgPool2d(1), nn.Flatten(), linear)

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: ShapeSpec) -> dict[str, Any]:
        """Return the constructor arguments for MODEL.KNOWLEDGE, with schedule fractions converted to iterations."""
        head_cfg, max_iter = cfg.MODEL.KNOWLEDGE, cfg.SOLVER.MAX_ITER
        loss_weights = [(start * max_iter if start < 1 else start, weight) for start, weight in head_cfg.LOSS_WEIGHTS]
        return {
            "input_shape": input_shape,
            "families": head_cfg.FAMILIES,
            "beta": head_cfg.BETA,
            "num_convs": head_cfg.NUM_CONV,
            "conv_dim": head_cfg.CONV_DIM,
            "normalize": head_cfg.NORMALIZE,
            "log_contrast": head_cfg.LOG_CONTRAST,
            "regress": head_cfg.REGRESS,
            "concat_to_classifier": head_cfg.CONCAT_TO_CLASSIFIER,
            "target_type": head_cfg.TARGETS,
            "num_levels": head_cfg.LEVELS,
            "detach_iter": head_cfg.DETACH_AFTER * max_iter,
            "loss_weights": loss_weights,
            "statistics_iters": head_cfg.STATISTICS_STEPS,
        }

    def get_loss_schedule(self, iteration: int) -> tuple[float, bool]:
        """Return the loss weight at `iteration`, and whether the branches pass a gradient to the feature maps."""
        started_weights = [weight for start, weight in self.loss_weights if start <= iteration]
        return started_weights[-1] if started_weights else 0.0, iteration < self.detach_iter

    def encode(self, visual_features: Tensor) -> Tensor:
        """Convert (N, 84) visual features to the (N, D) classifier input: select, log-transform and standardize."""
        values = self._select_and_transform(visual_features)
        return values if self.normalize == "none" else self.statistics.standardize(values)

    def decode(self, encoded: Tensor) -> Tensor:
        """Convert (N, D) encoded features back to their own units, in the order of `columns`."""
        values = self._unstandardize(encoded)
        return torch.where(self.logged, torch.expm1(values) * _LOG_CONTRAST_SCALE, values)

    def forward(
        self, roi_features: dict[str, Tensor], visual_features: Tensor | None = None
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Predict the encoded visual features.

        Args:
            roi_features: (N, C, S, S) pooled features for each region in `branches`.
            visual_features: the (N, 84) computed features. Required in training, and always if `regress` is False.

        Returns:
            The (N, D) encoded features, and a dict with `loss_visual` if the branches are training.
        """
        if self.training:
            assert visual_features is not None
            self.statistics.update(self._select_and_transform(visual_features))
        if not self.regress:
            assert visual_features is not None
            return self.encode(visual_features), {}

        loss_weight, passes_gradient = 0.0, True
        if self.training:
            loss_weight, passes_gradient = self.get_loss_schedule(get_event_storage().iter)
        if not passes_gradient:
            roi_features = {region: features.detach() for region, features in roi_features.items()}
        outputs = torch.cat([branch(roi_features[region]) for region, branch in self.branches.items()], dim=1).float()
        encoded = outputs
        if self.num_levels:
            outputs = outputs.unflatten(1, (len(self.columns), self.num_levels))
            encoded = (outputs.softmax(dim=2) * self.level_values).sum(dim=2)
        if visual_features is None or not self.training:
            return encoded, {}

        loss = self._compute_loss(outputs, self.encode(visual_features))
        self.unweighted_loss = loss.detach()
        return encoded, {"loss_visual": loss_weight * loss}

    def _select_and_transform(self, visual_features: Tensor) -> Tensor:
        values = visual_features[:, self.column_index]
        return torch.where(self.logged, torch.log1p(values / _LOG_CONTRAST_SCALE), values)

    def _unstandardize(self, encoded: Tensor) -> Tensor:
        return encoded if self.normalize == "none" else self.statistics.unstandardize(encoded)

    def _compute_loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        if self.num_levels:
            gt_levels = (targets[..., None] - self.level_values).abs().argmin(dim=2)
            loss = F.cross_entropy(outputs.flatten(0, 1), gt_levels.flatten(), reduction="sum")
        else:
            if self.normalize != "labels":
                outputs, targets = self._unstandardize(outputs), self._unstandardize(targets)
            loss = F.smooth_l1_loss(_LOSS_INPUT_SCALE * outputs, _LOSS_INPUT_SCALE * targets, reduction="sum")
        return loss / max(targets.numel(), 1)
