"""The feature and rotated box operators.

They depend only on PyTorch. `kcpnet.ops.reference` also needs scikit-image, SciPy and OpenCV.
"""

from .columns import CONTEXT_COLUMNS, FEATURE_FAMILIES, FEATURE_NAMES, HULL_NAMES
from .operator import measure_hulls, visual_features

__all__ = ["CONTEXT_COLUMNS", "FEATURE_FAMILIES", "FEATURE_NAMES", "HULL_NAMES", "measure_hulls", "visual_features"]
