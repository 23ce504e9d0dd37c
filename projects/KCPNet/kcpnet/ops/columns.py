"""The column names of the operators' outputs, and the grouping of the 84 features."""

_HOG_BIN_NAMES = [f"{20 * index:03d}" for index in range(9)]  # The lower bound of each bin, in degrees.
_HOG_CELL_NAMES = ["top_left", "top_right", "bottom_left", "bottom_right"]
GLCM_PROPERTIES = ("dissimilarity", "homogeneity", "contrast", "energy", "correlation", "ASM")
# The regional intensity level (RIL) averages this many of the brightest pixels per 1600 pixels of context.
RIL_TOP_K = (6, 10, 16)

FEATURE_NAMES: tuple[str, ...] = (
    "rectangularity",
    "aspect_ratio",
    "component_count",
    *(f"hog_target_{angle}" for angle in _HOG_BIN_NAMES),
    *(f"hog_context_{angle}" for angle in _HOG_BIN_NAMES),
    *(f"hog_{cell}_{angle}" for cell in _HOG_CELL_NAMES for angle in _HOG_BIN_NAMES),
    *(f"glcm_{name.lower()}_{angle:03d}" for name in GLCM_PROPERTIES for angle in (0, 45, 90, 135)),
    *(f"ril_contrast_k{k}" for k in RIL_TOP_K),
)

# The columns of each feature family, in the order of the bits of `FeatureFamily` in csrc/features/common.h.
FEATURE_FAMILIES: dict[str, range] = {
    "geometry": range(0, 3),
    "hog": range(3, 57),
    "glcm": range(57, 81),
    "contrast": range(81, 84),
}

# The columns that depend on the context around a RoI. The other 36 depend only on the pixels inside it.
CONTEXT_COLUMNS: tuple[int, ...] = (*range(12, 57), *range(81, 84))

# The columns of a rotated box. They are CSV column names of `kcpnet features`.
HULL_NAMES: tuple[str, ...] = ("centre_x", "centre_y", "length", "beam", "angle")
