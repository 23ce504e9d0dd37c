# The shipped infrared model: the default config with a longer schedule, distillation and negative images.
# See weights/infrared.md.
_BASE_: kcpnet_nano.yaml
SEED: 0
MODEL:
  RPN:
    LEAST_OBJECTNESS: 0.1
  VERIFIER:
    ENABLED: false
DATASETS:
  TRAIN: [trainval]
  TEST: []
  SHARES: [0.93, 0.07]
INPUT:
  SENSOR: landsat
  GSD: 15.0
  MINING:
    AT: [0.08, 0.2, 0.35, 0.5, 0.65, 0.8]
    IMAGES: 1000
SOLVER:
  IMS_PER_BATCH: 4
  BASE_LR: 0.0015
  MAX_ITER: 9000
