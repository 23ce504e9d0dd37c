"""The config keys of the network."""

from detectron2.config import CfgNode

from ..ops import FEATURE_FAMILIES


def add_model_keys(cfg: CfgNode) -> None:
    """Add the network's keys and their defaults to `cfg`."""
    # ---------------------------------------------------------------------------- #
    # timm backbone
    # ---------------------------------------------------------------------------- #
    cfg.MODEL.TIMM = CfgNode()
    # The model's name in timm, with its pretrained tag.
    cfg.MODEL.TIMM.NAME = "resnet101.tv_in1k"
    # Whether to initialize the backbone with pretrained weights.
    cfg.MODEL.TIMM.PRETRAINED = True
    # A local file with the pretrained weights. Empty downloads them.
    cfg.MODEL.TIMM.WEIGHTS = ""
    # timm's indices of the output stages. For a ResNet, these have the strides 4, 8 and 16.
    cfg.MODEL.TIMM.OUT_INDICES = [1, 2, 3]
    # For a MobileNet or EfficientNet, the number of blocks to keep in each stage. Later stages are removed.
    # Empty keeps all blocks.
    cfg.MODEL.TIMM.BLOCKS = []
    # For a MobileNetV4, the channels to keep in each hidden layer: the stem, the first convolution of a plain stage,
    # and the expansion of a residual block. Empty keeps all channels.
    cfg.MODEL.TIMM.HIDDEN_CHANNELS = []
    # Whether to freeze the statistics and affine parameters of the backbone's BN layers.
    cfg.MODEL.TIMM.FROZEN_BN = True
    # Whether a frozen BN layer keeps the activation that timm fuses into it.
    # It is False only for the weights of earlier releases, which were trained without those activations.
    cfg.MODEL.TIMM.BN_ACTIVATIONS = True

    # ---------------------------------------------------------------------------- #
    # BFF-Net: feature fusion and receptive field expansion
    # ---------------------------------------------------------------------------- #
    cfg.MODEL.BFF = CfgNode()
    # The backbone to wrap: any name in Detectron2's BACKBONE_REGISTRY.
    cfg.MODEL.BFF.BOTTOM_UP = "build_timm_backbone"
    # The stages to fuse: three or more, each with twice the stride of the previous one.
    cfg.MODEL.BFF.IN_FEATURES = ["res2", "res3", "res4"]
    # The number of channels of the fused feature map. 0 uses that of the second stage.
    cfg.MODEL.BFF.FUSED_CHANNELS = 0
    # The channel reduction ratio of the channel attention's MLP.
    cfg.MODEL.BFF.REDUCTION = 8
    # The side of the channel attention's pooling window, in feature map cells. 0 pools globally.
    cfg.MODEL.BFF.ATTENTION_WINDOW = 0
    # The receptive field expansion module. Options: "RFEM", "ASPP", "none".
    cfg.MODEL.BFF.EXPANSION = "RFEM"
    # The dilation of each branch of the expansion module.
    cfg.MODEL.BFF.DILATIONS = [2, 4, 8]
    # The number of output channels of each branch. ASPP uses only the first.
    cfg.MODEL.BFF.WIDTHS = [256, 128, 128]
    # The number of channels of the output feature map, "bff".
    cfg.MODEL.BFF.OUT_CHANNELS = 1024
    # The number of channels of a second output, "fine", at the stride of the first stage. 0 disables it.
    cfg.MODEL.BFF.FINE_CHANNELS = 0
    # Whether the output layers also receive the last backbone stage, average-pooled over each RoI.
    # This improves the classification of ship types.
    cfg.MODEL.BFF.GIST = False
    # The normalization layer, as for Detectron2's `get_norm`: "" (none), "BN", "GN" and so on.
    cfg.MODEL.BFF.NORM = ""

    # ---------------------------------------------------------------------------- #
    # CA-Net: supervised spatial attention
    # ---------------------------------------------------------------------------- #
    cfg.MODEL.ATTENTION = CfgNode()
    # Whether to apply the attention module to the backbone's output.
    cfg.MODEL.ATTENTION.ENABLED = True
    # A name in `kcpnet.modeling.ATTENTION_REGISTRY`.
    cfg.MODEL.ATTENTION.NAME = "CANet"
    # One factor per attention mask. The mask's target is the ground truth boxes, enlarged by that factor.
    cfg.MODEL.ATTENTION.MASK_SCALES = [1.0, 2.0]
    # The weight of each mask in the attention map.
    cfg.MODEL.ATTENTION.MASK_WEIGHTS = [0.5, 0.5]
    # Whether to add the input features to the attended features, as a residual connection.
    cfg.MODEL.ATTENTION.SHORTCUT = True
    # The number of convolutions before the mask predictors.
    cfg.MODEL.ATTENTION.NUM_CONV = 5
    # The number of channels of those convolutions.
    cfg.MODEL.ATTENTION.CONV_DIM = 256
    # The normalization layer of those convolutions. See MODEL.BFF.NORM.
    cfg.MODEL.ATTENTION.NORM = ""
    # The weight of the mask losses.
    cfg.MODEL.ATTENTION.LOSS_WEIGHT = 1.0

    # ---------------------------------------------------------------------------- #
    # Knowledge head: predicts the handcrafted visual features of each RoI
    # ---------------------------------------------------------------------------- #
    cfg.MODEL.KNOWLEDGE = CfgNode()
    # Whether KnowledgeROIHeads builds the knowledge head.
    cfg.MODEL.KNOWLEDGE.ENABLED = True
    # The feature families to predict. Options: "geometry", "hog", "glcm", "contrast".
    cfg.MODEL.KNOWLEDGE.FAMILIES = list(FEATURE_FAMILIES)
    # The side of the context region, as a multiple of the RoI's side.
    cfg.MODEL.KNOWLEDGE.BETA = 2.0
    # The number of convolutions in each branch.
    cfg.MODEL.KNOWLEDGE.NUM_CONV = 5
    # The number of channels of those convolutions.
    cfg.MODEL.KNOWLEDGE.CONV_DIM = 256
    # Where the features are standardized. Options:
    # "predictions": only the classifier's input; the loss is in the features' own units.
    # "labels": both the regression targets and the classifier's input.
    # "none": neither.
    cfg.MODEL.KNOWLEDGE.NORMALIZE = "predictions"
    # Whether to regress the logarithm of the RIL contrast, whose values span four orders of magnitude.
    cfg.MODEL.KNOWLEDGE.LOG_CONTRAST = False
    # The number of initial training steps over which the standardization statistics are estimated.
    cfg.MODEL.KNOWLEDGE.STATISTICS_STEPS = 100
    # Whether to predict the features. False passes computed features to the classifier, also at inference.
    cfg.MODEL.KNOWLEDGE.REGRESS = True
    # Whether the predicted features are concatenated to the classifier's input. If False, inference skips the head.
    cfg.MODEL.KNOWLEDGE.CONCAT_TO_CLASSIFIER = True
    # The regression targets. Options: "features", and two experimental controls: "shuffled" (the features of another
    # RoI) and "pixels" (the RoI's gray levels).
    cfg.MODEL.KNOWLEDGE.TARGETS = "features"
    # The number of quantization levels to classify each feature into. 0 uses regression.
    cfg.MODEL.KNOWLEDGE.LEVELS = 0
    # The fraction of the schedule after which the head's gradient does not reach the feature map.
    cfg.MODEL.KNOWLEDGE.DETACH_AFTER = 1.0
    # The schedule of the loss weight, as [start, weight] pairs.
    # A start below 1 is a fraction of the schedule, and any other start is a step.
    cfg.MODEL.KNOWLEDGE.LOSS_WEIGHTS = [[0, 0.1], [15 / 65, 0.01]]

    # ---------------------------------------------------------------------------- #
    # Rotated box head: predicts each ship's oriented bounding box
    # ---------------------------------------------------------------------------- #
    cfg.MODEL.HULL = CfgNode()
    # Whether to predict rotated boxes (`pred_hulls`). The head also learns from axis-aligned ground truth.
    cfg.MODEL.HULL.ENABLED = False
    # The hidden dimension of the head.
    cfg.MODEL.HULL.FC_DIM = 128
    # The weight of the rotated box loss.
    cfg.MODEL.HULL.LOSS_WEIGHT = 1.0
    # The IoU threshold of rotated NMS.
    cfg.MODEL.HULL.NMS_THRESH = 0.25

    # ---------------------------------------------------------------------------- #
    # Crop verifier: a second stage that rescores each uncertain detection from its image crop
    # ---------------------------------------------------------------------------- #
    cfg.MODEL.VERIFIER = CfgNode()
    # Whether the model has a verifier. `kcpnet train` trains it after the detector; until then it changes no score.
    cfg.MODEL.VERIFIER.ENABLED = False
    # Only detections with a score between these two are rescored, and their new scores stay between them.
    cfg.MODEL.VERIFIER.SCORE_RANGE = [0.2, 0.99]
    # The verifier's weight in the weighted mean of its logit and the detector's.
    cfg.MODEL.VERIFIER.LOGIT_FRACTION = 0.5
    # The upper limit of the verifier's logit. The detector's score, which includes its predicted IoU, then still ranks
    # the detections that the verifier accepts.
    cfg.MODEL.VERIFIER.MAX_LOGIT = 2.0

    # ---------------------------------------------------------------------------- #
    # Crop classifier: rescores each detection from its image crop
    # ---------------------------------------------------------------------------- #
    cfg.MODEL.CROPS = CfgNode()
    # The timm name of a vision transformer. tools/add_crop_classifier.py sets it. Empty disables the classifier.
    cfg.MODEL.CROPS.NAME = ""
    # Each detection's score is multiplied by the classifier's probability raised to this power.
    cfg.MODEL.CROPS.POWER = 0.43

    # ---------------------------------------------------------------------------- #
    # DenseRPN
    # ---------------------------------------------------------------------------- #
    # The minimum objectness of a proposal at inference. The number of proposals is not limited.
    cfg.MODEL.RPN.LEAST_OBJECTNESS = 0.018

    # ---------------------------------------------------------------------------- #
    # Quality-aware output layers: IoU prediction, GIoU loss and box voting
    # ---------------------------------------------------------------------------- #
    cfg.MODEL.QUALITY = CfgNode()
    # Whether to use these output layers.
    cfg.MODEL.QUALITY.ENABLED = False
    # The score is the product of the class probability, the objectness and the predicted IoU, raised to these powers.
    cfg.MODEL.QUALITY.SCORE_POWERS = [0.6, 0.1, 0.3]
    # After NMS, each box becomes the score-weighted mean of the boxes that overlap it with at least this IoU.
    cfg.MODEL.QUALITY.VOTE_IOU = 0.5
    # The weight of an L1 loss on the box corners, relative to the ground truth box's size. It adds to the GIoU loss.
    cfg.MODEL.QUALITY.L1_WEIGHT = 0.0
