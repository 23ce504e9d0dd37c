# A plain Faster R-CNN on a stride-8 ResNet-18: the baseline for kcpnet_lite.
_BASE_: base_r18.yaml
MODEL:
  META_ARCHITECTURE: GeneralizedRCNN
  BACKBONE:
    NAME: build_timm_fpn_backbone
  FPN:
    IN_FEATURES: [res3, res4]
    OUT_CHANNELS: 128
  KNOWLEDGE:
    ENABLED: false
  ANCHOR_GENERATOR:
    SIZES: [[12, 20, 34]]
    ASPECT_RATIOS: [[0.5, 1.0, 2.0]]
  RPN:
    IN_FEATURES: [p3]
    IOU_THRESHOLDS: [0.3, 0.5]
    POST_NMS_TOPK_TRAIN: 64
  ROI_HEADS:
    IN_FEATURES: [p3]
    BATCH_SIZE_PER_IMAGE: 24
INPUT:
  MOSAIC:
    SIZE: 160
    TILES: 1
    SHIP_FRACTION: 0.7
    CLUTTER_FRACTION: 0.0
SOLVER:
  IMS_PER_BATCH: 8
  BASE_LR: 0.0006
  MAX_ITER: 9750
