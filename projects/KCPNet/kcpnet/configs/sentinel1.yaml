# The shipped sentinel1 model. weights/sentinel1.md describes how to build its training sets.
_BASE_: kcpnet_nano.yaml
SEED: 0
MODEL:
  ANCHOR_GENERATOR:
    SIZES: [[6.6, 14.7, 42.8]]
  RPN:
    LEAST_OBJECTNESS: 0.1
  ROI_HEADS:
    BATCH_SIZE_PER_IMAGE: 96
DATASETS:
  SHARES: [0.32, 0.2, 0.31, 0.13, 0.04]  # DSSDD, SSDD, the simulation, the chip scenes and the land.
INPUT:
  SENSOR: sentinel1
  FORMAT: L
  GSD: 10.0
  SCALE: 1.0
  TURN_PROB: 0.5
  GEOMETRIC_AUG_END_FRACTION: 0.85
  ZOOM_JITTER: 1.4
  SENSOR_JITTER: false
  INVERT_PROB: 0.0
  CONTRAST_JITTER: 1.3
  HOT_PIXEL_PROB: 0.0
  MOSAIC:
    TILES: 2
    SHIP_FRACTION: 0.55
    CLUTTER_FRACTION: 0.35
  MINING:
    AT: [0.15, 0.35, 0.55, 0.75]
    IMAGES: 3000
    FRACTION: 0.25
SOLVER:
  MAX_ITER: 15000
