# The network of ship_types with the classes Yacht and Other, and a schedule for a GPU. Its accuracy is unmeasured.
_BASE_: slim.yaml
SEED: 0
DATASETS:
  # The square photographs, their copies at a camera's aspect ratio, and the negative images.
  SHARES: [0.27, 0.3, 0.43]
  CLASS_ORDER: [Cargo, Carrier, Cruise, Tanker, Warship, Yacht, Other]
INPUT:
  MIN_SIZE_TRAIN: [320, 320, 320, 320, 320, 160, 160, 106]
  MIN_SIZE_TEST: 320
  MAX_SIZE_TEST: 448
  ZOOM_JITTER: 1.3
  CONTRAST_JITTER: 1.35
  MOSAIC:
    SIZE: 320
DATALOADER:
  NUM_WORKERS: 3
SOLVER:
  IMS_PER_BATCH: 12
  BASE_LR: 0.0008
  WARMUP_ITERS: 150
  MAX_ITER: 3500
  CHECKPOINT_PERIOD: 2000
