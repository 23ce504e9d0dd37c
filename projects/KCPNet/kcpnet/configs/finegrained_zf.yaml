# The paper's method for ship type recognition in fog: dehazing, three training scales, and Faster R-CNN on ZFNet
# with four-stage alternating training.
_BASE_: base.yaml
MODEL:
  META_ARCHITECTURE: AlternatingRCNN
  PIXEL_MEAN: []
  PIXEL_STD: []
  BACKBONE:
    NAME: ZFNet
  ATTENTION:
    ENABLED: false
  KNOWLEDGE:
    ENABLED: false
  ANCHOR_GENERATOR:
    SIZES: [[128, 256, 512]]
    ASPECT_RATIOS: [[0.5, 1.0, 2.0]]
  RPN:
    IN_FEATURES: [conv5]
    POST_NMS_TOPK_TEST: 300
  ROI_HEADS:
    IN_FEATURES: [conv5]
    NUM_CLASSES: 4  # Cargo, cruise, fishing and yacht. A dataset's own classes replace them.
    BATCH_SIZE_PER_IMAGE: 128
  ROI_BOX_HEAD:
    NAME: FastRCNNConvFCHead
    POOLER_RESOLUTION: 6
    POOLER_SAMPLING_RATIO: 2
    NUM_FC: 2
    FC_DIM: 4096
INPUT:
  TONES: photograph
  DEFOG: true
  ROTATE_90: false
  MIN_SIZE_TRAIN: [1024, 512, 256]
  MAX_SIZE_TRAIN: 1024
  MIN_SIZE_TEST: 512
  MAX_SIZE_TEST: 1024
SOLVER:
  # 40,000 steps of the RPN, 40,000 of the detector, 80,000 of the RPN and 40,000 of the FC layers.
  STAGES: [1, 1, 2, 1]
  MAX_ITER: 200000
  REFERENCE_WORLD_SIZE: 1
  IMS_PER_BATCH: 1
  BASE_LR: 0.001
  LR_SCHEDULER_NAME: WarmupCosineLR
  WEIGHT_DECAY: 0.0005
