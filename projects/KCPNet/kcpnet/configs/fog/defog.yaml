# fog/multiscale with dehazing.
_BASE_: multiscale.yaml
INPUT:
  DEFOG: true
SOLVER:
  MAX_ITER: 1700
