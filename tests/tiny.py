"""Small configs, models and inputs for tests that run offline on a CPU."""

import cv2
import numpy as np
import torch
from detectron2.modeling import build_model
from detectron2.structures import Boxes, Instances
from detectron2.utils.events import EventStorage

from kcpnet import load_config
from kcpnet.data.synthesis.demo_scenes import generate_scene
from kcpnet.data.transforms.mapper import TrainingExample
from kcpnet.imagery.images import convert_format
from kcpnet.modeling.roi_heads import CropVerifier
from kcpnet.structures.annotations import Annotations

OFFLINE_OVERRIDES = ["MODEL.TIMM.PRETRAINED", "False", "MODEL.DEVICE", "cpu", "SEED", "0"]
SHORT_RUN_OVERRIDES = [
    *OFFLINE_OVERRIDES,
    *("INPUT.MOSAIC.SIZE", "96", "SOLVER.IMS_PER_BATCH", "2", "SOLVER.MAX_ITER", "4", "SOLVER.WARMUP_ITERS", "1"),
    *("INPUT.MINING.AT", "[0.5]", "INPUT.MINING.IMAGES", "2"),
]
_DATA_DEPENDENT_OVERRIDES = [
    *("INPUT.FORMAT", "RGB", "INPUT.SCALE", "1.0", "MODEL.ANCHOR_GENERATOR.SIZES", "[[12, 20, 34]]"),
    *("MODEL.PIXEL_MEAN", "[40.3, 41.0, 39.0]", "MODEL.PIXEL_STD", "[33.1, 30.0, 31.7]"),
    *("MODEL.ROI_HEADS.NUM_CLASSES", "1"),
]
_FEW_PROPOSALS_OVERRIDES = ["MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE", "8", "MODEL.RPN.POST_NMS_TOPK_TEST", "12"]


def make_config(name="kcpnet_lite", *overrides):
    """Return the config `name` for one class and few proposals, with its data-dependent keys set."""
    return load_config(name, [*OFFLINE_OVERRIDES, *_DATA_DEPENDENT_OVERRIDES, *_FEW_PROPOSALS_OVERRIDES, *overrides])


def build_seeded_model(cfg):
    """Seed PyTorch's global generator and build the model."""
    torch.manual_seed(0)
    return build_model(cfg)


def propose_all_anchors(model):
    """Return `model` in evaluation mode with a zero objectness bias, since an untrained `DenseRPN` proposes nothing."""
    torch.nn.init.zeros_(model.proposal_generator.rpn_head.objectness_logits.bias)
    return model.eval()


def make_random_verifier(cfg):
    """Return a `CropVerifier` in evaluation mode that counts as trained, and whose logits depend on the crop."""
    verifier = CropVerifier(cfg).eval()
    torch.nn.init.normal_(verifier.network.linear.weight, std=10)
    verifier.trained_steps.fill_(1)
    return verifier


def make_sea_image(height, width, centers, length=26, contrast=120):
    """Return a uint8 (H, W) image of dark water with a bright ellipse of `length` pixels at each (x, y) center."""
    ships = np.zeros((height, width), np.float32)
    for x, y in centers:
        cv2.ellipse(ships, (int(x), int(y)), (length // 2, max(length // 10, 1)), 30, 0, 360, 1, -1)
    water = np.random.default_rng(0).normal(20, 0.5, ships.shape)
    return (water + contrast * cv2.GaussianBlur(ships, (0, 0), 0.9)).round().clip(0, 255).astype(np.uint8)


def assert_same_boxes(actual, expected, atol):
    """Assert that two sets of boxes are equal in any order, to within `atol` pixels per coordinate."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert actual.shape == expected.shape
    if len(actual):
        distances = np.abs(actual[:, None] - expected).max(axis=2)
        assert max(distances.min(axis=0).max(), distances.min(axis=1).max()) <= atol


def make_record(cfg, height=96, width=96, boxes=((20, 30, 44, 42), (60, 50, 64, 54)), seed=0):
    """Return a Detectron2 training input with a generated image and `boxes` as ground truth of class 0."""
    image, _ = generate_scene(np.random.default_rng(seed), max(height, width, 64))
    instances = Instances((height, width), gt_boxes=Boxes(torch.tensor(boxes, dtype=torch.float32)))
    instances.gt_classes = torch.zeros(len(boxes), dtype=torch.int64)
    pixels = torch.from_numpy(convert_format(image[:height, :width], cfg.INPUT.FORMAT).copy()).permute(2, 0, 1)
    return {"image": pixels, "instances": instances}


def make_training_examples(cfg, ship_counts, rng):
    """Return one noisy square `TrainingExample` per entry of `ship_counts`, with that many bright boxes."""
    size, examples = cfg.INPUT.MOSAIC.SIZE, []
    for count in ship_counts:
        image = rng.integers(10, 50, (size, size, len(cfg.MODEL.PIXEL_MEAN)), dtype=np.uint8)
        corners = rng.integers(0, size - 30, (count, 2))
        boxes = np.hstack([corners, corners + rng.integers(6, 30, (count, 2))])
        for x0, y0, x1, y1 in boxes:
            image[y0:y1, x0:x1] = 200
        annotations = Annotations(boxes.astype(float), np.zeros(count, np.int64))
        examples.append(TrainingExample(image, annotations, Annotations.empty()))
    return examples


def run_training_step(model, batch, iteration=0):
    """Return the losses, and assert that the backward pass gives every trainable parameter a gradient."""
    with EventStorage(iteration):
        losses = model.train()(batch)
    sum(losses.values()).backward()
    assert all(loss.isfinite() for loss in losses.values())
    assert [
        name for name, parameter in model.named_parameters() if parameter.requires_grad and parameter.grad is None
    ] == []
    return losses
