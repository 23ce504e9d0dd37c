# finegrained_lite, with the same training time as the other configs in this directory.
_BASE_: ../finegrained_lite.yaml
SOLVER:
  MAX_ITER: 1450
