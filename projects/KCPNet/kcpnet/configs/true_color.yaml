# The shipped true_color model. weights/true_color.md describes how to build its training sets.
_BASE_: sentinel2.yaml
INPUT:
  BANDS: [B04, B03, B02]
