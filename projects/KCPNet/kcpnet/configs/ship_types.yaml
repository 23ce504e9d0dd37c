# The shipped ship_types model: fog/slim, fine-tuned at a larger input size. See weights/ship_types.md.
_BASE_: fog/slim.yaml
SEED: 0
DATASETS:
  SHARES: [0.25, 0.3, 0.45]
INPUT:
  MIN_SIZE_TRAIN: [320, 320, 320, 160, 160, 106]
  MIN_SIZE_TEST: 320
  MAX_SIZE_TEST: 448
  ZOOM_JITTER: 1.3
  CONTRAST_JITTER: 1.35
  MOSAIC:
    SIZE: 320
SOLVER:
  BASE_LR: 0.0006
  WARMUP_ITERS: 60
  MAX_ITER: 2600
