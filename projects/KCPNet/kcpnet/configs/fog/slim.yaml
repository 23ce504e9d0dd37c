# The first training stage of the shipped ship_types model. The narrow heads keep the model file under 8 MB.
_BASE_: ../finegrained_lite.yaml
MODEL:
  BACKBONE:
    FREEZE_AT: 2
  BFF:
    GIST: true
    WIDTHS: [32, 16, 16]
    OUT_CHANNELS: 128
  ATTENTION:
    CONV_DIM: 16
    LOSS_WEIGHT: 0.3
  KNOWLEDGE:
    ENABLED: false
  RPN:
    CONV_DIMS: [64]
    LOSS_WEIGHT: 0.7
  ROI_BOX_HEAD:
    NUM_CONV: 1
    CONV_DIM: 48
    NORM: BN
    FC_DIM: 128
    BBOX_REG_LOSS_WEIGHT: 0.7
INPUT:
  SCALE: 1.0
  CONTRAST_JITTER: 1.15
  MOSAIC:
    SHIP_FRACTION: 0.7
SOLVER:
  MAX_ITER: 1750
