"""Add a crop classifier to a trained model. It rescores the class of each detection from an image crop."""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from detectron2.config import CfgNode
from tqdm import tqdm

from kcpnet.config.loading import update_config
from kcpnet.data import Dataset, Sample, load_dataset
from kcpnet.data.splits import exclude_training_images
from kcpnet.data.transforms.augmentation import add_fog
from kcpnet.errors import KCPNetError, ModelError
from kcpnet.evaluation.report import evaluate_split
from kcpnet.imagery.images import convert_format
from kcpnet.imagery.preparation import PreprocessedScene, PreprocessingConfig
from kcpnet.imagery.resampling import ArrayPixelSource
from kcpnet.model_file import ModelFile, build_model_checked
from kcpnet.modeling.meta_arch import DetectionNetwork
from kcpnet.utils.files import check_can_overwrite


def extract_crop_features(cfg: CfgNode, network: DetectionNetwork, samples: list[Sample]) -> torch.Tensor:
    """Return the (N, D) embeddings of all ground-truth boxes, with the fog augmentation of training applied."""
    model, preprocessing = network.model, PreprocessingConfig.from_config(cfg)
    rng = np.random.default_rng(0)
    features = []
    for sample in tqdm(samples, "Cropping", disable=None):
        image = convert_format(sample.read(), "RGB")
        if rng.random() < cfg.INPUT.FOG_PROB:
            image = add_fog(image, rng)
        scene = PreprocessedScene(preprocessing, ArrayPixelSource(image))
        images = network.normalize(torch.tensor(scene.read(scene.extent)[0][None], device=model.device))
        rois = np.insert(sample.boxes * scene.scale_factor, 0, values=0, axis=1)  # Prepend the image index.
        features.append(model.roi_heads.crop_classifier.extract_features(images, images.new_tensor(rois)))
    return torch.cat(features)


def add_crop_classifier(model_file: ModelFile, dataset: Dataset, network_name: str) -> ModelFile:
    """Fit a crop classifier on the `train` split, and select a new score threshold on the `val` split.

    Args:
        model_file: a trained RGB model with `KnowledgeROIHeads`.
        dataset: the dataset that it was trained on.
        network_name: the name of a vision transformer in timm.

    Returns:
        A copy of `model_file` with the classifier.

    Raises:
        ModelError: if the model is not supported, or already has a crop classifier.
    """
    cfg = model_file.cfg.clone()
    if cfg.MODEL.ROI_HEADS.NAME != "KnowledgeROIHeads" or cfg.INPUT.FORMAT != "RGB" or cfg.MODEL.CROPS.NAME:
        raise ModelError("the model must take RGB, have KnowledgeROIHeads, and have no crop classifier yet")
    dataset, _ = exclude_training_images(dataset.with_classes(model_file.class_names), ["val"], model_file.split)
    dataset.get_samples("val")  # Fail early if the split is missing.
    device = "cuda" if torch.cuda.is_available() else "cpu"
    update_config(cfg, {"MODEL.CROPS.NAME": network_name, "MODEL.DEVICE": device})
    model = build_model_checked(cfg).eval()
    model.load_state_dict(model.state_dict() | model_file.state)

    samples = [sample for sample in dataset.get_samples("train") if len(sample.boxes)]
    features = extract_crop_features(cfg, DetectionNetwork(model), samples)
    gt_classes = torch.tensor(np.concatenate([sample.classes for sample in samples]), device=model.device)
    model.roi_heads.crop_classifier.fit(features, gt_classes)
    score_threshold = evaluate_split(cfg, model, dataset, "val").find_best_threshold() or model_file.score_threshold
    return replace(model_file, cfg=cfg, state=model.state_dict(), score_threshold=score_threshold)


def main() -> None:
    """Parse the command line and write the new model file."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a model file, or ship_types")
    parser.add_argument("--data", type=Path, required=True, help="the dataset that the model was trained on")
    parser.add_argument("--out", type=Path, required=True, help="the path of the new model file")
    parser.add_argument(
        "--network",
        default="vit_small_patch14_dinov2.lvd142m",
        help="a vision transformer in timm (default: %(default)s)",
    )
    args = parser.parse_args()
    try:
        check_can_overwrite(args.out)
        model_file = ModelFile.load(args.model)
        model_file = add_crop_classifier(model_file, load_dataset(args.data, record=model_file.split), args.network)
    except KCPNetError as error:
        parser.error(str(error))
    model_file.save(args.out, half=True)
    print(f"Wrote {args.out} with score threshold {model_file.score_threshold:.3f}")


if __name__ == "__main__":
    main()
