# fog/plain with three training scales.
_BASE_: plain.yaml
INPUT:
  MIN_SIZE_TRAIN: [256, 128, 64]
