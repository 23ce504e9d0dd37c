"""A LazyConfig for KCPNet on Detectron2's ResNet-50, to run with Detectron2's tools/lazyconfig_train_net.py.

It trains on `ships_train` and evaluates on `ships_val`. If the environment variable KCPNET_DATA is set, the dataset in
that directory is registered under those names.
"""

import os

from detectron2 import model_zoo
from detectron2.config import LazyCall as L
from detectron2.data import DatasetCatalog
from detectron2.layers import ShapeSpec
from detectron2.modeling.box_regression import Box2BoxTransform
from detectron2.modeling.roi_heads import FastRCNNConvFCHead
from detectron2.solver import WarmupParamScheduler
from fvcore.common.param_scheduler import CosineParamScheduler

from kcpnet import register_dataset
from kcpnet.modeling import (
    BatchPooler,
    BFFNet,
    CANet,
    FeatureFusion,
    KCPNet,
    KnowledgeHead,
    KnowledgeROIHeads,
    OutputLayers,
    ReceptiveFieldExpansion,
)

if "KCPNET_DATA" in os.environ and "ships_train" not in DatasetCatalog:
    register_dataset("ships", os.environ["KCPNET_DATA"])

_base_model = model_zoo.get_config("common/models/mask_rcnn_fpn.py").model
_bff_shape = L(ShapeSpec)(channels=1024, stride=8)
_pooled_shape = L(ShapeSpec)(channels=1024, height=7, width=7)

model = L(KCPNet)(
    backbone=L(BFFNet)(
        bottom_up=_base_model.backbone.bottom_up,
        in_features="${.bottom_up.out_features}",
        fusion=L(FeatureFusion)(in_channels=[256, 512, 1024]),
        expansion=L(ReceptiveFieldExpansion)(in_channels=512),
        out_channels=1024,
    ),
    attention=L(CANet)(input_shape=L("builtins.dict")(bff=_bff_shape), in_features=["bff"]),
    proposal_generator=_base_model.proposal_generator,
    roi_heads=L(KnowledgeROIHeads)(
        num_classes=1,
        batch_size_per_image=256,
        positive_fraction=0.25,
        proposal_matcher=_base_model.roi_heads.proposal_matcher,
        in_features=["bff"],
        pooler=L(BatchPooler)(levels=[_bff_shape], size=7, sampling_ratio=1, pooler_type="ROIAlignV2"),
        box_head=L(FastRCNNConvFCHead)(input_shape=_pooled_shape, conv_dims=[], fc_dims=[1024, 1024]),
        knowledge_head=L(KnowledgeHead)(input_shape=_pooled_shape, loss_weights=[[0, 0.1]]),
        box_predictor=L(OutputLayers)(
            input_shape=L(ShapeSpec)(channels=1024 + 84),  # The outputs of the box head and the knowledge head.
            box2box_transform=L(Box2BoxTransform)(weights=(10, 10, 5, 5)),
            num_classes="${..num_classes}",
            test_score_thresh=0.05,
            test_nms_thresh=0.3,
        ),
        pixel_mean="${..pixel_mean}",
        pixel_std="${..pixel_std}",
        input_format="${..input_format}",
    ),
    pixel_mean=[103.53, 116.28, 123.675],
    pixel_std=[1.0, 1.0, 1.0],
    input_format="BGR",
)
model.backbone.bottom_up.out_features = ["res2", "res3", "res4"]
model.proposal_generator.in_features = ["bff"]
model.proposal_generator.head.update(in_channels=1024, num_anchors=9)
model.proposal_generator.anchor_generator.update(sizes=[[12, 20, 34]], strides=[8], offset=0.5)

dataloader = model_zoo.get_config("common/data/coco.py").dataloader
dataloader.train.dataset.update(names="ships_train", filter_empty=False)
dataloader.train.mapper.use_instance_mask = False
del dataloader.train.mapper.augmentations[0]  # Disable resizing.
dataloader.train.total_batch_size = 4
dataloader.test.dataset.names = "ships_val"
dataloader.test.mapper.augmentations = []
dataloader.evaluator.output_dir = "./output"

optimizer = model_zoo.get_config("common/optim.py").SGD
optimizer.lr = 0.004
lr_multiplier = L(WarmupParamScheduler)(
    scheduler=L(CosineParamScheduler)(start_value=1, end_value=0), warmup_factor=0.001, warmup_length=0.05
)

train = model_zoo.get_config("common/train.py").train
train.update(init_checkpoint="detectron2://ImageNetPretrained/MSRA/R-50.pkl", max_iter=16000)
