# The paper's network and schedule, with anchors that fit ISDD's ships. It also runs under Detectron2's DefaultTrainer.
_BASE_: base.yaml
MODEL:
  PIXEL_MEAN: [123.675, 116.28, 103.53]
  PIXEL_STD: [58.395, 57.12, 57.375]
  TIMM:
    NAME: resnet101.tv_in1k
  ANCHOR_GENERATOR:
    SIZES: [[12, 20, 34]]
    ASPECT_RATIOS: [[0.5, 1.0, 2.0]]
  RPN:
    CONV_DIMS: [512]
    PRE_NMS_TOPK_TEST: 3000
    POST_NMS_TOPK_TEST: 300
  ROI_HEADS:
    NUM_CLASSES: 1
    BATCH_SIZE_PER_IMAGE: 256
    POSITIVE_FRACTION: 0.25
  ROI_BOX_HEAD:
    NAME: TimmRes5Head
INPUT:
  MIN_SIZE_TRAIN: [0]  # No resizing.
SOLVER:
  # The batch size, learning rate and steps are for one GPU, and scale with the number of GPUs.
  REFERENCE_WORLD_SIZE: 1
  IMS_PER_BATCH: 1
  BASE_LR: 0.001
  MOMENTUM: 0.9
  WEIGHT_DECAY: 0.0001
  WARMUP_ITERS: 0
  STEPS: [20000, 50000]
  MAX_ITER: 65000
  AMP:
    ENABLED: false
  CLIP_GRADIENTS:
    CLIP_TYPE: norm
