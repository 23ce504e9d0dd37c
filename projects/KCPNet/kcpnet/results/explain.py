"""Plots of a model's attention masks, and of the visual features that it predicts for each detection."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor

from ..errors import ImageryError, ModelError
from ..imagery.discovery import get_scene_stem
from ..imagery.preparation import PreprocessedScene, resample_to_gsd
from ..imagery.resampling import ArrayPixelSource
from ..inference.detector import Detector
from ..inference.inspection import NetworkInspector
from ..inference.overview import to_display_image
from ..ops import FEATURE_FAMILIES
from ..structures import Window
from ..utils.files import write_figure
from .drawing import draw_detections

_DETECTIONS_PER_PAGE = 12
_MAX_IMAGE_SIZE = 2048  # Pixels per side, at the model's GSD.
_DPI = 100


class _Heatmap(NamedTuple):
    values: Tensor  # (H, W), at the stride of the feature map.
    max_value: float  # The upper limit of the color scale.


@torch.no_grad()
def write_explanation(detector: Detector, source: str | Path, output_directory: Path) -> list[Path]:
    """Write NAME.attention.png, and one NAME.features-N.png for every 12 detections.

    Args:
        detector: the detector.
        source: an image or a satellite product.
        output_directory: the directory of the output files.

    Returns:
        The paths of the files.

    Raises:
        ImageryError: if the image is too large for a single forward pass.
        ModelError: if the model has neither attention masks nor a knowledge head.
    """
    with detector.open(source) as (scene, model):
        resampled = resample_to_gsd(scene, model.gsd)
        if max(resampled.width, resampled.height) > _MAX_IMAGE_SIZE:
            raise ImageryError(f"{source}: too large to explain; crop it to at most {_MAX_IMAGE_SIZE} pixels per side")
        pixel_source = ArrayPixelSource(*resampled.read(Window(0, 0, resampled.width, resampled.height)))
    network, stem = model.network, output_directory / get_scene_stem(source)
    has_knowledge_head = getattr(network.roi_heads, "knowledge_head", None) is not None
    if getattr(network, "attention", None) is None and not has_knowledge_head:
        raise ModelError("this model has neither attention masks nor a knowledge head to explain")
    preprocessed = PreprocessedScene(model.preprocessing, pixel_source)
    detections = model.predictor.predict_scene(preprocessed)
    inspector = NetworkInspector(network, preprocessed)
    image = to_display_image(pixel_source.pixels)

    feature_name = model.cfg.MODEL.RPN.IN_FEATURES[0]
    heatmaps = _compute_heatmaps(network, inspector, feature_name)
    annotated_image = np.asarray(draw_detections(image, detections, model.class_names))
    stride = network.backbone.output_shape()[feature_name].stride / preprocessed.scale_factor
    figures = {f"{stem}.attention.png": _plot_heatmaps(heatmaps, annotated_image, stride)}

    if has_knowledge_head and len(detections):
        predicted, computed = inspector.compare_features(detections.boxes * preprocessed.scale_factor)
        labels = zip(detections.classes, detections.scores, strict=True)
        titles = [f"{model.class_names[class_index]} {score:.2f}" for class_index, score in labels]
        for page, start in enumerate(range(0, len(detections), _DETECTIONS_PER_PAGE), 1):
            rows = slice(start, start + _DETECTIONS_PER_PAGE)
            figures[f"{stem}.features-{page}.png"] = _plot_features(
                image, detections.boxes[rows], titles[rows], predicted[rows], computed[rows]
            )
    return [write_figure(Path(path), figure, _DPI) for path, figure in figures.items()]


def _compute_heatmaps(network: Any, inspector: NetworkInspector, feature_name: str) -> dict[str, _Heatmap]:
    """Return the attention masks and the mean absolute activation before and after attention, by title."""
    backbone_feature = network.backbone(inspector.images)[feature_name]
    heatmaps = {}
    if (attention := getattr(network, "attention", None)) is not None:
        for scale, logits in zip(attention.mask_scales, attention.predict_mask_logits(backbone_feature), strict=True):
            heatmaps[f"mask of boxes ×{scale:g}"] = _Heatmap(logits.softmax(dim=1)[0, 1], 1.0)
    activation_before = backbone_feature[0].abs().mean(dim=0)
    activation_after = inspector.features[feature_name][0].abs().mean(dim=0)
    max_activation = float(activation_after.quantile(0.97)) * 1.5
    heatmaps["before attention"] = _Heatmap(activation_before, max_activation)
    heatmaps["after attention"] = _Heatmap(activation_after, max_activation)
    return heatmaps


def _plot_heatmaps(heatmaps: dict[str, _Heatmap], image: np.ndarray, stride: float) -> Figure:
    """Plot `image` and each heatmap in one row. A heatmap cell covers `stride` pixels of `image`."""
    figure = Figure(figsize=(4 * (len(heatmaps) + 1), 4.4), layout="constrained")
    image_axes, *heatmap_axes = figure.subplots(1, len(heatmaps) + 1, squeeze=False)[0]
    image_axes.imshow(image)
    image_axes.set(title="detections", xticks=[], yticks=[])
    for axes, (title, (values, max_value)) in zip(heatmap_axes, heatmaps.items(), strict=True):
        extent = (0, values.shape[1] * stride, values.shape[0] * stride, 0)
        axes.imshow(values.cpu().numpy(), cmap="inferno", vmin=0, vmax=max_value, extent=extent)
        axes.set(title=title, xlim=(0, image.shape[1]), ylim=(image.shape[0], 0), xticks=[], yticks=[])
    return figure


def _plot_features(
    image: np.ndarray, boxes: np.ndarray, titles: list[str], predicted: Tensor, computed: Tensor
) -> Figure:
    """Plot one row per box: its crop, and its predicted and computed (N, 84) features by family."""
    # Automatic margins, one patch per bar and default ticks would take most of the command's run time.
    height = 0.6 + 1.7 * len(boxes)
    figure = Figure(figsize=(15, height))
    margins = {"left": 0.01, "right": 0.99, "bottom": 0.5 / height, "top": 1 - 0.3 / height, "wspace": 0.2}
    grid = figure.subplots(len(boxes), 5, squeeze=False, width_ratios=[1.2, 1, 5, 3, 1], gridspec_kw=margins)
    for row, (crop_axes, *family_axes) in enumerate(grid):
        x0, y0, x1, y1 = boxes[row].round().astype(int).tolist()
        margin = max(x1 - x0, y1 - y0, 2) // 2
        crop_axes.imshow(image[max(y0 - margin, 0) : y1 + margin, max(x0 - margin, 0) : x1 + margin], cmap="gray")
        crop_axes.set(xticks=[], yticks=[])
        crop_axes.set_title(titles[row], fontsize=9, parse_math=False, y=1)
        for axes, (family, columns) in zip(family_axes, FEATURE_FAMILIES.items(), strict=True):
            edges = np.arange(columns[0], columns[-1] + 2) - 0.5
            axes.stairs(computed[row, columns].numpy(), edges, fill=True, color="0.75", label="computed")
            axes.plot(columns, predicted[row, columns].numpy(), ".", color="C3", label="predicted")
            axes.set_title(family if row == 0 else "", y=1)
            axes.set_xticks(columns[:: 1 + len(columns) // 8] if row == len(boxes) - 1 else [])
            axes.locator_params("y", nbins=2)
    grid[0, 2].legend(loc="upper right", ncols=2, fontsize=8)
    figure.supxlabel("feature column", fontsize=9, y=0.05 / height)
    return figure
