"""The config keys of image preprocessing, which is the same in training and at inference."""

from detectron2.config import CfgNode


def add_imagery_keys(cfg: CfgNode) -> None:
    """Add the preprocessing keys and their defaults to `cfg`."""
    # Whether to dehaze every image, in training and at inference.
    cfg.INPUT.DEFOG = False
    # The sensor that the model is for: "landsat", "sentinel1" or "sentinel2". Empty means unknown.
    # Training sets it if the data identifies its sensor. Fine-tuning compares it with that of the new data.
    cfg.INPUT.SENSOR = ""
    # The bands to read from a multi-band image, by 1-based index or by name. Three bands are read as red, green, blue.
    cfg.INPUT.BANDS = []
    # The radiometric normalization that converts values of more than 8 bits to uint8. See docs/imagery.md.
    # Options: "calibrated", "noise", "photograph".
    cfg.INPUT.TONES = "calibrated"
    # The ground sample distance of the training images, in meters per pixel. Scenes are resampled to it.
    # 0 means unknown.
    cfg.INPUT.GSD = 0.0
    # The longest box side, in pixels at INPUT.GSD. It sets the overlap between the tiles of a scene.
    # 0 derives it from the training data.
    cfg.INPUT.LONGEST_BOX = 0.0
    # The factor that every image is resized by. 0 derives it from the box sizes in the training data.
    cfg.INPUT.SCALE = 1.0
    # For Detectron2's own data loaders, which ignore the keys above. If it is not empty, the model converts its input
    # from INPUT.FORMAT to this format, and applies INPUT.SCALE and INPUT.DEFOG. `model_zoo.get_config` sets it.
    cfg.INPUT.MODEL_FORMAT = ""
