# finegrained_zf at a quarter of its image sizes, with narrow FC layers and most steps in the detector stage.
_BASE_: ../finegrained_zf.yaml
MODEL:
  ANCHOR_GENERATOR:
    SIZES: [[32, 64, 128]]
  RPN:
    PRE_NMS_TOPK_TRAIN: 300
    POST_NMS_TOPK_TRAIN: 64
    POST_NMS_TOPK_TEST: 50
  ROI_HEADS:
    BATCH_SIZE_PER_IMAGE: 32
  ROI_BOX_HEAD:
    FC_DIM: 512
INPUT:
  MIN_SIZE_TRAIN: [256, 128, 64]
  MAX_SIZE_TRAIN: 256
  MIN_SIZE_TEST: 128
  MAX_SIZE_TEST: 256
DATALOADER:
  NUM_WORKERS: 0
SOLVER:
  STAGES: [1, 5, 1, 1]
  OPTIMIZER: AdamW
  BASE_LR: 0.0002
  WEIGHT_DECAY: 0.05
  WARMUP_ITERS: 200
  MAX_ITER: 8000
