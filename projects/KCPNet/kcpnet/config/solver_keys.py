"""The config keys of the optimizer, the training loop and distillation."""

from detectron2.config import CfgNode


def add_solver_keys(cfg: CfgNode) -> None:
    """Add the solver keys and their defaults to `cfg`."""
    # Options: "SGD", "AdamW", "Muon".
    cfg.SOLVER.OPTIMIZER = "SGD"
    # The learning rate of the timm backbone is SOLVER.BASE_LR times this factor.
    cfg.SOLVER.PRETRAINED_LR_FACTOR = 1.0
    # The relative lengths of the training stages, which divide SOLVER.MAX_ITER.
    # The learning rate schedule restarts in each stage.
    cfg.SOLVER.STAGES = [1]
    # The decay of the exponential moving average (EMA) of the weights, which becomes the final model. 0 disables it.
    cfg.SOLVER.AVERAGE_DECAY = 0.0
    # Whether to replay the training step as a CUDA graph. It applies on a single GPU when all shapes are static.
    cfg.SOLVER.CUDA_GRAPH = True
    # The data type of mixed-precision training. Options: "auto", "bfloat16", "float16".
    cfg.SOLVER.AMP.DTYPE = "auto"

    # ---------------------------------------------------------------------------- #
    # Crop verifier. Its schedule is proportional to the detector's, SOLVER.MAX_ITER × SOLVER.IMS_PER_BATCH images.
    # ---------------------------------------------------------------------------- #
    cfg.SOLVER.VERIFIER = CfgNode()
    # The number of crops that the verifier trains on per image of the detector's schedule, up to 1,536,000 in total.
    cfg.SOLVER.VERIFIER.CROPS_PER_IMAGE = 16
    # The detector searches as many augmented images for candidates as its schedule has, up to this number.
    cfg.SOLVER.VERIFIER.MAX_IMAGES = 24000

    # ---------------------------------------------------------------------------- #
    # Distillation
    # ---------------------------------------------------------------------------- #
    cfg.SOLVER.TEACHER = CfgNode()
    # The teacher's model file. The student learns its feature maps and RoI outputs in addition to the ground truth.
    # Empty disables distillation.
    cfg.SOLVER.TEACHER.WEIGHTS = ""
    # The weight of the RoI heads' ground truth losses during distillation.
    cfg.SOLVER.TEACHER.LABEL_WEIGHT = 0.3
    # The weight of the feature map distillation loss.
    cfg.SOLVER.TEACHER.MAP_WEIGHT = 4.0
    # Whether an RoI that overlaps no ground truth box is background, regardless of the teacher's prediction.
    cfg.SOLVER.TEACHER.OVERRULED = False

    # ---------------------------------------------------------------------------- #
    # Fine-tuning. `--init` without a config file derives these from the model and the dataset.
    # ---------------------------------------------------------------------------- #
    cfg.SOLVER.FINE_TUNING = CfgNode()
    # Whether BatchNorm layers keep their running statistics, and normalize with them in training.
    cfg.SOLVER.FINE_TUNING.FREEZE_BN_STATISTICS = False
    # Whether to distill from the initial model wherever the labels do not contradict it. It requires a KCPNet with
    # MODEL.QUALITY.ENABLED, and no SOLVER.TEACHER.WEIGHTS.
    cfg.SOLVER.FINE_TUNING.DISTILL = False
    # The fraction of crops from generated scenes, which are labeled with the initial model's own detections.
    cfg.SOLVER.FINE_TUNING.REHEARSAL_FRACTION = 0.0
    # Whether the initial model searches every training image for hard examples before the first step.
    cfg.SOLVER.FINE_TUNING.MINE_FIRST = False
    # The score threshold to keep if `val` has too few objects to select one. 0 uses the initial model's.
    cfg.SOLVER.FINE_TUNING.SCORE_THRESH = 0.0
    # Whether to keep the initial model's detector, and train only the verifier. SOLVER.MAX_ITER sets its schedule.
    cfg.SOLVER.FINE_TUNING.VERIFIER_ONLY = False
