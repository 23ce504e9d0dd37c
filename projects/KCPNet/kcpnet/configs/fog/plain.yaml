# A plain Faster R-CNN on finegrained_lite's backbone and input size.
# In this directory, SOLVER.MAX_ITER is the number of steps that two CPU cores complete in ten minutes.
_BASE_: ../baseline_r18.yaml
MODEL:
  TIMM:
    NAME: convnext_atto.d2_in1k
    OUT_INDICES: [2, 3]
  FPN:
    IN_FEATURES: [res4, res5]
    OUT_CHANNELS: 192
  ANCHOR_GENERATOR:
    SIZES: [[48, 96, 192]]
  RPN:
    IN_FEATURES: [p4]
    IOU_THRESHOLDS: [0.3, 0.7]
    POST_NMS_TOPK_TEST: 50
  ROI_HEADS:
    IN_FEATURES: [p4]
    BATCH_SIZE_PER_IMAGE: 32
  ROI_BOX_HEAD:
    POOLER_RESOLUTION: 5
    POOLER_SAMPLING_RATIO: 2
INPUT:
  TONES: photograph
  FORMAT: RGB
  MIN_SIZE_TRAIN: [256]
  MAX_SIZE_TRAIN: 512
  MIN_SIZE_TEST: 256
  MAX_SIZE_TEST: 512
  ROTATE_90: false
  MOSAIC:
    SIZE: 256
SOLVER:
  IMS_PER_BATCH: 4
  BASE_LR: 0.0004
  MAX_ITER: 1850
