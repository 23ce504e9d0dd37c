# kcpnet_nano with a pruned backbone and a narrower neck, for faster inference. Its accuracy is unmeasured.
_BASE_: kcpnet_nano.yaml
MODEL:
  TIMM:
    HIDDEN_CHANNELS: [16, 16, 48, 96, 96, 96, 96, 96, 192]
  BFF:
    WIDTHS: [16, 16, 16]
    OUT_CHANNELS: 32
