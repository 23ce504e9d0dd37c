# The designs of `kcpnet ablate`. Each has these fields:
#   about: the description in the results table.
#   paper: the test AP50 that the paper reports, if any.
#   set: the overrides, which apply to any KCPNet config.
net1:
  about: none of the three parts
  paper: 84.53
  set:
    <<: &no_bff
      MODEL.BACKBONE.NAME: build_timm_backbone
      MODEL.RPN.IN_FEATURES: [res4]
      MODEL.ROI_HEADS.IN_FEATURES: [res4]
    MODEL.ATTENTION.ENABLED: false
    MODEL.KNOWLEDGE.ENABLED: false
net2:
  about: BFF-Net
  paper: 85.65
  set: {MODEL.ATTENTION.ENABLED: false, MODEL.KNOWLEDGE.ENABLED: false}
net3:
  about: CA-Net
  paper: 87.74
  set: {<<: *no_bff, MODEL.KNOWLEDGE.ENABLED: false}
net4:
  about: knowledge head
  paper: 86.86
  set: {<<: *no_bff, MODEL.ATTENTION.ENABLED: false}
net5:
  about: BFF-Net, CA-Net
  paper: 89.07
  set: {MODEL.KNOWLEDGE.ENABLED: false}
net6:
  about: BFF-Net, knowledge head
  set: {MODEL.ATTENTION.ENABLED: false}
net7:
  about: CA-Net, knowledge head
  paper: 88.40
  set: *no_bff
net8:
  about: all three
  paper: 90.99
  set: {}

no_rfem:
  about: BFF-Net without RFEM
  set: {MODEL.BFF.EXPANSION: none}
aspp:
  about: ASPP in place of RFEM
  set: {MODEL.BFF.EXPANSION: ASPP}
fpn:
  about: FPN in place of BFF-Net
  set:
    MODEL.BACKBONE.NAME: build_timm_fpn_backbone
    MODEL.FPN.IN_FEATURES: [res2, res3, res4]
    MODEL.RPN.IN_FEATURES: [p2, p3, p4]
    MODEL.ROI_HEADS.IN_FEATURES: [p2, p3, p4]

no_shortcut:
  about: CA-Net without its shortcut
  paper: 88.72
  set: {MODEL.ATTENTION.SHORTCUT: false}
mask1_only:
  about: the ship mask alone
  paper: 90.10
  set: {MODEL.ATTENTION.MASK_SCALES: [1.0], MODEL.ATTENTION.MASK_WEIGHTS: [1.0]}
mask2_only:
  about: the context mask alone
  paper: 90.89
  set: {MODEL.ATTENTION.MASK_SCALES: [2.0], MODEL.ATTENTION.MASK_WEIGHTS: [1.0]}
beta3:
  about: context of three sides
  set: {MODEL.ATTENTION.MASK_SCALES: [1.0, 3.0], MODEL.KNOWLEDGE.BETA: 3.0}
three_masks:
  about: a third, wider mask
  set: {MODEL.ATTENTION.MASK_SCALES: [1.0, 2.0, 3.0], MODEL.ATTENTION.MASK_WEIGHTS: [0.5, 0.5, 0.5]}

geometry_only:
  about: geometry features alone
  set: {MODEL.KNOWLEDGE.FAMILIES: [geometry]}
texture_only:
  about: HOG and GLCM alone
  set: {MODEL.KNOWLEDGE.FAMILIES: [hog, glcm]}
contrast_only:
  about: RIL contrast alone
  set: {MODEL.KNOWLEDGE.FAMILIES: [contrast]}
g11:
  about: normalised predictions
  paper: 90.99
  set: {MODEL.KNOWLEDGE.NORMALIZE: predictions}
g12:
  about: no normalisation
  paper: 89.96
  set: {MODEL.KNOWLEDGE.NORMALIZE: none}
g13:
  about: normalised labels
  set: {MODEL.KNOWLEDGE.NORMALIZE: labels}
g14:
  about: computed features, no regression
  set: {MODEL.KNOWLEDGE.REGRESS: false}
quantised:
  about: features classified into 8 levels
  set: {MODEL.KNOWLEDGE.LEVELS: 8}
early_stop:
  about: the feature gradient stops halfway
  set: {MODEL.KNOWLEDGE.DETACH_AFTER: 0.5}
