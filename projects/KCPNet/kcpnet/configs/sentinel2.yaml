# The shipped sentinel2 model. weights/sentinel2.md says how to make its training set.
_BASE_: kcpnet_nano.yaml
SEED: 0
INPUT:
  BANDS: [B11, B08, B04]
  FORMAT: RGB
  GSD: 10.0
  SCALE: 1.5
  UPRIGHT_AFTER: 1.0
  ZOOM_JITTER: 1.15
  SENSOR_JITTER: false
  INVERT_PROB: 0.0
  CONTRAST_JITTER: 1.15
  HOT_PIXEL_PROB: 0.0
  MOSAIC:
    TILES: 3
    SHIP_FRACTION: 0.55
    CLUTTER_FRACTION: 0.0
  MINING:
    AT: [0.25, 0.5, 0.75]
    IMAGES: 1000
    FRACTION: 0.2
SOLVER:
  IMS_PER_BATCH: 2
  BASE_LR: 0.0015
  MAX_ITER: 4500
