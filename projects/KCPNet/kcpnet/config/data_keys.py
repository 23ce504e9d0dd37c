"""The config keys of training datasets, augmentation and sampling."""

from detectron2.config import CfgNode


def add_data_keys(cfg: CfgNode) -> None:
    """Add the training data keys and their defaults to `cfg`."""
    # ---------------------------------------------------------------------------- #
    # Datasets
    # ---------------------------------------------------------------------------- #
    # The annotation formats (--format): one for all datasets, or one per dataset. Empty detects them from the files.
    cfg.DATASETS.FORMATS = []
    # A directory with one subdirectory of negative images per background class (--scenery).
    # Empty uses the dataset's own scenery/ directory.
    cfg.DATASETS.BACKGROUND_DIR = ""
    # Directories of negative images: unannotated scenes or images that contain no ships (--ship-free).
    cfg.DATASETS.SHIP_FREE = []
    # The sampling weights: one per --data dataset, then one per DATASETS.SHIP_FREE directory.
    # Empty weights each by the square root of its size.
    cfg.DATASETS.SHARES = []
    # The class names that get the first class indices, in this order. The dataset's other classes follow, by name.
    cfg.DATASETS.CLASS_ORDER = []
    # The names of the background classes, which the classifier learns but never reports.
    # Training sets them to the subdirectories of DATASETS.BACKGROUND_DIR.
    cfg.MODEL.BACKGROUND_CLASSES = []

    # ---------------------------------------------------------------------------- #
    # Augmentation
    # ---------------------------------------------------------------------------- #
    # The probability of adding synthetic fog to a training image or crop, before any dehazing.
    cfg.INPUT.FOG_PROB = 0.0
    # Whether to rotate by random multiples of 90 degrees.
    cfg.INPUT.ROTATE_90 = True
    # The probability of rotating a mosaic crop by an arbitrary angle. Its boxes are recomputed from the rotated boxes.
    cfg.INPUT.TURN_PROB = 0.0
    # The fraction of the schedule after which flips and rotations stop, so that the model learns any
    # orientation-dependent bias of the annotations.
    cfg.INPUT.GEOMETRIC_AUG_END_FRACTION = 1.0
    # The maximum factor of random rescaling, up or down. 1 disables it.
    cfg.INPUT.ZOOM_JITTER = 1.0
    # The maximum factor of random contrast scaling, up or down. 1 disables it.
    cfg.INPUT.CONTRAST_JITTER = 1.0
    # Whether to randomize gamma, sharpness and noise.
    cfg.INPUT.SENSOR_JITTER = False
    # The probability of inverting the intensities of a training image or crop.
    cfg.INPUT.INVERT_PROB = 0.0
    # The probability of adding a few saturated pixels to a training image or crop.
    cfg.INPUT.HOT_PIXEL_PROB = 0.0

    # ---------------------------------------------------------------------------- #
    # Mosaics: square training images that are tiled from crops
    # ---------------------------------------------------------------------------- #
    cfg.INPUT.MOSAIC = CfgNode()
    # The side of a mosaic, in pixels. 0 trains on whole images.
    cfg.INPUT.MOSAIC.SIZE = 0
    # The number of crops along each side. 0 derives it from the box sizes in the training data.
    cfg.INPUT.MOSAIC.TILES = 0
    # The fraction of crops that are sampled around a ship.
    cfg.INPUT.MOSAIC.SHIP_FRACTION = 0.6
    # The fraction of crops that are sampled on clutter, such as coast and cloud. The remaining crops lie anywhere.
    cfg.INPUT.MOSAIC.CLUTTER_FRACTION = 0.3

    # ---------------------------------------------------------------------------- #
    # Hard example mining, which requires mosaics
    # ---------------------------------------------------------------------------- #
    cfg.INPUT.MINING = CfgNode()
    # The fractions of the schedule at which the model searches the training images for hard examples.
    # Empty disables mining.
    cfg.INPUT.MINING.AT = []
    # The maximum number of images in one mining pass.
    cfg.INPUT.MINING.IMAGES = 400
    # The fraction of crops that are sampled on hard examples, after the first pass.
    cfg.INPUT.MINING.FRACTION = 0.3
