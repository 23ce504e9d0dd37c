# A plain Faster R-CNN on ResNet-50's fourth stage: kcpnet_r50 without BFF-Net, CA-Net and the knowledge head.
_BASE_: kcpnet_r50.yaml
MODEL:
  BACKBONE:
    NAME: build_timm_backbone
  ATTENTION:
    ENABLED: false
  KNOWLEDGE:
    ENABLED: false
  RPN:
    IN_FEATURES: [res4]
  ROI_HEADS:
    IN_FEATURES: [res4]
