# The default config: KCPNet with BFF-Net, CA-Net and the knowledge head on a small MobileNet.
_BASE_: kcpnet_lite.yaml
MODEL:
  TIMM:
    NAME: mobilenetv4_conv_small.e2400_r224_in1k
    BLOCKS: [2, 2, 6]
  BFF:
    WIDTHS: [32, 16, 16]
    OUT_CHANNELS: 64
    FINE_CHANNELS: 32
  ATTENTION:
    CONV_DIM: 16
  KNOWLEDGE:
    NUM_CONV: 1
    LOSS_WEIGHTS: [[0, 0.5]]
  VERIFIER:
    ENABLED: true
  RPN:
    CONV_DIMS: [32]
    LEAST_OBJECTNESS: 0.05
    PRE_NMS_TOPK_TRAIN: 400
  ROI_HEADS:
    BATCH_SIZE_PER_IMAGE: 128
  ROI_BOX_HEAD:
    NUM_CONV: 2
    CONV_DIM: 32
    NORM: BN
DATALOADER:
  NUM_WORKERS: 8
SOLVER:
  OPTIMIZER: Muon
  BASE_LR: 0.002
  CHECKPOINT_PERIOD: 1000
