# The base of all configs. Images are not resized, and --data supplies the splits and classes.
VERSION: 2
MODEL:
  META_ARCHITECTURE: KCPNet
  BACKBONE:
    NAME: build_bff_backbone
  ANCHOR_GENERATOR:
    OFFSET: 0.5
  RPN:
    IN_FEATURES: [bff]
  ROI_HEADS:
    NAME: KnowledgeROIHeads
    IN_FEATURES: [bff]
    NMS_THRESH_TEST: 0.3
    SCORE_THRESH_TEST: 0.01
  ROI_BOX_HEAD:
    POOLER_RESOLUTION: 7
    POOLER_SAMPLING_RATIO: 1
INPUT:
  FORMAT: RGB
  MIN_SIZE_TRAIN: []
  MIN_SIZE_TEST: 0
DATASETS:
  TRAIN: [train]
  TEST: [val, test]
DATALOADER:
  FILTER_EMPTY_ANNOTATIONS: false
SOLVER:
  AMP:
    ENABLED: true
  CLIP_GRADIENTS:
    ENABLED: true
    CLIP_TYPE: full_model
    CLIP_VALUE: 10.0
