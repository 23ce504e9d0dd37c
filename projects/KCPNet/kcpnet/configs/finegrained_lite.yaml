# Ship type recognition in photographs, with or without fog and at any scale.
# KCPNet on a pretrained ConvNeXt, sized for a CPU.
_BASE_: kcpnet_lite.yaml
MODEL:
  TIMM:
    NAME: convnext_atto.d2_in1k
    OUT_INDICES: [1, 2, 3]
  BFF:
    IN_FEATURES: [res3, res4, res5]
    ATTENTION_WINDOW: 6
    OUT_CHANNELS: 288
    FINE_CHANNELS: 0
  HULL:
    ENABLED: false
  QUALITY:
    SCORE_POWERS: [0.6, 0.1, 0.3]
  ANCHOR_GENERATOR:
    SIZES: [[32, 64, 128, 200]]
  RPN:
    PRE_NMS_TOPK_TRAIN: 200
    POST_NMS_TOPK_TRAIN: 48
    POST_NMS_TOPK_TEST: 50
  ROI_HEADS:
    IN_FEATURES: [bff]
    BATCH_SIZE_PER_IMAGE: 32
  ROI_BOX_HEAD:
    POOLER_RESOLUTION: 5
    POOLER_SAMPLING_RATIO: 2
INPUT:
  TONES: photograph
  FORMAT: RGB
  # These sizes are multiplied by INPUT.SCALE, which is derived from the data so that long ships fit in one crop.
  MIN_SIZE_TRAIN: [256, 256, 256, 128, 64]
  MAX_SIZE_TRAIN: 512
  MIN_SIZE_TEST: 256
  MAX_SIZE_TEST: 512
  ROTATE_90: false
  GEOMETRIC_AUG_END_FRACTION: 1.0
  ZOOM_JITTER: 1.25
  SENSOR_JITTER: false
  INVERT_PROB: 0.0
  HOT_PIXEL_PROB: 0.0
  FOG_PROB: 0.5
  DEFOG: true
  MOSAIC:
    SIZE: 256
    TILES: 1
    SHIP_FRACTION: 0.6
    CLUTTER_FRACTION: 0.0
  MINING:
    AT: []
SOLVER:
  IMS_PER_BATCH: 4
  BASE_LR: 0.0008
  PRETRAINED_LR_FACTOR: 0.3
  MAX_ITER: 4400
