# kcpnet_r101 with a ResNet-50 backbone, and static shapes in training, so that a GPU replays the step as a CUDA graph.
_BASE_: kcpnet_r101.yaml
MODEL:
  TIMM:
    NAME: resnet50.tv_in1k
  PROPOSAL_GENERATOR:
    NAME: StaticRPN
  RPN:
    PRE_NMS_TOPK_TRAIN: 2000  # StaticRPN's memory is quadratic in this number.
