# The SAR chips of SSDD, without resampling. docs/results.md has the commands.
_BASE_: sentinel1.yaml
MODEL:
  ANCHOR_GENERATOR:
    SIZES: [[14, 36, 96]]
  RPN:
    LEAST_OBJECTNESS: 0.02
DATASETS:
  SHARES: []
INPUT:
  GSD: 0.0
  MINING:
    AT: [0.2, 0.55]
SOLVER:
  MAX_ITER: 3600
