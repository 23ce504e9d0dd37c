# The base of the small configs: a ResNet-18 with trainable BN, trained on crops with AdamW.
_BASE_: base.yaml
MODEL:
  # Empty values are derived from the training split.
  PIXEL_MEAN: []
  PIXEL_STD: []
  TIMM:
    NAME: resnet18.tv_in1k
    FROZEN_BN: false
  BACKBONE:
    FREEZE_AT: 0
  ANCHOR_GENERATOR:
    ASPECT_RATIOS: [[1.0]]
  RPN:
    PRE_NMS_TOPK_TRAIN: 200
    PRE_NMS_TOPK_TEST: 600
    POST_NMS_TOPK_TEST: 100
  ROI_BOX_HEAD:
    NAME: FastRCNNConvFCHead
    NUM_FC: 2
    FC_DIM: 256
INPUT:
  FORMAT: ""
DATALOADER:
  NUM_WORKERS: 0
SOLVER:
  OPTIMIZER: AdamW
  LR_SCHEDULER_NAME: WarmupCosineLR
  WEIGHT_DECAY: 0.05
  WARMUP_ITERS: 100
  CHECKPOINT_PERIOD: 500
